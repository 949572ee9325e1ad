"""A Pallas call on one device's part of its grid."""

import dataclasses
import functools
import math
from collections.abc import Mapping, Sequence
from typing import NamedTuple

import jax
import jax.numpy as jnp
from jax import Array, lax

from sharding_rules import private
from sharding_rules.ir.rule import Factor
from sharding_rules.kernels import platform
from sharding_rules.kernels.blocks import select, zero
from sharding_rules.kernels.shards import Shards
from sharding_rules.private import ClosedJaxpr, Param, Params, Value, core

_OFFSETS = 32
"""The offsets are padded to a multiple of this. Triton wants a power of 2, Mosaic GPU 128 bytes."""


class Split(NamedTuple):
    """An axis of a grid that can be divided among devices.

    Attributes:
        factor: Its size is the most shards that the axis can have.
        dims: For each blocked array that the axis steps through, by its index, that dim.
        scratch: The indices of the results that have one block, which the last step leaves.
        needs_offset: Whether the kernel or an index map uses the position for anything else.
    """

    axis: int
    factor: Factor
    dims: Mapping[int, int]
    scratch: Sequence[int]
    needs_offset: bool


def can_prefetch(params: Params) -> bool:
    """Whether a call is written for a TPU, where index maps can read prefetched scalars."""
    is_for_tpu = ".pallas.mosaic." in type(params["compiler_params"]).__module__
    return is_for_tpu or bool(params["grid_mapping"].num_index_operands)


