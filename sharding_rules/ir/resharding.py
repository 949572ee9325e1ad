"""The steps that take an array from one sharding to another.

A reshard slices first and gathers last, so that no device holds more than it does at either
end. Only dims too small for the axes that pass through them force an early gather.
"""

import functools
from typing import NamedTuple

from sharding_rules.ir.mesh import Axes, Grid, Shape, Spec, agree, is_prefix, placed, with_dim
from sharding_rules.ir.spans import Span

SLICE = "slice"
KEEP_ONE = "keep one"
"""Makes a replicated array a partial sum: all devices but the first take zeros."""
EMBED = "embed"
"""Makes a sharded array a partial sum: each device puts its shard in its place among zeros."""
ALL_GATHER = "all-gather"
ALL_TO_ALL = "all-to-all"
PERMUTE = "collective-permute"
ALL_REDUCE = "all-reduce"
REDUCE_SCATTER = "reduce-scatter"

LOCAL = (SLICE, KEEP_ONE, EMBED)
COLLECTIVES = (ALL_GATHER, ALL_REDUCE, ALL_TO_ALL, PERMUTE, REDUCE_SCATTER)
REDUCTIONS = (ALL_REDUCE, REDUCE_SCATTER)


class Step(NamedTuple):
    """One collective, or a local step.

    Attributes:
        kind: One of this module's constants.
        axes: The mesh axes that it runs over, major first.
        before: The array's sharding going in.
        after: Its sharding coming out.
        share: The fraction of the whole array that a device receives, by ring algorithms.
        rows: For a step that changes only the tiling of a dim, that dim and its new rows.
    """

    kind: str
    axes: Axes
    before: Spec
    after: Spec
    share: float
    rows: tuple[int, Span] | None = None


Steps = tuple[Step, ...]


def step(grid: Grid, kind: str, axes: Axes, before: Spec, after: Spec) -> Step:
    count = grid.count(axes)
    if kind in (ALL_GATHER, ALL_TO_ALL, ALL_REDUCE):
        blocks = (1 - 1 / count) * (2 if kind == ALL_REDUCE else 1)
    else:
        blocks = count - 1 if kind == REDUCE_SCATTER else kind == PERMUTE
    return Step(kind, axes, before, after, blocks / grid.shards(after))


def least_share(grid: Grid, source: Spec, target: Spec) -> float:
    """A quick bound on a reshard's shares: the part of its new block that some device lacks."""
    blocks = overlaps = 1
    for old, new in zip(source, target, strict=True):
        old = grid.splitting(old)
        new = grid.splitting(new)
        long = old if len(old) > len(new) else new
        if not agree(old, new):
            return 1 / grid.shards(target)
        blocks = blocks * grid.count(new)
        overlaps = overlaps * grid.count(long)
    return 1 / blocks - 1 / overlaps


@functools.lru_cache(maxsize=16384)
def between(grid: Grid, shape: Shape, source: Spec, target: Spec) -> Steps:
    """The steps from `source` to `target`. Axes of size 1 take no part."""
    if source == target or 0 in shape:
        return ()
    start = tuple(map(grid.splitting, source))
    goal = tuple(map(grid.splitting, target))
    walk = _Walk(grid, shape, start, goal)
    gathered = False
    while not all(map(is_prefix, goal, walk.spec)):
        # A detour after a gather could put back the axis that was gathered.
        if not (walk.advance() or (not gathered and walk.detour())):
            walk.gather()
            gathered = True
    while walk.spec != goal:
        walk.gather()
    return tuple(walk.steps)


@functools.lru_cache(maxsize=16384)
def with_reduction(
    grid: Grid,
    shape: Shape,
    source: Spec,
    target: Spec,
    partial: Axes,
    kept: Axes = (),
    is_sum: bool = True,
) -> Steps:
    """As `between`, for an array that is still to be reduced over the axes `partial`.

    It arrives as a partial sum over the axes `kept`. Only a sum can be left partial or scattered.
    """
    partial = grid.splitting(partial)
    kept = grid.splitting(kept)
    left = [axis for axis in partial if not (is_sum and axis in kept)]
    fresh = tuple([axis for axis in kept if axis not in partial or not is_sum])
    steps = []
    spec = source
    for dim, wanted in enumerate(target if is_sum and left else ()):
        axes = tuple([axis for axis in wanted if axis in left])
        if axes and shape[dim] % grid.count(spec[dim] + axes) == 0:
            before = spec
            spec = with_dim(spec, dim, spec[dim] + axes)
            steps.append(step(grid, REDUCE_SCATTER, axes, before, spec))
            left = [axis for axis in left if axis not in axes]
    if left:
        steps.append(step(grid, ALL_REDUCE, tuple(left), spec, spec))
    for move in between(grid, shape, spec, target):
        if move.kind == ALL_GATHER and set(move.axes) <= set(fresh):
            move = move._replace(kind=EMBED, share=0)
            fresh = tuple([axis for axis in fresh if axis not in move.axes])
        steps.append(move)
    if fresh:
        steps.append(step(grid, KEEP_ONE, fresh, target, target))
    return tuple(steps)


