"""Schedules for a program some of whose stated shardings are left free."""

import itertools
from collections.abc import Callable, Sequence

import numpy as np

from sharding_rules.planning.layout import Axes, Grid
from sharding_rules.planning.machine import Clock
from sharding_rules.scheduling.graph import Graph
from sharding_rules.scheduling.memory import Lifetimes
from sharding_rules.scheduling.schedule import Schedule
from sharding_rules.scheduling.search import Search, axis_sets, memory_price


def trade_off(graph: Graph, clock: Clock) -> Callable[[float], Schedule]:
    """The schedule on all of the mesh's axes, as a function of a factor on the price of memory."""
    search = Search(graph, Lifetimes(graph), clock, _all_axes(graph.grid))
    # The price goes by a schedule's time and memory, and the start's are those of one device.
    usual = search.solved(memory_price(search.schedule()))
    usual = search.solved(memory_price(usual))
    price, state = memory_price(usual), search.state

    def at(factor: float) -> Schedule:
        search.state = state
        return search.solved(factor * price)

    return at


def each_alone(
    present: Schedule, graph: Graph, groups: Sequence[Sequence[int]], count: int
) -> tuple[Schedule, list[tuple[int, Schedule]]]:
    """What some groups of ops cost by staying as they are stated.

    Args:
        present: The program's schedule.
        graph: Its graph, with the ops of all the groups free.
        groups: The numbers of those ops.
        count: How many groups to give.

    Returns:
        The best schedule found with every group held; and the groups that gain most by being
        let go alone, each as its index with the schedule that results.
    """
    search = Search(
        graph, Lifetimes(graph), present.clock, axis_sets(graph) or _all_axes(graph.grid)
    )
    costs, loose = search.costs, np.concatenate(groups)
    kept = (
        old if old.choice and op.options is known.options else op.options.start
        for op, known, old in zip(graph.ops, present.graph.ops, present.chosen, strict=True)
    )
    search.state = start = costs.state(list(kept))
    search.peaks.append(present.memory.peak_time)
    search.solved(memory_price(present))

    def letting_go(ops: Sequence[int]) -> np.ndarray:
        proposed, held = search.state.copy(), np.setdiff1d(loose, ops)
        proposed[held] = start[held]
        return costs.mixture(start, proposed) if (proposed != start).any() else start

    changed = [index for index, ops in enumerate(groups) if (search.state != start)[ops].any()]
    states = {index: letting_go(groups[index]) for index in changed}
    best = sorted(states, key=lambda index: costs.total(states[index]))[:count]
    return search.schedule(letting_go([])), [(i, search.schedule(states[i])) for i in best]


def _all_axes(grid: Grid) -> list[Axes]:
    """All the axes together, all but one, and each alone."""
    axes = tuple(axis for axis, size in grid.sizes.items() if size > 1)
    counts = sorted({len(axes), max(len(axes) - 1, 1), 1}, reverse=True)
    return [some for count in counts for some in itertools.combinations(axes, count) if some]
