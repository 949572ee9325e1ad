"""A program that needs more than the limit is tiled and recomputed, and keeps its values."""

import warnings
from functools import partial

import jax
import jax.numpy as jnp
import numpy as np
import pytest
from absl.testing import parameterized
from jax import P, lax
from jax.sharding import AbstractMesh, AxisType

from sharding_rules import MemoryWarning, enable, explain, mode, suggest
from sharding_rules.analyses import tile_regions
from sharding_rules.rewrites import on_tile
from sharding_rules.testing import assert_same_values, poisoned_padding
from tests.conformance.test_contexts import on_replicas
from tests.fuzz import remedies
from tests.helpers import XY, MeshTest, abstract, floats, ints, make_mesh
from tests.rewrites.harness import MESH, RewriteTest, like, view_of

GIB = 2**30


def layer(x, w, key=None):
    y = jnp.tanh(jnp.sin(x @ w) @ w.T)
    return x + (y if key is None else jnp.where(jax.random.bernoulli(key, 0.8, x.shape), y, 0))


def scanned(w, x, wrap=lambda f: f):
    keys = jax.random.split(jax.random.key(1), len(w))
    return jnp.square(lax.scan(wrap(lambda x, row: (layer(x, *row), None)), x, (w, keys))[0]).mean()


def unrolled(w, x):
    for each in w:
        x = layer(x, each)
    return jnp.square(x).mean()


def simulated(w, x):
    mask = jnp.broadcast_to(jnp.arange(8) < 6, x.shape)

    def advance(x, force):
        pushed = lax.select(mask, jnp.tanh(x @ w[0]), 0 * x)
        return x + pushed * force / 50, x.mean()

    last, means = lax.scan(advance, x, jnp.linspace(0, w[1, 0, 0], 47))
    return jnp.square(last).mean() + means.sum()


def language(w, x):
    """A lookup, logits, and a loss that is divided by the count of the tokens that it keeps."""
    tokens = (abs(x) * 40).astype(int) % w[0].size
    table = w.reshape(len(w), -1).T
    logits = table[tokens] @ table.T
    losses = (
        jax.nn.logsumexp(logits, -1) - jnp.take_along_axis(logits, tokens[..., None], -1)[..., 0]
    )
    return jnp.where(x > 0, losses, 0).sum() / (x > 0).sum()


def contrastive(w, x):
    y = x @ w[0]
    return jnp.where(jnp.eye(len(x), dtype=bool), 1, jax.nn.softplus(y @ jnp.sin(y).T)).mean()


def normalised(w, x):
    def block(x, w):
        y = x @ w
        return jnp.tanh((y - y.mean(0)) / y.std(0)), None

    return (lax.scan(block, x, w)[0] ** 3).mean()


def branching(w, x):
    y = lax.cond(w[0, 0, 0] > 0, lambda: layer(x, w[0]), lambda: layer(x, w[1]) * 2)
    scale = lax.while_loop(lambda s: s[1] < 3, lambda s: (jnp.sin(s[0]), s[1] + 1), (x, 0))[0]
    return (y * scale).sum() + lax.stop_gradient(y).max(0).sum() + y.argmax(1).sum()


def clipped(w, x):
    def loss(kernel, image):
        return jnp.sin(lax.conv(image[None, None], kernel[:, None], (1,), "SAME")).sum()

    grads = jax.vmap(jax.grad(loss), (None, 0))(w[0, :, :3], x)
    return (grads / jnp.maximum(jnp.linalg.norm(grads, axis=(1, 2), keepdims=True), 1)).sum(0)


def trained(loss):
    return jax.value_and_grad(loss)


STEPS = {
    "scanned": trained(scanned),
    "checkpointed": trained(partial(scanned, wrap=jax.checkpoint)),
    "unrolled": trained(unrolled),
    "simulated": trained(simulated),
    "language": trained(language),
    "contrastive": trained(contrastive),
    "normalised": trained(normalised),
    "branching": trained(branching),
    "clipped": clipped,
}
W = floats(6, 8, 8) / 3


class FittingTest(RewriteTest):
    def assertSame(self, fn, args, specs):
        with jax.set_mesh(None):
            expected = jax.jit(fn)(*args)
        with poisoned_padding():
            found = jax.jit(lambda *xs: fn(*xs))(*map(jax.device_put, args, specs))
        for x, y in zip(*map(jax.tree.leaves, (found, expected)), strict=True):
            np.testing.assert_allclose(x, y, rtol=0, atol=2e-5 * np.abs(y).max())

    def share(self, fn, share, *args):
        """A limit of so much of what a function needs as it is written."""
        return mode("resolve", memory_limit=share * explain(fn, *args).peak_bytes)


