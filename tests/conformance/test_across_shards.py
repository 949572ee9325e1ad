"""Ops that need a dim whole on one device, and have an algorithm for its shards."""

import warnings
from functools import partial

import jax
import jax.numpy as jnp
import numpy as np
import pytest
from absl.testing import parameterized
from jax import P, lax
from jax.experimental import jet
from jax.scipy import linalg

from sharding_rules import Link, Machine, ScheduleWarning, explain, mode
from sharding_rules.testing import assert_same_values
from tests.helpers import DEAR_LINKS, FAST_LINKS, XY, MeshTest, floats, ints, make_mesh

DEAR_MEMORY = Machine(flops=16e9, memory=2**40, memory_bandwidth=1e9, link=Link(1e9, 0))
"""It takes an algorithm across shards at the sizes of a test."""

FREE_LINKS = Machine(flops=1e9, memory=2**40, memory_bandwidth=1e6, link=Link(1e12, 0))


class AcrossTest(MeshTest):
    def setUp(self):
        super().setUp()
        self.enter_context(mode("resolve", machine=DEAR_MEMORY))
        self.enter_context(warnings.catch_warnings(action="error", category=ScheduleWarning))

    def both(self, method, fn, args, specs, mesh=None):
        """One device's results and the mesh's, for a program whose report must show `method`."""
        mesh = mesh or self.mesh
        with jax.set_mesh(None):
            expected = jax.jit(fn)(*args)
        with jax.set_mesh(mesh):
            placed, jitted = list(map(jax.device_put, args, specs)), jax.jit(fn)
            self.report = explain(jitted, *placed)
            if method:
                self.assertRegex(" ".join(row.method for row in self.report.rows), method)
            return jitted(*placed), expected

    def assertRuns(self, method, fn, args, specs, mesh=None):
        assert_same_values(*self.both(method, fn, args, specs, mesh), "")

    def assertSameBits(self, found, expected):
        for a, b in zip(*map(jax.tree.leaves, (found, expected)), strict=True):
            a, b = (np.where(x != x, x.dtype.type(1), x) for x in map(np.asarray, (a, b)))
            np.testing.assert_array_equal(a.view(np.uint8), b.view(np.uint8))
        assert_same_values(found, expected, "")


def awkward(size, dtype=np.float32):
    """Ties, zeros of both signs, infinities and NaNs."""
    special = np.float32([0.0, -0.0, np.inf, -np.inf, np.nan, -np.nan, 1, -1])
    return np.where(ints(3, size) == 0, special[ints(8, size)], floats(size)).astype(dtype)


