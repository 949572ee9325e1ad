"""Sizes that no axis divides stay sharded inside a program, and their padding reaches no result."""

from functools import partial
from unittest import mock

import jax
import jax.numpy as jnp
import numpy as np
from absl.testing import parameterized
from jax import P, lax

import sharding_rules
from sharding_rules import avals
from sharding_rules.backend import padding, steps
from sharding_rules.cost.schedule import Schedule
from sharding_rules.ir import spans, strategy
from sharding_rules.ir.sharding import Sharding
from sharding_rules.solve import changes, search
from sharding_rules.testing import ConformanceTest, assert_same_values, poisoned_padding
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

    def test_a_few_rows_join_billions_in_no_time(self):
        with jax.set_mesh(self.mesh):
            x = jax.ShapeDtypeStruct((3 * 2**29,), np.uint8, sharding=P(XY))
            report = sharding_rules.explain(lambda x: jnp.pad(x, (0, 4), "reflect").max(), x)
        self.assertLess(report.total_bytes, 1024)
        span = spans.Span(size=4, shards=4, start=-(2**40), step=1, length=2**41)
        self.assertLen(spans.pieces(span), 9)

    def test_a_few_rows_move_to_an_offset_beyond_int32(self):
        """As they do to be joined to the end of a huge array."""
        near, far = (
            Sharding((("y",),), tilings=tilings)
            for tilings in ((), (spans.Tiling(-3 * 2**30, 2**30, 2**30),))
        )
        task = steps.Run(strategy.reshard(avals.grid_of(self.mesh), (4,), near, far))
        steps.define()
        with jax.set_mesh(self.mesh):
            mesh = self.mesh.abstract_mesh
            stored = jax.core.ShapedArray(
                (2**32,), np.float32, sharding=jax.NamedSharding(mesh, P("y"))
            )
            move = partial(steps.step_p.bind, task=task, mesh=mesh, types=(stored,), holder=None)
            text = jax.jit(move).lower(jax.device_put(floats(4), P("y"))).as_text()
        self.assertIn("<3221225472> : tensor<i64>", text)

    def test_the_padding_of_one_group_reaches_no_other(self):
        """On a CPU, XLA mixes the groups of this conv in float64."""

        def fn(x, w):
            numbers = lax.ConvDimensionNumbers((1, 2, 0), (0, 1, 2), (1, 0, 2))
            return lax.conv_general_dilated(x, w, (1,), [(0, 0)], (3,), (3,), numbers, 7) + 1

        def by_groups(graph, typed, frugal):
            chosen = [
                changes.Changes(typed.model, o, o.start).put(
                    changes.Target(o.sizes.index(7), None), ("y",)
                )
                if 7 in o.sizes
                else o.start
                for o in (op.options for op in graph.ops)
            ]
            return Schedule(graph, typed.lifetimes, typed.model, chosen)

        self.enter_context(jax.enable_x64(True))
        args = floats(24, 1, 7).astype(np.float64), floats(21, 1, 1).astype(np.float64)
        expected = jax.jit(fn)(*args)
        with jax.set_mesh(self.mesh), mock.patch.object(search, "best", by_groups):
            assert_same_values(jax.jit(fn)(*jax.device_put(args, P())), expected)

    def test_the_poison_is_there(self):
        """A reduction that forgets its mask gives NaN, so the tests above can fail."""
        fn, shape, spec = CASES["shifted"]
        with mock.patch.object(padding, "masked", lambda strategy, shards, index, x: x):
            with jax.set_mesh(self.mesh):
                actual = jax.jit(lambda x: fn(x))(jax.device_put(floats(*shape), spec))
        self.assertTrue(np.isnan(actual).all())
