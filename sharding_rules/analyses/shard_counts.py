"""Finds how many shards a dim was in, before a hook took its axes off it for an op's sake."""

from jax import lax

from sharding_rules import avals, private, registry
from sharding_rules.analyses import known_indices
from sharding_rules.analyses.view import Atom, Passed, View
from sharding_rules.private import core


def of(view: View, atom: Atom, dim: int) -> int:
    """Returns the shards of a dim in a value's type, or in that of one that it is a form of."""
    if not isinstance(atom, core.Var) or not avals.explicit_mesh([atom.aval]):
        return 1
    count = avals.shard_count(atom.aval, dim)  # type: ignore[arg-type]
    if count > 1:
        return count
    maker = view.direct_maker(atom)
    if maker:
        return _before(view, maker, atom, dim)
    argument = view.argument(atom)
    if argument and view.outer:
        return of(view.outer, argument.operand, dim + (argument.passed is Passed.ROW))
    return 1


def of_scan(view: View, scan: core.JaxprEqn) -> int:
    """Returns the most shards that the dim which a scan steps through was in."""
    xs = scan.invars[sum(private.scan_counts(scan.params)) :]
    return max((of(view, atom, 0) for atom in xs), default=1)


def _before(view: View, eqn: core.JaxprEqn, result: Atom, dim: int) -> int:
    """The shards of the dim that an op has made a dim of its result from."""
    facts = registry.facts_of(eqn.primitive)
    if eqn.primitive is lax.transpose_p:
        return of(view, eqn.invars[0], eqn.params["permutation"][dim])
    if eqn.primitive is lax.reshape_p:  # as where `lax.map` cuts a dim into batches
        before = avals.of_equation(eqn)[0][0].shape
        starts_alike = dim < len(before) and before[:dim] == result.aval.shape[:dim]
        return of(view, eqn.invars[0], dim) if starts_alike else 1
    if facts.only_moves or facts.is_identity or eqn.primitive is lax.convert_element_type_p:
        return of(view, eqn.invars[0], dim)
    if dim == 0 and known_indices.stacked(view, result):  # a backward loop reads what was saved
        return of_scan(view, eqn)
    return 1
