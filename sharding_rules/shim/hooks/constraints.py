"""`with_sharding_constraint` moves the data on Explicit axes, as it does on Auto axes."""

from typing import Any

import jax
from jax.sharding import AbstractMesh, Mesh, NamedSharding, PartitionSpec

from sharding_rules import avals, settings
from sharding_rules.avals import to_partition_spec, to_spec
from sharding_rules.ir.mesh import without
from sharding_rules.private import Fn, Param, Tree, Value, api_util, core
from sharding_rules.tracing import pins
from sharding_rules.tracing.reshards import Why


def constrain(stock: Fn, x: Value, shardings: Param) -> Tree:
    """Hooks `with_sharding_constraint`, which in stock only asserts a sharding on Explicit axes."""
    leaves, structure = jax.tree.flatten(x)
    try:
        given = api_util.flatten_axes("shardings", structure, shardings)
    except ValueError:  # stock JAX reports the structure
        return stock(x, shardings)
    if not any(meshes := list(map(_explicit_mesh, given))):
        return stock(x, shardings)
    return jax.tree.unflatten(
        structure,
        [
            _constrain_leaf(stock, leaf, sharding, mesh) if mesh else stock(leaf, sharding)
            for leaf, sharding, mesh in zip(leaves, given, meshes, strict=True)
        ],
    )


def allow_unconstrained(stock: Fn, mesh: Mesh | AbstractMesh, spec: PartitionSpec) -> None:
    """Hooks `_check_mesh_resource_axis`, by which stock refuses a `NamedSharding` that has
    `UNCONSTRAINED` and no Auto axis. A constraint can now use one, so we check only its axes.
    """
    if mesh.explicit_axes and PartitionSpec.UNCONSTRAINED in spec.partitions:
        named = [entry for entry in spec.partitions if entry is not PartitionSpec.UNCONSTRAINED]
        spec = PartitionSpec(*named)
    stock(mesh, spec)


def _explicit_mesh(sharding: Param) -> Any:
    """The mesh that `sharding` is on, if that has Explicit axes."""
    if isinstance(sharding, NamedSharding):
        mesh = sharding.mesh
        spec = sharding.spec
    elif isinstance(sharding, PartitionSpec):
        mesh = jax.sharding.get_abstract_mesh()
        spec = sharding
    else:
        return None
    return mesh if mesh.explicit_axes and not (spec.unreduced or spec.reduced) else None


def _constrain_leaf(stock: Fn, x: Value, sharding: Param, mesh: AbstractMesh) -> Value:
    aval = core.typeof(x)
    entries = list(sharding.spec if isinstance(sharding, NamedSharding) else sharding)
    free = {dim for dim, entry in enumerate(entries) if entry is PartitionSpec.UNCONSTRAINED}
    named = to_spec(
        (None if dim in free else entry for dim, entry in enumerate(entries)), aval.ndim
    )
    taken = sum(named, ())
    is_valid = len(named) == aval.ndim and len(set(taken) & set(mesh.axis_names)) == len(taken)
    if not is_valid or not (aval.sharding.mesh.empty or avals.explicit_mesh([aval])):
        return stock(x, sharding)
    if mesh.auto_axes and not set(taken) & set(mesh.explicit_axes):
        return stock(x, sharding)  # it speaks of the Auto axes alone, as stock JAX allows
    held = avals.spec_of(aval)
    spec = []
    if not any(held) and jax.sharding.get_abstract_mesh().empty:
        # With no mesh set, this alone tells jit which devices the array is on.
        x = stock(x, sharding.update(spec=PartitionSpec()))
    for dim, size in enumerate(aval.shape):
        axes = [axis for axis in held[dim] if axis not in taken] if dim in free else named[dim]
        explicit = tuple(axis for axis in axes if axis in mesh.explicit_axes)
        # Auto axes may shard unevenly. A type cannot, so it keeps the axes that divide.
        while size % avals.grid_of(mesh.abstract_mesh).count(explicit):
            explicit = explicit[:-1]
        spec.append(explicit)
    if tuple(spec) != held:
        if settings.current().mode == "strict":
            with jax.sharding.use_abstract_mesh(mesh.abstract_mesh):
                return stock(x, sharding)
        with jax.named_scope(Why.CONSTRAINT.scope):
            x = jax.reshard(x, NamedSharding(mesh, to_partition_spec(tuple(spec))))
    asked = without(named, set(taken) - set(mesh.explicit_axes))
    pinned = tuple(spec[dim] if dim in free else axes for dim, axes in enumerate(asked))
    x = pins.mark(x) if pinned == tuple(spec) else pins.mark_uneven(x, pinned)
    if not mesh.auto_axes:
        return x
    if not isinstance(x, core.Tracer) and not free:
        return jax.device_put(x, sharding)  # eagerly, stock would apply the Auto axes alone
    auto = to_partition_spec(without(named, mesh.explicit_axes))
    rest = PartitionSpec(
        *(PartitionSpec.UNCONSTRAINED if d in free else e for d, e in enumerate(auto))
    )
    return stock(x, sharding.update(spec=rest) if isinstance(sharding, NamedSharding) else rest)
