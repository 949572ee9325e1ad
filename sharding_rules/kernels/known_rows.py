"""Sends each shard just the rows that it needs of the others, where those are known beforehand."""

import functools
from typing import NamedTuple

import jax.numpy as jnp
import numpy as np
from jax import Array, lax

from sharding_rules.ir.rule import Factor
from sharding_rules.kernels import collectives
from sharding_rules.kernels.shards import Shards


class Round(NamedTuple):
    """One permute, in which each sender of `pairs` sends `width` rows, some of them padding."""

    pairs: list[tuple[int, int]]
    width: int


class Exchange:
    """Which rows go from which shard to which. A row that a shard needs twice is sent once.

    Args:
        rows: For each row of the result, the operand's row; a negative one is not needed.
        size: The operand's rows.
        count: The shards of both.

    Attributes:
        rounds: The permutes that deliver them.
        widest: The most rows that one shard sends to one other.
    """

    def __init__(self, rows: np.ndarray, size: int, count: int) -> None:
        self._count = count
        self._length = size // count
        receivers = np.arange(len(rows)) // (len(rows) // count)
        self._is_foreign = (rows >= 0) & (rows // self._length != receivers)
        self._own = np.maximum(rows, 0) % self._length
        # Each of these is a row that is sent, in the order of its receiver and then its sender.
        keys = (receivers * size + rows)[self._is_foreign]
        sent, self._of_results = np.unique(keys, return_inverse=True)
        self._rows = sent % self._length
        links, firsts, self._links, widths = np.unique(sent // self._length, True, True, True)
        self._positions = np.arange(len(sent)) - firsts[self._links]
        self._receivers, self._senders = np.divmod(links, count)
        self.widest = int(widths.max(initial=0))
        self.rounds: list[Round] = []
        self._round_of_link = self._schedule(widths)

    def by_permutes(self, shards: Shards, factor: Factor, block: Array, dim: int) -> Array:
        """Returns this shard of the result."""
        starts = np.cumsum([0, *(each.width for each in self.rounds)])
        slots = starts[self._round_of_link]
        outgoing = self._outgoing(shards, factor, block, dim, slots, starts[-1])
        received = []
        for start, (pairs, width) in zip(starts, self.rounds, strict=False):
            part = lax.slice_in_dim(outgoing, start, start + width, axis=dim)
            received.append(collectives.permute(part, shards.axes(factor), pairs))
        return self._result(shards, factor, [block, *received], dim, slots)

    def by_all_to_all(self, shards: Shards, factor: Factor, block: Array, dim: int) -> Array:
        """As `by_permutes`, in one collective. Every pair of shards trades `widest` rows."""
        total = self._count * self.widest
        outgoing = self._outgoing(shards, factor, block, dim, self._receivers * self.widest, total)
        received = (
            [collectives.all_to_all(outgoing, shards.axes(factor), dim, dim)] if total else []
        )
        return self._result(shards, factor, [block, *received], dim, self._senders * self.widest)

    def _schedule(self, widths: np.ndarray) -> np.ndarray:
        """Puts each link in the first round in which both its ends are idle, the widest first."""
        sending = [0] * self._count  # for each shard, a bit for each round
        receiving = [0] * self._count
        numbers = np.zeros(len(widths), np.int64)
        # Links that go equally far round the ring never collide.
        distances = (self._receivers - self._senders) % self._count
        for link in np.lexsort((distances, -widths)):
            sender = int(self._senders[link])
            receiver = int(self._receivers[link])
            busy = sending[sender] | receiving[receiver]
            first_idle = ~busy & (busy + 1)
            sending[sender] |= first_idle
            receiving[receiver] |= first_idle
            numbers[link] = first_idle.bit_length() - 1
            if numbers[link] == len(self.rounds):
                self.rounds.append(Round([], int(widths[link])))
            self.rounds[numbers[link]].pairs.append((sender, receiver))
        return numbers

    def _outgoing(
        self, shards: Shards, factor: Factor, block: Array, dim: int, slots: np.ndarray, total: int
    ) -> Array:
        """The `total` rows that this shard sends, with those of each link from its slot."""
        table = np.zeros((self._count, total), np.int32)
        table[self._senders[self._links], slots[self._links] + self._positions] = self._rows
        return _take(shards, factor, block, table, dim)

    def _result(
        self, shards: Shards, factor: Factor, parts: list[Array], dim: int, slots: np.ndarray
    ) -> Array:
        """Picks from this shard's block and what it received, where each link has its slot."""
        table = self._own.copy()
        arrived = self._length + slots[self._links] + self._positions
        table[self._is_foreign] = arrived[self._of_results]
        return _take(
            shards, factor, lax.concatenate(parts, dim), table.reshape(self._count, -1), dim
        )


def _take(shards: Shards, factor: Factor, x: Array, table: np.ndarray, dim: int) -> Array:
    """The rows of `x` that this shard's line of `table` lists."""
    own = lax.dynamic_index_in_dim(table.astype(np.int32), shards.index(factor), keepdims=False)
    return jnp.take(x, own, dim, mode="clip")


@functools.lru_cache(maxsize=64)
def exchange(rows: bytes, size: int, count: int) -> Exchange:
    """Returns the exchange for some rows, which are given as the bytes of an int32 vector."""
    return Exchange(np.frombuffer(rows, np.int32).astype(np.int64), size, count)
