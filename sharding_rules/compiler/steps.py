"""The primitive that a scheduled op or move is emitted as, and its lowering."""

import dataclasses
import functools
from collections.abc import Sequence
from typing import Any

import jax
import jax.numpy as jnp
from jax.sharding import AbstractMesh

from sharding_rules import registry
from sharding_rules.compiler import avals, keys, lowering
from sharding_rules.kernels import blocks, executor, placed
from sharding_rules.planning.layout import Grid, Shape
from sharding_rules.planning.placements import Placement
from sharding_rules.scheduling.candidates import Candidate
from sharding_rules.shim.private import core, mlir

step_p = registry.OwnPrimitive("scheduled_step")
step_p.multiple_results = True
step_p.def_abstract_eval(lambda *_, types, **params: list(types))
registry.register(
    registry.built_in(step_p.name),
    registry.NoRule("It is an op or a move whose placements the schedule has chosen."),
)


@dataclasses.dataclass(frozen=True)
class Transport:
    """Moves a value of this shape between placements."""

    grid: Grid
    shape: Shape
    source: Placement
    target: Placement


@dataclasses.dataclass(frozen=True)
class Compute:
    """Runs an op as `candidate` says."""

    primitive: core.Primitive
    params: keys.Params
    candidate: Candidate


@dataclasses.dataclass(frozen=True, eq=False)
class Constant:
    """Gives a constant of a call that has been opened."""

    value: Any


Task = Transport | Compute | Constant | None


@functools.cache
def define() -> None:
    """Enters `step_p` in JAX's table of lowerings, where it is inert unless it is emitted."""
    mlir.register_lowering(step_p, _lower)


def _lower(
    ctx: mlir.LoweringRuleContext,
    *args: Any,
    task: Task,
    mesh: AbstractMesh,
    types: Sequence[core.ShapedArray],
    holder: core.Jaxpr | None,
) -> Sequence[Any]:
    """With no task, it only gives its operand another name and type.

    `holder` is for a constant that JAX hoists, which it looks for in parameters that are jaxprs.
    """
    if task is None:
        return _stated(ctx, args)
    if isinstance(task, Constant) and holder is not None:
        return [mlir.ir_constant(task.value, const_lowering=ctx.const_lowering, aval=types[0])]
    if isinstance(task, Constant):
        return mlir.lower_fun(lambda: [task.value])(ctx)
    # Offsets count rows of the values themselves, of which uneven shards may store only a few.
    # A small value may also lie in the frame of a far larger one that it is joined to.
    if isinstance(task, Transport):
        program, ends = _transport(task), (task.source, task.target)
        offsets = blocks.index_type(*task.shape, *(p.farthest(task.grid) for p in ends))
    else:
        assert task.candidate.plan
        program, offsets = _compute(task, mesh, types), executor.index_type(task.candidate.plan)
    is_wide = offsets == jnp.int64
    return _stated(ctx, lowering.lower_program(program, ctx, args, mesh, is_wide, False))


def _stated(ctx: mlir.LoweringRuleContext, values: Sequence[Any]) -> list[Any]:
    """Lowered results, each with the sharding of its type.

    A placement leaves out axes of size 1, but XLA holds the branches of a `cond` to the same ones.
    """
    pairs = zip(values, ctx.avals_out, strict=True)
    return [mlir.lower_with_sharding_in_types(ctx, value, aval) for value, aval in pairs]


def _transport(task: Transport) -> lowering.Program:
    """Even a slice states its source, or XLA might shard that too and gather it for other ops."""
    return lambda x: [placed.move(task.grid, task.shape, task.source, task.target, x)]


def _compute(
    task: Compute, mesh: AbstractMesh, types: Sequence[core.ShapedArray]
) -> lowering.Program:
    candidate, plan, params = task.candidate, task.candidate.plan, dict(task.params)
    assert plan
    bind = lowering.bound_as_written(task.primitive)
    if plan.problem.rule.combine == "compiler":
        # On Auto axes, XLA draws only the random bits that the result's sharding asks for.
        return jax.sharding.auto_axes(
            lambda *operands: jax.tree.leaves(bind(*operands, **avals.unrequested(params))),
            axes=mesh.explicit_axes,
            out_sharding=[aval.sharding for aval in types],
        )
    before, after = (
        [(tensor.layout.shape, placement) for tensor, placement in zip(*side, strict=True)]
        for side in (
            (plan.problem.operands, candidate.operands),
            (plan.problem.results, candidate.results),
        )
    )
    local_params = functools.partial(lowering.local_params, params)
    dtypes = [aval.dtype for aval in types]
    return lambda *operands: placed.compute(
        plan, before, after, task.primitive.name, bind, local_params, dtypes, operands
    )
