"""A report's time, work, memory and causes, and the warnings that go by a whole step."""

import json
import pickle
import warnings
from unittest import mock

import jax
import jax.numpy as jnp
import pytest
from absl.testing import parameterized
from jax import P, lax
from jax.sharding import AbstractMesh, AxisType

import sharding_rules
from benchmarks import real_jobs
from benchmarks.real_suites import prepared
from sharding_rules import GatherWarning, Link, Machine, explain, mode
from sharding_rules.diagnostics import policy
from tests.helpers import XY, abstract

MESH = AbstractMesh((4, 4), XY, (AxisType.Explicit,) * 2)
MIB = 2**20


def f32(shape, *spec):
    return abstract(MESH, shape, *spec)


def layers(weights, x, pin=lambda x: x):
    for w in weights:
        x = pin(jnp.tanh(x @ w))
    return x


def pinned(weights, x):
    return layers(weights, x, lambda x: jax.reshard(x, P(None, XY))).sum()


class EstimateTest(parameterized.TestCase):
    def test_a_dot_takes_its_flops_and_bytes_at_the_machines_speeds(self):
        machine = Machine(flops=1e12, memory=MIB, memory_bandwidth=1e30, link=Link(1e9, 0))
        with mode("resolve", machine=machine, schedule=False):
            report = explain(jnp.dot, f32((1024, 512), "x", "y"), f32((512, 256), "y"))
        self.assertEqual(report.flops, 2 * 1024 * 512 * 256 / 16)
        self.assertAlmostEqual(report.arithmetic_seconds, report.flops / 1e12, 12)
        self.assertAlmostEqual(report.communication_seconds, report.total_bytes / 1e9, 12)
        self.assertEqual(report.seconds, report.arithmetic_seconds + report.communication_seconds)
        self.assertEqual(report.peak_bytes, 4 * (256 * 128 + 128 * 256 + 256 * 256))
        self.assertEqual((report.repeated_share, report.fits), (0, True))
        self.assertStartsWith(report.to_text(), "Time: about")
        self.assertEqual(json.loads(json.dumps(report.to_dict()))["flops"], report.flops)
        self.assertEqual(pickle.loads(pickle.dumps(report)).seconds, report.seconds)

    def test_an_idle_axis_repeats_work(self):
        report = explain(jnp.dot, f32((1024, 512), "x"), f32((512, 256)))
        self.assertEqual(report.repeated_share, 0.75)

    def test_a_loop_and_a_shard_map_count_their_arithmetic(self):
        dot = jax.shard_map(jnp.dot, out_specs=P(XY))
        fn = lambda x, w: lax.fori_loop(0, 5, lambda _, x: dot(x, w), x)  # noqa: E731
        report = explain(fn, f32((1024, 512), XY), f32((512, 512)))
        self.assertAlmostEqual(report.flops / (5 * 2 * 64 * 512 * 512), 1, 3)

    def test_donation_lowers_the_peak(self):
        x = f32((4096, 4096), XY)
        peaks = [explain(jax.jit(jnp.sin, donate_argnums=d), x).peak_bytes for d in ((), 0)]
        self.assertEqual(peaks, [8 * MIB, 4 * MIB])

    def test_a_peak_that_does_not_fit_names_its_largest_values(self):
        report = explain(layers, [f32((2**16, 2**16))] * 8, f32((16, 2**16), XY))
        self.assertFalse(report.fits)
        self.assertRegex(report.to_text(200), r"DOES NOT FIT.*\n  128 GiB: 8 of .* weights\[\*\]")

    def test_the_largest_values_show_how_the_schedule_shards_them(self):
        report = explain(lambda x: jnp.sort(jnp.sort(x) % 3).sum(), f32((4096, 4096), *XY))
        self.assertRegex(report.to_text(200), r"f32\[4096@\(x,y\),4096\], a value from sort")

    def test_the_cause_is_the_pin_and_not_the_dots_that_suffer(self):
        args = [f32((1024, 1024))] * 4, f32((2**16, 1024), XY)
        report = explain(pinned, *args)
        cause = report.causes[0]
        self.assertEqual(
            cause.name, f"the pin at test_estimates.py:{pinned.__code__.co_firstlineno + 1}"
        )
        self.assertEqual((cause.type, cause.spec), ("f32[65536,1024@(x,y)]", P(XY, None)))
        cured = explain(
            lambda w, x: layers(w, x, lambda x: jax.reshard(x, cause.spec)).sum(), *args
        )
        self.assertAlmostEqual(cause.seconds / (report.seconds - cured.seconds), 1, delta=0.1)
        self.assertEmpty(cured.causes)

    def test_the_cause_is_an_argument(self):
        def attend(cache, query):
            return jnp.sort(cache, 1)[:, -32:] * query

        report = explain(attend, f32((4096, 2**16), None, XY), f32((4096, 32), XY))
        (cause,) = report.causes
        self.assertEqual((cause.name, cause.spec), ("the argument cache", P(XY, None)))
        self.assertEqual(cause.bytes, 15 / 16 * 64 * MIB)  # an all-to-all of the cache

    def test_repeated_layers_fold_in_the_display_only(self):
        report = explain(layers, [f32((1024, 1024), XY)] * 6, f32((2**16, 1024), XY))
        self.assertEqual([row.count for row in report.rows], [1] * 6)
        self.assertLen(report.to_dict()["rows"], 6)
        for shown in (report.to_text(), report.to_html()):
            self.assertEqual((shown.count("dot_general x6"), shown.count("dot_general (")), (1, 0))

    def test_recomputation_is_told_from_the_backward_pass(self):
        def loss(x):
            return jax.checkpoint(lambda x: jnp.sin(jnp.cumsum(x, 1)))(x).sum()

        with mode("resolve", schedule=False):
            report = explain(jax.value_and_grad(loss), f32((64, 64), "x", "y"))
        labels = [row.label for row in report.rows if row.op == "cumsum"]
        self.assertCountEqual(labels, ["cumsum", "cumsum (recomputed)", "cumsum (backward)"])

    def test_a_limit_bounds_every_section(self):
        def report(count):
            arrays = [f32((64, 64 * (n + 1)), *XY) for n in range(count)]
            return explain(lambda xs: [jnp.sort(x) for x in xs], arrays).to_text(200, limit=1)

        self.assertEqual(report(3).count("\n"), report(12).count("\n"))