def call(splits: Sequence[Split], shards: Shards, *blocks: Array) -> list[Array]:
    """Runs the steps of the grid that write this device's blocks."""
    params = dict(shards.params)
    mapping = shards.params["grid_mapping"]
    splits = [split for split in splits if shards.axes(split.factor)]
    grid = list(mapping.grid)
    mesh = jax.sharding.get_abstract_mesh()
    for split in splits:
        grid[split.axis] //= shards.count(split.factor)

    def local(aval: core.ShapedArray, shape: Sequence[int]) -> core.ShapedArray:
        aval = private.varying(aval, frozenset())
        return aval.update(shape=tuple(shape), sharding=jax.NamedSharding(mesh, jax.P()))

    shapes = [*(x.shape for x in blocks[len(blocks) - mapping.num_inputs :]), *shards.shapes]
    arrays = zip(mapping.block_mappings, shapes, strict=True)
    mappings = tuple(each.replace(array_aval=local(each.array_aval, s)) for each, s in arrays)
    params["grid_mapping"] = mapping.replace(grid=tuple(grid), block_mappings=mappings)
    params["out_avals"] = tuple(map(local, params["out_avals"], shards.shapes))
    if cost := params["cost_estimate"]:
        count = math.prod(shards.count(split.factor) for split in splits)
        params["cost_estimate"] = type(cost)(*(n // count for n in dataclasses.astuple(cost)))
    if moved := [split for split in splits if split.needs_offset]:
        offsets = [shards.index(split.factor) * grid[split.axis] for split in moved]
        padded = jnp.pad(jnp.stack(offsets).astype(jnp.int32), (0, -len(moved) % _OFFSETS))
        place = len(blocks) - mapping.num_inputs
        blocks = (*blocks[:place], padded, *blocks[place:])
        params = _offset(params, moved, padded)
    results = list(shards.bind(*blocks, **params))
    for split in splits:
        is_last = shards.index(split.factor) == shards.count(split.factor) - 1
        for index in (index - mapping.num_inputs for index in split.scratch):
            results[index] = select(is_last, results[index], zero(results[index]))
    return results


def _offset(params: Params, moved: Sequence[Split], offsets: Array) -> dict[str, Param]:
    """The parameters of a call that takes the first step of each axis in `moved` as an operand.

    That operand follows the prefetched scalars, and on a TPU is one of them.
    """
    mapping = params["grid_mapping"]
    kernel = params["jaxpr"]
    aval = core.typeof(offsets)
    place = mapping.num_index_operands
    is_prefetched = can_prefetch(params) or platform.is_tpu()
    mapping, ref = _prefetching(mapping, moved, aval) if is_prefetched else _reading(mapping, aval)
    own = [axis for axis in range(len(mapping.grid)) if axis not in mapping.vmapped_dims]

    def shifted(*refs: Value) -> list[Value]:
        starts = {own.index(s.axis): refs[place][i] for i, s in enumerate(moved) if s.axis in own}
        return _evaluate(kernel, starts, *refs[:place], *refs[place + 1 :])

    types = [var.aval for var in kernel.invars]
    with mapping.trace_env():
        kernel = private.retraced(shifted, [*types[:place], ref, *types[place:]], kernel)
    aliases = tuple((i + (i >= place), result) for i, result in params["input_output_aliases"])
    return {**params, "grid_mapping": mapping, "jaxpr": kernel, "input_output_aliases": aliases}


def _reading(mapping: Param, aval: core.ShapedArray) -> tuple[Param, core.AbstractValue]:
    """The grid with one more input, first, that every step reads whole; and that input's ref."""
    block = private.module("pallas.core").BlockSpec().to_block_mapping(
        "offsets", aval, index_map_avals=mapping.index_map_avals,
        index_map_tree=mapping.index_map_tree, grid=mapping.grid, vmapped_dims=mapping.vmapped_dims,
    )  # fmt: skip
    mappings = (block, *mapping.block_mappings)
    inputs = mapping.num_inputs + 1
    return mapping.replace(block_mappings=mappings, num_inputs=inputs), private.block_ref(block)


def _prefetching(
    mapping: Param, moved: Sequence[Split], aval: core.ShapedArray
) -> tuple[Param, core.AbstractValue]:
    """The grid with one more prefetched scalar, last, by which index maps get global positions."""
    ref = (
        private.module("pallas.mosaic.core").MemorySpace.SMEM(aval.shape, aval.dtype).get_ref_aval()
    )
    types = (*mapping.index_map_avals, ref)

    def shifted(index: int, old: ClosedJaxpr, *args: Value) -> list[Value]:
        ids = list(args[:-1])
        for place, split in enumerate(moved):
            ids[split.axis] += args[-1][place]
        indices = list(core.jaxpr_as_fun(old)(*ids))
        # Along a sharded dim, blocks count from the shard's first, as they do for a local step.
        local = core.jaxpr_as_fun(old)(*args[:-1])
        for dim in (split.dims[index] for split in moved if index in split.dims):
            indices[dim] = local[dim]
        return indices

    mappings = []
    with mapping.trace_env():
        for index, each in enumerate(mapping.block_mappings):
            old = each.index_map_jaxpr
            new = private.retraced(functools.partial(shifted, index, old), types, old)
            mappings.append(each.replace(index_map_jaxpr=new))
    args, keywords = mapping.index_map_tree.unflatten(mapping.index_map_avals)
    return mapping.replace(
        block_mappings=tuple(mappings),
        index_map_avals=types,
        index_map_tree=jax.tree.structure(((*args, ref), keywords)),
        num_index_operands=mapping.num_index_operands + 1,
    ), ref


def _evaluate(jaxpr: ClosedJaxpr, starts: Mapping[int, Array], *args: Value) -> list[Value]:
    """Runs a kernel with `starts` added to its `program_id`s, also within calls and conds."""

    def is_offset(eqn: core.JaxprEqn) -> bool:
        return eqn.primitive.name == "program_id" and eqn.params["axis"] in starts

    def apply(eqn: core.JaxprEqn, operands: list[Value]) -> list[Value]:
        bodies = private.bodies(eqn)
        if not any(is_offset(op) for body in bodies for op in private.equations(body)):
            results = private.bind(eqn.primitive, operands, eqn.params)
            return [results[0] + starts[eqn.params["axis"]]] if is_offset(eqn) else results
        inner = [functools.partial(_evaluate, body, starts) for body in bodies]
        if "branches" in eqn.params:
            return lax.switch(operands[0], [functools.partial(f, *operands[1:]) for f in inner])
        return inner[0](*operands)

    return private.interpreted(private.opened(jaxpr), [*getattr(jaxpr, "consts", ()), *args], apply)
