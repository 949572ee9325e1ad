"""What a report expects of a schedule: some communication is hidden, and one branch runs."""

import collections
from collections.abc import Hashable, Iterator, Mapping

import numpy as np

from sharding_rules.cost import overlap
from sharding_rules.cost.model import Time
from sharding_rules.cost.overlap import Hideable, Slack
from sharding_rules.cost.schedule import Schedule, Totals
from sharding_rules.ir.graph import Region
from sharding_rules.ir.resharding import REDUCTIONS


class Forecast:
    """The figures of one run, in which a loop of unknown length counts once.

    Args:
        schedule: The program.
        inside: For the ops that run programs of their own, the figures of one run of those.

    Attributes:
        hidden: For an op by its number, and for a reshard by its op and operand, the seconds of
            its communication that arithmetic hides, over all its runs.
        timed: The regions whose time counts, which leaves out all but the slowest branch of a cond.
        counted: The same for bytes.
        totals: The exposed time, and the bytes.
    """

    def __init__(self, schedule: Schedule, inside: Mapping[int, Totals] = {}) -> None:
        self._schedule, graph = schedule, schedule.graph
        times = [schedule.time(number) for number in range(len(graph.ops))]
        entries = [
            *(
                (n, op.region, times[n], sum(t.bytes for t in schedule.own_transfers[n]))
                for n, op in enumerate(graph.ops)
            ),
            *((n, graph.ops[n].region, *totals) for n, totals in inside.items()),
            *(
                (
                    e.op,
                    graph.values[e.value].region,
                    e.cost.time,
                    sum(t.bytes for t in e.cost.transfers),
                )
                for e in schedule.reshards
            ),
        ]
        arithmetic = np.zeros(len(graph.ops))
        sums = collections.defaultdict[Region, np.ndarray](lambda: np.zeros(3))
        for number, region, time, size in entries:
            arithmetic[number] += region.count * time.arithmetic
            sums[region] += region.count * np.array([*time, size])
        self.timed = set(graph.top.dearest({r: row[:2].sum() for r, row in sums.items()})[1])
        size, counted = graph.top.dearest({region: row[2] for region, row in sums.items()})
        self.counted, self.hidden = set(counted), dict[Hashable, float]()
        if share := schedule.model.machine.overlap:
            arithmetic *= [op.region in self.timed for op in graph.ops]
            slack = Slack(graph)
            # The link to the host works beside the others.
            for found in (self._collectives(slack), self._offloads()):
                covered = overlap.hidden((h for h in found if h.region in self.timed), arithmetic)
                self.hidden |= {key: float(share * seconds) for key, seconds in covered.items()}
        busy, waiting, _ = sum((row for r, row in sums.items() if r in self.timed), np.zeros(3))
        self.totals = Totals(Time(float(busy), float(waiting) - sum(self.hidden.values())), size)

    def _collectives(self, slack: Slack) -> Iterator[Hideable]:
        schedule, graph = self._schedule, self._schedule.graph
        for edge in schedule.reshards:
            value, key = graph.values[edge.value], (edge.op, edge.operand)
            seconds = value.region.count * edge.cost.time.communication
            if slack.is_early[edge.value]:
                yield Hideable(key, seconds, value.region, edge.op, True)
            elif slack.is_late[edge.value]:
                yield Hideable(key, seconds, value.region, value.producer, False)
        for number, (op, strategy) in enumerate(zip(graph.ops, schedule.chosen, strict=True)):
            beside = [t for k in strategy.kernels if k.overlaps for t in k.transfers]
            for transfer in schedule.own_transfers[number]:
                seconds = op.region.count * schedule.model.communication([transfer])
                use = None if transfer.operand is None else op.operands[transfer.operand]
                if transfer in beside:
                    yield Hideable(number, seconds, op.region, number + 1, True)
                elif use and slack.is_early[use.value]:
                    yield Hideable(number, seconds, op.region, number, True)
                elif transfer.collective in REDUCTIONS and all(
                    slack.is_late[v] for v in op.results
                ):
                    yield Hideable(number, seconds, op.region, number, False)

    def _offloads(self) -> Iterator[Hideable]:
        schedule, graph = self._schedule, self._schedule.graph
        for number, (op, strategy) in enumerate(zip(graph.ops, schedule.chosen, strict=True)):
            if op.options.work.offloaded:
                seconds = op.region.count * schedule.model.op(op.options, strategy).offloading
                is_fetch = not graph.values[op.results[0]].is_on_host
                yield Hideable(number, seconds, op.region, number, is_fetch)
