"""Refusals that `jax.numpy` and `jax.nn` raise before any primitive is bound."""

import contextlib
import contextvars
import operator
from collections.abc import Iterator, Sequence
from typing import Any

import jax
import numpy as np
from jax import lax
from jax.sharding import AbstractMesh, NamedSharding, PartitionSpec

from sharding_rules import avals, private, settings, staging
from sharding_rules.avals import to_spec
from sharding_rules.diagnostics import policy
from sharding_rules.inference import op_types
from sharding_rules.private import Fn, Param, Tree, Value, core
from sharding_rules.rules.elementwise import pointwise
from sharding_rules.shim.hooks import autodiff, rows
from sharding_rules.tracing import pins, reshards
from sharding_rules.tracing.reshards import Why
from sharding_rules.tracing.roll import roll_p

_is_a_guess = contextvars.ContextVar("is_a_guess", default=False)


def broadcast_shardings(stock: Fn, *types: core.ShapedArray) -> Any:
    """Hooks `broadcast_shardings`, which refuses arrays that disagree. We give their sum's."""
    try:
        return stock(*types)
    except private.REFUSALS:
        if not (mesh := avals.explicit_mesh(types)):
            raise
    return joint_sharding(types, mesh)


def joint_sharding(types: Sequence[core.ShapedArray], mesh: AbstractMesh) -> NamedSharding:
    """The sharding that the sum of such arrays would have."""
    result = core.ShapedArray(lax.broadcast_shapes(*(t.shape for t in types)), types[0].dtype)
    strategy = op_types.strategy_under(pointwise, "broadcast", types, [result], {}, mesh)
    policy.forbid_moves("broadcast", strategy, types)
    return NamedSharding(mesh, avals.to_partition_spec(strategy.results[0].spec))


def broadcast_to(stock: Fn, arr: Value, shape: Sequence[int], sharding: Param = None) -> Value:
    """Hooks `broadcast_to`, which refuses an array sharded unlike the target. We move it."""
    if sharding is None or (aval := avals.type_of(arr)) is None or aval.ndim > len(shape):
        return stock(arr, shape, sharding)
    sharding = avals.fit_unit_dims(sharding, shape)
    try:
        return stock(arr, shape, sharding)
    except ValueError:
        lead = len(shape) - aval.ndim
        if any(
            size not in (1, wanted) for size, wanted in zip(aval.shape, shape[lead:], strict=True)
        ):
            raise
    if _is_a_guess.get():
        return stock(arr, shape, None)
    with jax.named_scope(Why.BROADCAST.scope):
        return lax.broadcast_in_dim(arr, shape, range(lead, len(shape)), out_sharding=sharding)


@contextlib.contextmanager
def guessing() -> Iterator[None]:
    """`.at[]` broadcasts the update to a guessed sharding, which is not worth a move."""
    token = _is_a_guess.set(True)
    try:
        yield
    finally:
        _is_a_guess.reset(token)


def indexed_update(stock: Fn, *args: Tree, **kwargs: Param) -> Value:
    """Hooks `_scatter_update`, where stock serves an `out_sharding` by making the axes Auto.

    XLA is then wrong in places, and may count an `unreduced` operand once on each device. We keep
    the op on the Explicit axes.
    """
    call = rows.bound(stock, args, kwargs)
    sharding = call.arguments["out_sharding"]
    if not _is_explicit(sharding) or (
        sharding.spec.unreduced and not private.is_sum(sharding.spec)
    ):
        return stock(*args, **kwargs)
    call.arguments["out_sharding"] = None
    if sharding.spec.unreduced:
        call.arguments["x"] = jax.reshard(call.arguments["x"], sharding)
    return _as_stated(lambda: stock(*call.args, **call.kwargs), sharding)


def indexed_read(stock: Fn, *args: Tree, out_sharding: Param = None, **kwargs: Param) -> Value:
    """Hooks `rewriting_take`, as `indexed_update` does a write."""
    if not _is_explicit(out_sharding) or avals.is_tagged(out_sharding):
        return stock(*args, out_sharding=out_sharding, **kwargs)
    return _as_stated(lambda: stock(*args, **kwargs), out_sharding)


def _is_explicit(sharding: Param) -> bool:
    return isinstance(sharding, NamedSharding) and bool(sharding.mesh.explicit_axes)


def _as_stated(compute: Fn, sharding: NamedSharding | PartitionSpec) -> Value:
    """The result of a function that is given an `out_sharding`, and so may move data."""
    with autodiff.never_strict():
        return pins.mark(jax.reshard(compute(), sharding))


def is_sharded(stock: Fn, arr: Value) -> bool:
    """Hooks `NDIndexer.is_sharded`, by which eager indexing takes a gather where a trace takes a
    slice, and so gets another type. We have it take the slice.
    """
    return stock(arr) and avals.type_of(arr) is None


