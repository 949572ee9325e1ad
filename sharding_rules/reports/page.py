"""A report as self-contained HTML. Everything that comes from the program is escaped."""

import math
from collections.abc import Iterable, Mapping, Sequence
from html import escape
from typing import Any

from sharding_rules.cost.model import Time
from sharding_rules.diagnostics import policy
from sharding_rules.diagnostics.source import SourceLine
from sharding_rules.errors import format_bytes, format_seconds
from sharding_rules.ir.mesh import Spec, joined
from sharding_rules.reports import memory_chart, text
from sharding_rules.reports.estimate import Estimate
from sharding_rules.reports.rows import Compiled, Move, Row, Summary
from sharding_rules.reports.scopes import Scope

_STYLE = """
.sr { font: 14px/1.4 system-ui, sans-serif; max-width: 78em }
.sr table { border-collapse: collapse; margin: .6em 0 }
.sr td, .sr th { padding: .4em .6em; text-align: left; vertical-align: top }
.sr .list { width: 100% }
.sr .list td { border-top: 1px solid #8884 }
.sr code { font: 12px/1.4 ui-monospace, monospace; overflow-wrap: anywhere }
.sr small { display: block; opacity: .75 }
.sr .size { white-space: nowrap; width: 8em }
.sr .bar { background: #3b7dd8; height: .5em; min-width: 1px; border-radius: 2px }
.sr .totals { display: flex; flex-wrap: wrap; gap: 0 3em; align-items: start }
.sr .totals td, .sr .totals th { padding: .1em .6em }
.sr .half { flex: 1 1 32em }
.sr .stack { display: flex }
.sr .stack .bar { min-width: 0; border-radius: 0 }
.sr .wait { background: #d2600f }
.sr .flag { color: #d2600f }
.sr svg { display: block }
.sr svg text { font: 10px ui-monospace, monospace; fill: currentColor }
"""

_SIDE = 48
_MOST_CUTS = 16
_MOST_LINES = 8


def render(report: Summary) -> str:
    parts = [_forecast(report.estimate)] if report.estimate else []
    if report.estimate and report.estimate.fitting:
        items = "".join(f"<li>{escape(sentence)}</li>" for sentence in report.estimate.fitting)
        parts.append(f"<p><b>Fitting</b></p><ul>{items}</ul>")
    if causes := text.causes(report):
        advice = "".join(f"<li>{escape(cause)}</li>" for cause in causes)
        parts.append(f'<p><b class="flag">Causes</b></p><ul>{advice}</ul>')
    if report.estimate and report.estimate.rewrites:
        items = "".join(f"<li>{escape(str(each))}</li>" for each in report.estimate.rewrites)
        parts.append(f"<p><b>Rewrites</b></p><ul>{items}</ul>")
    parts.append(f"<p><b>{escape(text.headline(report))}</b></p>")
    parts.append(
        f'<div class="totals">{"".join(_totals(*group) for group in text.groups(report))}</div>'
    )
    if report.estimate:
        parts.append(_scopes(report.estimate.by_scope))
    rows = report.folded_rows
    largest = max((row.bytes for row in rows), default=0)
    titles = (
        "Bytes per device",
        "Line",
        "Op",
        "Method and reason",
        "Shards (one device's in blue)",
    )
    parts.append(_table(titles, [_row(row, largest) for row in rows]))
    if report.compiled:
        parts.append(_compiled(report.compiled))
    return f'<div class="sr"><style>{_STYLE}</style>{"".join(parts)}</div>'


def _forecast(estimate: Estimate) -> str:
    sentences = "<br>".join(map(escape, text.forecast(estimate)))
    charts = _times(estimate) + _memory(estimate)
    return f'<p><b>{sentences}</b></p><div class="totals">{charts}</div>'


def _times(estimate: Estimate) -> str:
    """The dearest lines, each with a bar of its arithmetic and its communication."""
    dearest = list(estimate.by_line.items())[:_MOST_LINES]
    longest = max((time.total for _, time in dearest), default=0)

    def bars(time: Time) -> str:
        parts = zip(("bar", "bar wait"), time, strict=True)
        return "".join(
            f'<div class="{kind}" style="width:{100 * seconds / longest:.1f}%"></div>'
            for kind, seconds in parts
        )

    rows = (
        f'<tr>{_source(line)}<td class="size">{format_seconds(time.total)}'
        f'<div class="stack">{bars(time)}</div></td></tr>'
        for line, time in dearest
    )
    title = 'Time by line: arithmetic, and <span class="flag">communication</span>'
    return f'<table class="half"><tr><th colspan="2">{title}</th></tr>{"".join(rows)}</table>'


def _memory(estimate: Estimate) -> str:
    largest = "".join(f"<small>{escape(policy.held(*entry))}</small>" for entry in estimate.largest)
    title = "<tr><th>Memory, and the largest values at its peak</th></tr>"
    chart = memory_chart.svg(estimate)
    return f'<table class="half">{title}<tr><td>{chart}{largest}</td></tr></table>'


