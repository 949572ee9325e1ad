"""cuDNN's attention, forwards and backwards, for queries whose length is sharded.

cuDNN's masks have no offset for the queries. So each chunk of keys is called as causal or as
unmasked, and the results are merged by their logsumexp. The backward call trusts the logsumexp and
the output that it is given, so its results for the chunks only add up.
"""

import functools
from collections.abc import Callable, Sequence
from typing import NamedTuple

import jax
import jax.numpy as jnp
from jax import Array, lax

from sharding_rules.ir.rule import Factor
from sharding_rules.ir.spans import Span
from sharding_rules.kernels import blocks, collectives, exchanges
from sharding_rules.kernels.shards import Shards
from sharding_rules.private import Tree, Value

Rows = dict[str, Array]
"""Arrays that have a row for each query, or for each key, by name."""


class Attention(NamedTuple):
    """One call.

    Attributes:
        dim: The dim of the queries and of the keys that is their length.
        is_padded: Whether each sequence has a length of its own.
        window: How many keys a query sees, its own included.
    """

    dim: int
    is_backward: bool
    is_causal: bool
    is_padded: bool
    has_bias: bool
    window: int | None

    def halo(self, size: int, count: int) -> Span:
        """Returns the keys that a shard's window reaches."""
        assert self.window
        rows = size // count
        before = min(self.window - 1, size - rows)
        return Span(size, count, -before, rows, before + rows)


class _Attention:
    """One device's operands, and the calls of cuDNN on parts of them.

    cuDNN is never given padded queries, nor keys that are all padding. We mask those ourselves.
    """

    def __init__(
        self, op: Attention, factor: Factor, shards: Shards, operands: Sequence[Array]
    ) -> None:
        self.op = op
        self._shards = shards
        self._operands = operands
        self.axes = shards.axes(factor)
        self.count = shards.count(factor)
        self.index = shards.index(factor).astype(jnp.int32)
        self.rows = operands[0].shape[op.dim]
        self.keys = {"key": operands[1], "value": operands[2]}
        queries = {"query": operands[0]}
        if op.is_backward:
            queries |= zip(("total", "output", "cotangent"), operands[10:13], strict=True)
        self.queries = self._unpadded(queries)

    def each(self, fn: Callable[..., Tree], *sides: Rows) -> Rows:
        """Applies `fn(dim, *arrays)` to the arrays of each name, where `dim` is their length."""
        dims = {name: 2 if name in ("total", "bias") else self.op.dim for name in sides[0]}
        return {name: fn(dim, *(side[name] for side in sides)) for name, dim in dims.items()}

    def cut(self, side: Rows, start: Value, rows: int) -> Rows:
        return self.each(lambda dim, x: lax.dynamic_slice_in_dim(x, start, rows, dim), side)

    def concatenated(self, *sides: Rows) -> Rows:
        return self.each(lambda dim, *parts: lax.concatenate(parts, dim), *sides)

    def real_keys(self, start: Value, rows: int) -> Array | None:
        """Returns how many of the keys from `start` on are not padding, for each sequence."""
        return jnp.clip(self._operands[5] - start, 0, rows) if self.op.is_padded else None

    def attend(
        self,
        queries: Rows,
        keys: Rows,
        real: Array | None,
        is_causal: bool,
        bias: Array | None = None,
    ) -> tuple[Rows, Rows]:
        """Calls cuDNN. Returns its results by the query and by the key, in f32."""
        operands = list(self._operands)
        params = self._shards.params
        operands[:3] = queries["query"], keys["key"], keys["value"]
        operands[3] = operands[3] if bias is None else bias
        if real is not None:
            operands[4:6] = (
                jnp.full_like(real, operands[0].shape[self.op.dim]),
                jnp.maximum(real, 1),
            )
        mask = "_".join(["PADDING"] * (real is not None) + ["CAUSAL"] * is_causal) or "NO_MASK"
        changes = {
            "mask_type": type(params["mask_type"])[mask],
            "sliding_window_length": self.op.window if is_causal else None,
        }
        if self.op.is_backward:
            operands[10:13] = queries["total"], queries["output"], queries["cotangent"]
            names = ["query", "key", "value", "bias"]
        else:
            names = ["output", "total"]
            changes["is_training"] = True
        results = self._shards.bind(*operands, **changes)
        found = {name: x.astype(jnp.float32) for name, x in zip(names, results, strict=False)}
        for name, x in found.items():
            # A bias that the batch shares gets nothing from masked keys.
            if real is not None and len(x) == len(real):
                is_real = blocks.along(real > 0, 0, x.ndim)
                found[name] = jnp.where(is_real, x, -jnp.inf if name == "total" else 0)
        by_key = {name: found.pop(name) for name in keys if name in found}
        return found, by_key

    def merged(self, first: Rows, second: Rows) -> Rows:
        """Returns the results of some queries, from their results for two sets of keys."""
        if self.op.is_backward:
            return _added(first, second)
        total = jnp.logaddexp(first["total"], second["total"])

        def weighted(part: Rows) -> Array:
            weight = jnp.where(part["total"] == -jnp.inf, 0, jnp.exp(part["total"] - total))
            return part["output"] * weight.swapaxes(self.op.dim, 2)[..., None]

        return {"output": weighted(first) + weighted(second), "total": total}

    def narrowed(self, side: Rows) -> Rows:
        """Returns results in the op's own dtypes. A bias may have another than the queries."""
        dtypes = {"total": jnp.dtype(jnp.float32), "bias": self._operands[3].dtype}
        return {
            name: x.astype(dtypes.get(name, self._operands[0].dtype)) for name, x in side.items()
        }

    def results(self, by_query: Rows, by_key: Rows) -> list[Array]:
        """Returns the op's results in order."""
        found = self.narrowed(by_query | by_key)
        if self.op.is_backward:
            return [found[name] for name in ("query", "key", "value", "bias") if name in found]
        found = self._unpadded(found)
        return [found["output"], found["total"]][: len(self._shards.shapes)]

    def _unpadded(self, queries: Rows) -> Rows:
        """With zeros for padded queries, and a logsumexp at which they weigh nothing."""
        if not self.op.is_padded:
            return queries
        is_real = (
            self.index * self.rows + lax.iota(jnp.int32, self.rows) < self._operands[4][:, None]
        )

        def masked(dim: int, x: Array) -> Array:
            fill = jnp.asarray(_WEIGHTLESS if x.ndim == 3 and self.op.is_backward else 0, x.dtype)
            return blocks.select(lax.broadcast_in_dim(is_real, x.shape, (0, dim)), x, fill)

        return self.each(masked, queries)


