"""Gather and scatter where the rows and the indices are on the same axes: each row goes its way.

An all-to-all has a fixed capacity for each pair of devices. The first is sized for indices that
are spread evenly, and smaller ones follow for as long as any row is left.
"""

import math
from collections.abc import Callable
from functools import partial

import jax.numpy as jnp
from jax import Array, lax

from sharding_rules.ir.rule import Factor
from sharding_rules.kernels import blocks, collectives
from sharding_rules.kernels.indexing import Mode
from sharding_rules.kernels.shards import Shards

SPARE = 1 / 4
"""The part of an even share that the first round has to spare, and that each later one takes."""

_UNPROMISED = {"indices_are_sorted": False, "unique_indices": False}

Round = Callable[[Array, Array, Array], Array]
"""From the result so far, the places of the indices sent and the rows asked for, to the result."""


def capacities(indices: int, count: int) -> tuple[int, int]:
    """Returns the rows for each pair of `count` devices in the first round, and in later ones."""
    later = math.ceil(SPARE * indices / count)
    return min(math.ceil(indices / count) + later, indices), later


def gather(factor: Factor, shards: Shards, block: Array, indices: Array) -> Array:
    """Sends each index to the owner of its row, which sends the row back."""
    (shape,), sizes = shards.shapes, (1, *block.shape[1:])
    if not (axes := shards.axes(factor)):
        return shards.bind(block, indices, slice_sizes=sizes)

    def one_round(result: Array, places: Array, asked: Array) -> Array:
        rows = collectives.all_to_all(jnp.take(block, asked, 0, mode="clip"), axes, 0, 0)
        return result.at[places].set(rows, mode="drop")

    rows, is_wanted = _rows(factor, shards, block, indices)
    near = jnp.clip(rows - shards.index(factor) * len(block), 0, len(block) - 1)
    own = shards.bind(block, jnp.where(is_wanted, near, -1), slice_sizes=sizes, **_UNPROMISED)
    own = own.reshape(indices.size, *block.shape[1:])
    return _in_rounds(factor, shards, len(block), rows, is_wanted, one_round, own).reshape(shape)


def scatter(factor: Factor, shards: Shards, block: Array, indices: Array, new: Array) -> Array:
    """Sends each update to the owner of its row, for an op in which their order is of no account."""
    if not (axes := shards.axes(factor)):
        return shards.bind(block, indices, new)
    flat = new.reshape(indices.size, *block.shape[1:])
    numbers = lax.ScatterDimensionNumbers(tuple(range(1, block.ndim)), (0,), (0,))
    apply = partial(shards.bind, dimension_numbers=numbers, mode=Mode.FILL_OR_DROP, **_UNPROMISED)

    def one_round(result: Array, places: Array, asked: Array) -> Array:
        rows = collectives.all_to_all(jnp.take(flat, places, 0, mode="clip"), axes, 0, 0)
        return apply(result, asked[:, None], rows)

    rows, is_wanted = _rows(factor, shards, block, indices)
    near = jnp.where(is_wanted, rows - shards.index(factor) * len(block), -1)
    own = apply(block, near.reshape(-1, 1), flat)
    return _in_rounds(factor, shards, len(block), rows, is_wanted, one_round, own)


def _rows(factor: Factor, shards: Shards, block: Array, indices: Array) -> tuple[Array, Array]:
    """The indices within the whole array's bounds, and which of them the op's mode lets count."""
    rows = blocks.clamp(indices, shards.size(factor, len(block)) - 1, shards.index_type)
    drops = shards.params["mode"] is Mode.FILL_OR_DROP
    return rows, (rows.astype(indices.dtype) == indices) | (not drops)


def _in_rounds(
    factor: Factor, shards: Shards, length: int, rows: Array, is_wanted: Array, one_round: Round,
    result: Array,
) -> Array:  # fmt: skip
    """Serves the wanted `rows` that other shards of `length` own. A vacant slot is out of bounds."""
    axes, count, rows = shards.axes(factor), shards.count(factor), rows.ravel()
    owners = rows // length
    owners = jnp.where(is_wanted.ravel() & (owners != shards.index(factor)), owners, count)
    owners, order = lax.sort((owners, shards.arange(rows.size)), num_keys=1)
    bounds = jnp.searchsorted(owners, shards.arange(count + 1)).astype(shards.index_type)
    first, later = capacities(rows.size, count)

    def run(done: Array | int, capacity: int, result: Array) -> Array:
        slots = bounds[:-1, None] + done + shards.arange(capacity)
        is_taken, places = slots < bounds[1:, None], jnp.take(order, slots, mode="clip")
        asked = jnp.where(is_taken, rows[places] % length, length).ravel()
        places = jnp.where(is_taken, places, rows.size).ravel()
        return one_round(result, places, collectives.all_to_all(asked, axes, 0, 0))

    left = collectives.all_reduce(jnp.diff(bounds).max(), collectives.everywhere(), "max") - first
    return lax.fori_loop(
        jnp.zeros_like(left), -(-left // later),
        lambda number, result: run(first + number * later, later, result), run(0, first, result),
    )  # fmt: skip
