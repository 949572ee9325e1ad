"""Runs a plan as one `shard_map`: move the operands, compute, move the results."""

from collections.abc import Callable, Mapping, Sequence
from typing import Any

import jax
from jax import Array, lax
from jax.sharding import AbstractMesh

from sharding_rules.kernels import collectives
from sharding_rules.kernels.shards import Shards
from sharding_rules.planning import routes
from sharding_rules.planning.factors import Kind
from sharding_rules.planning.layout import to_partition_spec
from sharding_rules.planning.plan import Plan


def is_left_to_compiler(plan: Plan, mesh: AbstractMesh, refused: bool) -> bool:
    """Whether to hand XLA's partitioner the op as it is. Stock JAX may have `refused` its types."""
    rule = plan.problem.rule
    if rule.combine == "compiler":
        return True
    # JAX's own lowering may assume the types that it accepts.
    if refused or plan.kernels:
        return False
    before, after = (
        {step.kind for route in side for step in route}
        for side in (plan.operand_routes, plan.result_routes)
    )
    if not plan.problem.grid.splitting(plan.problem.axes):
        return True
    if not all(tensor.layout.size for tensor in plan.problem.operands):
        return False  # XLA can abort on a collective of empty arrays
    # Where some axes are Auto, only XLA knows how the operands of a contraction really lie.
    if mesh.auto_axes and rule.flops:
        return rule.native and _shards_only_plain_factors(plan)
    # XLA's maximum across devices drops NaNs. Where one operand of a contraction is to be
    # sliced, it may gather the other instead. And to slice a result, it would split the op
    # along a dim that the rule could not.
    reductions = {routes.ALL_REDUCE} if rule.combine == "sum" else set()
    slices = set() if rule.flops else {routes.SLICE}
    return rule.native and before <= slices and after <= reductions


def _shards_only_plain_factors(plan: Plan) -> bool:
    """Whether XLA will have no cause to try a halo of its own."""
    problem = plan.problem
    offers = (tensor.offer(problem.grid) for tensor in problem.operands + problem.results)
    return not any(f.kernel or f.kind is Kind.WHOLE for offer in offers for f in offer)


def execute(
    plan: Plan,
    op: Callable[..., Any],
    operands: Sequence[Array],
    params: Callable[[], Mapping[str, Any]] = dict,
) -> list[Array]:
    """The results of `op`, typed as planned. `params` is called inside the `shard_map`."""
    problem, grid, rule = plan.problem, plan.problem.grid, plan.problem.rule
    shapes = [
        grid.block(tensor.layout.shape, spec)
        for tensor, spec in zip(problem.results, plan.computed, strict=True)
    ]

    def arrive(index: int, block: Array) -> Array:
        if not block.size:
            shape = grid.block(problem.operands[index].layout.shape, plan.operands[index])
            return lax.full_like(block, 0, shape=shape)
        return collectives.follow(block, grid, plan.operand_routes[index])

    def leave(index: int, block: Array) -> Array:
        if not block.size:
            shape = grid.block(problem.results[index].layout.shape, plan.results[index])
            return lax.full_like(block, 0, shape=shape)
        return collectives.follow(block, grid, plan.result_routes[index], rule.combine)

    def on_device(*blocks: Array) -> list[Array]:
        moved = [arrive(index, block) for index, block in enumerate(blocks)]
        shards = Shards(grid, plan.assignment, shapes, op, params())
        results = (rule.local or Shards.bind)(shards, *moved)
        return [leave(index, block) for index, block in enumerate(jax.tree.leaves(results))]

    return jax.shard_map(
        on_device,
        in_specs=tuple(to_partition_spec(tensor.layout.spec) for tensor in problem.operands),
        out_specs=list(plan.result_specs),
        axis_names=set(grid.sizes) - problem.hidden,
        check_vma=False,
    )(*operands)
