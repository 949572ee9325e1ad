"""The platforms that a kernel is being lowered for, which decide the workarounds that it uses."""

import contextlib
import contextvars
from collections.abc import Iterator, Sequence

import jax.numpy as jnp
import numpy as np

from sharding_rules.kernels import bits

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


def mishandles(dtype: np.dtype) -> bool:
    """Whether collectives fail on a dtype: a CPU garbles it, or NCCL has no such type."""
    if is_gpu() and jnp.issubdtype(dtype, jnp.number) and dtype.itemsize == 1:
        return dtype not in (jnp.int8, jnp.uint8, jnp.float8_e4m3fn, jnp.float8_e5m2)
    return is_cpu() and bits.has_two_bits(dtype)


def is_tpu() -> bool:
    return "tpu" in _platforms.get()
