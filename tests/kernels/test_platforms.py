"""Each family of kernels on accelerators: lowered for them anywhere, and run where GPUs are."""

import os
import re
from unittest import mock

import jax
import jax.numpy as jnp
import numpy as np
import pytest
from absl.testing import parameterized
from jax import P, lax
from jax.experimental import pallas as pl
from jax.sharding import AbstractMesh, AxisType

import sharding_rules
from sharding_rules.kernels import platform
from sharding_rules.testing import ConformanceTest
from tests.helpers import FAST_LINKS, XY, abstract, floats, make_mesh

MESH = AbstractMesh((2, 4), XY, (AxisType.Explicit,) * 2)
SHAPE, LARGE = (16, 64), (2048, 8192)


def conv(x):
    return lax.conv_general_dilated(x[:, None], jnp.ones((1, 1, 3), x.dtype), (1,), "SAME")


def read(x):
    return lax.dynamic_slice_in_dim(x, 21, 1, 1)


FAMILIES = (
    ("conv", conv, {"collective_permute"}),
    (
        "pool",
        lambda x: lax.reduce_window(x, -np.inf, lax.max, (1, 3), (1, 1), "SAME"),
        {"collective_permute"},
    ),
    ("roll", lambda x: jnp.roll(x, 1, 1), {"collective_permute"}),
    ("stencil", lambda x: x.at[:, 1:-1].add(x[:, 2:] - x[:, :-2]), {"collective_permute"}),
    ("read", read, {"all_reduce"}),
    (
        "write",
        lambda x: lax.dynamic_update_slice_in_dim(x, jnp.ones((len(x), 1), x.dtype), 21, 1),
        set(),
    ),
    ("lookup", lambda x: x[:, np.array([3, 60])], {"all_reduce"}),
    ("cumsum", lambda x: jnp.cumsum(x, 1), {"all_gather"}),
    ("top_k", lambda x: lax.top_k(x, 2)[0], {"all_gather"}),
    ("sort", jnp.sort, {"all_to_all"}),
    ("fft", lambda x: jnp.fft.fft(x).real, {"all_to_all"}),
)


def lowered(fn, name, x):
    with jax.sharding.use_abstract_mesh(x.sharding.mesh):
        return jax.jit(fn).trace(x).lower(lowering_platforms=(name,)).as_text()


