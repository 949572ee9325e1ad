"""The one table from primitives to their rules, or to their reasons to have none."""

import dataclasses
import functools
import inspect
import itertools
import threading
from collections.abc import Callable, Iterable, Iterator, Mapping, Sequence
from typing import Any, Literal, NamedTuple, Self, cast, overload

from jax.core import ShapedArray
from jax.extend.core import Primitive

from sharding_rules import private, settings
from sharding_rules.ir import notation
from sharding_rules.ir.notation import Notation
from sharding_rules.ir.rule import Rule, RuleError
from sharding_rules.ir.rule_checks import check_fit
from sharding_rules.private import Fn, Param, Params

RuleFn = Callable[..., Rule | Iterable[Rule]]
"""From the operands' types and the primitive's parameters to a `Rule`, or to one for each variant.
The first decides the op's type, and the solver chooses among them all. A function with a parameter
named `results` gets the results' shapes and dtypes there."""

Results = Sequence[ShapedArray]

Control = Literal["call", "remat", "scan", "while", "cond", "solve", "closed", "opaque"]


class Facts(NamedTuple):
    """What the compiler must know of a primitive, beyond how its dims relate.

    Attributes:
        control: How it runs the programs among its parameters, if it does. Those of a "closed"
            op are scheduled by themselves, and those of an "opaque" one are left as they are.
        is_described: It is a call whose parameter `described` has rules for it as one op.
        is_kernel: It runs code that XLA cannot see into, and that takes no padding. Its own typing
            rule may state no sharding, and has then chosen none.
        names_axes: Its author's code is given the mesh's axes, so it cannot run on sub-axes.
        is_foreign: Nothing is known of what it costs.
        calls_host: XLA gathers its operands on one device, unless it is `partitioned`.
        sees_batch: Under `vmap`, an example's result may depend on the others in its batch.
        collective: The collective that it is, inside a `shard_map`.
        only_moves: Its result is its operand, and its purpose is the sharding that it states.
        places: The same for an op without a rule, which may also change the memory space.
        pins: It returns its operand, which the schedule must place on the axes of its `spec`.
        is_identity: It is lowered as nothing at all.
        passes_each: It is lowered, but each result is its operand, in any sharding.
        by_position: XLA can make any part of its result without the rest.
        flops: For an op that does much more than read its operands, a function that takes what
            its rule takes and gives its arithmetic.
        accessed: The same for the bytes that it reads and writes, if it may state them.
        expands: The same for the bytes of the dense copies that XLA makes, but on a TPU.
        contracts: It is a dot or a conv, whose data leads while its weight travels.
        sums_in_f32: It adds up in f32 on one device, so its partial sums must not overflow.
        adds: It adds the operands in which it is linear, and does not scale them.
        shares_ties: Its derivative treats operands that are tied otherwise than either of them.
        divides: It scales the operand in which it is linear by the inverse of the other.
        copies: It only copies or converts its operands' elements, so it makes zeros of zeros.
    """

    control: Control | None = None
    is_described: bool = False
    is_kernel: bool = False
    names_axes: bool = False
    is_foreign: bool = False
    calls_host: bool = False
    sees_batch: bool = False
    collective: str | None = None
    only_moves: bool = False
    places: bool = False
    pins: bool = False
    is_identity: bool = False
    passes_each: bool = False
    by_position: bool = False
    flops: Callable[..., float] | None = None
    accessed: Callable[..., float] | None = None
    expands: Callable[..., float] | None = None
    contracts: bool = False
    sums_in_f32: bool = False
    adds: bool = False
    shares_ties: bool = False
    divides: bool = False
    copies: bool = False


_READ_AS_OTHERS = ("control", "is_described", "is_identity", "passes_each", "places", "pins")
"""The facts by which an op is read as other ops. They would bypass a user's rule."""


class BuiltIn(NamedTuple):
    """Some of JAX's own primitives. They go by name, since many are private and versions differ."""

    names: Sequence[str]
    facts: Facts


def built_in(names: str, **facts: Param) -> BuiltIn:
    """JAX's primitives with these names, which are separated by white space."""
    return BuiltIn(names.split(), Facts(**facts))


