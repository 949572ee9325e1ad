"""A `shardable` function stays in the schedule when it is differentiated."""

from functools import partial

import jax
import jax.numpy as jnp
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
    def test_sums_and_broadcasts_under_any_schedule(self, transform):
        fn = shardable("m n, n -> m")(lambda x, w: jnp.tanh(x * w).sum(1))
        program, args = transform(lambda x, w: jnp.cos(fn(x, w)).sum()), (floats(8, 16), floats(16))
        with jax.set_mesh(None):
            expected = jax.jit(program)(*args)
        placed = self.put(args[0], "x", "y"), self.put(args[1], "y")
        for seed in range(3):
            with schedules.at_random(seed):
                assert_same_values(jax.jit(lambda *xs: program(*xs))(*placed), expected)
