"""Restates a scan so that all that it steps through is among its `xs` and `ys`."""

import functools
from collections.abc import Sequence

import numpy as np
from jax import Array, lax

from sharding_rules import avals, private
from sharding_rules.analyses import blocks, known_indices, shard_counts
from sharding_rules.analyses.blocks import Block, Write
from sharding_rules.analyses.view import View
from sharding_rules.private import ClosedJaxpr, Value, core, util
from sharding_rules.rewrites.edit import Edit
from sharding_rules.tracing import reshards
from sharding_rules.tracing.reshards import Why

Carry = dict[int, Array]
"""Some of a scan's carries, by their index."""


class PlainScan:
    """A scan whose counters and sliced arrays are `xs`, and whose written blocks are `ys`.

    Its methods take the `operands` of the scan as it was.

    Attributes:
        view: The body as it was.
        carried: The indices of the carries that are left.
    """

    def __init__(self, outer: View, eqn: core.JaxprEqn) -> None:
        self._outer = outer
        self._eqn = eqn
        self._length = eqn.params["length"]
        self._consts, self._carries = private.scan_counts(eqn.params)
        self.view = outer.inner(eqn, eqn.params["jaxpr"])

        self._counters: dict[int, int] = {}  # by the carry's index, what each trip adds
        self._writes: dict[int, Write] = {}
        for index in range(self._carries):
            step = known_indices.counter_step(self.view, index)
            write = blocks.written_to(self.view, index)
            if step is not None and not self._argument(index).aval.shape:  # type: ignore[attr-defined]
                self._counters[index] = step
            elif write and self._reads_only_own_block(index, write):
                self._writes[index] = write
        restated = self._counters.keys() | self._writes.keys()
        self.carried = [index for index in range(self._carries) if index not in restated]

        # Each has an op, the index of the operand that it reads, and its block.
        self._reads: list[tuple[core.JaxprEqn, int, Block]] = []
        for operand in (*range(self._consts), *(self._consts + index for index in self._writes)):
            for reader, slot in self.view.readers(self.view.body.invars[operand]):
                block = blocks.read_by(self.view, reader) if reader and slot == 0 else None
                if reader and block:
                    last = blocks.last_of_read(self.view, reader, block)
                    self._reads.append((last, operand, block))

    @property
    def shard_count(self) -> int:
        """The most shards that any of the dims which it steps through is in."""
        return max(shard_counts.of_scan(self._outer, self._eqn), self.shards_of_blocks)

    @property
    def shards_of_blocks(self) -> int:
        """The same for only the dims that it reads or writes by index."""
        places = [(operand, block.dim) for _, operand, block in self._reads]
        places += [(self._consts + index, w.block.dim) for index, w in self._writes.items()]
        counts = [shard_counts.of(self._outer, self._eqn.invars[i], dim) for i, dim in places]
        return max(counts, default=1)

    @functools.cached_property
    def body(self) -> ClosedJaxpr:
        """It also takes the windows that are read, and gives the carries left and then the rows."""
        edit = Edit(self.view)
        for reader, _, _ in self._reads:
            edit.drop(reader)
        old = self.view.body
        invars = [*old.invars, *(reader.outvars[0] for reader, _, _ in self._reads)]
        outvars = [
            *(old.outvars[index] for index in self.carried),
            *old.outvars[self._carries :],
            *(write.window for write in self._writes.values()),
        ]
        return edit.applied(invars, outvars)

    def init(self, operands: Sequence[Array]) -> Carry:
        return {index: operands[self._consts + index] for index in self.carried}

    def xs(self, operands: Sequence[Array]) -> list[Array]:
        """Returns the scan's own `xs`, then the counters' values, and then the blocks."""
        found = list(operands[self._consts + self._carries :])
        for index, step in self._counters.items():
            first = operands[self._consts + index]
            trips = lax.iota(first.dtype, self._length)
            if self._eqn.params["reverse"]:
                trips = _wrapped(self._length - 1, first) - trips
            found.append(first + _wrapped(step, first) * trips)
        for _, operand, block in self._reads:
            # The types of a scan's `xs` have no axes on dim 0. The schedule puts them back.
            x = reshards.respec(operands[operand], lambda _, s: ((),) * len(s), Why.SCAN)
            found.append(block.stacked(x))
        return found

    def step(
        self, operands: Sequence[Array], carry: Carry, row: Sequence[Array]
    ) -> tuple[Carry, list[Array]]:
        """Runs one trip, on a row of each of `xs`."""
        first_x = self._consts + self._carries
        own, counters, read = util.split_list(row, [len(operands) - first_x, len(self._counters)])
        # A carry that is written is no longer read, so its first value can stand in for it.
        args = [*operands[:first_x], *own]
        for index, value in (*carry.items(), *zip(self._counters, counters, strict=True)):
            args[self._consts + index] = value
        for (reader, _, block), value in zip(self._reads, read, strict=True):
            (aval,) = avals.of_equation(reader)[1]
            args.append(block.as_window(value, aval.shape))
        # A row that was cut from a reshaped array may have its axes on other dims.
        args = reshards.match_tree(args, self.body.in_avals, Why.SCAN)
        results = core.jaxpr_as_fun(self.body)(*args)
        return dict(zip(self.carried, results, strict=False)), results[len(self.carried) :]

    def results(self, operands: Sequence[Array], last: Carry, ys: Sequence[Array]) -> list[Array]:
        """Returns the results of the scan as it was."""
        carry = dict(last)
        for index, step in self._counters.items():
            first = operands[self._consts + index]
            carry[index] = first + _wrapped(step * self._length, first)
        own, windows = util.split_list(ys, [len(ys) - len(self._writes)])
        for (index, write), stacked in zip(self._writes.items(), windows, strict=True):
            first = operands[self._consts + index]
            written = write.block.joined(stacked, first.shape)
            carry[index] = first + written if write.adds else written
        return [*(carry[index] for index in range(self._carries)), *own]

    def _argument(self, carry: int) -> core.Var:
        return self.view.body.invars[self._consts + carry]

    def _reads_only_own_block(self, carry: int, write: Write) -> bool:
        """Whether no trip sees what another has written, so that each may read the first value."""
        for reader, slot in self.view.readers(self._argument(carry)):
            if reader is write.eqn:
                continue
            block = blocks.read_by(self.view, reader) if reader and slot == 0 else None
            if block is None or block.dim != write.block.dim:
                return False
        return True


def _wrapped(number: int, like: Value) -> Value:
    """`number` in the dtype of `like`. It wraps round as the counter would."""
    return np.asarray(number % 2**64, np.uint64).astype(like.dtype)
