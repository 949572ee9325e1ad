"""What the solver minimises, as arrays, and the best mixture of two choices of strategies."""

import math
import operator
from collections.abc import Callable, Mapping, Sequence
from typing import NamedTuple

import numpy as np

from sharding_rules import garbage
from sharding_rules.cost.memory import Lifetimes
from sharding_rules.cost.model import CostModel, Seconds, block_bytes, weights
from sharding_rules.ir.mesh import Shape
from sharding_rules.ir.options import Options
from sharding_rules.ir.sharding import Sharding
from sharding_rules.ir.strategy import Strategy
from sharding_rules.ir.variant import Tensor
from sharding_rules.solve import cuts, partial_sums
from sharding_rules.solve.problem import Problem

State = np.ndarray
"""For each variable, the number of its strategy."""

FORBIDDEN = 1e15
"""The seconds of what would change a value. A cut needs its gains finite."""

_TIE = 1e-12
"""The seconds that any reshard costs, so that none is made for nothing."""


class _Column:
    """A list that grows, and is read as an array."""

    def __init__(self, dtype: type, *width: int) -> None:
        self._data: np.ndarray = np.zeros((256, *width), dtype)
        self.size = 0

    def append(self, value: object) -> None:
        if self.size == len(self._data):
            self._data = np.concatenate([self._data, np.zeros_like(self._data)])
        self._data[self.size] = value
        self.size += 1

    def __getitem__(self, index: np.ndarray) -> np.ndarray:
        return self._data[index]


def by_pairs(fn: Callable[[int, int], object], first: np.ndarray, second: np.ndarray) -> np.ndarray:
    """Returns `fn` of each pair of numbers, and calls it once for each distinct pair."""
    keys, inverse = np.unique(_paired(first, second), return_inverse=True)
    firsts, seconds = _unpaired(keys)
    return np.array(list(map(fn, firsts.tolist(), seconds.tolist())))[inverse]


def _paired(first: np.ndarray, second: np.ndarray) -> np.ndarray:
    """One integer for each pair of numbers, which sorts as the pair does."""
    return first << 32 | second


def _unpaired(keys: np.ndarray) -> tuple[np.ndarray, np.ndarray]:
    return keys >> 32, keys & 0xFFFFFFFF


class _Copies(NamedTuple):
    """Some uses, grouped by the copy that they need: an edge's value in one sharding.

    Attributes:
        of_uses: For each use, its copy.
        edges: For each copy, its edge.
        targets: For each copy, the number of its sharding.
        prices: For each copy, the price of a byte for as long as it lives.
    """

    of_uses: np.ndarray
    edges: np.ndarray
    targets: np.ndarray
    prices: np.ndarray


