"""Ops for which the plugin traces something again, or adds a `vmap`, a loop or a `shard_map`."""

import jax
import jax.numpy as jnp
import numpy as np
from jax import lax
from jax.experimental import pallas as pl

from sharding_rules import Factor, Kernel, Kind, Rule, shardable
from tests.fuzz import ops
from tests.fuzz.ops import bound


def as_matrix(x, rows, columns):
    return jnp.resize(x, (rows, columns))


def on_all_axes(x, dim=0):
    """`x` with every Explicit axis that is left on one dim, whose size is a multiple of 24."""
    axes = jax.sharding.get_abstract_mesh().explicit_axes
    return jax.reshard(x, jax.P(*[None] * dim, axes)) if axes else x


def product(x, w):
    return shardable("m k, k n -> m n")(jnp.matmul)(x.reshape(len(x), -1), w)


def scaled(x, w):
    return shardable("m n, n -> m")(lambda x, w: (x * w[None]).sum(1))(x.reshape(len(x), -1), w)


def elementwise(x, w):
    return shardable("... -> ...")(lambda x: x * x)(x)


def with_own_derivative(x, w):
    for strength in (2, -1):

        @shardable("... -> ...")
        def reversed_gradient(x):
            factor, identity = strength, jax.custom_vjp(lambda x: x)  # noqa: B023
            identity.defvjp(lambda x: (x, None), lambda _, g: (factor * g,))
            return identity(x)

        x = reversed_gradient(x) + x
    return x


ROWS, COLUMNS = Factor(Kind.KERNEL, kernel=Kernel("halo", rows=lambda _: [1])), Factor()


def with_halo(x, w):
    def local(shards, block, w):
        return shards.bind(shards.halo(ROWS, block, 0, 1, 0), w)[1:]

    def differences(x, w):
        return (x - jnp.pad(x[:-1], ((1, 0), (0, 0)))) * w[None]

    rule = Rule([[ROWS, COLUMNS], [COLUMNS]], [[ROWS, COLUMNS]], local)
    return shardable(rule)(differences)(x.reshape(len(x), -1), w)


def users_function(d, shape):
    width = int(np.prod(shape[1:]))
    return d.one(
        bound(product, (width, d.one(4, 3))),
        bound(d.one(scaled, elementwise, with_own_derivative, with_halo), (width,)),
    )


def experts(d, shape):
    def routed(x, w):
        """The data choose the experts, so replicas route differently."""
        rows = as_matrix(x, 192, 8)
        shifts = jnp.abs(x.ravel()[:2]).astype(np.int32) % 4
        ids = jnp.clip(np.arange(192) // 8 + shifts[0] * shifts[1] - 2, 0, 23)
        sizes = (ids[:, None] == np.arange(24)[None]).sum(0, np.int32)
        return lax.ragged_dot(on_all_axes(rows), on_all_axes(w), sizes)

    return bound(routed, (24, 8, 32))


def accumulating(d, shape):
    def loop(x, trips, is_counted, starts_at_zero):
        def step(i, total):
            return total + (x * (i % 3).astype(x.dtype)).sum(0)

        start = x[0] - x[0] * starts_at_zero
        return lax.fori_loop(0, trips if is_counted else trips + (x.max() > 2), step, start)

    flags = {name: d.one(True, False) for name in ("is_counted", "starts_at_zero")}
    return bound(loop, trips=d.one(5, 300, 521), **flags)


def reaching(d, shape):
    def window(x, size):
        q = on_all_axes(as_matrix(x, 48, 4)).reshape(1, 48, 2, 2) / 4
        return jax.nn.dot_product_attention(q, q, q, local_window_size=size)

    def spectrum(x):
        return jnp.fft.fft2(on_all_axes(as_matrix(x, 24, 16)))

    def batches(x):
        return lax.map(lambda row: row - row.max(), on_all_axes(as_matrix(x, 48, 2)), batch_size=24)

    def kernel(x):
        def doubled(x_ref, out_ref):
            out_ref[...] = x_ref[...] + x_ref[...]

        x, rows = on_all_axes(as_matrix(x, 48, 4)), pl.BlockSpec((2, 4), lambda i: (i, 0))
        like = jax.ShapeDtypeStruct(x.shape, x.dtype, manual_axis_type=jax.typeof(x).mat)
        call = pl.pallas_call(
            doubled, like, grid=(24,), in_specs=[rows], out_specs=rows, interpret=True
        )
        return call(x)

    return d.one(
        bound(window, size=d.one(1, (3, 0)), rounds=True),
        bound(spectrum, rounds=True),
        bound(batches),
        bound(kernel),
    )


def op(d, shape):
    own = users_function, users_function, experts, accumulating, reaching, ops.along, ops.matrices
    return d.one(*own, *[ops.op] * 5)(d, shape)
