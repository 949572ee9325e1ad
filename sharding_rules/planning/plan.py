"""A plan: where an op's axes go, and what that costs."""

import copy
import dataclasses
import functools
from collections.abc import Container, Hashable, Mapping
from typing import NamedTuple

from jax.sharding import PartitionSpec

from sharding_rules.planning import routes
from sharding_rules.planning.factors import Factor, Kind
from sharding_rules.planning.layout import Axes, Spec, placed, to_partition_spec
from sharding_rules.planning.problem import Assignment, Problem, Tensor
from sharding_rules.planning.routes import Route
from sharding_rules.planning.spans import Frame


class Transfer(NamedTuple):
    """One collective.

    Attributes:
        collective: Its kind, such as "all-gather".
        axes: The mesh axes that it runs over.
        bytes: What one device receives.
        operand: The operand whose data it carries, if another op could share the transfer.
        part: Names the data, together with the operand.
    """

    collective: str
    axes: Axes
    bytes: float
    operand: int | None
    part: Hashable


class KernelUse(NamedTuple):
    """A kernel that a plan needs, because it shards a factor along `axes`."""

    name: str
    axes: Axes
    transfers: list[Transfer]

    @property
    def is_idle(self) -> bool:
        """Whether it is a halo or an exchange that turns out to be empty."""
        return bool(self.transfers) and not any(transfer.bytes for transfer in self.transfers)


