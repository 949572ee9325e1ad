"""From primitives to rules: the user's own first, then the built-in ones."""

import functools
import inspect
import threading
from collections.abc import Callable, Iterable, Mapping, Sequence
from typing import Any, Self, overload

from jax.core import ShapedArray
from jax.extend.core import Primitive

from sharding_rules import settings
from sharding_rules.planning import notation
from sharding_rules.planning.factors import Rule, RuleError, check
from sharding_rules.rules.table import RuleFn

_registered: dict[Primitive, list["Registration"]] = {}
_lock = threading.Lock()


class Registration:
    """A rule in force. `undo()`, or leaving a `with` block, brings back the rule before it."""

    def __init__(self, primitive: Primitive, rule: RuleFn) -> None:
        self.primitive, self.rule = primitive, rule
        with _lock:
            _registered[primitive] = [*_registered.get(primitive, ()), self]
        settings.invalidate_traces()

    def undo(self) -> None:
        with _lock:
            if others := [r for r in _registered.get(self.primitive, ()) if r is not self]:
                _registered[self.primitive] = others
            else:
                _registered.pop(self.primitive, None)
        settings.invalidate_traces()

    def __call__(self, *operands: ShapedArray, **params: Any) -> Rule:
        """Calls the rule, so that a decorated function can still be used."""
        return self.rule(*operands, **params)

    def __enter__(self) -> Self:
        return self

    def __exit__(self, *exception: object) -> None:
        self.undo()


@overload
def register(primitive: Primitive) -> Callable[[RuleFn], Registration]: ...


@overload
def register(
    primitive: Primitive,
    rule: str | Rule | RuleFn,
    *,
    whole: str | Iterable[str] = (),
    **sizes: int,
) -> Registration: ...


def register(
    primitive: Primitive,
    rule: str | Rule | RuleFn | None = None,
    *,
    whole: str | Iterable[str] = (),
    **sizes: int,
) -> Registration | Callable[[RuleFn], Registration]:
    """Gives `primitive` a rule, which overrides both a built-in one and stock JAX's.

    Args:
        primitive: Any JAX primitive on arrays. It must work on each device's blocks.
        rule: Notation such as `"... m k, k n -> ... m n"`, a `Rule`, or a function from
            the operands' types and the primitive's parameters to a `Rule`. Leave it out
            to decorate such a function.
        whole: With notation, the factors that cannot be sharded. Any other factor that
            the results lack is summed over.
        **sizes: With notation, the sizes of factors that the shapes do not determine.
    """
    if not isinstance(primitive, Primitive):
        raise TypeError(
            f"register takes a JAX primitive, such as jax.lax.sort_p, but got {primitive!r}. "
            "For a function, use sharding_rules.shardable."
        )
    if isinstance(rule, str):
        return Registration(
            primitive, from_notation(notation.parse(rule, whole, sizes), primitive.name)
        )
    if whole or sizes:
        raise TypeError(
            "`whole` and factor sizes go with a rule in notation, such as 'm n -> m n'."
        )
    if rule is None:
        return functools.partial(Registration, primitive)
    if isinstance(rule, Rule):
        return Registration(primitive, lambda *operands, **params: rule)
    if not callable(rule):
        raise TypeError(
            f"A rule is notation, a Rule or a function that gives one, but got {rule!r}."
        )
    return Registration(primitive, rule)


def from_notation(parsed: notation.Notation, name: str) -> RuleFn:
    def rule(*operands: ShapedArray, results: Sequence[ShapedArray], **_: Any) -> Rule:
        return parsed.rule(name, [x.shape for x in operands], [x.shape for x in results])

    rule.__doc__ = parsed.text
    return rule


def user_rule(primitive: Primitive) -> RuleFn | None:
    stack = _registered.get(primitive)
    return stack[-1].rule if stack else None


def user_rules() -> dict[Primitive, RuleFn]:
    return {primitive: stack[-1].rule for primitive, stack in _registered.items()}


def apply(
    fn: RuleFn,
    name: str,
    operands: Sequence[ShapedArray],
    results: Sequence[ShapedArray],
    params: Mapping[str, Any],
) -> Rule:
    """The rule that `fn` gives for one op, checked against the op's shapes."""
    signature, extra = _signature(fn), {}
    if "results" in signature.parameters:
        extra["results"] = results
    try:
        rule = fn(*operands, **params, **extra)
    except TypeError:
        try:
            signature.bind(*operands, **params, **extra)
        except TypeError as error:
            raise RuleError(
                f"The rule for {name} must take {len(operands)} operands and the parameters "
                f"{sorted(params)}: {error}."
            ) from None
        raise
    check(rule, name, [x.shape for x in operands], [x.shape for x in results])
    return rule


_signature = functools.lru_cache(maxsize=1024)(inspect.signature)
