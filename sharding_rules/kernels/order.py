"""Ops that depend on a whole dim, but only through a summary of each shard."""

from collections.abc import Callable, Sequence

import jax
import jax.numpy as jnp
from jax import Array, lax

from sharding_rules.kernels import collectives
from sharding_rules.kernels.shards import Shards
from sharding_rules.planning.factors import Factor


def cumulative(
    factor: Factor,
    dim: int,
    reverse: bool,
    join: Callable[[Array, Array], Array],
    shards: Shards,
    block: Array,
) -> Array:
    """Accumulates within the shard, then joins on the total of the shards before it."""
    running = shards.bind(block)
    if not shards.axes(factor):
        return running
    total = lax.index_in_dim(running, 0 if reverse else -1, dim)
    totals = shards.bind(collectives.all_gather(total, shards.axes(factor), dim))
    before = shards.index(factor) + (1 if reverse else -1)
    prefix = lax.dynamic_index_in_dim(totals, before, dim)
    return jnp.where(
        (before >= 0) & (before < shards.count(factor)), join(prefix, running), running
    )


def top_k(factor: Factor, dim: int, k: int, shards: Shards, block: Array) -> list[Array]:
    """Picks among every shard's best. They are gathered in order, so ties fall as on one device."""
    if not shards.axes(factor):
        return shards.bind(block)
    values, indices = shards.bind(block, k=min(k, block.shape[dim]))
    indices += shards.index(factor) * block.shape[dim]
    values, indices = (
        collectives.all_gather(x, shards.axes(factor), dim) for x in (values, indices)
    )
    values, chosen = shards.bind(values)
    return [values, jnp.take_along_axis(indices, chosen, dim, mode="promise_in_bounds")]


def merged_reduction(
    dims: Sequence[Factor], param: str, count: int, shards: Shards, *args: Array
) -> list[Array]:
    """Reduces the shard, then the gathered partial results: XLA's all-reduce has few reducers.

    The first `count` arguments are the blocks; `param` names the dims that the primitive reduces.
    """
    partial = jax.tree.leaves(shards.bind(*args))
    for _, factor in shards.crossed(dims):
        stacked = (collectives.all_gather(x[None], shards.axes(factor), 0) for x in partial)
        partial = jax.tree.leaves(shards.bind(*stacked, *args[count:], **{param: (0,)}))
    return partial
