"""The ways in which one op can run: its candidates, which are made as the solver asks for them."""

import dataclasses
import enum
import itertools
import math
from collections.abc import Sequence
from typing import NamedTuple

from sharding_rules.planning import routes
from sharding_rules.planning.costing import kernel_use
from sharding_rules.planning.factors import Factor, Kind, Rule, factors_of
from sharding_rules.planning.layout import Axes, Grid, Layout, Shape, Spec, has_parts, with_dim
from sharding_rules.planning.placements import Placement
from sharding_rules.planning.plan import Plan
from sharding_rules.planning.problem import Problem, Tensor
from sharding_rules.planning.spans import UNALIGNED_PASSES, Frame


class Role(enum.Enum):
    """What an op does with memory, as far as the estimates need to know."""

    LIGHT = "XLA can fuse it into its consumers."
    REDUCING = "XLA can fuse its producers into it, and writes its results."
    HEAVY = "It reads its operands from memory, and writes its results."
    PORT = "It computes nothing."


class Split(NamedTuple):
    """How one factor is divided. Without a frame, it is divided evenly."""

    axes: Axes = ()
    frame: Frame | None = None


class Choice(NamedTuple):
    """A split for each factor of an op, and the axes along which partial sums pass through it.

    An axis is in both only where the op adds a reduction along it to a partial sum.
    """

    splits: tuple[Split, ...]
    deferred: Axes = ()


@dataclasses.dataclass(frozen=True, eq=False)
class Candidate:
    """One way to run an op.

    Attributes:
        operands: How its operands must lie.
        results: How it leaves its results.
        plan: Its kernels and their traffic; for a typed candidate, also its moves.
        flops: One device's arithmetic.
        touched: The bytes that one device reads and writes, before any fusion.
        choice: None for the typed candidate, which takes and gives the shardings in the op's types.
    """

    operands: tuple[Placement, ...]
    results: tuple[Placement, ...]
    plan: Plan | None
    flops: float
    touched: float
    choice: Choice | None = None


class Limits(NamedTuple):
    """What an op's dtypes and primitive rule out, which its rule does not say.

    Attributes:
        uneven: Whether it can run on shards that no type states: uneven ones, whose garbage must
            be harmless, and those of part of an axis.
        deferring: Whether partial sums may pass through the operands in which it is linear.
        adds: Whether it adds the operands in which it is linear, and does not scale them.
        starts_at_zero: Whether the array that it adds a reduction to, as a scatter does, is zero.
        widening: How much wider than its results its partial sums are.
        is_statement: Whether it is an argument, a result or a pin that has been left free.
        pinned: The axes that each of its factors must have, for a pin that no type can state.
    """

    uneven: bool = True
    deferring: bool = False
    widening: float = 1
    is_statement: bool = False
    pinned: Spec | None = None
    adds: bool = False
    starts_at_zero: bool = False


