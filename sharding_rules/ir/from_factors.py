"""From a sharding of an op's factors to the strategy that it implies."""

import math
from collections.abc import Collection, Mapping

from sharding_rules.ir import resharding
from sharding_rules.ir.mesh import Axes, Grid, Spec, with_dim
from sharding_rules.ir.resharding import Steps
from sharding_rules.ir.rule import Combine, Factor, Kind
from sharding_rules.ir.sharding import Sharding
from sharding_rules.ir.spans import Tiling
from sharding_rules.ir.strategy import Strategy, kernel_use
from sharding_rules.ir.variant import Assignment, Tensor, Variant

Tilings = Mapping[Factor, tuple[Tiling, int]]


def strategy(
    variant: Variant,
    assignment: Assignment,
    tilings: Tilings,
    choice: Sharding,
    starts_at_zero: bool,
) -> Strategy | None:
    """Returns the strategy that puts these axes on the factors; None if the op cannot split so.

    Args:
        variant: The op.
        assignment: The axes on each factor.
        tilings: The tiling and the size of each factor that is sharded unevenly.
        choice: The solver's name for all this. Partial sums pass through along its partial axes.
        starts_at_zero: Whether the array that the op adds its reduction to, if any, is zero.
    """
    grid = variant.grid
    count = len(variant.operands)
    passing = choice.partial
    reduced = [factor for factor in assignment if factor.kind is Kind.REDUCTION]
    if not variant.constraints.allows({f: a for f, a in assignment.items() if f not in tilings}):
        return None
    if passing and (not variant.linear or (reduced and variant.rule.combine != "sum")):
        return None
    summed = sum((assignment[factor] for factor in reduced), ())
    # Partial sums that are wider than the results are added up before they leave the op. So are
    # those that an array joins, which must keep the bits of what nothing is added to.
    joined = [variant.lacking(index, assignment) if reduced else () for index in range(count)]
    widening = variant.widening(assignment)
    is_inside = widening > 1 or (any(joined) and not starts_at_zero)
    inside = tuple(axis for axis in summed if is_inside and axis not in passing)
    found = []
    for index, tensor in enumerate(variant.operands):
        partial = [axis for axis in passing if axis not in summed and index in variant.linear]
        partial += [axis for axis in joined[index] if axis not in inside]
        found.append(_sharding(grid, tensor, index, assignment, tilings, partial, "sum"))
    partial = [axis for axis in passing + summed if axis not in inside]
    kept = {factor: axes for factor, axes in assignment.items() if factor not in reduced}
    for index, tensor in enumerate(variant.results):
        own = variant.unreduced(index, assignment)
        combine = variant.rule.combine if own or (reduced and partial) else "sum"
        found.append(_sharding(grid, tensor, None, kept, tilings, [*partial, *own], combine))
    inner = [sharding for sharding in found if sharding]
    if len(inner) < len(found):
        return None

    specs = [sharding.spec for sharding in inner]
    kernels = []
    for factor, axes in assignment.items():
        # In a tiling that a kernel can reach from, the operands arrive with their halos.
        if factor.kernel and not (factor in tilings and factor.kernel.reach):
            if (kernel := kernel_use(variant, factor, axes, specs)) is None:
                return None
            kernels.append(kernel)

    ends = list(inner)
    steps = [Steps()] * len(inner)
    for index, tensor in enumerate(variant.tensors if inside else ()):
        shape = tensor.shape
        spec = specs[index]
        outer = spec if tilings else _with_typed_axes(grid, tensor, spec, inside)
        if index >= count:
            taken = resharding.with_reduction(grid, shape, spec, outer, inside)
            steps[index] = resharding.widened(taken, widening)
        elif joined[index]:
            steps[index] = resharding.with_reduction(grid, shape, outer, spec, (), inside)
        else:
            continue
        ends[index] = inner[index]._replace(spec=outer)
    return Strategy(
        tuple(ends[:count]), tuple(ends[count:]), variant, assignment, inner[:count], inner[count:],
        steps[:count], steps[count:], kernels, tilings, choice,
    )  # fmt: skip


def _sharding(
    grid: Grid,
    tensor: Tensor,
    operand: int | None,
    assignment: Assignment,
    tilings: Tilings,
    partial: Collection[str],
    combine: Combine,
) -> Sharding | None:
    """The sharding of an operand, or else of a result; None if a tiling cannot hold there."""
    spec = tensor.spec_under(assignment)
    ordered = tuple([axis for axis in grid.sizes if axis in partial]) if partial else ()
    if not tilings:
        return Sharding(spec, ordered, combine)
    found: list[Tiling | None] = []
    for (major, *minors), size, axes in zip(tensor.dims, tensor.shape, spec, strict=True):
        if any(factor in tilings and factor in assignment for factor in minors):
            return None
        if major not in tilings or major not in assignment:
            found.append(None)
            continue
        count = grid.count(axes)
        if axes != assignment[major] or not (own := _tiling(major, tilings, count, operand)):
            return None
        tiling = Tiling(*(rows * math.prod(factor.size or 1 for factor in minors) for rows in own))
        is_even = tiling == Tiling.compact(size, count) and size % count == 0
        found.append(None if is_even else tiling)
    return Sharding(spec, ordered, combine, tuple(found) if any(found) else ())


def _tiling(factor: Factor, tilings: Tilings, count: int, operand: int | None) -> Tiling | None:
    """The tiling of the dim that holds `factor` in an operand, or else in a result."""
    tiling = tilings[factor][0]
    kernel = factor.kernel
    if kernel is None:
        return None if factor.kind is Kind.KERNEL else tiling
    if kernel.reach:
        needed = kernel.reach(count, tiling)
        return None if not needed else tiling if operand is None else needed[operand]
    is_tail = tiling.start == 0 and tiling.step == tiling.length
    return tiling if kernel.takes_tail and is_tail else None


def _with_typed_axes(grid: Grid, tensor: Tensor, spec: Spec, axes: Axes) -> Spec:
    """`spec` with those of `axes` that an array's type has, each on its dim if it divides that."""
    for dim, typed in enumerate(tensor.sharding.spec):
        longer = spec[dim] + tuple(axis for axis in grid.splitting(typed) if axis in axes)
        if tensor.shape[dim] % grid.count(longer) == 0:
            spec = with_dim(spec, dim, longer)
    return spec
