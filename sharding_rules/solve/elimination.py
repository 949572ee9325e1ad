"""Solves a small problem exactly, by eliminating one variable after another."""

import itertools
import math
from collections.abc import Sequence

import numpy as np

from sharding_rules.ir.mesh import Axes
from sharding_rules.ir.options import Options
from sharding_rules.ir.sharding import Sharding
from sharding_rules.ir.strategy import Strategy
from sharding_rules.solve.objective import Objective, State

MOST_STRATEGIES = 160
LARGEST_TABLE = 2**18
"""Within these limits, on all the variables and on one table, it is as quick as a descent."""

Scope = tuple[int, ...]
"""Variables in order. A table has a dim for each, with an entry for each of its strategies."""


def even_strategies(options: Options, axes: Axes) -> list[Strategy]:
    """Returns an op's strategies that have each axis on any one factor or on none, evenly."""
    factors = range(len(options.factors))
    specs = (
        tuple(tuple(a for a, h in zip(axes, homes, strict=True) if h == f) for f in factors)
        for homes in itertools.product([-1, *factors], repeat=len(axes))
    )
    found = (strategy for spec in specs for strategy in options.strategies(Sharding(spec)))
    return list(found) if options.is_free else []


def least(objective: Objective, state: State, axes: Axes) -> State:
    """Returns the best state in which each variable has an even strategy or that of `state`.

    Returns `state` if the problem is not small.
    """
    problem = objective.problem
    sizes = [(len(each.factors) + 1) ** len(axes) * each.is_free + 1 for each in problem.options]
    if sum(sizes) - len(sizes) > MOST_STRATEGIES:
        return state
    scopes = [tuple(sorted({e.producer, *(user for user, _ in e.users)})) for e in problem.edges]
    order = _order(sizes, scopes)
    if order is None:
        return state
    domains = []
    for options, own in zip(problem.options, state.tolist(), strict=True):
        even = [objective.number(options, each) for each in even_strategies(options, axes)]
        domains.append(np.array(list(dict.fromkeys([own, *even]))))
    tables: list[tuple[Scope, np.ndarray]] = [
        ((variable,), costs) for variable, costs in enumerate(objective.own_costs(domains))
    ]
    for edge, scope in enumerate(scopes):
        numbers = {v: _spread(domains[v], (v,), scope) for v in scope}
        tables.append((scope, objective.edge_costs(edge, numbers)))
    # Each step joins the tables that have a variable, and keeps its best strategy for each entry.
    choices = []
    for variable, scope in order:
        total = sum(_spread(table, own, scope) for own, table in tables if variable in own)
        rest = tuple(v for v in scope if v != variable)
        dim = scope.index(variable)
        tables = [(rest, np.min(total, dim)), *(each for each in tables if variable not in each[0])]
        choices.append((variable, rest, np.argmin(total, dim)))
    # The last variable depends on no other, and each before it only on later ones.
    picked: dict[int, int] = {}
    for variable, rest, best in reversed(choices):
        picked[variable] = best[tuple(picked[v] for v in rest)]
    return np.array([domain[picked[variable]] for variable, domain in enumerate(domains)])


def _order(sizes: Sequence[int], scopes: Sequence[Scope]) -> list[tuple[int, Scope]] | None:
    """Each variable with the scope of its table, smallest first; None if one is too large."""
    near = {variable: {variable} for variable in range(len(sizes))}
    for scope in scopes:
        for variable in scope:
            near[variable].update(scope)
    order = []
    while near:
        size, variable = min((math.prod(sizes[n] for n in near[v]), v) for v in near)
        if size > LARGEST_TABLE or len(near[variable]) > 32:  # NumPy's limit on dims
            return None
        scope = tuple(sorted(near.pop(variable)))
        order.append((variable, scope))
        for other in set(scope) - {variable}:
            near[other] = near[other].union(scope) - {variable}
    return order


def _spread(table: np.ndarray, own: Scope, scope: Scope) -> np.ndarray:
    return np.expand_dims(table, tuple(dim for dim, v in enumerate(scope) if v not in own))