class OrderTest(AcrossTest):
    @parameterized.product(count=[2, 3, 5, 6, 7, 8], dtype=[np.float32, jnp.bfloat16])
    def test_sort_is_stable_on_any_number_of_shards(self, count, dtype):
        x, mesh = awkward(count * 512, dtype), make_mesh((1, count))
        with mode("resolve", machine=FREE_LINKS):
            self.assertSameBits(*self.both("merge", jnp.sort, [x], [P("y")], mesh))

    @parameterized.named_parameters(
        ("argsort", lambda x, k: jnp.argsort(x)),
        ("descending", lambda x, k: jnp.argsort(x, descending=True)),
        ("two_keys", lambda x, k: lax.sort((k, x, -x), num_keys=2)),
        ("integers", lambda x, k: lax.sort((k, k % 3), num_keys=2)),
        ("complex", lambda x, k: jnp.sort(lax.complex(k.astype(x.dtype), jnp.nan_to_num(x)))),
        ("booleans", lambda x, k: lax.sort((k > 2, x), num_keys=1)),
    )
    def test_sort_with_ties(self, fn):
        with mode("resolve", machine=FREE_LINKS):
            self.assertSameBits(
                *self.both("merge", fn, [awkward(4096), ints(5, 4096)], [P(XY)] * 2)
            )

    def test_an_unstable_sort_leaves_ties_as_one_device_does(self):
        with mode("resolve", machine=FREE_LINKS):
            self.assertRuns(None, jax.grad(jnp.median), [np.float32(ints(5, 4096))], [P(XY)])

    def test_only_one_row_of_a_sort_has_a_negative_zero(self):
        x = np.stack([awkward(4096), floats(4096)])
        with mode("resolve", machine=FREE_LINKS):
            self.assertSameBits(*self.both("merge", jnp.sort, [x], [P("x", "y")]))

    def test_a_lone_sort_that_can_move_its_axes_is_not_gathered_to_save_a_collective(self):
        with mode("resolve", machine="cpu"):
            self.assertRuns("all-to-all", jnp.sort, [floats(64, 64)], [P(*XY)])

    def test_searchsorted_beside_an_axis_of_size_one(self):
        args = np.sort(floats(64)), floats(2)
        self.assertRuns(None, jnp.searchsorted, args, [P(("y", "x")), P()], make_mesh((1, 4)))

    def test_sort_under_transforms(self):
        self.assertConforms(jnp.sort, [floats(4096)], [P(XY)], P(XY))

    @parameterized.product(
        options=[
            {"q": 0.5}, {"q": np.float32([0, 0.3, 1]), "keepdims": True},
            {"q": 0.9, "method": "nearest"},
        ],
        dtype=[np.float32, np.float16, np.int32],
    )  # fmt: skip
    def test_quantiles_by_counting(self, options, dtype):
        x = (9 * floats(8192, 3)).astype(dtype)
        x[5, 1] = np.nan if dtype != np.int32 else 0
        self.assertRuns("counting", partial(jnp.quantile, axis=0, **options), [x], [P(XY)])

    @parameterized.named_parameters(
        ("median", lambda x: jnp.nanmedian(x[:, 1])),
        ("mapped", jax.vmap(jnp.nanmedian, 1)),
        ("columns", partial(jnp.nanquantile, q=np.float32([0, 0.3, 1]), axis=0)),
        ("keepdims", partial(jnp.nanpercentile, q=90, axis=0, keepdims=True, method="lower")),
    )
    def test_quantiles_that_skip_nans_by_counting(self, fn):
        x = np.stack([floats(8192), awkward(8192), np.full(8192, np.nan, np.float32)], 1)
        method = "counting" if jax.__version_info__ >= (0, 12) else "counting|merge"
        self.assertRuns(method, fn, [x], [P(XY)])

    @parameterized.named_parameters(
        ("returned", lambda y: y != y),
        ("along_rows", lambda y: lax.convert_element_type(y != y, int).sum(1)),
        ("with_another", lambda y: (y != jnp.float32(ints(3, 1024, 2))).sum(0)),
    )
    def test_a_sort_stays_if_its_order_is_also_read(self, other):
        def fn(x):
            y = lax.sort(x, 0)
            return y[np.int32([5, 500])], other(y)

        self.assertRuns(None, fn, [awkward(2048).reshape(1024, 2)], [P(XY)])

    @parameterized.parameters(np.int16, np.uint32, np.float32)
    def test_some_ranks_of_a_sort(self, dtype):
        x = np.nan_to_num(awkward(8192), posinf=9, neginf=-9) * 99
        x = awkward(8192) if dtype == np.float32 else x.astype(np.int32).astype(dtype)
        ranks = np.int32([[0], [4000], [7000], [8191], [9999]])
        numbers = lax.GatherDimensionNumbers((), (0,), (0,))
        fn = lambda x: lax.gather(lax.sort(x), ranks, numbers, (1,), mode="clip")  # noqa: E731
        self.assertRuns("counting", fn, [x], [P(XY)])

    @parameterized.parameters(jnp.median, jnp.nanmedian, partial(jnp.percentile, q=30, axis=0))
    @pytest.mark.slow
    def test_statistics_under_transforms(self, fn):
        self.assertConforms(fn, [floats(1024, 3)], [P(XY)])

    @parameterized.product(side=["left", "right"], method=["scan", "sort", "compare_all"])
    @pytest.mark.slow
    def test_searchsorted(self, side, method):
        fn = partial(jnp.searchsorted, side=side, method=method)
        args = np.sort(awkward(1024)), awkward(16).reshape(4, 4)
        self.assertRuns("all-reduce", fn, args, [P(XY), P()])
        self.assertEqual(self.report.total_bytes, 2 * 7 / 8 * 64)
        self.assertConforms(fn, args, [P("y"), P("y", "x")], P("y", "x"), transforms=("eager",))


