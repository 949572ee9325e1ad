"""Which values take memory on a device, and for how long."""

import math
from collections.abc import Iterable
from typing import NamedTuple

import numpy as np

from sharding_rules.planning.placements import Placement
from sharding_rules.scheduling.candidates import Role
from sharding_rules.scheduling.graph import Graph


class Lifetimes:
    """What XLA is expected to keep in memory, whatever the placements.

    Attributes:
        is_fused: For each op, whether it is computed inside its consumers and never written out.
        is_generated: For each op, whether it is fused and made of scalars alone, as a fill or a
            mask is. Its consumers then compute just the part that they read.
        ends: For each value, the last time that it is needed.
    """

    def __init__(self, graph: Graph) -> None:
        self._graph = graph
        consumers: list[list[int]] = [[] for _ in graph.values]
        for number, op in enumerate(graph.ops):
            for use in filter(None, op.operands):
                consumers[use.value].append(number)
        self.is_fused = [False] * len(graph.ops)
        self.ends = [value.lasts for value in graph.values]
        for number, op in reversed(list(enumerate(graph.ops))):
            self.is_fused[number] = self._fuses(number, [consumers[v] for v in op.results])
            # A fused op reads its operands when its consumers run.
            done = max(self.ends[v] for v in op.results) if self.is_fused[number] else 0
            for use in filter(None, op.operands):
                self.ends[use.value] = max(self.ends[use.value], use.last, done)
        self.is_generated: list[bool] = []
        for op, is_fused in zip(graph.ops, self.is_fused, strict=True):
            arrays = (graph.values[use.value] for use in op.operands if use)
            self.is_generated.append(
                is_fused and all(not x.shape or self.is_generated[x.producer] for x in arrays)
            )

    def takes_memory(self, value: int) -> bool:
        held = self._graph.values[value]
        return held.holds_memory and not self.is_fused[held.producer]

    def _fuses(self, number: int, consumers: list[list[int]]) -> bool:
        """XLA fuses a light op into its one consumer, or into all if its operands are smaller."""
        ops, options = self._graph.ops, self._graph.ops[number].options
        if options.role is not Role.LIGHT or len(consumers) != 1:
            return False
        if not all(ops[c].options.role in (Role.LIGHT, Role.REDUCING) for c in consumers[0]):
            return False
        read = sum(layout.nbytes for layout in options.operands)
        return len(set(consumers[0])) == 1 or read <= options.results[0].nbytes


class Buffer(NamedTuple):
    """A value, or a moved copy of one, with its bytes on a device and when it takes them."""

    value: int
    placement: Placement
    bytes: float
    first: int
    last: int
    is_copy: bool = False


class Usage(NamedTuple):
    """One device's memory over a run of the program.

    Attributes:
        timeline: The bytes in use at each op.
        buffers: What takes them.
    """

    timeline: np.ndarray
    buffers: list[Buffer]

    @classmethod
    def of(cls, buffers: Iterable[Buffer], length: int) -> "Usage":
        buffers, changes = list(buffers), np.zeros(length + 2)
        for _, _, size, first, last, _ in buffers:
            changes[first] += size
            changes[last + 1] -= size
        return cls(np.cumsum(changes)[: length + 1], buffers)

    @property
    def peak(self) -> int:
        return math.ceil(self.timeline.max())

    @property
    def peak_time(self) -> int:
        return int(self.timeline.argmax())

    def at_peak(self) -> list[Buffer]:
        time = self.peak_time
        return [buffer for buffer in self.buffers if buffer.first <= time <= buffer.last]
