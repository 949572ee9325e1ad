"""The one planner: it assigns mesh axes to a rule's factors at the least cost.

The search starts from the layout of each array in turn, then moves single axes while that
helps. It names no primitive, and its outcome depends on its arguments alone.
"""

from collections.abc import Iterator, Sequence

from sharding_rules.planning import routes
from sharding_rules.planning.factors import Factor, Kind, Rule
from sharding_rules.planning.layout import Axes, Grid, Layout, Spec
from sharding_rules.planning.plan import KernelUse, Plan, Transfer
from sharding_rules.planning.problem import Assignment, Problem
from sharding_rules.planning.result_types import ResultTypes

FLOPS_PER_BYTE = 8
"""The arithmetic that weighs as much as a received byte. It is far below any accelerator's
ratio, because a device that repeats another's work also repeats its memory."""

STAY_BONUS = 2
"""A kernel or contraction on unmoved operands is kept unless a move is this much cheaper."""


def plan(
    grid: Grid,
    rule: Rule,
    operands: Sequence[Layout],
    results: Sequence[Layout],
    fixed: bool = False,
    hidden: frozenset[str] = frozenset(),
) -> Plan:
    """The cheapest plan found for `rule`.

    Args:
        grid: The mesh's Explicit axes.
        rule: How the op relates its dims.
        operands: The operands as they arrive.
        results: The results. Their specs count only if `fixed`.
        fixed: Whether the results' shardings are already decided.
        hidden: Axes that an enclosing `vmap` uses, and the plan therefore must not.
    """
    return _Search(Problem(grid, rule, operands, results, fixed, hidden)).run()


