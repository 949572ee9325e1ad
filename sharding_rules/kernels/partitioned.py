"""Runs a `custom_partitioning` function by the program that its `partition` gives for a shard."""

from collections.abc import Sequence

import jax
from jax import Array
from jax.core import ShapedArray
from jax.sharding import AbstractMesh, AxisType, Mesh

from sharding_rules import avals, private
from sharding_rules.ir import resharding
from sharding_rules.ir.mesh import Grid, Spec
from sharding_rules.ir.rule import Factor
from sharding_rules.kernels import reshard
from sharding_rules.kernels.shards import Shards
from sharding_rules.private import Fn, Params


def authors_mesh(mesh: AbstractMesh) -> Mesh | AbstractMesh:
    """Returns a mesh as XLA shows it to the author: of Auto axes, with devices if they are set."""
    auto = (AxisType.Auto,) * len(mesh.axis_names)
    devices = private.get_concrete_mesh()
    if devices.shape_tuple == mesh.shape_tuple:
        return Mesh(devices.devices, mesh.axis_names, auto)
    return AbstractMesh(mesh.axis_sizes, mesh.axis_names, auto)


def partition(
    params: Params, mesh: AbstractMesh, arrays: Sequence[ShapedArray], specs: Sequence[Spec]
) -> tuple[Fn, list[Spec]]:
    """Asks the author's `partition` about operands and results that are sharded as `specs` say.

    Returns:
        The program of one device, and the shardings that it takes and gives.
    """
    shown = authors_mesh(mesh)
    trees = (params["in_tree"], params["out_tree"])
    structs = [
        jax.ShapeDtypeStruct(
            x.shape, x.dtype, sharding=jax.NamedSharding(shown, avals.to_partition_spec(spec))
        )
        for x, spec in zip(arrays, specs, strict=True)
    ]
    sides = (
        trees[0].unflatten(structs[: trees[0].num_leaves]),
        trees[1].unflatten(structs[trees[0].num_leaves :]),
    )
    _, program, gives, takes = params["partition"](*params["static_args"], shown, *sides)
    shardings = [*trees[0].flatten_up_to(takes), *trees[1].flatten_up_to(gives)]
    grid = Grid(mesh.shape)
    pairs = zip(shardings, arrays, strict=True)
    wanted = (avals.to_spec(sharding.spec.partitions, x.ndim)[: x.ndim] for sharding, x in pairs)
    return program, [tuple(map(grid.splitting, spec)) for spec in wanted]


def call(
    dims: Sequence[Sequence[tuple[Factor, ...]]],
    arrays: Sequence[ShapedArray],
    shards: Shards,
    *blocks: Array,
) -> list[Array]:
    """Runs the author's program. `dims` and `arrays` describe the operands and then the results."""
    mesh = jax.sharding.get_abstract_mesh()
    count = len(blocks)
    specs = [tuple(sum(map(shards.axes, dim), ()) for dim in each) for each in dims]
    program, wanted = partition(shards.params, mesh, arrays, specs)

    def moved(x: Array, like: ShapedArray, source: Spec, target: Spec) -> Array:
        grid = Grid(mesh.shape)
        return reshard.follow(x, grid, resharding.between(grid, like.shape, source, target))

    taken = shards.params["in_tree"].unflatten(map(moved, blocks, arrays, specs, wanted))
    results = jax.tree.leaves(program(*taken))
    return list(map(moved, results, arrays[count:], wanted[count:], specs[count:]))
