import jax
import jax.numpy as jnp
import numpy as np
import pytest
from absl.testing import parameterized
from jax import P, lax
from jax.experimental import pallas as pl
from jax.extend.core import Primitive
from jax.interpreters import ad, batching, mlir

import sharding_rules
from sharding_rules import Factor, Kind, Rule, RuleError, parallel_dims, register, shardable
from sharding_rules.testing import ConformanceTest, assert_traffic, check_rule
from tests.fuzz import schedules
from tests.helpers import FAST_LINKS, XY, MeshTest, collectives, floats

X, BOTH = floats(8, 16), P("x", "y")


def centre(x):
    return x - x.mean(-1, keepdims=True)


def refusing(x):
    if any(x.sharding.spec):
        raise sharding_rules.ShardingTypeError("not implemented")
    return x


def primitive(name="centre", abstract_eval=refusing):
    """A user's linear op, with no sharding rule."""
    made = Primitive(name)
    made.def_impl(jax.jit(made.bind))
    made.def_abstract_eval(abstract_eval)
    mlir.register_lowering(made, mlir.lower_fun(centre, multiple_results=False))
    ad.deflinear2(made, lambda cotangent, _: [made.bind(cotangent)])
    batching.primitive_batchers[made] = lambda xs, dims: (
        made.bind(jnp.moveaxis(xs[0], dims[0], 0)),
        0,
    )
    return made


class RegisterTest(ConformanceTest):
    def test_notation(self):
        op = primitive(abstract_eval=lambda x: jax.core.ShapedArray(x.shape, x.dtype))
        with register(op, "... n -> ... n", whole="n"):
            self.assertConforms(op.bind, (X,), [BOTH], BOTH)

    def test_decorated_function(self):
        op = primitive()

        @register(op)
        def rule(x):
            dims = parallel_dims(x, whole={x.ndim - 1})
            return Rule([dims], [dims])

        self.addCleanup(rule.undo)
        self.assertConforms(op.bind, (X,), [P(XY)], P(XY))

    def test_an_unknown_primitive_runs_whole_and_says_how_to_register_it(self):
        with self.assertWarnsRegex(
            sharding_rules.MissingRuleWarning, r"centre has no sharding rule.*\.register\("
        ):
            self.assertConforms(primitive().bind, (X,), [P("x")], transforms=("eager", "grad"))

    def test_a_namesake_does_not_get_a_built_in_rule(self):
        with self.assertWarns(sharding_rules.MissingRuleWarning):
            self.assertConforms(primitive("sin").bind, (X,), [P(None, "y")], transforms=())

    def test_check_rule_finds_the_smallest_layout_that_a_wrong_rule_fails(self):
        op = primitive()
        with register(op, "... n -> ... n"):
            with self.assertRaisesRegex(
                AssertionError, r"smallest failing layout is f32\[8,16@x\]"
            ):
                check_rule(op.bind, X)
        with register(op, "... n -> ... n", whole="n"):
            self.assertEqual(check_rule(op.bind, X, transforms=()), 11)


class RegistrationTest(MeshTest):
    def test_it_overrides_stock_and_cached_traces_until_it_is_undone(self):
        fn, x = jax.jit(lambda x: lax.transpose(x, (1, 0))), self.put(floats(8, 8), "x")
        self.assertSpec(fn(x), P(None, "x"))
        with register(lax.transpose_p, "a b -> a b", whole="a b"):
            self.assertSpec(fn(x), P("x"))
            np.testing.assert_array_equal(fn(x), floats(8, 8).T)
        self.assertSpec(fn(x), P(None, "x"))

    @parameterized.named_parameters(
        ("rank", "a -> a", r"for centre gives operand 0 rank 1, but its shape is \(8, 16\): dim 1"),
        ("size", "a b -> b a", "for centre does not fit dim 0 of result 0, of size 8: b is 16"),
        ("count", "a b, b -> a b", "for centre has 2 operands, but the op has 1"),
        ("open_size", "(a c) b -> (a c) b", "leaves the size of a open"),
        (
            "rank_of_a_rule",
            Rule([[Factor()]], [[Factor()]]),
            "for centre gives operand 0 rank 1.*dim 1",
        ),
        (
            "size_of_a_rule",
            lambda x: Rule([[f := Factor(), f]], [[f, f]]),
            "centre gives one factor to dim 0 .* dim 1",
        ),
        (
            "product",
            lambda x: Rule(*[[[(Factor(size=3), Factor(size=2)), Factor(Kind.WHOLE)]]] * 2),
            "centre splits dim 0",
        ),
        (
            "lost_factor",
            lambda x: Rule([parallel_dims(x)], [parallel_dims(x)]),
            "centre makes dim 0 of operand 0 parallel",
        ),
        ("signature", lambda x, y: None, "for centre must take 1 operands"),
        ("result", lambda x: None, "for centre must give a Rule"),
    )
    def test_a_rule_that_does_not_fit(self, rule, message):
        op = primitive()
        with register(op, rule), self.assertRaisesRegex(RuleError, message):
            jax.eval_shape(op.bind, self.f32((8, 16), "x"))

    def test_a_function_is_sent_to_shardable(self):
        with self.assertRaisesRegex(TypeError, "For a function, use sharding_rules.shardable"):
            register(jnp.sort, "n -> n")


