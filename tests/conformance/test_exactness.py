"""Values that small whole numbers would hide: lost digits, overflows, and constants that agree."""

import contextlib

import jax
import jax.numpy as jnp
import numpy as np
from absl.testing import parameterized
from jax import P, lax

import sharding_rules
from sharding_rules import explain, shardable
from tests.fuzz import schedules
from tests.helpers import XY, MeshTest, collectives, floats, ints

RING = 2 * 7 / 8


class ExactTest(MeshTest):
    def both(self, fn, args, specs):
        """The result on the mesh, and on one device."""
        with jax.set_mesh(None):
            expected = jax.jit(fn)(*args)
        return jax.jit(fn)(*jax.device_put(list(args), list(specs))), expected

    def assertSameBits(self, fn, args, specs):
        actual, expected = map(np.asarray, self.both(fn, args, specs))
        np.testing.assert_array_equal(actual.astype(np.float64), expected.astype(np.float64))
        self.assertEqual(actual.tobytes(), expected.tobytes())


def stencil(x):
    """It makes a program worth scheduling."""
    return x[1:-1] + x[2:] + x[:-2]


class ConstantsTest(ExactTest):
    def test_literals_that_agree_in_eight_digits(self):
        def slope(x):
            return stencil((jnp.sin(x * (1 + 1e-9)) - jnp.sin(x * (1 - 1e-9))) / 2e-9).sum(0)

        with jax.enable_x64(True):
            got, want = self.both(slope, [floats(32, 24).astype(np.float64)], [P(XY)])
        np.testing.assert_allclose(got, want, atol=1e-4)

    def test_print_options_change_nothing(self):
        def fn(x):
            return (stencil(x * 0.999) - stencil(x * 0.996)).sum(0) * 100

        with np.printoptions(precision=2):
            np.testing.assert_allclose(*self.both(fn, [floats(32, 24)], [P(XY)]), atol=1e-3)

    def test_zeros_of_either_sign(self):
        def fn(x):
            return stencil(jnp.sign(1 / (abs(x) * 0.0)) - jnp.sign(1 / (abs(x) * -0.0))).sum(0)

        self.assertSameBits(fn, [floats(32, 24)], [P(XY)])

    def test_parameters_that_are_equal_but_not_alike(self):
        scale_p = jax.extend.core.Primitive("scale")
        scale_p.def_abstract_eval(lambda x, *, by: x)

        def rule(x, *, by):
            dims = sharding_rules.parallel_dims(x)
            return sharding_rules.Rule([dims], [dims], lambda _, block: jnp.copysign(block, by))

        x = self.put(np.ones((8, 4), np.float32), XY)
        with sharding_rules.register(scale_p, rule):
            signs = [jax.jit(lambda x, by=by: scale_p.bind(x, by=by))(x) for by in (0.0, -0.0)]
        self.assertEqual([float(y[0, 0]) for y in signs], [1, -1])

    def test_further_arguments_of_a_shardable_function(self):
        fn = sharding_rules.shardable("n -> n")(lambda x, by: jnp.copysign(x, by) + (by is True))
        x = self.put(np.ones(8, np.float32), XY)
        self.assertEqual([float(fn(x, by)[0]) for by in (0.0, -0.0, 1, True)], [1, -1, 1, 2])


def total_of(step, start, xs):
    return lax.scan(lambda total, x: (step(total, x), None), start, xs)[0]


def cancelling(*shape, dtype=np.float32, size=1000):
    """Rows, one for each device, that are large and whose sum is small."""
    signs = np.array([1, -1] * 4)[:, None]
    return (size * signs + floats(*shape)).astype(dtype)


