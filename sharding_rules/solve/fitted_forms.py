"""Schedules the forms of a program that needs more than the limit on memory."""

from sharding_rules.cost.memory import Lifetimes
from sharding_rules.cost.model import AIM, CostModel
from sharding_rules.cost.schedule import Schedule
from sharding_rules.ir.graph import Graph
from sharding_rules.ir.mesh import Cuts
from sharding_rules.solve import subaxes
from sharding_rules.solve.search import (
    MARGIN,
    MEMORY_PRICE,
    MOST_RISES,
    PRICE_RISE,
    Search,
    axis_sets,
    memory_price,
    typed,
)


def solved(graph: Graph, model: CostModel, cuts: Cuts) -> Schedule:
    """Returns a schedule that need not fit, since the program may yet be tiled or recomputed.

    Memory has the price that it will have then. It is dearer only if the solver would hold more
    than both the aim and the typed schedule, since no remedy undoes that. `cuts` are those of
    the program's first schedule.
    """
    found = typed(graph, model)
    ceiling = max(AIM * model.limit, (1 + MARGIN) * found.memory.peak)
    graph = subaxes.with_subaxes(graph, cuts)
    if not _has_choices(graph):
        return found
    search = Search(graph, Lifetimes(graph), model, axis_sets(graph))
    for is_thorough in (True, False):  # the typed time may be far from the solver's
        peak = min(found.memory.peak, AIM * model.limit)
        found = search.solved(MEMORY_PRICE * found.seconds / max(peak, 1), is_thorough)
    return squeezed(found, ceiling)


def with_less_traffic(schedule: Schedule) -> Schedule:
    """Returns a schedule for the same graph that receives less, if one is about as fast and fits.

    A loop over tiles reads its weights on every trip, so the solver may shard them, and give each
    trip collectives. The estimates are too rough to show that a small gain is worth those.
    """
    graph = schedule.graph
    model = schedule.model
    if not schedule.totals.bytes or not _has_choices(graph):
        return schedule
    search = Search(graph, schedule.lifetimes, model, axis_sets(graph), shuns_traffic=True)
    found = search.solved(memory_price(schedule))
    receives_less = found.totals.bytes < (1 - MARGIN) * schedule.totals.bytes
    is_as_fast = schedule.seconds > (1 - MARGIN) * found.seconds
    fits = found.memory.peak <= max(AIM * model.limit, schedule.memory.peak)
    return found if receives_less and is_as_fast and fits else schedule


def squeezed(schedule: Schedule, ceiling: float) -> Schedule:
    """Returns the leanest schedule found at rising prices on memory, which stop at a ceiling."""
    graph = schedule.graph
    model = schedule.model
    if schedule.memory.peak <= ceiling or not _has_choices(graph):
        return schedule
    search = Search(graph, schedule.lifetimes, model, axis_sets(graph))
    search.state = search.objective.state(schedule.chosen)
    search.peaks.append(schedule.memory.peak_times)
    best = schedule
    for rises in range(1, 1 + MOST_RISES):
        if best.memory.peak > ceiling:
            found = search.solved(PRICE_RISE**rises * memory_price(best), is_thorough=False)
            best = min(best, found, key=lambda each: each.memory.peak)
    return best


def _has_choices(graph: Graph) -> bool:
    return bool(axis_sets(graph)) and any(op.options.is_free for op in graph.ops)
