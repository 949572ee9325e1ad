"""Gather and scatter on sharded dims: each device serves the indices that it owns."""

import math
from collections.abc import Sequence
from functools import partial
from typing import NamedTuple

import jax
import jax.numpy as jnp
import numpy as np
from jax import Array, lax

from sharding_rules.ir.rule import Factor
from sharding_rules.kernels import blocks
from sharding_rules.kernels.shards import Shards

Mode = lax.GatherScatterMode


class Numbers(NamedTuple):
    """The dimension numbers that gather and scatter share, in the order of both.

    The "slices" are a gather's result, or a scatter's updates.
    """

    window_dims: tuple[int, ...]
    collapsed: tuple[int, ...]
    index_map: tuple[int, ...]
    operand_batch: tuple[int, ...]
    index_batch: tuple[int, ...]

    @classmethod
    def of(cls, given: Sequence[Sequence[int]]) -> "Numbers":
        """Returns those of a gather or of a scatter."""
        return cls(*(tuple(map(int, dims)) for dims in given))

    def windows(self, rank: int) -> dict[int, int]:
        """For each dim of the operand that the slices have too, its place in them."""
        kept = [d for d in range(rank) if d not in (*self.collapsed, *self.operand_batch)]
        return dict(zip(kept, self.window_dims, strict=True))

    def window_sizes(self, rank: int, slices: Sequence[int]) -> tuple[int, ...]:
        windows = self.windows(rank)
        return tuple(slices[windows[d]] if d in windows else 1 for d in range(rank))

    def query_dims(self, rank: int) -> list[int]:
        """The dims of slices of this rank that run along the indices."""
        return [d for d in range(rank) if d not in self.window_dims]


class _Local(NamedTuple):
    """An op's indices, as they apply to one device's block.

    Attributes:
        numbers: The dimension numbers that go with them.
        indices: The nearest places in the block.
        in_bounds: Whether each was within the whole array.
        owned: Whether each, once within the whole array, is in this block.
        outside: For each, a place beyond the block's end on the side that it lies on.
        promises: What still holds of `indices_are_sorted` and `unique_indices`.
    """

    numbers: Numbers
    indices: Array
    in_bounds: Array
    owned: Array
    outside: Array
    promises: dict[str, bool]

    def only(self, wanted: Array) -> Array:
        """The indices, with those that are not `wanted` out of bounds and still in order."""
        return jnp.where(wanted, self.indices, self.outside)


def gather(
    dims: Sequence[Factor],
    numbers: Numbers,
    mode: Mode,
    shards: Shards,
    block: Array,
    indices: Array,
) -> Array:
    (shape,) = shards.shapes
    crossed = shards.crossed(dims)
    fills = mode is Mode.FILL_OR_DROP
    block = _fit_for_auto_axes(block, numbers)
    if not math.prod(shape) or _is_local(dims, numbers, shards, indices):
        return shards.bind(block, indices, slice_sizes=numbers.window_sizes(block.ndim, shape))
    local = _localise(dims, numbers, shards, block, indices, shape)
    numbers = local.numbers
    owned = local.owned
    values = shards.bind(
        block,
        local.only(local.in_bounds) if fills else local.indices,
        dimension_numbers=lax.GatherDimensionNumbers(*numbers),
        slice_sizes=numbers.window_sizes(block.ndim, shape),
        **local.promises,
    )
    return (
        blocks.select(_spread(owned, numbers, shape), values, blocks.zero(values))
        if crossed
        else values
    )


def scatter(
    dims: Sequence[Factor],
    numbers: Numbers,
    mode: Mode,
    shards: Shards,
    block: Array,
    indices: Array,
    updates: Array,
) -> Array:
    if not updates.size:
        return block
    block = _fit_for_auto_axes(block, numbers)
    if _is_local(dims, numbers, shards, indices):
        return shards.bind(block, indices, updates)
    local = _localise(dims, numbers, shards, block, indices, updates.shape)
    numbers = local.numbers
    indices = local.indices
    wanted = local.owned if mode is Mode.CLIP else local.owned & local.in_bounds
    places = lax.ScatterDimensionNumbers(*numbers)
    apply = partial(shards.bind, dimension_numbers=places, **local.promises)
    if wanted.size > 1:
        return apply(block, local.only(wanted), updates, mode=Mode.FILL_OR_DROP)
    # XLA drops a lone update by reading and rewriting its place, and reads the wrong one if
    # the block is a slice (jax 0.10). So the update is made in bounds, and undone if unwanted.
    sizes = numbers.window_sizes(block.ndim, updates.shape)
    updated = apply(block, indices, updates)
    old, new = (
        lax.gather(x, indices, lax.GatherDimensionNumbers(*numbers), sizes)
        for x in (block, updated)
    )
    return lax.scatter(updated, indices, blocks.select(wanted.reshape(()), new, old), places)


