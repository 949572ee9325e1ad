"""Ops that shift rows along a dim, so that shards trade their edges."""

import itertools
from collections.abc import Callable, Iterator, Sequence

from jax import Array
from jax.core import ShapedArray

from sharding_rules.ir import spans
from sharding_rules.ir.rule import Factor, Kernel, Kind, Rule, parallel_dims, whole
from sharding_rules.ir.spans import Geometry, Span, Tiling
from sharding_rules.kernels import blocks, collectives, exchanges, halo
from sharding_rules.kernels.shards import Shards
from sharding_rules.registry import Results, built_in, register
from sharding_rules.rules.shard_counts import ShardCount, shard_counts


def _exchanged(rows: Callable[[int], Sequence[float]], reach: halo.Reach | None = None) -> Factor:
    return Factor(Kind.KERNEL, kernel=Kernel("edge exchange", rows, reach=reach))


@register(built_in("pad"))
def pad(
    operand: ShapedArray,
    _value: ShapedArray,
    *,
    results: Results,
    padding_config: Sequence[tuple[int, int, int]],
    **_: object,
) -> Rule:
    """A padded dim needs a halo; the others are parallel."""
    geometries = {
        dim: Geometry(operand.shape[dim], results[0].shape[dim], low, gap + 1)
        for dim, (low, high, gap) in enumerate(padding_config)
        if low or high or gap
    }
    dims = [
        halo.factor(geometries[d]) if d in geometries else Factor() for d in range(operand.ndim)
    ]

    def local(shards: Shards, block: Array, value: Array) -> Array:
        found = halo.windows(shards, dims, geometries)
        ends = halo.padding([config[:2] for config in padding_config], found)
        config = [(*pair, gap) for pair, (_, _, gap) in zip(ends, padding_config, strict=True)]
        extended = halo.extend(shards, dims, found, block, value)
        return shards.bind(extended, value, padding_config=tuple(config))

    # XLA miscounts a shard's rows under interior padding, as in the gradient of a strided slice,
    # and where negative padding drops the whole operand.
    miscounted = [
        factor
        for factor, size, (low, high, gap) in zip(dims, operand.shape, padding_config, strict=True)
        if gap or -min(low, high) >= size > 0
    ]
    return Rule([dims, []], [dims], local, native=True, linear=[(0, 1)], no_auto=miscounted)


@register(built_in("concatenate", copies=True))
def concatenate(*operands: ShapedArray, dimension: int, **_: object) -> Iterator[Rule]:
    """The joined dim exchanges edges; the others are parallel."""
    return (_concatenate(operands, dimension, count) for count in shard_counts(*operands))


def _concatenate(operands: Sequence[ShapedArray], dimension: int, shard_count: ShardCount) -> Rule:
    sizes = [x.shape[dimension] for x in operands]
    offsets = list(itertools.accumulate(sizes, initial=0))
    split = [shard_count(x, dimension) > 1 for x in operands]

    def span(index: int, count: int) -> Span:
        return Span(
            sizes[index], count, -offsets[index], offsets[-1] // count, offsets[-1] // count
        )

    joined = _exchanged(
        lambda count: [s and spans.rows(span(i, count)) for i, s in enumerate(split)],
        lambda _, tiling: [tiling._replace(start=tiling.start - offset) for offset in offsets[:-1]],
    )

    def local(shards: Shards, *pieces: Array) -> Array:
        if not (axes := shards.axes(joined)):
            return shards.bind(*pieces)
        canvas = blocks.zeros(shards.shapes[0], pieces[0])
        count = shards.count(joined)
        tiling = shards.tiling(joined) or Tiling.compact(offsets[-1], count)
        for index, part in enumerate(pieces):
            if not sizes[index]:
                continue
            if not split[index]:
                start = offsets[index] - tiling.start - shards.index(joined) * tiling.step
                canvas = blocks.overlay(canvas, part, {dimension: start})
            elif shards.tiling(joined):  # it has arrived in the result's tiling
                is_its = blocks.along(
                    shards.rows(joined, tiling) >= offsets[index], dimension, part.ndim
                )
                canvas = blocks.select(is_its, part, canvas)
            else:
                canvas = exchanges.paint(axes, canvas, part, dimension, span(index, count))
        return canvas

    dims = parallel_dims(operands[0])
    before = dims[:dimension]
    after = dims[dimension + 1 :]
    described = [[*before, joined if is_split else whole(), *after] for is_split in split]
    return Rule(
        described,
        [[*before, joined, *after]],
        local,
        native=True,
        linear=[tuple(range(len(sizes)))],
    )


@register(built_in("split"))
def split(operand: ShapedArray, *, sizes: Sequence[int], axis: int, **_: object) -> Rule:
    """The split dim exchanges edges; the others are parallel."""

    def pieces(count: int) -> list[Span]:
        starts = itertools.accumulate(map(int, sizes), initial=0)
        return [
            Span(operand.shape[axis], count, start, size // count, size // count)
            for start, size in zip(starts, map(int, sizes), strict=False)
        ]

    dims = parallel_dims(operand)
    dims[axis] = cut = _exchanged(lambda count: [sum(map(spans.rows, pieces(count)))])

    def local(shards: Shards, block: Array) -> list[Array]:
        if not shards.axes(cut):
            return shards.bind(block)
        fill = blocks.zero(block)
        return [
            halo.fetch(shards, cut, block, axis, span, fill) for span in pieces(shards.count(cut))
        ]

    return Rule([dims], [dims] * len(sizes), local, native=True, linear=[(0,)])


@register(built_in("rev"))
def rev(operand: ShapedArray, *, dimensions: Sequence[int], **_: object) -> Rule:
    """Along a reversed dim, each shard swaps with its mirror image."""

    def mirrored(size: int) -> Factor:
        return _exchanged(lambda count: [size // count])

    dims = [mirrored(size) if d in dimensions else Factor() for d, size in enumerate(operand.shape)]

    def local(shards: Shards, block: Array) -> Array:
        for _, factor in shards.crossed(dims):
            order = range(shards.count(factor))
            block = collectives.permute(block, shards.axes(factor), enumerate(order[::-1]))
        return shards.bind(block)

    return Rule([dims], [dims], local, native=True, linear=[(0,)])


@register(built_in("sharded_roll"))
def roll(operand: ShapedArray, *, shift: int, axis: int, **_: object) -> Rule:
    """`jnp.roll` along a sharded dim passes edges round the ring of shards."""
    size = operand.shape[axis]

    def span(count: int) -> Span:
        return Span(size, count, -shift % size, size // count, size // count, wrap=True)

    dims = parallel_dims(operand)
    dims[axis] = ring = _exchanged(lambda count: [spans.rows(span(count))])

    def local(shards: Shards, block: Array) -> Array:
        if not shards.axes(ring):
            return shards.bind(block)
        return halo.fetch(shards, ring, block, axis, span(shards.count(ring)), blocks.zero(block))

    return Rule([dims], [dims], local, linear=[(0,)])
