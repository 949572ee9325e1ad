"""The one table of what a schedule costs, with a row for each op and each reshard.

Every figure of time or traffic is a sum over it. The sums differ only in how often they count each
region: the solver runs every branch and guesses a `while_loop`'s trips, and a report does neither.
"""

from collections.abc import Callable, Sequence
from typing import NamedTuple

import numpy as np

from sharding_rules.cost.model import ReshardCost, Seconds, Time
from sharding_rules.ir.graph import Region
from sharding_rules.ir.sharding import Sharding
from sharding_rules.ir.strategy import Transfer


class Reshard(NamedTuple):
    """An edge on which a value goes from its producer's sharding to one that some ops need.

    Attributes:
        op: The first op that needs it, as its operand `operand`.
        first: When it is made.
        last: When it is last used.
    """

    value: int
    source: Sharding
    target: Sharding
    cost: ReshardCost
    op: int
    operand: int
    first: int
    last: int


class CostRow(NamedTuple):
    """What one run of an op or of a reshard takes on one device.

    Attributes:
        op: The op's number; for a reshard, that of the first op that needs it.
        region: Where it runs.
        seconds: Its time, after fusion.
        bytes: What the device receives.
        transfers: The collectives that bring those bytes.
        flops: Its arithmetic.
        reshard: The reshard, if the row is one's.
    """

    op: int
    region: Region
    seconds: Seconds
    bytes: float
    transfers: Sequence[Transfer] = ()
    flops: float = 0
    reshard: Reshard | None = None


class Totals(NamedTuple):
    """The time of one run of a program, and the bytes that a device receives in it."""

    seconds: Seconds
    bytes: float

    @property
    def time(self) -> Time:
        return self.seconds.time


class Table:
    """Some rows, and their sums."""

    def __init__(self, rows: Sequence[CostRow]) -> None:
        self.rows = rows
        by_region: dict[Region, list[tuple[float, ...]]] = {}
        for row in rows:
            by_region.setdefault(row.region, []).append((*row.seconds, row.bytes))
        self._sums = {region: np.sum(figures, 0) for region, figures in by_region.items()}

    @property
    def by_region(self) -> dict[Region, Totals]:
        """The sums for one run of each region, without the regions within it."""
        return {region: _totals(sums) for region, sums in self._sums.items()}

    def totals(self, count: Callable[[Region], float]) -> Totals:
        """Returns the sums, where `count` says how often each region runs."""
        sums = np.zeros(len(Seconds._fields) + 1)
        for region, own in self._sums.items():
            sums += count(region) * own
        return _totals(sums)


def _totals(sums: np.ndarray) -> Totals:
    *seconds, size = sums.tolist()
    return Totals(Seconds(*seconds), size)
