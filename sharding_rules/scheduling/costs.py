"""The cost of a choice of candidates, as arrays, and the best mixture of two such choices."""

from collections.abc import Callable, Sequence
from typing import NamedTuple

import numpy as np

from sharding_rules.planning import placements
from sharding_rules.planning.layout import Shape
from sharding_rules.planning.machine import Clock
from sharding_rules.planning.placements import Placement
from sharding_rules.planning.spans import UNALIGNED_PASSES
from sharding_rules.scheduling import cuts, schedule, sums
from sharding_rules.scheduling.candidates import Candidate, Options
from sharding_rules.scheduling.graph import Graph
from sharding_rules.scheduling.memory import Lifetimes

State = np.ndarray
"""For each op, the number of its candidate."""

_TIE = 1e-12
"""The seconds that any move costs, so that none is made for nothing."""

_FORBIDDEN = 1e15
"""The seconds of what would change a value. A cut needs its gains finite."""

_GENERATED_SHARE = 1 / 128
"""The part of its bytes that a fill or a mask is charged for. It touches none, and should follow
its consumers, not lead them."""


class _Column:
    """A list that grows, and is read as an array."""

    def __init__(self, dtype: type) -> None:
        self._data: np.ndarray = np.zeros(256, dtype)
        self.size = 0

    def append(self, value: float) -> None:
        if self.size == len(self._data):
            self._data = np.concatenate([self._data, np.zeros_like(self._data)])
        self._data[self.size] = value
        self.size += 1

    def __getitem__(self, index: np.ndarray) -> np.ndarray:
        return self._data[index]


def by_pairs(fn: Callable[[int, int], object], first: np.ndarray, second: np.ndarray) -> np.ndarray:
    """`fn` of each pair of numbers, called once for each distinct pair."""
    keys, inverse = np.unique(first << 32 | second, return_inverse=True)
    return np.array([fn(key >> 32, key & 0xFFFFFFFF) for key in keys.tolist()])[inverse]


class _Demands(NamedTuple):
    """Some uses, grouped by the copy that they need: a value in one placement.

    Attributes:
        groups: For each use, its group.
        uses: For each group, one of its uses.
        targets: For each group, the placement.
        weights: For each group, the price of a byte for as long as the copy lives.
    """

    groups: np.ndarray
    uses: np.ndarray
    targets: np.ndarray
    weights: np.ndarray


