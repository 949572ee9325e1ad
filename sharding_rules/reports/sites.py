"""Lists what a scheduled program costs, op by op, for reports and warnings."""

import collections
from collections.abc import Iterator, Sequence
from typing import NamedTuple

from sharding_rules import avals, registry
from sharding_rules.cost.model import Time
from sharding_rules.cost.schedule import Reshard
from sharding_rules.diagnostics import source
from sharding_rules.diagnostics.source import SourceLine
from sharding_rules.frontend.structure import Origin
from sharding_rules.ir import resharding
from sharding_rules.ir.graph import Region
from sharding_rules.ir.mesh import Grid
from sharding_rules.ir.strategy import Strategy, Transfer
from sharding_rules.pipeline import Program
from sharding_rules.private import core
from sharding_rules.tracing import pins
from sharding_rules.tracing.reshards import Why


class Site(NamedTuple):
    """One op of a program, with all that is resharded for its sake.

    Attributes:
        number: Its number in the program's graph.
        origin: Its equation, and all those round it.
        runs: How often it runs, if a loop of unknown length counts once.
        operand_reshards: The reshards that it is the first to need.
        result_reshards: The reductions of its partial results.
        transfers: The collectives of one run, less what an earlier op has fetched.
        flops: The arithmetic of one run.
        arithmetic: The seconds of one run, apart from its communication.
        offloading: The seconds of one run on the link to host memory.
        hidden: The seconds of one run's communication that arithmetic hides.
        is_timed: False in a cond's branch that is not the slowest.
        is_counted: False in one that does not receive the most.
    """

    program: Program
    number: int
    origin: Origin
    runs: int
    operand_reshards: list[Reshard]
    result_reshards: list[Reshard]
    transfers: list[Transfer]
    flops: float
    arithmetic: float
    offloading: float
    hidden: float
    is_timed: bool
    is_counted: bool

    @property
    def strategy(self) -> Strategy:
        return self.program.schedule.chosen[self.number]

    @property
    def equations(self) -> list[core.JaxprEqn]:
        """Its own and those round it, innermost first. A result has those of its producer."""
        own = self.origin.eqn
        if own is None and self.operand_reshards:
            reading = self.program.reading
            own = reading.origins[reading.graph.values[self.operand_reshards[0].value].producer].eqn
        return [eqn for eqn in (own, *self.origin.outer[::-1]) if eqn]

    @property
    def names(self) -> str:
        """Its named scopes and transforms, outermost first."""
        return "/".join(str(eqn.source_info.name_stack) for eqn in self.equations[::-1])

    @property
    def why(self) -> Why | None:
        """The reason for an op that a hook added."""
        is_own = self.origin.eqn is not None and not self.origin.is_boundary
        why = Why.within(self.names) if is_own else None
        return None if why is Why.PIN and not pins.is_pin(self.equations[0]) else why

    @property
    def bytes(self) -> float:
        """What a device receives over all its runs."""
        return self.runs * sum(transfer.bytes for transfer in self.transfers)

    @property
    def time(self) -> Time:
        """The time of all its runs, with its hidden communication."""
        waiting = self.program.schedule.model.communication(self.transfers) + self.offloading
        return Time(self.runs * self.arithmetic, self.runs * waiting)

    def line(self, callers: Sequence[SourceLine]) -> SourceLine:
        """Returns the user's line. `callers` is the stack of what lowers or explains it."""
        stack = (f for eqn in self.equations for f in source.frames(eqn.source_info.traceback))
        return source.blame([*stack, *callers])


def of(program: Program) -> Iterator[Site]:
    """Gives every op of a program and of the bodies that it leaves closed, in order."""
    graph, schedule, forecast = program.reading.graph, program.schedule, program.forecast
    before, after = (collections.defaultdict[int, list[Reshard]](list) for _ in range(2))
    for edge in schedule.reshards:
        value = graph.values[edge.value]
        is_own = graph.ops[value.producer].region is value.region
        is_reduction = is_own and any(s.kind in resharding.REDUCTIONS for s in edge.cost.steps)
        (after[value.producer] if is_reduction else before[edge.op]).append(edge)
    for number, (op, origin) in enumerate(zip(graph.ops, program.reading.origins, strict=True)):
        # A boundary's reshards are on both sides of it, and so differ in their counts.
        by_region: dict[Region, list[Reshard]] = {op.region: []}
        for edge in before.get(number, ()):
            by_region.setdefault(graph.values[edge.value].region, []).append(edge)
        for region, first in by_region.items():
            is_own = region is op.region
            last = after.get(number, []) * is_own
            moved = [[t for edge in side for t in edge.cost.transfers] for side in (first, last)]
            own = [*schedule.own_transfers[number], *_written(origin)] * is_own
            seconds = sum(edge.cost.time.arithmetic for edge in first + last)
            keys = [number] * is_own + [(edge.op, edge.operand) for edge in first + last]
            offloading = schedule.model.op(op.options, schedule.chosen[number]).offloading
            yield Site(
                program, number, origin, region.count, first, last, [*moved[0], *own, *moved[1]],
                flops=schedule.flops(number) * is_own,
                arithmetic=schedule.time(number).arithmetic * is_own + seconds,
                offloading=offloading * is_own,
                hidden=sum(forecast.hidden.get(key, 0) for key in keys) / region.count,
                is_timed=region in forecast.timed,
                is_counted=region in forecast.counted,
            )  # fmt: skip
        for body in program.inner.get(number, ()):
            assert origin.eqn
            is_taken = any(body is taken for taken in program.taken(number))
            for site in of(body):
                yield site._replace(
                    origin=site.origin._replace(
                        outer=(*origin.outer, origin.eqn, *site.origin.outer)
                    ),
                    runs=site.runs * op.region.count * program.trips(number),
                    is_timed=site.is_timed and is_taken and op.region in forecast.timed,
                    is_counted=site.is_counted and is_taken and op.region in forecast.counted,
                )


def _written(origin: Origin) -> list[Transfer]:
    """The transfer of a collective that is written out in a `shard_map`."""
    if (eqn := origin.eqn) is None or (kind := registry.facts_of(eqn.primitive).collective) is None:
        return []
    operands, results = avals.of_equation(eqn)
    names, grid = (
        eqn.params.get("axes") or eqn.params.get("axis_name"),
        Grid(operands[0].sharding.mesh.shape),
    )
    names = names if isinstance(names, tuple) else (names,)
    axes = grid.splitting(tuple(name for name in names if name in grid.sizes))
    share = resharding.step(grid, kind, axes, (), ()).share
    size = share * sum(avals.tensor_of(result).nbytes for result in results)
    return [Transfer(kind, axes, size)] if axes else []
