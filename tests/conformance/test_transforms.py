from functools import partial

import jax
import jax.numpy as jnp
import numpy as np
from absl.testing import parameterized
from jax import P, lax
from jax.experimental import jet
from jax.interpreters import ad
from jax.sharding import NamedSharding

from sharding_rules.testing import ConformanceTest
from tests.helpers import XY, floats, make_mesh

X, W, BOTH = floats(8, 16), floats(16, 8), P("x", "y")


def ones():
    return jnp.ones((8, 16))


@jax.custom_vjp
def scale(w, x):
    return w * x


scale.defvjp(lambda w, x: (w * x, (w, x)), lambda saved, g: (g * saved[1], g * saved[0]))


@jax.custom_jvp
def blocked(x):
    return x


blocked.defjvp(lambda primals, tangents: (primals[0], jnp.zeros(tangents[0].shape)))


class DerivativeTest(ConformanceTest):
    @parameterized.named_parameters(
        ("jvp", lambda x: jax.jvp(lambda y: y, (x,), (ones(),)), BOTH),
        ("linearize", lambda x: jax.linearize(jnp.sin, x)[1](ones()), BOTH),
        ("vjp", lambda x: jax.vjp(jnp.sin, x)[1](ones()), BOTH),
        ("linear_transpose", lambda x: jax.linear_transpose(lambda y: 2 * y, x)(ones()), BOTH),
        ("custom_vjp", lambda x: jax.grad(lambda w: scale(w, x).sum())(ones()), P()),
        ("custom_jvp", lambda x: jax.jvp(lambda y: blocked(y) * y, (x,), (x,)), BOTH),
        (
            "tangent_of_one_operand",
            lambda x: jax.jvp(lambda y: lax.select(x > 0, x, y), (ones(),), (ones(),)),
            BOTH,
        ),
        ("jacfwd", jax.jacfwd(lambda x: jnp.tanh(x).sum(1)), None),
        ("jacrev", jax.jacrev(lambda x: jnp.tanh(x).sum(1)), None),
        ("hessian", lambda x: jax.hessian(lambda v: jnp.sin(v[1:] * v[:-1]).sum())(x[0]), None),
    )
    def test_types_close(self, fn, out_spec):
        self.assertConforms(fn, (X,), [BOTH], out_spec, transforms=("eager", "vmap"))

    def test_jaxs_own_checks_pass_a_tangent_that_has_yet_to_move(self):
        def fn(x, y):
            return jax.jvp(lambda y: jnp.where(x[0, 0] > 9, x, y), (y,), (y,))

        with jax.enable_checks(True):
            self.assertConforms(fn, (X, X + 1), [BOTH, P()], BOTH)

    def test_jaxs_checks_still_refuse_a_tangent_that_nothing_moves(self):
        odd_p = jax.extend.core.Primitive("odd")
        odd_p.def_abstract_eval(lambda x: x)
        ad.primitive_jvps[odd_p] = lambda xs, ts: (xs[0], jax.reshard(ts[0], P()))
        with jax.set_mesh(self.mesh), jax.enable_checks(True), self.assertRaises(AssertionError):
            x = jax.device_put(X, BOTH)
            jax.jvp(odd_p.bind, (x,), (x,))

    @parameterized.named_parameters(
        ("roll", lambda x: jnp.roll(x, 3, 1)),
        ("roll_in_a_jit", jax.jit(lambda x: jnp.roll(x, 3, 0))),
    )
    def test_jet_needs_no_rule_for_our_primitives(self, fn):
        def expanded(x):
            return jet.jet(lambda x: jnp.exp(fn(x) / 4), (x,), ((x, x),))

        self.assertConforms(expanded, (X,), [BOTH], BOTH, transforms=("eager",))

    def test_jet_passes_an_uneven_pin(self):
        def fn(x):
            return lax.with_sharding_constraint(jnp.exp(x[:, 1:]), BOTH)

        with jax.set_mesh(self.mesh):
            x = jax.device_put(X, BOTH)
            _, (slope,) = jax.jit(lambda x: jet.jet(fn, (x,), ((x,),)))(x)
        np.testing.assert_allclose(slope, (X * np.exp(X))[:, 1:], rtol=1e-5)

    def test_custom_root_from_an_unsharded_guess(self):
        def fn(x):
            return lax.custom_root(lambda y: y - x, ones(), lambda f, y: y - f(y), lambda _, y: y)

        self.assertConforms(fn, (X,), [BOTH], BOTH)

    def test_a_seed_of_the_wrong_shape_keeps_stocks_error(self):
        with jax.set_mesh(self.mesh), self.assertRaisesRegex(ValueError, "unexpected JAX type"):
            jax.vjp(jnp.sin, jax.device_put(X, BOTH))[1](jnp.ones((8, 4)))


