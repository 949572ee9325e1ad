"""Lists the rewrites that a program took, and those that it did not where they would matter."""

import collections
from collections.abc import Iterator, Sequence
from typing import NamedTuple

from sharding_rules.diagnostics import source
from sharding_rules.diagnostics.source import SourceLine
from sharding_rules.pipeline import Program
from sharding_rules.reports.costed_ops import CostedOp
from sharding_rules.rewrites.sweep import Note

LEAST_SHARE = 0.1
"""The part of a program's time that a line must lose, for a rewrite not taken to be named."""


class Rewritten(NamedTuple):
    """What became of one rewrite at one line.

    Attributes:
        name: The rewrite's.
        ops: At how many ops of the line.
        obstacle: What stood in its way; None if it was taken.
    """

    name: str
    source: SourceLine
    ops: int
    obstacle: str | None

    def __str__(self) -> str:
        subject = f"{self.source}: {self.name}" + (f" ({self.ops} ops)" if self.ops > 1 else "")
        return f"{subject} was not taken, because {self.obstacle}." if self.obstacle else subject


def of(program: Program, ops: Sequence[CostedOp]) -> list[Rewritten]:
    """Returns those that were taken, and then the others. `ops` are the program's."""
    callers = source.call_stack()
    counts: collections.Counter[tuple[str, SourceLine, str | None]] = collections.Counter()
    for note in notes(program):
        line = line_of(note)
        counts[note.rewrite, line, None if note.is_taken else note.reason] += 1
    found = [Rewritten(name, line, ops, why) for (name, line, why), ops in counts.items()]
    taken = [each for each in found if not each.obstacle]
    if len(taken) == len(found):
        return taken
    lost = _lost_by_line(ops, callers)
    least = LEAST_SHARE * program.forecast.totals.time.total
    return taken + [each for each in found if each.obstacle and lost[each.source] > least]


def line_of(note: Note) -> SourceLine:
    """Returns the user's line that a rewrite is blamed on."""
    stack = (f for eqn in note.equations for f in source.frames(eqn.source_info.traceback))
    return source.blame([*stack, *source.call_stack()])


def notes(program: Program) -> Iterator[Note]:
    """Gives those of a program, and of the bodies that it leaves closed."""
    yield from program.rewrites
    for bodies in program.inner.values():
        for body in bodies:
            yield from notes(body)


def _lost_by_line(
    ops: Sequence[CostedOp], callers: Sequence[SourceLine]
) -> dict[SourceLine, float]:
    """The seconds in which a line, or a loop that starts there, waits or repeats work."""
    lost: dict[SourceLine, float] = collections.defaultdict(float)
    for costed in ops:
        seconds = costed.time.communication + costed.time.arithmetic * costed.repeated_share
        if not seconds or not costed.is_timed:
            continue
        loops = (source.frames(eqn.source_info.traceback) for eqn in costed.origin.outer)
        for line in {costed.line(callers), *(source.blame([*stack, *callers]) for stack in loops)}:
            lost[line] += seconds
    return lost
