"""Scientific libraries, unedited, and the two things that they rely on."""

import dataclasses
import functools

import diffrax
import jax
import jax.numpy as jnp
import lineax
import numpy as np
import optimistix
from jax import P
from jax.extend.core import Primitive
from jax.interpreters import mlir

import sharding_rules
from tests.helpers import XY, MeshTest, collectives, floats


def laplacian(u):
    return sum(jnp.roll(u, shift, dim) - u for dim in range(u.ndim) for shift in (1, -1))


def solved(field, start):
    return diffrax.diffeqsolve(
        diffrax.ODETerm(field), diffrax.Heun(), 0, 1, 0.25, start, max_steps=4
    ).ys


class LibraryTest(MeshTest):
    def check(self, fn, args, specs):
        with jax.set_mesh(None):
            expected = jax.jit(fn)(*args)
        args = jax.device_put(args, specs)
        compiled = jax.jit(fn).lower(*args).compile()
        np.testing.assert_allclose(compiled(*args), expected, rtol=1e-3, atol=1e-4)
        return args

    def test_a_batch_of_ode_solves_stays_sharded(self):
        fn = jax.vmap(functools.partial(solved, lambda t, y, _: jnp.sin(y[::-1])))
        args = self.check(fn, [floats(64, 2)], [P(XY)])
        self.assertLess(sum(collectives(fn, *args).values()), 64 * 2 * 4 / 2)

    def test_the_gradient_of_an_ode_on_a_sharded_field(self):
        fn = jax.grad(lambda u: jnp.sum(solved(lambda t, u, _: laplacian(u) / 9, u) ** 2))
        self.check(fn, [floats(8, 16)], [P("x", "y")])

    def test_a_matrix_free_solve(self):
        def fn(b):
            shape, tag = jax.eval_shape(lambda: b), lineax.positive_semidefinite_tag
            operator = lineax.FunctionLinearOperator(lambda u: u - laplacian(u), shape, tag)
            return lineax.linear_solve(operator, b, lineax.CG(1e-5, 1e-5)).value

        self.check(fn, [floats(8, 16)], [P("x", "y")])

    def test_a_fit_to_sharded_data(self):
        def fn(t, y):
            def residuals(p, _):
                return p[0] * jnp.exp(-p[1] * t) - y

            solver = optimistix.LevenbergMarquardt(1e-5, 1e-5)
            return optimistix.least_squares(residuals, solver, jnp.ones(2), throw=False).value

        t = np.linspace(0, 2, 64, dtype=np.float32)
        self.check(fn, [t, 2 * np.exp(-1.5 * t)], [P(XY), P(XY)])


@jax.tree_util.register_static
@dataclasses.dataclass(frozen=True)
class Static:
    struct: jax.ShapeDtypeStruct


class StructTest(MeshTest):
    def setUp(self):
        super().setUp()
        specs = (), ("x",), ("y",), (XY,), (None, "x"), ("x", "y")
        self.structs = [jax.eval_shape(jnp.sin, self.f32((8, 8), *spec)) for spec in specs]

    def test_a_sharding_that_is_only_a_type_does_not_spoil_a_check_of_shapes(self):
        first, second, *_ = self.structs
        self.assertTrue(first == second == jax.ShapeDtypeStruct((8, 8), np.float32))
        self.assertTrue(first != jax.ShapeDtypeStruct((8, 4), np.float32))
        self.assertTrue(self.f32((8, 8), "x") != self.f32((8, 8), "y"))
        with sharding_rules.mode("off"):
            self.assertTrue(first != second)

    def test_no_cache_confuses_two_shardings(self):
        def zeros(struct):
            return jnp.zeros(struct.shape, out_sharding=struct.sharding.spec)

        in_a_tree = jax.jit(lambda static: zeros(static.struct))
        for cached in (
            functools.cache(zeros),
            jax.jit(zeros, static_argnums=0),
            lambda struct: in_a_tree(Static(struct)),
            lambda struct: jax.jit(lambda: in_a_tree(Static(struct)))(),
            functools.partial(jax.eval_shape, jnp.sin),
            {struct: zeros(struct) for struct in self.structs}.get,
        ):
            for struct in self.structs * 2:
                self.assertSpec(cached(struct), struct.sharding.spec)


class LibraryPrimitiveTest(MeshTest):
    def primitive(self, typing):
        made = Primitive("shifted")
        made.def_abstract_eval(typing)
        mlir.register_lowering(made, mlir.lower_fun(lambda x: jnp.roll(x, 1, 1), False))
        return made

    def test_a_result_that_states_no_sharding_takes_that_of_its_lowering(self):
        op = self.primitive(lambda x: jax.core.ShapedArray(x.shape, x.dtype))
        x = self.f32((8, 16), "x", "y")
        self.assertSpec(jax.eval_shape(op.bind, x), P("x", "y"))
        report = sharding_rules.explain(op.bind, x, compiled=True)
        self.assertEqual((report.total_bytes, report.compiled.bytes), (16, 16))

    def test_a_stated_sharding_stands(self):
        op = self.primitive(lambda x: x.update(sharding=x.sharding.update(spec=P("y"))))
        self.assertSpec(jax.eval_shape(op.bind, self.f32((8, 16), "x", "y")), P("y"))
