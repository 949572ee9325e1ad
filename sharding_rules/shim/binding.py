"""Sees each op as it is bound: repairs its `out_sharding`, and hands it on by kind of trace."""

import functools
from collections.abc import Sequence
from typing import Any

from jax._src import core
from jax._src.interpreters import ad, batching
from jax._src.interpreters import partial_eval as pe
from jax.sharding import NamedSharding

from sharding_rules import settings
from sharding_rules.planning.layout import to_partition_spec, to_spec
from sharding_rules.shim import avals, closure, inference, policy, primitives, review
from sharding_rules.shim.closure import Bind


def around(stock: Bind) -> Bind:
    """Wraps `Primitive.bind_with_trace`. An eager op comes here again from inside its own jit."""
    handlers: dict[type, Bind] = {
        pe.DynamicJaxprTrace: stock,
        pe.JaxprTrace: stock,
        ad.JVPTrace: functools.partial(closure.differentiated, stock),
        ad.LinearizeTrace: functools.partial(closure.differentiated, stock),
        batching.BatchTrace: functools.partial(closure.batched, stock),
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
            review.staged(primitive, types, params)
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
