"""A ragged dot whose rows, groups or both are sharded."""

import jax.numpy as jnp
from jax import Array, lax

from sharding_rules.ir.rule import Factor, Rule
from sharding_rules.kernels import blocks
from sharding_rules.kernels.shards import Shards


def dot(
    rule: Rule, rows: Factor, groups: Factor, shards: Shards, lhs: Array, rhs: Array, sizes: Array
) -> Array:
    """`rule` says which dims hold the factors of the `rows` and of the `groups`.

    A shard of the rows takes its part of each group. A shard of the groups rotates its first row
    to the front, since the op counts from there, and gives zeros for the rows of other groups.
    """
    places = [
        list(dims).index(rows) if rows in dims else None
        for dims in (*rule.operands[:2], *rule.results)
    ]
    length = lhs.shape[places[0] or 0]
    if shards.axes(rows):
        ends = jnp.cumsum(sizes, -1, shards.index_type) - shards.index(rows) * length
        sizes = jnp.diff(jnp.clip(ends, 0, length), prepend=0).astype(sizes.dtype)
    if not shards.axes(groups):
        return shards.bind(lhs, rhs, sizes)
    count = len(sizes) // shards.count(groups)
    first = shards.index(groups) * count
    bounds = jnp.minimum(
        jnp.cumulative_sum(sizes, dtype=shards.index_type, include_initial=True), length
    )
    bounds = lax.dynamic_slice_in_dim(bounds, first, count + 1)
    lhs, rhs = (
        x if dim is None else jnp.roll(x, -bounds[0], dim)
        for x, dim in zip((lhs, rhs), places, strict=False)
    )
    result = shards.bind(lhs, rhs, jnp.diff(bounds).astype(sizes.dtype))
    if (dim := places[2]) is None:
        return result
    is_own = blocks.along(shards.arange(length) < bounds[-1] - bounds[0], dim, result.ndim)
    return jnp.roll(blocks.select(is_own, result, blocks.zero(result)), bounds[0], dim)