class NoRule(NamedTuple):
    """Registered in place of a rule, it says why a primitive needs none."""

    reason: str


@dataclasses.dataclass(frozen=True, eq=False)
class Entry:
    """What the registry holds for a primitive.

    Attributes:
        name: The primitive's name.
        rule: The function from its operands' types and its parameters to a `Rule`, or None.
        reason: Why it has no rule; None if it has one.
        origin: "built-in", or "user" if it comes from a call of `register` outside the package.
        facts: What else the compiler knows of it.
    """

    name: str
    rule: RuleFn | None
    reason: str | None
    origin: Literal["built-in", "user"]
    facts: Facts

    @property
    def summary(self) -> str:
        """The first line of the rule's docstring, or the reason to have none."""
        if self.rule is None:
            return f"No rule. {self.reason}"
        text = inspect.getdoc(definition(self.rule)) or "A rule without a docstring."
        return text.partition("\n")[0]

    def __repr__(self) -> str:
        return f"<{self.name}, {self.origin}: {self.summary}>"


_table: dict[str | Primitive, tuple[Entry, ...]] = {}
"""The entries of each key, of which the last is in force. Only built-in keys are names."""

_lock = threading.Lock()

_NO_FACTS = Facts()


def lookup(primitive: Primitive) -> Entry | None:
    """The entry in force for `primitive`, such as `jax.lax.sort_p`; None if it has none."""
    _require_primitive("lookup", primitive)
    return _entry(primitive)


def _entry(primitive: Primitive) -> Entry | None:
    if entries := _table.get(primitive):
        return entries[-1]
    entries = _table.get(primitive.name)
    return entries[-1] if entries and _is_jaxs(primitive) else None


def entries() -> list[Entry]:
    """Every entry in force, by name. A user's follows the built-in one that it overrides."""
    found = (stack[-1] for stack in list(_table.values()))
    return sorted(found, key=lambda entry: (entry.name, entry.origin))


def rule_of(primitive: Primitive) -> RuleFn | None:
    return entry.rule if (entry := lookup(primitive)) else None


def facts_of(primitive: Primitive) -> Facts:
    entry = _entry(primitive)
    return entry.facts if entry else _NO_FACTS


def overrides_stock(primitive: Primitive) -> bool:
    """Whether a user has given `primitive` a rule."""
    return primitive in _table and _table[primitive][-1].origin == "user"


@functools.lru_cache(maxsize=4096)
def _is_jaxs(primitive: Primitive) -> bool:
    return primitive in private.jax_primitives() or type(primitive) is OwnPrimitive


class OwnPrimitive(Primitive):
    """A primitive that this package defines. Its entry is built in, as those of JAX's are.

    Attributes:
        definition: The op as a function of JAX's own, for interpreters that do not know it.
    """

    definition: Fn


class Registration:
    """A rule in force. `undo()`, or leaving a `with` block, brings back the rule before it."""

    def __init__(self, primitive: Primitive | BuiltIn, rule: RuleFn | NoRule) -> None:
        self.primitive = primitive
        self.rule = rule
        fn, reason = (None, rule.reason) if isinstance(rule, NoRule) else (rule, None)
        self._entries: dict[str | Primitive, Entry]
        if isinstance(primitive, BuiltIn):
            names = primitive.names
            if twice := sorted({n for n in names if n in _table or names.count(n) > 1}):
                raise RuleError(
                    f"There is already a built-in entry for {', '.join(twice)}. Change that entry, "
                    "or override it by registering the primitive itself."
                )
            self._entries = {n: Entry(n, fn, reason, "built-in", primitive.facts) for n in names}
        else:
            facts = facts_of(primitive)._replace(**dict.fromkeys(_READ_AS_OTHERS))  # type: ignore[arg-type]
            self._entries = {primitive: Entry(primitive.name, fn, reason, "user", facts)}
        with _lock:
            for key, entry in self._entries.items():
                _table[key] = (*_table.get(key, ()), entry)
        settings.invalidate_traces()

    def undo(self) -> None:
        with _lock:
            for key, entry in self._entries.items():
                if others := tuple(e for e in _table.get(key, ()) if e is not entry):
                    _table[key] = others
                else:
                    _table.pop(key, None)
        settings.invalidate_traces()

    def __call__(self, *operands: ShapedArray, **params: Param) -> Rule | Iterable[Rule]:
        """Calls the rule, so that a decorated function can still be used."""
        assert callable(self.rule)
        return self.rule(*operands, **params)

    def __enter__(self) -> Self:
        return self

    def __exit__(self, *exception: object) -> None:
        self.undo()


