"""Whole programs on their way to XLA."""

import contextlib
from collections.abc import Callable, Iterator
from typing import Any

from sharding_rules.compiler.passes import narrowing, widening
from sharding_rules.shim.private import core

_listeners: list[Callable[[Any], None]] = []


@contextlib.contextmanager
def listening(listener: Callable[[Any], None]) -> Iterator[None]:
    """Calls `listener` with every program that is lowered meanwhile."""
    _listeners.append(listener)
    try:
        yield
    finally:
        _listeners.remove(listener)


def announce(jaxpr: Any) -> None:
    for listener in _listeners:
        listener(jaxpr)


def as_lowered(jaxpr: core.Jaxpr) -> core.Jaxpr:
    """A program or the body of an op, with the types that its plans are made for."""
    return widening.moved_first(narrowing.narrowed(jaxpr))
