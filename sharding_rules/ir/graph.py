"""A program as the solver sees it: values, the ops between them, and regions that repeat.

The graph is flat. A loop's body is a region, and each of its arguments and results is a *boundary*
op, which computes nothing and has one sharding on both sides. So a reshard before a loop and one
inside it are different edges, and each is counted as often as its region runs.
"""

import dataclasses
import functools
import math
from collections.abc import Mapping, Sequence
from typing import NamedTuple

from sharding_rules.ir.mesh import Grid, Shape
from sharding_rules.ir.options import Options

UNKNOWN_TRIPS = 16
"""How often the solver takes a `while_loop` to run. At 1, nothing would be worth hoisting."""

LARGE = 2000
"""The ops beyond which repeated layers are solved once. Fewer take well under a second anyway."""


@dataclasses.dataclass(eq=False)
class Region:
    """The program itself, or the body of a loop, a branch, a remat or a call that is shared.

    Its counts hold once the graph is complete.

    Attributes:
        callers: For each place that runs it, that place's region and the loop's length there: 1
            if it is no loop, and infinite if the length is unknown.
        children: The regions that it is the first to run. A cond's branches are one list.
        start: The time of its first op. An op's time is its index in the graph.
        end: The time just after its last.
    """

    callers: list[tuple["Region", float]] = dataclasses.field(default_factory=list)
    children: list[list["Region"]] = dataclasses.field(default_factory=list)
    start: int = 0
    end: int = 0

    @functools.cached_property
    def runs(self) -> float:
        """How often the solver takes it to run, in one run of the program."""
        each = (r.runs * (n if n < math.inf else UNKNOWN_TRIPS) for r, n in self.callers)
        return sum(each) or 1

    @functools.cached_property
    def count(self) -> int:
        """How often a report counts it, which is once for a loop of unknown length."""
        return sum(r.count * (int(n) if n < math.inf else 1) for r, n in self.callers) or 1

    @property
    def inlined_into(self) -> "Region":
        """The loop's body or the program that its ops are part of, once XLA has inlined calls."""
        is_call = len(self.callers) == 1 and self.callers[0][1] == 1
        return self.callers[0][0].inlined_into if is_call else self

    def dearest(self, own: Mapping["Region", float]) -> tuple[float, list["Region"]]:
        """Returns what it costs, with only the dearest branch of each cond, and those regions.

        `own` has the cost of each region's own ops.
        """
        total = own.get(self, 0)
        taken = [self]
        for branches in self.children:
            cost, within = max((r.dearest(own) for r in branches), key=lambda found: found[0])
            total = total + cost
            taken = taken + within
        return total, taken

    @functools.cached_property
    def copies(self) -> int:
        """How often it would stand in the graph if no call were shared."""
        return sum(region.copies for region, _ in self.callers) or 1


@dataclasses.dataclass(slots=True)
class Value:
    """An array, which is result `index` of the op `producer`.

    Attributes:
        region: Where it lives, and so where it is resharded.
        born: When it starts to take memory.
        lasts: The time until which it takes memory even if nothing uses it.
        holds_memory: False if it shares the memory of another value, as a loop's carry does.
        is_on_host: Whether it is in host memory.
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
    is_on_host: bool = False
    is_zero: bool = False


class Use(NamedTuple):
    """An op's need for a value, from one time to another.

    Attributes:
        is_shared: Whether a reshard for it can serve other uses. One into a remat cannot.
    """

    value: int
    first: int
    last: int
    is_shared: bool = True


@dataclasses.dataclass(slots=True)
class Op:
    """One op. An operand that is None is a literal, which every device has.

    Attributes:
        nonzero_literals: The indices of the operands that are literals other than zero.
        trips: For a loop's carry, the loop's length; infinite if that is unknown.
        starts_trips: For a loop's first boundary, or a loop that stays closed, how many trips it
            makes once it is compiled; 1 if that is unknown.
        same_as: For a boundary of a shared call, the op at the first call, whose strategy it has.
    """

    options: Options
    operands: list[Use | None]
    results: list[int]
    region: Region
    nonzero_literals: frozenset[int] = frozenset()
    trips: float = 0
    starts_trips: int = 0
    same_as: int | None = None


class Graph:
    """Values and ops, in program order. Both are named by their index.

    Attributes:
        repeats: The times at which a shared call runs its region again.
    """

    def __init__(self, grid: Grid) -> None:
        self.grid = grid
        self.top = Region()
        self.values: list[Value] = []
        self.ops: list[Op] = []
        self.repeats: dict[int, Region] = {}

    @property
    def now(self) -> int:
        """The time of the next op."""
        return len(self.ops)

    def add(self, options: Options, operands: Sequence[int | None], region: Region) -> Op:
        """Appends an op, with a new value for each of its results."""
        now = len(self.ops)
        first = len(self.values)
        for index, tensor in enumerate(options.results):
            self.values.append(Value(tensor.shape, tensor.itemsize, now, index, region, now, now))
        uses = [None if value is None else Use(value, now, now) for value in operands]
        self.ops.append(op := Op(options, uses, list(range(first, len(self.values))), region))
        return op
