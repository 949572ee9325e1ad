"""The mode, and the other state that a trace depends on.

All of it lives in JAX user contexts, which are part of the key of every trace cache. Making one
changes that key, so they are made at import: no later call may cost the user their traces.
"""

import contextlib
import itertools
import os
from collections.abc import Iterator
from typing import Any, Literal, NamedTuple, get_args

import jax

Mode = Literal["resolve", "strict", "off"]


class Settings(NamedTuple):
    mode: str = "resolve"
    warn_bytes: float = 64 * 2**20


_settings: Any = jax.make_user_context(Settings())
_revision: Any = jax.make_user_context(0)
_revisions = itertools.count(1)

hooked: Any = jax.make_user_context(False)
"""Whether the hooks act. `enable` sets it for all threads, and `explain` for its own."""


def current() -> Settings:
    return _settings.value


def is_active() -> bool:
    """Whether this thread's JAX is ours, and not stock."""
    return hooked.value and _settings.value.mode != "off"


def invalidate_traces() -> None:
    """Makes every function trace again, in every thread."""
    _revision.set_global(next(_revisions))


def from_environment() -> Settings:
    """The process's settings, from `SHARDING_RULES_MODE` and `SHARDING_RULES_WARN_BYTES`."""
    default = Settings()
    name = os.environ.get("SHARDING_RULES_MODE") or default.mode
    size = os.environ.get("SHARDING_RULES_WARN_BYTES") or default.warn_bytes
    return Settings(
        _valid_mode(name, " in SHARDING_RULES_MODE"), _valid_size(size, "SHARDING_RULES_WARN_BYTES")
    )


def set_default(settings: Settings) -> None:
    _settings.set_global(settings)


def mode(name: Mode, *, warn_bytes: float | None = None) -> Any:
    """A context manager, or decorator, that sets the mode of this thread.

    Args:
        name: "resolve" moves whatever an op needs moved. "strict" raises a
            `ShardingTypeError` where an operand would be resharded. "off" is stock JAX.
        warn_bytes: In "resolve", a `GatherWarning` marks each line that gathers more than
            this onto a device. The default keeps the present limit, at first 64 MiB.
    """
    size = None if warn_bytes is None else _valid_size(warn_bytes, "warn_bytes")
    return _overridden(_valid_mode(name), size)


@contextlib.contextmanager
def _overridden(name: str, warn_bytes: float | None) -> Iterator[None]:
    with _settings(Settings(name, current().warn_bytes if warn_bytes is None else warn_bytes)):
        yield


def _valid_mode(name: str, source: str = "") -> str:
    if name not in get_args(Mode):
        raise ValueError(
            f"Unknown mode {name!r}{source}. The modes are 'resolve', 'strict' and 'off'."
        )
    return name


def _valid_size(size: Any, source: str) -> float:
    with contextlib.suppress(TypeError, ValueError):
        if float(size) >= 0:
            return float(size)
    raise ValueError(f"{source} must be a number of bytes, zero or more, but is {size!r}.")
