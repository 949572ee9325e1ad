"""Follows a dim whose places are stored in another order than the program thinks.

A reshape that merges dims puts the shards of a minor one under each row of the major one, and a
`concatenate` puts all the shards of one array before those of the next. No sharding describes
either. With the shards first, one does, and most ops cannot tell the difference.
"""

import itertools
import math
from collections.abc import Sequence
from typing import NamedTuple

import jax.numpy as jnp
from jax import Array, lax

from sharding_rules import avals, registry
from sharding_rules.analyses import parallel_dims
from sharding_rules.ir.mesh import Shape
from sharding_rules.kernels import bits, blocks
from sharding_rules.private import core
from sharding_rules.tracing.order_statistic import order_statistic_p


class Piece(NamedTuple):
    """A run of a dim that was merged from dims of `sizes`, with their shards before their rows.

    With sizes (6, 16) in (1, 8) shards, it is stored as (8, 6, 2), and means (6, 8, 2).
    """

    sizes: tuple[int, ...]
    shards: tuple[int, ...]

    @classmethod
    def plain(cls, size: int) -> "Piece":
        """Returns a piece that is in its true order."""
        return cls((size,), (1,))

    @property
    def is_plain(self) -> bool:
        return len(self.sizes) == 1

    @property
    def size(self) -> int:
        return math.prod(self.sizes)

    @property
    def rows(self) -> tuple[int, ...]:
        """The length of a shard of each of the merged dims."""
        return tuple(size // count for size, count in zip(self.sizes, self.shards, strict=True))

    def stored(self, x: Array, shape: Shape, dim: int) -> Array:
        """Returns `x.reshape(shape)`, with `dim` in this order."""
        count = len(self.sizes)
        parts = [n for pair in zip(self.shards, self.rows, strict=True) for n in pair]
        shards_first = [*range(0, 2 * count, 2), *range(1, 2 * count, 2)]
        return _permuted(x, shape, dim, parts, shards_first).reshape(shape)

    def restored(self, x: Array, shape: Shape, dim: int) -> Array:
        """Returns an array whose `dim` is in this order in its true one, reshaped to `shape`."""
        count = len(self.sizes)
        interleaved = [part for index in range(count) for part in (index, count + index)]
        return _permuted(x, x.shape, dim, [*self.shards, *self.rows], interleaved).reshape(shape)

    def places(self, stored: Array) -> Array:
        """Returns the true place of each of some stored ones."""
        count = len(self.sizes)
        digits = jnp.unravel_index(stored, (*self.shards, *self.rows))
        place = jnp.zeros_like(stored)
        for index, (size, rows) in enumerate(zip(self.sizes, self.rows, strict=True)):
            place = place * size + digits[index] * rows + digits[count + index]
        return place


class Order(NamedTuple):
    """Says that a dim was joined from `pieces`, and holds a shard of each before the next shards.

    With pieces of 16 and 32 rows in 8 shards, it is stored as (8, 2 + 4). The pieces that the
    shards do not divide are joined, and then divided as one, so that the last shard is short.
    """

    pieces: tuple[Piece, ...]
    shards: int

    @property
    def bounds(self) -> list[int]:
        """The true place at which each piece starts, and then the size of the dim."""
        return list(itertools.accumulate((piece.size for piece in self.pieces), initial=0))

    @property
    def is_true(self) -> bool:
        """Whether it is the order that the program thinks the dim has."""
        are_plain = all(piece.is_plain for piece in self.pieces)
        return are_plain and (len(self.pieces) == 1 or not self._even())

    @property
    def as_merge(self) -> Piece | None:
        """The same order as that of one merged dim, which a join of equal pieces is too."""
        first = self.pieces[0]
        if len(self.pieces) == 1:
            return first
        if first.is_plain and set(self.pieces) == {first} and first.size % self.shards == 0:
            return Piece((len(self.pieces), first.size), (1, self.shards))
        return None

    @property
    def has_sorted_shards(self) -> bool:
        """Whether the shards are even, and each has its own places in their true order."""
        if len(self.pieces) == 1:
            return math.prod(self.pieces[0].shards) == self.shards
        are_plain = all(piece.is_plain for piece in self.pieces)
        return are_plain and len(self._even()) == len(self.pieces)

    def between(self, start: int, stop: int) -> slice | None:
        """Returns the pieces that make up a range of true places; None if it cuts one."""
        bounds = self.bounds
        if start not in bounds or stop not in bounds:
            return None
        return slice(bounds.index(start), bounds.index(stop))

    def of(self, pieces: slice) -> "Order":
        """Returns the order of some of its pieces."""
        return Order(self.pieces[pieces], self.shards)

    def joined(self, parts: Sequence[Array], dim: int) -> Array:
        """Returns the dim in this order, from an array for each piece in that piece's order."""
        even = self._even()
        if len(parts) == 1 or not even:
            return lax.concatenate(parts, dim)
        runs = [self._by_shard(parts[index], dim) for index in even]
        if odd := [part for index, part in enumerate(parts) if index not in even]:
            runs.append(self._by_shard(lax.concatenate(odd, dim), dim))
        padded = lax.collapse(lax.concatenate(runs, dim + 1), dim, dim + 2)
        return _cut(padded, 0, self.bounds[-1], dim)

    def parted(self, x: Array, dim: int) -> list[Array]:
        """Undoes `joined`."""
        even = self._even() if len(self.pieces) > 1 else []
        parts: dict[int, Array] = {}
        if even:
            runs = self._by_shard(x, dim)
            start = 0
            for index in even:
                stop = start + self.pieces[index].size // self.shards
                parts[index] = lax.collapse(_cut(runs, start, stop, dim + 1), dim, dim + 2)
                start = stop
            x = lax.collapse(_cut(runs, start, runs.shape[dim + 1], dim + 1), dim, dim + 2)
        start = 0
        for index, piece in enumerate(self.pieces):
            if index not in even:
                parts[index] = _cut(x, start, start + piece.size, dim)
                start += piece.size
        return [parts[index] for index in range(len(self.pieces))]

    def stored(self, x: Array, dim: int) -> Array:
        """Returns an array whose `dim` is in its true order in this one."""
        if merge := self.as_merge:
            return merge.stored(x, x.shape, dim)
        parts = (_cut(x, *ends, dim) for ends in itertools.pairwise(self.bounds))
        pairs = zip(self.pieces, parts, strict=True)
        return self.joined([piece.stored(part, part.shape, dim) for piece, part in pairs], dim)

    def restored(self, x: Array, dim: int) -> Array:
        """Undoes `stored`."""
        if merge := self.as_merge:
            return merge.restored(x, x.shape, dim)
        pairs = zip(self.pieces, self.parted(x, dim), strict=True)
        return lax.concatenate(
            [piece.restored(part, part.shape, dim) for piece, part in pairs], dim
        )

    def places(self, stored: Array) -> Array:
        """Returns the true place of each of some stored ones, if it `has_sorted_shards`."""
        if merge := self.as_merge:
            return merge.places(stored)
        shard, row = jnp.divmod(stored, self.bounds[-1] // self.shards)
        place = stored
        for start, stop in itertools.pairwise(self.bounds):
            within = row - start // self.shards
            length = (stop - start) // self.shards
            place = jnp.where(within >= 0, start + shard * length + within, place)
        return place

    def _even(self) -> list[int]:
        """The indices of the pieces of which each shard has an equal part."""
        sizes = [piece.size for piece in self.pieces]
        even = [index for index, size in enumerate(sizes) if size % self.shards == 0]
        rest = sum(size for size in sizes if size % self.shards)
        # The padding of the rest must fit in the last shard, or it would leave holes in the dim.
        for index in sorted(even, key=sizes.__getitem__):
            if -rest % self.shards <= math.ceil(rest / self.shards):
                break
            even.remove(index)
            rest += sizes[index]
        return even

    def _by_shard(self, x: Array, dim: int) -> Array:
        """`x` with a dim split into shards and rows. It is padded at its end for that."""
        spare = -x.shape[dim] % self.shards

        def padded(data: Array) -> Array:
            padding = [(0, spare * (d == dim), 0) for d in range(data.ndim)]
            return lax.pad(data, blocks.zero(data), padding)

        if spare:
            x = bits.on_key_data(padded, x)  # jax 0.10 cannot pad keys
        rows = x.shape[dim] // self.shards
        return x.reshape(*x.shape[:dim], self.shards, rows, *x.shape[dim + 1 :])


Orders = dict[int, Order]
"""The order of each of an array's dims that is not in its true one."""


def _cut(x: Array, start: int, stop: int, dim: int) -> Array:
    is_all = stop - start == x.shape[dim]
    return x if is_all else lax.slice_in_dim(x, start, stop, axis=dim)


def _permuted(
    x: Array, shape: Shape, dim: int, parts: Sequence[int], permutation: Sequence[int]
) -> Array:
    """`x` in `shape`, but with `dim` as its `parts`, which are then permuted."""
    kept = [index for index, size in enumerate(parts) if size > 1]
    x = x.reshape((*shape[:dim], *(parts[i] for i in kept), *shape[dim + 1 :]))
    moved = [dim + kept.index(index) for index in permutation if index in kept]
    return x.transpose((*range(dim), *moved, *range(dim + len(kept), x.ndim)))


def merged_dims(eqn: core.JaxprEqn | None) -> dict[int, list[int]]:
    """For each dim that a reshape makes of several whole dims of its operand, returns those."""
    if eqn is None or eqn.primitive is not lax.reshape_p or eqn.params["dimensions"] is not None:
        return {}
    (source, *_), (result,) = avals.of_equation(eqn)
    if not core.is_constant_shape(source.shape) or not source.size:
        return {}
    # A dim covers a range of the number of elements that the dims up to it have.
    starts = [math.prod(source.shape[:dim]) for dim in range(source.ndim + 1)]
    found = {}
    for dim, size in enumerate(result.shape):
        start = math.prod(result.shape[:dim])
        end = start * size
        within = [d for d in range(source.ndim) if start <= starts[d] < starts[d + 1] <= end]
        if start in starts and end in starts and len(within) > 1:
            found[dim] = within
    return found


def of_merge(eqn: core.JaxprEqn | None) -> tuple[int, Order] | None:
    """Returns the dim and the order in which a reshape moves nothing; None if the true one does."""
    for dim, within in merged_dims(eqn).items():
        assert eqn
        source = avals.of_equation(eqn)[0][0]
        shards = tuple(avals.shard_count(source, d) for d in within)
        piece = Piece(tuple(source.shape[d] for d in within), shards)
        if any(count > 1 and math.prod(piece.rows[:n]) > 1 for n, count in enumerate(shards)):
            return dim, Order((piece,), math.prod(shards))
    return None


def through(eqn: core.JaxprEqn, given: Sequence[Orders]) -> list[Orders]:
    """Follows the orders of its operands through an op.

    Returns:
        The orders that each operand must have, and then those that each result has. They lack the
        dims whose order the op can tell. Where two operands disagree, the first decides.
    """
    wanted: list[Orders] = [{} for _ in (*eqn.invars, *eqn.outvars)]
    for index, orders in enumerate(given):
        for dim, order in orders.items():
            if dim in wanted[index]:
                continue
            for own, place in zip(wanted, _places(eqn, index, dim) or (), strict=False):
                if place is not None:
                    own[place] = order
    return wanted


def _places(eqn: core.JaxprEqn, operand: int, dim: int) -> list[int | None] | None:
    if registry.facts_of(eqn.primitive).passes_each:
        return [dim if index == operand else None for index in range(len(eqn.invars))] * 2
    if eqn.primitive is order_statistic_p and operand == 0:
        if tuple(eqn.params["dimension_numbers"].start_index_map) == (dim,):
            return [dim, None, None]
    return parallel_dims.places(eqn, operand, dim)


def major_rows(order: Order, start: int, stop: int) -> range | None:
    """If a range of places is whole rows of the first of some merged dims, returns those rows."""
    (piece, *others) = order.pieces
    row = math.prod(piece.sizes[1:])
    if others or piece.shards[0] > 1 or start % row or stop % row:
        return None
    return range(start // row, stop // row)
