"""Says why several devices do the same work."""

import collections
import functools
from collections.abc import Sequence
from typing import NamedTuple

from sharding_rules import settings
from sharding_rules.diagnostics import source
from sharding_rules.diagnostics.source import SourceLine
from sharding_rules.ir.mesh import Axes, joined, mesh_axis
from sharding_rules.ir.options import Options
from sharding_rules.ir.strategy import Strategy
from sharding_rules.pipeline import Program
from sharding_rules.reports.costed_ops import CostedOp
from sharding_rules.solve import search
from sharding_rules.solve.changes import Changes, Target

LEAST_SHARE = 0.005
"""The part of a program's arithmetic that a report rounds to 1%, and must then explain."""

MOST_LINES = 3


class Repeat(NamedTuple):
    """Work that several devices do alike, for one reason.

    Attributes:
        op: The primitive that repeats the most of it.
        source: That op's line.
        share: The part of a device's arithmetic that it would be spared.
        reason: Why it is not divided, and what would help, in sentences.
    """

    op: str
    source: SourceLine
    share: float
    reason: str

    def __str__(self) -> str:
        subject = f"{self.share:.0%} of the work is repeated, most of it by {self.op}"
        return f"{subject} at {self.source}. {self.reason}"


def of(ops: Sequence[CostedOp]) -> list[Repeat]:
    """Returns the chief reasons for a program's repeated work, the largest first."""
    timed = [costed for costed in ops if costed.is_timed]
    total = sum(costed.runs * costed.flops for costed in timed)
    repeating = [costed for costed in timed if _repeated(costed)]
    if sum(map(_repeated, repeating)) <= LEAST_SHARE * total:
        return []
    programs = {id(costed.program): costed.program for costed in repeating}
    reasons = {key: functools.cache(_Reasons(each).of) for key, each in programs.items()}
    by_reason: dict[str, list[CostedOp]] = collections.defaultdict(list)
    for costed in repeating:
        options = costed.program.reading.graph.ops[costed.number].options
        by_reason[reasons[id(costed.program)](options, costed.strategy)].append(costed)
    callers = source.call_stack()
    found = []
    for reason, same in by_reason.items():
        chief = max(same, key=_repeated)
        name = chief.origin.eqn.primitive.name if chief.origin.eqn else "result"
        found.append(Repeat(name, chief.line(callers), sum(map(_repeated, same)) / total, reason))
    found.sort(key=lambda repeat: -repeat.share)
    return found[:1] + [each for each in found[1:MOST_LINES] if each.share > LEAST_SHARE]


def _repeated(costed: CostedOp) -> float:
    return costed.runs * costed.flops * costed.repeated_share


class _Reasons:
    """Why the ops of one program leave axes idle."""

    def __init__(self, program: Program) -> None:
        self._program = program
        sets = search.axis_sets(program.reading.graph)
        self._used = set(map(mesh_axis, sets[0] if sets else ()))

    def of(self, options: Options, strategy: Strategy) -> str:
        working = sum(strategy.assignment.values(), ())
        sizes = strategy.op.grid.sizes
        idle = tuple(axis for axis, size in sizes.items() if size > 1 and axis not in working)
        if unused := tuple(axis for axis in idle if mesh_axis(axis) not in self._used):
            return f"No array is sharded on {_named(unused)}. Shard the batch on that too."
        if not self._program.may_move:
            return f"The types leave {_named(idle)} idle, and {self._what_forbids_moves()}."
        if not options.is_free:
            return f"The types leave {_named(idle)} idle, and the op can only run as it is typed."
        if self._could_take(options, strategy, idle):
            return (
                f"The solver found no way to divide it over {_named(idle)} that is worth its "
                "communication."
            )
        if not options.sizes:
            return "It needs every dim whole."
        dims = ", ".join(map(str, options.sizes))
        return (
            f"It can divide only dims of sizes ({dims}), and those have no room for "
            f"{_named(idle)}. Change one of those sizes, or the mesh."
        )

    def _what_forbids_moves(self) -> str:
        if self._program.reading.mesh.auto_axes:
            return "the schedule moves no axis beside an Auto one"
        if settings.current().mode == "strict":
            return "strict mode moves no axis"
        return "these ops are not scheduled"

    def _could_take(self, options: Options, strategy: Strategy, idle: Axes) -> bool:
        """Whether the op would compute less with one of the idle axes on one of its factors."""
        model = self._program.schedule.model
        changes = Changes(model, options, strategy if strategy.choice else options.start)
        others = (
            changes.put(Target(factor, None), (part,))
            for part in options.grid.splitting(idle)
            for factor in range(len(options.factors))
        )
        flops = model.op(options, strategy).flops
        return any(model.op(options, other).flops < flops for other in others)


def _named(axes: Axes) -> str:
    names = joined(axes)
    return f"the axis {names[0]}" if len(names) == 1 else f"the axes {', '.join(names)}"
