"""Ops that depend on the order of a dim."""

import math
from collections.abc import Callable, Iterator
from functools import partial
from typing import cast

import jax.numpy as jnp
from jax import Array, lax
from jax.core import ShapedArray

from sharding_rules import avals
from sharding_rules.ir import resharding
from sharding_rules.ir.rule import Factor, Kernel, Kind, Rule, parallel_dims, whole
from sharding_rules.kernels import bits, order, sorting
from sharding_rules.kernels.windows import identity
from sharding_rules.private import Param
from sharding_rules.registry import built_in, register
from sharding_rules.rules import flops


def cumulative(
    join: Callable[[Array, Array], Array],
    neutral: Callable[[Array], Array],
    operand: ShapedArray,
    *,
    axis: int,
    reverse: bool,
    **_: object,
) -> Rule:
    """Along the accumulated dim, each shard needs the totals of those before it."""
    dims = parallel_dims(operand)
    width = bits.widening(operand)
    kernel = Kernel("prefix", lambda n: [(n - 1) * width], resharding.ALL_GATHER, takes_tail=True)
    dims[axis] = Factor(Kind.KERNEL, kernel=kernel)
    return Rule([dims], [dims], partial(order.cumulative, dims[axis], axis, reverse, join, neutral))


register(built_in("cumsum"), partial(cumulative, lax.add, partial(identity, "sum")))
register(built_in("cumprod"), partial(cumulative, lax.mul, partial(jnp.ones_like, shape=())))
register(built_in("cummax"), partial(cumulative, lax.max, partial(identity, "max")))
register(built_in("cummin"), partial(cumulative, lax.min, partial(identity, "min")))
register(built_in("cumlogsumexp"), partial(cumulative, jnp.logaddexp, partial(identity, "max")))


@register(built_in("sort", flops=flops.of_sort))
def sort(*operands: ShapedArray, **params: Param) -> Rule | list[Rule]:
    """Rows are independent. Each has its whole sorted dim, unless its shards merge in pairs."""
    dim = params["dimension"]
    first = operands[0]
    dims = parallel_dims(first, whole={dim})
    size = first.shape[dim]
    local = order.sort_as_bytes if any(bits.has_two_bits(x.dtype) for x in operands) else None
    plain = Rule([dims] * len(operands), [dims] * len(operands), local)
    if not avals.explicit_mesh(operands) or any(
        bits.is_packed(x) or bits.is_key(x) for x in operands
    ):
        return plain
    if not params["is_stable"] and len(operands) > params["num_keys"]:
        return plain  # only XLA's own sort leaves ties in one device's order
    width = 1 + 4 / first.dtype.itemsize if sorting.needs_places(operands, params, size) else 1
    if len(operands) == width == 1 and params["is_stable"]:
        width = bits.widening(first)

    def stages(count: int) -> int:
        return len(sorting.network(count))

    def rows(count: int) -> list[float]:
        return [stages(count) * size / count * n for n in [width, *[1] * (len(operands) - 1)]]

    def effort(count: int) -> float:
        """Each stage sorts a shard again."""
        return (1 + stages(count)) * (math.log(size / count, size)) ** 2

    merged = Factor(Kind.KERNEL, kernel=Kernel("merge", rows, rounds=stages, effort=effort))
    dims = [*dims[:dim], merged, *dims[dim + 1 :]]
    return [
        plain,
        Rule([dims] * len(operands), [dims] * len(operands), partial(sorting.sort, merged)),
    ]


@register(built_in("top_k", flops=flops.of_top_k))
def top_k(operand: ShapedArray, *, k: int, axis: int, **_: object) -> Rule:
    """Along the searched dim, the shards pool their best values and indices."""

    def candidates(count: int) -> list[float]:
        return [
            (count - 1) * min(k, operand.shape[axis] // count) * (1 + 4 / operand.dtype.itemsize)
        ]

    dims = parallel_dims(operand)
    result = [*dims[:axis], whole(), *dims[axis + 1 :]]
    dims[axis] = Factor(Kind.KERNEL, kernel=Kernel("merge", candidates, resharding.ALL_GATHER))
    local = partial(order.top_k, dims[axis], axis, k)
    return Rule([dims], [result] * 2, local, successors={dims[axis]: result[axis]})


@register(built_in("approx_top_k", flops=flops.of_top_k))
def approx_top_k(
    operand: ShapedArray, *, k: int, reduction_dimension: int, aggregate_to_topk: bool, **_: object
) -> Iterator[Rule]:
    """Rows are independent. Each has its whole searched dim, unless a schedule pools the best."""
    dims = parallel_dims(operand, whole={reduction_dimension})
    yield Rule([dims], [dims] * 2)
    if aggregate_to_topk:  # it then gives exactly k values
        yield cast(Rule, top_k(operand, k=k, axis=reduction_dimension % operand.ndim))
