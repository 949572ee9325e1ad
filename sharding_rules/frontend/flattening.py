"""Reduces arrays in their own shape, where a program flattens them first, as `vdot` does.

A flat array can be sharded only on its source's first dim, so flattening moves data. An op that
reduces all of it to a scalar has no need of that.
"""

from typing import Any

from sharding_rules import avals, registry
from sharding_rules.private import core


def unflattened(jaxpr: core.Jaxpr) -> list[core.JaxprEqn]:
    """The equations of `jaxpr`, rewritten so; the same list if there is no such op."""
    sources: dict[core.Var, Any] = {}
    eqns, bypassed = [], set[core.Var]()
    for eqn in jaxpr.eqns:
        facts = registry.facts_of(eqn.primitive)
        if facts.reshapes and eqn.params["dimensions"] is None:
            (source, *_), (result,) = avals.of_equation(eqn)
            if result.ndim == 1 < source.ndim and not avals.is_tagged(source.sharding):
                sources[eqn.outvars[0]] = eqn.invars[0]
        elif facts.on_all_dims and _gives_plain_scalar(eqn):
            flat = [x for x in eqn.invars if isinstance(x, core.Var) and x in sources]
            shapes = {sources[x].aval.shape for x in flat}
            if len(flat) == len(eqn.invars) and len(shapes) == 1:
                params = facts.on_all_dims(tuple(range(len(shapes.pop()))))
                eqn = eqn.replace([sources[x] for x in flat], params={**eqn.params, **params})
                bypassed.update(flat)
        eqns.append(eqn)
    if not bypassed:
        return jaxpr.eqns
    atoms = (*jaxpr.outvars, *(atom for eqn in eqns for atom in eqn.invars))
    unused = bypassed - {atom for atom in atoms if isinstance(atom, core.Var)}
    return [eqn for eqn in eqns if unused.isdisjoint(eqn.outvars)]


def _gives_plain_scalar(eqn: core.JaxprEqn) -> bool:
    """A partial sum, or a stated order of summing, is tied to how the flat array is sharded."""
    operands, (result,) = avals.of_equation(eqn)
    is_tagged = any(avals.is_tagged(aval.sharding) for aval in (*operands, result))
    return not result.ndim and not is_tagged and eqn.params.get("reduction_order") is None
