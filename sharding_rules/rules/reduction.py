"""Ops that reduce dims away."""

from collections.abc import Sequence
from typing import Any

import jax.numpy as jnp
from jax.core import ShapedArray

from sharding_rules.planning.factors import Combine, Factor, Kind, Rule
from sharding_rules.rules.table import Results, family, rule


def reduce(combine: Combine, operand: ShapedArray, *, axes: Sequence[int], **_: Any) -> Rule:
    """The reduced dims are a reduction; the others are parallel."""
    if combine != "sum" and not jnp.issubdtype(operand.dtype, jnp.floating):
        combine = "compiler"
    dims, kept = _reduced(operand, axes)
    return Rule([dims], [kept], combine=combine, native=True)


family(reduce, reduce_sum="sum", reduce_max="max", reduce_min="min")
family(
    reduce, **dict.fromkeys(["reduce_prod", "reduce_and", "reduce_or", "reduce_xor"], "compiler")
)
family(reduce, argmax="compiler", argmin="compiler")


@rule("reduce")
def general(*operands: ShapedArray, results: Results, dimensions: Sequence[int], **_: Any) -> Rule:
    """The reduced dims of every operand are a reduction; the others are parallel."""
    (dims, kept), count = _reduced(operands[0], dimensions), len(results)
    return Rule([dims] * count + [[]] * count, [kept] * count, combine="compiler")


def _reduced(operand: ShapedArray, axes: Sequence[int]) -> tuple[list[Factor], list[Factor]]:
    dims = [Factor(Kind.REDUCTION if d in axes else Kind.PARALLEL) for d in range(operand.ndim)]
    return dims, [factor for factor in dims if factor.kind is Kind.PARALLEL]
