"""What the solver chooses for: a variable for each op, or one for the same op of many layers."""

import collections
from typing import NamedTuple

import numpy as np

from sharding_rules.ir.graph import LARGE, Graph, Use

_CONTEXT = 8
"""How many ops in a row must recur, to suggest the length of a layer. Single ops recur anyway."""


class Edge(NamedTuple):
    """A result of one variable, and the operands that one resharded copy of it could serve.

    Attributes:
        users: Each of those operands, as a variable and an index.
        values: The values of the graph that it stands for, each with its use by each user.
    """

    producer: int
    result: int
    users: tuple[tuple[int, int], ...]
    values: list[list[Use]]


class Problem:
    """A graph in which the ops that are tied together are one variable.

    Attributes:
        variables: For each op, its variable. They are numbered in program order.
        options: For each variable, the options that its ops share.
        leaders: For each variable, its first op.
        edges: What passes between the variables.
        producers: For each variable, those that give its operands.
    """

    def __init__(self, graph: Graph) -> None:
        self.graph = graph
        _, self.leaders, self.variables = np.unique(_tied(graph), True, True)
        self.options = [graph.ops[number].options for number in self.leaders]
        # For each copy that could be made of a value, the operands that it would serve.
        copies: dict[object, dict[tuple[int, int], Use]] = collections.defaultdict(dict)
        for number, (op, user) in enumerate(zip(graph.ops, self.variables.tolist(), strict=True)):
            for index, use in enumerate(op.operands):
                if use:
                    uses = copies[use.value if use.is_shared else (number, index)]
                    earlier = uses.get((user, index))
                    uses[user, index] = earlier._replace(last=use.last) if earlier else use
        # The copies between tied ops are one edge.
        edges: dict[tuple[object, ...], Edge] = {}
        for uses in copies.values():
            users = tuple(sorted(uses))
            value = graph.values[uses[users[0]].value]
            key = int(self.variables[value.producer]), value.index, users
            edge = edges.setdefault((*key, value.is_zero), Edge(*key, []))
            edge.values.append([uses[user] for user in users])
        self.edges = list(edges.values())
        self.producers: list[set[int]] = [set() for _ in self.options]
        for edge in self.edges:
            for user, _ in edge.users:
                self.producers[user].add(edge.producer)


def _tied(graph: Graph) -> list[int]:
    """For each op, the first op that must have the same strategy.

    Ops at the same place in a run that repeats are tied if they also have alike producers and
    consumers. Ops with one type may play different parts, as two square weights do.
    """
    ops = graph.ops
    own = [number if op.same_as is None else op.same_as for number, op in enumerate(ops)]
    if len(ops) <= LARGE:
        return own
    bounds = {op.same_as for op in ops}  # the boundaries of shared calls are tied already
    kinds: dict[object, int] = {}
    sequence = [
        kinds.setdefault(own[n] if own[n] in bounds else op.options, len(kinds))
        for n, op in enumerate(ops)
    ]
    # A first guess ties each op to its counterpart in the first lap. Two passes then split it.
    guesses, laps = _repeats(np.array(sequence))
    producers = [[graph.values[u.value].producer for u in op.operands if u] for op in ops]
    consumers: list[list[int]] = [[] for _ in ops]
    for number, found in enumerate(producers):
        for producer in found:
            consumers[producer].append(number)

    def split(labels: list[int], neighbours: list[list[int]], order: range) -> list[int]:
        """Ops keep one label only if their neighbours, which come before them in `order`, do."""
        finer = list(labels)
        firsts: dict[tuple[int, frozenset[int]], int] = {}
        for number in order:
            if own[number] in bounds:
                finer[number] = own[number]
                continue
            # A neighbour in another lap counts by its guess. The first layer has other producers
            # than the second, and its finer label would set the second apart, and so on.
            run, lap = laps[number]
            near = frozenset(
                guesses[n] if laps[n][0] == run and laps[n][1] != lap else finer[n]
                for n in neighbours[number]
            )
            finer[number] = firsts.setdefault((labels[number], near), number)
        return finer

    forwards = range(len(ops))
    tied = split(split(guesses, producers, forwards), consumers, forwards[::-1])
    leaders: dict[int, int] = {}
    return [leaders.setdefault(label, number) for number, label in enumerate(tied)]


def _repeats(sequence: np.ndarray) -> tuple[list[int], list[tuple[int, int]]]:
    """Finds the runs in which a sequence has a period, for three laps or more.

    Returns:
        For each place, its counterpart in the first lap; and the start of its run with its lap.
    """
    places = np.arange(len(sequence))
    last = dict[bytes, int]()
    gaps: collections.Counter[int] = collections.Counter()
    for place in range(len(sequence) - _CONTEXT):
        context = sequence[place : place + _CONTEXT].tobytes()
        gaps[place - last.get(context, place)] += 1
        last[context] = place
    # A gap at which a whole lap's worth of contexts recur may be the length of a layer.
    runs = []
    for period in (gap for gap, count in gaps.items() if 0 < gap <= count):
        is_same = np.concatenate([[False], sequence[period:] == sequence[:-period], [False]])
        for start, end in np.flatnonzero(np.diff(is_same)).reshape(-1, 2).tolist():
            if end - start >= 2 * period:
                runs.append((start - end, period, start, end + period))
    firsts = places.copy()
    starts = places.copy()
    laps = 0 * places
    is_taken = places < 0
    for _, period, start, end in sorted(runs):  # those that tie most go first
        free = places[start:end][~is_taken[start:end]]
        if len(free) >= 3 * period and free[-1] - free[0] < len(free):
            laps[free], offsets = np.divmod(free - free[0], period)
            firsts[free] = free[0] + offsets
            starts[free] = free[0]
            is_taken[free] = True
    return firsts.tolist(), list(zip(starts.tolist(), laps.tolist(), strict=True))
