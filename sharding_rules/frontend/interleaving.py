"""Keeps a dim sharded where a reshape merges it under another, as tokens are under their pages.

No sharding describes the merged dim. But it does if the two are swapped first, and most ops are
blind to the order of a dim. So the value is left in that order until some op is not.
"""

import math
from collections.abc import Callable, Sequence
from typing import NamedTuple

import jax.numpy as jnp
from jax import Array

from sharding_rules import avals, registry
from sharding_rules.frontend.builder import Ref
from sharding_rules.ir.rule import Factor, Kind, Rule, factors_of
from sharding_rules.private import Fn, core


class Swap(NamedTuple):
    """Says that a dim holds row `i * minor + j` at `j * major + i`."""

    dim: int
    major: int
    minor: int

    def applied(self, x: Array, shape: Sequence[int]) -> Array:
        """Returns `x`, read in `shape`, with the dim as two that are swapped."""
        x = x.reshape(*shape[: self.dim], self.major, self.minor, *shape[self.dim + 1 :])
        return jnp.swapaxes(x, self.dim, self.dim + 1)


def of_reshape(eqn: core.JaxprEqn) -> Swap | None:
    """Returns the swap that lets a reshape merge a sharded dim under a whole one, if it does."""
    (x, *_), (result,) = avals.of_equation(eqn)
    if eqn.params["dimensions"] is not None or not avals.explicit_mesh([x]) or not x.size:
        return None
    sizes = [math.prod(result.shape[:dim]) for dim in range(result.ndim)]
    for dim in range(x.ndim - 1):
        major, minor = x.shape[dim : dim + 2]
        if major > 1 and avals.shard_count(x, dim) == 1 < avals.shard_count(x, dim + 1):
            place = (math.prod(x.shape[:dim]), major * minor)
            if place in (places := list(zip(sizes, result.shape, strict=True))):
                return Swap(places.index(place), major, minor)
    return None


class Swaps:
    """The values of a program that are in another order than it thinks.

    Args:
        apply: Reads a function of one value, and returns its result.
        made: The swap of each such value, which this adds to.
    """

    def __init__(self, apply: Callable[[Fn, Ref], Ref], made: dict[int, Swap]) -> None:
        self._apply, self._made = apply, made

    def made(self, ref: Ref, swap: Swap, shape: Sequence[int]) -> Ref:
        """Returns a value in `shape`, and with `swap`."""
        result = self._apply(lambda x: swap.applied(x, shape).reshape(shape), ref)
        assert isinstance(result, int)
        self._made[result] = swap
        return result

    def of(self, ref: Ref) -> Swap | None:
        return self._made.get(ref) if isinstance(ref, int) else None

    def restored(self, ref: Ref, shape: Sequence[int] | None = None) -> Ref:
        """Returns a value in its true order. One that has a swap also takes `shape`."""
        if not (swap := self.of(ref)):
            return ref
        back = Swap(swap.dim, swap.minor, swap.major)
        return self._apply(lambda x: back.applied(x, x.shape).reshape(shape or x.shape), ref)

    def passing(
        self, eqn: core.JaxprEqn, operands: list[Ref]
    ) -> tuple[list[Ref], list[Swap | None]]:
        """Returns the operands that an op must be given, and the swap that each result then has."""
        index = next(i for i, ref in enumerate(operands) if self.of(ref))
        swap, types = self.of(operands[index]), avals.of_equation(eqn)[0]
        assert swap
        if (dims := _holding(eqn, index, swap.dim)) is None:
            return list(map(self.restored, operands)), [None] * len(eqn.outvars)
        swaps = [None if dim is None else swap._replace(dim=dim) for dim in dims]
        given = [
            ref if self.of(ref) == wanted
            else self.made(self.restored(ref), wanted, aval.shape) if wanted
            else self.restored(ref)
            for ref, wanted, aval in zip(operands, swaps, types, strict=False)
        ]  # fmt: skip
        return given, swaps[len(operands) :]


def _holding(eqn: core.JaxprEqn, index: int, dim: int) -> list[int | None] | None:
    """Where each operand and result has an operand's dim; None unless its order is all one."""
    entry, (operands, results) = registry.lookup(eqn.primitive), avals.of_equation(eqn)
    if not (entry and entry.rule) or entry.origin == "user" or eqn.effects:
        return None
    if entry.facts.is_kernel or eqn.params.get("reduction_order") is not None:
        return None
    rule: Rule = next(registry.variants(entry.rule, entry.name, operands, results, eqn.params))
    factor: Factor = factors_of(rule.operands[index][dim])[0]
    if not rule.native or factor.kernel or factor.kind not in (Kind.PARALLEL, Kind.REDUCTION):
        return None
    found: list[int | None] = []
    for dims, aval in zip((*rule.operands, *rule.results), operands + results, strict=True):
        places = [d for d, held in enumerate(dims) if factor in factors_of(held)]
        shapes = [(len(factors_of(dims[d])), aval.shape[d]) for d in places]
        if shapes not in ([], [(1, operands[index].shape[dim])]):
            return None
        found.append(places[0] if places else None)
    return found
