"""Decides where a sum across devices may wait.

Waiting only reorders a sum if nothing else happens to its terms. Where they cancel across devices,
each device's term grows with every addition while the sum does not, and takes its digits along.
So a partial sum is added to only so often, and in a loop it is only accumulated.

Two more conditions are kept elsewhere: an op's `Limits` say whether it is linear and cannot
overflow, and `Objective` lets no move make a partial sum of anything but zeros.
"""

import numpy as np

from sharding_rules.ir.graph import Graph, Op
from sharding_rules.ir.options import Role

MOST_IN_LOOP = 256
"""How many partial sums a loop may accumulate. An f32 term then keeps 16 of its 24 bits."""

MOST_IN_BF16 = 8
"""The same for additions in bf16, which has 8 bits. A layer's backward pass joins up to five."""

Uses = list[list[tuple[int, int]]]
"""For each value, the ops that take it, each with the index of the operand."""


def barred(graph: Graph) -> np.ndarray:
    """Returns a mask of the ops that must not work on partial sums, though they are linear."""
    uses: Uses = [[] for _ in graph.values]
    closing: dict[int, list[int]] = {}
    for number, op in enumerate(graph.ops):
        for index, use in enumerate(op.operands):
            if use:
                uses[use.value].append((number, index))
        if op.trips and op.options.limits.deferring:
            closing.setdefault(graph.values[op.results[0]].region.end, []).append(number)
    mask = np.zeros(len(graph.ops), bool)
    # How many partial sums would have been added up in each value, if all had waited.
    terms: list[float] = [not value.is_zero for value in graph.values]
    for number, op in enumerate(graph.ops):
        for boundary in closing.get(number, [])[::-1]:  # an inner loop first
            carry = graph.ops[boundary]
            first, added = (terms[use.value] if use else 0 for use in carry.operands)
            total = first + carry.trips * max(added, 1)
            mask[boundary] |= total > MOST_IN_LOOP or not _is_accumulated(
                graph, uses, mask, boundary
            )
            terms[carry.results[-1]] = 1 if mask[boundary] else total
        if op.same_as is not None and not any(op.operands):  # a result of a shared call
            terms[op.results[0]] = terms[graph.ops[op.same_as].results[0]]
            continue
        if not op.options.limits.deferring:
            continue
        linear, is_bf16 = op.options.variants[0].linear, op.options.results[0].itemsize < 4
        mask[number] = not op.nonzero_literals.isdisjoint(linear)
        if op.trips:
            mask[number] |= is_bf16
            terms[op.results[0]] = 0
        else:
            count = _terms(op, [terms[use.value] for i in linear if (use := op.operands[i])])
            mask[number] |= is_bf16 and op.options.limits.adds and count > MOST_IN_BF16
            for value in op.results:
                terms[value] = 1 if mask[number] else count
    return mask


def _terms(op: Op, operands: list[float]) -> float:
    return sum(operands) if op.options.limits.adds else max(operands, default=0)


def _is_accumulated(graph: Graph, uses: Uses, mask: np.ndarray, boundary: int) -> bool:
    """Whether a loop's body does nothing with a carry but add to it, and hand it on."""
    pending = {graph.ops[boundary].results[0]}
    while pending:
        if len(found := uses[value := pending.pop()]) > 1:
            return False
        for number, index in found:
            op, runs = graph.ops[number], graph.values[value].region.runs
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
