"""The one executor. It runs a strategy as a `shard_map`: reshard, compute blocks, reduce."""

import functools
from collections.abc import Callable, Mapping, Sequence
from typing import NamedTuple

import jax
import jax.numpy as jnp
from jax import Array
from jax.typing import DTypeLike

from sharding_rules import avals, settings
from sharding_rules.backend import auto_axes, padding
from sharding_rules.ir import resharding
from sharding_rules.ir.mesh import Shape, mesh_axis
from sharding_rules.ir.rule import RuleError
from sharding_rules.ir.strategy import Strategy
from sharding_rules.kernels import bits, blocks, platform, positions, reshard
from sharding_rules.kernels.shards import Bind, Shards
from sharding_rules.private import Params


class BoundOp(NamedTuple):
    """What a strategy computes.

    Attributes:
        name: What errors call it.
        bind: Applies it to blocks, with its parameters as keywords.
        params: Gives those parameters inside the `shard_map`, for f32 arrays if it is passed True.
        dtypes: The dtypes of its results.
        is_kernel: Whether XLA cannot partition it, so that Auto axes must be manual too.
        is_users: Whether a user wrote its rule.
    """

    name: str
    bind: Bind
    params: Callable[[bool], Params]
    dtypes: Sequence[jnp.dtype]
    is_kernel: bool = False
    is_users: bool = True


def execute(strategy: Strategy, op: BoundOp, operands: Sequence[Array]) -> list[Array]:
    """Returns the results of `op`, from operands that are sharded as `strategy` takes them.

    A typed strategy's partial sums are `unreduced` arrays. Any other's are stacked on a last dim.
    """
    variant = strategy.op
    count = len(operands)
    grid = variant.grid
    ends = (*strategy.operands, *strategy.results)
    stacked = [bool(end.partial and strategy.choice) for end in ends]
    specs = [
        avals.to_partition_spec(end.stored(grid, tensor.shape)[1])
        if strategy.choice
        else avals.tagged(end.spec, unreduced=end.partial)
        for tensor, end in zip(variant.tensors, ends, strict=True)
    ]

    def on_device(*given: Array) -> list[Array]:
        unstacked = [x[..., 0] if stacks else x for x, stacks in zip(given, stacked, strict=False)]
        results = zip(_compute(strategy, op, unstacked), stacked[count:], strict=True)
        return [x[..., None] if stacks else x for x, stacks in results]

    manual = set(map(mesh_axis, grid.sizes)) - variant.hidden
    # No Auto axis may split a dtype that XLA's own collectives would fail on.
    if op.is_kernel or any(map(platform.mishandles, [*op.dtypes, *(x.dtype for x in operands)])):
        manual.update(jax.sharding.get_abstract_mesh().auto_axes)
    return positions.on_devices(on_device, operands, specs[:count], specs[count:], manual)


def index_type(strategy: Strategy) -> DTypeLike:
    """Returns the dtype of a strategy's offsets. If it is int64, x64 must be enabled to run it.

    A small value may have the tiling of a far larger one that it is joined to.
    """
    grid = strategy.op.grid
    sizes = (n for tensor in strategy.op.tensors for n in tensor.shape)
    return blocks.index_type(
        *sizes, *(s.farthest(grid) for s in strategy.operands + strategy.results)
    )


def shards_of(strategy: Strategy, bind: Bind, params: Mapping[str, object]) -> Shards:
    """Returns one device's view of a strategy, which is what a rule's `local` program gets."""
    grid = strategy.op.grid
    results = zip(strategy.op.results, strategy.inner_results, strict=True)
    shapes = [sharding.block(grid, tensor.shape) for tensor, sharding in results]
    offsets = index_type(strategy)
    return Shards(grid, strategy.assignment, shapes, bind, params, offsets, strategy.tilings)


