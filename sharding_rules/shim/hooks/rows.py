"""Hooks that many targets share. A row of the table says which arguments they apply to."""

import dataclasses
import functools
import inspect
from collections.abc import Callable, Iterable
from contextlib import AbstractContextManager
from typing import Any, Literal

import jax

from sharding_rules import avals
from sharding_rules.private import Fn, Param, Params, Tree, Value, core
from sharding_rules.tracing import reshards
from sharding_rules.tracing.reshards import Why

Call = Params
"""A call's arguments by name, defaults included."""

_signature = functools.lru_cache(maxsize=256)(inspect.signature)


def bound(stock: Fn, args: Value, kwargs: Tree) -> inspect.BoundArguments:
    call = _signature(stock).bind(*args, **kwargs)
    call.apply_defaults()
    return call


class Whole:
    """For a function that stock JAX refuses where certain dims are sharded. Moves their axes off.

    Args:
        always: Whether to move them at once, and not only after stock has refused.
        then: What becomes of the first argument's axes in the result, unless the caller gave an
            `out_sharding`: "restore" gives the result that argument's sharding, and "drop" takes
            the moved axes off it, for a function that reduces their dims away.
        **dims: For each argument, by name, a function from the call to its dims.
    """

    def __init__(
        self,
        *,
        always: bool = False,
        then: Literal["restore", "drop"] | None = None,
        **dims: Callable[[Call], Iterable[int]],
    ) -> None:
        self._always = always
        self._then = then
        self._dims = dims

    def __call__(self, stock: Fn, /, *args: Tree, **kwargs: Param) -> Tree:
        if not any(map(avals.type_of, jax.tree.leaves((args, kwargs)))):
            return stock(*args, **kwargs)
        if not self._always:
            try:
                return stock(*args, **kwargs)
            except (ValueError, core.ShardingTypeError):
                pass  # an error that is not about these dims is raised again below
        call = bound(stock, args, kwargs)
        given = dict(call.arguments)
        for name, dims in self._dims.items():
            if any(map(avals.type_of, jax.tree.leaves(given[name]))):
                clear = functools.partial(reshards.clear_dims, dims=dims(given))
                call.arguments[name] = jax.tree.map(clear, given[name])
        return self._finished(stock(*call.args, **call.kwargs), given)

    def _finished(self, result: Tree, given: Call) -> Tree:
        name, dims = next(iter(self._dims.items()))
        if not self._then or given.get("out_sharding") or not (aval := avals.type_of(given[name])):
            return result
        if self._then == "restore":
            return reshards.match(result, aval, Why.WHOLE)
        axes = [axis for dim in dims(given) for axis in avals.spec_of(aval)[dim]]
        return reshards.drop_axes(result, axes, Why.RESULT)


@dataclasses.dataclass(frozen=True)
class Matching:
    """For a function that wants two arguments sharded alike. Moves `moved` to match `like`."""

    moved: str
    like: str
    why: Why

    def __call__(self, stock: Fn, /, *args: Tree, **kwargs: Param) -> Tree:
        call = bound(stock, args, kwargs)
        types = map(avals.type_of, jax.tree.leaves(call.arguments[self.like]))
        call.arguments[self.moved] = reshards.match_tree(
            call.arguments[self.moved], types, self.why
        )
        return stock(*call.args, **call.kwargs)


@dataclasses.dataclass(frozen=True)
class Within:
    """Runs the stock function inside a context that other hooks read."""

    context: Callable[[], AbstractContextManager[Any]]

    def __call__(self, stock: Fn, /, *args: Tree, **kwargs: Param) -> Tree:
        with self.context():
            return stock(*args, **kwargs)
