"""The factors of windowed ops, and blocks extended by the rows that their windows reach."""

from collections.abc import Callable, Mapping, Sequence
from functools import partial

import jax
from jax import Array

from sharding_rules.ir import spans
from sharding_rules.ir.rule import Factor, Kernel, Kind
from sharding_rules.ir.spans import Geometry, Span, Tiling, Window
from sharding_rules.kernels import blocks, exchanges
from sharding_rules.kernels.shards import Shards

Reach = Callable[[int, Tiling], Sequence[Tiling] | None]


def factor(
    geometry: Geometry,
    trips: Sequence[float] = (1,),
    kind: Kind = Kind.KERNEL,
    reach: Reach | None = None,
) -> Factor:
    """A factor whose shards need a halo of each operand so many times.

    Unless `reach` says otherwise, operands beyond those have the tiling of the windows.
    """

    def rows(count: int) -> list[float] | None:
        window = geometry.window(count)
        return None if window is None else [n * spans.rows(window.span) for n in trips]

    def region(count: int) -> Span | None:
        window = geometry.window(count)
        return window.span if window else None

    def tilings(count: int, tiling: Tiling) -> list[Tiling] | None:
        window = geometry.window(count, tiling)
        return None if window is None else [*[window.span.tiling] * len(trips), tiling]

    return Factor(kind, kernel=Kernel("halo", rows, region=region, reach=reach or tilings))


def windows(
    shards: Shards, dims: Sequence[Factor], geometries: Mapping[int, Geometry]
) -> dict[int, Window]:
    """The window of each dim that the strategy shards."""
    found = {
        dim: geometries[dim].window(shards.count(f), shards.tiling(f))
        for dim, f in shards.crossed(dims)
        if dim in geometries
    }
    return {dim: window for dim, window in found.items() if window}


def padding(
    original: Sequence[tuple[int, int]], found: Mapping[int, Window]
) -> tuple[tuple[int, int], ...]:
    """What is left of the op's own padding, once the halos stand in for it."""
    return tuple(found[dim].padding if dim in found else pair for dim, pair in enumerate(original))


def extend(
    shards: Shards, dims: Sequence[Factor], found: Mapping[int, Window], block: Array, fill: Array
) -> Array:
    """`block` with its halos. Dims go in turn, so corners travel with the edges."""
    for dim, window in found.items():
        block = fetch(shards, dims[dim], block, dim, window.span, fill)
    return block


def fold(
    shards: Shards,
    dims: Sequence[Factor],
    found: Mapping[int, Window],
    like: Array,
    extended: Array,
) -> Array:
    """The transpose of `extend`: adds each halo onto the rows that it stands for."""
    forward = partial(extend, shards, dims, found, fill=blocks.zero(like))
    return jax.linear_transpose(forward, like)(extended)[0]


def fetch(shards: Shards, factor: Factor, block: Array, dim: int, span: Span, fill: Array) -> Array:
    """This device's rows of `span`, with `fill` beyond the ends of the dim."""
    if not shards.tiling(factor):
        return exchanges.fetch(shards.axes(factor), block, dim, span, fill)
    rows = shards.rows(factor, span.tiling)  # they have arrived already, with padding for the fill
    return blocks.within(block, dim, rows, span.size, fill)
