"""Windowed reductions, and the primitives behind their derivatives."""

from collections.abc import Sequence
from functools import partial

import jax
import jax.numpy as jnp
from jax import lax
from jax.core import ShapedArray

from sharding_rules.ir.rule import Combine, Factor, Kind, Rule, whole
from sharding_rules.ir.spans import Geometry
from sharding_rules.kernels import bits, halo
from sharding_rules.kernels.windows import Pooling, scattering_tilings
from sharding_rules.private import Param, Params
from sharding_rules.registry import Results, built_in, register
from sharding_rules.rules import flops

_windowed = partial(built_in, flops=flops.of_windows)


def monoid(kind: Combine, operand: ShapedArray, *, results: Results, **params: Param) -> Rule:
    """A windowed dim needs a halo, or is a reduction if one window covers it."""
    ordered = kind == "sum" or not jnp.issubdtype(operand.dtype, jnp.complexfloating)
    pooling = _pooling(operand, results[0], params, trips=(1,), reduces=ordered)
    result = [whole() if f.kind is Kind.REDUCTION else f for f in pooling.dims]
    return Rule([pooling.dims], [result], partial(pooling.reduce, kind), kind, native=True)


register(_windowed("reduce_window_sum", sums_in_f32=True), partial(monoid, "sum"))
register(_windowed("reduce_window_max"), partial(monoid, "max"))
register(_windowed("reduce_window_min"), partial(monoid, "min"))


@register(_windowed("reduce_window"))
def general(*operands: ShapedArray, results: Results, **params: Param) -> Rule:
    """A windowed dim needs a halo of every operand."""
    count = len(results)
    pooling = _pooling(operands[0], results[0], params, trips=(1,) * count)
    described = [pooling.dims] * count + [[]] * count
    # XLA fills a halo's padding with the init, which need not be the reducer's identity.
    windowed = [pooling.dims[dim] for dim in pooling.geometries]
    return Rule(described, [pooling.dims] * count, pooling.reduce_general, no_auto=windowed)


@register(_windowed("select_and_gather_add"))
def select_and_gather(
    tangent: ShapedArray, operand: ShapedArray, *, results: Results, **params: Param
) -> Rule:
    """A windowed dim needs a halo of the operand and of its tangent."""
    pooling = _pooling(operand, results[0], params, trips=(1, 1))
    local = partial(pooling.select_and_gather, _extreme(params))
    return Rule([pooling.dims] * 2, [pooling.dims], local, leader=1)


@register(_windowed("select_and_scatter_add"))
def select_and_scatter_add(source: ShapedArray, operand: ShapedArray, **params: Param) -> Rule:
    """A windowed dim needs a halo of the operand, and sends back what lands in it."""
    pooling = _pooling(operand, source, params, trips=(0, 1, bits.widening(operand)), scatters=True)
    local = partial(pooling.select_and_scatter, _extreme(params))
    # Before jax 0.12.1, XLA loses a part of what overlapping windows send across a shard's edge.
    windows = zip(pooling.dims, params["window_dimensions"], params["window_strides"], strict=True)
    overlapping = [factor for factor, width, stride in windows if width > stride]
    no_auto = overlapping if jax.__version_info__ < (0, 12, 1) else []
    return Rule([pooling.dims] * 2, [pooling.dims], local, leader=1, no_auto=no_auto)


@register(_windowed("select_and_scatter"))
def select_and_scatter(
    operand: ShapedArray, source: ShapedArray, _: ShapedArray, **params: Param
) -> Rule:
    """Windowed dims are whole; the others are parallel."""
    dims = [whole() if f.kernel else f for f in _pooling(operand, source, params, trips=()).dims]
    return Rule([dims, dims, []], [dims], leader=0)


def _extreme(params: Params) -> str:
    return "max" if params["select_prim"] is lax.ge_p else "min"


def _pooling(
    operand: ShapedArray,
    pooled: ShapedArray,
    params: Params,
    trips: Sequence[float],
    reduces: bool = False,
    scatters: bool = False,
) -> Pooling:
    dims = []
    geometries = {}
    ones = (1,) * operand.ndim
    for dim, size in enumerate(operand.shape):
        width = params["window_dimensions"][dim]
        stride = params["window_strides"][dim]
        dilation, spacing = (
            params.get(name, ones)[dim] for name in ("base_dilation", "window_dilation")
        )
        low, high = params["padding"][dim]
        plain = (low, high, dilation) == (0, 0, 1)
        if plain and width == stride == 1:
            dims.append(Factor())
        elif plain and reduces and (width, spacing) == (size, 1):
            dims.append(Factor(Kind.REDUCTION))
        else:
            extent = (width - 1) * spacing + 1
            geometries[dim] = Geometry(size, pooled.shape[dim], low, dilation, stride, extent)
            reach = partial(scattering_tilings, geometries[dim]) if scatters else None
            dims.append(halo.factor(geometries[dim], trips, reach=reach))
    return Pooling(dims, geometries)