class ShardableTest(ConformanceTest):
    @parameterized.named_parameters(
        ("parallel", [P(XY), P()], P(XY)),
        ("whole_dim_moves_and_returns", [BOTH, P("y")], BOTH),
        ("numpy_operand", [P("x"), None], P("x")),
    )
    def test_rows(self, in_specs, out_spec):
        fn = shardable("... n, n -> ... n", whole="n")(lambda x, scale: jnp.sort(x * scale))
        self.assertConforms(fn, (X, floats(16)), in_specs, out_spec)

    def test_a_missing_factor_is_summed(self):
        fn = shardable("m k, k n -> m n")(jnp.matmul)
        self.assertConforms(fn, (X, floats(16, 4)), [BOTH, P("y")], P("x"))

    def test_the_gradient_of_a_narrow_result_that_is_summed_and_moved(self):
        fn = shardable("m k, k n -> m n")(jnp.matmul)
        args = [np.round(x).astype(jnp.bfloat16) for x in (floats(64, 8), floats(8, 64))]
        for specs in ([BOTH, P("y", "x")], [P(None, "y"), P("x")], [P("y"), P("x", "y")]):
            self.assertConforms(fn, args, specs, transforms=["grad"])

    def test_compound_dims_several_results_and_further_arguments(self):
        @shardable("b (h d) -> b h, b h", whole="d", d=2)
        def heads(x, width, *, scale):
            x = x.reshape(len(x), -1, width) * scale
            return {"high": x.max(-1), "low": x.min(-1)}

        self.assertConforms(lambda x: heads(x, 2, scale=3.0), (X,), [BOTH], BOTH)

    def test_further_arguments_that_are_equal_keep_their_types(self):
        fn = shardable("n -> n")(lambda x, scale: x * scale)
        x = jax.device_put(np.arange(8, dtype=np.int32), jax.NamedSharding(self.mesh, P("x")))
        self.assertEqual([fn(x, scale).dtype for scale in (2, 2.0)], [np.int32, np.float32])

    def test_a_foreign_function(self):
        """LAPACK's LU, which jaxlib registers when it first lowers one."""
        jax.jit(lax.linalg.lu).lower(np.eye(2, dtype=np.float32))

        @shardable("b m n -> b m n", whole="m n")
        def lu(x):
            results = [x, *(jax.ShapeDtypeStruct(x.shape[:n], np.int32) for n in (2, 1))]
            return jax.ffi.ffi_call("lapack_sgetrf_ffi", results)(x)[0]

        self.assertConforms(lu, (floats(8, 4, 4),), [BOTH], BOTH, transforms=("eager",))

    def test_code_that_xla_cannot_see_into(self):
        @shardable("... n -> ... n", whole="n")
        def host_sort(x):
            return jax.pure_callback(np.sort, jax.ShapeDtypeStruct(x.shape, x.dtype), x)

        self.assertConforms(host_sort, (X,), [BOTH], BOTH, transforms=())


