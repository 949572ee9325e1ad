"""The one planner: it assigns mesh axes to a rule's factors at the least cost.

The search starts from the layout of each array in turn, then tries each axis once
elsewhere. It names no primitive, and its outcome depends on its arguments alone.
"""

import math
from collections.abc import Iterator, Sequence

from sharding_rules.planning import routes
from sharding_rules.planning.costing import Costing
from sharding_rules.planning.factors import Kind, Rule
from sharding_rules.planning.layout import Grid, Layout, agree
from sharding_rules.planning.plan import Plan
from sharding_rules.planning.problem import Assignment, Problem

FLOPS_PER_BYTE = 8
"""The arithmetic that weighs as much as a received byte. It is far below any accelerator's
ratio, because a device that repeats another's work also repeats its memory."""

LEAST_MOVE = 0.5
"""Any reshard but a slice brings a device at least this part of its new block."""

STAY_BONUS = 2
"""A kernel or contraction on unmoved operands is kept unless a move is this much cheaper."""


def plan(
    grid: Grid,
    rule: Rule,
    operands: Sequence[Layout],
    results: Sequence[Layout],
    fixed: bool = False,
    hidden: frozenset[str] = frozenset(),
    widening: float = 1,
) -> Plan:
    """The cheapest plan found for `rule`.

    Args:
        grid: The mesh's Explicit axes.
        rule: How the op relates its dims.
        operands: The operands as they arrive.
        results: The results. Their specs count only if `fixed`.
        fixed: Whether the results' shardings are already decided.
        hidden: Axes that an enclosing `vmap` uses, and the plan therefore must not.
        widening: How much wider than the results their partial sums are.
    """
    return _Search(Problem(grid, rule, operands, results, fixed, hidden, widening)).run()


class _Search:
    def __init__(self, problem: Problem) -> None:
        self.problem = problem
        self.costing = Costing(problem)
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
        """Each array's layout filled out by the others'; then with disputed axes as minor."""
        constraints = self.problem.constraints
        for first in offers or [{}]:
            yield (seed := constraints.merged(self.locked, [first, *offers]))
            used = set(sum(seed.values(), ()))
            for offer in offers:
                rest = {
                    f: seed.get(f, ()) + tuple(a for a in axes if a not in used)
                    for f, axes in offer.items()
                }
                seed = constraints.merged(seed, [rest])
            yield seed

    def _locked(self) -> Assignment:
        """The axes on the parallel dims of a contraction's lhs, if the result's type agrees.

        Cost decides a batch dim that the rhs has sharded otherwise: the rhs may be a whole cache.
        """
        problem = self.problem
        if not problem.rule.flops or problem.rule.leader is None:
            return {}
        offer = {
            factor: axes
            for factor, axes in problem.offers[problem.rule.leader].items()
            if factor.kind is Kind.PARALLEL
            and all(wish.get(factor) == axes for wish in self.wishes)
            and all(agree(axes, other.get(factor, ())) for other in problem.offers)
        }
        return problem.constraints.merged({}, [offer])

    def _is_final(self, seed: Plan) -> bool:
        """Whether there is nothing to gain, or a contraction's operands already agree."""
        if self.problem.rule.flops and not any(seed.operand_routes) and not seed.kernels:
            return all(step.kind != routes.SLICE for route in seed.result_routes for step in route)
        used = sum(map(len, seed.assignment.values()))
        return not seed.traffic and used == len(self.problem.axes)

    def _score(self, candidate: Plan) -> tuple[float, int]:
        """Bytes and arithmetic first; then, the more devices share the op, the better."""
        cost = candidate.traffic + self._work(candidate.assignment)
        return round(cost, 3), -self._devices(candidate.assignment)

    def _devices(self, assignment: Assignment) -> int:
        return self.problem.grid.count(sum(assignment.values(), ()))

    def _work(self, assignment: Assignment) -> float:
        return self.problem.rule.flops / self._devices(assignment) / FLOPS_PER_BYTE

    def _improved(self, best: Plan) -> Plan:
        locked = set(sum(self.locked.values(), ()))
        axes = [a for a in self.problem.grid.splitting(self.problem.axes) if a not in locked]
        score, busy = self._score(best), set(sum(best.assignment.values(), ()))
        # Idle axes go first: while they are being gathered, the others look useless too.
        for axis in sorted(axes, key=busy.__contains__):
            for assignment in (
                self._moves(best.assignment, axis) if self._may_gain(best, axis) else ()
            ):
                other = self._cost(assignment, score[0] - self._work(assignment) + 1)
                if other and (better := self._score(other)) < score:
                    best, score = other, better
        return best

    def _may_gain(self, best: Plan, axis: str) -> bool:
        """Whether `axis` is idle, or costs more than to reshard an operand that rests on it."""
        if axis not in sum(best.assignment.values(), ()):
            return True
        at_rest = (
            tensor.layout.nbytes / self.problem.grid.shards(spec)
            for tensor, spec, route in zip(
                self.problem.operands, best.operands, best.operand_routes, strict=True
            )
            if not route and axis in sum(spec, ())
        )
        return best.bytes_along(axis) > LEAST_MOVE * max(at_rest, default=0)

    def _moves(self, assignment: Assignment, axis: str) -> list[Assignment]:
        """`assignment` with `axis` on each factor that is worth a try, outermost first, or on none.

        Those are the factors where some array has it; the outermost parallel factor of each set
        of operands; and, if no parallel factor fits, every other.
        """
        problem, constraints = self.problem, self.problem.constraints
        stripped = ((f, tuple([a for a in axes if a != axis])) for f, axes in assignment.items())
        base = {factor: axes for factor, axes in stripped if axes}
        homes = {
            f for offer in problem.offers + self.wishes for f, held in offer.items() if axis in held
        }
        likely, others, served = [], [], set()
        for factor, limit in constraints.limits.items():
            option = {**base, factor: (*base.get(factor, ()), axis)}
            if limit % problem.grid.count(option[factor]) or not constraints.allows(option):
                continue
            holders = problem.holders.get(factor, 0) if factor.kind is Kind.PARALLEL else None
            if factor in homes or (holders is not None and holders not in served):
                likely.append(option)
                served.add(holders)
            elif holders is None:
                others.append(option)
        return [*likely, *([] if served - {None} else others), *filter(constraints.allows, [base])]

    def _cost(self, assignment: Assignment, limit: float = math.inf) -> Plan | None:
        """The plan under `assignment`, unless it has been tried already."""
        if limit < 0 or (key := frozenset(assignment.items())) in self.seen:
            return None
        self.seen.add(key)
        return self.costing.plan(assignment, limit)
