"""Fused attention, with plain JAX standing in for cuDNN, and windows in the default one."""

import dataclasses
from functools import partial

import jax
import jax.numpy as jnp
import numpy as np
import pytest
from absl.testing import parameterized
from jax import P
from jax._src.cudnn import fused_attention_stablehlo as cudnn
from jax.sharding import AbstractMesh, AxisType

import sharding_rules
from benchmarks import cudnn_stand_in
from sharding_rules.testing import ConformanceTest, assert_traffic, poisoned_padding
from tests.helpers import FAST_LINKS, XY, abstract, collectives, floats, make_mesh, python

fused = partial(jax.nn.dot_product_attention, implementation="cudnn")
causal = partial(fused, is_causal=True)
BATCH, HEADS, LENGTH, LONG = P(XY), P("x", None, "y"), P("x", "y"), P(None, XY)
DEAR_ARITHMETIC = dataclasses.replace(FAST_LINKS, flops=1e8)


def halves(*shape, seed=0):
    return floats(*shape, seed=seed).astype(np.float16)


def qkv(batch=2, length=64, heads=2, key_heads=None, keys=None):
    shapes = (length, heads), *[(keys or length, key_heads or heads)] * 2
    return [halves(batch, *shape, 8, seed=seed) for seed, shape in enumerate(shapes)]


MASKED_ROWS = np.where(np.arange(64)[:, None] % 9, floats(1, 1, 64, 64), -1e30).astype(np.float32)


def padded(fn, queries, keys):
    lengths = {"query_seq_lengths": queries, "key_value_seq_lengths": keys}
    return partial(fn, **{name: n and np.int32(n) for name, n in lengths.items()})


def gradient_report(fn, args, specs, mesh):
    types = [abstract(mesh, x.shape, *s, dtype=x.dtype) for x, s in zip(args, specs, strict=True)]
    gradient = jax.grad(lambda *xs: jnp.sin(fn(*xs))[0, 0, 0, 0], range(len(args)))
    return sharding_rules.explain(gradient, *types)


def methods(fn, args, specs, mesh):
    rows = gradient_report(fn, args, specs, mesh).rows
    return " ".join(row.method for row in rows if "attention" in row.op)


