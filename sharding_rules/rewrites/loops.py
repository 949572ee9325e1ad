"""Helps a rewrite to trace loops round bodies of its own."""

from collections.abc import Callable, Sequence

import jax
from jax import lax

from sharding_rules.private import Aval, ClosedJaxpr, Tree, Value, core
from sharding_rules.tracing import replicas, reshards
from sharding_rules.tracing.reshards import Why

Step = Callable[[list[Value], list[Value]], list[Value]]
"""From a carry and some rows to the next carry and the new rows, in one list."""


def scan(like: core.JaxprEqn, step: Step, init: list[Value], xs: list[Value]) -> list[Value]:
    """Returns the last carry and then the stacked rows of a scan with the trips of `like`."""

    def body(carry: list[Value], rows: list[Value]) -> tuple[list[Value], list[Value]]:
        results = step(carry, rows)
        return results[: len(init)], results[len(init) :]

    options = (like.params[name] for name in ("length", "reverse", "unroll"))
    last, ys = lax.scan(body, init, xs, *options)
    return [*last, *ys]


def evaluated(body: ClosedJaxpr, args: Sequence[Value]) -> list[Value]:
    """Binds the ops of a body on some arguments, which may be sharded otherwise than its own."""
    return core.jaxpr_as_fun(body)(*reshards.match_tree(list(args), body.in_avals, Why.CARRY))


def barrier(tree: Tree) -> Tree:
    """As `optimization_barrier`, but in a `shard_map` each value varies only as it did before."""

    def as_before(new: Value, old: Value) -> Value:
        aval: Aval = core.typeof(old)
        return replicas.marked(new, aval.mat.varying)

    return jax.tree.map(as_before, lax.optimization_barrier(tree), tree)
