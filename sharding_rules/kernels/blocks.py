"""Reads and writes of one device's block at positions that may lie outside it."""

from collections.abc import Container, Mapping
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np
from jax import Array, lax


def along(mask: Array, dim: int, rank: int) -> Array:
    """A vector as dim `dim` of an array of `rank` dims."""
    return lax.expand_dims(mask, [d for d in range(rank) if d != dim])


def select(mask: Any, chosen: Array, other: Array) -> Array:
    """As `jnp.where`, for PRNG keys too, with the shape of `chosen`."""
    return lax.select(
        jnp.broadcast_to(mask, chosen.shape), chosen, jnp.broadcast_to(other, chosen.shape)
    )


def zero(like: Array) -> Array:
    return lax.full_like(like, 0, shape=())


def unsplit(block: Array, dims: Container[int]) -> Array:
    """`block` with no Auto axis on `dims`."""
    entries = (None if dim in dims else jax.P.UNCONSTRAINED for dim in range(block.ndim))
    return lax.with_sharding_constraint(block, jax.P(*entries))


def clamp(index: Array, high: Any) -> Array:
    """`index` within 0..`high`, as the signed integers that offsets are computed in."""
    limit = np.minimum(np.asarray(high, np.uint64), np.uint64(jnp.iinfo(index.dtype).max))
    wide = np.max(high) > np.iinfo(np.int32).max
    return jnp.clip(index, 0, limit.astype(index.dtype)).astype(jnp.int64 if wide else jnp.int32)


def read(block: Array, positions: Mapping[int, Array], missing: Array) -> Array:
    """The rows of `block` at `positions` along some dims, with `missing` outside it."""
    present: Any = True
    for dim, index in positions.items():
        present &= along((index >= 0) & (index < block.shape[dim]), dim, block.ndim)
        block = jnp.take(block, index, axis=dim, mode="clip")
    return select(present, block, missing)


def overlay(block: Array, patch: Array, starts: Mapping[int, Any]) -> Array:
    """`block` with `patch` written at `starts`, less what falls outside.

    It touches no more of the block than the patch's size, so it can work in place.
    """
    corner, positions, sizes = [jnp.int32(0)] * block.ndim, {}, list(patch.shape)
    for dim, start in starts.items():
        sizes[dim] = min(patch.shape[dim], block.shape[dim])
        corner[dim] = jnp.clip(start, 0, block.shape[dim] - sizes[dim]).astype(jnp.int32)
        positions[dim] = jnp.arange(sizes[dim], dtype=jnp.int32) + (corner[dim] - start)
    old = lax.dynamic_slice(block, corner, sizes)
    return lax.dynamic_update_slice(block, read(patch, positions, old), corner)
