"""Random valid schedules: few programs this small are worth scheduling, but all must survive it."""

import contextlib
import random
from unittest import mock

import numpy as np

from sharding_rules import optimiser
from sharding_rules.cost.memory import Lifetimes
from sharding_rules.cost.schedule import Schedule
from sharding_rules.frontend import sharing
from sharding_rules.rewrites import driver
from sharding_rules.solve import fitted_forms, search, subaxes
from sharding_rules.solve.changes import Changes
from sharding_rules.solve.objective import Objective
from sharding_rules.solve.problem import Problem
from sharding_rules.solve.solver import Solver
from tests.fuzz import remedies


def random_cuts(grid, seed):
    """For one seed in three, every axis whose size is a power of two is in parts of 2."""
    powers = {axis: size for axis, size in grid.sizes.items() if size in (4, 8) and seed % 3 == 2}
    return {axis: (2, 4)[: size // 4] for axis, size in powers.items()}


def random_schedule(graph, baseline, frugal, seed):
    """Some of the solver's proposals, each taken by a random part of its ops, whatever it costs.

    In half of the schedules, every sum along some axes then waits for as long as it may.
    """
    if not frugal:
        graph = subaxes.with_subaxes(graph, random_cuts(graph.grid, seed))
    rng, lifetimes, sets = np.random.default_rng(seed), Lifetimes(graph), search.axis_sets(graph)
    if not sets or not any(op.options.is_free for op in graph.ops):
        return baseline
    costs = Objective(Problem(graph), lifetimes, model := baseline.model)
    solver = Solver(costs, sets, frugal)
    state = start = costs.state([op.options.start for op in graph.ops])

    def allowed(state, *fallbacks):
        for fallback in fallbacks:
            while (undone := costs.forbidden(state) & (state != fallback)).any():
                state = np.where(undone, fallback, state)
        return state

    for index in rng.permutation(len(solver.proposals))[: rng.integers(2, 12)]:
        if (proposed := solver.proposed(state, solver.proposals[index])) is not None:
            taken = rng.random(len(state)) < rng.choice([0.6, 0.9, 1])
            state = allowed(np.where(taken, proposed, state), state, start)
    for axes in sets if not frugal and rng.random() < 0.5 else ():
        pairs = zip(graph.ops, costs.chosen(state), strict=True)
        waiting = [
            Changes(model, op.options, c).deferred(axes) if c.choice else c for op, c in pairs
        ]
        state = allowed(costs.state(waiting), state, start)
    return Schedule(graph, lifetimes, model, costs.chosen(state))


@contextlib.contextmanager
def made_by(solver):
    """Every program meanwhile gets `solver(graph, baseline, frugal)`, even one of a single op."""
    with (
        mock.patch.object(search, "best", lambda *args: solver(*args[:3])),
        mock.patch.object(
            fitted_forms, "solved", lambda *args: solver(args[0], search.typed(*args[:2]), False)
        ),
        mock.patch.object(search, "is_clearly_better", return_value=True),
        mock.patch.object(optimiser, "_is_alone", return_value=False),
    ):
        yield


@contextlib.contextmanager
def taking_rewrites(is_taken):
    """Each trial of a rewrite is kept if `is_taken()`, whatever it costs."""
    with mock.patch.object(driver, "is_cheaper", lambda *_: is_taken()):
        yield


@contextlib.contextmanager
def at_random(seed):
    """Every program that is lowered meanwhile gets a random schedule, and most of its rewrites.

    For an odd seed, calls share their bodies as they do in a large program. One in two is also
    tiled or recomputed.
    """
    coins = random.Random(seed)
    with (
        mock.patch.multiple(sharing, LARGE=0, SMALLEST=1) if seed % 2 else contextlib.nullcontext(),
        made_by(lambda *args: random_schedule(*args, seed)),
        taking_rewrites(lambda: coins.random() < 0.8),
        remedies.at_random(seed) if coins.random() < 0.5 else contextlib.nullcontext(),
    ):
        yield
