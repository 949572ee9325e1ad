"""Collectives that take every dtype."""

import itertools
from collections.abc import Callable, Iterable
from functools import partial

import jax
import jax.numpy as jnp
import numpy as np
from jax import Array, lax
from jax.experimental.layout import Layout, with_layout_constraint

from sharding_rules.ir.mesh import Axes, Grid, Spec, placed
from sharding_rules.ir.rule import Combine
from sharding_rules.kernels import bits, blocks, platform, positions


def permute(x: Array, axes: Axes, pairs: Iterable[tuple[int, int]]) -> Array:
    """Sends blocks between shards numbered along `axes`. Those that get none get zeros."""
    if platform.is_cpu() and platform.diverging_axes():
        return _permute_by_gather(x, axes, pairs)
    names, groups = positions.groups(axes)  # ppermute numbers devices in mesh order
    perm = [(group[sender], group[receiver]) for sender, receiver in pairs for group in groups]
    return _carried(partial(lax.ppermute, axis_name=names, perm=perm), x)


def _permute_by_gather(x: Array, axes: Axes, pairs: Iterable[tuple[int, int]]) -> Array:
    """On a CPU a permute waits for every device of the mesh, and a gather only for its group."""
    senders = np.full(positions.count(axes), -1, np.int32)
    for sender, receiver in pairs:
        senders[receiver] = sender
    own = jnp.asarray(senders)[positions.index(axes)]
    block = lax.dynamic_index_in_dim(all_gather(x[None], axes, 0), own, keepdims=False)
    return blocks.select(own >= 0, block, blocks.zero(block))


def agreed(count: Array) -> Array:
    """Returns the largest `count` of any device, for a loop or a branch round a collective.

    Every device of the mesh takes part in a permute. So those along the axes of a user's
    `shard_map`, which hold other data, must take as many turns too, unless they may not be here.
    """
    manual = jax.sharding.get_abstract_mesh().manual_axes
    return all_reduce(count, tuple(a for a in manual if a not in platform.diverging_axes()), "max")


def all_gather(x: Array, axes: Axes, dim: int) -> Array:
    collective = positions.over(lax.all_gather, axes)

    def gather(block: Array) -> Array:
        if not _must_lead(dim):
            return collective(block, axis=dim, tiled=True)
        return lax.collapse(jnp.moveaxis(collective(block), 0, dim), dim, dim + 2)

    return _carried(gather, x)


def all_to_all(x: Array, axes: Axes, split: int, concat: int) -> Array:
    def exchange(block: Array) -> Array:
        # On a CPU, XLA cuts the block into parts, and fails if it can trace them back to arrays
        # of different layouts, as through a pad or a concatenate (jax 0.10 and 0.11).
        block = lax.optimization_barrier(block) if platform.is_cpu() else block
        collective = positions.over(lax.all_to_all, axes)
        return collective(block, split_axis=split, concat_axis=concat, tiled=True)

    return _carried(exchange, x)


def _carried(collective: bits.ArrayFn, x: Array) -> Array:
    """`collective(x)`, for one that only moves data.

    On a CPU, XLA would send bf16 as f32.
    """
    if platform.is_gpu() and bits.has_two_bits(x.dtype):
        # XLA would transpose for the collective on the packed side, where that does not compile.
        return bits.on_bits(lambda wide: _row_major(collective(_row_major(wide))), x)
    is_narrow = jnp.issubdtype(x.dtype, jnp.floating) and jnp.finfo(x.dtype).bits in (8, 16)
    as_bits = platform.mishandles(x.dtype) or (is_narrow and platform.is_cpu())
    return (bits.on_bits if as_bits else bits.on_key_data)(collective, x)


def _row_major(x: Array) -> Array:
    return with_layout_constraint(x, Layout(tuple(range(x.ndim))))


def _reduce_scatter(block: Array, axes: Axes, dim: int) -> Array:
    collective = positions.over(lax.psum_scatter, axes)
    if not _must_lead(dim):
        return collective(block, scatter_dimension=dim, tiled=True)
    parts = block.reshape(*block.shape[:dim], positions.count(axes), -1, *block.shape[dim + 1 :])
    return collective(jnp.moveaxis(parts, dim, 0))


def _must_lead(dim: int) -> bool:
    """On a CPU, XLA lays out a gathered dim first, and an fft that inherits this fails."""
    return dim > 0 and platform.is_cpu()


def reduce_scatter(x: Array, axes: Axes, dim: int, combine: Combine) -> Array:
    return _add_up(partial(_reduce_scatter, axes=axes, dim=dim), x, combine)


def all_reduce(x: Array, axes: Axes, combine: Combine) -> Array:
    if combine in ("max", "min"):
        return _extreme(x, axes, combine == "max")
    return _add_up(positions.over(lax.psum, axes), x, combine)


def _add_up(collective: Callable[[Array], Array], x: Array, combine: Combine) -> Array:
    if combine == "owner":
        # NCCL has no integers of 16 bits. All terms but one are zero, so no byte carries over.
        by_bytes = platform.is_gpu() and x.dtype.itemsize == 2
        return (bits.on_bytes if by_bytes else bits.on_bits)(collective, x)
    if not jnp.issubdtype(x.dtype, jnp.inexact):
        narrow = x.dtype == bool or jnp.iinfo(x.dtype).bits < 8
        return collective(x.astype(jnp.int32) if narrow else x).astype(x.dtype)
    # XLA aborts on the reduce-scatter of a complex constant.
    if jnp.issubdtype(x.dtype, jnp.complexfloating):
        return bits.on_parts(collective, x)
    # On a CPU, XLA aborts on a bf16 reduction where some mesh axes are still Auto.
    aborts = platform.is_cpu() and jax.sharding.get_abstract_mesh().auto_axes
    if platform.mishandles(x.dtype) or bits.may_overflow(x) or (aborts and x.dtype.itemsize < 4):
        return collective(x.astype(jnp.float32)).astype(x.dtype)
    return collective(x)


def _extreme(x: Array, axes: Axes, largest: bool) -> Array:
    collective = positions.over(lax.pmax if largest else lax.pmin, axes)
    if jnp.issubdtype(x.dtype, jnp.floating):
        # XLA's all-reduce of floats drops NaNs.
        return bits.on_ranks(collective, x, nan_is_high=largest)
    is_narrow = x.dtype == bool or jnp.iinfo(x.dtype).bits < 8
    return collective(x.astype(jnp.int8)).astype(x.dtype) if is_narrow else collective(x)


def block_indices(grid: Grid, axes: Axes, spec: Spec) -> list[tuple[int, ...]]:
    """For each device along `axes`, its block's index in each dim of `spec`."""
    indices = []
    for position in itertools.product(*(range(grid.sizes[axis]) for axis in axes)):
        coordinate = dict(zip(axes, position, strict=True))
        index = [0] * len(spec)
        for axis, dim in placed(spec):
            index[dim] = index[dim] * grid.sizes[axis] + coordinate.get(axis, 0)
        indices.append(tuple(index))
    return indices
