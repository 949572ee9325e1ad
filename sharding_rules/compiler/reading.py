"""Reads a jaxpr as the scheduler's graph.

Calls are opened, each by itself. An op that repeats another is read once, as XLA computes it once.
"""

import dataclasses
from collections.abc import Sequence
from typing import Any

import jax
import numpy as np
from jax.sharding import AbstractMesh

from sharding_rules import registry, settings
from sharding_rules.compiler import avals, libraries, options, pins, steps
from sharding_rules.compiler.structure import Body, Control, Origin, Reading, Slot
from sharding_rules.scheduling.candidates import Options, Role
from sharding_rules.scheduling.graph import Graph, Op, Region, Use
from sharding_rules.shim import private
from sharding_rules.shim.private import core

UNKNOWN_TRIPS = 16
"""How often a `while_loop` is taken to run."""

Ref = int | core.Literal
"""A value of the graph, or a scalar literal."""


def read(
    jaxpr: Any,
    mesh: AbstractMesh,
    results: Sequence[Any] | None = None,
    donated: Sequence[bool] = (),
    spell_out: bool = False,
) -> Reading:
    """The graph of a program on `mesh`.

    Args:
        jaxpr: The program, with or without its constants.
        mesh: The mesh whose Explicit axes are scheduled.
        results: The types that its results must have, if not their own.
        donated: For each argument, whether a result may reuse its memory.
        spell_out: Whether to read an op as the simpler ones that its entry says it is made of.
    """
    reader, body = _Reader(mesh, jaxpr, spell_out), private.opened(jaxpr)
    graph, scope = reader.graph, _Scope(reader.out.top, reader.graph.top)
    inputs = [reader.source(var.aval, scope) for var in body.invars]
    outputs = reader.body(scope, inputs)
    results = results or [atom.aval for atom in body.outvars]
    reader.add(options.fixed(results, [], mesh, Role.PORT), outputs, [], None, scope)
    scope.body.outputs = [(graph.now - 1, slot) for slot in range(len(outputs))]
    spare = [body.invars[i].aval.shape for i, is_donated in enumerate(donated) if is_donated]
    for value in inputs:
        graph.values[value].born, graph.values[value].lasts = 0, graph.now
    for ref in dict.fromkeys(ref for ref in outputs if isinstance(ref, int) and ref not in inputs):
        if graph.values[ref].shape in spare:
            spare.remove(graph.values[ref].shape)
            graph.values[ref].holds_memory = False
    return reader.out


@dataclasses.dataclass(frozen=True)
class _Scope:
    """Where equations are being read.

    Attributes:
        call: The source of the opened calls since the start of the body.
        known: The results of the ops so far, by what they compute.
    """

    body: Body
    region: Region
    outer: tuple[core.JaxprEqn, ...] = ()
    count: int = 1
    call: Any = None
    known: dict[Any, list[int]] = dataclasses.field(default_factory=dict)

    def inside(self, eqn: core.JaxprEqn, jaxpr: Any, runs: float = 1, count: int = 1) -> "_Scope":
        region = Region(self.region.runs * runs)
        return _Scope(Body(jaxpr), region, (*self.outer, eqn), self.count * count)


