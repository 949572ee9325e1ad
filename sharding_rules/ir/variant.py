"""A variant: one of an op's rules applied to its arrays, and the ways to shard its factors."""

import math
from collections.abc import Iterable, Sequence
from typing import NamedTuple

from sharding_rules.ir.mesh import Axes, Grid, Shape, Spec, is_prefix, placed
from sharding_rules.ir.rule import Dim, Factor, Kind, Rule, factors_of
from sharding_rules.ir.sharding import Sharding

Assignment = dict[Factor, Axes]
"""The mesh axes on each sharded factor."""


class Tensor(NamedTuple):
    """An operand or a result.

    Attributes:
        itemsize: The bytes of one element.
        sharding: The sharding in its type.
        dims: Under a rule, the factors of each dim, major first.
    """

    shape: Shape
    itemsize: float
    sharding: Sharding
    dims: tuple[tuple[Factor, ...], ...] = ()

    @property
    def size(self) -> int:
        return math.prod(self.shape)

    @property
    def nbytes(self) -> float:
        return math.prod(self.shape) * self.itemsize

    def assignment(self, grid: Grid) -> Assignment:
        """Returns the assignment under which this array need not move, as far as there is one."""
        found: Assignment = {}
        for factors, axes in zip(self.dims, self.sharding.spec, strict=True):
            if len(factors) == 1 and axes:
                found[factors[0]] = axes
                continue
            for factor in factors:
                size = factor.size or 1
                taken = 0
                while taken < len(axes) and size % grid.count(axes[: taken + 1]) == 0:
                    taken += 1
                if taken:
                    found[factor] = axes[:taken]
                if grid.count(axes[:taken]) < size:
                    break
                axes = axes[taken:]
        return found

    def spec_under(self, assignment: Assignment) -> Spec:
        """Returns the axes on each dim when the factors have those of `assignment`."""
        get = assignment.get
        return tuple(
            [get(d[0], ()) if len(d) == 1 else sum([get(f, ()) for f in d], ()) for d in self.dims]
        )


class Work(NamedTuple):
    """What an op computes, whichever rule it has.

    Attributes:
        flops: Its arithmetic on all devices together, if that is much more than reading operands.
        is_contraction: Whether it is a dot or a conv, whose data leads while its weight travels.
        widening: How many times wider than its results its partial sums are.
        accessed: The bytes that a kernel says it reads and writes, on all devices together.
        is_product: Whether that arithmetic is a contraction's or a kernel's.
        rate: Which of a machine's `rates` it runs at; None for that of bf16.
        expanded: The bytes of the dense copies that XLA makes for it, elsewhere than on a TPU.
        offloaded: The bytes that a device sends to host memory, or fetches from there.
        keeps_parts_in_f32: Whether it widens the parts of any sum that it splits, lest they round.
        is_view: Whether it leaves every element where it is in memory, as a reshape does.
    """

    flops: float = 0
    is_contraction: bool = False
    widening: float = 1
    accessed: float = 0
    is_product: bool = False
    rate: str | None = None
    expanded: float = 0
    offloaded: float = 0
    keeps_parts_in_f32: bool = False
    is_view: bool = False


class Constraints:
    """The assignments that leave some arrays evenly and contiguously sharded."""

    def __init__(self, grid: Grid) -> None:
        self._grid = grid
        self.limits: dict[Factor, int] = {}
        self._majors: dict[Factor, set[Factor]] = {}

    def add(self, tensor: Tensor, skip: Kind | None = None, empty_fits: bool = False) -> None:
        for factors, size in zip(tensor.dims, tensor.shape, strict=True):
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

    def merged(self, base: Assignment, others: Iterable[Assignment]) -> Assignment:
        """Returns `base`, extended by each of `others` in turn as far as it agrees and fits."""
        used = {axis for axes in base.values() for axis in axes}
        for other in others:
            for factor, axes in other.items():
                held = base.get(factor, ())
                for axis in axes[len(held) :] if is_prefix(held, axes) else ():
                    held = (*held, axis)
                    if axis in used or not self.allows(extended := {**base, factor: held}):
                        break
                    base = extended
                    used.add(axis)
        return base


