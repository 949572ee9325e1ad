"""Reads a jaxpr as the scheduler's graph.

Calls are opened, each by itself. An op that repeats another is read once, as XLA computes it once.
"""

import dataclasses
from collections.abc import Sequence
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np
from jax.sharding import AbstractMesh

from sharding_rules import registry, settings
from sharding_rules.compiler import (
    avals,
    flattening,
    keys,
    libraries,
    mapped_loops,
    options,
    pins,
    steps,
)
from sharding_rules.compiler.boundaries import Boundary
from sharding_rules.compiler.building import Builder, Ref, Scope, may_be_index
from sharding_rules.compiler.structure import Reading
from sharding_rules.kernels import blocks
from sharding_rules.scheduling.candidates import Role
from sharding_rules.shim import private
from sharding_rules.shim.private import core


def read(
    jaxpr: Any,
    mesh: AbstractMesh,
    results: Sequence[Any] | None = None,
    donated: Sequence[bool] = (),
    is_uneven: bool = False,
    spell_out: bool = False,
) -> Reading:
    """The graph of a program on `mesh`.

    Args:
        jaxpr: The program, with or without its constants.
        mesh: The mesh whose Explicit axes are scheduled.
        results: The types that its results must have, if not their own.
        donated: For each argument, whether a result may reuse its memory.
        is_uneven: Whether values may lie unevenly, so that such pins can hold.
        spell_out: Whether to read an op as the simpler ones that its entry says it is made of.
    """
    reader, body = _Reader(mesh, jaxpr, is_uneven, spell_out), private.opened(jaxpr)
    graph, scope = reader.graph, Scope(reader.out.top, reader.graph.top)
    inputs = [reader.source(var.aval, scope) for var in body.invars]
    outputs = reader.body(scope, inputs)
    # Only XLA knows how a library call's result is sharded, so it is left to reshard one.
    results = [
        atom.aval if not results or reader.any_unplaced([ref]) else results[index]
        for index, (atom, ref) in enumerate(zip(body.outvars, outputs, strict=True))
    ]
    sink = reader.sink(outputs, results, None, scope)
    scope.body.outputs = [(sink, slot) for slot in range(len(outputs))]
    given: list[Any] = [var.aval for var in body.invars]
    spare = [given[i].shape for i, is_donated in enumerate(donated) if is_donated]
    for value in inputs:
        graph.values[value].born, graph.values[value].lasts = 0, graph.now
    for ref in dict.fromkeys(ref for ref in outputs if isinstance(ref, int) and ref not in inputs):
        if graph.values[ref].shape in spare:
            spare.remove(graph.values[ref].shape)
            graph.values[ref].holds_memory = False
    return reader.out


