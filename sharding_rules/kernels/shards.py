"""What a rule's local program knows of the strategy that it runs under."""

import dataclasses
import numbers
from collections.abc import Mapping, Sequence

import jax.numpy as jnp
from jax import Array, lax
from jax.typing import DTypeLike

from sharding_rules.ir.mesh import Axes, Grid, Shape, joined
from sharding_rules.ir.rule import Factor, RuleError
from sharding_rules.ir.spans import Span, Tiling
from sharding_rules.ir.variant import Assignment
from sharding_rules.kernels import blocks, collectives, exchanges, positions
from sharding_rules.private import Fn, Param, Params, Tree, Value

Bind = Fn
"""A primitive's `bind`, which gives an array or a list of them."""


@dataclasses.dataclass(frozen=True)
class Shards:
    """One device's view of a strategy.

    Attributes:
        grid: The mesh's Explicit axes.
        assignment: The axes on each factor.
        shapes: The shape of the block of each result that the device must compute.
        op: The stock primitive's `bind`.
        params: Its parameters.
        index_type: The integer dtype that holds any offset into the op's arrays.
        tilings: For each factor that is not evenly divided, its tiling and its size. An operand
            then arrives with any halo that it needs.
    """

    grid: Grid
    assignment: Assignment
    shapes: Sequence[Shape]
    op: Bind
    params: Params
    index_type: DTypeLike
    tilings: Mapping[Factor, tuple[Tiling, int]]

    def bind(self, *args: Array, **changes: Param) -> Tree:
        """Applies the stock primitive to blocks. Keywords replace its parameters."""
        return self.op(*args, **{**self.params, **changes})

    def axes(self, factor: Factor) -> Axes:
        """The mesh axes on a factor, for any of `jax.lax`'s collectives; none if it is whole."""
        return joined(self.grid.splitting(self.assignment.get(factor, ())))

    def count(self, factor: Factor) -> int:
        """How many shards a factor is in."""
        return self.grid.count(self.axes(factor))

    def index(self, factor: Factor) -> Array:
        """Which shard of a factor this device holds, as an `index_type`."""
        axes = self.axes(factor)
        return jnp.asarray(positions.index(axes) if axes else 0, self.index_type)

    def halo(
        self,
        factor: Factor,
        block: Array,
        dim: int,
        before: int,
        after: int,
        *,
        fill: Value = 0,
        wrap: bool = False,
    ) -> Array:
        """`block` with the rows that lie `before` and `after` it along `dim`, which has `factor`.

        Beyond the ends of the whole dim they are `fill`, or with `wrap` those of the other end.
        """
        if not all(isinstance(n, numbers.Integral) for n in (dim, before, after)):
            raise RuleError(f"A halo's dim and widths are integers, but are {dim, before, after}.")
        if min(before, after) < 0 or not -block.ndim <= dim < block.ndim:
            raise RuleError(
                f"A halo needs widths of zero or more and a dim of the block, but got {before} and "
                f"{after}, and dim {dim} of shape {block.shape}."
            )
        count = self.count(factor)
        length = block.shape[dim]
        span = Span(count * length, count, -before, length, before + length + after, wrap)
        fill = jnp.asarray(fill, block.dtype)
        return exchanges.fetch(self.axes(factor), block, dim % block.ndim, span, fill)

    def rotate(self, factor: Factor, block: Array, by: int = 1) -> Array:
        """The `block` of the shard that is `by` before this one along `factor`, round a ring."""
        if (count := self.count(factor)) == 1:
            return block
        pairs = [(shard, (shard + by) % count) for shard in range(count)]
        return collectives.permute(block, self.axes(factor), pairs)

    def tiling(self, factor: Factor) -> Tiling | None:
        return self.tilings[factor][0] if factor in self.tilings else None

    def size(self, factor: Factor, length: int) -> int:
        """The size of a whole dim that holds `factor`, of which a block has `length` rows."""
        return self.tilings[factor][1] if factor in self.tilings else length * self.count(factor)

    def rows(self, factor: Factor, tiling: Tiling) -> Array:
        """The place in the whole dim of each of this device's rows, in `tiling`."""
        return self.arange(tiling.length) + (tiling.start + self.index(factor) * tiling.step)

    def owned(self, factor: Factor, block: Array, dim: int, fill: Array) -> Array:
        """`block` with `fill` for padding, and for the rows that another shard also holds."""
        if factor not in self.tilings:
            return block
        tiling, size = self.tilings[factor]
        rows = self.rows(factor, tiling)
        is_last = self.index(factor) == self.count(factor) - 1
        if tiling.length > tiling.step:
            rows = jnp.where((self.arange(tiling.length) < tiling.step) | is_last, rows, -1)
        return blocks.within(block, dim, rows.repeat(block.shape[dim] // tiling.length), size, fill)

    def arange(self, length: int) -> Array:
        return lax.iota(self.index_type, length)

    def crossed(self, dims: Sequence[Factor]) -> list[tuple[int, Factor]]:
        """The dims that are sharded and need their factor's kernel, with that factor."""
        return [(d, factor) for d, factor in enumerate(dims) if factor.kernel and self.axes(factor)]
