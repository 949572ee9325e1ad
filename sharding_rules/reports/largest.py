"""Names a program's arguments, and the values that take most memory at its peak."""

from collections.abc import Sequence

from sharding_rules import avals, private
from sharding_rules.cost.memory import Buffer
from sharding_rules.diagnostics import folding, policy, source
from sharding_rules.pipeline import Program


def argument_names(program: Program) -> list[str]:
    """Returns the name of each argument, as JAX recorded it when it traced the program."""
    names = private.opened(program.reading.top.jaxpr).debug_info.arg_names or ()
    count = len(program.reading.top.inputs)
    return list(names) if len(set(names)) == count else [f"args[{i}]" for i in range(count)]


def largest_values(
    program: Program, names: Sequence[str], count: int = 5
) -> list[tuple[str, int, int]]:
    """Returns what takes most memory at the peak, as descriptions, counts of values and bytes.

    `names` has the name of each argument.
    """
    reading = program.reading
    arguments = dict(zip(program.reading.top.inputs, names, strict=True))

    def key(buffer: Buffer) -> tuple[str, str, tuple[str, ...] | None]:
        value = reading.graph.values[buffer.value]
        eqn = reading.origins[reading.maker(buffer.value)].eqn
        aval = reading.types[buffer.value]
        type_ = policy.with_sharding(aval, buffer.sharding) if value.shape else avals.short(aval)
        moved = {"value": "", "copy": "a moved copy of ", "scratch": "the scratch for "}[
            buffer.kind
        ]
        if buffer.value in arguments:
            return type_, f"{moved}the argument ", folding.stem(arguments[buffer.value])
        if eqn is None:
            return type_, f"{moved}a constant", None
        line = source.blame(source.frames(eqn.source_info.traceback))
        saved = " that a loop saves" if reading.stacks_rows(value.producer) else ""
        return type_, f"{moved}a value from {eqn.primitive.name} at {line}{saved}", None

    found = []
    for same in folding.grouped(program.memory.at_peak(), key):
        type_, origin, stem = key(same[0])
        name = folding.common_name([arguments[buffer.value] for buffer in same]) if stem else ""
        found.append((f"{type_}, {origin}{name}", len(same), round(sum(b.bytes for b in same))))
    return sorted(found, key=lambda entry: -entry[2])[:count]
