"""The schedule of a program: the solver's, under a price on memory, if it beats the typed one."""

import numpy as np

from sharding_rules.cost.memory import Lifetimes
from sharding_rules.cost.model import CostModel
from sharding_rules.cost.schedule import Schedule
from sharding_rules.ir.graph import Graph
from sharding_rules.ir.mesh import Axes
from sharding_rules.solve import subaxes
from sharding_rules.solve.objective import Objective, State
from sharding_rules.solve.problem import Problem
from sharding_rules.solve.solver import Solver

MEMORY_PRICE = 0.4
"""The part of a program's time that its whole peak memory is worth. Without a price, the cheapest
schedule would gather every weight that fits, and so undo a user's FSDP."""

PRICE_RISE, MOST_RISES = 4, 5
"""While the peak does not fit the machine, the price rises by this factor, so many times."""

MARGIN = 0.1
"""By how much a schedule must beat the typed one in seconds, communication or peak memory."""

FRUGAL_WEIGHT = 1000
"""How many times over communication counts where a schedule may add none."""


def typed(graph: Graph, model: CostModel) -> Schedule:
    """Each op by itself, between the shardings in its types."""
    return Schedule(graph, Lifetimes(graph), model, [op.options.typed for op in graph.ops])


class Search:
    """The solver at work on one graph, under one price on memory after another.

    Attributes:
        state: The strategies so far.
        peaks: When the schedules so far have needed most memory. The price is highest there.
    """

    def __init__(
        self,
        graph: Graph,
        lifetimes: Lifetimes,
        model: CostModel,
        sets: list[Axes],
        frugal: bool = False,
    ) -> None:
        self._graph, self._lifetimes, self._model = graph, lifetimes, model
        self.objective = Objective(Problem(graph), lifetimes, model, FRUGAL_WEIGHT if frugal else 1)
        self._solver = Solver(self.objective, sets, frugal)
        self.state = self.objective.state([op.options.start for op in graph.ops])
        self.peaks: list[list[int]] = []

    def solved(self, price: float, is_thorough: bool = True) -> Schedule:
        """Improves the state, at so many seconds for a byte of peak memory."""
        self.objective.set_prices(price * _spread(self._graph, self.peaks))
        self.state = (self._solver.solved if is_thorough else self._solver.improved)(self.state)
        found = self.schedule()
        self.peaks.append(found.memory.peak_times)
        return found

    def schedule(self, state: State | None = None) -> Schedule:
        chosen = self.objective.chosen(self.state if state is None else state)
        return Schedule(self._graph, self._lifetimes, self._model, chosen)


def best(graph: Graph, baseline: Schedule, frugal: bool = False) -> Schedule:
    """The solver's schedule for `graph` if it is clearly better than `baseline`, or else that.

    Args:
        graph: The program. It may spell out some ops that the baseline's graph has whole.
        baseline: Its typed schedule.
        frugal: Whether to take only savings that add no traffic and move no axis.
    """
    graph = graph if frugal else subaxes.with_subaxes(graph)
    if not any(op.options.is_free for op in graph.ops) or not (sets := axis_sets(graph)):
        return baseline
    lifetimes = baseline.lifetimes if graph is baseline.graph else Lifetimes(graph)
    search, found, rise = Search(graph, lifetimes, baseline.model, sets, frugal), [baseline], 1.0
    for attempt in range(2 + MOST_RISES):
        found.append(search.solved(rise * memory_price(found[-1]), is_thorough=not attempt))
        if attempt and _fits(found[-1]):
            break
        rise *= PRICE_RISE if attempt else 1
    price = memory_price(found[2])

    def rank(schedule: Schedule) -> tuple[float, float]:
        """Memory beyond the machine's counts first, if it could be avoided; then the whole cost."""
        return any_fits and not _fits(schedule), schedule.seconds + price * schedule.memory.peak

    any_fits = any(map(_fits, found))
    ours = min(found[1:], key=rank)
    if rank(ours) > rank(baseline) or (frugal and ours.totals.bytes > baseline.totals.bytes):
        return baseline
    gains = zip(_figures(ours), _figures(baseline), strict=True)
    is_clear = any(new < (1 - MARGIN) * old for new, old in gains) or _fits(ours) > _fits(baseline)
    return ours if is_clear else baseline


def axis_sets(graph: Graph) -> list[Axes]:
    """What proposals move: the axes that the types put on one dim, all of them, and each alone."""
    stated = dict.fromkeys(
        axes
        for options in dict.fromkeys(op.options for op in graph.ops)
        for sharding in options.typed.operands + options.typed.results
        for axes in sharding.spec
        if axes
    )
    used = tuple(axis for axis in graph.grid.sizes if any(axis in axes for axes in stated))
    sets = dict.fromkeys([used, *stated, *((axis,) for axis in used)]) if used else {}
    return sorted(sets, key=lambda axes: -len(axes))


def memory_price(schedule: Schedule) -> float:
    """The seconds that a byte of peak memory is worth."""
    return MEMORY_PRICE * schedule.seconds / max(schedule.memory.peak, 1)


def _spread(graph: Graph, peaks: list[list[int]]) -> np.ndarray:
    """How the price is shared among times: half among the peaks so far, the rest evenly.

    A price on the peaks alone would only move them. An op in a shared call stands for many.
    """
    copies = np.array([*(op.region.copies for op in graph.ops), 1], float)
    shares = copies * (0.5 if peaks else 1) / copies.sum()
    for times in peaks:
        shares[times] += 0.5 / len(peaks)
    return shares


def _fits(schedule: Schedule) -> bool:
    return schedule.memory.peak <= schedule.model.machine.memory


def _figures(schedule: Schedule) -> tuple[float, float, float]:
    return schedule.seconds, schedule.totals.time.communication, schedule.memory.peak
