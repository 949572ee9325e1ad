"""A program that needs more than the limit gets the remedies that cost least, and says so."""

import warnings
from functools import partial

import jax
import jax.numpy as jnp
import numpy as np
import pytest
from absl.testing import parameterized
from jax import lax
from jax.sharding import AbstractMesh, AxisType

from sharding_rules import MemoryWarning, enable, explain, mode, suggest
from sharding_rules.analyses import tile_regions
from tests.conformance.test_fitting import STEPS, scanned, trained
from tests.helpers import XY, MeshTest, abstract
from tests.rewrites.harness import MESH, like, view_of

GIB = 2**30


def region_of(fn, *args, primitive="scan"):
    """The primitives of the region that dim 0 of the first such op's result leads to."""
    view = view_of(fn, *args)
    eqn = next(eqn for eqn in view.body.eqns if eqn.primitive.name == primitive)
    with enable():
        region = tile_regions.around(view, eqn.outvars[0], 0, 1, lambda _: True)
    return region and [eqn.primitive.name for eqn in region.eqns]


class RegionTest(parameterized.TestCase):
    W, X = like((6, 8, 8)), like((64, 8), XY)

    def test_it_holds_the_forward_and_the_backward_loop(self):
        self.assertEqual(region_of(STEPS["scanned"], self.W, self.X).count("scan"), 2)

    @parameterized.named_parameters(
        ("statistics", lambda x: x - x.mean(0)),
        ("maximum", lambda x: x / x.max(0)),
        ("running_sum", lambda x: jnp.cumsum(x, 0)),
        ("all_pairs", lambda x: x @ x.T @ x),
        ("predicate", lambda x: lax.cond(x.sum() > 0, jnp.sin, jnp.cos, x)),
        ("print", lambda x: (jax.debug.print("trip"), x * 2)[1]),
    )
    def test_a_loop_is_left_out_if_its_body_couples_the_examples_by(self, body):
        self.assertIsNone(region_of(lambda x: lax.fori_loop(0, 3, lambda _, x: body(x), x), self.X))

    def test_a_dim_that_an_int32_cannot_count_is_left_whole(self):
        self.assertIsNone(region_of(jnp.exp, like((2**34,), XY), primitive="exp"))
        self.assertEqual(region_of(jnp.exp, like((2**30,), XY), primitive="exp"), ["exp"])

    def test_a_sum_in_a_loop_must_start_from_zero(self):
        def fn(start, x):
            return lax.fori_loop(0, 3, lambda _, c: (c[0] * 2, c[1] + c[0].sum()), (x, start))

        self.assertIn("scan", region_of(partial(fn, 0.0), self.X))
        self.assertIsNone(region_of(partial(fn, 1.0), self.X))

    def test_it_ends_where_a_value_depends_on_all_the_tiles(self):
        found = region_of(
            lambda x: jnp.cos(jnp.sin(jnp.exp(x)).mean(0) - x), self.X, primitive="exp"
        )
        self.assertEqual(found, ["exp", "sin", "reduce_sum"])


