"""Keeps the padding of uneven shards out of every result."""

import jax
import jax.numpy as jnp
from jax import Array

from sharding_rules.ir.mesh import Shape
from sharding_rules.ir.rule import Factor, Kind
from sharding_rules.ir.sharding import Sharding
from sharding_rules.ir.strategy import Strategy
from sharding_rules.ir.variant import Variant
from sharding_rules.kernels import blocks, positions
from sharding_rules.kernels.shards import Shards
from sharding_rules.kernels.windows import identity


def masked(strategy: Strategy, shards: Shards, index: int, block: Array) -> Array:
    """Returns the block of operand `index`, with the identity in the rows that must not count."""
    variant = strategy.op
    for dim, (factor, *_) in enumerate(variant.operands[index].dims):
        if factor not in strategy.tilings:
            continue
        if factor.kind is Kind.REDUCTION:
            # A kernel masks what it reads, but for the taps of a conv, which come last.
            kernel = factor.kernel
            is_last = variant.holders[factor] >> index == 1
            if not kernel or (kernel.reach and is_last):
                block = shards.owned(factor, block, dim, identity(variant.rule.combine, block))
        elif _needs_zeros(variant, factor):
            tiling, size = strategy.tilings[factor]
            rows = shards.rows(factor, tiling).repeat(block.shape[dim] // tiling.length)
            block = blocks.within(block, dim, rows, size, blocks.zero(block))
    return block


def _needs_zeros(variant: Variant, factor: Factor) -> bool:
    """Whether an op needs zeros for padding even along a factor that it does not reduce.

    One that iterates, as a factorisation does, might never end. And XLA may compute a conv's
    groups as one conv, in which each is multiplied by zeros for all the others.
    """
    is_grouped = variant.work.is_contraction and factor.kind is Kind.PARALLEL
    return not variant.rule.native and (variant.rule.local is None or is_grouped)


def poisoned(block: Array, shape: Shape, sharding: Sharding) -> Array:
    """Returns `block` with NaN, or the largest integer, in every row outside the array."""
    if not sharding.tilings or jnp.issubdtype(block.dtype, jax.dtypes.prng_key):
        return block
    is_inexact = jnp.issubdtype(block.dtype, jnp.inexact)
    poison = jnp.asarray(jnp.nan, block.dtype) if is_inexact else identity("min", block)
    for dim, (axes, tiling) in enumerate(sharding.dims()):
        if tiling:
            shard = jnp.asarray(positions.index(axes) if axes else 0, int)  # int64 where needed
            rows = jnp.arange(tiling.length) + tiling.start + shard * tiling.step
            block = blocks.within(block, dim, rows, shape[dim], poison)
    return block