class PartialSumsTest(ExactTest):
    @parameterized.named_parameters(
        ("less_a_constant", 200, 1000, lambda t, x: t + (x.sum(0) - 8000)),
        ("less_an_array", 200, 1000, lambda t, x: t + (x.sum(0) - np.full(64, 8000, x.dtype))),
        (
            "padded",
            200,
            1000,
            lambda t, x: t + (x.sum(0) + jnp.pad(x[:, :0].sum(0), 32, constant_values=-8e3)),
        ),
    )
    def test_no_drift_in_a_loop(self, trips, offset, step):
        xs = offset + floats(trips, 8, 64)
        got, want = self.both(lambda xs: total_of(step, jnp.zeros(64), xs), [xs], [P(None, XY)])
        exact = xs.astype(np.float64).sum((0, 1)) - 8 * trips * offset
        ours, theirs = (abs(np.asarray(total) - exact).max() for total in (got, want))
        self.assertLess(ours, 4 * theirs + 1e-2)

    def test_terms_that_cancel_across_devices_grow_for_only_256_trips(self):
        xs = cancelling(3072, 8, 64)
        exact = xs.astype(np.float64).sum((0, 1))

        def error_in_blocks_of(trips):
            parts = np.cumsum(xs.reshape(-1, trips, 8, 64), 1)[:, -1]
            return np.std(parts.sum((0, 1), np.float64) - exact)

        def fn(xs):
            return total_of(lambda t, x: t + x.sum(0), jnp.zeros(64), xs)

        got, _ = self.both(fn, [xs], [P(None, XY)])
        self.assertLess(np.std(np.asarray(got) - exact), 1.2 * error_in_blocks_of(256))
        self.assertGreater(error_in_blocks_of(3072), 8 * error_in_blocks_of(256))

    @parameterized.named_parameters(
        ("scaled", lambda t, x: 2 * t - x.sum(0)),
        ("added_to_itself", lambda t, x: t + t - x.sum(0)),
        ("by_an_inner_loop", lambda t, x: lax.fori_loop(0, 2, lambda _, s: s + t, -x.sum(0))),
    )
    def test_a_carry_with_a_gain_stays_at_its_fixed_point(self, step):
        def fn(xs):
            return total_of(step, xs[0, :, ::-1].sum(0), xs)

        # Each column sums to 28, but the first carry has its terms on other devices.
        xs = np.empty((200, 8, 64), np.float32)
        xs[:] = np.where(np.arange(64) < 32, np.arange(8)[:, None], np.arange(8)[::-1, None])
        self.assertSameBits(fn, [xs], [P(None, XY)])

    @parameterized.parameters("scan", "unrolled")
    def test_products_in_bf16(self, how):
        def fn(terms, ones):
            start = jnp.zeros((4, 64), terms.dtype)
            if how == "scan":
                return total_of(lambda t, x: t + ones @ x, start, terms)
            return sum((ones @ x for x in terms), start)

        terms = np.zeros((64, 8, 64), jnp.bfloat16)
        terms[:, 0], terms[:, 1] = 17, -16
        self.assertSameBits(fn, [terms, np.ones((4, 8), terms.dtype)], [P(None, XY)] * 2)

    @parameterized.named_parameters(
        ("product", lambda y: y * 2.0**100), ("quotient", lambda y: y / 2.0**-100)
    )
    def test_a_scaling_does_not_overflow(self, scaled):
        terms = np.tile(np.float32([2**33, -(2**33)] * 4)[:, None], (1, 64))
        fn = lambda a, b: scaled(a.sum(0)) + scaled(b.sum(0))  # noqa: E731
        self.assertSameBits(fn, [terms, np.ones_like(terms)], [P(XY)] * 2)

    def test_a_lookup_keeps_its_bits_through_other_ops(self):
        def fn(table, ids):
            return jnp.concatenate([table[ids].T, table[ids + 1].T])

        table = np.tile(np.float32([-0.0, 1e-40, 1, 0]), (4096, 4))
        self.assertSameBits(fn, [table, ints(4000, 6)], [P(XY), P()])

    @parameterized.named_parameters(
        ("at_the_limit", (256,), 1, lambda t, x: t + x.sum(0) / 256),
        ("beyond_it", (512,), 2, lambda t, x: t + x.sum(0)),
        ("nested", (4, 8), 1, lambda t, x: total_of(lambda t, x: t + x.sum(0), t, x)),
        (
            "nested_beyond_it",
            (20, 20),
            2,
            lambda t, x: t + total_of(lambda t, x: t + x.sum(0), jnp.zeros(64), x),
        ),
        ("in_a_branch", (16,), 1, lambda t, x: lax.cond(np.True_, lambda: t + x.sum(0), lambda: t)),
    )
    def test_how_often_an_accumulator_is_reduced(self, trips, times, step):
        xs = self.f32((*trips, 8, 64), *[None] * len(trips), XY)
        found = collectives(lambda xs: total_of(step, jnp.zeros(64), xs), xs)
        # A loop may scatter each sum, and gather the total.
        self.assertBetween(sum(found.values()) / (RING * 64 * 4), (times + 1) / 2, times)

    def test_a_histogram_is_reduced_once(self):
        def fn(ids):
            return total_of(lambda counts, i: counts.at[i].add(0.5), jnp.zeros(64), ids)

        ids = ints(64, 16, 4096)
        self.assertSameBits(fn, [ids], [P(None, XY)])
        self.assertEqual(sum(collectives(fn, self.put(ids, None, XY)).values()), RING * 64 * 4)

    def test_the_gradients_of_a_reduced_kernel_are_summed_once(self):
        def loss(kernel, x):
            return jnp.sum(jnp.tanh(lax.conv(x, kernel, (1,), "SAME")) ** 2)

        def fn(kernel, xs):
            tagged = jax.reshard(kernel, P(reduced=set(XY)))
            step = lambda total, x: total + jax.grad(loss)(tagged, x)  # noqa: E731
            return jax.reshard(total_of(step, jax.grad(loss)(tagged, xs[0]), xs[1:]), P())

        kernel, xs = floats(8, 8, 3) / 8, floats(4, 16, 8, 32)
        args = self.put(kernel), self.put(xs, None, XY)
        with jax.set_mesh(None):
            expected = jax.grad(loss)(kernel, xs.reshape(64, 8, 32))
        np.testing.assert_allclose(jax.jit(fn)(*args), expected, rtol=1e-4, atol=1e-3)
        # JAX's own reshard may sum over one axis and then over the other.
        self.assertBetween(sum(collectives(fn, *args).values()) / (RING * kernel.nbytes), 1, 1.5)