class Costs:
    """Seconds, plus a price on the memory in use at each time.

    Candidates and placements are numbered as they are met, so a whole program is costed by array
    operations, and Python runs only once for each distinct op or move.

    Args:
        graph: The program.
        lifetimes: What takes memory in it.
        clock: The machine.
        traffic_weight: How many times over communication counts.
    """

    def __init__(
        self, graph: Graph, lifetimes: Lifetimes, clock: Clock, traffic_weight: float = 1
    ) -> None:
        self.graph, self._clock, self._traffic_weight = graph, clock, traffic_weight
        self.candidates: list[tuple[Options, Candidate]] = []
        self._numbers: dict[Candidate, int] = {}
        self._places: dict[tuple[Shape, float, Placement], int] = {}
        self._placed: list[tuple[Shape, float, Placement]] = []
        self._moves: dict[tuple[int, int], tuple[float, float, bool]] = {}
        self._seconds, self._touching, self._bytes = (_Column(float) for _ in range(3))
        self._offsets, self._slots = _Column(np.int64), _Column(np.int64)
        self._is_deferring, self._is_barred = _Column(bool), sums.barred(graph)

        ops, values = graph.ops, graph.values
        self._is_zero = np.array([value.is_zero for value in values], bool)
        self._runs = np.array([op.region.runs for op in ops], float)
        self._shares = np.where(lifetimes.is_fused, schedule.FUSED_SHARE, 1)
        self._shares[lifetimes.is_generated] = _GENERATED_SHARE
        self._producers = np.array([value.producer for value in values], np.int64)
        self._result_slots = np.array(
            [len(ops[v.producer].operands) + v.index for v in values], np.int64
        )
        self._value_runs = np.array([value.region.runs for value in values], float)
        self._lives = np.array(
            [
                (value.born, lifetimes.ends[number] + 1)
                if lifetimes.takes_memory(number)
                else (0, 0)
                for number, value in enumerate(values)
            ],
            np.int64,
        ).reshape(-1, 2)
        uses = [
            (n, slot, *use)
            for n, op in enumerate(ops)
            for slot, use in enumerate(op.operands)
            if use
        ]
        self._users, self._use_slots, self._used, self._firsts, self._lasts, shared = (
            np.array(uses, np.int64).reshape(-1, 6).T
        )
        self._share_keys = np.where(shared, self._used, len(values) + np.arange(len(uses)))
        self.set_prices(np.zeros(len(ops) + 1))

    def set_prices(self, prices: np.ndarray) -> None:
        """Sets the seconds that a byte in use costs, at the time of each op."""
        self._paid = np.concatenate([[0], np.cumsum(prices)])
        self._value_weights = self._paid[self._lives[:, 1]] - self._paid[self._lives[:, 0]]

    def number(self, options: Options, candidate: Candidate) -> int:
        if (known := self._numbers.get(candidate)) is not None:
            return known
        self._numbers[candidate] = len(self.candidates)
        self.candidates.append((options, candidate))
        transfers = candidate.plan.transfers if candidate.plan else ()
        waiting = sum(self._clock.collective(*transfer[:3]) for transfer in transfers)
        self._seconds.append(self._clock.work(candidate.flops, 0) + self._traffic_weight * waiting)
        self._touching.append(self._clock.work(0, candidate.touched))
        self._offsets.append(self._slots.size)
        self._is_deferring.append(bool(candidate.choice and candidate.choice.deferred))
        layouts = (*options.operands, *options.results)
        for layout, placement in zip(layouts, candidate.operands + candidate.results, strict=True):
            key = layout.shape, layout.itemsize, placement
            if key not in self._places:
                self._places[key] = len(self._placed)
                self._placed.append(key)
                self._bytes.append(schedule.block_bytes(self.graph.grid, *key))
            self._slots.append(self._places[key])
        return self._numbers[candidate]

    def state(self, chosen: Sequence[Candidate]) -> State:
        pairs = zip(self.graph.ops, chosen, strict=True)
        return np.array([self.number(op.options, candidate) for op, candidate in pairs], np.int64)

    def chosen(self, state: State) -> list[Candidate]:
        return [self.candidates[number][1] for number in state.tolist()]

    def total(self, state: State) -> float:
        uses = np.arange(len(self._used))
        demands = self._demands(uses, self._needed(state, uses))
        return self._own(state).sum() + self._move_costs(state, demands).sum()

    def forbidden(self, state: State) -> np.ndarray:
        """Returns a mask of the ops that `state` has work on partial sums where they may not."""
        uses, mask = np.arange(len(self._used)), self._is_barred & self._is_deferring[state]
        demands = self._demands(uses, self._needed(state, uses))
        mask[self._users[self._move_costs(state, demands)[demands.groups] >= _FORBIDDEN]] = True
        return mask

    def neighbours(self, ops: np.ndarray) -> np.ndarray:
        """Given a mask of ops, the mask of those that share a value with one of them."""
        uses, near = self._uses_near(ops), ops.copy()
        near[self._users[uses]] = near[self._producers[self._used[uses]]] = True
        return near

    def mixture(self, old: State, new: State) -> State:
        """The cheapest state in which each op has its candidate from `old` or from `new`.

        One variable says of each op whether it switches, and one of each copy whether it is made.
        A cost that a cut cannot express is overstated where only one end of a move switches, so
        the result is never dearer than `old`.
        """
        changed = old != new
        ops, uses = np.flatnonzero(changed), self._uses_near(changed)
        variables = np.cumsum(changed) - 1
        gains = [(self._own(old) - self._own(new))[ops]]
        pairs: list[tuple[np.ndarray, ...]] = []

        def gain(where: np.ndarray, amounts: np.ndarray) -> None:
            gains[0] += np.bincount(variables[where], amounts, len(ops))

        before, after = self._needed(old, uses), self._needed(new, uses)
        is_firm = before == after
        firm = self._demands(uses[is_firm], before[is_firm])
        makers = self._producers[self._used[firm.uses]]
        saved = self._move_costs(old, firm) - self._move_costs(new, firm)
        gain(makers[changed[makers]], saved[changed[makers]])
        made = self._share_keys[firm.uses] << 32 | firm.targets
        for switched, needed in ((False, before), (True, after)):
            is_open = ~is_firm & ~np.isin(self._share_keys[uses] << 32 | needed, made)
            demands = self._demands(uses[is_open], needed[is_open])
            makers = self._producers[self._used[demands.uses]]
            same, other = (
                self._move_costs(s, demands) for s in ((new, old) if switched else (old, new))
            )
            # A copy's variable is on its users' side if it is made: 1 for the new, 0 for the old.
            copies = sum(map(len, gains)) + np.arange(len(makers))
            users, extra = variables[self._users[uses[is_open]]], np.maximum(other - same, 0)
            gains.append(-same if switched else same)
            ends = copies[demands.groups], users, np.full(len(users), np.inf)
            across = variables[makers][extra > 0], copies[extra > 0], extra[extra > 0]
            pairs += [(b, a, c) if switched else (a, b, c) for a, b, c in (ends, across)]
        switching = cuts.minimise(
            np.concatenate(gains), cuts.Pairs(*map(np.concatenate, zip(*pairs, strict=True)))
        )
        state, taken = old.copy(), ops[switching[: len(ops)]]
        state[taken] = new[taken]
        return state

    def _own(self, state: State) -> np.ndarray:
        """What each op costs by itself: its work, its kernels and the memory of its results."""
        held = self._bytes[self._given(state, np.arange(len(self._producers)))]
        memory = np.bincount(self._producers, held * self._value_weights, len(state))
        work = self._runs * (self._seconds[state] + self._shares * self._touching[state])
        return work + memory + _FORBIDDEN * (self._is_barred & self._is_deferring[state])

    def _uses_near(self, ops: np.ndarray) -> np.ndarray:
        """All the uses of the values that some ops, given as a mask, make or take."""
        values = ops[self._producers]
        values[self._used[ops[self._users]]] = True
        return np.flatnonzero(values[self._used])

    def _given(self, state: State, values: np.ndarray) -> np.ndarray:
        return self._slots[
            self._offsets[state[self._producers[values]]] + self._result_slots[values]
        ]

    def _needed(self, state: State, uses: np.ndarray) -> np.ndarray:
        return self._slots[self._offsets[state[self._users[uses]]] + self._use_slots[uses]]

    def _demands(self, uses: np.ndarray, targets: np.ndarray) -> _Demands:
        keys = self._share_keys[uses] << 32 | targets
        _, some, groups = np.unique(keys, return_index=True, return_inverse=True)
        firsts, lasts = self._firsts[uses[some]], self._lasts[uses[some]]
        np.minimum.at(firsts, groups, self._firsts[uses])
        np.maximum.at(lasts, groups, self._lasts[uses])
        return _Demands(
            groups, uses[some], targets[some], self._paid[lasts + 1] - self._paid[firsts]
        )

    def _move_costs(self, state: State, demands: _Demands) -> np.ndarray:
        """What it takes to make each copy, from its value as `state` leaves it."""
        values = self._used[demands.uses]
        sources, costs = self._given(state, values), np.zeros(len(values))
        if (moved := np.flatnonzero(sources != demands.targets)).size:
            seconds, held, joins = by_pairs(self._move, sources[moved], demands.targets[moved]).T
            costs[moved] = seconds * self._value_runs[values[moved]] + held * demands.weights[moved]
            costs[moved] += _FORBIDDEN * joins * ~self._is_zero[values[moved]]
        return costs

    def _move(self, source: int, target: int) -> tuple[float, float, bool]:
        """A move's seconds, the bytes that its copy holds, and whether it makes a partial sum.

        A value that joined one device's term would no longer cancel against the others' terms.
        """
        if (source, target) not in self._moves:
            (shape, itemsize, before), after = self._placed[source], self._placed[target][2]
            route = placements.route(self.graph.grid, shape, before, after)
            transfers = schedule.transfers(route, np.prod(shape, dtype=float) * itemsize)
            seconds = sum(self._clock.collective(*transfer[:3]) for transfer in transfers)
            size = schedule.block_bytes(self.graph.grid, shape, itemsize, after)
            passes = UNALIGNED_PASSES * sum(not s.rows[1].is_aligned for s in route if s.rows)
            copying = self._clock.work(
                passes * size / (itemsize or 1), (passes + schedule.copied_share(route)) * size
            )
            held = schedule.copy_bytes(self.graph.grid, shape, itemsize, before, after)
            joins = not set(after.partial) <= set(before.partial * (before.combine == "sum"))
            seconds = self._traffic_weight * seconds + copying + _TIE
            self._moves[source, target] = seconds, held, joins
        return self._moves[source, target]
