"""Spares a large graph the walks of Python's collector of cycles."""

import contextlib
import gc
from collections.abc import Iterator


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