@dataclasses.dataclass(frozen=True, repr=False)
class Plan:
    """How one op runs on a mesh.

    Each operand follows its route, the op runs on every device's blocks, and each result
    follows its route, which starts with any reduction. In a schedule, `frames` has the frame and
    the size of each factor that its axes do not divide evenly.
    """

    problem: Problem
    assignment: Assignment
    operands: list[Spec]
    computed: list[Spec]
    results: list[Spec]
    operand_routes: list[Route]
    result_routes: list[Route]
    kernels: list[KernelUse]
    traffic: float
    frames: Mapping[Factor, tuple[Frame, int]] = dataclasses.field(default_factory=dict)

    @property
    def operand_specs(self) -> tuple[PartitionSpec, ...]:
        """The operands' shardings while the op is computed."""
        return tuple(map(to_partition_spec, self.operands))

    @property
    def result_specs(self) -> tuple[PartitionSpec, ...]:
        """The shardings in the results' types."""
        return tuple(map(to_partition_spec, self.results))

    @property
    def bytes(self) -> int:
        """What one device receives, with collectives costed as ring algorithms."""
        return round(self.traffic)

    @functools.cached_property
    def transfers(self) -> list[Transfer]:
        """The collectives, in the order in which they run."""
        before, after = self.problem.operands, self.problem.results
        found = [
            *(_transfers(t, self.operand_routes[i], i) for i, t in enumerate(before)),
            *(kernel.transfers for kernel in self.kernels),
            *(_transfers(t, self.result_routes[i], None) for i, t in enumerate(after)),
        ]
        return [transfer for group in found for transfer in group if transfer.bytes]

    def partial_operand(self, index: int) -> Axes:
        """The axes over which operand `index` is a partial sum while the op is computed."""
        axes = set(self.problem.operands[index].layout.partial)
        for step in self.operand_routes[index]:
            if step.kind in routes.REDUCTIONS:
                axes -= set(step.axes)
            elif step.kind in (routes.KEEP_ONE, routes.EMBED):
                axes |= set(step.axes)
        return tuple(sorted(axes))

    def arriving(self, ready: Container[int]) -> "Plan":
        """This plan, with the operands at the indices `ready` given as the op computes on them."""
        if not ready:
            return self
        problem = copy.copy(self.problem)
        problem.operands = [
            t._replace(layout=t.layout._replace(spec=self.operands[i])) if i in ready else t
            for i, t in enumerate(problem.operands)
        ]
        taken = [
            tuple(step for step in route if i not in ready or step.kind != routes.SLICE)
            for i, route in enumerate(self.operand_routes)
        ]
        return dataclasses.replace(self, problem=problem, operand_routes=taken)

    def bytes_along(self, axis: str) -> float:
        """What one device receives in the collectives that run over `axis`."""
        tensors, taken = (
            self.problem.operands + self.problem.results,
            self.operand_routes + self.result_routes,
        )
        moves = [
            step.share * tensor.layout.nbytes
            for tensor, route in zip(tensors, taken, strict=True)
            for step in route
            if axis in step.axes
        ]
        return sum(moves + [t.bytes for k in self.kernels if axis in k.axes for t in k.transfers])

    @property
    def moved_operands(self) -> list[int]:
        """The operands that are resharded by more than a local slice."""
        return [
            index
            for index, route in enumerate(self.operand_routes)
            if self.problem.operands[index].layout.nbytes and any(step.share for step in route)
        ]

    @property
    def method(self) -> str:
        """The kernels and collectives, such as "halo + all-reduce"; "forward" if none."""
        before, after = (
            [step.kind for route in side for step in route]
            for side in (self.operand_routes, self.result_routes)
        )
        kernels = [kernel.name for kernel in self.kernels if not kernel.is_idle]
        parts = list(dict.fromkeys([*before, *kernels, *after]))
        moving = " + ".join(part for part in parts if part not in routes.LOCAL)
        return moving or ("local slice" if routes.SLICE in parts else "forward")

    @property
    def reason(self) -> str:
        """Why the plan moves what it moves, in a sentence."""
        clauses = [self.cause(index) for index in self.moved_operands]
        clauses += [
            f"the op reaches across the shards of {_names(kernel.axes)}"
            for kernel in self.kernels
            if not kernel.is_idle
        ]
        for index, route in enumerate(self.result_routes):
            clauses += [self._result_clause(index, step) for step in route if step.share]
        if not clauses:
            return "Each device already holds what it needs."
        text = "; ".join(dict.fromkeys(clauses))
        return f"{text[0].upper()}{text[1:]}."

    def need(self, index: int, name: str) -> str | None:
        """What the op itself requires of the moved operand `index`, as in "dim 1 of x whole"."""
        if (lost := self._lost_axes(index)) is None:
            return f"{name} summed"
        factors = self.problem.operands[index].dims[lost[0]]
        is_whole = all(factor.kind is Kind.WHOLE for factor in factors)
        is_own = set(lost[1]) <= set(self.problem.axes)
        return f"dim {lost[0]} of {name} whole" if is_whole and is_own else None

    def _lost_axes(self, index: int) -> tuple[int, Axes] | None:
        """The first dim of operand `index` that cannot keep its axes, with those axes."""
        splitting = self.problem.grid.splitting
        for dim, axes in enumerate(map(splitting, self.problem.operands[index].layout.spec)):
            if splitting(self.operands[index][dim])[: len(axes)] != axes:
                return dim, axes
        return None

    def cause(self, index: int, name: str = "") -> str:
        """Why operand `index`, called `name`, cannot stay as it is."""
        problem, name = self.problem, name or f"operand {index}"
        if (need := self.need(index, name)) or (lost := self._lost_axes(index)) is None:
            return f"the op needs {need}"
        (dim, axes), tensor = lost, problem.operands[index]
        where = f"dim {dim} of {name}"
        if hidden := tuple(axis for axis in axes if axis not in problem.axes):
            return f"an enclosing vmap uses {_names(hidden)}, which {where} also carries"
        misfit = f"the shards of {_names(axes)} on {where} do not fit the result"
        offer = {f: a for f, a in problem.offers[index].items() if f in tensor.dims[dim]}
        if problem.grid.splitting(
            sum(offer.values(), ())
        ) != axes or not problem.constraints.allows(offer):
            return misfit
        sizes = (
            size
            for result in problem.results
            for size, factors in zip(result.layout.shape, result.dims, strict=True)
            if factors == tensor.dims[dim]
        )
        if any(size % problem.grid.count(axes) for size in sizes):
            return misfit
        if sum(map(bool, problem.offers)) > 1 and len(problem.operands) > 1:
            return f"the operands disagree, and {_names(axes)} leaves {where}"
        return f"it costs least to take {_names(axes)} off {where}"

    def _result_clause(self, index: int, step: routes.Step) -> str:
        if step.kind in routes.REDUCTIONS:
            return f"partial results are combined over {_names(step.axes)}"
        if (dim := dict(placed(self.results[index])).get(step.axes[-1])) is None:
            return f"the result's type lacks {_names(step.axes)}"
        return f"the result's type has {step.axes[-1]} on dim {dim}"

    def __repr__(self) -> str:
        return (
            f"Plan(operand_specs={self.operand_specs}, result_specs={self.result_specs}, "
            f"method={self.method!r}, bytes={self.bytes}, reason={self.reason!r})"
        )


def _transfers(tensor: Tensor, route: Route, operand: int | None) -> list[Transfer]:
    nbytes = tensor.layout.nbytes
    return [Transfer(s.kind, s.axes, s.share * nbytes, operand, (s.before, s.after)) for s in route]


def _names(axes: Axes) -> str:
    return axes[0] if len(axes) == 1 else f"({', '.join(axes)})"
