"""Repeated layers are solved once, and the calls of one body are also read and lowered once."""

from unittest import mock

import jax
import jax.numpy as jnp
import numpy as np
import pytest
from absl.testing import parameterized
from jax import P, lax

from sharding_rules import explain, pipeline
from sharding_rules.frontend import sharing
from sharding_rules.solve import problem
from sharding_rules.testing import assert_same_values
from tests.fuzz import schedules
from tests.helpers import MeshTest, floats


def layer(x, w):
    h = jnp.tanh(x @ w[0])
    return x + jnp.sort(h) @ w[1] / 8 - x.mean(0)


def stack(block):
    def loss(weights, x):
        for w in weights:
            x = block(x, w)
        return (x**2).mean()

    return jax.value_and_grad(loss)


BLOCKS = [
    ("unrolled", layer),
    ("jit", jax.jit(layer)),
    ("remat", jax.checkpoint(layer)),
    (
        "in_a_scan",
        lambda x, w: lax.scan(lambda x, _: (JITTED(JITTED(x, w), w), None), x, None, 2)[0],
    ),
]
JITTED = jax.jit(layer)


class RepeatsTest(MeshTest):
    def arguments(self, depth):
        weights = [[floats(16, 16, seed=2 * n + k) / 16 for k in range(2)] for n in range(depth)]
        return weights, floats(32, 16)

    def placed(self, weights, x):
        return [[self.put(a, "x", "y"), self.put(b, "y", "x")] for a, b in weights], self.put(
            x, "x"
        )

    def as_if_large(self):
        jax.clear_caches()
        self.enter_context(mock.patch.multiple(sharing, LARGE=0, SMALLEST=8))
        self.enter_context(mock.patch.object(problem, "LARGE", 0))

    def graph(self, fn, *args):
        return pipeline.scheduled(jax.make_jaxpr(fn)(*args)).schedule.graph

    @parameterized.named_parameters(BLOCKS)
    @pytest.mark.slow
    def test_values_and_gradients(self, block):
        args = self.arguments(5)
        with jax.set_mesh(None):
            expected = jax.jit(stack(block))(*args)
        self.as_if_large()
        assert_same_values(jax.jit(stack(block))(*self.placed(*args)), expected)
        for seed in (1, 3):
            with schedules.at_random(seed):
                assert_same_values(jax.jit(stack(block))(*self.placed(*args)), expected)

    @parameterized.named_parameters(BLOCKS[:3])
    @pytest.mark.slow
    def test_the_report_is_much_the_same(self, block):
        args = self.placed(*self.arguments(8))
        apart = explain(stack(block), *args)
        self.as_if_large()
        tied = explain(stack(block), *args)
        for figure in ("seconds", "flops", "peak_bytes"):
            self.assertBetween(getattr(tied, figure) / getattr(apart, figure), 0.8, 1.25, figure)

    @parameterized.named_parameters(BLOCKS[:3])
    def test_the_solver_has_no_more_variables_for_more_layers(self, block):
        self.as_if_large()
        graphs = (self.graph(stack(block), *self.placed(*self.arguments(n))) for n in (12, 24))
        few, many = (len(problem.Problem(graph).options) for graph in graphs)
        # The program's arguments stay apart, but there is nothing to choose for them.
        self.assertLessEqual(many, few + 2 * 12)

    def test_nested_calls_are_not_read_once_for_each_path(self):
        fn = lambda x: jnp.sort(x) + 1  # noqa: E731
        for _ in range(13):
            fn = jax.jit(lambda x, inner=fn: inner(inner(x)))
        x = self.put(np.zeros((8, 8), np.float32), "x", "y")
        self.assertLess(len(self.graph(fn, x).ops), 200)
        self.assertLess(len(jax.jit(fn).lower(x).as_text()), 50_000)
        self.assertBetween(explain(fn, x).flops / 2**13, 16, 64 * 2)

    def test_a_shared_body_is_told_nothing_of_one_calls_arguments(self):
        """The first call's array is zero, and its index is a constant that the second lacks."""

        @jax.jit
        def add_rows(total, x, start):
            for _ in range(4):
                total = total + lax.dynamic_slice_in_dim(x, start, 8).sum(0)
            return total

        def fn(x):
            return add_rows(add_rows(jnp.zeros(16), x, np.int32(0)), x, np.int32(24))

        x = floats(32, 16)
        self.as_if_large()
        for seed in (1, 3, 5):
            with schedules.at_random(seed):
                actual = jax.jit(lambda x: fn(x))(jax.device_put(x, P("y", "x")))
            assert_same_values(actual, 4 * (x[:8].sum(0) + x[24:].sum(0)))
