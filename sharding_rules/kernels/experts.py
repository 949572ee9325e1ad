"""A ragged dot whose rows and groups are on the same axes.

The rows are sorted by group and divided evenly, so most are near their group's shard. For the rest,
either they visit their groups or the groups visit them. The groups' sizes decide, at run time.
Every device has the same sizes, so all agree on that and on the trips of each loop.
"""

import dataclasses
import math
from collections.abc import Callable, Sequence
from functools import partial

import jax.numpy as jnp
from jax import Array, lax

from sharding_rules.ir.rule import Factor
from sharding_rules.kernels import collectives
from sharding_rules.kernels.shards import Shards
from sharding_rules.private import Tree

Places = Sequence[int | None]
"""The dim of the rows in the lhs, the rhs and the result, where they have one."""

OnRows = Callable[[Shards, Array, Array, Array], Array]
"""The op on some rows, from its two operands and the bounds of the groups among those rows."""

WAYS = (1, -1)
"""Towards later shards, and towards earlier ones."""


def tile_of(length: int, count: int) -> int:
    """Returns how many rows travel together, where `count` shards have `length` each.

    If rows choose their groups at random, a group's bounds stray by about the root of their number.
    """
    return max(n for n in range(1, math.isqrt(length * count // 2) + 2) if length % n == 0)


def distances(edges: Array, length: int) -> Array:
    """Returns, for each way and tile of a shard, the most shards between such a tile and a group.

    The tiles go from the shard's end inwards, so each has less far to go than the last.

    Args:
        edges: Shard i's groups have the rows from `edges[i]` to `edges[i + 1]`.
        length: The rows of a shard.
    """
    shard = lax.iota(edges.dtype, len(edges) - 1)[:, None]
    firsts = shard * length + jnp.arange(
        0, length, tile := tile_of(length, len(shard)), edges.dtype
    )
    lasts = jnp.minimum(firsts[:, ::-1] + tile, edges[-1]) - 1
    owners = partial(jnp.searchsorted, edges[1:], side="right", method="compare_all")
    return jnp.stack([owners(lasts) - shard, shard - owners(firsts)]).max(1, initial=0)


def traffic(hops: Array, tile: tuple[int, int], groups: int) -> tuple[Array, Array]:
    """Returns the bytes that a device receives if the rows travel, and if the groups do.

    Args:
        hops: What `distances` gives.
        tile: The bytes of a tile's operands, and of its result. That follows it and comes back.
        groups: The bytes of a shard's groups.
    """
    hops = hops.astype(jnp.float32)
    by_rows = hops * tile[0] + jnp.maximum(2 * hops - 1, 0) * tile[1]
    return by_rows.sum(), hops[:, 0].sum() * groups


def dot(
    on_rows: OnRows, places: Places, factor: Factor, shards: Shards, lhs: Array, rhs: Array,
    bounds: Array,
) -> Array:  # fmt: skip
    """Group i has the rows from `bounds[i]` to `bounds[i + 1]`."""
    dtype = shards.params["preferred_element_type"] or jnp.result_type(lhs, rhs)
    if places[2] is None and jnp.issubdtype(dtype, jnp.floating) and jnp.dtype(dtype).itemsize < 4:
        wide = {"preferred_element_type": jnp.dtype(jnp.float32)}  # it adds up many parts
        shards = dataclasses.replace(shards, params={**shards.params, **wide})
    ring = _Ring(on_rows, places, factor, shards, lhs, rhs, bounds)
    result = on_rows(
        shards, lhs, rhs, ring.bounds(ring.index, ring.index * ring.length, ring.length)
    )
    hops = distances(bounds[:: (len(bounds) - 1) // ring.count], ring.length)
    sizes = [x.size * x.dtype.itemsize for x in (lhs, rhs, result)]
    moved = [size * (dim is not None) for size, dim in zip(sizes, places, strict=True)]
    groups, tiles = sum(sizes) - sum(moved), ring.length // ring.tile

    def by(travel: Callable[[int, Array, Array], Array], result: Array) -> Array:
        for way, own in zip(WAYS, hops, strict=True):
            result = travel(way, own, result)
        return result

    if groups >= sum(moved) + moved[2]:  # a whole shard of rows is less to send
        return by(ring.rows_visit, result).astype(dtype)
    by_rows, by_groups = traffic(hops, (sum(moved[:2]) // tiles, moved[2] // tiles), groups)
    ways = partial(by, ring.rows_visit), partial(by, ring.groups_visit)
    return lax.cond(by_rows <= by_groups, *ways, result).astype(dtype)


class _Ring:
    """One device's part in the visits. Each adds to a result, given one way's `distances`."""

    def __init__(
        self, on_rows: OnRows, places: Places, factor: Factor, shards: Shards, lhs: Array,
        rhs: Array, bounds: Array,
    ) -> None:  # fmt: skip
        self._on_rows, self._places, self._shards = on_rows, places, shards
        self._lhs, self._rhs, self._axes = lhs, rhs, shards.axes(factor)
        self.count, self.index = shards.count(factor), shards.index(factor)
        self.length = lhs.shape[places[0] or 0]
        self.tile = tile_of(self.length, self.count)
        self._bounds = jnp.minimum(bounds, self.length * self.count)

    def bounds(self, shard: Array, first: Array, length: int) -> Array:
        """Those of a shard's groups among some rows. Beyond the ends there are neither."""
        count = (len(self._bounds) - 1) // self.count
        own = lax.dynamic_slice_in_dim(self._bounds, shard * count, count + 1)
        return jnp.clip(own - first, 0, length) * ((shard >= 0) & (shard < self.count))

    def _passed(self, way: int, x: Array) -> Array:
        pairs = [(shard, (shard + way) % self.count) for shard in range(self.count)]
        return collectives.permute(x, self._axes, pairs)

    def rows_visit(self, way: int, hops: Array, result: Array) -> Array:
        (shape,), out, tile = self._shards.shapes, self._places[2], self.tile
        shape = tuple(tile if dim == out else size for dim, size in enumerate(shape))
        on_tile = partial(self._on_rows, dataclasses.replace(self._shards, shapes=[shape]))
        onward, back = partial(self._passed, way), partial(self._passed, -way)

        def visit(number: Array, result: Array) -> Array:
            start = self.length - (number + 1) * tile if way > 0 else number * tile

            def hop(done: Array, carry: Tree) -> Tree:
                tiles, total = list(map(onward, carry[0])), carry[1]
                first = (self.index - way * (done + 1)) * self.length + start
                lhs, rhs, *_ = *tiles, self._rhs
                total += on_tile(lhs, rhs, self.bounds(self.index, first, tile))
                if out is not None:
                    total = lax.cond(done + 1 < hops[number], onward, jnp.copy, total)
                return tiles, total

            held = zip((self._lhs, self._rhs), self._places, strict=False)
            tiles = [lax.dynamic_slice_in_dim(x, start, tile, d) for x, d in held if d is not None]
            if out is None:
                return _repeat(hops[number], hop, (tiles, result))[1]
            total = _repeat(hops[number], hop, (tiles, jnp.zeros(shape, result.dtype)))[1]
            total = _repeat(hops[number], lambda _, x: back(x), total)
            total += lax.dynamic_slice_in_dim(result, start, tile, out)
            return lax.dynamic_update_slice_in_dim(result, total, start, out)

        return _repeat(jnp.sum(hops > 0, dtype=hops.dtype), visit, result)

    def groups_visit(self, way: int, hops: Array, result: Array) -> Array:
        def part(distance: Array, rhs: Array) -> Array:
            bounds = self.bounds(self.index + way * distance, self.index * self.length, self.length)
            return self._on_rows(self._shards, self._lhs, rhs, bounds)

        def fetch(done: Array, carry: Tree) -> Tree:
            groups = self._passed(-way, carry[0])
            return groups, carry[1] + part(done + 1, groups)

        def deliver(done: Array, total: Array) -> Array:
            """A group's sum starts from the farthest shard, and grows on its way home."""
            return self._passed(way, total + part(hops[0] - done, self._rhs))

        if self._places[2] is None:
            return result + _repeat(hops[0], deliver, jnp.zeros_like(result))
        return _repeat(hops[0], fetch, (self._rhs, result))[1]


def _repeat(times: Array, step: Callable[[Array, Tree], Tree], start: Tree) -> Tree:
    return lax.fori_loop(jnp.zeros_like(times), times, step, start)
