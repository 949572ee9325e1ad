"""Sees each op as it is bound: reviews its plan, and keeps its type the same under transforms."""

import functools
from collections.abc import Callable, Sequence
from typing import Any

import jax
from jax._src import core
from jax._src.interpreters import ad, batching
from jax._src.interpreters import partial_eval as pe
from jax.sharding import NamedSharding

from sharding_rules import settings
from sharding_rules.planning.layout import to_partition_spec, to_spec
from sharding_rules.shim import avals, inference, moves, policy, primitives
from sharding_rules.shim.moves import Why
from sharding_rules.source import blame

Bind = Callable[[core.Primitive, Any, Sequence[Any], Sequence[Any], dict[str, Any]], Any]


def around(stock: Bind) -> Bind:
    """Wraps `Primitive.bind_with_trace`. An eager op comes here again from inside its own jit."""
    handlers: dict[type, Bind] = {
        pe.DynamicJaxprTrace: stock,
        pe.JaxprTrace: stock,
        ad.JVPTrace: functools.partial(_differentiated, stock),
        ad.LinearizeTrace: functools.partial(_differentiated, stock),
        batching.BatchTrace: functools.partial(_batched, stock),
    }

    def bind_with_trace(
        primitive: core.Primitive,
        trace: Any,
        args: Sequence[Any],
        types: Sequence[Any],
        params: dict[str, Any],
        /,
    ) -> Any:
        handler = handlers.get(type(trace))
        if handler is None or (now := settings.current()).mode == "off":
            return stock(primitive, trace, args, types, params)
        try:
            results = handler(primitive, trace, args, types, params)
        except ValueError:
            if (repaired := _with_unit_dims_whole(primitive, types, params)) is None:
                raise
            results = handler(primitive, trace, args, types, params := repaired)
        if handler is stock and (
            primitive not in primitives.known() or policy.needs_review(types, now)
        ):
            _review_staged(primitive, types, params)
        return results

    return bind_with_trace


def _with_unit_dims_whole(
    primitive: core.Primitive, types: Sequence[Any], params: dict[str, Any]
) -> dict[str, Any] | None:
    """`params` without the axes that `out_sharding` names for dims of size 1, if it names any."""
    name = avals.requested(params)
    if (
        name is None
        or not isinstance(sharding := params[name], NamedSharding)
        or not sharding.mesh.explicit_axes
    ):
        return None
    try:
        if primitive.name == "reshard":
            shape = types[0].shape
        else:
            shape = inference.unsharded_types(
                primitive, types, params, sharding.mesh.abstract_mesh
            )[0][0].shape
    except Exception:  # the caller raises the first error
        return None
    repaired = fit_unit_dims(sharding, shape)
    return None if repaired is sharding else {**params, name: repaired}


def fit_unit_dims(sharding: NamedSharding, shape: Sequence[int]) -> NamedSharding:
    """`sharding` with the dims of size 1 left whole; the same object if they already fit."""
    spec, sizes = to_spec(sharding.spec.partitions, len(shape)), sharding.mesh.shape
    if len(spec) != len(shape):
        return sharding
    fitted = tuple(
        () if size == 1 and any(sizes[axis] > 1 for axis in axes) else axes
        for size, axes in zip(shape, spec, strict=True)
    )
    return sharding if fitted == spec else sharding.update(spec=to_partition_spec(fitted))


def _review_staged(primitive: core.Primitive, types: Sequence[Any], params: dict[str, Any]) -> None:
    if primitives.rule_for(primitive):
        _review(primitive, types, params)
    elif primitive.name == "jit" and settings.current().mode == "resolve":
        _review_cached(params["jaxpr"])
    elif inference.is_refused(primitive, types, params):
        policy.report_missing_rule(primitive)
        _review(primitive, types, params)


def _review_cached(jaxpr: Any) -> None:
    """A function such as `jnp.sort` is traced once, but each calling line gets its warning."""
    for eqn in jaxpr.eqns:
        if blame(policy.frames(eqn.source_info.traceback)).is_own:
            continue
        types = [var.aval for var in eqn.invars]
        if eqn.primitive.name == "jit":
            _review_cached(eqn.params["jaxpr"])
        elif primitives.rule_for(eqn.primitive) and policy.needs_review(types):
            _review(eqn.primitive, types, eqn.params)


def _review(primitive: core.Primitive, types: Sequence[Any], params: dict[str, Any]) -> None:
    """An op that was given its `out_sharding` moves what its caller asked it to."""
    if not avals.requested(params) and inference.mesh_of(types, params):
        results = inference.typed(primitive, types, params).results
        if plan := inference.planned(primitive, types, results, params):
            policy.review(primitive.name, plan, types)


