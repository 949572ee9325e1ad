"""Picks one strategy for each op, with the reshards between them as costs on the edges.

It is a local search with very large steps. A proposal changes every op that it can at once, such
as by putting (x, y) on the batch, and a minimum cut finds the best subset of ops to take it. That
repeats until no proposal helps. Nothing depends on the clock or on the order of a hash.
"""

import functools
import itertools
from collections.abc import Callable, Hashable, Iterator, Sequence
from typing import NamedTuple

import numpy as np

from sharding_rules import garbage
from sharding_rules.ir.mesh import Axes, is_prefix
from sharding_rules.ir.strategy import Strategy
from sharding_rules.solve import classes, elimination
from sharding_rules.solve.changes import Alignment, Changes, Target
from sharding_rules.solve.objective import Objective, State, by_pairs
from sharding_rules.solve.propagation import Propagation

LEAST_GAIN = 1e-3
"""The part of the cost that must be saved, to earn another turn of all the proposals. The
cost model is far less exact than that."""

Change = tuple[Callable[..., Strategy], *tuple[Hashable, ...]]
"""A method of `Changes`, and its arguments."""


class Proposal(NamedTuple):
    """A change to each of some variables, by its number among the solver's changes."""

    variables: np.ndarray
    changes: np.ndarray


class Solver:
    """Improves states of one program.

    Args:
        objective: The program and its costs.
        axis_sets: The axes that proposals move together.
        only_refines: Whether to leave axes where they are, and only give idle ones work.
    """

    def __init__(
        self, objective: Objective, axis_sets: Sequence[Axes], only_refines: bool = False
    ) -> None:
        self._objective = objective
        self._only_refines = only_refines
        self._changes: list[Change] = []
        self._numbers: dict[Change, int] = {}
        self._outcome = garbage.cached(self._new_outcome)
        self._axes = tuple(a for a in objective.problem.graph.grid.sizes if (a,) in axis_sets)
        self.proposals = list(self._proposals(axis_sets))

    def solved(self, start: State) -> State:
        """Returns the best mixture of two descents, which take the proposals in either order.

        One tries all the axes on the batch first, as FSDP has them. The other adds them singly.
        With only the first, the benchmarks' transformers receive up to a fifth more bytes.
        It then tries to escape that local optimum: by deferring sums first, by propagating
        shardings, and in a small problem by finding the best of all even ones.
        """
        objective = self._objective
        descents = [self.improved(start, order) for order in (self.proposals, self.proposals[::-1])]
        better, other = sorted(descents, key=objective.total)
        state = objective.mixture(better, other) if (better != other).any() else better
        if self._only_refines:
            return state
        waiting = functools.partial(self._waiting, start)
        for escape in (waiting, Propagation(objective).improved, self._exactly):
            escaped = escape(state)
            # A gain that is too small to earn another turn is left, with the noise that it is.
            if objective.total(escaped) < (1 - LEAST_GAIN) * objective.total(state):
                state = self.improved(escaped)
        return state

    def _waiting(self, start: State, state: State) -> State:
        """`start` with its sums deferred, if the program has a loop that could accumulate them.

        A reduction on every trip is so dear that a descent may take any other way out of it first.
        """
        ops = self._objective.problem.graph.ops
        deferring = [
            p for p in self.proposals if self._changes[p.changes[0]][0] is Changes.deferred
        ]
        if not deferring or not any(op.trips and op.options.limits.deferring for op in ops):
            return state
        return self.improved(start, deferring)

    def _exactly(self, state: State) -> State:
        return elimination.least(self._objective, state, self._axes)

    def improved(self, state: State, proposals: Sequence[Proposal] | None = None) -> State:
        """Returns a state no dearer than `state`, which no proposal improves by much."""
        objective = self._objective
        proposals = proposals or self.proposals
        cost = objective.total(state)
        # Time counts the proposals that have had their turn. It stops a lap after the last gain.
        time = 0
        gained_at = 0
        cost_at_gain = cost
        # A proposal is tried again only once something near its variables has changed.
        changed_at = np.zeros(len(state), np.int64)
        tried_at = [-1] * len(proposals)
        while time < gained_at + len(proposals):
            index = time % len(proposals)
            time += 1
            if changed_at[proposals[index].variables].max() <= tried_at[index]:
                continue
            tried_at[index] = time
            proposed = self.proposed(state, proposals[index])
            if proposed is None:
                continue
            mixed = objective.mixture(state, proposed)
            is_changed = mixed != state
            new_cost = objective.total(mixed) if is_changed.any() else cost
            if new_cost >= cost:
                continue
            changed_at[objective.neighbours(is_changed)] = time
            state = mixed
            cost = new_cost
            if cost < (1 - LEAST_GAIN) * cost_at_gain:
                gained_at = time
                cost_at_gain = cost
        return state

    def proposed(self, state: State, proposal: Proposal) -> State | None:
        """Returns `state` with every change of `proposal` made; None if that changes nothing."""
        outcomes = by_pairs(self._outcome, state[proposal.variables], proposal.changes)
        if (outcomes == state[proposal.variables]).all():
            return None
        proposed = state.copy()
        proposed[proposal.variables] = outcomes
        return proposed

    def _new_outcome(self, number: int, change: int) -> int:
        options, old = self._objective.strategies[number]
        method, *arguments = self._changes[change]
        new = method(Changes(self._objective.model, options, old), *arguments)
        if new is old or (self._only_refines and not _refines(new, options.start)):
            return number
        return self._objective.number(options, new)

    def _number(self, *change: Hashable) -> int:
        if change not in self._numbers:
            self._numbers[change] = len(self._changes)  # type: ignore[index]
            self._changes.append(change)  # type: ignore[arg-type]
        return self._numbers[change]  # type: ignore[index]

    def _proposals(self, axis_sets: Sequence[Axes]) -> Iterator[Proposal]:
        problem = self._objective.problem
        statements = np.flatnonzero([options.limits.is_statement for options in problem.options])
        for group in classes.groups(problem):
            variables = np.array([member.variable for member in group], np.int64)
            # An argument that lacks the class may give up the axes, or its ops would gather it.
            # So may a statistic of the class, which then takes one collective, not two.
            others = [*statements, *classes.statistics(problem, group)]
            rest = np.setdiff1d(others, variables).astype(int)
            kinds = [(*m[1:], problem.options[m.variable].sizes[m.factor]) for m in group]
            distinct = {kind: index for index, kind in enumerate(dict.fromkeys(kinds))}
            which = np.array([distinct[kind] for kind in kinds])
            is_uneven = any(extent != size for _, extent, _, size in distinct)
            for alignment in Alignment if is_uneven and not self._only_refines else [Alignment.OWN]:
                targets = [
                    Target(factor, follower)
                    if alignment is Alignment.OWN or extent == size
                    else Target(factor, follower, extent, alignment)
                    for factor, extent, follower, size in distinct
                ]
                for axes in axis_sets:
                    numbers = [self._number(Changes.put, target, axes) for target in targets]
                    clearing = np.full(len(rest), self._number(Changes.cleared, axes))
                    yield Proposal(
                        np.concatenate([variables, rest]),
                        np.concatenate([np.array(numbers, np.int64)[which], clearing]),
                    )
        free = np.flatnonzero([options.is_free for options in problem.options])
        variants = max(len(options.variants) for options in problem.options)
        everywhere = [
            *itertools.product((Changes.deferred, Changes.cleared), axis_sets),
            *((Changes.varied, turns) for turns in range(1, variants)),
        ]
        for change in everywhere if free.size else ():
            yield Proposal(free, np.full(len(free), self._number(*change)))


def _refines(new: Strategy, old: Strategy) -> bool:
    """Whether `new` only adds axes to those of `old`, evenly."""
    assert new.choice and old.choice
    pairs = zip(old.choice.spec, new.choice.spec, strict=True)
    return not (new.choice.partial or new.choice.tilings) and all(is_prefix(*p) for p in pairs)
