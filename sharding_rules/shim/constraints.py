"""`with_sharding_constraint` moves the data on Explicit axes, as it does on Auto axes."""

from collections.abc import Callable
from typing import Any

import jax
from jax._src import api_util, core
from jax.sharding import NamedSharding, PartitionSpec

from sharding_rules import settings
from sharding_rules.planning.layout import to_partition_spec, to_spec
from sharding_rules.shim import avals
from sharding_rules.shim.moves import Why

Fn = Callable[..., Any]


def constrain(stock: Fn, x: Any, shardings: Any) -> Any:
    leaves, structure = jax.tree.flatten(x)
    try:
        wanted = [_named(s) for s in api_util.flatten_axes("shardings", structure, shardings)]
    except ValueError:  # stock JAX reports the structure
        return stock(x, shardings)
    if not any(wanted):
        return stock(x, shardings)
    given = api_util.flatten_axes("shardings", structure, shardings)
    return structure.unflatten(
        _constrain_leaf(stock, leaf, sharding) if sharding else stock(leaf, original)
        for leaf, sharding, original in zip(leaves, wanted, given, strict=True)
    )


def _named(sharding: Any) -> NamedSharding | None:
    """`sharding` on its mesh, if that has Explicit axes."""
    if (
        isinstance(sharding, PartitionSpec)
        and (mesh := jax.sharding.get_abstract_mesh()).explicit_axes
    ):
        sharding = NamedSharding(mesh, sharding)
    if isinstance(sharding, NamedSharding) and sharding.mesh.explicit_axes:
        return None if sharding.spec.unreduced or sharding.spec.reduced else sharding
    return None


def _constrain_leaf(stock: Fn, x: Any, sharding: NamedSharding) -> Any:
    aval, mesh = core.typeof(x), sharding.mesh
    if len(sharding.spec) > aval.ndim or not (
        aval.sharding.mesh.empty or avals.explicit_mesh([aval])
    ):
        return stock(x, sharding)
    free = [entry is PartitionSpec.UNCONSTRAINED for entry in sharding.spec] + [False] * aval.ndim
    named = to_spec(
        (None if free[d] else entry for d, entry in enumerate(sharding.spec)), aval.ndim
    )
    taken, held, spec = set(sum(named, ())), avals.spec_of(aval), []
    for dim, size in enumerate(aval.shape):
        axes = [a for a in held[dim] if a not in taken] if free[dim] else named[dim]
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
    if not mesh.auto_axes:
        return x
    auto = to_partition_spec(tuple(tuple(a for a in axes if a in mesh.auto_axes) for axes in named))
    entries = (PartitionSpec.UNCONSTRAINED if free[d] else entry for d, entry in enumerate(auto))
    return stock(x, sharding.update(spec=PartitionSpec(*entries)))
