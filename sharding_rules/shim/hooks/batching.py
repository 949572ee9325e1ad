"""`vmap` over arguments whose mapped dims are sharded differently."""

import math
from collections.abc import Sequence
from typing import Any

import jax.numpy as jnp
from jax import lax
from jax.sharding import NamedSharding

from sharding_rules import avals, private, registry
from sharding_rules.inference import op_types
from sharding_rules.ir.mesh import Axes, with_dim, without
from sharding_rules.private import Aval, Fn, Param, Tree, Value, core
from sharding_rules.tracing import reshards
from sharding_rules.tracing.reshards import Why


def mapped_axes(stock: Fn, args: list[Value], dims: Sequence[Param]) -> Any:
    """Hooks `_mapped_axis_spec`, where stock refuses mapped dims that are sharded differently.

    Gives every mapped dim the axes of the largest array that has any, editing `args`.
    """
    try:
        return stock(args, dims)
    except ValueError:
        mapped = [
            (a, d)
            for x, d in zip(args, dims, strict=True)
            if isinstance(d, int) and (a := avals.type_of(x))
        ]
        if not (sharded := [(aval, dim) for aval, dim in mapped if avals.spec_of(aval)[dim]]):
            raise
    leader, leading_dim = max(sharded, key=lambda pair: pair[0].size)
    axes = avals.spec_of(leader)[leading_dim]
    for index, dim in enumerate(dims):
        x = reshards.onto_mesh(args[index], leader.sharding.mesh) if isinstance(dim, int) else None
        if aval := avals.type_of(x):
            spec = with_dim(without(avals.spec_of(aval), axes), dim % aval.ndim, axes)
            args[index] = reshards.to(x, spec, Why.VMAP)
    return stock(args, dims)


def check_unmapped(stock: Fn, axes: Axes | None, args: list[Value], dims: Sequence[Param]) -> None:
    """Hooks `_check_ema_unmapped_args`, where stock refuses an argument that is not mapped but
    carries the mapped dim's axes. We gather those from it, editing `args`.

    Stock also refuses one that is no array, such as a string, which one device takes.
    """
    for index, dim in enumerate(dims if axes else ()):
        if dim is None:
            args[index] = reshards.drop_axes(args[index], axes or (), Why.VMAP)
    arrays = [index for index, x in enumerate(args) if core.valid_jaxtype(x)]
    stock(axes, [args[index] for index in arrays], [dims[index] for index in arrays])


def broadcast(stock: Fn, x: Value, sz: Param, axis: int, mesh_axis: Param) -> Value:
    """Hooks `batching.broadcast`. An unmapped value gives up the axes of its new mapped dim."""
    if mesh_axis:
        x = reshards.drop_axes(
            x, (mesh_axis,) if isinstance(mesh_axis, str) else mesh_axis, Why.VMAP
        )
    return stock(x, sz, axis, mesh_axis)


def unmapped_type(stock: Fn, size: Param, dim: Param, axes: Param, aval: core.ShapedArray) -> Aval:
    """Hooks `_unmap_shaped_array`. Takes vmap's axes off the other dims, so none appears twice."""
    if axes and dim is not None and (mesh := op_types.mesh_of([aval], {})):
        aval = avals.with_spec(
            aval, mesh, without(avals.spec_of(aval), (axes,) if isinstance(axes, str) else axes)
        )
    return stock(size, dim, axes, aval)


def device_put(stock: Fn, args: Sequence[Value], dims: Sequence[Param], **params: Param) -> Tree:
    """Hooks the batching rule of `device_put`, which leaves each source without the mapped dim.

    The transpose would put a cotangent there, with its axes on the wrong dims.
    """
    sources = []
    for x, dim, source in zip(args, dims, params["srcs"], strict=True):
        aval = avals.type_of(x)
        if aval and dim is not None and isinstance(source, NamedSharding):
            if source.mesh.abstract_mesh == aval.sharding.mesh:
                source = source.update(spec=aval.sharding.spec)
        sources.append(source)
    return stock(args, dims, **{**params, "srcs": tuple(sources)})


REDUCERS: dict[str, Fn] = {
    "psum": lax.reduce_sum,
    "psum_invariant": lax.reduce_sum,
    "pmax": lax.reduce_max,
    "pmin": lax.reduce_min,
}


def reduce_mapped_dims(primitive: core.Primitive, args: Sequence[Value], params: Param) -> Tree:
    """Binds a collective over a `vmap`'s axis, which by now is a dim, as a plain reduction.

    Stock cannot lower it on Explicit axes. Returns None for a collective over no dim.
    """
    if not registry.facts_of(primitive).collective or not avals.type_of(args[0]):
        return None
    if not (dims := tuple(axis for axis in params["axes"] if isinstance(axis, int))):
        return None
    reduced = REDUCERS[primitive.name](args[0], dims)
    names = tuple(axis for axis in params["axes"] if axis not in dims)
    return primitive.bind(reduced, **{**params, "axes": names}) if names else reduced


def conv(
    stock: Fn, axis_data: Any, operands: Sequence[Value], dims: Sequence[Param], **params: Param
) -> Any:
    """Hooks a conv's batching rule, where stock merges the mapped dim into the batch by a reshape
    that moves the data. We merge them in an order that leaves every shard where it is.
    """
    lhs, rhs = operands
    mapped, rhs_mapped = dims
    numbers = params["dimension_numbers"]
    aval = avals.type_of(lhs)
    if aval is None or mapped is None or rhs_mapped is not None or params["batch_group_count"] > 1:
        return stock(axis_data, operands, dims, **params)
    batch = numbers.lhs_spec[0] + (mapped <= numbers.lhs_spec[0])
    counts = [
        avals.grid_of(aval.sharding.mesh).count(avals.spec_of(aval)[d]) for d in (mapped, batch)
    ]
    if counts[1] == 1 or aval.shape[mapped] == 1 or not aval.size:
        return stock(axis_data, operands, dims, **params)
    lhs = jnp.moveaxis(lhs, (mapped, batch), (0, 1))
    sizes = lhs.shape[:2]
    rest = lhs.shape[2:]
    blocks = [size // count for size, count in zip(sizes, counts, strict=True)]
    lhs = lhs.reshape(counts[0], blocks[0], counts[1], blocks[1], *rest).swapaxes(1, 2)
    lhs = jnp.moveaxis(lhs.reshape(math.prod(sizes), *rest), 0, numbers.lhs_spec[0])
    out = private.conv_general_dilated_p.bind(lhs, rhs, **avals.unrequested(params))
    out = jnp.moveaxis(out, numbers.out_spec[0], 0)
    out = (
        out.reshape(*counts, *blocks, *out.shape[1:]).swapaxes(1, 2).reshape(*sizes, *out.shape[1:])
    )
    return jnp.moveaxis(out, 1, numbers.out_spec[0] + 1), 0
