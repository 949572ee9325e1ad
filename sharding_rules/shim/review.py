"""Finds the plan of an op that is being traced, and puts it to `policy`."""

from collections.abc import Sequence
from typing import Any

from jax._src import core

from sharding_rules import settings
from sharding_rules.shim import avals, inference, policy, primitives
from sharding_rules.source import blame


def staged(primitive: core.Primitive, types: Sequence[Any], params: dict[str, Any]) -> None:
    """Reviews any primitive that has just been put in a jaxpr."""
    if primitives.rule_for(primitive):
        op(primitive, types, params)
    elif primitive.name == "jit" and settings.current().mode == "resolve":
        _cached(params["jaxpr"])
    elif inference.is_refused(primitive, types, params):
        policy.report_missing_rule(primitive)
        op(primitive, types, params)


def _cached(jaxpr: Any) -> None:
    """A function such as `jnp.sort` is traced once, but each calling line gets its warning."""
    for eqn in jaxpr.eqns:
        if blame(policy.frames(eqn.source_info.traceback)).is_own:
            continue
        types, _ = avals.of_equation(eqn)
        if eqn.primitive.name == "jit":
            _cached(eqn.params["jaxpr"])
        elif primitives.rule_for(eqn.primitive) and policy.needs_review(types):
            op(eqn.primitive, types, eqn.params)


def op(primitive: core.Primitive, types: Sequence[Any], params: dict[str, Any]) -> None:
    """An op that was given its `out_sharding` moves what its caller asked it to."""
    if not avals.requested(params) and inference.mesh_of(types, params):
        results = inference.typed(primitive, types, params).results
        if plan := inference.planned(primitive, types, results, params):
            policy.review(primitive.name, plan, types)
