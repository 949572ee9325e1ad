"""Ops that some rewrite matches, in many spellings, and others that it must only nearly match."""

import jax
import jax.numpy as jnp
import numpy as np
from jax import lax

from tests.fuzz.ops import bound


def filled(x, *shape, dim=0):
    """An array of the elements of `x`, with every Explicit axis that is left on a dim of 24n."""
    x = jnp.resize(x, shape)
    axes = jax.sharding.get_abstract_mesh().explicit_axes
    return jax.reshard(x, jax.P(*[None] * dim, axes)) if axes else x


def inexact(x):
    return x.real if jnp.issubdtype(x.dtype, jnp.inexact) else x.astype(np.float32)


def indexed(x, *, dim, size, read, write, loop, shift, peeks):
    """A loop that reads and writes blocks by index. It may read its carry, or another block."""
    x = filled(x, *np.roll([48, 3], dim).tolist(), dim=dim)
    trips = 48 // size

    def at(i):
        rows = i * size + jnp.arange(size)
        return (slice(None),) * dim + (rows[0] if size == 1 and read == "scalar" else rows,)

    def step(i, out):
        source = out if peeks else x
        if read == "slice":
            block = lax.dynamic_slice_in_dim(source, (i + shift) * size, size, dim)
        else:
            block = source[at(i + shift)]
        block = -block if peeks else block * block - block
        if write == "slice":
            block = block.reshape(np.roll([size, 3], dim).tolist())
            return lax.dynamic_update_slice_in_dim(out, block, i * size, dim)
        block = block.reshape(out[at(i)].shape)
        return out.at[at(i)].set(block) if write == "set" else out.at[at(i)].add(block)

    if loop == "fori":
        return lax.fori_loop(0, trips, step, x)
    order = (jnp.arange if loop != "numpy" else np.arange)(trips, dtype=np.int32)
    return lax.scan(lambda out, i: (step(i, out), None), x, order, reverse=loop == "reverse")[0]


def folded(x, *, first, second, reverse, keeps):
    """A carry that is combined by one op is a fold, and by two different ones is not."""

    def step(carry, row):
        total, count = carry
        total = second(first(row, total), row[::-1])
        return (total, count + 2), (total if keeps else row) * count.astype(row.dtype)

    x = filled(x.real, 48, 3)
    (total, count), ys = lax.scan(step, (x[7], np.int32(1)), x, reverse=reverse)
    return ys + total[None] * count.astype(x.dtype)


def mapped(x, *, batch_size, by_index):
    x = filled(x, 120, 2)
    if by_index:
        return lax.map(lambda i: x[i] - x[i].sum(), jnp.arange(120), batch_size=batch_size)
    return lax.map(lambda row: row - row.sum(), x, batch_size=batch_size)


def ranked(x, *, read, trims, descending):
    """Zeros are kept out, since counting may give either sign of one."""
    x = filled(lax.stop_gradient(x.real), 2, 48, dim=1)
    x = jnp.sort((x + x + 1)[:, trims:], descending=descending)
    place = jnp.abs(x[0, 0]).astype(np.int32) * 9 - 12
    return {
        "index": lambda: x[:, 20],
        "slice": lambda: x[1:, 40::3],
        "traced": lambda: x[:, place],
        "window": lambda: lax.dynamic_slice(x, (place, place), (1, 3)),
        "gather": lambda: x[:, np.int32([46, 3, 99, -2])],
        "filled": lambda: jnp.take(x, np.int32([46, 3, 99, -60]), 1, fill_value=2),
        "all": lambda: x[:, 5:6] - x,
    }[read]()


def merged(x, *, then, wrap):
    y = filled(x, 3, 24, 2, dim=1)
    other = (y - y[::-1]).reshape(72, 2)
    after = {
        "sum": lambda y: (y * y).sum(0),
        "vdot": lambda y: jnp.vdot(y, other)[None],
        "mapped_vdot": lambda y: jax.vmap(jnp.vdot, 1)(y, other),
        "product": lambda y: y.T @ other,
        "masked": lambda y: jnp.where(jnp.arange(72)[:, None] < 31, y, other).sum(0),
        "whole_rows": lambda y: (y[24:] * y[:48]).sum(0),
        "some_rows": lambda y: y[5:].sum(0),
        "split": lambda y: (y + other).reshape(3, 24, 2),
        "ordered": lambda y: jnp.cumsum(y * other, 0),
        "lookup": lambda y: y[jnp.arange(72), (other.real[:, 0] > 0).astype(np.int32)],
        "counts": lambda y: y[:2].at[(other.real[:, 0] > 0).astype(np.int32)].add(y),
        "rank": lambda y: jnp.sort(lax.stop_gradient(y.real + y.real + 1), 0)[30:31],
        "result": lambda y: y - other,
    }[then]
    return wrap(lambda y: after(y))(y.reshape(72, 2))


def windowed(x, *, size, mask_shape, dim):
    q = filled(inexact(x), 24, 48, 2, 2, dim=dim)[:2] / 4
    mask = jnp.resize(x.real > 0, mask_shape)
    return jax.nn.dot_product_attention(q, q, q[::-1], mask=mask, local_window_size=size)


def tiled(x, *, reps):
    return jnp.tile(x[:1], (*reps, *[1] * x.ndim)[: x.ndim])


def spectral(x):
    spectrum = jnp.fft.rfft(filled(inexact(x), 576))
    return jnp.fft.irfft(spectrum * spectrum) / 576


def op(d, shape):
    def flag():
        return d.one(False, True)

    def rarely():
        return d.one(False, False, False, True)

    loops = bound(
        indexed,
        dim=d.one(0, 1),
        size=d.one(1, 1, 2),
        read=d.one("slice", "scalar", "vector"),
        write=d.one("slice", "set", "add"),
        loop=d.one("fori", "scan", "numpy", "reverse"),
        shift=-int(rarely()),
        peeks=flag(),
    )
    joins = jnp.add, jnp.maximum, jnp.minimum
    first = d.one(*joins)
    second = d.one(*joins, jnp.subtract) if rarely() else first
    reads = "index", "slice", "traced", "window", "gather", "filled", "all"
    uses = "sum vdot mapped_vdot product masked whole_rows some_rows split ordered result".split()
    uses += "lookup", "counts", "rank"
    masks = (2, 1, 1, 48), (1, 2, 48, 1), (2, 1, 48, 48), (1, 1, 1, 1)
    window = dict(size=d.one(1, (3, 0)), dim=d.one(0, 1))
    return d.one(
        *[loops] * 3,
        bound(folded, first=first, second=second, reverse=flag(), keeps=rarely()),
        bound(mapped, batch_size=d.one(None, 3, 7, 32, 50, 120), by_index=flag()),
        bound(ranked, read=d.one(*reads), trims=d.one(0, 1), descending=flag()),
        *[bound(merged, then=d.one(*uses), wrap=d.one(jax.jit, jax.checkpoint))] * 3,
        bound(windowed, mask_shape=d.one(*masks), rounds=True, **window),
        bound(tiled, reps=(d.one(8, 6, 1), d.one(1, 2))),
        bound(spectral, rounds=True),
    )
