"""Windowed reductions, and their derivatives, on blocks with halos."""

import dataclasses
from collections.abc import Callable, Mapping, Sequence
from functools import partial
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np
from jax import Array, lax

from sharding_rules.kernels import blocks, halo, platform
from sharding_rules.kernels.shards import Shards
from sharding_rules.planning.factors import Factor, Kind
from sharding_rules.planning.spans import Frame, Geometry, Span, Window

Reducer = Callable[[Sequence[Array], Sequence[Array]], Sequence[Array]]


def identity(kind: str, like: Array) -> Array:
    """The value that leaves a "sum", "max" or "min" as it is."""
    dtype, low = like.dtype, kind == "max"
    if kind == "sum":
        return blocks.zero(like)
    if dtype == np.bool_:
        return jnp.asarray(not low)
    if jnp.issubdtype(dtype, jnp.integer):
        return jnp.asarray(jnp.iinfo(dtype).min if low else jnp.iinfo(dtype).max, dtype)
    if jnp.issubdtype(dtype, jnp.complexfloating):  # they are ordered by their real parts first
        return jnp.asarray(complex(*[-np.inf if low else np.inf] * 2), dtype)
    end: Any = np.array(-np.inf if low else np.inf).astype(dtype)
    if not np.isinf(end):  # some 8-bit floats have no infinity
        end = _finite(kind, like)
    return jnp.asarray(end, dtype)


def _finite(kind: str, like: Array) -> Any:
    """The finite float that is nearest to the identity of "max" or "min"."""
    return jnp.finfo(like.dtype).min if kind == "max" else jnp.finfo(like.dtype).max


