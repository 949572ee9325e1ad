"""A strategy: one way to run one op on a mesh, with the collectives that it needs itself."""

import dataclasses
import functools
from collections.abc import Hashable, Mapping, Sequence
from typing import NamedTuple

from sharding_rules.ir import resharding
from sharding_rules.ir.mesh import Axes, Grid, Shape, Spec
from sharding_rules.ir.resharding import Steps
from sharding_rules.ir.rule import Factor, Rule, whole_dims
from sharding_rules.ir.sharding import Sharding, steps_between
from sharding_rules.ir.spans import Tiling
from sharding_rules.ir.variant import Assignment, Tensor, Variant


class Transfer(NamedTuple):
    """One collective.

    Attributes:
        collective: Its kind, such as "all-gather".
        axes: The mesh axes that it runs over.
        bytes: What one device receives.
        operand: The operand whose data it carries, if another op could share the transfer.
        part: Names the data, together with the operand.
        rounds: How many collectives in a row those bytes take.
    """

    collective: str
    axes: Axes
    bytes: float
    operand: int | None = None
    part: Hashable = None
    rounds: int = 1


class KernelUse(NamedTuple):
    """A kernel that a strategy needs, because it shards a factor along `axes`."""

    name: str
    axes: Axes
    transfers: list[Transfer]
    overlaps: bool

    @property
    def is_idle(self) -> bool:
        """Whether it is a halo or an exchange that turns out to be empty."""
        return bool(self.transfers) and not any(transfer.bytes for transfer in self.transfers)


@dataclasses.dataclass(frozen=True, eq=False)
class Strategy:
    """Runs an op on every device's blocks, from some shardings of its operands to its results'.

    A *typed* strategy takes and gives the shardings in the op's types, and so may reshard on both
    sides. The solver's take and give what they compute on, and leave that to the graph's edges.

    Attributes:
        operands: The shardings that it takes.
        results: The shardings that it gives.
        variant: The rule that it follows. With none, XLA runs the op as it is.
        assignment: The axes on each factor.
        inner_operands: The operands' shardings while the op is computed.
        inner_results: The results' shardings then.
        operand_steps: What takes each operand to its inner sharding.
        result_steps: What takes each result from its inner sharding, starting with any reduction.
        kernels: The kernels of the sharded factors.
        tilings: The tiling and the size of each factor that is sharded unevenly.
        choice: The sharding of the op's factors by which the solver knows it; None if it is typed.
    """

    operands: tuple[Sharding, ...]
    results: tuple[Sharding, ...]
    variant: Variant | None = None
    assignment: Assignment = dataclasses.field(default_factory=dict)
    inner_operands: Sequence[Sharding] = ()
    inner_results: Sequence[Sharding] = ()
    operand_steps: Sequence[Steps] = ()
    result_steps: Sequence[Steps] = ()
    kernels: Sequence[KernelUse] = ()
    tilings: Mapping[Factor, tuple[Tiling, int]] = dataclasses.field(default_factory=dict)
    choice: Sharding | None = None

    @property
    def op(self) -> Variant:
        """The variant of a strategy that is known to have one."""
        assert self.variant
        return self.variant

    @functools.cached_property
    def transfers(self) -> list[Transfer]:
        """Its collectives, in the order in which they run."""
        if not self.variant or not any((*self.operand_steps, *self.result_steps, *self.kernels)):
            return []
        before = self.variant.operands
        after = self.variant.results
        found = [
            *(transfers(steps, before[i].nbytes, i) for i, steps in enumerate(self.operand_steps)),
            *(kernel.transfers for kernel in self.kernels),
            *(transfers(steps, after[i].nbytes) for i, steps in enumerate(self.result_steps)),
        ]
        return [transfer for group in found for transfer in group if transfer.bytes]

    @property
    def traffic(self) -> float:
        """The bytes that one device receives."""
        return sum(transfer.bytes for transfer in self.transfers)

    @property
    def shards(self) -> int:
        """The number of different parts that the op's work is divided into."""
        return self.op.grid.count(sum(self.assignment.values(), ()))

    @property
    def moved_operands(self) -> list[int]:
        """The indices of the operands that it reshards by more than a local slice."""
        return [
            index
            for index, steps in enumerate(self.operand_steps)
            if self.op.operands[index].nbytes and any(step.share for step in steps)
        ]

    @property
    def splits_sum(self) -> bool:
        """Whether several devices each compute a part of one sum."""
        return self.variant is not None and self.variant.splits_sum(self.assignment)

    @property
    def is_widened(self) -> bool:
        """Whether it holds the parts of a sum in f32, which is wider than the op's own dtype."""
        kinds = (step.kind for steps in self.result_steps for step in steps)
        is_reduced = any(kind in resharding.REDUCTIONS for kind in kinds)
        return is_reduced and self.op.widening(self.assignment) > 1


@functools.lru_cache(maxsize=4096)
def reshard(
    grid: Grid, shape: Shape, source: Sharding, target: Sharding, itemsize: float = 1
) -> Strategy:
    """Returns the strategy of the op that only reshards an array, which is what an edge runs as."""
    dims = [whole_dims(len(shape))]
    tensors = [Tensor(shape, itemsize, source)]
    variant = Variant(grid, Rule(dims, dims, lambda _, block: block), tensors, tensors)
    ends = (target,)
    steps = [steps_between(grid, shape, source, target)]
    return Strategy((source,), ends, variant, {}, ends, ends, steps, [()], choice=target)


def transfers(steps: Steps, nbytes: float, operand: int | None = None) -> list[Transfer]:
    """Returns the collectives among the steps that reshard an array of so many bytes."""
    return [
        Transfer(step.kind, step.axes, step.share * nbytes, operand, (step.before, step.after))
        for step in steps
        if step.share
    ]


def kernel_use(
    variant: Variant, factor: Factor, axes: Axes, specs: Sequence[Spec]
) -> KernelUse | None:
    """Returns what the kernel of a factor on `axes` receives; None if it cannot split that way.

    `specs` has the sharding of each operand and then each result, while the op is computed.
    """
    grid = variant.grid
    kernel = factor.kernel
    found = []
    assert kernel
    if (rows := kernel.received(grid.count(axes))) is None:
        return None
    axes = grid.splitting(axes)
    for index, (tensor, spec, count) in enumerate(zip(variant.tensors, specs, rows, strict=False)):
        transfer = Transfer(kernel.collective, axes, 0, rounds=kernel.rounds(grid.count(axes)))
        dim = next((d for d, factors in enumerate(tensor.dims) if factor in factors), None)
        if dim is None:
            transfer = transfer._replace(bytes=count * tensor.nbytes / grid.shards(spec))
        elif count and tensor.size:
            across = grid.shards(spec) // grid.count(spec[dim])
            transfer = transfer._replace(bytes=count * (tensor.nbytes / tensor.shape[dim] / across))
            if kernel.region and index < len(variant.operands):
                part = spec, dim, kernel.region(grid.count(axes))
                transfer = transfer._replace(operand=index, part=part)
        found.append(transfer)
    return KernelUse(kernel.name, axes, found, kernel.overlaps)