class _Reader:
    def __init__(self, mesh: AbstractMesh, jaxpr: Any, spell_out: bool) -> None:
        self.mesh, self.graph, self._spell_out = mesh, Graph(avals.grid_of(mesh)), spell_out
        self.out = Reading(mesh, self.graph, Body(jaxpr))
        self._unplaced: set[int] = set()  # library calls' results, whose types say nothing
        self._indices: dict[
            int, np.ndarray | None
        ] = {}  # the small integer values that are constant

    def add(
        self,
        choices: Options,
        operands: Sequence[Ref],
        results: Sequence[Any],
        eqn: core.JaxprEqn | None,
        scope: _Scope,
        is_port: bool = False,
    ) -> Op:
        for slot, ref in enumerate(operands):
            if not isinstance(ref, int):
                self.out.literals[self.graph.now, slot] = ref
        self.out.origins.append(Origin(eqn, scope.outer, scope.count, is_port))
        self.out.types += results
        return self.graph.add(
            choices, [r if isinstance(r, int) else None for r in operands], scope.region
        )

    def source(self, aval: Any, scope: _Scope, atom: Any = None, constant: Any = None) -> int:
        """A value that no op computes: an argument, or a constant that `atom` stands for."""
        (value,) = self.add(
            options.fixed([], [aval], self.mesh, Role.PORT), [], [aval], None, scope
        ).results
        if atom is not None:
            self.out.constants[value] = atom
        if isinstance(atom, steps.Constant):
            scope.body.steps.append(self.graph.now - 1)
        if isinstance(constant, np.ndarray) and _may_be_index(aval):
            self._indices[value] = constant
        return value

    def body(self, scope: _Scope, inputs: list[int]) -> list[Ref]:
        """Reads the body of `scope` on `inputs`, and gives its outputs."""
        jaxpr, scope.body.inputs = private.opened(scope.body.jaxpr), inputs
        values = dict(zip(jaxpr.constvars, getattr(scope.body.jaxpr, "consts", ()), strict=False))
        consts = [self.source(var.aval, scope, var, values.get(var)) for var in jaxpr.constvars]
        outputs = self._equations(jaxpr, [*consts, *inputs], scope)
        scope.region.end = self.graph.now
        return outputs

    def _equations(self, jaxpr: core.Jaxpr, inputs: Sequence[Ref], scope: _Scope) -> list[Ref]:
        refs: dict[Any, Ref] = dict(zip([*jaxpr.constvars, *jaxpr.invars], inputs, strict=True))

        def ref(atom: Any) -> Ref:
            if not isinstance(atom, core.Literal):
                return refs[atom]
            return self.source(atom.aval, scope, atom, atom.val) if np.ndim(atom.val) else atom

        for eqn in jaxpr.eqns:
            if scope.call:
                eqn = eqn.replace(source_info=private.nested_source(scope.call, eqn.source_info))
            results = self._equation(eqn, list(map(ref, eqn.invars)), scope)
            refs.update(zip(eqn.outvars, results, strict=True))
        return list(map(ref, jaxpr.outvars))

    def _equation(self, eqn: core.JaxprEqn, operands: list[Ref], scope: _Scope) -> Sequence[Ref]:
        entry = registry.lookup(eqn.primitive)
        facts = entry.facts if entry else registry.Facts()
        if facts.is_identity:
            return operands
        if (entry is None or facts.control) and self._may_open(eqn):
            if facts.control in ("scan", "while", "cond") or private.is_barrier(eqn):
                return _Boundary(self, eqn, scope).read(facts.control, operands)
            if called := self._called(eqn, facts, operands):
                return self._opened(eqn, *called, scope)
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

    def _parts(self, eqn: core.JaxprEqn, facts: registry.Facts, operands: list[Ref]) -> Any:
        """The jaxpr of the simpler ops that an op is made of, if its entry gives one."""
        assert facts.spelled_out
        types, results = avals.of_equation(eqn)
        if not all(options.is_placeable(aval, self.mesh) for aval in types + results):
            return None
        if not options.is_unconstrained(eqn, self.mesh) or self._any_unplaced(operands):
            return None
        if not (fn := facts.spelled_out(types, list(map(self.index, operands)), **eqn.params)):
            return None
        with eqn.ctx.manager, settings.mode("resolve"):
            return jax.make_jaxpr(fn)(*types)

    def _opened(
        self, eqn: core.JaxprEqn, jaxpr: Any, operands: list[Ref], scope: _Scope
    ) -> list[Ref]:
        body = private.opened(jaxpr)
        consts = [
            self.source(var.aval, scope, steps.Constant(value), value)
            for var, value in zip(body.constvars, getattr(jaxpr, "consts", ()), strict=True)
        ]
        inner = dataclasses.replace(scope, call=private.call_source(eqn))
        return self._equations(body, [*consts, *operands], inner)

    def _op(
        self, eqn: core.JaxprEqn, facts: registry.Facts, operands: list[Ref], scope: _Scope
    ) -> list[int]:
        types, results = avals.of_equation(eqn)
        has_rule, is_pin = bool(registry.rule_of(eqn.primitive)), pins.is_pin(eqn)
        key = None
        # A constant is made again for each use, since each may want it in another placement.
        if has_rule and not eqn.effects and any(isinstance(ref, int) for ref in operands):
            same = (ref if isinstance(ref, int) else (ref.aval, repr(ref.val)) for ref in operands)
            key = (eqn.primitive, *eqn.params.items(), eqn.ctx, is_pin, *results, *same)
            if key in scope.known:
                return scope.known[key]
        if facts.places:  # the operands take our routes, and leave the op nothing to move
            types = [r if self._is_a_move(x, r) else x for x, r in zip(types, results, strict=True)]
            choices = options.fixed(types, results, self.mesh, Role.PORT)
        else:
            literals = [None if isinstance(ref, int) else np.asarray(ref.val) for ref in operands]
            is_free = not is_pin and not self._any_unplaced(operands)
            choices = options.of_op(eqn, literals, self.mesh, is_free)
        scope.body.steps.append(self.graph.now)
        values = self.add(choices, operands, results, eqn, scope).results
        if key:
            scope.known[key] = values
        if not has_rule and avals.explicit_mesh(types):
            loose = (v for v, aval in zip(values, results, strict=True) if _has_no_mesh(aval))
            self._unplaced.update(loose)
        if facts.folded and _may_be_index(results[0]):
            known = list(map(self.index, operands))
            if all(x is not None for x in known):
                self._indices[values[0]] = facts.folded(known, results[0].shape)
        return values

    def _is_a_move(self, operand: Any, result: Any) -> bool:
        return all(options.is_placeable(aval, self.mesh) for aval in (operand, result))

    def _any_unplaced(self, operands: Sequence[Ref]) -> bool:
        return any(isinstance(ref, int) and ref in self._unplaced for ref in operands)

    def index(self, ref: Ref) -> np.ndarray | None:
        """The value of a small array of integers, if it is known to be constant."""
        if isinstance(ref, int):
            return self._indices.get(ref)
        return np.asarray(ref.val) if _may_be_index(ref.aval) else None

    def port(
        self,
        operands: Sequence[Ref],
        types: tuple[Sequence[Any], Sequence[Any]],
        eqn: core.JaxprEqn,
        scope: _Scope,
        is_constant: bool = False,
    ) -> Op:
        """An op that passes a value on. `types` are those of its operands and of its results."""
        is_free = not self._any_unplaced(operands)
        choices = options.of_port(tuple(types[0]), tuple(types[1]), self.mesh, is_free)
        op = self.add(choices, operands, types[1], eqn, scope, is_port=True)
        if not is_free:
            self._unplaced.update(op.results)
        if is_constant and (known := self.index(operands[0])) is not None:
            self._indices.update(dict.fromkeys(op.results, known))
        return op


