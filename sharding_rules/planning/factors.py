"""Rules: how the dims of an op's operands and results relate.

Each dim is a product of factors, major first. A rule never chooses a sharding;
the planner does, from the kinds of the factors.
"""

import dataclasses
import enum
import math
from collections.abc import Callable, Container, Hashable, Iterator, Mapping, Sequence
from typing import Any, Literal, NamedTuple, Protocol

from sharding_rules.planning.layout import Shape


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


class Kernel(NamedTuple):
    """The price of sharding a factor that needs more than the stock primitive on each shard.

    Attributes:
        name: The method, as reports show it.
        rows: From a number of shards to the slices along this factor that a device receives,
            of each operand and then each result; or to None if it cannot split that way.
        collective: How those slices travel.
        region: From a number of shards to what names those slices, if another op that
            fetches the same region of the same array can share them.
    """

    name: str
    rows: Callable[[int], Sequence[float] | None] = lambda shards: ()
    collective: str = "collective-permute"
    region: Callable[[int], Hashable] | None = None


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


Dim = Factor | tuple[Factor, ...]
Combine = Literal["sum", "max", "min", "owner", "compiler"]


@dataclasses.dataclass(frozen=True)
class Rule:
    """How one application of an op relates its dims.

    Attributes:
        operands: For each operand, the factor or factors of each dim.
        results: The same for each result.
        local: Computes one device's results from `(shards, *blocks)`. The default binds
            the primitive on the blocks, with its parameters unchanged.
        combine: How partial results join over a sharded reduction factor. With "owner",
            one device holds each element and the others hold zero bits. "compiler"
            leaves the whole op to XLA.
        leader: The operand whose sharding the results keep when operands disagree.
        heirs: For a factor that no result holds, the factor that best inherits its axes.
        flops: The arithmetic of an op that does much more than read its operands. It
            stays divided among the devices.
        native: Whether XLA's partitioner is trusted with the op when no operand has to
            move and no kernel is needed.
    """

    operands: Sequence[Sequence[Dim]]
    results: Sequence[Sequence[Dim]]
    local: Callable[..., Any] | None = None
    combine: Combine = "sum"
    leader: int | None = None
    heirs: Mapping[Factor, Factor] = dataclasses.field(default_factory=dict)
    flops: float = 0
    native: bool = False


class Shaped(Protocol):
    @property
    def shape(self) -> Shape: ...


def whole(size: int | None = None) -> Factor:
    return Factor(Kind.WHOLE, size)


def whole_dims(rank: int) -> list[Factor]:
    return [whole() for _ in range(rank)]


def parallel_dims(array: Shaped, whole: Container[int] = ()) -> list[Factor]:
    """A new factor for each dim of `array`: parallel, but for the dims in `whole`."""
    return [Factor(Kind.WHOLE if d in whole else Kind.PARALLEL) for d in range(len(array.shape))]


def factors_of(dim: Dim) -> tuple[Factor, ...]:
    return (dim,) if isinstance(dim, Factor) else dim


def check(rule: Rule, name: str, operands: Sequence[Shape], results: Sequence[Shape]) -> None:
    """Raises `RuleError` unless `rule` fits arrays of these shapes."""
    if not isinstance(rule, Rule):
        raise RuleError(f"The rule for {name} must give a Rule, but gave {rule!r}.")
    seen: dict[Factor, tuple[int, str]] = {}
    for place, size, factors in (
        *_dims(name, "operand", rule.operands, operands),
        *_dims(name, "result", rule.results, results),
    ):
        if len(factors) > 1 and math.prod(f.size or 0 for f in factors) != size:
            raise RuleError(
                f"The rule for {name} splits {place}, of size {size}, into factors of sizes "
                f"{[f.size for f in factors]}."
            )
        for factor in factors:
            if factor.kernel or factor.kind is Kind.WHOLE:
                continue
            extent = size if len(factors) == 1 else factor.size or 0
            known, source = seen.setdefault(factor, (extent, place))
            if known != extent:
                raise RuleError(
                    f"The rule for {name} gives one factor to {source}, of size {known}, "
                    f"and to {place}, of size {extent}."
                )
    for index, dims in enumerate(rule.results):
        held = {factor for dim in dims for factor in factors_of(dim)}
        for factor, (_, source) in seen.items():
            if factor.kind is Kind.PARALLEL and factor not in held:
                raise RuleError(
                    f"The rule for {name} makes {source} parallel, but result {index} lacks "
                    "its factor. Make it a reduction, or whole."
                )


def _dims(
    name: str, role: str, described: Sequence[Sequence[Dim]], shapes: Sequence[Shape]
) -> Iterator[tuple[str, int, tuple[Factor, ...]]]:
    if len(described) != len(shapes):
        raise RuleError(
            f"The rule for {name} describes {len(described)} {role}s, but the op has {len(shapes)}."
        )
    for index, (dims, shape) in enumerate(zip(described, shapes, strict=True)):
        if len(dims) != len(shape):
            odd = min(len(dims), len(shape))
            raise RuleError(
                f"The rule for {name} gives {role} {index} rank {len(dims)}, but its shape is "
                f"{shape}: dim {odd} has no match."
            )
        for dim, size in enumerate(shape):
            yield f"dim {dim} of {role} {index}", size, factors_of(dims[dim])
