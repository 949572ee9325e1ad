"""Finds the mesh axes that a program is better off with in parts.

Eight query heads on an axis of 4 are read as 2 key heads of 4 queries each. They stay where they
are only if the axis's major part goes on the key heads, and its minor part on the queries. And an
axis of 64 serves a batch of 4 and 40 heads only as parts of 4, 2 and 8.
"""

import copy
import dataclasses
import functools
import itertools
import math
from collections.abc import Iterable, Iterator, Mapping

from sharding_rules.cost.schedule import Schedule
from sharding_rules.ir.graph import Graph
from sharding_rules.ir.mesh import Axes, Cuts, Grid, mesh_axis
from sharding_rules.ir.options import Options
from sharding_rules.ir.rule import Kind

MOST_PARTS = 4
"""How many axes and parts a cut may bring a grid to. Each adds proposals to the search."""

LEAST_ROWS = 8
"""With so many rows on each shard, padding wastes under an eighth, and a dim needs no cut."""

Cut = tuple[str, int]
"""A mesh axis, and the size of what is before the cut."""


def with_subaxes(graph: Graph, cuts: Cuts) -> Graph:
    """Returns `graph` on a grid with `cuts`, and those that its ops need to read one dim as two.

    A dim is taken to want the axes that any type of the program has on a dim of its size. With no
    cut, it returns the same object.
    """
    distinct = dict.fromkeys(op.options for op in graph.ops)
    typed: dict[int, dict[Axes, None]] = {}
    for tensor in (tensor for options in distinct for tensor in options.results):
        for size, axes in zip(tensor.shape, tensor.sharding.spec, strict=True):
            typed.setdefault(size, {})[axes] = None
    found = dict(cuts)
    for size, major in (pair for options in distinct for pair in _divided_dims(options)):
        for axes in typed.get(size, ()):
            for axis, before in _straddling(graph.grid, axes, major):
                found.setdefault(axis, (before,))
    if not found:
        return graph
    finer = copy.copy(graph)
    finer.grid = Grid(graph.grid.mesh_sizes, found)
    moved = functools.cache(lambda options: options.on(finer.grid))
    finer.ops = [dataclasses.replace(op, options=moved(op.options)) for op in graph.ops]
    return finer


def finer_cuts(schedule: Schedule, used: Axes, most_parts: int = MOST_PARTS) -> Cuts:
    """Returns a schedule's own cuts, with others of the axes `used` that might serve it.

    Those are at the edge of a host, and where the dims of the dearest products end.
    """
    grid = schedule.graph.grid
    names = dict.fromkeys(map(mesh_axis, used))
    sizes = {axis: grid.mesh_sizes[axis] for axis in names}
    at_hosts = [(axis, schedule.model.network.hosts_along(axis)) for axis in sizes]
    at_dims = (cut for options in _products(schedule.graph) for cut in _at_dims(options, sizes))
    cuts = dict(grid.cuts)
    for axis, before in itertools.chain(at_hosts, at_dims):
        if len(sizes) + sum(map(len, cuts.values())) >= most_parts:
            break
        places = sorted({before, *cuts.get(axis, ())})
        are_nested = all(b % a == 0 for a, b in itertools.pairwise([*places, sizes[axis]]))
        if 1 < before < sizes[axis] and are_nested:
            cuts[axis] = tuple(places)
    return cuts


def _products(graph: Graph) -> list[Options]:
    """The distinct products and kernels that the solver is free with, the dearest first."""
    flops: dict[Options, float] = {}
    for op in graph.ops:
        if op.options.work.is_product and op.options.is_free and op.options.limits.subaxes:
            flops[op.options] = flops.get(op.options, 0) + op.region.runs * op.options.work.flops
    return sorted(flops, key=lambda options: -flops[options])


def _at_dims(options: Options, sizes: Mapping[str, int]) -> Iterator[Cut]:
    """For each parallel factor of an op, the cut that gives it as many shards as it can take.

    The first factor, as a batch is, takes the major axes. The others take the minor ones, whose
    links are the fastest.
    """
    minors = set(map(options.minor_of, range(len(options.factors))))
    for index, (factor, size) in enumerate(zip(options.factors, options.sizes, strict=True)):
        is_long = options.limits.uneven and size >= LEAST_ROWS * math.prod(sizes.values())
        if factor.kind is not Kind.PARALLEL or index in minors or is_long:
            continue
        if index == 0:
            yield from _part_taken(size, sizes.items())
        else:
            for axis, part in _part_taken(size, reversed(list(sizes.items()))):
                yield axis, sizes[axis] // part


def _part_taken(size: int, axes: Iterable[tuple[str, int]]) -> Iterator[tuple[str, int]]:
    """The first of some axes that a dim cannot take whole, with the size of the part it can."""
    for axis, count in axes:
        if size % count:
            yield axis, math.gcd(size, count)
            return
        size //= count


def _divided_dims(options: Options) -> Iterator[tuple[int, int]]:
    """The size of each operand dim that an op reads as several, and that of the first of those."""
    for tensor in options.main.operands if options.main else ():
        for size, factors in zip(tensor.shape, tensor.dims, strict=True):
            if len(factors) > 1 and all(f.kind is not Kind.WHOLE for f in factors[:2]):
                yield size, factors[0].size or 1


def _straddling(grid: Grid, axes: Axes, size: int) -> list[Cut]:
    """Of `axes`, the one of which a factor of this size has room for a part, with that part."""
    for axis in axes:
        if size % grid.sizes[axis]:
            return [(axis, size)] if size > 1 and grid.sizes[axis] % size == 0 else []
        size //= grid.sizes[axis]
    return []
