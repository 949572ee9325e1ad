"""Finds the carries that a loop only combines with each trip's term, by one associative op."""

import enum

import jax.numpy as jnp
from jax import lax

from sharding_rules import avals, private, registry
from sharding_rules.analyses.view import Reader, View
from sharding_rules.private import Aval, core


class Fold(enum.Enum):
    """The op. The terms of a fold may be combined in any order and grouping."""

    SUM = enum.auto()
    PRODUCT = enum.auto()
    MAX = enum.auto()
    MIN = enum.auto()
    ANY = enum.auto()
    ALL = enum.auto()


_SYMMETRIC = {
    lax.add_p: Fold.SUM,
    private.ad_util.add_any_p: Fold.SUM,
    lax.mul_p: Fold.PRODUCT,
    lax.max_p: Fold.MAX,
    lax.min_p: Fold.MIN,
    lax.or_p: Fold.ANY,
    lax.and_p: Fold.ALL,
}

_INTO_FIRST = {
    lax.sub_p: Fold.SUM,
    lax.scatter_add_p: Fold.SUM,
    lax.scatter_sub_p: Fold.SUM,
    lax.scatter_max_p: Fold.MAX,
    lax.scatter_min_p: Fold.MIN,
}
"""The ops that combine their other operands into their first."""


def of(view: View, consts: int, carries: int) -> dict[int, Fold]:
    """Returns the fold of each carry that has one, by its index.

    Args:
        view: A loop's body. It takes the constants and then the carries, and gives those first.
        consts: The number of constants.
        carries: The number of carries.
    """
    found = {}
    for index, var in enumerate(view.body.invars[consts : consts + carries]):
        ops: set[Fold] = set()
        if _result_of(view, consts + index, ops) != index or len(ops) > 1:
            continue
        # A carry that is only handed on is a sum of no terms.
        fold = ops.pop() if ops else Fold.SUM
        if _may_regroup(fold, var.aval):
            found[index] = fold
    return found


def _may_regroup(fold: Fold, aval: Aval) -> bool:
    if not isinstance(aval, core.ShapedArray):
        return False
    if fold in (Fold.SUM, Fold.PRODUCT):  # in 16 bits, another grouping would be more than rounding
        return jnp.issubdtype(aval.dtype, jnp.number) and aval.dtype.itemsize >= 4
    if fold in (Fold.ANY, Fold.ALL):
        return aval.dtype == bool
    return any(jnp.issubdtype(aval.dtype, kind) for kind in (jnp.floating, jnp.integer))


def _result_of(view: View, argument: int, ops: set[Fold]) -> int | None:
    """The result that an argument is folded into, if nothing else reads it. Adds to `ops`."""
    var = view.body.invars[argument]
    while len(readers := list(view.readers(var))) == 1:
        (reader,) = readers
        if reader.eqn is None:
            return reader.index
        result = _through(view, reader, ops)
        if result is None or not _is_alike(var.aval, reader.eqn.outvars[result].aval):
            return None
        var = reader.eqn.outvars[result]
    return None


def _through(view: View, reader: Reader, ops: set[Fold]) -> int | None:
    """The result of an op that one of its operands is folded into, if it has one."""
    eqn, index = reader
    assert eqn
    if registry.overrides_stock(eqn.primitive):
        return None
    fold = _SYMMETRIC.get(eqn.primitive) or (index == 0 and _INTO_FIRST.get(eqn.primitive))
    if fold:
        ops.add(fold)
        return 0
    facts = registry.facts_of(eqn.primitive)
    if facts.only_moves or facts.is_identity:  # a pin
        return 0
    bodies = [view.inner(eqn, body) for body in private.bodies(eqn)]
    match facts.control:
        case "call" | "remat":
            return _result_of(bodies[0], index, ops)
        case "cond" if index > 0:
            results = {_result_of(branch, index - 1, ops) for branch in bodies}
            return results.pop() if len(results) == 1 else None
        case "scan":
            consts, carries = private.scan_counts(eqn.params)
            is_carry = consts <= index < consts + carries
            if is_carry and _result_of(bodies[0], index, ops) == index - consts:
                return index - consts
    return None


def _is_alike(before: Aval, after: Aval) -> bool:
    """Whether two arrays have one shape and dtype, and neither is a partial sum by its type."""
    if not isinstance(before, core.ShapedArray) or not isinstance(after, core.ShapedArray):
        return False
    is_plain = not avals.is_tagged(before.sharding) and not avals.is_tagged(after.sharding)
    return is_plain and (before.shape, before.dtype) == (after.shape, after.dtype)