def widened(steps: Steps, factor: float) -> Steps:
    """Returns `steps` for an array whose partial sums are `factor` times as wide as it is."""
    if factor == 1:
        return steps
    return tuple(s._replace(share=s.share * factor) if s.kind in REDUCTIONS else s for s in steps)


class _Walk:
    """A list of steps under construction."""

    def __init__(self, grid: Grid, shape: Shape, spec: Spec, goal: Spec) -> None:
        self.grid = grid
        self.shape = shape
        self.spec = spec
        self.goal = goal
        self.where = dict(placed(spec))
        self.home = dict(placed(goal))
        self.steps: list[Step] = []

    def advance(self) -> bool:
        """Puts axes in their final place, if any can get there in one step."""
        where = self.where
        wanted = [
            (dim, goal[len(axes) :])
            for dim, (axes, goal) in enumerate(zip(self.spec, self.goal, strict=True))
            if len(axes) < len(goal) and is_prefix(axes, goal)
        ]
        for dim, rest in wanted:
            if rest[0] not in where:
                return self._shift(rest[:1], None, dim)
        for dim, rest in wanted:
            source = self.spec[where[rest[0]]]
            if is_prefix(run := source[source.index(rest[0]) :], rest):
                return self._shift(run, where[rest[0]], dim)
        return False

    def detour(self) -> bool:
        """Brings each dim to its final number of shards; one permute then orders the axes."""
        where = self.where
        count = self.grid.count
        if self.home.keys() <= where.keys():
            ordered = [
                goal + tuple([axis for axis in axes if axis not in self.home])
                for axes, goal in zip(self.spec, self.goal, strict=True)
            ]
            if list(map(count, ordered)) == list(map(count, self.spec)):
                return self._permute(tuple(ordered))
        movable = [
            (axis, where.get(axis), dim)
            for axis, dim in self.home.items()
            if where.get(axis) != dim and self.shape[dim] % count((*self.spec[dim], axis)) == 0
        ]
        for axis, source, dim in movable:
            if source is None:
                return self._shift((axis,), None, dim)
        for axis, source, dim in movable:
            if self.spec[where[axis]][-1] == axis:
                return self._shift((axis,), source, dim)
        for axis, source, _ in movable:
            assert source is not None
            last = (*[other for other in self.spec[source] if other != axis], axis)
            return self._permute(with_dim(self.spec, source, last))
        return False

    def gather(self) -> None:
        """Gathers minor axes that are in the way, those that the goal lacks first."""
        blocked = [d for d, axes in enumerate(self.spec) if axes != self.goal[d][: len(axes)]]
        dim = ([d for d in blocked if self.spec[d][-1] not in self.home] or blocked)[0]
        axes = self.spec[dim]
        start = len(self.spec[dim]) - 1
        while start and self.home.keys().isdisjoint(axes[start - 1 :]):
            start -= 1
        self._shift(axes[start:], dim, None)

    def _shift(self, axes: Axes, source: int | None, target: int | None) -> bool:
        after = list(self.spec)
        if source is not None:
            after[source] = after[source][: -len(axes)]
            for axis in axes:
                del self.where[axis]
        if target is not None:
            after[target] += axes
            self.where.update(dict.fromkeys(axes, target))
        kind = SLICE if source is None else ALL_GATHER if target is None else ALL_TO_ALL
        return self._take(kind, axes, tuple(after))

    def _permute(self, after: Spec) -> bool:
        changed = [old for old, new in zip(self.spec, after, strict=True) if old != new]
        self.where = dict(placed(after))
        return self._take(PERMUTE, sum(changed, ()), after)

    def _take(self, kind: str, axes: Axes, after: Spec) -> bool:
        self.steps.append(step(self.grid, kind, axes, self.spec, after))
        self.spec = after
        return True
