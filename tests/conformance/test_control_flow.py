import jax
import jax.numpy as jnp
import numpy as np
import pytest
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


@jax.custom_vjp
def halved_gradient(x, scale):
    return x * scale


halved_gradient.defvjp(
    lambda x, scale: (x * scale, (x, scale)),
    lambda saved, g: (g * saved[1] / 2, (g * saved[0]).sum()),
)


def through_a_ref(c):
    ref = jax.new_ref(c)
    jax.jit(lambda ref: ref.__setitem__(0, 2 * ref[1]))(ref)
    return ref[...]


def stepping(step):
    """A loop from zeros, whose body is traced before its carry is known to be sharded."""
    return lambda x: lax.scan(lambda c, _: (step(c) / 2 + x, step(c)), zeros(), length=3)


class RetypingTest(MeshTest):
    @parameterized.named_parameters(
        ("call", jax.jit(lambda c: jnp.where(c > 0, c, 0.5))),
        ("remat", jax.checkpoint(jnp.sin)),
        ("custom_jvp", jax.nn.softplus),
        ("custom_vjp", lambda c: halved_gradient(c, 3.0)),
        ("gradient", jax.grad(lambda c: (jnp.sin(c) * c.sum(0)).sum())),
        ("broadcast", lambda c: jnp.broadcast_to(c, (2, 8, 16))[1]),
        ("reshape", lambda c: c.reshape(2, 4, 16).reshape(8, 16)),
        ("cast", lambda c: c.astype(np.complex64).real),
        ("inner_scan", lambda c: lax.fori_loop(0, 2, lambda _, d: d + c, zeros())),
        ("inner_scan_over_the_carry", lambda c: lax.map(jnp.sin, c)),
        ("cond", lambda c: lax.cond(c[0, 0] > 0, jnp.sin, lambda _: zeros(), c)),
        ("barrier", lax.optimization_barrier),
    )
    @pytest.mark.slow
    def test_a_body_takes_the_settled_type(self, step):
        self.assertConforms(stepping(step), (X,), [BOTH], [BOTH, P(None, "x", "y")])

    @parameterized.named_parameters(
        ("custom_jvp", jax.nn.softplus),
        ("custom_vjp", lambda c: halved_gradient(c, 3.0)),
        ("where", lambda c: jnp.where(c > 0, c, 0)),
    )
    def test_nothing_is_gathered_for_the_old_type(self, step):
        fn = jax.grad(lambda x: stepping(step)(x)[1].sum())
        with sharding_rules.mode("resolve", schedule=False):
            report = sharding_rules.explain(fn, self.put(X, "x", "y"))
        self.assertNotIn("all-gather", report.by_collective)

    @parameterized.named_parameters(
        ("linear_solve", lambda c: jax.scipy.sparse.linalg.cg(lambda v: 2 * v, c + 1)[0]),
        ("searchsorted", lambda c: c + jnp.searchsorted(np.float32([0, 1]), c)),
        ("ref", through_a_ref),
    )
    def test_an_op_that_holds_its_types_gets_them(self, step):
        fn = lambda x: stepping(step)(x)[0]  # noqa: E731
        self.assertConforms(fn, (X,), [BOTH], BOTH, transforms=("eager",))

    def test_a_pin_and_a_shard_map_stand(self):
        def step(c):
            doubled = jax.shard_map(lambda b: 2 * b, in_specs=P("y"), out_specs=P("y"))(c)
            return (
                doubled,
                jax.reshard(c, P()),
                lax.reshape(c, (8, 16), (0, 1), out_sharding=P("x")),
            )

        x = self.put(X, "x", "y")
        last, ys = lax.scan(lambda c, _: (c + x, step(c)), zeros(), length=2)
        self.assertSpec(last, BOTH)
        for y, spec, scale in zip(ys, (P(None, "y"), P(), P(None, "x")), (2, 1, 1), strict=True):
            self.assertSpec(y, spec)
            np.testing.assert_array_equal(y[1], scale * X)

    def test_a_tie_goes_to_the_first_branch_as_written(self):
        branches = [lambda: self.put(X, "x"), lambda: self.put(X, None, "x")]
        self.assertSpec(lax.cond(np.False_, *branches), P("x"))
        self.assertSpec(lax.switch(1, branches), P("x"))

    def test_effects_in_a_retyped_body_happen_once_a_trip(self):
        x, seen = self.put(X, "x"), []

        def noted(c):
            jax.debug.callback(lambda total: seen.append(float(total)), c.max())
            return c + x

        counter = jax.new_ref(jnp.zeros(()))

        def goes_on(c):
            counter[...] += 1
            return counter[...] < 4

        result = lax.while_loop(goes_on, lambda c: lax.cond(np.True_, noted, jnp.sin, c), zeros())
        np.testing.assert_allclose(result, 3 * X, rtol=1e-6)
        jax.effects_barrier()
        np.testing.assert_allclose(sorted(set(seen)), X.max() * np.arange(3), rtol=1e-6)

    def test_an_eager_loop_is_compiled_once(self):
        def body(c, x):
            return c + x, None

        def bodies():
            xs = self.put(floats(2, 8, 16), None, "x")
            return (
                jax.make_jaxpr(lambda xs: lax.scan(body, zeros(), xs))(xs).eqns[-1].params["jaxpr"]
            )

        self.assertIs(bodies(), bodies())


