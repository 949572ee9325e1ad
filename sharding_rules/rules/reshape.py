"""Ops that rearrange, add or remove dims."""

import math
from collections.abc import Sequence

from jax import Array, lax
from jax.core import ShapedArray

from sharding_rules.ir.rule import Dim, Factor, Rule, parallel_dims, whole
from sharding_rules.ir.spans import Tiling
from sharding_rules.kernels.shards import Shards
from sharding_rules.registry import Results, built_in, register


@register(built_in("reshape", copies=True))
def reshape(
    operand: ShapedArray, *, new_sizes: Sequence[int], dimensions: Sequence[int] | None, **_: object
) -> Rule:
    """The factors that both shapes share, from the major end, are parallel; the rest are whole."""
    if math.prod(new_sizes) != operand.size:  # JAX itself finds out only when it lowers the op
        raise TypeError(
            f"reshape cannot make shape {tuple(new_sizes)} of an array of shape {operand.shape}: "
            "the numbers of elements differ."
        )
    order = list(range(operand.ndim) if dimensions is None else dimensions)
    before, after = _shared_factors([operand.shape[d] for d in order], list(new_sizes))
    return Rule(
        operands=[[before[order.index(d)] for d in range(operand.ndim)]],
        results=[after],
        local=lambda shards, block: shards.bind(block, new_sizes=shards.shapes[0]),
        native=True,
        linear=[(0,)],
    )


def _shared_factors(old: list[int], new: list[int]) -> tuple[list[Dim], list[Dim]]:
    """Splits both shapes, from the major end, by the gcd of what is left of their dims."""
    before: list[list[Factor]] = [[] for _ in old]
    after: list[list[Factor]] = [[] for _ in new]
    i = j = 0
    done = [1, 1]  # elements covered on each side; unequal while the shapes are out of step
    while math.prod(old) * math.prod(new) > 1:
        if i < len(old) and old[i] == 1:
            i += 1
        elif j < len(new) and new[j] == 1:
            j += 1
        elif done[0] == done[1] and (shared := math.gcd(old[i], new[j])) > 1:
            before[i].append(factor := Factor(size=shared))
            after[j].append(factor)
            old[i] = old[i] // shared
            new[j] = new[j] // shared
        else:
            side = done[0] > done[1]
            dims, sizes, at = (after, new, j) if side else (before, old, i)
            dims[at].append(whole(sizes[at]))
            done[side] *= sizes[at]
            sizes[at] = 1
    return [tuple(dim) or whole() for dim in before], [tuple(dim) or whole() for dim in after]


@register(built_in("broadcast_in_dim", copies=True))
def broadcast_in_dim(
    operand: ShapedArray, *, results: Results, broadcast_dimensions: Sequence[int], **_: object
) -> Rule:
    """Every dim of the result is parallel."""
    shape = results[0].shape
    dims = parallel_dims(results[0])
    kept = zip(operand.shape, broadcast_dimensions, strict=True)
    return Rule(
        operands=[[dims[d] if size == shape[d] else whole() for size, d in kept]],
        results=[dims],
        local=lambda shards, block: shards.bind(block, shape=shards.shapes[0]),
        native=True,
        linear=[(0,)],
    )


@register(built_in("iota"))
def iota(*, results: Results, dimension: int, **_: object) -> Rule:
    """Every dim is parallel, and each shard counts from its own first row."""
    (result,) = results
    dims = parallel_dims(results[0])

    def local(shards: Shards) -> Array:
        counted = dims[dimension]
        (shape,) = shards.shapes
        if not shards.axes(counted):
            return shards.bind(shape=shape)
        tiling = shards.tiling(counted) or Tiling.compact(
            result.shape[dimension], shards.count(counted)
        )
        return lax.broadcast_in_dim(
            shards.rows(counted, tiling).astype(result.dtype), shape, (dimension,)
        )

    return Rule([], [dims], local, native=True)


@register(built_in("transpose"))
def transpose(operand: ShapedArray, *, permutation: Sequence[int], **_: object) -> Rule:
    """Every dim is parallel, and takes its axes along."""
    dims = parallel_dims(operand)
    return Rule([dims], [[dims[d] for d in permutation]], native=True, linear=[(0,)])


@register(built_in("squeeze"))
def squeeze(operand: ShapedArray, *, dimensions: Sequence[int], **_: object) -> Rule:
    """The dims that remain are parallel."""
    dims = parallel_dims(operand, whole=dimensions)
    return Rule(
        [dims], [[f for d, f in enumerate(dims) if d not in dimensions]], native=True, linear=[(0,)]
    )


@register(built_in("stack"))
def stack(*operands: ShapedArray, axis: int, **_: object) -> Rule:
    """The operands' dims are parallel; the new one is whole."""
    dims = parallel_dims(operands[0])
    return Rule(
        [dims] * len(operands),
        [[*dims[:axis], whole(), *dims[axis:]]],
        native=True,
        linear=[tuple(range(len(operands)))],
    )


@register(built_in("unstack"))
def unstack(operand: ShapedArray, *, results: Results, axis: int, **_: object) -> Rule:
    """The dim that is taken apart is whole; the others are parallel."""
    dims = parallel_dims(operand, whole={axis})
    return Rule([dims], [dims[:axis] + dims[axis + 1 :]] * len(results), native=True, linear=[(0,)])


@register(built_in("tile"))
def tile(operand: ShapedArray, *, reps: Sequence[int], **_: object) -> Rule:
    """A dim of size 1 is broadcast. Other repeated dims are whole, and the rest parallel."""
    before = parallel_dims(operand, whole={d for d, count in enumerate(reps) if count != 1})
    broadcast = {d for d, count in enumerate(reps) if count != 1 and operand.shape[d] == 1}
    after = [Factor() if dim in broadcast else factor for dim, factor in enumerate(before)]

    def local(shards: Shards, block: Array) -> Array:
        (shape,) = shards.shapes
        counts = (shape[dim] if dim in broadcast else count for dim, count in enumerate(reps))
        return shards.bind(block, reps=tuple(counts))

    return Rule([before], [after], local if broadcast else None)