def _compute(strategy: Strategy, op: BoundOp, given: Sequence[Array]) -> list[Array]:
    """One device's part of the op, from the blocks that it is given to those that it gives."""
    variant = strategy.op
    grid = strategy.op.grid
    beside_auto = auto_axes.are_present()
    is_wide = strategy.is_widened or (beside_auto and auto_axes.may_overflow(variant))
    shards = shards_of(strategy, op.bind, op.params(is_wide))

    def arrive(index: int, block: Array) -> Array:
        if not block.size:  # it has no steps, but its shape still changes
            shape = strategy.inner_operands[index].block(grid, variant.operands[index].shape)
            return blocks.zeros(shape, block)
        steps = strategy.operand_steps[index]
        combine = strategy.operands[index].combine
        return padding.masked(strategy, shards, index, reshard.follow(block, grid, steps, combine))

    def leave(index: int, block: Array) -> Array:
        sharding = strategy.results[index]
        shape = variant.results[index].shape
        if not block.size:
            return blocks.zeros(sharding.block(grid, shape), block).astype(op.dtypes[index])
        steps = strategy.result_steps[index]
        block = reshard.follow(block, grid, steps, variant.rule.combine, op.dtypes[index])
        block = _with_bits_kept(strategy, given, index, block)
        return padding.poisoned(block, shape, sharding) if settings.current().poison else block

    operands = [arrive(index, block) for index, block in enumerate(given)]
    # On a CPU, XLA gives the f32 copy of a packed float a packed layout, and fails (jax 0.10).
    is_packed = platform.is_cpu() and any(map(bits.is_packed, operands))
    if is_wide and (is_packed or "preferred_element_type" not in shards.params):
        operands = [x.astype(jnp.float32) if bits.is_float(x) else x for x in operands]
    local = functools.partial(variant.rule.local or Shards.bind, shards)
    if beside_auto:
        results = auto_axes.computed(variant, local, operands, op.is_users)
    else:
        results = jax.tree.leaves(local(*operands))
    if is_wide:
        results = list(map(bits.widened, results))
    check_blocks(
        op.name, results, shards.shapes, [jnp.float32] * len(results) if is_wide else op.dtypes
    )
    return [leave(index, block) for index, block in enumerate(results)]


def _with_bits_kept(strategy: Strategy, given: Sequence[Array], index: int, block: Array) -> Array:
    """The block of result `index`, with the bits of the array that the op adds to where they agree.

    Summing that array with other devices' zeros would turn -0.0, and on a CPU a subnormal number,
    into 0.0.
    """
    grid = strategy.op.grid
    result = strategy.op.results[index]
    target = strategy.results[index]
    if not strategy.result_steps[index] or not jnp.issubdtype(block.dtype, jnp.inexact):
        return block
    operands = strategy.op.operands, given, strategy.operands, strategy.operand_steps
    for tensor, old, source, steps in zip(*operands, strict=True):
        joins = any(step.kind in (resharding.KEEP_ONE, resharding.EMBED) for step in steps)
        is_alike = (tensor.dims, old.dtype) == (result.dims, block.dtype)
        if joins and is_alike and not (source.partial or target.partial):
            steps = resharding.between(grid, result.shape, source.spec, target.spec)
            old = reshard.follow(old, grid, steps)
            return blocks.select(block == old, old, block)
    return block


def check_blocks(
    name: str, results: Sequence[object], shapes: Sequence[Shape], dtypes: Sequence[DTypeLike]
) -> None:
    """Raises `RuleError` unless a device has computed blocks of the types that the rule implies."""

    def written(dtype: DTypeLike, shape: Shape) -> str:
        return avals.short(jax.core.ShapedArray(tuple(shape), dtype))

    given = [written(x.dtype, x.shape) if isinstance(x, Array) else repr(x) for x in results]
    if given != (needed := list(map(written, dtypes, shapes))):
        raise RuleError(
            f"Under the rule for {name}, a device must compute {', '.join(needed)}, but it "
            f"computed {', '.join(given) or 'nothing'}. Correct the rule, or its `local` program."
        )
