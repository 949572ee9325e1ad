"""Converts between JAX's types and `PartitionSpec`s, and our own data."""

import functools
import math
from collections.abc import Iterable, Sequence
from typing import Any

import jax
import numpy as np
from jax.sharding import AbstractMesh, Mesh, NamedSharding

from sharding_rules import private
from sharding_rules.ir.mesh import Grid, Spec, without
from sharding_rules.ir.sharding import Sharding
from sharding_rules.ir.variant import Tensor
from sharding_rules.private import Aval, Param, Params, Value, core

ARRAYS = jax.Array | np.ndarray | np.generic | jax.ShapeDtypeStruct | jax.Ref
"""The leaves of a function's arguments that get a sharding."""

OUT_SHARDING_PARAMS = ("out_sharding", "sharding", "dst_sharding")
"""The parameters by which the caller of a primitive states its result's sharding."""


def explicit_mesh(avals: Iterable[Aval]) -> AbstractMesh | None:
    """The mesh with Explicit axes that these types share, or None if they are stock's affair."""
    found = None
    for aval in avals:
        if type(aval) is not core.ShapedArray:
            return None
        mesh = aval.sharding.mesh
        if mesh.empty:
            continue
        if not mesh.explicit_axes or (found is not None and mesh != found) or not _is_plain(aval):
            return None
        found = mesh
    return found  # type: ignore[return-value]


def _is_plain(aval: core.ShapedArray) -> bool:
    spec = aval.sharding.spec
    manual = aval.mat
    if manual.unreduced or manual.reduced or (spec.unreduced and not private.is_sum(spec)):
        return False
    # An extended dtype that is not a key has no size, and only JAX knows its parts.
    return hasattr(aval.dtype, "itemsize") and core.is_constant_shape(aval.shape)


@functools.lru_cache(maxsize=64)
def grid_of(mesh: Mesh | AbstractMesh) -> Grid:
    """Returns the sizes of a mesh's Explicit axes."""
    return Grid({axis: mesh.shape[axis] for axis in mesh.explicit_axes})


def to_spec(partitions: Iterable[str | tuple[str, ...] | None], rank: int) -> Spec:
    """Returns a `PartitionSpec`'s entries as `rank` tuples of axes."""
    spec = tuple(() if p is None else p if isinstance(p, tuple) else (p,) for p in partitions)
    return spec + ((),) * (rank - len(spec))


def to_partition_spec(spec: Spec) -> jax.P:
    """Returns `spec` as a user would write it."""
    return jax.P(*(axes[0] if len(axes) == 1 else axes or None for axes in spec))


def spec_of(aval: core.ShapedArray) -> Spec:
    """Returns the axes on each dim of a type."""
    return to_spec(aval.sharding.spec.partitions, aval.ndim)


def shard_count(aval: core.ShapedArray, dim: int) -> int:
    """Returns how many shards a dim is in, by its type."""
    sizes = aval.sharding.mesh.shape
    return math.prod(sizes[axis] for axis in spec_of(aval)[dim]) if aval.shape[dim] else 1


def tensor_of(aval: core.ShapedArray) -> Tensor:
    """Returns a type's shape, element size and sharding."""
    sharding = Sharding(spec_of(aval), tuple(sorted(aval.sharding.spec.unreduced)))
    return Tensor(tuple(map(int, aval.shape)), aval.dtype.itemsize, sharding)


def short(aval: core.AbstractValue) -> str:
    """Returns a type as a jaxpr shows it, such as "f32[8@x,16]"."""
    return aval.str_short(short_dtypes=True)


def is_tagged(sharding: Param) -> bool:
    """Whether a sharding says `reduced` or `unreduced` of some axis."""
    return isinstance(sharding, NamedSharding) and bool(
        sharding.spec.reduced | sharding.spec.unreduced
    )


def is_sharded(aval: core.ShapedArray) -> bool:
    """Whether a type has an axis on some dim, or a tag."""
    return any(spec_of(aval)) or is_tagged(aval.sharding)


def tagged(spec: Spec, reduced: Iterable[str] = (), unreduced: Iterable[str] = ()) -> jax.P:
    """`spec` with those of the tags whose axes shard no dim of it."""
    used = set(sum(spec, ()))
    unreduced = set(unreduced) - used
    return jax.P(
        *to_partition_spec(spec), unreduced=unreduced, reduced=set(reduced) - used - unreduced
    )


def respecified(aval: core.ShapedArray, spec: Spec) -> jax.P:
    """`spec` with the tags that `aval` has, as far as they still can hold."""
    return tagged(spec, aval.sharding.spec.reduced, aval.sharding.spec.unreduced)


def with_spec(aval: core.ShapedArray, mesh: AbstractMesh, spec: Spec | jax.P) -> core.ShapedArray:
    """`aval` with another sharding. It keeps its tags unless `spec` is a `PartitionSpec`."""
    spec = spec if isinstance(spec, jax.P) else respecified(aval, spec)
    return aval.update(sharding=NamedSharding(mesh, spec))


def of_equation(eqn: core.JaxprEqn) -> tuple[list[Aval], list[Aval]]:
    """The types of an op's operands and results."""
    return [var.aval for var in eqn.invars], [var.aval for var in eqn.outvars]


def type_of(x: Value) -> core.ShapedArray | None:
    """The type of `x`, if it is an array on Explicit axes."""
    if not isinstance(x, jax.Array):
        return None
    aval = core.typeof(x)
    return aval if explicit_mesh([aval]) else None


def differ_in_sharding(a: Value, b: Any) -> bool:
    """Whether two types have one shape and one Explicit mesh, but not one spec."""
    if (
        type(a) is not core.ShapedArray
        or type(b) is not core.ShapedArray
        or a.sharding == b.sharding
    ):
        return False
    return a.sharding.mesh == b.sharding.mesh and bool(explicit_mesh([a, b])) and a.shape == b.shape


def requested(params: Params) -> str | None:
    """The name of the parameter that states the result's sharding, if one does."""
    return next((name for name in OUT_SHARDING_PARAMS if params.get(name) is not None), None)


def unrequested(params: Params) -> dict[str, Param]:
    return {name: None if name in OUT_SHARDING_PARAMS else value for name, value in params.items()}


def not_requesting(params: dict[str, Param], axes: Iterable[str]) -> dict[str, Param]:
    """`params` with `axes` taken out of the sharding that they request."""
    if (name := requested(params)) is None or not isinstance(
        sharding := params[name], NamedSharding
    ):
        return params
    spec = to_spec(sharding.spec.partitions, 0)
    if (rest := without(spec, axes)) == spec:
        return params
    return {
        **params,
        name: sharding.update(spec=sharding.spec.update(partitions=to_partition_spec(rest))),
    }


def hidden_axes() -> frozenset[Any]:
    """The Explicit axes on the dims that enclosing `vmap`s map over."""
    return core.get_axis_env().explicit_mesh_axis_names


def fit_unit_dims(sharding: NamedSharding, shape: Sequence[int]) -> NamedSharding:
    """`sharding` with the dims of size 1 left whole; the same object if they already fit."""
    spec = to_spec(sharding.spec.partitions, len(shape))
    sizes = sharding.mesh.shape
    if len(spec) != len(shape):
        return sharding
    fitted = tuple(
        () if size == 1 and any(sizes[axis] > 1 for axis in axes) else axes
        for size, axes in zip(shape, spec, strict=True)
    )
    return (
        sharding
        if fitted == spec
        else sharding.update(spec=sharding.spec.update(partitions=to_partition_spec(fitted)))
    )