_WEIGHTLESS = 2.0**60


def _added(first: Rows, second: Rows) -> Rows:
    return jax.tree.map(jnp.add, first, second)


def _chosen(condition: Array, first: Tree, second: Tree) -> Tree:
    return jax.tree.map(functools.partial(jnp.where, condition), first, second)


class _Chunks:
    """The parts of a shard that meet other shards' keys: the shard itself, unless it is causal.

    A late chunk sees more keys than an early one. So under a causal mask a device swaps the second
    half of its shard with its mirror image, and holds an early and a late chunk.
    """

    def __init__(self, call: _Attention) -> None:
        self._call = call
        self._is_causal = call.op.is_causal
        self._is_in_order = 2 * call.index < call.count

    def starts(self, shard: Array, rows: int) -> list[Array]:
        """Returns where the chunks of a shard of so many rows lie in the whole length."""
        if not self._is_causal:
            return [shard * rows]
        last = 2 * self._call.count - 1
        early = jnp.minimum(2 * shard, last - 2 * shard)
        return [early * (rows // 2), (last - early) * (rows // 2)]

    def split(self, side: Rows) -> list[Rows]:
        if not self._is_causal:
            return [side]
        own, other = self._halves(side)
        other = self._swapped(other)
        return _chosen(self._is_in_order, [own, other], [other, own])

    def joined(self, chunks: list[Rows]) -> Rows:
        """The inverse of `split`, for results."""
        chunks = list(map(self._call.narrowed, chunks))
        if not self._is_causal:
            return chunks[0]
        own, other = _chosen(self._is_in_order, chunks, chunks[::-1])
        return self._call.concatenated(own, self._swapped(other))

    def own(
        self, queries: list[Rows], keys: list[Rows], rows: int
    ) -> tuple[list[Rows], list[Rows]]:
        """Returns the results of a shard's queries for the same shard's keys."""
        call = self._call
        starts = self.starts(self._call.index, rows)
        real = [call.real_keys(start, rows // len(starts)) for start in starts]
        both = call.concatenated(*queries), call.concatenated(*keys)
        found = call.attend(*both, None if real[0] is None else sum(real), self._is_causal)  # type: ignore[arg-type]
        by_query, by_key = (self._halves(side) if self._is_causal else [side] for side in found)
        return by_query, by_key

    def other(
        self, queries: list[Rows], sums: list[Rows], keys: list[Rows], shard: Array, rows: int
    ) -> tuple[list[Rows], list[Rows]]:
        """Merges into `sums` the results for another shard's keys. Returns those by the key too."""
        call = self._call
        starts = self.starts(shard, rows)
        real = [call.real_keys(start, rows // len(starts)) for start in starts]
        by_query, by_key = call.attend(queries[-1], keys[0], real[0], False)
        late = call.merged(sums[-1], by_query)
        if not self._is_causal:
            return [late], [by_key]
        # Late queries see early keys. Besides, either the early chunks meet or the late ones do.
        is_early = starts[0] < self.starts(call.index, rows)[0]
        pair = (_chosen(is_early, *each) for each in (queries, keys, real))
        by_query, more = call.attend(*pair, False)  # type: ignore[call-arg]
        merged = call.merged(_chosen(is_early, sums[0], late), by_query)
        nothing = jax.tree.map(jnp.zeros_like, more)
        return _chosen(
            is_early,
            ([merged, late], [_added(by_key, more), nothing]),
            ([sums[0], merged], [by_key, more]),
        )

    def _halves(self, side: Rows) -> list[Rows]:
        half = self._call.rows // 2
        return [self._call.cut(side, start, half) for start in (0, half)]

    def _swapped(self, side: Rows) -> Rows:
        pairs = list(enumerate(range(self._call.count)[::-1]))
        return jax.tree.map(lambda x: collectives.permute(x, self._call.axes, pairs), side)


def ring(op: Attention, factor: Factor, shards: Shards, *operands: Array) -> list[Array]:
    """Passes the keys round the shards, and their gradients one turn behind them.

    What a turn sends is ready when it starts, so it travels while cuDNN runs.
    """
    if not shards.axes(factor):
        return shards.bind(*operands)
    call = _Attention(op, factor, shards, operands)
    chunks = _Chunks(call)
    rows = operands[1].shape[op.dim]
    queries = chunks.split(call.queries)
    keys = chunks.split(call.keys)
    rotated = functools.partial(jax.tree.map, functools.partial(shards.rotate, factor))

    def step(turn: Value, sums: list[Rows], keys: list[Rows], behind: list[Rows] | None) -> Tree:
        """`behind` has the gradients so far of the keys that were here on the turn before."""
        arriving = rotated(behind)
        sums, by_key = chunks.other(queries, sums, keys, (call.index - turn) % call.count, rows)
        return sums, by_key if behind is None else _added(arriving, by_key)  # type: ignore[arg-type]

    def prefetching(turn: Value, carry: Tree) -> Tree:
        following = rotated(carry[1])
        sums, behind = step(turn, *carry)
        return sums, following, behind

    sums, own = chunks.own(queries, keys, rows)
    last = call.count - 1
    first = 1
    carry: Tree = sums, rotated(keys), None if op.is_backward else own
    # The first turn has no gradients to pass on, and the last no keys, so both stand apart.
    if op.is_backward and first < last:
        carry = prefetching(first, carry)
        first += 1
    if first < last:
        carry = lax.fori_loop(first, last, prefetching, carry)
    sums, behind = step(last, *carry)
    return call.results(chunks.joined(sums), chunks.joined(_added(own, rotated(behind))))  # type: ignore[arg-type]


def on_all_keys(op: Attention, factor: Factor, shards: Shards, *operands: Array) -> list[Array]:
    """Attends to keys that the device holds whole. Their gradients are this shard's part."""
    if not shards.axes(factor):
        return shards.bind(*operands)
    call = _Attention(op, factor, shards, operands)
    length = operands[1].shape[op.dim]
    if op.has_bias or not op.is_causal:
        bias = _with_mask(call, operands[3]) if op.has_bias else None
        return call.results(
            *call.attend(call.queries, call.keys, call.real_keys(0, length), False, bias)
        )
    chunks = _Chunks(call)
    rows = call.rows
    queries = chunks.split(call.queries)

    def keys_of(shard: Array) -> list[Rows]:
        return [call.cut(call.keys, start, rows // 2) for start in chunks.starts(shard, rows)]

    def written(canvas: Rows, shard: Array, by_key: list[Rows]) -> Rows:
        for start, part in zip(chunks.starts(shard, rows), by_key, strict=True):
            write = functools.partial(
                lax.dynamic_update_slice_in_dim, start_index=start, axis=op.dim
            )
            canvas = jax.tree.map(write, canvas, call.narrowed(part))
        return canvas

    def step(turn: Array, carry: Tree) -> Tree:
        shard = (call.index - turn) % call.count
        sums, by_key = chunks.other(queries, carry[0], keys_of(shard), shard, rows)
        return sums, written(carry[1], shard, by_key)

    sums, own = chunks.own(queries, keys_of(call.index), rows)
    canvas = {name: jnp.zeros_like(call.keys[name]) for name in own[0]}
    sums, canvas = lax.fori_loop(1, call.count, step, (sums, written(canvas, call.index, own)))
    return call.results(chunks.joined(sums), canvas)


def _with_mask(call: _Attention, bias: Array) -> Array:
    """A shard of a bias that also holds the causal mask and the window.

    cuDNN errs on very low numbers, so the mask is just below what JAX puts for a user's. It is
    lower only in a row whose own bias is, which would otherwise prefer the masked keys.
    """
    if not call.op.is_causal:
        return bias
    rows, columns = (lax.broadcasted_iota(jnp.int32, bias.shape, dim) for dim in (2, 3))
    behind = call.index * call.rows + rows - columns
    is_seen = (behind >= 0) & (behind < (call.op.window or bias.shape[3]))
    highest = bias.max(3, keepdims=True, where=is_seen, initial=-jnp.inf)
    usual = max(-(2.0**42), float(jnp.finfo(bias.dtype).min))
    return jnp.where(is_seen, bias, jnp.minimum(1.5 * highest, usual))


def with_halo(op: Attention, factor: Factor, shards: Shards, *operands: Array) -> list[Array]:
    """Fetches the keys that a window reaches, and puts as many idle queries before the shard's.

    The first shards have fewer keys before them, and so put the idle queries last.
    """
    if not shards.axes(factor):
        return shards.bind(*operands)
    call = _Attention(op, factor, shards, operands)
    span = op.halo(call.count * call.rows, call.count)
    halo = -span.start
    first = call.index * call.rows
    lead = jnp.minimum(first, halo)

    def shifted(dim: int, x: Array, before: int, after: int, start: Array) -> Array:
        ends = [(before, after, 0) if d == dim else (0, 0, 0) for d in range(x.ndim)]
        return lax.dynamic_slice_in_dim(lax.pad(x, blocks.zero(x), ends), start, span.length, dim)

    def extended(keys: Rows) -> Rows:
        fetched = call.each(
            lambda d, x: exchanges.fetch(call.axes, x, d, span, blocks.zero(x)), keys
        )
        return call.each(lambda dim, x: shifted(dim, x, 0, halo, halo - lead), fetched)

    queries = call.each(lambda dim, x: shifted(dim, x, halo, halo, halo - lead), call.queries)
    real = call.real_keys(first - lead, span.length)
    by_query, by_key = call.attend(queries, extended(call.keys), real, True)
    if by_key:
        wide = jax.tree.map(lambda x: jax.ShapeDtypeStruct(x.shape, jnp.float32), call.keys)
        (by_key,) = jax.linear_transpose(extended, wide)(by_key)
    return call.results(call.cut(by_query, lead, call.rows), by_key)
