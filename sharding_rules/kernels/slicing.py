"""Reads and writes of a window on sharded dims, which move no more than the window."""

from collections.abc import Mapping, Sequence

import jax.numpy as jnp
from jax import Array, lax

from sharding_rules.ir.rule import Factor, Kernel, Kind
from sharding_rules.ir.spans import Geometry
from sharding_rules.kernels import blocks, halo
from sharding_rules.kernels.shards import Shards


def read_factor() -> Factor:
    """Each device reads what it owns, and the rule combines the parts by "owner"."""
    return Factor(Kind.REDUCTION, kernel=Kernel("masked read", takes_tail=True, is_sparse=True))


def write_factor() -> Factor:
    """Each device writes the part of a whole update that it owns."""
    return Factor(Kind.KERNEL, kernel=Kernel("masked write", takes_tail=True, is_sparse=True))


def static_slice(
    dims: Sequence[Factor],
    ranges: Sequence[range],
    geometries: Mapping[int, Geometry],
    shards: Shards,
    block: Array,
) -> Array:
    crossed = dict(shards.crossed(dims))
    cuts = [
        rows if factor.kernel and dim not in crossed else range(block.shape[dim])
        for dim, (factor, rows) in enumerate(zip(dims, ranges, strict=True))
    ]
    starts, limits, strides = zip(*((c.start, c.stop, c.step) for c in cuts), strict=True)
    block = shards.bind(block, start_indices=starts, limit_indices=limits, strides=strides)
    positions = {
        dim: shards.arange(len(ranges[dim])) * min(ranges[dim].step, ranges[dim].stop)
        + (ranges[dim].start - shards.index(factor) * block.shape[dim])
        for dim, factor in crossed.items()
        if factor.kind is Kind.REDUCTION
    }
    if positions:
        block = blocks.read(block, positions, blocks.zero(block))
    for dim, window in halo.windows(shards, dims, geometries).items():
        if not shards.tiling(dims[dim]):  # in a tiling, the rows have arrived and need no fill
            block = halo.fetch(shards, dims[dim], block, dim, window.span, blocks.zero(block))
        block = lax.slice_in_dim(block, 0, None, ranges[dim].step, dim)
    return block


def dynamic_slice(dims: Sequence[Factor], shards: Shards, block: Array, *starts: Array) -> Array:
    (sizes,) = shards.shapes
    local = _local_starts(dims, shards, block, sizes, starts)
    if not shards.crossed(dims):
        return shards.bind(block, *local, slice_sizes=sizes)
    corner = list(local)
    widths = list(sizes)
    positions = {}
    for dim, _ in shards.crossed(dims):
        widths[dim] = min(sizes[dim], block.shape[dim])
        corner[dim] = jnp.clip(local[dim], 0, block.shape[dim] - widths[dim])
        positions[dim] = shards.arange(sizes[dim]) + (local[dim] - corner[dim])
    window = shards.bind(block, *corner, slice_sizes=tuple(widths))
    return blocks.read(window, positions, blocks.zero(block))


def dynamic_update_slice(
    dims: Sequence[Factor], shards: Shards, block: Array, update: Array, *starts: Array
) -> Array:
    if not update.size:
        return block
    local = _local_starts(dims, shards, block, update.shape, starts)
    if not shards.crossed(dims):
        return shards.bind(block, update, *local)
    starts_inside = {dim: start for dim, start in enumerate(local) if dims[dim].kernel}
    return blocks.overlay(block, update, starts_inside, shards.bind)


def _local_starts(
    dims: Sequence[Factor],
    shards: Shards,
    block: Array,
    sizes: Sequence[int],
    starts: Sequence[Array],
) -> list[Array]:
    """The window's corner from the start of this block, clamped as on one device.

    The clamp is never left to XLA, which loses it when it merges two slices (jax 0.10), and in a
    write on an Auto axis.
    """
    crossed = dict(shards.crossed(dims))
    local = []
    for dim, (length, size, start) in enumerate(zip(block.shape, sizes, starts, strict=True)):
        if factor := crossed.get(dim):
            start = blocks.clamp(start, shards.size(factor, length) - size, shards.index_type)
            local.append(start - shards.index(factor) * length)
        else:
            local.append(blocks.clamp(start, length - size, shards.index_type))
    return local