class Bf16Test(ExactTest):
    """The parts of a sum stay in f32, unless the types split it."""

    def setUp(self):
        super().setUp()
        w = floats(512, 512)
        self.x = (floats(8, 512) + 50).astype(jnp.bfloat16)
        self.w = (w - w.mean(0)).astype(jnp.bfloat16)

    def error(self, y):
        return np.std(np.asarray(y, np.float64) - np.float64(self.x) @ np.float64(self.w))

    @parameterized.named_parameters(
        ("dot", jnp.matmul),
        ("conv", lambda x, w: lax.conv(x[:, :, None], w.T[:, :, None], (1,), "VALID")[..., 0]),
        ("shardable", shardable("m k, k n -> m n")(jnp.matmul)),
    )
    def test_a_schedule_rounds_no_more_than_the_types(self, product):
        def fn(x, w):
            return jnp.abs(product(jnp.abs(x), w)) * jnp.sign(product(x, w))

        for seed in range(4):
            with schedules.at_random(seed) if seed else contextlib.nullcontext():
                got, want = self.both(lambda *xs: fn(*xs), [self.x, self.w], [P(XY), P()])
            self.assertLess(self.error(got), 1.2 * self.error(want))

    def test_the_price_and_the_pin_that_halves_it(self):
        def plain(x, w):
            return jnp.abs(x) @ w

        def pinned(x, w):
            return jnp.matmul(jax.reshard(x, P(None, XY)), w, out_sharding=P(XY))

        for fn, itemsize in ((plain, 4), (pinned, 2)):
            report = explain(fn, self.put(self.x, XY), self.put(self.w, XY))
            self.assertEqual(report.by_collective["reduce-scatter"], 7 / 8 * 8 * 512 * itemsize)
        got, want = self.both(plain, [self.x, self.w], [P(XY), P(XY)])
        self.assertLess(self.error(got), 1.2 * self.error(want))


