"""Multiplies by a band matrix in blocks, so that a linear `resize` needs only a halo."""

import functools
import math

import jax.numpy as jnp
import numpy as np
from jax import Array, lax

from sharding_rules import avals
from sharding_rules.analyses import known_indices
from sharding_rules.analyses.view import Atom, Passed, View
from sharding_rules.private import core
from sharding_rules.rewrites.rewrite import Match, Rewrite, Site
from sharding_rules.tracing import replicas
from sharding_rules.tracing.band import Band, band_p
from sharding_rules.tracing.take_rows import ANY, take_rows

MOST_OVERLAP = 2
"""By what factor the halos may enlarge the operand, unless its type has it in as many shards."""


def match(view: View, eqn: core.JaxprEqn) -> Match:
    contracted, batch = eqn.params["dimension_numbers"]
    if len(contracted[0]) != 1 or batch[0]:
        return None
    for side in (1, 0):
        if band := _band_of(view, eqn.invars[side]):
            return _in_blocks(view, eqn, side, band.transposed() if contracted[side][0] else band)
    return None


def _band_of(view: View, atom: Atom) -> Band | None:
    """Follows a matrix back to its mark, through casts and into the loop that has saved it."""
    if atom.aval.ndim != 2:
        return None
    if (argument := view.argument(atom)) and view.outer:
        if argument.passed is Passed.ROW:
            saved = known_indices.stacked(view.outer, argument.operand)
            return _band_of(*saved) if saved else None
        return _band_of(view.outer, argument.operand) if argument.passed is Passed.WHOLE else None
    maker = view.maker(atom)
    if maker is None:
        return None
    if maker.primitive is band_p:
        return maker.params["band"]
    if maker.primitive.name in (
        "convert_element_type",
        "pvary",
        "mark_varying",
        "reduce_precision",
    ):
        return _band_of(view, maker.invars[0])
    if maker.primitive is lax.transpose_p and (band := _band_of(view, maker.invars[0])):
        return band.transposed() if maker.params["permutation"][0] else band
    return None


def _in_blocks(view: View, eqn: core.JaxprEqn, side: int, band: Band) -> Match:
    """`side` is the index of the matrix among the operands. Its rows are the contracted dim."""
    operands = avals.of_equation(eqn)[0]
    contracted = eqn.params["dimension_numbers"][0]
    (dim,) = contracted[1 - side]
    data = operands[1 - side]
    size = data.shape[dim]
    columns = operands[side].shape[1 - contracted[side][0]]
    # The schedule may shard the dim in any way, so the blocks are as many as are cheap.
    most = math.gcd(avals.grid_of(view.options.mesh).devices, size, columns)
    for count in (count for count in range(most, 1, -1) if most % count == 0):
        rows = _windows(band, size, columns, count)
        if rows.size <= MOST_OVERLAP * size or count == avals.shard_count(data, dim):
            break
    else:
        return None
    return Site(lambda edit: edit.replace(eqn, functools.partial(_product, eqn, side, rows)))


def _windows(band: Band, size: int, columns: int, count: int) -> np.ndarray:
    """For each of `count` blocks of columns, the rows that it needs, and then `ANY`."""
    firsts = np.arange(0, columns, columns // count)
    low, high = band.rows(firsts, firsts + columns // count - 1)
    low = np.maximum(low, 0)
    high = np.minimum(high, size - 1)
    rows = low[:, None] + np.arange(max((high - low).max() + 1, 1))
    return np.where(rows <= high[:, None], rows, ANY)


def _product(eqn: core.JaxprEqn, side: int, rows: np.ndarray, *operands: Array) -> Array:
    contracted = eqn.params["dimension_numbers"][0]
    (dim,) = contracted[1 - side]
    windows = take_rows(operands[1 - side], rows, dim)  # `dim` is now the blocks and their rows

    matrix = operands[side] if contracted[side][0] else operands[side].T
    blocks = matrix.reshape(len(rows), -1, matrix.shape[1])  # blocks, columns, rows
    blocks = jnp.take_along_axis(blocks, np.int32(rows[:, None]), 2, mode="clip")
    blocks = jnp.where(rows[:, None] == ANY, jnp.zeros((), blocks.dtype), blocks)

    params = avals.unrequested(eqn.params)
    if side == 1:
        params["dimension_numbers"] = ((dim + 1,), (2,)), ((dim,), (0,))
        result = lax.dot_general_p.bind(*replicas.alike(windows, blocks), **params)
        return lax.collapse(jnp.moveaxis(result, 0, -2), result.ndim - 2)
    params["dimension_numbers"] = ((2,), (dim + 1,)), ((0,), (dim,))
    return lax.collapse(lax.dot_general_p.bind(*replicas.alike(blocks, windows), **params), 0, 2)


REWRITE = Rewrite("resize with a halo", [lax.dot_general_p], match)