def _expected(
    primitive: core.Primitive, types: Sequence[Any], params: dict[str, Any]
) -> inference.Typed | None:
    """The op's types without the transform; None if the transform's rule has the last word."""
    if not primitives.rule_for(primitive) or not inference.mesh_of(types, params):
        return None
    try:
        return inference.typed(primitive, types, params)
    except Exception:  # the transform's own rule raises it again
        return None


def _differentiated(
    stock: Bind,
    primitive: core.Primitive,
    trace: Any,
    args: Sequence[Any],
    types: Sequence[Any],
    params: dict[str, Any],
) -> Any:
    """A derivative rule may compute by other ops, and so arrive at other shardings."""
    results = stock(primitive, trace, args, types, params)
    if (expected := _expected(primitive, types, params)) is None:
        return results

    def is_off(result: Any, like: core.ShapedArray) -> bool:
        parts = [result, result.tangent] if _belongs(result, trace) else [result]
        return any(
            isinstance(x, core.Tracer | jax.Array)
            and avals.differ_in_sharding(core.typeof(x), like)
            for x in parts
        )

    return _retyped(primitive, trace, results, expected, is_off)


def _batched(
    stock: Bind,
    primitive: core.Primitive,
    trace: Any,
    args: Sequence[Any],
    types: Sequence[Any],
    params: dict[str, Any],
) -> Any:
    """A batching rule sees the mapped dim, but no axis may move onto it or off it."""
    mapped = any(_belongs(x, trace) and x.batch_dim is not None for x in args)
    if not mapped or not primitives.rule_for(primitive):
        return stock(primitive, trace, args, types, params)
    hidden = tuple(trace.axis_data.explicit_mesh_axis or ())
    with core.set_current_trace(trace):
        if hidden:
            if primitive.name != "reshard":
                args = [moves.drop_axes(x, hidden, Why.VMAP) for x in args]
            types, params = [core.typeof(x) for x in args], avals.not_requesting(params, hidden)
        if (expected := _expected(primitive, types, params)) is None:
            return stock(primitive, trace, args, types, params)
        if expected.chosen:
            if policy.needs_review(types):
                _review(primitive, types, params)
            specs = zip(args, expected.chosen.operands, strict=True)
            args = [moves.to(x, spec, Why.OPERAND) for x, spec in specs]
            types = [core.typeof(x) for x in args]
    try:
        results = stock(primitive, trace, args, types, params)
    except NotImplementedError:  # a conv's batching rule takes only some out_shardings
        if not avals.requested(params):
            raise
        results = stock(primitive, trace, args, types, avals.unrequested(params))

    def is_off(result: Any, like: core.ShapedArray) -> bool:
        off = avals.differ_in_sharding(core.typeof(result), like)
        if (
            _belongs(result, trace)
            and result.batch_dim is not None
            and (full := avals.type_of(result.val))
        ):
            off |= avals.spec_of(full)[result.batch_dim] != hidden
        return off and (
            expected.chosen is not None or not _stock_batches(primitive, trace, args, params)
        )

    return _retyped(primitive, trace, results, expected, is_off)


def _stock_batches(
    primitive: core.Primitive, trace: Any, args: Sequence[Any], params: dict[str, Any]
) -> bool:
    """Whether stock JAX accepts the mapped op, in which case its type stands."""
    values, dims = zip(*map(trace.to_batch_info, args), strict=True)
    rule, data = batching.fancy_primitive_batchers[primitive], trace.axis_data
    with settings.mode("off"), core.set_current_trace(trace.parent_trace):
        with core.remove_explicit_mesh_axis_names(data.explicit_mesh_axis):
            try:
                jax.eval_shape(lambda: rule(data, values, dims, **params)[0])
            except Exception:
                return False
    return True


def _retyped(
    primitive: core.Primitive,
    trace: Any,
    results: Any,
    expected: inference.Typed,
    is_off: Callable[..., bool],
) -> Any:
    given = list(results) if primitive.multiple_results else [results]
    for index, like in enumerate(expected.results):
        if is_off(given[index], like):
            with core.set_current_trace(trace):
                given[index] = moves.move(given[index], avals.spec_of(like), Why.RESULT)
    return given if primitive.multiple_results else given[0]


def _belongs(x: Any, trace: Any) -> bool:
    return isinstance(x, core.Tracer) and getattr(x._trace, "tag", None) is trace.tag
