"""Drops a sort whose result is only read at a few ranks, as that of a median or a quantile is."""

import collections

import jax.numpy as jnp
from jax import lax

from sharding_rules import avals, registry
from sharding_rules.private import core
from sharding_rules.tracing import ranked

MOST_RANKS = 16
"""How many ranks one gather may read. Counting compares each with every value."""

_TESTS = (lax.ne_p, lax.not_p, lax.convert_element_type_p)
"""The elementwise ops by which `nanquantile` finds the numbers in its sorted array."""


def without_sorts(jaxpr: core.Jaxpr, eqns: list[core.JaxprEqn]) -> list[core.JaxprEqn]:
    """Returns `eqns`, which stand for those of `jaxpr`, rewritten so; the same list if none is."""
    sorts = {eqn.outvars[0]: eqn for eqn in eqns if eqn.primitive is lax.sort_p and _is_plain(eqn)}
    if not sorts:
        return eqns
    readers = collections.defaultdict[core.Var, list[core.JaxprEqn]](list)
    for eqn in eqns:
        for var in dict.fromkeys(x for x in eqn.invars if isinstance(x, core.Var)):
            readers[var].append(eqn)
    results = {atom for atom in jaxpr.outvars if isinstance(atom, core.Var)}

    def only_counts(eqn: core.JaxprEqn, var: core.Var, dim: int) -> bool:
        """Whether an op on `var` alone leads only to sums along `dim`, as a count of NaNs does."""
        if any(x is not var for x in eqn.invars):
            return False
        if eqn.primitive is lax.reduce_sum_p:
            return dim in eqn.params["axes"] and eqn.params.get("reduction_order") is None
        if eqn.primitive not in _TESTS or (result := eqn.outvars[0]) in results:
            return False
        return all(only_counts(reader, result, dim) for reader in readers[result])

    changed: dict[int, list[core.JaxprEqn]] = {}
    for var, sort in sorts.items():
        (source,), dim = sort.invars, sort.params["dimension"]
        ranks = [eqn for eqn in readers[var] if _reads_ranks(eqn, sort)]
        others = [eqn for eqn in readers[var] if not _reads_ranks(eqn, sort)]
        if others and source.aval != var.aval:
            continue
        if ranks and var not in results and all(only_counts(eqn, var, dim) for eqn in others):
            ranked.define()
            changed[id(sort)] = []
            for eqn in readers[var]:
                operands = [source if x is var else x for x in eqn.invars]
                primitive = ranked.ranked_p if _reads_ranks(eqn, sort) else eqn.primitive
                changed[id(eqn)] = [eqn.replace(operands, primitive=primitive)]
    return [new for eqn in eqns for new in changed.get(id(eqn), [eqn])] if changed else eqns


def _is_plain(sort: core.JaxprEqn) -> bool:
    x, *others = avals.of_equation(sort)[0]
    if others or not avals.explicit_mesh([x]) or registry.overrides_stock(sort.primitive):
        return False
    is_real = any(jnp.issubdtype(x.dtype, kind) for kind in (jnp.floating, jnp.integer))
    return is_real and x.dtype.itemsize > 1 and avals.shard_count(x, sort.params["dimension"]) > 1


def _reads_ranks(eqn: core.JaxprEqn, sort: core.JaxprEqn) -> bool:
    if eqn.primitive is not lax.gather_p or eqn.invars[1] is sort.outvars[0]:
        return False
    ((x, _), (result,)), dim = avals.of_equation(eqn), sort.params["dimension"]
    numbers = eqn.params["dimension_numbers"]
    single = (dim, *numbers.operand_batching_dims)
    sizes = tuple(1 if d in single else size for d, size in enumerate(x.shape))
    return (
        (tuple(numbers.start_index_map), tuple(eqn.params["slice_sizes"])) == ((dim,), sizes)
        and eqn.params["mode"] is not lax.GatherScatterMode.FILL_OR_DROP
        and set(numbers.collapsed_slice_dims) <= {dim}
        and 0 < result.size <= MOST_RANKS * x.size // x.shape[dim]
    )
