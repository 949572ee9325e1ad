"""Finds the arguments and pins whose shardings cost a program most."""

import collections
from collections.abc import Sequence
from typing import NamedTuple

from sharding_rules import avals
from sharding_rules.avals import to_partition_spec
from sharding_rules.cost.forecast import Forecast
from sharding_rules.diagnostics import folding, source
from sharding_rules.frontend import free_shardings
from sharding_rules.frontend.structure import Reading
from sharding_rules.ir.mesh import joined
from sharding_rules.pipeline import Program
from sharding_rules.reports.estimate import Cause
from sharding_rules.solve import alternatives, search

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
    if not program.may_move or not reading.top.outputs or reading.graph.grid.devices == 1:
        return []
    inputs = dict(enumerate(reading.top.inputs))
    loose = {i: v for i, v in inputs.items() if free_shardings.may_be_freed(reading, v)}
    pins = free_shardings.pin_ops(reading)
    statements = _arguments(reading, {names[i]: v for i, v in loose.items()}) + _pins(reading, pins)
    if not statements:
        return []
    # A result that has an argument's type is taken for its next value, as new weights are.
    sink = reading.graph.ops[reading.top.outputs[0][0]].options.operands
    tensors = {
        i: reading.graph.ops[reading.graph.values[v].producer].options.results[0]
        for i, v in loose.items()
    }
    graph = free_shardings.freed(reading, loose, free_shardings.paired(tensors, sink), pinned=pins)
    groups = [statement.ops for statement in statements]
    held, others = alternatives.each_alone(program.schedule, graph, groups, MOST_CAUSES)
    # The search may have found a schedule that differs from the program's, with all of them held.
    # But if nothing is sharded, that one has used axes which the program's own cannot.
    stated = [program.forecast.totals]
    if search.axis_sets(reading.graph):
        stated.append(Forecast(held, program.inside).totals)
    seconds = min(each.time.total for each in stated)
    size = min(each.bytes for each in stated)
    found = []
    for index, other in others:
        name, type_, ops = statements[index]
        totals = Forecast(other, program.inside).totals
        specs = (other.chosen[op].results[0] for op in ops if other.chosen[op] != held.chosen[op])
        commonest = collections.Counter(sharding.spec for sharding in specs).most_common(1)
        if commonest and seconds - totals.time.total > LEAST_SAVING * seconds:
            spec = to_partition_spec(tuple(map(joined, commonest[0][0])))
            saved = seconds - totals.time.total, round(size - totals.bytes)
            found.append(Cause(name, type_, spec, *saved, other.memory.peak - held.memory.peak))
    return sorted(found, key=lambda cause: -cause.seconds)


def _arguments(reading: Reading, values: dict[str, int]) -> list[_Statement]:
    types = {name: avals.short(reading.types[value]) for name, value in values.items()}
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
        return f"the pin at {line}", avals.short(eqn.outvars[0].aval)

    return [_Statement(*described(same[0]), same) for same in folding.grouped(ops, described)]
