"""Finds the lines that are in a helper with many callers, where the line alone says little."""

import itertools
from collections.abc import Sequence

from sharding_rules.diagnostics import folding
from sharding_rules.diagnostics.source import SourceLine


def callers(stacks: Sequence[Sequence[SourceLine]]) -> list[SourceLine | None]:
    """For each of some stacks, returns the first line that tells it from others with its own line.

    Each stack is innermost first. One gets None if all the ops of its line have the same callers.
    """
    # Recursion, and a `jit` that was traced for another caller, repeat lines.
    own = [tuple(dict.fromkeys(line for line in stack if line.is_own)) for stack in stacks]
    found: dict[tuple[SourceLine, ...], SourceLine] = {}
    for same in folding.grouped(dict.fromkeys(own), lambda stack: stack[:1]):
        levels = zip(*same, strict=False)
        depth = len(list(itertools.takewhile(lambda lines: len(set(lines)) == 1, levels)))
        if depth < min(map(len, same)):
            found.update((stack, stack[depth]) for stack in same)
    return list(map(found.get, own))
