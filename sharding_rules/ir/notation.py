"""Rules written as text, in the notation of `custom_partitioning`: `"... m k, k n -> ... m n"`.

Names are factors, spaces separate dims, and commas separate arrays. `(a b)` is one dim made
of two factors, and `...` stands for the same leading dims wherever it appears.
"""

import math
import re
from collections.abc import Iterable, Mapping, Sequence
from typing import NamedTuple

from sharding_rules.ir.mesh import Shape
from sharding_rules.ir.rule import Dim, Factor, Kind, Rule, RuleError

_TOKEN = re.compile(r"(?P<name>[A-Za-z_]\w*)|\.\.\.|->|\S")


class NotationError(RuleError):
    """A rule's text is wrong. The message points at the character."""

    def __init__(self, problem: str, text: str, position: int) -> None:
        line = re.sub(r"\s", " ", text)
        super().__init__(f"{problem}\n    {line}\n    {' ' * position}^")
        self.position = position


class Term(NamedTuple):
    """One array: whether it starts with `...`, and the names in each of its other dims."""

    batched: bool
    dims: tuple[tuple[str, ...], ...]

    @property
    def names(self) -> set[str]:
        return {name for dim in self.dims for name in dim}


class Notation(NamedTuple):
    text: str
    operands: Sequence[Term]
    results: Sequence[Term]
    whole: frozenset[str]
    sizes: Mapping[str, int]

    def rule(self, op: str, operands: Sequence[Shape], results: Sequence[Shape]) -> Rule:
        """The rule for the op named `op`, on arrays of these shapes."""
        arrays = [
            *self._named_dims(op, "operand", self.operands, operands),
            *self._named_dims(op, "result", self.results, results),
        ]
        sizes = self._solve(op, [dim for array in arrays for dim in array])
        factors = {name: Factor(self._kind(name), size) for name, size in sizes.items()}
        dims: list[list[Dim]] = [
            [tuple(factors[n] for n in names) for names, _, _ in a] for a in arrays
        ]
        return Rule(dims[: len(operands)], dims[len(operands) :])

    def _kind(self, name: str) -> Kind:
        holders = [t.batched if name.startswith(".") else name in t.names for t in self.results]
        read = any(t.batched if name.startswith(".") else name in t.names for t in self.operands)
        # The op sees only its operands' blocks, so it cannot make part of a dim that is new.
        if name in self.whole or not read:
            return Kind.WHOLE
        return Kind.PARALLEL if any(holders) else Kind.REDUCTION

    def _named_dims(
        self, op: str, role: str, terms: Sequence[Term], shapes: Sequence[Shape]
    ) -> list[list[tuple[tuple[str, ...], int, str]]]:
        """For each dim of each array, its names, its size and where it is."""
        if len(terms) != len(shapes):
            raise RuleError(
                f"The rule {self.text!r} for {op} has {len(terms)} {role}s, but the "
                f"op has {len(shapes)}."
            )
        arrays = []
        for index, (term, shape) in enumerate(zip(terms, shapes, strict=True)):
            extra = len(shape) - len(term.dims)
            if extra < 0 or (extra and not term.batched):
                raise RuleError(
                    f"The rule {self.text!r} for {op} gives {role} {index} rank "
                    f"{len(term.dims)}, but its "
                    f"shape is {shape}: dim {min(len(shape), len(term.dims))} has no match."
                )
            names = [*((f"...[{d - extra}]",) for d in range(extra)), *term.dims]
            arrays.append(
                [(names[d], size, f"dim {d} of {role} {index}") for d, size in enumerate(shape)]
            )
        return arrays

    def _solve(self, op: str, dims: list[tuple[tuple[str, ...], int, str]]) -> dict[str, int]:
        """Each factor's size, from the dims in which it is the only unknown."""
        sizes = dict(self.sizes)
        while dims:
            known = next((dim for dim in dims if len(set(dim[0]) - sizes.keys()) < 2), None)
            if known is None:
                name = next(name for name in dims[0][0] if name not in sizes)
                raise RuleError(
                    f"The rule {self.text!r} for {op} leaves the size of {name} open. "
                    f"Pass {name}=<size>."
                )
            dims.remove(known)
            names, size, place = known
            for name in names:
                sizes.setdefault(name, size // (math.prod(sizes.get(n, 1) for n in names) or 1))
            if math.prod(sizes[name] for name in names) != size:
                given = " and ".join(f"{name} is {sizes[name]}" for name in names)
                raise RuleError(
                    f"The rule {self.text!r} for {op} does not fit {place}, of size "
                    f"{size}: {given}."
                )
        return sizes


def parse(
    text: str, whole: str | Iterable[str] = (), sizes: Mapping[str, int] | None = None
) -> Notation:
    """Reads a rule. `whole` names the factors that cannot be sharded."""
    sides = _Parser(text).sides()
    names = {name for side in sides for term in side for name in term.names}
    given = whole.replace(",", " ").split() if isinstance(whole, str) else whole
    listed = list(given) if isinstance(given, Iterable) else [given]
    if not all(isinstance(name, str) for name in listed):
        raise RuleError(f"`whole` must name factors, such as 'm n', but is {whole!r}.")
    whole = frozenset(listed)
    if unknown := sorted((whole | set(sizes or ())) - names):
        raise RuleError(
            f"The rule {text!r} has no factor {unknown[0]!r}. Its factors are {sorted(names)}."
        )
    for name, size in (sizes or {}).items():
        if not isinstance(size, int) or size < 1:
            raise RuleError(f"The size of {name} must be a positive integer, but is {size!r}.")
    return Notation(text, sides[0], sides[1], whole, dict(sizes or {}))


class _Parser:
    def __init__(self, text: str) -> None:
        self._text = text
        self._tokens = list(_TOKEN.finditer(text))[::-1]

    def sides(self) -> tuple[list[Term], list[Term]]:
        operands = self._side()
        if not self._take("->"):
            raise self._error("Expected a factor, ',' or '->'.")
        results = self._side()
        if self._tokens:
            raise self._error("Expected a factor, ',' or the end of the rule.")
        return operands, results

    def _side(self) -> list[Term]:
        terms = [self._term()]
        while self._take(","):
            terms.append(self._term())
        return terms

    def _term(self) -> Term:
        batched = self._take("...")
        dims: list[tuple[str, ...]] = []
        seen: set[str] = set()
        while True:
            if name := self._name(seen):
                dims.append((name,))
            elif self._take("("):
                dims.append(self._compound(seen))
            elif self._tokens and self._tokens[-1][0] == "...":
                raise self._error("'...' can only start an array.")
            else:
                return Term(batched, tuple(dims))

    def _compound(self, seen: set[str]) -> tuple[str, ...]:
        names = tuple(iter(lambda: self._name(seen), ""))
        if not names or not self._take(")"):
            raise self._error("Expected a factor or ')'." if names else "Expected a factor.")
        return names

    def _name(self, seen: set[str]) -> str:
        if not self._tokens or not (name := self._tokens[-1]["name"]):
            return ""
        if name in seen:
            raise self._error(f"The factor {name} appears twice in one array.")
        seen.add(name)
        self._tokens.pop()
        return name

    def _take(self, token: str) -> bool:
        if found := bool(self._tokens) and self._tokens[-1][0] == token:
            self._tokens.pop()
        return found

    def _error(self, problem: str) -> NotationError:
        return NotationError(
            problem, self._text, self._tokens[-1].start() if self._tokens else len(self._text)
        )
