"""A `shardable` function stays in the schedule when it is differentiated."""

from functools import partial
from unittest import mock

import jax
import jax.numpy as jnp
import numpy as np
import pytest
from absl.testing import parameterized
from jax import P, lax

from sharding_rules import explain, mode, shardable
from sharding_rules.testing import assert_same_values
from tests.fuzz import schedules
from tests.helpers import DEAR_LINKS, MeshTest, floats

rows = shardable("m n -> m n")


@jax.custom_vjp
def clipped(x):
    return jnp.sin(x)


clipped.defvjp(lambda x: (jnp.sin(x), x), lambda x, g: (jnp.clip(g * jnp.cos(x), -0.5, 0.5),))


def heavy(x):
    return jnp.einsum("mn,mn->mn", x, jnp.cos(x)) + lax.fori_loop(0, 2, lambda _, y: y / 2, x)


@jax.custom_vjp
def kernel(x):
    return rows(heavy)(x)


kernel.defvjp(
    lambda x: (rows(heavy)(x), x),
    lambda x, g: (shardable("m n, m n -> m n")(lambda x, g: heavy(x) * g)(x, g),),
)


def in_a_scan(fn):
    return lambda x: lax.scan(lambda y, _: (fn(y), None), x, length=2)[0]


class DerivativeTest(MeshTest):
    @parameterized.named_parameters(
        ("light", rows(jnp.sin)),
        ("custom_derivative", rows(clipped)),
        ("in_a_remat", jax.checkpoint(rows(jnp.sin))),
        ("a_rule_for_each_pass", kernel),
        ("a_rule_for_each_pass_in_a_scan", in_a_scan(jax.checkpoint(kernel))),
        ("not_differentiated", lambda x: x * rows(heavy)(lax.stop_gradient(x))),
    )
    def test_the_axes_stay_where_its_neighbours_need_them(self, fn):
        gradient = jax.grad(lambda x: jnp.sin(jnp.sort(fn(jnp.sort(x)))).sum())
        x = floats(64, 64)
        with mode("resolve", machine=DEAR_LINKS):
            self.assertConforms(gradient, [x], [P("x", "y")], P("x", "y"), transforms=())
            report = explain(gradient, self.put(x, "x", "y"))
        self.assertEqual(report.total_bytes, 2 * 3 / 4 * x.nbytes / 8)

    @parameterized.product(
        transform=[
            partial(jax.grad, argnums=(0, 1)),
            lambda f: lambda *xs: jax.jvp(f, xs, xs),
            lambda f: jax.grad(lambda x, w: jnp.sin(jax.grad(f, 1)(x, w)).sum(), (0, 1)),
            lambda f: lambda x, w: jax.vmap(jax.grad(f, 1), (0, None))(jnp.stack([x, 2 * x]), w),
        ]
    )
    @pytest.mark.slow
    def test_sums_and_broadcasts_under_any_schedule(self, transform):
        fn = shardable("m n, n -> m")(lambda x, w: jnp.tanh(x * w).sum(1))
        program, args = transform(lambda x, w: jnp.cos(fn(x, w)).sum()), (floats(8, 16), floats(16))
        with jax.set_mesh(None):
            expected = jax.jit(program)(*args)
        placed = self.put(args[0], "x", "y"), self.put(args[1], "y")
        for seed in range(3):
            with schedules.at_random(seed):
                assert_same_values(jax.jit(lambda *xs: program(*xs))(*placed), expected)

    @parameterized.parameters(lambda fn: fn, jax.jit)
    def test_a_value_that_only_a_custom_rule_reads_may_change(self, wrap):
        @rows
        def reversed_gradient(x):
            factor, identity = -strength, jax.custom_vjp(lambda x: x)
            identity.defvjp(lambda x: (x, None), lambda _, g: (factor * g,))
            return identity(x)

        x = self.put(floats(8, 8), "x", "y")
        for strength in (1.0, 0.25):
            found = wrap(jax.grad(lambda x: reversed_gradient(x).sum()))(x)
            assert_same_values(found, np.full((8, 8), -strength, np.float32))

    def test_a_value_may_change_before_the_backward_pass(self):
        def loss(x):
            layer = rows(lambda x: jnp.sin(x * gain))
            for gain in (0.5, 2.0):  # noqa: B007
                x = jnp.sort(layer(x))
            return jnp.cos(x).sum()

        with mode("resolve", machine=DEAR_LINKS):
            self.assertConforms(jax.grad(loss), [floats(64, 64)], [P("x", "y")], transforms=())

    def test_a_second_derivative_goes_by_a_custom_rules_own_results(self):
        def twice(x):
            return jax.grad(lambda x: jnp.sin(rows(clipped)(3 * x) * 4).sum())(x)

        self.assertConforms(twice, [floats(8, 8)], [P("x", "y")], transforms=["grad"])

    def test_an_eager_call_is_compiled_once(self):
        fn, x = rows(lambda x: clipped(x) + 1), self.put(floats(8, 8), "x", "y")
        fn(x)
        with mock.patch.object(jax._src.compiler, "compile_or_get_cached") as compiled:
            fn(x)
        compiled.assert_not_called()
