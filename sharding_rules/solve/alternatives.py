"""Schedules for a program some of whose stated shardings are left free."""

import functools
import itertools
from collections.abc import Callable, Sequence

import numpy as np

from sharding_rules.cost.memory import Lifetimes
from sharding_rules.cost.model import CostModel
from sharding_rules.cost.schedule import Schedule
from sharding_rules.ir.graph import LARGE, Graph
from sharding_rules.ir.mesh import Axes, Grid
from sharding_rules.solve import arguments, resuming
from sharding_rules.solve.search import Search, axis_sets, memory_price


def trade_off(
    graph: Graph, model: CostModel, free: Sequence[int], coarser: Schedule | None = None
) -> Callable[[float], Schedule]:
    """The schedule on all of the mesh's axes, as a function of a factor on the price of memory.

    `free` has the ops of the arguments that are free, those that it matters most to shard first.
    `coarser` is a schedule to start from, on a mesh that this one cuts further.
    """
    search = Search(graph, Lifetimes(graph), model, _all_axes(graph.grid))
    if coarser and (start := resuming.carried_over(coarser, graph)):
        search.resume(start, memory_price(coarser))
        usual = search.solved(memory_price(coarser), is_thorough=len(graph.ops) <= LARGE)
    else:
        # The price goes by a schedule's time and memory, and the start's are those of one device.
        usual = search.solved(memory_price(search.schedule()))
        usual = search.solved(memory_price(usual), is_thorough=False)
    price = memory_price(usual)
    state = search.state

    @functools.cache
    def at(factor: float) -> Schedule:
        search.state = state
        search.solved(factor * price, is_thorough=factor != 1)
        return search.schedule(arguments.sharded_as_used(search.objective, search.state, free))

    return at


def each_alone(
    present: Schedule, graph: Graph, groups: Sequence[Sequence[int]], count: int
) -> tuple[Schedule, list[tuple[int, Schedule]]]:
    """Finds the arguments and pins that would save the most if each alone were sharded differently.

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
        graph, Lifetimes(graph), present.model, axis_sets(graph) or _all_axes(graph.grid)
    )
    objective = search.objective
    groups = [objective.problem.variables[list(ops)].tolist() for ops in groups]
    loose = np.concatenate(groups)
    kept = (
        old if old.choice and op.options is known.options else op.options.start
        for op, known, old in zip(graph.ops, present.graph.ops, present.chosen, strict=True)
    )
    search.state = start = objective.state(list(kept))
    search.peaks.append(present.memory.peak_times)
    search.solved(memory_price(present))

    def letting_go(ops: Sequence[int]) -> np.ndarray:
        proposed = search.state.copy()
        held = np.setdiff1d(loose, ops)
        proposed[held] = start[held]
        return objective.mixture(start, proposed) if (proposed != start).any() else start

    changed = [index for index, ops in enumerate(groups) if (search.state != start)[ops].any()]
    states = {index: letting_go(groups[index]) for index in changed}
    best = sorted(states, key=lambda index: objective.total(states[index]))[:count]
    return search.schedule(letting_go([])), [(i, search.schedule(states[i])) for i in best]


def _all_axes(grid: Grid) -> list[Axes]:
    """All the axes together, all but one, and each alone."""
    axes = tuple(axis for axis, size in grid.sizes.items() if size > 1)
    counts = sorted({len(axes), max(len(axes) - 1, 1), 1}, reverse=True)
    return [some for count in counts for some in itertools.combinations(axes, count) if some]