class Options:
    """The candidates of an op, shared by all ops of the same primitive, parameters and types.

    Args:
        grid: The mesh's Explicit axes.
        operands: The op's operands, with the shardings in their types.
        results: The same for its results.
        role: What it does with memory.
        typed: Its plan between those shardings, if it has one.
        rules: Its rule, or one for each way that the rule has. With none, it runs only as typed.
        limits: What its dtypes and primitive rule out.

    Attributes:
        factors: Those of the first rule that can be sharded. A `Choice` follows their order.
        sizes: The size of each.
        places: For each operand and then each result, the index of each dim's major factor, or -1.
    """

    def __init__(
        self,
        grid: Grid,
        operands: Sequence[Layout],
        results: Sequence[Layout],
        role: Role,
        typed: Plan | None = None,
        rules: Sequence[Rule] = (),
        limits: Limits = Limits(),  # noqa: B008
    ) -> None:
        self.grid, self.operands, self.results = grid, operands, results
        self.role, self.limits = role, limits
        self.problems = [
            Problem(grid, rule, operands, results, True, frozenset(), limits.widening)
            for rule in rules
        ]
        self._made: dict[Choice, Candidate | None] = {}
        self.factors = [f for f in (rules[0].factors if rules else ()) if f.kind is not Kind.WHOLE]
        spots = [_spot(self.problems[0], factor) for factor in self.factors]
        self.sizes = [size for _, size in spots]
        self._spots = [spot for spot, _ in spots]
        numbers = {factor: index for index, factor in enumerate(self.factors)}
        self.places = [
            [numbers.get(dim[0], -1) for dim in tensor.dims]
            for problem in self.problems[:1]
            for tensor in problem.operands + problem.results
        ]
        self._minors = {
            numbers[major]: numbers[minor]
            for problem in self.problems[:1]
            for tensor in reversed(problem.operands + problem.results)
            for dim in tensor.dims
            for major, minor in itertools.pairwise(dim)
            if major in numbers and minor in numbers
        }
        self._plan, self.typed = typed, self._typed(typed)
        self.start = (rules and self.candidate(self._choice_of(typed))) or self.typed
        if limits.pinned:
            self.typed = self.start

    def on(self, grid: Grid) -> "Options":
        """The same op, on a grid that has some axes in parts."""
        rules = [problem.rule for problem in self.problems]
        return Options(grid, self.operands, self.results, self.role, self._plan, rules, self.limits)

    @property
    def is_free(self) -> bool:
        return self.start.choice is not None

    def candidate(self, choice: Choice) -> Candidate | None:
        """The op under `choice`, by the way that touches least; None if no way allows it."""
        if choice not in self._made:
            ways = (self._built(problem, choice) for problem in self.problems)
            found = [candidate for candidate in ways if candidate]
            self._made[choice] = min(found, key=lambda c: c.touched, default=None)
        return self._made[choice]

    def minor_of(self, index: int) -> int | None:
        """The factor that follows the one at `index` within a dim, if any does."""
        return self._minors.get(index)

    def _typed(self, plan: Plan | None) -> Candidate:
        before, after = (
            tuple(Placement.of(self.grid, layout.spec) for layout in side)
            for side in (self.operands, self.results)
        )
        if plan is None:
            touched = sum(
                x.nbytes / self.grid.shards(x.spec) for x in (*self.operands, *self.results)
            )
            return Candidate(before, after, None, 0, touched * (self.role is not Role.PORT))
        problem, specs = plan.problem, plan.operands + plan.computed
        tensors = problem.operands + problem.results
        blocks = [
            problem.grid.block(t.layout.shape, s) for t, s in zip(tensors, specs, strict=True)
        ]
        flops = problem.rule.flops / problem.grid.count(sum(plan.assignment.values(), ()))
        return Candidate(before, after, plan, *self._work(plan, flops, blocks))

    def _choice_of(self, plan: Plan | None) -> Choice:
        """The splits of the typed plan or, for an op without one, of the first result's type."""
        if self.limits.pinned:
            pairs = zip(self.sizes, map(self.grid.splitting, self.limits.pinned), strict=True)
            counted = ((size, axes, self.grid.count(axes)) for size, axes in pairs)
            return Choice(
                tuple(Split(a, Frame.compact(n, c) if n % c else None) for n, a, c in counted)
            )
        if plan is None:
            problem = self.problems[0]
            offer = problem.results[0].offer(self.grid)
            axes = [offer.get(factor, ()) for factor in self.factors]
        else:
            axes = [plan.assignment.get(_at(plan.problem, spot), ()) for spot in self._spots]  # type: ignore[arg-type]
        return Choice(tuple(Split(self.grid.splitting(each)) for each in axes))

    def _built(self, problem: Problem, choice: Choice) -> Candidate | None:
        rule = problem.rule
        splits: dict[Factor, Split] = {}
        frames: dict[Factor, tuple[Frame, int]] = {}
        for spot, size, split in zip(self._spots, self.sizes, choice.splits, strict=True):
            if split.axes:
                if (factor := _at(problem, spot)) is None or factor.kind is Kind.WHOLE:
                    return None
                splits[factor] = split
                if split.frame:
                    if _spot(problem, factor)[1] != size:  # the frame is another dim's
                        return None
                    frames[factor] = split.frame, size
        assignment = {factor: split.axes for factor, split in splits.items()}
        even = {factor: axes for factor, axes in assignment.items() if factor not in frames}
        if not problem.constraints.allows(even) or not self._is_within_limits(choice):
            return None
        if choice.deferred and not problem.linear:
            return None
        reduced = [f for f in assignment if f.kind is Kind.REDUCTION]
        if choice.deferred and reduced and rule.combine != "sum":
            return None
        summed = sum((assignment[factor] for factor in reduced), ())
        # Partial sums that are wider than the results are added up before they leave the op. So
        # are those that an array joins, which must keep the bits of what nothing is added to.
        joined = [problem.lacking(index, assignment) for index in range(len(problem.operands))]
        is_joined = any(joined) and not self.limits.starts_at_zero
        is_inside = problem.widening > 1 or is_joined
        inside = tuple(axis for axis in summed if is_inside and axis not in choice.deferred)
        operands = []
        for index, tensor in enumerate(problem.operands):
            partial = [a for a in choice.deferred if a not in summed and index in problem.linear]
            partial += [axis for axis in joined[index] if axis not in inside]
            operands.append(self._placement(tensor, index, splits, frames, tuple(partial), "sum"))
        pending = tuple(axis for axis in choice.deferred + summed if axis not in inside)
        kept = {factor: split for factor, split in splits.items() if factor not in reduced}
        combine = rule.combine if reduced and pending else "sum"
        results = [
            self._placement(t, None, kept, frames, pending, combine) for t in problem.results
        ]
        placed = [placement for placement in operands + results if placement]
        if len(placed) < len(operands + results):
            return None
        return self._costed(problem, choice, assignment, frames, placed, inside)

    def _is_within_limits(self, choice: Choice) -> bool:
        limits, spec = self.limits, tuple(split.axes for split in choice.splits)
        if limits.pinned and spec != tuple(map(self.grid.splitting, limits.pinned)):
            return False
        if not limits.uneven and any(s.frame or has_parts(s.axes) for s in choice.splits):
            return False
        return limits.deferring or not choice.deferred

    def _placement(
        self,
        tensor: Tensor,
        operand: int | None,
        splits: dict[Factor, Split],
        frames: dict[Factor, tuple[Frame, int]],
        partial: Axes,
        combine: str,
    ) -> Placement | None:
        """How an operand or result lies under these splits; None if a frame cannot hold there."""
        spec, found = [], []
        for (major, *minors), size in zip(tensor.dims, tensor.layout.shape, strict=True):
            axes = sum((splits[f].axes for f in (major, *minors) if f in splits), ())
            frame = None
            if any(f in frames and f in splits for f in minors):
                return None
            if major in frames and major in splits:
                if axes != splits[major].axes:
                    return None
                count = self.grid.count(axes)
                if (frame := _frame_of(major, *frames[major], count, operand)) is None:
                    return None
                frame = Frame(*(n * math.prod(f.size or 1 for f in minors) for n in frame))
                if frame == Frame.compact(size, count) and size % count == 0:
                    frame = None
            spec.append(axes)
            found.append(frame)
        ordered = tuple(axis for axis in self.grid.sizes if axis in partial)
        return Placement(tuple(spec), ordered, combine, tuple(found) if any(found) else ())  # type: ignore[arg-type]

    def _costed(
        self,
        problem: Problem,
        choice: Choice,
        assignment: dict[Factor, Axes],
        frames: dict[Factor, tuple[Frame, int]],
        placed: list[Placement],
        summed_inside: Axes,
    ) -> Candidate | None:
        grid, tensors, count = self.grid, problem.operands + problem.results, len(problem.operands)
        specs, kernels = [placement.spec for placement in placed], []
        for factor, axes in assignment.items():
            if factor.kernel and not (factor in frames and factor.kernel.reach):
                if (rows := factor.kernel.received(grid.count(axes))) is None:
                    return None
                kernels.append(kernel_use(problem, factor, axes, rows, specs))
        ends, taken = list(placed), [routes.Route()] * len(tensors)
        for index, tensor in enumerate(tensors if summed_inside else ()):
            shape, spec = tensor.layout.shape, specs[index]
            outer = spec if frames else _with_typed_axes(grid, tensor.layout, spec, summed_inside)
            if index >= count:
                route = routes.reduction_route(grid, shape, spec, outer, summed_inside)
                taken[index] = tuple(s._replace(share=s.share * problem.widening) for s in route)
            elif problem.lacking(index, assignment):
                taken[index] = routes.reduction_route(grid, shape, outer, spec, (), summed_inside)
            else:
                continue
            ends[index] = placed[index]._replace(spec=outer)
        plan = Plan(
            problem, assignment, specs[:count], specs[count:], [p.spec for p in ends[count:]],
            taken[:count], taken[count:], kernels, 0, frames,
        )  # fmt: skip
        part = 1 / grid.count(sum(assignment.values(), ()))
        for factor, (frame, size) in frames.items():
            part *= frame.length * grid.count(assignment[factor]) / size
        blocks = [p.block(grid, t.layout.shape) for p, t in zip(placed, tensors, strict=True)]
        work = self._work(plan, problem.rule.flops * part, blocks)
        return Candidate(tuple(ends[:count]), tuple(ends[count:]), plan, *work, choice)

    def _work(self, plan: Plan, flops: float, blocks: Sequence[Shape]) -> tuple[float, float]:
        """One device's arithmetic, at least a step for each element, and the bytes that it touches.

        An array of which a kernel reads or writes only a small part does not count.
        """
        if self.role is Role.PORT:
            return 0, 0
        problem, touched = plan.problem, 0.0
        for index, tensor in enumerate(problem.operands + problem.results):
            sparse = [f for dim in tensor.dims for f in dim if f.kernel and f.kernel.is_sparse]
            is_read = index >= len(problem.operands) and all(
                f.kind is Kind.REDUCTION for f in sparse
            )
            if is_read or not sparse:
                flops = max(flops, math.prod(blocks[index]))
                touched += math.prod(blocks[index]) * tensor.layout.itemsize
        for factor, axes in plan.assignment.items():
            if factor.kernel and factor.kernel.region and factor not in plan.frames:
                span = factor.kernel.region(self.grid.count(axes))
                if span and not span.is_aligned:
                    flops += UNALIGNED_PASSES * math.prod(blocks[0])
                    touched += UNALIGNED_PASSES * math.prod(blocks[0]) * self.operands[0].itemsize
        return flops, touched


