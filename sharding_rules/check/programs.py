"""A small program for each family of kernels and of rewrites, on any number of devices."""

from collections.abc import Sequence
from functools import partial
from typing import NamedTuple

import jax
import jax.numpy as jnp
import numpy as np
from jax import Array, P, lax
from jax.experimental import pallas as pl

from sharding_rules.private import Fn, Tree

AXES = "x", "y"
"""Those of the mesh. With a prime number of devices, the first has size 1."""

ROWS = P(AXES)
COLUMNS = P(None, AXES)


class Family(NamedTuple):
    """A program, and its arguments with their specs.

    Attributes:
        is_squeezed: Whether it is given too little memory, so that it must be made to fit.
        is_optional: Whether a backend may lack what it calls, even on one device.
    """

    name: str
    fn: Fn
    args: Sequence[tuple[np.ndarray, P]]
    is_squeezed: bool = False
    is_optional: bool = False


def families(n: int) -> list[Family]:
    """Returns the programs for `n` devices. Every process gets the same arrays."""
    rng = np.random.default_rng(0)

    def floats(*shape: int) -> np.ndarray:
        return rng.standard_normal(shape, np.float32)

    def halves(*shape: int) -> np.ndarray:
        return floats(*shape).astype(np.float16)

    rows = [(floats(16 * n, 6), ROWS)]
    long = [(floats(256 * n), ROWS)]
    squared = [(floats(n * n * max(8192 // n**2, 2)), ROWS)]
    grid = [(floats(2 * n, 2 * n), P(*AXES))]
    ids = rng.integers(16 * n, size=8, dtype=np.int32), P()
    shuffled = rng.permutation(16 * n)
    triangle = np.tril(floats(8 * n, 8 * n)) / (8 * n) + np.eye(8 * n, dtype=np.float32)
    weights = [(floats(n, 8, 16) / 3, ROWS), (floats(n, 16, 8) / 4, ROWS)]
    routing = [(floats(8 * n, 8), ROWS), (rng.integers(n, size=(8 * n, 2), dtype=np.int32), ROWS)]
    layers = [(floats(6, 8, 8) / 3, P()), (floats(256 * n, 8), ROWS)]
    matrices = [(floats(2 * n, 4 * n), ROWS) for _ in range(min(n, 8))]
    sequence = [(halves(1, 16 * n, 1, 64), COLUMNS) for _ in "qkv"]
    return [
        Family("reshards", _reshards, grid),
        Family("narrow dtypes", _narrow, grid),
        Family("products", _pulled(lambda x: jnp.tanh(x @ x.T) @ x), grid),
        Family("convs", _pulled(_convs), rows),
        Family("pooling", _pulled(_pooled), rows),
        Family("stencils", _pulled(_stencil), rows),
        Family("lookups", _indexing, [*rows, ids]),
        Family("scans", _pulled(_scans), rows),
        Family("extremes", lambda x: (lax.top_k(x, 3), x.argmax(), x.min()), long),
        Family("sorts", lambda x: (jnp.sort(x), jnp.argsort(x)), long),
        Family("ranks", lambda x: (jnp.median(x), jnp.searchsorted(jnp.cumsum(x > 0), 9)), long),
        Family("random bits", _random, rows),
        Family("ffts", lambda x, y: (jnp.fft.fft2(x), jnp.fft.rfft(y)), [*grid, *squared]),
        Family("qr", lambda x: abs(jnp.linalg.qr(x)[0]), rows, is_optional=True),
        Family("solves", _solves, [(triangle, ROWS), (floats(8 * n), ROWS)], is_optional=True),
        Family("loops", _loops, rows),
        Family("loops in turn", lambda x: lax.scan(_recurrence, jnp.zeros(6), x), rows),
        Family("loops apart", jax.vmap(_until_large), rows),
        Family("loops over blocks", _over_blocks, [(floats(8, 64 * n), COLUMNS)]),
        Family("sums that wait", _accumulated, [(floats(600, 2 * n, 4), COLUMNS)]),
        Family("known places", partial(_known_places, shuffled), rows),
        Family("resizing", _pulled(lambda x: x + _resized(x)[::2]), rows),
        Family("joins", _pulled(_joins), rows),
        Family("merged dims", _merged, [(floats(6, 16 * n), COLUMNS)]),
        Family("owners", lambda *xs: list(map(_orthogonalised, xs)), matrices),
        Family("experts", _pulled(_experts), [*weights, *routing]),
        Family("experts in decoding", _experts, [*weights, *((x[:2], P()) for x, _ in routing)]),
        Family("tiles", jax.grad(_layers), layers, is_squeezed=True),
        Family("recomputation", jax.grad(_normalised), layers, is_squeezed=True),
        Family("windows of attention", _windowed, [(floats(1, 16 * n, 1, 8), COLUMNS)]),
        Family("pallas", _doubled, [(floats(8 * n, 128), ROWS)], is_optional=True),
        Family("cudnn ring", _pulled(_fused), sequence, is_optional=True),
        Family("cudnn halo", _pulled(partial(_fused, window=(4, 0))), sequence, is_optional=True),
        Family("cudnn padding", _pulled(_unmasked), sequence, is_optional=True),
    ]


def _pulled(fn: Fn) -> Fn:
    """`fn` with the gradients of its arguments that are floats."""

    def both(*args: Array) -> Tree:
        result, pull = jax.vjp(fn, *args)
        return result, [x for x in pull(result) if x.dtype != jax.dtypes.float0]

    return both


def _reshards(x: Array) -> Tree:
    if jax.typeof(x).sharding.mesh.empty:
        return [x] * 4
    return [jax.reshard(x, spec) for spec in (ROWS, COLUMNS, P(*AXES[::-1]), P())]


def _narrow(x: Array) -> Tree:
    casts = [(3 * x).astype(dtype) for dtype in (jnp.bfloat16, jnp.int16, jnp.int8, bool)]
    return [(y.max(1), jnp.roll(y, 1, 1), y[:, 1]) for y in casts]


def _convs(x: Array) -> Array:
    taps = jnp.arange(108.0).reshape(6, 6, 3) / 108
    return lax.conv(jnp.tanh(lax.conv(x.T[None], taps, (1,), "SAME")), taps, (2,), "VALID").sum(1)


def _pooled(x: Array) -> Array:
    largest = lax.reduce_window(x, -np.inf, lax.max, (3, 1), (1, 1), "SAME")
    return lax.reduce_window(largest, 0.0, lax.add, (3, 1), (2, 1), "SAME")


def _stencil(x: Array) -> Array:
    return x.at[1:-1].set(x[2:] - x[:-2]) + jnp.roll(x, 3, 0) + x[::-1]


def _indexing(x: Array, ids: Array) -> Tree:
    block = lax.dynamic_slice_in_dim(x, ids[0], 2)
    written = lax.dynamic_update_slice_in_dim(x, block, ids[1], 0)
    return x[ids], x.at[ids].add(1), written, x[jnp.arange(len(x)), x.argmax(1)]


def _scans(x: Array) -> Array:
    return jnp.cumsum(x, 0) + lax.cummax(x) + lax.associative_scan(jnp.add, x, reverse=True)


def _random(x: Array) -> Array:
    return jnp.where(jax.random.bernoulli(jax.random.key(0), 0.5, x.shape), x, 0)


def _solves(lower: Array, b: Array) -> Tree:
    solved = jax.scipy.linalg.solve_triangular(lower, b, lower=True)
    return solved, jnp.linalg.cholesky(lower + lower.T)


def _loops(x: Array) -> Tree:
    by_index = lax.fori_loop(0, len(x), lambda i, y: y.at[i].set(jnp.sin(x[i])), x)
    return by_index, lax.scan(lambda total, row: (total + row, jnp.cumsum(row)), jnp.zeros(6), x)


def _recurrence(state: Array, row: Array) -> tuple[Array, Array]:
    state = jnp.tanh(state / 2 + row)
    return state, state


def _until_large(row: Array) -> Array:
    return lax.while_loop(lambda y: abs(y).max() < 9, lambda y: 2 * y, row)


def _over_blocks(table: Array) -> Array:
    size = table.shape[1] // 4

    def add(index: Array, total: Array) -> Array:
        block = lax.dynamic_slice_in_dim(table, size * index, size, 1)
        return jnp.logaddexp(total, jax.nn.logsumexp(jnp.tri(64, 8) @ block, 1))

    return lax.fori_loop(0, 4, add, jnp.zeros(64))


def _accumulated(batches: Array) -> Array:
    return lax.scan(lambda total, x: (total + x.T @ x, None), jnp.zeros((4, 4)), batches)[0]


def _known_places(order: np.ndarray, x: Array) -> Tree:
    return x[order], [piece.sum(0) for piece in jnp.split(x, [5])]


def _resized(x: Array) -> Array:
    return jax.image.resize(x, (2 * len(x), x.shape[1]), "linear")


def _joins(x: Array) -> Array:
    both = jnp.tanh(jnp.concatenate([x, 2 * x]) @ jnp.tri(6))
    return both[: len(x)] - both[len(x) :]


def _merged(x: Array) -> Tree:
    return lax.top_k(x.ravel(), 4), jnp.vdot(x, x)


def _orthogonalised(x: Array) -> Array:
    x /= jnp.linalg.norm(x)
    for _ in range(3):
        x = 1.5 * x - 0.5 * (x @ x.T) @ x
    return x


def _experts(up: Array, down: Array, x: Array, chosen: Array) -> Array:
    each = chosen.shape[1]
    order = jnp.argsort(chosen.ravel())
    sizes = jnp.bincount(chosen.ravel(), length=len(up))
    hidden = jnp.tanh(lax.ragged_dot(x[order // each], up, sizes))
    rows = lax.ragged_dot(hidden, down, sizes)[jnp.argsort(order)]
    return jnp.einsum("tkd,tk->td", rows.reshape(len(x), each, -1), jnp.cos(x[:, :each]))


def _layers(weights: Array, x: Array) -> Array:
    return lax.scan(lambda x, w: (x + jnp.sin(jnp.tanh(x @ w)), None), x, weights)[0].mean()


def _normalised(weights: Array, x: Array) -> Array:
    """Its examples are coupled, so it has no microbatches."""

    def layer(x: Array, w: Array) -> tuple[Array, None]:
        y = jnp.sin(x @ w)
        return jnp.tanh((y - y.mean(0)) / y.std(0)), None

    return jnp.square(lax.scan(layer, x, weights)[0] - x).mean()


def _windowed(x: Array) -> Array:
    return jax.nn.dot_product_attention(x, x, x, local_window_size=(3, 2))


def _doubled(x: Array) -> Array:
    def kernel(x_ref: jax.Ref, out_ref: jax.Ref) -> None:
        out_ref[...] = 2 * x_ref[...] + pl.program_id(0)

    block = pl.BlockSpec((8, 128), lambda step: (step, 0))
    return pl.pallas_call(
        kernel,
        jax.ShapeDtypeStruct(x.shape, x.dtype),
        grid=(len(x) // 8,),
        in_specs=[block],
        out_specs=block,
        interpret=jax.default_backend() == "cpu",
    )(x)


def _fused(q: Array, k: Array, v: Array, window: tuple[int, int] | None = None) -> Array:
    return jax.nn.dot_product_attention(
        q, k, v, is_causal=True, local_window_size=window, implementation="cudnn"
    )


def _unmasked(*args: Array) -> Array:
    """No count of devices above 2 divides this length."""
    found = jax.nn.dot_product_attention(*(x[:, :-2] for x in args), implementation="cudnn")
    return jnp.pad(found, ((0, 0), (0, 2), (0, 0), (0, 0)))
