"""Loops and conditionals whose types disagree in sharding alone.

The stock function runs first, so a program that it accepts is traced as often as before.
If its check of types finds such a disagreement, the hook retries with the most sharded type.
"""

from collections.abc import Callable, Sequence
from typing import Any

import jax

from sharding_rules.compiler import avals, moves
from sharding_rules.compiler.moves import Why
from sharding_rules.planning.layout import Axes, Spec, with_dim, without
from sharding_rules.shim.patching import Fn
from sharding_rules.shim.private import core


class _Unsettled(Exception):
    """Raised from inside a loop or conditional, to the hook around it."""

    def __init__(self, first: Sequence[Any], second: Sequence[Any]) -> None:
        super().__init__("Types differ in sharding alone.")
        self.types = list(map(_wider, first, second))


def _wider(first: Any, second: Any) -> Any:
    """Of two types, the one with more shards, or else with more tags; on a tie, the first."""
    if not avals.differ_in_sharding(first, second):
        return first
    grid = avals.grid_of(first.sharding.mesh)

    def rank(aval: core.ShapedArray) -> tuple[int, int]:
        spec = aval.sharding.spec
        return grid.shards(avals.spec_of(aval)), len(spec.reduced | spec.unreduced)

    return max(first, second, key=rank)


def check_types(stock: Fn, *args: Any) -> None:
    """Hooks a check whose last two arguments are the trees of types that must agree."""
    *_, first, second = args
    try:
        stock(*args)
    except TypeError:
        if first.tree != second.tree:
            raise
        alike = [
            b.update(sharding=a.sharding) if avals.differ_in_sharding(a, b) else b
            for a, b in zip(first, second, strict=True)
        ]
        stock(*args[:-1], second.update(alike))
        raise _Unsettled(list(first), list(second)) from None


def _settle(loop: Callable[[Fn, Any], Any], body: Fn, fitted: Fn, init: Any) -> Any:
    """Runs `loop(body, init)`, first widening the carry for as long as the body does.

    `fitted` is the body with its result moved to its argument's type.
    """
    while True:
        try:
            return loop(body, init)
        except _Unsettled as unsettled:
            leaves, structure = jax.tree.flatten(init)
            types = unsettled.types
        widened = [moves.match(x, t, Why.CARRY) for x, t in zip(leaves, types, strict=True)]
        # Weak types may have been promoted, which is why the shardings alone are compared.
        before, after = (map(core.typeof, side) for side in (leaves, widened))
        if not any(map(avals.differ_in_sharding, before, after)):
            return loop(fitted, init)
        init = jax.tree.unflatten(structure, widened)


def _like(result: Any, carry: Any) -> Any:
    return moves.match_tree(result, map(core.typeof, jax.tree.leaves(carry)), Why.CARRY)


def while_loop(stock: Fn, cond_fun: Fn, body_fun: Fn, init_val: Any) -> Any:
    """Hooks `while_loop`, to settle the type of its carry."""

    def fitted(carry: Any) -> Any:
        return _like(body_fun(carry), carry)

    return _settle(lambda body, init: stock(cond_fun, body, init), body_fun, fitted, init_val)


def scan(stock: Fn, f: Fn, init: Any, xs: Any = None, *args: Any, **kwargs: Any) -> Any:
    """Hooks `scan`, to settle the type of its carry. Stock also refuses axes on dim 0 of `xs`.

    Those move off it for the loop, and come back on dim 0 of `ys`.
    """

    def fitted(carry: Any, x: Any) -> Any:
        result, y = f(carry, x)
        return _like(result, carry), y

    if axes := _leading_axes(xs):
        xs = jax.tree.map(lambda x: moves.clear_dims(x, [0], Why.SCAN), xs)
    carry, ys = _settle(
        lambda body, start: stock(body, start, xs, *args, **kwargs), f, fitted, init
    )
    return carry, _with_leading_axes(ys, axes)


def map_(stock: Fn, f: Fn, xs: Any, *, batch_size: int | None = None) -> Any:
    """Hooks `lax.map`, to take the axes off dim 0 of `xs` before it is cut into batches."""
    if batch_size is None or not (axes := _leading_axes(xs)):
        return stock(f, xs, batch_size=batch_size)
    xs = jax.tree.map(lambda x: moves.clear_dims(x, [0], Why.SCAN), xs)
    return _with_leading_axes(stock(f, xs, batch_size=batch_size), axes)


def _leading_axes(xs: Any) -> Axes:
    types = filter(None, map(avals.type_of, jax.tree.leaves(xs)))
    return next((spec[0] for spec in map(avals.spec_of, types) if spec and spec[0]), ())


def _with_leading_axes(ys: Any, axes: Axes) -> Any:
    def restored(_: Any, spec: Spec) -> Spec:
        return with_dim(without(spec, axes), 0, axes)

    return jax.tree.map(lambda y: moves.respec(y, restored, Why.SCAN), ys) if axes else ys


def _agree(conditional: Callable[[Sequence[Fn]], Any], branches: Sequence[Fn]) -> Any:
    """Runs `conditional(branches)`, with every result in the widest type that any gives it."""
    widest: list[Any] | None = None

    def widened(branch: Fn) -> Fn:
        def run(*operands: Any) -> Any:
            result = branch(*operands)
            leaves = jax.tree.leaves(result)
            if widest is None or len(leaves) != len(widest):
                return result
            return moves.match_tree(
                result, map(_wider, widest, map(core.typeof, leaves)), Why.BRANCH
            )

        return run

    while True:
        try:
            return conditional(branches if widest is None else list(map(widened, branches)))
        except _Unsettled as unsettled:
            widest = unsettled.types


def cond(stock: Fn, pred: Any, true_fun: Fn, false_fun: Fn, *operands: Any, **kwargs: Any) -> Any:
    """Hooks `cond`, to give both branches' results one type."""
    return _agree(
        lambda branches: stock(pred, *branches, *operands, **kwargs), [true_fun, false_fun]
    )


def switch(stock: Fn, index: Any, branches: Sequence[Fn], operands: Any, **kwargs: Any) -> Any:
    """Hooks `_switch_internal`, to give all the branches' results one type."""
    return _agree(lambda fitted: stock(index, fitted, operands, **kwargs), branches)