class FusedTest(ConformanceTest):
    def setUp(self):
        super().setUp()
        self.enter_context(cudnn_stand_in.installed())

    @parameterized.named_parameters(
        ("batch", causal, qkv(8), [BATCH] * 3),
        ("heads", fused, qkv(heads=4), [HEADS] * 3),
        ("operands_disagree", causal, qkv(8, heads=4), [HEADS, BATCH, LENGTH]),
        ("shards_share_a_key_head", causal, qkv(heads=8, key_heads=2), [HEADS, P("x"), P("x")]),
        ("one_key_head", fused, qkv(heads=4, key_heads=1), [HEADS, P("x"), P("x")]),
        ("lengths", padded(fused, [64, 9], [5, 33]), qkv(heads=4), [HEADS] * 3),
    )
    def test_the_result_is_sharded_as_the_query(self, fn, args, specs):
        self.assertConforms(fn, args, specs, specs[0], transforms=["eager", "grad"])

    def test_under_vmap(self):
        args, spec = [x.reshape(2, 2, *x.shape[1:]) for x in qkv(4)], P("x", None, "y")
        self.assertConforms(jax.vmap(causal), args, [spec] * 3, spec, transforms=["grad"])

    @parameterized.named_parameters(
        ("shared_by_the_batch", (1, 4), P(None, "y")),
        ("shared_by_the_heads", (2, 1), P("x")),
        ("shared_by_all", (1, 1), P()),
    )
    def test_the_gradient_of_a_bias_is_summed(self, shape, spec):
        args = [*qkv(heads=4), halves(*shape, 64, 64)]
        self.assertConforms(fused, args, [HEADS] * 3 + [spec], HEADS, transforms=["grad"])

    @parameterized.named_parameters(
        ("ring", fused, qkv(1), [LONG] * 3, "ring"),
        ("ring_of_other_keys", fused, qkv(1, keys=128), [LONG] * 3, "ring"),
        ("causal_ring", causal, qkv(1), [LONG] * 3, "ring"),
        ("ring_of_grouped_heads", causal, qkv(1, heads=3, key_heads=1), [LONG] * 3, "ring"),
        ("padded_ring", padded(fused, [64, 21, 3], [1, 30, 64]), qkv(3), [LONG] * 3, "ring"),
        (
            "padded_causal_ring",
            padded(causal, [64, 21, 3], [1, 30, 64]),
            qkv(3),
            [LONG] * 3,
            "ring",
        ),
        ("all_keys", fused, qkv(1, keys=12), [LONG, P(), P()], "all-reduce"),
        ("all_causal_keys", causal, qkv(1), [LONG, P(), P()], "gathered keys"),
        (
            "all_padded_keys",
            padded(causal, [40, 64, 1], [64, 7, 9]),
            qkv(3),
            [LONG, P(), P()],
            "gathered keys",
        ),
        (
            "bias",
            causal,
            [*qkv(1), halves(1, 2, 64, 64)],
            [LONG] * 3 + [P(None, None, XY)],
            "all-gather",
        ),
        (
            "bias_and_window",
            partial(causal, local_window_size=(9, 0)),
            [*qkv(1), halves(1, 1, 64, 64)],
            [LONG] * 3 + [P(None, None, XY)],
            "all-gather",
        ),
        ("window", partial(causal, local_window_size=(4, 0)), qkv(1), [LONG] * 3, "halo"),
        (
            "window_over_shards",
            partial(causal, local_window_size=(19, 0)),
            qkv(1),
            [LONG] * 3,
            "halo",
        ),
        (
            "padded_window",
            padded(partial(causal, local_window_size=(4, 0)), [64, 21, 3], [64, 21, 9]),
            qkv(3),
            [LONG] * 3,
            "halo",
        ),
        (
            "bias_in_f32",
            causal,
            [*qkv(1), floats(1, 2, 64, 64)],
            [LONG] * 3 + [P(None, None, XY)],
            "all-gather",
        ),
        (
            "row_that_is_all_masked",
            causal,
            [*qkv(1), MASKED_ROWS],
            [LONG] * 3 + [P(None, None, XY)],
            "all-gather",
        ),
        ("two_rows_on_each_shard", causal, qkv(1, 16, 1), [LONG] * 3, "all-"),
        ("heads_take_the_axes", causal, qkv(1, heads=8), [LONG] * 3, "all-to-all"),
        ("odd_shards", causal, qkv(1, 24, 1), [LONG] * 3, "all-"),
    )
    @pytest.mark.slow
    def test_a_sharded_length(self, fn, args, specs, method):
        with sharding_rules.mode("resolve", schedule=False):
            self.assertIn(method, methods(fn, args, specs, self.mesh))
            self.assertConforms(fn, args, specs, LONG, transforms=["grad"])

    @parameterized.parameters((1, 2), (1, 3), (2, 3))
    @pytest.mark.slow
    def test_a_ring_of_few_shards_with_heads_first(self, *shape):
        fn = partial(
            cudnn.dot_product_attention,
            mask_type=cudnn.MaskType.CAUSAL,
            qkv_layout="BNTH",
            scale=0.3,
        )
        args, spec = [x.swapaxes(1, 2) for x in qkv(1, 24, 1)], P(None, None, XY)
        self.assertConforms(fn, args, [spec] * 3, spec, mesh=make_mesh(shape), transforms=["grad"])

    @parameterized.named_parameters(
        ("unmasked", fused, qkv(1, 62, 1)),
        ("causal", causal, qkv(1, 62, 1)),
        ("odd_shards", causal, qkv(1, 56, 1)),
        ("other_keys", fused, qkv(1, 62, 1, keys=38)),
        ("window", partial(causal, local_window_size=(4, 0)), qkv(1, 62, 1)),
        ("lengths", padded(fused, [62, 21, 3], [1, 30, 62]), qkv(3, 62, 1)),
        ("causal_lengths", padded(causal, [62, 21, 3], [1, 30, 62]), qkv(3, 62, 1)),
        ("bias", fused, [*qkv(1, 58, 1), halves(1, 1, 58, 58)]),
        ("causal_bias", causal, [*qkv(1, 58, 1), halves(1, 1, 58, 58)]),
    )
    @pytest.mark.slow
    def test_any_length_is_padded(self, fn, args):
        specs = [P(None, None, None, XY)] * 3 + [P()] * (len(args) - 3)
        with sharding_rules.mode("resolve", machine=DEAR_ARITHMETIC), poisoned_padding():
            report = gradient_report(fn, args, specs, self.mesh)
            self.assertIn("attention on a padded length", [r.name for r in report.rewrites])
            self.assertLess(report.repeated_share, 0.05)
            self.assertConforms(fn, args, specs, transforms=["grad"])

    def test_an_odd_length_is_padded(self):
        """JAX takes no gradient at one."""
        with sharding_rules.mode("resolve", machine=DEAR_ARITHMETIC), poisoned_padding():
            specs = [P(None, None, None, XY)] * 3
            self.assertConforms(fused, qkv(1, 61, 1), specs, transforms=["eager"])

    @pytest.mark.slow
    def test_a_sharded_length_is_padded_in_a_shard_map_and_a_vmap(self):
        def on_replicas(*args):
            if jax.sharding.get_abstract_mesh().empty:
                return causal(*args)
            return jax.shard_map(causal, in_specs=P("x"), out_specs=P("x"), axis_names={"x"})(*args)

        with sharding_rules.mode("resolve", machine=DEAR_ARITHMETIC), poisoned_padding():
            report = gradient_report(on_replicas, qkv(2, 28, 1), [LENGTH] * 3, self.mesh)
            self.assertIn("attention on a padded length", [r.name for r in report.rewrites])
            self.assertConforms(on_replicas, qkv(2, 28, 1), [LENGTH] * 3, transforms=["grad"])
            args = [x[:, None] for x in qkv(3, 56, 1)]
            self.assertConforms(
                jax.vmap(causal), args, [P(None, None, XY)] * 3, transforms=["grad"]
            )

    @parameterized.parameters(fused, causal)
    @pytest.mark.slow
    def test_one_axis_serves_the_batch_the_length_and_the_heads(self, fn):
        mesh, args = make_mesh((1, 8)), qkv(2, 36, 2)
        specs = [P(None, None, None, "y")] * 3
        with sharding_rules.mode("resolve", machine=DEAR_ARITHMETIC):
            report = gradient_report(fn, args, specs, mesh)
            self.assertIn("y:(4)2", report.to_text(1000))
            self.assertLess(report.repeated_share, 0.01)
            self.assertConforms(fn, args, specs, mesh=mesh, transforms=["grad"])

    def test_a_scheduled_ring_holds_half_as_much_on_twice_the_devices(self):
        def scratch(count):
            x = abstract(make_mesh((1, count)), (1, 8192, 2, 64), None, "y", dtype=jnp.bfloat16)
            gradient = jax.grad(lambda *xs: causal(*xs).astype(np.float32).var(), (0, 1, 2))
            with jax.set_mesh(x.sharding.mesh):
                report = sharding_rules.explain(gradient, x, x, x, compiled=True)
            self.assertNotIn("all-gather", report.by_collective)
            return report.compiled.scratch_memory

        self.assertLess(scratch(8), 0.55 * scratch(4))

    def test_dropout_goes_by_the_place_in_the_whole_array(self):
        fn = partial(cudnn.dot_product_attention, dropout_rate=0.5, scale=0.3)
        self.assertConforms(fn, qkv(heads=4), [HEADS] * 3, HEADS, transforms=["grad"])

    def test_pages_stay_whole(self):
        table, lengths = np.int32([3, 0, 2, 1]).reshape(2, 1, 2, 1), np.int32([5, 8])
        args = halves(2, 8, 4, 8), halves(4, 4, 4, 8), halves(4, 4, 4, 8, seed=1)

        def fn(q, k, v):
            return cudnn.paged_attention(
                q, k, v, lengths, lengths, table, table, mask_type=cudnn.MaskType.PADDING
            )

        self.assertConforms(fn, args, [HEADS] * 3, HEADS, transforms=[])

    def test_packed_sequences_divide_only_their_heads(self):
        lengths, offsets = np.int32([[32, 32]] * 2), np.int32([[0, 32, 64]] * 2)
        fn = partial(
            cudnn.dot_product_attention,
            q_seqlen=lengths,
            kv_seqlen=lengths,
            q_offsets=offsets,
            kv_offsets=offsets,
        )
        self.assertEqual(methods(fn, qkv(heads=4), [P(None, None, "y")] * 3, self.mesh), "")
        self.assertIn("all-", methods(fn, qkv(heads=4), [P("x")] * 3, self.mesh))

    def test_fp8_takes_its_maxima_over_all_shards(self):
        scales = dict.fromkeys(cudnn.fp8_params_keys, np.ones((1, 1, 1, 1), np.float32))

        def fn(*args):
            q, k, v = (x.astype(jnp.float8_e4m3fn) for x in args)
            attend = partial(cudnn.dot_product_attention, key=k, value=v, use_fp8=True, scale=0.05)
            (output, *maxima), backward = jax.vjp(lambda q, s: attend(q, fp8_params=s), q, scales)
            of_query, of_scales = backward((output, *maxima))
            return (
                output.astype(np.float32),
                maxima,
                of_query.astype(np.float32),
                of_scales["amax_dK"],
            )

        args = [floats(2, 128, 4, 128, seed=seed) for seed in range(3)]
        self.assertConforms(fn, args, [HEADS] * 3, transforms=[])

    def test_beside_an_auto_axis(self):
        mesh = make_mesh(auto="y")
        self.assertConforms(causal, qkv(heads=4), [HEADS] * 3, mesh=mesh, transforms=["grad"])
        self.assertConforms(
            causal, qkv(1, heads=1), [P(None, "x")] * 3, mesh=mesh, transforms=["grad"]
        )


