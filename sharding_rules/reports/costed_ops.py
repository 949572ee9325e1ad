"""Lists what a scheduled program costs, op by op, for reports and warnings."""

import collections
from collections.abc import Iterator, Sequence
from typing import NamedTuple

from sharding_rules.cost.model import Seconds, Time
from sharding_rules.cost.table import Reshard
from sharding_rules.diagnostics import source
from sharding_rules.diagnostics.source import SourceLine
from sharding_rules.frontend.structure import Origin
from sharding_rules.ir import resharding
from sharding_rules.ir.graph import Region
from sharding_rules.ir.strategy import Strategy, Transfer
from sharding_rules.pipeline import Program
from sharding_rules.private import core
from sharding_rules.tracing import pins
from sharding_rules.tracing.reshards import Why


class CostedOp(NamedTuple):
    """One op of a program, with all that is resharded for its sake.

    Attributes:
        number: Its number in the program's graph.
        origin: Its equation, and all those round it.
        runs: How often it runs, if a loop of unknown length counts once.
        operand_reshards: The reshards that it is the first to need.
        result_reshards: The reductions of its partial results.
        transfers: The collectives of one run, less what an earlier op has fetched.
        flops: The arithmetic of one run.
        seconds: The time of one run, with its hidden communication.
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
    seconds: Seconds
    hidden: float
    is_timed: bool
    is_counted: bool

    @property
    def strategy(self) -> Strategy:
        return self.program.schedule.chosen[self.number]

    @property
    def equations(self) -> list[core.JaxprEqn]:
        """Its own and those round it, innermost first.

        A result has those of its producer, and so has a row that a scan saves.
        """
        reading = self.program.reading
        own = self.origin
        if self.operand_reshards and (own.eqn is None or reading.stacks_rows(self.number)):
            value = self.operand_reshards[0].value
            made = reading.origins[reading.graph.values[value].producer]
            if own.eqn or made.is_boundary:
                made = reading.origins[reading.maker(value)]
            closed = own.outer[: len(own.outer) - len(reading.origins[self.number].outer)]
            own = made._replace(outer=(*closed, *made.outer)) if made.eqn else own
        return [eqn for eqn in (own.eqn, *own.outer[::-1]) if eqn]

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
    def repeated_share(self) -> float:
        """The part of its arithmetic that it would be spared if no two devices did the same."""
        variant = self.strategy.variant
        return 1 - self.strategy.shards / variant.grid.devices if variant else 0

    @property
    def bytes(self) -> float:
        """What a device receives over all its runs."""
        return self.runs * sum(transfer.bytes for transfer in self.transfers)

    @property
    def time(self) -> Time:
        """The time of all its runs, with its hidden communication."""
        return Time(*(self.runs * seconds for seconds in self.seconds.time))

    @property
    def exposed_time(self) -> Time:
        """The same without that."""
        return Time(self.time.arithmetic, self.time.communication - self.runs * self.hidden)

    def only(self, collective: str) -> "CostedOp":
        """Returns it with just one kind of collective, and no other cost."""
        transfers = [each for each in self.transfers if each.collective == collective]
        waiting = self.program.schedule.model.communication(transfers)
        return self._replace(transfers=transfers, seconds=Seconds(collectives=waiting))

    def line(self, callers: Sequence[SourceLine]) -> SourceLine:
        """Returns the user's line. `callers` is the stack of what lowers or explains it."""
        return source.blame([*self.stack, *callers])

    @property
    def stack(self) -> list[SourceLine]:
        """The lines that lead to it within the program, innermost first."""
        return [f for eqn in self.equations for f in source.frames(eqn.source_info.traceback)]


def of(program: Program, only_moving: bool = False) -> Iterator[CostedOp]:
    """Gives the ops of a program and of the bodies that it leaves closed, in order.

    With `only_moving`, it leaves out those that have no collective.
    """
    graph = program.reading.graph
    rows = program.schedule.table.rows
    before, after = _reshards_by_op(program)
    for number, op in enumerate(graph.ops):
        # A boundary's reshards are on both sides of it, and so differ in their counts.
        by_region: dict[Region, list[int]] = {op.region: []}
        for index in before.get(number, ()):
            by_region.setdefault(rows[index].region, []).append(index)
        for region, first in by_region.items():
            own = [number, *after.get(number, ())] if region is op.region else []
            if not only_moving or any(rows[index].transfers for index in first + own):
                yield _summed(program, number, region, first, own)
        for body in program.inner.get(number, ()):
            yield from _within(program, number, body, only_moving)


def _reshards_by_op(program: Program) -> tuple[dict[int, list[int]], dict[int, list[int]]]:
    """For each op, the rows of the reshards before it, and those of its results' reductions."""
    graph = program.reading.graph
    before = collections.defaultdict(list)
    after = collections.defaultdict(list)
    for index, row in enumerate(program.schedule.table.rows):
        if not row.reshard:
            continue
        producer = graph.values[row.reshard.value].producer
        reduces = any(step.kind in resharding.REDUCTIONS for step in row.reshard.cost.steps)
        if reduces and graph.ops[producer].region is row.region:
            after[producer].append(index)
        else:
            before[row.op].append(index)
    return before, after


def _summed(
    program: Program, number: int, region: Region, first: list[int], own: list[int]
) -> CostedOp:
    """Adds up some rows of the table: those of an op's operands, and then its `own`."""
    table = program.schedule.table.rows
    forecast = program.forecast
    rows = [table[index] for index in first + own]
    return CostedOp(
        program,
        number,
        program.reading.origins[number],
        runs=region.count,
        operand_reshards=[row.reshard for row in rows[: len(first)] if row.reshard],
        result_reshards=[row.reshard for row in rows[len(first) :] if row.reshard],
        transfers=[transfer for row in rows for transfer in row.transfers],
        flops=sum(row.flops for row in rows),
        seconds=Seconds(*map(sum, zip(*(row.seconds for row in rows), strict=True))),
        hidden=sum(forecast.hidden.get(index, 0) for index in first + own) / region.count,
        is_timed=region in forecast.timed,
        is_counted=region in forecast.counted,
    )


def _within(program: Program, number: int, body: Program, only_moving: bool) -> Iterator[CostedOp]:
    """The costed ops of one body of the closed op `number`, as seen from outside it."""
    origin = program.reading.origins[number]
    region = program.reading.graph.ops[number].region
    assert origin.eqn
    is_taken = any(body is taken for taken in program.taken(number))
    for costed in of(body, only_moving):
        yield costed._replace(
            origin=costed.origin._replace(outer=(*origin.outer, origin.eqn, *costed.origin.outer)),
            runs=costed.runs * region.count * program.trips(number),
            is_timed=costed.is_timed and is_taken and region in program.forecast.timed,
            is_counted=costed.is_counted and is_taken and region in program.forecast.counted,
        )
