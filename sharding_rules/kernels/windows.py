"""Windowed reductions, and their derivatives, on blocks with halos."""

import dataclasses
from collections.abc import Mapping, Sequence
from functools import partial
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np
from jax import Array, lax

from sharding_rules.kernels import blocks, halo
from sharding_rules.kernels.shards import Shards
from sharding_rules.planning.factors import Factor, Kind
from sharding_rules.planning.spans import Window


def identity(kind: str, like: Array) -> Array:
    """The value that leaves a "sum", "max" or "min" as it is."""
    dtype, low = like.dtype, kind == "max"
    if kind == "sum":
        return blocks.zero(like)
    if dtype == np.bool_:
        return jnp.asarray(not low)
    if jnp.issubdtype(dtype, jnp.integer):
        return jnp.asarray(jnp.iinfo(dtype).min if low else jnp.iinfo(dtype).max, dtype)
    end: Any = np.array(-np.inf if low else np.inf).astype(dtype)
    if not np.isinf(end):  # some 8-bit floats have no infinity
        end = jnp.finfo(dtype).min if low else jnp.finfo(dtype).max
    return jnp.asarray(end, dtype)


@dataclasses.dataclass(frozen=True)
class Pooling:
    """The local programs of one windowed op."""

    dims: Sequence[Factor]
    geometries: Mapping[int, halo.Geometry]

    def reduce(self, kind: str, shards: Shards, block: Array) -> Array:
        found = halo.windows(shards, self.dims, self.geometries)
        sizes = tuple(
            block.shape[dim] if self.dims[dim].kind is Kind.REDUCTION else size
            for dim, size in enumerate(shards.params["window_dimensions"])
        )
        block = halo.extend(shards, self.dims, found, block, identity(kind, block))
        return shards.bind(block, padding=_padding(shards, found), window_dimensions=sizes)

    def reduce_general(self, shards: Shards, *args: Array) -> Sequence[Array]:
        found, half = halo.windows(shards, self.dims, self.geometries), len(args) // 2
        starts = args[half:]
        operands = [
            halo.extend(shards, self.dims, found, block, start)
            for block, start in zip(args[:half], starts, strict=True)
        ]
        if not any(max(shards.params["padding"][dim]) > 0 for dim in found):
            return shards.bind(*operands, *starts, padding=_padding(shards, found))
        # XLA skips padding, which shows if the initial value is not the reducer's identity.
        real: Any = True
        for dim, (span, _) in found.items():
            rows = span.start + shards.index(self.dims[dim]) * span.step + jnp.arange(span.length)
            real &= blocks.along((rows >= 0) & (rows < span.size), dim, args[0].ndim)
        return lax.reduce_window(
            (jnp.broadcast_to(real, operands[0].shape), *operands),
            (jnp.asarray(True), *starts),
            partial(_skip_padding, shards.params),
            shards.params["window_dimensions"],
            shards.params["window_strides"],
            _padding(shards, found),
            shards.params["base_dilation"],
            shards.params["window_dilation"],
        )[1:]

    def select_and_gather(self, kind: str, shards: Shards, tangent: Array, block: Array) -> Array:
        found = halo.windows(shards, self.dims, self.geometries)
        return shards.bind(
            halo.extend(shards, self.dims, found, tangent, blocks.zero(tangent)),
            halo.extend(shards, self.dims, found, block, identity(kind, block)),
            padding=_padding(shards, found),
        )

    def select_and_scatter(self, kind: str, shards: Shards, source: Array, block: Array) -> Array:
        found = halo.windows(shards, self.dims, self.geometries)
        extended = halo.extend(shards, self.dims, found, block, identity(kind, block))
        scattered = shards.bind(source, extended, padding=_padding(shards, found))
        if not found:
            return scattered
        # Only numbers have a transpose.
        dtype = jnp.int32 if block.dtype == bool else block.dtype
        folded = halo.fold(shards, self.dims, found, block.astype(dtype), scattered.astype(dtype))
        return folded.astype(block.dtype)


def _padding(shards: Shards, found: Mapping[int, Window]) -> tuple[tuple[int, int], ...]:
    return halo.padding(shards.params["padding"], found)


def _skip_padding(
    params: Mapping[str, Any], left: Sequence[Array], right: Sequence[Array]
) -> tuple[Array, ...]:
    """The op's reducer, on values that each come after a flag for whether they are real."""
    joined = jax.core.eval_jaxpr(params["jaxpr"], params["consts"], *left[1:], *right[1:])
    return left[0] | right[0], *(
        lax.select(left[0] & right[0], both, lax.select(left[0], a, b))
        for both, a, b in zip(joined, left[1:], right[1:], strict=True)
    )
