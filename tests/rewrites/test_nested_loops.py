"""A sum in a long loop is reduced once in a block of trips."""

import jax
import jax.numpy as jnp
import numpy as np
from absl.testing import parameterized
from jax import lax

import sharding_rules
from sharding_rules import private
from sharding_rules.rewrites import nested_loops
from sharding_rules.rewrites.edit import Edit
from sharding_rules.testing import assert_same_values
from tests.helpers import XY, MeshTest, collectives, floats
from tests.rewrites.harness import like, view_of

RING = 2 * 7 / 8


class FormTest(MeshTest):
    def assertSameWhenNested(self, fn, block, *args):
        args = list(map(self.put, args))
        view = view_of(fn, *args, mesh=self.mesh.abstract_mesh)
        edit = Edit(view)
        nested_loops.in_blocks(view, view.body.eqns[-1], block).build(edit)
        nested = edit.applied()
        assert_same_values(private.core.jaxpr_as_fun(nested)(*args), jax.tree.leaves(fn(*args)))

    @parameterized.product(length=[3, 12, 13, 7], reverse=[False, True])
    def test_a_scan(self, length, reverse):
        def step(carry, x):
            return (jnp.sin(carry[0] + x), carry[1] + carry[0]), 2 * carry[0]

        def fn(state, total, xs):
            return lax.scan(step, (state, total), xs, reverse=reverse)

        self.assertSameWhenNested(fn, 4, floats(2), floats(2, seed=1), floats(length, 2))

    @parameterized.parameters(0, 3, 8, 9)
    def test_a_while_loop(self, trips):
        def fn(left, total):
            return lax.while_loop(
                lambda c: c[0] > 0, lambda c: (c[0] - 1, c[1] + c[0]), (left, total)
            )

        self.assertSameWhenNested(fn, 4, np.float32(trips), np.float32(0.5))

    def test_a_sum_that_the_predicate_reads_is_left(self):
        view = view_of(lambda x: lax.while_loop(lambda c: c < 9, lambda c: c + 1, x), like(()))
        self.assertIn("predicate", nested_loops.in_blocks(view, view.body.eqns[-1], 4).reason)


class TrafficTest(MeshTest):
    @parameterized.parameters((1000, 4), (521, 3), (100, 1))
    def test_the_gradient_of_a_recurrence(self, trips, times):
        def loss(w, xs):
            return lax.scan(lambda h, x: (jnp.tanh(h @ w + x), None), 0 * xs[0], xs)[0].sum()

        args = floats(32, 32) / 8, floats(trips, 256, 32)
        placed = self.put(args[0]), self.put(args[1], None, XY)
        found = collectives(jax.grad(loss), *placed)
        self.assertLessEqual(sum(found.values()), times * RING * args[0].nbytes)
        with jax.set_mesh(None):
            expected = jax.jit(jax.grad(loss))(*args)
        assert_same_values(jax.jit(jax.grad(loss))(*placed), expected)

    def test_a_sum_that_does_not_start_at_zero(self):
        def fn(start, xs):
            return lax.scan(lambda total, x: (total + x.sum(0), None), start, xs)[0]

        found = collectives(fn, self.f32((64,)), self.f32((16, 512, 64), None, XY))
        self.assertEqual(sum(found.values()), RING * 64 * 4)

    def test_a_while_loop_reduces_outside_its_inner_loop(self):
        def fn(x, trips):
            return lax.fori_loop(0, trips, lambda i, t: t + jnp.sin(x + i).sum(0), jnp.zeros(64))

        args = floats(512, 64), np.int32(600)
        placed = self.put(args[0], XY), self.put(args[1])
        text = jax.jit(fn).lower(*placed).compile().as_text()
        (reduction,) = (line for line in text.splitlines() if " all-reduce(" in line)
        self.assertEqual(text.count(" while("), 2)
        self.assertLess(reduction.count("while/body"), 2)
        self.assertEqual(sharding_rules.explain(fn, *placed).total_bytes, RING * 64 * 4)
        with jax.set_mesh(None):
            expected = jax.jit(fn)(*args)
        np.testing.assert_allclose(jax.jit(fn)(*placed), expected, atol=1e-2)
