"""Lets the solver choose what a program states: the shardings of its arguments and its pins."""

import copy
import dataclasses
import functools
from collections.abc import Hashable, Iterable, Mapping, Sequence

from sharding_rules.frontend import op_options
from sharding_rules.frontend.structure import Reading
from sharding_rules.ir.graph import Graph
from sharding_rules.tracing import pins


def paired(arguments: Mapping[int, Hashable], results: Sequence[Hashable]) -> dict[int, int]:
    """For each argument in turn, the first result left that has the same key, if there is one."""
    left: dict[Hashable, list[int]] = {}
    for index, key in reversed(list(enumerate(results))):
        left.setdefault(key, []).append(index)
    return {index: left[key].pop() for index, key in arguments.items() if left.get(key)}


def may_be_freed(reading: Reading, value: int) -> bool:
    aval = reading.types[value]
    return op_options.is_placeable(aval, reading.mesh) and aval.ndim > 0


def pin_ops(reading: Reading) -> list[int]:
    """The ops that pin a value which could be sharded otherwise."""
    marks = (number for number, eqn in reading.equations() if pins.is_pin(eqn))
    return [n for n in marks if may_be_freed(reading, reading.graph.ops[n].results[0])]


def freed(
    reading: Reading,
    arguments: Iterable[int],
    pairs: Mapping[int, int],
    results: Iterable[int] = (),
    pinned: Iterable[int] = (),
) -> Graph:
    """The program's graph, in which these may have any sharding that a type can state.

    Args:
        reading: The program. Its ops keep their numbers.
        arguments: The indices of some arguments.
        pairs: For some arguments, the index of a result that must be sharded as they are.
        results: The indices of some other results.
        pinned: Some of its `pin_ops`.
    """
    graph = copy.copy(reading.graph)
    graph.ops = list(graph.ops)
    graph.values = list(graph.values)
    if not reading.top.outputs:
        return graph
    end = reading.top.outputs[0][0]
    sink = graph.ops[end] = dataclasses.replace(
        graph.ops[end], operands=list(graph.ops[end].operands)
    )

    free = functools.cache(functools.partial(op_options.of_statement, reading.mesh, graph.grid))

    for index in arguments:
        value = reading.top.inputs[index]
        uses = []
        if index in pairs:  # the argument's op takes the result, as that of a loop's carry does
            use = sink.operands[pairs[index]]
            sink.operands[pairs[index]] = None
            uses = [use] if use and use.value != value else []
        number = graph.values[value].producer
        choices = free(reading.types[value], bool(uses))
        graph.ops[number] = dataclasses.replace(
            graph.ops[number], options=choices, operands=[*uses]
        )
    for index in results:
        use = sink.operands[index]
        if use and may_be_freed(reading, use.value):
            sink.operands[index] = None
            boundary = graph.add(free(reading.types[use.value], True), [use.value], graph.top)
            graph.values[boundary.results[0]].holds_memory = False
    for number in pinned:
        op = graph.ops[number]
        graph.ops[number] = dataclasses.replace(
            op, options=free(reading.types[op.results[0]], True)
        )
    return graph
