"""Adds values and ops to the graph of a program that is being read."""

import dataclasses
import functools
from collections.abc import Hashable, Sequence

import numpy as np
from jax.sharding import AbstractMesh

from sharding_rules import avals
from sharding_rules.frontend import op_options
from sharding_rules.frontend.structure import Body, Constant, Origin, Reading
from sharding_rules.ir.graph import Graph, Op, Region
from sharding_rules.ir.options import Options
from sharding_rules.kernels.blocks import has_zero
from sharding_rules.private import Aval, ClosedJaxpr, Value, core, source_info_util

Ref = int | core.Literal
"""A value of the graph, or a scalar literal."""


@dataclasses.dataclass(frozen=True)
class Scope:
    """Where equations are being read.

    Attributes:
        outer: The equations of the regions round it, outermost first.
        call: The source of the opened calls since the start of the body.
        known: The results of the ops so far, by what they compute.
        is_spread: Whether they stand for an op that has been spread over the shards of a dim.
        is_nested: Whether they stand for a loop that has been nested. Its bodies do not.
    """

    body: Body
    region: Region
    outer: tuple[core.JaxprEqn, ...] = ()
    call: source_info_util.SourceInfo | None = None
    known: dict[Hashable, list[int]] = dataclasses.field(default_factory=dict)
    is_spread: bool = False
    is_nested: bool = False

    def inside(self, eqn: core.JaxprEqn, jaxpr: ClosedJaxpr, trips: float = 1) -> "Scope":
        """Returns the scope of a new region, which `eqn` runs so many times."""
        self.region.children.append([region := Region([(self.region, trips)])])
        return Scope(Body(jaxpr), region, (*self.outer, eqn), is_spread=self.is_spread)


class Builder:
    """A `Reading` under construction, and what is known of its values meanwhile.

    Ops of one kind get one `Options` object, by which repeated layers are recognised. So they are
    cached here: a cache that outlives the program could differ from one process to the next.

    Attributes:
        unplaced: The results of library calls, whose types do not say how they are sharded.
        indices: The values of the small integer arrays that are constant.
        index_rows: The same for each row of a scan's stacked results.
        aranges: The constants that are 0, 1, 2 and so on.
        passed: For a value that a region takes in unchanged, the one outside.
        while_lengths: As `Nested.lengths`, for the loops that we have made.
    """

    def __init__(self, mesh: AbstractMesh, jaxpr: ClosedJaxpr) -> None:
        self.mesh, self.graph = mesh, Graph(avals.grid_of(mesh))
        self.out = Reading(mesh, self.graph, Body(jaxpr))
        self.unplaced: set[int] = set()
        self.indices: dict[int, np.ndarray | None] = {}
        self.index_rows: dict[int, np.ndarray | None] = {}
        self.aranges: set[int] = set()
        self.passed: dict[int, Ref] = {}
        self.while_lengths: dict[int, tuple[float, float]] = {}
        self.fixed = functools.cache(functools.partial(op_options.fixed, mesh))
        self._of_boundary = functools.cache(functools.partial(op_options.of_boundary, mesh))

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
        (value,) = self.add(self.fixed((), (aval,)), [], [aval], None, scope).results
        if atom is not None:
            self.out.constants[value] = atom
        if isinstance(atom, Constant):
            scope.body.steps.append(self.graph.now - 1)
        if isinstance(constant, np.ndarray):
            self.graph.values[value].is_zero = _has_no_bit_set(constant)
            self.indices[value] = constant if may_be_index(aval) else None
            is_vector = constant.ndim == 1 and constant.dtype.kind == "i"
            if is_vector and np.array_equal(constant, np.arange(constant.size)):
                self.aranges.add(value)
        return value

    def sink(
        self,
        operands: Sequence[Ref],
        types: Sequence[Aval],
        eqn: core.JaxprEqn | None,
        scope: Scope,
    ) -> int:
        """Adds an op that only takes values, sharded as these types say. Returns its number."""
        self.add(
            self.fixed(tuple(types), ()), operands, [], eqn, scope, is_boundary=eqn is not None
        )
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
        options = self._of_boundary(tuple(types[0]), tuple(types[1]), is_free, defers)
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

    def index(self, ref: Ref) -> np.ndarray | None:
        """Returns the value of a small array of integers, if it is known to be constant."""
        if isinstance(ref, int):
            return self.indices.get(ref)
        return np.asarray(ref.val) if may_be_index(ref.aval) else None


def _has_no_bit_set(constant: Value) -> bool:
    array = np.asarray(constant)
    return has_zero(array.dtype) and not array.tobytes().strip(b"\0")


def may_be_index(aval: Aval) -> bool:
    """Whether a type could be that of a block's corner: an integer for each of a few dims."""
    is_small = type(aval) is core.ShapedArray and aval.ndim <= 1 and aval.size in range(1, 9)
    return is_small and aval.dtype in (np.int32, np.int64)
