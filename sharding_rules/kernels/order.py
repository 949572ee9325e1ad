"""Ops that depend on a whole dim, but only through a summary of each shard."""

from collections.abc import Callable, Sequence

import jax
import jax.extend.core
import jax.numpy as jnp
import numpy as np
from jax import Array, lax

from sharding_rules.ir.rule import Factor
from sharding_rules.kernels import bits, collectives, platform
from sharding_rules.kernels.shards import Shards
from sharding_rules.kernels.windows import identity, skip_padding


def cumulative(
    factor: Factor,
    dim: int,
    reverse: bool,
    join: Callable[[Array, Array], Array],
    neutral: Callable[[Array], Array],
    shards: Shards,
    block: Array,
) -> Array:
    """Accumulates within the shard, then joins on the total of the shards before it.

    A shard's own running result can overflow where no true one does, so narrow floats are widened.
    """
    if not shards.axes(factor):
        return shards.bind(block)
    dtype = block.dtype
    block = bits.widened(block)
    running = shards.bind(shards.owned(factor, block, dim, neutral(block)) if reverse else block)
    total = lax.index_in_dim(running, 0 if reverse else -1, dim)
    totals = shards.bind(collectives.all_gather(total, shards.axes(factor), dim))
    before = shards.index(factor) + (1 if reverse else -1)
    prefix = lax.dynamic_index_in_dim(totals, before, dim)
    has_prefix = (before >= 0) & (before < shards.count(factor))
    return jnp.where(has_prefix, join(prefix, running), running).astype(dtype)


def sort_as_bytes(shards: Shards, *operands: Array) -> list[Array]:
    """A sort with 2-bit integers among its operands, which XLA garbles on a CPU."""
    if not platform.is_cpu():
        return shards.bind(*operands)
    results = shards.bind(
        *(x.astype(jnp.int8) if bits.has_two_bits(x.dtype) else x for x in operands)
    )
    return [
        y if y.dtype == x.dtype else y.astype(x.dtype)
        for x, y in zip(operands, results, strict=True)
    ]


def top_k(factor: Factor, dim: int, k: int, shards: Shards, block: Array) -> list[Array]:
    """Picks among every shard's best. They are gathered in order, so ties fall as on one device."""
    if platform.is_cpu() and bits.is_packed(block):  # XLA would give the indices its packed layout
        wide = block.astype(jnp.float32 if bits.is_float(block) else jnp.int8)
        values, indices = top_k(factor, dim, k, shards, wide)
        return [values.astype(block.dtype), indices]
    if not shards.axes(factor):
        return shards.bind(block)
    values, indices = shards.bind(block, k=min(k, block.shape[dim]))
    indices += (shards.index(factor) * block.shape[dim]).astype(indices.dtype)
    values, indices = (
        collectives.all_gather(x, shards.axes(factor), dim) for x in (values, indices)
    )
    values, chosen = shards.bind(values)
    return [values, jnp.take_along_axis(indices, chosen, dim, mode="promise_in_bounds")]


def arg_extreme(kind: str, factor: Factor, dim: int, shards: Shards, block: Array) -> Array:
    """argmax or argmin: picks among every shard's best, in order, so ties fall as on one device."""
    if not (axes := shards.axes(factor)):
        return shards.bind(block)
    block = shards.owned(factor, block, dim, identity(kind, block))
    own = jnp.expand_dims(shards.bind(block, index_dtype=np.dtype(shards.index_type)), dim)
    best = jnp.take_along_axis(block, own, dim, mode="promise_in_bounds")
    places = own + shards.index(factor) * block.shape[dim]
    best, places = (collectives.all_gather(x, axes, dim) for x in (best, places))
    chosen = jnp.expand_dims(shards.bind(best, index_dtype=np.dtype(np.int32)), dim)
    found = jnp.take_along_axis(places, chosen, dim, mode="promise_in_bounds")
    return found.squeeze(dim).astype(shards.params["index_dtype"])


def merged_reduction(dims: Sequence[Factor], shards: Shards, block: Array) -> Array:
    """Reduces the shard, then the gathered partial results: XLA's all-reduce has few reducers."""
    partial = shards.bind(bits.widened(block) if shards.crossed(dims) else block)
    for _, factor in shards.crossed(dims):
        partial = shards.bind(
            collectives.all_gather(partial[None], shards.axes(factor), 0), axes=(0,)
        )
    return partial.astype(block.dtype)


def general_reduction(dims: Sequence[Factor], shards: Shards, *args: Array) -> Sequence[Array]:
    """`lax.reduce`, whose initial values count once even if they are not the identity."""
    if not (crossed := shards.crossed(dims)) or not args[0].size:
        return shards.bind(*args)
    operands = args[: len(args) // 2]
    starts = args[len(args) // 2 :]
    reducer = jax.extend.core.jaxpr_as_fun(shards.params["jaxpr"])
    flagged = (jnp.ones(operands[0].shape, bool), *operands), (jnp.asarray(False), *starts)
    _, *partial = lax.reduce(
        *flagged,
        lambda left, right: skip_padding(lambda a, b: reducer(*a, *b), left, right),
        shards.params["dimensions"],
    )
    axes = sum((shards.axes(factor) for _, factor in crossed), ())
    stacked = (collectives.all_gather(x[None], axes, 0) for x in partial)
    return shards.bind(*stacked, *starts, dimensions=(0,))