class FourierTest(AcrossTest):
    @parameterized.product(fn=[jnp.fft.fft, jnp.fft.ifft], shape=[(4096,), (3, 960)])
    def test_complex(self, fn, shape):
        x, spec = floats(*shape) + 1j * floats(*shape, seed=1), P(*[None] * (len(shape) - 1), XY)
        self.assertRuns("four steps", fn, [x], [spec])
        self.assertConforms(fn, [x], [spec], spec)

    def test_real_forms(self):
        def smoothed(x):
            spectrum = jnp.fft.rfft(x) * jnp.exp(1j * jnp.arange(2**13 + 1) / 99)
            return move(P(XY), jnp.fft.irfft(spectrum))

        for fn in (smoothed, jax.grad(lambda x: jnp.sin(smoothed(x)).sum())):
            self.assertRuns("four steps", fn, [floats(2**14)], [P(XY)])
            self.assertNotIn("all-gather", self.report.by_collective)

    def test_a_size_that_the_shards_do_not_divide_twice_is_gathered(self):
        self.assertRuns("all-gather", jnp.fft.fft, [floats(8 * 121) + 0j], [P(XY)])


def definite(size, condition=10, dtype=np.float32):
    x = floats(size, size) + (1j * floats(size, size, seed=1) if dtype == np.complex64 else 0)
    basis = np.linalg.qr(x.astype(np.result_type(x, np.float64)))[0]
    return ((basis * np.geomspace(1, 1 / condition, size)) @ basis.conj().T).astype(dtype)


