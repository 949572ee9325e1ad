from functools import partial

import jax
import jax.numpy as jnp
import numpy as np
from absl.testing import parameterized
from jax import P, lax

from sharding_rules.testing import ConformanceTest
from tests.helpers import XY, floats

X, BOTH = floats(8, 16), P("x", "y")


def definite(m):
    return m @ jnp.swapaxes(m, -1, -2) + 8 * jnp.eye(m.shape[-2])


class DotTest(ConformanceTest):
    @parameterized.named_parameters(
        ("column_parallel", [P("x"), P(None, "y")], BOTH),
        ("row_parallel", [BOTH, P("y")], P("x")),
        ("fsdp_by_rows", [P(XY), P("y")], P(XY)),
        ("fsdp_by_columns", [P(XY), P(None, "y")], P(XY)),
        ("both_on_a_grid", [BOTH, BOTH], BOTH),
    )
    def test_matmul(self, in_specs, out_spec):
        self.assertConforms(jnp.matmul, (X, floats(16, 8)), in_specs, out_spec)

    def test_einsum_of_three(self):
        fn, args = (
            partial(jnp.einsum, "bij,bjk,k->bi"),
            (floats(8, 4, 8), floats(8, 8, 4), floats(4)),
        )
        self.assertConforms(fn, args, [P("x"), P(None, "y"), P("y")], P("x"))

    @parameterized.named_parameters(
        ("by_rows", [P(XY), P(), P()], P(XY)),
        ("by_columns", [P("x"), P(None, None, "y"), P()], BOTH),
        ("by_contraction", [BOTH, P(None, "y"), P()], P("x")),
        ("by_expert", [P("y"), P("y"), P("y")], P("y")),
    )
    def test_ragged_dot(self, in_specs, out_spec):
        args = floats(16, 8), floats(4, 8, 4), np.array([3, 0, 9, 2], np.int32)
        self.assertConforms(lax.ragged_dot, args, in_specs, out_spec, transforms=("eager", "grad"))

    @parameterized.product(
        sizes=[
            [40] * 16,
            [0] * 5 + [640] + [0] * 10,
            [300, 0, 1, 129, 0, 128, 0, 7] + [0] * 7 + [9],
        ],
        specs=[
            (P("x"), P(), P("x")),
            (P("x"), P("y"), P("x", "y")),
            (P(None, "y"), P(None, "y"), P()),
        ],
    )
    def test_ragged_dot_in_tiles(self, sizes, specs):
        args = floats(640, 8), floats(16, 8, 4), np.int32(sizes)
        self.assertConforms(lax.ragged_dot, args, [*specs[:2], P()], specs[2], transforms=("grad",))


class ReductionTest(ConformanceTest):
    @parameterized.parameters(
        jnp.sum, jnp.prod, jnp.max, jnp.argmin, jnp.any, jnp.var, jax.nn.logsumexp
    )
    def test_sharded_dim(self, fn):
        self.assertConforms(partial(fn, axis=1), (X,), [BOTH], P("x"))

    @parameterized.product(fn=[jnp.max, jnp.min], dtype=[np.float32, jnp.bfloat16])
    def test_nan_wins_though_xla_drops_it(self, fn, dtype):
        x = np.where(np.eye(8, 16, 3) * (np.arange(8)[:, None] < 6), np.nan, X).astype(dtype)
        x[6, 0], x[7, 15] = np.inf, -np.inf
        self.assertConforms(partial(fn, axis=1), (x,), [BOTH], P("x"), transforms=())

    @parameterized.named_parameters(
        ("xor", lambda x: jnp.bitwise_xor.reduce((9 * x).astype(int), 1), P("x")),
        ("complex_max", lambda x: jnp.max(x + 1j * x[::-1]), P()),
        ("own_reducer", lambda x: lax.reduce(abs(x), 0.0, jnp.hypot, (1,)), P("x")),
    )
    def test_reducers_that_xlas_all_reduce_lacks(self, fn, out_spec):
        self.assertConforms(fn, (X,), [BOTH], out_spec, transforms=("vmap",))