def _may_be_index(aval: Any) -> bool:
    return (
        type(aval) is core.ShapedArray
        and aval.ndim <= 1
        and aval.dtype.name in ("int32", "int64")
        and aval.size in range(1, 9)
    )


def _has_no_mesh(aval: Any) -> bool:
    return type(aval) is core.ShapedArray and bool(aval.ndim) and aval.sharding.mesh.empty


class _Boundary:
    """Reads a loop, a conditional or a remat: the ports round its bodies, and the bodies."""

    def __init__(self, reader: _Reader, eqn: core.JaxprEqn, scope: _Scope) -> None:
        self._reader, self._graph, self._eqn, self._scope = reader, reader.graph, eqn, scope
        self._start, self._entries = reader.graph.now, list[Slot]()
        self._results = [var.aval for var in eqn.outvars]

    def read(self, control: str | None, operands: list[Ref]) -> list[int]:
        readers = {
            "scan": self._scan,
            "while": self._while,
            "cond": self._cond,
            "remat": self._remat,
        }
        bodies, results = readers[str(control)](operands)
        self._scope.body.steps.append(Control(self._eqn, self._entries, bodies, results))
        return results

    def _scan(self, operands: list[Ref]) -> tuple[dict[str, Any], list[int]]:
        params = self._eqn.params
        inner = self._scope.inside(self._eqn, params["jaxpr"], params["length"], params["length"])
        (consts, carries), types = private.scan_counts(params), _input_types(inner)
        ports = [
            self._carry(ref, aval, self._results[index - consts], [inner])
            if consts <= index < consts + carries
            else self._entry(ref, [(aval, inner)], is_constant=index < consts)
            for index, (ref, aval) in enumerate(zip(operands, types, strict=True))
        ]
        outputs = self._reader.body(inner, [self._graph.ops[port].results[0] for port in ports])
        carried = self._close(ports[consts : consts + carries], outputs, inner)
        stacked = [
            self._exit([(ref, inner)], aval)
            for ref, aval in zip(outputs[carries:], self._results[carries:], strict=True)
        ]
        self._hold(ports)
        return {"jaxpr": inner.body}, carried + stacked

    def _while(self, operands: list[Ref]) -> tuple[dict[str, Any], list[int]]:
        params, eqn = self._eqn.params, self._eqn
        test, step = (
            self._scope.inside(eqn, params[n], UNKNOWN_TRIPS) for n in ("cond_jaxpr", "body_jaxpr")
        )
        first, second = params["cond_nconsts"], params["cond_nconsts"] + params["body_nconsts"]
        scopes = [test] * first + [step] * (second - first)
        types = _input_types(test)[:first] + _input_types(step)
        ports = [
            self._entry(ref, [(aval, scopes[index])], is_constant=True)
            if index < second
            else self._carry(ref, aval, self._results[index - second], [step, test])
            for index, (ref, aval) in enumerate(zip(operands, types, strict=True))
        ]
        inputs = [self._graph.ops[port].results for port in ports]
        tested = [v[0] for v in inputs[:first]] + [v[1] for v in inputs[second:]]
        (flag,) = self._reader.body(test, tested)
        kept = [private.opened(test.body.jaxpr).outvars[0].aval]
        self._reader.add(
            options.fixed(kept, [], self._reader.mesh, Role.PORT), [flag], [], eqn, test, True
        )
        test.body.outputs = [(self._graph.now - 1, 0)]
        outputs = self._reader.body(step, [values[0] for values in inputs[first:]])
        carried = self._close(ports[second:], outputs, step)
        self._hold(ports)
        return {"cond_jaxpr": test.body, "body_jaxpr": step.body}, carried

    def _cond(self, operands: list[Ref]) -> tuple[dict[str, Any], list[int]]:
        branches = [self._scope.inside(self._eqn, jaxpr) for jaxpr in self._eqn.params["branches"]]
        self._entries.append((self._graph.now, 0))
        index = options.fixed([self._eqn.invars[0].aval], [], self._reader.mesh, Role.PORT)
        self._reader.add(index, operands[:1], [], self._eqn, self._scope, is_port=True)
        return {"branches": tuple(b.body for b in branches)}, self._branches(operands[1:], branches)

    def _remat(self, operands: list[Ref]) -> tuple[dict[str, Any], list[int]]:
        inner = self._scope.inside(self._eqn, self._eqn.params["jaxpr"])
        return {"jaxpr": inner.body}, self._branches(operands, [inner], is_shared=False)

    def _branches(
        self, operands: list[Ref], scopes: list[_Scope], is_shared: bool = True
    ) -> list[int]:
        """Bodies of which one runs, once. Gives the results."""
        ports = [
            self._entry(ref, list(zip(types, scopes, strict=True)), is_constant=True)
            for ref, *types in zip(operands, *map(_input_types, scopes), strict=True)
        ]
        outputs = []
        for index, scope in enumerate(scopes):
            inputs = [self._graph.ops[port].results[index] for port in ports]
            outputs.append([(ref, scope) for ref in self._reader.body(scope, inputs)])
        self._hold(ports, is_shared)
        return [self._exit(each, aval) for aval, *each in zip(self._results, *outputs, strict=True)]

    def _entry(self, ref: Ref, inner: list[tuple[Any, _Scope]], is_constant: bool) -> int:
        """The port of an operand that the bodies read whole, or else a slice of on each trip."""
        self._entries.append((number := self._graph.now, 0))
        types = [self._eqn.invars[len(self._entries) - 1].aval], [aval for aval, _ in inner]
        op = self._reader.port([ref], types, self._eqn, self._scope, is_constant)
        for value, (_, scope) in zip(op.results, inner, strict=True):
            self._graph.values[value].region = scope.region
            self._graph.values[value].holds_memory = not is_constant
        return number

    def _carry(self, ref: Ref, inner: Any, result: Any, scopes: list[_Scope]) -> int:
        """A carry's port. It takes the first value and the next, and gives each body's and the last."""
        self._entries.append((number := self._graph.now, 0))
        types = [inner, inner], [*[inner] * len(scopes), result]
        op = self._reader.port([ref], types, self._eqn, self._scope)
        for value, scope in zip(op.results, scopes, strict=False):
            self._graph.values[value].region = scope.region
            self._graph.values[value].holds_memory = False
        return number

    def _close(self, ports: list[int], outputs: list[Ref], scope: _Scope) -> list[int]:
        """Leads a body's first outputs back to the ports of its carry. Gives the final carry."""
        now = self._graph.now
        for number, ref in zip(ports, outputs, strict=False):
            scope.body.outputs.append((number, 1))
            self._graph.ops[number].operands.append(
                Use(ref, now, now) if isinstance(ref, int) else None
            )
            if isinstance(ref, int):
                self._graph.values[ref].holds_memory = False
            else:
                self._reader.out.literals[number, 1] = ref
            self._graph.values[self._graph.ops[number].results[-1]].lasts = now
        return [self._graph.ops[number].results[-1] for number in ports]

    def _exit(self, outputs: Sequence[tuple[Ref, _Scope]], result: Any) -> int:
        """The port of a result, which each body gives, or gives a slice of on each trip."""
        types = []
        for slot, (_, scope) in enumerate(outputs):
            types.append(private.opened(scope.body.jaxpr).outvars[len(scope.body.outputs)].aval)
            scope.body.outputs.append((self._graph.now, slot))
        op = self._reader.port(
            [ref for ref, _ in outputs], (types, [result]), self._eqn, self._scope
        )
        if result.ndim > types[0].ndim:
            self._graph.values[op.results[0]].born = self._start
        return op.results[0]

    def _hold(self, ports: list[int], is_shared: bool = True) -> None:
        """Keeps what the bodies read in memory until they are done with it."""
        for op in (self._graph.ops[port] for port in ports):
            if len(op.operands) == 1 and (use := op.operands[0]):
                op.operands[0] = use._replace(last=self._graph.now, is_shared=is_shared)


def _input_types(scope: _Scope) -> list[Any]:
    return [var.aval for var in private.opened(scope.body.jaxpr).invars]
