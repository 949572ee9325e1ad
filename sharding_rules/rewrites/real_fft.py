"""Does a real transform along a sharded dim as a complex one, which has a kernel for that."""

import jax.numpy as jnp
from jax import Array, lax

from sharding_rules import avals
from sharding_rules.analyses import shard_counts
from sharding_rules.analyses.view import View
from sharding_rules.private import core
from sharding_rules.rewrites.rewrite import Match, Obstacle, Rewrite, Site


def match(view: View, eqn: core.JaxprEqn) -> Match:
    kind = eqn.params["fft_type"]
    lengths = eqn.params["fft_lengths"]
    if len(lengths) != 1 or kind not in (lax.FftType.RFFT, lax.FftType.IRFFT):
        return None
    (size,) = lengths
    (operand,), _ = avals.of_equation(eqn)
    dim = operand.ndim - 1
    batch = operand.size // operand.shape[dim]

    # No type shards a spectrum's odd length, so the schedule may have it on any axes.
    typed = shard_counts.of(view, eqn.invars[0], dim)
    grid = avals.grid_of(view.options.mesh)
    counts = [typed] if typed > 1 else [grid.devices, *grid.sizes.values()]
    counts = [count for count in counts if batch % count]  # or else the batch can take the axes
    if all(size % count**2 for count in counts):
        reason = f"the square of {typed} shards does not divide the length {size}"
        return Obstacle(reason) if typed in counts else None

    def forward(x: Array) -> Array:
        spectrum = lax.fft(lax.complex(x, jnp.zeros_like(x)), lax.FftType.FFT, (size,))
        return lax.slice_in_dim(spectrum, 0, size // 2 + 1, axis=dim)

    def inverse(x: Array) -> Array:
        """The mirrored half adds the conjugate of what the inner terms give."""
        places = lax.broadcasted_iota(int, (1,) * dim + (size,), dim)
        x = lax.pad(x, x.dtype.type(0), [(0, 0, 0)] * dim + [(0, size - x.shape[dim], 0)])
        x = jnp.where((places == 0) | (2 * places == size), x.real, 2 * x)
        return lax.fft(x, lax.FftType.IFFT, (size,)).real

    return Site(lambda edit: edit.replace(eqn, forward if kind == lax.FftType.RFFT else inverse))


REWRITE = Rewrite("real fft as a complex one", [lax.fft_p], match)
