"""Rules: how the dims of an op's operands and results relate.

Each dim is a product of factors, major first. A rule never chooses a sharding;
the planner does, from the kinds of the factors.
"""

import dataclasses
import enum
import math
import numbers
import string
from collections.abc import Callable, Container, Iterable, Mapping, Sequence
from typing import Any, Literal, Protocol, get_args

from sharding_rules.ir import resharding
from sharding_rules.ir.mesh import Shape
from sharding_rules.ir.spans import Span, Tiling


class RuleError(ValueError):
    """A rule is malformed, or does not fit the op that it is applied to."""


class Kind(enum.Enum):
    """What it takes to shard a factor."""

    PARALLEL = "parallel"
    """Nothing: the shards are independent."""

    REDUCTION = "reduction"
    """Partial results must be combined. A result dim with this factor is computed whole."""

    KERNEL = "kernel"
    """The rule's local program exchanges what crosses a shard's edge."""

    WHOLE = "whole"
    """It cannot be sharded; its axes move away for the op."""


@dataclasses.dataclass(frozen=True)
class Kernel:
    """The price of sharding a factor that needs more than the stock primitive on each shard.

    Attributes:
        name: The method, as reports show it.
        rows: From a number of shards to the slices along this factor that a device receives,
            of each operand and then each result; or to None if it cannot split that way. An array
            that lacks the factor counts in blocks.
        collective: How those slices travel.
        region: From a number of shards to the span of those slices, if there is one. Another op
            that fetches the same span of the same array shares them.
        reach: For a kernel that works in any tiling: from a number of shards and the tiling of the
            results to the tiling in which each operand must then arrive, or to None if it cannot.
        takes_tail: Whether it works in a tiling whose only padding is at the end of the dim.
        is_sparse: Whether it touches only a small part of the arrays that hold the factor.
        overlaps: Whether the slices travel while it computes, as those of a ring do.
        rounds: From a number of shards to how many collectives in a row those slices take.
        effort: From a number of shards to its arithmetic, as a multiple of the op's on one device.
        joins: Whether it has one factor for two of another variant's, and so shards both at once.
        has_owners: For a reduction, whether all the shards but one give zero for each element.
    """

    name: str
    rows: Callable[[int], Sequence[float] | None] = lambda shards: ()
    collective: str = "collective-permute"
    region: Callable[[int], Span | None] | None = None
    reach: Callable[[int, Tiling], Sequence[Tiling] | None] | None = None
    takes_tail: bool = False
    is_sparse: bool = False
    overlaps: bool = False
    rounds: Callable[[int], int] = lambda shards: 1
    effort: Callable[[int], float] = lambda shards: 1
    joins: bool = False
    has_owners: bool = False

    def __post_init__(self) -> None:
        _require(isinstance(self.name, str), "A Kernel's name", "a string", self.name)
        for field in ("rows", "rounds", "effort"):
            given = getattr(self, field)
            expected = "a function of the count of shards"
            _require(callable(given), f"A Kernel's {field}", expected, given)
        is_known = self.collective in resharding.COLLECTIVES
        _require(
            is_known, "A Kernel's collective", f"one of {resharding.COLLECTIVES}", self.collective
        )

    def received(self, shards: int) -> Sequence[float] | None:
        """What `rows` gives, checked."""
        rows = self.rows(shards)
        is_valid = rows is None or _is_list(
            rows, lambda n: isinstance(n, numbers.Real) and float(n) >= 0
        )
        subject = f"What the rows of the Kernel {self.name!r} gives"
        _require(is_valid, subject, "None or a list of numbers, zero or more", rows)
        return rows


@dataclasses.dataclass(frozen=True, eq=False)
class Factor:
    """One independent extent of an op. Dims are related by holding the same object.

    Attributes:
        kind: What it takes to shard it.
        size: Needed only where it shares a dim with other factors.
        kernel: Set if the dims that hold it differ in size, or shards must cooperate.
    """

    kind: Kind = Kind.PARALLEL
    size: int | None = None
    kernel: Kernel | None = None

    def __post_init__(self) -> None:
        kinds = ", ".join(f"Kind.{kind.name}" for kind in Kind)
        _require(isinstance(self.kind, Kind), "A Factor's kind", f"one of {kinds}", self.kind)
        is_size = self.size is None or _is_index(self.size)
        _require(is_size, "A Factor's size", "None or an integer, zero or more", self.size)
        is_kernel = self.kernel is None or isinstance(self.kernel, Kernel)
        _require(is_kernel, "A Factor's kernel", "None or a Kernel", self.kernel)


