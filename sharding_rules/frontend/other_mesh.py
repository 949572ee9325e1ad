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


def route(mesh: AbstractMesh, aval: Aval, target: object) -> Route | None:
    """Returns the way to a sharding; None unless it is on another mesh whose axes nest in ours."""
    if not isinstance(target, NamedSharding) or not op_options.is_placeable(aval, mesh):
        return None
    other = target.mesh.abstract_mesh
    spec = target.spec
    is_other = other.shape_tuple != mesh.shape_tuple and other.size == mesh.size > 1
    is_plain = jax.P.UNCONSTRAINED not in spec.partitions and not avals.is_tagged(target)
    if not (is_other and is_plain) or mesh.explicit_axes != mesh.axis_names or other.manual_axes:
        return None
    cuts = sorted({n for m in (mesh, other) for span in _spans(m).values() for n in span})
    if any(high % low for low, high in itertools.pairwise(cuts)) or getattr(
        target, "_logical_device_ids", None
    ):
        return None
    parts = {
        SubAxis(axis, low // start, high // low, end // high): (low, high)
        for axis, (start, end) in _spans(mesh).items()
        for low, high in itertools.pairwise(cuts)
        if start <= low < end
    }

    def refined(own: AbstractMesh, spec: Spec) -> Spec:
        spans = _spans(own)
        within = {
            a: [p for p, (low, _) in parts.items() if spans[a][0] <= low < spans[a][1]]
            for a in spans
        }
        return tuple(tuple(part for axis in axes for part in within[axis]) for axes in spec)

    ends = (
        refined(mesh, avals.spec_of(aval)),
        refined(other, avals.to_spec(spec.partitions, aval.ndim)),
    )
    grid = Grid({part: part.size for part in parts})
    tensor = op_options.tensor_on(mesh, aval)
    if len(ends[1]) != aval.ndim or any(
        n % grid.count(a) for n, a in zip(aval.shape, ends[1], strict=True)
    ):
        return None  # JAX reports it
    typed = strategies.reshard(grid, aval.shape, *map(Sharding, ends), tensor.itemsize)
    # In the graph, an array on another mesh counts as replicated, so it takes a shard's bytes.
    result = Tensor(
        tensor.shape, tensor.itemsize / grid.shards(ends[1]), Sharding(((),) * aval.ndim)
    )
    options = Options(
        avals.grid_of(mesh),
        [tensor],
        [result],
        Role.BOUNDARY,
        dataclasses.replace(typed, choice=None),
    )

    names = {part: f"part{index}" for index, part in enumerate(parts)}
    sizes = tuple(part.size for part in parts)
    finer = AbstractMesh(sizes, tuple(names.values()), (AxisType.Explicit,) * len(parts))
    before, after = (tuple(tuple(names[a] for a in axes) for axes in end) for end in ends)  # type: ignore[index]
    strategy = strategies.reshard(
        avals.grid_of(finer), aval.shape, Sharding(before), Sharding(after)
    )
    return Route(
        options,
        strategy,
        (avals.with_spec(aval, finer, before), avals.with_spec(aval, finer, after)),
    )


def _spans(mesh: AbstractMesh) -> dict[str, tuple[int, int]]:
    """For each axis, the number of devices along the axes before it, without it and with it."""
    counts = (math.prod(mesh.axis_sizes[:n]) for n in range(len(mesh.axis_sizes) + 1))
    return dict(zip(mesh.axis_names, itertools.pairwise(counts), strict=True))
