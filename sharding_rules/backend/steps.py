"""The primitive that a scheduled op or a reshard is emitted as, and its lowering."""

import dataclasses
import functools
from collections.abc import Sequence

from jax.extend.mlir.dialects import stablehlo as hlo
from jax.sharding import AbstractMesh

from sharding_rules import keys, private, registry, staging
from sharding_rules.backend import lowering
from sharding_rules.frontend.structure import Constant
from sharding_rules.ir.strategy import Strategy
from sharding_rules.private import Lowered, core, mlir

step_p = registry.OwnPrimitive("scheduled_step")
step_p.multiple_results = True
step_p.def_abstract_eval(lambda *_, types, **params: list(types))
registry.register(
    registry.built_in(step_p.name),
    registry.NoRule("It is an op or a reshard whose shardings the schedule has chosen."),
)


@dataclasses.dataclass(frozen=True)
class Run:
    """Runs an op by a strategy. A reshard needs no op."""

    strategy: Strategy
    primitive: core.Primitive = step_p
    params: keys.Params = keys.Params({})  # noqa: RUF009


@dataclasses.dataclass(frozen=True)
class Wait:
    """Returns its operands, on a CPU only once all have been computed.

    That compiler runs every op as early as it can, so it would gather all the weights at once.
    """


Task = Run | Constant | Wait | None


@functools.cache
def define() -> None:
    """Enters `step_p` in JAX's table of lowerings, where it is inert unless it is emitted."""
    mlir.register_lowering(step_p, _lower)


def _lower(
    ctx: mlir.LoweringRuleContext,
    *args: object,
    task: Task,
    mesh: AbstractMesh,
    types: Sequence[core.ShapedArray],
    holder: core.Jaxpr | None,
) -> Lowered:
    """With no task, it only gives its operand another name and type.

    `holder` is for a constant that JAX hoists, which it looks for in parameters that are jaxprs.
    """
    if isinstance(task, Constant) and holder is not None:
        return [mlir.ir_constant(task.value, const_lowering=ctx.const_lowering, aval=types[0])]
    if isinstance(task, Constant):
        return staging.lowering_rule(lambda: [task.value])(ctx)
    values: Lowered = args
    if isinstance(task, Wait):
        is_cpu = set(private.platforms(ctx)) == {"cpu"}
        values = hlo.OptimizationBarrierOp(args).results if is_cpu else args
    elif task:
        values = lowering.lower(task.strategy, task.primitive, dict(task.params), ctx, args, mesh)
    # A schedule leaves out axes of size 1, but XLA holds the branches of a `cond` to the same ones.
    pairs = zip(values, ctx.avals_out, strict=True)
    return [mlir.lower_with_sharding_in_types(ctx, value, aval) for value, aval in pairs]
