"""Sizes that no axis divides stay sharded inside a program, and their padding reaches no result."""

import jax
import jax.numpy as jnp
import numpy as np
import pytest
from absl.testing import parameterized
from jax import P, lax

import sharding_rules
from sharding_rules.testing import ConformanceTest, poisoned_padding
from tests.helpers import XY, collectives, floats, ints


def conv(x, w):
    return lax.conv_general_dilated(x, w, (1,), "VALID", dimension_numbers=("NWC", "WIO", "NWC"))


def valid_net(x):
    x = jnp.tanh(conv(jnp.tanh(conv(x[..., None], floats(3, 1, 3))), floats(3, 3, 3)))
    x = lax.reduce_window(x, -np.inf, lax.max, (1, 2, 1), (1, 2, 1), "VALID")
    return conv(jnp.repeat(x, 2, 1), floats(2, 3, 1)).mean(1)


def heat(u):
    def step(u, _):
        change = u[2:, 1:-1] + u[:-2, 1:-1] + u[1:-1, 2:] + u[1:-1, :-2] - 4 * u[1:-1, 1:-1]
        return u.at[1:-1, 1:-1].add(0.1 * change), None

    return lax.scan(step, u, length=3)[0]


def padded_stencil(u):
    p = jnp.pad(u, 1)
    return u + p[2:, 1:-1] * p[:-2, 1:-1] + p[1:-1, 2:] * p[1:-1, :-2]


def class_token(x):
    x = jnp.concatenate([jnp.ones((len(x), 1)), x], 1)
    return jnp.sum(jax.nn.softmax(x) * jnp.cumsum(jnp.sin(x), 1), 1) + x[:, 0]


def spectral(u):
    spectrum = jnp.fft.rfft2(u)
    return jnp.fft.irfft2(spectrum * jnp.arange(spectrum.shape[1]) / 9)


def odd_vocabulary(x):
    table = jnp.sin(jnp.arange(1021.0)[:, None] * x[0, :3])
    logits = jnp.tanh(table[ints(1021, 3)]) @ table.T
    return jax.nn.logsumexp(logits, 1) + logits.argmax(1) + logits.max(1)


CASES = {
    "valid_net": (valid_net, (2, 4096), P("x", "y")),
    "heat": (heat, (128, 256), P("x", "y")),
    "padded_stencil": (padded_stencil, (128, 256), P("x", "y")),
    "class_token": (class_token, (2, 8192), P("x", "y")),
    "shifted": (lambda x: jnp.sum(jnp.diff(x) * x[:, :-1] ** 2, 1), (2, 8192), P("x", "y")),
}


class UnevenTest(ConformanceTest):
    def setUp(self):
        super().setUp()
        self.enter_context(poisoned_padding())

    @parameterized.parameters(*CASES)
    @pytest.mark.slow
    def test_values_and_gradients_with_only_halos_moved(self, name):
        fn, shape, spec = CASES[name]
        x = floats(*shape)
        self.assertConforms(fn, (x,), [spec], transforms=("grad",))
        with jax.set_mesh(self.mesh):
            step = jax.value_and_grad(lambda x: jnp.sum(fn(x) ** 2))
            report = sharding_rules.explain(step, jax.device_put(x, spec), compiled=True)
        self.assertLess(report.compiled.bytes, x.nbytes / 8 / 2)

    def test_a_real_spectrum_stays_sharded_by_its_columns(self):
        x = floats(128, 128)
        self.assertConforms(spectral, (x,), [P(XY)], P(XY), transforms=("grad",))
        with jax.set_mesh(self.mesh):
            report = sharding_rules.explain(spectral, jax.device_put(x, P(XY)), compiled=True)
        self.assertEqual(report.compiled.bytes, 2 * 7 / 8 * 16 * 72 * 8)

    def test_a_vocabulary_of_a_prime_size(self):
        self.assertConforms(odd_vocabulary, (floats(2, 8),), [P("x", "y")], transforms=("grad",))

    def test_halo_traffic_grows_with_the_edge_and_not_the_area(self):
        def moved(size):
            with jax.set_mesh(self.mesh):
                x = jax.ShapeDtypeStruct((size, size), np.float32, sharding=P("x", "y"))
                return sharding_rules.explain(heat, x).total_bytes

        self.assertAlmostEqual(moved(4096) / moved(1024), 4, delta=0.01)

    @parameterized.parameters("grad", "vmap")
    def test_a_constraint_that_does_not_divide_pins_an_uneven_placement(self, transform):
        def fn(x):
            is_sharded = not jax.sharding.get_abstract_mesh().empty
            y = jnp.sin(x)
            return jnp.cos(lax.with_sharding_constraint(y, P("x", "y")) if is_sharded else y)

        self.assertConforms(fn, (floats(2, 25),), [P("x")], P("x"), transforms=(transform,))
        with jax.set_mesh(self.mesh):
            x = jax.device_put(floats(2, 25), P("x"))
            self.assertEqual(collectives(fn, x), {"all-gather": 3 * 7 * 4})
            with sharding_rules.mode("resolve", schedule=False):
                self.assertEmpty(collectives(fn, x))

    def test_a_constraint_that_does_not_divide_is_the_only_pin(self):
        """Its type loses y, which must not make the value whole."""

        def fn(x):
            return lax.with_sharding_constraint(jnp.sin(x), P("y")).sum()

        with jax.set_mesh(self.mesh):
            self.assertNotIn(
                "all-gather", collectives(fn, jax.device_put(floats(255, 64), P(None, "y")))
            )
