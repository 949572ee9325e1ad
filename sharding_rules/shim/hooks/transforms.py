"""An op has the same type under `jvp` and `vmap` as it has alone."""

import contextvars
from collections.abc import Callable, Sequence
from typing import Any

import jax

from sharding_rules import avals, private, registry, settings
from sharding_rules.inference import op_types
from sharding_rules.private import Aval, Param, Tree, Value, batching, core
from sharding_rules.tracing import reshards, strict
from sharding_rules.tracing.reshards import Why

Bind = Callable[[core.Primitive, Any, Sequence[Any], Sequence[Any], dict[str, Param]], Any]

will_move_tangents = contextvars.ContextVar("will_move_tangents", default=False)
"""Whether the op that is being differentiated will have its results resharded to their types."""


def _expected(
    primitive: core.Primitive, types: Sequence[Aval], params: dict[str, Param]
) -> op_types.Typed | None:
    """The op's types without the transform; None if the transform's rule has the last word."""
    if not registry.rule_of(primitive) or not op_types.mesh_of(types, params):
        return None
    try:
        return op_types.typed(primitive, types, params)
    except private.REFUSALS + private.COLLECTIVE_ERRORS:  # the transform's rule raises it again
        return None


def differentiated(
    stock: Bind,
    primitive: core.Primitive,
    trace: core.Trace,
    args: Sequence[Value],
    types: Sequence[Aval],
    params: dict[str, Param],
) -> Any:
    """A derivative rule may compute by other ops, and so arrive at other shardings."""
    expected = _expected(primitive, types, params)
    token = will_move_tangents.set(expected is not None)
    try:
        results = stock(primitive, trace, args, types, params)
    finally:
        will_move_tangents.reset(token)
    if expected is None:
        return results

    def is_off(result: Tree, like: core.ShapedArray) -> bool:
        parts = [result, result.tangent] if belongs(result, trace) else [result]
        return any(
            isinstance(x, core.Tracer | jax.Array)
            and avals.differ_in_sharding(core.typeof(x), like)
            for x in parts
        )

    return _retyped(primitive, trace, results, expected, is_off)


def batched(
    stock: Bind,
    primitive: core.Primitive,
    trace: batching.BatchTrace,
    args: Sequence[Value],
    types: Sequence[Aval],
    params: dict[str, Param],
) -> Any:
    """A batching rule sees the mapped dim, but no axis may move onto it or off it."""
    mapped = any(belongs(x, trace) and x.batch_dim is not None for x in args)
    hidden = tuple(trace.axis_data.explicit_mesh_axis or ())
    if hidden and jax.config.jax_enable_checks and registry.facts_of(primitive).control:
        # The body's values give up the mapped axes, and JAX would hold them to their old types.
        with jax.enable_checks(False):
            return stock(primitive, trace, args, types, params)
    if not mapped or not registry.rule_of(primitive):
        return stock(primitive, trace, args, types, params)
    with core.set_current_trace(trace):
        if hidden:
            if not registry.facts_of(primitive).only_moves:
                args = [reshards.drop_axes(x, hidden, Why.VMAP) for x in args]
            types = [core.typeof(x) for x in args]
            params = avals.not_requesting(params, hidden)
        if (expected := _expected(primitive, types, params)) is None:
            return stock(primitive, trace, args, types, params)
        if expected.chosen:
            strict.check(primitive, types, params)
            specs = zip(args, expected.chosen.inner_operands, strict=True)
            args = [reshards.to(x, inner.spec, Why.OPERAND) for x, inner in specs]
            types = [core.typeof(x) for x in args]
    try:
        results = stock(primitive, trace, args, types, params)
    except (NotImplementedError, IndexError):  # a conv's rule takes only some out_shardings
        if not avals.requested(params):
            raise
        results = stock(primitive, trace, args, types, avals.unrequested(params))

    def is_off(result: Tree, like: core.ShapedArray) -> bool:
        off = avals.differ_in_sharding(core.typeof(result), like)
        if (
            belongs(result, trace)
            and result.batch_dim is not None
            and (full := avals.type_of(result.val))
        ):
            off |= avals.spec_of(full)[result.batch_dim] != hidden
        # An `out_sharding` stands even where stock's batching rule arrives at another type.
        is_ours = expected.chosen is not None or avals.requested(params) is not None
        return off and (is_ours or not _stock_batches(primitive, trace, args, params))

    return _retyped(primitive, trace, results, expected, is_off)


def _stock_batches(
    primitive: core.Primitive,
    trace: batching.BatchTrace,
    args: Sequence[Value],
    params: dict[str, Param],
) -> bool:
    """Whether stock JAX accepts the mapped op, in which case its type stands."""
    values, dims = zip(*map(trace.to_batch_info, args), strict=True)
    rule = batching.fancy_primitive_batchers[primitive]
    data = trace.axis_data
    with settings.mode("off"), core.set_current_trace(trace.parent_trace):
        with core.remove_explicit_mesh_axis_names(data.explicit_mesh_axis):
            try:
                jax.eval_shape(lambda: rule(data, values, dims, **params)[0])
            except private.REFUSALS:
                return False
    return True


def _retyped(
    primitive: core.Primitive,
    trace: core.Trace,
    results: Tree,
    expected: op_types.Typed,
    is_off: Callable[..., bool],
) -> Tree:
    """The results, each resharded to its expected type if it `is_off`."""
    if registry.facts_of(primitive).only_moves:  # it would be resharded without end
        return results
    given = list(results) if primitive.multiple_results else [results]
    for index, like in enumerate(expected.results):
        if is_off(given[index], like):
            with core.set_current_trace(trace):
                given[index] = reshards.move(given[index], like.sharding.spec, Why.RESULT)
    return given if primitive.multiple_results else given[0]


def belongs(x: Value, trace: Any) -> bool:
    """Whether `x` is a tracer of that `jvp` or `vmap`."""
    return isinstance(x, core.Tracer) and getattr(x._trace, "tag", None) is trace.tag
