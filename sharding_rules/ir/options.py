"""The strategies that one op can run by, which are made as the solver asks for them."""

import dataclasses
import enum
import itertools
from collections.abc import Callable, Sequence
from typing import NamedTuple

from sharding_rules.ir import from_factors
from sharding_rules.ir.mesh import Grid, Spec, has_subaxes
from sharding_rules.ir.rule import Factor, Kind, Rule
from sharding_rules.ir.sharding import Sharding
from sharding_rules.ir.spans import Tiling
from sharding_rules.ir.strategy import Strategy, Transfer
from sharding_rules.ir.variant import Assignment, Tensor, Variant, Work


class Role(enum.Enum):
    """What an op does with memory, as far as the cost model needs to know."""

    LIGHT = "XLA can fuse it into its consumers."
    REDUCING = "XLA can fuse its producers into it, and writes its results."
    HEAVY = "It reads its operands from memory, and writes its results."
    BOUNDARY = "It computes nothing: it is an argument or a result of a region, or a reshard."


class Limits(NamedTuple):
    """What an op's dtypes and primitive allow or rule out, which its rule does not say.

    Attributes:
        uneven: Whether it can run on uneven shards, whose padding must be harmless.
        subaxes: Whether it can run on the shards of a sub-axis, which no type states either.
        deferring: Whether partial sums may pass through the operands in which it is linear.
        adds: Whether it adds those operands, and does not scale them.
        starts_at_zero: Whether the array that it adds a reduction to, as a scatter does, is zero.
        keeps_sums_whole: Whether no sum may be split, as the op cannot give its parts in f32.
        is_statement: Whether it is an argument, a result or a pin that has been left free.
        accepts: If the op cannot run by every strategy that its rule allows, the test of one.
        pinned: The axes that each of its factors must have, for a pin that no type can state.
    """

    uneven: bool = True
    subaxes: bool = True
    deferring: bool = False
    adds: bool = False
    starts_at_zero: bool = False
    keeps_sums_whole: bool = False
    is_statement: bool = False
    accepts: Callable[[Strategy], bool] | None = None
    pinned: Spec | None = None


