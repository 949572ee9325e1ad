"""Work that every device along an axis would repeat is divided among them.

If only a model's head is sharded on y, the layers before it are typed without y. Just before
a program is lowered, this pass follows one dim, such as the batch, through all the ops that
share it, and puts the idle axis on it. Unlike `narrowing` that can cost traffic, so it is
done only where it saves much. The types that users see do not change.
"""

import collections
import functools
from collections.abc import Callable, Hashable, Iterator, Sequence
from typing import Any, NamedTuple

import jax
from jax._src import core, util
from jax.sharding import AbstractMesh

from sharding_rules import settings
from sharding_rules.planning import routes
from sharding_rules.planning.factors import Kind
from sharding_rules.planning.layout import Axes, Spec, with_dim
from sharding_rules.planning.plan import Plan
from sharding_rules.planning.planner import FLOPS_PER_BYTE
from sharding_rules.shim import avals, inference, moves, narrowing, rewriting
from sharding_rules.shim.moves import Why

LEAST_SAVING = 1 / 3
"""The part of the whole program's arithmetic that spreading must save."""

MOST_TRAFFIC = 2
"""The factor by which it may raise the whole program's traffic."""


def spread(jaxpr: core.Jaxpr) -> core.Jaxpr:
    """`jaxpr` with the same inputs, outputs and ops, and reshards for `Why.SPREAD` among them."""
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
    for eqn, _ in _equations(jaxpr):
        with eqn.ctx.manager:
            if axis in inference.forbidden_axes():
                return False
            why = Why.within(str(eqn.source_info.name_stack))
            operands, _ = avals.of_equation(eqn)
            is_refused |= bool(why) or inference.is_refused(eqn.primitive, operands, eqn.params)
    return is_refused


def _work(ops: Sequence[_Op]) -> float:
    return sum(op.work for op in ops)


def _equations(
    jaxpr: core.Jaxpr, view: Callable[[core.Jaxpr], core.Jaxpr] = lambda jaxpr: jaxpr
) -> Iterator[tuple[core.JaxprEqn, int]]:
    """Each equation, also inside calls, with how often it runs."""
    for eqn in view(jaxpr).eqns:
        yield eqn, 1
        if call := _call(eqn):
            yield from ((inner, call.runs * runs) for inner, runs in _equations(call.body, view))


def _ops(jaxpr: core.Jaxpr, *view: Callable[[core.Jaxpr], core.Jaxpr]) -> Iterator[_Op]:
    for eqn, runs in _equations(jaxpr, *view):
        if plan := rewriting.free_plan_of(eqn):
            yield _Op(eqn, plan, runs)


def _call(eqn: core.JaxprEqn) -> rewriting.Call | None:
    call = rewriting.call_of(eqn)
    return call if call and call.is_retypable else None


def _slices(op: _Op) -> Iterator[tuple[str, Any]]:
    """The operands of which each device along an axis uses only its part."""
    for var, route in zip(op.eqn.invars, op.plan.operand_routes, strict=True):
        if isinstance(var, core.Var):
            yield from ((step.axes[0], var) for step in route if step.kind == routes.SLICE)


class _Dims:
    """The dims of a program's values, in classes that can be sharded together."""

    def __init__(self, jaxpr: core.Jaxpr) -> None:
        self._parents: dict[Hashable, Hashable] = {}
        for eqn, _ in _equations(jaxpr):
            if call := _call(eqn):
                self._join_call(call)
            elif plan := rewriting.free_plan_of(eqn):
                self._join_op(eqn, plan)

    def of(self, atom: Any) -> list[Hashable]:
        """The class of each dim."""
        rank = atom.aval.ndim if avals.explicit_mesh([atom.aval]) else 0
        return [self._root((atom, dim)) for dim in range(rank) if isinstance(atom, core.Var)]

    def _root(self, node: Hashable) -> Hashable:
        while (parent := self._parents.get(node, node)) != node:
            self._parents[node] = self._parents.get(parent, parent)
            node = parent
        return node

    def _join(self, first: Hashable, second: Hashable) -> None:
        self._parents[self._root(first)] = self._root(second)

    def _join_op(self, eqn: core.JaxprEqn, plan: Plan) -> None:
        seen: dict[Any, Hashable] = {}
        tensors = plan.problem.operands + plan.problem.results
        for atom, tensor in zip((*eqn.invars, *eqn.outvars), tensors, strict=True):
            for dim, (major, *_) in zip(self.of(atom), tensor.dims, strict=False):
                if major.kind is not Kind.WHOLE and not major.kernel:
                    self._join(dim, seen.setdefault(major, dim))

    def _join_call(self, call: rewriting.Call) -> None:
        eqn, body = call.eqn, call.body
        for outer, inner in (
            *zip((*eqn.invars, *eqn.outvars), (*body.invars, *body.outvars), strict=True),
            *zip((body.invars[index] for index in call.carries), body.outvars, strict=False),
        ):
            # From the end, since a scan's stacked arrays have one more dim at the front.
            for pair in zip(self.of(outer)[::-1], self.of(inner)[::-1], strict=False):
                self._join(*pair)


