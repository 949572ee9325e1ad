"""The kernels and moves, for every dtype and kind of mesh."""

import contextlib

import jax
import jax.numpy as jnp
import numpy as np
import pytest
from absl.testing import parameterized
from jax import P, lax
from jax.sharding import AxisType, NamedSharding

from sharding_rules.testing import ConformanceTest, assert_same_values
from tests.fuzz import schedules
from tests.helpers import XY, floats, ints, make_mesh

BOTH = P("x", "y")


def move_about(x, start):
    """Ops that only move data, one for each kernel and collective."""
    return [
        lax.dynamic_slice_in_dim(x, start, 3, 1),
        lax.dynamic_slice_in_dim(x, start, 4, 1),
        lax.dynamic_update_slice_in_dim(x, x[:, :3], start, 1),
        x[:, 1:13],
        x[:, start * np.arange(2)],
        x.at[:, start].set(x[:, 0]),
        jnp.concatenate([x, x], 1),
        x[:, ::-1],
        x.reshape(-1),
        lax.select(jnp.eye(8, 8, dtype=bool), x[:, :8], x[:, :8].T),
        jnp.broadcast_to(x, (2, *x.shape)),
    ]


def compute(x, w):
    """Ops that need a halo or a reduction."""
    y = lax.conv_general_dilated(x, w, (1,), "SAME", dimension_numbers=("NWC", "WIO", "NWC"))
    total = lax.reduce_window(y, np.zeros((), y.dtype), lax.add, (1, 3, 1), (1, 2, 1), "SAME")
    return (
        total,
        jnp.cumsum(x, 1),
        lax.dynamic_slice_in_dim(x, 7, 3, 1),
        jnp.einsum("nwc,nwd->cd", x, x),
    )


class DtypeTest(ConformanceTest):
    @parameterized.product(
        dtype=[jnp.bfloat16, np.float32, np.int8, bool, np.complex64, jnp.float8_e4m3fn],
        auto=[(), ("x",)],
    )
    @pytest.mark.slow
    def test_moving_keeps_every_bit(self, dtype, auto):
        x = np.where(floats(8, 16) > 0, 3 * floats(8, 16), -0.0).astype(dtype)
        mesh = make_mesh(auto=auto)
        with jax.set_mesh(mesh):
            actual = jax.jit(move_about)(jax.device_put(x, NamedSharding(mesh, BOTH)), 7)
        for got, want in zip(actual, jax.jit(move_about)(x, 7), strict=True):
            self.assertEqual(np.asarray(got).tobytes(), np.asarray(want).tobytes())

    def test_keys(self):
        keys = jax.random.split(jax.random.key(0), (8, 16))
        self.assertConforms(move_about, (keys, np.int32(7)), [BOTH, P()], transforms=("vmap",))

    @parameterized.product(dtype=[jnp.bfloat16, np.int32, np.complex64], auto=[(), ("x",)])
    @pytest.mark.slow
    def test_arithmetic(self, dtype, auto):
        args = np.round(floats(4, 16, 2)).astype(dtype), np.round(floats(3, 2, 4)).astype(dtype)
        self.assertConforms(
            compute, args, [BOTH, P()], mesh=make_mesh(auto=auto), transforms=("grad", "vmap")
        )

    def test_reduce_scatter_of_a_complex_constant(self):
        def fn():
            a, b = (jnp.zeros((8, 8), np.complex64, out_sharding=s) for s in (P(None, "y"), P("y")))
            return jnp.matmul(a, b, out_sharding=P("y"))

        with jax.set_mesh(self.mesh):
            product = jax.jit(fn)()
        np.testing.assert_array_equal(product, np.zeros((8, 8)))

    @pytest.mark.slow
    def test_x64(self):
        with jax.enable_x64(True):
            self.assertConforms(
                move_about, (floats(8, 16).astype(np.float64), np.int64(7)), [BOTH, P()]
            )
            self.assertConforms(
                compute, (floats(4, 16, 2).astype(np.float64), np.ones((3, 2, 4))), [BOTH, P()]
            )


