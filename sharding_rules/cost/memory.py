"""Which values take memory on a device, and for how long."""

import bisect
import functools
import math
from typing import Literal, NamedTuple

import numpy as np

from sharding_rules.cost.model import FUSED_SHARE, GENERATED_SHARE, weights
from sharding_rules.cost.overlap import Slack
from sharding_rules.ir.graph import Graph, Op, Use
from sharding_rules.ir.options import Role
from sharding_rules.ir.sharding import Sharding

_IN_FULL = weights()
_FUSED = weights(touching=FUSED_SHARE)
_GENERATED = weights(computing=GENERATED_SHARE, touching=GENERATED_SHARE)


class Lifetimes:
    """What XLA is expected to fuse and to keep in memory, whatever the shardings.

    Attributes:
        shares: For each op, the part of each term of its cost that it is charged for.
        held: The values that take device memory of their own.
        offloaded: Those that take host memory.
        ends: For each value, the last time that it is needed.
        done: For each fused op, when it has read its operands for the last time.
    """

    def __init__(self, graph: Graph) -> None:
        self._graph = graph
        consumers: list[list[int]] = [[] for _ in graph.values]
        for number, op in enumerate(graph.ops):
            for use in filter(None, op.operands):
                consumers[use.value].append(number)
        is_fused = [False] * len(graph.ops)
        self.done = [0] * len(graph.ops)
        self.ends = ends = [value.lasts for value in graph.values]
        for number, op in reversed(list(enumerate(graph.ops))):
            is_light = op.options.role is Role.LIGHT and len(op.results) == 1
            is_fused[number] = is_light and _fuses(graph, number, consumers[op.results[0]])
            # A fused op reads its operands when its consumers run.
            done = self.done[number] = ends[op.results[0]] if is_fused[number] else 0
            for use in filter(None, op.operands):
                ends[use.value] = max(ends[use.value], use.last, done)
        # A generated op is fused and made of scalars alone, as a fill or a mask is.
        is_generated: list[bool] = []
        for op, fused in zip(graph.ops, is_fused, strict=True):
            arrays = (graph.values[use.value] for use in op.operands if use)
            is_generated.append(
                fused and all(not x.shape or is_generated[x.producer] for x in arrays)
            )
        self.shares = [
            _GENERATED if generated else _FUSED if fused else _IN_FULL
            for fused, generated in zip(is_fused, is_generated, strict=True)
        ]
        own = [n for n, v in enumerate(graph.values) if v.holds_memory and not is_fused[v.producer]]
        copies = {copy.value for op in graph.ops if (copy := _second_copy(graph, op, is_fused))}
        own = sorted({*own, *copies})
        self.held = [number for number in own if not graph.values[number].is_on_host]
        self.offloaded = [number for number in own if graph.values[number].is_on_host]

    @functools.cached_property
    def slack(self) -> Slack:
        """Which values no heavy op waits for."""
        return Slack(self._graph)

    def prefetched_from(self, value: int, needed: int) -> int:
        """Returns when a value's gather starts, if the product before its use is to hide it."""
        earlier = bisect.bisect_left(self._products, needed)
        if not earlier or not self.slack.is_early[value]:
            return needed
        product = self._products[earlier - 1]
        is_beside = self._graph.ops[product].region is self._graph.values[value].region
        return product if is_beside else needed

    @functools.cached_property
    def _products(self) -> list[int]:
        return [number for number, op in enumerate(self._graph.ops) if op.options.work.is_product]


def _fuses(graph: Graph, number: int, consumers: list[int]) -> bool:
    """XLA fuses a light op into its one consumer, or into all if its operands are smaller."""
    options = graph.ops[number].options
    # A reshape on the way into a loop, or out of the program, is no copy either.
    if options.work.is_view and any(graph.ops[c].options.role is Role.BOUNDARY for c in consumers):
        return True
    if not all(graph.ops[c].options.role in (Role.LIGHT, Role.REDUCING) for c in consumers):
        return False
    is_single = len(set(consumers)) == 1
    return is_single or sum(x.nbytes for x in options.operands) <= options.results[0].nbytes


def _second_copy(graph: Graph, carry: Op, is_fused: list[bool]) -> Use | None:
    """The next value of a loop's carry, if XLA cannot write it over the last one.

    That is so if the op that makes it, with those that are fused into it, reads the last one at
    other places than it writes, as a stencil or a dot does.
    """
    if not carry.trips or not (following := carry.operands[-1]) or len(carry.operands) < 2:
        return None
    made = graph.values[following.value]
    if graph.ops[made.producer].options.role is Role.BOUNDARY:
        return None
    seen = set()
    pending = [(made.producer, False)]
    while pending:
        number, is_moved = pending.pop()
        op = graph.ops[number]
        is_moved |= op.options.work.is_contraction or op.options.results[0].shape != made.shape
        for use in filter(None, op.operands):
            if use.value in carry.results and is_moved:
                return following
            source = graph.values[use.value].producer
            if is_fused[source] and (source, is_moved) not in seen:
                seen.add((source, is_moved))
                pending.append((source, is_moved))
    return None


class Buffer(NamedTuple):
    """Some bytes on a device, and when they are taken.

    Attributes:
        kind: Whether they hold a value, a resharded copy of it, or the scratch of its producer.
    """

    value: int
    sharding: Sharding
    bytes: float
    first: int
    last: int
    kind: Literal["value", "copy", "scratch"] = "value"


class Usage:
    """One device's memory over a run of the program.

    Args:
        graph: The program.
        buffers: What it holds.
        fragmentation: The part by which temporary buffers take more than their size.

    Attributes:
        timeline: The bytes in use at each op. A repeat of a shared call has its region's most.
        peak: The largest of those.
        peak_times: When that is: one time, and for a repeat of a call also the time within it.
    """

    def __init__(self, graph: Graph, buffers: list[Buffer], fragmentation: float = 0) -> None:
        self.buffers = buffers
        length = len(graph.ops) + 2
        sizes, firsts, lasts = np.reshape([buffer[2:5] for buffer in buffers], (-1, 3)).T
        sizes = sizes * (1 + fragmentation * (lasts < len(graph.ops) - 1))
        changes = np.bincount(firsts.astype(int), sizes, length)
        changes -= np.bincount(lasts.astype(int) + 1, sizes, length)
        self.timeline = timeline = np.cumsum(changes, dtype=float)[:-1]
        for time, region in graph.repeats.items():
            timeline[time] += timeline[region.start : region.end].max() - timeline[region.start - 1]
        self.peak = math.ceil(timeline.max())
        self._starts = [0]
        self.peak_times = [int(timeline.argmax())]
        while inner := graph.repeats.get(self.peak_times[-1]):
            self._starts.append(inner.start)
            self.peak_times.append(inner.start + int(timeline[inner.start : inner.end].argmax()))

    def at_peak(self) -> list[Buffer]:
        """Returns the buffers that are in use at the peak."""
        return [
            buffer
            for start, time in zip(self._starts, self.peak_times, strict=True)
            for buffer in self.buffers
            if start <= buffer.first <= time <= buffer.last
        ]
