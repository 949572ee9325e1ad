"""The entries of a report."""

import dataclasses
from collections.abc import Callable, Hashable, Mapping, Sequence
from typing import Any, NamedTuple

from sharding_rules.diagnostics import folding
from sharding_rules.diagnostics.source import SourceLine
from sharding_rules.ir.mesh import Shape, Spec
from sharding_rules.ir.strategy import Transfer
from sharding_rules.reports.estimate import Cause, Estimate


class Move(NamedTuple):
    """An operand or result that changes its sharding around an op."""

    array: str
    shape: Shape
    before: Spec
    after: Spec
    mesh: Mapping[str, int]


@dataclasses.dataclass(frozen=True)
class Row:
    """One op that communicates, or that stock JAX would refuse.

    Attributes:
        op: The primitive's name.
        source: The user's line.
        backward: Whether it is part of a backward pass.
        count: How often it runs: the product of the lengths of the scans around it.
        operands: The types that go in.
        results: The types that come out.
        method: Its kernels and collectives.
        reason: Why they are needed.
        refused_by_stock: Whether stock JAX would raise here.
        stock_fix: The `reshard` or `out_sharding=` that says the same to stock JAX, if any.
        transfers: The collectives of one run.
        moves: The arrays that are resharded.
        recomputed: Whether it is a forward op that a remat runs again in the backward pass.
        in_total: False in a cond's branch that receives less than another.
        scope: The named scopes round it, joined by "/".
        caller: If `source` is in a helper with many callers, the line that called that.
        arrivals: How its operands are resharded for it, where the types do not show that.
    """

    op: str
    source: SourceLine
    backward: bool
    count: int
    operands: Sequence[str]
    results: Sequence[str]
    method: str
    reason: str
    refused_by_stock: bool
    stock_fix: str | None
    transfers: Sequence[Transfer]
    moves: Sequence[Move]
    recomputed: bool = False
    in_total: bool = True
    scope: str = ""
    caller: SourceLine | None = None
    arrivals: Sequence[str] = ()

    @property
    def place(self) -> str:
        """Such as "layers.py:12 from model.py:80"."""
        return f"{self.source} from {self.caller}" if self.caller else str(self.source)

    @property
    def notes(self) -> list[str]:
        """Sentences on where it is, and on what moves."""
        where = [f"from {self.caller}"] if self.caller else []
        where += [f"in {self.scope}"] if self.scope else []
        called = [f"It is called {', '.join(where)}."] if where else []
        return [*called, *(f"First {arrival}." for arrival in self.arrivals)]

    @property
    def bytes(self) -> int:
        """What one device receives, over all runs."""
        return round(self.count * sum(transfer.bytes for transfer in self.transfers))

    @property
    def label(self) -> str:
        """Such as "dot_general (backward) x12"."""
        stage = " (recomputed)" if self.recomputed else " (backward)" * self.backward
        return self.op + stage + f" x{self.count}" * (self.count != 1)

    @property
    def signature(self) -> str:
        return signature(self.operands, self.results)

    def to_dict(self) -> dict[str, object]:
        plain = (
            "op",
            "backward",
            "recomputed",
            "in_total",
            "count",
            "method",
            "bytes",
            "reason",
            "refused_by_stock",
            "stock_fix",
            "scope",
        )
        return {
            **_place(self.source),
            **{name: getattr(self, name) for name in plain},
            "caller": self.caller and _place(self.caller),
            "operands": list(self.operands),
            "results": list(self.results),
            "transfers": [
                {"collective": t.collective, "axes": list(t.axes), "bytes": round(t.bytes)}
                for t in self.transfers
            ],
        }


@dataclasses.dataclass(frozen=True)
class Instruction:
    """A collective, copy or conversion in the compiled program.

    Attributes:
        kind: Its HLO opcode.
        source: The user's line.
        description: Its types on one device.
        bytes: For a collective, what a device receives over all runs; else its result's size.
        expected: Whether the plans predict the collective, or the program asks for the copy
            or conversion.
    """

    kind: str
    source: SourceLine
    description: str
    bytes: int
    expected: bool

    def to_dict(self) -> dict[str, object]:
        plain = ("kind", "description", "bytes", "expected")
        return {**_place(self.source), **{name: getattr(self, name) for name in plain}}


