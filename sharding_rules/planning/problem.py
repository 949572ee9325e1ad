"""One op to plan, and which assignments of axes to its factors are possible."""

import math
from collections.abc import Iterable, Sequence
from typing import NamedTuple

from sharding_rules.planning.factors import Dim, Factor, Kind, Rule, factors_of
from sharding_rules.planning.layout import Axes, Grid, Layout, Spec, is_prefix, placed

Assignment = dict[Factor, Axes]
"""The mesh axes on each sharded factor."""


class Tensor(NamedTuple):
    """An operand or a result, with the factors of its dims."""

    layout: Layout
    dims: tuple[tuple[Factor, ...], ...]

    def offer(self, grid: Grid) -> Assignment:
        """The assignment under which this array need not move, as far as there is one."""
        offer: Assignment = {}
        for factors, axes in zip(self.dims, self.layout.spec, strict=True):
            if len(factors) == 1 and axes:
                offer[factors[0]] = axes
                continue
            for factor in factors:
                size, taken = factor.size or 1, 0
                while taken < len(axes) and size % grid.count(axes[: taken + 1]) == 0:
                    taken += 1
                if taken:
                    offer[factor] = axes[:taken]
                if grid.count(axes[:taken]) < size:
                    break
                axes = axes[taken:]
        return offer

    def spec(self, assignment: Assignment) -> Spec:
        get = assignment.get
        return tuple(
            [get(d[0], ()) if len(d) == 1 else sum([get(f, ()) for f in d], ()) for d in self.dims]
        )


class Constraints:
    """The assignments that leave some arrays evenly and contiguously sharded."""

    def __init__(self, grid: Grid) -> None:
        self._grid = grid
        self.limits: dict[Factor, int] = {}
        self._majors: dict[Factor, set[Factor]] = {}

    def add(self, tensor: Tensor, skip: Kind | None = None, empty_fits: bool = False) -> None:
        for factors, size in zip(tensor.dims, tensor.layout.shape, strict=True):
            for position, factor in enumerate(factors):
                if factor.kind is not skip:
                    extent = size if len(factors) == 1 else factor.size
                    extent = extent or (0 if empty_fits else 1)
                    self.limits[factor] = math.gcd(self.limits.get(factor, 0), extent)
                    if position:
                        self._majors.setdefault(factor, set()).update(factors[:position])

    def allows(self, assignment: Assignment) -> bool:
        count = self._grid.count
        for factor, axes in assignment.items():
            if factor not in self.limits or self.limits[factor] % count(axes):
                return False
            if factor in self._majors and count(axes) > 1:
                if any(count(assignment.get(f, ())) != f.size for f in self._majors[factor]):
                    return False
        return True

    def merged(self, base: Assignment, offers: Iterable[Assignment]) -> Assignment:
        """`base`, extended by each offer in turn as far as it agrees and fits."""
        used = {axis for axes in base.values() for axis in axes}
        for offer in offers:
            for factor, axes in offer.items():
                held = base.get(factor, ())
                for axis in axes[len(held) :] if is_prefix(held, axes) else ():
                    held = (*held, axis)
                    if axis in used or not self.allows(extended := {**base, factor: held}):
                        break
                    base = extended
                    used.add(axis)
        return base


class Problem:
    """A rule applied to arrays.

    Attributes:
        fixed: Whether the results' specs are given, or left for the planner to choose.
        hidden: The axes that an enclosing `vmap` uses.
        axes: The axes that the plan may use, in mesh order.
        offers: The assignment that suits each operand.
        holders: For each factor, the operands that hold it, as bits.
        constraints: The assignments that the op can be computed under.
        linear: The operands through which partial sums pass.
        widening: How much wider than the results their partial sums are.
    """

    def __init__(
        self,
        grid: Grid,
        rule: Rule,
        operands: Sequence[Layout],
        results: Sequence[Layout],
        fixed: bool,
        hidden: frozenset[str],
        widening: float = 1,
    ) -> None:
        self.widening = widening
        self.linear = linear_operands(rule, operands)
        self.grid, self.rule, self.fixed, self.hidden = grid, rule, fixed, hidden
        if not any(layout.size for layout in results):  # then no operand is read
            operands = [layout._replace(itemsize=0) for layout in operands]
        self.operands = _tensors(operands, rule.operands)
        self.results = _tensors(results, rule.results)
        known = (*operands, *results) if fixed else operands
        carried = {axis for layout in known for axis, _ in placed(layout.spec)}
        self.axes = tuple(axis for axis in grid.sizes if axis in carried - hidden)
        self.offers = [self.offer(tensor) for tensor in self.operands]
        self.holders: dict[Factor, int] = {}
        for index, tensor in enumerate(self.operands):
            for factor in sum(tensor.dims, ()):
                self.holders[factor] = self.holders.get(factor, 0) | 1 << index
        self.constraints = Constraints(grid)
        for tensor in self.results:
            self.constraints.add(tensor, skip=Kind.REDUCTION, empty_fits=True)
        for tensor in self.operands:
            self.constraints.add(tensor)
        for factor in self.constraints.limits:
            if factor.kind is Kind.WHOLE:
                self.constraints.limits[factor] = 1

    def lacking(self, index: int, assignment: Assignment) -> Axes:
        """Returns the axes of a reduction that the op adds to operand `index`, as a scatter does.

        That operand must be a partial sum along them, to count once.
        """
        found = (
            axes
            for factor, axes in assignment.items()
            if factor.kind is Kind.REDUCTION and not self.holders.get(factor, 0) >> index & 1
        )
        return sum(found, ()) if index in self.linear else ()

    def offer(self, tensor: Tensor) -> Assignment:
        """`tensor.offer`, less the axes that the plan may not use."""
        usable = (
            (factor, tuple(axis for axis in axes if axis in self.axes))
            for factor, axes in tensor.offer(self.grid).items()
        )
        return {factor: axes for factor, axes in usable if axes}


def linear_operands(rule: Rule, operands: Sequence[Layout]) -> Sequence[int]:
    """Of the sets of operands in which the op is linear, the first to have a partial sum."""
    partial = (group for group in rule.linear if any(operands[i].partial for i in group))
    return next(partial, rule.linear[0] if rule.linear else ())


def _tensors(layouts: Sequence[Layout], dims: Sequence[Sequence[Dim]]) -> list[Tensor]:
    return [
        Tensor(layout, tuple(map(factors_of, described)))
        for layout, described in zip(layouts, dims, strict=True)
    ]
