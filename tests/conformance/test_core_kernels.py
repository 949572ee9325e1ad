"""`pl.kernel` and `plgpu.kernel`, which have no block specs."""

import importlib
import re
import unittest

import jax
import jax.numpy as jnp
import numpy as np
from absl.testing import parameterized
from jax import P
from jax.experimental import pallas as pl
from jax.experimental.pallas import tpu as pltpu
from jax.sharding import AbstractDevice, AbstractMesh, AxisType

from sharding_rules import GatherWarning, explain, mode, shardable
from tests.helpers import XY, MeshTest, abstract, collectives, floats

needs_mapping = unittest.skipIf(jax.__version_info__ < (0, 12), "Stock JAX cannot map it.")


def centred(x):
    """Each row less the mean of all, so it needs them whole."""

    def body(x_ref, out_ref):
        out_ref[...] = x_ref[...] - x_ref[...].mean(0, keepdims=True)

    if jax.__version_info__ < (0, 12):
        cores = pltpu.create_tensorcore_mesh("core", num_cores=1)
    else:
        cores = pltpu.TensorCoreMesh(axis_name="core", num_cores=1)
    return pl.kernel(body, out_type=jax.typeof(x), mesh=cores, interpret=True)(x)


class CoreKernelTest(MeshTest):
    @parameterized.parameters((P(),), (P(XY),), (P(*XY),))
    def test_it_runs_on_whole_operands(self, spec):
        x = floats(16, 128)
        got = jax.jit(centred)(jax.device_put(x, spec))
        np.testing.assert_allclose(got, x - x.mean(0), atol=1e-6)

    def test_a_gather_is_warned_of(self):
        with mode("resolve", warn_bytes=1000), self.assertWarns(GatherWarning):
            jax.jit(centred).lower(self.f32((1024, 128), XY))

    @needs_mapping
    @parameterized.named_parameters(
        ("once", jax.vmap(centred), (16, 8, 128), P(XY)),
        ("twice", jax.vmap(jax.vmap(centred)), (2, 4, 8, 128), P(*XY)),
    )
    def test_a_mapped_dim_stays_sharded(self, fn, shape, spec):
        x = floats(*shape)
        placed = jax.device_put(x, spec)
        np.testing.assert_allclose(jax.jit(fn)(placed), x - x.mean(-2, keepdims=True), atol=1e-6)
        self.assertEqual(collectives(fn, placed), {})

    def test_shardable_divides_it(self):
        fn = shardable("rows columns -> rows columns", whole="rows")(centred)
        x = floats(8, 1024)
        placed = self.put(x, None, XY)
        np.testing.assert_allclose(jax.jit(fn)(placed), x - x.mean(0), atol=1e-6)
        self.assertEqual(explain(fn, placed).total_bytes, 0)


def on_gpu(x):
    plgpu = importlib.import_module("jax.experimental.pallas.mosaic_gpu")

    def body(x_ref, out_ref):
        out_ref[...] = x_ref[...] + 1

    return plgpu.kernel(body, out_type=jax.ShapeDtypeStruct(x.shape, x.dtype))(x)


@needs_mapping
class GpuKernelTest(MeshTest):
    @parameterized.named_parameters(
        ("whole", on_gpu, (1024,), "1024xf32"),
        ("mapped", jax.vmap(on_gpu), (16, 128), "2x128xf32"),
        ("shardable", shardable("n -> n")(on_gpu), (1024,), "128xf32"),
    )
    def test_it_is_lowered_for_each_devices_block(self, fn, shape, block):
        device = AbstractDevice("NVIDIA H100 80GB HBM3", 1, "cuda")
        mesh = AbstractMesh((8,), ("x",), (AxisType.Explicit,), abstract_device=device)
        with jax.set_mesh(None), jax.sharding.use_abstract_mesh(mesh):
            traced = jax.jit(fn).trace(abstract(mesh, shape, "x", dtype=jnp.float32))
            text = traced.lower(lowering_platforms=("cuda",)).as_text()
        self.assertEqual(re.search(r"@mosaic_gpu.*-> \(?tensor<(\w+)>", text)[1], block)
