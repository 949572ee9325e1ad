"""`top_k`, `argmax` and `argmin` along a stored dim, whose ties must go by the true places."""

import jax.numpy as jnp
from jax import Array, lax

from sharding_rules import avals
from sharding_rules.analyses.order import Order, Orders
from sharding_rules.private import core

SEARCHES = lax.top_k_p, lax.argmax_p, lax.argmin_p


def searched_dim(eqn: core.JaxprEqn) -> int:
    return eqn.params["axis"] if eqn.primitive is lax.top_k_p else eqn.params["axes"][0]


def can_break(eqn: core.JaxprEqn, given: Orders) -> bool:
    """Whether an op searches a stored dim, in which each shard would break its own ties rightly."""
    order = given.get(searched_dim(eqn)) if eqn.primitive in SEARCHES else None
    return order is not None and order.has_sorted_shards and order.bounds[-1] < 2**31


def best_of_shards(eqn: core.JaxprEqn, order: Order, x: Array) -> list[Array]:
    """Each shard finds its own best. The op then searches those, sorted by their true places."""
    dim = searched_dim(eqn)
    length = x.shape[dim] // order.shards
    x = x.reshape(*x.shape[:dim], order.shards, length, *x.shape[dim + 1 :])
    is_top_k = eqn.primitive is lax.top_k_p
    if is_top_k:
        own = {**eqn.params, "k": min(eqn.params["k"], length), "axis": dim + 1}
        values, rows = lax.top_k_p.bind(x, **own)
    else:
        rows = eqn.primitive.bind(x, axes=(dim + 1,), index_dtype=jnp.dtype(jnp.int32))
        rows = jnp.expand_dims(rows, dim + 1)
        values = jnp.take_along_axis(x, rows, dim + 1, mode="promise_in_bounds")
    places = order.places(lax.broadcasted_iota(rows.dtype, rows.shape, dim) * length + rows)
    pooled = [lax.collapse(each, dim, dim + 2) for each in (places, values)]
    places, values = lax.sort(pooled, dim, num_keys=1)
    if is_top_k:
        values, chosen = lax.top_k_p.bind(values, **eqn.params)
        return [values, jnp.take_along_axis(places, chosen, dim, mode="promise_in_bounds")]
    chosen = eqn.primitive.bind(values, axes=(dim,), index_dtype=jnp.dtype(jnp.int32))
    place = jnp.take_along_axis(places, jnp.expand_dims(chosen, dim), dim, mode="promise_in_bounds")
    return [place.squeeze(dim).astype(avals.of_equation(eqn)[1][0].dtype)]
