import jax
import jax.numpy as jnp
import numpy as np
from absl.testing import parameterized
from jax import lax
from jax.ad_checkpoint import checkpoint_name

from sharding_rules import private
from tests.rewrites.harness import like, primitives, view_of

X = like((8, 8), "x")


def with_custom_jvp(fn):
    wrapped = jax.custom_jvp(fn)
    wrapped.defjvp(lambda xs, ts: jax.jvp(fn, xs, ts))
    return wrapped


class NormalFormTest(parameterized.TestCase):
    @parameterized.named_parameters(
        ("jit", jax.jit),
        ("remat", jax.checkpoint),
        ("custom_jvp", with_custom_jvp),
        ("stop_gradient", lambda fn: lambda x: fn(lax.stop_gradient(x))),
        ("name", lambda fn: lambda x: checkpoint_name(fn(x), "saved")),
    )
    def test_it_does_not_show_a(self, wrap):
        def fn(x):
            return lax.scan(lambda c, _: (wrap(lax.sin)(c), None), wrap(wrap(lax.cos))(x), length=2)

        self.assertEqual(primitives(view_of(fn, X).jaxpr), {"cos": 1, "scan": 1, "sin": 1})

    def test_a_remat_that_recomputes_stays(self):
        fn = jax.grad(jax.checkpoint(lambda x: lax.sin(lax.sin(x)).sum()))
        self.assertEqual(primitives(view_of(fn, X).jaxpr)["remat2"], 1)

    def test_each_copy_of_a_body_has_its_own_variables(self):
        twice = jax.jit(lambda x: lax.sin(lax.cos(x)))
        eqns = view_of(lambda x: twice(twice(x)), X).body.eqns
        self.assertLen({var for eqn in eqns for var in eqn.outvars}, 4)

    def test_it_can_be_traced_again_with_the_constants_of_its_calls(self):
        table = np.arange(8, dtype=np.float32)
        no_mesh = jax.sharding.AbstractMesh((), ())
        jaxpr = view_of(jax.jit(lambda x: x * table), np.float32(2), mesh=no_mesh).jaxpr
        (found,) = jax.vmap(private.core.jaxpr_as_fun(jaxpr))(jnp.float32([1, 2]))
        np.testing.assert_array_equal(found, [table, 2 * table])