class _Search:
    def __init__(self, problem: Problem) -> None:
        self.problem = problem
        self.types = None if problem.fixed else ResultTypes(problem)
        self.wishes = [problem.offer(tensor) for tensor in problem.results if problem.fixed]
        self.locked = self._locked()
        self.seen: set[frozenset] = set()

    def run(self) -> Plan:
        problem = self.problem
        offers = [offer for offer in (*problem.offers, *self.wishes) if offer]
        seeds = []
        for assignment in self._seeds(offers):
            if seed := self._cost(assignment):
                if self._is_final(seed):
                    return seed
                seeds.append(seed)
        if not seeds:
            seeds = [seed for base in (self.locked, {}) if (seed := self._cost(base))]
        best = self._improved(min(seeds, key=self._score))
        for seed in seeds:
            stays = best.moved_operands and not seed.moved_operands
            if stays and (seed.kernels or problem.rule.flops):
                if self._score(seed)[0] <= STAY_BONUS * self._score(best)[0]:
                    return seed
        return best

    def _seeds(self, offers: list[Assignment]) -> Iterator[Assignment]:
        """Each array's layout, filled out by the others'; then with their disputed axes as minor."""
        room = self.problem.room
        for first in offers or [{}]:
            yield (seed := room.merged(self.locked, [first, *offers]))
            used = set(sum(seed.values(), ()))
            for offer in offers:
                rest = {
                    f: seed.get(f, ()) + tuple(a for a in axes if a not in used)
                    for f, axes in offer.items()
                }
                seed = room.merged(seed, [rest])
            yield seed

    def _locked(self) -> Assignment:
        """The axes on the parallel dims of a contraction's lhs, unless the result's type objects."""
        problem = self.problem
        if not problem.rule.flops or problem.rule.leader is None:
            return {}
        offer = {
            factor: axes
            for factor, axes in problem.offers[problem.rule.leader].items()
            if factor.kind is Kind.PARALLEL and all(w.get(factor) == axes for w in self.wishes)
        }
        return problem.room.merged({}, [offer])

    def _is_final(self, seed: Plan) -> bool:
        """Whether there is nothing to gain, or a contraction's operands already agree."""
        if self.problem.rule.flops and not any(seed.operand_routes) and not seed.kernels:
            return all(step.kind != routes.SLICE for route in seed.result_routes for step in route)
        used = sum(map(len, seed.assignment.values()))
        return not seed.traffic and used == len(self.problem.axes)

    def _score(self, candidate: Plan) -> tuple[float, int]:
        devices = self.problem.grid.count(sum(candidate.assignment.values(), ()))
        work = self.problem.rule.flops / devices / FLOPS_PER_BYTE
        return round(candidate.traffic + work, 3), -devices

    def _improved(self, best: Plan) -> Plan:
        locked = set(sum(self.locked.values(), ()))
        axes = [a for a in self.problem.grid.splitting(self.problem.axes) if a not in locked]
        start = None
        while best is not start:
            start = best
            for axis in axes:
                idle = all(axis not in held for held in best.assignment.values())
                if idle or any(axis in transfer.axes for transfer in best.transfers):
                    options = filter(None, map(self._cost, self._moves(best.assignment, axis)))
                    best = min([best, *options], key=self._score)
        return best

    def _moves(self, assignment: Assignment, axis: str) -> Iterator[Assignment]:
        """`assignment` with `axis` on each factor in turn, outermost first, and on none."""
        room, size = self.problem.room, self.problem.grid.sizes[axis]
        stripped = ((f, tuple(a for a in axes if a != axis)) for f, axes in assignment.items())
        base = {factor: axes for factor, axes in stripped if axes}
        options = [
            {**base, factor: (*base.get(factor, ()), axis)}
            for factor, limit in room.limits.items()
            if limit % size == 0
        ]
        return filter(room.allows, [*options, base])

    def _cost(self, assignment: Assignment) -> Plan | None:
        """The plan under `assignment`; None if it was tried already or a kernel refuses it."""
        if (key := frozenset(assignment.items())) in self.seen:
            return None
        self.seen.add(key)
        problem, grid = self.problem, self.problem.grid
        operands = [tensor.spec(assignment) for tensor in problem.operands]
        crossed = [
            (factor, factor.kernel.rows(grid.count(axes)))
            for factor, axes in assignment.items()
            if factor.kernel and grid.count(axes) > 1
        ]
        if any(rows is None for _, rows in crossed):
            return None
        kept = {f: axes for f, axes in assignment.items() if f.kind is not Kind.REDUCTION}
        partial = grid.splitting(a for f, axes in assignment.items() if f not in kept for a in axes)
        computed = [tensor.spec(kept) for tensor in problem.results]
        results = (
            self.types.specs(computed) if self.types else [t.layout.spec for t in problem.results]
        )
        scatter = problem.rule.combine in ("sum", "owner")
        before = [
            routes.route(grid, tensor.layout.shape, tensor.layout.spec, spec)
            for tensor, spec in zip(problem.operands, operands, strict=True)
        ]
        after = [
            routes.reduction_route(grid, tensor.layout.shape, source, target, partial, scatter)
            for tensor, source, target in zip(problem.results, computed, results, strict=True)
        ]
        kernels = [
            self._kernel_use(factor, assignment[factor], rows or (), operands + computed)
            for factor, rows in crossed
        ]
        traffic = sum(transfer.bytes for kernel in kernels for transfer in kernel.transfers)
        for tensor, route in zip(problem.operands + problem.results, before + after, strict=True):
            if route:
                traffic += tensor.layout.nbytes * sum(step.share for step in route)
        return Plan(
            problem, assignment, operands, computed, results, before, after, kernels, traffic
        )

    def _kernel_use(
        self, factor: Factor, axes: Axes, rows: Sequence[float], specs: list[Spec]
    ) -> KernelUse:
        """Turns a kernel's slices of each operand and result into bytes."""
        problem, grid, kernel, transfers = self.problem, self.problem.grid, factor.kernel, []
        assert kernel
        axes, tensors = grid.splitting(axes), problem.operands + problem.results
        for index, (tensor, spec, count) in enumerate(zip(tensors, specs, rows, strict=False)):
            transfer = Transfer(kernel.collective, axes, 0, None, None)
            if count:
                dim = tensor.dims.index((factor,))
                row = (
                    tensor.layout.nbytes
                    / grid.shards(spec)
                    / grid.block(tensor.layout.shape, spec)[dim]
                )
                transfer = transfer._replace(bytes=count * row)
                if kernel.region and index < len(problem.operands):
                    transfer = transfer._replace(
                        operand=index, part=(spec, dim, kernel.region(grid.count(axes)))
                    )
            transfers.append(transfer)
        return KernelUse(kernel.name, axes, transfers)