class Variant:
    """One rule of an op, applied to that op's arrays.

    Attributes:
        tensors: The operands and then the results.
        fixed: Whether the results' shardings are given, or left for type inference to choose.
        hidden: The axes that an enclosing `vmap` uses.
        axes: The axes that a typed strategy may use, in mesh order.
        preferences: For each operand, the assignment under which it need not move.
        holders: For each factor, the operands that hold it, as bits.
        constraints: The assignments that the op can be computed under.
        linear: The operands through which partial sums pass.
        sparse: The indices of the tensors of which a kernel reads or writes only a small part.
    """

    def __init__(
        self,
        grid: Grid,
        rule: Rule,
        operands: Sequence[Tensor],
        results: Sequence[Tensor],
        work: Work = Work(),  # noqa: B008
        fixed: bool = True,
        hidden: frozenset[str] = frozenset(),
    ) -> None:
        self.grid = grid
        self.rule = rule
        self.work = work
        self.fixed = fixed
        self.hidden = hidden
        self.linear = linear_operands(rule, operands)
        if not any(tensor.size for tensor in results):  # then no operand is read
            operands = [tensor._replace(itemsize=0) for tensor in operands]
        self.operands = _with_dims(operands, rule.operands)
        self.results = _with_dims(results, rule.results)
        self.tensors = self.operands + self.results
        self.sparse = {
            index
            for index, tensor in enumerate(self.tensors)
            for factor in sum(tensor.dims, ())
            if factor.kernel and factor.kernel.is_sparse
            if index < len(operands) or factor.kind is not Kind.REDUCTION
        }
        known = self.tensors if fixed else self.operands
        carried = {axis for tensor in known for axis, _ in placed(tensor.sharding.spec)} - hidden
        self.axes = tuple(axis for axis in grid.sizes if axis in carried)
        self.preferences = [self.preference(tensor) for tensor in self.operands]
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

    def splits_sum(self, assignment: Assignment) -> bool:
        """Whether several devices each compute a part of one sum."""
        sharded = (factor for factor, axes in assignment.items() if self.grid.count(axes) > 1)
        return any(map(self.rule.adds_over, sharded))

    def widening(self, assignment: Assignment) -> float:
        """Returns how many times wider than its results the op's partial results are."""
        if self.work.keeps_parts_in_f32 and self.splits_sum(assignment):
            return 4 / self.results[0].itemsize
        return self.work.widening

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

    def unreduced(self, index: int, assignment: Assignment) -> Axes:
        """Returns the axes along which result `index` alone is partial, as its rule allows."""
        if index not in self.rule.partial:
            return ()
        held = sum(self.results[index].dims, ())
        lacked = (
            a for f, a in assignment.items() if f.kind is not Kind.REDUCTION and f not in held
        )
        return sum(lacked, ())

    def preference(self, tensor: Tensor) -> Assignment:
        """Returns the assignment under which `tensor` need not move, on the usable axes alone."""
        usable = (
            (factor, tuple(axis for axis in axes if axis in self.axes))
            for factor, axes in tensor.assignment(self.grid).items()
        )
        return {factor: axes for factor, axes in usable if axes}


def linear_operands(rule: Rule, operands: Sequence[Tensor]) -> Sequence[int]:
    """Returns the first set of operands in which the op is linear and that has a partial sum."""
    partial = (g for g in rule.linear if any(operands[index].sharding.partial for index in g))
    return next(partial, rule.linear[0] if rule.linear else ())


def _with_dims(tensors: Sequence[Tensor], dims: Sequence[Sequence[Dim]]) -> list[Tensor]:
    return [
        Tensor(*tensor[:3], tuple(map(factors_of, described)))
        for tensor, described in zip(tensors, dims, strict=True)
    ]