class PlanTest(ConformanceTest):
    """These have no stand-in: a plan needs no cuDNN."""

    def plan(self, fn, length, heads=32, key_heads=8):
        mesh = AbstractMesh((64,), ("x",), (AxisType.Explicit,))
        q, k = (
            abstract(mesh, (1, length, n, 128), None, "x", dtype=jnp.bfloat16)
            for n in (heads, key_heads)
        )
        with sharding_rules.mode("resolve", machine="h100"):
            return sharding_rules.explain(fn, q, k, k)

    def test_no_device_holds_a_million_keys(self):
        gradient = jax.grad(lambda *xs: causal(*xs).astype(np.float32).var(), (0, 1, 2))
        self.assertLess(self.plan(gradient, 2**20).peak_bytes, 2**20 * 8 * 128 * 2)

    @parameterized.parameters(
        (fused, 1), (causal, 1 / 2), (partial(causal, local_window_size=(1023, 0)), 1 / 64)
    )
    def test_the_mask_decides_the_arithmetic(self, fn, share):
        flops = 4 * 2**32 * 32 * 128 / 64 * share
        self.assertAlmostEqual(self.plan(fn, 2**16).flops / flops, 1, delta=0.02)

    @parameterized.parameters((64, 104_400), (64, 104_399), (48, 75_600), (128, 104_400))
    def test_one_long_axis_divides_a_video_models_attention(self, devices, length):
        x = abstract(
            AbstractMesh((devices,), ("x",), (AxisType.Explicit,)),
            (4, length, 40, 384), None, None, None, "x", dtype=jnp.bfloat16,
        )  # fmt: skip
        with sharding_rules.mode("resolve", machine="h100"):
            report = sharding_rules.explain(lambda x: fused(*jnp.split(x, 3, -1)), x)
        self.assertLess(report.repeated_share, 0.01)
        self.assertLess(report.seconds, 1.4 * report.arithmetic_seconds)

    def test_to_compile_it_for_cpus_says_what_is_needed(self):
        script = """
import jax, sharding_rules
x = jax.ShapeDtypeStruct((1, 64, 1, 8), "float16")
attend = lambda x: jax.nn.dot_product_attention(x, x, x, implementation="cudnn")
sharding_rules.explain(attend, x, compiled=True)
"""  # In this process, the stand-in may be there for good.
        self.assertIn("cuDNN's attention needs a mesh of GPUs", python("-c", script).stderr)

    def test_a_real_trace_still_asks_for_cudnn(self):
        self.plan(causal, 2**10)
        with self.assertRaisesRegex((RuntimeError, NotImplementedError), "cuDNN|cuda|translation"):
            jax.jit(causal)(*qkv())


