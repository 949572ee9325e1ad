"""Pads the length of cuDNN's attention, so that it takes the axes that its batch cannot."""

import math

import jax.numpy as jnp
from jax import Array, lax

from sharding_rules import avals, private
from sharding_rules.analyses.view import View
from sharding_rules.kernels import blocks
from sharding_rules.kernels.attention import Attention
from sharding_rules.private import core
from sharding_rules.rewrites.rewrite import Match, Rewrite, Site
from sharding_rules.rules import attention

_CUDNN = private.module("cudnn.fused_attention_stablehlo")


def match(view: View, eqn: core.JaxprEqn) -> Match:
    operands, results = avals.of_equation(eqn)
    op = attention.described(eqn.params)
    if not attention.may_divide_length(op, operands, eqn.params):
        return None
    batch = operands[0].shape[0]
    key_heads = operands[1].shape[3 - op.dim]
    devices = avals.grid_of(view.options.mesh).devices
    if batch * key_heads % devices == 0:  # these divide all the work, with no ring
        return None
    count = devices // math.gcd(batch, devices)
    queries, keys = (x.shape[op.dim] for x in operands[:2])
    padded = [attention.divisible_length(op, length, count) for length in (queries, keys)]
    if count == 1 or padded == [queries, keys]:
        return None
    # No real query sees the keys after it, so a causal mask hides the padding by itself.
    needs_lengths = padded[1] > keys and not (op.is_causal or op.is_padded)
    lengths = _lengths(op, *padded)

    def on_padded(*given: Array) -> list[Array]:
        """Padded queries have zero cotangents, and so add nothing to any gradient."""
        args = [_grown(x, lengths.get(index, {})) for index, x in enumerate(given)]
        params = dict(eqn.params)
        if needs_lengths:
            args[4:6] = (jnp.full(batch, length, jnp.int32) for length in (queries, keys))
            params["mask_type"] = _CUDNN.MaskType.PADDING
        found = eqn.primitive.bind(*args, **params)
        return [lax.slice(x, [0] * x.ndim, r.shape) for x, r in zip(found, results, strict=True)]

    return Site(lambda edit: edit.replace(eqn, on_padded))


def _lengths(op: Attention, queries: int, keys: int) -> dict[int, dict[int, int]]:
    """For each operand that has a row for every query or key, the sizes of those dims."""
    found = {0: {op.dim: queries}, 1: {op.dim: keys}, 2: {op.dim: keys}}
    if op.has_bias:
        found[3] = {2: queries, 3: keys}
    if op.is_backward:
        found |= {10: {2: queries}, 11: {op.dim: queries}, 12: {op.dim: queries}}
    return found


def _grown(x: Array, sizes: dict[int, int]) -> Array:
    ends = [(0, sizes.get(dim, size) - size, 0) for dim, size in enumerate(x.shape)]
    return lax.pad(x, blocks.zero(x), ends) if any(end for _, end, _ in ends) else x


_PRIMITIVES = [
    getattr(_CUDNN, f"_dot_product_attention_{stage}_p{wrapper}")
    for stage in ("fwd", "bwd")
    for wrapper in ("", "_wrapper")  # an eager call binds the inner one
]

REWRITE = Rewrite("attention on a padded length", _PRIMITIVES, match)