class Objective:
    """The cost model's seconds, plus a price on the memory in use at each time.

    Strategies and shardings are numbered as they are met, so a whole program is costed by array
    operations, and Python runs only once for each distinct op or reshard.

    Args:
        problem: The program.
        lifetimes: What takes memory in it.
        model: The cost model.
        traffic_weight: How many times over communication counts.
    """

    def __init__(
        self, problem: Problem, lifetimes: Lifetimes, model: CostModel, traffic_weight: float = 1
    ) -> None:
        self.problem = problem
        self.model = model
        self._term_weights = weights(collectives=traffic_weight)
        self.strategies: list[tuple[Options, Strategy]] = []
        self._numbers: dict[Strategy, int] = {}
        self._array_numbers: dict[tuple[Shape, float, Sharding], int] = {}
        self._arrays: list[tuple[Shape, float, Sharding]] = []
        self._reshard = garbage.cached(self._new_reshard)
        self._terms = _Column(float, len(Seconds._fields) + 1)
        self._bytes = _Column(float)
        self._offsets = _Column(np.int64)
        self._slots = _Column(np.int64)
        self._operand_counts = np.array([len(options.operands) for options in problem.options])
        self._index_work(lifetimes)
        self._index_results(lifetimes)
        self._index_edges()
        self.set_prices(np.zeros(len(problem.graph.ops) + 1))

    def _index_work(self, lifetimes: Lifetimes) -> None:
        """Finds how often each variable pays each term of its cost, and for a partial sum."""
        graph = self.problem.graph
        runs = np.array([op.region.runs for op in graph.ops])
        paid = runs[:, None] * np.array(lifetimes.shares) * self._term_weights
        columns = [*paid.T, FORBIDDEN * partial_sums.barred(graph)]
        self._weights = np.transpose([np.bincount(self.problem.variables, c) for c in columns])

    def _index_results(self, lifetimes: Lifetimes) -> None:
        """Lists the results that take memory. The values of tied ops are one result."""
        rows = []
        for number in lifetimes.held:
            value = self.problem.graph.values[number]
            rows.append((value.producer, value.index, value.born, lifetimes.ends[number]))
        producers, indices, self._born, self._ends = _columns(rows, 4)
        results = _paired(self.problem.variables[producers], indices)
        distinct, self._result_of = np.unique(results, return_inverse=True)
        self._owners, indices = _unpaired(distinct)
        self._owner_slots = self._operand_counts[self._owners] + indices

    def _index_edges(self) -> None:
        """Lists the edges and their uses, with the span of time of each use by each tied op."""
        graph = self.problem.graph
        edges = self.problem.edges
        self._producers, results = _columns([(edge.producer, edge.result) for edge in edges], 2)
        self._result_slots = self._operand_counts[self._producers] + results
        values = [[graph.values[uses[0].value] for uses in edge.values] for edge in edges]
        self._edge_runs = np.array([sum(v.region.runs for v in each) for each in values], float)
        self._is_zero = np.array([each[0].is_zero for each in values], bool)
        uses: list[tuple[int, int, int]] = []
        spans: list[tuple[int, int, int]] = []
        for number, edge in enumerate(edges):
            for row in edge.values:
                spans += [(len(uses) + i, use.first, use.last) for i, use in enumerate(row)]
            uses += [(number, *user) for user in edge.users]
        self._used, self._users, self._use_slots = _columns(uses, 3)
        self._spans = _columns(spans, 3)

    def set_prices(self, prices: np.ndarray) -> None:
        """Sets the seconds that a byte in use costs, at the time of each op."""
        # A byte from one time to another costs the difference of two of these.
        paid = np.concatenate([[0], np.cumsum(prices)])
        self._result_prices = np.bincount(self._result_of, paid[self._ends + 1] - paid[self._born])
        uses, firsts, lasts = self._spans
        self._paid = np.bincount(uses, paid[firsts]), np.bincount(uses, paid[lasts + 1])

    def number(self, options: Options, strategy: Strategy) -> int:
        """Returns the number of one of an op's strategies."""
        known = self._numbers.get(strategy)
        if known is not None:
            return known
        self._numbers[strategy] = len(self.strategies)
        self.strategies.append((options, strategy))
        seconds = self.model.op(options, strategy).seconds
        self._terms.append((*seconds, bool(strategy.choice and strategy.choice.partial)))
        self._offsets.append(self._slots.size)
        tensors = (*options.operands, *options.results)
        for tensor, sharding in zip(tensors, strategy.operands + strategy.results, strict=True):
            self._slots.append(self._array(tensor, sharding))
        return self._numbers[strategy]

    def _array(self, tensor: Tensor, sharding: Sharding) -> int:
        key = tensor.shape, tensor.itemsize, sharding
        number = self._array_numbers.get(key)
        if number is None:
            number = self._array_numbers[key] = len(self._arrays)
            self._arrays.append(key)
            self._bytes.append(block_bytes(self.problem.graph.grid, *key))
        return number

    def state(self, chosen: Sequence[Strategy]) -> State:
        """Returns the state in which each variable has the strategy chosen for its first op."""
        pairs = zip(self.problem.options, self.problem.leaders.tolist(), strict=True)
        return np.array([self.number(options, chosen[op]) for options, op in pairs], np.int64)

    def chosen(self, state: State) -> list[Strategy]:
        """Returns the strategy of each op."""
        return [self.strategies[number][1] for number in state[self.problem.variables].tolist()]

    def total(self, state: State) -> float:
        """Returns the objective's value, in seconds."""
        return self.own(state).sum() + self._costs(state, self._all_copies(state)).sum()

    def own(self, state: State) -> np.ndarray:
        """Returns what each variable costs by itself: its work, its kernels and its results."""
        held = self._bytes[self._slots[self._offsets[state[self._owners]] + self._owner_slots]]
        memory = np.bincount(self._owners, held * self._result_prices, len(state))
        return (self._weights * self._terms[state]).sum(1) + memory

    def own_costs(self, domains: Sequence[Sequence[int] | np.ndarray]) -> list[np.ndarray]:
        """Returns what each variable costs by itself, under each of some strategies."""
        rows = range(max(map(len, domains)))
        costs = np.array([self.own(np.array([d[k % len(d)] for d in domains])) for k in rows])
        return [costs[: len(domain), variable] for variable, domain in enumerate(domains)]

    def edge_costs(self, edge: int, numbers: Mapping[int, np.ndarray]) -> np.ndarray:
        """Returns what an edge's copies cost, for its variables' strategies, which broadcast."""
        given = self._slots[
            self._offsets[numbers[self._producers[edge]]] + self._result_slots[edge]
        ]
        total = np.zeros(())
        earlier = list[np.ndarray]()
        for use in np.flatnonzero(self._used == edge):
            needed = self._slots[self._offsets[numbers[self._users[use]]] + self._use_slots[use]]
            sources, targets = np.broadcast_arrays(given, needed)
            prices = np.full(sources.size, self._paid[1][use] - self._paid[0][use])
            copies = _Copies(np.arange(0), np.full(sources.size, edge), targets.ravel(), prices)
            costs = self._from(sources.ravel(), copies).reshape(sources.shape)
            total = total + math.prod((needed != other for other in earlier), start=costs)
            earlier.append(needed)
        return total

    def reshard_cost(self, edge: int, source: Sharding, target: Sharding) -> float:
        """Returns what one copy of an edge's value costs, without the price of its memory."""
        if source == target:
            return 0
        producer, result, *_ = self.problem.edges[edge]
        tensor = self.problem.options[producer].results[result]
        seconds, _, joins = self._reshard(self._array(tensor, source), self._array(tensor, target))
        return seconds * self._edge_runs[edge] + FORBIDDEN * (joins and not self._is_zero[edge])

    def forbidden(self, state: State) -> np.ndarray:
        """Returns a mask of the variables that work on partial sums where they may not."""
        mask = self.own(state) >= FORBIDDEN
        copies = self._all_copies(state)
        mask[self._users[self._costs(state, copies)[copies.of_uses] >= FORBIDDEN]] = True
        return mask

    def neighbours(self, variables: np.ndarray) -> np.ndarray:
        """Given a mask of variables, returns the mask of those that share an edge with one."""
        uses = self._uses_near(variables)
        near = variables.copy()
        near[self._users[uses]] = near[self._producers[self._used[uses]]] = True
        return near

    def mixture(self, old: State, new: State) -> State:
        """Returns the cheapest state in which each variable has its strategy from `old` or `new`.

        One bit says of each variable whether it switches, and one of each copy whether it is made.
        A cost that a cut cannot express is overstated where only one end of an edge switches, so
        the result is never dearer than `old`.
        """
        changed = old != new
        variables = np.flatnonzero(changed)
        uses = self._uses_near(changed)
        bits = np.cumsum(changed) - 1
        gains = [(self.own(old) - self.own(new))[variables]]
        pairs: list[tuple[np.ndarray, ...]] = []

        # A copy that is needed in any case costs its producer alone.
        before = self._needed(old, uses)
        after = self._needed(new, uses)
        is_firm = before == after
        firm = self._copies(uses[is_firm], before[is_firm])
        makers = self._producers[firm.edges]
        saved = self._costs(old, firm) - self._costs(new, firm)
        gains[0] += np.bincount(
            bits[makers[changed[makers]]], saved[changed[makers]], len(variables)
        )
        made = np.append(_paired(firm.edges, firm.targets), np.iinfo(np.int64).max)  # in order

        for switched, needed in ((False, before), (True, after)):
            keys = _paired(self._used[uses], needed)
            is_open = ~is_firm & (made[np.searchsorted(made, keys)] != keys)
            copies = self._copies(uses[is_open], needed[is_open])
            makers = self._producers[copies.edges]
            same, other = (self._costs(s, copies) for s in ((new, old) if switched else (old, new)))
            # A copy's bit is on its users' side if it is made: 1 for the new, 0 for the old.
            own = sum(map(len, gains)) + np.arange(len(makers))
            users = bits[self._users[uses[is_open]]]
            extra = np.maximum(other - same, 0)
            gains.append(-same if switched else same)
            ends = own[copies.of_uses], users, np.full(len(users), np.inf)
            across = bits[makers][extra > 0], own[extra > 0], extra[extra > 0]
            pairs += [(b, a, c) if switched else (a, b, c) for a, b, c in (ends, across)]

        switching = cuts.minimise(
            np.concatenate(gains), cuts.Pairs(*map(np.concatenate, zip(*pairs, strict=True)))
        )
        state = old.copy()
        taken = variables[switching[: len(variables)]]
        state[taken] = new[taken]
        return state

    def _uses_near(self, variables: np.ndarray) -> np.ndarray:
        """All the uses of the edges that some variables, given as a mask, give or take."""
        edges = variables[self._producers]
        edges[self._used[variables[self._users]]] = True
        return np.flatnonzero(edges[self._used])

    def _needed(self, state: State, uses: np.ndarray) -> np.ndarray:
        return self._slots[self._offsets[state[self._users[uses]]] + self._use_slots[uses]]

    def _all_copies(self, state: State) -> _Copies:
        uses = np.arange(len(self._used))
        return self._copies(uses, self._needed(state, uses))

    def _copies(self, uses: np.ndarray, targets: np.ndarray) -> _Copies:
        keys, some, groups = np.unique(_paired(self._used[uses], targets), True, True)
        first, last = (paid[uses[some]] for paid in self._paid)
        np.minimum.at(first, groups, self._paid[0][uses])
        np.maximum.at(last, groups, self._paid[1][uses])
        return _Copies(groups, keys >> 32, targets[some], last - first)

    def _costs(self, state: State, copies: _Copies) -> np.ndarray:
        """What it takes to make each copy, from the sharding that `state` gives its value."""
        starts = self._offsets[state[self._producers[copies.edges]]]
        return self._from(self._slots[starts + self._result_slots[copies.edges]], copies)

    def _from(self, sources: np.ndarray, copies: _Copies) -> np.ndarray:
        edges = copies.edges
        costs = np.zeros(len(sources))
        moved = np.flatnonzero(sources != copies.targets)
        if moved.size:
            seconds, held, joins = by_pairs(self._reshard, sources[moved], copies.targets[moved]).T
            costs[moved] = seconds * self._edge_runs[edges[moved]] + held * copies.prices[moved]
            costs[moved] += FORBIDDEN * joins * ~self._is_zero[edges[moved]]
        return costs

    def _new_reshard(self, source: int, target: int) -> tuple[float, float, bool]:
        """A reshard's seconds, the bytes that its copy holds, and whether it makes a partial sum.

        A value that joined one device's term would no longer cancel against the others' terms.
        """
        shape, itemsize, before = self._arrays[source]
        after = self._arrays[target][2]
        cost = self.model.reshard(self.problem.graph.grid, shape, itemsize, before, after)
        seconds = sum(map(operator.mul, cost.seconds, self._term_weights)) + _TIE
        joins = not set(after.partial) <= set(before.partial * (before.combine == "sum"))
        return seconds, cost.held, joins


def _columns(rows: Sequence[Sequence[int]], width: int) -> np.ndarray:
    return np.array(rows, np.int64).reshape(-1, width).T
