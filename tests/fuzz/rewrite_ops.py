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
        "best": lambda y: y[lax.top_k(lax.stop_gradient(inexact(y)).T, 9)[1], 0],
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


def joined(x, *, sizes, then, wrap):
    """Ops on a join of pieces that the shards divide or do not. One may have been flattened."""
    pieces = [filled(x, n, 2) if n % 24 == 0 else jnp.resize(x, (n, 2)) for n in sizes]
    pieces[-1] = filled(x, 2, 24, 2, dim=1).reshape(48, 2) if sizes[-1] == 48 else -pieces[-1]
    cuts = np.cumsum(sizes)[:-1].tolist()
    rows = jnp.arange(sum(sizes))[:, None]

    def drawn(y):
        return jnp.where(jax.random.bernoulli(jax.random.key(0), 0.5, y.shape), y, y + y)

    def looped(y):
        return lax.scan(lambda c, row: (c - row[::-1, :1], c * row), y, jnp.stack([y, -y]))[1][1]

    after = {
        "parted": lambda y: jnp.split(y * y, cuts)[-1],
        "sliced": lambda y: (y + y)[cuts[0] :, 1:],
        "cut": lambda y: (y + y)[1 : cuts[0] + 1],
        "pairs": lambda y: (jnp.where(rows < rows.T, y @ y.T, 0) @ y)[: cuts[0]],
        "drawn": lambda y: drawn(y)[cuts[0] :],
        "looped": lambda y: looped(y)[: cuts[0]],
        "branch": lambda y: lax.cond(y[0, 0].real > 0, jnp.negative, jnp.zeros_like, y * y),
        "padded": lambda y: (y * y + jnp.pad(pieces[0], ((0, sum(sizes[1:])), (0, 0)))).sum(0),
        "best": lambda y: y[lax.top_k(lax.stop_gradient(inexact(y)).T, 9)[1], 0],
        "first": lambda y: y[jnp.argmax(y.real, 0)] - y[jnp.argmin(y.real, 0)],
        "barrier": lambda y: lax.optimization_barrier((jax.device_put(y), -y))[1][: cuts[0]],
        "ordered": lambda y: jnp.cumsum(y * y, 0),
    }[then]
    is_tiled = sizes == (24, 24, 24)
    y = jnp.tile(pieces[0], (3, 1)) if is_tiled else jnp.concatenate(pieces)
    return wrap(lambda y: after(y))(y)


def at_known_rows(x, *, rows, how, dim):
    x = filled(x, *np.roll([48, 3], dim).tolist(), dim=dim)
    found = {
        "shuffled": lambda: np.random.default_rng(0).permutation(48),
        "repeated": lambda: np.random.default_rng(1).integers(48, size=(24, 2)),
        "computed": lambda: jnp.argsort(jnp.arange(48).reshape(3, 16).T.ravel()),
        "rounded": lambda: jnp.floor((jnp.arange(24) + 0.5) * 48 / 24).astype(np.int32),
        "beyond": lambda: jnp.arange(48) * 2 - 60,
    }[rows]()
    at = x.at[(slice(None),) * dim + (found,)]
    read = at.get(mode="clip")
    if how == "get":
        return read
    return at.add(read * read) if how == "add" else at.max(-read.real.astype(x.dtype))


def resized(x, *, size, method, antialias):
    x = filled(inexact(x), 2, 48, 3, dim=1)
    return jax.image.resize(x, (2, size, 4), method, antialias)


def counted_up(x, *, shares):
    """Each example has its own count of trips. If they share a test, it is no mapped loop."""
    x = filled(lax.stop_gradient(inexact(x)), 24, 2)
    x = jnp.clip(jnp.nan_to_num(x), -4, 4)

    def loop(y):
        return lax.while_loop(lambda y: (y < 3).any(), lambda y: y + 1, y)

    return loop(x) if shares else jax.vmap(loop)(x)


