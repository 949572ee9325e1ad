"""Reversible edits to JAX's modules and classes."""

import functools
import inspect
import types
from collections.abc import Callable
from typing import Any

from sharding_rules import private, settings
from sharding_rules.private import Fn, Tree

Undo = Callable[[], None]


def locate(target: str) -> tuple[Any, str]:
    """The owner and name of `"module:attribute"` under `jax._src`. Raises if JAX lacks it."""
    module, _, path = target.partition(":")
    *parents, name = path.split(".")
    owner = functools.reduce(getattr, parents, private.module(module))
    getattr(owner, name)
    return owner, name


def parameters(value: Any) -> list[str]:
    """The parameters of the function behind `value`, as in ["x", "*", "axis", "**options"]."""
    signature = inspect.signature(function_behind(value))
    bare = [p.replace(default=p.empty, annotation=p.empty) for p in signature.parameters.values()]
    return [name for name in str(inspect.Signature(bare))[1:-1].split(", ") if name != "/"]


def replace(owner: Any, name: str, make: Callable[[Any], Any]) -> Undo:
    """Sets an attribute to `make(original)`."""
    original = vars(owner)[name]
    setattr(owner, name, make(original))
    return lambda: setattr(owner, name, original)


def function_behind(value: Any) -> Any:
    """The plain function inside a property, or inside JAX's decorators."""
    fn = inspect.unwrap(getattr(value, "fget", value))
    while isinstance(fn, functools.partial):
        fn = fn.args[0]
    return fn


def divert(owner: Any, name: str, hook: Fn) -> Undo:
    """Makes a function call `hook(stock, ...)`, while the plugin is active.

    The function keeps its identity and only its code changes, so this reaches names that
    were imported earlier, and the rule tables that hold it.
    """
    fn = function_behind(getattr(owner, name))
    code = fn.__code__
    defaults = fn.__defaults__
    keywords = fn.__kwdefaults__
    stock = types.FunctionType(code, fn.__globals__, fn.__name__, defaults, fn.__closure__)
    stock.__kwdefaults__ = keywords
    stock.__annotations__ = fn.__annotations__
    # A thread that is already inside the trampoline must find its target, so the keyword
    # is set before the code is, and the code restored before the keyword goes.
    diversion = stock, hook, settings.is_active, _accepts
    fn.__kwdefaults__ = {**(keywords or {}), "_diversion": diversion}
    fn.__code__ = _trampoline.__code__.replace(
        co_name=code.co_name, co_filename=code.co_filename, co_firstlineno=code.co_firstlineno
    )
    fn.__signature__ = inspect.signature(stock)

    def undo() -> None:
        fn.__code__ = code
        fn.__kwdefaults__ = keywords
        del fn.__signature__

    return undo


def _trampoline(*args: Tree, _diversion: Any, **kwargs: Tree) -> Any:
    # This code runs with another module's globals, so it can name none of ours.
    stock, hook, is_active, accepts = _diversion
    if is_active():
        try:
            return hook(stock, *args, **kwargs)
        except TypeError:
            # A call with the wrong arguments gets the error of the function that the user named.
            if accepts(stock, args, kwargs):
                raise
    return stock(*args, **kwargs)


def _accepts(fn: Fn, args: tuple[Tree, ...], kwargs: dict[str, Tree]) -> bool:
    try:
        inspect.signature(fn).bind(*args, **kwargs)
    except TypeError:
        return False
    return True
