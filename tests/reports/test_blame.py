"""A report names the layer, the caller of a helper, and the line that makes a saved value."""

import jax
import jax.numpy as jnp
from jax import P, lax

from sharding_rules import explain, mode
from tests.helpers import XY, MeshTest


def dense(x, w):
    return x @ w


def block(x, up, down):
    with jax.named_scope("up"):
        hidden = dense(x, up)
    with jax.named_scope("down"):
        return dense(jnp.tanh(hidden), down)


def model(x, layers):
    for index, weights in enumerate(layers):
        with jax.named_scope(f"layer_{index}"):
            x = block(x, *weights)
    return x


class BlameTest(MeshTest):
    def setUp(self):
        super().setUp()
        self.enter_context(mode("resolve", schedule=False))
        self.x = self.f32((4096, 64), XY)
        self.layers = [(self.f32((64, 256), XY), self.f32((256, 64), XY))] * 3

    def test_the_scopes_of_repeated_layers_fold_and_add_up_to_the_whole(self):
        report = explain(jax.grad(lambda w, x: model(x, w).sum()), self.layers, self.x)
        names = {scope.name for scope in report.by_scope}
        self.assertEqual(names, {"layer_*/up", "layer_*/down", "(no scope)"})
        self.assertEqual(sum(scope.bytes for scope in report.by_scope), report.total_bytes)
        self.assertAlmostEqual(sum(scope.seconds for scope in report.by_scope), report.seconds)
        self.assertEqual(max(report.by_scope, key=lambda scope: scope.memory).name, "layer_*/down")
        self.assertIn("layer_*/up", report.to_text(100))
        self.assertIn("layer_*/up", report.to_html())

    def test_a_program_with_no_scope_has_no_such_table(self):
        self.assertEmpty(explain(dense, self.x, self.layers[0][0]).by_scope)

    def test_a_helper_is_told_apart_by_its_callers(self):
        report = explain(model, self.x, self.layers)
        self.assertLen(report.by_line, 1)
        self.assertEqual(list(report.by_caller.values()), [report.total_bytes // 2] * 2)
        callers = {row.caller.text for row in report.rows}
        self.assertEqual(callers, {"hidden = dense(x, up)", "return dense(jnp.tanh(hidden), down)"})

    def test_a_helper_with_one_caller_is_not(self):
        (row,) = explain(lambda x, w: dense(x, w), self.x, self.layers[0][0]).rows
        self.assertIsNone(row.caller)

    def test_a_saved_value_is_blamed_on_the_line_that_makes_it(self):
        def layer(x, w):
            return jnp.exp(x @ w), None

        def loss(w, x):
            return lax.scan(layer, x, w)[0].sum()

        text = explain(jax.grad(loss), self.f32((32, 64, 64)), self.x).to_text(200)
        line = layer.__code__.co_firstlineno + 1
        self.assertRegex(text, rf"f32\[32,4096@\(x,y\),64\].* exp at test_blame.py:{line}")

    def test_a_gathered_result_shows_two_types(self):
        def fn(x, w):
            return jnp.sin(x @ w).sum(1)

        with mode("resolve", schedule=True):
            jitted = jax.jit(fn, out_shardings=P())
            rows = explain(jitted, self.x, self.f32((64, 256))).rows
        (row,) = (row for row in rows if row.method == "all-gather")
        self.assertEqual(row.signature, "f32[4096@(x,y)] -> f32[4096]")
