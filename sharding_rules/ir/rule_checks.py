"""Whether a rule fits the op that it is applied to."""

import math
from collections.abc import Iterator, Sequence

from sharding_rules.ir.mesh import Shape
from sharding_rules.ir.rule import Dim, Factor, Kind, Rule, RuleError, factors_of


def check_fit(rule: Rule, name: str, operands: Sequence[Shape], results: Sequence[Shape]) -> None:
    """Raises `RuleError` unless `rule` fits arrays of these shapes."""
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
    for dims in (*rule.operands, *rule.results):
        sharded = [f for dim in dims for f in factors_of(dim) if f.kind is not Kind.WHOLE]
        if len(set(sharded)) < len(sharded):
            raise RuleError(f"The rule for {name}, {rule}, has one factor twice in one array.")
    for index, dims in enumerate(rule.results):
        held = {factor for dim in dims for factor in factors_of(dim)}
        for factor, (_, source) in seen.items():
            if factor.kind is Kind.PARALLEL and factor not in held and index not in rule.partial:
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
