"""Spares a large graph the walks of Python's collector of cycles."""

import contextlib
import functools
import gc
import weakref
from collections.abc import Callable, Iterator
from typing import Any, TypeVar

T = TypeVar("T")


def cached(method: Callable[..., T]) -> Callable[..., T]:
    """As `functools.cache`, for a bound method whose object is to keep the result.

    That makes no cycle, so the object and its graph are freed as soon as they are dropped.
    """
    bound: Any = method
    return functools.cache(functools.partial(bound.__func__, weakref.proxy(bound.__self__)))


@contextlib.contextmanager
def collection_paused() -> Iterator[None]:
    """Pauses the collector while a program is scheduled, and leaves it as it was.

    A graph is hundreds of thousands of objects that live to the end. As it grows, the collector
    would walk them and all of JAX's caches again and again, for a fifth of the time, and free next
    to nothing. Reference counting goes on meanwhile.
    """
    was_enabled = gc.isenabled()
    gc.disable()
    try:
        yield
    finally:
        if was_enabled:
            gc.enable()
