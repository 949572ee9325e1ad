"""Reads the ops that run bodies: scans, while loops, conditionals, remats and shared calls."""

import math
from collections.abc import Callable, Sequence
from typing import NamedTuple

from sharding_rules import private
from sharding_rules.frontend.builder import Builder, Ref, Scope
from sharding_rules.frontend.structure import Bodies, Control, Slot
from sharding_rules.ir.graph import Use
from sharding_rules.private import Aval, core

ReadBody = Callable[[Scope, list[int]], list[Ref]]

OVER_BLOCKS = "sharding_rules_blocks"
"""The named scope of the outer of the two `while_loop`s that a rewrite has made of one."""

ONE_BLOCK = "sharding_rules_block_of_"
"""That of the inner one, which ends with the most trips that it makes."""


class SharedCall(NamedTuple):
    """A call whose body has been read, with the numbers of its arguments' and results' ops."""

    scope: Scope
    entries: list[int]
    exits: list[int]


class RegionReader:
    """Adds the boundary ops round one equation's bodies, and has `read` add the bodies.

    Each public method takes the equation's operands, and returns the values of its results.
    """

    def __init__(self, builder: Builder, read: ReadBody, eqn: core.JaxprEqn, scope: Scope) -> None:
        self._builder = builder
        self._read = read
        self._eqn = eqn
        self._scope = scope
        self._graph = builder.graph
        self._start = builder.graph.now
        self._entries: list[Slot] = []
        self._results = [var.aval for var in eqn.outvars]

    def scan(self, operands: list[Ref]) -> list[int]:
        params = self._eqn.params
        inner = self._scope.inside(self._eqn, params["jaxpr"], params["length"])
        consts, carries = private.scan_counts(params)
        types = _input_types(inner)
        entries = [
            self._carry(ref, aval, self._results[index - consts], [inner], params["length"])
            if consts <= index < consts + carries
            else self._entry(ref, [(aval, inner)], is_constant=index < consts)
            for index, (ref, aval) in enumerate(zip(operands, types, strict=True))
        ]
        outputs = self._read(inner, [self._graph.ops[entry].results[0] for entry in entries])
        carried = self._close(entries[consts : consts + carries], outputs, inner)
        stacked = [
            self._exit([(ref, inner)], aval)
            for ref, aval in zip(outputs[carries:], self._results[carries:], strict=True)
        ]
        self._hold(entries)
        self._note_trips(entries)
        return self._done({"jaxpr": inner.body}, carried + stacked)

    def while_loop(self, operands: list[Ref]) -> list[int]:
        eqn = self._eqn
        params = eqn.params
        length, most = _trips_of_while(eqn)
        test = self._scope.inside(eqn, params["cond_jaxpr"], length)
        step = self._scope.inside(eqn, params["body_jaxpr"], length)
        first = params["cond_nconsts"]
        second = params["cond_nconsts"] + params["body_nconsts"]
        scopes = [test] * first + [step] * (second - first)
        types = _input_types(test)[:first] + _input_types(step)
        entries = [
            self._entry(ref, [(aval, scopes[index])], is_constant=True)
            if index < second
            else self._carry(ref, aval, self._results[index - second], [step, test], most)
            for index, (ref, aval) in enumerate(zip(operands, types, strict=True))
        ]
        inputs = [self._graph.ops[entry].results for entry in entries]
        (flag,) = self._read(test, [v[0] for v in inputs[:first]] + [v[1] for v in inputs[second:]])
        kept = [private.opened(test.body.jaxpr).outvars[0].aval]
        test.body.outputs = [(self._builder.sink([flag], kept, eqn, test), 0)]
        outputs = self._read(step, [values[0] for values in inputs[first:]])
        carried = self._close(entries[second:], outputs, step)
        self._hold(entries)
        self._note_trips(entries)
        return self._done({"cond_jaxpr": test.body, "body_jaxpr": step.body}, carried)

    def cond(self, operands: list[Ref]) -> list[int]:
        branches = [self._scope.inside(self._eqn, jaxpr) for jaxpr in self._eqn.params["branches"]]
        self._scope.region.children[-len(branches) :] = [[branch.region for branch in branches]]
        index = [self._eqn.invars[0].aval]
        self._entries.append((self._builder.sink(operands[:1], index, self._eqn, self._scope), 0))
        results = self._branches(operands[1:], branches)
        return self._done({"branches": tuple(branch.body for branch in branches)}, results)

    def marker(self, operands: list[Ref]) -> list[int]:
        """Reads an op that returns each operand, which is a call with nothing between its ends."""
        results = []
        for ref, aval in zip(operands, self._results, strict=True):
            self._entries.append((self._graph.now, 0))
            op = self._builder.boundary([ref], ([aval], [aval]), self._eqn, self._scope, False)
            results += op.results
        return self._done({}, results)

    def call(self, operands: list[Ref], name: str, is_shared: bool) -> tuple[list[int], SharedCall]:
        """Reads the body in the parameter `name`. Returns also what `call_again` needs.

        A body that `is_shared` is told nothing of its arguments, since other calls pass others.
        """
        inner = self._scope.inside(self._eqn, self._eqn.params[name])
        results = self._branches(operands, [inner], is_shared)
        exits = [self._graph.values[value].producer for value in results]
        shared = SharedCall(inner, [number for number, _ in self._entries], exits)
        return self._done({name: inner.body}, results), shared

    def call_again(self, operands: list[Ref], name: str, first: SharedCall) -> list[int]:
        """Adds only boundaries for another call of a body, each tied to that of the first call."""
        graph = self._graph
        builder = self._builder

        def tied(number: int, ref: Ref | None) -> int:
            options = graph.ops[number].options
            (model,) = graph.ops[number].results
            op = builder.add(
                options, [ref], [builder.out.types[model]], self._eqn, self._scope, True
            )
            op.same_as = number
            value = graph.values[op.results[0]]
            value.holds_memory = ref is None
            value.is_zero = graph.values[model].is_zero
            if model in builder.unplaced:
                builder.unplaced.update(op.results)
            return op.results[0]

        for number, ref in zip(first.entries, operands, strict=True):
            self._entries.append((graph.now, 0))
            tied(number, ref)
        self._hold([number for number, _ in self._entries])
        first.scope.region.callers.append((self._scope.region, 1))
        graph.repeats[graph.now] = first.scope.region
        return self._done({name: first.scope.body}, [tied(number, None) for number in first.exits])

    def _done(self, bodies: Bodies, results: list[int]) -> list[int]:
        self._scope.body.steps.append(Control(self._eqn, self._entries, bodies, results))
        return results

    def _note_trips(self, entries: list[int]) -> None:
        if entries:  # a loop that reads nothing is a constant
            self._graph.ops[entries[0]].starts_trips = compiled_trips(self._eqn)

    def _branches(
        self, operands: list[Ref], scopes: list[Scope], is_shared: bool = False
    ) -> list[int]:
        """Reads bodies of which one runs, once."""
        entries = [
            self._entry(ref, list(zip(types, scopes, strict=True)), True, is_shared)
            for ref, *types in zip(operands, *map(_input_types, scopes), strict=True)
        ]
        outputs = []
        for index, scope in enumerate(scopes):
            inputs = [self._graph.ops[entry].results[index] for entry in entries]
            outputs.append([(ref, scope) for ref in self._read(scope, inputs)])
        self._hold(entries)
        return [self._exit(each, aval) for aval, *each in zip(self._results, *outputs, strict=True)]

    def _entry(
        self, ref: Ref, inner: list[tuple[Aval, Scope]], is_constant: bool, is_shared: bool = False
    ) -> int:
        """Adds an argument that the bodies read whole, or else a slice of on each trip."""
        number = self._graph.now
        self._entries.append((number, 0))
        types = [self._eqn.invars[len(self._entries) - 1].aval], [aval for aval, _ in inner]
        op = self._builder.boundary([ref], types, self._eqn, self._scope, defers=not is_shared)
        for value, (_, scope) in zip(op.results, inner, strict=True):
            self._graph.values[value].region = scope.region
            self._graph.values[value].holds_memory = not is_constant
            if not is_shared:
                self._graph.values[value].is_zero = self._builder.is_zero(ref)
        return number

    def _carry(self, ref: Ref, inner: Aval, result: Aval, scopes: list[Scope], trips: float) -> int:
        """Adds a carry: it takes the first and next values, and gives the body's and the last."""
        number = self._graph.now
        self._entries.append((number, 0))
        types = [inner, inner], [*[inner] * len(scopes), result]
        op = self._builder.boundary([ref], types, self._eqn, self._scope)
        op.trips = trips
        for value, scope in zip(op.results, scopes, strict=False):
            self._graph.values[value].region = scope.region
            self._graph.values[value].holds_memory = False
        return number

    def _close(self, carries: list[int], outputs: list[Ref], scope: Scope) -> list[int]:
        """Leads a body's first outputs back to its carries. Returns the last carry."""
        now = self._graph.now
        for number, ref in zip(carries, outputs, strict=False):
            scope.body.outputs.append((number, 1))
            op = self._graph.ops[number]
            op.operands.append(Use(ref, now, now) if isinstance(ref, int) else None)
            if isinstance(ref, int):
                self._graph.values[ref].holds_memory = False
            else:
                self._builder.note_literal(number, 1, ref)
            self._graph.values[op.results[-1]].lasts = now
        return [self._graph.ops[number].results[-1] for number in carries]

    def _exit(self, outputs: Sequence[tuple[Ref, Scope]], result: Aval) -> int:
        """Adds a result, which each body gives, or gives a slice of on each trip."""
        types: list[Aval] = []
        for slot, (_, scope) in enumerate(outputs):
            types.append(private.opened(scope.body.jaxpr).outvars[len(scope.body.outputs)].aval)
            scope.body.outputs.append((self._graph.now, slot))
        refs = [ref for ref, _ in outputs]
        (value,) = self._builder.boundary(refs, (types, [result]), self._eqn, self._scope).results
        self._graph.values[value].is_zero = all(map(self._builder.is_zero, refs))
        if result.ndim > types[0].ndim:
            self._graph.values[value].born = self._start
        return value

    def _hold(self, entries: list[int]) -> None:
        """Keeps what the bodies read in memory until they are done with it."""
        reuses = not private.is_barrier(self._eqn)
        for op in (self._graph.ops[entry] for entry in entries):
            use = op.operands[0]
            is_carry = len(op.operands) > 1
            if use and not is_carry:
                op.operands[0] = use._replace(last=self._graph.now, is_shared=reuses)


def compiled_trips(loop: core.JaxprEqn) -> int:
    """Returns how many trips a loop makes once it is unrolled; 1 if that is unknown."""
    length = loop.params.get("length", 1)
    if not isinstance(length, int):
        return 1
    unroll = loop.params.get("unroll") or max(length, 1)  # 0 unrolls all of it
    return math.ceil(length / unroll)


def _trips_of_while(eqn: core.JaxprEqn) -> tuple[float, float]:
    """The length that a `while_loop` is taken to have, and the most that it can have.

    Infinity stands for an unknown one.
    """
    innermost = str(eqn.source_info.name_stack).rpartition("/")[2]
    if innermost == OVER_BLOCKS:  # a loop of unknown length is taken to be shorter than a block
        return 1, math.inf
    if innermost.startswith(ONE_BLOCK):
        return math.inf, int(innermost.removeprefix(ONE_BLOCK))
    return math.inf, math.inf


def _input_types(scope: Scope) -> list[Aval]:
    return [var.aval for var in private.opened(scope.body.jaxpr).invars]
