"""Reads the ops that run bodies: scans, while loops, conditionals and remats."""

import math
from collections.abc import Callable, Sequence
from typing import Any

from sharding_rules.compiler.building import Builder, Ref, Scope
from sharding_rules.compiler.structure import Bodies, Control, Slot
from sharding_rules.scheduling.graph import Use
from sharding_rules.shim import private
from sharding_rules.shim.private import core

UNKNOWN_TRIPS = 16
"""How often a `while_loop` is taken to run."""

ReadBody = Callable[[Scope, list[int]], list[Ref]]


class Boundary:
    """Adds the ports round one op's bodies, and has `read` add the bodies."""

    def __init__(self, builder: Builder, read: ReadBody, eqn: core.JaxprEqn, scope: Scope) -> None:
        self._builder, self._read, self._eqn, self._scope = builder, read, eqn, scope
        self._graph, self._start, self._entries = builder.graph, builder.graph.now, list[Slot]()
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

    def _scan(self, operands: list[Ref]) -> tuple[Bodies, list[int]]:
        params = self._eqn.params
        inner = self._scope.inside(self._eqn, params["jaxpr"], params["length"], params["length"])
        (consts, carries), types = private.scan_counts(params), _input_types(inner)
        ports = [
            self._carry(ref, aval, self._results[index - consts], [inner])
            if consts <= index < consts + carries
            else self._entry(ref, [(aval, inner)], is_constant=index < consts)
            for index, (ref, aval) in enumerate(zip(operands, types, strict=True))
        ]
        outputs = self._read(inner, [self._graph.ops[port].results[0] for port in ports])
        carried = self._close(ports[consts : consts + carries], outputs, inner)
        stacked = [
            self._exit([(ref, inner)], aval)
            for ref, aval in zip(outputs[carries:], self._results[carries:], strict=True)
        ]
        self._hold(ports)
        return {"jaxpr": inner.body}, carried + stacked

    def _while(self, operands: list[Ref]) -> tuple[Bodies, list[int]]:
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
        (flag,) = self._read(test, tested)
        kept = [private.opened(test.body.jaxpr).outvars[0].aval]
        test.body.outputs = [(self._builder.sink([flag], kept, eqn, test), 0)]
        outputs = self._read(step, [values[0] for values in inputs[first:]])
        carried = self._close(ports[second:], outputs, step)
        self._hold(ports)
        return {"cond_jaxpr": test.body, "body_jaxpr": step.body}, carried

    def _cond(self, operands: list[Ref]) -> tuple[Bodies, list[int]]:
        branches = [self._scope.inside(self._eqn, jaxpr) for jaxpr in self._eqn.params["branches"]]
        index = [self._eqn.invars[0].aval]
        self._entries.append((self._builder.sink(operands[:1], index, self._eqn, self._scope), 0))
        return {"branches": tuple(b.body for b in branches)}, self._branches(operands[1:], branches)

    def _remat(self, operands: list[Ref]) -> tuple[Bodies, list[int]]:
        inner = self._scope.inside(self._eqn, self._eqn.params["jaxpr"])
        return {"jaxpr": inner.body}, self._branches(operands, [inner], is_shared=False)

    def _branches(
        self, operands: list[Ref], scopes: list[Scope], is_shared: bool = True
    ) -> list[int]:
        """Bodies of which one runs, once. Gives the results."""
        ports = [
            self._entry(ref, list(zip(types, scopes, strict=True)), is_constant=True)
            for ref, *types in zip(operands, *map(_input_types, scopes), strict=True)
        ]
        outputs = []
        for index, scope in enumerate(scopes):
            inputs = [self._graph.ops[port].results[index] for port in ports]
            outputs.append([(ref, scope) for ref in self._read(scope, inputs)])
        self._hold(ports, is_shared)
        return [self._exit(each, aval) for aval, *each in zip(self._results, *outputs, strict=True)]

    def _entry(self, ref: Ref, inner: list[tuple[Any, Scope]], is_constant: bool) -> int:
        """The port of an operand that the bodies read whole, or else a slice of on each trip."""
        self._entries.append((number := self._graph.now, 0))
        types = [self._eqn.invars[len(self._entries) - 1].aval], [aval for aval, _ in inner]
        op = self._builder.port([ref], types, self._eqn, self._scope)
        rows = self._builder.index_rows.get(ref) if isinstance(ref, int) else None
        for value, (_, scope) in zip(op.results, inner, strict=True):
            self._builder.indices[value] = self._builder.index(ref) if is_constant else rows
            self._graph.values[value].region = scope.region
            self._graph.values[value].holds_memory = not is_constant
            self._graph.values[value].is_zero = self._builder.is_zero(ref)
        return number

    def _carry(self, ref: Ref, inner: Any, result: Any, scopes: list[Scope]) -> int:
        """A carry's port: it takes the first and next values, and gives the body's and the last."""
        self._entries.append((number := self._graph.now, 0))
        types = [inner, inner], [*[inner] * len(scopes), result]
        op = self._builder.port([ref], types, self._eqn, self._scope)
        op.trips = self._eqn.params.get("length", math.inf)
        for value, scope in zip(op.results, scopes, strict=False):
            self._graph.values[value].region = scope.region
            self._graph.values[value].holds_memory = False
        return number

    def _close(self, ports: list[int], outputs: list[Ref], scope: Scope) -> list[int]:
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
                self._builder.note_literal(number, 1, ref)
            self._graph.values[self._graph.ops[number].results[-1]].lasts = now
        return [self._graph.ops[number].results[-1] for number in ports]

    def _exit(self, outputs: Sequence[tuple[Ref, Scope]], result: Any) -> int:
        """The port of a result, which each body gives, or gives a slice of on each trip."""
        types: list[Any] = []
        for slot, (_, scope) in enumerate(outputs):
            types.append(private.opened(scope.body.jaxpr).outvars[len(scope.body.outputs)].aval)
            scope.body.outputs.append((self._graph.now, slot))
        op = self._builder.port(
            [ref for ref, _ in outputs], (types, [result]), self._eqn, self._scope
        )
        is_zero = all(self._builder.is_zero(ref) for ref, _ in outputs)
        self._graph.values[op.results[0]].is_zero = is_zero
        if result.ndim > types[0].ndim:
            self._graph.values[op.results[0]].born = self._start
            self._builder.index_rows[op.results[0]] = self._builder.index(outputs[0][0])
        return op.results[0]

    def _hold(self, ports: list[int], is_shared: bool = True) -> None:
        """Keeps what the bodies read in memory until they are done with it."""
        for op in (self._graph.ops[port] for port in ports):
            if len(op.operands) == 1 and (use := op.operands[0]):
                op.operands[0] = use._replace(last=self._graph.now, is_shared=is_shared)


def _input_types(scope: Scope) -> list[Any]:
    return [var.aval for var in private.opened(scope.body.jaxpr).invars]
