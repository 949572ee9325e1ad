"""Pallas kernels."""

import math
from collections.abc import Iterable, Iterator
from functools import partial

import jax
import jax.numpy as jnp
import numpy as np
from jax.core import ShapedArray

from sharding_rules import private, registry
from sharding_rules.ir.rule import Dim, Factor, Rule, whole, whole_dims
from sharding_rules.kernels import pallas as kernel
from sharding_rules.kernels.pallas import Split
from sharding_rules.private import Param, Params, core
from sharding_rules.registry import Results, built_in, register
from sharding_rules.rules import arithmetic, index_math
from sharding_rules.rules.index_math import Scalar


def _flops(*_: ShapedArray, grid_mapping: Param, cost_estimate: Param, **params: Param) -> float:
    if cost_estimate:
        return max(cost_estimate.flops + cost_estimate.transcendentals, 1)
    steps = math.prod(size for size in grid_mapping.grid if isinstance(size, int))
    return max(steps * arithmetic.of_jaxpr(params["jaxpr"]), 1)


def _accessed(*_: ShapedArray, cost_estimate: Param, **params: Param) -> float:
    return cost_estimate.bytes_accessed if cost_estimate else 0


@register(built_in("pallas_call", is_kernel=True, flops=_flops, accessed=_accessed))
def pallas_call(*operands: ShapedArray, results: Results, **params: Param) -> Rule:
    """A grid axis is parallel if its steps write blocks of their own, and share no state.

    For a grid (i, k) that reads blocks of [8, 16] at `(i, k)` and writes them at `(i, 0)`, that is
    `(i _) _ -> (i _) _`. A shard takes whole blocks, and runs every step of k.
    """
    mappings = params["grid_mapping"].block_mappings
    splits = list(_KernelGrid(params).splits())
    # Arrays that are cut alike share their whole factors, so a result takes an operand's axes.
    shared: dict[object, list[Dim]] = {}
    arrays = []
    for index, mapping in enumerate(mappings):
        own = {split.dims[index]: split.factor for split in splits if index in split.dims}
        shape = mapping.array_aval.shape
        dims = [_dim(size, own.get(dim)) for dim, size in enumerate(shape)]
        arrays.append(shared.setdefault((shape, *own.items()), dims))
    scalars = [whole_dims(x.ndim) for x in operands[: len(operands) + len(results) - len(arrays)]]
    inputs = len(arrays) - len(results)
    local = partial(kernel.call, splits)
    lasts = sorted({index - inputs for split in splits for index in split.scratch})
    return Rule([*scalars, *arrays[:inputs]], arrays[inputs:], local, "owner", partial=lasts)


