"""Finds the plan of an op that is being traced, and puts it to `policy`."""

from collections.abc import Sequence
from typing import Any

from sharding_rules import registry, settings
from sharding_rules.compiler import avals, inference
from sharding_rules.diagnostics import policy, source
from sharding_rules.shim import private
from sharding_rules.shim.private import core


def staged(primitive: core.Primitive, types: Sequence[Any], params: dict[str, Any]) -> None:
    """Reviews any primitive that has just been put in a jaxpr."""
    if registry.rule_of(primitive):
        op(primitive, types, params)
    elif registry.facts_of(primitive).control == "call":
        if settings.current().mode == "resolve":
            _cached(params)
    elif inference.is_refused(primitive, types, params):
        policy.report_missing_rule(primitive)
        op(primitive, types, params)


def _cached(params: dict[str, Any]) -> None:
    """A function such as `jnp.sort` is traced once, but each calling line gets its warning."""
    for body in core.jaxprs_in_params(params):
        for eqn in private.opened(body).eqns:
            if source.blame(source.frames(eqn.source_info.traceback)).is_own:
                continue
            types, _ = avals.of_equation(eqn)
            if registry.facts_of(eqn.primitive).control == "call":
                _cached(eqn.params)
            elif registry.rule_of(eqn.primitive) and policy.needs_review(types):
                op(eqn.primitive, types, eqn.params)


def op(primitive: core.Primitive, types: Sequence[Any], params: dict[str, Any]) -> None:
    """An op that was given its `out_sharding` moves what its caller asked it to."""
    if not avals.requested(params) and inference.mesh_of(types, params):
        results = inference.typed(primitive, types, params).results
        if plan := inference.planned(primitive, types, results, params):
            policy.review(primitive.name, plan, types)
