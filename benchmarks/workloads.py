"""Single ops at real sizes on a (2, 4) mesh, with the traffic that each needs.

`needed` counts float32 elements received by one device. Where a dim of the result no longer
divides by its axis, it includes moving that axis.
"""

from collections.abc import Callable
from functools import partial
from typing import NamedTuple

import jax
import jax.numpy as jnp
import numpy as np
from jax import P, lax

from benchmarks import by_hand

XY = ("x", "y")


class Array(NamedTuple):
    shape: tuple[int, ...]
    spec: P = P()
    dtype: type = np.float32

    def abstract(self, mesh):
        return jax.ShapeDtypeStruct(
            self.shape, self.dtype, sharding=jax.NamedSharding(mesh, self.spec)
        )


class Workload(NamedTuple):
    """`by_hand` is a program for one device's blocks, and its results' spec."""

    fn: Callable
    args: tuple[Array, ...]
    needed: float
    by_hand: tuple[Callable, P] | None = None


def conv(stride=1, padding="SAME", **params):
    numbers = ("NHWC", "HWIO", "NHWC")
    return partial(
        lax.conv_general_dilated,
        window_strides=(stride,) * 2,
        padding=padding,
        dimension_numbers=numbers,
        **params,
    )


def pool(size, padding="SAME", monoid=(-np.inf, lax.max)):
    return lambda x: lax.reduce_window(x, *monoid, (1, size, size, 1), (1, 2, 2, 1), padding)


def grad(fn, *argnums):
    return jax.grad(lambda *xs: jnp.sin(fn(*xs)).sum(), argnums or 0)


def read(count):
    return partial(lax.dynamic_slice_in_dim, slice_size=count, axis=1)


def padded_stencil(u):
    u = jnp.pad(u, 1)
    return u[2:, 1:-1] + u[:-2, 1:-1] + u[1:-1, 2:] + u[1:-1, :-2]


def workloads(scale=1):
    """The workloads by name. `scale` lengthens the dim of images, caches and grids on y."""
    both, features = P("x", "y"), P(None, None, None, "y")
    image, row = Array((8, 256 * scale, 256, 32), both), 4 * 256 * 32
    batch, shard = image._replace(spec=P(XY)), row * 64 * scale
    kernel, weights = Array((3, 3, 32, 32)), 3 * 3 * 32 * 32
    cache, token, start = Array((8, 4096 * scale, 512), both), 4 * 512, Array((), dtype=np.int32)
    grid, tile, edges = (
        Array((2048, 2048 * scale), both),
        1024 * 512 * scale,
        2 * (1024 + 512 * scale),
    )
    matrices, write = Array((512, 64, 64), P(XY)), partial(lax.dynamic_update_slice_in_dim, axis=1)
    w = Workload
    return {
        "conv 3x3": w(conv(), (image, kernel), 2 * row, (by_hand.conv, both)),
        "conv 3x3 grad": w(grad(conv(), 0, 1), (image, kernel), 4 * row + 1.75 * weights),
        "conv stride 2": w(conv(2), (image, kernel), row),
        "conv stride 2 grad": w(grad(conv(2), 0, 1), (image, kernel), 2 * row + 1.75 * weights),
        "conv valid": w(conv(padding="VALID"), (image, kernel), 0.75 * shard),
        "conv transposed": w(conv(padding=[(2, 1)] * 2, lhs_dilation=(2, 2)), (image, kernel), row),
        "conv depthwise": w(
            conv(feature_group_count=32),
            (image._replace(spec=P("x", None, None, "y")), Array((3, 3, 1, 32), features)),
            0,
        ),
        "conv grouped": w(conv(feature_group_count=2), (batch, Array((3, 3, 16, 32))), 0),
        "conv fsdp": w(conv(), (batch, kernel._replace(spec=features)), 0.75 * weights),
        "conv by features": w(
            conv(), (image._replace(spec=P("x")), kernel._replace(spec=features)), 0
        ),
        "patch embedding": w(
            lambda x, k: conv(4, "VALID")(x, k).reshape(4096, 64, 384),
            (Array((4096, 32, 32, 3), both), Array((4, 4, 3, 384))),
            0,
        ),
        "max pool 3/2": w(pool(3), (image,), row, (by_hand.max_pool, both)),
        "max pool 2/2 grad": w(grad(pool(2)), (image,), 0),
        "max pool 3/2 grad": w(grad(pool(3)), (image,), 2 * row),
        "max pool grad, mapped": w(jax.vmap(grad(lambda x: pool(3)(x[None]))), (image,), 2 * row),
        "sum pool 3/2 grad": w(grad(pool(3, monoid=(0.0, lax.add))), (image,), 1.5 * row),
        "reshape two merges": w(
            lambda x: x.reshape(-1, 8192), (image._replace(spec=P("x", None, "y")),), 0
        ),
        "reshape minor merge": w(lambda x: x.reshape(-1, 256, 32), (image,), 0.75 * shard),
        "select": w(
            lax.select, (Array(grid.shape, dtype=bool), grid, grid._replace(spec=P("x"))), 0
        ),
        "dropout": w(
            lambda x: x * jax.random.bernoulli(jax.random.key(0), 0.5, x.shape), (grid,), 0
        ),
        "read a token": w(read(1), (cache, start), 1.5 * token, (by_hand.read_token, P("x"))),
        "read 16 tokens": w(read(16), (cache, start), 0.75 * 16 * token),
        "read 16 tokens grad": w(grad(read(16)), (cache, start), 1.5 * 16 * token),
        "write a token": w(
            write, (cache, Array((8, 1, 512), P("x")), start), 0, (by_hand.write_token, both)
        ),
        "write 16 tokens": w(write, (cache, Array((8, 16, 512), both), start), 0.75 * 16 * token),
        "write a token per row": w(
            jax.vmap(lambda rows, new, at: lax.dynamic_update_slice(rows, new, (at, 0))),
            (cache, Array((8, 1, 512), P("x")), Array((8,), P("x"), np.int32)),
            0,
        ),
        "embedding": w(
            lambda table, ids: table[ids],
            (Array((32768, 512), P("y")), Array((8, 128), P("x"), np.int32)),
            1.5 * 4 * 128 * 512,
            (by_hand.embed, P("x")),
        ),
        "stencil by roll": w(
            lambda u: sum(jnp.roll(u, s, a) for s in (1, -1) for a in (0, 1)),
            (grid,),
            edges,
            (by_hand.stencil, both),
        ),
        "stencil by pad": w(padded_stencil, (grid,), edges),
        "cumsum": w(partial(jnp.cumsum, axis=1), (grid,), 3 * 1024, (by_hand.cumsum, both)),
        "top_k": w(partial(lax.top_k, k=8), (grid,), 2 * 3 * 1024 * 8, (by_hand.top_k, P("x"))),
        "sort": w(jnp.sort, (grid,), 2 * 0.75 * tile, (by_hand.on_whole_rows(jnp.sort), both)),
        "fft by batch": w(jnp.fft.fft, (grid._replace(spec=P(XY)),), 0),
        "fft": w(jnp.fft.fft, (grid,), 3 * 0.75 * tile, (by_hand.on_whole_rows(jnp.fft.fft), both)),
        "cholesky by batch": w(jnp.linalg.cholesky, (matrices,), 0),
        "solve by batch": w(jnp.linalg.solve, (matrices, Array((512, 64, 1), P(XY))), 0),
    }
