"""Work that every device along an axis would repeat is divided among them.

If only a model's head is sharded on y, the layers before it are typed without y. This pass
follows one dim, such as the batch, through all the ops that share it, and puts the idle axis
on it. Unlike `narrowing` that can cost traffic, so it is done only where it saves much.
"""

import collections
from collections.abc import Hashable, Iterator, Sequence
from typing import Any, NamedTuple

from jax.sharding import AbstractMesh

from sharding_rules import settings
from sharding_rules.compiler import avals, inference
from sharding_rules.compiler.moves import Why
from sharding_rules.compiler.passes import narrowing, rebuilding, rewriting
from sharding_rules.compiler.passes.dims import Dims
from sharding_rules.planning import routes
from sharding_rules.planning.layout import Axes, Spec, is_prefix, with_dim
from sharding_rules.planning.plan import Plan
from sharding_rules.planning.planner import FLOPS_PER_BYTE
from sharding_rules.shim import private
from sharding_rules.shim.private import core, util

LEAST_SAVING = 1 / 3
"""The part of the whole program's arithmetic that spreading must save."""

MOST_TRAFFIC = 2
"""The factor by which it may raise the whole program's traffic."""


def spread(jaxpr: core.Jaxpr) -> core.Jaxpr:
    """`jaxpr` itself, or as `rebuilding` leaves it."""
    return (settings.current().mode == "resolve" and _spread(jaxpr)) or jaxpr


class _Op(NamedTuple):
    eqn: core.JaxprEqn
    plan: Plan
    runs: int

    @property
    def work(self) -> float:
        """One device's arithmetic, at least one step for each element that it touches."""
        problem = self.plan.problem
        sizes = (tensor.layout.size for tensor in problem.operands + problem.results)
        return self.runs * max(problem.rule.flops, *sizes) / problem.grid.count(self.busy)

    @property
    def busy(self) -> tuple[str, ...]:
        return sum(self.plan.assignment.values(), ())


class _Cost(NamedTuple):
    """What a whole program takes on one device."""

    work: float
    traffic: float

    @classmethod
    def of(cls, jaxpr: core.Jaxpr) -> "_Cost":
        ops = list(_ops(jaxpr, narrowing.narrowed))
        return cls(_work(ops), sum(op.runs * op.plan.traffic for op in ops))

    @property
    def score(self) -> float:
        return self.traffic + self.work / FLOPS_PER_BYTE

    def is_worth(self, before: "_Cost") -> bool:
        saves = self.work <= (1 - LEAST_SAVING) * before.work
        return saves and self.traffic <= MOST_TRAFFIC * before.traffic and self.score < before.score


@util.weakref_lru_cache
def _spread(jaxpr: core.Jaxpr) -> core.Jaxpr | None:
    """None if nothing changes, since a cached result must not keep its key alive."""
    ops, best = list(_ops(jaxpr)), jaxpr
    for axis in dict.fromkeys(axis for op in ops for axis, _ in _slices(op)):
        if _work(_repeated(ops, axis)) > LEAST_SAVING * _work(ops) and _may_move(jaxpr, axis):
            before = _Cost.of(best)
            costs = {finer: _Cost.of(finer) for finer in _options(best, ops, axis)}
            if worthwhile := [finer for finer, cost in costs.items() if cost.is_worth(before)]:
                best = min(worthwhile, key=lambda finer: costs[finer].score)
                ops = list(_ops(best))
    return None if best is jaxpr else best


def _repeated(ops: list[_Op], axis: str) -> list[_Op]:
    return [op for op in ops if axis not in op.busy]


def _may_move(jaxpr: core.Jaxpr, axis: str) -> bool:
    """A program that stock JAX accepts keeps its traffic, and `no_collectives` has its way."""
    is_refused = False
    for eqn, _ in rewriting.equations(jaxpr):
        with eqn.ctx.manager:
            if axis in private.forbidden_axes():
                return False
            why = Why.within(str(eqn.source_info.name_stack))
            operands, _ = avals.of_equation(eqn)
            is_refused |= bool(why) or inference.is_refused(eqn.primitive, operands, eqn.params)
    return is_refused


def _work(ops: Sequence[_Op]) -> float:
    return sum(op.work for op in ops)


def _ops(jaxpr: core.Jaxpr, view: rewriting.View | None = None) -> Iterator[_Op]:
    for eqn, runs in rewriting.equations(jaxpr, view):
        if plan := rewriting.free_plan_of(eqn):
            yield _Op(eqn, plan, runs)


def _slices(op: _Op) -> Iterator[tuple[str, Any]]:
    """The operands of which each device along an axis uses only its part."""
    for var, route in zip(op.eqn.invars, op.plan.operand_routes, strict=True):
        if isinstance(var, core.Var):
            yield from ((step.axes[0], var) for step in route if step.kind == routes.SLICE)


def _options(jaxpr: core.Jaxpr, ops: list[_Op], axis: str) -> Iterator[core.Jaxpr]:
    """`jaxpr` with `axis` on each dim of a sliced value that reaches enough repeated work."""
    dims, least = Dims(jaxpr), LEAST_SAVING * _work(ops)
    reach: dict[Hashable, float] = collections.defaultdict(float)
    for op in _repeated(ops, axis):
        for dim in {dim for atom in (*op.eqn.invars, *op.eqn.outvars) for dim in dims.of(atom)}:
            reach[dim] += op.work
    choices = dict.fromkeys(
        _Choice(dims, dim, var.aval.sharding.mesh, held, axis)
        for var in (var for op in ops for along, var in _slices(op) if along == axis)
        for dim, held in zip(dims.of(var), avals.spec_of(var.aval), strict=False)
        if reach[dim] > least
    )
    return (rebuilding.rebuilt(jaxpr, choice.mesh, choice.spec) for choice in choices)


class _Choice(NamedTuple):
    """To put `axis` on a class of dims, just after the axes `held`.

    A value that lacks those is left to `narrowing`, which adds them in the right order.
    """

    dims: Dims
    dim: Hashable
    mesh: AbstractMesh
    held: Axes
    axis: str

    def spec(self, atom: Any) -> Spec | None:
        """The sharding of a value under this choice; None if it stays as it is."""
        if self.dim not in (classes := self.dims.of(atom)) or atom.aval.sharding.mesh != self.mesh:
            return None
        dim, own = classes.index(self.dim), avals.spec_of(atom.aval)
        axes = (*self.held, self.axis, *own[dim][len(self.held) :])
        fits = atom.aval.shape[dim] % avals.grid_of(self.mesh).count(axes) == 0
        is_free = is_prefix(self.held, own[dim]) and self.axis not in sum(own, ())
        return with_dim(own, dim, axes) if fits and is_free else None
