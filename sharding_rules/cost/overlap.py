"""Finds the communication that arithmetic can hide.

A transfer can run beside other ops if its data is ready early, as a weight is, or needed late, as a
gradient is. One between two ops that depend on each other cannot.
"""

import collections
import functools
from collections.abc import Iterable
from typing import NamedTuple

import numpy as np

from sharding_rules.ir.graph import Graph, Region
from sharding_rules.ir.options import Role


class Slack:
    """Which values of a graph no heavy op waits for, whatever the shardings."""

    def __init__(self, graph: Graph) -> None:
        self._graph = graph
        self._is_heavy = [
            op.options.role is Role.HEAVY or (op.same_as is not None and not any(op.operands))
            for op in graph.ops
        ]

    @functools.cached_property
    def is_early(self) -> list[bool]:
        """For each value, whether it is ready when the program or its loop's trip starts."""
        graph = self._graph
        found = [False] * len(graph.values)
        for op, heavy in zip(graph.ops, self._is_heavy, strict=True):
            are_early = not heavy and all(found[use.value] for use in op.operands if use)
            for value in op.results:
                region = graph.values[value].region
                is_given = region is not op.region and _is_loop(region)
                found[value] = not op.trips and (are_early or is_given)
        return found

    @functools.cached_property
    def is_late(self) -> list[bool]:
        """For each value, whether nothing heavy needs it before the program or that trip ends."""
        graph = self._graph
        found = [True] * len(graph.values)
        for _ in range(2):  # a carry leads back to its loop's start
            for op, heavy in zip(graph.ops[::-1], self._is_heavy[::-1], strict=True):
                is_needed = heavy or op.same_as is not None or not all(found[v] for v in op.results)
                for index, use in enumerate(op.operands):
                    if not use:
                        continue
                    region = graph.values[use.value].region
                    if region is op.region or not _is_loop(region):
                        found[use.value] &= not is_needed
                    elif op.trips and index:  # the next trip may need it
                        found[use.value] &= found[op.results[0]]
        return found


class Hideable(NamedTuple):
    """Some transfers that need not hold up the op at `time`, with the seconds of all their runs.

    Attributes:
        row: The index of their row in the table of costs.
        is_early: Whether they can run before that op, and not after it.
    """

    row: int
    seconds: float
    region: Region
    time: int
    is_early: bool


def hidden(found: Iterable[Hideable], arithmetic: np.ndarray) -> dict[int, float]:
    """Returns, by their rows, the seconds of some transfers on one link that arithmetic covers.

    `arithmetic` has the seconds of all the runs of each op. A loop's transfers hide behind any of
    its trips, and others behind the ops before or after them.
    """
    pools: dict[Region, list[Hideable]] = collections.defaultdict(list)
    for each in found:
        pool = each.region
        while pool.callers and not _is_loop(pool):
            pool = pool.callers[0][0]
        pools[pool].append(each)
    spare = arithmetic.copy()
    covered = collections.defaultdict[int, float](float)
    for pool in sorted(pools, key=lambda region: region.end - region.start):  # inner loops first
        span = slice(pool.start, pool.end) if pool.callers else slice(None)
        room = spare[span].sum()
        before = np.concatenate([[0], np.cumsum(spare)])
        wanted = [
            min(
                each.seconds,
                room
                if pool.callers
                else before[each.time]
                if each.is_early
                else room - before[each.time + 1],
            )
            for each in pools[pool]
        ]
        if (total := sum(wanted)) > 0 and room > 0:
            spare[span] *= max(1 - total / room, 0)
            for each, seconds in zip(pools[pool], wanted, strict=True):
                covered[each.row] += seconds * min(room / total, 1)
    return covered


def _is_loop(region: Region) -> bool:
    return any(trips > 1 for _, trips in region.callers)
