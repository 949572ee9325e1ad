"""Reshards one device's block, step by step."""

import jax.numpy as jnp
from jax import Array, lax
from jax.typing import DTypeLike

from sharding_rules.ir import resharding
from sharding_rules.ir.mesh import Grid, placed
from sharding_rules.ir.rule import Combine
from sharding_rules.kernels import blocks, collectives, exchanges, positions


def follow(
    x: Array,
    grid: Grid,
    steps: resharding.Steps,
    combine: Combine = "sum",
    dtype: DTypeLike | None = None,
) -> Array:
    """Returns a device's block after `steps`. It becomes a `dtype` once it has been reduced."""
    for step in steps:
        if dtype is not None and x.dtype != dtype and step.kind not in resharding.REDUCTIONS:
            x = x.astype(dtype)
        x = _take(x, grid, step, combine)
    return x if dtype is None or x.dtype == dtype else x.astype(dtype)


def _take(x: Array, grid: Grid, step: resharding.Step, combine: Combine) -> Array:
    axes = step.axes
    if step.rows:
        return exchanges.fetch(axes, x, *step.rows, blocks.zero(x))
    source, target = (dict(placed(spec)).get(axes[0], 0) for spec in (step.before, step.after))
    match step.kind:
        case resharding.SLICE:
            size = x.shape[target] // grid.count(axes)
            index = positions.index(axes).astype(blocks.index_type(*x.shape))
            if x.ndim == 1 and jnp.issubdtype(x.dtype, jnp.integer):
                # XLA drops the factor where one integer is read from a constant times a dynamic
                # slice of a vector. It does not if that is a row of a matrix.
                rows = x.reshape(grid.count(axes), size)
                return lax.dynamic_index_in_dim(rows, index, keepdims=False)
            return lax.dynamic_slice_in_dim(x, index * size, size, target)
        case resharding.KEEP_ONE:
            return blocks.select(positions.index(axes) == 0, x, blocks.zero(x))
        case resharding.EMBED:
            shape = (*x.shape[:source], x.shape[source] * grid.count(axes), *x.shape[source + 1 :])
            start = positions.index(axes).astype(blocks.index_type(*shape)) * x.shape[source]
            return lax.dynamic_update_slice_in_dim(blocks.zeros(shape, x), x, start, source)
        case resharding.ALL_GATHER:
            return collectives.all_gather(x, axes, source)
        case resharding.ALL_TO_ALL:
            return collectives.all_to_all(x, axes, target, source)
        case resharding.PERMUTE:
            before, after = (
                collectives.block_indices(grid, axes, spec) for spec in (step.before, step.after)
            )
            receiver = {index: n for n, index in enumerate(after)}
            return collectives.permute(
                x, axes, [(n, receiver[index]) for n, index in enumerate(before)]
            )
        case resharding.REDUCE_SCATTER:
            return collectives.reduce_scatter(x, axes, target, combine)
    return collectives.all_reduce(x, axes, combine)
