"""The schedule of a program: the solver's, under a price on memory."""

import math
from collections.abc import Sequence

import numpy as np

from sharding_rules.cost.forecast import Forecast
from sharding_rules.cost.memory import Lifetimes
from sharding_rules.cost.model import AIM, CostModel
from sharding_rules.cost.schedule import Schedule
from sharding_rules.ir.graph import LARGE, Graph
from sharding_rules.ir.mesh import Axes, Cuts
from sharding_rules.ir.strategy import Strategy
from sharding_rules.solve import resuming, subaxes
from sharding_rules.solve.objective import Objective, State
from sharding_rules.solve.problem import Problem
from sharding_rules.solve.solver import Solver

MEMORY_PRICE = 0.4
"""The part of a program's time that its whole peak memory is worth. Without a price, the cheapest
schedule would gather every weight that fits, and so undo a user's FSDP."""

PRICE_RISE = 4
"""While the peak does not fit the machine, the price rises by this factor."""

MOST_RISES = 5

MARGIN = 0.1
"""By how much a schedule must beat the typed one in seconds, communication or peak memory."""

SMALL = 200
"""The ops up to which each form of a program is solved anew, which takes a tenth of a second."""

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
        shuns_traffic: bool = False,
    ) -> None:
        self._graph = graph
        self._lifetimes = lifetimes
        self._model = model
        weight = FRUGAL_WEIGHT if frugal or shuns_traffic else 1
        self.objective = Objective(Problem(graph), lifetimes, model, weight)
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

    def resume(self, chosen: Sequence[Strategy], price: float) -> None:
        """Starts from the strategies of another form, whose ops round the new ones may not suit."""
        state = self.objective.state(chosen)
        self.peaks.append(self.schedule(state).memory.peak_times)
        self.objective.set_prices(price * _spread(self._graph, self.peaks))
        self.state = self.objective.mixture(state, self.state)

    def schedule(self, state: State | None = None) -> Schedule:
        chosen = self.objective.chosen(self.state if state is None else state)
        return Schedule(self._graph, self._lifetimes, self._model, chosen)


def best(
    graph: Graph,
    baseline: Schedule,
    frugal: bool = False,
    start: Sequence[Strategy | None] | None = None,
) -> Schedule:
    """Returns the solver's schedule for `graph`, or `baseline` if it finds none.

    Args:
        graph: The program.
        baseline: A schedule for it or for another form of it, which sets the first price on memory.
        frugal: Whether to take only savings that add no traffic and move no axis.
        start: For each op, its strategy in `baseline` if it has one. A large program is then only
            improved from there, and not solved anew.
    """
    if frugal:
        return _on_its_grid(graph, baseline, frugal, None)
    cut = subaxes.with_subaxes(graph, baseline.graph.grid.cuts)
    is_same_grid = cut.grid == baseline.graph.grid
    resumed = list(map(resuming.resumed, cut.ops, start)) if start and is_same_grid else []
    found = _on_its_grid(cut, baseline, frugal, None if start is None else resumed)
    # Later forms keep the cuts of the first, since a search for each would double the wait.
    if start is not None or not (cuts := wanted_cuts(found)):
        return found
    graph = subaxes.with_subaxes(graph, cuts)
    finer = _on_its_grid(graph, found, frugal, resuming.carried_over(found, graph))
    return finer if _is_worth_a_change(finer, found) and finer.fits >= found.fits else found


def wanted_cuts(schedule: Schedule) -> Cuts:
    """Returns the cuts of a finer grid, if a schedule loses enough time to be worth a search."""
    sets = axis_sets(schedule.graph)
    cuts = subaxes.finer_cuts(schedule, sets[0]) if sets else {}
    if not cuts or cuts == schedule.graph.grid.cuts:
        return {}
    time = Forecast(schedule).totals.time
    devices = schedule.graph.grid.count(sets[0])
    repeated = 0.0
    for row, strategy in zip(schedule.table.rows, schedule.chosen, strict=False):
        if strategy.variant:
            share = max(1 - strategy.shards / devices, 0)
            repeated += share * row.region.count * row.seconds.time.arithmetic
    return cuts if time.communication + repeated > MARGIN * time.total else {}


