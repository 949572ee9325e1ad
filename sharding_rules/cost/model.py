"""The one cost model, which gives the seconds in each row of a schedule's table."""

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

AIM = 0.85
"""The part of the limit on memory that is spent by choice, since a peak is only an estimate."""

UNALIGNED_PASSES = 4
"""How many times a device goes over its block for a span that is not aligned: each shard reads
at offsets of its own, which XLA cannot fuse. It fills a block, and reads, selects and writes."""


class Time(NamedTuple):
    """Seconds on one device, as a report divides them. Memory traffic counts as arithmetic."""

    arithmetic: float = 0
    communication: float = 0

    @property
    def total(self) -> float:
        return self.arithmetic + self.communication


class Seconds(NamedTuple):
    """The terms of cost, each of which is a column of a schedule's table.

    To add one, add a field here and set it in `CostModel`. Every sum of time then counts it.

    Attributes:
        computing: For arithmetic.
        touching: For reading and writing device memory.
        collectives: For communication between devices.
        offloading: For transfers to and from host memory.
        looping: For starting the trips of a loop, whatever they compute.
    """

    computing: float = 0
    touching: float = 0
    collectives: float = 0
    offloading: float = 0
    looping: float = 0

    @property
    def time(self) -> Time:
        """The terms that a link takes are communication, and all the others arithmetic."""
        communication = self.collectives + self.offloading
        return Time(sum(self) - communication, communication)


def weights(**factors: float) -> Seconds:
    """Returns a factor for each term of cost, which is 1 unless it is given."""
    return Seconds(*(factors.get(term, 1) for term in Seconds._fields))


class OpCost(NamedTuple):
    """What one run of a strategy takes on one device, before any fusion.

    Attributes:
        flops: Its arithmetic, with at least one operation for each element.
    """

    flops: float
    seconds: Seconds


class ReshardCost(NamedTuple):
    """What one run of a reshard takes on one device.

    Attributes:
        held: The bytes that it adds for as long as its result is needed.
    """

    steps: Steps
    transfers: list[Transfer]
    seconds: Seconds
    held: float


class CostModel:
    """Gives the seconds that ops and reshards take on a machine, under one mesh.

    Args:
        machine: The hardware.
        network: Its links along the mesh's axes.
        limit: The bytes that a device may hold. By default, all that a program can have.
    """

    def __init__(self, machine: Machine, network: Network, limit: float | None = None) -> None:
        self.machine = machine
        self.network = network
        self.limit = limit or machine.usable_memory
        self._collective = functools.cache(network.seconds)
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
        if strategy not in self._ops:
            self._ops[strategy] = self._of_op(options, strategy)
        return self._ops[strategy]

    def reshard(
        self, grid: Grid, shape: Shape, itemsize: float, source: Sharding, target: Sharding
    ) -> ReshardCost:
        """Returns the cost of resharding an array."""
        key = grid, shape, itemsize, source, target
        known = self._reshards.get(key)
        if known is None:
            known = self._reshards[key] = self._of_reshard(*key)
        return known

    def _of_op(self, options: Options, strategy: Strategy) -> OpCost:
        flops, touched = _work(options, strategy)
        work = options.work
        is_fused_kernel = work.is_product and not work.is_contraction
        rate = self._rate(work.rate) * (KERNEL_SHARE if is_fused_kernel else 1)
        host = self.machine.host_link or self.machine.link
        seconds = Seconds(
            computing=flops / rate,
            touching=touched / self._bandwidth,
            collectives=self.communication([*strategy.transfers, *options.collectives]),
            offloading=host.latency + work.offloaded / host.bandwidth if work.offloaded else 0,
        )
        return OpCost(flops, seconds)

    def _of_reshard(
        self, grid: Grid, shape: Shape, itemsize: float, source: Sharding, target: Sharding
    ) -> ReshardCost:
        steps = steps_between(grid, shape, source, target)
        sent = transfers(steps, math.prod(shape) * itemsize)
        count = math.prod(target.block(grid, shape))
        held = count * itemsize
        passes = UNALIGNED_PASSES * sum(not s.rows[1].is_aligned for s in steps if s.rows)
        # A slice takes next to no time, and XLA fuses a halo into the op that reads it.
        is_halo = all(step.rows and step.rows[1].is_aligned for step in steps)
        is_slice = all(step.kind == resharding.SLICE for step in steps)
        written = 0 if is_slice else FUSED_SHARE if is_halo else 1
        seconds = Seconds(
            computing=passes * count / self._rate(None),
            touching=(passes + written) * held / self._bandwidth,
            collectives=self.communication(sent),
        )
        # Even a slice may be held: XLA takes one out of a loop, and copies one for a dot.
        # But a block with a halo stands in for the block, as where a kernel fetches the halo.
        if is_halo:
            held = max(held - block_bytes(grid, shape, itemsize, source), 0)
        return ReshardCost(steps, sent, seconds, held)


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
        tensors = (*options.operands, *options.results)
        grid = options.grid
        return options.work.flops, sum(x.nbytes / grid.shards(x.sharding.spec) for x in tensors)
    grid = variant.grid
    flops = variant.work.flops / strategy.shards
    touched = 0.0
    for factor, (tiling, size) in strategy.tilings.items():
        flops *= tiling.length * grid.count(strategy.assignment[factor]) / size
    inner = zip(variant.tensors, (*strategy.inner_operands, *strategy.inner_results), strict=True)
    counts = [math.prod(sharding.block(grid, tensor.shape)) for tensor, sharding in inner]
    for index, (tensor, count) in enumerate(zip(variant.tensors, counts, strict=True)):
        if index not in variant.sparse:
            flops = max(flops, count)
            touched = touched + count * tensor.itemsize
    for factor, axes in strategy.assignment.items():
        if factor.kernel and grid.count(axes) > 1:
            flops *= factor.kernel.effort(grid.count(axes))
        if factor.kernel and factor.kernel.region and factor not in strategy.tilings:
            if (span := factor.kernel.region(grid.count(axes))) and not span.is_aligned:
                flops += UNALIGNED_PASSES * counts[0]
                touched += UNALIGNED_PASSES * counts[0] * options.operands[0].itemsize
    return flops, max(touched, variant.work.accessed / strategy.shards)
