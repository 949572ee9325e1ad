"""Windowed reductions, and their derivatives, on blocks with halos."""

import dataclasses
from collections.abc import Callable, Mapping, Sequence
from functools import partial

import jax
import jax.numpy as jnp
import numpy as np
from jax import Array, lax

from sharding_rules.ir.rule import Factor, Kind
from sharding_rules.ir.spans import Geometry, Span, Tiling, Window
from sharding_rules.kernels import bits, blocks, halo, platform
from sharding_rules.kernels.shards import Shards
from sharding_rules.private import Value

Reducer = Callable[[Sequence[Array], Sequence[Array]], Sequence[Array]]


def identity(kind: str, like: Array) -> Array:
    """The value that leaves a "sum", "max" or "min" as it is."""
    dtype = like.dtype
    low = kind == "max"
    if kind == "sum":
        return blocks.zero(like)
    if dtype == np.bool_:
        return jnp.asarray(not low)
    if jnp.issubdtype(dtype, jnp.integer):
        return jnp.asarray(jnp.iinfo(dtype).min if low else jnp.iinfo(dtype).max, dtype)
    if jnp.issubdtype(dtype, jnp.complexfloating):  # they are ordered by their real parts first
        return jnp.asarray(complex(*[-np.inf if low else np.inf] * 2), dtype)
    end: Value = np.array(-np.inf if low else np.inf).astype(dtype)
    if not np.isinf(end):  # some 8-bit floats have no infinity
        end = jnp.finfo(dtype).min if low else jnp.finfo(dtype).max
    return jnp.asarray(end, dtype)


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
        # In a tiling the halo has arrived. With no padding, only padding windows reach padding.
        unready = {
            dim: window
            for dim, window in found.items()
            if not shards.tiling(self.dims[dim]) or max(shards.params["padding"][dim]) > 0
        }
        block = halo.extend(shards, self.dims, unready, block, identity(kind, block))
        return shards.bind(block, padding=_padding(shards, found), window_dimensions=sizes)

    def reduce_general(self, shards: Shards, *args: Array) -> Sequence[Array]:
        def reducer(left: Sequence[Array], right: Sequence[Array]) -> Sequence[Array]:
            return jax.core.eval_jaxpr(
                shards.params["jaxpr"], shards.params["consts"], *left, *right
            )

        operands = args[: len(args) // 2]
        starts = args[len(args) // 2 :]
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
        found = halo.windows(shards, self.dims, self.geometries)
        params = shards.params
        operands = [
            halo.extend(shards, self.dims, found, block, start)
            for block, start in zip(operands, starts, strict=True)
        ]
        if not any(max(params["padding"][dim]) > 0 for dim in found):
            return jax.tree.leaves(
                shards.bind(*operands, *scalars, padding=_padding(shards, found))
            )
        real: Value = True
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
        fill = identity(kind, block)
        dtype = block.dtype
        tiled = [dim for dim, factor in shards.crossed(self.dims) if shards.tiling(factor)]
        even = {dim: geometry for dim, geometry in self.geometries.items() if dim not in tiled}
        found = halo.windows(shards, self.dims, even)
        # The windows and the rows that this device has along each sharded dim.
        tilings = {
            dim: (Tiling.compact(even[dim].outputs, window.span.shards), window.span.tiling)
            for dim, window in found.items()
        }
        ends = list(_padding(shards, found))
        crops = [(0, 0, 0)] * block.ndim
        for dim in tiled:
            factor = self.dims[dim]
            geometry = self.geometries[dim]
            count = shards.count(factor)
            own = shards.tilings[factor][0]
            reached = scattering_tilings(geometry, count, own)
            assert reached
            windows, rows = tilings[dim] = reached
            span = Span(geometry.outputs, count, *windows)
            source = halo.fetch(shards, factor, source, dim, span, blocks.zero(source))
            block = halo.fetch(shards, factor, block, dim, Span(geometry.size, count, *rows), fill)
            low = rows.start - own.start
            ends[dim] = (0, 0)
            crops[dim] = (low, own.length - rows.length - low, 0)
        block = halo.extend(shards, self.dims, found, block, fill)
        if found:  # a row's gradient is then summed across shards
            source = bits.widened(source)
            block = bits.widened(block)
        scatter = partial(shards.bind, padding=tuple(ends))
        if platform.is_tpu() and bits.is_float(block):
            scattered = self._scatter_within(shards, tilings, scatter, source, block)
        else:
            scattered = scatter(source, block)
        scattered = lax.pad(scattered, blocks.zero(scattered), crops) if tiled else scattered
        if not found:
            return scattered
        scattered = scattered.astype(jnp.int32) if dtype == np.bool_ else scattered  # to transpose
        like = lax.full(shards.shapes[0], 0, scattered.dtype)
        return halo.fold(shards, self.dims, found, like, scattered).astype(dtype)

    def _scatter_within(
        self,
        shards: Shards,
        tilings: Mapping[int, tuple[Tiling, Tiling]],
        scatter: Callable[[Array, Array], Array],
        source: Array,
        block: Array,
    ) -> Array:
        """`scatter(source, block)` as on a TPU, which never selects the padding that halos hold.

        The padding repeats the row at the dim's end, which then gets whatever lands in it.
        """
        edges = []
        for dim, (windows, rows) in tilings.items():
            factor = self.dims[dim]
            geometry = self.geometries[dim]
            if max(shards.params["padding"][dim]) > 0:
                edges.append((dim, shards.rows(factor, rows), geometry.size))
                # A window of padding alone has no row to select.
                last = shards.rows(factor, windows) * geometry.stride + geometry.extent - 1
                reach = geometry.size + geometry.extent - 1
                source = blocks.within(source, dim, last - geometry.low, reach, blocks.zero(source))

        def repeated(x: Array) -> Array:
            for dim, rows, size in edges:
                for is_beyond, edge in ((rows < 0, 0), (rows >= size, size - 1)):
                    row = lax.dynamic_index_in_dim(x, jnp.maximum(edge - rows[0], 0), dim)
                    x = blocks.select(blocks.along(~is_beyond, dim, x.ndim), x, row)
            return x

        return jax.linear_transpose(repeated, block)(scatter(source, repeated(block)))[0]


def scattering_tilings(
    geometry: Geometry, shards: int, own: Tiling
) -> tuple[Tiling, Tiling] | None:
    """For a pooling's gradient in the tiling `own`: the windows that reach it, and their rows."""
    low = geometry.low
    stride = geometry.stride
    extent = geometry.extent
    first = -((extent - 1 - own.start - low) // stride)
    last = (own.start + own.length - 1 + low) // stride
    if own.step % stride or last < first:
        return None
    rows = Tiling(first * stride - low, own.step, (last - first) * stride + extent)
    return Tiling(first, own.step // stride, last - first + 1), rows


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
