"""From one assignment of axes to factors, to the typed strategy that it implies and its bytes."""

from sharding_rules.inference.result_types import ResultTypes
from sharding_rules.ir import resharding
from sharding_rules.ir.mesh import Axes, Spec
from sharding_rules.ir.resharding import Steps
from sharding_rules.ir.rule import Kind
from sharding_rules.ir.sharding import Sharding
from sharding_rules.ir.strategy import Strategy, kernel_use
from sharding_rules.ir.variant import Assignment, Tensor, Variant


class TypedStrategies:
    """Makes the strategies that take an op from its operands' types to its results' types."""

    def __init__(self, variant: Variant) -> None:
        self._variant = variant
        self._types = None if variant.fixed else ResultTypes(variant)

    def under(self, assignment: Assignment, limit: float) -> Strategy | None:
        """Returns the strategy that puts these axes on the factors.

        Returns None if a kernel cannot split that way, or the strategy is seen to receive more
        than `limit` bytes.
        """
        variant = self._variant
        grid = self._variant.grid
        operands = [tensor.spec_under(assignment) for tensor in variant.operands]
        bounds = [
            tensor.nbytes * resharding.least_share(grid, tensor.sharding.spec, spec)
            for tensor, spec in zip(variant.operands, operands, strict=True)
        ]
        if sum(bounds) > limit:
            return None
        passing = self._passing(assignment)
        computed, typed, after = self._results(assignment, passing)
        traffic = sum(map(_bytes, variant.results, after))
        before = list[Steps]()
        inner = list[Sharding]()
        for index, (tensor, spec) in enumerate(zip(variant.operands, operands, strict=True)):
            if traffic + sum(bounds[index:]) > limit:  # finding the steps is the slow part
                return None
            source, partial, *_ = tensor.sharding
            kept = passing + variant.lacking(index, assignment) if index in variant.linear else ()
            before.append(
                resharding.with_reduction(grid, tensor.shape, source, spec, partial, kept)
            )
            inner.append(Sharding(spec, kept))
            traffic += _bytes(tensor, before[-1])
        if traffic > limit:
            return None
        kernels = []
        for factor, axes in assignment.items():
            if factor.kernel and grid.count(axes) > 1:
                if (kernel := kernel_use(variant, factor, axes, operands + computed)) is None:
                    return None
                kernels.append(kernel)
        taken = tuple([tensor.sharding for tensor in variant.operands])
        given = zip(typed, variant.results, strict=True)
        results = tuple([Sharding(spec, tensor.sharding.partial) for spec, tensor in given])
        made = list(map(Sharding, computed))
        return Strategy(taken, results, variant, assignment, inner, made, before, after, kernels)

    def _passing(self, assignment: Assignment) -> Axes:
        """The axes along which partial sums pass from the operands to the results."""
        variant = self._variant
        given = {a for index in variant.linear for a in variant.operands[index].sharding.partial}
        if not given:
            return ()
        given -= set(sum(assignment.values(), ()))
        wanted = (set(tensor.sharding.partial) for tensor in variant.results)
        return tuple(sorted(given.intersection(*wanted)))

    def _results(
        self, assignment: Assignment, passing: Axes
    ) -> tuple[list[Spec], list[Spec], list[Steps]]:
        """Each result's spec as it is computed and as it is typed, and the steps between."""
        variant = self._variant
        is_sum = self._variant.rule.combine in ("sum", "owner")
        kept = {f: axes for f, axes in assignment.items() if f.kind is not Kind.REDUCTION}
        partial = sum([axes for f, axes in assignment.items() if f not in kept], passing)
        computed = [tensor.spec_under(kept) for tensor in variant.results]
        stated = (tensor.sharding.spec for tensor in variant.results)
        typed = self._types.specs(computed) if self._types else list(stated)
        steps = [
            resharding.with_reduction(
                variant.grid, tensor.shape, computed[index], typed[index],
                partial + variant.unreduced(index, assignment), tensor.sharding.partial, is_sum,
            )
            for index, tensor in enumerate(variant.results)
        ]  # fmt: skip
        return computed, typed, [resharding.widened(each, variant.work.widening) for each in steps]


def _bytes(tensor: Tensor, steps: Steps) -> float:
    return tensor.nbytes * sum([step.share for step in steps])
