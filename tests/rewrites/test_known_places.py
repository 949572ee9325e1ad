"""Reads whose places are known send only the rows that change device."""

import functools

import jax
import jax.numpy as jnp
import numpy as np
import pytest
from absl.testing import parameterized
from jax import P, lax

from sharding_rules import enable, explain, mode
from sharding_rules.analyses import known_values
from sharding_rules.rewrites import band_product, blocks_as_rows, known_rows
from tests.helpers import DEAR_LINKS, XY, collectives, floats, ints
from tests.rewrites.harness import RewriteTest, like, rewritten, view_of
from tests.rewrites.test_values import with_gradient

ZIGZAG = (
    np.arange(64).reshape(16, 4)[[0, 15, 1, 14, 2, 13, 3, 12, 4, 11, 5, 10, 6, 9, 7, 8]].ravel()
)
SHUFFLED = np.random.default_rng(0).permutation(64)


def bounds_of(fn):
    view = view_of(lambda x: (x, fn()), like((8,), "x"))
    with enable():
        return known_values.of(view, view.body.outvars[1])


class KnownValuesTest(parameterized.TestCase):
    @parameterized.named_parameters(
        ("argsort", lambda: jnp.argsort(jnp.arange(12).reshape(3, 4).T.ravel()[::-1])),
        ("floor_division", lambda: (jnp.arange(-9, 9) // 4) % -3),
        ("split", lambda: jnp.split(jnp.clip(jnp.arange(8) * 3, 2, 17), 2)[1]),
        ("no_tie", lambda: jnp.floor((jnp.arange(8) + 0.5) / 2).astype(int)),
    )
    def test_it_agrees_with_jax(self, fn):
        for end in bounds_of(fn):
            np.testing.assert_array_equal(end, fn())

    def test_a_float_that_is_nearly_whole_may_round_either_way(self):
        low, high = bounds_of(lambda: jnp.floor((jnp.arange(3) + 0.5) * 6 / 3).astype(int))
        self.assertEqual((low.tolist(), high.tolist()), ([0, 2, 4], [1, 3, 5]))

    @parameterized.named_parameters(
        ("wraps", lambda: jnp.arange(200, dtype=jnp.uint8) * 2),
        ("by_zero", lambda: lax.div(jnp.arange(4), jnp.arange(4))),
        ("random", lambda: jax.random.permutation(jax.random.key(0), 8)),
    )
    def test_it_is_unknown(self, fn):
        self.assertIsNone(bounds_of(fn))


class KnownPlacesTest(RewriteTest):
    @parameterized.named_parameters(
        ("zigzag", lambda x: x[ZIGZAG]),
        ("shuffled", lambda x: jnp.take(x, SHUFFLED, 0)),
        ("repeated", lambda x: x[ints(64, 16, 3)]),
        ("clipped", lambda x: jnp.take(x, np.arange(-20, 108), 0, mode="clip")),
        ("undone", lambda x: jnp.sin(x[ZIGZAG])[jnp.argsort(jnp.asarray(ZIGZAG))]),
        ("written", lambda x: x.at[SHUFFLED[:32]].set(x[32:], unique_indices=True)),
        ("counted", lambda x: x.at[ints(64, 64)].add(x * x)),
    )
    def test_rows_and_their_gradients_are_one_devices(self, fn):
        with mode("resolve", machine=DEAR_LINKS):
            fn = with_gradient(fn)
            self.assertSameWhenTaken(known_rows.REWRITE, fn, [floats(64, 3)], [P(XY)])

    def test_a_permutation_sends_each_row_once(self):
        x = self.put(floats(64, 1023), XY)
        self.assertEqual(collectives(lambda x: x[ZIGZAG], x), {"collective-permute": x.nbytes // 8})

    @parameterized.named_parameters(
        ("traced", lambda x: x[x[:, 0].astype(int)]),
        ("filled", lambda x: jnp.take(x, np.arange(64) * 2, 0)),
        ("written_twice", lambda x: x.at[np.arange(64) // 2].set(x)),
        ("all_to_one_row", lambda x: x.at[np.arange(64) // 63].add(x)),
    )
    def test_other_indices_are_left(self, fn):
        self.assertIsNone(rewritten(known_rows.REWRITE, fn, like((64, 3), "x")))

    @parameterized.product(
        method=["nearest", "linear", "cubic", "cubic-pytorch", "lanczos3", "lanczos5", "area"],
        form=[(384, True), (96, True), (144, False)],
    )
    @pytest.mark.slow
    def test_a_resize_and_its_gradient_take_halos(self, method, form):
        size, antialias = form
        resize = jax.jit(lambda x: jax.image.resize(x, (size, 3), method, antialias))
        fn = with_gradient(lambda x: resize(x) + jnp.repeat(x[::4], size // 48, 0))
        rewrite = known_rows if method == "nearest" else band_product
        with mode("resolve", machine=DEAR_LINKS):
            report = self.assertSameWhenTaken(rewrite.REWRITE, fn, [floats(192, 3)], [P(XY)])
        self.assertContainsSubset(report.by_collective, {"collective-permute"})

    def test_a_resize_of_real_size_moves_a_row_each_way(self):
        image = self.f32((1, 1024, 1024, 128), None, XY)
        resize = functools.partial(jax.image.resize, shape=(1, 2048, 2048, 128), method="linear")
        with mode("resolve", machine=DEAR_LINKS):
            report = explain(jax.jit(resize, out_shardings=P(None, XY)), image)
        row = 2048 * 128 * 4
        self.assertLessEqual(report.total_bytes, 2 * row)

    def test_a_users_own_band_matrix_spreads_a_nan_as_on_one_device(self):
        band = np.eye(64, dtype=np.float32)
        self.assertIsNone(rewritten(band_product.REWRITE, lambda x: band @ x, like((64, 3), "x")))

    def test_a_loop_over_blocks_moves_the_table_once(self):
        def fn(w, h):
            def add(i, total):
                block = lax.dynamic_slice_in_dim(w, 512 * i, 512, 1)
                return jnp.logaddexp(total, jax.nn.logsumexp(h @ block, 1))

            return lax.fori_loop(0, 16, add, jnp.zeros(len(h)))

        args = self.put(floats(64, 8192) / 9, None, XY), self.put(floats(128, 64))
        report = explain(fn, *args)
        self.assertIn(blocks_as_rows.REWRITE.name, [r.name for r in report.rewrites])
        self.assertEqual(report.by_collective["all-to-all"], args[0].nbytes * 7 // 64)
        with jax.set_mesh(None):
            expected = fn(*map(np.asarray, args))
        np.testing.assert_allclose(jax.jit(fn)(*args), expected, rtol=1e-5)
