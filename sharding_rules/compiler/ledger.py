"""Lists what a scheduled program moves, op by op, for reports and warnings."""

import collections
from collections.abc import Iterator, Sequence
from typing import Any, NamedTuple

from sharding_rules import registry
from sharding_rules.compiler import avals, pins
from sharding_rules.compiler.moves import Why
from sharding_rules.compiler.programs import Program
from sharding_rules.compiler.structure import Origin
from sharding_rules.diagnostics import folding, policy, source
from sharding_rules.diagnostics.source import SourceLine
from sharding_rules.planning import routes
from sharding_rules.planning.layout import Grid
from sharding_rules.planning.machine import Clock
from sharding_rules.planning.plan import Transfer
from sharding_rules.scheduling.candidates import Candidate
from sharding_rules.scheduling.memory import Buffer
from sharding_rules.scheduling.schedule import Move
from sharding_rules.shim import private
from sharding_rules.shim.private import core


class Site(NamedTuple):
    """One op of a program, with all that moves for its sake.

    Attributes:
        number: Its number in the program's graph.
        origin: Its equation, and all those round it.
        operand_moves: The moves that it is the first to need.
        result_moves: The reductions of its partial results.
        transfers: The collectives of one run, less what an earlier op has fetched.
    """

    program: Program
    number: int
    origin: Origin
    operand_moves: list[Move]
    result_moves: list[Move]
    transfers: list[Transfer]

    @property
    def candidate(self) -> Candidate:
        return self.program.schedule.chosen[self.number]

    @property
    def equations(self) -> list[core.JaxprEqn]:
        """Its own and those round it, innermost first. A result has those of its producer."""
        own = self.origin.eqn
        if own is None and self.operand_moves:
            reading = self.program.reading
            own = reading.origins[reading.graph.values[self.operand_moves[0].value].producer].eqn
        return [eqn for eqn in (own, *self.origin.outer[::-1]) if eqn]

    @property
    def names(self) -> str:
        return "/".join(str(eqn.source_info.name_stack) for eqn in self.equations[::-1])

    @property
    def why(self) -> Why | None:
        """The reason for an op that a hook added."""
        is_own = self.origin.eqn is not None and not self.origin.is_port
        why = Why.within(self.names) if is_own else None
        return None if why is Why.PIN and not pins.is_pin(self.equations[0]) else why

    @property
    def bytes(self) -> float:
        """What a device receives over all its runs."""
        return self.origin.runs * sum(transfer.bytes for transfer in self.transfers)

    def waiting(self, clock: Clock) -> float:
        """The seconds that its collectives take in one run."""
        return sum(clock.collective(*transfer[:3]) for transfer in self.transfers)

    def line(self, callers: Sequence[SourceLine]) -> SourceLine:
        """The user's line. `callers` is the stack of whatever lowers or explains the program."""
        stack = (f for eqn in self.equations for f in source.frames(eqn.source_info.traceback))
        return source.blame([*stack, *callers])


def sites(program: Program, outer: Origin | None = None) -> Iterator[Site]:
    """Every op of a program and of the bodies that it leaves closed, in order."""
    graph, schedule = program.reading.graph, program.schedule
    before, after = (collections.defaultdict[int, list[Move]](list) for _ in range(2))
    for move in schedule.moves:
        producer = graph.values[move.value].producer
        is_own = graph.ops[producer].region is graph.values[move.value].region
        is_reduction = is_own and any(step.kind in routes.REDUCTIONS for step in move.route)
        (after[producer] if is_reduction else before[move.op]).append(move)
    for number, origin in enumerate(program.reading.origins):
        if outer and outer.eqn:
            count = origin.runs * outer.runs * _length(outer.eqn)
            origin = origin._replace(outer=(*outer.outer, outer.eqn, *origin.outer), runs=count)
        own = [*schedule.own_transfers[number], *_written(origin)]
        # A port's moves are on both sides of a loop's boundary, and so differ in their counts.
        for count in dict.fromkeys(
            [origin.runs, *(_count(program, origin, number, m) for m in before[number])]
        ):
            is_main = count == origin.runs
            moves = (
                [m for m in before[number] if _count(program, origin, number, m) == count],
                after[number] * is_main,
            )
            first, last = (
                [t for move in side for t in schedule.transfers_of(move)] for side in moves
            )
            yield Site(
                program,
                number,
                origin._replace(runs=count),
                *moves,
                [*first, *own * is_main, *last],
            )
        for body in program.inner.get(number, ()):
            yield from sites(body, origin)


def argument_names(program: Program) -> list[str]:
    """As JAX recorded them when it traced the program."""
    names = private.opened(program.reading.top.jaxpr).debug_info.arg_names or ()
    count = len(program.reading.top.inputs)
    return list(names) if len(set(names)) == count else [f"args[{i}]" for i in range(count)]


def largest_values(
    program: Program, names: Sequence[str], count: int = 5
) -> list[tuple[str, int, int]]:
    """What takes most memory at the peak: descriptions, how many values fit each, and their bytes.

    `names` has the name of each argument.
    """
    reading, arguments = program.reading, dict(zip(program.reading.top.inputs, names, strict=True))

    def key(buffer: Buffer) -> tuple[str, str, tuple[str, ...] | None]:
        value = reading.graph.values[buffer.value]
        eqn, aval = reading.origins[value.producer].eqn, reading.types[buffer.value]
        type_ = policy.with_placement(aval, buffer.placement) if value.shape else policy.short(aval)
        moved = "a moved copy of " * buffer.is_copy
        if buffer.value in arguments:
            return type_, f"{moved}the argument ", folding.stem(arguments[buffer.value])
        if eqn is None:
            return type_, f"{moved}a constant", None
        line = source.blame(source.frames(eqn.source_info.traceback))
        return type_, f"{moved}a value from {eqn.primitive.name} at {line}", None

    found = []
    for same in folding.grouped(program.schedule.memory.at_peak(), key):
        type_, origin, stem = key(same[0])
        name = folding.common_name([arguments[buffer.value] for buffer in same]) if stem else ""
        found.append((f"{type_}, {origin}{name}", len(same), round(sum(b.bytes for b in same))))
    return sorted(found, key=lambda entry: -entry[2])[:count]


def _length(eqn: core.JaxprEqn) -> int:
    length: Any = eqn.params["length"] if registry.facts_of(eqn.primitive).control == "scan" else 1
    return length if isinstance(length, int) else 1


def _count(program: Program, origin: Origin, number: int, move: Move) -> int:
    """How often a move for the op `number` runs."""
    graph = program.reading.graph
    is_inside = graph.values[move.value].region is not graph.ops[number].region
    return origin.runs * (_length(origin.eqn) if is_inside and origin.eqn else 1)


def _written(origin: Origin) -> list[Transfer]:
    """The transfer of a collective that is written out in a `shard_map`."""
    if (eqn := origin.eqn) is None or (kind := registry.facts_of(eqn.primitive).collective) is None:
        return []
    operands, results = avals.of_equation(eqn)
    names, grid = (
        eqn.params.get("axes") or eqn.params.get("axis_name"),
        Grid(operands[0].sharding.mesh.shape),
    )
    axes = grid.splitting(
        tuple(a for a in (names if isinstance(names, tuple) else (names,)) if a in grid.sizes)
    )
    size = routes.step(grid, kind, axes, (), ()).share * sum(
        avals.layout_of(r).nbytes for r in results
    )
    return [Transfer(kind, axes, size, None, ())] if axes else []
