"""A report as a table for the terminal."""

import operator
import textwrap
from collections.abc import Mapping, Sequence
from typing import Any

from sharding_rules.diagnostics import policy
from sharding_rules.errors import format_bytes, format_flops, format_seconds
from sharding_rules.reports.estimate import Cause, Estimate
from sharding_rules.reports.rows import Compiled, Row, Summary
from sharding_rules.reports.scopes import Scope

_SIZE = len("1023.9 KiB")
_MOST_SCOPES = 10


def render(report: Summary, width: int, limit: int | None) -> str:
    width = max(width, 40)
    lines: list[str] = []
    if report.estimate:
        lines += [line for part in forecast(report.estimate) for line in _wrapped(part, width, 0)]
        largest = (policy.held(*entry) for entry in report.estimate.largest[:limit])
        lines += [line for entry in largest for line in _wrapped(entry, width, 2)]
    if report.estimate and report.estimate.fitting:
        lines += ["", "Fitting:"]
        for sentence in report.estimate.fitting:
            lines += _wrapped(sentence, width, 2)
    if found := causes(report)[:limit]:
        lines += ["", "Causes:", *(line for cause in found for line in _wrapped(cause, width, 2))]
    if report.estimate and report.estimate.rewrites:
        lines += ["", "Rewrites:"]
        for rewrite in report.estimate.rewrites[:limit]:
            lines += _wrapped(str(rewrite), width, 2)
    lines += [""] * bool(lines) + _wrapped(headline(report), width, 0)
    for title, totals in groups(report):
        lines += _wrapped(f"By {title}: {_listed(totals, limit)}", width, 0)
    if report.estimate:
        lines += _scopes(report.estimate.by_scope, width, limit)
    rows = report.folded_rows
    cells = [(format_bytes(r.bytes), str(r.source), r.label, r.method) for r in rows[:limit]]
    lines += _table(
        ("bytes", "line", "op", "method"), cells, list(map(_details, rows[:limit])), width
    )
    lines += _left_out([row.bytes for row in rows[len(cells) :]], width)
    if report.compiled:
        lines += ["", *_wrapped(compiled_headline(report.compiled), width, 0)]
        for listing in report.compiled.listings():
            shown = listing[:limit]
            cells = [(format_bytes(i.bytes), str(i.source), i.kind, origin) for i, origin in shown]
            details = [[entry.description] for entry, _ in shown]
            lines += _table(("bytes", "line", "op", "origin"), cells, details, width)
            lines += _left_out([entry.bytes for entry, _ in listing[len(shown) :]], width)
    return "\n".join(lines)


def forecast(estimate: Estimate) -> list[str]:
    """The sentences that open a report."""
    time = estimate.time
    machine = estimate.machine
    hidden = f" Arithmetic hides {format_seconds(estimate.hidden)} more." * (estimate.hidden > 0)
    host = f" The host holds {format_bytes(estimate.host_bytes)}" * (estimate.host_bytes > 0)
    if host and machine.host_memory:
        host += f", which {_fitting(estimate.host_bytes, machine.host_memory)}"
    return [
        *(f"Note: {caveat}" for caveat in estimate.caveats),
        f"Time: about {format_seconds(time.total)} on {machine.name}, of which "
        f"{format_seconds(time.arithmetic)} is arithmetic and "
        f"{format_seconds(time.communication)} communication.{hidden}",
        f"Work: {format_flops(estimate.flops)} on each device, of which {estimate.repeated:.0%} "
        "is repeated across devices." + f" MFU {estimate.mfu:.0%}." * (estimate.mfu >= 0.005),
        f"Memory: {format_bytes(estimate.peak_bytes)} at the peak, which "
        f"{_fitting(estimate.peak_bytes, estimate.limit)}{policy.terms(estimate.limit, machine)}."
        f"{host and host + '.'}",
    ]


def _fitting(size: float, memory: float) -> str:
    return f"{'fits' if size <= memory else 'DOES NOT FIT'} in {format_bytes(memory)}"


def causes(report: Summary) -> list[str]:
    """Sentences on why work is repeated, and on the shardings that cost the most."""
    repeats = report.estimate.repeats if report.estimate else ()
    return [*map(str, repeats), *map(_advice, report.causes)]


def _advice(cause: Cause) -> str:
    fewer = f" and {format_bytes(cause.bytes)} of traffic" if cause.bytes > 0 else ""
    more = f", for {format_bytes(cause.memory)} more memory" if cause.memory > 0 else ""
    return (
        f"{cause.name[0].upper()}{cause.name[1:]} is {cause.type}. As "
        f"{policy.pasteable(cause.spec)} it would save "
        f"{format_seconds(cause.seconds)}{fewer}{more}."
    )


def _left_out(sizes: Sequence[int], width: int) -> list[str]:
    rest = (
        f"... and {len(sizes)} more, of {format_bytes(sum(sizes))} in all: see to_text(limit=None)."
    )
    return _wrapped(rest, width, 0) if sizes else []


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
    lines = dict(list(report.by_caller.items())[:3])
    found: list[tuple[str, Mapping[Any, int]]] = [
        ("axis", report.by_axis),
        ("collective", report.by_collective),
        ("line" if len(lines) == len(report.by_caller) else "line, the top three", lines),
    ]
    return [(title, totals) for title, totals in found if totals]


def _scopes(scopes: Sequence[Scope], width: int, limit: int | None) -> list[str]:
    """A table of the scopes that have the largest share of the traffic, the time or the memory."""
    if not scopes:
        return []
    totals = [sum(column) or 1 for column in list(zip(*scopes, strict=True))[1:]]
    by_share = sorted(scopes, key=lambda scope: -max(map(operator.truediv, scope[1:], totals)))
    shown = set(by_share[: limit and min(limit, _MOST_SCOPES)])
    cells = [("bytes", "time", "at the peak", "scope")]
    for name, size, seconds, memory in (scope for scope in scopes if scope in shown):
        cells.append((format_bytes(size), format_seconds(seconds), format_bytes(memory), name))
    lines = [""]
    for *figures, name in cells:
        start = "".join(f"{figure:>{_SIZE + 1}} " for figure in figures)[1:] + " "
        room = max(width - len(start), 4)
        lines.append(start + (name if len(name) <= room else f"...{name[3 - room :]}"))
    if len(shown) < len(scopes):
        lines += _wrapped(f"... and {len(scopes) - len(shown)} more: see by_scope.", width, 0)
    return lines


def _listed(totals: Mapping[Any, int], limit: int | None) -> str:
    entries = [f"{name} {format_bytes(size)}" for name, size in totals.items()]
    return "; ".join(entries[:limit] + ["..."] * (entries[:limit] != entries))


def _details(row: Row) -> list[str]:
    details = [row.signature, *row.notes, row.reason]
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
