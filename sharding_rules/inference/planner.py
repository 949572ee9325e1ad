"""The one planner: it assigns mesh axes to a rule's factors at the least cost.

The search starts from the sharding of each array in turn, then tries each axis once
elsewhere. It names no primitive, and its outcome depends on its arguments alone.
"""

import math
from collections.abc import Iterator

from sharding_rules.inference.traffic import TypedStrategies
from sharding_rules.ir import resharding
from sharding_rules.ir.mesh import agree
from sharding_rules.ir.rule import Kind
from sharding_rules.ir.strategy import Strategy
from sharding_rules.ir.variant import Assignment, Variant

FLOPS_PER_BYTE = 8
"""The arithmetic that weighs as much as a received byte. It is far below any accelerator's
ratio, because a device that repeats another's work also repeats its memory."""

LEAST_MOVE = 0.5
"""Any reshard but a slice brings a device at least this part of its new block."""

STAY_BONUS = 2
"""A kernel or contraction on unmoved operands is kept unless a move is this much cheaper."""


def plan(variant: Variant) -> Strategy:
    """Returns the cheapest typed strategy that is found for an op.

    Unless the variant's results are `fixed`, this chooses their shardings too.
    """
    return _Planner(variant).run()


class _Planner:
    def __init__(self, variant: Variant) -> None:
        self.variant = variant
        self.strategies = TypedStrategies(variant)
        self.wanted = [variant.preference(tensor) for tensor in variant.results if variant.fixed]
        self.locked = self._locked()
        self.seen: set[frozenset] = set()

    def run(self) -> Strategy:
        variant = self.variant
        preferences = [
            preference for preference in (*variant.preferences, *self.wanted) if preference
        ]
        seeds = []
        for assignment in self._seeds(preferences):
            if seed := self._cost(assignment):
                if self._is_final(seed):
                    return seed
                seeds.append(seed)
        if not seeds:
            seeds = [seed for base in (self.locked, {}) if (seed := self._cost(base))]
        best = self._improved(min(seeds, key=self._score))
        for seed in seeds:
            stays = best.moved_operands and not seed.moved_operands
            if stays and (seed.kernels or variant.work.is_contraction):
                if self._score(seed)[0] <= STAY_BONUS * self._score(best)[0]:
                    return seed
        return best

    def _seeds(self, preferences: list[Assignment]) -> Iterator[Assignment]:
        """Each array's sharding filled out by the others'; then with disputed axes as minor."""
        constraints = self.variant.constraints
        for first in preferences or [{}]:
            yield (seed := constraints.merged(self.locked, [first, *preferences]))
            used = set(sum(seed.values(), ()))
            for preference in preferences:
                rest = {
                    f: seed.get(f, ()) + tuple(a for a in axes if a not in used)
                    for f, axes in preference.items()
                }
                seed = constraints.merged(seed, [rest])
            yield seed

    def _locked(self) -> Assignment:
        """The axes on the parallel dims of a contraction's lhs, if the result's type agrees.

        Cost decides a batch dim that the rhs has sharded otherwise: the rhs may be a whole cache.
        """
        variant = self.variant
        if not variant.work.is_contraction or variant.rule.leader is None:
            return {}
        preference = {
            factor: axes
            for factor, axes in variant.preferences[variant.rule.leader].items()
            if factor.kind is Kind.PARALLEL
            and all(result.get(factor) == axes for result in self.wanted)
            and all(agree(axes, other.get(factor, ())) for other in variant.preferences)
        }
        return variant.constraints.merged({}, [preference])

    def _is_final(self, seed: Strategy) -> bool:
        """Whether there is nothing to gain, or a contraction's operands already agree."""
        if self.variant.work.is_contraction and not any(seed.operand_steps) and not seed.kernels:
            return all(
                step.kind != resharding.SLICE for steps in seed.result_steps for step in steps
            )
        used = sum(map(len, seed.assignment.values()))
        return not seed.traffic and used == len(self.variant.axes)

    def _score(self, strategy: Strategy) -> tuple[float, int]:
        """Bytes and arithmetic first; then, the more devices share the op, the better."""
        cost = strategy.traffic + self._work(strategy.assignment)
        return round(cost, 3), -self._devices(strategy.assignment)

    def _devices(self, assignment: Assignment) -> int:
        return self.variant.grid.count(sum(assignment.values(), ()))

    def _work(self, assignment: Assignment) -> float:
        work = self.variant.work
        return work.is_product * work.flops / self._devices(assignment) / FLOPS_PER_BYTE

    def _improved(self, best: Strategy) -> Strategy:
        locked = set(sum(self.locked.values(), ()))
        axes = [a for a in self.variant.grid.splitting(self.variant.axes) if a not in locked]
        score = self._score(best)
        busy = set(sum(best.assignment.values(), ()))
        # Idle axes go first: while they are being gathered, the others look useless too.
        for axis in sorted(axes, key=busy.__contains__):
            for assignment in (
                self._moves(best.assignment, axis) if self._may_gain(best, axis) else ()
            ):
                other = self._cost(assignment, score[0] - self._work(assignment) + 1)
                if other and (better := self._score(other)) < score:
                    best = other
                    score = better
        return best

    def _may_gain(self, best: Strategy, axis: str) -> bool:
        """Whether `axis` is idle, or costs more than to reshard an operand that rests on it."""
        if axis not in sum(best.assignment.values(), ()):
            return True
        tensors = self.variant.tensors
        steps = [*best.operand_steps, *best.result_steps]
        at_rest = (
            tensor.nbytes / self.variant.grid.shards(inner.spec)
            for tensor, inner, taken in zip(tensors, best.inner_operands, steps, strict=False)
            if not taken and axis in sum(inner.spec, ())
        )
        along = sum(transfer.bytes for transfer in best.transfers if axis in transfer.axes)
        return along > LEAST_MOVE * max(at_rest, default=0)

    def _moves(self, assignment: Assignment, axis: str) -> list[Assignment]:
        """`assignment` with `axis` on each factor that is worth a try, outermost first, or on none.

        Those are the factors where some array has it; the outermost parallel factor of each set
        of operands; and, if no parallel factor fits, every other.
        """
        variant = self.variant
        constraints = self.variant.constraints
        stripped = ((f, tuple([a for a in axes if a != axis])) for f, axes in assignment.items())
        base = {factor: axes for factor, axes in stripped if axes}
        homes = {
            f
            for preference in variant.preferences + self.wanted
            for f, held in preference.items()
            if axis in held
        }
        likely = []
        others = []
        served = set()
        for factor, limit in constraints.limits.items():
            option = {**base, factor: (*base.get(factor, ()), axis)}
            if limit % variant.grid.count(option[factor]) or not constraints.allows(option):
                continue
            holders = variant.holders.get(factor, 0) if factor.kind is Kind.PARALLEL else None
            if factor in homes or (holders is not None and holders not in served):
                likely.append(option)
                served.add(holders)
            elif holders is None:
                others.append(option)
        return [*likely, *([] if served - {None} else others), *filter(constraints.allows, [base])]

    def _cost(self, assignment: Assignment, limit: float = math.inf) -> Strategy | None:
        """The plan under `assignment`, unless it has been tried already."""
        if limit < 0 or (key := frozenset(assignment.items())) in self.seen:
            return None
        self.seen.add(key)
        return self.strategies.under(assignment, limit)
