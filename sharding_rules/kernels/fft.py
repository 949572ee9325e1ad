"""An fft over several dims, of which the first stays sharded."""

import jax.numpy as jnp
from jax import Array, lax

from sharding_rules.kernels import collectives
from sharding_rules.kernels.shards import Shards
from sharding_rules.planning.factors import Factor


def slabs(factor: Factor, dim: int, shards: Shards, block: Array) -> Array:
    """Transforms the later dims in place, and `dim` between two all-to-alls."""
    if not (axes := shards.axes(factor)):
        return shards.bind(block)
    kind, (length, *others) = shards.params["fft_type"], shards.params["fft_lengths"]
    is_inverse = kind in (lax.FftType.IFFT, lax.FftType.IRFFT)

    def across(x: Array) -> Array:
        size = x.shape[dim + 1]
        padding = [(0, -size % shards.count(factor) * (d == dim + 1)) for d in range(x.ndim)]
        x = jnp.moveaxis(collectives.all_to_all(jnp.pad(x, padding), axes, dim + 1, dim), dim, -1)
        x = lax.fft(x, lax.FftType.IFFT if is_inverse else lax.FftType.FFT, (length,))
        x = collectives.all_to_all(jnp.moveaxis(x, -1, dim), axes, dim, dim + 1)
        return lax.slice_in_dim(x, 0, size, axis=dim + 1)

    if is_inverse:
        return lax.fft(across(block), kind, tuple(others))
    return across(lax.fft(block, kind, tuple(others)))
