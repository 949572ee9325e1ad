"""`jax.image.resize`, which hides in a matrix of floats that each pixel reads only a few others."""

import contextvars

from sharding_rules import avals
from sharding_rules.private import Fn, Param, Value
from sharding_rules.tracing import band
from sharding_rules.tracing.band import Band

_on_explicit_axes = contextvars.ContextVar("resizing on Explicit axes", default=False)

SLACK = 1e-6
"""By what part of a dim's size a sample's place may be off, in f32."""


def resize(stock: Fn, x: Value, /, *args: Param, **options: Param) -> Value:
    """Hooks `_scale_and_translate`, to tell `weights` whether the image is on Explicit axes."""
    token = _on_explicit_axes.set(avals.type_of(x) is not None)
    try:
        return stock(x, *args, **options)
    finally:
        _on_explicit_axes.reset(token)


def weights(
    stock: Fn,
    input_size: Param,
    output_size: Param,
    scale: Param,
    translation: Param,
    kernel: Param,
    antialias: bool,
    edge_padding: bool,
    radius: int | None,
) -> Value:
    """Hooks `compute_weight_mat`. Where the scale is a number, it marks the result as a band."""
    matrix = stock(
        input_size, output_size, scale, translation, kernel, antialias, edge_padding, radius
    )
    is_static = isinstance(scale, float) and isinstance(translation, float)
    if not (_on_explicit_axes.get() and is_static and radius and scale > 0):
        return matrix
    slope = 1 / scale
    reach = radius * max(slope, 1) if antialias else radius
    reach = max(reach, (1 + slope) / 2)  # the method "area" takes every pixel that one overlaps
    offset = (0.5 - translation) * slope - 0.5
    return band.marked(matrix, Band(slope, offset, reach + SLACK * input_size))
