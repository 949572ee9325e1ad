"""The one cost model. The solver minimises the sum of these times, and a report prints them."""

import functools
import math
from collections.abc import Iterable
from typing import NamedTuple

from sharding_rules.cost.links import Network
from sharding_rules.cost.machine import Machine
from sharding_rules.ir import resharding
from sharding_rules.ir.mesh import Grid, Shape
from sharding_rules.ir.options import Options, Role
from sharding_rules.ir.resharding import Steps
from sharding_rules.ir.sharding import Sharding, steps_between
from sharding_rules.ir.strategy import Strategy, Transfer, transfers

FUSED_SHARE = 1 / 8
"""The part of its bytes that a fused op is charged for. It reads and writes none of its own, but
at no cost the solver would let every device repeat it. A fusion of eight ops counts once."""

GENERATED_SHARE = FUSED_SHARE / 16
"""The part of its work that a fill or a mask is charged for. Its consumers compute just what they
read, so it should follow them: it must cost something, and less than any of them."""

KERNEL_SHARE = 0.7
"""The part of a dot's speed that a fused kernel reaches, since it does more than multiply. It was
set from the published runs on long sequences, in which attention takes much of the step."""

UNALIGNED_PASSES = 4
"""How many times a device goes over its block for a span that is not aligned: each shard reads
at offsets of its own, which XLA cannot fuse. It fills a block, and reads, selects and writes."""


class Time(NamedTuple):
    """Seconds on one device. Memory traffic counts as arithmetic."""

    arithmetic: float = 0
    communication: float = 0

    @property
    def total(self) -> float:
        return self.arithmetic + self.communication


class OpCost(NamedTuple):
    """What one run of a strategy takes on one device, before any fusion.

    Attributes:
        flops: Its arithmetic, with at least one operation for each element.
        computing: The seconds of that.
        touching: The seconds for which it reads and writes memory.
        communication: The seconds of its own collectives.
        offloading: The seconds on the link to host memory.
    """

    flops: float
    computing: float
    touching: float
    communication: float
    offloading: float


class ReshardCost(NamedTuple):
    """What one run of a reshard takes on one device.

    Attributes:
        held: The bytes that it adds for as long as its result is needed.
    """

    steps: Steps
    transfers: list[Transfer]
    time: Time
    held: float


class CostModel:
    """Gives the seconds that ops and reshards take on a machine, under one mesh.

    Args:
        machine: The hardware.
        network: Its links along the mesh's axes.
    """

    def __init__(self, machine: Machine, network: Network) -> None:
        self.machine, self._collective = machine, functools.cache(network.seconds)
        self._bandwidth = machine.memory_bandwidth * machine.memory_efficiency
        self._rate = functools.cache(machine.rate)
        self._ops: dict[Strategy, OpCost] = {}
        self._reshards: dict[tuple[Grid, Shape, float, Sharding, Sharding], ReshardCost] = {}

    def communication(self, found: Iterable[Transfer]) -> float:
        """Returns the seconds for some collectives, one after another."""
        return sum(
            t.rounds * self._collective(t.collective, t.axes, t.bytes / t.rounds) for t in found
        )

    def op(self, options: Options, strategy: Strategy) -> OpCost:
        """Returns the cost of one of an op's strategies."""
        if (known := self._ops.get(strategy)) is None:
            (flops, touched), work, machine = _work(options, strategy), options.work, self.machine
            host = machine.host_link or machine.link
            share = KERNEL_SHARE if work.is_product and not work.is_contraction else 1
            known = self._ops[strategy] = OpCost(
                flops,
                flops / (share * self._rate(work.rate)),
                touched / self._bandwidth,
                self.communication(strategy.transfers),
                work.offloaded and host.latency + work.offloaded / host.bandwidth,
            )
        return known

    def reshard(
        self, grid: Grid, shape: Shape, itemsize: float, source: Sharding, target: Sharding
    ) -> ReshardCost:
        """Returns the cost of resharding an array."""
        if (known := self._reshards.get(key := (grid, shape, itemsize, source, target))) is None:
            steps, count = (
                steps_between(grid, shape, source, target),
                math.prod(target.block(grid, shape)),
            )
            found, held = transfers(steps, math.prod(shape) * itemsize), count * itemsize
            passes = UNALIGNED_PASSES * sum(not s.rows[1].is_aligned for s in steps if s.rows)
            # A slice takes next to no time, and XLA fuses a halo into the op that reads it.
            is_halo = all(step.rows and step.rows[1].is_aligned for step in steps)
            is_slice = all(step.kind == resharding.SLICE for step in steps)
            written = 0 if is_slice else FUSED_SHARE if is_halo else 1
            busy = passes * count / self._rate(None) + (passes + written) * held / self._bandwidth
            time = Time(busy, self.communication(found))
            # Even a slice may be held: XLA takes one out of a loop, and copies one for a dot.
            # But a block with a halo stands in for the block, as where a kernel fetches the halo.
            if is_halo:
                held = max(held - block_bytes(grid, shape, itemsize, source), 0)
            known = self._reshards[key] = ReshardCost(steps, found, time, held)
        return known


def block_bytes(grid: Grid, shape: Shape, itemsize: float, sharding: Sharding) -> float:
    """Returns the bytes that one device holds of an array."""
    return math.prod(sharding.block(grid, shape)) * itemsize


def _work(options: Options, strategy: Strategy) -> tuple[float, float]:
    """One device's arithmetic, and the bytes that it touches.

    An array of which a kernel reads or writes only a small part does not count.
    """
    if options.role is Role.BOUNDARY:
        return 0, 0
    if (variant := strategy.variant) is None:
        tensors, grid = (*options.operands, *options.results), options.grid
        return options.work.flops, sum(x.nbytes / grid.shards(x.sharding.spec) for x in tensors)
    grid, flops, touched = variant.grid, variant.work.flops / strategy.shards, 0.0
    for factor, (tiling, size) in strategy.tilings.items():
        flops *= tiling.length * grid.count(strategy.assignment[factor]) / size
    inner = zip(variant.tensors, (*strategy.inner_operands, *strategy.inner_results), strict=True)
    counts = [math.prod(sharding.block(grid, tensor.shape)) for tensor, sharding in inner]
    for index, (tensor, count) in enumerate(zip(variant.tensors, counts, strict=True)):
        if index not in variant.sparse:
            flops, touched = max(flops, count), touched + count * tensor.itemsize
    for factor, axes in strategy.assignment.items():
        if factor.kernel and grid.count(axes) > 1:
            flops *= factor.kernel.effort(grid.count(axes))
        if factor.kernel and factor.kernel.region and factor not in strategy.tilings:
            if (span := factor.kernel.region(grid.count(axes))) and not span.is_aligned:
                flops += UNALIGNED_PASSES * counts[0]
                touched += UNALIGNED_PASSES * counts[0] * options.operands[0].itemsize
    return flops, max(touched, variant.work.accessed / strategy.shards)
