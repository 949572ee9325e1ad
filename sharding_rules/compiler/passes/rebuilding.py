"""Gives the values of a program other shardings, with reshards where an op cannot take them."""

import functools
from collections.abc import Callable, Sequence
from typing import Any

import jax
from jax.sharding import AbstractMesh

from sharding_rules.compiler import avals, moves
from sharding_rules.compiler.moves import Why
from sharding_rules.compiler.passes import rewriting
from sharding_rules.planning.layout import Spec
from sharding_rules.shim.private import core

SpecOf = Callable[[Any], Spec | None]
"""From a variable to its new sharding. Here, None always stands for a value's own."""


def rebuilt(jaxpr: core.Jaxpr, mesh: AbstractMesh, spec: SpecOf) -> core.Jaxpr:
    """`jaxpr` with the same inputs, outputs and ops, and reshards for `Why.SPREAD` among them."""
    inputs, outputs = [None] * len(jaxpr.invars), [None] * len(jaxpr.outvars)
    return _Builder(mesh, spec, {}).run(jaxpr, inputs, outputs)


class _Builder:
    """Builds one jaxpr. `bodies` holds those of the calls that are built already."""

    def __init__(self, mesh: AbstractMesh, spec: SpecOf, bodies: dict[Any, core.Jaxpr]) -> None:
        self._mesh, self._spec, self._bodies = mesh, spec, bodies
        self._fresh: dict[core.Var, core.Var] = {}
        self._copies: dict[tuple[int, Spec], core.Var] = {}
        self._eqns: list[core.JaxprEqn] = []

    def run(
        self, jaxpr: core.Jaxpr, inputs: Sequence[Spec | None], outputs: Sequence[Spec | None]
    ) -> core.Jaxpr:
        invars = list(map(self._define, jaxpr.invars, inputs))
        makers = {var: eqn for eqn in jaxpr.eqns for var in eqn.outvars}
        for eqn in jaxpr.eqns:
            if call := rewriting.free_call_of(eqn):
                self._add_call(call)
            elif rewriting.free_plan_of(eqn):
                results = [self._define(var, self._spec(var)) for var in eqn.outvars]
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
        inputs, outputs = list(map(self._spec, body.invars)), list(map(self._spec, body.outvars))
        outputs[: len(call.carries)] = [inputs[index] for index in call.carries]

        def stacked(outer: Any, spec: Spec | None) -> Spec | None:
            return spec and ((),) * (outer.aval.ndim - len(spec)) + spec

        operands = [
            self._moved(atom, stacked(atom, spec), eqn)
            for atom, spec in zip(eqn.invars, inputs, strict=True)
        ]
        results = list(map(self._define, eqn.outvars, map(stacked, eqn.outvars, outputs)))
        if (key := (body, call.carries)) not in self._bodies:
            builder = _Builder(self._mesh, self._spec, self._bodies)
            self._bodies[key] = builder.run(body, inputs, outputs)
        self._eqns.append(
            eqn.replace(operands, results, params=call.params_with(self._bodies[key]))
        )

    def _get(self, atom: Any) -> Any:
        return self._fresh.get(atom, atom) if isinstance(atom, core.Var) else atom

    def _define(self, var: Any, spec: Spec | None) -> core.Var:
        if spec:
            self._fresh[var] = type(var)(avals.with_spec(var.aval, self._mesh, spec))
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
                moves.reshard, mesh=self._mesh, spec=avals.tagged(spec), why=Why.SPREAD
            )
            with jax.sharding.use_abstract_mesh(self._mesh):
                (eqn,) = jax.make_jaxpr(reshard)(now.aval).eqns
            source = eqn.source_info.replace(traceback=near and near.source_info.traceback)
            self._eqns.append(eqn.replace([now], source_info=source))
            (self._copies[key],) = eqn.outvars
        return self._copies[key]
