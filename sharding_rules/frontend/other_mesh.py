"""Reshards an array onto another mesh over the same devices, as on the mesh that refines both."""

import dataclasses
import itertools
import math
from typing import NamedTuple

import jax
from jax.sharding import AbstractMesh, AxisType, NamedSharding

from sharding_rules import avals
from sharding_rules.frontend import op_options
from sharding_rules.ir import strategy as strategies
from sharding_rules.ir.mesh import Grid, Spec, SubAxis
from sharding_rules.ir.options import Options, Role
from sharding_rules.ir.sharding import Sharding
from sharding_rules.ir.strategy import Strategy
from sharding_rules.ir.variant import Tensor
from sharding_rules.private import Aval


class Route(NamedTuple):
    """A reshard between meshes.

    Attributes:
        options: It as an op of the first mesh's graph, on sub-axes of that.
        strategy: It on the finer mesh.
        types: The array's types on the finer mesh, before and after.
    """

    options: Options
    strategy: Strategy
    types: tuple[Aval, Aval]


Parts = dict[SubAxis, tuple[int, int]]
"""The axes of the mesh that refines two others, each with its span as `_spans` gives them."""


def route(mesh: AbstractMesh, aval: Aval, target: object) -> Route | None:
    """Returns the way to a sharding; None unless it is on another mesh whose axes nest in ours."""
    if not isinstance(target, NamedSharding) or not op_options.is_placeable(aval, mesh):
        return None
    other = target.mesh.abstract_mesh
    parts = _common_parts(mesh, other) if _is_within_reach(mesh, target) else None
    if parts is None:
        return None
    source_spec = _refined(parts, mesh, avals.spec_of(aval))
    target_spec = _refined(parts, other, avals.to_spec(target.spec.partitions, aval.ndim))
    grid = Grid({part: part.size for part in parts})
    dims = zip(aval.shape, target_spec, strict=False)
    if len(target_spec) != aval.ndim or any(size % grid.count(axes) for size, axes in dims):
        return None  # JAX reports it

    tensor = op_options.tensor_on(mesh, aval)
    ends = Sharding(source_spec), Sharding(target_spec)
    typed = strategies.reshard(grid, aval.shape, *ends, tensor.itemsize)
    typed = dataclasses.replace(typed, choice=None)
    # In the graph, an array on another mesh counts as replicated, so it takes a shard's bytes.
    itemsize = tensor.itemsize / grid.shards(target_spec)
    result = Tensor(tensor.shape, itemsize, Sharding(((),) * aval.ndim))
    options = Options(avals.grid_of(mesh), [tensor], [result], Role.BOUNDARY, typed)

    # A real mesh has no sub-axes, so the reshard runs on one that names each part.
    names: dict[object, str] = {part: f"part{index}" for index, part in enumerate(parts)}
    sizes = tuple(part.size for part in parts)
    finer = AbstractMesh(sizes, tuple(names.values()), (AxisType.Explicit,) * len(parts))
    before, after = (tuple(tuple(names[a] for a in axes) for axes in end.spec) for end in ends)
    steps = strategies.reshard(avals.grid_of(finer), aval.shape, Sharding(before), Sharding(after))
    types = avals.with_spec(aval, finer, before), avals.with_spec(aval, finer, after)
    return Route(options, steps, types)


def _is_within_reach(mesh: AbstractMesh, target: NamedSharding) -> bool:
    """Whether a sharding is a plain one, on another mesh with the same devices in one order."""
    other = target.mesh.abstract_mesh
    if other.shape_tuple == mesh.shape_tuple or other.size != mesh.size or mesh.size == 1:
        return False
    if mesh.explicit_axes != mesh.axis_names or other.manual_axes:
        return False
    is_reordered = getattr(target, "_logical_device_ids", None)
    is_open = jax.P.UNCONSTRAINED in target.spec.partitions
    return not (is_reordered or is_open or avals.is_tagged(target))


def _common_parts(mesh: AbstractMesh, other: AbstractMesh) -> Parts | None:
    """Cuts the axes of `mesh` wherever one of `other` ends; None if that is not at a divisor."""
    cuts = sorted({end for each in (mesh, other) for span in _spans(each).values() for end in span})
    if any(high % low for low, high in itertools.pairwise(cuts)):
        return None
    return {
        SubAxis(axis, low // start, high // low, end // high): (low, high)
        for axis, (start, end) in _spans(mesh).items()
        for low, high in itertools.pairwise(cuts)
        if start <= low < end
    }


def _refined(parts: Parts, mesh: AbstractMesh, spec: Spec) -> Spec:
    """A spec on one of the two meshes, with each axis as its parts."""
    within = {
        axis: [part for part, (low, _) in parts.items() if start <= low < end]
        for axis, (start, end) in _spans(mesh).items()
    }
    return tuple(tuple(part for axis in axes for part in within[axis]) for axes in spec)


def _spans(mesh: AbstractMesh) -> dict[str, tuple[int, int]]:
    """For each axis, the number of devices along the axes before it, without it and with it."""
    counts = (math.prod(mesh.axis_sizes[:n]) for n in range(len(mesh.axis_sizes) + 1))
    return dict(zip(mesh.axis_names, itertools.pairwise(counts), strict=True))
