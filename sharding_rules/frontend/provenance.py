"""What the ops that have made a value tell of it. Each function walks back from the value."""

import numpy as np
from jax import lax

from sharding_rules import avals, registry
from sharding_rules.frontend.builder import Builder, Ref
from sharding_rules.private import core
from sharding_rules.rules.decompositions import Ramps


def _outside(builder: Builder, ref: Ref) -> Ref:
    """A value as it is outside the regions that only take it in."""
    while isinstance(ref, int) and ref in builder.passed:
        ref = builder.passed[ref]
    return ref


def _producer(builder: Builder, ref: Ref) -> tuple[core.JaxprEqn | None, list[Ref]]:
    """The equation that made a value, beyond any region that only takes it in, and its operands."""
    if not isinstance(ref := _outside(builder, ref), int):
        return None, []
    number = builder.graph.values[ref].producer
    origin, uses = builder.out.origins[number], enumerate(builder.graph.ops[number].operands)
    if origin.is_boundary or origin.eqn is None:
        return None, []
    return origin.eqn, [use.value if use else builder.out.literals[number, i] for i, use in uses]


def ramps(builder: Builder, indices: Ref) -> Ramps:
    """Returns, for each column of an op's indices, the dim along which it is 0, 1, 2 and so on."""
    eqn, operands = _producer(builder, indices)
    shape = builder.out.types[indices].shape if isinstance(indices, int) else (0,)
    if eqn and registry.facts_of(eqn.primitive).only_moves:
        return ramps(builder, operands[0])
    if eqn and eqn.primitive is lax.concatenate_p and eqn.params["dimension"] == len(shape) - 1:
        return Ramps(dim for ref in operands for dim in ramps(builder, ref))
    dim = _ramp(builder, indices)
    return Ramps([None if dim == len(shape) - 1 else dim] * shape[-1])


def _ramp(builder: Builder, ref: Ref) -> int | None:
    """The dim along which each element of a value is its own index, if there is one."""
    eqn, operands = _producer(builder, ref)
    if eqn is None:
        return (
            0 if isinstance(ref := _outside(builder, ref), int) and ref in builder.aranges else None
        )
    (types, (result, *_)), params = avals.of_equation(eqn), eqn.params
    if result.dtype not in (np.int32, np.int64, np.uint32) or max(result.shape, default=0) >= 2**31:
        return None
    if eqn.primitive is lax.iota_p:
        return params["dimension"]
    if eqn.primitive is lax.select_n_p:  # as where negative indices are wrapped
        test, compared = _producer(builder, operands[0])
        is_wrap = test and test.primitive is lax.lt_p and builder.is_zero(compared[1])
        is_false = builder.is_zero(operands[0]) or (
            is_wrap and _ramp(builder, compared[0]) is not None
        )
        return _ramp(builder, operands[1]) if is_false else None
    is_copy = (
        eqn.primitive is lax.convert_element_type_p or registry.facts_of(eqn.primitive).only_moves
    )
    moves = (lax.broadcast_in_dim_p, lax.transpose_p, lax.reshape_p, lax.squeeze_p)
    if not (is_copy or eqn.primitive in moves) or (dim := _ramp(builder, operands[0])) is None:
        return None
    if eqn.primitive is lax.broadcast_in_dim_p:
        place = params["broadcast_dimensions"][dim]
        return place if result.shape[place] == types[0].shape[dim] else None
    if eqn.primitive is lax.transpose_p:
        return list(params["permutation"]).index(dim)
    before, after = ([d for d, n in enumerate(x.shape) if n > 1] for x in (types[0], result))
    is_same = [types[0].shape[d] for d in before] == [result.shape[d] for d in after]
    return (
        after[before.index(dim)]
        if is_same and dim in before and not params.get("dimensions")
        else None
    )


def shard_count(builder: Builder, ref: Ref, dim: int) -> int:
    """Returns the shards of a value's dim in its type, or in that of one that it is a form of.

    A hook may have taken the axes off a leading dim, and cut that into batches. `vmap` may then
    have put another dim before it.
    """
    if not isinstance(ref, int) or not avals.explicit_mesh([aval := builder.out.types[ref]]):
        return 1
    eqn, operands = _producer(builder, ref)
    if (count := avals.shard_count(aval, dim)) > 1 or eqn is None:
        return count
    if eqn.primitive is lax.transpose_p:
        return shard_count(builder, operands[0], eqn.params["permutation"][dim])
    facts = registry.facts_of(eqn.primitive)
    if facts.reshapes:
        before = avals.of_equation(eqn)[0][0].shape
        is_cut = dim < len(before) and before[:dim] == aval.shape[:dim]
        return shard_count(builder, operands[0], dim) if is_cut else 1
    return shard_count(builder, operands[0], dim) if facts.only_moves else 1