class MeshKindsTest(ConformanceTest):
    @parameterized.parameters(((8, 1),), ((1, 4),), ((1, 1),))
    def test_axes_of_size_one_stay_in_types(self, shape):
        specs = [BOTH, BOTH, P("x", "y" if shape[1] == 1 else None), P()]
        args = floats(8, 16, 2), floats(3, 2, 4)
        self.assertConforms(compute, args, [BOTH, P(None, None, "y")], specs, mesh=make_mesh(shape))

    @parameterized.parameters(0, 1, 1102007)  # the last ends one branch in a move, one in an op
    def test_branches_agree_on_an_axis_of_size_one(self, seed):
        def fn(x, other, flag):
            return lax.cond(flag > 0, lambda: x, lambda: other + other)

        mesh = jax.make_mesh((3, 1, 2), ("x", "y", "z"), devices=jax.devices()[:6])
        x = ints(9, 5, 24, 6, 8).astype(np.uint32)
        specs = [P(None, ("z", "x"), None, "y"), P(None, "x", "z", "y"), P()]
        with schedules.at_random(seed):
            self.assertConforms(fn, (x, x + 1, np.int32(1)), specs, mesh=mesh, transforms=())

    def test_a_stretched_dim_that_carries_an_axis_of_size_one(self):
        def fn(x):
            return jnp.broadcast_to(x, (8, 4))

        self.assertConforms(fn, (floats(8, 1),), [BOTH], BOTH, mesh=make_mesh((8, 1)))

    def test_without_set_mesh(self):
        args = floats(8, 16, 2), floats(3, 2, 4)
        specs = P(XY), P(None, None, "y")
        placed = [
            jax.device_put(x, NamedSharding(self.mesh, s)) for x, s in zip(args, specs, strict=True)
        ]
        gradient = jax.jit(jax.grad(lambda *xs: compute(*xs)[0].sum(), (0, 1)))
        for fn in (compute, jax.jit(compute), gradient):
            actual = fn(*placed)
            assert_same_values(actual, fn(*args))
            self.assertSpec(actual[0], P(XY))

    def test_an_all_to_all_of_arrays_joined_from_different_layouts(self):
        def fn(a, b):
            return jnp.sort(jnp.concatenate([a.T, b]))

        args, specs = (floats(8, 4), floats(4, 8)), [P("x"), P(None, "x")]
        self.assertConforms(fn, args, specs, P(None, "x"))

    @pytest.mark.slow
    def test_a_mixed_mesh_whose_conv_xla_would_split_by_halos(self):
        def fn(x, w):
            return lax.conv_general_dilated(x, w, (1,), [(0, 1)], rhs_dilation=(3,))

        gradient = jax.grad(lambda x, w: jnp.square(fn(x, w)).sum(), (0, 1))
        args, specs = (floats(24, 1, 16), floats(3, 1, 2)), [P(None, None, "x"), P()]
        self.assertConforms(gradient, args, specs, mesh=make_mesh(auto=("y",)), transforms=["grad"])

    def test_an_fft_with_an_auto_axis_on_a_later_batch_dim(self):
        mesh = make_mesh(auto=("x",))
        self.assertConforms(jnp.fft.fft, (floats(8, 12, 24),), [P(None, "x", "y")], mesh=mesh)

    def test_batch_groups_on_an_auto_axis(self):
        def fn(x, w):
            numbers = lax.ConvDimensionNumbers((0, 1, 2, 3), (1, 3, 2, 0), (0, 3, 1, 2))
            padding = [(1, 2), (0, 0)]
            return lax.conv_general_dilated(
                x, w, (1, 2), padding, dimension_numbers=numbers, batch_group_count=2
            ).reshape(12, 8)

        args, specs = (floats(2, 6, 12, 8), floats(1, 2, 4, 6)), [P("y", "x"), P(None, "y", "x")]
        self.assertConforms(fn, args, specs, mesh=make_mesh((2, 2), auto=("y",)), transforms=())

    def test_indexing_with_auto_axes_on_the_indexed_dim_and_another(self):
        def fn(table, ids):
            return table[ids], table.at[ids].max(table[:8] + 1)

        kinds = AxisType.Auto, AxisType.Auto, AxisType.Explicit
        mesh, args = jax.make_mesh((2, 2, 2), tuple("abc"), kinds), (floats(16, 8), ints(16, 8))
        self.assertConforms(fn, args, [P("a", "b"), P("c")], mesh=mesh, transforms=["grad"])

    def test_feature_groups_whose_kernel_alone_is_on_an_auto_axis(self):
        def fn(x, w):
            numbers = ("NWC", "WIO", "NWC")
            return lax.conv_general_dilated(x, w, (3,), [(2, 2)], None, None, numbers, 4)

        args, specs = (floats(4, 2, 8), floats(3, 2, 8)), [P(None, "y"), P(None, None, "x")]
        self.assertConforms(fn, args, specs, mesh=make_mesh((2, 2), auto=("x",)), transforms=())

    @parameterized.parameters((2, 3), (3, 2))
    def test_an_auto_axis_before_an_explicit_one_of_another_prime_size(self, *sizes):
        args = ints(2, 6, 12), floats(6, 12), floats(6, 12, seed=1)
        specs, mesh = [P(), P(None, XY), P("x")], make_mesh(sizes, auto=("x",))
        self.assertConforms(lax.select_n, args, specs, P(None, "y"), mesh=mesh, transforms=())

    def test_an_eager_gradient_through_an_empty_array_beside_an_auto_axis(self):
        def loss(x):
            whole, empty = jnp.split(x, [3], 1)
            return jnp.square(whole).sum() + empty.sum()

        with jax.set_mesh(make_mesh(auto=("y",))):
            actual = jax.grad(loss)(jax.device_put(floats(4, 3), P("x")))
        self.assertSpec(actual, P("x"))
        np.testing.assert_array_equal(actual, 2 * floats(4, 3))

    @parameterized.product(auto=[(), ("y",)], seed=[0, 1])
    def test_an_empty_array_moves_through_loops_and_branches(self, auto, seed):
        def fn(x, empty):
            total = lax.fori_loop(0, 2, lambda _, c: c + empty, np.zeros((4, 0), np.float32))
            total = lax.cond(x[0, 0] > 0, lambda: total, lambda: jnp.zeros((4, 0)))
            stacked = lax.scan(lambda c, row: (c, row), 0, total)[1]
            return jnp.concatenate([stacked, x], 1) + total.sum(1, keepdims=True)

        args, mesh = (floats(4, 8), floats(4, 0)), make_mesh(auto=auto)
        with schedules.at_random(seed) if seed else contextlib.nullcontext():
            self.assertConforms(fn, args, [BOTH, P("x")], mesh=mesh, transforms=("eager", "vmap"))

    def test_empty_operands(self):
        def fn(x, empty):
            return jnp.concatenate([empty, x], 1), jnp.pad(empty, ((0, 0), (1, 3))), empty @ empty.T

        self.assertConforms(fn, (floats(8, 16), floats(8, 0)), [BOTH, P("y", "x")])
