"""Rewrites are chosen site by site, by their cost, and reports say so."""

import re
from unittest import mock

import jax
import jax.numpy as jnp
from absl.testing import parameterized
from jax import lax

import sharding_rules
from sharding_rules import explain
from sharding_rules.solve import search
from tests.helpers import FAST_LINKS, XY
from tests.rewrites.harness import MESH, like

ROWS = like((8192, 63, 63), XY), like((63, 63))


def mapped(xs, w):
    return lax.map(lambda x: jnp.tanh(x @ w), xs)


def recurrence(hs, w):
    return lax.scan(lambda c, h: (jnp.tanh((c + h) @ w), None), jnp.zeros(hs.shape[1:]), hs)[
        0
    ].sum()


def taken(report):
    return [(each.name, each.ops) for each in report.rewrites if not each.obstacle]


class DriverTest(parameterized.TestCase):
    def setUp(self):
        super().setUp()
        self.enter_context(sharding_rules.mode("resolve", machine="h100"))

    @parameterized.parameters(lambda fn: fn, lambda fn: jax.grad(lambda *xs: fn(*xs).sum(), (0, 1)))
    def test_a_loop_is_not_judged_by_an_unrelated_one(self, transform):
        others = like((64, 4096, 8192), XY), like((8192, 8192), None, XY)
        first, second = transform(mapped), transform(recurrence)
        both = explain(lambda *xs: (first(*xs[:2]), second(*xs[2:])), *ROWS, *others)
        alone = explain(first, *ROWS)
        self.assertEqual(taken(both), taken(alone))
        self.assertLess(alone.total_bytes, 2**16)

    def test_a_form_that_is_slower_but_far_leaner_is_taken(self):
        def step(state, token):
            q, k, v = token
            state = 0.99 * state + jnp.outer(k, v - k @ state)
            return state, q @ state

        with sharding_rules.mode("resolve", machine=FAST_LINKS):
            fn = lambda *tokens: lax.scan(step, jnp.zeros((32, 32)), tokens)[1]  # noqa: E731
            report = explain(fn, *[like((2048, 32), XY)] * 3)
        self.assertEqual(taken(report), [("loop on shards", 1)])

    def test_alike_layers_are_one_trial(self):
        def solves(layers):
            def fn(xs, w):
                for _ in range(layers):
                    xs = jnp.sin(mapped(xs, w))
                return xs

            with mock.patch.object(search, "best", wraps=search.best) as solver:
                self.assertEqual(taken(explain(fn, *ROWS)), [("loop on shards", layers)])
            return solver.call_count

        self.assertEqual(solves(2), solves(24))

    def test_a_report_names_the_rewrite_and_its_line(self):
        report = explain(mapped, *ROWS)
        (rewrite,) = report.rewrites
        self.assertIn("lax.map", rewrite.source.text)
        for shown in (report.to_text(), report.to_html(), str(report.to_dict())):
            self.assertIn("loop on shards", shown)

    def test_a_report_says_what_stood_in_the_way(self):
        def fn(xs, w):
            return lax.map(lambda x: lax.while_loop(jnp.any, lambda y: y @ w, x), xs)

        text = re.sub(r"\s+", " ", explain(fn, *ROWS).to_text())
        self.assertIn("loop on shards was not taken, because its body has a while.", text)

    def test_an_obstacle_that_costs_little_is_not_named(self):
        def fn(x, w):
            product = w @ w
            return jax.value_and_grad(jnp.median)(x), product

        x = like((64,), XY)
        self.assertNotEmpty(explain(fn, x, like((8, 8), XY)).rewrites)
        self.assertEmpty(explain(fn, x, like((2**15, 2**15), XY)).rewrites)

    def test_a_loop_that_vmap_cannot_take_is_left(self):
        def fn(xs):
            product = lambda c, x: (lax.reduce(x, c, lambda a, b: a * b + 0, (0,)), None)  # noqa: E731
            return lax.scan(product, jnp.float32(1), xs)[0]

        self.assertEmpty(taken(explain(fn, like((16, 3), XY))))

    def test_suggest_sees_a_rewrite(self):
        free = [jax.ShapeDtypeStruct(x.shape, x.dtype) for x in ROWS]
        found = sharding_rules.suggest(mapped, *free, mesh=MESH)
        self.assertEqual(found.specs[0], jax.P(XY, None, None))
        self.assertEqual(taken(found.report), [("loop on shards", 1)])

    def test_suggest_ranks_meshes_by_the_time_that_it_shows(self):
        def step(w, x):
            return w - jax.grad(lambda w: jnp.tanh(jnp.tanh(x @ w) @ w.T).sum())(w)

        args = [jax.ShapeDtypeStruct(s, jnp.bfloat16) for s in ((8192, 8192), (16384, 8192))]
        found = sharding_rules.suggest(step, *args, mesh=64, donate_argnums=0)
        seconds = [seconds for seconds, _ in found.compared.values()]
        self.assertEqual(seconds[1:], sorted(seconds[1:]))
        self.assertLessEqual(seconds[0], 1.02 * seconds[1])
        self.assertAlmostEqual(seconds[0] / found.report.seconds, 1)