@dataclasses.dataclass(frozen=True)
class Pooling:
    """The local programs of one windowed op."""

    dims: Sequence[Factor]
    geometries: Mapping[int, Geometry]

    def reduce(self, kind: str, shards: Shards, block: Array) -> Array:
        found = halo.windows(shards, self.dims, self.geometries)
        sizes = tuple(
            block.shape[dim] if self.dims[dim].kind is Kind.REDUCTION else size
            for dim, size in enumerate(shards.params["window_dimensions"])
        )
        # In a frame the halo has arrived. With no padding, only garbage windows reach garbage.
        unready = {
            dim: window
            for dim, window in found.items()
            if not shards.frame(self.dims[dim]) or max(shards.params["padding"][dim]) > 0
        }
        block = halo.extend(shards, self.dims, unready, block, identity(kind, block))
        return shards.bind(block, padding=_padding(shards, found), window_dimensions=sizes)

    def reduce_general(self, shards: Shards, *args: Array) -> Sequence[Array]:
        def reducer(left: Sequence[Array], right: Sequence[Array]) -> Sequence[Array]:
            return jax.core.eval_jaxpr(
                shards.params["jaxpr"], shards.params["consts"], *left, *right
            )

        operands, starts = args[: len(args) // 2], args[len(args) // 2 :]
        return self._reduce_real_rows(shards, operands, starts, reducer, starts)

    def select_and_gather(self, kind: str, shards: Shards, tangent: Array, block: Array) -> Array:
        def reducer(left: Sequence[Array], right: Sequence[Array]) -> Sequence[Array]:
            keep = shards.params["select_prim"].bind(left[1], right[1])
            return [lax.select(keep, *pair) for pair in zip(left, right, strict=True)]

        starts = blocks.zero(tangent), identity(kind, block)
        return self._reduce_real_rows(shards, (tangent, block), starts, reducer)[0]

    def _reduce_real_rows(
        self,
        shards: Shards,
        operands: Sequence[Array],
        starts: Sequence[Array],
        reducer: Reducer,
        scalars: Sequence[Array] = (),
    ) -> Sequence[Array]:
        """The op, whose last arguments are `scalars`, or `reducer` if a halo holds padding.

        XLA skips padding. That shows where a start is not the reducer's identity, as it is not
        after a NaN.
        """
        found, params = halo.windows(shards, self.dims, self.geometries), shards.params
        operands = [
            halo.extend(shards, self.dims, found, block, start)
            for block, start in zip(operands, starts, strict=True)
        ]
        if not any(max(params["padding"][dim]) > 0 for dim in found):
            return jax.tree.leaves(
                shards.bind(*operands, *scalars, padding=_padding(shards, found))
            )
        real: Any = True
        for dim, (span, _) in found.items():
            rows = (
                span.start + shards.index(self.dims[dim]) * span.step + shards.arange(span.length)
            )
            real &= blocks.along((rows >= 0) & (rows < span.size), dim, operands[0].ndim)
        return lax.reduce_window(
            (jnp.broadcast_to(real, operands[0].shape), *operands),
            (jnp.asarray(True), *starts),
            partial(skip_padding, reducer),
            params["window_dimensions"],
            params["window_strides"],
            _padding(shards, found),
            params["base_dilation"],
            params["window_dilation"],
        )[1:]

    def select_and_scatter(self, kind: str, shards: Shards, source: Array, block: Array) -> Array:
        fill, framed = (
            identity(kind, block),
            [d for d, f in shards.crossed(self.dims) if shards.frame(f)],
        )
        even = {dim: geometry for dim, geometry in self.geometries.items() if dim not in framed}
        found = halo.windows(shards, self.dims, even)
        if (found or framed) and platform.is_tpu() and jnp.issubdtype(block.dtype, jnp.floating):
            # A TPU never selects padding, so a real row must beat the halo that stands for it.
            block = lax.select(block == fill, jnp.full_like(block, _finite(kind, block)), block)
        ends, crops = list(_padding(shards, found)), [(0, 0, 0)] * block.ndim
        for dim in framed:
            factor, geometry = self.dims[dim], self.geometries[dim]
            count, own = shards.count(factor), shards.frames[factor][0]
            frames = scattering_frames(geometry, count, own)
            assert frames
            windows, rows = frames
            source = halo.fetch(
                shards,
                factor,
                source,
                dim,
                Span(geometry.outputs, count, *windows),
                blocks.zero(source),
            )
            block = halo.fetch(shards, factor, block, dim, Span(geometry.size, count, *rows), fill)
            low = rows.start - own.start
            ends[dim], crops[dim] = (0, 0), (low, own.length - rows.length - low, 0)
        extended = halo.extend(shards, self.dims, found, block, fill)
        scattered = shards.bind(source, extended, padding=tuple(ends))
        scattered = lax.pad(scattered, blocks.zero(scattered), crops) if framed else scattered
        if not found:
            return scattered
        # Bools have no transpose, and nor have narrow floats that travel as their bits on a CPU.
        least = 4 if platform.is_cpu() else 2
        is_narrow = jnp.issubdtype(block.dtype, jnp.floating) and block.dtype.itemsize < least
        dtype = jnp.int32 if block.dtype == bool else jnp.float32 if is_narrow else block.dtype
        folded = halo.fold(
            shards, self.dims, found, lax.full(shards.shapes[0], 0, dtype), scattered.astype(dtype)
        )
        return folded.astype(block.dtype)


def scattering_frames(geometry: Geometry, shards: int, own: Frame) -> tuple[Frame, Frame] | None:
    """For a pooling's gradient in the frame `own`: the windows that reach it, and their rows."""
    low, stride, extent = geometry.low, geometry.stride, geometry.extent
    first = -((extent - 1 - own.start - low) // stride)
    last = (own.start + own.length - 1 + low) // stride
    if own.step % stride or last < first:
        return None
    rows = Frame(first * stride - low, own.step, (last - first) * stride + extent)
    return Frame(first, own.step // stride, last - first + 1), rows


def _padding(shards: Shards, found: Mapping[int, Window]) -> tuple[tuple[int, int], ...]:
    return halo.padding(shards.params["padding"], found)


def skip_padding(
    reducer: Reducer, left: Sequence[Array], right: Sequence[Array]
) -> tuple[Array, ...]:
    """`reducer`, on values that each come after a flag for whether they are real."""
    joined = reducer(left[1:], right[1:])
    return left[0] | right[0], *(
        lax.select(left[0] & right[0], both, lax.select(left[0], a, b))
        for both, a, b in zip(joined, left[1:], right[1:], strict=True)
    )