class MatrixTest(AcrossTest):
    def setUp(self):
        super().setUp()
        self.enter_context(mode("resolve", machine=FREE_LINKS))

    @parameterized.named_parameters(
        ("real", floats(256, 6)),
        ("complex", floats(256, 6) + 1j * floats(256, 6, seed=1)),
        ("batched", floats(3, 256, 6)),
        ("triangular", np.triu(floats(256, 6))),
        ("a_zero_column", floats(256, 6) * (np.arange(6) != 2)),
        ("mostly_zero_rows", floats(256, 6) * (np.arange(256) > 240)[:, None]),
        ("graded", floats(256, 6) * np.float32(10) ** -np.arange(6, dtype=np.float32)),
    )
    def test_qr_has_one_devices_signs(self, a):
        self.assertRuns("triangles", jnp.linalg.qr, [a], [P(*[None] * (a.ndim - 2), XY)])

    @parameterized.product(place=[(700, 7), (700, 3), (2, 3)], value=[np.nan, np.inf])
    def test_a_nan_reaches_no_earlier_column_or_row_of_a_qr(self, place, value):
        a = floats(2048, 8)
        a[place] = value
        first = place[1]

        def earlier(a):
            q, r = jnp.linalg.qr(a)
            return q[:, :first], r[:first, :first], r[:first, first + 1 :], jnp.isfinite(q).all(0)

        self.assertRuns("triangles", earlier, [a], [P(XY)])

    def test_qr_of_repeated_columns_is_still_orthogonal(self):
        a = np.tile(floats(256, 3), 2)
        (q, r), _ = self.both("triangles", jnp.linalg.qr, [a], [P(XY)])
        q, r = np.asarray(q), np.asarray(r)
        np.testing.assert_allclose(q.T @ q, np.eye(6), atol=1e-5)
        np.testing.assert_allclose(q @ r, a, atol=1e-5)

    @parameterized.product(width=[2, 7, 30], compute_uv=[False, True])
    def test_svd(self, width, compute_uv):
        fn = partial(jnp.linalg.svd, full_matrices=False, compute_uv=compute_uv)
        a = floats(1024, width) * np.linspace(1, 9, width, dtype=np.float32)
        self.assertRuns("triangles", fn, [a], [P(XY)])

    @parameterized.parameters(3, 6)
    def test_least_squares(self, rank):
        a, b = np.tile(floats(256, rank), 6 // rank), floats(256)
        self.assertRuns("triangles", lambda a, b: jnp.linalg.lstsq(a, b)[0], [a, b], [P(XY)] * 2)

    @parameterized.parameters(jnp.linalg.qr, partial(jnp.linalg.svd, full_matrices=False))
    @pytest.mark.slow
    def test_tall_under_transforms(self, fn):
        self.assertConforms(fn, [floats(256, 4) * np.float32([1, 2, 4, 8])], [P(XY)])

    @parameterized.product(left_side=[True, False], lower=[True, False], transpose_a=[True, False])
    def test_triangular_solve(self, **options):
        a = np.linalg.cholesky(definite(64, dtype=np.complex64))
        a = np.where(np.tri(64, dtype=bool), a, np.nan)  # the other half is never read
        b = floats(64, 3) + 1j * floats(64, 3, seed=1)
        args = a if options["lower"] else a.T, b if options["left_side"] else b.T
        fn = partial(lax.linalg.triangular_solve, conjugate_a=options["lower"], **options)
        self.assertRuns("turns", fn, args, [P(XY), P(XY) if options["left_side"] else P(None, XY)])

    @parameterized.named_parameters(
        ("real", definite(128)),
        ("complex", definite(96, dtype=np.complex64)),
        ("one_row_each", definite(8)),
        ("indefinite", definite(128) - 0.2 * np.eye(128, dtype=np.float32)),
        ("one_of_three_fails", np.stack([definite(64), -definite(64), definite(64, 3)])),
    )
    def test_cholesky(self, a):
        self.assertRuns("panels", jnp.linalg.cholesky, [a], [P(*[None] * (a.ndim - 2), XY)])

    def test_cholesky_of_an_ill_conditioned_matrix_is_as_stable(self):
        a = definite(128, 1e6)
        roots = self.both("panels", jnp.linalg.cholesky, [a], [P(XY)])
        ours, theirs = (abs(np.float64(x) @ np.float64(x).T - a).max() for x in roots)
        self.assertLess(ours, 4 * theirs)

    def test_cho_solve_under_transforms(self):
        def solve(a, b):
            return linalg.cho_solve(linalg.cho_factor(a), b)

        self.assertRuns("turns", solve, args := [definite(128), floats(128)], [P(XY)] * 2)
        self.assertConforms(solve, args, [P(XY)] * 2)


@jax.tree_util.register_pytree_node_class
class Box:
    def __init__(self, value):
        self.value = jnp.asarray(value)

    def tree_flatten(self):
        return (self.value,), None

    @classmethod
    def tree_unflatten(cls, _, leaves):
        return cls(*leaves)


def affine(first, second):
    return first[0] * second[0], second[0] * first[1] + second[1]


class ScanTest(AcrossTest):
    @parameterized.product(reverse=[False, True], length=[4, 8, 28])
    @pytest.mark.slow
    def test_associative_scan(self, reverse, length):
        fn = lambda *xs: lax.associative_scan(affine, xs, reverse, axis=1)  # noqa: E731
        args = floats(2, length, 3), floats(2, length, 3, seed=1)
        self.assertConforms(fn, args, [P("x", "y")] * 2, P("x", "y"))

    @pytest.mark.slow
    def test_associative_scan_of_matrices_and_of_operands_that_disagree(self):
        def fn(a, b):
            return lax.associative_scan(lambda s, t: (t[0] @ s[0], jnp.maximum(s[1], t[1])), (a, b))

        self.assertConforms(fn, [floats(16, 4, 4) / 2, floats(16, 8)], [P(XY), P(None, "y")])

    @pytest.mark.slow
    def test_associative_scan_sends_only_totals_both_ways(self):
        fn = jax.grad(lambda *xs: jnp.sin(lax.associative_scan(affine, xs, True)[1]).sum(), (0, 1))
        self.assertRuns(None, fn, [floats(1024) / 2, floats(1024, seed=1)], [P(XY)] * 2)
        self.assertLess(self.report.total_bytes, 256)

    def test_what_the_first_shard_drops_cannot_spoil_a_gradient(self):
        x = np.float32([1e15, 1e15, 1e-15, 1e-15] * 4)
        fn = jax.grad(lambda x: lax.associative_scan(lambda a, b: jnp.exp(jnp.log(a * b)), x)[-1])
        self.assertRuns(None, fn, [x], [P(XY)])

    @parameterized.named_parameters(
        ("cummax", lax.cummax, 32),
        ("cummin_in_reverse", partial(lax.cummin, reverse=True), 24),
        ("maximum", partial(lax.associative_scan, jnp.maximum), 48),
        ("minimum_in_odd_shards", partial(lax.associative_scan, jnp.minimum, reverse=True), 20),
        ("reduced", partial(lax.associative_scan, lambda *xs: jnp.stack(xs).max(0)), 24),
    )
    @pytest.mark.slow
    def test_ties_share_a_gradient_as_on_one_device(self, op, length):
        self.assertConforms(op, [np.float32(ints(2, length, 3))], [P("y")], transforms=("grad",))

    @parameterized.parameters(False, True)
    @pytest.mark.slow
    def test_shards_of_a_power_of_two_combine_in_one_devices_order(self, reverse):
        fn = partial(lax.associative_scan, lambda a, b: 3 * a - b, reverse=reverse)
        self.assertRuns(None, fn, [ints(9, 64)], [P(XY)])

    def test_associative_scan_on_the_host(self):
        def fn(x):
            found = lax.associative_scan(lax.add, jax.device_put(x, jax.memory.Space.Host))
            return jax.device_put(found, jax.memory.Space.Device)

        self.assertRuns(None, fn, [floats(8, 8)], [P("x")])

    def test_another_interpreter_sees_only_jaxs_own_ops(self):
        fn = lambda x: jet.jet(partial(lax.associative_scan, lax.mul), (x,), ((x, x),))  # noqa: E731
        self.assertRuns(None, fn, [floats(32)], [P(XY)])

    @parameterized.parameters(lax.cumprod, lax.cumlogsumexp, lax.cummax)
    @pytest.mark.slow
    def test_the_derivative_of_a_cumulative_op_sends_only_totals(self, op):
        self.assertRuns(None, jax.grad(lambda x: op(x).sum()), [1 + floats(512) / 99], [P(XY)])
        self.assertLess(self.report.total_bytes, 256)

    @parameterized.product(reverse=[False, True], is_gradient=[False, True])
    @pytest.mark.slow
    def test_a_carry_is_handed_from_shard_to_shard(self, reverse, is_gradient):
        def recur(w, xs):
            def step(carry, x):
                state = jnp.tanh(carry[0] @ w + x.reshape(2, 3, -1).sum((0, 2)))
                return (state, carry[1] + state.sum(), carry[2] + 1), state[0] * x + carry[2]

            return lax.scan(step, (jnp.ones(3), 0.5, 0), xs, reverse=reverse)

        fn = jax.grad(lambda *a: jnp.sin(recur(*a)[1]).sum() + recur(*a)[0][1], (0, 1))
        args = floats(3, 3) / 3, floats(256, 2, 33) / 9
        with mode("resolve", machine=DEAR_LINKS):
            self.assertRuns(None, fn if is_gradient else recur, args, [P(), P("y", "x")])
        self.assertLess(self.report.total_bytes, args[1].nbytes / 4)

    def test_a_carry_is_handed_on_under_vmap(self):
        def recur(xs):
            return lax.scan(lambda h, x: (jnp.tanh(h + x),) * 2, jnp.zeros(8), xs)[1]

        xs = floats(2, 256, 8)
        with mode("resolve", machine=DEAR_LINKS):
            self.assertRuns(None, jax.vmap(recur), [xs], [P(None, XY)])
        self.assertLess(self.report.total_bytes, xs.nbytes / 16)

    @parameterized.product(batch_size=[None, 3, 4, 16, 48], is_gradient=[False, True])
    @pytest.mark.slow
    def test_each_device_maps_its_own_rows(self, batch_size, is_gradient):
        def mapped(w, xs):
            return lax.map(lambda x: jnp.tanh(x @ w), xs, batch_size=batch_size)

        fn = jax.grad(lambda *a: jnp.sin(mapped(*a)).sum(), (0, 1)) if is_gradient else mapped
        with mode("resolve", machine=FAST_LINKS):
            self.assertRuns(None, fn, [floats(5, 5), floats(256, 5)], [P(), P(XY)])
        self.assertEqual(self.report.total_bytes, 2 * 7 / 8 * 100 * is_gradient)

    def test_rows_that_no_batch_divides_are_mapped_last(self):
        fn = partial(lax.map, lambda x: jnp.sin(x) * x.sum(), batch_size=32)
        self.assertConforms(fn, [floats(8 * 13, 3)], [P(XY)], P(XY, None))

    def test_batches_of_a_pytree_that_takes_only_arrays(self):
        def fn(x):
            return lax.map(lambda box: Box(box.value + 1), Box(x), batch_size=8).value

        self.assertConforms(fn, [floats(16, 3)], [P(XY)], transforms=())

    def test_a_map_by_index_has_the_type_of_one_by_rows(self):
        def fn(xs):
            return lax.map(lambda i: jnp.sin(xs[i]), jnp.arange(len(xs)))

        self.assertConforms(fn, [floats(16, 3)], [P(XY)], P(XY, None))

    @parameterized.product(impl=["threefry2x32", "rbg"], batch_size=[None, 16])
    def test_a_mapped_draw_is_one_devices(self, impl, batch_size):
        def draw(seed):
            return jax.random.normal(jax.random.key(seed, impl=impl), (9,))

        self.assertRuns(
            None, partial(lax.map, draw, batch_size=batch_size), [ints(999, 64)], [P(XY)]
        )

    def test_a_body_that_vmap_cannot_take_is_scanned_as_it_is(self):
        fn = lambda xs, w: lax.map(lambda x: lax.ragged_dot(x, w, np.int32([1, 3])), xs)  # noqa: E731
        self.assertRuns(None, fn, [floats(8, 4, 5), floats(2, 5, 3)], [P("y"), P()])

    @parameterized.parameters(False, True)
    def test_associative_scan_traces_with_more_rows_than_an_int32_counts(self, reverse):
        x = jax.ShapeDtypeStruct((2**35,), "int8", sharding=jax.NamedSharding(self.mesh, P("y")))
        found = jax.eval_shape(partial(lax.associative_scan, lax.add, reverse=reverse), x)
        self.assertEqual((found.shape, found.sharding.spec), (x.shape, P("y")))

    def test_a_key_is_handed_on(self):
        def step(key, x):
            key, own = jax.random.split(key)
            return key, x + jax.random.normal(own, x.shape)

        with mode("resolve", machine=DEAR_LINKS):
            self.assertRuns(
                None, lambda xs: lax.scan(step, jax.random.key(0), xs), [floats(512, 3)], [P(XY)]
            )
        self.assertLess(self.report.total_bytes, 512)

    def test_a_function_that_cannot_be_mapped_still_scans(self):
        def add(a, b):
            return jax.pure_callback(np.add, jax.ShapeDtypeStruct(a.shape, a.dtype), a, b)

        self.assertRuns(None, partial(lax.associative_scan, add), [floats(4)], [P("y")])


class IndexTest(AcrossTest):
    @parameterized.named_parameters(
        ("read", lambda x, ids: x[jnp.arange(16), ids]),
        ("numpy", lambda x, ids: x[np.arange(16), ids]),
        ("rows", lambda x, ids: x[jnp.arange(16)]),
        ("broadcast", lambda x, ids: x[jnp.arange(16)[:, None], jnp.stack([ids, -ids], 1)]),
        ("add", lambda x, ids: x.at[jnp.arange(16), ids].add(x[:, 0])),
        ("set", lambda x, ids: x.at[jnp.arange(16), ids].set(2)),
        ("vmap", lambda x, ids: jax.vmap(lambda i, j: x[i][j])(jnp.arange(16), ids)),
        ("remat", lambda x, ids: jax.checkpoint(lambda x, i: x[i, ids] ** 2)(x, jnp.arange(16))),
    )
    def test_an_arange_moves_nothing(self, fn):
        def both_ways(x, ids):
            y, pull = jax.vjp(lambda x: fn(x, ids), x)
            return y, *pull(jnp.cos(y))

        fn_out = lambda x, ids: jax.tree.map(partial(move, P(XY)), both_ways(x, ids))  # noqa: E731
        self.assertRuns(None, fn_out, [floats(16, 5, 3), ints(7, 16, low=-2)], [P(XY)] * 2)
        self.assertEqual(self.report.total_bytes, 0)

    @parameterized.named_parameters(
        ("shorter", lambda x, ids: x[jnp.arange(8), ids[:8]]),
        ("shifted", lambda x, ids: x[jnp.arange(16) - 1, ids]),
        ("reversed", lambda x, ids: x[jnp.arange(16)[::-1], ids]),
        ("diagonal", lambda x, ids: x[jnp.arange(16), jnp.arange(16)]),
        ("outer", lambda x, ids: x[jnp.arange(16), jnp.arange(16)[:, None]]),
        ("chosen", lambda x, ids: x[jnp.where(ids < 0, 3, jnp.arange(16)), ids]),
        ("narrow", lambda x, ids: x[jnp.arange(16).astype(jnp.int4).astype(int), ids]),
    )
    def test_indices_that_are_nearly_an_arange(self, fn):
        args = floats(16, 16), ints(7, 16, low=-2)
        self.assertConforms(fn, args, [P("y", "x"), P("y")], transforms=("grad",))

    def test_attention_over_pages_sends_maxima_sums_and_results(self):
        def decode(q, cache, pages, lengths):
            k = cache[pages].reshape(4, -1, 32)
            scores = jnp.einsum("bd,btd->bt", q, k)
            scores = jnp.where(jnp.arange(k.shape[1]) < lengths[:, None], scores, -1e30)
            return jnp.einsum("bt,btd->bd", jax.nn.softmax(scores), k)

        args = floats(4, 32), floats(20, 16, 32), ints(20, 4, 6), 1 + ints(96, 4)
        self.assertRuns(None, decode, args, [P(), P(None, XY), P(), P()])
        self.assertLessEqual(self.report.total_bytes, 2 * 7 / 8 * 4 * 4 * (2 + 32))


def move(spec, x):
    return x if jax.sharding.get_abstract_mesh().empty else jax.reshard(x, spec)


def experts(x, up, down, choices):
    order, sizes = jnp.argsort(choices.ravel()), jnp.bincount(choices.ravel(), length=len(up))
    y = lax.ragged_dot(jnp.tanh(lax.ragged_dot(x[order // 2], up, sizes)), down, sizes)
    return y[jnp.argsort(order)].reshape(len(x), 2, -1).sum(1)


class ExpertTest(AcrossTest):
    @parameterized.parameters(
        (P(XY), (32, 64, 256)), (P(("y", "x")), (32, 64, 256)), (P(XY), (16, 64, 96))
    )
    @pytest.mark.slow
    def test_no_token_is_dropped_under_any_routing(self, spec, shape):
        count, _, hidden = shape

        def step(x, up, down, choices):
            y, pull = jax.vjp(partial(experts, choices=choices), x, up, down)
            return y, pull(jnp.cos(y))

        even = ints(count, 1024, 2)
        arrays = floats(1024, 64), floats(*shape) / 8, floats(count, hidden, 64) / 16
        specs = P(XY), spec, spec, P(XY)
        with mode("resolve", machine=DEAR_LINKS):
            self.assertRuns("visits", step, [*arrays, even], specs)
            for choices in (
                0 * even,
                0 * even + count - 1,
                even**2 // count,
                np.sort(even, 0)[::-1],
                even + 3,
            ):
                with jax.set_mesh(None):
                    expected = jax.jit(step)(*arrays, choices)
                found = jax.jit(step)(*map(jax.device_put, [*arrays, choices], specs))
                assert_same_values(found, expected, "")
