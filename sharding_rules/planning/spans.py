"""Which rows each shard needs from the others, for halos, shifts and static slices."""

import functools
from typing import NamedTuple


class Span(NamedTuple):
    """Shard j of `shards` needs `length` rows from `start + j * step` on, of a dim of `size`.

    Rows outside the dim are padding, or wrap round if `wrap` is set.
    """

    size: int
    shards: int
    start: int
    step: int
    length: int
    wrap: bool = False

    @property
    def block(self) -> int:
        return self.size // self.shards

    @property
    def is_aligned(self) -> bool:
        """Whether every shard needs the same rows of the same neighbours."""
        return self.step == self.block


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
    first = span.start + receiver * (span.step - span.block)
    end, block = first + span.length, span.block
    if existing:
        first, end = max(first, -receiver * block), min(end, span.size - receiver * block)
    if end <= first:
        return []
    return [
        Piece(offset, max(first - offset * block, 0), min(end - offset * block, block))
        for offset in range(first // block, (end - 1) // block + 1)
    ]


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
        slot[0].sends[sender] = receiver, min(low, span.block - slot[0].width)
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


def window(size: int, shards: int, low: int, dilation: int, step: int, reach: int) -> Window | None:
    """The rows behind a range of a dilated and padded dim.

    Shard j reads `reach` places from `j * step` on, after the dim is dilated and then padded
    by `low`. Gives None if the shards would start at different phases of the dilation.
    """
    first, last = -(low // dilation), (reach - 1 - low) // dilation
    if step % dilation or last < first:
        return None
    padding = first * dilation + low, reach - 1 - low - last * dilation
    return Window(Span(size, shards, first, step // dilation, last - first + 1), padding)
