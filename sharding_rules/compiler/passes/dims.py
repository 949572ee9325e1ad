"""Follows dims through a program: those that ops relate by a plain factor form one class."""

from collections.abc import Hashable
from typing import Any

from sharding_rules.compiler import avals
from sharding_rules.compiler.passes import rewriting
from sharding_rules.planning.factors import Kind
from sharding_rules.planning.plan import Plan
from sharding_rules.shim.private import core


class Dims:
    """The dims of a program's values, in classes that can be sharded together."""

    def __init__(self, jaxpr: core.Jaxpr) -> None:
        self._parents: dict[Hashable, Hashable] = {}
        for eqn, _ in rewriting.equations(jaxpr):
            if call := rewriting.free_call_of(eqn):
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
