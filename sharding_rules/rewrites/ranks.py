"""Replaces a sort that is read at only a few ranks, as a median's is, by ops that count."""

from typing import NamedTuple

import jax.numpy as jnp
from jax import Array, lax

from sharding_rules import avals
from sharding_rules.analyses.view import Atom, Reader, View
from sharding_rules.kernels import blocks
from sharding_rules.kernels.indexing import Numbers
from sharding_rules.private import Aval, Fn, core
from sharding_rules.rewrites.edit import Edit
from sharding_rules.rewrites.rewrite import Match, Obstacle, Rewrite, Site
from sharding_rules.tracing import order_statistic, replicas

MOST_RANKS = 16
"""How many ranks one op may read. Counting compares each with every value."""

_TESTS = lax.ne_p, lax.not_p, lax.convert_element_type_p
"""The elementwise ops by which `nanquantile` finds the numbers in its sorted array."""


class _Read(NamedTuple):
    """An op that reads a sorted array, and the same as a function of the unsorted one.

    Attributes:
        fn: It takes that array and the op's other operands. None if the op only counts values.
    """

    eqn: core.JaxprEqn
    fn: Fn | None


def match(view: View, sort: core.JaxprEqn) -> Match:
    keys = sort.invars[0]
    dim = sort.params["dimension"]
    # A derivative sorts an iota beside the keys, and a `stop_gradient` leaves that unused.
    has_payload = any(next(view.readers(var), None) for var in sort.outvars[1:])
    if not _is_countable(keys.aval, dim) or sort.params["num_keys"] > 1:
        return None
    reads = _reads(view, sort.outvars[0], dim, is_reversed=False)
    if not reads or not any(read.fn for read in reads):
        return None
    if has_payload:
        return Obstacle("the places of the values are needed too, as they are for a derivative")

    def build(edit: Edit) -> None:
        for eqn, fn in reads:
            if fn:
                edit.replace(eqn, fn, [keys, *eqn.invars[1:]])
            else:
                edit.rebind(eqn, [keys] * len(eqn.invars))

    return Site(build)


def _is_countable(x: Aval, dim: int) -> bool:
    is_real = any(jnp.issubdtype(x.dtype, kind) for kind in (jnp.floating, jnp.integer))
    return is_real and x.dtype.itemsize > 1 and x.shape[dim] > 1 and bool(avals.explicit_mesh([x]))


def _reads(view: View, var: Atom, dim: int, is_reversed: bool) -> list[_Read] | None:
    """All that reads a sorted array; None if some op needs more of it than a few ranks."""
    found: dict[int, _Read] = {}
    for reader in view.readers(var):
        eqn = reader.eqn
        if eqn is None or not view.may_rewrite(eqn):
            return None
        if eqn.primitive is lax.rev_p and tuple(eqn.params["dimensions"]) == (dim,):
            further = _reads(view, eqn.outvars[0], dim, not is_reversed)
            if further is None:
                return None
            found |= {id(read.eqn): read for read in further}
        elif fn := _by_counting(reader, dim, is_reversed):
            found[id(eqn)] = _Read(eqn, fn)
        elif _only_counts(view, eqn, view.origin(var), dim):
            found[id(eqn)] = _Read(eqn, None)
        else:
            return None
    return list(found.values())


def _by_counting(reader: Reader, dim: int, is_reversed: bool) -> Fn | None:
    """An op that reads a few ranks, as a function of the unsorted array."""
    eqn = reader.eqn
    assert eqn
    (x, *_), results = avals.of_equation(eqn)
    if reader.index or eqn.primitive not in (lax.gather_p, lax.slice_p, lax.dynamic_slice_p):
        return None
    params = eqn.params
    last = x.shape[dim] - 1
    fills = params.get("mode") is lax.GatherScatterMode.FILL_OR_DROP

    def at(x: Array, ranks: Array) -> Array:
        return order_statistic.at_ranks(x, last - ranks if is_reversed else ranks, dim)

    def gather(x: Array, indices: Array) -> Array:
        if not (is_reversed or fills):
            return order_statistic.gather(x, indices, **params)
        ranks = blocks.clamp(indices, last, jnp.int32)
        clipping = {**params, "indices_are_sorted": False, "mode": lax.GatherScatterMode.CLIP}
        found = order_statistic.gather(x, last - ranks if is_reversed else ranks, **clipping)
        if not fills:
            return found
        is_inside = (ranks.astype(indices.dtype) == indices)[..., 0]
        dims = Numbers.of(params["dimension_numbers"]).query_dims(found.ndim)
        fill = jnp.asarray(params["fill_value"], found.dtype)
        return jnp.where(lax.broadcast_in_dim(is_inside, found.shape, dims), found, fill)

    def static_slice(x: Array) -> Array:
        strides = params["strides"] or [None] * x.ndim
        spans = list(map(slice, params["start_indices"], params["limit_indices"], strides))
        ranks = jnp.arange(*spans[dim].indices(last + 1))
        spans[dim] = slice(None)
        return at(x, ranks)[tuple(spans)]

    def dynamic_slice(x: Array, *starts: Array) -> Array:
        sizes = params["slice_sizes"]
        first = blocks.clamp(starts[dim], last + 1 - sizes[dim], jnp.int32)
        window = at(x, first + jnp.arange(sizes[dim]))
        # This clamps the start of `dim` to 0.
        return lax.dynamic_slice_p.bind(*replicas.alike(window, *starts), slice_sizes=sizes)

    if last >= 2**31 and (is_reversed or fills or eqn.primitive is not lax.gather_p):
        return None  # these count ranks in int32
    if eqn.primitive is lax.gather_p:
        return gather if _gathers_few_ranks(eqn, dim) else None
    if results[0].shape[dim] > min(MOST_RANKS, last):
        return None
    return static_slice if eqn.primitive is lax.slice_p else dynamic_slice


def _gathers_few_ranks(eqn: core.JaxprEqn, dim: int) -> bool:
    (x, _), (result,) = avals.of_equation(eqn)
    numbers = eqn.params["dimension_numbers"]
    single = (dim, *numbers.operand_batching_dims)
    sizes = tuple(1 if d in single else size for d, size in enumerate(x.shape))
    if tuple(numbers.start_index_map) != (dim,) or tuple(eqn.params["slice_sizes"]) != sizes:
        return False
    ranks = result.size * x.shape[dim] / x.size
    return set(numbers.collapsed_slice_dims) <= {dim} and ranks <= MOST_RANKS


def _only_counts(view: View, eqn: core.JaxprEqn | None, var: Atom, dim: int) -> bool:
    """Whether an op on `var` alone leads only to sums along `dim`, as a count of NaNs does."""
    if eqn is None or any(view.origin(atom) is not var for atom in eqn.invars):
        return False
    if eqn.primitive is lax.reduce_sum_p:
        return dim in eqn.params["axes"] and eqn.params.get("reduction_order") is None
    if eqn.primitive not in _TESTS:
        return False
    result = eqn.outvars[0]
    return all(_only_counts(view, reader.eqn, result, dim) for reader in view.readers(result))


REWRITE = Rewrite("ranks by counting", [lax.sort_p], match)