class _Choice(NamedTuple):
    """To put `axis` on a class of dims, in the values that have the axes `held` there."""

    dims: _Dims
    dim: Hashable
    mesh: AbstractMesh
    held: Axes
    axis: str

    def spec(self, atom: Any) -> Spec | None:
        """The sharding of a value under this choice; None if it stays as it is."""
        if self.dim not in (classes := self.dims.of(atom)) or atom.aval.sharding.mesh != self.mesh:
            return None
        dim, own, axes = classes.index(self.dim), avals.spec_of(atom.aval), (*self.held, self.axis)
        fits = own[dim] == self.held and not atom.aval.shape[dim] % avals.grid_of(self.mesh).count(
            axes
        )
        return with_dim(own, dim, axes) if fits and self.axis not in sum(own, ()) else None


def _options(jaxpr: core.Jaxpr, ops: list[_Op], axis: str) -> Iterator[core.Jaxpr]:
    """`jaxpr` with `axis` on each dim of a sliced value that reaches enough repeated work."""
    dims, reach, least = (
        _Dims(jaxpr),
        collections.defaultdict[Hashable, float](float),
        LEAST_SAVING * _work(ops),
    )
    for op in _repeated(ops, axis):
        for dim in {dim for atom in (*op.eqn.invars, *op.eqn.outvars) for dim in dims.of(atom)}:
            reach[dim] += op.work
    choices = dict.fromkeys(
        _Choice(dims, dim, var.aval.sharding.mesh, held, axis)
        for var in (var for op in ops for along, var in _slices(op) if along == axis)
        for dim, held in zip(dims.of(var), avals.spec_of(var.aval), strict=False)
        if reach[dim] > least
    )
    for choice in choices:
        yield _Rewrite(choice).run(jaxpr, [None] * len(jaxpr.invars), [None] * len(jaxpr.outvars))


class _Rewrite:
    """Rebuilds one jaxpr with each value that it computes sharded as a `_Choice` says.

    Throughout, a spec of None stands for a value's own.
    """

    def __init__(self, choice: _Choice) -> None:
        self._choice = choice
        self._fresh: dict[core.Var, core.Var] = {}
        self._copies: dict[tuple[int, Spec], core.Var] = {}
        self._eqns: list[core.JaxprEqn] = []

    def run(
        self, jaxpr: core.Jaxpr, inputs: Sequence[Spec | None], outputs: Sequence[Spec | None]
    ) -> core.Jaxpr:
        invars = list(map(self._define, jaxpr.invars, inputs))
        makers = {var: eqn for eqn in jaxpr.eqns for var in eqn.outvars}
        for eqn in jaxpr.eqns:
            if call := _call(eqn):
                self._add_call(call)
            elif rewriting.free_plan_of(eqn):
                results = [self._define(var, self._choice.spec(var)) for var in eqn.outvars]
                self._eqns.append(rewriting.retyped(eqn, list(map(self._get, eqn.invars)), results))
            else:
                self._eqns.append(eqn.replace([self._moved(x, None, eqn) for x in eqn.invars]))
        outvars = [
            self._moved(atom, spec, makers.get(atom) if isinstance(atom, core.Var) else None)
            for atom, spec in zip(jaxpr.outvars, outputs, strict=True)
        ]
        return jaxpr.replace(
            invars=invars, outvars=outvars, eqns=self._eqns, debug_info=jaxpr.debug_info
        )

    def _add_call(self, call: rewriting.Call) -> None:
        eqn, body = call.eqn, call.body
        inputs, outputs = (
            list(map(self._choice.spec, body.invars)),
            list(map(self._choice.spec, body.outvars)),
        )
        outputs[: len(call.carries)] = [inputs[index] for index in call.carries]

        def stacked(outer: Any, spec: Spec | None) -> Spec | None:
            return spec and ((),) * (outer.aval.ndim - len(spec)) + spec

        operands = [
            self._moved(atom, stacked(atom, spec), eqn)
            for atom, spec in zip(eqn.invars, inputs, strict=True)
        ]
        results = list(map(self._define, eqn.outvars, map(stacked, eqn.outvars, outputs)))
        params = call.params_with(_Rewrite(self._choice).run(body, inputs, outputs))
        self._eqns.append(eqn.replace(operands, results, params=params))

    def _get(self, atom: Any) -> Any:
        return self._fresh.get(atom, atom) if isinstance(atom, core.Var) else atom

    def _define(self, var: Any, spec: Spec | None) -> core.Var:
        if spec:
            self._fresh[var] = type(var)(avals.with_spec(var.aval, self._choice.mesh, spec))
        return self._get(var)

    def _moved(self, atom: Any, spec: Spec | None, near: core.JaxprEqn | None) -> Any:
        """The value of `atom` with `spec`. A reshard for it takes the source line of `near`."""
        now = self._get(atom)
        if spec is None and now is atom:
            return atom
        spec = spec or avals.spec_of(atom.aval)
        if avals.spec_of(now.aval) == spec:
            return now
        if (key := (id(now), spec)) not in self._copies:
            reshard = functools.partial(
                moves.reshard, mesh=self._choice.mesh, spec=spec, why=Why.SPREAD
            )
            with jax.sharding.use_abstract_mesh(self._choice.mesh):
                (eqn,) = jax.make_jaxpr(reshard)(now.aval).eqns
            source = eqn.source_info.replace(traceback=near and near.source_info.traceback)
            self._eqns.append(eqn.replace([now], source_info=source))
            (self._copies[key],) = eqn.outvars
        return self._copies[key]