class _Reader(Builder):
    def __init__(self, mesh: AbstractMesh, jaxpr: Any, is_uneven: bool, spell_out: bool) -> None:
        super().__init__(mesh, jaxpr)
        self._is_uneven, self._spell_out = is_uneven, spell_out

    def body(self, scope: Scope, inputs: list[int]) -> list[Ref]:
        """Reads the body of `scope` on `inputs`, and gives its outputs."""
        jaxpr, scope.body.inputs = private.opened(scope.body.jaxpr), inputs
        values = dict(zip(jaxpr.constvars, getattr(scope.body.jaxpr, "consts", ()), strict=False))
        consts = [self.source(var.aval, scope, var, values.get(var)) for var in jaxpr.constvars]
        outputs = self._equations(jaxpr, [*consts, *inputs], scope)
        scope.region.end = self.graph.now
        return outputs

    def _equations(self, jaxpr: core.Jaxpr, inputs: Sequence[Ref], scope: Scope) -> list[Ref]:
        refs: dict[Any, Ref] = dict(zip([*jaxpr.constvars, *jaxpr.invars], inputs, strict=True))

        def ref(atom: Any) -> Ref:
            if not isinstance(atom, core.Literal):
                return refs[atom]
            return self.source(atom.aval, scope, atom, atom.val) if np.ndim(atom.val) else atom

        eqns = flattening.unflattened(jaxpr) if self._spell_out else jaxpr.eqns
        self.out.is_spelled_out |= eqns is not jaxpr.eqns
        for eqn in eqns:
            if scope.call:
                eqn = eqn.replace(source_info=private.nested_source(scope.call, eqn.source_info))
            results = self._equation(eqn, list(map(ref, eqn.invars)), scope)
            refs.update(zip(eqn.outvars, results, strict=True))
        return list(map(ref, jaxpr.outvars))

    def _equation(self, eqn: core.JaxprEqn, operands: list[Ref], scope: Scope) -> Sequence[Ref]:
        entry = registry.lookup(eqn.primitive)
        facts = entry.facts if entry else registry.Facts()
        if facts.pins and self._is_uneven and self._may_place(eqn, operands):
            types = avals.of_equation(eqn)[1]
            scope.body.steps.append(self.graph.now)
            choices = options.of_uneven_pin(types[0], eqn.params["spec"], self.mesh)
            return self.add(choices, operands, types, eqn, scope).results
        if facts.is_identity:
            return operands
        if (entry is None or facts.control) and self._may_open(eqn):
            if facts.control == "while" and (loop := mapped_loops.spelled_out(eqn)):
                return self._opened(eqn, loop, operands, scope)
            if facts.control in ("scan", "while", "cond") or private.is_barrier(eqn):
                return Boundary(self, self.body, eqn, scope).read(facts.control, operands)
            if called := self._called(eqn, facts, operands):
                return self._opened(eqn, called[0], called[1], scope)
        if self._spell_out and facts.spelled_out and (parts := self._parts(eqn, facts, operands)):
            self.out.is_spelled_out = True
            return self._opened(eqn, parts, operands, scope)
        return self._op(eqn, facts, operands, scope)

    def _may_open(self, eqn: core.JaxprEqn) -> bool:
        """A call stays closed if it has annotations, shardings or layouts of its own, or refs."""
        with eqn.ctx.manager:
            if private.annotations() != (None, None) or private.states_placement(eqn.params):
                return False
        is_static = isinstance(eqn.params.get("length", 1), int) and eqn.params.get("length", 1) > 0
        on_arrays = all(type(atom.aval) is core.ShapedArray for atom in (*eqn.invars, *eqn.outvars))
        return is_static and on_arrays and options.is_unconstrained(eqn, self.mesh)

    def _called(self, eqn: core.JaxprEqn, facts: registry.Facts, operands: list[Ref]) -> Any:
        """The jaxpr that an op is lowered as and its inputs, if it is lowered as one."""
        if facts.control in ("call", "remat"):
            return eqn.params.get("jaxpr") or eqn.params["call_jaxpr"], operands
        if facts.control == "solve":
            return private.linear_solver(eqn.params, operands)
        with eqn.ctx.manager:
            body = libraries.body(eqn.primitive, avals.of_equation(eqn)[0], eqn.params)
        return body and not body.effects and (body, operands)

    def _may_place(self, eqn: core.JaxprEqn, operands: list[Ref]) -> bool:
        """Whether an op's values may lie otherwise than their types say."""
        types, results = avals.of_equation(eqn)
        if not all(options.is_placeable(aval, self.mesh) for aval in types + results):
            return False
        return options.is_unconstrained(eqn, self.mesh) and not self.any_unplaced(operands)

    def _parts(self, eqn: core.JaxprEqn, facts: registry.Facts, operands: list[Ref]) -> Any:
        """The jaxpr of the simpler ops that an op is made of, if its entry gives one."""
        assert facts.spelled_out
        if not self._may_place(eqn, operands):
            return None
        types = avals.of_equation(eqn)[0]
        if blocks.index_type(*(size for aval in types for size in aval.shape)) != jnp.int32:
            return None  # the parts count rows in int32, and the op's own kernel does not
        if not (fn := facts.spelled_out(types, list(map(self.index, operands)), **eqn.params)):
            return None
        with eqn.ctx.manager, settings.mode("resolve"):
            return jax.make_jaxpr(fn)(*types)

    def _opened(
        self, eqn: core.JaxprEqn, jaxpr: Any, operands: list[Ref], scope: Scope
    ) -> list[Ref]:
        body = private.opened(jaxpr := private.expanded(jaxpr))
        consts = [
            self.source(var.aval, scope, steps.Constant(value), value)
            for var, value in zip(body.constvars, getattr(jaxpr, "consts", ()), strict=True)
        ]
        inner = dataclasses.replace(scope, call=private.call_source(eqn))
        return self._equations(body, [*consts, *operands], inner)

    def _op(
        self, eqn: core.JaxprEqn, facts: registry.Facts, operands: list[Ref], scope: Scope
    ) -> list[int]:
        types, results = avals.of_equation(eqn)
        has_rule, is_pin = bool(registry.rule_of(eqn.primitive)), pins.is_pin(eqn)
        key = None
        # A constant is made again for each use, since each may want it in another placement.
        if has_rule and not eqn.effects and any(isinstance(ref, int) for ref in operands):
            same = (
                ref if isinstance(ref, int) else (ref.aval, keys.exact(ref.val)) for ref in operands
            )
            key = (eqn.primitive, keys.Params(eqn.params), eqn.ctx, is_pin, *results, *same)
            if key in scope.known:
                return scope.known[key]
        if facts.places:  # the operands take our routes, and leave the op nothing to move
            ends = zip(operands, types, results, strict=True)
            types = [r if self._is_a_move(ref, x, r) else x for ref, x, r in ends]
            choices = options.fixed(types, results, self.mesh, Role.PORT)
        else:
            known = tuple(self._known(ref, eqn.primitive) for ref in operands)
            is_free = not is_pin and not self.any_unplaced(operands)
            choices = options.of_op(eqn, known, self.mesh, is_free)
        scope.body.steps.append(self.graph.now)
        values = self.add(choices, operands, results, eqn, scope).results
        if key:
            scope.known[key] = values
        if self.any_unplaced(operands) or (not has_rule and avals.explicit_mesh(types)):
            loose = (v for v, aval in zip(values, results, strict=True) if _has_no_mesh(aval))
            self.unplaced.update(loose)
        if facts.folded or facts.reshapes:
            self.graph.values[values[0]].is_zero = all(map(self.is_zero, operands))
        if facts.folded and may_be_index(results[0]):
            indices = list(map(self.index, operands))
            if all(x is not None for x in indices):
                self.indices[values[0]] = facts.folded(indices, results[0].shape)
        return values

    def _known(self, ref: Ref, primitive: core.Primitive) -> options.Known:
        if not isinstance(ref, int):
            return options.known_of(ref, primitive)
        return options.Known.ZERO if self.is_zero(ref) else options.Known.NOTHING

    def _is_a_move(self, ref: Ref, operand: Any, result: Any) -> bool:
        are_placeable = all(options.is_placeable(aval, self.mesh) for aval in (operand, result))
        return are_placeable and not self.any_unplaced([ref])


def _has_no_mesh(aval: Any) -> bool:
    return type(aval) is core.ShapedArray and bool(aval.ndim) and aval.sharding.mesh.empty
