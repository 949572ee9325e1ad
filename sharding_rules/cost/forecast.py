"""What a report expects of a schedule: some communication is hidden, and one branch runs."""

from collections.abc import Iterator, Mapping

import numpy as np

from sharding_rules.cost import overlap
from sharding_rules.cost.overlap import Hideable, Slack
from sharding_rules.cost.schedule import Schedule
from sharding_rules.cost.table import CostRow, Table, Totals
from sharding_rules.ir.resharding import REDUCTIONS


class Forecast:
    """The figures of one run, in which a loop of unknown length counts once.

    Args:
        schedule: The program.
        inside: For the ops that run programs of their own, the figures of one run of those.

    Attributes:
        hidden: For a row of the schedule's table, by its index, the seconds of its communication
            that arithmetic hides, over all its runs.
        timed: The regions whose time counts, which leaves out all but the slowest branch of a cond.
        counted: The same for bytes.
        totals: The exposed time, and the bytes.
    """

    def __init__(self, schedule: Schedule, inside: Mapping[int, Totals] = {}) -> None:
        self._schedule = schedule
        graph = schedule.graph
        bodies = [CostRow(n, graph.ops[n].region, *totals) for n, totals in inside.items()]
        table = Table([*schedule.table.rows, *bodies]) if bodies else schedule.table

        own = table.by_region.items()
        _, slowest = graph.top.dearest({r: r.count * sums.time.total for r, sums in own})
        size, heaviest = graph.top.dearest({r: r.count * sums.bytes for r, sums in own})
        self.timed = set(slowest)
        self.counted = set(heaviest)

        seconds = table.totals(lambda region: region.count * (region in self.timed)).seconds
        self.hidden: dict[int, float] = {}
        if schedule.model.machine.overlap:
            arithmetic = np.zeros(len(graph.ops))
            for row in table.rows:
                if row.region in self.timed:
                    arithmetic[row.op] += row.region.count * row.seconds.time.arithmetic
            # The link to the host works beside the others, so the same arithmetic hides both.
            seconds = seconds._replace(
                collectives=seconds.collectives - self._hide(self._collectives(), arithmetic),
                offloading=seconds.offloading - self._hide(self._offloads(), arithmetic),
            )
        self.totals = Totals(seconds, size)

    def _hide(self, transfers: Iterator[Hideable], arithmetic: np.ndarray) -> float:
        """Notes how much of the transfers on one link is hidden, and returns the sum."""
        share = self._schedule.model.machine.overlap
        timed = (each for each in transfers if each.region in self.timed)
        covered = overlap.hidden(timed, arithmetic)
        for row, seconds in covered.items():
            self.hidden[row] = self.hidden.get(row, 0) + float(share * seconds)
        return float(share * sum(covered.values()))

    def _collectives(self) -> Iterator[Hideable]:
        graph = self._schedule.graph
        slack = self._schedule.lifetimes.slack
        for index, row in enumerate(self._schedule.table.rows):
            if not row.reshard:
                yield from self._of_op(row, slack)
                continue
            value = row.reshard.value
            seconds = row.region.count * row.seconds.collectives
            if slack.is_early[value]:
                yield Hideable(index, seconds, row.region, row.op, True)
            elif slack.is_late[value]:
                yield Hideable(index, seconds, row.region, graph.values[value].producer, False)

    def _of_op(self, row: CostRow, slack: Slack) -> Iterator[Hideable]:
        """The collectives of an op that can run beside arithmetic. Its row has the op's number."""
        op = self._schedule.graph.ops[row.op]
        kernels = self._schedule.chosen[row.op].kernels
        beside = [t for kernel in kernels if kernel.overlaps for t in kernel.transfers]
        for transfer in row.transfers:
            if transfer in op.options.collectives:  # what a user's shard_map overlaps is unknown
                continue
            seconds = row.region.count * self._schedule.model.communication([transfer])
            use = None if transfer.operand is None else op.operands[transfer.operand]
            if transfer in beside:
                yield Hideable(row.op, seconds, row.region, row.op + 1, True)
            elif use and slack.is_early[use.value]:
                yield Hideable(row.op, seconds, row.region, row.op, True)
            elif transfer.collective in REDUCTIONS and all(slack.is_late[v] for v in op.results):
                yield Hideable(row.op, seconds, row.region, row.op, False)

    def _offloads(self) -> Iterator[Hideable]:
        graph = self._schedule.graph
        for index, row in enumerate(self._schedule.table.rows):
            if row.seconds.offloading:
                seconds = row.region.count * row.seconds.offloading
                is_fetch = not graph.values[graph.ops[row.op].results[0]].is_on_host
                yield Hideable(index, seconds, row.region, row.op, is_fetch)