def _is_local(dims: Sequence[Factor], numbers: Numbers, shards: Shards, indices: Array) -> bool:
    """Whether the op is right on blocks as it is. XLA makes a lone index a slice, and errs."""
    return not numbers.index_map or (not shards.crossed(dims) and math.prod(indices.shape[:-1]) > 1)


def _fit_for_auto_axes(block: Array, numbers: Numbers) -> Array:
    """Here XLA aborts if Auto axes split both an indexed dim and another.

    That takes two such axes, or one that is cut in two because it does not divide the dim.
    """
    mesh = jax.sharding.get_abstract_mesh()
    sizes = [mesh.shape[axis] for axis in mesh.auto_axes if mesh.shape[axis] > 1]
    dims = [d for d in numbers.index_map if len(sizes) > 1 or block.shape[d] % math.prod(sizes)]
    return blocks.unsplit(block, dims) if dims and block.ndim > 1 else block


def _spread(flags: Array, numbers: Numbers, shape: Sequence[int]) -> Array:
    """A flag for each index, as a mask of the slices."""
    return lax.broadcast_in_dim(flags[..., 0], shape, numbers.query_dims(len(shape)))


def _localise(
    dims: Sequence[Factor],
    numbers: Numbers,
    shards: Shards,
    block: Array,
    indices: Array,
    slices: Sequence[int],
) -> _Local:
    """A window may straddle shards, so along a sharded dim it becomes one index for each row."""
    crossed = dict(shards.crossed(dims))
    sizes = numbers.window_sizes(block.ndim, slices)
    lengths = [shards.size(crossed[d], n) if d in crossed else n for d, n in enumerate(block.shape)]
    highest = np.array([lengths[d] - sizes[d] for d in numbers.index_map])
    highest = highest.reshape((1,) * (indices.ndim - 1) + highest.shape)
    clamped = blocks.clamp(indices, highest, shards.index_type)
    in_bounds = jnp.all(clamped.astype(indices.dtype) == indices, axis=-1, keepdims=True)
    # Clamping keeps single numbers in order, but not tuples, nor windows that overlap.
    is_monotone = len(numbers.index_map) == 1 and all(sizes[dim] == 1 for dim in crossed)
    columns = {d: clamped[..., c : c + 1] for c, d in enumerate(numbers.index_map)}
    for dim in crossed:
        if sizes[dim] > 1:
            numbers, place = _unrolled(numbers, block.ndim, dim)
            in_bounds = jnp.expand_dims(in_bounds, place)
            columns = {d: jnp.expand_dims(column, place) for d, column in columns.items()}
            rows = shards.arange(sizes[dim])
            columns[dim] += blocks.along(rows, place, in_bounds.ndim)
    owned = jnp.ones_like(in_bounds)
    is_beyond = ~in_bounds & (indices > 0) if is_monotone else False
    for dim, factor in crossed.items():
        row = columns[dim] - shards.index(factor) * block.shape[dim]
        columns[dim] = jnp.clip(row, 0, block.shape[dim] - 1)
        owned &= columns[dim] == row
        is_beyond |= row >= block.shape[dim]
    local = jnp.concatenate(jnp.broadcast_arrays(*columns.values()), -1)
    outside = jnp.where(is_beyond, max(block.shape), -1).astype(local.dtype)
    is_sorted = is_monotone and shards.params["indices_are_sorted"]
    promises = {"indices_are_sorted": is_sorted, "unique_indices": False}
    return _Local(numbers, local, in_bounds, owned, outside, promises)


def _unrolled(numbers: Numbers, rank: int, dim: int) -> tuple[Numbers, int]:
    """`numbers` with the window on `dim` made a dim of the indices, and that dim's place."""
    position = numbers.windows(rank)[dim]
    place = position - numbers.window_dims.index(position)
    return numbers._replace(
        window_dims=tuple(d for d in numbers.window_dims if d != position),
        collapsed=tuple(sorted((*numbers.collapsed, dim))),
        index_batch=tuple(d + (d >= place) for d in numbers.index_batch),
    ), place
