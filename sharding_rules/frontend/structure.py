"""A jaxpr as it has been read: its graph, and the equation that each op came from."""

import dataclasses
from collections.abc import Iterator
from typing import NamedTuple

from jax.sharding import AbstractMesh

from sharding_rules.cost.schedule import Schedule
from sharding_rules.frontend.other_mesh import Route
from sharding_rules.ir.graph import Graph
from sharding_rules.ir.options import Role
from sharding_rules.private import Aval, ClosedJaxpr, Value, core

Slot = tuple[int, int]
"""An op of the graph, and the index of one of its operands."""


@dataclasses.dataclass(frozen=True, eq=False)
class Constant:
    """A constant of a call that has been inlined."""

    value: Value


class Origin(NamedTuple):
    """Where an op of the graph comes from.

    Attributes:
        eqn: Its equation, with the names and source lines of the calls that were inlined round it.
            For a region's boundary, that of the loop or branch; for the program's, None.
        outer: The equations of the regions that it is in, outermost first.
        is_boundary: Whether it only passes a value into or out of a region.
    """

    eqn: core.JaxprEqn | None
    outer: tuple[core.JaxprEqn, ...]
    is_boundary: bool = False


@dataclasses.dataclass(eq=False)
class Body:
    """A jaxpr that stays one: the program itself, or that of a region.

    Attributes:
        jaxpr: In normal form, with or without its constants.
        inputs: The value of each of its inputs.
        steps: Its ops, by their number in the graph, and its loops, branches and shared calls.
        outputs: What takes each of its outputs.
    """

    jaxpr: ClosedJaxpr
    inputs: list[int] = dataclasses.field(default_factory=list)
    steps: list["int | Control"] = dataclasses.field(default_factory=list)
    outputs: list[Slot] = dataclasses.field(default_factory=list)


Bodies = dict[str, Body | tuple[Body, ...]]
"""The bodies of an equation, by the name of the parameter that holds them."""


class Control(NamedTuple):
    """An equation that runs bodies.

    Attributes:
        operands: The boundary op that takes each of its operands.
        results: The value of each of its results.
    """

    eqn: core.JaxprEqn
    operands: list[Slot]
    bodies: Bodies
    results: list[int]


@dataclasses.dataclass
class Reading:
    """A whole program.

    Attributes:
        origins: For each op of the graph, where it comes from.
        types: For each value, its type.
        literals: The operands that are literals.
        constants: What stands for each constant: its atom, or its value.
        routes: For the ops that only take a value to another mesh, the way there.
        unpaired: The indices of the donated arguments whose memory no result can reuse.
        donated: The indices of all the donated arguments.
    """

    mesh: AbstractMesh
    graph: Graph
    top: Body
    origins: list[Origin] = dataclasses.field(default_factory=list)
    types: list[Aval] = dataclasses.field(default_factory=list)
    literals: dict[Slot, core.Literal] = dataclasses.field(default_factory=dict)
    constants: dict[int, "core.Atom | Constant"] = dataclasses.field(default_factory=dict)
    routes: dict[int, Route] = dataclasses.field(default_factory=dict)
    unpaired: list[int] = dataclasses.field(default_factory=list)
    donated: list[int] = dataclasses.field(default_factory=list)

    def stacks_rows(self, number: int) -> bool:
        """Whether an op is a scan's result that has a row from each trip."""
        options = self.graph.ops[number].options
        if not (self.origins[number].is_boundary and options.operands and options.results):
            return False
        return len(options.results[0].shape) > len(options.operands[0].shape)

    def maker(self, value: int) -> int:
        """Returns the op that computes a value, beyond the ends of loops and calls."""
        number = self.graph.values[value].producer
        if not self.origins[number].is_boundary:  # a pin's own copy is blamed on the pin
            return number
        seen = set()  # a carry may lead only to itself
        while self.graph.ops[number].options.role is Role.BOUNDARY and number not in seen:
            seen.add(number)
            op = self.graph.ops[number]
            use = op.operands[-1 if op.trips else 0] if op.operands else None
            if use is None or self.origins[self.graph.values[use.value].producer].eqn is None:
                break
            number = self.graph.values[use.value].producer
        return number

    def equations(self) -> Iterator[tuple[int, core.JaxprEqn]]:
        """Gives the ops that stand for an equation of their own, each with its number."""
        for number, origin in enumerate(self.origins):
            if origin.eqn is not None and not origin.is_boundary:
                yield number, origin.eqn


class Solution(NamedTuple):
    """One form of a program, and a schedule for it."""

    reading: Reading
    schedule: Schedule
