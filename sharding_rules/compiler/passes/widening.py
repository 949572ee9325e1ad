"""A value that is converted to a wider dtype and then moved is moved first.

`jnp.fft.fft` makes a real signal complex before the all-to-all, and mixed precision makes a
bf16 weight f32 before the gather. This pass gives the converted value the sharding that its
users move it to, so that the narrower bytes travel.
"""

import collections

from sharding_rules import registry
from sharding_rules.compiler import avals
from sharding_rules.compiler.passes import rewriting
from sharding_rules.planning.layout import Spec
from sharding_rules.shim.private import core, util


def moved_first(jaxpr: core.Jaxpr) -> core.Jaxpr:
    """`jaxpr` with the same ops in the same order, and the same inputs and outputs."""
    return _moved_first(jaxpr) or jaxpr


@util.weakref_lru_cache
def _moved_first(jaxpr: core.Jaxpr) -> core.Jaxpr | None:
    """None if nothing changes, since a cached result must not keep its key alive."""
    widened = {eqn.outvars[0] for eqn in jaxpr.eqns if _widens(eqn)}
    widened -= {atom for atom in jaxpr.outvars if isinstance(atom, core.Var)}
    wanted: dict[core.Var, set[Spec | None]] = collections.defaultdict(set)
    for eqn in jaxpr.eqns if widened else ():
        for index, atom in enumerate(eqn.invars):
            if isinstance(atom, core.Var) and atom in widened:
                plan = rewriting.free_plan_of(eqn)
                is_moved = plan and index in plan.moved_operands
                wanted[atom].add(plan.operands[index] if plan and is_moved else None)
    agreed = {var: specs.pop() for var, specs in wanted.items() if len(specs) == 1}
    fresh = rewriting.fresh_variables(list(agreed), list(agreed.values()))
    return rewriting.renamed(jaxpr, fresh) if fresh else None


def _widens(eqn: core.JaxprEqn) -> bool:
    if not registry.facts_of(eqn.primitive).converts or not rewriting.free_plan_of(eqn):
        return False
    (before,), (after,) = avals.of_equation(eqn)
    return after.dtype.itemsize > before.dtype.itemsize
