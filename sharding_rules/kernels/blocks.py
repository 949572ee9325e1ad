"""Reads and writes of one device's block at positions that may lie outside it."""

from collections.abc import Callable, Container, Mapping, Sequence

import jax
import jax.numpy as jnp
import numpy as np
from jax import Array, lax
from jax.typing import DTypeLike

from sharding_rules.private import Value


def along(mask: Array, dim: int, rank: int) -> Array:
    """A vector as dim `dim` of an array of `rank` dims."""
    return lax.expand_dims(mask, [d for d in range(rank) if d != dim])


def select(mask: Value, chosen: Array, other: Array) -> Array:
    """As `jnp.where`, for PRNG keys too, with the shape of `chosen`."""
    return lax.select(
        jnp.broadcast_to(mask, chosen.shape), chosen, jnp.broadcast_to(other, chosen.shape)
    )


def within(block: Array, dim: int, rows: Array, size: int, fill: Array) -> Array:
    """`block` with `fill` in the rows along `dim` whose places, `rows`, are outside 0..`size`."""
    return select(along((rows >= 0) & (rows < size), dim, block.ndim), block, fill)


def has_zero(dtype: DTypeLike) -> bool:
    return dtype != jnp.float8_e8m0fnu


def zero(like: Array) -> Array:
    """A scalar of the dtype of `like` with no bit set: zero, in each dtype that has one."""
    if not has_zero(like.dtype):
        return lax.bitcast_convert_type(jnp.uint8(0), like.dtype)
    return lax.full_like(like, 0, shape=())


def zeros(shape: Sequence[int], like: Array) -> Array:
    return jnp.broadcast_to(zero(like), shape)


def index_type(*sizes: int) -> DTypeLike:
    """An integer dtype for the sum or difference of two offsets into dims of these sizes."""
    return jnp.int64 if max(sizes, default=0) >= 2**30 else jnp.int32


def unsplit(block: Array, dims: Container[int]) -> Array:
    """`block` with no Auto axis on `dims`."""
    entries = (None if dim in dims else jax.P.UNCONSTRAINED for dim in range(block.ndim))
    return lax.with_sharding_constraint(block, jax.P(*entries))


def clamp(index: Array, high: Value, dtype: DTypeLike) -> Array:
    """`index` within 0..`high`, in the signed `dtype` that offsets are computed in."""
    if index.dtype.itemsize < 4:
        index = index.astype(dtype)
    limit = np.minimum(np.asarray(high, np.uint64), np.uint64(jnp.iinfo(index.dtype).max))
    return jnp.clip(index, 0, limit.astype(index.dtype)).astype(dtype)


def read(block: Array, positions: Mapping[int, Array], missing: Array) -> Array:
    """The rows of `block` at `positions` along some dims, with `missing` outside it."""
    present: Value = True
    for dim, index in positions.items():
        present &= along((index >= 0) & (index < block.shape[dim]), dim, block.ndim)
        block = jnp.take(block, index, axis=dim, mode="clip")
    return select(present, block, missing)


def overlay(
    block: Array,
    patch: Array,
    starts: Mapping[int, Array],
    write: Callable[..., Array] = lax.dynamic_update_slice_p.bind,
) -> Array:
    """`block` with `patch` written at `starts`, less what falls outside.

    It touches no more of the block than the patch's size, so it can work in place.
    """
    dtype = jnp.result_type(*starts.values())
    corner = [jnp.zeros((), dtype)] * block.ndim
    positions = {}
    sizes = list(patch.shape)
    for dim, start in starts.items():
        sizes[dim] = min(patch.shape[dim], block.shape[dim])
        corner[dim] = jnp.clip(start, 0, block.shape[dim] - sizes[dim])
        positions[dim] = lax.iota(dtype, sizes[dim]) + (corner[dim] - start)
    old = lax.dynamic_slice(block, corner, sizes)
    return write(block, read(patch, positions, old), *corner)
