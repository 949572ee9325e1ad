"""`reduced` and `unreduced` specs pass through the ops that stock JAX refuses."""

import jax
import jax.numpy as jnp
import numpy as np
from absl.testing import absltest, parameterized
from jax import P, lax

import sharding_rules
from sharding_rules.testing import assert_same_values
from tests.helpers import MeshTest, collectives, floats, ints

IDS = ints(16, 3, 8, 4)


def conv(w, ids):
    x = jax.nn.one_hot(ids, 16)
    return lax.conv_general_dilated(x, w[None], (1,), "SAME", (1,), (1,), ("NWC", "WIO", "NWC"))


LAYERS = {
    "lookup": lambda w, ids: w[ids],
    "lookup_with_out_sharding": lambda w, ids: w.at[ids].get(
        out_sharding=None if jax.sharding.get_abstract_mesh().empty else P("x")
    ),
    "dot": lambda w, ids: jax.nn.one_hot(ids, 16) @ w,
    "tied": lambda w, ids: w[ids] @ w.T,
    "conv": conv,
    "scale_and_bias": lambda w, ids: ids[..., None] * w[0] / 9 + w[1],
    "masked": lambda w, ids: jnp.where(ids[..., None] > 4, w[2], 0),
    "transformed_weight": lambda w, ids: jnp.cumsum(jnp.sort(w, 0), 1)[1:][ids],
    "weight_decay": lambda w, ids: w[ids] + jnp.sum(w * w) / 99,
}


def accumulated(layer, w, batches):
    def add(total, ids):
        return total + jax.grad(lambda w: jnp.sin(layer(w, ids)).sum())(w), None

    return lax.scan(add, jnp.zeros(w.shape), batches)[0]


class TagTest(MeshTest):
    def tagged(self, layer, spec):
        def fn(w, batches):
            total = accumulated(layer, jax.reshard(w, P(*spec, reduced={"x"})), batches)
            self.assertEqual(jax.typeof(total).sharding.spec.unreduced, {"x"})
            return jax.reshard(total, P(*spec))

        return fn

    @parameterized.product(name=list(LAYERS), spec=((), ("y",), (None, "y")))
    def test_gradients_of_reduced_weights(self, name, spec):
        w = floats(16, 8)
        with jax.set_mesh(None):
            expected = jax.jit(lambda *xs: accumulated(LAYERS[name], *xs))(w, IDS)
        fn = jax.jit(self.tagged(LAYERS[name], spec))
        assert_same_values(fn(self.put(w, *spec), self.put(IDS, None, "x")), expected)

    @parameterized.parameters("lookup", "dot", "tied")
    def test_a_gradient_is_summed_once_after_the_loop(self, name):
        args = self.f32((16, 8)), self.put(IDS, None, "x")
        self.assertEqual(collectives(self.tagged(LAYERS[name], ()), *args), {"all-reduce": 512})

    def partial_sum(self, x):
        return jnp.matmul(x, x.T, out_sharding=P(unreduced={"y"}))

    @parameterized.named_parameters(
        ("non_linear", jnp.sin, set()),
        ("square", lambda u: u * u, {"y"}),
        ("plus_a_whole_value", lambda u: u + jnp.eye(8), {"y"}),
        ("padded", lambda u: jnp.pad(u, 1, constant_values=3), {"y"}),
        ("sorted", jnp.sort, set()),
    )
    def test_an_op_on_a_partial_sum(self, op, unreduced):
        def fn(x):
            result = op(self.partial_sum(x))
            self.assertEqual(jax.typeof(result).sharding.spec.unreduced, unreduced)
            return jax.reshard(result, P())

        x = floats(8, 16)
        assert_same_values(jax.jit(fn)(self.put(x, None, "y")), op(jnp.asarray(x @ x.T)))

    def test_a_sharded_array_becomes_a_partial_sum_without_moving(self):
        x, fn = floats(8, 16), lambda x: jax.reshard(x, P("x", unreduced={"y"}))
        self.assertEmpty(collectives(fn, self.f32((8, 16), "x", "y")))
        assert_same_values(jax.reshard(jax.jit(fn)(self.put(x, "x", "y")), P()), x)

    @parameterized.parameters(np.int32, np.float32)
    def test_a_segment_sum_leaves_each_device_its_own_terms(self, dtype):
        values, ids = np.arange(8, dtype=dtype), np.array([0, 0, 1, 1, 1, 2, 2, 3])
        fn = jax.jit(lambda *xs: jax.ops.segment_sum(*xs, 4, out_sharding=P(unreduced={"y"})))
        args = self.put(values, "y"), self.put(ids, "y")
        self.assertEmpty(collectives(fn, *args))
        np.testing.assert_array_equal(jax.reshard(fn(*args), P()), [1, 9, 11, 7])

    def test_strict_mode_does_not_sum_unasked(self):
        with sharding_rules.mode("strict"):
            with self.assertRaisesRegex(sharding_rules.ShardingTypeError, r"sin at .* summed"):
                jax.eval_shape(lambda x: jnp.sin(self.partial_sum(x)), self.f32((8, 16), None, "y"))

    @absltest.skipUnless(hasattr(jax.custom_vjp, "defvjp_with_logs"), "needs jax 0.12")
    def test_a_backward_rule_with_logs_may_give_another_sharding(self):
        fn = jax.custom_vjp(lambda x: x.sum())
        fn.defvjp_with_logs(lambda x: (x.sum(), ()), lambda _, g: ((jnp.full((8, 16), g),), None))
        gradient = jax.jit(jax.grad(fn))(self.put(floats(8, 16), "x", "y"))
        self.assertSpec(gradient, P("x", "y"))
        np.testing.assert_array_equal(gradient, 1)
