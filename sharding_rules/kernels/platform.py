"""Where a kernel is being lowered, which decides the workarounds that it uses."""

import contextlib
import contextvars
import os
import re
from collections.abc import Iterable, Iterator, Sequence

import jax
import jax.numpy as jnp
import numpy as np

from sharding_rules.kernels import bits

_platforms: contextvars.ContextVar[Sequence[str]] = contextvars.ContextVar("platforms", default=())
_diverging = contextvars.ContextVar("diverging", default=frozenset[str]())
_RAGGED_KERNELS = re.compile(
    r"--xla_gpu_experimental_(use_ragged_dot_fusion|triton_ragged_dot)(=(true|1))?(\s|$)", re.I
)
"""The flags that hand a ragged dot to cuDNN and to Triton."""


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


def expands_ragged_dot() -> bool:
    """Whether XLA would multiply every row by every group, in a dense copy of the rows for each.

    TPUs and ROCm have kernels for it. So has CUDA, if the user has switched one on.
    """
    platforms = _platforms.get()
    if "tpu" in platforms or "rocm" in platforms:
        return False
    if not is_gpu():
        return True
    if getattr(jax.config, "jax_ragged_dot_use_gpu_pallas_triton_lowering", False):
        return False
    return not _RAGGED_KERNELS.search(os.environ.get("XLA_FLAGS", ""))


@contextlib.contextmanager
def diverging_along(axes: Iterable[str]) -> Iterator[None]:
    """Says that devices along these manual axes may take other branches, or more trips."""
    token = _diverging.set(_diverging.get().union(axes))
    try:
        yield
    finally:
        _diverging.reset(token)


def diverging_axes() -> frozenset[str]:
    """The manual axes along which not every device may come to the op that is being lowered."""
    return _diverging.get()