Dim = Factor | tuple[Factor, ...]
Combine = Literal["sum", "max", "min", "owner", "compiler"]


@dataclasses.dataclass(frozen=True, repr=False)
class Rule:
    """How one application of an op relates its dims. It prints in the notation.

    Attributes:
        operands: For each operand, the factor or factors of each dim.
        results: The same for each result.
        local: Computes one device's results from `(shards, *blocks)`. The default binds
            the primitive on the blocks, with its parameters unchanged.
        combine: How partial results join over a sharded reduction factor. With "owner",
            one device holds each element and the others hold zero bits. "compiler"
            leaves the whole op to XLA.
        leader: The operand whose sharding the results keep when operands disagree.
        successors: For a factor that no result holds, the factor that best inherits its axes.
        native: Whether XLA's partitioner is trusted with the op when no operand has to
            move and no kernel is needed.
        linear: Sets of operands in which the op is linear, such as `[(0, 1)]` for a sum and
            `[(0,), (1,)]` for a product. Partial sums can pass through one such set.
        partial: The results that are combined over the sharded factors that they lack, as the
            gradient of a broadcast operand is summed.
        like: For some results, the operand whose sharding their type takes.
        no_auto: The factors that XLA's partitioner gets wrong, which Auto axes are kept off.
    """

    operands: Sequence[Sequence[Dim]]
    results: Sequence[Sequence[Dim]]
    local: Callable[..., Any] | None = None
    combine: Combine = "sum"
    leader: int | None = None
    successors: Mapping[Factor, Factor] = dataclasses.field(default_factory=dict)
    native: bool = False
    linear: Sequence[Sequence[int]] = ()
    partial: Sequence[int] = ()
    like: Mapping[int, int] = dataclasses.field(default_factory=dict)
    no_auto: Sequence[Factor] = ()

    def __post_init__(self) -> None:
        def require(condition: object, field: str, expected: str) -> None:
            _require(condition, f"A Rule's `{field}`", expected, getattr(self, field))

        for side in ("operands", "results"):
            is_valid = _is_list(getattr(self, side), lambda dims: _is_list(dims, _is_dim))
            require(is_valid, side, "a list of each array's dims, each a Factor or a tuple of them")
        count = len(self.operands)
        factors = self.factors
        require(self.local is None or callable(self.local), "local", "None or a function")
        require(self.combine in get_args(Combine), "combine", f"one of {get_args(Combine)}")
        is_leader = self.leader is None or _is_index(self.leader, count)
        require(is_leader, "leader", f"None or the index of one of its {count} operands")
        is_map = isinstance(self.successors, Mapping)
        are_own = is_map and all(f in factors for pair in self.successors.items() for f in pair)
        require(are_own, "successors", "a mapping between its own factors")
        require(self.native in (True, False), "native", "True or False")
        is_linear = _is_list(self.linear, lambda g: _is_list(g, lambda i: _is_index(i, count)))
        require(is_linear, "linear", f"a list of tuples of indices of its {count} operands")
        are_results = _is_list(self.partial, lambda i: _is_index(i, len(self.results)))
        require(are_results, "partial", "a list of indices of its results")
        are_pairs = isinstance(self.like, Mapping) and all(
            _is_index(r, len(self.results)) and _is_index(i, count) for r, i in self.like.items()
        )
        require(are_pairs, "like", "a mapping from indices of its results to those of operands")
        are_own = _is_list(self.no_auto, lambda factor: factor in factors)
        require(are_own, "no_auto", "a list of its own factors")
        if self.local is None and any(f.kind is Kind.KERNEL or f.kernel for f in factors):
            raise RuleError(
                "A Rule with a kernel factor needs a `local` program that exchanges what crosses "
                "a shard's edge. Without one, make the factor Kind.WHOLE."
            )

    @property
    def factors(self) -> dict[Factor, None]:
        """Each factor once, in the order of the arrays and their dims."""
        arrays = (*self.operands, *self.results)
        return dict.fromkeys(f for dims in arrays for dim in dims for f in factors_of(dim))

    @property
    def joins(self) -> bool:
        """Whether one of its kernels shards two factors of another variant at once."""
        return any(factor.kernel and factor.kernel.joins for factor in self.factors)

    def adds_over(self, factor: Factor) -> bool:
        """Whether the shards of a factor give parts of a sum, of which several may be nonzero."""
        if self.combine != "sum" or (factor.kernel and factor.kernel.has_owners):
            return False
        partial_results = (self.results[index] for index in self.partial)
        is_lacked = any(all(factor not in factors_of(d) for d in dims) for dims in partial_results)
        return factor.kind is Kind.REDUCTION or is_lacked

    def __repr__(self) -> str:
        """Such as "a b, b c -> a c; sum over b"."""
        letters = string.ascii_lowercase
        names = {
            factor: letters[index % 26] + str(index // 26 or "")
            for index, factor in enumerate(self.factors)
        }

        def written(dim: Dim) -> str:
            text = " ".join(names[factor] for factor in factors_of(dim))
            return f"({text})" if len(factors_of(dim)) > 1 else text

        sides = (
            ", ".join(" ".join(map(written, dims)) for dims in side)
            for side in (self.operands, self.results)
        )
        notes: dict[str, list[str]] = {}
        for factor, name in names.items():
            if note := self._note(factor):
                notes.setdefault(note, []).append(name)
        remarks = (f"{note} {' '.join(members)}" for note, members in notes.items())
        return "; ".join([" ".join(" -> ".join(sides).split()), *remarks])

    def _note(self, factor: Factor) -> str | None:
        if factor.kernel or factor.kind is Kind.KERNEL:
            return f"{factor.kernel.name if factor.kernel else 'kernel'} along"
        if factor.kind is Kind.REDUCTION:
            return f"{self.combine if self.combine in ('sum', 'max', 'min') else 'reduce'} over"
        return "whole" if factor.kind is Kind.WHOLE else None


class Shaped(Protocol):
    @property
    def shape(self) -> Shape: ...


def whole(size: int | None = None) -> Factor:
    return Factor(Kind.WHOLE, size)


def whole_dims(rank: int) -> list[Factor]:
    return [whole() for _ in range(rank)]


def parallel_dims(array: Shaped, whole: Container[int] = ()) -> list[Factor]:
    """A new factor for each dim of `array`: parallel, but for the dims in `whole`.

    A negative dim counts from the end.
    """
    rank = len(array.shape)
    _require(isinstance(whole, Container), "`whole`", "a set of dims, such as {0}", whole)
    if isinstance(whole, Iterable):
        are_dims = all(isinstance(d, numbers.Integral) and -rank <= d < rank for d in whole)  # type: ignore[operator]
        _require(are_dims, "`whole`", f"a set of dims of an array of rank {rank}", whole)
        whole = {d % rank for d in whole}
    return [Factor(Kind.WHOLE if d in whole else Kind.PARALLEL) for d in range(rank)]


def factors_of(dim: Dim) -> tuple[Factor, ...]:
    return (dim,) if isinstance(dim, Factor) else tuple(dim)


def _require(condition: object, field: str, expected: str, value: object) -> None:
    if not condition:
        raise RuleError(f"{field} must be {expected}, but is {value!r}.")


def _is_index(value: object, end: float = math.inf) -> bool:
    return isinstance(value, numbers.Integral) and not isinstance(value, bool) and 0 <= value < end  # type: ignore[operator]


def _is_list(value: object, is_item: Callable[[Any], bool]) -> bool:
    return isinstance(value, list | tuple) and all(map(is_item, value))


def _is_factor(value: object) -> bool:
    return isinstance(value, Factor)


def _is_dim(value: object) -> bool:
    return _is_factor(value) or (bool(value) and _is_list(value, _is_factor))
