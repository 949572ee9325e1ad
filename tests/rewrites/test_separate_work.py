"""Separate matrices get owners, and the examples of a mapped loop do not wait for each other."""

import jax
import jax.numpy as jnp
import numpy as np
from absl.testing import parameterized
from jax import P, lax

from sharding_rules import explain
from sharding_rules.rewrites import loops_apart, owners
from sharding_rules.testing import assert_same_values
from tests.helpers import XY, collectives, floats, make_mesh
from tests.rewrites.harness import RewriteTest, like, rewritten


def step(x):
    return 1.5 * x - 0.5 * (x @ x.T) @ x


def unrolled(x):
    return step(step(x / jnp.linalg.norm(x)))


def looped(x):
    return lax.fori_loop(0, 3, lambda _, x: step(x), x / jnp.linalg.norm(x))


def whitened(x):
    values, vectors = jnp.linalg.eigh(x @ x.T + jnp.eye(len(x)))
    return (vectors * values**-0.5) @ vectors.T @ x


class OwnersTest(RewriteTest):
    @parameterized.parameters(unrolled, looped, whitened)
    def test_each_matrix_goes_to_its_owner_and_back(self, chain):
        def fn(*matrices):
            return [x - chain(x) for x in matrices]

        matrices = list(floats(8, 64, 128))
        report = self.assertSameWhenTaken(owners.REWRITE, fn, matrices, [P(XY)] * 8)
        self.assertEqual(report.by_collective["all-to-all"], 2 * matrices[0].nbytes * 7 // 8)
        self.assertLess(report.repeated_share, 0.05)

    def test_the_chains_may_be_interleaved_with_what_reads_and_feeds_them(self):
        def fn(*matrices):
            total = 0.0
            for index, x in enumerate(matrices):
                total += jnp.cos(whitened(x + index) * index).sum()
            return total

        self.assertSameWhenTaken(owners.REWRITE, fn, list(floats(3, 16, 32)), [P(XY)] * 3)

    @parameterized.named_parameters(
        ("one_after_another", lambda a, b: unrolled(unrolled(a) + b)),
        ("other_ops", lambda a, b: (looped(a), lax.fori_loop(0, 3, lambda _, x: -step(x), b))),
        ("one_product_each", lambda a, b: (a @ a.T, b @ b.T)),
    )
    def test_other_chains_are_left(self, fn):
        x = like((16, 16), "x")
        self.assertIsNone(rewritten(owners.REWRITE, fn, x, x))
        self.assertIsNotNone(rewritten(owners.REWRITE, lambda a, b: (looped(a), looped(b)), x, x))

    def test_a_link_that_reads_another_chains_result_is_left_out(self):
        def fn(a, b):
            first, second = step(a), step(b)
            return step(first + jnp.sin(second)), step(second + jnp.cos(first))

        self.assertSameWhenTaken(owners.REWRITE, fn, list(floats(2, 16, 32) / 9), [P(XY)] * 2)


def grown(y):
    return lax.while_loop(lambda s: s[0].sum() < 10, lambda s: (1.5 * s[0] + 0.1, s[1] + 1), (y, 0))


def drawn(seed):
    def draw(state):
        key, own = jax.random.split(state[0])
        return key, jax.random.uniform(own)

    return lax.while_loop(lambda s: s[1] < 0.9, draw, (jax.random.key(seed), 0.0))[1]


class LoopsApartTest(RewriteTest):
    def run_both(self, fn, x, spec):
        """Compares the values, and returns the compiled collectives and any obstacle."""
        with jax.set_mesh(None):
            expected = jax.jit(fn)(x)
        x = jax.device_put(x, spec)
        assert_same_values(jax.jit(fn)(x), expected)
        notes = [each for each in explain(fn, x).rewrites if each.name == loops_apart.NAME]
        return collectives(fn, x), [each.obstacle for each in notes]

    @parameterized.named_parameters(
        ("mapped", jax.vmap(grown), floats(512, 3) ** 2, P(XY)),
        ("mapped_twice", jax.vmap(jax.vmap(grown)), floats(16, 32) ** 2, P(*XY)),
        ("random", jax.vmap(drawn), np.arange(512), P(XY)),
    )
    def test_no_device_waits(self, fn, x, spec):
        if x.dtype != np.float32 and jax.__version_info__ < (0, 11):
            self.skipTest(
                "jax 0.10 draws in a call that states its shardings, and so stays closed."
            )
        self.assertEqual(self.run_both(fn, x, spec), ({}, [None]))

    def test_a_loop_that_only_reduces_over_the_dim_is_no_mapped_one(self):
        def fn(y):
            return lax.while_loop(lambda y: (y < 10).any(), lambda y: y + 1, y)

        sent, notes = self.run_both(fn, np.arange(4096.0, dtype=np.float32) / 256, P(XY))
        self.assertEqual((set(sent), notes), ({"all-reduce"}, []))

    def test_a_loop_with_a_collective_waits(self):
        sent, notes = self.run_both(jax.vmap(grown), floats(2, 4096) ** 2 / [[999], [9e5]], P(*XY))
        self.assertIn("all-reduce", sent)
        self.assertNotIn(None, notes)

    def test_a_loop_beside_an_auto_axis_waits(self):
        with jax.set_mesh(make_mesh(auto="y")):
            sent, notes = self.run_both(jax.vmap(grown), floats(512, 3) ** 2, P("x"))
        self.assertEqual((set(sent), notes), ({"all-reduce"}, []))