def _on_its_grid(
    graph: Graph, baseline: Schedule, frugal: bool, start: Sequence[Strategy] | None
) -> Schedule:
    """As `best`, with the sub-axes that `graph` has. An empty `start` says nothing of the ops."""
    sets = axis_sets(graph)
    if not sets or not any(op.options.is_free for op in graph.ops):
        return baseline
    lifetimes = baseline.lifetimes if graph is baseline.graph else Lifetimes(graph)
    search = Search(graph, lifetimes, baseline.model, sets, frugal)
    if start and len(graph.ops) > SMALL:
        price = memory_price(baseline)
        search.resume(start, price)
        # One descent from another form's strategies may be trapped, but a second costs a solve.
        found = [search.solved(price, is_thorough=len(graph.ops) <= LARGE)]
    else:
        # The baseline's time and memory may be far from the solver's, and so its price.
        found = [search.solved(memory_price(baseline))]
        found.append(search.solved(memory_price(found[0]), is_thorough=False))
    fits_unforced = found[-1].fits
    if not frugal and len(found) > 1:  # it was solved anew
        found += _with_cheaper_memory(search, found[-1])
    settled = found[-1]
    # Given a start, the baseline is of another form or grid than this graph.
    others = [baseline] if start is None and not frugal else []
    price = memory_price(settled)
    limit = baseline.model.limit
    ceiling = min(max(AIM * limit, baseline.memory.peak), limit)
    for rises in range(1, 1 + MOST_RISES):
        if found[-1].memory.peak <= ceiling:
            break
        dearer = PRICE_RISE**rises * memory_price(found[-1])
        found.append(search.solved(dearer, is_thorough=False))
        found[-1].is_squeezed = not fits_unforced
    return _chosen(found + others, price, ceiling)


def _with_cheaper_memory(search: Search, present: Schedule) -> list[Schedule]:
    """A schedule that spends memory to save communication, if the price has hidden such a one.

    The price goes by a schedule's own seconds for each byte. So one that is slow and lean makes
    memory dear, and is then the best at its own price, though a faster one is better at any other.
    """
    time = present.totals.time
    if time.communication <= time.arithmetic or present.memory.peak >= AIM * present.model.limit:
        return []
    state = search.state
    found = search.solved(memory_price(present) / PRICE_RISE, is_thorough=False)
    # To gather the data and repeat its work also saves collectives, but is not what is sought.
    repeats_work = found.totals.time.arithmetic > (1 + MARGIN) * time.arithmetic
    if _is_worth_a_change(found, present) and not repeats_work:
        return [found, search.solved(memory_price(found), is_thorough=False)]
    search.state = state
    search.peaks.pop()
    return []


def _is_worth_a_change(new: Schedule, old: Schedule) -> bool:
    """Whether a schedule saves a tenth of another's time, and that pays for its memory."""
    return new.seconds < (1 - MARGIN) * old.seconds and relative_cost(new, old) < 1


def relative_cost(new: Schedule, old: Schedule) -> float:
    """Returns one schedule's time and memory as a multiple of another's.

    Two may be far apart, so a price in seconds that suits one would mislead for the other. This
    trades the same part of the time for the same part of the memory, at any size.
    """
    if not old.seconds:
        return math.inf
    memory = max(new.memory.peak, 1) / max(old.memory.peak, 1)
    return new.seconds / old.seconds * memory**MEMORY_PRICE


def _chosen(found: Sequence[Schedule], price: float, ceiling: float) -> Schedule:
    """The cheapest that fits. Above the `ceiling`, it must save a tenth of the time or bytes."""
    ranked = sorted(found, key=lambda schedule: (not schedule.fits, _cost(schedule, price)))
    safe = next((each for each in ranked if each.memory.peak <= ceiling), ranked[0])
    return ranked[0] if saves_much(ranked[0], safe) else safe


def saves_much(new: Schedule, old: Schedule) -> bool:
    """Whether a schedule saves a tenth of another's time or bytes."""
    is_faster = new.seconds < (1 - MARGIN) * old.seconds
    return is_faster or new.totals.bytes < (1 - MARGIN) * old.totals.bytes


def is_clearly_better(ours: Schedule, baseline: Schedule, frugal: bool) -> bool:
    """Whether a schedule beats the typed one by more than the estimates are likely to be off."""
    if ours is baseline or (frugal and ours.totals.bytes > baseline.totals.bytes):
        return False
    if ours.fits != baseline.fits:
        return ours.fits
    price = memory_price(ours)
    if _cost(ours, price) > _cost(baseline, price):
        return False
    gains = zip(_figures(ours), _figures(baseline), strict=True)
    return any(new < (1 - MARGIN) * old for new, old in gains)


def _cost(schedule: Schedule, price: float) -> float:
    """Returns its seconds, with so many more for each byte of its peak memory."""
    return schedule.seconds + price * schedule.memory.peak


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


def _figures(schedule: Schedule) -> tuple[float, float, float]:
    return schedule.seconds, schedule.totals.time.communication, schedule.memory.peak
