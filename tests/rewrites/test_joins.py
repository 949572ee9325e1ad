"""Sharded arrays are joined, worked on and parted, and each device joins its own shards."""

import jax
import jax.numpy as jnp
import numpy as np
import pytest
from absl.testing import parameterized
from jax import P, lax
from jax.flatten_util import ravel_pytree

from sharding_rules import explain, mode
from sharding_rules.analyses.order import Order, Piece
from sharding_rules.rewrites import own_joins, shards_first
from tests.helpers import DEAR_LINKS, XY, floats
from tests.rewrites.harness import RewriteTest, like, rewritten

ROWS = P(XY)
W = floats(3, 8, 8) / 3


def plain(*sizes):
    return Order(tuple(map(Piece.plain, sizes)), 4)


class OrderTest(parameterized.TestCase):
    @parameterized.named_parameters(
        ("equal", plain(4, 4), [0, 4, 1, 5, 2, 6, 3, 7]),
        ("unequal", plain(4, 8), [0, 4, 5, 1, 6, 7, 2, 8, 9, 3, 10, 11]),
        ("odd_piece_last", plain(3, 4), [3, 0, 4, 1, 5, 2, 6]),
        ("padding_would_leave_a_hole", plain(1, 4, 8), range(13)),
    )
    def test_each_shard_has_a_part_of_each_piece(self, order, expected):
        places = jnp.arange(order.bounds[-1])
        stored = order.stored(places, 0)
        np.testing.assert_array_equal(order.restored(stored, 0), places)
        np.testing.assert_array_equal(stored, list(expected))
        if order.has_sorted_shards:
            np.testing.assert_array_equal(order.places(places), expected)

    def test_keys_that_the_shards_do_not_divide(self):
        keys = jax.random.split(jax.random.key(0), 7)
        stored = plain(3, 4).stored(keys, 0)
        self.assertTrue((stored == keys[np.array([3, 0, 4, 1, 5, 2, 6])]).all())


def layers(x, drops=False, wrap=lambda f: f):
    def layer(x, row):
        w, key = row
        y = jnp.tanh(x @ w)
        return x + (jnp.where(jax.random.bernoulli(key, 0.8, x.shape), y, 0) if drops else y), None

    return lax.scan(wrap(layer), x, (W, jax.random.split(jax.random.key(0), 3)))[0]


def attended(x):
    return jax.nn.softmax(jnp.where(jnp.tri(len(x), dtype=bool), x @ x.T, -1e9)) @ x


def until_small(x):
    return lax.while_loop(lambda y: (y * y).sum() > 9, lambda y: y / 2, x)


class JoinsTest(RewriteTest):
    @parameterized.named_parameters(
        ("scan", layers),
        ("dropout", lambda x: layers(x, drops=True)),
        ("recomputed_dropout", lambda x: layers(x, True, jax.checkpoint)),
        ("positions", lambda x: x * jnp.sin(jnp.arange(len(x)))[:, None]),
        ("sorted_rows", lambda x: jnp.cumsum(jnp.sort(x, 1), 1)),
        ("barrier", lambda x: lax.optimization_barrier(jnp.sin(x))),
    )
    def test_a_doubled_batch_and_its_gradient_move_nothing(self, model):
        def fn(a, b):
            def scores(a, b):
                y = model(jnp.concatenate([a, b]))
                return y[:32] * jnp.split(y, 2)[1]

            y, pull = jax.vjp(scores, a, b)
            return y, pull(y)

        args = floats(32, 8), floats(32, 8, seed=1)
        with mode("resolve", machine=DEAR_LINKS):
            report = self.assertSameWhenTaken(own_joins.REWRITE, fn, args, [ROWS] * 2)
        self.assertEqual(report.total_bytes, 0)

    @parameterized.product(
        sizes=[(16, 40), (15, 40), (1, 72, 80)],
        model=[
            attended,
            until_small,
            lambda x: lax.cond(x[0, 0] > 0, jnp.sin, jnp.cumsum, x[:, 0]),
        ],
    )
    @pytest.mark.slow
    def test_the_values_are_one_devices(self, sizes, model):
        def fn(*pieces):
            y = model(jnp.concatenate(pieces))
            return y[sizes[0] :], y[3:20], y

        specs = [P() if size % 8 else ROWS for size in sizes]
        self.assertSameWhenTaken(own_joins.REWRITE, fn, [floats(n, 8) for n in sizes], specs)

    @parameterized.named_parameters(
        ("concatenate", lambda x: jnp.concatenate([x, x])),
        ("tile", lambda x: jnp.tile(x, (2, 1))),
        ("stack", lambda x: jnp.stack([x, x]).reshape(-1, 512)),
    )
    def test_any_spelling_of_guidance_is_taken_unforced(self, doubled):
        def fn(x):
            y = jnp.tanh(doubled(x) + jnp.repeat(jnp.arange(2.0), 64)[:, None])
            return y[64:] - y[:64]

        self.assertEqual(explain(fn, self.f32((64, 512), XY)).total_bytes, 0)

    def test_a_raveled_tree_stays_where_it_is(self):
        def clipped(*tree):
            flat, unravel = ravel_pytree(tree)
            return unravel(flat / jnp.linalg.norm(flat))

        args = floats(32, 64), floats(64, 32), floats(64), floats(3)
        specs = P(None, XY), ROWS, P(), P()
        self.assertSameWhenTaken(own_joins.REWRITE, clipped, args, specs)
        jitted = jax.jit(clipped, out_shardings=specs)
        self.assertLess(explain(jitted, *map(jax.device_put, args, specs)).total_bytes, 400)

    @parameterized.product(
        search=[lambda x: lax.top_k(x, 5), lambda x: lax.top_k(x, 40), jnp.argmax, jnp.argmin],
        is_join=[False, True],
        has_nan=[False, True],
    )
    def test_ties_break_by_the_true_index(self, search, is_join, has_nan):
        x = floats(4, 64).round().clip(-1, 1)
        x[[2, 1], [3, 50]] = np.nan if has_nan else 1

        def fn(x):
            return search(jnp.concatenate([x[0, :], x[1:].max(0), x[2]]) if is_join else x.ravel())

        rewrite = own_joins if is_join else shards_first
        self.assertSameWhenTaken(rewrite.REWRITE, fn, [x], [P(None, XY)])

    def test_a_join_that_needs_no_other_order_is_not_tried(self):
        def fn(x):
            return jnp.sin(jnp.concatenate([x, x], 1))

        self.assertIsNone(rewritten(own_joins.REWRITE, fn, like((8, 8), "x")))
        self.assertIsNotNone(rewritten(own_joins.REWRITE, fn, like((8, 8), None, "x")))
