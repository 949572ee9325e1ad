"""Makes a mask, positions or random bits in a stored order, which is cheaper than moving them."""

import functools
from collections.abc import Callable, Iterable

import jax.numpy as jnp
from jax import Array, lax

from sharding_rules import avals, private
from sharding_rules.analyses import parallel_dims, tiled_dims
from sharding_rules.analyses.order import Order, Orders
from sharding_rules.analyses.view import Atom, View
from sharding_rules.private import core
from sharding_rules.rewrites.edit import Edit

DEEPEST = 24
"""Through how many ops it looks for the place where a dim is made."""

_CHEAP = """
    alias bitcast_convert_type broadcast_in_dim mark_varying pvary reshape reshard squeeze transpose
""".split()

InOrders = Callable[[Atom, Orders, core.JaxprEqn], Atom]
"""Gives a value in some orders, before an op."""


def made(
    edit: Edit, atom: Atom, wanted: Orders, at: core.JaxprEqn, in_orders: InOrders
) -> Atom | None:
    """Repeats the op that makes a value, so that it is in some orders. None if that is no gain."""
    view = edit.view
    maker = _maker(view, atom)
    if maker is None:
        return None
    if maker.primitive is lax.iota_p:
        order = wanted.get(maker.params["dimension"])
        return (
            edit.compute(at, functools.partial(_iota, maker, order), [], atom.aval)
            if order
            else atom
        )
    if _is_drawn_by_place(maker) and len(wanted) == 1:
        ((dim, order),) = wanted.items()
        if not order.as_merge:
            return None
        return edit.compute(
            at, functools.partial(_bits, maker, order, dim), maker.invars, atom.aval
        )
    needed = _of_operands(maker, wanted)
    if needed is None:
        return None
    if not any(needed):  # it is the same all along those dims
        return atom
    # The operand of a broadcast is smaller, so it is the better one to move.
    is_broadcast = maker.primitive is lax.broadcast_in_dim_p
    if not is_broadcast and not is_generated(view, atom, wanted):
        return None
    operands = [in_orders(x, own, at) for x, own in zip(maker.invars, needed, strict=True)]
    return edit.repeat(maker, operands, at=at)[0]


def is_generated(view: View, atom: Atom, dims: Iterable[int]) -> bool:
    """Whether a value varies along some dims only by counting or drawing, so no data must move."""
    return all(_is_generated(view, atom, dim, 0) for dim in dims)


def _maker(view: View, atom: Atom) -> core.JaxprEqn | None:
    maker = view.direct_maker(atom) if isinstance(atom, core.Var) else None
    return maker if maker and len(maker.outvars) == 1 and view.may_rewrite(maker) else None


def _of_operands(eqn: core.JaxprEqn, wanted: Orders) -> list[Orders] | None:
    """The orders of its operands from which an op gives its result in `wanted`."""
    needed: list[Orders] = [{} for _ in eqn.invars]
    for dim, order in wanted.items():
        places = parallel_dims.places(eqn, len(eqn.invars), dim)
        if places is None:
            return None
        for own, place in zip(needed, places, strict=False):
            if place is not None:
                own[place] = order
    return needed


def _is_generated(view: View, atom: Atom, dim: int, depth: int) -> bool:
    key = _is_generated, id(atom), dim
    if key not in view.memo:
        maker = _maker(view, atom) if depth < DEEPEST else None
        view.memo[key] = maker is not None and _generates(view, maker, dim, depth)
    return view.memo[key]


def _generates(view: View, eqn: core.JaxprEqn, dim: int, depth: int) -> bool:
    if eqn.primitive is lax.iota_p or _is_drawn_by_place(eqn):
        return True
    # The op may still be needed in the true order too, so it must be cheap to repeat.
    if not (parallel_dims.is_pointwise(eqn) or eqn.primitive.name in _CHEAP):
        return False
    places = parallel_dims.places(eqn, len(eqn.invars), dim)
    if places is None:
        return False
    pairs = zip(eqn.invars, places, strict=False)
    return all(place is None or _is_generated(view, x, place, depth + 1) for x, place in pairs)


def _is_drawn_by_place(eqn: core.JaxprEqn) -> bool:
    """Whether an op's random bits depend only on their flat index, and so not on its shape."""
    return tiled_dims.is_drawn_by_place(eqn) and not avals.of_equation(eqn)[0][0].shape


def _iota(eqn: core.JaxprEqn, order: Order) -> Array:
    (result,) = avals.of_equation(eqn)[1]
    dim = eqn.params["dimension"]
    if order.has_sorted_shards and result.shape[dim] < 2**31:
        places = order.places(lax.iota(jnp.int32, result.shape[dim])).astype(result.dtype)
    else:
        places = order.stored(lax.iota(result.dtype, result.shape[dim]), 0)
    return lax.broadcast_in_dim(places, result.shape, [dim])


def _bits(eqn: core.JaxprEqn, order: Order, dim: int, key: Array) -> Array:
    """Draws with the dim as those that it was merged from, each of which can be sharded."""
    piece = order.as_merge
    assert piece
    shape = eqn.params["shape"]
    params = avals.unrequested(eqn.params)
    params["shape"] = (*shape[:dim], *piece.sizes, *shape[dim + 1 :])
    return piece.stored(private.bind(eqn.primitive, [key], params)[0], shape, dim)