@dataclasses.dataclass(frozen=True)
class Compiled:
    """What XLA made of a program. Sizes are bytes on one device."""

    collectives: Sequence[Instruction]
    copies: Sequence[Instruction]
    peak_memory: int
    scratch_memory: int

    @property
    def bytes(self) -> int:
        return sum(collective.bytes for collective in self.collectives)

    def to_dict(self) -> dict[str, object]:
        return {
            "bytes": self.bytes,
            "peak_memory": self.peak_memory,
            "scratch_memory": self.scratch_memory,
            "collectives": [entry.to_dict() for entry in self.collectives],
            "copies": [entry.to_dict() for entry in self.copies],
        }

    def listings(self) -> list[list[tuple[Instruction, str]]]:
        """The collectives and the copies, each with where it comes from in words."""
        return [
            [(c, "predicted" if c.expected else "NOT PREDICTED") for c in self.collectives],
            [(c, "asked for" if c.expected else "added by XLA") for c in self.copies],
        ]

    def listing(self) -> list[tuple[Instruction, str]]:
        return [entry for listing in self.listings() for entry in listing]


def signature(operands: Sequence[str], results: Sequence[str]) -> str:
    """An op's types, without its scalar operands."""
    arrays = [operand for operand in operands if not operand.endswith("[]")]
    return f"{', '.join(arrays or operands)} -> {', '.join(results)}"


def _place(source: SourceLine) -> dict[str, object]:
    return {"file": source.file, "line": source.line, "code": source.text}


@dataclasses.dataclass(frozen=True)
class Summary:
    """A report's content, for the modules that display it."""

    rows: Sequence[Row]
    compiled: Compiled | None = None
    estimate: Estimate | None = None
    causes: Sequence[Cause] = ()

    @property
    def folded_rows(self) -> list[Row]:
        """The rows, with those of repeated layers as one whose count is their sum."""

        def key(row: Row) -> Hashable:
            return (
                row.op,
                row.source,
                row.caller,
                folding.stem(row.scope),
                tuple(row.arrivals),
                row.backward,
                row.recomputed,
                row.in_total,
                row.signature,
                row.method,
                row.reason,
                *(t[:3] for t in row.transfers),
            )

        rows = []
        for same in folding.grouped(self.rows, key):
            scope = folding.common_name([row.scope for row in same])
            rows.append(dataclasses.replace(same[0], count=sum(r.count for r in same), scope=scope))
        return sorted(rows, key=lambda row: -row.bytes)

    @property
    def total_bytes(self) -> int:
        """What one device is predicted to receive."""
        return sum(row.bytes for row in self.rows if row.in_total)

    @property
    def by_axis(self) -> dict[str, int]:
        """The total by mesh axis. A collective over several has their names joined by commas."""
        return self._totals(lambda row, transfer: ",".join(sorted(transfer.axes)))

    @property
    def by_collective(self) -> dict[str, int]:
        return self._totals(lambda row, transfer: transfer.collective)

    @property
    def by_line(self) -> dict[SourceLine, int]:
        return self._totals(lambda row, transfer: row.source)

    @property
    def by_caller(self) -> dict[str, int]:
        """As `by_line`, with a helper's line split by its callers."""
        return self._totals(lambda row, transfer: row.place)

    def _totals(self, key: Callable[[Row, Transfer], Hashable]) -> dict[Any, int]:
        totals: dict[Any, float] = {}
        for row in self.rows:
            for transfer in row.transfers if row.in_total else ():
                name = key(row, transfer)
                totals[name] = totals.get(name, 0) + row.count * transfer.bytes
        return {
            name: round(size) for name, size in sorted(totals.items(), key=lambda item: -item[1])
        }