def on_separate(x, *, count, loops, is_chained):
    """Alike chains on separate matrices. One may read another's result."""
    x = jnp.sign(filled(inexact(x), 24, 2 * count))

    def step(m):
        return jnp.sign(m - (m @ m.T) @ m)

    results = []
    for m in jnp.split(x, count, 1):
        m = lax.fori_loop(0, 2, lambda _, m: step(m), m + m) if loops else m + m
        results.append(step(m - results[-1] if is_chained and results else m) @ (m.T @ m))
    return jnp.stack(results)


def experts(x, *, spec, has_bias, combines):
    """A few rows are in no group."""
    x = inexact(x)
    axes = jax.sharding.get_abstract_mesh().explicit_axes

    def weights(*shape, dim):
        w = jnp.sign(jnp.resize(x, shape))
        parts = {"groups": {0: axes}, "terms": {dim: axes}, "both": {0: axes[:1], dim: axes[1:]}}
        return jax.reshard(w, jax.P(*(parts[spec].get(d) or None for d in range(3)))) if axes else w

    sizes = np.random.default_rng(0).multinomial(13, [1 / 24] * 24).astype(np.int32)
    rows = jnp.sign(jnp.resize(x, (16, 3)))
    hidden = lax.ragged_dot(rows, weights(24, 3, 24, dim=2), sizes)
    y = lax.ragged_dot(jnp.sign(hidden + 1), weights(24, 24, 3, dim=1), sizes)
    y = y + rows if has_bias else y
    gates = rows[:, :1]
    order = np.random.default_rng(1).permutation(16)
    if combines == "sum":
        return (y * gates)[order].reshape(8, 2, 3).sum(1)
    if combines == "scatter":
        return jnp.zeros_like(y[:8]).at[order // 2].add(y * gates)
    return jnp.einsum("ted,te->td", y.reshape(8, 2, 3), gates.reshape(8, 2))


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
    uses += "lookup", "counts", "rank", "best"
    masks = (2, 1, 1, 48), (1, 2, 48, 1), (2, 1, 48, 48), (1, 1, 1, 1)
    window = dict(size=d.one(1, (3, 0)), dim=d.one(0, 1))
    sizes = (24, 24), (24, 24, 24), (24, 72), (72, 24, 48), (21, 72), (24, 1, 72), (3, 48)
    after = "parted sliced cut pairs drawn looped branch padded best first barrier ordered".split()
    join = bound(
        joined, sizes=d.one(*sizes), then=d.one(*after), wrap=d.one(jax.jit, jax.checkpoint)
    )
    rows = d.one("shuffled", "repeated", "computed", "rounded", "beyond")
    known = bound(at_known_rows, rows=rows, how=d.one("get", "add", "max"), dim=d.one(0, 1))
    method = d.one("nearest", "linear", "cubic", "lanczos3", "area", "cubic-pytorch")
    resize = dict(size=d.one(24, 96, 72, 50), method=method, antialias=flag())
    routing = dict(spec=d.one("groups", "terms", "both"), combines=d.one("sum", "scatter", "dot"))
    return d.one(
        *[join] * 6,
        *[known] * 3,
        *[bound(resized, rounds=True, **resize)] * 2,
        bound(counted_up, shares=rarely()),
        *[bound(on_separate, count=d.one(2, 3, 8), loops=flag(), is_chained=rarely())] * 2,
        *[bound(experts, has_bias=flag(), **routing)] * 3,
        *[loops] * 3,
        bound(folded, first=first, second=second, reverse=flag(), keeps=rarely()),
        bound(mapped, batch_size=d.one(None, 3, 7, 32, 50, 120), by_index=flag()),
        bound(ranked, read=d.one(*reads), trims=d.one(0, 1), descending=flag()),
        *[bound(merged, then=d.one(*uses), wrap=d.one(jax.jit, jax.checkpoint))] * 3,
        bound(windowed, mask_shape=d.one(*masks), rounds=True, **window),
        bound(tiled, reps=(d.one(8, 6, 1), d.one(1, 2))),
        bound(spectral, rounds=True),
    )
