"""How an array is spread over the devices, which can be more than a JAX type can say."""

import functools
import math
from typing import NamedTuple

from sharding_rules.ir import resharding, spans
from sharding_rules.ir.mesh import Axes, Grid, Shape, Spec, mesh_axis, placed, with_dim
from sharding_rules.ir.resharding import Step, Steps
from sharding_rules.ir.rule import Combine
from sharding_rules.ir.spans import Span, Tiling


class Sharding(NamedTuple):
    """Says which devices hold each element of an array, or do each part of an op's work.

    Attributes:
        spec: The axes on each dim. In a schedule it has none of size 1.
        partial: The axes along which the devices hold partial results, in mesh order.
        combine: How those results are reduced.
        tilings: For each dim, the rows that its shards hold; None where they divide it evenly.
            It is empty if every dim is even.
    """

    spec: Spec
    partial: Axes = ()
    combine: Combine = "sum"
    tilings: tuple[Tiling | None, ...] = ()

    @classmethod
    def of(cls, grid: Grid, spec: Spec) -> "Sharding":
        """Returns the sharding in a schedule of a value whose type has `spec`."""
        return cls(tuple(map(grid.splitting, spec)))

    def dims(self) -> list[tuple[Axes, Tiling | None]]:
        """Returns each dim's axes, with its tiling if that is uneven."""
        return list(zip(self.spec, self.tilings or (None,) * len(self.spec), strict=True))

    def with_dim(self, dim: int, axes: Axes, tiling: Tiling | None = None) -> "Sharding":
        """Returns this sharding with other axes on one dim, evenly unless `tiling` is given."""
        spec = with_dim(self.spec, dim, axes)
        if not (tiling or self.tilings):
            return Sharding(spec, self.partial, self.combine)
        tilings = self.tilings or (None,) * len(self.spec)
        tilings = (*tilings[:dim], tiling, *tilings[dim + 1 :])
        return Sharding(spec, self.partial, self.combine, tilings if any(tilings) else ())

    def tiling(self, grid: Grid, shape: Shape, dim: int) -> Tiling:
        """Returns the rows that the shards of one dim hold, evenly or not."""
        stated = self.tilings[dim] if self.tilings else None
        return stated or Tiling.compact(shape[dim], grid.count(self.spec[dim]))

    def farthest(self, grid: Grid) -> int:
        """Returns the largest offset in any of its uneven dims."""
        return max((t.farthest(grid.count(axes)) for axes, t in self.dims() if t), default=0)

    def block(self, grid: Grid, shape: Shape) -> Shape:
        """Returns the shape that one device holds, padding included."""
        if not self.tilings:
            return grid.block(shape, self.spec)
        return tuple(self.tiling(grid, shape, dim).length for dim in range(len(shape)))

    def stored(self, grid: Grid, shape: Shape) -> tuple[Shape, Spec]:
        """Returns the shape and spec of the evenly sharded JAX array that holds the blocks.

        Partial results stack on a last dim. A mesh axis that is used as sub-axes goes on the
        dim of the first, since a type has no sub-axes.
        """
        block = self.block(grid, shape)
        spec = self.spec
        if self.partial:
            block = (*block, 1)
            spec = (*spec, self.partial)
        homes: dict[str, int] = {}
        for axis, dim in placed(spec):
            homes.setdefault(mesh_axis(axis), dim)
        spec = tuple(tuple(a for a in homes if homes[a] == dim) for dim in range(len(spec)))
        return tuple(n * grid.count(axes) for n, axes in zip(block, spec, strict=True)), spec


@functools.lru_cache(maxsize=65536)
def steps_between(grid: Grid, shape: Shape, source: Sharding, target: Sharding) -> Steps:
    """Returns the steps that reshard an array. Their shares are of its size without padding.

    Collectives need even blocks. So a dim whose axes change is first given a tiling that both
    ends can share, and a dim that keeps its axes is given its new tiling last.
    """
    if source == target or 0 in shape:
        return ()
    ends = source.spec, target.spec, source.partial, target.partial
    is_sum = source.combine in ("sum", "owner")
    if not (source.tilings or target.tilings):
        # Only what divides a size matters to the steps, so most arrays of one rank share them.
        like = tuple([math.gcd(size, grid.devices) for size in shape])
        return resharding.with_reduction(grid, like, *ends, is_sum)
    dims = range(len(shape))
    first, last = ([end.tiling(grid, shape, d) for d in dims] for end in (source, target))
    counts = [(grid.count(source.spec[d]), grid.count(target.spec[d])) for d in dims]
    leaving = list(first)
    arriving = list(first)
    for dim in dims:
        if source.spec[dim] != target.spec[dim]:
            start, size = _shared_extent(shape[dim], counts[dim], first[dim], last[dim])
            leaving[dim], arriving[dim] = (Tiling(start, size // n, size // n) for n in counts[dim])
    padded = tuple(tiling.length * n for tiling, (n, _) in zip(leaving, counts, strict=True))
    middle = resharding.with_reduction(grid, padded, *ends, is_sum)
    scale = math.prod(padded) / math.prod(shape)
    return (
        *_retiling(grid, shape, source.spec, first, leaving),
        *(step._replace(share=step.share * scale) for step in middle),
        *_retiling(grid, shape, target.spec, arriving, last),
    )


def _shared_extent(
    size: int, counts: tuple[int, int], first: Tiling, last: Tiling
) -> tuple[int, int]:
    """The start and size of a padded dim that both counts of shards divide.

    Where it can be, it is that of one end, which then needs no step of its own.
    """
    unit = math.lcm(*counts)
    for tiling, count in zip((first, last), counts, strict=True):
        extent = tiling.step * count
        if count > 1 and tiling.start <= 0 and tiling.start + extent >= size and extent % unit == 0:
            return tiling.start, extent
    return 0, size + -size % unit


def _retiling(
    grid: Grid, shape: Shape, spec: Spec, before: list[Tiling], after: list[Tiling]
) -> list[Step]:
    """A step for each dim whose tiling changes. Those that shrink a block go first."""
    steps = []
    block = [tiling.length for tiling in before]
    for dim in sorted(range(len(shape)), key=lambda d: after[d].length >= before[d].length):
        if before[dim] != after[dim]:
            span = Span(shape[dim], grid.count(spec[dim]), *after[dim], held=before[dim])
            share = spans.rows(span) * math.prod(block) / block[dim] / math.prod(shape)
            kind = resharding.PERMUTE if share else resharding.SLICE
            steps.append(Step(kind, spec[dim], spec, spec, share, (dim, span)))
            block[dim] = span.length
    return steps
