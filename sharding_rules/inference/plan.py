"""The plan of one op, on request and without running it."""

import dataclasses
from typing import Any

import jax
from jax.sharding import AbstractMesh

from sharding_rules import avals, private
from sharding_rules.avals import short
from sharding_rules.inference import op_types, reasons
from sharding_rules.ir.strategy import Strategy
from sharding_rules.private import Aval, Param, core

_NONE_BY_DEFAULT = {
    *avals.OUT_SHARDING_PARAMS,
    *("accuracy", "dimensions", "out_dtype", "precision", "preferred_element_type", "strides"),
}


@dataclasses.dataclass(frozen=True, repr=False)
class Plan:
    """How one op runs between the shardings in its types."""

    strategy: Strategy

    @property
    def operand_specs(self) -> tuple[jax.P, ...]:
        """The operands' shardings while the op is computed."""
        return tuple(avals.to_partition_spec(inner.spec) for inner in self.strategy.inner_operands)

    @property
    def result_specs(self) -> tuple[jax.P, ...]:
        """The shardings in the results' types."""
        return tuple(avals.to_partition_spec(given.spec) for given in self.strategy.results)

    @property
    def bytes(self) -> int:
        """What one device receives, with collectives costed as ring algorithms."""
        return round(self.strategy.traffic)

    @property
    def method(self) -> str:
        """The kernels and collectives, such as "halo + all-reduce"; "forward" if none."""
        return reasons.method(self.strategy)

    @property
    def reason(self) -> str:
        """Why the op moves what it moves, in a sentence."""
        return reasons.reason(self.strategy)

    def __repr__(self) -> str:
        return (
            f"Plan(operand_specs={self.operand_specs}, result_specs={self.result_specs}, "
            f"method={self.method!r}, bytes={self.bytes}, reason={self.reason!r})"
        )


def infer(primitive: core.Primitive, *operand_types: Aval, **params: Param) -> Plan:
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
    if (mesh := avals.explicit_mesh(operands) or op_types.mesh_of(operands, params)) is None:
        raise ValueError(
            "infer needs operands of static shape on one mesh with Explicit axes, but got "
            f"{', '.join(map(short, operands)) or 'none'}."
        )
    with jax.sharding.use_abstract_mesh(AbstractMesh((), ())), jax.sharding.use_abstract_mesh(mesh):
        results = op_types.typed(primitive, operands, params).results
        if impossible := [r for r in results if min(r.shape, default=0) < 0]:
            raise ValueError(
                f"{primitive.name} with these parameters gives {short(impossible[0])}, "
                "which has a negative size."
            )
        plan = op_types.strategy_of(primitive, operands, results, params)
    if plan is None:
        raise ValueError(
            f"{primitive.name} has no plan: it has no rule, or stock JAX alone handles these types."
        )
    return Plan(plan)


def _hashable(value: Any) -> Any:
    return tuple(map(_hashable, value)) if type(value) in (list, tuple) else value