class Options:
    """The strategies of an op, shared by all ops of the same primitive, parameters and types.

    The solver asks for them by a *choice*: a `Sharding` whose dims are `factors`, and which is
    partial along the axes on which partial sums pass through the op.

    Args:
        grid: The mesh's Explicit axes.
        operands: The op's operands.
        results: Its results.
        role: What it does with memory.
        typed: Its strategy between the shardings in its types, if it has a rule.
        rules: The rule of each variant, first the one that typed it. With none, it runs as typed.
        limits: What its dtypes and primitive allow.
        work: What it computes.
        collectives: Those that the op itself is, in a user's `shard_map`, or that XLA makes of its
            operands.

    Attributes:
        factors: Those that can be sharded, of the variant that relates most dims.
        sizes: The size of each.
        places: For each operand and then each result, the index of each dim's major factor, or -1.
        start: The strategy that the solver starts from, which computes as the typed one does.
    """

    def __init__(
        self,
        grid: Grid,
        operands: Sequence[Tensor],
        results: Sequence[Tensor],
        role: Role,
        typed: Strategy | None = None,
        rules: Sequence[Rule] = (),
        limits: Limits = Limits(),  # noqa: B008
        work: Work = Work(),  # noqa: B008
        collectives: Sequence[Transfer] = (),
    ) -> None:
        self.grid = grid
        self.operands = operands
        self.results = results
        self.role = role
        self.limits = limits
        self.work = work
        self.collectives = collectives
        self.variants = [Variant(grid, rule, operands, results, work) for rule in rules]
        self._made: dict[Sharding, list[Strategy]] = {}
        self.main = main = min(self.variants, key=_unrelated, default=None)
        self.factors = [f for f in (main.rule.factors if main else ()) if f.kind is not Kind.WHOLE]
        spots = [_spot(main, factor) for factor in self.factors if main]
        self._spots = [spot for spot, _ in spots]
        self.sizes = [size for _, size in spots]
        numbers = {factor: index for index, factor in enumerate(self.factors)}
        tensors = main.tensors if main else []
        self.places = [[numbers.get(dim[0], -1) for dim in tensor.dims] for tensor in tensors]
        self._minors = {
            numbers[major]: numbers[minor]
            for tensor in reversed(tensors)
            for dim in tensor.dims
            for major, minor in itertools.pairwise(dim)
            if major in numbers and minor in numbers
        }
        before, after = (
            tuple(Sharding.of(grid, tensor.sharding.spec) for tensor in side)
            for side in (operands, results)
        )
        self.typed = dataclasses.replace(typed or Strategy((), ()), operands=before, results=after)
        self.start = next(iter(self.strategies(self._first_choice()) if main else ()), self.typed)
        if limits.pinned:
            self.typed = self.start

    def on(self, grid: Grid) -> "Options":
        """Returns the options of the same op on a grid that has some axes as sub-axes."""
        rules = [variant.rule for variant in self.variants]
        typed = self.typed
        stated = None if typed.choice else typed
        rest = stated, rules, self.limits, self.work, self.collectives
        return Options(grid, self.operands, self.results, self.role, *rest)

    @property
    def is_free(self) -> bool:
        """Whether the solver may choose for the op."""
        return self.start.choice is not None

    def strategies(self, choice: Sharding) -> list[Strategy]:
        """Returns the strategy of each variant that can run under `choice`."""
        if choice not in self._made:
            allowed = self.variants if self._is_within_limits(choice) else ()
            found = filter(None, (self._strategy(variant, choice) for variant in allowed))
            self._made[choice] = list(filter(self.limits.accepts, found))
        return self._made[choice]

    def minor_of(self, index: int) -> int | None:
        """Returns the factor that follows the one at `index` within a dim, if any does."""
        return self._minors.get(index)

    def _first_choice(self) -> Sharding:
        """The choice of the typed strategy or, if there is none, of the first result's type."""
        grid = self.grid
        typed = self.typed
        if self.limits.pinned:
            choice = Sharding.of(grid, self.limits.pinned)
            for index, (size, axes) in enumerate(zip(self.sizes, choice.spec, strict=True)):
                if size % (count := grid.count(axes)):
                    choice = choice.with_dim(index, axes, Tiling.compact(size, count))
            return choice
        variant = typed.variant or self.variants[0]
        assignment = typed.assignment if typed.variant else variant.results[0].assignment(grid)
        factors = (_at(variant, spot) for spot in self._spots)
        return Sharding.of(grid, tuple(assignment.get(f, ()) if f else () for f in factors))

    def _is_within_limits(self, choice: Sharding) -> bool:
        limits = self.limits
        if limits.pinned and choice.spec != Sharding.of(self.grid, limits.pinned).spec:
            return False
        if choice.tilings and not limits.uneven:
            return False
        if not limits.subaxes and any(map(has_subaxes, choice.spec)):
            return False
        return limits.deferring or not choice.partial

    def _strategy(self, variant: Variant, choice: Sharding) -> Strategy | None:
        """The strategy of one variant, whose factors are those in the same spots as `factors`."""
        assignment: Assignment = {}
        tilings: dict[Factor, tuple[Tiling, int]] = {}
        for spot, size, (axes, tiling) in zip(self._spots, self.sizes, choice.dims(), strict=True):
            if axes:
                if (factor := _at(variant, spot)) is None or factor.kind is Kind.WHOLE:
                    return None
                if assignment.setdefault(factor, axes) != axes:  # it joins two of `factors`
                    return None
                if tiling:
                    if _spot(variant, factor)[1] != size:  # the tiling is another dim's
                        return None
                    tilings[factor] = tiling, size
        if self.limits.keeps_sums_whole and variant.splits_sum(assignment):
            return None
        return from_factors.strategy(
            variant, assignment, tilings, choice, self.limits.starts_at_zero
        )


def _unrelated(variant: Variant) -> tuple[int, ...]:
    """Ranks a variant by how many of its factors relate no operand's dim to a result's."""
    kinds = [factor.kind for factor in variant.rule.factors]
    whole = sum(f.kind is Kind.WHOLE for x in variant.tensors for dim in x.dims for f in dim)
    return variant.rule.joins, whole, kinds.count(Kind.REDUCTION), -len(kinds)


Spot = tuple[int, int, int]
"""A factor's place: among the operands and results, among the dims, and within its dim."""


def _spot(variant: Variant, factor: Factor) -> tuple[Spot, int]:
    """The last place that holds `factor`, and its size there. An operand sizes a reduction.

    A partial result does not count, since in another variant it may lack the factor.
    """
    tensors = variant.operands if factor.kind is Kind.REDUCTION else variant.tensors
    for slot, tensor in reversed(list(enumerate(tensors))):
        for dim, factors in enumerate(tensor.dims):
            if factor in factors and slot - len(variant.operands) not in variant.rule.partial:
                size = tensor.shape[dim] if len(factors) == 1 else factor.size or 1
                return (slot, dim, factors.index(factor)), size
    return (len(variant.operands), 0, 0), 1


def _at(variant: Variant, spot: Spot) -> Factor | None:
    slot, dim, position = spot
    factors = variant.tensors[slot].dims[dim]
    return factors[position] if position < len(factors) else None