def _dim(size: int, factor: Factor | None) -> Dim:
    if factor is None:
        return whole()
    assert factor.size
    return factor if factor.size == size else (factor, whole(size // factor.size))


class _KernelGrid:
    """What one call's index maps and kernel do with each axis of its grid."""

    def __init__(self, params: Params) -> None:
        self._params = params
        self._mapping = params["grid_mapping"]
        self._kernel = params["jaxpr"]
        mapping = self._mapping
        self._sizes = self._mapping.grid
        # `program_id` and `dimension_semantics` skip the axes that `vmap` has added.
        self._own = [a for a in range(len(self._sizes)) if a not in mapping.vmapped_dims]
        ids = [self._steps(axis) for axis in range(len(self._sizes))]
        inputs = ids + [Scalar()] * mapping.num_index_operands
        self._indices = [
            index_math.evaluate(each.index_map_jaxpr, inputs, [ids[axis] for axis in self._own])
            for each in mapping.block_mappings
        ]

    def splits(self) -> Iterator[Split]:
        """Gives the axes that can be divided among devices."""
        params = self._params
        mapping = self._mapping
        maps = (e for m in mapping.block_mappings for e in private.equations(m.index_map_jaxpr))
        names = {eqn.primitive.name for eqn in private.equations(self._kernel)}
        effects = getattr(params["compiler_params"], "has_side_effects", False)
        is_odd = params["mesh"] or mapping.get_grid_indices or mapping.local_grid_env
        is_odd = is_odd or any(eqn.primitive.name == "program_id" for eqn in maps)
        if is_odd or "axis_index" in names or getattr(effects, "name", effects) not in _PURE:
            return
        is_random = any(name.startswith("prng_") for name in names)
        for axis in range(len(self._sizes)):
            if (split := self._split(axis)) and self._writes_own_blocks(split):
                if axis not in self._own:  # `vmap` has added it, so the kernel cannot see it
                    yield split
                elif self._starts_fresh(split, self._scratch()):
                    if self._is_declared(axis) or not is_random:
                        yield split

    def _scratch(self) -> list[int]:
        """The indices of the kernel's scratch refs that hold data, which semaphores do not."""
        refs = self._kernel.invars
        indices = range(len(refs) - self._mapping.num_scratch_operands, len(refs))
        return [i for i in indices if not jnp.issubdtype(refs[i].aval.dtype, jax.dtypes.extended)]

    def _steps(self, axis: int, stride: int = 1) -> Scalar:
        size = self._sizes[axis]
        if not isinstance(size, int) or not size:
            return Scalar(frozenset([axis]))
        return Scalar(frozenset([axis] * (size > 1)), np.arange(0, size, stride, dtype=np.int32))

    def _split(self, axis: int) -> Split | None:
        """The dims that an axis steps through; None if its other uses cannot be served."""
        size = self._sizes[axis]
        dims = {}
        groups = []
        is_in_maps = False
        if not isinstance(size, int) or size < 2:
            return None
        for index, indices in enumerate(self._indices):
            for dim in (dim for dim, scalar in enumerate(indices) if axis in scalar.axes):
                if index not in dims and (group := self._group(index, dim, size)):
                    dims[index] = dim
                    groups.append(group)
                else:
                    is_in_maps = True
        reads = (
            set(_position_reads(self._kernel, self._own.index(axis))) if axis in self._own else ()
        )
        if False in reads or (is_in_maps and not kernel.can_prefetch(self._params)):
            return None
        factor = Factor(size=size // math.lcm(*groups))
        results = range(self._mapping.num_inputs, len(self._indices))
        scratch = [
            i for i in results if all(x.steps is not None and not x.axes for x in self._indices[i])
        ]
        return Split(axis, factor, dims, scratch, is_in_maps or bool(reads))

    def _group(self, index: int, dim: int, size: int) -> int | None:
        """The n for which a dim's blocks are `step // n`, if they cover it exactly."""
        mapping = self._mapping.block_mappings[index]
        indices = self._indices[index]
        shape = mapping.array_aval.shape
        steps = indices[dim].steps
        if len(indices) != len(shape) or steps is None or steps[-1] < 1:
            return None
        block = mapping.block_shape[dim]
        group = size // (int(steps[-1]) + 1)
        rows = {"Blocked": getattr(block, "block_size", 0), "Squeezed": 1}.get(type(block).__name__)
        if not rows or not group or size % group or size // group * rows != shape[dim]:
            return None
        return group if np.array_equal(steps, np.arange(size) // group) else None

    def _writes_own_blocks(self, split: Split) -> bool:
        """Whether every array that the kernel may change is divided by an axis, or is scratch."""
        mapping = self._mapping
        start = self._mapping.num_index_operands
        count = len(mapping.block_mappings)
        inputs = mapping.num_inputs
        written = {index - start for index in private.written_inputs(self._kernel)}
        changed = {i for i in written.union(range(inputs, count)) if i < count} - set(split.scratch)
        if not changed or not changed <= split.dims.keys():
            return False
        return self._starts_fresh(split, [start + index for index in split.scratch]) and all(
            split.dims.get(operand - start, -1) == split.dims.get(inputs + result)
            for operand, result in self._params["input_output_aliases"]
        )

    def _is_declared(self, axis: int) -> bool:
        """Whether the kernel's author says that an axis's steps are independent."""
        stated = getattr(self._params["compiler_params"], "dimension_semantics", None) or ()
        semantics = dict(zip(self._own, stated, strict=False)).get(axis)
        return getattr(semantics, "value", semantics) == "parallel"

    def _starts_fresh(self, split: Split, refs: Iterable[int]) -> bool:
        """Whether each shard's first step fills some of the kernel's refs before it reads them."""
        assert split.factor.size
        first = self._steps(split.axis, self._sizes[split.axis] // split.factor.size)
        ids = [
            Scalar() if a < split.axis else first if a == split.axis else Scalar(steps=np.int32(0))  # type: ignore[arg-type]
            for a in self._own
        ]
        unknown = [Scalar()] * len(self._kernel.invars)
        return all(index_math.overwrites_first(self._kernel, unknown, ids, ref) for ref in refs)


_PURE = (False, "PURE")


def _position_reads(jaxpr: core.Jaxpr, axis: int, is_reachable: bool = True) -> Iterator[bool]:
    """For each `program_id(axis)` in a kernel, whether it can be given its global value."""
    for eqn in jaxpr.eqns:
        if eqn.primitive.name == "program_id" and eqn.params["axis"] == axis:
            yield is_reachable
        opens = registry.facts_of(eqn.primitive).control in ("call", "cond")
        for body in private.bodies(eqn):
            yield from _position_reads(private.opened(body), axis, is_reachable and opens)
