"""The plan of one op, on request and without running it."""

from typing import Any

import jax
from jax.sharding import AbstractMesh

from sharding_rules.compiler import avals, inference
from sharding_rules.diagnostics.policy import short
from sharding_rules.planning.plan import Plan
from sharding_rules.shim import private
from sharding_rules.shim.private import core

_NONE_BY_DEFAULT = {
    *avals.OUT_SHARDING_PARAMS,
    *("accuracy", "dimensions", "out_dtype", "precision", "preferred_element_type", "strides"),
}


def infer(primitive: core.Primitive, *operand_types: Any, **params: Any) -> Plan:
    """The plan for one op. It needs no devices, and the plugin need not be enabled.

    Args:
        primitive: Such as `jax.lax.conv_general_dilated_p`.
        *operand_types: Arrays, or `jax.ShapeDtypeStruct`s sharded on a mesh of any size.
        **params: The primitive's parameters, as a jaxpr shows them. Those that are None by
            default, such as `precision` and `out_sharding`, can be left out.
    """
    if not isinstance(primitive, core.Primitive):
        raise TypeError(
            f"infer takes a JAX primitive, such as jax.lax.sort_p, but got {primitive!r}."
        )
    operands = [core.shaped_abstractify(x) for x in operand_types]
    defaults = dict.fromkeys(sorted(_NONE_BY_DEFAULT & private.required_parameters(primitive)))
    params = {**defaults, **{name: _hashable(value) for name, value in params.items()}}
    if (mesh := avals.explicit_mesh(operands) or inference.mesh_of(operands, params)) is None:
        raise ValueError(
            "infer needs operands of static shape on one mesh with Explicit axes, but got "
            f"{', '.join(map(short, operands)) or 'none'}."
        )
    with jax.sharding.use_abstract_mesh(AbstractMesh((), ())), jax.sharding.use_abstract_mesh(mesh):
        results = inference.typed(primitive, operands, params).results
        if impossible := [r for r in results if min(r.shape, default=0) < 0]:
            raise ValueError(
                f"{primitive.name} with these parameters gives {short(impossible[0])}, "
                "which has a negative size."
            )
        plan = inference.planned(primitive, operands, results, params)
    if plan is None:
        raise ValueError(
            f"{primitive.name} has no plan: it has no rule, or stock JAX alone handles these types."
        )
    return plan


def _hashable(value: Any) -> Any:
    return tuple(map(_hashable, value)) if type(value) in (list, tuple) else value
