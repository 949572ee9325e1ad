"""What XLA's partitioner gets wrong, with an Auto axis on the dim in question."""

import jax
import jax.numpy as jnp
import numpy as np
from absl.testing import parameterized
from jax import P, lax

from sharding_rules.testing import assert_same_values
from tests.helpers import XY, MeshTest, collectives, floats, make_mesh

X = floats(8, 16, 8)
WITH_NANS = np.where(np.random.default_rng(0).random(X.shape) < 0.02, np.nan, X)
CANCELLING = np.zeros(X.shape, np.float16)
CANCELLING[:, :2], CANCELLING[:, 8:10] = 40000, -40000


def gradient(fn):
    return jax.grad(lambda x: jnp.sin(fn(x)).sum())


def past_the_end(x):
    return (x[0, 0, 0] * 0 + 19).astype(int)


def written(x):
    return lax.dynamic_update_index_in_dim(x, x[:, 0], past_the_end(x), 1)


def maxima(x, **options):
    return jnp.zeros((8, 2, 8)).at[:, np.arange(16) % 2].max(x, **options)


def cropped_and_spaced(x):
    return lax.pad(x[:, :1], 7.0, [(0, 0, 0), (-1, 1, 1), (0, 0, 0)])


def pooled(x):
    return lax.reduce_window(x, -np.inf, lax.max, (1, 3, 1), (1, 1, 1), "SAME")


def summed_from_one(x):
    return lax.reduce_window(x, 1.0, lax.add, (1, 5, 1), (1, 1, 1), "SAME")


class AutoAxisTest(MeshTest):
    @property
    def mesh(self):
        return make_mesh(auto=["y"])

    @parameterized.named_parameters(
        ("pooling_gradient", gradient(pooled), X),
        ("cropped_and_spaced", cropped_and_spaced, X),
        ("clamped_write", written, X),
        ("clamped_read", lambda x: lax.dynamic_index_in_dim(x, past_the_end(x), 1), X),
        ("max", lambda x: x.max(1), WITH_NANS),
        ("min", lambda x: x.min((0, 1)), WITH_NANS),
        ("scattered_max", maxima, WITH_NANS),
        ("strided_gradient", gradient(lambda x: x[:, 1::3]), X),
        ("fft_gradient", gradient(lambda x: jnp.fft.fft(x).real), X),
        ("initial_value", lambda x: lax.reduce(x, np.float32(5), lax.add, (1,)), X),
        ("initial_value_of_a_window", summed_from_one, X),
        ("own_reducer", lambda x: lax.reduce(x, np.float32(0), jnp.hypot, (1,)), X),
        ("complex_max", lambda x: (x * (1 + 1j)).max(1), X),
        ("xor", lambda x: lax.reduce_xor((9 * x).astype(int), (1,)), X),
        ("f16_dot", lambda x: jnp.einsum("abc,b->ac", x, jnp.ones(16, x.dtype)), CANCELLING),
    )  # fmt: skip
    def test_one_devices_values(self, fn, x):
        with jax.set_mesh(None):
            expected = jax.jit(fn)(x)
        for spec in (P("x", "y"), P(None, "y"), P(None, XY)):
            assert_same_values(jax.jit(fn)(self.put(x, *spec)), expected, str(spec))

    def test_a_maximum_gathers_nothing(self):
        found = collectives(lambda x: x.max(1), self.f32((8, 4096), "x", "y"))
        self.assertEqual(list(found), ["all-reduce"])


class OutShardingTest(MeshTest):
    """jax 0.10 serves these by making the axes Auto."""

    @parameterized.named_parameters(
        ("max", maxima, WITH_NANS),
        ("get", lambda x, **k: x.at[:, past_the_end(x)].get(mode="clip", **k), X),
        ("strided", lambda x, **k: gradient(lambda x: x.at[:, 1::3].get(**k))(x), X),
        ("repeat", lambda x, **k: jnp.repeat(x, np.arange(16) % 3, 1, **k), X),
    )  # fmt: skip
    def test_one_devices_values(self, fn, x):
        with jax.set_mesh(None):
            expected = jax.jit(fn)(x)
        found = jax.jit(lambda x: fn(x, out_sharding=P("x")))(self.put(x, "x", "y"))
        assert_same_values(found, expected)
