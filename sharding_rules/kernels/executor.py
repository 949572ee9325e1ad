"""Runs a plan as one `shard_map`: move the operands, compute, move the results."""

from collections.abc import Callable, Iterable, Mapping, Sequence
from typing import Any

import jax
import jax.numpy as jnp
from jax import Array
from jax.sharding import AbstractMesh

from sharding_rules.kernels import bits, blocks, platform, positions, travel
from sharding_rules.kernels.shards import Shards
from sharding_rules.planning import routes
from sharding_rules.planning.factors import Kind, RuleError
from sharding_rules.planning.layout import Axes, Grid, Shape, Spec, mesh_axis, to_partition_spec
from sharding_rules.planning.plan import Plan


def is_left_to_compiler(plan: Plan, mesh: AbstractMesh, may_fail: bool) -> bool:
    """Whether to hand XLA's partitioner the op as it is.

    One that `may_fail` there is handed over only if nothing else can run it.
    """
    problem, rule = plan.problem, plan.problem.rule
    if rule.combine == "compiler":
        return True
    if may_fail or plan.kernels:
        return False
    before, after = (
        {step.kind for route in side for step in route}
        for side in (plan.operand_routes, plan.result_routes)
    )
    if any(tensor.layout.partial for tensor in problem.operands + problem.results):
        # XLA may make a partial sum by leaving the whole value on every device (jax 0.10).
        return rule.native and (before | after).isdisjoint({routes.KEEP_ONE, routes.EMBED})
    if not problem.grid.splitting(problem.axes):
        return True
    if not all(tensor.layout.size for tensor in problem.operands):
        return False  # XLA can abort on a collective of empty arrays
    if widens(plan):
        return False
    # Where some axes are Auto, only XLA knows how the operands of a contraction really lie.
    if mesh.auto_axes and rule.flops:
        return rule.native and _shards_only_plain_factors(plan)
    # XLA's maximum across devices drops NaNs. Where one operand of a contraction is to be
    # sliced, it may gather the other instead. And to slice a result, it would split the op
    # along a dim that the rule could not.
    reductions = {routes.ALL_REDUCE} if rule.combine == "sum" else set()
    slices = set() if rule.flops else {routes.SLICE}
    return rule.native and before <= slices and after <= reductions


def widens(plan: Plan) -> bool:
    """Whether the op's partial sums are held in f32, since they could overflow its own dtype."""
    steps = (step for route in plan.result_routes for step in route)
    return plan.problem.widening > 1 and any(step.kind in routes.REDUCTIONS for step in steps)


def _shards_only_plain_factors(plan: Plan) -> bool:
    """Whether XLA will have no cause to try a halo of its own."""
    problem = plan.problem
    offers = (tensor.offer(problem.grid) for tensor in problem.operands + problem.results)
    return not any(f.kernel or f.kind is Kind.WHOLE for offer in offers for f in offer)


def index_type(plan: Plan) -> Any:
    """The dtype of the plan's offsets. If it is int64, the plan must run with x64 enabled."""
    tensors = plan.problem.operands + plan.problem.results
    return blocks.index_type(*(size for tensor in tensors for size in tensor.layout.shape))


def execute(
    plan: Plan,
    name: str,
    op: Callable[..., Any],
    params: Callable[[], Mapping[str, Any]],
    dtypes: Sequence[Any],
    operands: Sequence[Array],
) -> list[Array]:
    """The results of `op`, typed as planned.

    Args:
        plan: How the op runs.
        name: The op's name, for errors.
        op: Its primitive's `bind`.
        params: Gives its parameters. It is called inside the `shard_map`.
        dtypes: The dtypes of its results.
        operands: Its operands, sharded as the plan expects.
    """
    problem, grid = plan.problem, plan.problem.grid
    shapes = [
        grid.block(tensor.layout.shape, spec)
        for tensor, spec in zip(problem.results, plan.computed, strict=True)
    ]

    def on_device(*given: Array) -> list[Array]:
        return compute(plan, name, shards_of(plan, shapes, op, params()), dtypes, given)

    return positions.on_devices(
        on_device,
        operands,
        [_tagged(t.layout.spec, t.layout.partial) for t in problem.operands],
        [
            _tagged(spec, tensor.layout.partial)
            for tensor, spec in zip(problem.results, plan.results, strict=True)
        ],
        manual_axes(grid, [*dtypes, *(x.dtype for x in operands)]) - problem.hidden,
    )


