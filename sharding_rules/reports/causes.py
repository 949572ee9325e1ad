"""Finds the arguments and pins whose shardings cost a program most."""

import collections
from collections.abc import Sequence
from typing import NamedTuple

from sharding_rules.compiler import loosening
from sharding_rules.compiler.programs import Program
from sharding_rules.compiler.structure import Reading
from sharding_rules.diagnostics import folding, policy, source
from sharding_rules.planning.layout import joined, to_partition_spec
from sharding_rules.reports.estimates import Cause
from sharding_rules.scheduling import alternatives

MOST_CAUSES = 3

LEAST_SAVING = 0.05
"""The part of a program's time that another sharding must save, to be worth a mention."""


class _Statement(NamedTuple):
    """Some arguments of repeated layers, or the pins of one line, that have one type."""

    name: str
    type: str
    ops: list[int]


def causes(program: Program, names: Sequence[str]) -> list[Cause]:
    """The costliest first. `names` has the name of each argument."""
    reading = program.reading
    if not program.was_solved or not reading.top.outputs or reading.graph.grid.devices == 1:
        return []
    inputs = dict(enumerate(reading.top.inputs))
    loose = {i: v for i, v in inputs.items() if loosening.may_loosen(reading, v)}
    pins = loosening.pin_ops(reading)
    statements = _arguments(reading, {names[i]: v for i, v in loose.items()}) + _pins(reading, pins)
    if not statements:
        return []
    # A result that has an argument's type is taken for its next value, as new weights are.
    sink = reading.graph.ops[reading.top.outputs[0][0]].options.operands
    layouts = {
        i: reading.graph.ops[reading.graph.values[v].producer].options.results[0]
        for i, v in loose.items()
    }
    graph = loosening.loosened(reading, loose, loosening.paired(layouts, sink), pinned=pins)
    groups = [statement.ops for statement in statements]
    held, others = alternatives.each_alone(program.schedule, graph, groups, MOST_CAUSES)
    found = []
    for index, other in others:
        name, type_, ops = statements[index]
        specs = (other.chosen[op].results[0] for op in ops if other.chosen[op] != held.chosen[op])
        commonest = collections.Counter(placement.spec for placement in specs).most_common(1)
        if commonest and held.seconds - other.seconds > LEAST_SAVING * held.seconds:
            spec = to_partition_spec(tuple(map(joined, commonest[0][0])))
            saved = held.seconds - other.seconds, round(held.bytes - other.bytes)
            found.append(Cause(name, type_, spec, *saved, other.memory.peak - held.memory.peak))
    return sorted(found, key=lambda cause: -cause.seconds)


def _arguments(reading: Reading, values: dict[str, int]) -> list[_Statement]:
    types = {name: policy.short(reading.types[value]) for name, value in values.items()}
    return [
        _Statement(
            f"the argument {folding.common_name(names)}",
            types[names[0]],
            [reading.graph.values[values[name]].producer for name in names],
        )
        for names in folding.grouped(values, lambda name: (folding.stem(name), types[name]))
    ]


def _pins(reading: Reading, ops: Sequence[int]) -> list[_Statement]:
    def described(number: int) -> tuple[str, str]:
        eqn = reading.origins[number].eqn
        assert eqn
        line = source.blame(source.frames(eqn.source_info.traceback))
        return f"the pin at {line}", policy.short(eqn.outvars[0].aval)

    return [_Statement(*described(same[0]), same) for same in folding.grouped(ops, described)]
