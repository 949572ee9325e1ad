"""`shard_map` and constraints take an array however it lies."""

import jax
import jax.numpy as jnp
import numpy as np
from absl.testing import parameterized
from jax import P, lax
from jax.sharding import NamedSharding

from sharding_rules import mode
from sharding_rules.testing import assert_same_values
from tests.helpers import XY, MeshTest, floats

X = floats(8, 8)

# Made before the plugin is on, as a module's decorated functions are.
row_sums = jax.shard_map(lambda x: x.sum(0, keepdims=True), in_specs=P("y"), out_specs=P("y"))


class ShardMapTest(MeshTest):
    @parameterized.product(spec=(P("x", "y"), P(), P(XY), None))
    def test_an_argument_moves_to_its_in_spec(self, spec):
        x = X if spec is None else self.put(X, *spec)
        for fn in (row_sums, jax.jit(row_sums)):
            assert_same_values(fn(x), X.reshape(4, 2, 8).sum(1))
        np.testing.assert_array_equal(jax.jit(jax.grad(lambda x: row_sums(x).sum()))(x), 1)

    def test_strict_mode_keeps_the_error(self):
        with mode("strict"), self.assertRaisesRegex(ValueError, "in_specs passed to shard_map"):
            row_sums(self.put(X, "x", "y"))

    def test_axes_that_stay_explicit_keep_their_dim(self):
        def inner(x):
            self.assertSpec(x, P(None, "x"))
            return x

        fn = jax.shard_map(inner, in_specs=P("y"), out_specs=P("y"), axis_names={"y"})
        assert_same_values(jax.jit(fn)(self.put(X, None, XY)), X)

    def test_nested_smap(self):
        inner = jax.smap(lambda x: x * x, in_axes=0, out_axes=0, axis_name="y")
        fn = jax.jit(jax.smap(inner, out_axes=0, axis_name="x"))
        assert_same_values(fn(self.put(X, "x", "y")), X**2)

    @parameterized.product(spec=(P(), P("y")))
    def test_a_constraint_places_its_array_with_no_mesh_set(self, spec):
        sharding = NamedSharding(self.mesh, P(*spec))
        with jax.set_mesh(None):
            x = jax.jit(lambda: lax.with_sharding_constraint(jnp.ones(8), sharding))()
        self.assertTrue(x.sharding.is_equivalent_to(sharding, 1))

    @parameterized.parameters(8, 64, 8192)
    def test_the_indices_of_a_lookup_lead_at_every_size(self, length):
        ids = jax.ShapeDtypeStruct((8, length), np.int32, sharding=P(XY))
        result = jax.eval_shape(lambda t, i: t[i], self.f32((50257, 4096), None, XY), ids)
        self.assertSpec(result, P(XY))
