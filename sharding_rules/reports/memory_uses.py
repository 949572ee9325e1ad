"""Says what a program's memory is for, at each of its ops."""

import collections
from collections.abc import Hashable

import numpy as np

from sharding_rules.cost.memory import Buffer, Usage
from sharding_rules.ir.graph import Graph
from sharding_rules.pipeline import Program

USES = "weights", "state", "saved values", "scratch"
"""The arguments that layers multiply by; the others, such as moments and data; the values that
a backward pass reads from the forward one; and the rest."""


def of(program: Program) -> dict[str, np.ndarray]:
    """Returns, for each of `USES`, its bytes at each op. They add up to the program's."""
    graph = program.schedule.graph
    found = {}
    for use, buffers in by_use(program).items():
        found[use] = Usage(graph, buffers, program.schedule.model.machine.fragmentation).timeline
    found["scratch"] = np.maximum(program.memory.timeline - sum(found.values()), 0)
    return found


def by_use(program: Program) -> dict[str, list[Buffer]]:
    """Returns the buffers of each of `USES` but the last."""
    reading = program.reading
    arguments = set(reading.top.inputs)
    weights = _multiplied(program.schedule.graph, arguments)
    is_backward = [_is_backward(program, number) for number in range(len(reading.origins))]
    found: dict[str, list[Buffer]] = {use: [] for use in USES[:-1]}
    for buffer in program.memory.buffers:
        if buffer.kind != "value":
            continue
        if buffer.value in arguments:
            found["weights" if buffer.value in weights else "state"].append(buffer)
        # What a loop reads is held until the op after it.
        elif any(is_backward[buffer.last - 1 : buffer.last + 1]):
            if not is_backward[reading.maker(buffer.value)]:
                found["saved values"].append(buffer)
    return found


def _is_backward(program: Program, number: int) -> bool:
    origin = program.reading.origins[number]
    stacks = (str(eqn.source_info.name_stack) for eqn in (origin.eqn, *origin.outer) if eqn)
    return any("transpose(" in names or "rematted_computation" in names for names in stacks)


def _multiplied(graph: Graph, arguments: set[int]) -> set[int]:
    """The arguments that reach the rhs of a dot or a conv, by ops that read no other array.

    That is where layers have their weights, and the first such product counts.
    """
    sources: dict[int, int] = {value: value for value in arguments}
    sides: dict[Hashable, list[int]] = collections.defaultdict(list)
    for op in graph.ops:
        arrays = [use.value for use in op.operands if use and graph.values[use.value].shape]
        if op.options.work.is_contraction:
            for side, value in enumerate(arrays[:2]):
                sides[sources.get(value)].append(side)
        elif len(arrays) == 1 and arrays[0] in sources:
            sources.update(dict.fromkeys(op.results, sources[arrays[0]]))
    return {value for value in arguments if sides[value][:1] == [1]}
