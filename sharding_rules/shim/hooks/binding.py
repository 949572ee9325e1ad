"""`Primitive`: every op is typed and bound through two of its attributes."""

import functools
import sys
from collections.abc import Sequence
from typing import Any

import jax
from jax.sharding import NamedSharding

from sharding_rules import avals, private, registry, settings
from sharding_rules.diagnostics import policy
from sharding_rules.inference import foreign_primitives, op_types
from sharding_rules.private import (
    Aval,
    Fn,
    Param,
    Tree,
    Value,
    ad,
    batching,
    core,
    pe,
)
from sharding_rules.shim.hooks import control_flow, transforms
from sharding_rules.shim.hooks.batching import REDUCERS, reduce_mapped_dims
from sharding_rules.shim.hooks.transforms import Bind
from sharding_rules.tracing import pins, reshards, roll, shardable_call, strict, unreduced
from sharding_rules.tracing.reshards import Why

_ever_refused: set[str] = set()
"""The names of the primitives that we have typed. Only their ops need a second look."""


class AbstractEval:
    """Replaces `Primitive.abstract_eval` on the class, and so for every primitive.

    Stock's rule runs first. If it refuses for the sake of sharding, the planner types the op.
    """

    def __init__(self, original: object) -> None:
        self._original = original

    def __get__(self, primitive: core.Primitive, owner: type) -> Any:
        if primitive is None:
            return self._original
        stock = private.stock_abstract_eval(primitive)
        return functools.partial(_evaluate, primitive, stock) if settings.is_active() else stock

    def __set__(self, primitive: core.Primitive, rule: Any) -> None:
        vars(primitive)["abstract_eval"] = rule


def _evaluate(primitive: core.Primitive, stock: Fn, /, *operands: Value, **params: Param) -> Value:
    results: Tree
    if not registry.overrides_stock(primitive):
        try:
            results, effects = stock(*operands, **params)
        except Exception:  # a typing rule may refuse with any class of error
            if op_types.needs_no_rule(primitive) or not op_types.mesh_of(operands, params):
                raise
        else:
            if (entry := registry.lookup(primitive)) and not entry.facts.is_kernel:
                return results, effects
            listed = results if primitive.multiple_results else [results]
            if not entry:
                listed = foreign_primitives.retyped(primitive, operands, listed, params)
            elif op_types.mesh_of(operands, params):
                listed = op_types.typed(primitive, operands, params).results
            return (listed if primitive.multiple_results else listed[0]), effects
    elif not op_types.mesh_of(operands, params):
        return stock(*operands, **params)
    results, effects, _ = op_types.typed(primitive, operands, params)
    _ever_refused.add(primitive.name)
    return (results if primitive.multiple_results else results[0]), effects


def _as_jaxs_ops(
    primitive: core.Primitive, args: Sequence[Value], params: dict[str, Param]
) -> Tree:
    """Binds a primitive of ours as its definition, under an interpreter such as `jet` that has no
    rule for it. Returns None under any other.
    """
    if type(primitive) is not registry.OwnPrimitive or type(core.trace_ctx.trace) in _TRACES:
        return None
    return reshards.match(primitive.definition(*args, **params), core.typeof(args[0]), Why.RESULT)


def _unless_kept(
    primitive: core.Primitive, args: Sequence[Value], params: dict[str, Param]
) -> Tree:
    """Binds the body of a described call, unless the present trace can keep it as one op."""
    if primitive is not shardable_call.described_p:
        return None
    trace = core.trace_ctx.trace
    is_kept = type(trace) in (core.EvalTrace, pe.DynamicJaxprTrace, batching.BatchTrace)
    if type(trace) in (ad.JVPTrace, ad.LinearizeTrace):
        is_kept = params["described"].is_light or not any(
            transforms.belongs(x, trace) for x in args
        )
    elif type(trace) is pe.JaxprTrace:  # a result that is known must not wait for the others
        unknown = [isinstance(x, pe.JaxprTracer) and not x.is_known() for x in args]
        is_kept = not any(unknown) or all(
            pe.partial_eval_jaxpr_nounits(params["jaxpr"], unknown, False)[2]
        )
    return None if is_kept else shardable_call.described_p.definition(*args, **params)


_TRACES = (
    *(core.EvalTrace, pe.DynamicJaxprTrace, pe.JaxprTrace),
    *(ad.JVPTrace, ad.LinearizeTrace, batching.BatchTrace),
)

_REBINDERS: dict[str, Fn] = {
    **dict.fromkeys(["scan", "while", "cond"], control_flow.settle),
    **dict.fromkeys(REDUCERS, reduce_mapped_dims),
    **dict.fromkeys([roll.roll_p.name, pins.uneven_pin_p.name], _as_jaxs_ops),
    shardable_call.described_p.name: _unless_kept,
}
"""By a primitive's name, what may bind other ops in its place. Each gives None if it does not."""


