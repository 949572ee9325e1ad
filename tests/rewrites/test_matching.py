"""A program in, a program out. Nothing here is scheduled or compiled."""

import jax
import jax.numpy as jnp
import numpy as np
from absl.testing import parameterized
from jax import lax

from sharding_rules.rewrites import (
    constant_blocks,
    fft_by_dims,
    loop_on_shards,
    ramp_indices,
    ranks,
    real_fft,
    shards_first,
    uneven_split,
    unflatten,
)
from sharding_rules.rewrites.rewrite import Rewrite, Site
from tests.helpers import XY
from tests.rewrites.harness import like, obstacles, rewritten

ROWS = like((64, 3), XY)
VECTOR = like((4096,), XY)
PAGES = like((6, 16, 4), None, XY)


class UntriedTest(parameterized.TestCase):
    def test_an_fft_is_one_for_each_dim(self):
        found = rewritten(fft_by_dims.REWRITE, jnp.fft.rfftn, like((8, 8, 8), XY))
        self.assertEqual(found["fft"], 3)
        self.assertIsNone(rewritten(fft_by_dims.REWRITE, jnp.fft.fft, VECTOR))

    def test_only_an_uneven_split_is_slices(self):
        found = rewritten(uneven_split.REWRITE, lambda x: jnp.split(x, [3, 9]), ROWS)
        self.assertEqual((found["split"], found["slice"]), (0, 3))
        self.assertIsNone(rewritten(uneven_split.REWRITE, lambda x: jnp.split(x, 2), ROWS))

    @parameterized.named_parameters(
        ("arange", lambda: jnp.arange(64), True),
        ("computed", lambda: jnp.arange(1, 65) - 1, True),
        ("shifted", lambda: jnp.arange(64) - 1, False),
        ("shorter", lambda: jnp.arange(32), False),
    )
    def test_an_index_that_is_a_batch_dim(self, rows, is_batch):
        found = rewritten(ramp_indices.REWRITE, lambda x: x[rows(), rows() % 3], ROWS)
        self.assertEqual(bool(found), is_batch)

    @parameterized.named_parameters(
        ("large", lambda x: x.at[1:-1].add(x[2:]), True),
        ("dynamic", lambda x: lax.dynamic_update_slice(x, x[2:], (jnp.int32(3) - 2, 0)), True),
        ("small", lambda x: x.at[1:3].add(x[:2]), False),
        ("clamped", lambda x: lax.dynamic_update_slice(x, x[2:], (3, 0)), False),
        ("applied", lambda x: x.at[1:-1].apply(jnp.sin), False),
    )
    def test_a_write_that_is_a_pad(self, fn, is_pad):
        found = rewritten(constant_blocks.REWRITE, fn, ROWS)
        self.assertEqual(bool(found and found["pad"]), is_pad)

    @parameterized.named_parameters(
        ("vdot", lambda g: jnp.vdot(g, g), True),
        ("mapped", jax.vmap(lambda g: jnp.vdot(g, g)), True),
        ("norm", lambda g: jnp.linalg.norm(g.ravel()), True),
        ("masked", lambda g: jnp.where(g.ravel() > 0, g.ravel(), 0).max(), True),
        ("weighted", lambda g: (g.ravel() * jnp.arange(g.size)).sum(), False),
        ("other_parts", lambda g: jnp.vdot(g, g.T), False),
        ("also_returned", lambda g: (y := jnp.exp(g.ravel()), y.sum()), False),
    )
    def test_a_reduction_that_needs_no_flat_array(self, fn, is_taken):
        self.assertEqual(bool(rewritten(unflatten.REWRITE, fn, PAGES)), is_taken)


class EditTest(parameterized.TestCase):
    @parameterized.parameters(lambda x: x[1:], lambda x: x.astype(int))
    def test_a_result_of_another_type_is_an_error(self, wrong):
        def match(view, eqn):
            return Site(lambda edit: edit.replace(eqn, wrong))

        with self.assertRaisesRegex(TypeError, "rewrite of sin gives .* shape and dtype"):
            rewritten(Rewrite("wrong", [lax.sin_p], match), jnp.sin, ROWS)


