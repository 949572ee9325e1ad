"""Sizes, dtypes, memory spaces and flags at the edge of what stock JAX runs."""

import jax
import jax.numpy as jnp
import numpy as np
from absl.testing import absltest, parameterized
from jax import P, lax
from jax._src import config, pjit
from jax.experimental.layout import Layout
from jax.sharding import AbstractMesh, AxisType, NamedSharding

from sharding_rules import shardable
from sharding_rules.testing import ConformanceTest, assert_same_values
from tests.fuzz import schedules
from tests.helpers import XY, MeshTest, abstract, collectives, floats, ints, make_mesh

X, BOTH = floats(8, 16), P("x", "y")

MOVES = {
    "strided": lambda x: x[::2],
    "uneven_slice": lambda x: x[3:6],
    "read": lambda x: lax.dynamic_slice_in_dim(x, jnp.asarray(5, int), 4),
    "write": lambda x: lax.dynamic_update_slice_in_dim(x, x[:3], jnp.asarray(7, int), 0),
    "roll": lambda x: jnp.roll(x, 1),
    "flip": lambda x: x[::-1],
    "join": lambda x: lax.concatenate([x, x[:8]], 0),
}


class HugeTest(MeshTest):
    @parameterized.parameters(*MOVES)
    def test_a_dim_of_four_billion_lowers(self, name):
        x = abstract(self.mesh, (2**32,), XY, dtype=np.int8)
        with jax.enable_x64(name in ("read", "write")):  # JAX's own need, for their indices
            self.assertIn("sdy.manual_computation", jax.jit(MOVES[name]).lower(x).as_text())

    def test_a_block_write_beyond_two_billion_is_scheduled(self):
        x, half = (self.f32((2, size), None, "y") for size in (3 * 2**30, 3 * 2**29))
        lowered = jax.jit(lambda x, half: x.at[:, 3 * 2**29 :].set(half) + 1).lower(x, half)
        self.assertSpec(lowered.out_info, P(None, "y"))

    def test_reads_past_two_billion_find_their_shard(self):
        size = 2**31 + 2**29

        def read(ids):
            own = lambda: jnp.full(size // 8, lax.axis_index(XY) + 1, jnp.int8)  # noqa: E731
            x = jax.shard_map(own, out_specs=P(XY))()
            return x[ids], lax.dynamic_slice_in_dim(x, ids[1], 2), x[size - 3 :]

        with jax.enable_x64(True):
            found = jax.jit(read)(np.array([3, 7 * size // 8 - 1, size - 8]))
        self.assertEqual([x.tolist() for x in found], [[1, 7, 8], [7, 8], [8, 8, 8]])


class DtypeTest(ConformanceTest):
    @parameterized.product(
        name=list(MOVES), dtype=("float8_e8m0fnu", "float4_e2m1fn", "int4", "key")
    )
    def test_moves_keep_every_bit(self, name, dtype):
        if dtype == "key":
            x = jax.random.split(jax.random.key(0), 16)
        else:
            x = (2.0 ** (np.arange(16) % 3)).astype(jnp.dtype(dtype))
        actual = jax.jit(MOVES[name])(jax.device_put(x, NamedSharding(self.mesh, P("y"))))
        expected = MOVES[name](jnp.asarray(x))
        plain = jax.random.key_data if dtype == "key" else lambda y: np.asarray(y).astype("f4")
        np.testing.assert_array_equal(plain(actual), plain(expected))

    @parameterized.parameters((jnp.float16, 2.0**15), (jnp.float8_e4m3fn, 256.0))
    def test_partial_sums_of_narrow_floats_do_not_overflow(self, dtype, large):
        x = np.repeat([[large, large, -large, -large]], 4, 1).astype(dtype)
        w, taps = np.ones((16, 2), dtype), np.ones((2, 16, 1), dtype)

        def fn(x, w, taps):
            return x @ w, lax.conv(x[:, :, None], taps, (1,), "VALID")

        specs = [P(None, "y"), P("y"), P(None, "y")]
        self.assertConforms(fn, (x, w, taps), specs, transforms=())
        with jax.set_mesh(self.mesh):
            x, w, _ = jax.device_put([x, w, taps], specs)
            np.testing.assert_array_equal(np.asarray(jnp.dot(x, w, out_sharding=P()), "f4"), 0)

    @parameterized.product(spec=(P("x", "y"), P(None, XY), P("x")))
    def test_the_initial_value_of_a_reduce_counts_once(self, spec):
        def fn(x):
            return lax.reduce(x, np.int32(100), lambda a, b: a + b + 0, (0, 1))

        x = ints(9, 8, 16)
        actual = jax.jit(fn)(jax.device_put(x, NamedSharding(self.mesh, P(*spec))))
        self.assertEqual(actual, x.sum() + 100)


class PackedTest(ConformanceTest):
    """XLA garbles these on a CPU, so NumPy gives the expected values."""

    @parameterized.product(dtype=(jnp.int2, jnp.uint2), spec=(P("x", "y"), P()))
    def test_sort(self, dtype, spec):
        x = ints(4, 6, 20).astype(dtype)
        actual = jax.jit(lambda x: jnp.sort(x, 0))(
            jax.device_put(x, NamedSharding(self.mesh, spec))
        )
        np.testing.assert_array_equal(np.asarray(actual, int), np.sort(x.astype(int), 0))

    @parameterized.parameters(jnp.int2, jnp.uint2)
    def test_beside_an_auto_axis(self, dtype):
        def fn(x, y, mask, start):
            written = lax.dynamic_update_slice(x, y, [start])
            return jnp.where(mask, written, x), x.at[np.array([4, 1])].add(y[:2])

        x, y, mask = ints(4, 6).astype(dtype), (np.arange(6) + 1).astype(dtype), np.arange(6) < 5
        with jax.set_mesh(make_mesh((2, 2), auto=("y",))):
            args = jax.device_put([x, y, mask], [P("y"), P("y"), P("x")])
            selected, added = jax.jit(fn)(*args, 0)
        np.testing.assert_array_equal(np.asarray(selected), np.where(mask, y, x))
        x[[4, 1]] += y[:2]
        np.testing.assert_array_equal(np.asarray(added), x)

    def test_a_conv_of_4_bit_floats_over_sharded_features(self):
        def fn(x, w):
            numbers = lax.ConvDimensionNumbers((2, 0, 3, 1), (0, 1, 2, 3), (0, 1, 2, 3))
            return lax.conv_general_dilated(x, w, (1, 2), [(4, 4), (0, 0)], None, (2, 1), numbers)

        args = [ints(2, *shape).astype(jnp.float4_e2m1fn) for shape in ((8, 5, 8, 1), (3, 8, 5, 1))]
        self.assertConforms(fn, args, [P("y", None, "x"), P(None, "y")], transforms=())


class NoZeroTest(ConformanceTest):
    @parameterized.parameters(range(8))
    def test_a_scatter_adds_in_a_dtype_that_has_no_zero(self, seed):
        ones, indices = np.ones(7, jnp.float8_e8m0fnu), np.arange(7, dtype=np.int32)
        args, specs = (ones, indices, ones, floats(8)), [P(), P(), P(), P("y")]
        with schedules.at_random(seed):
            self.assertConforms(lambda x, i, u, y: (x.at[i].add(u), y), args, specs, transforms=())


class PlatformTest(MeshTest):
    def lowered(self, fn, x, name):
        mesh = AbstractMesh((2, 4), XY, (AxisType.Explicit,) * 2)
        with jax.set_mesh(None), jax.sharding.use_abstract_mesh(mesh):
            x = abstract(mesh, x.shape, "x", "y", dtype=x.dtype)
            return jax.jit(fn).trace(x).lower(lowering_platforms=(name,)).as_text()

    def test_workarounds_go_by_the_platform_and_not_by_the_mesh(self):
        x = X.astype(jnp.bfloat16)
        for name in ("cpu", "tpu", "cuda"):
            text = self.lowered(jnp.sort, x, name)
            self.assertEqual("optimization_barrier" in text, name == "cpu")
            self.assertEqual("bitcast_convert" in text, name == "cpu")
        for_tpu = jax.jit(jnp.sort).trace(self.put(x, "x", "y")).lower(lowering_platforms=("tpu",))
        self.assertNotIn("optimization_barrier", for_tpu.as_text())


class StorageTest(MeshTest):
    @parameterized.named_parameters(
        ("slice", lambda x: x[:4]), ("max", lambda x: x.max(0)), ("cumsum", lambda x: x.cumsum(0))
    )
    def test_an_operand_on_the_host(self, fn):
        x = jax.device_put(X, NamedSharding(self.mesh, BOTH, memory_kind="pinned_host"))
        actual = jax.jit(lambda x: jax.device_put(fn(x), jax.memory.Space.Device))(x)
        assert_same_values(actual, fn(X))

    @absltest.skipUnless(hasattr(pjit, "explicit_layout"), "needs jax 0.12")
    def test_a_stated_layout(self):
        fn = pjit.explicit_layout(lambda x: (x[:, 4:8], x[1:]), in_layouts=Layout((1, 0)))
        assert_same_values(jax.jit(fn)(self.put(X, "x", "y")), (X[:, 4:8], X[1:]))

    def test_an_operand_typed_with_no_mesh_is_not_taken_for_replicated(self):
        def fn(a, b, w):
            scales = jnp.ones((64, 2), jnp.float8_e8m0fnu), jnp.ones((2, 128), jnp.float8_e8m0fnu)
            wide = lax.scaled_dot(
                a, b, lhs_scale=scales[0], rhs_scale=scales[1], preferred_element_type=np.float32
            )
            return jnp.dot(wide, w, out_sharding=P("x"))

        a = abstract(self.mesh, (64, 64), "x", dtype=jnp.float8_e4m3fn)
        b = abstract(self.mesh, (64, 128), None, "y", dtype=jnp.float8_e4m3fn)
        self.assertEqual(collectives(fn, a, b, self.f32((128, 16), "y")), {"all-reduce": 3072})


class FlagTest(MeshTest):
    def test_strict_promotion_in_x64(self):
        def fn(x):
            pooled = lax.reduce_window(x, np.float32(1), lambda a, b: a * b, (1, 3), (1, 1), "SAME")
            return pooled, x[:, 3:6], lax.top_k(x, 2)

        with jax.enable_x64(True), jax.numpy_dtype_promotion("strict"):
            self.assertConforms(fn, (X,), [BOTH], transforms=())

    @absltest.skipUnless(hasattr(config, "jax_partitioning"), "needs jax 0.12")
    def test_under_jax_partitioning(self):
        def fn(x, key):
            ranked = shardable("m n -> m n", whole="n")(jnp.sort)(x)
            return jax.random.bits(key, x.shape) + x, lax.cumsum(x, 1), x[:, 1:], ranked

        args = ints(9, 8, 16).astype(np.uint32), jax.random.key(0)
        with jax.set_mesh(None):
            expected = fn(*args)
        with config.jax_partitioning(True):
            assert_same_values(jax.jit(fn)(self.put(args[0], "x", "y"), args[1]), expected)

    @parameterized.product(spec=(P("y"), P(None, "y")))
    def test_sorted_indices_stay_sorted(self, spec):
        def fn(table, ids):
            rows = table.at[ids].get(indices_are_sorted=True, mode="fill", fill_value=7)
            return table.at[ids].add(rows, indices_are_sorted=True, mode="drop")

        ids = np.array([0, 1, 1, 4, 7, 9], np.int32)
        text = jax.jit(fn).lower(self.put(X, *spec), ids).as_text()
        self.assertEqual(text.count("indices_are_sorted = true"), 2)
        self.assertConforms(fn, (X, ids), [P(*spec), P()], transforms=())
