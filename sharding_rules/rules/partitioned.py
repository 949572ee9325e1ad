"""Functions with `custom_partitioning`."""

import warnings
from collections.abc import Sequence
from functools import partial

import jax
from jax.core import ShapedArray
from jax.sharding import AbstractMesh

from sharding_rules import avals, private
from sharding_rules.ir import resharding
from sharding_rules.ir.mesh import Spec
from sharding_rules.ir.rule import Factor, Kernel, Kind, Rule, whole, whole_dims
from sharding_rules.kernels import partitioned as kernel
from sharding_rules.private import Param, Params
from sharding_rules.registry import Results, built_in, register
from sharding_rules.rules import arithmetic

Names = list[list[tuple[str, ...]]]
"""For each operand and then each result, the names of each dim's factors."""


def _flops(*_: ShapedArray, call: Param, **params: Param) -> float:
    return max(arithmetic.of_jaxpr(call), 1)


@register(built_in("custom_partitioning", is_kernel=True, names_axes=True, flops=_flops))
def custom_partitioning(*operands: ShapedArray, results: Results, **params: Param) -> Rule:
    """The author's `sharding_rule`. A factor is whole unless their `partition` keeps it sharded."""
    arrays = [*operands, *results]
    count = len(operands)
    mesh = avals.explicit_mesh(arrays) or jax.sharding.get_abstract_mesh()
    if params["sharding_rule"] is None or not mesh.explicit_axes:
        kept = [whole_dims(x.ndim) for x in arrays]
        return Rule(kept[:count], kept[count:], combine="compiler")
    given = private.stated_rule(params, kernel.authors_mesh(mesh), operands, results)
    mappings = zip((*given.operand_mappings, *given.result_mappings), arrays, strict=True)
    names = [_named(mapping, x.ndim) for mapping, x in mappings]
    found = {name: {size} for name, size in given.factor_sizes.items()}
    for dims, x in zip(names, arrays, strict=True):
        for dim, size in zip(dims, x.shape, strict=True):
            found.setdefault(dim[0], set()).update([size] * (len(dim) == 1))
    factors = {}
    for name, sizes in found.items():
        holders = [sum(dim.count(name) for dim in dims) for dims in names]
        is_plain = len(sizes) == 1 and max(holders) == 1 and any(holders[:count])
        if not is_plain or name in given.need_replication_factors:
            factors[name] = whole(max(sizes))
        else:
            keeps = _keeps(name, min(sizes), names, mesh, arrays, params)
            is_parallel = name not in (*given.permutation_factors, *given.reduction_factors)
            factors[name] = (
                _factor(min(sizes), holders[count:], count, is_parallel)
                if keeps
                else whole(min(sizes))
            )
    described = [[tuple(factors[name] for name in dim) for dim in dims] for dims in names]
    local = partial(kernel.call, described, arrays)
    return Rule(described[:count], described[count:], local, native=True)


def _named(mapping: Sequence[Param], rank: int) -> list[tuple[str, ...]]:
    """An array's factors, with a name for each dim that an ellipsis stands for."""
    dims = [(dim,) if isinstance(dim, str) else tuple(dim) for dim in mapping]
    if dims and not dims[0][0][0].isalpha():
        return [(f"{dims[0][0]}[{d}]",) for d in range(rank - len(dims) + 1)] + dims[1:]
    return dims


def _factor(size: int, in_results: Sequence[int], operands: int, is_parallel: bool) -> Factor:
    """A factor that can be sharded. The author's own program sums the results that lack it."""
    if all(in_results):
        own = None if is_parallel else Kernel("its own exchange")
        return Factor(Kind.KERNEL if own else Kind.PARALLEL, size, own)

    def blocks(count: int) -> list[float]:
        return [0] * operands + [0 if held else 2 * (1 - 1 / count) for held in in_results]

    return Factor(Kind.KERNEL, size, Kernel("its own sum", blocks, resharding.ALL_REDUCE))


def _keeps(
    name: str,
    size: int,
    names: Names,
    mesh: AbstractMesh,
    arrays: Sequence[ShapedArray],
    params: Params,
) -> bool:
    """Whether `partition` leaves the arrays as they are, when one factor alone is sharded."""
    counts = {axis: mesh.shape[axis] for axis in mesh.explicit_axes}
    axis = next((a for a, count in counts.items() if count > 1 and size % count == 0), None)
    if axis is None:
        return False
    specs: list[Spec] = [tuple((axis,) * (name in dim) for dim in dims) for dims in names]
    try:
        with warnings.catch_warnings(action="ignore"):
            return kernel.partition(params, mesh, arrays, specs)[1] == specs
    except Exception:  # whatever the author raises for a sharding that they do not support
        return False
