"""Chooses which values of a forward pass to save for the backward one, and which ops to redo.

At a given price on memory that is a minimum cut. The prices at which the cut changes give every
choice that no other beats in both time and bytes.
"""

import functools
import itertools
import math
from collections.abc import Sequence
from typing import NamedTuple

import numpy as np

from sharding_rules.solve import cuts


class Forward(NamedTuple):
    """Some ops and their values, both named by their index. Values that cost nothing are left out.

    Attributes:
        seconds: For each op, what it takes to redo.
        reads: For each op, its operands.
        makers: For each value, its op; None if it cannot be made again.
        sizes: For each value, the bytes that it takes if it is saved.
        needed: The values that the backward pass reads.
    """

    seconds: tuple[float, ...]
    reads: tuple[tuple[int, ...], ...]
    makers: tuple[int | None, ...]
    sizes: tuple[float, ...]
    needed: frozenset[int]


class Choice(NamedTuple):
    """The ops that are redone, with their time, and the bytes that are then saved."""

    redone: frozenset[int]
    seconds: float
    bytes: float


def chosen(passes: Sequence[Forward], wanted: float) -> tuple[list[Choice], float]:
    """Returns a choice for each pass, and the bytes that those free: `wanted` if they can.

    It redoes first what takes least time for its bytes. Among equals it takes the earlier pass,
    whose values are held for longer.
    """
    found = [choices(forward)[0] for forward in passes]
    steps = [
        (_price(before, after), index, place, after)
        for index, forward in enumerate(passes)
        for place, (before, after) in enumerate(itertools.pairwise(choices(forward)))
    ]
    freed = 0.0
    for _, index, _, after in sorted(steps):
        if freed < wanted and after.bytes < found[index].bytes:
            freed += found[index].bytes - after.bytes
            found[index] = after
    return found, freed


@functools.lru_cache(maxsize=64)  # layers repeat
def choices(forward: Forward) -> list[Choice]:
    """Returns the choices worth having, from that which redoes nothing to the leanest."""

    def between(fat: Choice, lean: Choice) -> list[Choice]:
        middle = _at_price(forward, _price(fat, lean))
        if not lean.bytes < middle.bytes < fat.bytes:
            return []
        return [*between(fat, middle), middle, *between(middle, lean)]

    fat = _choice(forward, frozenset())
    # At this price, a thousandth of the bytes is worth doing everything again.
    lean = _at_price(forward, 1000 * sum(forward.seconds) / max(fat.bytes, 1) or 1)
    return [fat, *between(fat, lean), lean] if lean.bytes < fat.bytes else [fat]


def _price(fat: Choice, lean: Choice) -> float:
    """The seconds for a byte at which two choices cost the same."""
    return max(lean.seconds - fat.seconds, 0) / (fat.bytes - lean.bytes)


def _at_price(forward: Forward, price: float) -> Choice:
    """There is a variable for each op, which is 1 if it is redone, and one for each value, which is
    1 if an op that is redone reads it."""
    count = len(forward.seconds)
    gains = -np.array([*forward.seconds, *[0.0] * len(forward.sizes)])
    pairs = [(op, count + v, math.inf) for op, reads in enumerate(forward.reads) for v in reads]
    for value, (maker, size) in enumerate(zip(forward.makers, forward.sizes, strict=True)):
        if value in forward.needed:
            if maker is not None:
                gains[maker] += price * size
        elif maker is None:
            gains[count + value] -= price * size
        else:
            pairs.append((count + value, maker, price * size))
    is_redone = cuts.minimise(gains, cuts.Pairs(*np.reshape(pairs, (-1, 3)).T))[:count]
    return _choice(forward, frozenset(np.flatnonzero(is_redone).tolist()))


def _choice(forward: Forward, redone: frozenset[int]) -> Choice:
    read = forward.needed.union(*(forward.reads[op] for op in redone))
    size = sum(forward.sizes[v] for v in sorted(read) if forward.makers[v] not in redone)
    return Choice(redone, sum(forward.seconds[op] for op in sorted(redone)), size)
