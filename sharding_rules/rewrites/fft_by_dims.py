"""Transforms one dim at a time, so that a spectrum can stay sharded the other way."""

import jax.numpy as jnp
from jax import Array, lax

from sharding_rules.analyses.view import View
from sharding_rules.private import core
from sharding_rules.rewrites.rewrite import Match, Rewrite, Site, When


def match(view: View, eqn: core.JaxprEqn) -> Match:
    kind = eqn.params["fft_type"]
    lengths = eqn.params["fft_lengths"]
    if len(lengths) < 2:
        return None
    is_inverse = kind in (lax.FftType.IFFT, lax.FftType.IRFFT)
    complex_kind = lax.FftType.IFFT if is_inverse else lax.FftType.FFT
    leading = range(-len(lengths), -1)

    def along(x: Array, dim: int) -> Array:
        x = lax.fft(jnp.moveaxis(x, dim, -1), complex_kind, (lengths[dim],))
        return jnp.moveaxis(x, -1, dim)

    # Only the last dim may be real, so it comes first, or last in an inverse.
    def forward(x: Array) -> Array:
        x = lax.fft(x, kind, lengths[-1:])
        for dim in reversed(leading):
            x = along(x, dim)
        return x

    def inverse(x: Array) -> Array:
        for dim in leading:
            x = along(x, dim)
        return lax.fft(x, kind, lengths[-1:])

    return Site(lambda edit: edit.replace(eqn, inverse if is_inverse else forward))


REWRITE = Rewrite("fft by dims", [lax.fft_p], match, When.SOLVING)
