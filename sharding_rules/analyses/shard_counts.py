"""Finds how many shards a dim was in, before a hook took its axes off it for an op's sake."""

from jax import lax

from sharding_rules import avals, private, registry
from sharding_rules.analyses import known_indices
from sharding_rules.analyses.view import Atom, Passed, View
from sharding_rules.private import core

Place = tuple[View, Atom, int]
"""A dim of a value."""


def of(view: View, atom: Atom, dim: int) -> int:
    """Returns the shards of a dim in a value's type, or in that of one that it is a form of."""
    # A chain of loops can be thousands long, and each may lead back to the last in several ways.
    pending: list[Place] = [(view, atom, dim)]
    while pending:
        own, value, own_dim = pending[-1]
        if not isinstance(value, core.Var) or (of, value, own_dim) in own.memo:
            pending.pop()
            continue
        count = _typed(value, own_dim)
        sources = [] if count > 1 else _sources(own, value, own_dim)
        counts = [_known(*source) for source in sources]
        if None in counts:
            pending += sources
        else:
            own.memo[of, value, own_dim] = max([count, *filter(None, counts)])
    return _known(view, atom, dim) or 1


def of_scan(view: View, scan: core.JaxprEqn) -> int:
    """Returns the most shards that the dim which a scan steps through was in."""
    return max((of(view, atom, 0) for atom in _xs(scan)), default=1)


def _xs(scan: core.JaxprEqn) -> list[Atom]:
    return scan.invars[sum(private.scan_counts(scan.params)) :]


def _typed(var: Atom, dim: int) -> int:
    return avals.shard_count(var.aval, dim) if avals.explicit_mesh([var.aval]) else 1


def _known(view: View, atom: Atom, dim: int) -> int | None:
    return view.memo.get((of, atom, dim)) if isinstance(atom, core.Var) else 1


def _sources(view: View, var: Atom, dim: int) -> list[Place]:
    """The dims that a dim of a variable has been made from."""
    eqn = view.direct_maker(var)
    if eqn is None:
        argument = view.argument(var)
        if argument is None or view.outer is None:
            return []
        return [(view.outer, argument.operand, dim + (argument.passed is Passed.ROW))]
    facts = registry.facts_of(eqn.primitive)
    if eqn.primitive is lax.transpose_p:
        return [(view, eqn.invars[0], eqn.params["permutation"][dim])]
    if eqn.primitive is lax.reshape_p:  # as where `lax.map` cuts a dim into batches
        before = avals.of_equation(eqn)[0][0].shape
        starts_alike = dim < len(before) and before[:dim] == var.aval.shape[:dim]
        return [(view, eqn.invars[0], dim)] if starts_alike else []
    if facts.only_moves or facts.is_identity or eqn.primitive is lax.convert_element_type_p:
        return [(view, eqn.invars[0], dim)]
    if dim == 0 and known_indices.stacked(view, var):  # a backward loop reads what was saved
        return [(view, atom, 0) for atom in _xs(eqn)]
    return []
