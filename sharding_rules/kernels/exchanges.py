"""Each device gets the rows that a `Span` names, from whichever shards hold them."""

import itertools
from collections.abc import Sequence

import jax.numpy as jnp
import numpy as np
from jax import Array, lax

from sharding_rules.ir import spans
from sharding_rules.ir.mesh import Axes
from sharding_rules.ir.spans import Span
from sharding_rules.kernels import bits, blocks, collectives, platform, positions


def fetch(axes: Axes, block: Array, dim: int, span: Span, fill: Array) -> Array:
    """This device's rows of `span`, with `fill` for those that no shard along `axes` holds."""

    def filled(length: int) -> Array:
        return jnp.broadcast_to(fill, (*block.shape[:dim], length, *block.shape[dim + 1 :]))

    if not span.length:
        return filled(0)
    if not span.is_aligned:
        return paint(axes, filled(span.length), block, dim, span)
    pieces = spans.pieces(span)
    parts = []
    count = span.shards
    for offset, low, high in pieces:
        if not span.wrap and abs(offset) >= count:
            parts.append(filled(high - low))
            continue
        part = lax.slice_in_dim(block, low, high, axis=dim)
        if offset % count:
            receivers = [j for j in range(count) if span.wrap or 0 <= j + offset < count]
            pairs = [((j + offset) % count, j) for j in receivers]
            part = collectives.permute(part, axes, pairs)
            if not span.wrap and not span.held:  # in a tiling, such rows are padding anyway
                sender = positions.index(axes) + offset
                part = blocks.select((sender >= 0) & (sender < count), part, fill)
        parts.append(part)
    for index, (offset, low, high) in enumerate(pieces if not bits.is_key(block) else ()):
        is_own = offset % count == 0 if span.wrap else offset == 0
        if not (is_own and span.length / 2 < high - low < block.shape[dim]):
            continue
        if platform.is_cpu() and dim == block.ndim - 1:
            return _shifted(block, low, parts, index, fill)
        if platform.is_tpu() and index in (0, len(parts) - 1):
            # A TPU fuses a slice of a join into the next op, but would copy a slice for a join.
            start, end = (0, high) if index == 0 else (low, block.shape[dim])
            parts[index] = lax.slice_in_dim(block, start, end, axis=dim)
            joined = lax.concatenate(parts, dim)
            return lax.slice_in_dim(joined, low - start, low - start + span.length, axis=dim)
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


def paint(axes: Axes, canvas: Array, block: Array, dim: int, span: Span) -> Array:
    """`canvas` with this device's rows of `span` written on it, where the dim has them."""
    farthest = (tiling.farthest(span.shards) for tiling in (span.tiling, span.source))
    dtype = blocks.index_type(span.size, *farthest, *block.shape)
    me = positions.index(axes).astype(dtype)
    start, step, _ = span.source
    canvas = blocks.overlay(canvas, block, {dim: me * (step - span.step) + (start - span.start)})
    for width, sends in spans.rounds(span):
        cut, landing = (np.full(span.shards, n, dtype) for n in (0, span.length))
        for sender, (receiver, low) in sends.items():
            cut[sender] = low
            landing[receiver] = start + sender * step + low - span.start - receiver * span.step
        part = lax.dynamic_slice_in_dim(block, jnp.asarray(cut)[me], width, dim)
        pairs = [(sender, receiver) for sender, (receiver, _) in sends.items()]
        part = collectives.permute(part, axes, pairs)
        canvas = blocks.overlay(canvas, part, {dim: jnp.asarray(landing)[me]})
    return canvas
