"""The mode, and the other state that a trace depends on.

All of it lives in JAX user contexts, which are part of the key of every trace cache. Making one
changes that key, so they are made at import: no later call may cost the user their traces.
"""

import contextlib
import itertools
import numbers
import os
import threading
from typing import Any, Literal, NamedTuple, get_args

import jax

from sharding_rules import private
from sharding_rules.cost.machine import Machine
from sharding_rules.private import Param

Mode = Literal["resolve", "strict", "off"]


class Settings(NamedTuple):
    mode: str = "resolve"
    warn_bytes: float = 64 * 2**20
    machine: Machine | None = None
    schedule: bool = True
    memory_limit: float | None = None
    poison: bool = False
    only_plans: bool = False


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
    """The process's settings, from `SHARDING_RULES_MODE`, `..._WARN_BYTES` and `..._MACHINE`."""
    default = Settings()
    name = os.environ.get("SHARDING_RULES_MODE") or default.mode
    size = os.environ.get("SHARDING_RULES_WARN_BYTES") or default.warn_bytes
    machine = os.environ.get("SHARDING_RULES_MACHINE")
    return Settings(
        _valid_mode(name, " in SHARDING_RULES_MODE"),
        _valid_size(size, "SHARDING_RULES_WARN_BYTES"),
        _valid_machine(machine, "SHARDING_RULES_MACHINE") if machine else None,
    )


def set_default(settings: Settings) -> None:
    _settings.set_global(settings)


def mode(
    name: Mode,
    *,
    warn_bytes: float | None = None,
    machine: str | Machine | None = None,
    schedule: bool | None = None,
    memory_limit: float | None = None,
) -> "Override":
    """A context manager, or decorator, that sets the mode of this thread.

    A keyword that is left out keeps its present value.

    Args:
        name: "resolve" moves whatever an op needs moved. "strict" raises a
            `ShardingTypeError` where an operand would be resharded. "off" is stock JAX.
        warn_bytes: In "resolve", a `GatherWarning` marks each line that gathers more than
            this onto a device. At first it is 64 MiB.
        machine: What to schedule for: a `Machine`, or a name that `Machine.named` knows. At first
            it is found from the mesh's devices.
        schedule: False runs each op by itself, between the shardings in its types.
        memory_limit: The bytes that a device may hold, arguments included. A program that needs
            more is tiled or recomputed. At first it is all that JAX gives a program on the machine.

    Raises:
        ValueError: If it is entered inside a jit, with another machine, schedule or limit than
            outside.
    """
    changes: dict[str, Param] = {"mode": _valid_mode(name)}
    if warn_bytes is not None:
        changes["warn_bytes"] = _valid_size(warn_bytes, "warn_bytes")
    if machine is not None:
        changes["machine"] = _valid_machine(machine, "machine")
    if schedule is not None:
        if not isinstance(schedule, bool):
            raise TypeError(f"schedule must be True or False, but is {schedule!r}.")
        changes["schedule"] = schedule
    if memory_limit is not None:
        changes["memory_limit"] = valid_limit(memory_limit)
    return _UsersOverride(**changes)


class Override(contextlib.ContextDecorator):
    """Changes some settings while it is entered. It may be reused, nested and shared by threads."""

    def __init__(self, **changes: Param) -> None:
        self._changes = changes
        self._thread = threading.local()

    def __enter__(self) -> None:
        context = _settings(current()._replace(**self._changes))
        context.__enter__()
        vars(self._thread).setdefault("entered", []).append(context)

    def __exit__(self, *exception: object) -> None:
        self._thread.entered.pop().__exit__(*exception)


class _UsersOverride(Override):
    """One that raises where it would have no effect."""

    def __enter__(self) -> None:
        # These are read when a whole program is lowered.
        if private.is_staging():
            present = current()._replace(machine=_machine())
            for name in ("machine", "schedule", "memory_limit"):
                in_force = getattr(present, name)
                if self._changes.get(name, in_force) != in_force:
                    raise ValueError(
                        f"mode({name}=...) has no effect inside a jit or a loop's body, since the "
                        "whole program is scheduled at once. Put it round the call of the "
                        "outermost jitted function."
                    )
        super().__enter__()


def _machine() -> Machine:
    """The mode's machine, or else that of the present mesh's devices."""
    device = jax.sharding.get_abstract_mesh().abstract_device
    return current().machine or Machine.of_device(device and device.device_kind)


def _valid_machine(machine: object, source: str) -> Machine:
    if isinstance(machine, Machine):
        return machine
    if not isinstance(machine, str):
        raise TypeError(f"{source} must be a Machine or the name of one, but is {machine!r}.")
    try:
        return Machine.named(machine)
    except ValueError as error:
        raise ValueError(f"{source}: {error}") from None


def valid_limit(limit: object) -> float:
    """Returns a `memory_limit` that a user has given, as a float."""
    if not isinstance(limit, numbers.Real) or isinstance(limit, bool) or not float(limit) > 0:
        raise ValueError(f"memory_limit must be a number of bytes above zero, but is {limit!r}.")
    return float(limit)


def _valid_mode(name: str, source: str = "") -> str:
    if name not in get_args(Mode):
        raise ValueError(
            f"Unknown mode {name!r}{source}. The modes are 'resolve', 'strict' and 'off'."
        )
    return name


def _valid_size(size: Param, source: str) -> float:
    with contextlib.suppress(TypeError, ValueError):
        if float(size) >= 0:
            return float(size)
    raise ValueError(f"{source} must be a number of bytes, zero or more, but is {size!r}.")
