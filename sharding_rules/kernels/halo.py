"""Halo exchange: each device gets the rows that a `Span` names, wherever they lie."""

import itertools
from collections.abc import Callable, Mapping, Sequence
from functools import partial

import jax
import jax.numpy as jnp
import numpy as np
from jax import Array, lax

from sharding_rules.kernels import bits, blocks, collectives, platform
from sharding_rules.kernels.shards import Shards
from sharding_rules.planning import spans
from sharding_rules.planning.factors import Factor, Kernel, Kind
from sharding_rules.planning.layout import Axes, Grid
from sharding_rules.planning.spans import Frame, Geometry, Span, Window

Reach = Callable[[int, Frame], Sequence[Frame] | None]


def factor(
    geometry: Geometry,
    trips: Sequence[float] = (1,),
    kind: Kind = Kind.KERNEL,
    reach: Reach | None = None,
) -> Factor:
    """A factor whose shards need a halo of each operand so many times.

    Unless `reach` says otherwise, operands beyond those have the frame of the windows.
    """

    def rows(count: int) -> list[float] | None:
        window = geometry.window(count)
        return None if window is None else [n * spans.rows(window.span) for n in trips]

    def region(count: int) -> Span | None:
        window = geometry.window(count)
        return window.span if window else None

    def frames(count: int, frame: Frame) -> list[Frame] | None:
        window = geometry.window(count, frame)
        return None if window is None else [*[window.span.frame] * len(trips), frame]

    return Factor(kind, kernel=Kernel("halo", rows, region=region, reach=reach or frames))


def windows(
    shards: Shards, dims: Sequence[Factor], geometries: Mapping[int, Geometry]
) -> dict[int, Window]:
    """The window of each dim that the plan shards."""
    found = {
        dim: geometries[dim].window(shards.count(f), shards.frame(f))
        for dim, f in shards.crossed(dims)
        if dim in geometries
    }
    return {dim: window for dim, window in found.items() if window}


def padding(
    original: Sequence[tuple[int, int]], found: Mapping[int, Window]
) -> tuple[tuple[int, int], ...]:
    """What is left of the op's own padding, once the halos stand in for it."""
    return tuple(found[dim].padding if dim in found else pair for dim, pair in enumerate(original))


def extend(
    shards: Shards, dims: Sequence[Factor], found: Mapping[int, Window], block: Array, fill: Array
) -> Array:
    """`block` with its halos. Dims go in turn, so corners travel with the edges."""
    for dim, window in found.items():
        block = fetch(shards, dims[dim], block, dim, window.span, fill)
    return block


def fold(
    shards: Shards,
    dims: Sequence[Factor],
    found: Mapping[int, Window],
    like: Array,
    extended: Array,
) -> Array:
    """The transpose of `extend`: adds each halo onto the rows that it stands for."""
    forward = partial(extend, shards, dims, found, fill=blocks.zero(like))
    return jax.linear_transpose(forward, like)(extended)[0]


def fetch(shards: Shards, factor: Factor, block: Array, dim: int, span: Span, fill: Array) -> Array:
    """This device's rows of `span`, with `fill` beyond the ends of the dim."""
    if not shards.frame(factor):
        return exchange(shards.grid, shards.axes(factor), block, dim, span, fill)
    rows = shards.rows(factor, span.frame)  # they have arrived already, with garbage for the fill
    return blocks.select(
        blocks.along((rows >= 0) & (rows < span.size), dim, block.ndim), block, fill
    )


def exchange(grid: Grid, axes: Axes, block: Array, dim: int, span: Span, fill: Array) -> Array:
    """This device's rows of `span`, with `fill` for those that no shard along `axes` holds."""

    def filled(length: int) -> Array:
        return jnp.broadcast_to(fill, (*block.shape[:dim], length, *block.shape[dim + 1 :]))

    if not span.length:
        return filled(0)
    if not span.is_aligned:
        return paint(grid, axes, filled(span.length), block, dim, span)
    pieces, parts, count = spans.pieces(span), [], span.shards
    for offset, low, high in pieces:
        part = lax.slice_in_dim(block, low, high, axis=dim)
        if not span.wrap and abs(offset) >= count:
            part = filled(high - low)
        elif offset % count:
            receivers = [j for j in range(count) if span.wrap or 0 <= j + offset < count]
            pairs = [((j + offset) % count, j) for j in receivers]
            part = collectives.permute(part, grid, axes, pairs)
            if not span.wrap and not span.held:  # in a frame, such rows are garbage anyway
                sender = lax.axis_index(axes) + offset
                part = blocks.select((sender >= 0) & (sender < count), part, fill)
        parts.append(part)
    may_fuse = platform.is_cpu() and dim == block.ndim - 1 and not bits.is_key(block)
    for index, (offset, low, high) in enumerate(pieces if may_fuse else ()):
        is_own = offset % count == 0 if span.wrap else offset == 0
        if is_own and span.length / 2 < high - low < block.shape[dim]:
            return _shifted(block, low, parts, index, fill)
    return lax.concatenate(parts, dim)


def _shifted(block: Array, low: int, parts: Sequence[Array], own: int, fill: Array) -> Array:
    """`parts` joined along the last dim, where the part `own` is `block` from `low` on.

    On a CPU, XLA fuses this into the next op, but would copy both the slice and the join.
    """
    starts = list(itertools.accumulate((part.shape[-1] for part in parts), initial=0))
    shift = starts[own] - low
    ends = shift, starts[-1] - block.shape[-1] - shift, 0
    joined = lax.pad(block, fill, [*[(0, 0, 0)] * (block.ndim - 1), ends])
    for index, part in enumerate(parts):
        if index != own:
            joined = lax.dynamic_update_slice_in_dim(joined, part, starts[index], -1)
    return joined


def paint(grid: Grid, axes: Axes, canvas: Array, block: Array, dim: int, span: Span) -> Array:
    """`canvas` with this device's rows of `span` written on it, where the dim has them."""
    dtype = blocks.index_type(span.size, span.step * span.shards, *block.shape)
    me, (start, step, _) = lax.axis_index(axes).astype(dtype), span.source
    canvas = blocks.overlay(canvas, block, {dim: me * (step - span.step) + (start - span.start)})
    for width, sends in spans.rounds(span):
        cut, landing = (np.full(span.shards, n, dtype) for n in (0, span.length))
        for sender, (receiver, low) in sends.items():
            cut[sender] = low
            landing[receiver] = start + sender * step + low - span.start - receiver * span.step
        part = lax.dynamic_slice_in_dim(block, jnp.asarray(cut)[me], width, dim)
        pairs = [(sender, receiver) for sender, (receiver, _) in sends.items()]
        part = collectives.permute(part, grid, axes, pairs)
        canvas = blocks.overlay(canvas, part, {dim: jnp.asarray(landing)[me]})
    return canvas
