"""Tells whether two jaxprs give the same values."""

import dataclasses
from collections.abc import Iterable, Iterator

import jax
import numpy as np

from sharding_rules import keys, private, registry
from sharding_rules.private import ClosedJaxpr, Param, core


class Computation:
    """A key that two jaxprs share only if evaluating them gives the same results.

    It says nothing of their derivatives or batching: custom rules are Python, which it cannot read.
    So it may only be used where no transform can follow. A parameter that cannot be looked into,
    such as a callback, must be the same object in both.
    """

    def __init__(self, jaxpr: ClosedJaxpr) -> None:
        self.jaxpr = jaxpr
        self._parts = _parts(jaxpr)

    def __hash__(self) -> int:
        return hash(tuple(eqn.primitive for eqn in private.equations(self.jaxpr)))

    def __eq__(self, other: object) -> bool:
        return isinstance(other, Computation) and self._parts == other._parts


def _parts(value: Param) -> object:
    if private.is_jaxpr(value):
        return _parts(getattr(value, "consts", ())), *_jaxpr_parts(private.opened(value))
    # An array never changes, and may be too large to read. A kernel's parameter may hold a ref.
    if isinstance(value, jax.Array | core.Tracer | jax.Ref):
        return id(value), value
    if isinstance(value, tuple | list):
        return tuple(map(_parts, value))
    if dataclasses.is_dataclass(value) and not isinstance(value, type):  # as a Pallas grid is
        return type(value), *(_parts(getattr(value, f.name)) for f in dataclasses.fields(value))
    return keys.exact(
        np.asarray(value) if hasattr(value, "__array__") and not isinstance(value, type) else value
    )


def _jaxpr_parts(jaxpr: core.Jaxpr) -> Iterator[object]:
    numbers: dict[core.Var, int] = {}

    def atoms(found: Iterable[core.Atom]) -> list[object]:
        return [
            (
                x.aval,
                _parts(x.val)
                if isinstance(x, core.Literal)
                else numbers.setdefault(x, len(numbers)),
            )
            for x in found
        ]

    yield atoms([*jaxpr.constvars, *jaxpr.invars])
    for eqn in jaxpr.eqns:
        # The rest of a call's parameters are its name and its derivatives, made anew in each trace.
        is_call = registry.facts_of(eqn.primitive).control in ("call", "remat")
        params = private.bodies(eqn) if is_call else list(eqn.params.items())
        yield eqn.primitive, eqn.ctx, _parts(params), atoms([*eqn.invars, *eqn.outvars])
    yield atoms(jaxpr.outvars)