class PartialResultsTest(ExactTest):
    @parameterized.parameters(False, True)
    def test_cumsum_in_f16(self, reverse):
        x = np.zeros(64, np.float16)
        x[0], x[8], x[9] = -60000, 60000, 60000
        expected = np.cumsum(x.astype(np.float64))
        x, expected = (x[::-1], expected[::-1]) if reverse else (x, expected)
        np.testing.assert_array_equal(lax.cumsum(self.put(x, XY), reverse=reverse), expected)

    def test_products_in_f16(self):
        x = np.ones(64, np.float16)
        x[0], x[8], x[9] = 2**-10, 2**10, 2**10
        np.testing.assert_array_equal(lax.cumprod(self.put(x, XY)), np.cumprod(x.astype(float)))
        self.assertEqual(lax.reduce_prod(self.put(x, XY), (0,)), 2**10)

    @parameterized.product(
        [dict(dtype=np.float16, size=40000), dict(dtype=jnp.float8_e4m3fn, size=320)],
        how=["add", "subtract"],
        is_scheduled=[False, True],
    )
    def test_a_scatter_in_a_narrow_float(self, dtype, size, how, is_scheduled):
        def fn(table, ids, updates):
            if is_scheduled:
                ids, updates = ids[1:], updates[1:]
            return getattr(table.at[ids], how)(updates)

        updates = np.array([0] * 7 + [-size, size, size, -size, 2] + [0] * 4084).astype(dtype)
        updates = np.roll(updates, 504)  # the second shard has both of the positive ones
        args = np.ones(4, dtype), np.zeros(4096, np.int32), updates
        got = jax.jit(fn)(*jax.device_put(args, (P(), P(XY), P(XY))))
        np.testing.assert_array_equal(np.float32(got), [3 if how == "add" else -1, 1, 1, 1])

    @parameterized.product(spec=[P(), P(XY), P("y")], is_scheduled=[False, True])
    def test_a_scatter_leaves_other_elements_as_they_are(self, spec, is_scheduled):
        def fn(table, ids, updates):
            return (
                table.at[ids[1:]].add(updates[1:]) if is_scheduled else table.at[ids].add(updates)
            )

        table = np.tile(np.float32([-0.0, 0.0, 1e-40, np.nan]), 4)
        args = table, ints(2, 4096), np.ones(4096, np.float32)
        self.assertSameBits(fn, args, [spec, P(XY), P(XY)])

    def test_the_gradient_of_max_pooling_in_f16(self):
        def fn(x, cotangent):
            pool = lambda x: lax.reduce_window(x, -np.inf, lax.max, (3,), (1,), "SAME")  # noqa: E731
            return jax.vjp(pool, x)[1](cotangent)[0]

        x, cotangent = np.zeros((2, 32), np.float16)
        x[4], cotangent[3:6] = 1, [-60000, 60000, 60000]
        self.assertEqual(jax.jit(fn)(self.put(x, XY), self.put(cotangent, XY))[4], 60000)


class FunctionsTest(MeshTest):
    @parameterized.named_parameters(
        ("identity", lambda v: v),
        ("conj", jnp.conj),
        ("constant", lambda v: np.float32(3)),
        ("sin", jnp.sin),
    )
    def test_a_function_that_is_applied_in_place(self, fn):
        apply = lambda x: x.at[1:-1].apply(fn) * 2  # noqa: E731
        self.assertConforms(apply, (floats(64, 64),), [P(XY)], P(XY), transforms=("eager",))
