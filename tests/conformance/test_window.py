from functools import partial

import jax
import jax.numpy as jnp
import numpy as np
from absl.testing import parameterized
from jax import P, lax

from sharding_rules.testing import ConformanceTest
from tests.helpers import XY, floats

X, SPACE = floats(8, 32, 4), P("x", "y")
MAX, MIN, SUM = (-np.inf, lax.max), (np.inf, lax.min), (0.0, lax.add)


def pool(x, monoid, size, stride=1, padding="SAME", **params):
    return lax.reduce_window(x, *monoid, (1, size, 1), (1, stride, 1), padding, **params)


class WindowTest(ConformanceTest):
    @parameterized.named_parameters(
        ("disjoint", dict(monoid=MAX, size=2, stride=2), SPACE),
        ("overlapping", dict(monoid=MAX, size=3, stride=2), SPACE),
        ("stride_one_whose_gradient_xla_gets_wrong", dict(monoid=MAX, size=3), SPACE),
        ("shrinks_and_divides", dict(monoid=MIN, size=5, padding="VALID"), SPACE),
        ("no_longer_divides", dict(monoid=MAX, size=3, stride=2, padding="VALID"), P(XY)),
        ("wider_than_a_shard", dict(monoid=MAX, size=19), SPACE),
        ("strided_sum", dict(monoid=SUM, size=3, stride=2), SPACE),
        ("dilated_sum", dict(monoid=SUM, size=3, padding="SAME", window_dilation=(1, 3, 1)), SPACE),
        (
            "dilated_base",
            dict(monoid=SUM, size=2, padding=[(0, 0), (1, 1), (0, 0)], base_dilation=(1, 2, 1)),
            SPACE,
        ),
        ("global_sum", dict(monoid=SUM, size=32, padding="VALID"), P("x")),
        ("global_max", dict(monoid=MAX, size=32, padding="VALID"), P("x")),
    )
    def test_sharded_length(self, params, out_spec):
        self.assertConforms(partial(pool, **params), (X,), [SPACE], out_spec)

    def test_ties_send_the_gradient_where_one_device_does(self):
        self.assertConforms(
            partial(pool, monoid=MAX, size=3), (np.round(X),), [P(None, XY)], P(None, XY)
        )

    def test_the_gradient_in_bf16(self):
        gradient = jax.grad(lambda x: pool(x, (np.array(-np.inf, x.dtype), lax.max), 3).sum())
        self.assertConforms(gradient, (X.astype(jnp.bfloat16),), [SPACE], SPACE, transforms=())

    def test_two_sharded_dims(self):
        def fn(x):
            return lax.reduce_window(x, *MAX, (3, 3), (1, 2), "SAME")

        self.assertConforms(fn, (floats(8, 16),), [SPACE], SPACE)

    def test_forward_mode(self):
        def fn(x, tangent):
            return jax.jvp(partial(pool, monoid=MAX, size=3), (x,), (tangent,))

        self.assertConforms(fn, (X, floats(8, 32, 4, seed=1)), [SPACE, P()], SPACE)

    def test_forward_mode_breaks_a_tie_as_the_gradient_does(self):
        def fn(x):
            return lax.reduce_window(x, *MAX, (2, 2), (1, 1), [(1, 0), (1, 0)])

        x, tangent = np.round(floats(8, 16)), np.round(9 * floats(8, 16, seed=1))
        expected = jnp.tensordot(jax.jacrev(fn)(x), tangent)
        with jax.set_mesh(self.mesh):
            _, actual = jax.jvp(fn, *jax.device_put(((x,), (tangent,)), SPACE))
        np.testing.assert_array_equal(actual, expected)

    def test_forward_mode_skips_the_padding_after_a_nan(self):
        def fn(x, tangent):
            return jax.jvp(partial(pool, monoid=MAX, size=3), (x,), (tangent,))[1]

        x = np.where(np.arange(32)[:, None] == 31, np.float32(np.nan), X)
        self.assertConforms(fn, (x, floats(8, 32, 4, seed=1)), [SPACE] * 2, SPACE, transforms=())

    @parameterized.parameters("SAME", "VALID")
    def test_variadic_reducer(self, padding):
        def fn(x):
            def larger(a, b):
                return jnp.maximum(a[0], b[0]), jnp.where(a[0] >= b[0], a[1], b[1])

            operands = x, lax.broadcasted_iota(np.int32, x.shape, 1)
            return pool(operands, ((np.float32(-np.inf), np.int32(0)), larger), 5, 1, padding)

        self.assertConforms(fn, (X,), [SPACE], SPACE, transforms=("eager", "vmap"))

    def test_padding_is_skipped_when_the_start_is_not_the_identity(self):
        self.assertConforms(
            partial(pool, monoid=(1.0, lax.add), size=3), (X,), [SPACE], SPACE, transforms=()
        )
