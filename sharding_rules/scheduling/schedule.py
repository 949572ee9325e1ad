"""A candidate for every op, and what follows from that: the moves, the time and the memory."""

import functools
import math
from collections.abc import Hashable, Iterator, Sequence
from typing import NamedTuple

from sharding_rules.planning import placements, routes
from sharding_rules.planning.layout import Grid, Shape
from sharding_rules.planning.machine import Clock
from sharding_rules.planning.placements import Placement
from sharding_rules.planning.plan import Transfer
from sharding_rules.planning.routes import Route
from sharding_rules.scheduling.candidates import Candidate
from sharding_rules.scheduling.graph import Graph
from sharding_rules.scheduling.memory import Buffer, Lifetimes, Usage

FUSED_SHARE = 1 / 8
"""The part of its bytes that a fused op is charged for. It reads and writes none of its own."""


class Move(NamedTuple):
    """A value on its way from its producer's placement to one that some ops need.

    Attributes:
        op: The first op that needs it, as its operand `operand`.
        first: When it is made.
        last: When it is last used.
    """

    value: int
    source: Placement
    target: Placement
    route: Route
    op: int
    operand: int
    first: int
    last: int


class Schedule:
    """How a program runs. Figures are for one device and one run of the program."""

    def __init__(
        self, graph: Graph, lifetimes: Lifetimes, clock: Clock, chosen: Sequence[Candidate]
    ) -> None:
        self.graph, self.lifetimes, self.clock, self.chosen = graph, lifetimes, clock, chosen

    @property
    def is_typed(self) -> bool:
        """Whether each op runs by itself, between the shardings in its types."""
        return all(candidate.choice is None for candidate in self.chosen)

    def placement(self, value: int) -> Placement:
        """How a value lies when its producer has made it."""
        held = self.graph.values[value]
        return self.chosen[held.producer].results[held.index]

    @functools.cached_property
    def moves(self) -> list[Move]:
        """In program order. One move serves all the ops that need a value in one placement."""
        found: dict[Hashable, Move] = {}
        for number, (op, candidate) in enumerate(zip(self.graph.ops, self.chosen, strict=True)):
            for index, (use, target) in enumerate(
                zip(op.operands, candidate.operands, strict=True)
            ):
                if use and (source := self.placement(use.value)) != target:
                    key = (use.value, target) if use.is_shared else (number, index)
                    if earlier := found.get(key):
                        first, last = min(earlier.first, use.first), max(earlier.last, use.last)
                        found[key] = earlier._replace(first=first, last=last)
                    else:
                        shape = self.graph.values[use.value].shape
                        route = placements.route(self.graph.grid, shape, source, target)
                        found[key] = Move(
                            use.value, source, target, route, number, index, use.first, use.last
                        )
        return list(found.values())

    def transfers_of(self, move: Move) -> list[Transfer]:
        value = self.graph.values[move.value]
        return transfers(move.route, math.prod(value.shape) * value.itemsize)

    @functools.cached_property
    def own_transfers(self) -> list[list[Transfer]]:
        """Those inside each op, less what an earlier op has fetched: XLA does that only once."""
        found, fetched = [], set()
        for op, candidate in zip(self.graph.ops, self.chosen, strict=True):
            found.append(own := list[Transfer]())
            for transfer in candidate.plan.transfers if candidate.plan else ():
                use = None if transfer.operand is None else op.operands[transfer.operand]
                key = use and (use.value, transfer._replace(operand=0))
                if key is None or key not in fetched:
                    own.append(transfer)
                    fetched.add(key)
        return found

    def _all_transfers(self) -> Iterator[tuple[float, Transfer]]:
        """Each with how often it runs."""
        for op, own in zip(self.graph.ops, self.own_transfers, strict=True):
            yield from ((op.region.runs, transfer) for transfer in own)
        for move in self.moves:
            runs = self.graph.values[move.value].region.runs
            yield from ((runs, transfer) for transfer in self.transfers_of(move))

    @functools.cached_property
    def bytes(self) -> float:
        return sum(runs * transfer.bytes for runs, transfer in self._all_transfers())

    @functools.cached_property
    def communication(self) -> float:
        """In seconds. None of it is taken to overlap with arithmetic."""
        return sum(runs * self.clock.collective(*t[:3]) for runs, t in self._all_transfers())

    def work(self, number: int) -> tuple[float, float]:
        """The arithmetic of one run of an op, and the bytes that it is charged for touching."""
        if self.lifetimes.is_generated[number]:
            return 0, 0
        share = FUSED_SHARE if self.lifetimes.is_fused[number] else 1
        return self.chosen[number].flops, self.chosen[number].touched * share

    @functools.cached_property
    def arithmetic(self) -> float:
        """In seconds, memory traffic included."""
        ops = enumerate(self.graph.ops)
        return sum(op.region.runs * self.clock.work(*self.work(number)) for number, op in ops)

    @property
    def seconds(self) -> float:
        return self.arithmetic + self.communication

    @functools.cached_property
    def memory(self) -> Usage:
        return Usage.of(self._buffers(), len(self.graph.ops))

    def _buffers(self) -> Iterator[Buffer]:
        graph, grid = self.graph, self.graph.grid
        for number, value in enumerate(graph.values):
            if self.lifetimes.takes_memory(number):
                placement = self.placement(number)
                size = block_bytes(grid, value.shape, value.itemsize, placement)
                yield Buffer(number, placement, size, value.born, self.lifetimes.ends[number])
        for move in self.moves:
            value = graph.values[move.value]
            size = copy_bytes(grid, value.shape, value.itemsize, move.source, move.target)
            yield Buffer(move.value, move.target, size, move.first, move.last, is_copy=True)
        for number, (op, candidate) in enumerate(zip(graph.ops, self.chosen, strict=True)):
            if (plan := candidate.plan) and plan.traffic:  # a typed op holds what it has moved
                for index in plan.moved_operands:
                    if use := op.operands[index]:
                        size = plan.problem.operands[index].layout.nbytes
                        size /= plan.problem.grid.shards(plan.operands[index])
                        placement = Placement.of(grid, plan.operands[index])
                        yield Buffer(use.value, placement, size, number, number, is_copy=True)


def transfers(route: Route, nbytes: float) -> list[Transfer]:
    """The collectives of a route, for an array of so many bytes."""
    return [Transfer(s.kind, s.axes, s.share * nbytes, None, None) for s in route if s.share]


def copied_share(route: Route) -> float:
    """The part of its new block that a move is charged for writing.

    A slice takes next to no time, and XLA fuses a halo into the op that reads it.
    """
    if all(step.kind == routes.SLICE for step in route):
        return 0
    return FUSED_SHARE if _is_halo(route) else 1


def _is_halo(route: Route) -> bool:
    """Whether a move leaves each block in place, and only changes the rows at its ends."""
    return all(step.rows and step.rows[1].is_aligned for step in route)


def copy_bytes(
    grid: Grid, shape: Shape, itemsize: float, source: Placement, target: Placement
) -> float:
    """The memory that a move adds for as long as its result is needed.

    Even a slice may be held: XLA takes one out of a loop, and copies one for a dot. But a block
    with a halo stands in for the block, as it does where a kernel fetches the halo.
    """
    size = block_bytes(grid, shape, itemsize, target)
    if _is_halo(placements.route(grid, shape, source, target)):
        return max(size - block_bytes(grid, shape, itemsize, source), 0)
    return size


def block_bytes(grid: Grid, shape: Shape, itemsize: float, placement: Placement) -> float:
    return math.prod(placement.block(grid, shape)) * itemsize
