"""Follows a dim whose places are stored in another order than the program thinks.

A reshape that merges dims puts the shards of a minor one under each row of the major one, which no
sharding describes. With the shards first, one does. Most ops cannot tell the difference.
"""

import math
from collections.abc import Sequence
from typing import NamedTuple

from jax import Array, lax

from sharding_rules import avals
from sharding_rules.analyses import parallel_dims
from sharding_rules.private import core
from sharding_rules.tracing.order_statistic import order_statistic_p


class Order(NamedTuple):
    """Says that `dim` was merged from dims of `sizes`, and holds their shards before their rows.

    With sizes (6, 16) in (1, 8) shards, the dim is stored as (8, 6, 2), and means (6, 8, 2).
    """

    dim: int
    sizes: tuple[int, ...]
    shards: tuple[int, ...]

    @property
    def rows(self) -> tuple[int, ...]:
        """The length of a shard of each of the merged dims."""
        return tuple(size // count for size, count in zip(self.sizes, self.shards, strict=True))

    def stored(self, x: Array, shape: Sequence[int]) -> Array:
        """Returns `x.reshape(shape)`, in this order."""
        count = len(self.sizes)
        parts = [n for pair in zip(self.shards, self.rows, strict=True) for n in pair]
        shards_first = [*range(0, 2 * count, 2), *range(1, 2 * count, 2)]
        return self._permuted(x, shape, parts, shards_first).reshape(shape)

    def restored(self, x: Array, shape: Sequence[int]) -> Array:
        """Returns an array that is in this order in its true one, reshaped to `shape`."""
        count = len(self.sizes)
        interleaved = [part for index in range(count) for part in (index, count + index)]
        return self._permuted(x, x.shape, [*self.shards, *self.rows], interleaved).reshape(shape)

    def _permuted(
        self, x: Array, shape: Sequence[int], parts: Sequence[int], permutation: Sequence[int]
    ) -> Array:
        """`x` in `shape`, but with the dim as its `parts`, which are then permuted."""
        kept = [index for index, size in enumerate(parts) if size > 1]
        x = x.reshape(*shape[: self.dim], *(parts[i] for i in kept), *shape[self.dim + 1 :])
        moved = [self.dim + kept.index(index) for index in permutation if index in kept]
        return x.transpose(*range(self.dim), *moved, *range(self.dim + len(kept), x.ndim))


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


def of_merge(eqn: core.JaxprEqn) -> Order | None:
    """Returns the order in which a reshape would move nothing; None if the true one does."""
    for dim, within in merged_dims(eqn).items():
        source = avals.of_equation(eqn)[0][0]
        shards = tuple(avals.shard_count(source, d) for d in within)
        order = Order(dim, tuple(source.shape[d] for d in within), shards)
        if any(count > 1 and math.prod(order.rows[:n]) > 1 for n, count in enumerate(shards)):
            return order
    return None


def through(eqn: core.JaxprEqn, operand: int, order: Order) -> list[Order | None] | None:
    """Follows the order of one operand through an op.

    Returns:
        The order that each operand must have, and then that which each result has, where None is
        the true one. None in place of the list if the op can tell the order.
    """
    if eqn.primitive is order_statistic_p and operand == 0:
        is_sorted_dim = tuple(eqn.params["dimension_numbers"].start_index_map) == (order.dim,)
        return [order, None, None] if is_sorted_dim else None
    places = parallel_dims.places(eqn, operand, order.dim)
    if places is None:
        return None
    return [None if dim is None else order._replace(dim=dim) for dim in places]


def major_rows(eqn: core.JaxprEqn, order: Order) -> range | None:
    """If an op slices whole rows off the first of the merged dims, returns those that it keeps."""
    if eqn.primitive is not lax.slice_p or order.shards[0] > 1:
        return None
    start = eqn.params["start_indices"][order.dim]
    limit = eqn.params["limit_indices"][order.dim]
    stride = (eqn.params["strides"] or [1] * (order.dim + 1))[order.dim]
    row = math.prod(order.sizes[1:])
    if stride != 1 or start % row or limit % row:
        return None
    return range(start // row, limit // row)
