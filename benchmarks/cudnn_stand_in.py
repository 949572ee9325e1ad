"""Plain JAX in place of cuDNN's attention, so that its sharding can be checked with no GPU.

Only the innermost primitives are replaced. As in cuDNN, the backward call trusts the logsumexp and
the output that it is given, and padded queries give zeros. A sequence with no keys or no queries
gives NaN, since nothing may rely on that. Queries go in blocks, so no array holds all the scores.
"""

import contextlib
import functools
import math
from unittest import mock

import jax
import jax.numpy as jnp
from jax import lax
from jax._src.cudnn import fused_attention_stablehlo as cudnn
from jax.interpreters import mlir

_BLOCK = 128


def _heads_first(x, params):
    return (x.swapaxes(1, 2) if params["layout"] == 0 else x).astype(jnp.float32)


def _as_given(x, like, params):
    return (x.swapaxes(1, 2) if params["layout"] == 0 else x).astype(like.dtype)


def _queries(x, start, size):
    return lax.dynamic_slice_in_dim(x, start, size, 2)


def _scores(q, k, bias, lengths, start, params):
    """For a block of queries: the masked scores, what dropout keeps, and which rows are real."""
    mask, shape = params["mask_type"].name, (*q.shape[:3], k.shape[2])
    scores = jnp.einsum("bnth,bnsh->bnts", q, k) * params["scale"]
    scores += _queries(bias, start, shape[2]) if params["variadic_args"][0] else 0
    batch, head, row, column = (lax.broadcasted_iota(int, shape, dim) for dim in range(4))
    row, is_real = row + start, jnp.ones(shape[:3], bool)
    if "CAUSAL" in mask:
        reach = params["sliding_window_length"] or math.inf
        scores = jnp.where((column <= row) & (row - column < reach), scores, -jnp.inf)
    if "PADDING" in mask:
        queries, keys = (n[:, None, None, None] for n in lengths)
        scores = jnp.where(column < keys, scores, -jnp.inf)
        scores, is_real = jnp.where(queries * keys > 0, scores, jnp.nan), (row < queries)[..., 0]
    is_kept = jnp.sin(batch + 7 * head + 13 * row + 29 * column) > 2 * params["dropout_rate"] - 1
    return scores, is_kept if params["dropout_rate"] else 1, is_real[..., None]


def _prepared(query, key, value, params):
    q, k, v = (_heads_first(x, params) for x in (query, key, value))
    k, v = (x.repeat(q.shape[1] // k.shape[1], 1) for x in (k, v))
    size = math.gcd(q.shape[2], _BLOCK)
    return q, k, v, size, jnp.arange(0, q.shape[2], size)


def _unblocked(x):
    return lax.collapse(jnp.moveaxis(x, 0, 2), 2, 4)


def _forward(query, key, value, bias, *rest, **params):
    if rest[4].ndim == 4:
        key, value = (
            lax.collapse(x[t[:, 0, :, 0]], 1, 3)
            for x, t in zip((key, value), rest[4:6], strict=True)
        )
    q, k, v, size, starts = _prepared(query, key, value, params)

    def block(start):
        scores, kept, is_real = _scores(_queries(q, start, size), k, bias, rest[:2], start, params)
        total = jax.nn.logsumexp(scores, -1)
        weights = jnp.where(scores == -jnp.inf, 0, jnp.exp(scores - total[..., None]))
        return jnp.where(is_real, weights * kept @ v, 0), total

    output, total = map(_unblocked, lax.map(block, starts))
    return [_as_given(output, query, params), total][: 1 + params["is_training"]]


def _backward(query, key, value, bias, *rest, **params):
    q, k, v, size, starts = _prepared(query, key, value, params)
    given = q, rest[6][..., None], _heads_first(rest[7], params), _heads_first(rest[8], params)

    def block(sums, start):
        q, total, output, cotangent = (_queries(x, start, size) for x in given)
        scores, kept, is_real = _scores(q, k, bias, rest[:2], start, params)
        weights = jnp.where(is_real & (scores != -jnp.inf), jnp.exp(scores - total), 0)
        change = weights * (cotangent @ v.mT * kept - (output * cotangent).sum(-1, keepdims=True))
        sums = sums[0] + change.mT @ q * params["scale"], sums[1] + (weights * kept).mT @ cotangent
        shared = [dim for dim in (0, 1) if bias.shape[dim : dim + 1] == (1,)]
        of_bias = [change.sum(shared, keepdims=True)] * params["variadic_args"][1]
        return sums, [change @ k * params["scale"], *of_bias]

    sums, blocks = lax.scan(block, (jnp.zeros_like(k), jnp.zeros_like(v)), starts)
    of_query, *of_bias = map(_unblocked, blocks)
    heads = _heads_first(key, params).shape[1]
    found = [of_query, *(x.reshape(len(x), heads, -1, *x.shape[2:]).sum(2) for x in sums)]
    found = [_as_given(x, query, params) for x in found]
    return found + [x.astype(bias.dtype) for x in of_bias]


def _fp8_params(params):
    mask = cudnn.MaskType["CAUSAL" if params["use_causal_mask"] else "NO_MASK"]
    plain = dict(variadic_args=(False, False), dropout_rate=0, sliding_window_length=None)
    return {**params, **plain, "mask_type": mask}


def _largest(x):
    return jnp.abs(x.astype(jnp.float32)).max(keepdims=True)


def _fp8_forward(query, key, value, *scales, **params):
    """It takes every scale to be 1."""
    output, *total = _forward(query, key, value, *[jnp.zeros(0)] * 7, **_fp8_params(params))
    return [output, _largest(key), _largest(output), *total]


def _fp8_backward(query, key, value, output, cotangent, total, *scales, **params):
    unused = [jnp.zeros(0)] * 7
    found = _backward(query, key, value, *unused, total, output, cotangent, **_fp8_params(params))
    return [*found, *map(_largest, (*found, cotangent))]


def _lower(fn, ctx, *args, **params):
    sides = (
        [jax.core.ShapedArray(x.shape, x.dtype) for x in s] for s in (ctx.avals_in, ctx.avals_out)
    )
    bare = ctx.replace(**dict(zip(("avals_in", "avals_out"), sides, strict=True)))
    with jax.sharding.use_abstract_mesh(jax.sharding.AbstractMesh((), ())):
        return mlir.lower_fun(fn)(bare, *args, **params)


@contextlib.contextmanager
def installed(platform="cpu"):
    """Within it, JAX finds an H100 with cuDNN. The stand-in is then that platform's for good."""
    stand_ins = dict(fwd=_forward, bwd=_backward, fp8_fwd=_fp8_forward, fp8_bwd=_fp8_backward)
    for name, fn in stand_ins.items():
        primitive = getattr(cudnn, f"_dot_product_attention_{name}_p")
        mlir.register_lowering(primitive, functools.partial(_lower, fn), platform)
    checks = dict(check_cudnn_version=lambda: 92000, check_compute_capability=lambda _: True)
    with mock.patch.multiple(cudnn, **checks):
        yield