def _totals(title: str, totals: Mapping[Any, int]) -> str:
    largest = max(totals.values())
    rows = (
        f"<tr><td>{escape(str(name))}</td>{_size(size, largest)}</tr>"
        for name, size in totals.items()
    )
    return f'<table><tr><th colspan="2">By {title}</th></tr>{"".join(rows)}</table>'


def _scopes(scopes: Sequence[Scope]) -> str:
    largest = max((scope.bytes for scope in scopes), default=0)
    rows = [
        f"<tr>{_size(size, largest)}<td>{format_seconds(seconds)}</td>"
        f"<td>{format_bytes(memory)}</td><td><code>{escape(name)}</code></td></tr>"
        for name, size, seconds, memory in scopes
    ]
    return _table(("Bytes per device", "Time", "Memory at the peak", "Scope"), rows)


def _table(titles: Iterable[str], rows: list[str]) -> str:
    head = "".join(f"<th>{title}</th>" for title in titles)
    return f'<table class="list"><tr>{head}</tr>{"".join(rows)}</table>' if rows else ""


def _size(size: int, largest: int) -> str:
    bar = f'<div class="bar" style="width:{100 * size / largest:.1f}%"></div>' if size else ""
    return f'<td class="size">{format_bytes(size)}{bar}</td>'


def _source(source: SourceLine) -> str:
    code = f"<small><code>{escape(source.text)}</code></small>"
    return f'<td title="{escape(source.file)}">{escape(str(source))}{code}</td>'


def _row(row: Row, largest: int) -> str:
    stock = (
        f"In stock JAX: <code>{escape(row.stock_fix)}</code>"
        if row.stock_fix
        else "Stock JAX refuses it."
    )
    reason = " ".join([*row.notes, row.reason])
    note = f'<small class="flag">{stock}</small>' if row.refused_by_stock else ""
    return (
        f"<tr>{_size(row.bytes, largest)}{_source(row.source)}"
        f"<td>{escape(row.label)}<small><code>{escape(row.signature)}</code></small></td>"
        f"<td>{escape(row.method)}<small>{escape(reason)}</small>{note}</td>"
        f"<td>{''.join(map(_picture, row.moves)) or _kernel_picture(row)}</td></tr>"
    )


def _compiled(compiled: Compiled) -> str:
    listing = compiled.listing()
    largest = max((entry.bytes for entry, _ in listing), default=0)
    rows = [
        f"<tr>{_size(entry.bytes, largest)}{_source(entry.source)}"
        f"<td>{escape(entry.kind)}<small><code>{escape(entry.description)}</code></small></td>"
        f'<td class="{"" if entry.expected else "flag"}">{origin}</td></tr>'
        for entry, origin in listing
    ]
    headline = f"<p><b>{escape(text.compiled_headline(compiled))}</b></p>"
    return headline + _table(("Bytes per device", "Line", "Op", "Origin"), rows)


def _kernel_picture(row: Row) -> str:
    """An op that reshards nothing has no picture; it names the axes that it talks along."""
    axes = sorted({axis for transfer in row.transfers for axis in transfer.axes})
    exchange = f", exchange over {', '.join(axes)}" if axes else ""
    return f"<small>stay in place{escape(exchange)}</small>"


def _picture(move: Move) -> str:
    """The array before and after, drawn over the two dims whose shards change most."""
    changed = sorted(
        range(len(move.shape)), key=lambda d: (move.before[d] == move.after[d], not move.before[d])
    )
    dims = sorted(changed[:2])
    caption = escape(f"{move.array}, dim{'s' * (len(dims) > 1)} {' and '.join(map(str, dims))}")
    return (
        f'<svg width="210" height="{_SIDE + 32}" role="img" aria-label="{caption}">'
        f'<text y="10">{caption}</text>{_grid(move, move.before, dims, 1)}'
        f'<text x="{_SIDE + 22}" y="{18 + _SIDE // 2}">&#8594;</text>'
        f"{_grid(move, move.after, dims, _SIDE + 56)}</svg>"
    )


def _grid(move: Move, spec: Spec, dims: list[int], left: int) -> str:
    counts = [min(math.prod(move.mesh[axis] for axis in spec[d]), _MOST_CUTS) for d in dims]
    down, across = (*counts, 1)[:2]
    cuts = [f"M0 {_SIDE * i / down:.1f}h{_SIDE}" for i in range(down + 1)]
    cuts += [f"M{_SIDE * i / across:.1f} 0v{_SIDE}" for i in range(across + 1)]
    label = " | ".join(",".join(joined(spec[d])) or "-" for d in dims)
    return (
        f'<g transform="translate({left} 15)">'
        f'<rect width="{_SIDE / across:.1f}" height="{_SIDE / down:.1f}" fill="#3b7dd8"/>'
        f'<path d="{"".join(cuts)}" stroke="#888" fill="none"/>'
        f'<text y="{_SIDE + 12}">{escape(label)}</text></g>'
    )
