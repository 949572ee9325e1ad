"""The table of built-in rules.

It goes by name, since many of JAX's primitives are private and the set varies by version.
"""

import math
from collections.abc import Callable, Sequence
from typing import Any, TypeVar

from jax.core import ShapedArray

from sharding_rules.planning.factors import Rule
from sharding_rules.planning.layout import to_spec

RuleFn = Callable[..., Rule]
"""From the operands' types and the primitive's parameters to a `Rule`. A function with a
parameter named `results` gets the results' shapes and dtypes there."""

Results = Sequence[ShapedArray]
Fn = TypeVar("Fn", bound=RuleFn)

RULES: dict[str, RuleFn] = {}


def rule(*names: str) -> Callable[[Fn], Fn]:
    """Makes a function the rule of the JAX primitives with these names."""

    def add(fn: Fn) -> Fn:
        RULES.update(dict.fromkeys(names, fn))
        return fn

    return add


def family(fn: RuleFn, **members: Any) -> None:
    """Makes `fn(variant, ...)` the rule of each primitive named by a keyword."""
    for name, variant in members.items():

        def member(
            *operands: ShapedArray, results: Results, _of: Any = variant, **params: Any
        ) -> Rule:
            return fn(_of, *operands, results=results, **params)

        member.__doc__, member.__module__ = fn.__doc__, fn.__module__
        RULES[name] = member


def shard_count(array: ShapedArray, dim: int) -> int:
    """How many shards a dim arrives in, for an op that has two ways to be split along it."""
    axes = to_spec(array.sharding.spec, array.ndim)[dim]
    return math.prod(array.sharding.mesh.shape[axis] for axis in axes) if array.shape[dim] else 1
