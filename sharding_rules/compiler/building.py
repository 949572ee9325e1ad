"""Adds values and ops to the graph of a program that is being read."""

import dataclasses
from collections.abc import Sequence
from typing import Any

import numpy as np
from jax.sharding import AbstractMesh

from sharding_rules.compiler import avals, options, steps
from sharding_rules.compiler.structure import Body, Origin, Reading
from sharding_rules.kernels.blocks import has_zero
from sharding_rules.scheduling.candidates import Options, Role
from sharding_rules.scheduling.graph import Graph, Op, Region
from sharding_rules.shim.private import core

Ref = int | core.Literal
"""A value of the graph, or a scalar literal."""


@dataclasses.dataclass(frozen=True)
class Scope:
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

    def inside(self, eqn: core.JaxprEqn, jaxpr: Any, runs: float = 1, count: int = 1) -> "Scope":
        region = Region(self.region.runs * runs)
        return Scope(Body(jaxpr), region, (*self.outer, eqn), self.count * count)


class Builder:
    """A `Reading` under construction, and what is known of its values meanwhile.

    Attributes:
        unplaced: The results of library calls, whose types do not say how they lie.
        indices: The values of the small integer arrays that are constant.
        index_rows: The same for each row of a scan's stacked results.
    """

    def __init__(self, mesh: AbstractMesh, jaxpr: Any) -> None:
        self.mesh, self.graph = mesh, Graph(avals.grid_of(mesh))
        self.out = Reading(mesh, self.graph, Body(jaxpr))
        self.unplaced: set[int] = set()
        self.indices: dict[int, np.ndarray | None] = {}
        self.index_rows: dict[int, np.ndarray | None] = {}

    def add(
        self,
        choices: Options,
        operands: Sequence[Ref],
        results: Sequence[Any],
        eqn: core.JaxprEqn | None,
        scope: Scope,
        is_port: bool = False,
    ) -> Op:
        self.out.origins.append(Origin(eqn, scope.outer, scope.count, is_port))
        self.out.types += results
        values = [ref if isinstance(ref, int) else None for ref in operands]
        op = self.graph.add(choices, values, scope.region)
        for index, ref in enumerate(operands):
            if not isinstance(ref, int):
                self.note_literal(self.graph.now - 1, index, ref)
        return op

    def note_literal(self, number: int, index: int, literal: core.Literal) -> None:
        """Records that operand `index` of the op `number` is a literal."""
        self.out.literals[number, index] = literal
        if not self.is_zero(literal):
            self.graph.ops[number].nonzero_literals |= {index}

    def source(
        self,
        aval: Any,
        scope: Scope,
        atom: core.Atom | steps.Constant | None = None,
        constant: Any = None,
    ) -> int:
        """A value that no op computes: an argument, or a constant that `atom` stands for."""
        (value,) = self.add(
            options.fixed([], [aval], self.mesh, Role.PORT), [], [aval], None, scope
        ).results
        if atom is not None:
            self.out.constants[value] = atom
        if isinstance(atom, steps.Constant):
            scope.body.steps.append(self.graph.now - 1)
        if isinstance(constant, np.ndarray) and may_be_index(aval):
            self.indices[value] = constant
        if isinstance(constant, np.ndarray):
            self.graph.values[value].is_zero = _has_no_bit_set(constant)
        return value

    def sink(
        self, operands: Sequence[Ref], types: Sequence[Any], eqn: core.JaxprEqn | None, scope: Scope
    ) -> int:
        """An op that only takes values, as these types say. Gives its number."""
        choices = options.fixed(types, [], self.mesh, Role.PORT)
        self.add(choices, operands, [], eqn, scope, is_port=eqn is not None)
        return self.graph.now - 1

    def port(
        self,
        operands: Sequence[Ref],
        types: tuple[Sequence[Any], Sequence[Any]],
        eqn: core.JaxprEqn,
        scope: Scope,
    ) -> Op:
        """An op that passes a value on. `types` are those of its operands and of its results."""
        is_free = not self.any_unplaced(operands)
        choices = options.of_port(tuple(types[0]), tuple(types[1]), self.mesh, is_free)
        op = self.add(choices, operands, types[1], eqn, scope, is_port=True)
        if not is_free:
            self.unplaced.update(op.results)
        return op

    def is_zero(self, ref: Ref) -> bool:
        """Whether a value is known to be +0 throughout."""
        return self.graph.values[ref].is_zero if isinstance(ref, int) else _has_no_bit_set(ref.val)

    def any_unplaced(self, operands: Sequence[Ref]) -> bool:
        return any(isinstance(ref, int) and ref in self.unplaced for ref in operands)

    def index(self, ref: Ref) -> np.ndarray | None:
        """The value of a small array of integers, if it is known to be constant."""
        if isinstance(ref, int):
            return self.indices.get(ref)
        return np.asarray(ref.val) if may_be_index(ref.aval) else None


def _has_no_bit_set(constant: Any) -> bool:
    array = np.asarray(constant)
    return has_zero(array.dtype) and not np.frombuffer(array.tobytes(), np.uint8).any()


def may_be_index(aval: Any) -> bool:
    return (
        type(aval) is core.ShapedArray
        and aval.ndim <= 1
        and aval.dtype.name in ("int32", "int64")
        and aval.size in range(1, 9)
    )
