"""Puts the hooks into JAX, and takes them out."""

import contextlib
import threading
import warnings
from collections.abc import Iterator
from typing import Any

import jax
import jax.version

from sharding_rules import settings
from sharding_rules.diagnostics import source
from sharding_rules.errors import UnsupportedJaxError, UntestedJaxWarning
from sharding_rules.shim import patching, table
from sharding_rules.tracing import pins, roll

_patches = contextlib.ExitStack()
_holders = 0
"""How many need the patches in place: `enable`, and each `in_this_thread`."""

_lock = threading.RLock()
_warned = False


class Switch:
    """What `enable` returns. Leaving it as a context manager restores the state before."""

    def __init__(self, was_enabled: bool) -> None:
        self._was_enabled = was_enabled

    def __enter__(self) -> None:
        pass

    def __exit__(self, *exception: object) -> None:
        if not self._was_enabled:
            disable()


def is_enabled() -> bool:
    """Whether the plugin is on."""
    return settings.hooked.get_global()


def enable() -> Switch:
    """Installs the hooks, for every thread. It installs all or none, and may be called twice.

    Raises:
        UnsupportedJaxError: If this JAX lacks a hook's target, or has changed its parameters.
    """
    with _lock:
        if is_enabled():
            return Switch(was_enabled=True)
        default = settings.from_environment()
        _hold()
        settings.set_default(default)
        settings.hooked.set_global(True)
        return Switch(was_enabled=False)


def disable() -> None:
    """Removes the hooks, leaving every patched attribute as it was."""
    with _lock:
        if is_enabled():
            settings.hooked.set_global(False)
            _release()


@contextlib.contextmanager
def in_this_thread() -> Iterator[None]:
    """Has the hooks act for a while. Other threads and their traces are unaffected."""
    _hold()
    try:
        with settings.hooked(True):
            yield
    finally:
        _release()


def _hold() -> None:
    global _holders
    with _lock:
        if not _holders:
            _install()
        _holders += 1


def _release() -> None:
    global _holders
    with _lock:
        _holders -= 1
        if not _holders:
            _patches.close()


def _install() -> None:
    found = places()
    _warn_if_untested()
    with contextlib.ExitStack() as stack:
        for hook, (owner, name) in found:
            try:
                stack.callback(hook.how(owner, name, hook.replacement))
            except (AttributeError, KeyError, ValueError) as error:
                raise _unsupported(f"has changed {_path(hook)}") from error
        roll.define_roll()
        pins.define_uneven_pin()
        source.hide_frames()
        _patches.push(stack.pop_all())


def places() -> list[tuple[table.Hook, tuple[Any, str]]]:
    """The hooks that this JAX needs, each with the owner and name of its checked target."""
    if jax.__version_info__ < table.OLDEST:
        raise _unsupported("is too old")
    found = []
    version = jax.version.__version_info__[:3]
    for hook in (hook for hook in table.HOOKS if hook.is_needed_by(version)):
        try:
            owner, name = patching.locate(hook.target)
            parameters = patching.parameters(getattr(owner, name))
        except (ImportError, AttributeError, TypeError) as error:
            raise _unsupported(f"lacks the function {_path(hook)}") from error
        if not hook.accepts(parameters):
            raise _unsupported(
                f"gives {_path(hook)} the parameters ({', '.join(parameters)}) in place of "
                f"({', '.join(hook.parameters.split())})"
            )
        found.append((hook, (owner, name)))
    return found


def _path(hook: table.Hook) -> str:
    return f"jax._src.{hook.target.replace(':', '.')}"


def _supported() -> str:
    return "jax {} to {}".format(*(".".join(map(str, v)) for v in (table.OLDEST, table.NEWEST)))


def _unsupported(problem: str) -> Exception:
    return UnsupportedJaxError(
        f"jax {jax.__version__} {problem}, so sharding_rules left it untouched. It "
        f"supports {_supported()}."
    )


def _warn_if_untested() -> None:
    global _warned
    if jax.__version_info__[:3] > table.NEWEST and not _warned:
        message = (
            f"sharding_rules is tested with {_supported()}, but this is jax {jax.__version__}."
        )
        warnings.warn(message, UntestedJaxWarning, stacklevel=5)
        _warned = True
