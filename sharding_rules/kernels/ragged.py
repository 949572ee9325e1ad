"""A ragged dot whose rows, groups or both are sharded."""

import dataclasses
from functools import partial

import jax.numpy as jnp
from jax import Array, lax
from jax.experimental.xla_metadata import set_xla_metadata

from sharding_rules import private
from sharding_rules.ir.rule import Factor
from sharding_rules.kernels import blocks, experts, platform
from sharding_rules.kernels.experts import Places
from sharding_rules.kernels.shards import Shards
from sharding_rules.private import Param, Tree

LEAST_TILE = 128
TILES_PER_GROUP = 4
"""A tile has rows enough for a fast product. A group has a few, as its last is partly wasted."""


def dot(
    places: Places, rows: Factor, groups: Factor, shards: Shards, lhs: Array, rhs: Array,
    sizes: Array,
) -> Array:  # fmt: skip
    """A shard of the `rows` takes its part of each group.

    A shard of the `groups` gives zeros for the rows of other groups, unless the two are one factor.
    """
    length = lhs.shape[places[0] or 0]
    count = sizes.shape[-1] // shards.count(groups)
    bounds = jnp.cumulative_sum(sizes, axis=-1, dtype=shards.index_type, include_initial=True)
    own = lax.dynamic_slice_in_dim(bounds, shards.index(groups) * count, count + 1, -1)
    is_plain = sizes.ndim == 1 and None in places and shards.params.get("group_offset") is None
    is_tiled = is_plain and platform.expands_ragged_dot() and count > 2 and lhs.size and rhs.size
    if not (is_tiled or shards.axes(rows) or shards.axes(groups)):
        return shards.bind(lhs, rhs, sizes)
    on_rows = partial(tiled if is_tiled else _rotated if shards.axes(groups) else _plain, places)
    if rows is groups and shards.axes(rows):
        add = partial(_added, places, experts.tile_of(length, shards.count(rows)))
        return experts.dot(on_rows, add, places, rows, shards, lhs, rhs, bounds)
    return on_rows(shards, lhs, rhs, jnp.clip(own - shards.index(rows) * length, 0, length))


def parts(
    rows: Factor, groups: Factor, dim: int, shards: Shards, lhs: Array, rhs: Array, sizes: Array
) -> Array:
    """One device's parts of a ragged dot, whose rhs is contracted along `dim`."""
    (shape,) = shards.shapes
    runs, terms, length, _ = shape
    count = len(rhs) // runs
    bounds = jnp.cumulative_sum(sizes, dtype=shards.index_type, include_initial=True)
    bounds = jnp.clip(bounds - shards.index(rows) * length, 0, length)
    params = dict(shards.params)
    del params["terms"]
    metadata = dict(params.pop("metadata"))

    def bind(*operands: Array, **changed: Param) -> Array:
        with set_xla_metadata(**metadata):
            return private.ragged_dot_general_p.bind(*operands, **changed)

    one = dataclasses.replace(shards, shapes=[shape[2:]], op=bind, params=params)
    on_rows = tiled if platform.expands_ragged_dot() and count > 2 else _rotated
    found = []
    for run, weights in enumerate(jnp.split(rhs, runs)):
        own = lax.dynamic_slice_in_dim(
            bounds, (shards.index(groups) * runs + run) * count, count + 1
        )
        pairs = zip(jnp.split(lhs[run], terms, 1), jnp.split(weights, terms, dim), strict=True)
        found += [on_rows((0, None, 0), one, a, b, own) for a, b in pairs]
    return jnp.stack(found).reshape(shape)


def _added(
    places: Places, tile: int, shards: Shards, lhs: Array, rhs: Array, bounds: Array, result: Array
) -> Array:
    """`result` with the part of a few rows, which are expected to fill about one `tile`."""
    if not platform.expands_ragged_dot():
        return result + _rotated(places, shards, lhs, rhs, bounds)
    if places[2] is None:
        return result + tiled(places, shards, lhs, rhs, bounds, tile)
    return tiled(places, shards, lhs, rhs, bounds, tile, result)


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


def tiled(
    places: Places, shards: Shards, lhs: Array, rhs: Array, bounds: Array, tile: int = 0,
    onto: Array | None = None,
) -> Array:  # fmt: skip
    """The op as a loop of plain dots, each on a tile of rows within one group.

    Group i has the rows from `bounds[i]` to `bounds[i + 1]`. It writes over `onto`, or zeros.
    """
    left, right, out = places
    numbers = shards.params["ragged_dot_dimension_numbers"]
    assert left is not None
    length = lhs.shape[left]
    (shape,) = shards.shapes
    params = shards.params
    wanted = length // (len(bounds) - 1) // TILES_PER_GROUP // LEAST_TILE * LEAST_TILE
    tile = min(max(tile or wanted, LEAST_TILE), length)
    counts = -(-jnp.diff(bounds) // tile)
    ends = jnp.cumsum(counts)
    dtype = experts.result_dtype(shards, lhs, rhs)
    precision = params["precision"] or lax.Precision.DEFAULT  # whatever the default is by now
    is_narrow = jnp.issubdtype(dtype, jnp.floating) and jnp.dtype(dtype).itemsize < 4
    wide = jnp.float32 if is_narrow and out is None else dtype

    def product(a: Array, b: Array, dims: lax.DotDimensionNumbers) -> Array:
        return lax.dot_general(a, b, dims, precision, preferred_element_type=wide)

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
    onto = jnp.zeros(shape, dtype) if onto is None else onto
    return lax.fori_loop(jnp.zeros_like(ends[-1]), ends[-1], step, (onto, total))[0]
