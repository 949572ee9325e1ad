"""Reads a whole program as a graph, from its arguments to its results."""

from collections.abc import Hashable, Sequence

from sharding_rules import private
from sharding_rules.frontend import free_shardings
from sharding_rules.frontend.builder import Ref, Scope
from sharding_rules.frontend.equations import EquationReader
from sharding_rules.frontend.options_cache import OptionsCache
from sharding_rules.frontend.structure import Reading
from sharding_rules.ir.graph import Graph, Value
from sharding_rules.private import Aval, ClosedJaxpr


def read(
    jaxpr: ClosedJaxpr,
    options: OptionsCache,
    results: Sequence[Aval],
    donated: Sequence[bool] = (),
    out_shardings: Sequence[object] = (),
) -> Reading:
    """Returns the graph of a program.

    Args:
        jaxpr: The program in normal form, with or without its constants.
        options: Gives its ops their options.
        results: The types that its results must have.
        donated: For each argument, whether a result may reuse its memory.
        out_shardings: Those that jit was given. They count here if they are on another mesh.
    """
    reader = EquationReader(jaxpr, options)
    body = private.opened(jaxpr)
    scope = Scope(reader.out.top, reader.graph.top)
    inputs = [reader.source(var.aval, scope) for var in body.invars]
    outputs = reader.body(scope, inputs)

    types = list(results)
    for index, atom in enumerate(body.outvars):
        # Only XLA knows how a library call's result is sharded, so it is left to reshard one.
        if reader.any_unplaced([outputs[index]]):
            types[index] = atom.aval
    for index, target in enumerate(out_shardings):
        moved = reader.to_other_mesh(outputs[index], target, None, scope)
        if moved is not None:
            outputs[index] = moved
            types[index] = reader.out.types[moved]
    sink = reader.sink(outputs, types, None, scope)
    scope.body.outputs = [(sink, slot) for slot in range(len(outputs))]

    for value in inputs:
        reader.graph.values[value].born = 0
        reader.graph.values[value].lasts = reader.graph.now
    reader.out.unpaired = _donate(reader.graph, inputs, outputs, donated)
    reader.out.donated = [index for index, is_donated in enumerate(donated) if is_donated]
    return reader.out


def _donate(
    graph: Graph, inputs: Sequence[int], outputs: Sequence[Ref], donated: Sequence[bool]
) -> list[int]:
    """Lets results reuse the memory of donated arguments. Returns the indices of those left."""
    returned = dict.fromkeys(ref for ref in outputs if isinstance(ref, int))
    spare = {
        index: _storage(graph.values[value])
        for index, (value, is_donated) in enumerate(zip(inputs, donated, strict=False))
        if is_donated and value not in returned
    }
    made = [graph.values[value] for value in returned if value >= len(inputs)]
    pairs = free_shardings.paired(spare, list(map(_storage, made)))
    for result in pairs.values():
        made[result].holds_memory = False
    return [index for index in spare if index not in pairs]


def _storage(value: Value) -> Hashable:
    return value.shape, value.itemsize, value.is_on_host
