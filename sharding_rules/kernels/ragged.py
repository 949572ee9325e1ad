"""A ragged dot whose rows, groups or both are sharded."""

import dataclasses
import math
from collections.abc import Callable, Sequence
from functools import partial

import jax.numpy as jnp
from jax import Array, lax

from sharding_rules.ir.rule import Factor
from sharding_rules.kernels import bits, blocks, collectives, platform
from sharding_rules.kernels.shards import Shards
from sharding_rules.private import Tree

LEAST_TILE, TILES_PER_GROUP = 128, 4
"""A tile has rows enough for a fast product. A group has a few, as its last is partly wasted."""

Places = Sequence[int | None]
"""The dim of the rows in the lhs, the rhs and the result, where they have one."""

OnRows = Callable[[Shards, Array, Array, Array], Array]
"""The op on some rows, from its two operands and the bounds of the groups among those rows."""


def dot(
    places: Places, rows: Factor, groups: Factor, shards: Shards, lhs: Array, rhs: Array,
    sizes: Array,
) -> Array:  # fmt: skip
    """A shard of the `rows` takes its part of each group.

    A shard of the `groups` gives zeros for the rows of other groups, unless the two are one factor.
    """
    length, count = lhs.shape[places[0] or 0], sizes.shape[-1] // shards.count(groups)
    bounds = jnp.cumulative_sum(sizes, axis=-1, dtype=shards.index_type, include_initial=True)
    own = lax.dynamic_slice_in_dim(bounds, shards.index(groups) * count, count + 1, -1)
    is_plain = sizes.ndim == 1 and None in places and shards.params.get("group_offset") is None
    # Elsewhere than on a TPU, XLA multiplies every row by every group, in a copy for each.
    is_tiled = is_plain and not platform.is_tpu() and count > 2 and lhs.size and rhs.size
    if not (is_tiled or shards.axes(rows) or shards.axes(groups)):
        return shards.bind(lhs, rhs, sizes)
    on_rows = partial(tiled if is_tiled else _rotated if shards.axes(groups) else _plain, places)
    if rows is groups and shards.axes(rows):
        return _with_visitors(on_rows, places, rows, shards, lhs, rhs, own, bounds[::count])
    return on_rows(shards, lhs, rhs, jnp.clip(own - shards.index(rows) * length, 0, length))


