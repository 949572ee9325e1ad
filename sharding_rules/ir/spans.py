"""Which rows each shard needs from the others, for halos, shifts and static slices."""

import functools
from typing import NamedTuple


class Tiling(NamedTuple):
    """Shard j of a dim holds `length` rows from `start + j * step` on.

    Rows outside the dim are padding. Where the shards overlap, they hold the same values, and
    each row belongs to the last shard that has it among its first `step`, or else to the last.
    """

    start: int
    step: int
    length: int

    @classmethod
    def compact(cls, size: int, shards: int) -> "Tiling":
        """The shortest blocks that hold a dim. Any padding is at its end."""
        return cls(0, -(-size // shards), -(-size // shards))

    def farthest(self, shards: int) -> int:
        """A bound on how far from the dim's start any shard's rows lie, padding included."""
        return abs(self.start) + (shards - 1) * self.step + self.length


class Span(NamedTuple):
    """Shard j of `shards` needs `length` rows from `start + j * step` on, of a dim of `size`.

    Rows outside the dim are padding, or wrap round if `wrap` is set. The shards hold the rows
    of the tiling `held`, or else divide the dim evenly.
    """

    size: int
    shards: int
    start: int
    step: int
    length: int
    wrap: bool = False
    held: Tiling | None = None

    @property
    def source(self) -> Tiling:
        return self.held or Tiling.compact(self.size, self.shards)

    @property
    def tiling(self) -> Tiling:
        return Tiling(self.start, self.step, self.length)

    @property
    def is_aligned(self) -> bool:
        """Whether every shard needs the same rows of the same neighbours."""
        return self.step == self.source.step or self.shards == 1


class Piece(NamedTuple):
    """Rows `low:high` of the shard that lies `offset` places on."""

    offset: int
    low: int
    high: int


class Round(NamedTuple):
    """One permute of `width` rows. `sends` maps a sender to its receiver and first row."""

    width: int
    sends: dict[int, tuple[int, int]]


class Window(NamedTuple):
    """A shard's span, and the padding that the op must still apply to it."""

    span: Span
    padding: tuple[int, int]


def pieces(span: Span, receiver: int = 0, existing: bool = False) -> list[Piece]:
    """What `receiver` needs, in order, cut at the edges of shards; or only its `existing` rows."""
    start, step, length = span.source
    origin = start + receiver * step
    row = span.start + receiver * span.step - origin
    end = row + span.length
    found = []
    if existing:
        row = max(row, -origin)
        end = min(end, span.size - origin)
    while row < end:
        offset = row // step if row < 0 else max((row - length) // step + 1, 0)
        if abs(offset) >= span.shards and not span.wrap:  # padding, however long, is one piece
            stop = end if offset > 0 else min(end, (1 - span.shards) * step)
            found.append(Piece(offset, 0, stop - row))
            row = stop
            continue
        high = min(end - offset * step, step if offset < 0 else length)
        found.append(Piece(offset, row - offset * step, high))
        row = offset * step + high
    return found


@functools.lru_cache(maxsize=1024)
def rounds(span: Span) -> tuple[Round, ...]:
    """Permutes that serve a span that is not aligned, the widest pieces sharing a round."""
    needs = [
        (piece.high - piece.low, receiver + piece.offset, receiver, piece.low)
        for receiver in range(span.shards)
        for piece in pieces(span, receiver, existing=True)
        if piece.offset
    ]
    schedule: list[tuple[Round, set[int]]] = []
    for width, sender, receiver, low in sorted(needs, reverse=True):
        free = (s for s in schedule if sender not in s[0].sends and receiver not in s[1])
        if (slot := next(free, None)) is None:
            schedule.append(slot := (Round(width, {}), set()))
        slot[0].sends[sender] = receiver, min(low, span.source.length - slot[0].width)
        slot[1].add(receiver)
    return tuple(slot[0] for slot in schedule)


def rows(span: Span) -> int:
    """The rows that a device receives."""
    if not span.is_aligned:
        return sum(width for width, _ in rounds(span))
    return sum(
        high - low
        for offset, low, high in pieces(span)
        if offset % span.shards and (span.wrap or abs(offset) < span.shards)
    )


class Geometry(NamedTuple):
    """How the windows of an op lie on one dim of its operand.

    The dim has `size` rows, which are dilated and then padded by `low`. There are `outputs`
    windows, `stride` apart, of `extent` places each.
    """

    size: int
    outputs: int
    low: int = 0
    dilation: int = 1
    stride: int = 1
    extent: int = 1

    def window(self, shards: int, tiling: Tiling | None = None) -> Window | None:
        """What each shard must read to compute the outputs in its tiling, by default an even one.

        Gives None if the shards would start at different phases of the dilation.
        """
        start, step, length = tiling or Tiling.compact(self.outputs, shards)
        low = self.low - start * self.stride
        reach = (length - 1) * self.stride + self.extent
        first = -(low // self.dilation)
        last = (reach - 1 - low) // self.dilation
        if step * self.stride % self.dilation or last < first:
            return None
        padding = first * self.dilation + low, reach - 1 - low - last * self.dilation
        span = Span(self.size, shards, first, step * self.stride // self.dilation, last - first + 1)
        return Window(span, padding)