def _with_typed_axes(grid: Grid, layout: Layout, spec: Spec, axes: Axes) -> Spec:
    """`spec` with those of `axes` that an array's type has, each on its dim if it divides that."""
    for dim, typed in enumerate(layout.spec):
        longer = spec[dim] + tuple(axis for axis in grid.splitting(typed) if axis in axes)
        if layout.shape[dim] % grid.count(longer) == 0:
            spec = with_dim(spec, dim, longer)
    return spec


Spot = tuple[int, int, int]
"""A factor's place: among the operands and results, among the dims, and within its dim."""


def _spot(problem: Problem, factor: Factor) -> tuple[Spot, int]:
    """The last place that holds `factor`, and its size there. An operand sizes a reduction."""
    tensors = problem.operands + ([] if factor.kind is Kind.REDUCTION else problem.results)
    for slot, tensor in reversed(list(enumerate(tensors))):
        for dim, factors in enumerate(tensor.dims):
            if factor in factors:
                size = tensor.layout.shape[dim] if len(factors) == 1 else factor.size or 1
                return (slot, dim, factors.index(factor)), size
    return (len(problem.operands), 0, 0), 1


def _at(problem: Problem, spot: Spot) -> Factor | None:
    slot, dim, position = spot
    factors = factors_of((problem.operands + problem.results)[slot].dims[dim])
    return factors[position] if position < len(factors) else None


def _frame_of(
    factor: Factor, frame: Frame, size: int, count: int, operand: int | None
) -> Frame | None:
    """The frame of an operand, or else of a result, when `factor` has `frame`."""
    if factor.kernel is None:
        return None if factor.kind is Kind.KERNEL else frame
    if factor.kernel.reach:
        needed = factor.kernel.reach(count, frame)
        return needed and (frame if operand is None else needed[operand])  # type: ignore[return-value]
    is_tail = frame.start == 0 and frame.step == frame.length
    return frame if factor.kernel.takes_tail and is_tail else None
