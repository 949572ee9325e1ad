"""Carries out plans, when an op is lowered and its types are final."""

from collections.abc import Callable
from typing import Any

import jax
from jax._src import core
from jax._src.interpreters import mlir

from sharding_rules.kernels import executor
from sharding_rules.shim import avals, inference


def lower(
    stock: Callable[..., Any],
    primitive: core.Primitive,
    eqn_ctx: Any,
    effects: Any,
    platform_rules: Any,
    default_rule: Any,
    ctx: Any,
    /,
    *args: Any,
    **params: Any,
) -> Any:
    """Lowers an op as its plan's `shard_map`, unless XLA's partitioner does as well."""
    mesh = avals.explicit_mesh([*ctx.avals_in, *ctx.avals_out])
    plan = mesh and inference.planned(primitive, ctx.avals_in, ctx.avals_out, params)
    if not mesh or not plan or executor.is_left_to_compiler(plan):
        return stock(
            primitive, eqn_ctx, effects, platform_rules, default_rule, ctx, *args, **params
        )

    def bind(*blocks: jax.Array, **changes: Any) -> Any:
        return primitive.bind(*blocks, **{**avals.unrequested(params), **changes})

    with jax.sharding.use_abstract_mesh(mesh):
        return tuple(
            mlir.lower_fun(lambda *operands: executor.execute(plan, bind, operands))(ctx, *args)
        )
