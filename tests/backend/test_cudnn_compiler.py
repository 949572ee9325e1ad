"""What XLA's GPU compiler and the real cuDNN make of attention, for H100s that are not there."""

import re
from functools import partial
from unittest import mock

import jax
import jax.numpy as jnp
import numpy as np
import pytest
from absl.testing import parameterized
from jax.sharding import AxisType, Mesh

import sharding_rules
from benchmarks import topologies
from sharding_rules.reports import compiled, explain
from sharding_rules.testing import ConformanceTest
from tests.helpers import abstract

pytestmark = [
    pytest.mark.gpu_compiler,
    pytest.mark.skipif(not topologies.has_gpu_compiler(), reason="It needs JAX's CUDA plugin."),
]
needs_cudnn = pytest.mark.skipif(not compiled.has_cudnn(), reason="It needs cuDNN and libcuda.")

fused = partial(jax.nn.dot_product_attention, implementation="cudnn")
causal = partial(fused, is_causal=True)


def gradient(fn, count=3):
    return jax.grad(lambda *xs: jnp.square(fn(*xs).astype(np.float32)).sum(), range(count))


class CudnnTest(ConformanceTest):
    @property
    def mesh(self):
        return Mesh(np.array(topologies.h100s(8)), ("x",), axis_types=(AxisType.Explicit,))

    def qkv(self, length, batch=1, spec=(None, "x")):
        shapes = [(batch, length, heads, 128) for heads in (3, 1, 1)]
        return [abstract(self.mesh, shape, *spec, dtype=jnp.bfloat16) for shape in shapes]

    @needs_cudnn
    @parameterized.parameters(fused, causal)
    def test_each_permute_of_a_ring_runs_beside_a_call_of_cudnn(self, fn):
        with explain.resolving(), jax.set_mesh(self.mesh):
            text = compiled.of(jax.jit(gradient(fn)).trace(*self.qkv(65536))).as_text()
        bodies = [each for each in text.split("\n\n") if not each.startswith("ENTRY")]
        loops = [each for each in bodies if "__cudnn" in each and "-start(" in each]
        self.assertLen(loops, 2)
        for body in loops:
            starts = list(
                re.finditer(r"(%[\w.-]+) = .*? (?:collective-permute|async)-start\(", body)
            )
            self.assertNotEmpty(starts)
            for start in starts:
                self.assertIn("__cudnn", body[start.end() : body.index(f"-done({start[1]})")])

    @needs_cudnn
    @parameterized.named_parameters(
        ("halo", partial(causal, local_window_size=(1023, 0)), dict(length=65536)),
        ("two_rows_on_each_shard", causal, dict(length=16)),
        ("padding", fused, dict(length=65534, spec=(None, None, None, "x"))),
        ("causal_padding", causal, dict(length=65534, spec=(None, None, None, "x"))),
        ("parts_of_an_axis", causal, dict(length=65536, batch=2)),
    )
    def test_it_compiles_with_the_predicted_bytes(self, fn, sizes):
        report = sharding_rules.explain(gradient(fn), *self.qkv(**sizes), compiled=True)
        # XLA fetches a halo once for both passes, and the report counts it twice.
        self.assertBetween(report.compiled.bytes / report.total_bytes, 0.75, 1.05)

    @needs_cudnn
    def test_a_bias_in_f32(self):
        bias = abstract(self.mesh, (1, 3, 8192, 8192), None, None, "x")
        report = sharding_rules.explain(gradient(causal, 4), *self.qkv(8192), bias, compiled=True)
        self.assertLess(report.compiled.peak_memory, bias.size * 4)

    def test_without_the_library_it_says_what_it_needs(self):
        with mock.patch.object(compiled, "has_cudnn", return_value=False):
            with self.assertRaisesRegex(
                ValueError, "put cuDNN and libcuda.so.1 on LD_LIBRARY_PATH"
            ):
                sharding_rules.explain(fused, *self.qkv(1024), compiled=True)
