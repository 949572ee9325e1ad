"""What a rule's local program knows of the plan that it runs under."""

import dataclasses
from collections.abc import Callable, Mapping, Sequence
from typing import Any

from jax import Array, lax

from sharding_rules.kernels import blocks
from sharding_rules.planning.factors import Factor
from sharding_rules.planning.layout import Axes, Grid, Shape
from sharding_rules.planning.problem import Assignment
from sharding_rules.planning.spans import Frame


@dataclasses.dataclass(frozen=True)
class Shards:
    """One device's view of a plan.

    Attributes:
        grid: The mesh's Explicit axes.
        assignment: The axes on each factor.
        shapes: The shape of the block of each result that the device must compute.
        op: The stock primitive's `bind`.
        params: Its parameters.
        index_type: The integer dtype that holds any offset into the op's arrays.
        frames: For each factor that is not evenly divided, its frame and its size. An operand
            then arrives with any halo that it needs.
    """

    grid: Grid
    assignment: Assignment
    shapes: Sequence[Shape]
    op: Callable[..., Any]
    params: Mapping[str, Any]
    index_type: Any
    frames: Mapping[Factor, tuple[Frame, int]]

    def bind(self, *args: Array, **changes: Any) -> Any:
        """Applies the stock primitive to blocks. Keywords replace its parameters."""
        return self.op(*args, **{**self.params, **changes})

    def axes(self, factor: Factor) -> Axes:
        return self.grid.splitting(self.assignment.get(factor, ()))

    def count(self, factor: Factor) -> int:
        return self.grid.count(self.axes(factor))

    def index(self, factor: Factor) -> Array:
        """Which shard of a sharded factor this device holds, as an `index_type`."""
        return lax.axis_index(self.axes(factor)).astype(self.index_type)

    def frame(self, factor: Factor) -> Frame | None:
        return self.frames[factor][0] if factor in self.frames else None

    def size(self, factor: Factor, length: int) -> int:
        """The size of a whole dim that holds `factor`, of which a block has `length` rows."""
        return self.frames[factor][1] if factor in self.frames else length * self.count(factor)

    def rows(self, factor: Factor, frame: Frame) -> Array:
        """The place in the whole dim of each of this device's rows, in `frame`."""
        return self.arange(frame.length) + (frame.start + self.index(factor) * frame.step)

    def owned(self, factor: Factor, block: Array, dim: int, fill: Array) -> Array:
        """`block` with `fill` for garbage, and for the rows that another shard also holds."""
        if factor not in self.frames:
            return block
        frame, size = self.frames[factor]
        rows, is_last = self.rows(factor, frame), self.index(factor) == self.count(factor) - 1
        mask = (rows >= 0) & (rows < size) & ((self.arange(frame.length) < frame.step) | is_last)
        mask = mask.repeat(block.shape[dim] // frame.length)
        return blocks.select(blocks.along(mask, dim, block.ndim), block, fill)

    def arange(self, length: int) -> Array:
        return lax.iota(self.index_type, length)

    def crossed(self, dims: Sequence[Factor]) -> list[tuple[int, Factor]]:
        """The dims that are sharded and need their factor's kernel, with that factor."""
        return [(d, factor) for d, factor in enumerate(dims) if factor.kernel and self.axes(factor)]
