"""Dot products."""

import math
from collections.abc import Sequence
from typing import Any

import jax.numpy as jnp
from jax import Array
from jax.core import ShapedArray

from sharding_rules.kernels.shards import Shards
from sharding_rules.planning.factors import (
    Factor,
    Kernel,
    Kind,
    Rule,
    parallel_dims,
    whole,
    whole_dims,
)
from sharding_rules.registry import Results, built_in, register

Numbers = tuple[tuple[Sequence[int], Sequence[int]], tuple[Sequence[int], Sequence[int]]]


@register(built_in("dot_general", accumulates=True))
def dot_general(
    lhs: ShapedArray, rhs: ShapedArray, *, results: Results, dimension_numbers: Numbers, **_: Any
) -> Rule:
    """Batch and free dims are parallel; contracted dims are a reduction."""
    left, right, result = _relate(parallel_dims(lhs), parallel_dims(rhs), dimension_numbers)
    flops = 2 * results[0].size * math.prod(lhs.shape[d] for d in dimension_numbers[0][0])
    return Rule([left, right], [result], leader=0, flops=flops, native=True, linear=[(0,), (1,)])


@register(built_in("dot_general_ext"))
def extended_dot(
    lhs: ShapedArray, rhs: ShapedArray, *extras: ShapedArray, results: Results, **params: Any
) -> Rule:
    """As a dot. XLA partitions it, with the scales or sparsity indices of its operands."""
    numbers = params["dimension_numbers"]
    left, right, result = _relate(parallel_dims(lhs), parallel_dims(rhs), numbers)
    for a, b in zip(*numbers[0], strict=True):
        if lhs.shape[a] != rhs.shape[b]:  # one is compressed
            left[a] = right[b] = whole()
    others = [whole_dims(x.ndim) for x in extras]
    return Rule([left, right, *others], [result], combine="compiler", leader=0)


@register(built_in("ragged_dot_general", accumulates=True))
def ragged_dot_general(
    lhs: ShapedArray,
    rhs: ShapedArray,
    group_sizes: ShapedArray,
    *,
    results: Results,
    ragged_dot_dimension_numbers: Any,
    **_: Any,
) -> Rule:
    """As a dot. A shard of the ragged dim takes its part of each group; groups are whole."""
    numbers = ragged_dot_dimension_numbers.dot_dimension_numbers
    (contracted, _), (batch, _) = numbers
    (ragged,) = ragged_dot_dimension_numbers.lhs_ragged_dimensions
    groups = ragged_dot_dimension_numbers.rhs_group_dimensions
    left, right, result = _relate(parallel_dims(lhs), parallel_dims(rhs, whole=groups), numbers)
    result = [factor for factor in result if factor.kind is not Kind.WHOLE]
    if ragged in contracted:
        result, order = [whole(), *result], [*batch, *contracted]
    else:
        order = [*batch, *(d for d in range(lhs.ndim) if d not in (*batch, *contracted))]
    kind = Kind.REDUCTION if ragged in contracted else Kind.KERNEL
    rows, old = Factor(kind, kernel=Kernel("split groups")), left[ragged]
    left, right, result = (
        [rows if f is old else f for f in dims] for dims in (left, right, result)
    )
    prefix = [left[d] for d in order[: group_sizes.ndim - 1]]

    def local(shards: Shards, a: Array, b: Array, sizes: Array) -> Array:
        if shards.axes(rows):
            length = a.shape[ragged]
            ends = jnp.cumsum(sizes, -1, shards.index_type) - shards.index(rows) * length
            ends = jnp.clip(ends, 0, length)
            sizes = jnp.diff(ends, prepend=0).astype(sizes.dtype)
        return shards.bind(a, b, sizes)

    flops = 2 * results[0].size * math.prod(lhs.shape[d] for d in contracted)
    return Rule([left, right, [*prefix, whole()]], [result], local, leader=0, flops=flops)


def _relate(
    left: list[Factor], right: list[Factor], numbers: Numbers
) -> tuple[list[Factor], list[Factor], list[Factor]]:
    """Joins the operands' contracted and batch dims, and lists the result's."""
    contracted, batch = numbers
    for a, b in zip(*contracted, strict=True):
        left[a] = right[b] = Factor(Kind.REDUCTION)
    for a, b in zip(*batch, strict=True):
        right[b] = left[a]
    free = [f for f in left if f not in right] + [f for f in right if f not in left]
    return left, right, [left[d] for d in batch[0]] + free
