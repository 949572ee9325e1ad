"""Results that go to another mesh over the same devices."""

import itertools

import jax
import jax.numpy as jnp
import numpy as np
from absl.testing import parameterized
from jax import P
from jax.sharding import AxisType, Mesh, NamedSharding

from sharding_rules import explain
from tests.helpers import XY, MeshTest, floats

X = floats(16, 32)


class OtherMeshTest(MeshTest):
    def other(self, shape, spec, kind=AxisType.Explicit):
        names = ("a", "b", "c")[: len(shape)]
        mesh = Mesh(self.mesh.devices.reshape(shape), names, (kind,) * len(shape))
        return NamedSharding(mesh, spec)

    @parameterized.parameters(
        ((8,), P("a")), ((8,), P(None, "a")), ((4, 2), P(None, "b")), ((4, 2), P("b", "a")),
        ((2, 2, 2), P(("c", "a"), "b")), ((4, 2), P()),
    )  # fmt: skip
    def test_values_and_bytes(self, shape, spec):
        sources, kinds = (P(XY), P("y", "x"), P(None, "x")), (AxisType.Explicit, AxisType.Auto)
        for source, kind in zip(sources, itertools.cycle(kinds)):
            target, x = self.other(shape, spec, kind), self.put(X, *source)
            fn = jax.jit(lambda x: (2 * x, x.sum(0)), out_shardings=(target, None))
            moved, total = fn(x)
            self.assertEqual(moved.sharding, target)
            for shard in moved.addressable_shards:
                np.testing.assert_array_equal(shard.data, 2 * X[shard.index])
            np.testing.assert_allclose(total, X.sum(0), atol=1e-5)
            report = explain(fn, x, compiled=True)
            self.assertEqual(report.total_bytes, report.compiled.bytes)

    def test_device_put(self):
        target, x = self.other((4, 2), P(None, "b")), self.put(X, XY)
        fn = jax.jit(lambda x: jax.device_put(jnp.sin(x), target))
        np.testing.assert_allclose(fn(x), np.sin(X), atol=1e-6)
        report = explain(fn, x, compiled=True)
        self.assertEqual(report.total_bytes, report.compiled.bytes)
        self.assertBetween(report.total_bytes, 1, X.nbytes / 2)