class OrderTest(ConformanceTest):
    @parameterized.product(
        fn=[lax.cumsum, lax.cumprod, lax.cummax, lax.cummin, lax.cumlogsumexp],
        reverse=[False, True],
    )
    def test_cumulative(self, fn, reverse):
        self.assertConforms(
            partial(fn, axis=1, reverse=reverse), (X,), [BOTH], BOTH, transforms=("grad",)
        )

    @parameterized.named_parameters(
        ("cumsum_flattened", jnp.cumsum, P(XY)),
        ("associative_scan", partial(lax.associative_scan, jnp.add, axis=1), None),
        ("sort", jnp.sort, BOTH),
        ("stable_argsort", lambda x: jnp.argsort(jnp.round(x), 0), BOTH),
        ("top_k_with_ties", lambda x: lax.top_k(jnp.round(x), 2), P("x")),
        ("top_k_of_more_than_a_shard", lambda x: lax.top_k(x, 7), None),
        ("approx_max_k", lambda x: lax.approx_max_k(x, 2), P("x")),
        ("median", partial(jnp.median, axis=1), P("x")),
    )
    def test_order(self, fn, out_spec):
        self.assertConforms(fn, (X,), [BOTH], out_spec)

    @parameterized.parameters(jnp.uint4, jnp.int2, jnp.float4_e2m1fn)
    def test_top_k_of_a_packed_type(self, dtype):
        x, fn = np.float32(floats(8, 4) > 0), jax.jit(lambda x: lax.top_k(x, 2, axis=0))
        with jax.set_mesh(self.mesh):
            values, indices = fn(jax.device_put(x.astype(dtype), P("y", "x")))
        self.assertEqual(values.dtype, dtype)
        np.testing.assert_array_equal([np.asarray(values, np.float32), indices], fn(x))


class LinalgTest(ConformanceTest):
    @parameterized.named_parameters(
        ("fft", jnp.fft.fft, BOTH),
        ("rfft_no_longer_divides", jnp.fft.rfft, P(XY)),
        ("gathered_for_fft2", lambda x: jnp.fft.rfft2(jnp.broadcast_to(x[0], (3, 16))), None),
        ("fft3", lambda x: jnp.fft.ifftn(x.reshape(8, 4, 4)), None),
        ("fft2", jnp.fft.fft2, BOTH),
        ("rfft2_round_trip", lambda x: jnp.fft.irfft2(jnp.fft.rfft2(x)), None),
    )
    def test_fft(self, fn, out_spec):
        self.assertConforms(fn, (X,), [BOTH], out_spec)

    @parameterized.product(
        fn=[
            jnp.linalg.cholesky,
            jnp.linalg.inv,
            jnp.linalg.slogdet,
            jnp.linalg.eigvalsh,
            jnp.linalg.svdvals,
            jnp.linalg.qr,
        ],
        spec=[P(XY), P("x", "y")],
    )
    def test_batches_of_matrices(self, fn, spec):
        self.assertConforms(
            fn, (np.asarray(definite(floats(8, 4, 4))),), [spec], None, transforms=("grad",)
        )

    @parameterized.named_parameters(
        ("by_batch", [P(XY), P(XY)], P(XY)),
        ("by_rows", [P(None, "y"), P("x")], None),
        ("by_right_hand_sides", [P(), P(None, None, "y")], P(None, None, "y")),
    )
    def test_solve(self, in_specs, out_spec):
        args = np.asarray(definite(floats(8, 4, 4))), floats(8, 4, 4, seed=1)
        self.assertConforms(jnp.linalg.solve, args, in_specs, out_spec)

    def test_conjugate_gradients(self):
        def fn(a, b):
            return jax.scipy.sparse.linalg.cg(a, b, tol=1e-7)[0]

        self.assertConforms(
            fn, (np.asarray(definite(X)), floats(8)), [BOTH, P("y")], transforms=("grad",)
        )
