"""Loops and conditionals whose types disagree in sharding alone.

Stock JAX traces the user's functions, as often as on one device. We let such a disagreement pass
its check, and settle the types on the jaxprs when it binds the loop or the conditional.
"""

import contextvars
import dataclasses
import functools
import numbers
from collections.abc import Sequence

import jax
import jax.numpy as jnp
from jax import lax

from sharding_rules import avals, registry, staging
from sharding_rules.private import Fn, Param, Params, Tree, Value, core
from sharding_rules.rules import mapping
from sharding_rules.tracing import indexed_scans, retyping

_waived: contextvars.ContextVar[str | None] = contextvars.ContextVar("waived", default=None)
"""The function, such as "switch", whose check was waived and whose op has yet to be bound."""


@dataclasses.dataclass
class _ScanCall:
    """A user's call of `scan`: the trace that it was made in, and then its op's parameters."""

    trace: object
    params: Params | None = None


_scan_call: contextvars.ContextVar[_ScanCall | None] = contextvars.ContextVar("scan", default=None)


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
    control = registry.facts_of(primitive).control
    name = _waived.get()
    awaited = _scan_call.get()
    # Loops that are bound while the body is traced go to a deeper trace than the user's own.
    if control == "scan" and awaited and awaited.trace is core.trace_ctx.trace:
        awaited.params = awaited.params or params
    if not name or not control or not retyping.is_unsettled(primitive, params):
        return None
    _waived.set(None)
    if name == "switch":
        return retyping.cond(primitive, args, params, is_switch=True)
    return retyping.LOOPS_AND_CONDS[control](primitive, args, params)


def scan(stock: Fn, f: Fn, init: Tree, xs: Tree = None, *args: Tree, **kwargs: Param) -> Value:
    """Hooks `scan`, where stock refuses axes on dim 0 of `xs`. We move them off it.

    The stacked results get them back, or else those of a dim that the body steps through by index.
    """

    def loop(xs: Tree) -> Tree:
        call = _ScanCall(core.trace_ctx.trace)
        token = _scan_call.set(call)
        try:
            carry, ys = stock(f, init, xs, *args, **kwargs)
        finally:
            _scan_call.reset(token)
        axes = indexed_scans.stepped_axes(call.params) if call.params else ()
        return carry, retyping.with_leading_axes(ys, axes) if axes else ys

    return retyping.with_leading_dims_whole(loop, xs)


def map_(stock: Fn, f: Fn, xs: Tree, *, batch_size: int | None = None) -> Tree:
    """Hooks `lax.map`, to take the axes off dim 0 of `xs` before it is cut into batches.

    If it can, each batch takes as many rows from each shard, so that a schedule need move none.
    """
    leaves = jax.tree.leaves(xs)
    types = [aval for x in leaves if (aval := avals.type_of(x)) and aval.ndim]
    count = max((avals.shard_count(aval, 0) for aval in types), default=1)
    loop = functools.partial(stock, f, batch_size=batch_size)
    if count > 1 and isinstance(batch_size, numbers.Integral):
        length = types[0].shape[0]
        is_plain = isinstance(length, int) and all(jnp.shape(x)[:1] == (length,) for x in leaves)
        if is_plain and 0 < int(batch_size) <= length:
            loop = functools.partial(_in_batches, stock, f, count, int(batch_size))
    return retyping.with_leading_dims_whole(lambda xs: ((), loop(xs)), xs)[1]


def _in_batches(stock: Fn, f: Fn, count: int, batch_size: int, xs: Tree) -> Tree:
    """Maps `f` over `count` shards, in batches of at most `batch_size` rows."""
    leaves, tree = jax.tree.flatten(xs)
    length = len(leaves[0])
    result_trees = []

    def flat(*row: Value) -> list[Value]:
        """A user's pytree may take only arrays, so none is rebuilt round mere types."""
        results, result_tree = jax.tree.flatten(f(jax.tree.unflatten(tree, row)))
        result_trees.append(result_tree)
        return results

    # `f` may be impure, so it is not traced again for each way to run it.
    types = (core.mapped_leading_aval(length, core.typeof(x)) for x in leaves)
    jaxpr = staging.jaxpr_of(flat, *types)

    def on_row(row: list[Value]) -> list[Value]:
        return core.jaxpr_as_fun(jaxpr)(*row)

    rows = length // count
    if not mapping.keeps_examples_apart(jaxpr):  # it can tell which rows go together
        ys = stock(on_row, leaves, batch_size=batch_size)
    elif batch_size < count:  # no batch can span the shards, so none crosses a shard's edge
        ys = _in_order(stock, jax.vmap(on_row), leaves, _largest_divisor(rows, batch_size))
    else:
        ys = _dealt(stock, jax.vmap(on_row), leaves, count, batch_size // count)
    return jax.tree.unflatten(result_trees[0], ys)


def _in_order(stock: Fn, on_batch: Fn, leaves: list[Value], size: int) -> list[Value]:
    """Runs `on_batch` on runs of `size` rows. jax 0.10 would cut them on Auto axes, and gather."""
    batches = [jnp.reshape(x, (len(x) // size, size, *x.shape[1:])) for x in leaves]
    return [lax.collapse(y, 0, 2) for y in stock(on_batch, batches)]


def _dealt(stock: Fn, on_batch: Fn, leaves: list[Value], count: int, most: int) -> list[Value]:
    """Runs `on_batch` on batches that take at most `most` rows from each of `count` shards."""
    shards = [jnp.reshape(x, (count, len(x) // count, *x.shape[1:])) for x in leaves]
    rows = shards[0].shape[1]
    # A smaller batch that divides a shard saves a copy of the arrays, and another of the function.
    divisor = _largest_divisor(rows, most)
    size = divisor if 2 * divisor >= most else most
    steps, rest = divmod(rows, size)

    def batches(x: Value) -> Value:
        x = x[:, : steps * size].reshape(count, steps, size, *x.shape[2:])
        return lax.collapse(x.swapaxes(0, 1), 1, 3)

    def by_shard(y: Value) -> Value:
        y = y.reshape(steps, count, size, *y.shape[2:])
        return lax.collapse(y.swapaxes(0, 1), 1, 3)

    ys = list(map(by_shard, stock(on_batch, list(map(batches, shards)))))
    if rest:
        last = on_batch([lax.collapse(x[:, steps * size :], 0, 2) for x in shards])
        last = [y.reshape(count, rest, *y.shape[1:]) for y in last]
        ys = [jnp.concatenate(pair, 1) for pair in zip(ys, last, strict=True)]
    return [lax.collapse(y, 0, 2) for y in ys]


def _largest_divisor(number: int, most: int) -> int:
    return next(size for size in range(most, 0, -1) if number % size == 0)
