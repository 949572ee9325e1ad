"""Ops on a batch of whole matrices or signals."""

from collections.abc import Sequence
from functools import partial

import jax.numpy as jnp
from jax.core import ShapedArray

from sharding_rules.ir import resharding
from sharding_rules.ir.rule import Factor, Kernel, Kind, Rule, parallel_dims, whole, whole_dims
from sharding_rules.kernels.fft import slabs, transform
from sharding_rules.registry import Results, built_in, register
from sharding_rules.rules import decompositions, flops


def batched(rank: int, *operands: ShapedArray, results: Results, **_: object) -> Rule:
    """Batch dims are parallel; the matrix dims are whole."""
    first = operands[0]
    count = first.ndim - rank
    dims = parallel_dims(first, whole=range(count, first.ndim))

    def like_first(x: ShapedArray) -> list[Factor]:
        return dims if x.ndim == first.ndim else dims[:count] + whole_dims(x.ndim - count)

    return Rule([like_first(x) for x in operands], [like_first(x) for x in results])


for _names, _count in flops.OF_MATRIX.items():
    register(built_in(_names, flops=partial(flops.of_matrices, _count)), partial(batched, 2))
register(built_in("lu_pivots_to_permutation"), partial(batched, 1))


@register(built_in("triangular_solve", flops=flops.of_triangular_solve))
def triangular_solve(a: ShapedArray, b: ShapedArray, *, left_side: bool, **_: object) -> Rule:
    """Batch dims and right-hand sides are parallel; the solved dim is whole."""
    dims = parallel_dims(b, whole={b.ndim - (2 if left_side else 1)})
    return Rule([[*dims[:-2], *whole_dims(2)], dims], [dims], leader=1)


@register(built_in("tridiagonal_solve", flops=flops.of_tridiagonal_solve))
def tridiagonal_solve(*operands: ShapedArray, **_: object) -> Rule:
    """Batch dims and right-hand sides are parallel; the solved dim is whole."""
    dims = parallel_dims(operands[3], whole={operands[3].ndim - 2})
    return Rule([[*dims[:-2], whole()]] * 3 + [dims], [dims], leader=3)


@register(built_in("fft", flops=flops.of_fft, decomposed=decompositions.fft))
def fft(operand: ShapedArray, *, results: Results, fft_lengths: Sequence[int], **_: object) -> Rule:
    """Batch dims are parallel. Transformed dims are whole, but for the first of several."""
    first = operand.ndim - len(fft_lengths)
    dims = parallel_dims(operand, whole=range(first, operand.ndim))
    if len(fft_lengths) < 2:
        return Rule([dims], [dims], transform)
    spectrum = operand if jnp.issubdtype(operand.dtype, jnp.complexfloating) else results[0]

    def rows(count: int) -> list[float]:
        width = spectrum.shape[first + 1]
        moved = 2 * (1 - 1 / count) * fft_lengths[0] / count * (1 + -width % count / (width or 1))
        return [moved] if spectrum is operand else [0, moved]

    dims[first] = Factor(Kind.KERNEL, kernel=Kernel("transpose", rows, resharding.ALL_TO_ALL))
    return Rule([dims], [dims], partial(slabs, dims[first], first))
