"""Gather and scatter."""

from collections.abc import Callable, Iterator, Sequence
from functools import partial

import jax.numpy as jnp
from jax import Array, lax
from jax.core import ShapedArray

from sharding_rules.ir import resharding
from sharding_rules.ir.rule import (
    Combine,
    Factor,
    Kernel,
    Kind,
    Rule,
    parallel_dims,
    whole,
)
from sharding_rules.kernels import blocks, indexing, known_rows, slicing, sorting
from sharding_rules.kernels.indexing import Numbers
from sharding_rules.kernels.shards import Shards
from sharding_rules.private import Param
from sharding_rules.registry import Results, built_in, register
from sharding_rules.rules import flops


@register(built_in("gather"))
def gather(
    operand: ShapedArray,
    indices: ShapedArray,
    *,
    results: Results,
    dimension_numbers: lax.GatherDimensionNumbers,
    mode: lax.GatherScatterMode,
    **_: object,
) -> Rule:
    """Indices and full slices are parallel. The owners of an indexed dim read their rows.

    For `table[ids]` of shapes [v, d] and [b, 1], that is `v d, b _ -> b d`. Each shard of v reads
    the ids that it holds, and zeros for the rest. Where the two disagree, the indices lead.
    """
    numbers = Numbers.of(dimension_numbers)
    dims, queries, result = _relate(
        numbers, operand, indices, results[0], slicing.read_factor, Kind.PARALLEL
    )
    indexed = [dims[d] for d in numbers.collapsed]
    free = [factor for factor in queries if factor not in dims]
    return Rule(
        operands=[dims, [*queries, whole()]],
        results=[result],
        local=partial(indexing.gather, dims, numbers, mode),
        combine="owner",
        leader=1,
        successors={indexed[0]: free[0]} if len(indexed) == len(free) == 1 else {},
    )


@register(built_in("order_statistic", flops=flops.of_order_statistic))
def order_statistic(
    operand: ShapedArray, indices: ShapedArray, *, results: Results, **params: Param
) -> Iterator[Rule]:
    """A gather from a sorted array. The sorted dim is whole, or its shards count their values."""
    numbers = Numbers.of(params["dimension_numbers"])
    (dim,) = numbers.index_map
    rounds = 8 * operand.dtype.itemsize // sorting.DIGIT
    counts = rounds * (2**sorting.DIGIT - 1)
    comparisons = counts * results[0].size * operand.shape[dim]
    kernel = Kernel(
        "counting", lambda n: [0, 0, 2 * (1 - 1 / n) * counts * 4 / operand.dtype.itemsize],
        resharding.ALL_REDUCE, rounds=lambda _: rounds, takes_tail=True,
        effort=lambda _: comparisons / flops.of_sort(operand, dimension=dim),
    )  # fmt: skip
    for factor in (whole(), Factor(Kind.KERNEL, kernel=kernel)):
        dims, queries, result = _relate(numbers, operand, indices, results[0], whole, Kind.PARALLEL)
        dims[dim] = factor
        local = partial(sorting.select, dims, result, numbers)
        yield Rule([dims, [*queries, whole()]], [result], local, leader=0)


@register(built_in("take_rows"))
def take_rows(operand: ShapedArray, *, rows: Param, dim: int, **_: object) -> Iterator[Rule]:
    """A gather at known places. Shards trade just those rows, by permutes or by an all-to-all."""
    exchange = partial(known_rows.exchange, rows.data, operand.shape[dim])

    def rule(kernel: Kernel, method: Callable[..., Array]) -> Rule:
        dims = parallel_dims(operand)
        dims[dim] = factor = Factor(Kind.KERNEL, kernel=kernel)

        def local(shards: Shards, block: Array) -> Array:
            if not shards.axes(factor):
                return shards.bind(block)
            return method(exchange(shards.count(factor)), shards, factor, block, dim)

        return Rule([dims], [dims], local, linear=[(0,)])

    permutes = Kernel(
        "known rows",
        lambda count: [sum(each.width for each in exchange(count).rounds)],
        rounds=lambda count: max(len(exchange(count).rounds), 1),
    )
    yield rule(permutes, known_rows.Exchange.by_permutes)
    dense = Kernel(
        "known rows at once",
        lambda count: [(count - 1) * exchange(count).widest],
        resharding.ALL_TO_ALL,
    )
    yield rule(dense, known_rows.Exchange.by_all_to_all)


def scatter(
    combine: Combine | None,
    operand: ShapedArray,
    indices: ShapedArray,
    updates: ShapedArray,
    *,
    dimension_numbers: lax.ScatterDimensionNumbers,
    mode: lax.GatherScatterMode,
    **_: object,
) -> Rule:
    """Owners write their rows. Indices are a reduction for add, sub, min and max, else whole."""
    if combine != "sum" and jnp.issubdtype(operand.dtype, jnp.complexfloating):
        combine = None
    if combine == "sum" and not blocks.has_zero(operand.dtype):  # a partial sum starts at zero
        combine = None
    numbers = Numbers.of(dimension_numbers)
    kind = Kind.REDUCTION if combine else Kind.WHOLE
    dims, queries, slices = _relate(numbers, operand, indices, updates, slicing.write_factor, kind)
    successors = {whole(): factor for factor in slices if factor.kernel}
    stand_ins = {factor: stand_in for stand_in, factor in successors.items()}
    return Rule(
        operands=[dims, [*queries, whole()], [stand_ins.get(factor, factor) for factor in slices]],
        results=[dims],
        local=partial(indexing.scatter, dims, numbers, mode),
        combine=combine or "sum",
        leader=0,
        successors=successors,
        linear=[(0, 2)] if combine == "sum" else [],
    )


register(built_in("scatter scatter-mul"), partial(scatter, None))
register(built_in("scatter-add scatter-sub", adds=True, sums_in_f32=True), partial(scatter, "sum"))
register(built_in("scatter-min"), partial(scatter, "min"))
register(built_in("scatter-max"), partial(scatter, "max"))


def _relate(
    numbers: Numbers,
    operand: ShapedArray,
    indices: ShapedArray,
    slices: ShapedArray,
    indexed: Callable[[], Factor],
    query: Kind,
) -> tuple[list[Factor], list[Factor], Sequence[Factor]]:
    """The factors of the operand, of the indices but for their last dim, and of the slices."""
    windows = numbers.windows(operand.ndim)
    dims = []
    for dim, size in enumerate(operand.shape):
        if dim in numbers.operand_batch or (dim in windows and slices.shape[windows[dim]] == size):
            dims.append(Factor())
        else:
            dims.append(indexed() if dim in numbers.index_map else whole())
    batch = dict(zip(numbers.index_batch, numbers.operand_batch, strict=True))
    queries = [dims[batch[d]] if d in batch else Factor(query) for d in range(indices.ndim - 1)]
    places = {place: dims[dim] for dim, place in windows.items()}
    places |= dict(zip(numbers.query_dims(slices.ndim), queries, strict=True))
    return dims, queries, [places[d] for d in range(slices.ndim)]
