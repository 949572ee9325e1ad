"""An fft of a block, and those whose first dim stays sharded."""

import math
from collections.abc import Sequence

import jax
import jax.numpy as jnp
from jax import Array, lax

from sharding_rules.ir.rule import Factor
from sharding_rules.kernels import collectives, platform
from sharding_rules.kernels.shards import Shards


def transform(shards: Shards, block: Array) -> Array:
    """The op itself, on a block whose transformed dims are whole."""
    return _fft(block, shards.params["fft_type"], shards.params["fft_lengths"])


def _fft(x: Array, kind: lax.FftType, lengths: Sequence[int]) -> Array:
    batch = x.shape[: -len(lengths)]
    signal = x.shape[-len(lengths) :]
    if len(batch) < 2 or not (platform.is_cpu() and jax.sharding.get_abstract_mesh().auto_axes):
        return lax.fft(x, kind, lengths)
    # If XLA gathers an Auto axis from any dim but the first, the fft inherits a layout that it
    # cannot run (jax 0.10).
    out = lax.fft(x.reshape(math.prod(batch), *signal), kind, lengths)
    return out.reshape(*batch, *out.shape[1:])


def in_steps(factor: Factor, shards: Shards, block: Array) -> Array:
    """A complex transform of one dim, as a matrix with a row for each shard.

    It transforms the columns, turns each element, transforms the rows, and transposes.
    """
    if not (axes := shards.axes(factor)):
        return transform(shards, block)
    kind = shards.params["fft_type"]
    count = shards.count(factor)
    dim = block.ndim - 1
    batch = block.shape[:-1]
    length = block.shape[-1]
    width = length // count
    sign = 1 if kind == lax.FftType.IFFT else -1

    def exchanged(x: Array) -> Array:
        return collectives.all_to_all(x.reshape(*batch, count, width), axes, dim, dim)

    columns = _fft(exchanged(block).mT, kind, (count,)).mT
    turns = shards.arange(count)[:, None] * (shards.index(factor) * width + shards.arange(width))
    angles = turns.astype(block.real.dtype) * (sign * 2 * math.pi / (length * count))
    row = exchanged(columns * lax.complex(jnp.cos(angles), jnp.sin(angles))).reshape(block.shape)
    return exchanged(_fft(row, kind, (length,))).mT.reshape(block.shape)


def slabs(factor: Factor, dim: int, shards: Shards, block: Array) -> Array:
    """Transforms the later dims in place, and `dim` between two all-to-alls."""
    if not (axes := shards.axes(factor)):
        return transform(shards, block)
    kind = shards.params["fft_type"]
    length, *others = shards.params["fft_lengths"]
    is_inverse = kind in (lax.FftType.IFFT, lax.FftType.IRFFT)

    def across(x: Array) -> Array:
        size = x.shape[dim + 1]
        padding = [(0, -size % shards.count(factor) * (d == dim + 1)) for d in range(x.ndim)]
        x = jnp.moveaxis(collectives.all_to_all(jnp.pad(x, padding), axes, dim + 1, dim), dim, -1)
        x = _fft(x, lax.FftType.IFFT if is_inverse else lax.FftType.FFT, (length,))
        x = collectives.all_to_all(jnp.moveaxis(x, -1, dim), axes, dim, dim + 1)
        return lax.slice_in_dim(x, 0, size, axis=dim + 1)

    if is_inverse:
        return _fft(across(block), kind, tuple(others))
    return across(_fft(block, kind, tuple(others)))