def visitors(size: int, count: int) -> int:
    """Returns how many of `size` rows in `count` shards travel together to another's groups.

    If rows choose their groups at random, a group's bounds stray by about the root of their number.
    """
    return max(n for n in range(1, math.isqrt(size // 2) + 2) if size // count % n == 0)


def _with_visitors(
    on_rows: OnRows, places: Places, factor: Factor, shards: Shards, lhs: Array, rhs: Array,
    bounds: Array, edges: Array,
) -> Array:  # fmt: skip
    """Sends tiles of rows round the ring as far as their groups are, and their results back.

    This shard's groups have `bounds`, and shard i's have the rows from `edges[i]` to `edges[i+1]`.
    """
    (shape,), out, axes = shards.shapes, places[2], shards.axes(factor)
    length, count = lhs.shape[places[0] or 0], shards.count(factor)
    tile, index = visitors(length * count, count), shards.index(factor)
    dtype = shards.params["preferred_element_type"] or jnp.result_type(lhs, rhs)
    if out is None and jnp.issubdtype(dtype, jnp.floating):  # it adds up the tiles
        wide = {"preferred_element_type": jnp.promote_types(bits.widened(lhs).dtype, dtype)}
        shards = dataclasses.replace(shards, params={**shards.params, **wide})
    part = tuple(tile if dim == out else size for dim, size in enumerate(shape))
    on_tile = partial(on_rows, dataclasses.replace(shards, shapes=[part]))

    def passed(x: Array, way: int) -> Array:
        return collectives.permute(x, axes, [(i, (i + way) % count) for i in range(count)])

    def toward(way: int, result: Array) -> Array:
        """The tiles go from the shard's end inwards, so each has less far to go than the last."""
        starts = shards.arange(length // tile)[::-way] * tile
        firsts = shards.arange(count)[:, None] * length
        ends = jnp.minimum(firsts + starts + (tile - 1) * (way > 0), edges[-1] - (way > 0))
        owners = jnp.searchsorted(edges[1:], ends, "right", method="compare_all")
        distances = jnp.max(way * (owners - shards.arange(count)[:, None]), 0)
        distances = collectives.all_reduce(distances, collectives.everywhere(), "max")

        def visit(number: Array, result: Array) -> Array:
            start, distance = starts[number], distances[number]

            def hop(done: Array, carry: Tree) -> Tree:
                tiles, total = {i: passed(x, way) for i, x in carry[0].items()}, carry[1]
                first = (index - way * (done + 1)) * length + start  # past the ends it has no group
                here = jnp.clip(jnp.minimum(bounds, length * count) - first, 0, tile)
                total += on_tile(tiles[0], tiles.get(1, rhs), here)
                if out is not None:
                    total = lax.cond(done + 1 < distance, partial(passed, way=way), jnp.copy, total)
                return tiles, total

            held = ((i, x, places[i]) for i, x in enumerate((lhs, rhs)))
            tiles = {
                i: lax.dynamic_slice_in_dim(x, start, tile, d) for i, x, d in held if d is not None
            }
            total = result if out is None else jnp.zeros(part, result.dtype)
            total = lax.fori_loop(jnp.zeros_like(distance), distance, hop, (tiles, total))[1]
            if out is None:
                return total
            total = lax.fori_loop(
                jnp.zeros_like(distance), distance, lambda _, x: passed(x, -way), total
            )
            total += lax.dynamic_slice_in_dim(result, start, tile, out)
            return lax.dynamic_update_slice_in_dim(result, total, start, out)

        return lax.fori_loop(0, jnp.sum(distances > 0), visit, result)

    result = on_rows(shards, lhs, rhs, jnp.clip(bounds - index * length, 0, length))
    return toward(1, toward(-1, result)).astype(dtype)


def _plain(places: Places, shards: Shards, lhs: Array, rhs: Array, bounds: Array) -> Array:
    return shards.bind(lhs, rhs, jnp.diff(bounds).astype(jnp.int32))


def _rotated(places: Places, shards: Shards, lhs: Array, rhs: Array, bounds: Array) -> Array:
    """The op counts from the first row, so the first group's first is rotated there."""
    lhs, rhs = (
        x if dim is None else jnp.roll(x, -bounds[0], dim)
        for x, dim in zip((lhs, rhs), places, strict=False)
    )
    result = _plain(places, shards, lhs, rhs, bounds)
    if (dim := places[2]) is None:
        return result
    is_own = shards.arange(result.shape[dim]) < bounds[-1] - bounds[0]
    is_own = blocks.along(is_own, dim, result.ndim)
    return jnp.roll(blocks.select(is_own, result, blocks.zero(result)), bounds[0], dim)


def tiled(places: Places, shards: Shards, lhs: Array, rhs: Array, bounds: Array) -> Array:
    """The op as a loop of plain dots, each on a tile of rows within one group.

    Group i has the rows from `bounds[i]` to `bounds[i + 1]`.
    """
    (left, right, out), numbers = places, shards.params["ragged_dot_dimension_numbers"]
    assert left is not None
    length, (shape,), params = lhs.shape[left], shards.shapes, shards.params
    wanted = length // (len(bounds) - 1) // TILES_PER_GROUP // LEAST_TILE * LEAST_TILE
    tile = min(max(wanted, LEAST_TILE), length)
    counts = -(-jnp.diff(bounds) // tile)
    ends = jnp.cumsum(counts)
    dtype = params["preferred_element_type"] or jnp.result_type(lhs, rhs)
    is_narrow = jnp.issubdtype(dtype, jnp.floating) and jnp.dtype(dtype).itemsize < 4
    wide = jnp.float32 if is_narrow and out is None else dtype

    def product(a: Array, b: Array, dims: lax.DotDimensionNumbers) -> Array:
        return lax.dot_general(a, b, dims, params["precision"], preferred_element_type=wide)

    def step(index: Array, carry: Tree) -> Tree:
        result, total = carry
        group = jnp.sum(ends <= index)
        number = index - ends[group] + counts[group]
        first = bounds[group] + number * tile
        start = jnp.minimum(first, length - tile)
        row = start + lax.iota(start.dtype, tile)
        is_own = (row >= first) & (row < bounds[group + 1])

        def cut(x: Array, dim: int) -> Array:
            return lax.dynamic_slice_in_dim(x, start, tile, dim)

        def own(x: Array, dim: int, other: Array) -> Array:
            return blocks.select(blocks.along(is_own, dim, x.ndim), x, other)

        if out is not None:
            (held,) = numbers.rhs_group_dimensions
            kept = (
                tuple(d - (d > held) for d in dims) for _, dims in numbers.dot_dimension_numbers
            )
            dims = tuple(zip((d for d, _ in numbers.dot_dimension_numbers), kept, strict=True))
            part = product(cut(lhs, left), lax.dynamic_index_in_dim(rhs, group, held, False), dims)  # type: ignore[arg-type]
            return lax.dynamic_update_slice_in_dim(
                result, own(part, out, cut(result, out)), start, out
            ), total
        assert right is not None
        a, b = (own(cut(x, d), d, blocks.zero(x)) for x, d in ((lhs, left), (rhs, right)))
        total = jnp.where(number > 0, total, 0) + product(a, b, numbers.dot_dimension_numbers)
        return lax.dynamic_update_index_in_dim(result, total.astype(dtype), group, 0), total

    total = jnp.zeros(shape[1:], wide) if out is None else None
    return lax.fori_loop(
        jnp.zeros_like(ends[-1]), ends[-1], step, (jnp.zeros(shape, dtype), total)
    )[0]
