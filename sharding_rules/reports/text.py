"""A report as a table for the terminal."""

import textwrap
from collections.abc import Mapping, Sequence
from typing import Any

from sharding_rules.errors import format_bytes
from sharding_rules.reports.rows import Compiled, Row, Summary

_SIZE = len("1023.9 KiB")


def render(report: Summary, width: int, limit: int | None) -> str:
    width = max(width, 40)
    lines = _wrapped(headline(report), width, 0)
    for title, totals in groups(report):
        lines += _wrapped(f"By {title}: {_listed(totals)}", width, 0)
    shown = report.rows[:limit]
    cells = [(format_bytes(row.bytes), str(row.source), row.label, row.method) for row in shown]
    lines += _table(("bytes", "line", "op", "method"), cells, list(map(_details, shown)), width)
    if rest := report.rows[len(shown) :]:
        size = format_bytes(sum(row.bytes for row in rest))
        lines += _wrapped(
            f"... and {len(rest)} more, of {size} in all: see to_text(limit=None).", width, 0
        )
    if report.compiled:
        lines += ["", *_wrapped(compiled_headline(report.compiled), width, 0)]
        listing = report.compiled.listing()
        cells = [(format_bytes(i.bytes), str(i.source), i.kind, origin) for i, origin in listing]
        lines += _table(
            ("bytes", "line", "op", "origin"), cells, [[i.description] for i, _ in listing], width
        )
    return "\n".join(lines)


def headline(report: Summary) -> str:
    if not report.rows:
        return "Nothing moves, and stock JAX would refuse nothing."
    refused = sum(row.refused_by_stock for row in report.rows)
    ops = "1 op" if len(report.rows) == 1 else f"{len(report.rows)} ops"
    return (
        f"Each device receives {format_bytes(report.total_bytes)} in {ops}; stock JAX "
        f"would refuse {refused}."
    )


def compiled_headline(compiled: Compiled) -> str:
    return (
        f"Compiled: each device receives {format_bytes(compiled.bytes)}, and its memory peaks at "
        f"{format_bytes(compiled.peak_memory)} "
        f"({format_bytes(compiled.scratch_memory)} of scratch)."
    )


def groups(report: Summary) -> list[tuple[str, Mapping[Any, int]]]:
    """The totals that head a report."""
    lines = dict(list(report.by_line.items())[:3])
    found: list[tuple[str, Mapping[Any, int]]] = [
        ("axis", report.by_axis),
        ("collective", report.by_collective),
        ("line", lines),
    ]
    return [(title, totals) for title, totals in found if totals]


def _listed(totals: Mapping[Any, int]) -> str:
    return "; ".join(f"{name} {format_bytes(size)}" for name, size in totals.items())


def _details(row: Row) -> list[str]:
    details = [row.signature, row.reason]
    if row.refused_by_stock:
        details.append(f"In stock JAX: {row.stock_fix or 'refused'}")
    return details


def _table(
    titles: Sequence[str],
    cells: Sequence[Sequence[str]],
    details: Sequence[Sequence[str]],
    width: int,
) -> list[str]:
    """Aligned columns, with each row's details wrapped beneath it."""
    if not cells:
        return []
    widths = [max(len(row[column]) for row in (titles, *cells)) for column in (1, 2, 3)]
    while sum(widths) + _SIZE + 6 > width:
        widths[widths.index(max(widths))] -= 1

    def aligned(row: Sequence[str]) -> str:
        fitted = (
            cell.ljust(room) if len(cell) <= room else f"{cell[: room - 3]}..."
            for cell, room in zip(row[1:], widths, strict=True)
        )
        return "  ".join([row[0].rjust(_SIZE), *fitted]).rstrip()

    lines = ["", aligned(titles)]
    for row, notes in zip(cells, details, strict=True):
        lines.append(aligned(row))
        lines += [line for note in notes for line in _wrapped(note, width, _SIZE + 4)]
    return lines


def _wrapped(sentence: str, width: int, indent: int) -> list[str]:
    return textwrap.wrap(
        sentence,
        width,
        initial_indent=" " * indent,
        subsequent_indent=" " * (indent + 2),
        break_on_hyphens=False,
    )
