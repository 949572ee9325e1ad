"""What a function or a kernel computes, as far as its jaxpr tells."""

from sharding_rules import avals, private, registry
from sharding_rules.private import ClosedJaxpr, core


def of_jaxpr(jaxpr: ClosedJaxpr) -> float:
    """Returns its arithmetic, with at least one operation for each element that an op gives."""
    return sum(map(_of_equation, private.opened(jaxpr).eqns))


def _of_equation(eqn: core.JaxprEqn) -> float:
    (operands, results), facts = avals.of_equation(eqn), registry.facts_of(eqn.primitive)
    if facts.flops:
        return facts.flops(*operands, results=results, **eqn.params)
    if not registry.rule_of(eqn.primitive) and (bodies := private.bodies(eqn)):
        trips = length if isinstance(length := eqn.params.get("length"), int) else 1
        return trips * (max if facts.control == "cond" else sum)(map(of_jaxpr, bodies))
    return max((getattr(result, "size", 0) for result in results), default=0)
