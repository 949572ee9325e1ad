"""A program as the scheduler sees it: values, the ops between them, and regions that repeat.

The graph is flat. A loop's body is a region, and whatever crosses its boundary passes through a
port: an op that computes nothing and has one placement on both sides. So a move before a loop
and one inside it are different moves, and each is counted as often as its region runs.
"""

import dataclasses
from collections.abc import Sequence
from typing import NamedTuple

from sharding_rules.planning.layout import Grid, Shape
from sharding_rules.scheduling.candidates import Options


@dataclasses.dataclass
class Region:
    """The program itself, or the body of a loop, a branch or a remat.

    Attributes:
        runs: How often it runs in one run of the program.
        end: The time just after its last op. An op's time is its index in the graph.
    """

    runs: float = 1
    end: int = 0


@dataclasses.dataclass
class Value:
    """An array, which is result `index` of the op `producer`.

    Attributes:
        region: Where it lives, and so where it is moved.
        holds_memory: False if it shares the memory of another value, as a loop's carry does.
        born: When it starts to take memory.
        lasts: The time until which it takes memory even if nothing uses it.
        is_zero: Whether it is known to be +0 throughout, and so is also a partial sum.
    """

    shape: Shape
    itemsize: float
    producer: int
    index: int
    region: Region
    born: int
    lasts: int
    holds_memory: bool = True
    is_zero: bool = False


class Use(NamedTuple):
    """An op's need for a value, from one time to another.

    Attributes:
        is_shared: Whether a move for it can serve other uses. One into a remat cannot.
    """

    value: int
    first: int
    last: int
    is_shared: bool = True


@dataclasses.dataclass
class Op:
    """One op. An operand that is None is a literal, which every device has.

    Attributes:
        nonzero_literals: The indices of the operands that are literals other than zero.
        trips: For the port of a loop's carry, the loop's length; infinite if that is unknown.
    """

    options: Options
    operands: list[Use | None]
    results: list[int]
    region: Region
    nonzero_literals: frozenset[int] = frozenset()
    trips: float = 0


class Graph:
    """Values and ops, in program order. Both are named by their index."""

    def __init__(self, grid: Grid) -> None:
        self.grid, self.top = grid, Region()
        self.values: list[Value] = []
        self.ops: list[Op] = []

    @property
    def now(self) -> int:
        """The time of the next op."""
        return len(self.ops)

    def add(self, options: Options, operands: Sequence[int | None], region: Region) -> Op:
        """Appends an op, with a new value for each of its results."""
        now, first = self.now, len(self.values)
        for index, layout in enumerate(options.results):
            self.values.append(Value(layout.shape, layout.itemsize, now, index, region, now, now))
        uses = [None if value is None else Use(value, now, now) for value in operands]
        self.ops.append(Op(options, uses, list(range(first, len(self.values))), region))
        region.end = self.top.end = self.now
        return self.ops[-1]