class LoweringTest(ConformanceTest):
    @parameterized.named_parameters(*FAMILIES)
    def test_collectives(self, fn, expected):
        for name in ("cuda", "tpu"):
            text = lowered(fn, name, abstract(MESH, LARGE, "x", "y"))
            found = re.findall(r"stablehlo\.(all_\w+|collective_\w+|reduce_scatter)", text)
            self.assertEqual(set(found), expected, name)

    @parameterized.parameters(jnp.bfloat16, jnp.float16, jnp.int16)
    def test_nccl_reads_16_bits_as_two_bytes(self, dtype):
        text = lowered(read, "cuda", abstract(MESH, SHAPE, "x", "y", dtype=dtype))
        self.assertRegex(text, r"(?s)all_reduce.*?\}\) : \(tensor<8x1x2xi8>\)")
        self.enter_context(mock.patch.object(platform, "is_gpu", lambda: True))
        x = np.arange(0, 2**16, 64, np.uint16).reshape(SHAPE) + np.uint16(63)
        with jax.set_mesh(self.mesh):
            got = jax.jit(lambda x: read(x))(jax.device_put(x.view(dtype), P(*XY)))
        is_number = x[:, 21:22].view(dtype) == x[:, 21:22].view(dtype)
        np.testing.assert_array_equal(
            np.asarray(got).view(np.uint16)[is_number], x[:, 21:22][is_number]
        )

    @parameterized.product(size=[1024, 1027], padding=[(1, 1), (4, 6)])
    def test_max_pooling_on_a_tpu_never_selects_padding(self, size, padding):
        """A TPU's kernel, run on CPUs, against a loop that skips the padding as a TPU does."""
        least = np.finfo(np.float32).min
        x = np.resize(np.float32([-np.inf, least, -np.inf, -np.inf, 1, 1, -np.inf]), (7, 1032))
        window = dict(window_dimensions=(1, 3), window_strides=(1, 1), padding=((0, 0), padding))
        weights = 1 + np.arange(7 * (size + sum(padding) - 2), dtype=np.float32).reshape(7, -1)
        expected = np.zeros((7, size), np.float32)
        for (row, place), weight in np.ndenumerate(weights):
            columns = [c for c in place - padding[0] + np.arange(3) if 0 <= c < size]
            if columns:
                expected[row, columns[np.argmax(x[row, columns])]] += weight

        def gradient(x):
            total = lax.select_and_scatter_add_p.bind(
                weights, x[:, :size], select_prim=lax.ge_p, **window
            )
            return lax.with_sharding_constraint(total, P(None, "y"))

        with (
            jax.set_mesh(make_mesh((2, 4))),
            mock.patch.object(platform, "is_tpu", return_value=True),
            sharding_rules.mode("resolve", machine=FAST_LINKS),
        ):
            np.testing.assert_array_equal(
                jax.jit(gradient)(jax.device_put(x, P(None, "y"))), expected
            )

    def test_positions_beside_an_auto_axis_need_no_nested_shard_map(self):
        """Shardy can forget the manual axes round one, and XLA then refuses its PartitionId."""
        mesh = make_mesh(auto="x").abstract_mesh
        text = lowered(lambda x: jnp.cumsum(x, 0), "cpu", abstract(mesh, (16, 8), "y"))
        self.assertIn("all_gather", text)
        self.assertNotIn("partition_id", text)

    def test_a_tpu_kernel_lowers_beside_an_auto_axis(self):
        def double(x_ref, out_ref):
            out_ref[...] = 2 * x_ref[...]

        def call(x):
            return pl.pallas_call(double, jax.ShapeDtypeStruct(x.shape, x.dtype))(x)

        chip = jax.sharding.AbstractDevice("TPU v5 lite", 1, "tpu")
        mesh = AbstractMesh((2, 4), XY, (AxisType.Explicit, AxisType.Auto), abstract_device=chip)
        fn = sharding_rules.shardable("m n -> m n")(call)
        self.assertRegex(
            lowered(fn, "tpu", abstract(mesh, (256, 128), "x")), "tpu_custom_call.*128x128xf32"
        )


@pytest.mark.gpu
class GpuTest(ConformanceTest):
    @parameterized.named_parameters(*(family[:2] for family in FAMILIES))
    def test_values_and_gradients(self, fn):
        if jax.default_backend() != "gpu" or jax.device_count() < 2:
            self.skipTest("It needs two GPUs or more.")
        mesh = make_mesh((1, 2) if jax.device_count() < 4 else (2, 2))
        self.assertConforms(fn, (floats(*SHAPE),), [P(*XY)], mesh=mesh)


class RaggedDotTest(ConformanceTest):
    @parameterized.parameters(
        ("cuda", "", True),
        ("cuda", "--xla_gpu_experimental_use_ragged_dot_fusion=false", True),
        ("cuda", "--xla_gpu_experimental_use_ragged_dot_fusion", False),
        ("cuda", "--xla_gpu_experimental_triton_ragged_dot=true --xla_dump_to=", False),
        ("rocm", "", False),
        ("tpu", "", False),
    )
    def test_it_is_tiled_only_where_the_backend_has_no_kernel(self, name, flags, is_tiled):
        def fn(x):
            return lax.ragged_dot(x, jnp.ones((8, 64, 4)), jnp.full(8, 64))

        with mock.patch.dict(os.environ, XLA_FLAGS=flags):
            text = lowered(fn, name, abstract(MESH, (512, 64), XY))
        self.assertEqual("chlo.ragged_dot" not in text, is_tiled)
