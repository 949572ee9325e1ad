"""Finds the mesh axes that a program needs in two parts.

Eight query heads on an axis of 4 are read as 2 key heads of 4 queries each. They stay where they
are only if the axis's major part goes on the key heads, and its minor part on the queries.
"""

import copy
import dataclasses
import functools
from collections.abc import Iterator

from sharding_rules.ir.graph import Graph
from sharding_rules.ir.mesh import Axes, Grid
from sharding_rules.ir.options import Options
from sharding_rules.ir.rule import Kind


def with_subaxes(graph: Graph) -> Graph:
    """`graph` on a grid that has those axes in parts; the same object if there are none.

    A dim is taken to want the axes that any type of the program has on a dim of its size.
    """
    distinct = dict.fromkeys(op.options for op in graph.ops)
    typed: dict[int, dict[Axes, None]] = {}
    for tensor in (tensor for options in distinct for tensor in options.results):
        for size, axes in zip(tensor.shape, tensor.sharding.spec, strict=True):
            typed.setdefault(size, {})[axes] = None
    cuts: dict[str, int] = {}
    for size, major in (pair for options in distinct for pair in _divided_dims(options)):
        for axes in typed.get(size, ()):
            cuts = _straddling(graph.grid, axes, major) | cuts
    if not cuts:
        return graph
    finer = copy.copy(graph)
    finer.grid = Grid(graph.grid.sizes, cuts)
    moved = functools.cache(lambda options: options.on(finer.grid))
    finer.ops = [dataclasses.replace(op, options=moved(op.options)) for op in graph.ops]
    return finer


def _divided_dims(options: Options) -> Iterator[tuple[int, int]]:
    """The size of each operand dim that an op reads as several, and that of the first of those."""
    for tensor in options.main.operands if options.main else ():
        for size, factors in zip(tensor.shape, tensor.dims, strict=True):
            if len(factors) > 1 and all(f.kind is not Kind.WHOLE for f in factors[:2]):
                yield size, factors[0].size or 1


def _straddling(grid: Grid, axes: Axes, size: int) -> dict[str, int]:
    """Of `axes`, the one of which a factor of this size has room for a part, with that part."""
    for axis in axes:
        if size % grid.sizes[axis]:
            return {axis: size} if size > 1 and grid.sizes[axis] % size == 0 else {}
        size //= grid.sizes[axis]
    return {}
