"""Reduces arrays in their own shape, where a program flattens them first, as `vdot` does.

A merged dim can be sharded only on the first of the dims that it was made of, so flattening moves
data. An op that reduces over the merged dim has no need of that.
"""

from collections.abc import Sequence

import jax.numpy as jnp
from jax import Array, lax

from sharding_rules import avals, private
from sharding_rules.analyses import order, parallel_dims
from sharding_rules.analyses.view import Atom, View
from sharding_rules.private import Params, core
from sharding_rules.rewrites.rewrite import Match, Rewrite, Site, When

MOST_OPS = 16
"""Through how many pointwise ops it looks for the reshape."""

Parts = dict[int, tuple[int, ...]]
"""For each of some dims, the sizes of those that it was merged from."""


class _Operand:
    """An operand of a reduction, as pointwise ops on arrays that have been reshaped.

    Attributes:
        merges: Those reshapes.
        inputs: Their operands, and the scalars.
        eqns: The pointwise ops and broadcasts of scalars.
        is_complete: Whether that is all that the operand is made of.
    """

    def __init__(self, view: View, atom: Atom) -> None:
        self._view = view
        self._atom = atom
        self.merges: list[core.JaxprEqn] = []
        self.inputs: list[Atom] = []
        self.eqns: list[core.JaxprEqn] = []
        self.is_complete = self._collect(atom)

    def parts(self, reduced: Sequence[int]) -> list[Parts]:
        """Returns, for each reshape, how it has made the `reduced` dims."""
        found = []
        for merge in self.merges:
            shape = avals.of_equation(merge)[0][0].shape
            merged = order.merged_dims(merge).items()
            found.append({d: tuple(shape[i] for i in old) for d, old in merged if d in reduced})
        return found

    def shape(self, parts: Parts) -> tuple[int, ...]:
        """Returns its shape with some dims in `parts`."""
        sizes = enumerate(self._atom.aval.shape)
        return tuple(part for dim, size in sizes for part in parts.get(dim, (size,)))

    def computed(self, values: dict[int, Array], parts: Parts) -> Array:
        """Returns it with its dims in `parts`. `values` has each input by the id of its atom."""
        shape = self.shape(parts)

        def value(atom: Atom) -> Array:
            if not atom.aval.ndim:
                return values[id(atom)]
            maker = self._view.maker(atom)
            assert maker
            if maker.primitive is lax.reshape_p:
                return values[id(maker.invars[0])].reshape(shape)
            if maker.primitive is lax.broadcast_in_dim_p:
                return jnp.broadcast_to(value(maker.invars[0]), shape)
            operands = list(map(value, maker.invars))
            return private.bind(maker.primitive, operands, avals.unrequested(maker.params))[0]

        return value(self._atom)

    def _collect(self, atom: Atom) -> bool:
        if not atom.aval.ndim:
            self.inputs.append(atom)
            return True
        maker = self._view.maker(atom)
        if maker is None or atom.aval.shape != self._atom.aval.shape:
            return False
        is_merge = bool(order.merged_dims(maker))
        is_fill = maker.primitive is lax.broadcast_in_dim_p and not maker.invars[0].aval.shape  # type: ignore[attr-defined]
        if not (is_merge or is_fill or parallel_dims.is_pointwise(maker)):
            return False
        if not self._view.may_rewrite(maker) or len(self.eqns) >= MOST_OPS:
            return False
        if is_merge:
            self.merges.append(maker)
            self.inputs.append(maker.invars[0])
            return True
        self.eqns.append(maker)
        return all(map(self._collect, maker.invars))


