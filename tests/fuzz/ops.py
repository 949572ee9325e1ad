"""Strategies for single ops. Each takes its first operand's shape and gives an `Op`."""

import math
from collections.abc import Callable
from functools import partial
from typing import NamedTuple

import jax
import jax.numpy as jnp
import numpy as np
from hypothesis import strategies as st
from jax import lax

SIZES = (4, 8, 12, 2, 6, 16, 3, 1, 24, 5)


class Op(NamedTuple):
    """`fn(x, *extras)`. An extra is a shape, for values of x's dtype, or an array.

    An op that rounds ends a chain, since a later sort or argmax could then differ rightly.
    """

    name: str
    fn: Callable
    extras: tuple = ()
    rounds: bool = False


class Draw:
    """Hypothesis's `draw`, with shorthands."""

    def __init__(self, draw):
        self.draw = draw

    def one(self, *options):
        return self.draw(st.sampled_from(options))

    def int(self, low, high):
        return self.draw(st.integers(low, high))

    def dim(self, shape):
        return self.int(0, len(shape) - 1)

    def order(self, count):
        return tuple(self.draw(st.permutations(range(count))))

    def each(self, shape, *options):
        return tuple(self.one(*options) for _ in shape)

    def window(self, shape):
        return tuple(self.one(n, self.int(1, n), max(n // 2, 1), 1) for n in shape)

    def indices(self, low, high, shape):
        if np.prod(shape, dtype=float) > 2**20:  # such a program is only lowered
            return np.broadcast_to(np.int32(0), shape)
        rng = np.random.default_rng(self.int(0, 99))
        return rng.integers(low, min(high, 2**31), shape).astype(np.int32)


def bound(fn, *extras, rounds=False, **params):
    return Op(f"{fn.__name__}({params})", partial(fn, **params), extras, rounds)


def conv(d, shape):
    rank = len(shape)
    lhs, rhs, out = (d.one(tuple(range(rank)), d.order(rank)) for _ in range(3))
    space = [shape[i] for i in lhs[2:]]
    by_batch = d.one(False, False, True)
    groups = math.gcd(shape[lhs[0] if by_batch else lhs[1]], d.one(1, 1, 2, 4, 24))
    taps = [d.one(3, 1, 2, 4, 5, n) for n in space]
    kernel = [groups * d.one(1, 2, 4, 3), shape[lhs[1]] // (1 if by_batch else groups), *taps]
    spacing = d.each(space, 1, 1, 2, 3)
    # On one device, jax 0.10 gets negative padding wrong in a grouped or mapped conv.
    least = 0 if jax.__version_info__ < (0, 11) else -2
    reach = [(t - 1) * s for t, s in zip(taps, spacing, strict=True)]
    return bound(
        lax.conv_general_dilated,
        tuple(kernel[rhs.index(i)] for i in range(rank)),
        window_strides=d.each(space, 1, 1, 2, 3),
        padding=[
            d.one((r // 2, r - r // 2), (0, 0), (r, 0), (d.int(least, 4), d.int(least, 4)))
            for r in reach
        ],
        lhs_dilation=d.each(space, 1, 1, 1, 2, 3),
        rhs_dilation=spacing,
        dimension_numbers=lax.ConvDimensionNumbers(lhs, rhs, out),
        feature_group_count=1 if by_batch else groups,
        batch_group_count=groups if by_batch else 1,
    )


def pool(d, shape):
    def pooled(x, kind, **params):
        # An initial value that is not the identity. The reducer adds, since the derivative of a
        # maximum splits ties in whatever order XLA takes a window.
        if kind == "general":
            return lax.reduce_window(x, np.array(1, x.dtype), lambda a, b: a + b, **params)
        ends = (-np.inf, np.inf) if jnp.issubdtype(x.dtype, jnp.floating) else (-(2**31), 2**31 - 1)
        start, op = {"sum": (0, lax.add), "max": (ends[0], lax.max), "min": (ends[1], lax.min)}[
            kind
        ]
        return lax.reduce_window(x, np.array(start, x.dtype), op, **params)

    sizes = tuple(d.one(1, 2, 3, 1, 5, n) if i < 2 else 1 for i, n in enumerate(shape))
    return bound(
        pooled,
        kind=d.one("max", "sum", "min", "general"),
        window_dimensions=sizes,
        window_strides=tuple(d.one(1, 2, w) if w > 1 else 1 for w in sizes),
        padding=[d.one(((w - 1) // 2, w // 2), (0, 0), (w - 1, 0)) for w in sizes],
        base_dilation=d.each(shape, 1, 1, 1, 1, 2),
        window_dilation=d.each(shape, 1, 1, 1, 1, 2),
    )


def reshape(d, shape):
    left, sizes = math.prod(shape), []
    for _ in range(d.int(0, 3)):
        sizes.append(math.gcd(left, d.one(*SIZES)))
        left //= sizes[-1]
    sizes.insert(d.int(0, len(sizes)), left)
    return bound(
        lax.reshape, new_sizes=tuple(sizes), dimensions=d.one(None, None, d.order(len(shape)))
    )


def select(d, shape):
    def choose(x, which, *others):
        return lax.select_n(which, x, *others)

    count = d.int(2, 3)
    return bound(choose, d.indices(0, count, d.one(shape, ())), *[shape] * (count - 1))


def where(d, shape):
    def masked(x, mask, other):
        return jnp.where(mask > 0, x, other)

    return bound(masked, d.indices(0, 2, broadcastable(d, shape)), broadcastable(d, shape))


def broadcastable(d, shape):
    return tuple(d.one(n, n, 1) for n in shape[d.one(0, 0, 1) :])


def binary(d, shape):
    return bound(d.one(jnp.add, jnp.multiply, jnp.maximum, jnp.subtract), broadcastable(d, shape))


def read(d, shape):
    def read(x, starts, sizes):
        return lax.dynamic_slice(x, list(starts), sizes)

    return bound(read, d.indices(-6, max(shape) + 3, len(shape)), sizes=d.window(shape))


def write(d, shape):
    def write(x, update, starts):
        return lax.dynamic_update_slice(x, update, list(starts))

    return bound(write, d.window(shape), d.indices(-6, max(shape) + 3, len(shape)))


def broadcast(d, shape):
    place, grown = d.int(0, len(shape)), [d.one(1, 4) if n == 1 else n for n in shape]
    grown.insert(place, d.one(2, 3, 4))
    kept = tuple(i for i in range(len(grown)) if i != place)
    return bound(lax.broadcast_in_dim, shape=tuple(grown), broadcast_dimensions=kept)


def static_index(d, shape):
    def part(n):
        start = d.int(0, n - 1)
        return d.one(
            slice(None), slice(start, d.int(start + 1, n)), slice(None, None, d.one(2, -1, 3)),
            slice(n // 2, None), start,
        )  # fmt: skip

    return tuple(map(part, shape))


def index(d, shape):
    def index(x, at):
        return x[at]

    return bound(index, at=static_index(d, shape))


def index_update(d, shape):
    def update(x, values, at, how):
        return getattr(x.at[at], how)(values)

    at = static_index(d, shape)
    return bound(update, np.broadcast_to(0, shape)[at].shape, at=at, how=d.one("set", "add", "max"))


def pad(d, shape):
    config = [
        d.one((0, 0, 0), (d.int(-1, 5), d.int(0, 5), d.one(0, 0, 1)), (0, n, 0), (1, 0, 1))
        for n in shape
    ]
    return bound(lax.pad, (), padding_config=config)


def pad_edges(d, shape):
    return bound(
        jnp.pad,
        pad_width=d.each(shape, (0, 0), (1, 1), (0, 4)),
        mode=d.one("edge", "wrap", "reflect"),
    )


def concatenate(d, shape):
    def join(*parts, axis):
        return jnp.concatenate(parts[::-1], axis)

    axis = d.dim(shape)
    others = [(*shape[:axis], d.one(*SIZES, 0), *shape[axis + 1 :]) for _ in range(d.int(1, 2))]
    return bound(join, *others, axis=axis)


def split(d, shape):
    def piece(x, axis, cut, which):
        return jnp.split(x, [cut], axis)[which]

    axis = d.dim(shape)
    return bound(
        piece, axis=axis, cut=d.one(shape[axis] // 2, d.int(0, shape[axis])), which=d.int(0, 1)
    )


def rearrange(d, shape):
    def stack(x, other, axis):
        return jnp.stack([x, other], axis)

    axis = d.dim(shape)
    return d.one(
        bound(jnp.roll, shift=d.int(-9, 9), axis=d.one(axis, axis, None)),
        bound(jnp.flip, axis=axis),
        bound(jnp.transpose, axes=d.order(len(shape))),
        bound(jnp.tile, reps=d.each(shape, 1, 1, 2)),
        bound(jnp.repeat, repeats=2, axis=axis),
        bound(stack, shape, axis=axis),
    )


def dot(d, shape):
    order = d.order(len(shape))
    contracted = order[: d.int(0, min(2, len(shape)))]
    batch = order[len(contracted) :][: d.int(0, 1)]
    sizes = [*(shape[i] for i in contracted + batch), d.one(4, 2, 3, 8)]
    places = d.order(len(sizes))
    return bound(
        lax.dot_general,
        tuple(sizes[places.index(i)] for i in range(len(sizes))),
        dimension_numbers=(
            (contracted, places[: len(contracted)]),
            (batch, places[len(contracted) : -1]),
        ),
    )


def reduce(d, shape):
    return bound(
        d.one(jnp.sum, jnp.max, jnp.min, jnp.argmax, jnp.argmin, jnp.any),
        axis=d.dim(shape),
        keepdims=d.one(False, True),
    )


def ordered(d, shape):
    def top_k(x, k, axis, which):
        return lax.top_k(x, k, axis=axis)[which]

    axis = d.dim(shape)
    return d.one(
        bound(d.one(lax.cumsum, lax.cummax, lax.cummin), axis=axis, reverse=d.one(False, True)),
        bound(d.one(jnp.sort, jnp.argsort), axis=axis),
        bound(top_k, k=d.int(1, shape[axis]), axis=axis, which=d.int(0, 1)),
    )


def take(d, shape):
    axis = d.dim(shape)
    if d.one(True, False):
        ids = d.indices(-2, shape[axis] + 2, d.one((4,), (2, 6), (), (12,)))
        return bound(jnp.take, ids, axis=axis, mode=d.one("clip", "fill", "wrap"), fill_value=1)
    ids = d.indices(0, shape[axis], (*shape[:axis], d.one(1, 4), *shape[axis + 1 :]))
    return bound(jnp.take_along_axis, ids, axis=axis)


def scatter(d, shape):
    def update(x, ids, values, axis, how, mode):
        return getattr(x.at[(slice(None),) * axis + (ids,)], how)(values, mode=mode)

    axis, how, count = d.dim(shape), d.one("add", "set", "min", "max", "subtract"), d.one(4, 2, 6)
    ids = d.indices(-2, shape[axis] + 2, count)
    if how == "set":  # which of two writes to one place wins is not defined
        ids = (
            np.random.default_rng(count).choice(shape[axis] + count, count, False).astype(np.int32)
        )
    mode = "drop" if how == "set" else d.one("drop", "clip")
    return bound(
        update, ids, (*shape[:axis], count, *shape[axis + 1 :]), axis=axis, how=how, mode=mode
    )


def windows(d, shape):
    """A gather or a scatter of several windows, which may straddle shards."""
    rank, sizes, mode = len(shape), d.window(shape), d.one("clip", "fill")
    indexed = d.order(rank)[: d.int(1, rank)]
    starts = d.indices(-1, min(shape) + 1, (4, len(indexed)))
    place = d.int(0, rank)
    numbers = tuple(i for i in range(rank + 1) if i != place), (), indexed
    if d.one(True, False):
        return bound(
            lax.gather,
            starts,
            dimension_numbers=lax.GatherDimensionNumbers(*numbers),
            slice_sizes=sizes,
            mode=mode,
            fill_value=1,
        )
    updates = (*sizes[:place], 4, *sizes[place:])
    return bound(
        lax.scatter_add,
        starts,
        updates,
        dimension_numbers=lax.ScatterDimensionNumbers(*numbers),
        mode=mode,
    )


def control(d, shape):
    def branch(x, other, flag):
        return lax.cond(flag > 0, lambda: x, lambda: other + other)

    def loop(x, other):
        return lax.fori_loop(0, 2, lambda _, total: total + x * other, jnp.zeros(x.shape, x.dtype))

    return d.one(bound(branch, shape, d.indices(0, 2, ())), bound(loop, shape))


def spectral(d, shape):
    def solve(x):
        a = x @ jnp.swapaxes(x, -1, -2) / 99 + 9 * jnp.eye(x.shape[-2])
        return jnp.linalg.solve(a, x)

    return d.one(
        bound(jnp.fft.fft, axis=d.dim(shape), rounds=True),
        bound(jnp.fft.rfftn, axes=d.order(len(shape))[:2], rounds=True),
        bound(jax.nn.softmax, axis=d.dim(shape), rounds=True),
        bound(solve, rounds=True),
    )


def along(d, shape):
    """Functions with an algorithm across the shards of one dim."""

    def scanned(x, **options):
        return lax.associative_scan(lambda a, b: jnp.where(b % 3 == 0, a, b), x, **options)

    def looped(x, reverse, is_carried):
        def step(carry, row):
            return (row - carry[0] * is_carried, carry[1] + row), row + carry[0] * is_carried

        (_, total), rows = lax.scan(step, (x[0], jnp.zeros_like(x[0])), x, reverse=reverse)
        return rows + total

    def mapped(x, batch_size):
        return lax.map(lambda row: row + row.max(), x, batch_size=batch_size)

    def searched(x, side):
        return jnp.searchsorted(jnp.sort(x.ravel()), x.ravel()[:1], side)

    def by_arange(x, ids, writes):
        at = x.at[jnp.arange(len(x)), ids] if x.ndim > 1 else x.at[jnp.arange(len(x))]
        return at.add(at.get()) if writes else at.get()

    axis, flag = d.dim(shape), d.one(False, True)
    quantile = jnp.nanquantile if flag else jnp.quantile
    return d.one(
        bound(scanned, axis=axis, reverse=flag),
        bound(looped, reverse=flag, is_carried=d.one(True, False)),
        bound(mapped, batch_size=d.one(None, 2, 4, 3)),
        bound(searched, side=d.one("left", "right")),
        bound(by_arange, d.indices(-1, shape[1:][0] if shape[1:] else 1, shape[0]), writes=flag),
        bound(quantile, q=d.one(0.5, 0.25), axis=d.one(axis, None), method="lower"),
    )


def matrices(d, shape):
    def definite(x):
        x = x.reshape(len(x), -1)
        return x @ x.T / (99 * x.size) + 9 * jnp.eye(len(x))

    def solved(x, lower):
        root = jnp.linalg.cholesky(definite(x), upper=not lower)
        return jax.scipy.linalg.cho_solve((root, lower), x.reshape(len(x), -1))

    def tall(x):
        x = x.reshape(-1, 1)
        return jnp.linalg.qr(
            jnp.concatenate([x * x + 99, jnp.arange(len(x))[:, None] % 3 - x / 999], 1)
        )[0]

    def grouped(x, w, sizes):
        return lax.ragged_dot(x.reshape(len(x), -1), w, sizes)

    groups = d.one(4, 8, 12)
    weights, sizes = (
        (groups, math.prod(shape[1:]), 2),
        d.indices(0, 2 * shape[0] // groups + 1, groups),
    )
    sizes = sizes * (np.cumsum(sizes) <= shape[0])
    return d.one(
        bound(solved, lower=d.one(True, False), rounds=True),
        bound(tall, rounds=True),
        bound(grouped, weights, sizes),
    )


ANY_RANK = (
    pool, reshape, read, write, select, broadcast, where, binary, index, index_update, pad,
    pad_edges, concatenate, split, rearrange, dot, reduce, ordered, take, scatter, windows, control,
    spectral, along, along, matrices,
)  # fmt: skip


def op(d, shape):
    return d.one(*[conv] * 4 * (len(shape) > 2), *ANY_RANK)(d, shape)
