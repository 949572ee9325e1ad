"""Adds values and ops to the graph of a program that is being read."""

import dataclasses
from collections.abc import Hashable, Sequence

import numpy as np

from sharding_rules import avals
from sharding_rules.frontend import op_options
from sharding_rules.frontend.options_cache import OptionsCache
from sharding_rules.frontend.structure import Body, Constant, Origin, Reading
from sharding_rules.ir.graph import Graph, Op, Region
from sharding_rules.ir.options import Options
from sharding_rules.kernels.blocks import has_zero
from sharding_rules.private import Aval, ClosedJaxpr, Value, core

Ref = int | core.Literal
"""A value of the graph, or a scalar literal."""


@dataclasses.dataclass(frozen=True)
class Scope:
    """Where equations are being read.

    Attributes:
        outer: The equations of the regions round it, outermost first.
        computed: The results of the ops so far, by what they compute.
    """

    body: Body
    region: Region
    outer: tuple[core.JaxprEqn, ...] = ()
    computed: dict[Hashable, list[int]] = dataclasses.field(default_factory=dict)

    def inside(self, eqn: core.JaxprEqn, jaxpr: ClosedJaxpr, trips: float = 1) -> "Scope":
        """Returns the scope of a new region, which `eqn` runs so many times."""
        region = Region([(self.region, trips)])
        self.region.children.append([region])
        return Scope(Body(jaxpr), region, (*self.outer, eqn))


class Builder:
    """A `Reading` under construction.

    Attributes:
        out: The reading.
        unplaced: The results of library calls, whose types do not say how they are sharded.
    """

    def __init__(self, jaxpr: ClosedJaxpr, options: OptionsCache) -> None:
        self.options = options
        self.mesh = options.mesh
        self.graph = Graph(avals.grid_of(self.mesh))
        self.out = Reading(self.mesh, self.graph, Body(jaxpr))
        self.unplaced: set[int] = set()

    def add(
        self,
        options: Options,
        operands: Sequence[Ref | None],
        results: Sequence[Aval],
        eqn: core.JaxprEqn | None,
        scope: Scope,
        is_boundary: bool = False,
    ) -> Op:
        """Appends an op, whose results have the types `results`."""
        self.out.origins.append(Origin(eqn, scope.outer, is_boundary))
        self.out.types += results
        values = [ref if isinstance(ref, int) else None for ref in operands]
        op = self.graph.add(options, values, scope.region)
        for value, aval in zip(op.results, results, strict=True):
            self.graph.values[value].is_on_host = op_options.is_on_host(aval)
        for index, ref in enumerate(operands):
            if isinstance(ref, core.Literal):
                self.note_literal(self.graph.now - 1, index, ref)
        return op

    def note_literal(self, number: int, index: int, literal: core.Literal) -> None:
        """Records that operand `index` of the op `number` is a literal."""
        self.out.literals[number, index] = literal
        if not self.is_zero(literal):
            self.graph.ops[number].nonzero_literals |= {index}

    def source(
        self,
        aval: Aval,
        scope: Scope,
        atom: core.Atom | Constant | None = None,
        constant: Value = None,
    ) -> int:
        """Adds a value that no op computes: an argument, or a constant that `atom` stands for."""
        (value,) = self.add(self.options.fixed((), (aval,)), [], [aval], None, scope).results
        if atom is not None:
            self.out.constants[value] = atom
        if isinstance(atom, Constant):
            scope.body.steps.append(self.graph.now - 1)
        if isinstance(constant, np.ndarray):
            self.graph.values[value].is_zero = _has_no_bit_set(constant)
        return value

    def sink(
        self,
        operands: Sequence[Ref],
        types: Sequence[Aval],
        eqn: core.JaxprEqn | None,
        scope: Scope,
    ) -> int:
        """Adds an op that only takes values, sharded as these types say. Returns its number."""
        options = self.options.fixed(tuple(types), ())
        self.add(options, operands, [], eqn, scope, is_boundary=eqn is not None)
        return self.graph.now - 1

    def boundary(
        self,
        operands: Sequence[Ref],
        types: tuple[Sequence[Aval], Sequence[Aval]],
        eqn: core.JaxprEqn,
        scope: Scope,
        defers: bool = True,
    ) -> Op:
        """Adds an op that passes a value on, as a partial sum only if it `defers`.

        `types` are those of its operands and of its results.
        """
        is_free = not self.any_unplaced(operands)
        options = self.options.of_boundary(tuple(types[0]), tuple(types[1]), is_free, defers)
        op = self.add(options, operands, types[1], eqn, scope, is_boundary=True)
        if not is_free:
            self.unplaced.update(op.results)
        return op

    def is_zero(self, ref: Ref) -> bool:
        """Whether a value is known to be +0 throughout."""
        return self.graph.values[ref].is_zero if isinstance(ref, int) else _has_no_bit_set(ref.val)

    def any_unplaced(self, operands: Sequence[Ref]) -> bool:
        """Whether only XLA knows how one of these values is sharded."""
        found = self.unplaced
        return bool(found) and any(isinstance(ref, int) and ref in found for ref in operands)


def _has_no_bit_set(constant: Value) -> bool:
    array = np.asarray(constant)
    return has_zero(array.dtype) and not array.tobytes().strip(b"\0")
