"""Decides where a sum across devices may wait.

Waiting only reorders a sum if nothing else happens to its terms. Where they cancel across devices,
each device's term grows with every addition while the sum does not, and takes its digits along.
So a partial sum is added to only so often, and in a loop it is only accumulated.

Two more conditions are kept elsewhere: an op's `Limits` say whether it is linear and cannot
overflow, and `Objective` lets no move make a partial sum of anything but zeros.
"""

import numpy as np

from sharding_rules.cost.schedule import Schedule
from sharding_rules.ir.graph import Graph, Op
from sharding_rules.ir.options import Role
from sharding_rules.ir.resharding import REDUCTIONS

MOST_IN_LOOP = 256
"""How many partial sums a loop may accumulate. An f32 term then keeps 16 of its 24 bits."""

MOST_IN_BF16 = 8
"""The same for additions in bf16, which has 8 bits. A layer's backward pass joins up to five."""

Uses = list[list[tuple[int, int]]]
"""For each value, the ops that take it, each with the index of the operand."""


def barred(graph: Graph) -> np.ndarray:
    """Returns a mask of the ops that must not work on partial sums, though they are linear."""
    return _Counts(graph).mask


def blocks_worth_trying(schedule: Schedule) -> dict[int, int]:
    """Returns the accumulators that are reduced on each trip of a loop, and need not be.

    For each, by its op's number, it gives the most trips for which a sum from zero could wait.
    """
    graph = schedule.graph
    if not any(op.trips and op.options.limits.deferring for op in graph.ops):
        return {}
    times = [graph.values[edge.value].producer for edge in schedule.reshards if edge.source.partial]
    for number, transfers in enumerate(schedule.own_transfers):
        if any(transfer.collective in REDUCTIONS for transfer in transfers):
            times.append(number)
    found = {}
    for number, added in _Counts(graph).added.items():
        carry = graph.ops[number]
        body = graph.values[carry.results[0]].region
        waits = schedule.chosen[number].results[0].partial
        is_short = carry.trips * added <= MOST_IN_LOOP
        start = carry.operands[0]
        is_zero = graph.values[start.value].is_zero if start else 0 not in carry.nonzero_literals
        could_wait = is_short and is_zero
        reduces_each_trip = any(body.start <= time < body.end for time in times)
        if reduces_each_trip and not (waits or could_wait) and added <= MOST_IN_LOOP:
            found[number] = int(MOST_IN_LOOP // added)
    return found


class _Counts:
    """Counts the partial sums that would have been added up in each value, if all had waited.

    Attributes:
        mask: The ops at which they would be too many, or would be changed by more than rounding.
        added: For each carry in f32 or wider that a loop only adds to, how many a trip adds.
    """

    def __init__(self, graph: Graph) -> None:
        self._graph = graph
        self._uses: Uses = [[] for _ in graph.values]
        self._terms: list[float] = [not value.is_zero for value in graph.values]
        self.mask = np.zeros(len(graph.ops), bool)
        self.added: dict[int, float] = {}
        closing: dict[int, list[int]] = {}
        for number, op in enumerate(graph.ops):
            for index, use in enumerate(op.operands):
                if use:
                    self._uses[use.value].append((number, index))
            if op.trips and op.options.limits.deferring:
                closing.setdefault(graph.values[op.results[0]].region.end, []).append(number)
        for number, op in enumerate(graph.ops):
            for boundary in closing.get(number, [])[::-1]:  # an inner loop first
                self._close(boundary)
            self._count(number, op)

    def _close(self, boundary: int) -> None:
        """Counts for a carry, at the end of its loop's body."""
        carry = self._graph.ops[boundary]
        terms = self._terms
        first, added = (terms[use.value] if use else 0 for use in carry.operands)
        total = first + carry.trips * max(added, 1)
        is_accumulated = _is_accumulated(self._graph, self._uses, self.mask, boundary)
        if is_accumulated and carry.options.results[0].itemsize >= 4:
            self.added[boundary] = max(added, 1)
        self.mask[boundary] |= total > MOST_IN_LOOP or not is_accumulated
        terms[carry.results[-1]] = 1 if self.mask[boundary] else total

    def _count(self, number: int, op: Op) -> None:
        mask = self.mask
        terms = self._terms
        if op.same_as is not None and not any(op.operands):  # a result of a shared call
            terms[op.results[0]] = terms[self._graph.ops[op.same_as].results[0]]
            return
        if not op.options.limits.deferring:
            return
        linear = op.options.variants[0].linear
        is_bf16 = op.options.results[0].itemsize < 4
        mask[number] = not op.nonzero_literals.isdisjoint(linear)
        if op.trips:
            mask[number] |= is_bf16
            terms[op.results[0]] = 0
            return
        uses = [op.operands[index] for index in linear]
        count = _terms(op, [terms[use.value] for use in uses if use])
        mask[number] |= is_bf16 and op.options.limits.adds and count > MOST_IN_BF16
        for value in op.results:
            terms[value] = 1 if mask[number] else count


def _terms(op: Op, operands: list[float]) -> float:
    return sum(operands) if op.options.limits.adds else max(operands, default=0)


def _is_accumulated(graph: Graph, uses: Uses, mask: np.ndarray, boundary: int) -> bool:
    """Whether a loop's body does nothing with a carry but add to it, and hand it on."""
    pending = {graph.ops[boundary].results[0]}
    while pending:
        value = pending.pop()
        if len(uses[value]) > 1:
            return False
        for number, index in uses[value]:
            op = graph.ops[number]
            runs = graph.values[value].region.runs
            if number == boundary:
                continue
            if op.trips:
                passes = index == 0 and not mask[number]
            else:
                # A boundary into or out of another loop would repeat the carry, or stack it.
                stays = all(graph.values[v].region.runs == runs for v in op.results)
                passes = op.options.limits.adds or (op.options.role is Role.BOUNDARY and stays)
            if not passes:
                return False
            pending.update(op.results[-1:] if op.trips else op.results)
    return True