def match(view: View, eqn: core.JaxprEqn) -> Match:
    reduced = _reduced_dims(eqn)
    if reduced is None:
        return None
    operands = [_Operand(view, atom) for atom in eqn.invars]
    if not all(operand.is_complete and operand.merges for operand in operands):
        return None
    found = [operand.parts(dims) for operand, dims in zip(operands, reduced, strict=True)]
    parts = [each[0] for each in found]
    # Every reshape must have made the dims that are reduced together in the same way.
    ways = {
        tuple(map(p.get, dims)) for each, dims in zip(found, reduced, strict=True) for p in each
    }
    if len(ways) > 1 or not parts[0]:
        return None
    if _is_read_elsewhere(view, eqn, operands) or _would_round_parts(eqn, operands, reduced):
        return None
    inputs = [atom for operand in operands for atom in operand.inputs]

    # A model has such a `vdot` for each weight, so the plain case is spared a trace.
    shapes = [operand.shape(own) for operand, own in zip(operands, parts, strict=True)]
    if not any(operand.eqns for operand in operands) and [x.aval.shape for x in inputs] == shapes:
        return Site(lambda edit: edit.rebind(eqn, inputs, _with_parts(eqn, parts)))

    def reduce(*args: Array) -> Array:
        values = dict(zip(map(id, inputs), args, strict=True))
        arrays = [x.computed(values, own) for x, own in zip(operands, parts, strict=True)]
        return eqn.primitive.bind(*arrays, **_with_parts(eqn, parts))

    return Site(lambda edit: edit.replace(eqn, reduce, inputs))


def _reduced_dims(eqn: core.JaxprEqn) -> Sequence[Sequence[int]] | None:
    """Those of each operand. None for a product of matrices, and for a stated order of summing."""
    if eqn.params.get("reduction_order") is not None:
        return None
    if eqn.primitive is not lax.dot_general_p:
        return [eqn.params["axes"]]
    contracted, batch = eqn.params["dimension_numbers"]
    has_free_dims = avals.of_equation(eqn)[1][0].ndim > len(batch[0])
    return None if has_free_dims else contracted


def _is_read_elsewhere(view: View, eqn: core.JaxprEqn, operands: Sequence[_Operand]) -> bool:
    """Whether the flat arrays would still be made, so that the new form would only add to them."""
    own = {id(eqn), *(id(each) for operand in operands for each in operand.eqns)}
    made = [each for operand in operands for each in operand.eqns]
    if eqn.outvars[0].aval.shape:  # type: ignore[attr-defined]
        # Several reductions to scalars often read one flat array, and each is rewritten in turn.
        made += [merge for operand in operands for merge in operand.merges]
    readers = (reader for each in made for reader in view.readers(each.outvars[0]))
    return any(id(reader.eqn) not in own for reader in readers)


def _would_round_parts(
    eqn: core.JaxprEqn, operands: Sequence[_Operand], reduced: Sequence[Sequence[int]]
) -> bool:
    """Whether the new types could split a sum in bf16 that the old ones keep whole."""
    types, (result,) = avals.of_equation(eqn)
    if result.dtype != jnp.bfloat16 or eqn.primitive not in (lax.dot_general_p, lax.reduce_sum_p):
        return False
    if any(
        avals.shard_count(x, d) > 1 for x, dims in zip(types, reduced, strict=True) for d in dims
    ):
        return False
    return any(avals.is_sharded(atom.aval) for operand in operands for atom in operand.inputs)


def _with_parts(eqn: core.JaxprEqn, parts: Sequence[Parts]) -> Params:
    """The parameters of a reduction, for operands that have some dims in parts."""

    def renumbered(dims: Sequence[int], own: Parts) -> tuple[int, ...]:
        found: list[int] = []
        for dim in dims:
            first = dim + sum(len(sizes) - 1 for d, sizes in own.items() if d < dim)
            found += range(first, first + len(own.get(dim, [dim])))
        return tuple(found)

    if eqn.primitive is not lax.dot_general_p:
        return {**eqn.params, "axes": renumbered(eqn.params["axes"], parts[0])}
    numbers = tuple(tuple(map(renumbered, pair, parts)) for pair in eqn.params["dimension_numbers"])
    return {**eqn.params, "dimension_numbers": numbers}


REWRITE = Rewrite(
    "reduction without flattening",
    [lax.reduce_sum_p, lax.reduce_max_p, lax.reduce_min_p, lax.dot_general_p],
    match,
    When.ALWAYS,
)
