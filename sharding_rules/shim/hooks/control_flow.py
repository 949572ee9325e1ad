"""Loops and conditionals whose types disagree in sharding alone.

Stock JAX traces the user's functions, as often as on one device. We let such a disagreement pass
its check, and settle the types on the jaxprs when it binds the loop or the conditional.
"""

import contextvars
import functools
from collections.abc import Sequence

import jax
import jax.numpy as jnp
from jax import lax

from sharding_rules import avals, registry, staging
from sharding_rules.private import Fn, Param, Tree, Value, core
from sharding_rules.rules import mapping
from sharding_rules.tracing import retyping

_waived: contextvars.ContextVar[str | None] = contextvars.ContextVar("waived", default=None)
"""The function, such as "switch", whose check was waived and whose op has yet to be bound."""


def check_types(stock: Fn, name: str, *args: Tree) -> None:
    """Hooks a check whose last two arguments are the trees of types that must agree.

    Stock raises if they differ in sharding. We raise only for any other difference.
    """
    *_, first, second = args
    if first.tree != second.tree or not any(map(avals.differ_in_sharding, first, second)):
        return stock(name, *args)
    try:
        stock(name, *args)
    except TypeError:
        stock(name, *args[:-1], second.update(retyping.sharded_like(second, first)))
        _waived.set(name)


def settle(primitive: core.Primitive, args: Sequence[Value], params: dict[str, Param]) -> Tree:
    """Binds a loop or a conditional whose check was waived, with types that agree.

    Returns None for any other: what a transform binds keeps the types that it has in stock JAX.
    """
    control, name = registry.facts_of(primitive).control, _waived.get()
    if not name or not control or not retyping.is_unsettled(primitive, params):
        return None
    _waived.set(None)
    if name == "switch":
        return retyping.cond(primitive, args, params, is_switch=True)
    return retyping.LOOPS_AND_CONDS[control](primitive, args, params)


def scan(stock: Fn, f: Fn, init: Tree, xs: Tree = None, *args: Tree, **kwargs: Param) -> Value:
    """Hooks `scan`, where stock refuses axes on dim 0 of `xs`. We move them off it."""
    return retyping.with_leading_dims_whole(lambda xs: stock(f, init, xs, *args, **kwargs), xs)


def map_(stock: Fn, f: Fn, xs: Tree, *, batch_size: int | None = None) -> Tree:
    """Hooks `lax.map`, to take the axes off dim 0 of `xs` before it is cut into batches.

    If it can, each batch takes as many rows from each shard, so that a schedule need move none.
    """
    leaves = jax.tree.leaves(xs)
    types = [aval for x in leaves if (aval := avals.type_of(x)) and aval.ndim]
    count = next((n for aval in types if (n := avals.shard_count(aval, 0)) > 1), 1)
    loop = functools.partial(stock, f, batch_size=batch_size)
    if count > 1 and isinstance(batch_size, int) and batch_size > 0 and batch_size % count == 0:
        length = types[0].shape[0]
        is_plain = isinstance(length, int) and all(jnp.shape(x)[:1] == (length,) for x in leaves)
        if is_plain and length and length % batch_size == 0:
            loop = functools.partial(_in_batches, stock, f, count, length // batch_size, batch_size)
    return retyping.with_leading_dims_whole(lambda xs: ((), loop(xs)), xs)[1]


def _in_batches(stock: Fn, f: Fn, count: int, steps: int, size: int, xs: Tree) -> Tree:
    """Deals the rows of `count` shards into batches, unless `f` can tell which rows go together."""
    # `f` may be impure, so it is traced once, as on one device.
    row = jax.tree.map(lambda x: core.mapped_leading_aval(steps * size, core.typeof(x)), xs)
    jaxpr, like = staging.trace(f, row)
    if not mapping.keeps_examples_apart(jaxpr):
        count = 1

    def dealt(x: Value) -> Value:
        x = jnp.reshape(x, (count, steps, size // count, *x.shape[1:]))
        return lax.collapse(x.swapaxes(0, 1), 1, 3)

    def collected(y: Value) -> Value:
        y = y.reshape(steps, count, size // count, *y.shape[2:])
        return lax.collapse(y.swapaxes(0, 1), 0, 3)

    on_batch = jax.vmap(lambda leaves: core.jaxpr_as_fun(jaxpr)(*leaves))
    ys = stock(on_batch, list(map(dealt, jax.tree.leaves(xs))))
    return jax.tree.unflatten(jax.tree.structure(like), map(collected, ys))