def tiled(x):
    """It works on whole tiles of 16 rows, and leaves out any rest."""
    tile = pl.BlockSpec((16, x.shape[1]), lambda i: (i, 0))

    def kernel(x_ref, out_ref):
        out_ref[...] = 2 * x_ref[...]

    like, grid = jax.ShapeDtypeStruct(x.shape, x.dtype), (len(x) // 16,)
    return pl.pallas_call(kernel, like, grid=grid, in_specs=[tile], out_specs=tile, interpret=True)(
        x
    )


class ScheduledTest(ConformanceTest):
    def setUp(self):
        super().setUp()
        self.enter_context(sharding_rules.mode("resolve", machine=FAST_LINKS))

    @parameterized.named_parameters(
        ("alone", lambda fn: fn, ()),
        ("remat", jax.checkpoint, ()),
        ("vmap", lambda fn: jax.vmap(fn, 1, 1), (3,)),
    )
    def test_the_axis_stays_away_between_two_sorts(self, transform, batch):
        wave, x = transform(shardable("m n -> m n")(jnp.sin)), floats(64, *batch, 64)
        fn, spec = lambda x: jnp.sort(wave(jnp.sort(x))), P("x", *[None] * len(batch), "y")
        self.assertConforms(fn, (x,), [spec], spec)
        with jax.set_mesh(self.mesh):
            found = collectives(fn, jax.device_put(x, spec))
        self.assertEqual(found, {"all-to-all": 2 * 3 / 4 * x.nbytes / 8})

    @parameterized.parameters(tiled, lambda x: 2 * x.reshape(-1, 16, x.shape[1]).reshape(x.shape))
    def test_no_block_is_smaller_than_the_function_can_take(self, fn):
        double = shardable("m n -> m n")(fn)
        between = lambda x: jnp.sort(double(jnp.sort(x)))  # noqa: E731
        self.assertConforms(between, (floats(64, 64),), [BOTH], BOTH, transforms=())

    def test_a_variable_that_is_set_anew_after_the_call(self):
        def fn(x):
            for scale in np.float32([[2], [2 + 2**-20], [5]]):
                x = jnp.sort(shardable("m n -> m n")(lambda x: x * scale)(jnp.sort(x)))  # noqa: B023
            return x

        x = floats(64, 64)
        with jax.set_mesh(self.mesh):
            actual = jax.jit(fn)(jax.device_put(x, BOTH))
        np.testing.assert_array_equal(actual, fn(x))

    def test_an_index_map_that_is_set_anew_after_the_call(self):
        def copy(x_ref, out_ref):
            out_ref[...] = x_ref[...]

        def fn(x):
            def pick(x):
                slab = pl.BlockSpec((None, *x.shape[1:]), lambda: (k, 0, 0))
                like = jax.ShapeDtypeStruct(x.shape[1:], x.dtype)
                return pl.pallas_call(copy, like, in_specs=[slab], interpret=True)(x)

            found = []
            for k in range(2):  # noqa: B007
                found.append(jnp.sort(shardable("s m n -> m n", whole="s")(pick)(jnp.sort(x))))
            return found

        self.assertConforms(fn, (floats(2, 64, 64),), [P(None, "x", "y")], transforms=())

    def test_a_variable_that_changes_between_calls(self):
        scales = []
        scaled = shardable("m n -> m n")(lambda x: x * scales[-1])

        def fn(x):
            for scale in (2, 5):
                scales.append(scale)
                x = scaled(x)
            return x

        self.assertConforms(fn, (X,), [BOTH], BOTH, transforms=("eager",))

    def test_partial_sums_in_f16_do_not_overflow(self):
        x = np.tile(np.float16([15000] * 8 + [-15000] * 8), (16, 1))
        total = shardable("m n -> m")(lambda x: x.sum(1))
        self.assertConforms(lambda x: total(x) + 1, (x,), [BOTH], transforms=("eager",))

    def test_a_pallas_kernel_with_a_custom_derivative_is_scheduled(self):
        double = jax.custom_vjp(tiled)
        double.defvjp(lambda x: (tiled(x), None), lambda _, g: (tiled(g),))
        fn = lambda x: jnp.sort(shardable("m n -> m n")(double)(jnp.sort(x)))  # noqa: E731
        x = floats(128, 64)
        self.assertConforms(fn, (x,), [BOTH], BOTH, transforms=("grad",))
        with jax.set_mesh(self.mesh):
            found = collectives(fn, jax.device_put(x, BOTH))
        self.assertEqual(found, {"all-to-all": 2 * 3 / 4 * x.nbytes / 8})

    def test_a_linear_function_is_transposed(self):
        product, w = shardable("m k, k n -> m n")(jnp.matmul), floats(16, 4)

        def fn(x, w, cotangent):
            return jax.linear_transpose(jax.jit(lambda x: product(x, w)), x)(cotangent)[0]

        self.assertConforms(fn, (X, w, floats(8, 4)), [BOTH, P("y"), P("x")], BOTH, transforms=())

    @parameterized.product(seed=[0, 1, 2, 3], mapped=[False, True])
    @pytest.mark.slow
    def test_random_schedules(self, seed, mapped):
        product = shardable("m k, k n -> m n")(jnp.matmul)
        fn = lambda x, w: jnp.sin(product(jnp.cos(x), w) + 1)  # noqa: E731
        x, spec = (floats(8, 8, 16), P("x", None, "y")) if mapped else (X, BOTH)
        with schedules.at_random(seed):
            fn = jax.vmap(fn, (0, None)) if mapped else fn
            self.assertConforms(fn, (x, floats(16, 8)), [spec, P("y")], transforms=("grad",))


class BudgetTest(MeshTest):
    def test_a_sharded_vmap_gathers_nothing(self):
        fn = jax.vmap(shardable("m n -> m n", whole="n")(centre))
        self.assertEmpty(collectives(fn, self.f32((8, 16, 4), "x", "y")))

    @parameterized.parameters(False, True)
    def test_assert_traffic(self, compiled):
        x = self.f32((64, 64), "x", "y")
        assert_traffic(jnp.sort, x, at_most=3072, compiled=compiled)
        with self.assertRaisesRegex(
            AssertionError, r"(?s)receives 3 KiB, over the budget of 1 KiB.*all-to-all"
        ):
            assert_traffic(jnp.sort, x, at_most=1024, compiled=compiled)
