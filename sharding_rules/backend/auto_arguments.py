"""Prepares the arguments that are sharded on Auto axes in ways that XLA mishandles.

Their types do not show those axes, so this is the one place that knows of them.
"""

from collections.abc import Callable, Sequence

import jax
import jax.numpy as jnp
from jax.sharding import AbstractMesh, NamedSharding

from sharding_rules import avals, private, settings, staging
from sharding_rules.avals import to_partition_spec, to_spec
from sharding_rules.ir.mesh import Axes, without
from sharding_rules.kernels import platform
from sharding_rules.private import Aval, ClosedJaxpr, Param, core


def prepared(
    jaxpr: ClosedJaxpr, shardings: Sequence[Param], platforms: Sequence[str]
) -> ClosedJaxpr:
    """`jaxpr`, with ops in front for the arguments that need them; the same object if none does."""
    body = private.opened(jaxpr)
    inputs = list(body.invars)
    eqns = list[core.JaxprEqn]()
    for index, (var, sharding) in enumerate(zip(body.invars, shardings, strict=False)):
        mesh = avals.explicit_mesh([var.aval])
        if not mesh or not mesh.auto_axes or not isinstance(sharding, NamedSharding):
            continue
        with platform.lowering_for(platforms):
            fn = _preparation(var.aval, sharding.spec, mesh)
        if fn:
            with jax.sharding.use_abstract_mesh(mesh), settings.mode("off"):
                with staging.x64_for([var.aval]):
                    added = private.opened(staging.jaxpr_of(fn, var.aval))
            inputs[index] = added.invars[0]
            eqns += [*added.eqns[:-1], added.eqns[-1].replace(outvars=[var])]
    if not eqns:
        return jaxpr
    body = body.replace(invars=inputs, eqns=[*eqns, *body.eqns], debug_info=body.debug_info)
    return private.closed_like(jaxpr, body)


def _preparation(
    aval: Aval, given: jax.P, mesh: AbstractMesh
) -> Callable[[jax.Array], jax.Array] | None:
    """What to apply to an argument that is sharded as `given` says, if anything."""
    spec = to_spec(given.partitions, aval.ndim)
    auto = without(spec, mesh.explicit_axes)
    if any(auto) and platform.mishandles(aval.dtype):
        # It is gathered in a wider dtype, and the ops on it then keep it whole on the Auto axes.
        wide = jnp.float32 if jnp.issubdtype(aval.dtype, jnp.floating) else jnp.int8
        widen = jax.shard_map(lambda x: x.astype(wide), in_specs=given, out_specs=given)
        return lambda x: widen(x).astype(aval.dtype)
    if any(_is_out_of_order(axes, mesh) for axes in spec):
        # A constraint puts the Auto axes after the Explicit ones, by one permute.
        return lambda x: jax.lax.with_sharding_constraint(x, to_partition_spec(auto))
    return None


def _is_out_of_order(axes: Axes, mesh: AbstractMesh) -> bool:
    """Whether an Auto axis comes before an Explicit one, and neither size divides the other.

    XLA aborts when it moves such an axis to another dim.
    """
    return any(
        mesh.shape[first] % mesh.shape[second] and mesh.shape[second] % mesh.shape[first]
        for place, first in enumerate(axes)
        for second in axes[place + 1 :]
        if first in mesh.auto_axes and second in mesh.explicit_axes
    )
