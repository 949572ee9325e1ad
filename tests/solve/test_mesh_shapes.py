"""The time of a step depends little on the shape of the mesh, or on how small arguments come."""

import dataclasses

import jax
import jax.numpy as jnp
import pytest
from absl.testing import parameterized
from jax import lax

from sharding_rules import Link, Machine, mode, suggest
from sharding_rules.ir.mesh import Grid, joined
from tests.helpers import abstract
from tests.reports.test_forecasts import mesh_of, on

SLOW = dataclasses.replace(Machine.named("h100"), network=Link(1.5e9, 3e-5))


def step(weights, batches):
    @jax.checkpoint
    def layer(x, w):
        up, down = (each.astype(x.dtype) for each in w)
        return x + jax.nn.gelu(x @ up) @ down, None

    def loss(weights, x):
        return jnp.square(lax.scan(layer, x, weights)[0].astype(jnp.float32)).mean()

    def add(total, x):
        return jax.tree.map(jnp.add, total, jax.grad(loss)(weights, x)), None

    gradient = lax.scan(add, jax.tree.map(jnp.zeros_like, weights), batches)[0]
    return jax.tree.map(jnp.subtract, weights, gradient)


def report(machine, rows=None, **sizes):
    mesh, axes = mesh_of(**sizes), tuple(sizes)
    up = abstract(mesh, (32, 8192, 32768), None, axes)
    down = abstract(mesh, (32, 32768, 8192), None, None, axes)
    batches = abstract(mesh, (4, 2**17, 8192), None, rows or axes, dtype=jnp.bfloat16)
    kept = up.sharding, down.sharding
    return on(machine, jax.jit(step, out_shardings=kept, donate_argnums=0), (up, down), batches)


class GridTest(parameterized.TestCase):
    def test_only_all_the_parts_in_order_are_the_axis(self):
        grid = Grid({"w": 2, "x": 64}, {"x": (4, 8)})
        self.assertEqual(grid.sizes, {"w": 2, "x:(1)4": 4, "x:(4)2": 2, "x:(8)8": 8})
        w, a, b, c = grid.sizes
        self.assertEqual(joined((w, a, b, c)), ("w", "x"))
        for axes in ((a, c), (b, c), (a, b), (a, w, b, c), (b, a, c)):
            self.assertEqual(joined(axes), axes)

    def test_the_parts_within_a_coarser_grid(self):
        finer = Grid({"x": 4, "y": 2, "z": 8})
        expected = {"w": (), "x:(1)8": ("x", "y"), "x:(8)8": ("z",)}
        self.assertEqual(finer.within(Grid({"w": 1, "x": 64}, {"x": (8,)})), expected)


class CliffTest(parameterized.TestCase):
    def test_one_axis_is_cut_at_the_edge_of_a_host(self):
        line, grid = report(SLOW, x=64), report(SLOW, x=8, y=8)
        self.assertIn("x:(8)8", line.to_text(200))
        self.assertLess(line.seconds, 1.1 * grid.seconds)

    def test_the_batchs_sharding_does_not_set_the_price_of_memory(self):
        seconds = [report(SLOW, rows, x=8, y=8).seconds for rows in ("x", ("x", "y"))]
        self.assertLess(max(seconds), 1.1 * min(seconds))

    @pytest.mark.slow
    def test_suggest_tries_an_axis_for_each_of_three_dims(self):
        def attention(q):
            return jax.nn.dot_product_attention(q, q, q, implementation="cudnn")

        with mode("resolve", machine="h100"):
            found = suggest(
                attention, jax.ShapeDtypeStruct((4, 16384, 8, 128), "bfloat16"), mesh=64
            )
        self.assertLess(found.compared[4, 2, 8][0], 1.5 * found.report.arithmetic_seconds)
        self.assertAlmostEqual(found.report.repeated_share, 0)