def manual_axes(grid: Grid, dtypes: Iterable[Any]) -> set[str]:
    """The mesh axes of a `shard_map` on arrays of these dtypes.

    No Auto axis may split a dtype that XLA's own collectives would fail on.
    """
    is_fragile = any(map(platform.mishandles, dtypes))
    auto = jax.sharding.get_abstract_mesh().auto_axes if is_fragile else ()
    return {*map(mesh_axis, grid.sizes), *auto}


def shards_of(
    plan: Plan, shapes: Sequence[Shape], op: Callable[..., Any], params: Mapping[str, Any]
) -> Shards:
    """One device's view of `plan`, under which it computes blocks of these shapes."""
    if widens(plan) and "preferred_element_type" in params:
        params = {**params, "preferred_element_type": jnp.dtype(jnp.float32)}
    grid = plan.problem.grid
    return Shards(grid, plan.assignment, shapes, op, params, index_type(plan), plan.frames)


def compute(
    plan: Plan, name: str, shards: Shards, dtypes: Sequence[Any], given: Sequence[Array]
) -> list[Array]:
    """One device's part of the op, from the start of its operands' routes to its results' end."""
    problem, rule, is_wide = plan.problem, plan.problem.rule, widens(plan)

    def arrive(index: int, block: Array) -> Array:
        if not block.size:
            shape = problem.grid.block(problem.operands[index].layout.shape, plan.operands[index])
            return blocks.zeros(shape, block)
        return travel.follow(block, problem.grid, plan.operand_routes[index])

    operands = [arrive(index, block) for index, block in enumerate(given)]
    # On a CPU, XLA gives the f32 copy of a packed float a packed layout, and fails (jax 0.10).
    is_packed = is_wide and platform.is_cpu() and any(map(bits.is_packed, operands))
    if is_packed or (is_wide and "preferred_element_type" not in shards.params):
        operands = [x.astype(jnp.float32) if bits.is_float(x) else x for x in operands]
    results = jax.tree.leaves((rule.local or Shards.bind)(shards, *operands))
    _check_blocks(name, results, shards.shapes, [jnp.float32] * len(dtypes) if is_wide else dtypes)

    def leave(index: int, block: Array) -> Array:
        if not block.size:
            shape = problem.grid.block(problem.results[index].layout.shape, plan.results[index])
            return blocks.zeros(shape, block).astype(dtypes[index])
        route = plan.result_routes[index]
        return travel.follow(block, problem.grid, route, rule.combine, dtypes[index])

    return [_with_bits_kept(plan, given, i, leave(i, block)) for i, block in enumerate(results)]


def _with_bits_kept(plan: Plan, operands: Sequence[Array], index: int, block: Array) -> Array:
    """The block of result `index`, with the bits of the array that the op adds to where they agree.

    Summing that array with other devices' zeros would turn -0.0, and on a CPU a subnormal number,
    into 0.0.
    """
    problem, result = plan.problem, plan.problem.results[index]
    if result.layout.partial or not block.size or not jnp.issubdtype(block.dtype, jnp.inexact):
        return block
    for tensor, old, route in zip(problem.operands, operands, plan.operand_routes, strict=True):
        joins = any(step.kind in (routes.KEEP_ONE, routes.EMBED) for step in route)
        is_alike = (tensor.dims, old.dtype) == (result.dims, block.dtype)
        if joins and is_alike and not tensor.layout.partial:
            ends = route[0].before, plan.results[index]
            old = travel.follow(
                old, problem.grid, routes.route(problem.grid, result.layout.shape, *ends)
            )
            return blocks.select(block == old, old, block)
    return block


def _tagged(spec: Spec, partial: Axes) -> jax.P:
    return jax.P(*to_partition_spec(spec), unreduced=set(partial))


def _check_blocks(
    name: str, results: Sequence[Any], shapes: Sequence[Sequence[int]], dtypes: Sequence[Any]
) -> None:
    """Raises `RuleError` unless a device has computed blocks of the types that the rule implies."""

    def written(dtype: Any, shape: Sequence[int]) -> str:
        return jax.core.ShapedArray(tuple(shape), dtype).str_short(short_dtypes=True)

    given = [written(x.dtype, x.shape) if isinstance(x, Array) else repr(x) for x in results]
    if given != (needed := list(map(written, dtypes, shapes))):
        raise RuleError(
            f"Under the rule for {name}, a device must compute {', '.join(needed)}, but it "
            f"computed {', '.join(given) or 'nothing'}. Correct the rule, or its `local` program."
        )
