"""Runs the ops and moves of a schedule, each as one `shard_map` between placements."""

from collections.abc import Callable, Mapping, Sequence
from typing import Any

import jax
import jax.numpy as jnp
from jax import Array

from sharding_rules import settings
from sharding_rules.kernels import blocks, executor, positions, travel
from sharding_rules.kernels.shards import Shards
from sharding_rules.kernels.windows import identity
from sharding_rules.planning import placements
from sharding_rules.planning.factors import Factor, Kind, Rule
from sharding_rules.planning.layout import Grid, Shape, to_partition_spec
from sharding_rules.planning.placements import Placement
from sharding_rules.planning.plan import Plan

Placed = Sequence[tuple[Shape, Placement]]


def move(grid: Grid, shape: Shape, source: Placement, target: Placement, x: Array) -> Array:
    """The array that stores a value in `target`, from the one that stores it in `source`."""

    def on_device(block: Array) -> list[Array]:
        if 0 in shape:  # it has no route, but its blocks still change shape
            return [blocks.zeros(target.block(grid, shape), block)]
        route = placements.route(grid, shape, source, target)
        return [travel.follow(block, grid, route, source.combine)]

    return _between(grid, [(shape, source)], [(shape, target)], on_device, [x], [])[0]


def compute(
    plan: Plan,
    before: Placed,
    after: Placed,
    name: str,
    op: Callable[..., Any],
    params: Callable[[], Mapping[str, Any]],
    dtypes: Sequence[Any],
    operands: Sequence[Array],
) -> list[Array]:
    """As `executor.execute`, for operands that lie as the op needs them."""
    grid = plan.problem.grid
    shapes = [
        placement._replace(spec=spec).block(grid, shape)
        for (shape, placement), spec in zip(after, plan.computed, strict=True)
    ]

    def on_device(*given: Array) -> list[Array]:
        shards = executor.shards_of(plan, shapes, op, params())
        masked = [_without_garbage(plan, shards, i, block) for i, block in enumerate(given)]
        return executor.compute(plan, name, shards, dtypes, masked)

    return _between(grid, before, after, on_device, operands, dtypes)


def _without_garbage(plan: Plan, shards: Shards, index: int, block: Array) -> Array:
    """An operand's block, with the identity in the rows that a reduction must not count."""
    problem = plan.problem
    for dim, (factor, *_) in enumerate(problem.operands[index].dims):
        if factor.kind is Kind.REDUCTION and factor in plan.frames:
            # A kernel masks what it reads, but for the taps of a conv, which come last.
            is_taps = (
                factor.kernel and factor.kernel.reach and problem.holders[factor] >> index == 1
            )
            if not factor.kernel or is_taps:
                block = shards.owned(factor, block, dim, identity(problem.rule.combine, block))
        elif factor in plan.frames and _minds_garbage(problem.rule, factor):
            frame, size = plan.frames[factor]
            rows = shards.rows(factor, frame).repeat(block.shape[dim] // frame.length)
            block = blocks.within(block, dim, rows, size, blocks.zero(block))
    return block


def _minds_garbage(rule: Rule, factor: Factor) -> bool:
    """Whether an op needs zeros for garbage even along a factor that it does not reduce.

    One that iterates, as a factorisation does, might never end. And XLA may compute a conv's
    groups as one conv, in which each is multiplied by zeros for all the others.
    """
    is_grouped = bool(rule.flops) and factor.kind is Kind.PARALLEL
    return not rule.native and (rule.local is None or is_grouped)


def _between(
    grid: Grid,
    before: Placed,
    after: Placed,
    on_device: Callable[..., list[Array]],
    operands: Sequence[Array],
    dtypes: Sequence[Any],
) -> list[Array]:
    def unstacked(*given: Array) -> list[Array]:
        results = on_device(
            *(x[..., 0] if p.partial else x for x, (_, p) in zip(given, before, strict=True))
        )
        if settings.current().poison:
            results = [_poisoned(grid, x, *place) for x, place in zip(results, after, strict=True)]
        return [x[..., None] if p.partial else x for x, (_, p) in zip(results, after, strict=True)]

    in_specs, out_specs = (
        [to_partition_spec(p.stored(grid, shape)[1]) for shape, p in side]
        for side in (before, after)
    )
    manual = executor.manual_axes(grid, [*dtypes, *(x.dtype for x in operands)])
    return positions.on_devices(unstacked, operands, in_specs, out_specs, manual)


def _poisoned(grid: Grid, block: Array, shape: Shape, placement: Placement) -> Array:
    """`block` with NaN, or the largest integer, in every row that lies outside the value."""
    if not placement.frames or jnp.issubdtype(block.dtype, jax.dtypes.prng_key):
        return block
    is_inexact = jnp.issubdtype(block.dtype, jnp.inexact)
    poison = jnp.asarray(jnp.nan, block.dtype) if is_inexact else identity("min", block)
    for dim, frame in enumerate(placement.frames):
        if frame:
            shard = positions.index(placement.spec[dim]) if placement.spec[dim] else 0
            shard = jnp.asarray(shard, int)  # int64 wherever the frame needs it
            rows = jnp.arange(frame.length) + frame.start + shard * frame.step
            block = blocks.within(block, dim, rows, shape[dim], poison)
    return block