@overload
def register(primitive: Primitive | BuiltIn) -> Callable[[RuleFn], Registration]: ...


@overload
def register(
    primitive: Primitive | BuiltIn,
    rule: str | Rule | RuleFn | NoRule,
    *,
    whole: str | Iterable[str] = (),
    **sizes: int,
) -> Registration: ...


def register(
    primitive: Primitive | BuiltIn,
    rule: str | Rule | RuleFn | NoRule | None = None,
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
    if not isinstance(primitive, BuiltIn):
        _require_primitive("register", primitive, " For a function, use sharding_rules.shardable.")
    if rule is None and not (whole or sizes):
        return lambda fn: cast(Registration, register(primitive, fn))
    if isinstance(rule, NoRule):
        return Registration(primitive, rule)
    name = getattr(primitive, "name", "the op")
    return Registration(primitive, as_function(parsed(rule, whole, sizes), name))


def _require_primitive(caller: str, primitive: object, advice: str = "") -> None:
    if not isinstance(primitive, Primitive):
        raise TypeError(
            f"{caller} takes a JAX primitive, such as jax.lax.sort_p, "
            f"but got {primitive!r}.{advice}"
        )


def parsed(
    rule: object, whole: str | Iterable[str], sizes: Mapping[str, int]
) -> Notation | Rule | RuleFn:
    """A rule as a user gives it, checked, and read if it is in notation."""
    if isinstance(rule, str):
        return notation.parse(rule, whole, sizes)
    if whole or sizes:
        raise TypeError(
            "`whole` and factor sizes go with a rule in notation, such as 'm n -> m n'."
        )
    if not callable(rule) and not isinstance(rule, Rule):
        raise TypeError(
            "A rule is a string such as 'm k, k n -> m n', a Rule or a function that gives one, "
            f"but got {rule!r}."
        )
    return rule


def as_function(given: Notation | Rule | RuleFn, name: str) -> RuleFn:
    """The function that gives the rule of each application of the op `name`."""
    if not isinstance(given, Notation | Rule):
        return given

    def rule(*operands: ShapedArray, results: Results, **_: object) -> Rule:
        if isinstance(given, Rule):
            return given
        return given.rule(name, [x.shape for x in operands], [x.shape for x in results])

    rule.__doc__ = str(given) if isinstance(given, Rule) else given.text
    return rule


def definition(rule: Any) -> RuleFn:
    """The function that a rule was written as, which a family's members share."""
    while isinstance(rule, functools.partial | Registration):
        rule = rule.func if isinstance(rule, functools.partial) else rule.rule
    return rule


def variants(
    fn: RuleFn, name: str, operands: Sequence[ShapedArray], results: Results, params: Params
) -> Iterator[Rule]:
    """Gives the rules that `fn` has for one op, each checked against the op's shapes."""
    signature = _signature(fn)
    extra = {"results": results} if "results" in signature.parameters else {}
    try:
        given = fn(*operands, **params, **extra)
    except TypeError:
        try:
            signature.bind(*operands, **params, **extra)
        except TypeError as error:
            raise RuleError(
                f"The rule for {name} must take {len(operands)} operands and the parameters "
                f"{sorted(params)}: {error}."
            ) from None
        raise
    rules = iter(given if isinstance(given, list | tuple | Iterator) else [given])
    for rule in itertools.chain([next(rules, None)], rules):
        if not isinstance(rule, Rule):
            raise RuleError(f"The rule for {name} must give a Rule, but gave {rule!r}.")
        check_fit(rule, name, [x.shape for x in operands], [x.shape for x in results])
        yield rule


@functools.lru_cache(maxsize=1024)
def _signature(fn: RuleFn) -> inspect.Signature:
    return inspect.signature(fn.rule if isinstance(fn, Registration) else fn)  # type: ignore[arg-type]
