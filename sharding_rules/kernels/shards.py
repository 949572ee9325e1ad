"""What a rule's local program knows of the plan that it runs under."""

import dataclasses
from collections.abc import Callable, Mapping, Sequence
from typing import Any

from jax import Array, lax

from sharding_rules.planning.factors import Factor
from sharding_rules.planning.layout import Axes, Grid, Shape
from sharding_rules.planning.problem import Assignment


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
    """

    grid: Grid
    assignment: Assignment
    shapes: Sequence[Shape]
    op: Callable[..., Any]
    params: Mapping[str, Any]
    index_type: Any

    def bind(self, *blocks: Array, **changes: Any) -> Any:
        """Applies the stock primitive to blocks. Keywords replace its parameters."""
        return self.op(*blocks, **{**self.params, **changes})

    def axes(self, factor: Factor) -> Axes:
        return self.grid.splitting(self.assignment.get(factor, ()))

    def count(self, factor: Factor) -> int:
        return self.grid.count(self.axes(factor))

    def index(self, factor: Factor) -> Array:
        """Which shard of a sharded factor this device holds, as an `index_type`."""
        return lax.axis_index(self.axes(factor)).astype(self.index_type)

    def arange(self, length: int) -> Array:
        return lax.iota(self.index_type, length)

    def crossed(self, dims: Sequence[Factor]) -> list[tuple[int, Factor]]:
        """The dims that are sharded and need their factor's kernel, with that factor."""
        return [(d, factor) for d, factor in enumerate(dims) if factor.kernel and self.axes(factor)]
