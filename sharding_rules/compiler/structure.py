"""A jaxpr as it has been read: its scheduler's graph, and which equation each op came from."""

import dataclasses
from collections.abc import Iterator
from typing import Any, NamedTuple

from jax.sharding import AbstractMesh

from sharding_rules.compiler.steps import Constant
from sharding_rules.scheduling.graph import Graph
from sharding_rules.shim.private import core

Slot = tuple[int, int]
"""An op of the graph, and the index of one of its operands."""


class Origin(NamedTuple):
    """Where an op of the graph comes from.

    Attributes:
        eqn: Its equation, with the names and source lines of the calls that were opened round it.
            For a port, that of the loop or branch; for an argument or a result, None.
        outer: The equations of the loops, branches and remats that it is in, outermost first.
        runs: How often it runs, if a loop of unknown length counts once.
        is_port: Whether it only passes a value into or out of a body.
    """

    eqn: core.JaxprEqn | None
    outer: tuple[core.JaxprEqn, ...]
    runs: int
    is_port: bool = False


@dataclasses.dataclass
class Body:
    """A jaxpr that stays one: the program itself, or what a loop, a branch or a remat runs.

    Attributes:
        jaxpr: As it was found, with or without its constants.
        inputs: The value of each of its inputs.
        steps: Its ops, by their number in the graph, and its loops and branches.
        outputs: What takes each of its outputs.
    """

    jaxpr: Any
    inputs: list[int] = dataclasses.field(default_factory=list)
    steps: list["int | Control"] = dataclasses.field(default_factory=list)
    outputs: list[Slot] = dataclasses.field(default_factory=list)


Bodies = dict[str, Body | tuple[Body, ...]]
"""The bodies of an equation, by the name of the parameter that holds them."""


class Control(NamedTuple):
    """An equation that runs bodies.

    Attributes:
        operands: The port that takes each of its operands.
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
        constants: What stands for each constant: its atom, or the task that gives it.
        is_spelled_out: Whether some ops were read as the simpler ones that they are made of.
    """

    mesh: AbstractMesh
    graph: Graph
    top: Body
    origins: list[Origin] = dataclasses.field(default_factory=list)
    types: list[Any] = dataclasses.field(default_factory=list)
    literals: dict[Slot, core.Literal] = dataclasses.field(default_factory=dict)
    constants: dict[int, "core.Atom | Constant"] = dataclasses.field(default_factory=dict)
    is_spelled_out: bool = False

    def equations(self) -> Iterator[tuple[int, core.JaxprEqn]]:
        """The ops that stand for an equation of their own."""
        for number, origin in enumerate(self.origins):
            if origin.eqn is not None and not origin.is_port:
                yield number, origin.eqn
