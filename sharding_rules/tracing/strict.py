"""Applies strict mode to each op as it is traced."""

from collections.abc import Sequence

from sharding_rules import avals, registry, settings
from sharding_rules.diagnostics import policy
from sharding_rules.inference import op_types
from sharding_rules.private import Aval, Params, core


def check(primitive: core.Primitive, types: Sequence[Aval], params: Params) -> None:
    """In strict mode, raises if an op would reshard an operand and has no `out_sharding`."""
    if settings.current().mode != "strict" or op_types.needs_no_rule(primitive):
        return
    if avals.requested(params) or not op_types.mesh_of(types, params):
        return
    if registry.rule_of(primitive) or op_types.is_refused(primitive, types, params):
        results = op_types.typed(primitive, types, params).results
        if strategy := op_types.strategy_of(primitive, types, results, params):
            policy.forbid_moves(primitive.name, strategy, types)