class MappedTest(MeshTest):
    @parameterized.named_parameters(
        ("trips", lambda r: lax.fori_loop(0, (r[0] > 0) + 2, lambda _, c: jnp.sin(c), r)),
        ("cg", lambda r: jax.scipy.sparse.linalg.cg(lambda v: (3 + jnp.sin(r)) * v, r)[0]),
        ("exp1", lambda r: jax.scipy.special.exp1(2 + jnp.sin(r))),
        # On the NaNs in the padding of a shard, this one would never end.
        ("until", lambda r: lax.while_loop(lambda c: ~(c[0] > 3), lambda c: c + 1, r)),
    )
    @pytest.mark.slow
    def test_a_mapped_loop_on_uneven_shards(self, fn):
        mapped = lambda x: jax.vmap(fn)(x[1:]).sum(0)  # noqa: E731
        self.assertConforms(mapped, (floats(64, 23),), [P(XY)], transforms=())

    @parameterized.product(
        collective=[
            lax.pmean,
            lax.psum,
            lambda r, i: lax.pmax(lax.stop_gradient(r), i),
            lambda r, i: lax.pmin(lax.stop_gradient(r), i),
            lambda r, i: lax.all_gather(r, i)[3],
            lambda r, i: lax.ppermute(r, i, [(n, (n + 1) % 8) for n in range(8)]),
            lambda r, i: lax.all_to_all(r, i, 0, 0, tiled=True),
            lambda r, i: lax.psum_scatter(r, i, tiled=True).sum(),
            lambda r, i: lax.axis_index(i),
        ],
        spec=[BOTH, P(None, XY)],
    )
    def test_collectives_over_the_mapped_axis(self, collective, spec):
        fn = jax.vmap(lambda r: r - collective(r, "i"), axis_name="i")
        self.assertConforms(fn, (X,), [spec], transforms=("eager", "grad"))

    def test_a_pmax_keeps_a_nan(self):
        x = np.where(np.arange(8)[:, None] == 5, np.nan, X).astype(np.float32)
        fn = jax.vmap(lambda r: lax.pmax(r, "i"), axis_name="i")
        self.assertTrue(np.isnan(jax.jit(fn)(self.put(x, XY))).all())


class TracingTest(MeshTest):
    @parameterized.named_parameters(
        ("scan", lambda x, inner: lax.fori_loop(0, 2, lambda _, c: c + inner(c + x), zeros())),
        ("while", lambda x, inner: lax.while_loop(jnp.any, lambda c: c + inner(c + x), zeros())),
        ("cond", lambda x, inner: lax.cond(x[0, 0] > 0, zeros, lambda: inner(x))),
        ("switch", lambda x, inner: lax.switch(x.argmax(), [zeros, lambda: inner(x), zeros])),
    )
    def test_nested_bodies_are_traced_once(self, level):
        calls = []

        def nested(depth):
            return lambda x: level(x, nested(depth - 1)) if depth else calls.append(0) or 2 * x

        (result,) = jax.make_jaxpr(nested(10))(self.f32((8, 16), "x")).out_avals
        self.assertEqual((len(calls), result.sharding.spec), (1, P("x", None)))

    def test_an_impure_body_draws_what_it_does_on_one_device(self):
        def fn(x):
            keys = iter(list(jax.random.split(jax.random.key(0), 8)))
            step = lambda _, c: c + x * jax.random.normal(next(keys), x.shape)  # noqa: E731
            return lax.fori_loop(0, 3, step, zeros())

        self.assertConforms(fn, (X,), [BOTH], BOTH)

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
