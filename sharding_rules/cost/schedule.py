"""A strategy for every op, and what follows from that: the reshards, the time and the memory."""

import functools
import operator
from collections.abc import Hashable, Iterator, Sequence

from sharding_rules.cost.memory import Buffer, Lifetimes, Usage
from sharding_rules.cost.model import CostModel, Seconds, block_bytes
from sharding_rules.cost.table import CostRow, Reshard, Table, Totals
from sharding_rules.ir.graph import Graph
from sharding_rules.ir.options import Role
from sharding_rules.ir.resharding import ALL_GATHER, ALL_TO_ALL, Steps
from sharding_rules.ir.sharding import Sharding
from sharding_rules.ir.strategy import Strategy, Transfer


class Schedule:
    """How a program runs. Its figures are for one device and one run of the program.

    Attributes:
        is_squeezed: Whether the solver gave up time to bring it within the limit on memory.
    """

    is_squeezed = False

    def __init__(
        self, graph: Graph, lifetimes: Lifetimes, model: CostModel, chosen: Sequence[Strategy]
    ) -> None:
        self.graph = graph
        self.lifetimes = lifetimes
        self.model = model
        self.chosen = chosen

    @property
    def is_typed(self) -> bool:
        """Whether each op runs by itself, between the shardings in its types."""
        return all(strategy.choice is None for strategy in self.chosen)

    def sharding(self, value: int) -> Sharding:
        """Returns the sharding that a value's producer gives it."""
        held = self.graph.values[value]
        return self.chosen[held.producer].results[held.index]

    @functools.cached_property
    def reshards(self) -> list[Reshard]:
        """They are in program order. One serves all the ops that need a value in one sharding."""
        graph = self.graph
        found = dict[Hashable, Reshard]()
        for number, (op, strategy) in enumerate(zip(graph.ops, self.chosen, strict=True)):
            for index, use in enumerate(op.operands):
                if not use or (source := self.sharding(use.value)) == strategy.operands[index]:
                    continue
                value = graph.values[use.value]
                target = strategy.operands[index]
                key = (use.value, target) if use.is_shared else (number, index)
                if earlier := found.get(key):
                    first = min(earlier.first, use.first)
                    last = max(earlier.last, use.last)
                    found[key] = earlier._replace(first=first, last=last)
                else:
                    cost = self.model.reshard(
                        graph.grid, value.shape, value.itemsize, source, target
                    )
                    found[key] = Reshard(use.value, source, target, cost, number, index, *use[1:3])
        return list(found.values())

    @functools.cached_property
    def own_transfers(self) -> list[tuple[Transfer, ...]]:
        """Each op's collectives, less what an earlier op has fetched: XLA does that only once."""
        found = []
        fetched = set()
        for op, strategy in zip(self.graph.ops, self.chosen, strict=True):
            own = list(op.options.collectives)
            for transfer in strategy.transfers:
                use = None if transfer.operand is None else op.operands[transfer.operand]
                key = use and (use.value, transfer._replace(operand=0))
                if key is None or key not in fetched:
                    own.append(transfer)
                    fetched.add(key)
            found.append(tuple(own))
        return found

    @functools.cached_property
    def table(self) -> Table:
        """What it costs. The first rows are those of the ops, in order, and the reshards follow."""
        rows = []
        known: dict[Hashable, CostRow] = {}  # layers repeat their ops
        for number, op in enumerate(self.graph.ops):
            shares = self.lifetimes.shares[number]
            key = self.chosen[number], shares, self.own_transfers[number], op.starts_trips
            row = known.get(key)
            if row is None:
                row = known[key] = self._row_of(number)
            rows.append(CostRow(number, op.region, *row[2:]))
        for edge in self.reshards:
            region = self.graph.values[edge.value].region
            sent = edge.cost.transfers
            rows.append(CostRow(edge.op, region, edge.cost.seconds, _bytes(sent), sent, 0, edge))
        return Table(rows)

    def _row_of(self, number: int) -> CostRow:
        op = self.graph.ops[number]
        cost = self.model.op(op.options, self.chosen[number])
        shares = self.lifetimes.shares[number]
        sent = self.own_transfers[number]
        seconds = cost.seconds._replace(
            collectives=self.model.communication(sent),
            looping=op.starts_trips * self.model.machine.trip_seconds,
        )
        charged = Seconds(*map(operator.mul, seconds, shares))
        return CostRow(
            number, op.region, charged, _bytes(sent), sent, cost.flops * shares.computing
        )

    @functools.cached_property
    def totals(self) -> Totals:
        """The sums that the solver counts: all communication is exposed, and all branches run."""
        return self.table.totals(lambda region: region.runs)

    @property
    def seconds(self) -> float:
        """The time of one run, as the solver counts it."""
        return self.totals.time.total

    @functools.cached_property
    def memory(self) -> Usage:
        """The bytes of device memory in use at each op."""
        return Usage(self.graph, list(self._buffers()), self.model.machine.fragmentation)

    @property
    def fits(self) -> bool:
        """Whether its peak is within the limit on memory."""
        return self.memory.peak <= self.model.limit

    @property
    def host_memory(self) -> Usage:
        """The same for one device's share of host memory."""
        return Usage(self.graph, list(self._values(self.lifetimes.offloaded, self.lifetimes.ends)))

    def _values(self, numbers: Sequence[int], ends: Sequence[int]) -> Iterator[Buffer]:
        size_of = functools.cache(functools.partial(block_bytes, self.graph.grid))
        for number in numbers:
            value = self.graph.values[number]
            sharding = self.sharding(number)
            size = size_of(value.shape, value.itemsize, sharding)
            yield Buffer(number, sharding, size, value.born, ends[number])

    def _buffers(self) -> Iterator[Buffer]:
        graph = self.graph
        ends = list(self.lifetimes.ends)
        renamed = set[tuple[int, int]]()  # a boundary's result takes over its operand's memory
        for number, (op, strategy) in enumerate(zip(graph.ops, self.chosen, strict=True)):
            if op.options.role is not Role.BOUNDARY:
                if strategy.transfers or op.options.collectives or op.options.work.expanded:
                    yield from self._within(number)
            elif op.results and op.operands and (use := op.operands[0]):
                is_plain = not (strategy.transfers or op.options.work.offloaded)
                if is_plain and graph.values[op.results[-1]].holds_memory:
                    renamed.add((use.value, number))
                    is_in_place = self.sharding(use.value) == strategy.operands[0]
                    if is_in_place and ends[use.value] == number:
                        ends[use.value] -= 1
        yield from self._haloed(ends)
        yield from self._values(self.lifetimes.held, ends)
        for edge in self.reshards:
            first = self._started(edge.value, edge.cost.steps, edge.first)
            last = edge.last - ((edge.value, edge.last) in renamed)
            yield Buffer(edge.value, edge.target, edge.cost.held, first, last, "copy")
            # An all-to-all has a send buffer, which can stand in for a value that ends there.
            is_exchange = any(step.kind == ALL_TO_ALL for step in edge.cost.steps)
            if is_exchange and self._is_for_gpus and ends[edge.value] > edge.last:
                yield Buffer(edge.value, edge.source, edge.cost.held, first, first, "scratch")

    @property
    def _is_for_gpus(self) -> bool:
        return self.model.machine.has_pool and self.model.machine.overlap > 0

    def _started(self, value: int, steps: Steps, needed: int) -> int:
        """When a copy takes memory. To hide a weight's gather, XLA starts it one product ahead."""
        if self._is_for_gpus and any(step.kind == ALL_GATHER for step in steps):
            return self.lifetimes.prefetched_from(value, needed)
        return needed

    def _within(self, number: int) -> Iterator[Buffer]:
        """What an op holds only for its own sake."""
        op = self.graph.ops[number]
        strategy = self.chosen[number]
        # A typed op holds what it has resharded, and a callback what XLA gathers for it.
        for index in strategy.moved_operands:
            if use := op.operands[index]:
                spec = strategy.inner_operands[index].spec
                size = strategy.op.operands[index].nbytes / strategy.op.grid.shards(spec)
                moved = Sharding.of(self.graph.grid, spec)
                first = self._started(use.value, strategy.operand_steps[index], number)
                yield Buffer(use.value, moved, size, first, number, "copy")
        for transfer in op.options.collectives:
            if transfer.operand is not None and (use := op.operands[transfer.operand]):
                tensor = op.options.operands[transfer.operand]
                gathered = Sharding(((),) * len(tensor.shape))
                yield Buffer(use.value, gathered, tensor.nbytes, number, number, "copy")
        if (size := op.options.work.expanded) and not (
            strategy.assignment or self.model.machine.torus
        ):
            yield Buffer(op.results[0], strategy.results[0], size, number, number, "scratch")
        if strategy.is_widened:  # the parts of its sum
            result = strategy.op.results[0]
            inner = strategy.inner_results[0]
            itemsize = result.itemsize * strategy.op.widening(strategy.assignment)
            size = block_bytes(strategy.op.grid, result.shape, itemsize, inner)
            yield Buffer(op.results[0], inner, size, number, number, "scratch")

    def _haloed(self, ends: list[int]) -> list[Buffer]:
        """The blocks that convs read with their halos. XLA makes each once, and keeps it.

        The value itself is then needed only by other ops, so this brings its end forward.
        """
        graph = self.graph
        found = dict[int, Buffer]()
        slots = set[tuple[int, int]]()
        for number, (op, strategy) in enumerate(zip(graph.ops, self.chosen, strict=True)):
            if not op.options.work.is_contraction:
                continue
            fetched = {t.operand for k in strategy.kernels for t in k.transfers if t.bytes}
            for index, use in enumerate(op.operands):
                sharding = strategy.operands[index]
                is_retiled = use and sharding.tilings and sharding != self.sharding(use.value)
                if use and (index in fetched or is_retiled):
                    value = graph.values[use.value]
                    size = block_bytes(graph.grid, value.shape, value.itemsize, sharding)
                    made = Buffer(use.value, sharding, size, number, number, "copy")
                    found[use.value] = found.get(use.value, made)._replace(last=number)
                    slots.add((number, index))
        for number, copy in found.items():
            ends[number] = max(graph.values[number].lasts, copy.first)
        for number, op in enumerate(graph.ops if found else ()):
            for index, use in enumerate(op.operands):
                if use and use.value in found and (number, index) not in slots:
                    ends[use.value] = max(ends[use.value], use.last, self.lifetimes.done[number])
        # A copy's second reader is the weight's gradient. On a GPU, XLA puts those off to the end.
        for number, copy in found.items() if not self.model.machine.torus else ():
            if copy.last > copy.first:
                op = graph.ops[copy.last]
                last = op.region.inlined_into.end - 1
                found[number] = copy._replace(last=last)
                for use in (use for use in op.operands if use and use.value != number):
                    ends[use.value] = max(ends[use.value], last)
        return list(found.values())


def _bytes(transfers: Sequence[Transfer]) -> float:
    return sum(transfer.bytes for transfer in transfers)
