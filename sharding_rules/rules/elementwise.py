"""Ops whose result at each position depends on the operands at that position."""

import dataclasses
from typing import Any

from jax.core import ShapedArray

from sharding_rules.planning.factors import Rule, parallel_dims, whole, whole_dims
from sharding_rules.rules.table import Results, rule

_POINTWISE = """
    abs acos acosh acospi add add_any and asin asinh asinpi atan atan2 atan2pi atanh atanpi
    bessel_i0e bessel_i1e cbrt ceil clamp clz complex conj convert_element_type copy cos cosh cospi
    digamma div eq eq_to erf erf_inv erfc exp exp2 exp2m1 expm1 floor fma fmuladd ge gt imag
    integer_pow is_finite le le_to lgamma log log1p log2 log2p1 logistic lt lt_to max min mul mulhi
    ne neg nextafter not one_minus_square or polygamma polynomial population_count pow real
    reduce_precision rem round rsqrt select_n shift_left shift_right_arithmetic shift_right_logical
    sign sin sinh sinpi sqrt square sub tan tanh tanpi xor zeta
    philox2x32 philox4x32 random_clone random_fold_in random_seed threefry2x32 threefry4x32
"""


@rule(*_POINTWISE.split())
def pointwise(*operands: ShapedArray, results: Results, **_: Any) -> Rule:
    """Every dim is parallel. Scalars and dims of size 1 are broadcast."""
    shape, dims = results[0].shape, parallel_dims(results[0])
    return Rule(
        operands=[
            [dims[d] if x.shape[d] == shape[d] else whole() for d in range(-x.ndim, 0)]
            for x in operands
        ],
        results=[dims] * len(results),
        native=True,
    )


@rule("igamma", "igammac", "igamma_grad_a", "random_gamma_grad", "regularized_incomplete_beta")
def iterated(*operands: ShapedArray, results: Results, **_: Any) -> Rule:
    """Every dim is parallel, and each device iterates until its own elements converge."""
    return dataclasses.replace(pointwise(*operands, results=results), native=False)


@rule("reshard")
def reshard(operand: ShapedArray, **_: Any) -> Rule:
    """Slices, all-to-alls and permutes come before any gather, so no whole copy is made."""
    dims = parallel_dims(operand)
    return Rule([dims], [dims], local=lambda shards, block: block, native=True)


@rule("bitcast_convert_type", "random_wrap", "random_unwrap", "to_edtype", "from_edtype")
def reinterpret(operand: ShapedArray, *, results: Results, **_: Any) -> Rule:
    """The leading dims are parallel; those that make up one element are whole."""
    (result,) = results
    shared = parallel_dims(min(operand, result, key=lambda x: x.ndim))
    before, after = (shared + whole_dims(x.ndim - len(shared)) for x in (operand, result))
    return Rule([before], [after], native=True)
