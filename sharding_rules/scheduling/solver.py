"""Picks one candidate for each op, with the moves between them as costs on the edges.

It is a local search with very large steps. A proposal changes every op that it can at once, such
as by putting (x, y) on the batch, and a minimum cut finds the best subset of ops to take it. That
repeats until no proposal helps. Nothing depends on the clock or on the order of a hash.
"""

import itertools
from collections.abc import Callable, Iterator, Sequence
from functools import partial
from typing import NamedTuple

import numpy as np

from sharding_rules.planning.layout import Axes
from sharding_rules.scheduling import changes, classes
from sharding_rules.scheduling.candidates import Candidate, Options
from sharding_rules.scheduling.changes import Alignment, Target
from sharding_rules.scheduling.costs import Costs, State, by_pairs

MOST_SWEEPS = 8

LEAST_GAIN = 1e-3
"""The part of the cost that a sweep through all the proposals must save, to earn another."""

Change = Callable[[Options, Candidate], Candidate]


class Proposal(NamedTuple):
    """A change to each of some ops, by its number among the solver's changes."""

    ops: np.ndarray
    changes: np.ndarray


class Solver:
    """Improves states of one program.

    Args:
        costs: The program and its costs.
        axis_sets: The axes that proposals move together.
        only_refines: Whether to leave axes where they are, and only give idle ones work.
    """

    def __init__(self, costs: Costs, axis_sets: Sequence[Axes], only_refines: bool = False) -> None:
        self._costs, self._only_refines = costs, only_refines
        self._changes: list[Change] = []
        self._numbers: dict[tuple, int] = {}
        self._outcomes: dict[tuple[int, int], int] = {}
        self.proposals = list(self._proposals(axis_sets))

    def solved(self, start: State) -> State:
        """The best mixture of two descents from `start`, which take the proposals in either order.

        One tries all the axes on the batch first, as FSDP has them. The other adds them singly.
        """
        first = self.improved(start)
        second = self.improved(start, self.proposals[::-1])
        better, other = sorted((first, second), key=self._costs.total)
        return self._costs.mixture(better, other) if (better != other).any() else better

    def improved(self, state: State, proposals: Sequence[Proposal] | None = None) -> State:
        """A state that costs no more than `state`, and that no proposal improves by much."""
        costs, cost, proposals = self._costs, self._costs.total(state), proposals or self.proposals
        # A proposal is tried again only once something near its ops has changed.
        stirred, tried, time = np.zeros(len(state), np.int64), [-1] * len(proposals), 0
        for _ in range(MOST_SWEEPS):
            before = cost
            for index, proposal in enumerate(proposals):
                if stirred[proposal.ops].max() <= tried[index]:
                    continue
                tried[index] = time = time + 1
                if (proposed := self.proposed(state, proposal)) is None:
                    continue
                mixed = costs.mixture(state, proposed)
                if (mixed != state).any() and (new_cost := costs.total(mixed)) < cost:
                    stirred[costs.neighbours(mixed != state)] = time
                    state, cost = mixed, new_cost
            if cost > (1 - LEAST_GAIN) * before:
                break
        return state

    def proposed(self, state: State, proposal: Proposal) -> State | None:
        """`state` with every op changed as `proposal` says; None if that changes nothing."""
        outcomes = by_pairs(self._outcome, state[proposal.ops], proposal.changes)
        if (outcomes == state[proposal.ops]).all():
            return None
        proposed = state.copy()
        proposed[proposal.ops] = outcomes
        return proposed

    def _outcome(self, number: int, change: int) -> int:
        if (number, change) not in self._outcomes:
            options, old = self._costs.candidates[number]
            new = self._changes[change](options, old)
            if self._only_refines and not _refines(new, options.start):
                new = old
            self._outcomes[number, change] = self._costs.number(options, new)
        return self._outcomes[number, change]

    def _number(self, fn: Callable[..., Candidate], **arguments: object) -> int:
        key = fn, *arguments.values()
        if key not in self._numbers:
            self._numbers[key] = len(self._changes)
            self._changes.append(partial(fn, **arguments))
        return self._numbers[key]

    def _proposals(self, axis_sets: Sequence[Axes]) -> Iterator[Proposal]:
        graph = self._costs.graph
        statements = np.flatnonzero([op.options.limits.is_statement for op in graph.ops])
        for group in classes.groups(graph):
            ops = np.array([member.op for member in group], np.int64)
            # An argument that lacks the class may give up the axes, or its ops would gather it.
            # So may a statistic of the class, which then takes one collective, not two.
            others = np.setdiff1d([*statements, *classes.statistics(graph, group)], ops).astype(int)
            kinds = [
                (*member[1:], graph.ops[member.op].options.sizes[member.factor]) for member in group
            ]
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
                    numbers = [self._number(changes.put, target=t, axes=axes) for t in targets]
                    clearing = np.full(len(others), self._number(changes.cleared, axes=axes))
                    yield Proposal(
                        np.concatenate([ops, others]),
                        np.concatenate([np.array(numbers, np.int64)[which], clearing]),
                    )
        free = np.flatnonzero([op.options.is_free for op in graph.ops])
        singles = [axes[0] for axes in axis_sets if len(axes) == 1]
        everywhere = [
            *itertools.product((changes.deferred, changes.cleared), axis_sets),
            *((changes.swapped, pair) for pair in itertools.combinations(singles, 2)),
        ]
        for fn, axes in everywhere if free.size else ():
            yield Proposal(free, np.full(len(free), self._number(fn, axes=axes)))


def _refines(new: Candidate, old: Candidate) -> bool:
    """Whether `new` only adds axes to those of `old`, evenly."""
    assert new.choice and old.choice
    return not new.choice.deferred and all(
        not split.frame and split.axes[: len(held.axes)] == held.axes
        for split, held in zip(new.choice.splits, old.choice.splits, strict=True)
    )