class WarningTest(parameterized.TestCase):
    def warnings_of(self, fn, *args):
        with (
            sharding_rules.enable(),
            jax.sharding.use_abstract_mesh(MESH),
            mock.patch.object(policy, "_warned", set()),
            warnings.catch_warnings(record=True, action="always") as caught,
        ):
            jax.jit(fn).trace(*args).lower(lowering_platforms=("tpu",))
        return [str(w.message) for w in caught if w.category is GatherWarning]

    def test_small_gathers_add_up_over_a_loop(self):
        def fn(x):
            return lax.fori_loop(0, 100, lambda _, x: jax.reshard(jnp.sort(x), P(XY)), x)

        (message,) = self.warnings_of(fn, f32((2**20,), XY))
        self.assertIn("gathers 375 MiB onto each device, in all over 100 runs", message)

    def test_a_large_gather_that_takes_little_of_the_time_is_let_be(self):
        def fn(v, x, w):
            return jnp.sort(v), lax.fori_loop(0, 100, lambda _, x: x @ w, x)

        args = f32((2**25,), XY), f32((2**18, 4096), XY), f32((4096, 4096))
        self.assertEmpty(self.warnings_of(fn, *args))

    def test_a_step_that_mostly_moves_its_activations_warns(self):
        def fn(x, w):
            def twice(_, h):
                return jax.reshard(jnp.sin(jax.reshard(h, P(None, XY))), P(XY))

            return lax.fori_loop(0, 64, twice, x @ w).sum()

        (message,) = self.warnings_of(fn, f32((2**16, 64), XY), f32((64, 4096)))
        self.assertRegex(message, r"receives 7.5 GiB of intermediate values.*\d\d% of its time")

    def test_a_warning_has_the_reports_share_of_the_time(self):
        def fn(x, w):
            def twice(_, h):
                return jax.reshard(jnp.sin(jax.reshard(h, P(None, XY))), P(XY))

            # The product runs in a body of its own, which the solver's sums leave out.
            specs = dict(in_specs=(P(XY), P()), out_specs=P(XY))
            return jax.shard_map(jnp.dot, **specs)(lax.fori_loop(0, 64, twice, x @ w), w.T).sum()

        args = f32((2**16, 64), XY), f32((64, 4096))
        (message,) = self.warnings_of(fn, *args)
        report = explain(fn, *args)
        self.assertIn(f"{report.communication_seconds / report.seconds:.0%} of its time", message)

    def test_a_users_own_reshard_is_not_told_to_reshard(self):
        def fn(w, x):
            return jax.vmap(jax.grad(lambda w, x: (jax.reshard(w, P()) * x).sum()), (None, 0))(w, x)

        self.assertEmpty(self.warnings_of(fn, f32((2**26,), XY), f32((2,))))

    @parameterized.parameters(2048, 16)
    @pytest.mark.slow
    def test_plain_fsdp_is_silent(self, length):
        job = real_jobs.language_model((4, 4), (16, length), (XY, None), XY)
        jitted, args = prepared(job, "plugin", MESH)
        self.assertEmpty(self.warnings_of(jitted, *args))

    def test_strict_advice_leaves_the_batch_sharded(self):
        with sharding_rules.enable(), mode("strict"), jax.sharding.use_abstract_mesh(MESH):
            with self.assertRaises(sharding_rules.ShardingTypeError) as caught:
                jax.eval_shape(jnp.dot, f32((16, 64), "x"), f32((64, 8192), None, "x"))
        self.assertEndsWith(str(caught.exception), "jax.reshard(operand1, P(None, None))")
