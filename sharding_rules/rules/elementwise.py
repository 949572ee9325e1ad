"""Ops whose result at each position depends on the operands at that position."""

import dataclasses
from collections.abc import Sequence
from functools import partial

import jax.numpy as jnp
from jax.core import ShapedArray

from sharding_rules.ir.rule import Rule, parallel_dims, whole, whole_dims
from sharding_rules.registry import Results, built_in, register

_POINTWISE = """
    abs acos acosh acospi and asin asinh asinpi atan atan2 atan2pi atanh atanpi bessel_i0e
    bessel_i1e cbrt ceil clz cos cosh cospi digamma eq eq_to erf erf_inv erfc exp exp2 exp2m1
    expm1 floor fma fmuladd ge gt integer_pow is_finite le le_to lgamma log log1p log2 log2p1
    logistic lt lt_to mulhi ne nextafter not one_minus_square or polygamma polynomial
    population_count pow reduce_precision rem round rsqrt shift_left shift_right_arithmetic
    shift_right_logical sign sin sinh sinpi sqrt square tan tanh tanpi xor zeta
    philox2x32 philox4x32 random_clone random_fold_in random_seed threefry2x32 threefry4x32
"""


@register(built_in(_POINTWISE))
def pointwise(*operands: ShapedArray, results: Results, **_: object) -> Rule:
    """Every dim is parallel. Scalars and dims of size 1 are broadcast."""
    return _pointwise(operands, results)


register(built_in("clamp max min", shares_ties=True), pointwise.rule)


def _pointwise(operands: Sequence[ShapedArray], results: Results) -> Rule:
    shape = results[0].shape
    dims = parallel_dims(results[0])
    return Rule(
        operands=[
            [dims[d] if x.shape[d] == shape[d] else whole() for d in range(-x.ndim, 0)]
            for x in operands
        ],
        results=[dims] * len(results),
        native=True,
    )


def linear(
    sets: Sequence[Sequence[int]], *operands: ShapedArray, results: Results, **_: object
) -> Rule:
    """Every dim is parallel, and partial sums of floats can pass through."""
    rule = _pointwise(operands, results)
    values = [*(operands[index] for group in sets for index in group), *results]
    is_linear = all(jnp.issubdtype(x.dtype, jnp.inexact) for x in values)
    return dataclasses.replace(rule, linear=sets) if is_linear else rule


register(built_in("add add_any sub", adds=True), partial(linear, [(0, 1)]))
register(built_in("complex"), partial(linear, [(0, 1)]))
register(built_in("conj copy imag neg real"), partial(linear, [(0,)]))
register(built_in("div", divides=True), partial(linear, [(0,)]))
register(built_in("mul"), partial(linear, [(0,), (1,)]))
register(built_in("convert_element_type", copies=True), partial(linear, [(0,)]))


@register(built_in("select_n"))
def select_n(which: ShapedArray, *cases: ShapedArray, results: Results, **_: object) -> Rule:
    """Every dim is parallel, so the predicate and the cases meet in one sharding."""
    return linear([tuple(range(1, len(cases) + 1))], which, *cases, results=results)


@register(built_in("igamma igammac igamma_grad_a random_gamma_grad regularized_incomplete_beta"))
def iterated(*operands: ShapedArray, results: Results, **_: object) -> Rule:
    """Every dim is parallel, and each device iterates until its own elements converge."""
    return dataclasses.replace(_pointwise(operands, results), native=False)


@register(built_in("reshard", only_moves=True, copies=True))
def reshard(operand: ShapedArray, **_: object) -> Rule:
    """Slices, all-to-alls and permutes come before any gather, so no whole copy is made."""
    dims = parallel_dims(operand)
    return Rule([dims], [dims], local=lambda shards, block: block, native=True, linear=[(0,)])


@register(built_in("mark_varying pvary", copies=True))
def marked(operand: ShapedArray, **_: object) -> Rule:
    """It only says along which manual axes its operand varies, so every dim is parallel."""
    return reshard(operand)  # type: ignore[return-value]


@register(built_in("band_matrix"))
def band_matrix(operand: ShapedArray, **_: object) -> Rule:
    """It only says where its operand is zero, so every dim is parallel."""
    return reshard(operand)  # type: ignore[return-value]


@register(built_in("bitcast_convert_type random_wrap random_unwrap to_edtype from_edtype"))
def reinterpret(operand: ShapedArray, *, results: Results, **_: object) -> Rule:
    """The leading dims are parallel; those that make up one element are whole."""
    (result,) = results
    shared = parallel_dims(min(operand, result, key=lambda x: x.ndim))
    before, after = (shared + whole_dims(x.ndim - len(shared)) for x in (operand, result))
    return Rule([before], [after], native=True)
