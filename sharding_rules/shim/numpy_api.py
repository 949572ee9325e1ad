"""Refusals that `jax.numpy` and `jax.nn` raise before any primitive is bound."""

import contextvars
import operator
from collections.abc import Sequence
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np
from jax import lax
from jax._src import core
from jax._src.numpy import lax_numpy
from jax.sharding import NamedSharding, PartitionSpec

from sharding_rules.planning.layout import to_spec
from sharding_rules.rules.elementwise import pointwise
from sharding_rules.shim import avals, binding, inference, moves, policy, primitives
from sharding_rules.shim.moves import Why
from sharding_rules.shim.patching import Fn

_is_a_guess = contextvars.ContextVar("is_a_guess", default=False)


def broadcast_shardings(stock: Fn, *types: core.ShapedArray) -> Any:
    try:
        return stock(*types)
    except Exception:
        if not (mesh := avals.explicit_mesh(types)):
            raise
    return joint_sharding(types, mesh)


def joint_sharding(types: Sequence[core.ShapedArray], mesh: Any) -> NamedSharding:
    """The sharding that the sum of such arrays would have."""
    result = core.ShapedArray(lax.broadcast_shapes(*(t.shape for t in types)), types[0].dtype)
    plan = inference.plan_with(pointwise, "broadcast", types, [result], {}, mesh)
    policy.review("broadcast", plan, types)
    return NamedSharding(mesh, plan.result_specs[0])


def broadcast_to(stock: Fn, arr: Any, shape: Sequence[int], sharding: Any = None) -> Any:
    if sharding is None or (aval := avals.type_of(arr)) is None or aval.ndim > len(shape):
        return stock(arr, shape, sharding)
    sharding = binding.fit_unit_dims(sharding, shape)
    try:
        return stock(arr, shape, sharding)
    except ValueError:
        lead = len(shape) - aval.ndim
        if sharding.spec.unreduced or sharding.spec.reduced:
            raise
        if any(
            size not in (1, wanted) for size, wanted in zip(aval.shape, shape[lead:], strict=True)
        ):
            raise
    if _is_a_guess.get():
        return stock(arr, shape, None)
    with jax.named_scope(Why.BROADCAST.scope):
        return lax.broadcast_in_dim(arr, shape, range(lead, len(shape)), out_sharding=sharding)


def indexed_update(stock: Fn, *args: Any, **kwargs: Any) -> Any:
    """`.at[]` broadcasts the update to a guessed sharding, which is not worth a move."""
    token = _is_a_guess.set(True)
    try:
        return stock(*args, **kwargs)
    finally:
        _is_a_guess.reset(token)


def is_sharded(stock: Fn, arr: Any) -> bool:
    """Eager indexing would take a gather where a trace takes a slice, and get another type."""
    return stock(arr) and avals.type_of(arr) is None


def index_to_gather(stock: Fn, indexer: Any, *, x_sharding: Any, **kwargs: Any) -> Any:
    """Stock guesses the sharding of the indexed part; the guess may not be a valid one."""
    indices = [aval for aval in map(avals.type_of, jax.tree.leaves(indexer)) if aval]
    mesh = indices[0].sharding.mesh if indices else x_sharding.mesh
    if not mesh.explicit_axes or x_sharding.spec.unreduced:
        return stock(indexer, x_sharding=x_sharding, **kwargs)
    try:
        found = stock(indexer, x_sharding=x_sharding, **kwargs)
    except Exception:  # an axis twice, or on no mesh; any other error comes again
        whole = NamedSharding(mesh, PartitionSpec(*[None] * len(x_sharding.spec)))
        return stock(indexer, x_sharding=whole, **kwargs)._replace(slice_sharding=None)
    try:
        core.ShapedArray(tuple(found.slice_shape), np.float32, sharding=found.slice_sharding)
    except ValueError:
        return found._replace(slice_sharding=None)
    return found


def roll(stock: Fn, a: Any, shift: Any, axis: Any = None) -> Any:
    aval = avals.type_of(a)
    if aval is None or not any(avals.spec_of(aval)):
        return stock(a, shift, axis)
    if axis is None:
        return moves.match(roll(stock, a.ravel(), shift, 0).reshape(a.shape), aval, Why.RESULT)
    dims = [
        np.lib.array_utils.normalize_axis_index(operator.index(d), aval.ndim)
        for d in np.ravel(axis)
    ]
    if not any(avals.spec_of(aval)[dim] for dim in dims):
        return stock(a, shift, axis)
    if not aval.size:
        return a
    if any(isinstance(x, core.Tracer) for x in jax.tree.leaves(shift)) or np.ndim(shift) > 1:
        return moves.match(stock(moves.clear_dims(a, dims), shift, axis), aval, Why.WHOLE)
    for dim, step in zip(*np.broadcast_arrays(dims, shift), strict=True):
        a = primitives.roll_p.bind(a, shift=int(step), axis=int(dim))
    return a


def repeat(stock: Fn, a: Any, repeats: Any, axis: Any = None, **kwargs: Any) -> Any:
    """jax 0.10 wants `out_sharding` where the dim is sharded, or is not named."""
    try:
        return stock(a, repeats, axis, **kwargs)
    except ValueError as error:
        if "out_sharding" not in str(error) or kwargs.pop("out_sharding", None) is not None:
            raise
    a = jnp.asarray(a)
    return lax_numpy._repeat(repeats, a.ravel() if axis is None else a, axis=axis or 0, **kwargs)


def cumulative(
    stock: Fn, name: str, reduction: Fn, a: Any, axis: Any, *args: Any, **kwargs: Any
) -> Any:
    if axis is None and (aval := avals.type_of(a)) and any(avals.spec_of(aval)):
        a, axis = a.ravel(), 0
    return stock(name, reduction, a, axis, *args, **kwargs)


def bincount(stock: Fn, x: Any, weights: Any = None, *args: Any, **kwargs: Any) -> Any:
    return stock(x, moves.match(weights, avals.type_of(x), Why.BROADCAST), *args, **kwargs)


def searchsorted(stock: Fn, table: Any, queries: Any, /, **kwargs: Any) -> Any:
    """Each query may look anywhere in the table."""
    return stock(moves.clear_dims(table, [kwargs.get("dimension", 0)]), queries, **kwargs)


def nonzero(stock: Fn, a: Any, /, **kwargs: Any) -> Any:
    """Where an element lands depends on all those before it."""
    try:
        return stock(a, **kwargs)
    except (ValueError, core.ShardingTypeError):
        if (cleared := moves.clear_dims(a, kwargs.get("axes") or range(np.ndim(a)))) is a:
            raise
    return stock(cleared, **kwargs)


def host_value(stock: Fn, array: jax.Array) -> np.ndarray:
    """jax 0.10 cannot assemble an empty result from its shards."""
    if array.size or array.is_deleted() or avals.type_of(array) is None:
        return stock(array)
    return np.empty(array.shape, array.dtype)


def one_hot(stock: Fn, x: Any, *args: Any, **kwargs: Any) -> Any:
    """Stock wants the indices sharded as `out_sharding` has them."""
    if (sharding := kwargs.get("out_sharding")) is not None and isinstance(
        axis := kwargs["axis"], int
    ):
        spec = list(to_spec(sharding.spec.partitions, x.ndim + 1))
        del spec[axis]
        x = moves.to(
            moves.onto_mesh(x, sharding.mesh) if any(spec) else x, tuple(spec), Why.BROADCAST
        )
    return stock(x, *args, **kwargs)
