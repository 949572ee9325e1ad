"""`jax.nn.dot_product_attention`, in its default implementation."""

import dataclasses
import functools
import math
import numbers

import jax
import jax.numpy as jnp
import numpy as np
from jax import lax

from sharding_rules import avals, private, staging
from sharding_rules.private import Fn, Param, Tree, Value
from sharding_rules.tracing import reshards
from sharding_rules.tracing.reshards import Why


def typed_as_query(stock: Fn, query: Value, key: Value, *args: Tree, **kwargs: Param) -> Value:
    """Hooks `dot_product_attention`, which stock refuses if shards of queries share a key head.

    No type can then hold the heads' axes inside it. We give the result the query's sharding.
    """
    result = stock(query, key, *args, **kwargs)
    aval = avals.type_of(query)
    if aval is None or min(aval.ndim, np.ndim(key)) < 2:
        return result
    if np.shape(key)[-2] % avals.shard_count(aval, -2) == 0:
        return result
    return jax.tree.map(lambda x: reshards.match(x, aval, Why.RESULT), result)


def windowed(
    stock: Fn, query: Value, key: Value, value: Value, bias: Value, mask: Value, **options: Param
) -> Tree:
    """Hooks `_dot_product_attention_xla`, where stock masks the scores of every query and key.

    With a window, we cut the length into blocks, one for each of its shards, and give each block's
    queries only the keys within their reach.
    """
    whole = functools.partial(stock, query, key, value, bias, mask, **options)
    window = options["local_window_size"]
    aval = avals.type_of(key)
    # A bias may be -inf, and then a query would attend to keys outside its window.
    if window is None or aval is None or bias is not None or not (query.size and key.size):
        return whole()
    length = key.shape[1]
    if not all(isinstance(n, numbers.Integral) and int(n) >= 0 for n in window):
        return whole()
    if query.shape[1] != length or not avals.hidden_axes().isdisjoint(avals.spec_of(aval)[1]):
        return whole()  # the keys must give those axes up to a `vmap`
    before = int(window[0])
    after = 0 if options["is_causal"] else int(window[1])
    count = avals.shard_count(aval, 1)
    widest = length - 1
    if count == 1:  # the schedule or `suggest` may yet shard the length
        count = avals.grid_of(aval.sharding.mesh).devices
        widest = length // 2
    if length % count or before + length // count + after > widest:
        return whole()
    types = staging.jaxpr_of(whole).out_avals
    with private.usual_promotion():
        results = _Band(count, length // count, before, after).attend(
            stock, query, key, value, mask, **options
        )
    return reshards.match_tree(results, types, Why.RESULT)


@dataclasses.dataclass(frozen=True)
class _Band:
    """`count` blocks of `rows` queries, each of which sees so many keys `before` and `after` it."""

    count: int
    rows: int
    before: int
    after: int

    @property
    def width(self) -> int:
        return self.before + self.rows + self.after

    def attend(
        self, stock: Fn, query: Value, key: Value, value: Value, mask: Value,
        *, q_seqlen: Value, kv_seqlen: Value, **options: Param,
    ) -> Tree:  # fmt: skip
        batch, length, heads, _ = query.shape
        plain = {**options, "is_causal": False, "local_window_size": None, "kv_seqlen": None}

        def one_block(start: Value, query: Value, key: Value, value: Value, mask: Value) -> Tree:
            seen = self._within_reach(start, kv_seqlen)
            seen = seen if mask is None else seen & mask
            real = None if q_seqlen is None else q_seqlen - start
            sees_any = jnp.broadcast_to(seen.any(3), (batch, heads, self.rows)).swapaxes(1, 2)
            return stock(query, key, value, None, seen, q_seqlen=real, **plain), sees_any

        starts = lax.iota(np.int32, self.count) * self.rows
        keys, values = (self._with_halo(self._cut(x)) for x in (key, value))
        masks = None if mask is None else self._of_mask(mask, starts)
        found = jax.vmap(one_block, (0, 1, 1, 1, 1), 1)(
            starts, self._cut(query), keys, values, masks
        )
        results, sees_any = jax.tree.map(lambda x: lax.collapse(x, 1, 3), found)
        if kv_seqlen is None and mask is None:
            return results

        # A query that sees no key at all takes the mean of every value, as it does on one device.
        output, *rest = jax.tree.leaves(results)
        is_blind = ~sees_any
        if q_seqlen is not None:
            is_blind &= (lax.iota(np.int32, length) < q_seqlen[:, None])[..., None]
        mean = jnp.repeat(value.mean(1, keepdims=True), heads // key.shape[2], 2)
        output = jnp.where(is_blind[..., None], mean, output)
        return (output, *rest) if rest else output

    def _cut(self, x: Value) -> Value:
        """`x`, whose dim 1 is the length, with that as the blocks and their rows."""
        return x.reshape(len(x), self.count, self.rows, *x.shape[2:])

    def _with_halo(self, x: Value) -> Value:
        """Each block with the rows round it. Those that wrap round the ends are out of reach."""
        parts = []
        first = -math.ceil(self.before / self.rows)
        last = math.ceil(self.after / self.rows)
        for shift in range(first, last + 1):
            low = max(-self.before - shift * self.rows, 0)
            high = min(self.rows + self.after - shift * self.rows, self.rows)
            parts.append(jnp.roll(x[:, :, low:high], -shift, 1) if shift else x)
        return jnp.concatenate(parts, 2)

    def _within_reach(self, start: Value, kv_seqlen: Value) -> Value:
        """The mask of the block whose first query is at `start`, for the window and the lengths."""
        columns = lax.iota(np.int32, self.width)
        behind = lax.iota(np.int32, self.rows)[:, None] + self.before - columns
        places = start + columns - self.before
        seen = (behind <= self.before) & (behind >= -self.after)
        seen &= (places >= 0) & (places < self.count * self.rows)
        if kv_seqlen is None:
            return seen[None, None]
        return seen & (places < kv_seqlen[:, None, None, None])

    def _of_mask(self, mask: Value, starts: Value) -> Value:
        """A mask of (batch, head, query, key) as one of (batch, block, head, row, key in reach).

        Any of the given dims may have size 1.
        """
        batch, heads, queries, keys = mask.shape
        if queries == 1 and keys == 1:
            return jnp.broadcast_to(mask[:, None], (batch, self.count, heads, 1, 1))
        if queries == 1:
            return jnp.moveaxis(self._with_halo(self._cut(jnp.moveaxis(mask, 3, 1))), 2, 4)
        blocks = jnp.moveaxis(self._cut(jnp.moveaxis(mask, 2, 1)), 2, 3)
        if keys == 1:
            return blocks
        padded = jnp.pad(blocks, [(0, 0)] * 4 + [(self.before, self.after)])
        in_reach = functools.partial(lax.dynamic_slice_in_dim, slice_size=self.width, axis=3)
        return jax.vmap(in_reach, (1, 0), 1)(padded, starts)
