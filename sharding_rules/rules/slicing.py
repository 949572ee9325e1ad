"""Reads and writes of one window."""

import math
from collections.abc import Iterator, Sequence
from functools import partial

from jax.core import ShapedArray

from sharding_rules.ir.rule import Factor, Rule, whole
from sharding_rules.ir.spans import Geometry
from sharding_rules.kernels import halo, slicing
from sharding_rules.registry import built_in, register
from sharding_rules.rules.shard_counts import ShardCount, shard_counts


@register(built_in("slice"))
def static_slice(
    operand: ShapedArray,
    *,
    start_indices: Sequence[int],
    limit_indices: Sequence[int],
    strides: Sequence[int] | None,
    **_: object,
) -> Iterator[Rule]:
    """A sliced dim exchanges edges if its axes divide the slice; otherwise its owners read it."""
    ranges = list(map(range, start_indices, limit_indices, strides or [1] * operand.ndim))
    return (_static_slice(operand, ranges, count) for count in shard_counts(operand))


def _static_slice(operand: ShapedArray, ranges: Sequence[range], shard_count: ShardCount) -> Rule:
    kept = [len(rows) / (size or 1) for rows, size in zip(ranges, operand.shape, strict=True)]
    dims = []
    geometries = {}
    for dim, (size, rows) in enumerate(zip(operand.shape, ranges, strict=True)):
        if len(rows) == size:
            dims.append(Factor())
        elif len(rows) % shard_count(operand, dim):
            dims.append(slicing.read_factor())
        else:
            geometries[dim] = Geometry(size, len(rows), -rows.start, stride=rows.step)
            dims.append(halo.factor(geometries[dim], [math.prod(kept[:dim] + kept[dim + 1 :])]))
    local = partial(slicing.static_slice, dims, ranges, geometries)
    return Rule([dims], [dims], local, "owner", native=True, linear=[(0,)])


@register(built_in("dynamic_slice"))
def dynamic_slice(
    operand: ShapedArray, *starts: ShapedArray, slice_sizes: Sequence[int], **_: object
) -> Rule:
    """The owners of a sliced dim read their part of the window, and only the window moves."""
    dims = [
        Factor() if size == width else slicing.read_factor()
        for size, width in zip(operand.shape, slice_sizes, strict=True)
    ]
    return Rule(
        [dims, *([] for _ in starts)],
        [dims],
        partial(slicing.dynamic_slice, dims),
        "owner",
        linear=[(0,)],
    )


@register(built_in("dynamic_update_slice"))
def dynamic_update_slice(
    operand: ShapedArray, update: ShapedArray, *starts: ShapedArray, **_: object
) -> Rule:
    """The owners of a written dim each take their part of the update, which is whole there."""
    dims = [
        Factor() if size == width else slicing.write_factor()
        for size, width in zip(operand.shape, update.shape, strict=True)
    ]
    patch = [whole() if factor.kernel else factor for factor in dims]
    return Rule(
        operands=[dims, patch, *([] for _ in starts)],
        results=[dims],
        local=partial(slicing.dynamic_update_slice, dims),
        leader=0,
        linear=[(0, 1)],
        successors={a: b for a, b in zip(patch, dims, strict=True) if a is not b},
    )
