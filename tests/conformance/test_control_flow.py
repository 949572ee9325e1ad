import jax
import jax.numpy as jnp
import numpy as np
from absl.testing import parameterized
from jax import P, lax
from jax.lax import scan as scan_imported_early

import sharding_rules
from sharding_rules.testing import ConformanceTest
from tests.helpers import XY, MeshTest, floats

X, BOTH = floats(8, 16), P("x", "y")


def zeros():
    return jnp.zeros((8, 16))


def chain(x):
    """Each carry takes its sharding from the one before it."""
    return lax.fori_loop(0, 4, lambda _, c: (c[0] + x, c[1] + c[0], c[2] + c[1]), (zeros(),) * 3)


class ControlFlowTest(ConformanceTest):
    @parameterized.named_parameters(
        (
            "scan_from_zeros",
            lambda x: scan_imported_early(lambda c, _: (c / 2 + x, None), zeros(), length=3)[0],
            BOTH,
        ),
        (
            "weakly_typed_carry",
            lambda x: lax.fori_loop(0, 3, lambda _, c: c + x, jnp.full((8, 16), 1.0)),
            BOTH,
        ),
        ("carries_settle_in_turn", chain, BOTH),
        (
            "body_returns_less_sharded",
            lambda x: lax.fori_loop(0, 2, lambda _, c: zeros() + c.sum(), x),
            BOTH,
        ),
        (
            "body_moves_an_axis",
            lambda x: lax.fori_loop(0, 2, lambda _, c: jnp.pad(c[:, 1:], ((0, 0), (0, 1))), x),
            BOTH,
        ),
        (
            "scan_over_a_sharded_dim",
            lambda x: lax.scan(lambda c, r: (c + r, c * r), jnp.zeros(16), x)[1],
            BOTH,
        ),
        ("map", lambda x: lax.map(jnp.sin, x), BOTH),
        ("map_in_batches", lambda x: lax.map(jnp.sin, x, batch_size=3), BOTH),
        ("cond", lambda x: lax.cond(x.sum() > 99, lambda: x, zeros), BOTH),
        ("switch", lambda x: lax.switch(jnp.argmax(x[0, :3]), [zeros, zeros, lambda: x]), BOTH),
        (
            "cond_in_a_scan",
            lambda x: lax.fori_loop(
                0, 2, lambda i, c: lax.cond(i > 0, lambda: c + x, lambda: c), zeros()
            ),
            BOTH,
        ),
        ("remat", jax.checkpoint(lambda x: jnp.sin(x[:, 1:])), P(XY)),
    )
    def test_differentiable(self, fn, out_spec):
        self.assertConforms(fn, (X,), [BOTH], out_spec)

    def test_while_loop(self):
        def fn(x):
            return lax.while_loop(lambda c: c.sum() < 99, lambda c: c + abs(x), zeros())

        self.assertConforms(fn, (X,), [BOTH], BOTH, transforms=("eager", "vmap"))

    def test_mapped_predicate(self):
        def fn(x):
            return jax.vmap(lambda row: lax.cond(row[0] > 0, lambda: row, lambda: jnp.ones(16)))(x)

        self.assertConforms(fn, (X,), [BOTH], BOTH)


class TracingTest(MeshTest):
    def test_an_accepted_body_is_traced_as_often_as_in_stock(self):
        def count():
            calls = []
            lax.scan(lambda c, _: (calls.append(0) or c + 1, None), self.put(X, "x"), length=2)
            return len(calls)

        with sharding_rules.mode("off"):
            stock = count()
        self.assertEqual(count(), stock)

    def test_the_carry_is_resharded_once_outside_the_loop(self):
        jaxpr = jax.make_jaxpr(lambda x: lax.fori_loop(0, 3, lambda _, c: c + x, zeros()))(
            self.put(X, "x")
        )
        self.assertEqual([eqn.primitive.name for eqn in jaxpr.eqns][-2:], ["reshard", "scan"])
        self.assertNotIn("reshard", str(jaxpr.eqns[-1].params["jaxpr"]))

    @parameterized.named_parameters(
        (
            "shape",
            lambda x: lax.fori_loop(0, 2, lambda _, c: x[:4], zeros()),
            "must have equal types",
        ),
        (
            "dtype",
            lambda x: lax.fori_loop(0, 2, lambda _, c: x > 0, zeros()),
            "must have equal types",
        ),
        (
            "tree",
            lambda x: lax.scan(lambda c, _: ([x], None), zeros(), length=2),
            "same pytree structure",
        ),
        (
            "branches",
            lambda x: lax.cond(np.True_, lambda: x > 0, zeros),
            "must have equal output types",
        ),
    )
    def test_other_mismatches_keep_stocks_errors(self, fn, message):
        with self.assertRaisesRegex(TypeError, message):
            fn(self.put(X, "x"))
