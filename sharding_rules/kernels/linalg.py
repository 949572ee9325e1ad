"""Factorisations and solves of a matrix whose rows are sharded."""

from collections.abc import Sequence
from functools import partial

import jax.numpy as jnp
from jax import Array, lax

from sharding_rules.ir.rule import Factor
from sharding_rules.kernels import collectives
from sharding_rules.kernels.shards import Shards

WIDEST_PANEL = 256
"""The most columns that a step of Cholesky's takes. More would not speed up its product."""

_product = partial(jnp.matmul, precision=lax.Precision.HIGHEST)


def tall(factor: Factor, left: int | None, shards: Shards, block: Array) -> Sequence[Array]:
    """QR or SVD: factorises each shard, and then the stack of their triangles.

    The matrix's first square of rows heads that stack as it is. Those are the pivots of
    Householder's method, which is blind to a rotation of the others, so the signs are one device's.

    Args:
        factor: That of the rows.
        left: The index of the result that has it, if any does.
        shards: The device's view.
        block: Its rows.
    """
    if not (axes := shards.axes(factor)):
        return shards.bind(block)
    width = block.shape[-1]
    index = shards.index(factor)
    head, rest = jnp.split(block, [width], -2)
    pivots = collectives.all_reduce(jnp.where(index == 0, head, 0), axes, "owner")
    # Zero rows at the end stay exactly zero in Q, whatever the rank.
    q, r = lax.linalg.qr(
        jnp.concatenate([rest, jnp.where(index == 0, 0, head)], -2), full_matrices=False
    )
    q, r = _without_spoiled(q, r)
    stack = jnp.concatenate([pivots, collectives.all_gather(r, axes, r.ndim - 2)], -2)
    results = list(shards.bind(stack))
    if left is not None:
        own = lax.dynamic_slice_in_dim(results[left], (index + 1) * width, width, -2)
        rest, head = jnp.split(_product(q, own), [rest.shape[-2]], -2)
        head = jnp.where(index == 0, results[left][..., :width, :], head)
        results[left] = jnp.concatenate([head, rest], -2)
    return results


def _without_spoiled(q: Array, r: Array) -> tuple[Array, Array]:
    """A shard's factors, with zeros for what its first column with a NaN has spoiled.

    That column of `r` keeps its NaN, so the second factorisation spoils what one device's would.
    The others would be multiplied by zeros there, and reach earlier columns and rows too.
    """
    is_spoiled = jnp.cumsum(~jnp.isfinite(r).all(-2), -1) > 0
    is_later = jnp.cumsum(is_spoiled, -1) > 1
    q = jnp.where(is_spoiled[..., None, :], 0, q)
    return q, jnp.where(is_spoiled[..., :, None] & is_later[..., None, :], 0, r)


def triangular_solve(factor: Factor, shards: Shards, a: Array, b: Array) -> Array:
    """Each shard in turn solves its own block of the diagonal."""
    if not (axes := shards.axes(factor)):
        return shards.bind(a, b)
    params = shards.params
    rows = a.shape[-2]
    index = shards.index(factor)
    count = shards.count(factor)
    is_left = params["left_side"]
    a = a.conj() if params["conjugate_a"] else a
    is_transposed = params["transpose_a"] == is_left  # once the unknowns are on the right
    is_forward = params["lower"] != is_transposed
    solve = partial(
        shards.bind, lax.dynamic_slice_in_dim(a, index * rows, rows, -1),
        left_side=True, transpose_a=is_transposed, conjugate_a=False,
    )  # fmt: skip

    def step(number: Array, x: Array) -> Array:
        turn = number if is_forward else count - 1 - number
        part = lax.dynamic_slice_in_dim(a, turn * rows, rows, -1)
        is_stored = index > turn if params["lower"] else index < turn
        if is_transposed:  # the shards that are solved hold this one's equations
            known = jnp.where(is_stored, _product(part.mT, x), 0)
            return jnp.where(
                index == turn, solve(x - collectives.all_reduce(known, axes, "sum")), x
            )
        solved = collectives.all_reduce(jnp.where(index == turn, solve(x), 0), axes, "owner")
        return jnp.where(index == turn, solved, jnp.where(is_stored, x - _product(part, solved), x))

    x = lax.fori_loop(0, count, step, b if is_left else b.mT)
    return x if is_left else x.mT


def panel_width(rows: int) -> int:
    """Returns how many columns a step takes: a panel is at most a quarter of a shard."""
    return max(n for n in range(1, min(max(rows // 4, 1), WIDEST_PANEL) + 1) if rows % n == 0)


def cholesky(factor: Factor, shards: Shards, block: Array) -> Array:
    """Gathers one panel of columns after another, factorises it, and updates those to its right."""
    if not (axes := shards.axes(factor)):
        return shards.bind(block)
    rows, size = block.shape[-2:]
    width = panel_width(rows)
    first = shards.index(factor) * rows
    places = shards.arange(size)

    def step(number: Array, carry: tuple[Array, Array]) -> tuple[Array, Array]:
        block, has_failed = carry
        start = number * width
        panel = lax.dynamic_slice_in_dim(block, start, width, -1)
        panel = collectives.all_gather(panel, axes, block.ndim - 2)
        root = jnp.tril(shards.bind(lax.dynamic_slice_in_dim(panel, start, width, -2)))
        below = lax.linalg.triangular_solve(
            root, panel, lower=True, transpose_a=True, conjugate_a=True
        )
        below = jnp.where(places[:, None] >= start + width, below, 0)
        done = lax.dynamic_update_slice_in_dim(below, root, start, -2)
        done, own = (lax.dynamic_slice_in_dim(x, first, rows, -2) for x in (done, below))
        block = block - _product(own, below.mT.conj())
        has_failed |= jnp.isnan(root).any((-2, -1), keepdims=True)
        return lax.dynamic_update_slice_in_dim(block, done, start, -1), has_failed

    none = jnp.zeros((*block.shape[:-2], 1, 1), bool)
    block, has_failed = lax.fori_loop(0, size // width, step, (block, none))
    failure = complex("nan+nanj") if jnp.iscomplexobj(block) else jnp.nan
    return jnp.where(has_failed, failure, block)  # as where one device finds it indefinite
