"""Sends only the rows that change device, where a gather's or a scatter's indices are known.

That covers a constant permutation, reflected indices and a nearest `resize`, with their gradients.
"""

import functools
import math

import jax.numpy as jnp
import numpy as np
from jax import Array, lax

from sharding_rules import avals
from sharding_rules.analyses import blocks, known_values
from sharding_rules.analyses.known_values import Bounds
from sharding_rules.analyses.view import View
from sharding_rules.kernels import bits
from sharding_rules.kernels.blocks import along, select
from sharding_rules.kernels.indexing import Numbers
from sharding_rules.private import core
from sharding_rules.rewrites.constant_blocks import SCATTERS
from sharding_rules.rewrites.rewrite import Match, Rewrite, Site
from sharding_rules.tracing.take_rows import ANY, take_rows

MOST_UPDATES = 32
"""How many updates one row of a scatter may have. Each is an op."""

MOST_PADDING = 4
"""By what factor a scatter's updates may grow, when every row gets as many as the busiest."""


def match(view: View, eqn: core.JaxprEqn) -> Match:
    operands, results = avals.of_equation(eqn)
    operand = operands[0]
    numbers = Numbers.of(eqn.params["dimension_numbers"])
    is_gather = eqn.primitive is lax.gather_p
    slices = results[0] if is_gather else operands[2]
    if len(numbers.index_map) != 1 or numbers.operand_batch:
        return None
    (dim,) = numbers.index_map
    whole_rows = tuple(1 if d == dim else size for d, size in enumerate(operand.shape))
    sizes = tuple(numbers.window_sizes(operand.ndim, slices.shape))
    if numbers.collapsed != (dim,) or sizes != whole_rows:
        return None
    queries = numbers.query_dims(slices.ndim)
    counts = [avals.shard_count(operand, dim), *(avals.shard_count(slices, d) for d in queries)]
    if max(counts) == 1 and view.options.is_final and not avals.is_sharded(operand):
        return None
    devices = avals.grid_of(view.options.mesh).devices
    if math.gcd(devices, operand.shape[dim], operands[1].size) == 1:
        return None
    rows = _rows(view, eqn, operand.shape[dim])
    if rows is None:
        return None
    if is_gather:
        return Site(lambda edit: edit.replace(eqn, functools.partial(_gather, rows, dim, queries)))
    table = _updates_by_row(rows, operand.shape[dim])
    if table is None or operand.dtype == bool:
        return None
    # Which of several updates a plain scatter keeps is the backend's choice.
    if eqn.primitive is lax.scatter_p and not (blocks.replaces(eqn) and table.shape[1] == 1):
        return None
    scatter = functools.partial(_scatter, eqn.primitive, table, rows.is_exact, dim, queries)
    return Site(lambda edit: edit.replace(eqn, scatter))


def _rows(view: View, eqn: core.JaxprEqn, size: int) -> Bounds | None:
    """The row of each index, if that is in bounds and known but for a choice of two."""
    known = known_values.of(view, eqn.invars[1])
    if known is None or size >= 2**30:
        return None
    rows = Bounds(known.low[..., 0], known.high[..., 0])
    if rows.is_exact and eqn.params["mode"] == lax.GatherScatterMode.CLIP:
        return Bounds(*(np.clip(end, 0, size - 1) for end in rows))
    is_near = (rows.high - rows.low).max() <= 1
    return rows if is_near and rows.low.min() >= 0 and rows.high.max() < size else None


def _gather(rows: Bounds, dim: int, queries: list[int], x: Array, indices: Array) -> Array:
    found = take_rows(x, rows.low, dim)
    own = range(dim, dim + rows.low.ndim)
    if not rows.is_exact:  # the device's own rounding decides
        higher = take_rows(x, np.where(rows.high > rows.low, rows.high, ANY), dim)
        is_low = lax.broadcast_in_dim(
            indices[..., 0] == rows.low.astype(indices.dtype), found.shape, own
        )
        found = select(is_low, found, higher)
    return jnp.moveaxis(found, own, queries)


def _updates_by_row(rows: Bounds, size: int) -> np.ndarray | None:
    """For each row of a scatter's operand, the updates that may go there, and then `ANY`."""
    low = rows.low.ravel()
    high = rows.high.ravel()
    updates = np.concatenate([np.arange(len(low)), np.flatnonzero(high > low)])
    targets = np.concatenate([low, high[high > low]])
    order = np.lexsort((updates, targets))
    targets = targets[order]
    turns = np.arange(len(targets)) - np.searchsorted(targets, targets)
    most = turns.max() + 1
    if most > MOST_UPDATES or size * most > MOST_PADDING * max(size, len(low)):
        return None
    table = np.full((size, most), ANY)
    table[targets, turns] = updates[order]
    return table


def _scatter(
    primitive: core.Primitive,
    table: np.ndarray,
    is_exact: bool,
    dim: int,
    queries: list[int],
    x: Array,
    indices: Array,
    updates: Array,
) -> Array:
    """Each row fetches its updates, and takes them in their order."""
    updates = jnp.moveaxis(updates, queries, range(dim, dim + len(queries)))
    updates = updates.reshape((*x.shape[:dim], -1, *x.shape[dim + 1 :]))
    fetched = take_rows(updates, table, dim)
    is_used = jnp.asarray(table != ANY)
    if not is_exact:  # the device's own rounding decides
        targets = take_rows(indices.ravel(), table, 0)
        is_used &= targets == lax.broadcasted_iota(targets.dtype, table.shape, 0)
    # One device adds up narrow floats in f32.
    is_sum = primitive in (lax.scatter_add_p, lax.scatter_sub_p)
    total = bits.widened(x) if is_sum else x
    for turn in range(table.shape[1]):
        update = lax.index_in_dim(fetched, turn, dim + 1, keepdims=False)
        joined = SCATTERS[primitive](total, bits.widened(update) if is_sum else update)
        total = select(along(is_used[:, turn], dim, x.ndim), joined, total)
    return total.astype(x.dtype) if is_sum else total


REWRITE = Rewrite("rows at known places", [lax.gather_p, *SCATTERS], match)
