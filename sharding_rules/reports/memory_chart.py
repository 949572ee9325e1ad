"""Draws a program's memory over its run, as SVG."""

import math

import numpy as np

from sharding_rules.errors import format_bytes
from sharding_rules.reports.estimate import Estimate

_WIDTH = 400
_HEIGHT = 160
_MARGIN = 64
"""The room on the left for the scale."""

_COLOURS = "#24508f", "#3b7dd8", "#8db8f0", "#a9a9a9"
_LIMIT = "#d2600f"


def svg(estimate: Estimate) -> str:
    """Returns an area for each use of memory, and the limit as a line if the peak is near it."""
    peak = estimate.peak_bytes
    top = max(peak, estimate.limit if estimate.limit < 2 * peak else 0, 1)

    def height(size: float) -> float:
        return _HEIGHT * (1 - size / top)

    step = _WIDTH / len(estimate.memory)
    stacked = np.cumsum(list(estimate.memory_by_use.values()), 0)
    parts = []
    for sizes, colour in reversed(list(zip(stacked, _COLOURS, strict=True))):
        outline = "".join(f"V{height(size):.1f}h{step:.2f}" for size in sizes)
        parts.append(f'<path d="M0 {_HEIGHT}{outline}V{_HEIGHT}z" fill="{colour}"/>')
    for size in _ticks(top):
        parts.append(f'<path d="M-4 {height(size):.1f}h{_WIDTH + 4}" stroke="#8884"/>')
        parts.append(_text(-6, height(size) + 3, format_bytes(size), "end"))
    if estimate.limit <= top:
        parts.append(f'<path d="M0 {height(estimate.limit):.1f}h{_WIDTH}" stroke="{_LIMIT}"/>')
        parts.append(_text(_WIDTH, height(estimate.limit) - 3, "limit", "end"))
    parts += _text(0, _HEIGHT + 12, "first op"), _text(_WIDTH, _HEIGHT + 12, "last op", "end")
    for index, (use, colour) in enumerate(zip(estimate.memory_by_use, _COLOURS, strict=True)):
        left = index * _WIDTH / len(_COLOURS)
        parts.append(f'<path d="M{left:.0f} {_HEIGHT + 21}h9v9h-9z" fill="{colour}"/>')
        parts.append(_text(left + 13, _HEIGHT + 29, use))
    return (
        f'<svg width="{_MARGIN + _WIDTH}" height="{_HEIGHT + 50}" role="img" '
        f'aria-label="Memory over the run"><g transform="translate({_MARGIN} 15)">'
        f"{''.join(parts)}</g></svg>"
    )


def _ticks(top: float) -> range:
    """Three to five multiples of a power of two, from zero."""
    return range(0, math.floor(top) + 1, 2 ** max(math.ceil(math.log2(top / 4)), 0))


def _text(x: float, y: float, words: str, anchor: str = "start") -> str:
    return f'<text x="{x:.0f}" y="{y:.0f}" text-anchor="{anchor}">{words}</text>'
