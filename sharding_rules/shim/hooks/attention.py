"""`jax.nn.dot_product_attention`, in its default implementation."""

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
    result, aval = stock(query, key, *args, **kwargs), avals.type_of(query)
    if aval is None or min(aval.ndim, np.ndim(key)) < 2:
        return result
    if np.shape(key)[-2] % avals.shard_count(aval, -2) == 0:
        return result
    return jax.tree.map(lambda x: reshards.match(x, aval, Why.RESULT), result)


def windowed(
    stock: Fn, query: Value, key: Value, value: Value, bias: Value, mask: Value, **options: Param
) -> Tree:
    """Hooks `_dot_product_attention_xla`, where stock masks the scores of every query and key.

    With a window on a sharded length, we give each shard's queries only the keys within its reach.
    """
    whole = lambda: stock(query, key, value, bias, mask, **options)  # noqa: E731
    window, aval = options["local_window_size"], avals.type_of(key)
    if window is None or aval is None or bias is not None or mask is not None:
        return whole()
    if not all(isinstance(n, int) and n >= 0 for n in window) or query.shape[1] != key.shape[1]:
        return whole()
    if not avals.hidden_axes().isdisjoint(avals.spec_of(aval)[1]):
        return whole()  # the keys must give those axes up to a `vmap`
    count = avals.shard_count(aval, 1)
    before = window[0]
    after = 0 if options["is_causal"] else window[1]
    if before + key.shape[1] // count + after >= key.shape[1] or not (query.size and key.size):
        return whole()
    types = staging.jaxpr_of(whole).out_avals
    with private.usual_promotion():
        results = _by_shards(stock, query, key, value, count, before, after, **options)
    return reshards.match_tree(results, types, Why.RESULT)


def _by_shards(
    stock: Fn, query: Value, key: Value, value: Value, count: int, before: int, after: int,
    *, q_seqlen: Value, kv_seqlen: Value, **options: Param,
) -> Tree:  # fmt: skip
    batch, length = query.shape[:2]
    rows = length // count

    def cut(x: Value) -> Value:
        return x.reshape(batch, count, rows, *x.shape[2:])

    def with_halo(x: Value) -> Value:
        """The rows that wrap round the ends are masked."""
        parts = []
        for shift in range(-before // rows, 1 - -after // rows):
            low, high = max(-before - shift * rows, 0), min(rows + after - shift * rows, rows)
            parts.append(jnp.roll(x[:, :, low:high], -shift, 1) if shift else x)
        return jnp.concatenate(parts, 2)

    def attend(start: Value, query: Value, key: Value, value: Value) -> Tree:
        width = before + rows + after
        behind = lax.iota(np.int32, rows)[:, None] + before - lax.iota(np.int32, width)
        limit = length if kv_seqlen is None else jnp.minimum(kv_seqlen, length)[:, None, None, None]
        places = start + lax.iota(np.int32, width) - before
        seen = (behind <= before) & (behind >= -after) & (places >= 0) & (places < limit)
        seen = jnp.broadcast_to(seen, (batch if kv_seqlen is not None else 1, 1, rows, width))
        real = None if q_seqlen is None else q_seqlen - start
        return stock(query, key, value, None, seen, q_seqlen=real, kv_seqlen=None, **plain)

    plain = {**options, "is_causal": False, "local_window_size": None}
    starts = lax.iota(np.int32, count) * rows
    results = jax.vmap(attend, (0, 1, 1, 1), 1)(
        starts, cut(query), *map(with_halo, map(cut, (key, value)))
    )
    results = jax.tree.map(lambda x: x.reshape(batch, length, *x.shape[3:]), results)
    if kv_seqlen is None:
        return results
    # A query that sees no key at all takes the mean of every value, as it does on one device.
    output, *rest = jax.tree.leaves(results)
    places = lax.iota(np.int32, length)
    is_blind = jnp.maximum(places - before, 0) >= kv_seqlen[:, None]
    is_blind &= True if q_seqlen is None else places < q_seqlen[:, None]
    mean = jnp.repeat(value.mean(1, keepdims=True), query.shape[2] // key.shape[2], 2)
    output = jnp.where(is_blind[..., None, None], mean, output)
    return (output, *rest) if rest else output
