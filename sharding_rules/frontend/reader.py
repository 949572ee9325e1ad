"""Reads a whole program as a graph, from its arguments to its results."""

from collections.abc import Mapping, Sequence

from jax.sharding import AbstractMesh

from sharding_rules import private
from sharding_rules.frontend import (
    free_shardings,
)
from sharding_rules.frontend.builder import Scope
from sharding_rules.frontend.spreader import SpreadingReader
from sharding_rules.frontend.structure import Reading
from sharding_rules.private import Aval, ClosedJaxpr


def read(
    jaxpr: ClosedJaxpr,
    mesh: AbstractMesh,
    results: Sequence[Aval] | None = None,
    donated: Sequence[bool] = (),
    may_move: bool = False,
    decompose: bool = False,
    out_shardings: Sequence[object] = (),
    spread: bool = False,
    blocks: Mapping[int, int] = {},
    is_final: bool = True,
) -> Reading:
    """Returns the graph of a program on `mesh`.

    Args:
        jaxpr: The program, with or without its constants.
        mesh: The mesh whose Explicit axes are scheduled.
        results: The types that its results must have, if not their own.
        donated: For each argument, whether a result may reuse its memory.
        may_move: Whether the solver may shard values otherwise than their types say.
        decompose: Whether to read an op as the simpler ones that its entry says it is made of.
        out_shardings: Those that jit was given. They count here if they are on another mesh.
        spread: Whether to read an op that needs a dim whole as ops on its shards, where it can be.
        blocks: For each loop to nest, by the id of its body, the most trips in a block.
        is_final: False if the program will be traced again with other shardings.
    """
    reader = SpreadingReader(mesh, jaxpr, may_move, decompose, spread, blocks, is_final)
    body = private.opened(jaxpr)
    graph, scope = reader.graph, Scope(reader.out.top, reader.graph.top)
    inputs = [reader.source(var.aval, scope) for var in body.invars]
    outputs = reader.body(scope, inputs)
    # Only XLA knows how a library call's result is sharded, so it is left to reshard one.
    results = [
        atom.aval if not results or reader.any_unplaced([ref]) else results[index]
        for index, (atom, ref) in enumerate(zip(body.outvars, outputs, strict=True))
    ]
    for index, target in enumerate(out_shardings):
        if (moved := reader.to_other_mesh(outputs[index], target, None, scope)) is not None:
            outputs[index], results[index] = moved, reader.out.types[moved]
    sink = reader.sink(outputs, results, None, scope)
    scope.body.outputs = [(sink, slot) for slot in range(len(outputs))]

    given = dict.fromkeys(ref for ref in outputs if isinstance(ref, int))
    spare = {
        index: (
            graph.values[value].shape,
            graph.values[value].itemsize,
            graph.values[value].is_on_host,
        )
        for index, (value, is_donated) in enumerate(zip(inputs, donated, strict=False))
        if is_donated and value not in given
    }
    for value in inputs:
        graph.values[value].born, graph.values[value].lasts = 0, graph.now
    made = [graph.values[r] for r in given if r >= len(inputs)]
    pairs = free_shardings.paired(spare, [(v.shape, v.itemsize, v.is_on_host) for v in made])
    for result in pairs.values():
        made[result].holds_memory = False
    reader.out.unpaired = [index for index in spare if index not in pairs]
    return reader.out
