"""Pallas calls on Explicit axes, and cuDNN's attention where there is no cuDNN."""

import dataclasses
import functools
from collections.abc import Sequence

import jax
from jax.sharding import AxisType

from sharding_rules import avals, private, settings
from sharding_rules.inference import op_types
from sharding_rules.private import Aval, Fn, Param, Tree, Value, core
from sharding_rules.shim.hooks import rows
from sharding_rules.tracing import replicas

_ANY_CUDNN = 10**6


def grid_mapping(stock: Fn, *args: Param, **kwargs: Param) -> Tree:
    """Hooks Pallas's `get_grid_mapping`, where stock gives a block its array's sharding.

    We type the blocks as they will be in the `shard_map` that runs the kernel.
    """
    call = rows.bound(stock, args, kwargs)
    types: Sequence[Aval] = [*call.arguments["in_avals"], *call.arguments["out_avals"]]
    if not (mesh := op_types.mesh_of(types, {})):
        return stock(*args, **kwargs)
    manual = mesh.update_axis_types(dict.fromkeys(mesh.axis_names, AxisType.Manual))
    with jax.sharding.use_abstract_mesh(manual):
        for name in ("in_avals", "out_avals"):
            call.arguments[name] = [
                avals.with_spec(x, manual, jax.P()) for x in call.arguments[name]
            ]
        return stock(*call.args, **call.kwargs)


def trace_kernel(
    stock: Fn, fn: Fn, info: Param, mapping: Param, *args: Param, **kwargs: Param
) -> Tree:
    """Hooks `_trace_kernel_to_jaxpr`, to trace a kernel under the mesh that its blocks are on."""
    arrays = (each.array_aval for each in mapping.block_mappings)
    meshes = (x.sharding.mesh for x in arrays if type(x) is core.ShapedArray)
    own = next((mesh for mesh in meshes if mesh.are_all_axes_manual), None)
    with jax.sharding.use_abstract_mesh(own or jax.sharding.get_abstract_mesh()):
        return stock(fn, info, mapping, *args, **kwargs)


def batch(
    stock: Fn, data: Param, args: Sequence[Value], dims: Sequence[Param], **params: Param
) -> Tree:
    """Hooks a Pallas call's batching rule, where stock wraps a sharded `vmap` in a `shard_map`.

    We let the mapped dim be an axis of the grid like any other. If it has prefetched scalars of its
    own, JAX loops over it instead, and then each device loops over its part.
    """
    axes = data.explicit_mesh_axis
    mapping = params["grid_mapping"]
    if not axes or not op_types.mesh_of(list(map(core.typeof, args)), {}):
        return stock(data, args, dims, **params)
    data = dataclasses.replace(data, _ema=None)
    if all(dim is None for dim in dims[: len(args) - mapping.num_inputs]):
        return stock(data, args, dims, **params)
    mesh = avals.explicit_mesh(map(core.typeof, args))
    assert mesh
    inner = mesh.update_axis_types(dict.fromkeys(axes, AxisType.Manual))
    results = tuple(avals.with_spec(x, inner, jax.P()) for x in params["out_avals"])
    call = private.module("pallas.pallas_call").pallas_call_p.bind
    mapped = jax.vmap(functools.partial(call, **{**params, "out_avals": results}), tuple(dims))
    specs = tuple(jax.P() if dim is None else jax.P(*[None] * dim, axes) for dim in dims)
    with core.remove_explicit_mesh_axis_names(axes), jax.sharding.use_abstract_mesh(mesh):
        values = replicas.shard_map(
            mapped, args, in_specs=specs, out_specs=jax.P(axes), axis_names=set(axes)
        )
    return values, (0,) * len(values)


def cudnn_version(stock: Fn) -> int:
    """Hooks `check_cudnn_version`, which raises without cuDNN. A plan needs none."""
    return _ANY_CUDNN if _plans_without_gpu() else stock()


def capability(stock: Fn, *args: Param, **kwargs: Param) -> bool:
    """Hooks `check_compute_capability`. A plan that is made without a GPU is for a recent one."""
    return _plans_without_gpu() or stock(*args, **kwargs)


def _plans_without_gpu() -> bool:
    return settings.current().only_plans and jax.default_backend() != "gpu"
