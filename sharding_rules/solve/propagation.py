"""Proposals in which each op takes a neighbour's sharding, as Shardy propagates them.

The solver's other proposals move one set of axes at a time. They cannot reach a sharding with two
axes on two dims if each axis alone makes things worse, and these can.
"""

import collections
from collections.abc import Iterator

import numpy as np

from sharding_rules import garbage
from sharding_rules.ir.sharding import Sharding
from sharding_rules.solve.changes import Changes
from sharding_rules.solve.objective import Objective, State

MOST_SHARDINGS = 4
"""How many of a program's shardings are proposed to all of its ops."""

Link = tuple[int, int, int, int]
"""A variable and one of its slots, and the variable and the slot that it is to follow.

An op's slots are its operands and then its results."""


class Propagation:
    """The ways to propagate shardings through one program."""

    def __init__(self, objective: Objective) -> None:
        self._objective = objective
        self._matched = garbage.cached(self._new_matched)
        problem = objective.problem
        operands: dict[int, dict[int, Link]] = {}
        results: dict[int, list[Link]] = {}
        for producer, result, users, _ in problem.edges:
            made = len(problem.options[producer].operands) + result
            for user, slot in users:
                operands.setdefault(user, {})[slot] = user, slot, producer, made
                results.setdefault(producer, []).append((producer, made, user, slot))
        forwards = [sorted(operands[v].values()) for v in sorted(operands)]
        backwards = [results[v] for v in sorted(results, reverse=True)]
        # Each op follows its first neighbour on that side, or else its last.
        self._sweeps = [
            [links[end] for links in side if problem.options[links[0][0]].is_free]
            for side in (forwards, backwards)
            for end in (0, -1)
        ]

    def improved(self, state: State) -> State:
        """Returns `state` with the best part of each propagation taken."""
        for sweep in self._sweeps:
            state = self._best_parts(state, self._proposals(state, sweep))
        for sharding in self._commonest(state):
            state = self._best_parts(state, self._everywhere(state, sharding))
        return state

    def _best_parts(self, state: State, proposals: Iterator[State]) -> State:
        objective = self._objective
        for proposed in proposals:
            mixed = objective.mixture(state, proposed) if (proposed != state).any() else state
            if (mixed != state).any() and objective.total(mixed) < objective.total(state):
                state = mixed
        return state

    def _commonest(self, state: State) -> list[Sharding]:
        """The shardings of two dims or more that most operands and results have."""
        counts: collections.Counter[Sharding] = collections.Counter()
        for number in state.tolist():
            strategy = self._objective.strategies[number][1]
            counts.update(strategy.operands + strategy.results)
        found = (Sharding(each.spec) for each, _ in counts.most_common() if not each.tilings)
        on_several_dims = (each for each in found if sum(map(bool, each.spec)) > 1)
        return list(dict.fromkeys(on_several_dims))[:MOST_SHARDINGS]

    def _everywhere(self, state: State, sharding: Sharding) -> Iterator[State]:
        """Each op takes a sharding for its first operand, its last, and its result, in turn."""
        options = self._objective.problem.options
        slots = [(0, len(each.operands) - 1, len(each.operands)) for each in options]
        for chosen in zip(*slots, strict=True):
            proposed = state.tolist()
            for variable, slot in enumerate(chosen):
                places = options[variable].places if options[variable].is_free else ()
                if 0 <= slot < len(places) and len(places[slot]) == len(sharding.spec):
                    proposed[variable] = self._matched(proposed[variable], slot, sharding)
            yield np.array(proposed, state.dtype)

    def _proposals(self, state: State, sweep: list[Link]) -> Iterator[State]:
        """Each op follows its neighbour's new sharding, and then its present one."""
        present = state.tolist()
        for is_chained in (True, False):
            proposed = list(present)
            followed = proposed if is_chained else present
            for variable, slot, other, other_slot in sweep:
                strategy = self._objective.strategies[followed[other]][1]
                sharding = (strategy.operands + strategy.results)[other_slot]
                proposed[variable] = self._matched(present[variable], slot, sharding)
            yield np.array(proposed, state.dtype)

    def _new_matched(self, number: int, slot: int, sharding: Sharding) -> int:
        options, old = self._objective.strategies[number]
        new = Changes(self._objective.model, options, old).matched(slot, sharding)
        return self._objective.number(options, new)
