"""A ragged dot whose rows and groups are on the same axes.

The rows are sorted by group and divided evenly, so most are on their group's shard. For the rest,
either tiles of rows go round the ring to their groups, or groups go to their rows, whichever sends
less. The groups' sizes decide that at run time. All the devices take the same turns.
"""

import dataclasses
import math
from collections.abc import Callable, Sequence
from functools import partial

import jax.numpy as jnp
from jax import Array, lax

from sharding_rules import private
from sharding_rules.ir.rule import Factor
from sharding_rules.kernels import collectives
from sharding_rules.kernels.shards import Shards
from sharding_rules.private import Tree

Places = Sequence[int | None]
"""The dim of the rows in the lhs, the rhs and the result, where they have one."""

Add = Callable[[Shards, Array, Array, Array, Array], Array]
"""From the two operands, the bounds of the groups among their rows, and a result that lacks those
rows, to one that has them."""

WAYS = (1, -1)
"""For the rows whose groups are on later shards, and on earlier ones."""


def tile_of(length: int, count: int) -> int:
    """Returns how many rows travel together, where `count` shards have `length` each.

    If rows choose their groups at random, a group's bounds stray by about the root of their number.
    """
    return max(n for n in range(1, math.isqrt(length * count // 2) + 2) if length % n == 0)


def may_send_groups(nbytes: Sequence[float], places: Places) -> bool:
    """Whether groups can be less to send than rows, from the bytes of the three arrays."""
    rows = [size * (dim is not None) for size, dim in zip(nbytes, places, strict=True)]
    return sum(nbytes) - sum(rows) < sum(rows) + rows[2]


def distances(bounds: Array, length: int, count: int) -> tuple[Array, Array]:
    """Returns, for each way, the most shards that each tile of a shard must pass, and each group.

    Both go from the shard's end inwards, so each has less far to go than the last.

    Args:
        bounds: Group i has the rows from `bounds[i]` to `bounds[i + 1]`.
        length: The rows of a shard.
        count: The number of shards.
    """
    shard = lax.iota(bounds.dtype, count)[:, None]
    tile = tile_of(length, count)
    total = bounds[-1]
    firsts = shard * length + jnp.arange(0, length, tile, bounds.dtype)
    lasts = jnp.minimum(firsts[:, ::-1] + tile, total) - 1
    starts = bounds[:-1].reshape(count, -1)
    ends = bounds[1:].reshape(count, -1)
    owners = partial(jnp.searchsorted, ends[:, -1], side="right", method="compare_all")
    of_tiles = owners(lasts) - shard, shard - owners(firsts)
    of_groups = (shard - starts // length) * (starts < total), (ends[:, ::-1] - 1) // length - shard
    return jnp.stack(of_tiles).max(1, initial=0), jnp.stack(of_groups).max(1, initial=0)


def traffic(hops: Sequence[Array], tile: tuple[int, int], group: int) -> tuple[Array, Array]:
    """Returns the bytes that a device receives if the rows travel, and if the groups do.

    Args:
        hops: What `distances` gives.
        tile: The bytes of a tile's operands, and of its result. That follows it and comes back.
        group: The bytes of one group.
    """
    of_tiles, of_groups = (each.astype(jnp.float32) for each in hops)
    by_rows = of_tiles * tile[0] + jnp.maximum(2 * of_tiles - 1, 0) * tile[1]
    return by_rows.sum(), of_groups.sum() * group


def result_dtype(shards: Shards, lhs: Array, rhs: Array) -> jnp.dtype:
    """Returns that of the op. Its operands may have dtypes that `jax.numpy` would not promote."""
    params = shards.params
    return private.dot_dtype(lhs, rhs, params["precision"], params["preferred_element_type"])


def dot(
    own: Callable[[Shards, Array, Array, Array], Array], add: Add, places: Places, factor: Factor,
    shards: Shards, lhs: Array, rhs: Array, bounds: Array,
) -> Array:  # fmt: skip
    """`own` is the op on a whole shard, `add` that on a few rows, and `bounds` has all groups'."""
    dtype = result_dtype(shards, lhs, rhs)
    if places[2] is None and jnp.issubdtype(dtype, jnp.floating) and jnp.dtype(dtype).itemsize < 4:
        wide = {"preferred_element_type": jnp.dtype(jnp.float32)}  # it adds up many parts
        shards = dataclasses.replace(shards, params={**shards.params, **wide})
    ring = _Ring(add, places, factor, shards, lhs, rhs, bounds)
    result = own(shards, lhs, rhs, ring.own_bounds(ring.index * ring.length, ring.length))
    hops = tuple(map(collectives.agreed, distances(ring.bounds, ring.length, ring.count)))

    def by(
        travel: Callable[[int, Array, Array, Array], Array], hops: Array, result: Array
    ) -> Array:
        for way, each in zip(WAYS, hops, strict=True):
            result = _repeat(
                jnp.sum(each > 0, dtype=each.dtype), partial(travel, way, each), result
            )
        return result

    ways = partial(by, ring.tile_visits, hops[0]), partial(by, ring.group_visits, hops[1])
    nbytes = [x.size * x.dtype.itemsize for x in (lhs, rhs, result)]
    if not may_send_groups(nbytes, places):
        return ways[0](result).astype(dtype)
    tiles = [size * ring.tile // ring.length for size in nbytes]
    if places[2] is None:
        costs = traffic(hops, (tiles[0] + tiles[1], 0), nbytes[2] // ring.groups)
    else:
        costs = traffic(hops, (tiles[0], tiles[2]), nbytes[1] // ring.groups)
    return lax.cond(costs[0] <= costs[1], *ways, result).astype(dtype)


class _Ring:
    """One device's part in the visits.

    Each kind takes a way, its `distances`, the number of a tile or group, and the result so far.
    """

    def __init__(
        self, add: Add, places: Places, factor: Factor, shards: Shards, lhs: Array, rhs: Array,
        bounds: Array,
    ) -> None:  # fmt: skip
        self._add = add
        self._places = places
        self._shards = shards
        self._lhs = lhs
        self._rhs = rhs
        self._rotate = partial(shards.rotate, factor)
        self.count = shards.count(factor)
        self.index = shards.index(factor)
        self.length = lhs.shape[places[0] or 0]
        self.groups = (len(bounds) - 1) // self.count
        self.tile = tile_of(self.length, self.count)
        self.bounds = jnp.minimum(bounds, self.length * self.count)

    def own_bounds(self, first: Array, length: int) -> Array:
        """Those of this shard's groups, among so many rows from `first`."""
        own = lax.dynamic_slice_in_dim(self.bounds, self.index * self.groups, self.groups + 1)
        return jnp.clip(own - first, 0, length)

    def _added(self, lhs: Array, rhs: Array, bounds: Array, result: Array) -> Array:
        shards = dataclasses.replace(self._shards, shapes=[result.shape])
        return self._add(shards, lhs, rhs, bounds, result)

    def tile_visits(self, way: int, hops: Array, number: Array, result: Array) -> Array:
        out = self._places[2]
        tile = self.tile
        onward = partial(self._rotate, by=way)
        start = self.length - (number + 1) * tile if way > 0 else number * tile

        def hop(done: Array, carry: Tree) -> Tree:
            tiles = list(map(onward, carry[0]))
            first = (self.index - way * (done + 1)) * self.length + start  # none, past the ends
            lhs, rhs, *_ = *tiles, self._rhs
            total = self._added(lhs, rhs, self.own_bounds(first, tile), carry[1])
            if out is not None:
                total = lax.cond(done + 1 < hops[number], onward, jnp.copy, total)
            return tiles, total

        held = zip((self._lhs, self._rhs), self._places, strict=False)
        tiles = [lax.dynamic_slice_in_dim(x, start, tile, d) for x, d in held if d is not None]
        if out is None:
            return _repeat(hops[number], hop, (tiles, result))[1]
        old = lax.dynamic_slice_in_dim(result, start, tile, out)
        total = _repeat(hops[number], hop, (tiles, jnp.zeros_like(old)))[1]
        total = _repeat(hops[number], lambda _, x: self._rotate(x, -way), total)
        return lax.dynamic_update_slice_in_dim(result, old + total, start, out)

    def group_visits(self, way: int, hops: Array, number: Array, result: Array) -> Array:
        slot = number if way > 0 else self.groups - 1 - number

        def bounds(distance: Array) -> Array:
            shard = self.index + way * distance
            ends = lax.dynamic_slice_in_dim(self.bounds, shard * self.groups + slot, 2)
            is_real = (shard >= 0) & (shard < self.count)
            return jnp.clip(ends - self.index * self.length, 0, self.length) * is_real

        def fetch(done: Array, carry: Tree) -> Tree:
            group = self._rotate(carry[0], -way)
            return group, self._added(self._lhs, group, bounds(done + 1), carry[1])

        def deliver(done: Array, total: Array) -> Array:
            """A group's sum starts from the farthest shard, and grows on its way home."""
            total = self._added(self._lhs, self._rhs, bounds(hops[number] - done), total)
            return self._rotate(total, way)

        if self._places[2] is None:
            old = lax.dynamic_slice_in_dim(result, slot, 1)
            total = _repeat(hops[number], deliver, jnp.zeros_like(old))
            return lax.dynamic_update_slice_in_dim(result, old + total, slot, 0)
        (dim,) = self._shards.params["ragged_dot_dimension_numbers"].rhs_group_dimensions
        group = lax.dynamic_slice_in_dim(self._rhs, slot, 1, dim)
        return _repeat(hops[number], fetch, (group, result))[1]


def _repeat(times: Array, step: Callable[[Array, Tree], Tree], start: Tree) -> Tree:
    return lax.fori_loop(jnp.zeros_like(times), times, step, start)
