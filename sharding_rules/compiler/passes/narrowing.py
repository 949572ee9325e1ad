"""A value whose users all want the same part of it is computed only in part.

A dropout mask is typed as replicated, but each device uses only its own shard. This pass
gives such values the sharding that their users slice them to, and so on backwards, wherever
that moves no more bytes. It also turns an all-reduce that is sliced into a reduce-scatter.
"""

import itertools
from collections.abc import Sequence
from typing import Any

from sharding_rules import registry
from sharding_rules.compiler import avals, inference
from sharding_rules.compiler.passes import rewriting
from sharding_rules.planning import routes
from sharding_rules.planning.layout import Spec, is_prefix
from sharding_rules.planning.plan import Plan
from sharding_rules.shim.private import config, core, util

Wishes = tuple[Spec | None, ...]
"""For each of some values, the finer sharding that would do; None if it must stay as it is."""


def narrowed(jaxpr: core.Jaxpr) -> core.Jaxpr:
    """`jaxpr` with the same ops in the same order, and the same inputs and outputs."""
    return _narrowed(jaxpr, (None,) * len(jaxpr.outvars), False) or jaxpr


@util.weakref_lru_cache
def _narrowed(jaxpr: core.Jaxpr, wishes: Wishes, inputs_too: bool) -> core.Jaxpr | None:
    """None if nothing changes, since a cached result must not keep its key alive."""
    wanted: dict[core.Var, Spec | None] = {}

    def want(atoms: Sequence[Any], specs: Wishes) -> None:
        for atom, spec in zip(atoms, specs, strict=True):
            if isinstance(atom, core.Var):
                wanted[atom] = _shared(atom.aval, wanted.get(atom, spec), spec)

    want(jaxpr.outvars, wishes)
    fresh: dict[core.Var, core.Var] = {}
    calls: dict[int, dict[str, Any]] = {}
    for index, eqn in reversed(list(enumerate(jaxpr.eqns))):
        asked = tuple(map(wanted.get, eqn.outvars))
        results: Wishes = (None,) * len(eqn.outvars)
        operands: Wishes = (None,) * len(eqn.invars)
        if (call := rewriting.free_call_of(eqn)) is None:
            results, operands = _narrowed_op(eqn, asked) or (results, operands)
        elif not call.is_loop and (body := _narrowed(call.body, asked, True)):
            results = _changes(call.body.outvars, body.outvars)
            operands = _changes(call.body.invars, body.invars)
            calls[index] = call.params_with(body)
        want(eqn.invars, operands)
        fresh |= rewriting.fresh_variables(eqn.outvars, results)
    if inputs_too:
        fresh |= rewriting.fresh_variables(jaxpr.invars, tuple(map(wanted.get, jaxpr.invars)))
    return rewriting.renamed(jaxpr, fresh, calls) if fresh or calls else None


def _narrowed_op(eqn: core.JaxprEqn, wishes: Wishes) -> tuple[Wishes, Wishes] | None:
    """The wishes that an op grants, and its own wishes; None if there are none of either."""
    operands, results = avals.of_equation(eqn)
    facts = registry.facts_of(eqn.primitive)
    if facts.by_position and not operands:
        return wishes, (None,) * len(operands)
    if facts.broadcasts and not any(x.shape for x in operands):
        return None  # XLA never writes out a constant in order to slice it
    if eqn.effects or (plan := rewriting.plan_of(eqn)) is None:
        return None
    with eqn.ctx.manager:
        if plan.problem.rule.combine == "compiler":
            drawn = (
                registry.facts_of(eqn.primitive).by_position and config.threefry_partitionable.value
            )
            return (wishes, (None,) * len(operands)) if drawn else None
        if any(wishes):
            finer = [
                r if w is None else avals.with_spec(r, r.sharding.mesh, w)
                for r, w in zip(results, wishes, strict=True)
            ]
            partial = inference.planned(eqn.primitive, operands, finer, rewriting.unstated(eqn))
            if partial and partial.traffic <= plan.traffic:
                return wishes, _sliced(partial)
    return (None,) * len(results), _sliced(plan)


def _changes(old: Sequence[Any], new: Sequence[Any]) -> Wishes:
    return tuple(None if a is b else avals.spec_of(b.aval) for a, b in zip(old, new, strict=True))


def _sliced(plan: Plan) -> Wishes:
    """Each operand's sharding after the slices that start its route."""
    wishes: list[Spec | None] = []
    for route in plan.operand_routes:
        slices = list(itertools.takewhile(lambda step: step.kind == routes.SLICE, route))
        wishes.append(slices[-1].after if slices else None)
    return tuple(wishes)


def _shared(aval: Any, first: Spec | None, second: Spec | None) -> Spec | None:
    """The finest sharding from which both can be sliced, if it is finer than that of `aval`."""
    if first is None or second is None or aval.sharding.mesh.empty:
        return None
    shared = tuple(
        max((a[:count] for count in range(len(a) + 1) if is_prefix(a[:count], b)), key=len)
        for a, b in zip(first, second, strict=True)
    )
    own = tuple(map(avals.grid_of(aval.sharding.mesh).splitting, avals.spec_of(aval)))
    return shared if shared != own and all(map(is_prefix, own, shared)) else None