class ValuesTest(FittingTest):
    @parameterized.named_parameters((name, name) for name in STEPS)
    @pytest.mark.slow
    def test_it_fits_and_keeps_its_values(self, name):
        step, x, specs = STEPS[name], floats(8 * 67, 8), (P(None, XY), P(XY))
        placed = list(map(jax.device_put, (W, x), specs))
        with self.share(step, 0.6, *placed):
            report = explain(step, *placed)
            self.assertSame(step, (W, x), specs)
        self.assertTrue(report.fits)
        self.assertRegex(report.fitting[0], "the peak falls from .* By hand")

    @parameterized.product(name=list(STEPS), seed=[0, 1, 2])
    @pytest.mark.slow
    def test_any_remedies_keep_the_values(self, name, seed):
        remedies.TAKEN.clear()
        with remedies.at_random(seed):
            self.assertSame(STEPS[name], (W, floats(40, 8)), (P(None, "y"), P("x")))
        self.assertNotEmpty(remedies.TAKEN)

    @parameterized.product(
        kind=remedies.KINDS,
        context=[
            lambda loss: jax.vmap(trained(loss), (None, 0)),
            lambda loss: on_replicas(lambda w, x: jax.grad(loss, 1)(w, x), False, True),
        ],
    )
    def test_each_remedy_works_in_a_vmap_and_a_shard_map(self, kind, context):
        remedies.TAKEN.clear()
        with remedies.at_random(0, [kind]):
            fn = context(unrolled if kind is remedies.in_layers else simulated)
            self.assertSame(fn, (W, floats(2, 12, 8)), (P(), P("x", "y")))
        self.assertIn(kind.__name__, remedies.TAKEN)

    def test_rows_that_are_left_over_in_a_shard_map(self):
        def fn(x):
            rows = lax.iota(int, len(x))[:, None]
            return jnp.sort(jnp.where(rows < 40, x, 0) + jnp.tile(x, (1, 99)).max(1, keepdims=True))

        with mode("resolve", memory_limit=9000):
            self.assertSame(on_replicas(fn, True), [floats(2, 4 * 67, 2)], [P("x", "y")])

    def test_a_mesh_of_one_device_counts(self):
        with jax.set_mesh(make_mesh((1, 1))):
            args = [jax.device_put(x, P()) for x in (W, floats(512, 8))]
            with self.share(STEPS["language"], 0.2, *args):
                self.assertTrue(explain(STEPS["language"], *args).fits)
                self.assertSame(STEPS["language"], (W, floats(512, 8)), (P(), P()))

    def test_parts_in_bf16_are_rounded_once(self):
        def fn(x, y):
            return jnp.tile(x, (1, 64)).T @ y

        x = np.repeat([[257.0], [-257.0]], 512, 0) + floats(1024, 1)
        args = x.astype(jnp.bfloat16), (1 + floats(1024, 8) / 9).astype(jnp.bfloat16)
        placed = [self.put(x) for x in args]
        with self.share(fn, 0.3, *placed):
            self.assertRegex(
                explain(fn, *placed).fitting[0], r"Dim (0 of bf16\[1024,|1 of bf16\[64,)"
            )
            found = jax.jit(fn)(*placed)
        np.testing.assert_allclose(np.float32(found), fn(*map(np.float32, args)), rtol=2**-7)

    @parameterized.parameters(jnp.uint8, jnp.uint32, jnp.uint64)
    def test_random_bits_are_one_devices(self, dtype):
        def fn(x):
            keys = jax.random.split(jax.random.key(3), 2)
            bits = jax.vmap(lambda key: jax.random.bits(key, (3, *x.shape, 9), dtype))(keys)
            return jnp.sort(bits ^ x[..., None]).max((0, 1, 4))

        with jax.enable_x64(True):
            x = self.put(ints(99, 56, 2).astype(dtype), XY)
            expected = jax.jit(fn)(x)
            with remedies.at_random(1, [remedies.tiled]):
                self.assertIn("threefry", jax.jit(lambda x: fn(x)).lower(x).as_text())
                assert_same_values(jax.jit(lambda x: fn(x))(x), expected)

    def test_a_flat_index_has_64_bits(self):
        places = np.uint32([0, 1, 65535, 65536, 2**31 + 12345, 2**32 - 1])
        for stride in (1, 65537, 2**32 - 1, 3 * 2**32 + 99991):
            high, low = map(np.uint64, on_tile._product(jnp.asarray(places), stride))
            np.testing.assert_array_equal(high << 32 | low, np.uint64(places) * np.uint64(stride))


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
