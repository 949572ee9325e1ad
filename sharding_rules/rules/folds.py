"""Finds the carries of a loop that its body only adds to."""

import collections

import jax.numpy as jnp
from jax import lax

from sharding_rules import avals, private, registry
from sharding_rules.private import ClosedJaxpr, core

Use = tuple[core.JaxprEqn | None, int]
"""An equation and the index of its operand; with no equation, the index of a jaxpr's result."""


def accumulators(body: ClosedJaxpr, consts: int, carries: int) -> list[int]:
    """Returns the indices of the carries that each trip adds to, and does not otherwise read.

    Their dtype is wide enough for the terms to be added up in another grouping.

    Args:
        body: It takes the constants and then the carries, and gives the carries first.
        consts: The number of constants.
        carries: The number of carries.
    """
    flow = _Flow(body)
    found = []
    for index, var in enumerate(private.opened(body).invars[consts : consts + carries]):
        aval = var.aval
        is_wide = isinstance(aval, core.ShapedArray) and jnp.issubdtype(aval.dtype, jnp.number)
        if is_wide and aval.dtype.itemsize >= 4 and flow.result_of(consts + index) == index:  # type: ignore[attr-defined]
            found.append(index)
    return found


def reads(jaxpr: ClosedJaxpr, index: int) -> bool:
    """Whether a jaxpr uses its argument `index`."""
    return bool(_Flow(jaxpr).uses[private.opened(jaxpr).invars[index]])


class _Flow:
    """Follows a value through a jaxpr for as long as it is only added to."""

    def __init__(self, jaxpr: ClosedJaxpr) -> None:
        self._jaxpr = private.opened(jaxpr)
        self.uses: dict[core.Var, list[Use]] = collections.defaultdict(list)
        takers = [*((eqn, eqn.invars) for eqn in self._jaxpr.eqns), (None, self._jaxpr.outvars)]
        for eqn, atoms in takers:
            for index, atom in enumerate(atoms):
                if isinstance(atom, core.Var):
                    self.uses[atom].append((eqn, index))

    def result_of(self, argument: int) -> int | None:
        """Returns the result that is an argument plus terms, if nothing else depends on that."""
        var = self._jaxpr.invars[argument]
        while len(self.uses[var]) == 1:
            ((eqn, index),) = self.uses[var]
            if eqn is None:
                return index
            result = _added_to(eqn, index)
            if result is None or not _is_alike(var, eqn.outvars[result]):
                return None
            var = eqn.outvars[result]
        return None


def _added_to(eqn: core.JaxprEqn, index: int) -> int | None:
    """The result of an op that is its operand `index` plus terms, if it has one."""
    facts = registry.facts_of(eqn.primitive)
    if registry.overrides_stock(eqn.primitive):
        return None
    if facts.adds:
        # `sub` negates its second operand, and a scatter adds to its first.
        is_symmetric = eqn.primitive in (lax.add_p, private.ad_util.add_any_p)
        return 0 if index == 0 or is_symmetric else None
    if facts.only_moves or facts.is_identity or eqn.primitive is lax.convert_element_type_p:
        return 0
    match facts.control:
        case "call" | "remat":
            return _Flow(private.bodies(eqn)[0]).result_of(index)
        case "cond" if index > 0:
            results = {_Flow(branch).result_of(index - 1) for branch in eqn.params["branches"]}
            return results.pop() if len(results) == 1 else None
        case "scan":
            consts, carries = private.scan_counts(eqn.params)
            is_carry = consts <= index < consts + carries
            if is_carry and _Flow(eqn.params["jaxpr"]).result_of(index) == index - consts:
                return index - consts
    return None


def _is_alike(first: core.Var, second: core.Var) -> bool:
    """Whether two values have one shape and dtype. A weak type may become a strong one."""
    before, after = first.aval, second.aval
    if not isinstance(before, core.ShapedArray) or not isinstance(after, core.ShapedArray):
        return False
    is_plain = not avals.is_tagged(before.sharding) and not avals.is_tagged(after.sharding)
    return is_plain and (before.shape, before.dtype) == (after.shape, after.dtype)
