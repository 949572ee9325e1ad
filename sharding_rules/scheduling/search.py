"""The schedule of a program: the solver's, under a price on memory, if it beats the typed one."""

import numpy as np

from sharding_rules.planning.layout import Axes
from sharding_rules.planning.machine import Clock
from sharding_rules.scheduling import parts
from sharding_rules.scheduling.costs import Costs, State
from sharding_rules.scheduling.graph import Graph
from sharding_rules.scheduling.memory import Lifetimes
from sharding_rules.scheduling.schedule import Schedule
from sharding_rules.scheduling.solver import Solver

MEMORY_PRICE = 0.4
"""The part of a program's time that its whole peak memory is worth. Without a price, the cheapest
schedule would gather every weight that fits, and so undo a user's FSDP."""

PRICE_RISE, MOST_RISES = 4, 5
"""While the peak does not fit the machine, the price rises by this factor, so many times."""

MARGIN = 0.1
"""By how much a schedule must beat the typed one in seconds, communication or peak memory."""

FRUGAL_WEIGHT = 1000
"""How many times over communication counts where a schedule may add none."""


def typed(graph: Graph, clock: Clock) -> Schedule:
    """Each op by itself, between the shardings in its types."""
    return Schedule(graph, Lifetimes(graph), clock, [op.options.typed for op in graph.ops])


class Search:
    """The solver at work on one graph, under one price on memory after another.

    Attributes:
        state: The candidates so far.
        peaks: When the schedules so far have needed most memory. The price is highest there.
    """

    def __init__(
        self,
        graph: Graph,
        lifetimes: Lifetimes,
        clock: Clock,
        sets: list[Axes],
        frugal: bool = False,
    ) -> None:
        self._graph, self._lifetimes, self._clock = graph, lifetimes, clock
        self.costs = Costs(graph, lifetimes, clock, FRUGAL_WEIGHT if frugal else 1)
        self._solver = Solver(self.costs, sets, frugal)
        self.state = self.costs.state([op.options.start for op in graph.ops])
        self.peaks: list[int] = []

    def solved(self, price: float, is_thorough: bool = True) -> Schedule:
        """Improves the state, at so many seconds for a byte of peak memory."""
        self.costs.set_prices(price * _spread(len(self._graph.ops) + 1, self.peaks))
        self.state = (self._solver.solved if is_thorough else self._solver.improved)(self.state)
        found = self.schedule()
        self.peaks.append(found.memory.peak_time)
        return found

    def schedule(self, state: State | None = None) -> Schedule:
        chosen = self.costs.chosen(self.state if state is None else state)
        return Schedule(self._graph, self._lifetimes, self._clock, chosen)


def best(graph: Graph, baseline: Schedule, frugal: bool = False) -> Schedule:
    """The solver's schedule for `graph` if it is clearly better than `baseline`, or else that.

    Args:
        graph: The program. It may spell out some ops that the baseline's graph has whole.
        baseline: Its typed schedule.
        frugal: Whether to take only savings that add no traffic and move no axis.
    """
    graph = graph if frugal else parts.with_parts(graph)
    if not any(op.options.is_free for op in graph.ops) or not (sets := axis_sets(graph)):
        return baseline
    lifetimes = baseline.lifetimes if graph is baseline.graph else Lifetimes(graph)
    search, found, rise = Search(graph, lifetimes, baseline.clock, sets, frugal), [baseline], 1.0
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
    if rank(ours) > rank(baseline) or (frugal and ours.bytes > baseline.bytes):
        return baseline
    gains = zip(_figures(ours), _figures(baseline), strict=True)
    is_clear = any(new < (1 - MARGIN) * old for new, old in gains) or _fits(ours) > _fits(baseline)
    return ours if is_clear else baseline


def axis_sets(graph: Graph) -> list[Axes]:
    """What proposals move: the axes that the types put on one dim, all of them, and each alone."""
    stated = dict.fromkeys(
        axes
        for options in dict.fromkeys(op.options for op in graph.ops)
        for placement in options.typed.operands + options.typed.results
        for axes in placement.spec
        if axes
    )
    used = tuple(axis for axis in graph.grid.sizes if any(axis in axes for axes in stated))
    sets = dict.fromkeys([used, *stated, *((axis,) for axis in used)]) if used else {}
    return sorted(sets, key=lambda axes: -len(axes))


def memory_price(schedule: Schedule) -> float:
    """The seconds that a byte of peak memory is worth."""
    return MEMORY_PRICE * schedule.seconds / max(schedule.memory.peak, 1)


def _spread(length: int, peaks: list[int]) -> np.ndarray:
    """How the price is shared among times: half among the peaks so far, the rest evenly."""
    shares = np.full(length, (0.5 if peaks else 1) / length)
    np.add.at(shares, peaks, 0.5 / max(len(peaks), 1))
    return shares


def _fits(schedule: Schedule) -> bool:
    return schedule.memory.peak <= schedule.clock.machine.memory


def _figures(schedule: Schedule) -> tuple[float, float, float]:
    return schedule.seconds, schedule.communication, schedule.memory.peak
