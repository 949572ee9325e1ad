"""How a value lies inside a scheduled program, which can be more than a type can say."""

import functools
import math
from typing import NamedTuple

from sharding_rules.planning import routes, spans
from sharding_rules.planning.factors import Combine
from sharding_rules.planning.layout import Axes, Grid, Shape, Spec, mesh_axis, placed
from sharding_rules.planning.routes import Route, Step
from sharding_rules.planning.spans import Frame, Span


class Placement(NamedTuple):
    """Where each element of a value is.

    Attributes:
        spec: The axes on each dim, without those of size 1.
        partial: The axes along which the devices hold partial results, in mesh order.
        combine: How those join.
        frames: For each dim, the rows that its shards hold; None where they divide it evenly.
            It is empty if every dim is even.
    """

    spec: Spec
    partial: Axes = ()
    combine: Combine = "sum"
    frames: tuple[Frame | None, ...] = ()

    @classmethod
    def of(cls, grid: Grid, spec: Spec) -> "Placement":
        """The placement that a type with `spec` states."""
        return cls(tuple(map(grid.splitting, spec)))

    def frame(self, grid: Grid, shape: Shape, dim: int) -> Frame:
        stated = self.frames[dim] if self.frames else None
        return stated or Frame.compact(shape[dim], grid.count(self.spec[dim]))

    def farthest(self, grid: Grid) -> int:
        """The largest offset in any of its frames."""
        pairs = zip(self.frames, self.spec, strict=False)
        return max((frame.farthest(grid.count(axes)) for frame, axes in pairs if frame), default=0)

    def block(self, grid: Grid, shape: Shape) -> Shape:
        """The shape that one device holds, padding included."""
        if not self.frames:
            return grid.block(shape, self.spec)
        return tuple(self.frame(grid, shape, dim).length for dim in range(len(shape)))

    def stored(self, grid: Grid, shape: Shape) -> tuple[Shape, Spec]:
        """The evenly sharded array that holds the blocks. Partial results stack on a last dim.

        A mesh axis that is in parts goes on the dim of the first, since a type has no parts.
        """
        block, spec = self.block(grid, shape), self.spec
        if self.partial:
            block, spec = (*block, 1), (*spec, self.partial)
        homes: dict[str, int] = {}
        for axis, dim in placed(spec):
            homes.setdefault(mesh_axis(axis), dim)
        spec = tuple(tuple(a for a in homes if homes[a] == dim) for dim in range(len(spec)))
        return tuple(n * grid.count(axes) for n, axes in zip(block, spec, strict=True)), spec


@functools.lru_cache(maxsize=65536)
def route(grid: Grid, shape: Shape, source: Placement, target: Placement) -> Route:
    """The steps from one placement to another. Shares are fractions of the unpadded array.

    Collectives need even blocks. So a dim whose axes change is first put in a frame that both
    ends can share, and a dim that keeps its axes is put in its new frame last.
    """
    if source == target or 0 in shape:
        return ()
    is_sum = source.combine in ("sum", "owner")
    if not (source.frames or target.frames):
        return routes.reduction_route(
            grid, shape, source.spec, target.spec, source.partial, target.partial, is_sum
        )
    dims = range(len(shape))
    first, last = ([p.frame(grid, shape, d) for d in dims] for p in (source, target))
    counts = [(grid.count(source.spec[d]), grid.count(target.spec[d])) for d in dims]
    leaving, arriving = list(first), list(first)
    for dim in dims:
        if source.spec[dim] != target.spec[dim]:
            start, size = _shared_extent(shape[dim], counts[dim], first[dim], last[dim])
            leaving[dim], arriving[dim] = (Frame(start, size // n, size // n) for n in counts[dim])
    padded = tuple(frame.length * n for frame, (n, _) in zip(leaving, counts, strict=True))
    middle = routes.reduction_route(
        grid, padded, source.spec, target.spec, source.partial, target.partial, is_sum
    )
    scale = math.prod(padded) / math.prod(shape)
    return (
        *_reframing(grid, shape, source.spec, first, leaving),
        *(step._replace(share=step.share * scale) for step in middle),
        *_reframing(grid, shape, target.spec, arriving, last),
    )


def _shared_extent(
    size: int, counts: tuple[int, int], first: Frame, last: Frame
) -> tuple[int, int]:
    """The start and size of a padded dim that both counts of shards divide.

    Where it can be, it is that of one end, which then needs no step of its own.
    """
    unit = math.lcm(*counts)
    for frame, count in zip((first, last), counts, strict=True):
        extent = frame.step * count
        if count > 1 and frame.start <= 0 and frame.start + extent >= size and extent % unit == 0:
            return frame.start, extent
    return 0, size + -size % unit


def _reframing(
    grid: Grid, shape: Shape, spec: Spec, before: list[Frame], after: list[Frame]
) -> list[Step]:
    """A step for each dim whose frame changes. Those that shrink a block go first."""
    steps, block = [], [frame.length for frame in before]
    for dim in sorted(range(len(shape)), key=lambda d: after[d].length >= before[d].length):
        if before[dim] != after[dim]:
            span = Span(shape[dim], grid.count(spec[dim]), *after[dim], held=before[dim])
            share = spans.rows(span) * math.prod(block) / block[dim] / math.prod(shape)
            kind = routes.PERMUTE if share else routes.SLICE
            steps.append(Step(kind, spec[dim], spec, spec, share, (dim, span)))
            block[dim] = span.length
    return steps
