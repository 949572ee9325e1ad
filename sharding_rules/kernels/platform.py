"""The platforms that a kernel is being lowered for, which decide the workarounds that it uses."""

import contextlib
import contextvars
from collections.abc import Iterator, Sequence

_platforms: contextvars.ContextVar[Sequence[str]] = contextvars.ContextVar("platforms", default=())


@contextlib.contextmanager
def lowering_for(platforms: Sequence[str]) -> Iterator[None]:
    token = _platforms.set(platforms)
    try:
        yield
    finally:
        _platforms.reset(token)


def is_cpu() -> bool:
    """Whether a CPU is among them. Its workarounds are right everywhere, and only cost time."""
    return "cpu" in _platforms.get()


def is_gpu() -> bool:
    return not {"cuda", "rocm", "gpu"}.isdisjoint(_platforms.get())


def is_tpu() -> bool:
    return "tpu" in _platforms.get()
