"""Finds the calls whose body is worth reading, solving and lowering only once."""

import collections

from sharding_rules import private, registry
from sharding_rules.ir.graph import LARGE
from sharding_rules.private import ClosedJaxpr, core

SMALLEST = 32
"""The fewest ops in a body that is shared. Its arguments and results are ops too, and all its calls
get one sharding, which a small helper that serves many purposes should not."""


def worth_sharing(jaxpr: ClosedJaxpr) -> set[int]:
    """Returns the ids of the large bodies that several calls in a large program have in common."""
    census = _Census()
    if census.size(private.opened(jaxpr)) <= LARGE:
        return set()
    return {body for body in census.repeated if census.sizes[body] >= SMALLEST}


def shared(jaxpr: ClosedJaxpr) -> set[int]:
    """Returns the ids of the bodies that a program in normal form calls more than once."""
    census = _Census()
    census.size(private.opened(jaxpr))
    return census.repeated


class _Census:
    """Counts the ops and the callers of each body, by its id. It visits each body once."""

    def __init__(self) -> None:
        self.sizes: dict[int, int] = {}
        self._callers: collections.Counter[int] = collections.Counter()

    @property
    def repeated(self) -> set[int]:
        return {body for body, count in self._callers.items() if count > 1}

    def size(self, body: core.Jaxpr) -> int:
        """Returns how many ops there are in a jaxpr with its calls inlined."""
        if id(body) not in self.sizes:
            inner = [
                private.opened(each)
                for eqn in body.eqns
                if eqn.params and registry.facts_of(eqn.primitive).control
                for each in private.bodies(eqn)
            ]
            self._callers.update(map(id, inner))
            self.sizes[id(body)] = len(body.eqns) + sum(map(self.size, inner))
        return self.sizes[id(body)]
