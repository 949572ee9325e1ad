"""What a careful person would write with `shard_map`, for dim 1 sharded on the axis y.

Each function runs on one device's blocks.
"""

import jax.numpy as jnp
from jax import lax


def shifted(edge, by, wrap=False, axis="y"):
    """The edge of the neighbour `by` places before."""
    count = lax.axis_size(axis)
    return lax.ppermute(
        edge, axis, [(i, (i + by) % count) for i in range(count) if wrap or 0 <= i + by < count]
    )


def conv(x, kernel):
    x = jnp.concatenate([shifted(x[:, -1:], 1), x, shifted(x[:, :1], -1)], 1)
    return lax.conv_general_dilated(
        x, kernel, (1, 1), [(0, 0), (1, 1)], dimension_numbers=("NHWC", "HWIO", "NHWC")
    )


def max_pool(x):
    is_last = lax.axis_index("y") == lax.axis_size("y") - 1
    x = jnp.concatenate([x, jnp.where(is_last, -jnp.inf, shifted(x[:, :1], -1))], 1)
    return lax.reduce_window(
        x, -jnp.inf, lax.max, (1, 3, 3, 1), (1, 2, 2, 1), [(0, 0), (0, 0), (0, 1), (0, 0)]
    )


def _local(index, length):
    """An index into this device's block of a dim, and whether the device owns it."""
    index = jnp.clip(index, 0, length * lax.axis_size("y") - 1) - lax.axis_index("y") * length
    return jnp.clip(index, 0, length - 1), (index >= 0) & (index < length)


def _from_owner(x, owned):
    """Adds up integers, as a sum of floats would lose the sign of a zero and tiny numbers."""
    return lax.psum(jnp.where(owned, x.view(jnp.int32), 0), "y").view(x.dtype)


def read_token(cache, position):
    index, owned = _local(position, cache.shape[1])
    return _from_owner(lax.dynamic_slice_in_dim(cache, index, 1, 1), owned)


def write_token(cache, token, position):
    index, owned = _local(position, cache.shape[1])
    token = jnp.where(owned, token, lax.dynamic_slice_in_dim(cache, index, 1, 1))
    return lax.dynamic_update_slice_in_dim(cache, token, index, 1)


def embed(table, ids):
    index, owned = _local(ids, len(table))
    return _from_owner(table[index], owned[..., None])


def stencil(u):
    rows = jnp.concatenate([shifted(u[-1:], 1, True, "x"), u, shifted(u[:1], -1, True, "x")])
    columns = jnp.concatenate([shifted(u[:, -1:], 1, True), u, shifted(u[:, :1], -1, True)], 1)
    return rows[:-2] + columns[:, :-2] + rows[2:] + columns[:, 2:]


def cumsum(x):
    running = jnp.cumsum(x, 1)
    totals = lax.all_gather(running[:, -1], "y")
    before = jnp.arange(len(totals))[:, None] < lax.axis_index("y")
    return running + jnp.where(before, totals, 0).sum(0)[:, None]


def top_k(x):
    values, indices = lax.top_k(x, 8)
    indices += lax.axis_index("y") * x.shape[1]
    values, indices = lax.all_gather((values, indices), "y", axis=1, tiled=True)
    values, chosen = lax.top_k(values, 8)
    return values, jnp.take_along_axis(indices, chosen, 1)


def on_whole_rows(fn):
    def transposed(x):
        return lax.all_to_all(fn(lax.all_to_all(x, "y", 0, 1, tiled=True)), "y", 1, 0, tiled=True)

    return transposed