def around(stock: Bind) -> Bind:
    """Wraps `Primitive.bind_with_trace`, to repair an op's `out_sharding` and to check its moves.

    An eager op comes here again from inside its own jit.
    """
    handlers: dict[type, Bind] = {
        pe.DynamicJaxprTrace: stock,
        pe.JaxprTrace: stock,
        ad.JVPTrace: functools.partial(transforms.differentiated, stock),
        ad.LinearizeTrace: functools.partial(transforms.differentiated, stock),
        batching.BatchTrace: functools.partial(transforms.batched, stock),
    }

    def bind_with_trace(
        primitive: core.Primitive,
        trace: core.Trace,
        args: Sequence[Value],
        types: Sequence[Aval],
        params: dict[str, Param],
        /,
    ) -> Tree:
        if private.STACKS_PARTIAL_SUMS and unreduced.is_involved(types, params):
            with core.set_current_trace(trace):
                if settings.is_active() and op_types.is_refused(primitive, types, params):
                    return unreduced.bind(primitive, args, params)
        if primitive.name in _REBINDERS and settings.is_active():
            with core.set_current_trace(trace):
                if (results := _REBINDERS[primitive.name](primitive, args, params)) is not None:
                    return results
        handler = handlers.get(type(trace))
        if handler is None or not settings.is_active():
            return stock(primitive, trace, args, types, params)
        if "dst_sharding" in params and handler is stock:
            args, types = _on_mesh_of_partial_sum(primitive, trace, args, types, params)
        try:
            results = handler(primitive, trace, args, types, params)
        except ValueError:
            if (repaired := _with_unit_dims_whole(primitive, types, params)) is None:
                raise
            results = handler(primitive, trace, args, types, params := repaired)
        if handler is stock:
            if primitive.name in _ever_refused and op_types.is_refused(primitive, types, params):
                first = results[0] if primitive.multiple_results else results
                private.check_on_entry(first, primitive, _require_plugin)
                if not registry.lookup(primitive):
                    policy.report_missing_rule(primitive)
            strict.check(primitive, types, params)
        if avals.requested(params) and pins.is_stated_by_user(sys._getframe(1)):
            # An op with a tagged operand runs as it is typed anyway, and so does its transpose.
            if not any(avals.is_tagged(getattr(aval, "sharding", None)) for aval in types):
                with core.set_current_trace(trace):
                    results = jax.tree.map(pins.mark, results)
        return results

    return bind_with_trace


def _on_mesh_of_partial_sum(
    reshard: core.Primitive,
    trace: core.Trace,
    args: Sequence[Value],
    types: Sequence[Aval],
    params: dict[str, Param],
) -> tuple[Sequence[Any], Sequence[Any]]:
    """The operand of a reshard that makes a partial sum, first brought onto the Explicit mesh.

    From Auto axes, as in the gradient of `auto_axes`, XLA would count it once on each device.
    """
    target = params["dst_sharding"]
    if not avals.is_tagged(target) or not target.spec.unreduced or avals.explicit_mesh(types):
        return args, types
    whole = target.update(spec=jax.P(*target.spec.partitions))
    with core.set_current_trace(trace):
        moved = reshard.bind(*args, **{**params, "dst_sharding": whole})
    return [moved], [core.typeof(moved)]


def _require_plugin() -> None:
    """Stock's lowering assumes the types that it accepts, and may get ours wrong."""
    if not settings.is_active():
        raise RuntimeError(
            "This program was traced with sharding_rules on, and has ops that stock JAX refuses, "
            "so it must be lowered with sharding_rules on too. Once compiled or exported, it needs "
            "no plugin."
        )


def _with_unit_dims_whole(
    primitive: core.Primitive, types: Sequence[Aval], params: dict[str, Param]
) -> dict[str, Param] | None:
    """`params` without the axes that `out_sharding` names for dims of size 1, if it names any."""
    name = avals.requested(params)
    if (
        name is None
        or not isinstance(sharding := params[name], NamedSharding)
        or not sharding.mesh.explicit_axes
    ):
        return None
    try:
        if registry.facts_of(primitive).only_moves:
            shape = types[0].shape
        else:
            shape = op_types.unsharded_types(primitive, types, params, sharding.mesh.abstract_mesh)[
                0
            ][0].shape
    except private.REFUSALS:  # the caller raises the first error
        return None
    repaired = avals.fit_unit_dims(sharding, shape)
    return None if repaired is sharding else {**params, name: repaired}
