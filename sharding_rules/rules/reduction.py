"""Ops that reduce dims away."""

import math
from collections.abc import Sequence
from functools import partial

import jax.numpy as jnp
from jax.core import ShapedArray

from sharding_rules import avals
from sharding_rules.ir import resharding
from sharding_rules.ir.rule import Combine, Factor, Kernel, Kind, Rule
from sharding_rules.kernels import bits, order
from sharding_rules.private import Fn
from sharding_rules.registry import Results, built_in, register


def reduce(combine: Combine, operand: ShapedArray, *, axes: Sequence[int], **_: object) -> Rule:
    """The reduced dims are a reduction; the others are parallel."""
    if combine != "sum" and jnp.issubdtype(operand.dtype, jnp.complexfloating):
        return _merged([operand], 1, axes)
    dims, kept = _reduced(operand, axes)
    return Rule([dims], [kept], combine=combine, native=True, linear=[(0,)] * (combine == "sum"))


register(built_in("reduce_sum", sums_in_f32=True), partial(reduce, "sum"))
for _kind in ("max", "min"):
    register(built_in(f"reduce_{_kind}", shares_ties=True), partial(reduce, _kind))


def pooled(keeps_off_auto: bool, operand: ShapedArray, *, axes: Sequence[int], **_: object) -> Rule:
    """Along the reduced dims, the shards pool their partial results."""
    # In f16 or f8, XLA's partial products could overflow.
    return _merged([operand], 1, axes, keeps_off_auto=keeps_off_auto or bits.may_overflow(operand))


register(built_in("reduce_prod"), partial(pooled, False))
register(built_in("reduce_xor"), partial(pooled, True))


def bitwise(combine: Combine, operand: ShapedArray, *, axes: Sequence[int], **_: object) -> Rule:
    """The reduced dims are a reduction for bools; for integers the shards pool their results."""
    if operand.dtype == bool:
        return reduce(combine, operand, axes=axes)
    return _merged([operand], 1, axes)


register(built_in("reduce_and"), partial(bitwise, "min"))
register(built_in("any_example reduce_or"), partial(bitwise, "max"))


def arg_extreme(kind: str, operand: ShapedArray, *, axes: Sequence[int], **_: object) -> Rule:
    """Along the searched dim, the shards pool their best value and its index."""
    (axis,) = axes
    dims, kept = _reduced(operand, axes)
    width = 1 + 4 / operand.dtype.itemsize
    kernel = Kernel("merge", lambda n: [(n - 1) * width], resharding.ALL_GATHER, takes_tail=True)
    dims[axis] = Factor(Kind.KERNEL, kernel=kernel)
    return Rule([dims], [kept], partial(order.arg_extreme, kind, dims[axis], axis), native=True)


register(built_in("argmax"), partial(arg_extreme, "max"))
register(built_in("argmin"), partial(arg_extreme, "min"))


@register(built_in("reduce"))
def general(
    *operands: ShapedArray, results: Results, dimensions: Sequence[int], **_: object
) -> Rule:
    """Along the reduced dims, the shards pool their partial results."""
    return _merged(operands, len(results), dimensions, order.general_reduction)


def _merged(
    operands: Sequence[ShapedArray],
    count: int,
    axes: Sequence[int],
    merge: Fn = order.merged_reduction,
    keeps_off_auto: bool = True,
) -> Rule:
    shape = operands[0].shape

    def merged(dim: int) -> Factor:
        others = (shape[d] // avals.shard_count(operands[0], d) for d in axes if d != dim)
        width = bits.widening(operands[0]) if merge is order.merged_reduction else 1
        share = width / (math.prod(others) or 1)
        kernel = Kernel("merge", lambda n: [(n - 1) * share] * count, resharding.ALL_GATHER)
        return Factor(Kind.KERNEL, kernel=kernel)

    dims, kept = _reduced(operands[0], axes)
    dims = [merged(d) if d in axes else factor for d, factor in enumerate(dims)]
    # XLA reduces across devices by only a few functions, and counts an initial value on each.
    unknown = [dims[d] for d in axes] if keeps_off_auto else []
    described = [dims] * count + [[]] * (len(operands) - count)
    return Rule(described, [kept] * count, partial(merge, dims), native=True, no_auto=unknown)


def _reduced(operand: ShapedArray, axes: Sequence[int]) -> tuple[list[Factor], list[Factor]]:
    dims = [Factor(Kind.REDUCTION if d in axes else Kind.PARALLEL) for d in range(operand.ndim)]
    return dims, [factor for factor in dims if factor.kind is Kind.PARALLEL]
