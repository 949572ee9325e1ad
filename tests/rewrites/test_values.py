"""Each rewrite is forced, and gives one device's values and gradients."""

from functools import partial

import jax
import jax.numpy as jnp
import numpy as np
from absl.testing import parameterized
from jax import P, lax

from sharding_rules import mode
from sharding_rules.rewrites import loop_on_shards, ranks, real_fft, shards_first, unflatten
from tests.helpers import DEAR_LINKS, XY, floats, ints
from tests.rewrites.harness import RewriteTest


def with_gradient(fn):
    def both(x):
        y, pull = jax.vjp(fn, x)
        return y, pull(y)

    return both


class ValuesTest(RewriteTest):
    def setUp(self):
        super().setUp()
        self.enter_context(mode("resolve", machine=DEAR_LINKS))

    @parameterized.named_parameters(
        ("result", lambda y: y),
        ("cumsum", lambda y: jnp.cumsum(y, 0).sum(1)),
        ("argmax", lambda y: y[0] * jnp.argmax(jnp.round(y), 0)),
        ("slice", lambda y: y[5:9].sum()),
        ("whole_pages", lambda y: jnp.arange(64.0) @ y[16:80, 1::2]),
        ("weighted", lambda y: jnp.arange(96.0) @ y),
        ("outer", lambda y: ((y @ y.T) * jnp.tri(96)).sum()),
        ("split_again", lambda y: jnp.sin(y).reshape(6, 16, 8)),
        ("remat", jax.checkpoint(lambda y: jnp.arange(96.0) @ jnp.sin(jnp.sin(y)))),
        ("loop", lambda y: lax.scan(lambda c, row: (c / 2 + row, None), y.sum(0), y)[0]),
    )
    def test_a_merged_dim_is_put_back_in_order(self, fn):
        merged = with_gradient(lambda x: fn(jnp.cos(x.reshape(96, 8))))
        self.assertSameWhenTaken(shards_first.REWRITE, merged, [floats(6, 16, 8)], [P(None, XY)])

    @parameterized.named_parameters(
        ("median", lambda x, _: jnp.median(x)),
        ("labels", lambda x, ids: x.reshape(-1, 8)[jnp.arange(768), ids.ravel()].sum()),
        ("counts", lambda x, ids: jnp.zeros(8).at[ids.ravel()].add(x[..., 0].ravel())),
    )
    def test_an_op_that_indexes_needs_no_order(self, fn):
        args = floats(6, 128, 8), ints(8, 6, 128)
        report = self.assertSameWhenTaken(shards_first.REWRITE, fn, args, [P(None, XY)] * 2)
        self.assertEqual(set(report.by_collective), {"all-reduce"})

    def test_two_sharded_dims_are_merged_with_no_traffic(self):
        def fn(x, w):
            return x + jnp.tanh(x.reshape(96, 8) @ w).reshape(6, 16, 8)

        args = floats(6, 16, 8), floats(8, 8)
        report = self.assertSameWhenTaken(shards_first.REWRITE, fn, args, [P(*XY), P()])
        self.assertEqual(report.total_bytes, 0)

    @parameterized.named_parameters(
        ("index", lambda y: y[:, 700]),
        ("strided", lambda y: y[1:, -9::2]),
        ("reversed", lambda y: y[:, ::-1][:, 3]),
        ("reversed_gather", lambda y: y[:, ::-1][:, np.int32([0, 5, 4000])]),
        ("filled", lambda y: jnp.take(y, np.int32([3, 2047, 900, -3000]), 1)),
        ("beyond_the_end", lambda y: lax.dynamic_slice(y, (1, y[0, 9].astype(int) + 5000), (1, 3))),
    )
    def test_ranks_of_an_uneven_dim(self, read):
        x = floats(3, 2048)
        x[1, 5] = np.nan
        x[2, :9] = np.inf

        def fn(x):
            return read(jnp.sort(x[:, 1:] - x[:, :-1]))

        report = self.assertSameWhenTaken(ranks.REWRITE, fn, [x], [P(None, XY)])
        self.assertLess(report.total_bytes, x.nbytes / 2)

    @parameterized.parameters(np.uint32(2**32 - 1), np.int32(-(2**31)), np.int8(100))
    def test_a_rank_is_clamped_in_its_own_dtype(self, rank):
        numbers = lax.GatherDimensionNumbers((), (0,), (0,))

        def fn(x, rank):
            flipped = lax.gather(jnp.sort(x)[::-1], rank[None], numbers, (1,), mode="clip")
            return flipped, lax.dynamic_slice(jnp.sort(-x), (rank,), (1,))

        self.assertSameWhenTaken(ranks.REWRITE, fn, [floats(2048), rank], [P(XY), P()])

    def test_a_constant_rank_in_a_shard_map(self):
        def fn(x):
            rank = lambda rows: jnp.sort(rows)[:, 7]  # noqa: E731
            if jax.sharding.get_abstract_mesh().empty:
                return rank(x)
            return jax.shard_map(rank, in_specs=P("x"), out_specs=P("x"), axis_names={"x"})(x)

        self.assertSameWhenTaken(ranks.REWRITE, fn, [floats(2, 2048)], [P(*XY)])

    def test_a_block_that_a_broadcast_transposes(self):
        def fn(x):
            def step(i, y):
                block = lax.broadcast_in_dim(x[i], (1, 3, 3), (2, 1))
                return lax.dynamic_update_slice(y, block, (i, 0, 0))

            return lax.fori_loop(0, 64, step, x)

        self.assertSameWhenTaken(loop_on_shards.REWRITE, fn, [floats(64, 3, 3)], [P(XY)])

    @parameterized.product(
        join=[jnp.add, jnp.multiply, jnp.maximum, jnp.minimum], reverse=[False, True]
    )
    def test_a_fold(self, join, reverse):
        def fn(xs):
            return lax.scan(lambda c, x: (join(c, x), 2 * x), xs[0] / 2, xs, reverse=reverse)

        xs = floats(64, 3)
        xs[11, 1] = np.nan
        self.assertSameWhenTaken(loop_on_shards.REWRITE, fn, [xs], [P(XY)])

    @parameterized.named_parameters(
        ("rows", lambda x: lax.map(lambda i: jnp.sin(x[i]), jnp.arange(64))),
        ("batches", lambda x: lax.map(lambda i: jnp.sin(x[i]), jnp.arange(64), batch_size=4)),
        ("set", lambda x: lax.fori_loop(0, 64, lambda i, y: y.at[i].set(jnp.sin(x[i])), x)),
        ("add", lambda x: lax.fori_loop(0, 64, lambda i, y: y.at[i].add(jnp.sin(x[i])), x)),
        ("columns", lambda x: lax.map(partial(jnp.take, x.T, axis=1), jnp.arange(64))),
    )
    def test_a_loop_by_index(self, fn):
        self.assertSameWhenTaken(
            loop_on_shards.REWRITE, with_gradient(fn), [floats(64, 3)], [P(XY)]
        )

    def test_rows_with_an_axis_of_size_one_pass_jaxs_own_checks(self):
        def fn(x):
            return lax.map(jnp.sin, x)

        self.context_mesh = jax.make_mesh((8, 1), XY)
        with jax.set_mesh(self.context_mesh), jax.enable_checks(True):
            self.assertSameWhenTaken(loop_on_shards.REWRITE, fn, [floats(64, 1)], [P("x", "y")])

    def test_with_no_mesh_set(self):
        def fn(x, pages):
            def step(i, carry):
                return carry[0] + x[i], jnp.maximum(carry[1], x[i]), carry[2].at[i].set(-x[i])

            looped = lax.fori_loop(0, 64, step, (jnp.zeros(3), jnp.zeros(3), jnp.zeros((64, 3))))
            return looped, jnp.arange(96.0) @ pages.reshape(96), jnp.sort(x, 0)[7]

        self.context_mesh = None
        args = floats(64, 3), floats(6, 16)
        self.assertSameWhenTaken(loop_on_shards.REWRITE, fn, args, [P(XY), P(None, XY)])

    @parameterized.parameters(False, True)
    def test_a_counter_wraps_as_it_did(self, reverse):
        def fn(xs):
            return lax.scan(lambda i, x: (i + 9, x * i), np.int8(100), xs, reverse=reverse)

        self.assertSameWhenTaken(loop_on_shards.REWRITE, fn, [floats(320, 3)], [P(XY)])

    def test_an_inverse_real_fft(self):
        def fn(x):
            return jnp.fft.irfft(lax.complex(x[:2049], x[-2049:]))

        self.assertSameWhenTaken(real_fft.REWRITE, fn, [floats(4096)], [P(XY)])

    @parameterized.named_parameters(
        ("norm", lambda g: jnp.linalg.norm(g.ravel())),
        ("mapped_vdot", lambda g: jax.vmap(jnp.vdot)(g, jnp.sin(g))),
        ("middle_dims", lambda g: jnp.abs(g.reshape(3, 80, 1) - 1).max(1)),
    )
    def test_a_flat_reduction(self, fn):
        report = self.assertSameWhenTaken(
            unflatten.REWRITE, fn, [floats(3, 5, 16)], [P(None, None, XY)]
        )
        self.assertLess(report.total_bytes, 32)
