"""What a report expects of a program's time and memory."""

import collections
import dataclasses
import math
from collections.abc import Mapping, Sequence
from typing import NamedTuple

import numpy as np
from jax.sharding import PartitionSpec

from sharding_rules.cost.machine import Machine
from sharding_rules.cost.model import Time
from sharding_rules.diagnostics import source
from sharding_rules.diagnostics.source import SourceLine
from sharding_rules.pipeline import Program
from sharding_rules.reports import (
    caveats,
    costed_ops,
    fitted,
    largest,
    memory_uses,
    repeated_work,
    rewritten,
    scopes,
)
from sharding_rules.reports.repeated_work import Repeat
from sharding_rules.reports.rewritten import Rewritten
from sharding_rules.reports.scopes import Scope

_SPANS = 240
"""How many points the chart of memory has."""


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
        limit: The bytes that a device may hold.
        by_line: Where the time goes, the dearest line first. Hidden communication is left out.
        hidden: The seconds of that.
        flops: Its arithmetic, with at least one operation for each element that an op computes.
        repeated: The share of `flops` that it would be spared if no two devices did the same work.
        useful: The arithmetic of its products, less what a remat or another device repeats.
        memory: The bytes in use over the run, in program order: the most in each of some spans.
        memory_by_use: What those bytes are for, by the names in `memory_uses.USES`.
        largest: The largest values at the peak.
        host_bytes: The most host memory that it holds.
        caveats: What it does not know, and what else may mislead, a sentence each.
        rewrites: Those that were taken, and those that might have saved much and were not.
        by_scope: What each named scope costs, the slowest first.
        fitting: Sentences on what was done to make it fit, and on what else could be.
        repeats: Why work is repeated.
    """

    machine: Machine
    limit: float
    by_line: Mapping[SourceLine, Time]
    hidden: float
    flops: float
    repeated: float
    useful: float
    memory: Sequence[int]
    memory_by_use: Mapping[str, Sequence[int]]
    largest: Sequence[Held]
    host_bytes: int
    caveats: Sequence[str]
    rewrites: Sequence[Rewritten] = ()
    by_scope: Sequence[Scope] = ()
    fitting: Sequence[str] = ()
    repeats: Sequence[Repeat] = ()

    @property
    def mfu(self) -> float:
        return self.useful / self.machine.flops / (self.time.total or 1)

    @property
    def time(self) -> Time:
        return Time(*map(sum, zip(*self.by_line.values(), strict=True)))

    @property
    def peak_bytes(self) -> int:
        return max(self.memory)

    @property
    def fits(self) -> bool:
        return self.peak_bytes <= self.limit and self.host_bytes <= (
            self.machine.host_memory or math.inf
        )

    def to_dict(self) -> dict[str, object]:
        return {
            "machine": self.machine.name,
            "seconds": self.time.total,
            "arithmetic_seconds": self.time.arithmetic,
            "communication_seconds": self.time.communication,
            "hidden_seconds": self.hidden,
            "mfu": self.mfu,
            "host_bytes": self.host_bytes,
            "caveats": list(self.caveats),
            "rewrites": [{**r._asdict(), "source": str(r.source)} for r in self.rewrites],
            "by_scope": [scope._asdict() for scope in self.by_scope],
            "flops": self.flops,
            "repeated_share": self.repeated,
            "repeats": [{**r._asdict(), "source": str(r.source)} for r in self.repeats],
            "peak_bytes": self.peak_bytes,
            "memory_limit": self.limit,
            "fits": self.fits,
            "fitting": list(self.fitting),
            "largest": [held._asdict() for held in self.largest],
        }


def estimate(program: Program, names: Sequence[str]) -> Estimate:
    """Adds up a scheduled program's time, arithmetic and memory. `names` are its arguments'."""
    callers = source.call_stack()
    times = collections.defaultdict[SourceLine, np.ndarray](lambda: np.zeros(2))
    flops = repeated = useful = hidden = 0.0
    found = list(costed_ops.of(program))
    for costed in found:
        if not costed.is_timed:
            continue
        if any(costed.time):
            times[costed.line(callers)] += costed.exposed_time
        hidden += costed.runs * costed.hidden
        own_flops = costed.flops * costed.runs
        flops += own_flops
        repeated += own_flops * costed.repeated_share
        work = costed.program.reading.graph.ops[costed.number].options.work
        if work.is_product and "rematted_computation" not in costed.names:
            useful += own_flops * (1 - costed.repeated_share)
    timeline = program.memory.timeline
    spans = np.array_split(np.arange(len(timeline)), min(_SPANS, len(timeline)))
    highest = [span[timeline[span].argmax()] for span in spans]
    by_use = memory_uses.of(program)
    dearest = sorted(times, key=lambda line: -times[line].sum())
    return Estimate(
        machine=program.schedule.model.machine,
        limit=program.schedule.model.limit,
        by_line={line: Time(*times[line].tolist()) for line in dearest},
        hidden=hidden,
        flops=flops,
        repeated=repeated / (flops or 1),
        useful=useful,
        memory=[math.ceil(size) for size in timeline[highest]],
        memory_by_use={
            use: [round(size) for size in sizes[highest]] for use, sizes in by_use.items()
        },
        largest=[Held(*entry) for entry in largest.largest_values(program, names)],
        host_bytes=program.schedule.host_memory.peak,
        caveats=caveats.of(program, found, names),
        rewrites=rewritten.of(program, found),
        by_scope=scopes.of(program, found),
        repeats=repeated_work.of(found),
        fitting=[
            *fitted.what_was_done(program),
            *fitted.advice(program, names),
            *fitted.spare_room(program, found),
        ],
    )
