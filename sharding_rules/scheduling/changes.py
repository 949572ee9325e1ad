"""The changes that the solver proposes to an op's candidate."""

import enum
from itertools import chain
from typing import NamedTuple

from sharding_rules.planning.layout import Axes
from sharding_rules.planning.spans import Frame
from sharding_rules.scheduling.candidates import Candidate, Choice, Options, Split


class Alignment(enum.Enum):
    """Where a dim lies among blocks that were cut for a dim of nearly its size."""

    OWN = "It is cut for its own size: evenly if it can be."
    CENTRE = "It lies in the middle, as the result of a VALID conv does."
    START = "It starts with the first block, as `x[:-1]` does."
    END = "It ends with the last block, as `x[1:]` does."


class Target(NamedTuple):
    """Where axes are to go in one op.

    Attributes:
        factor: The index of a factor.
        follower: That of the factor that takes the axes for which the first is too small, if any.
        extent: The size that the blocks are cut for, unless the alignment is OWN.
    """

    factor: int
    follower: int | None
    extent: int = 0
    alignment: Alignment = Alignment.OWN


def put(options: Options, old: Candidate, target: Target, axes: Axes) -> Candidate:
    """`old` with `axes` moved onto a factor, as far as they fit there.

    Where the factor has size 1, as in a sum with `keepdims`, the op gives them up instead.
    """
    assert old.choice
    grid, base = options.grid, _stripped(options, old.choice, axes)
    held = base.splits[target.factor].axes
    joined = tuple(axis for axis in grid.sizes if axis in held + axes) if held else axes
    for wanted in dict.fromkeys([joined, *(axes[:n] for n in range(len(axes), 0, -1))]):
        if new := _with_split(options, base, target, wanted):
            return new
    return cleared(options, old, axes) if options.sizes[target.factor] == 1 else old


def cleared(options: Options, old: Candidate, axes: Axes) -> Candidate:
    """`old` with every device along `axes` doing the same work."""
    assert old.choice
    return options.candidate(_stripped(options, old.choice, axes)) or old


def swapped(options: Options, old: Candidate, axes: Axes) -> Candidate:
    """`old` with two axes in each other's places, which no move of one alone could reach."""
    assert old.choice
    if old.choice.deferred or any(split.frame for split in old.choice.splits):
        return old
    other = dict(zip(axes, axes[::-1], strict=True))
    splits = (
        Split(tuple(other.get(axis, axis) for axis in held)) if len(held) == 1 else Split(held)
        for held, _ in old.choice.splits
    )
    choice = Choice(tuple(splits))
    used = [axis for split in choice.splits for axis in split.axes]
    return (len(used) == len(set(used)) and options.candidate(choice)) or old


def deferred(options: Options, old: Candidate, axes: Axes) -> Candidate:
    """`old` working on partial sums along `axes`, which leaves their reduction for later."""
    assert old.choice
    if not options.limits.deferring or set(axes) <= set(old.results[0].partial):
        return old
    # An op that adds a reduction along them to an array keeps it, and takes the array partial.
    joined = (a for step in chain(*old.plan.operand_routes) for a in step.axes) if old.plan else ()
    base = old.choice if set(axes) <= set(joined) else _stripped(options, old.choice, axes)
    both = tuple(axis for axis in options.grid.sizes if axis in base.deferred + axes)
    return options.candidate(base._replace(deferred=both)) or old


def _with_split(options: Options, base: Choice, target: Target, axes: Axes) -> Candidate | None:
    """The aligned split; or the leanest of an even one, one that spills over, and an uneven one."""
    index, size, count = target.factor, options.sizes[target.factor], options.grid.count(axes)

    def trying(*changes: tuple[int, Split]) -> Candidate | None:
        splits = list(base.splits)
        for place, split in changes:
            splits[place] = split
        return options.candidate(base._replace(splits=tuple(splits)))

    if (frame := _aligned(size, count, target)) and (found := trying((index, Split(axes, frame)))):
        return found
    found_splits = [trying((index, Split(axes)))]
    filling = [n for n in range(1, len(axes)) if options.grid.count(axes[:n]) == size]
    minor = options.minor_of(index)
    if (minor := target.follower if minor is None else minor) is not None:
        found_splits += [
            trying((index, Split(axes[:n])), (minor, Split(axes[n:]))) for n in filling
        ]
    # Under a kernel, an operand may not divide though the result does.
    if (size > 1 and size % count and not filling) or options.factors[index].kernel:
        found_splits.append(trying((index, Split(axes, Frame.compact(size, count)))))
    return min(filter(None, found_splits), key=lambda candidate: candidate.touched, default=None)


def _aligned(size: int, count: int, target: Target) -> Frame | None:
    """The frame of a dim among blocks that are cut for another size, if that is what is wanted."""
    extent, step = target.extent, target.extent // count
    if target.alignment is Alignment.OWN or extent == size or extent % count:
        return None
    if size > extent:  # the shards overlap
        return Frame(0, step, step + size - extent)
    spare = {Alignment.START: 0, Alignment.CENTRE: (extent - size) // 2}
    return Frame(-spare.get(target.alignment, extent - size), step, step)


def _stripped(options: Options, choice: Choice, axes: Axes) -> Choice:
    """`choice` without `axes`, nor any on a factor whose major one they have left."""
    splits = list(choice.splits)
    for index, (held, frame) in enumerate(choice.splits):
        if not set(held).isdisjoint(axes):
            rest = tuple(axis for axis in splits[index].axes if axis not in axes)
            if frame and rest:  # the blocks that remain are whole runs of the old ones
                step = frame.step * options.grid.count(held) // options.grid.count(rest)
                frame = Frame(frame.start, step, frame.length - frame.step + step)
            splits[index] = Split(rest, frame if rest else None)
            minor = options.minor_of(index)
            while minor is not None and splits[minor].axes:
                splits[minor], minor = Split(), options.minor_of(minor)
    return Choice(tuple(splits), tuple(axis for axis in choice.deferred if axis not in axes))
