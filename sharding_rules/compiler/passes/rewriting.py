"""What the passes that retype a jaxpr have in common."""

import collections
from collections.abc import Callable, Iterator, Mapping, Sequence
from typing import Any, NamedTuple

from sharding_rules import registry
from sharding_rules.compiler import avals, inference
from sharding_rules.planning.layout import Spec
from sharding_rules.planning.plan import Plan
from sharding_rules.shim import private
from sharding_rules.shim.private import core, sharding_impls

View = Callable[[core.Jaxpr], core.Jaxpr]

_MARK = "retyped_to"
"""JAX caches an op's lowering by its operands' types and its parameters, not its results'."""


class Call(NamedTuple):
    """An op that runs one body, whose inputs and outputs line up with its own."""

    eqn: core.JaxprEqn
    param: str

    @property
    def body(self) -> core.Jaxpr:
        return private.opened(self.eqn.params[self.param])

    @property
    def is_loop(self) -> bool:
        return registry.facts_of(self.eqn.primitive).control == "scan"

    @property
    def runs(self) -> Any:
        return self.eqn.params["length"] if self.is_loop else 1

    @property
    def carries(self) -> range:
        """The inputs that the first outputs come back to."""
        if not self.is_loop:
            return range(0)
        consts, carries = private.scan_counts(self.eqn.params)
        return range(consts, consts + carries)

    def params_with(self, body: core.Jaxpr) -> dict[str, Any]:
        return {
            **self.eqn.params,
            self.param: private.closed_like(self.eqn.params[self.param], body),
        }


def call_of(eqn: core.JaxprEqn) -> Call | None:
    if registry.facts_of(eqn.primitive).control not in ("call", "remat", "scan"):
        return None
    return Call(eqn, "jaxpr" if "jaxpr" in eqn.params else "call_jaxpr")


def free_call_of(eqn: core.JaxprEqn) -> Call | None:
    """A call in which nothing but the body decides the types of the operands and results."""
    if (call := call_of(eqn)) is None or eqn.effects or not isinstance(call.runs, int):
        return None
    shardings = (*eqn.params.get("in_shardings", ()), *eqn.params.get("out_shardings", ()))
    return call if all(isinstance(s, sharding_impls.UnspecifiedValue) for s in shardings) else None


def equations(jaxpr: core.Jaxpr, view: View | None = None) -> Iterator[tuple[core.JaxprEqn, int]]:
    """Each equation, also inside the free calls, with how often it runs."""
    bodies: collections.Counter[core.Jaxpr] = collections.Counter()
    for eqn in (view(jaxpr) if view else jaxpr).eqns:
        yield eqn, 1
        if call := free_call_of(eqn):
            bodies[call.body] += call.runs
    for body, calls in bodies.items():
        yield from ((eqn, calls * runs) for eqn, runs in equations(body, view))


def plan_of(eqn: core.JaxprEqn) -> Plan | None:
    """How an op that has a rule is carried out, whether or not it has been retyped."""
    operands, results = avals.of_equation(eqn)
    if any(avals.is_tagged(getattr(x, "sharding", None)) for x in operands + results):
        return None
    if not registry.rule_of(eqn.primitive) or not avals.explicit_mesh(operands + results):
        return None
    with eqn.ctx.manager:
        return inference.planned(eqn.primitive, operands, results, unmarked(eqn.params))


def free_plan_of(eqn: core.JaxprEqn) -> Plan | None:
    """The plan of an op that can take and give any shardings, at a cost that is known."""
    plan = None if eqn.effects else plan_of(eqn)
    if plan is None or plan.problem.rule.combine == "compiler":
        return None
    # Beside an Auto axis, only XLA knows how the arrays really lie.
    return None if any(x.sharding.mesh.auto_axes for x in avals.of_equation(eqn)[1]) else plan


def fresh_variables(variables: Sequence[Any], specs: Sequence[Spec | None]) -> dict[Any, core.Var]:
    """A new variable for each of `variables` that has a spec."""
    return {
        var: core.Var(avals.with_spec(var.aval, var.aval.sharding.mesh, spec))
        for var, spec in zip(variables, specs, strict=True)
        if spec is not None and not isinstance(var, core.DropVar)
    }


def renamed(
    jaxpr: core.Jaxpr,
    fresh: Mapping[core.Var, core.Var],
    calls: Mapping[int, dict[str, Any]] | None = None,
) -> core.Jaxpr:
    """`jaxpr` on `fresh` variables, with new parameters for the `calls` at some indices."""

    def new(atoms: Sequence[Any]) -> list[Any]:
        return [fresh.get(atom, atom) if isinstance(atom, core.Var) else atom for atom in atoms]

    eqns = [
        eqn.replace(new(eqn.invars), new(eqn.outvars), params=calls[index])
        if calls and index in calls
        else retyped(eqn, new(eqn.invars), new(eqn.outvars))
        for index, eqn in enumerate(jaxpr.eqns)
    ]
    return jaxpr.replace(
        invars=new(jaxpr.invars), outvars=new(jaxpr.outvars), eqns=eqns, debug_info=jaxpr.debug_info
    )


def unstated(eqn: core.JaxprEqn) -> dict[str, Any]:
    """The parameters of an op whose results are to have other shardings than they state."""
    params = unmarked(eqn.params)
    return params if registry.facts_of(eqn.primitive).only_moves else avals.unrequested(params)


def retyped(eqn: core.JaxprEqn, operands: Sequence[Any], results: Sequence[Any]) -> core.JaxprEqn:
    """A single op on other variables, which may be sharded otherwise than its own."""
    same_operands, same_results = (
        all(new.aval is old.aval for new, old in zip(*sides, strict=True))
        for sides in ((operands, eqn.invars), (results, eqn.outvars))
    )
    params = eqn.params if same_results else unstated(eqn)
    if not (same_operands and same_results):
        params = {**params, _MARK: tuple(avals.spec_of(var.aval) for var in results)}
    return eqn.replace(list(operands), list(results), params=params)


def unmarked(params: Mapping[str, Any]) -> dict[str, Any]:
    """The parameters of an op that may have been retyped, as its primitive knows them."""
    return {name: value for name, value in params.items() if name != _MARK}