class VmapTest(ConformanceTest):
    @parameterized.named_parameters(
        ("one_replicated", [BOTH, P()], BOTH),
        ("one_from_numpy", [BOTH, None], BOTH),
        ("on_other_axes", [P("x"), P("y")], P("x")),
        ("axis_on_another_dim", [P("x"), P(None, "x")], P("x")),
    )
    def test_mapped_dims_that_disagree(self, in_specs, out_spec):
        self.assertConforms(jax.vmap(jnp.multiply), (X, X), in_specs, out_spec)

    @parameterized.named_parameters(
        ("passed", lambda x, w: jax.vmap(jnp.matmul, (0, None))(x, w)),
        ("closed_over", lambda x, w: jax.vmap(lambda row: jnp.tanh(w.T @ row))(x)),
        (
            "closed_over_in_a_jit",
            lambda x, w: jax.vmap(jax.jit(lambda row: jax.nn.softmax(row @ w)))(x),
        ),
        ("returned", lambda x, w: jax.vmap(lambda row: w[0])(x)),
    )
    def test_a_weight_that_carries_the_mapped_axis(self, fn):
        self.assertConforms(fn, (X, W), [P(XY), P(None, "y")], P(XY))

    def test_a_convs_out_sharding_may_leave_out_its_last_dims(self):
        conv = partial(
            lax.conv_general_dilated, rhs=floats(4, 3, 3), window_strides=(1,), padding="SAME"
        )
        x = floats(8, 6, 3, 8)
        expected = jax.vmap(conv)(x)
        with jax.set_mesh(self.mesh):
            actual = jax.vmap(partial(conv, out_sharding=P()))(jax.device_put(x, P(XY)))
        self.assertSpec(actual, P(XY))
        np.testing.assert_allclose(actual, expected, atol=1e-5)

    def test_a_mapped_axis_of_size_one_stays_off_a_convs_cotangent(self):
        def loss(x, w):
            conv = partial(lax.conv_general_dilated, window_strides=(1, 1), padding="SAME")
            return jnp.square(jax.checkpoint(conv)(x, w)).sum()

        mesh = jax.make_mesh((3, 1, 2), ("x", "y", "z"), devices=jax.devices()[:6])
        args = floats(3, 6, 12, 4, 2), floats(3, 12, 3, 3) / 8
        specs = [P(XY, None, None, None, "z"), P(None, "z")]
        with jax.enable_checks(True):
            fn = jax.vmap(jax.grad(loss), (0, None))
            self.assertConforms(fn, args, specs, specs[0], mesh=mesh, transforms=())

    def test_no_axis_moves_onto_the_mapped_dim(self):
        self.assertConforms(
            jax.vmap(lambda m: m[1:]), (floats(8, 16, 4),), [BOTH], P("x", None, "y")
        )


class ConstraintTest(ConformanceTest):
    @parameterized.named_parameters(
        ("moves", P("y", "x"), P("y", "x")),
        ("gathers", P(), P()),
        ("unconstrained_dim", P(P.UNCONSTRAINED, None), P("x")),
    )
    def test_under_a_mesh(self, wanted, out_spec):
        def fn(x):
            return (
                x
                if jax.sharding.get_abstract_mesh().empty
                else lax.with_sharding_constraint(x, wanted)
            )

        self.assertConforms(fn, (X,), [BOTH], out_spec)

    @parameterized.product(auto=[(), ("x",)], wrap=[jax.jit, lambda fn: fn])
    def test_keys_without_a_mesh(self, auto, wrap):
        mesh, keys = make_mesh(auto=auto), jax.random.split(jax.random.key(0), (8, 8))
        wanted = NamedSharding(mesh, BOTH)
        moved = wrap(lambda k: lax.with_sharding_constraint({"k": k}, wanted)["k"])(
            jax.device_put(keys, NamedSharding(mesh, P("y")))
        )
        self.assertTrue(moved.sharding.is_equivalent_to(wanted, 2))
        np.testing.assert_array_equal(jax.random.key_data(moved), jax.random.key_data(keys))

    def test_a_dim_that_does_not_divide_keeps_the_axes_that_do(self):
        with jax.set_mesh(self.mesh):
            self.assertSpec(lax.with_sharding_constraint(jnp.ones((6, 2)), P(XY)), P("x"))
