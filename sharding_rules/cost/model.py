"""The one cost model. The solver minimises the sum of these times, and a report prints it."""

import math
from collections.abc import Iterable, Mapping
from typing import NamedTuple

from sharding_rules.cost.machine import Link, Machine
from sharding_rules.ir import resharding
from sharding_rules.ir.mesh import Axes, Grid, Shape, SubAxis, mesh_axis
from sharding_rules.ir.options import Options, Role
from sharding_rules.ir.resharding import Steps
from sharding_rules.ir.rule import Kind
from sharding_rules.ir.sharding import Sharding, steps_between
from sharding_rules.ir.strategy import Strategy, Transfer, transfers

FUSED_SHARE = 1 / 8
"""The part of its bytes that a fused op is charged for. It reads and writes none of its own, but
at no cost the solver would let every device repeat it. A fusion of eight ops counts once."""

GENERATED_SHARE = FUSED_SHARE / 16
"""The part of its work that a fill or a mask is charged for. Its consumers compute just what they
read, so it should follow them: it must cost something, and less than any of them."""

UNALIGNED_PASSES = 4
"""How many times a device goes over its block for a span that is not aligned: each shard reads
at offsets of its own, which XLA cannot fuse. It fills a block, and reads, selects and writes."""


class Time(NamedTuple):
    """Seconds on one device. Memory traffic counts as arithmetic, and neither part overlaps."""

    arithmetic: float = 0
    communication: float = 0

    @property
    def total(self) -> float:
        return self.arithmetic + self.communication


class OpCost(NamedTuple):
    """What one run of a strategy takes on one device, before any fusion.

    Attributes:
        flops: Its arithmetic, with at least one operation for each element.
        touched: The bytes that it reads and writes.
        communication: The seconds of its own collectives.
    """

    flops: float
    touched: float
    communication: float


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
        sizes: The size of each mesh axis.
        links: The link along each.
    """

    def __init__(
        self, machine: Machine, sizes: Mapping[str, int], links: Mapping[str, Link]
    ) -> None:
        self.machine, self._sizes, self._links = machine, sizes, links
        self._ops: dict[Strategy, OpCost] = {}
        self._reshards: dict[tuple[Grid, Shape, float, Sharding, Sharding], ReshardCost] = {}

    def arithmetic(self, flops: float, touched: float) -> float:
        """Returns the seconds for so many operations, and so many bytes read and written."""
        return flops / self.machine.flops + touched / self.machine.memory_bandwidth

    def communication(self, found: Iterable[Transfer]) -> float:
        """Returns the seconds for some collectives, one after another."""
        return sum(self._collective(*transfer[:3]) for transfer in found)

    def op(self, options: Options, strategy: Strategy) -> OpCost:
        """Returns the cost of one of an op's strategies."""
        if (known := self._ops.get(strategy)) is None:
            waiting = self.communication(strategy.transfers)
            known = self._ops[strategy] = OpCost(*_work(options, strategy), waiting)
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
            time = Time(
                self.arithmetic(passes * count, (passes + written) * held),
                self.communication(found),
            )
            # Even a slice may be held: XLA takes one out of a loop, and copies one for a dot.
            # But a block with a halo stands in for the block, as where a kernel fetches the halo.
            if is_halo:
                held = max(held - block_bytes(grid, shape, itemsize, source), 0)
            known = self._reshards[key] = ReshardCost(steps, found, time, held)
        return known

    def _collective(self, kind: str, axes: Axes, received: float) -> float:
        """A gather or a reduction crosses the slowest link first, while the data is least."""
        sizes: dict[str, int] = {}
        for axis in axes:
            size = axis.size if isinstance(axis, SubAxis) else self._sizes.get(axis, 1)
            sizes[mesh_axis(axis)] = sizes.get(mesh_axis(axis), 1) * size
        known = sorted((self._links[axis], size) for axis, size in sizes.items() if size > 1)
        if not received or not known:
            return 0
        start = max(link.latency for link, _ in known)
        if kind == resharding.PERMUTE:
            return start + max(link.hop for link, _ in known) + received / known[0][0].bandwidth
        seconds, done, count = start, 1, math.prod(size for _, size in known)
        for link, size in known:
            if kind == resharding.ALL_TO_ALL:
                part = (1 - 1 / size) / done / (1 - 1 / count)
            else:
                part = done * (size - 1) / (count - 1)
            seconds += link.hop * size / 2 + received * part / link.bandwidth
            done *= size
        return seconds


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
        sparse = [f for dim in tensor.dims for f in dim if f.kernel and f.kernel.is_sparse]
        is_read = index >= len(variant.operands) and all(f.kind is Kind.REDUCTION for f in sparse)
        if is_read or not sparse:
            flops, touched = max(flops, count), touched + count * tensor.itemsize
    for factor, axes in strategy.assignment.items():
        if factor.kernel and factor.kernel.region and factor not in strategy.tilings:
            if (span := factor.kernel.region(grid.count(axes))) and not span.is_aligned:
                flops += UNALIGNED_PASSES * counts[0]
                touched += UNALIGNED_PASSES * counts[0] * options.operands[0].itemsize
    return flops, max(touched, variant.work.accessed / strategy.shards)