class ChoiceTest(parameterized.TestCase):
    """These plan for H100s, at real sizes."""

    W = like((32, 4096, 4096), None, XY)

    def setUp(self):
        super().setUp()
        self.enter_context(mode("resolve", machine="h100"))

    def report(self, fn, *args, gib=None):
        with mode("resolve", memory_limit=gib and gib * GIB):
            return explain(fn, *args)

    def test_spare_memory_is_used(self):
        step = trained(partial(scanned, wrap=lambda f: f))
        reports = [self.report(step, self.W, like((2**17, 4096), XY), gib=n) for n in (60, 30, 12)]
        self.assertEmpty(reports[0].fitting)
        self.assertTrue(all(report.peak_bytes <= 0.85 * report.memory_limit for report in reports))
        self.assertLess(reports[1].seconds, reports[2].seconds)
        by_hand = self.report(STEPS["checkpointed"], self.W, like((2**17, 4096), XY))
        self.assertLess(reports[1].seconds, by_hand.seconds)
        self.assertRegex(by_hand.fitting[0], r"jax.checkpoint leaves .* Saving all products")

    def test_a_loss_in_tiles_reduces_its_gradient_once(self):
        def loss(w, x):
            return jax.nn.logsumexp(x @ w, 1).mean()

        report = self.report(trained(loss), like((1024, 2**17)), like((2**20, 1024), XY), gib=12)
        self.assertTrue(report.fits)
        self.assertLessEqual(report.total_bytes, 2 * 2**29)

    def test_a_mask_is_not_held_at_the_size_of_the_scores(self):
        def loss(x, keys):
            mask = jnp.broadcast_to(keys, (8, 2**16, 2**16))

            def block(x, _):
                return jnp.where(mask, jnp.einsum("bqd,bkd->bqk", x, x), 0) @ x, None

            return lax.scan(block, x, length=4)[0].sum()

        args = like((8, 2**16, 8), XY), like((2**16,), dtype=bool)
        report = self.report(jax.grad(loss), *args, gib=3)
        self.assertTrue(report.fits)
        self.assertIn("broadcasts inside a loop", [each.name for each in report.rewrites])

    def test_a_peak_just_after_the_backward_loop_is_that_loops(self):
        def loss(w, xs):
            def step(h, x):
                return jnp.tanh(h @ w + x[:, None]), h.sum()

            return lax.scan(step, jnp.zeros((16, 2**14)), xs)[1].sum()

        args = like((2**14, 2**14)), like((2**19, 16), None, XY)
        self.assertTrue(self.report(jax.grad(loss), *args, gib=12).fits)

    def test_a_program_that_fits_is_not_changed(self):
        args = self.W, like((2**17, 4096), XY)
        free = self.report(STEPS["scanned"], *args)
        near = self.report(STEPS["scanned"], *args, gib=free.peak_bytes / GIB / 0.95)
        self.assertEqual((near.fitting, near.seconds), ([], free.seconds))

    def test_suggest_meets_a_limit_by_tiles(self):
        def fn(x):
            return jax.nn.softmax(x @ x.T) @ x

        found = suggest(fn, jax.ShapeDtypeStruct((2**18, 128), "f4"), mesh=MESH, memory_limit=GIB)
        self.assertLessEqual(found.report.peak_bytes, GIB)
        self.assertIn("tiles", [each.name for each in found.report.rewrites])

    def test_the_limit_is_the_pool(self):
        x = like((8, 35 * 2**10, 2**18), XY)
        report = explain(jnp.sin, x)
        self.assertEqual((report.fits, report.memory_limit), (False, 60 * GIB))
        self.assertRegex(report.to_text(999), r"75% of 80 GiB .*(?s:.*)Donate x.* reuse 35 GiB")
        for name in ("XLA_CLIENT_MEM_FRACTION", "XLA_PYTHON_CLIENT_MEM_FRACTION"):
            with pytest.MonkeyPatch.context() as patch:
                patch.setenv(name, ".95")
                self.assertTrue(explain(jnp.sin, x).fits)
                patch.setenv(name, "most")
                self.assertRaisesRegex(ValueError, f"{name} must be a number", explain, jnp.sin, x)

    @parameterized.parameters(0, -1, "8GB", True, float("nan"))
    def test_a_limit_must_be_bytes(self, limit):
        with self.assertRaisesRegex(ValueError, "memory_limit must be a number of bytes"):
            mode("resolve", memory_limit=limit)

    def test_the_advice_is_for_this_program(self):
        def step(w, moment, x):
            return w - moment, moment + (x @ w).sum()

        args = like((2**16, 2**16)), like((2**16, 2**16)), like((8, 2**16), XY)
        advice = " ".join(self.report(jax.jit(step, donate_argnums=(0, 1)), *args, gib=8).fitting)
        self.assertRegex(advice, "Shard w and 1 more on every axis, which frees 28 GiB")
        self.assertRegex(advice, "Keep moment on the host.* frees 16 GiB")
        self.assertRegex(advice, "at least 64 devices in place of 8")
        self.assertNotRegex(advice, "Donate|checkpoint|attention")

    def test_fused_attention_is_advised_where_nothing_is_tiled(self):
        q = like((8, 2**15, 32, 128), XY)
        with mode("resolve", schedule=False):
            advice = explain(jax.nn.dot_product_attention, q, q, q).fitting
        self.assertRegex(advice[0], 'scores of attention .*implementation="cudnn"')

    def test_the_chart_splits_the_memory(self):
        report = self.report(STEPS["scanned"], self.W, like((2**17, 4096), XY))
        uses = report.estimate.memory_by_use
        np.testing.assert_allclose(np.sum(list(uses.values()), 0), report.estimate.memory, atol=4)
        self.assertEqual((max(uses["weights"]), max(uses["state"])), (GIB / 4, GIB / 4))
        self.assertGreater(max(uses["saved values"]), 0.9 * report.peak_bytes)
        self.assertRegex(report.to_html(), ">16 GiB</text>.*>saved values</text>")


class LoweringTest(MeshTest):
    def test_a_program_that_is_made_to_fit_gives_no_warning(self):
        mesh = AbstractMesh((8,), ("x",), (AxisType.Explicit,))

        def lower(fn):
            with jax.set_mesh(None), mode("resolve", memory_limit=2**25):
                traced = jax.jit(fn).trace(abstract(mesh, (2**14, 8), "x"))
                traced.lower(lowering_platforms=("tpu",))

        with warnings.catch_warnings(action="error"):
            lower(lambda x: jnp.sort(x @ x.T)[:, 0])
        with self.assertWarnsRegex(MemoryWarning, r"(?s)32 MiB, the memory_limit.*devices"):
            lower(lambda x: x @ x.T)

    def test_a_limit_inside_a_jit_raises(self):
        with self.assertRaisesRegex(ValueError, r"mode\(memory_limit=...\) has no effect"):
            jax.jit(mode("resolve", memory_limit=GIB)(jnp.sin))(1.0)
