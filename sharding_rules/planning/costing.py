"""From one assignment of axes to factors, to the plan that it implies and its bytes."""

from collections.abc import Sequence

from sharding_rules.planning import routes
from sharding_rules.planning.factors import Factor, Kind
from sharding_rules.planning.layout import Axes, Layout, Spec
from sharding_rules.planning.plan import KernelUse, Plan, Transfer
from sharding_rules.planning.problem import Assignment, Problem, Tensor
from sharding_rules.planning.result_types import ResultTypes
from sharding_rules.planning.routes import Route


class Costing:
    def __init__(self, problem: Problem) -> None:
        self.problem = problem
        self.types = None if problem.fixed else ResultTypes(problem)

    def plan(self, assignment: Assignment, limit: float) -> Plan | None:
        """None if a kernel refuses `assignment`, or it is seen to cost more than `limit` bytes."""
        problem, grid = self.problem, self.problem.grid
        operands = [tensor.spec(assignment) for tensor in problem.operands]
        bounds = [
            tensor.layout.nbytes * routes.least_share(grid, tensor.layout.spec, spec)
            for tensor, spec in zip(problem.operands, operands, strict=True)
        ]
        if sum(bounds) > limit:
            return None
        deferred = self._deferred(assignment)
        computed, results, after = self._result_routes(assignment, deferred)
        traffic = sum(map(_bytes, problem.results, after))
        before: list[routes.Route] = []
        for index, (tensor, spec) in enumerate(zip(problem.operands, operands, strict=True)):
            if traffic + sum(bounds[index:]) > limit:  # routes are the slow part
                return None
            shape, _, source, partial = tensor.layout
            kept = self._partial_operand(index, assignment, deferred)
            before.append(routes.reduction_route(grid, shape, source, spec, partial, kept))
            traffic += _bytes(tensor, before[-1])
        crossed = [
            (factor, factor.kernel.received(grid.count(axes)))
            for factor, axes in assignment.items()
            if factor.kernel and grid.count(axes) > 1
        ]
        if traffic > limit or any(rows is None for _, rows in crossed):
            return None
        kernels = [
            kernel_use(problem, factor, assignment[factor], rows or (), operands + computed)
            for factor, rows in crossed
        ]
        traffic += sum(transfer.bytes for kernel in kernels for transfer in kernel.transfers)
        return Plan(
            problem, assignment, operands, computed, results, before, after, kernels, traffic
        )

    def _deferred(self, assignment: Assignment) -> Axes:
        """The axes over which partial sums pass from the operands to the results."""
        problem = self.problem
        given = {a for index in problem.linear for a in problem.operands[index].layout.partial}
        if not given:
            return ()
        given -= set(sum(assignment.values(), ()))
        wanted = (set(tensor.layout.partial) for tensor in problem.results)
        return tuple(sorted(given.intersection(*wanted)))

    def _partial_operand(self, index: int, assignment: Assignment, deferred: Axes) -> Axes:
        """The axes over which the op takes operand `index` as a partial sum."""
        problem = self.problem
        return deferred + problem.lacking(index, assignment) if index in problem.linear else ()

    def _result_routes(
        self, assignment: Assignment, deferred: Axes
    ) -> tuple[list[Spec], list[Spec], list[routes.Route]]:
        """Each result as it is computed, as it is typed, and the way between."""
        problem = self.problem
        kept = {f: axes for f, axes in assignment.items() if f.kind is not Kind.REDUCTION}
        partial = sum([axes for f, axes in assignment.items() if f not in kept], deferred)
        computed = [tensor.spec(kept) for tensor in problem.results]
        typed = (
            self.types.specs(computed) if self.types else [t.layout.spec for t in problem.results]
        )
        taken = [
            self._result_route(tensor.layout, source, target, partial)
            for tensor, source, target in zip(problem.results, computed, typed, strict=True)
        ]
        return computed, typed, taken

    def _result_route(self, result: Layout, source: Spec, target: Spec, partial: Axes) -> Route:
        problem = self.problem
        is_sum = problem.rule.combine in ("sum", "owner")
        route = routes.reduction_route(
            problem.grid, result.shape, source, target, partial, result.partial, is_sum
        )
        if problem.widening == 1:
            return route
        return tuple(
            s._replace(share=s.share * problem.widening) if s.kind in routes.REDUCTIONS else s
            for s in route
        )


def kernel_use(
    problem: Problem, factor: Factor, axes: Axes, rows: Sequence[float], specs: list[Spec]
) -> KernelUse:
    """Turns a kernel's slices of each operand and result into bytes."""
    grid, kernel, transfers = problem.grid, factor.kernel, []
    assert kernel
    axes, tensors = grid.splitting(axes), problem.operands + problem.results
    for index, (tensor, spec, count) in enumerate(zip(tensors, specs, rows, strict=False)):
        transfer = Transfer(kernel.collective, axes, 0, None, None)
        if count and tensor.layout.size:
            dim = tensor.dims.index((factor,))
            across = grid.shards(spec) // grid.count(spec[dim])
            row = tensor.layout.nbytes / tensor.layout.shape[dim] / across
            transfer = transfer._replace(bytes=count * row)
            if kernel.region and index < len(problem.operands):
                transfer = transfer._replace(
                    operand=index, part=(spec, dim, kernel.region(grid.count(axes)))
                )
        transfers.append(transfer)
    return KernelUse(kernel.name, axes, transfers)


def _bytes(tensor: Tensor, route: routes.Route) -> float:
    return tensor.layout.nbytes * sum([step.share for step in route])
