"""Loops and conditionals whose types disagree in sharding alone.

Stock JAX traces the user's functions, as often as on one device. We let such a disagreement pass
its check, and settle the types on the jaxprs when it binds the loop or the conditional.
"""

import contextvars
from collections.abc import Sequence

from sharding_rules import avals, registry
from sharding_rules.private import Fn, Param, Tree, Value, core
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
    """Hooks `lax.map`, to take the axes off dim 0 of `xs` before it is cut into batches."""
    return retyping.with_leading_dims_whole(
        lambda xs: ((), stock(f, xs, batch_size=batch_size)), xs
    )[1]
