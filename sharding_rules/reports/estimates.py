"""What a report expects of a program's time and memory."""

import dataclasses
from collections.abc import Mapping, Sequence
from typing import Any, NamedTuple

from jax.sharding import PartitionSpec

from sharding_rules.diagnostics.source import SourceLine
from sharding_rules.planning.machine import Machine


class Time(NamedTuple):
    """Seconds on one device. Memory traffic counts as arithmetic, and neither part overlaps."""

    arithmetic: float = 0
    communication: float = 0

    @property
    def total(self) -> float:
        return self.arithmetic + self.communication


class Held(NamedTuple):
    """Some values of one type and origin that are in memory at a program's peak."""

    description: str
    copies: int
    bytes: int


class Cause(NamedTuple):
    """An argument or a pin that would cost less with another sharding, if nothing else changed.

    Attributes:
        name: Which it is. A `*` stands for the numbers of repeated layers.
        type: Its present type.
        spec: The other sharding.
        seconds: What that would save.
        bytes: The same for what a device receives.
        memory: By how many bytes the peak would rise.
    """

    name: str
    type: str
    spec: PartitionSpec
    seconds: float
    bytes: int
    memory: int


@dataclasses.dataclass(frozen=True)
class Estimate:
    """One run of a program on one device.

    Attributes:
        by_line: Where the time goes, the dearest line first.
        flops: Its arithmetic, with at least one operation for each element that an op computes.
        repeated: The share of `flops` that it would be spared if no two devices did the same work.
        memory: The bytes in use over the run, in program order: the most in each of some spans.
        largest: The largest values at the peak.
    """

    machine: Machine
    by_line: Mapping[SourceLine, Time]
    flops: float
    repeated: float
    memory: Sequence[int]
    largest: Sequence[Held]

    @property
    def time(self) -> Time:
        return Time(*map(sum, zip(*self.by_line.values(), strict=True)))

    @property
    def peak_bytes(self) -> int:
        return max(self.memory)

    @property
    def fits(self) -> bool:
        return self.peak_bytes <= self.machine.memory

    def to_dict(self) -> dict[str, Any]:
        return {
            "machine": self.machine.name,
            "seconds": self.time.total,
            "arithmetic_seconds": self.time.arithmetic,
            "communication_seconds": self.time.communication,
            "flops": self.flops,
            "repeated_share": self.repeated,
            "peak_bytes": self.peak_bytes,
            "fits": self.fits,
            "largest": [held._asdict() for held in self.largest],
        }