def index_to_gather(stock: Fn, indexer: Any, *, x_sharding: Param, **kwargs: Param) -> Any:
    """Hooks `_index_to_gather`, which guesses the indexed part's sharding. We drop a bad guess."""
    indices = [aval for aval in map(avals.type_of, jax.tree.leaves(indexer)) if aval]
    mesh = indices[0].sharding.mesh if indices else x_sharding.mesh
    if not mesh.explicit_axes:
        return stock(indexer, x_sharding=x_sharding, **kwargs)
    try:
        found = stock(indexer, x_sharding=x_sharding, **kwargs)
    except private.REFUSALS:  # an axis twice, or on no mesh; any other error comes again
        whole = NamedSharding(mesh, PartitionSpec(*[None] * len(x_sharding.spec)))
        return stock(indexer, x_sharding=whole, **kwargs)._replace(slice_sharding=None)
    try:
        core.ShapedArray(tuple(found.slice_shape), np.float32, sharding=found.slice_sharding)
    except ValueError:
        return found._replace(slice_sharding=None)
    return found


def roll(stock: Fn, a: Value, shift: Param, axis: Param = None) -> Value:
    """Hooks `jnp.roll`, which in stock joins two slices. On a sharded dim we bind one op."""
    aval = avals.type_of(a)
    if aval is None or not any(avals.spec_of(aval)):
        return stock(a, shift, axis)
    if axis is None:
        with settings.mode("off"), contextlib.suppress(*private.REFUSALS):  # stock's type stands
            (aval,) = staging.jaxpr_of(lambda x: stock(x, shift, None), a).out_avals
        return reshards.match(roll(stock, a.ravel(), shift, 0).reshape(a.shape), aval, Why.RESULT)
    dims = [
        np.lib.array_utils.normalize_axis_index(operator.index(d), aval.ndim)
        for d in np.ravel(axis)
    ]
    if not any(avals.spec_of(aval)[dim] for dim in dims):
        return stock(a, shift, axis)
    if not aval.size:
        return a
    if any(isinstance(x, core.Tracer) for x in jax.tree.leaves(shift)) or np.ndim(shift) > 1:
        return reshards.match(stock(reshards.clear_dims(a, dims), shift, axis), aval, Why.WHOLE)
    for dim, step in zip(*np.broadcast_arrays(dims, shift), strict=True):
        a = roll_p.bind(a, shift=int(step), axis=int(dim))
    return a


def repeat(stock: Fn, a: Value, repeats: Param, axis: Param = None, **kwargs: Param) -> Value:
    """Hooks `jnp.repeat`, which refuses a sharded dim and leaves any other to Auto axes.

    We trace its plain ops, so that they are scheduled. Where stock has a type, that stands.
    """
    if (aval := avals.type_of(a)) is None:
        return stock(a, repeats, axis, **kwargs)
    if (stated := kwargs.pop("out_sharding", None)) is not None:
        return _as_stated(lambda: repeat(stock, a, repeats, axis, **kwargs), stated)
    a, axis = (a.ravel(), 0) if axis is None else (a, axis)
    result = private.repeat(repeats, a, axis=axis, **kwargs)
    spec = avals.spec_of(core.typeof(a))
    return reshards.to(result, spec, Why.RESULT) if aval.ndim and not spec[axis] else result


def cumulative(
    stock: Fn, name: str, reduction: Fn, a: Value, axis: Param, *args: Tree, **kwargs: Param
) -> Any:
    """Hooks `_cumulative_reduction`, which refuses a sharded array with no axis. We flatten it."""
    if axis is None and (aval := avals.type_of(a)) and any(avals.spec_of(aval)):
        a = a.ravel()
        axis = 0
    return stock(name, reduction, a, axis, *args, **kwargs)


def host_value(stock: Fn, array: jax.Array) -> np.ndarray:
    """Hooks `Array._value`, where jax 0.10 cannot assemble an empty array from its shards."""
    if array.size or array.is_deleted() or avals.type_of(array) is None:
        return stock(array)
    return np.empty(array.shape, array.dtype)


def one_hot(stock: Fn, x: Value, *args: Tree, **kwargs: Param) -> Value:
    """Hooks `_one_hot`, which wants indices sharded as `out_sharding` says. We move them."""
    sharding: Param = kwargs.get("out_sharding")
    axis = kwargs["axis"]
    is_dim = isinstance(axis, int) and -x.ndim - 1 <= axis <= x.ndim
    if is_dim and _is_explicit(sharding):
        spec = list(to_spec(sharding.spec.partitions, x.ndim + 1))
        del spec[axis]
        x = reshards.to(
            reshards.onto_mesh(x, sharding.mesh) if any(spec) else x, tuple(spec), Why.BROADCAST
        )
    return stock(x, *args, **kwargs)