class TriedTest(parameterized.TestCase):
    @parameterized.named_parameters(
        ("median", jnp.median),
        ("index", lambda x: jnp.sort(x)[7]),
        ("from_the_top", lambda x: jnp.sort(x, descending=True)[:5]),
        ("traced_index", lambda x: jnp.sort(x)[x[0].astype(int)]),
        ("under_grad", jax.grad(lambda x: (x / lax.stop_gradient(jnp.median(x))).sum())),
    )
    def test_no_sort_is_left_for(self, fn):
        self.assertEqual(rewritten(ranks.REWRITE, fn, VECTOR)["sort"], 0)

    @parameterized.named_parameters(
        ("one_element", lambda x: jnp.median(x[:, None], 1)),
        ("many_ranks", lambda x: jnp.sort(x)[:17]),
        ("also_returned", lambda x: (y := jnp.sort(x), y[0])),
        ("also_added", lambda x: (y := jnp.sort(x))[0] + y),
    )
    def test_a_sort_stays_for(self, fn):
        self.assertIsNone(rewritten(ranks.REWRITE, fn, VECTOR))

    def test_an_inverse_real_fft_needs_no_forward_one_before_it(self):
        spectrum = like((2049,), dtype=np.complex64)
        self.assertEqual(rewritten(real_fft.REWRITE, jnp.fft.irfft, spectrum)["pad"], 1)
        self.assertIsNone(rewritten(real_fft.REWRITE, jnp.fft.rfft, like((8, 4096), None, XY)))

    def test_only_a_merge_under_another_dim_is_reordered(self):
        self.assertTrue(rewritten(shards_first.REWRITE, lambda x: x.reshape(96, 4), PAGES))
        self.assertIsNone(rewritten(shards_first.REWRITE, lambda x: x.reshape(6, 64), PAGES))

    @parameterized.named_parameters(
        ("sum", lambda c, x: c + x.sum(), 1),
        ("maximum", lambda c, x: jnp.maximum(c, x.sum()), 1),
        ("recurrence", lambda c, x: c / 2 + x.sum(), 3),
    )
    def test_the_shards_take_turns_unless_the_carry_is_a_fold(self, step, loops):
        def fn(xs):
            return lax.scan(lambda c, x: (step(c, x), None), 0.0, xs)[0]

        self.assertEqual(rewritten(loop_on_shards.REWRITE, fn, ROWS)["scan"], loops)

    def test_a_long_chain_of_loops_is_followed_once(self):
        def cell(c, row):
            return c + row[0], (c * row[1], -c)

        def fn(x):
            rows = x, -x
            for _ in range(400):
                rows = lax.scan(cell, x[0], rows)[1]
            return rows

        self.assertIsNone(rewritten(loop_on_shards.REWRITE, fn, like((4, 8), None, XY)))

    @parameterized.named_parameters(
        ("own_row", lambda x, i, out: out.at[i].set(x[i]), True),
        ("in_place", lambda x, i, out: out.at[i].set(2 * out[i]), True),
        ("earlier_row", lambda x, i, out: out.at[i].set(x[i] + out[i - 1]), False),
        ("all_rows", lambda x, i, out: out.at[i].set(x[i] + out.sum()), False),
    )
    def test_a_written_carry_becomes_stacked_rows(self, step, is_stacked):
        def fn(x):
            return lax.fori_loop(0, 64, lambda i, out: step(x, i, out), x)

        found = rewritten(loop_on_shards.REWRITE, fn, ROWS)
        self.assertEqual(bool(found and not found["scatter"]), is_stacked)

    @parameterized.named_parameters(
        (
            "effect", loop_on_shards, "side effect", ROWS,
            lambda xs: lax.map(lambda x: jax.debug.print("{}", x) or -x, xs),
        ),
        (
            "inner_while", loop_on_shards, "has a while", ROWS,
            lambda xs: lax.map(lambda x: lax.while_loop(jnp.any, jnp.zeros_like, x), xs),
        ),
        ("derivative", ranks, "derivative", VECTOR, jax.value_and_grad(jnp.median)),
        ("length", real_fft, "square of 8 shards", like((72,), XY), jnp.fft.rfft),
    )  # fmt: skip
    def test_an_obstacle(self, module, reason, x, fn):
        self.assertRegex(" ".join(obstacles(module.REWRITE, fn, x)), reason)