class WindowTest(ConformanceTest):
    @parameterized.named_parameters(
        ("both_sides", dict(local_window_size=(3, 2))),
        ("causal", dict(local_window_size=5, is_causal=True)),
        ("over_shards", dict(local_window_size=(17, 8))),
        ("own_key_alone", dict(local_window_size=0)),
        ("residual", dict(local_window_size=3, return_residual=True)),
        ("numpy_integer", dict(local_window_size=(np.int64(3), np.int32(1)))),
        ("mask_of_keys", dict(local_window_size=2, mask=floats(2, 1, 1, 64) > 0.5)),
        ("mask_of_queries", dict(local_window_size=2, mask=floats(1, 4, 64, 1) > 0)),
        ("mask_of_pairs", dict(local_window_size=(9, 1), mask=floats(2, 4, 64, 64) > 1)),
        (
            "queries_that_see_no_key",
            dict(
                local_window_size=3,
                key_value_seq_lengths=np.int32([20, 0]),
                query_seq_lengths=np.int32([50, 64]),
            ),
        ),
    )
    @pytest.mark.slow
    def test_the_default_implementation(self, options):
        args = [x.astype(np.float32) for x in qkv(heads=4, key_heads=2)]
        self.assertConforms(
            partial(jax.nn.dot_product_attention, **options), args, [LONG] * 3, LONG
        )

    def test_a_length_that_is_not_sharded(self):
        fn = partial(jax.nn.dot_product_attention, local_window_size=3)
        self.assertConforms(fn, [floats(2, 64, 4, 2)] * 3, [HEADS] * 3, HEADS)

    def test_only_a_halo_moves(self):
        fn = partial(jax.nn.dot_product_attention, local_window_size=(16, 8))
        x = abstract(self.mesh, (1, 1024, 2, 16), None, XY)
        assert_traffic(fn, x, x, x, at_most=2 * 24 * 128)
        with jax.set_mesh(self.mesh):
            self.assertEqual(collectives(fn, x, x, x), {"collective-permute": 2 * 24 * 128})


class ScaledDotTest(ConformanceTest):
    @parameterized.product(
        fn=[
            jax.nn.scaled_matmul,
            lambda a, b, c, d: jax.lax.scaled_dot(
                a,
                b,
                lhs_scale=c,
                rhs_scale=d,
                dimension_numbers=(((2,), (2,)), ((0,), (0,))),
                preferred_element_type=np.float32,
            ),
        ],
        specs=[
            (P("x", "y"), P("x"), P("x", "y")),
            (P(None, "x", "y"), P(None, None, "y"), P(None, "x", None)),
        ],
    )
    def test_it_is_a_dot(self, fn, specs):
        if fn is jax.nn.scaled_matmul and jax.__version_info__ < (0, 11):
            self.skipTest("This JAX lowers it for GPUs only.")
        lhs, rhs = (floats(2, n, 128).astype(jnp.float8_e4m3fn) for n in (8, 4))
        scales = [np.exp2(floats(2, n, 4).round()).astype(jnp.float8_e8m0fnu) for n in (8, 4)]
        self.assertConforms(fn, [lhs, rhs, *scales], specs[:2] * 2, specs[2], transforms=["eager"])
