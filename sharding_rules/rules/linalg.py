"""Ops on a batch of matrices or signals."""

from collections.abc import Iterator, Sequence
from functools import partial

import jax
import jax.numpy as jnp
from jax.core import ShapedArray

from sharding_rules.ir import resharding
from sharding_rules.ir.rule import Factor, Kernel, Kind, Rule, parallel_dims, whole, whole_dims
from sharding_rules.kernels import linalg
from sharding_rules.kernels.fft import in_steps, slabs, transform
from sharding_rules.private import Param
from sharding_rules.registry import Results, built_in, register
from sharding_rules.rules import flops


def batched(rank: int, *operands: ShapedArray, results: Results, **_: object) -> Rule:
    """Batch dims are parallel; the matrix dims are whole."""
    first = operands[0]
    count = first.ndim - rank
    dims = parallel_dims(first, whole=range(count, first.ndim))

    def like_first(x: ShapedArray) -> list[Factor]:
        return dims if x.ndim == first.ndim else dims[:count] + whole_dims(x.ndim - count)

    return Rule([like_first(x) for x in operands], [like_first(x) for x in results])


def tall(operand: ShapedArray, *, results: Results, **params: Param) -> Iterator[Rule]:
    """Batch dims are parallel. The shards of a tall matrix can pool their triangles."""
    yield batched(2, operand, results=results)
    *_, height, width = operand.shape
    has_left = params.get("compute_uv", True)
    is_partial = params.get("pivoting") or params.get("subset_by_index")
    if height <= width or is_partial or (has_left and params["full_matrices"]):
        return

    def rows(count: int) -> list[float] | None:
        return [(count - 1 + 2 * (1 - 1 / count)) * width] if height >= 2 * count * width else None

    def effort(count: int) -> float:
        return 1.5 + count * (count + 1) * width / height

    kernel = Kernel("triangles", rows, resharding.ALL_GATHER, rounds=lambda _: 2, effort=effort)
    batch = parallel_dims(operand)[:-2]
    factor = Factor(Kind.KERNEL, kernel=kernel)
    left = next((i for i, x in enumerate(results) if x.shape == operand.shape), None)
    dims = [*batch, factor, whole()]
    given = [
        dims if i == left else batch + whole_dims(x.ndim - len(batch))
        for i, x in enumerate(results)
    ]
    yield Rule([dims], given, partial(linalg.tall, factor, left))


def cholesky(operand: ShapedArray, *, results: Results) -> Iterator[Rule]:
    """Batch dims are parallel. The shards of the rows can gather a few columns at a time."""
    yield batched(2, operand, results=results)
    size = operand.shape[-1]
    kernel = Kernel(
        "panels", lambda count: [size - size / count], resharding.ALL_GATHER,
        rounds=lambda count: size // linalg.panel_width(size // count),
        effort=lambda _: 6,  # each step multiplies a whole shard
    )  # fmt: skip
    dims = [*parallel_dims(operand)[:-2], Factor(Kind.KERNEL, kernel=kernel), whole()]
    yield Rule([dims], [dims], partial(linalg.cholesky, dims[-2]))


for _names, _count in flops.OF_MATRIX.items():
    for _name in _names.split():
        _rule = {"qr": tall, "svd": tall, "cholesky": cholesky}.get(_name, partial(batched, 2))
        register(built_in(_name, flops=partial(flops.of_matrices, _count)), _rule)  # type: ignore[arg-type]
register(built_in("lu_pivots_to_permutation"), partial(batched, 1))


@register(built_in("triangular_solve", flops=flops.of_triangular_solve))
def triangular_solve(
    a: ShapedArray, b: ShapedArray, *, left_side: bool, **_: object
) -> Iterator[Rule]:
    """Batch dims and right-hand sides are parallel. The solved dim is whole, or taken in turns."""
    dim = b.ndim - (2 if left_side else 1)
    dims = parallel_dims(b, whole={dim})
    yield Rule([[*dims[:-2], *whole_dims(2)], dims], [dims], leader=1)
    kernel = Kernel(
        "turns", lambda count: [0, 2 * (1 - 1 / count) * b.shape[dim]], resharding.ALL_REDUCE,
        rounds=lambda count: count, effort=lambda _: 3,  # every shard takes every turn
    )  # fmt: skip
    dims = [*dims[:dim], factor := Factor(Kind.KERNEL, kernel=kernel), *dims[dim + 1 :]]
    yield Rule(
        [[*dims[:-2], factor, whole()], dims], [dims], partial(linalg.triangular_solve, factor)
    )


@register(built_in("tridiagonal_solve", flops=flops.of_tridiagonal_solve))
def tridiagonal_solve(*operands: ShapedArray, **_: object) -> Rule:
    """Batch dims and right-hand sides are parallel; the solved dim is whole."""
    dims = parallel_dims(operands[3], whole={operands[3].ndim - 2})
    return Rule([[*dims[:-2], whole()]] * 3 + [dims], [dims], leader=3)


@register(built_in("fft", flops=flops.of_fft))
def fft(
    operand: ShapedArray, *, results: Results, fft_lengths: Sequence[int], **_: object
) -> Iterator[Rule]:
    """Batch dims are parallel. Transformed dims are whole, but the first may be transposed."""
    first = operand.ndim - len(fft_lengths)
    dims = parallel_dims(operand, whole=range(first, operand.ndim))
    # Before jax 0.12.1, XLA gathers an Auto axis by itself in a layout that the fft cannot run in.
    no_auto = dims[first:] if jax.__version_info__ < (0, 12, 1) else []
    if len(fft_lengths) < 2:
        yield Rule([dims], [dims], transform, no_auto=no_auto)
        if fft_lengths and operand.dtype == results[0].dtype:
            yield _long_fft(dims[:-1], fft_lengths[0])
        return
    spectrum = operand if jnp.issubdtype(operand.dtype, jnp.complexfloating) else results[0]

    def rows(count: int) -> list[float]:
        width = spectrum.shape[first + 1]
        moved = 2 * (1 - 1 / count) * fft_lengths[0] / count * (1 + -width % count / (width or 1))
        return [moved] if spectrum is operand else [0, moved]

    dims[first] = Factor(Kind.KERNEL, kernel=Kernel("transpose", rows, resharding.ALL_TO_ALL))
    yield Rule([dims], [dims], partial(slabs, dims[first], first), no_auto=no_auto[1:])


def _long_fft(batch: list[Factor], size: int) -> Rule:
    def rows(count: int) -> list[float] | None:
        return None if size % count**2 else [3 * (1 - 1 / count) * size / count]

    kernel = Kernel("four steps", rows, resharding.ALL_TO_ALL, rounds=lambda _: 3)
    dims = [*batch, Factor(Kind.KERNEL, kernel=kernel)]
    return Rule([dims], [dims], partial(in_steps, dims[-1]))
