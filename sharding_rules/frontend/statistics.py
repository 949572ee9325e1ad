"""Drops a sort whose result is only read at a few ranks, as that of a median or a quantile is."""

import collections

import jax.numpy as jnp
from jax import lax

from sharding_rules import avals, registry
from sharding_rules.private import core
from sharding_rules.tracing import pins, ranked

MOST_RANKS = 16
"""How many ranks one gather may read. Counting compares each with every value."""

_TESTS = (lax.ne_p, lax.not_p, lax.convert_element_type_p)
"""The elementwise ops by which `nanquantile` finds the numbers in its sorted array."""


def without_sorts(jaxpr: core.Jaxpr, eqns: list[core.JaxprEqn]) -> list[core.JaxprEqn]:
    """Returns `eqns`, which stand for those of `jaxpr`, rewritten so; the same list if none is."""
    sorts = [eqn for eqn in eqns if eqn.primitive is lax.sort_p and len(eqn.invars) == 1]
    if not sorts:
        return eqns
    uses, changed = _Uses(jaxpr, eqns), dict[int, list[core.JaxprEqn]]()
    for first in sorts:
        parts = uses.with_reshards(first)
        sort = first.replace(parts[0].invars, parts[-1].outvars)
        if not (_is_plain(sort) and uses.need_only_ranks(sort)):
            continue
        ranked.define()
        changed |= {id(part): [] for part in parts}
        for eqn in uses.readers[sort.outvars[0]]:
            operands = [sort.invars[0] if x is sort.outvars[0] else x for x in eqn.invars]
            primitive = ranked.ranked_p if _reads_ranks(eqn, sort) else eqn.primitive
            changed[id(eqn)] = [eqn.replace(operands, primitive=primitive)]
    return [new for eqn in eqns for new in changed.get(id(eqn), [eqn])] if changed else eqns


class _Uses:
    """Which equations of a jaxpr read each of its values."""

    def __init__(self, jaxpr: core.Jaxpr, eqns: list[core.JaxprEqn]) -> None:
        self.readers = collections.defaultdict[core.Var, list[core.JaxprEqn]](list)
        for eqn in eqns:
            for var in dict.fromkeys(x for x in eqn.invars if isinstance(x, core.Var)):
                self.readers[var].append(eqn)
        self._results = {atom for atom in jaxpr.outvars if isinstance(atom, core.Var)}
        self._reshards = [
            eqn
            for eqn in eqns
            if registry.facts_of(eqn.primitive).only_moves and not pins.is_pin(eqn)
        ]

    def with_reshards(self, sort: core.JaxprEqn) -> list[core.JaxprEqn]:
        """Returns a sort between the reshards that `vmap` has put round it, if it has."""
        before = [eqn for eqn in self._reshards if self._feeds_only(eqn, sort)]
        return [*before, sort, *(eqn for eqn in self._reshards if self._feeds_only(sort, eqn))]

    def need_only_ranks(self, sort: core.JaxprEqn) -> bool:
        """Whether a sort's result is read at a few ranks, and otherwise at most counted."""
        (source,), (var,), dim = sort.invars, sort.outvars, sort.params["dimension"]
        others = [eqn for eqn in self.readers[var] if not _reads_ranks(eqn, sort)]
        if var in self._results or len(others) == len(self.readers[var]):
            return False
        return all(source.aval == var.aval and self._counts(eqn, var, dim) for eqn in others)

    def _feeds_only(self, maker: core.JaxprEqn, reader: core.JaxprEqn) -> bool:
        found = self.readers[var := maker.outvars[0]]
        return var not in self._results and len(found) == 1 and found[0] is reader

    def _counts(self, eqn: core.JaxprEqn, var: core.Var, dim: int) -> bool:
        """Whether an op on `var` alone leads only to sums along `dim`, as a count of NaNs does."""
        if any(x is not var for x in eqn.invars):
            return False
        if eqn.primitive is lax.reduce_sum_p:
            return dim in eqn.params["axes"] and eqn.params.get("reduction_order") is None
        if eqn.primitive not in _TESTS or (result := eqn.outvars[0]) in self._results:
            return False
        return all(self._counts(reader, result, dim) for reader in self.readers[result])


def _is_plain(sort: core.JaxprEqn) -> bool:
    (x,) = avals.of_equation(sort)[0]
    if not avals.explicit_mesh([x]) or registry.overrides_stock(sort.primitive):
        return False
    is_real = any(jnp.issubdtype(x.dtype, kind) for kind in (jnp.floating, jnp.integer))
    if not is_real or avals.is_tagged(x.sharding):
        return False
    return x.dtype.itemsize > 1 and avals.shard_count(x, sort.params["dimension"]) > 1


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
