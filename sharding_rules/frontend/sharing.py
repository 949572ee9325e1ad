"""Finds the calls whose body is worth reading, solving and lowering only once."""

import collections

from sharding_rules import private, registry
from sharding_rules.ir.graph import LARGE
from sharding_rules.private import ClosedJaxpr, core

SMALLEST = 32
"""The fewest ops in a body that is shared. Its arguments and results are ops too, and all its calls
get one sharding, which a small helper that serves many purposes should not."""


def shared_bodies(jaxpr: ClosedJaxpr) -> set[int]:
    """Returns the ids of the bodies that several calls in a large program have in common."""
    sizes: dict[int, int] = {}
    calls: collections.Counter[int] = collections.Counter()

    def size(body: core.Jaxpr) -> int:
        """How many ops there are in a jaxpr with its calls opened."""
        if id(body) not in sizes:
            inner = [
                private.opened(each)
                for eqn in body.eqns
                if eqn.params and registry.facts_of(eqn.primitive).control
                for each in private.bodies(eqn)
            ]
            calls.update(map(id, inner))
            sizes[id(body)] = len(body.eqns) + sum(map(size, inner))
        return sizes[id(body)]

    if size(private.opened(jaxpr)) <= LARGE:
        return set()
    return {body for body, count in calls.items() if count > 1 and sizes[body] >= SMALLEST}
