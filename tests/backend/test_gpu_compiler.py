"""What XLA's GPU compiler makes of the kernels and schedules, for H100s that are not there."""

import jax
import jax.numpy as jnp
import numpy as np
import pytest
from absl.testing import parameterized
from jax import P, lax
from jax.ad_checkpoint import checkpoint_name
from jax.sharding import AxisType, Mesh

import sharding_rules
from benchmarks import algorithms, real_jobs, real_suites, topologies
from sharding_rules.testing import ConformanceTest
from tests.helpers import XY, abstract
from tests.kernels.test_platforms import FAMILIES

pytestmark = [
    pytest.mark.gpu_compiler,
    pytest.mark.skipif(not topologies.has_gpu_compiler(), reason="It needs JAX's CUDA plugin."),
]

SHAPE = (8192, 32768)


class GpuCompilerTest(ConformanceTest):
    @property
    def mesh(self):
        devices = np.reshape(topologies.h100s(8), (2, 4))
        return Mesh(devices, XY, axis_types=(AxisType.Explicit,) * 2)

    def half(self, shape, *spec):
        return abstract(self.mesh, shape, *spec, dtype=jnp.bfloat16)

    def assertAsPredicted(self, fn, *args):
        """The compiled collectives are the report's, in kind and bytes. Returns those."""
        report = sharding_rules.explain(fn, *args, compiled=True)
        compiled = {}
        for collective in report.compiled.collectives:
            compiled[collective.kind] = compiled.get(collective.kind, 0) + collective.bytes
        self.assertEqual(compiled, report.by_collective)
        return compiled

    @parameterized.named_parameters(*FAMILIES)
    def test_kernels_and_their_gradients_move_what_is_predicted(self, fn, expected):
        def gradient(x, cotangent):
            result, backward = jax.vjp(fn, x)
            return result, backward(result * cotangent)

        found = self.assertAsPredicted(gradient, self.half(SHAPE, *XY), self.half(()))
        self.assertEqual({kind.replace("-", "_") for kind in found}, expected)

    @parameterized.parameters("int4", "uint2", "float4_e2m1fn", "float8_e4m3", "float8_e8m0fnu")
    def test_a_dtype_that_nccl_lacks_travels_as_bytes(self, dtype):
        def fn(x):
            return jax.reshard(x, P("x")), jax.reshard(x, P(XY)), jnp.roll(x, 1, 1)

        found = self.assertAsPredicted(fn, abstract(self.mesh, SHAPE, *XY, dtype=dtype))
        self.assertEqual(found["all-gather"], 3 * 4096 * 8192)

    def test_an_op_on_the_hosts_arrays_exchanges_them_between_devices(self):
        def fn(x):
            result = jnp.cumsum(jax.device_put(x, jax.memory.Space.Host), 1)
            return jax.device_put(jax.reshard(result, P("x")), jax.memory.Space.Device)

        self.assertEqual(list(self.assertAsPredicted(fn, self.half(SHAPE, *XY))), ["all-gather"])

    def test_a_masked_write_to_the_hosts_array_compiles(self):
        def fn(x, value):
            x, value = jax.device_put((x, value), jax.memory.Space.Host)
            return jax.device_put(jnp.sort(x).at[1].set(value), jax.memory.Space.Device)

        args = abstract(self.mesh, (8,), "x"), abstract(self.mesh, ())
        self.assertEqual(list(self.assertAsPredicted(fn, *args)), ["all-gather"])

    @parameterized.parameters(*algorithms.CASES)
    def test_an_algorithm_across_shards_compiles_with_no_more_than_is_predicted(self, name):
        fn, arrays = algorithms.CASES[name]
        args = [abstract(self.mesh, x.shape, XY, dtype=x.dtype) for x in arrays(102_400)]
        result = jax.NamedSharding(self.mesh, P(*[XY][: jax.eval_shape(fn, *args).ndim]))
        with sharding_rules.mode("resolve", machine=algorithms.MACHINE):
            report = sharding_rules.explain(jax.jit(fn, out_shardings=result), *args, compiled=True)
        self.assertLessEqual(report.compiled.bytes, report.total_bytes + 64)

    def test_a_max_of_16_bits_is_widened(self):
        report = sharding_rules.explain(lambda x: x.max(1), self.half(SHAPE, *XY), compiled=True)
        self.assertEqual(report.compiled.bytes, 2 * report.total_bytes)

    def test_fsdp_gathers_and_scatters_each_weight_once_in_16_bits(self):
        def loss(layers, x):
            x, _ = lax.scan(lambda x, w: (jnp.tanh(x @ w), None), x, layers)
            return (x * x).astype(np.float32).sum()

        args = self.half((6, 2048, 2048), None, XY), self.half((65536, 2048), XY)
        # At twice the width, to keep the gathered weights is worth just about their memory.
        each = 6 * 2 * 2048**2 * 7 // 8
        found = self.assertAsPredicted(jax.grad(loss), *args)
        self.assertEqual(found, {"all-gather": each, "reduce-scatter": each})

    def test_a_stencil_trades_only_edges(self):
        jitted, args = real_suites.prepared(real_jobs.heat(), "plugin", self.mesh)
        edges = 8 * 2 * 4 * (16384 // 2 + 16384 // 4)
        self.assertEqual(self.assertAsPredicted(jitted, *args)["collective-permute"], edges)

    def test_offloaded_residuals_stay_on_the_host(self):
        policy = jax.checkpoint_policies.save_and_offload_only_these_names(
            names_which_can_be_saved=[],
            names_which_can_be_offloaded=["sums"],
            offload_src="device",
            offload_dst="pinned_host",
        )

        def layer(x, w):
            return jnp.sin(checkpoint_name(jnp.cumsum(x @ w, 0), "sums")), None

        def loss(layers, x):
            return lax.scan(jax.checkpoint(layer, policy=policy), x, layers)[0].astype("f4").sum()

        with jax.set_mesh(self.mesh):
            args = self.half((16, 1024, 1024), None, "x"), self.half((2**18, 1024), XY)
            memory = jax.jit(jax.grad(loss)).lower(*args).compile().memory_analysis()
        residuals = 16 * 2 * 2**18 * 1024 // 8
        self.assertBetween(memory.host_temp_size_in_bytes, residuals, 1.1 * residuals)
        self.assertLess(memory.temp_size_in_bytes, 1.5 * residuals)  # the layers' inputs stay
