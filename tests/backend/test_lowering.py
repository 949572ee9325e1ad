"""What an op keeps when it is lowered as a kernel."""

from unittest import mock

import jax
import jax.numpy as jnp
import numpy as np
from absl.testing import parameterized
from jax import lax
from jax.experimental import xla_metadata

import sharding_rules
from sharding_rules import private
from sharding_rules.kernels import platform
from sharding_rules.testing import assert_same_values
from tests.helpers import XY, MeshTest, floats

X = floats(8, 16)


class LoweringTest(MeshTest):
    def test_on_a_tpu_an_edge_window_of_infinities_keeps_its_gradient(self):
        self.enter_context(mock.patch.object(platform, "is_tpu", lambda: True))
        window = (1, 3), (1, 1), ((0, 0), (1, 1))
        x = np.where(np.arange(16) < 3, -np.inf, X).astype(np.float32)
        with jax.set_mesh(None):  # this op never selects padding, as a TPU's does not
            expected = private.select_and_scatter(x, lax.ge, *window, X, np.float32(0), lax.add)

        def pull_back(x, cotangent):
            return jax.vjp(lambda x: lax.reduce_window(x, -np.inf, lax.max, *window), x)[1](
                cotangent
            )

        assert_same_values(
            jax.jit(pull_back)(self.put(x, "x", "y"), self.put(X, "x", "y")), expected
        )

    def test_on_a_cpu_a_weight_is_gathered_only_when_its_layer_is_reached(self):
        def fn(x, weights):
            for w in weights:
                x = jnp.tanh(x @ w)
            return x

        x, w = self.f32((2**14, 1024), "x"), self.f32((1024, 1024), XY)
        with sharding_rules.mode("resolve", machine="v5p"):
            traced = jax.jit(fn).trace(x, [w] * 16)
            self.assertNotIn("barrier", traced.lower(lowering_platforms=("cuda",)).as_text())
            scratch = traced.lower().compile().memory_analysis().temp_size_in_bytes
        if jax.__version_info__ < (0, 12):
            self.skipTest("This XLA drops barriers before it orders the ops.")
        self.assertLess(scratch, 8 * 4 * 1024**2)

    @parameterized.named_parameters(
        ("metadata", lambda: xla_metadata.set_xla_metadata(mine="yes"), "mine"),
        ("compute_on", lambda: private.annotated((None, "device_host")), "_xla_compute_type"),
    )
    def test_an_annotation_stays_on_the_op_itself(self, annotation, attribute):
        def fn(x):
            with annotation():
                return lax.reduce_window(x, -np.inf, lax.max, (1, 3), (1, 1), "SAME")

        lines = jax.jit(fn).lower(self.put(X, "x", "y")).as_text().splitlines()
        marked = [line for line in lines if attribute in line]
        self.assertTrue(any("tensor<4x6xf32>" in line for line in marked), marked)
        self.assertFalse([line for line in marked if "permute" in line or "select" in line])
