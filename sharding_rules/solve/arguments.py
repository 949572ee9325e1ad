"""Shards each free argument as the program's work on it is sharded.

A small argument, such as a batch of tokens, costs next to nothing to replicate, so the solver has
no cause to shard it. But each host usually loads only its own rows, and a replicated batch that is
made of those is silently wrong.
"""

import collections
from collections.abc import Iterable

from sharding_rules.ir.mesh import Axes
from sharding_rules.solve import classes
from sharding_rules.solve.changes import Changes, Target
from sharding_rules.solve.objective import Objective, State

MOST_LOSS = 0.01
"""The part by which that may raise the cost, as where one op needs the argument gathered."""


def sharded_as_used(objective: Objective, state: State, arguments: Iterable[int]) -> State:
    """Returns `state` with more axes on the ops `arguments`, which are tried in that order."""
    problem = objective.problem
    class_of = {place: held for held in classes.of(problem) for place in held.items()}
    seconds = objective.own(state)
    most = (1 + MOST_LOSS) * objective.total(state)
    votes: dict[int, Axes] = {}
    for variable in dict.fromkeys(problem.variables[list(arguments)].tolist()):
        for factor in range(len(problem.options[variable].factors)):
            held = class_of[variable, factor]
            if id(held) not in votes:
                votes[id(held)] = _usual_axes(objective, state, held, seconds.tolist())
            axes = votes[id(held)]
            forced = _with_axes(objective, state, {variable: factor}, axes)
            if (forced == state).all():
                continue
            # The ops between the argument and its sharded uses may follow it.
            mixed = objective.mixture(forced, _with_axes(objective, forced, held, axes))
            if objective.total(mixed) <= most:
                state = mixed
    return state


def _usual_axes(
    objective: Objective, state: State, held: classes.Class, seconds: list[float]
) -> Axes:
    """The axes that are on a class of dims for most of the time that is spent on it."""
    spent: dict[Axes, float] = collections.defaultdict(float)
    for variable, factor in held.items():
        choice = objective.strategies[state[variable]][1].choice
        assert choice
        spent[choice.spec[factor]] += seconds[variable]
    return max(spent, key=spent.__getitem__)


def _with_axes(objective: Objective, state: State, held: classes.Class, axes: Axes) -> State:
    """`state` with `axes` on a class, in the ops where that is whole and those are idle."""
    changed = state.copy()
    for variable, factor in held.items() if axes else ():
        options, old = objective.strategies[state[variable]]
        assert old.choice
        in_use = {axis for each in (*old.choice.spec, old.choice.partial) for axis in each}
        if not old.choice.spec[factor] and in_use.isdisjoint(axes):
            new = Changes(objective.model, options, old).put(Target(factor, None), axes)
            changed[variable] = objective.number(options, new)
    return changed
