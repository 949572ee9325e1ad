"""Ops give one device's values whatever they are written inside."""

import re
from functools import partial

import jax
import jax.numpy as jnp
import numpy as np
from absl.testing import parameterized
from jax import P, lax
from jax.experimental import pallas as pl
from jax.experimental.xla_metadata import set_xla_metadata
from jax.sharding import AxisType

from sharding_rules import mode, shardable
from sharding_rules.testing import assert_same_values
from tests.fuzz import schedules
from tests.helpers import DEAR_LINKS, XY, MeshTest, collectives, floats, make_mesh

product = shardable("m k, k n -> m n")(jnp.matmul)


class ContextTest(MeshTest):
    def assertSame(self, fn, args, specs):
        with jax.set_mesh(None):
            expected = jax.jit(fn)(*args)
        assert_same_values(jax.jit(fn)(*jax.device_put(list(args), list(specs))), expected)


def on_replicas(fn, *is_own, check_vma=True):
    """`fn` in a `shard_map` over x, on its own row of some arguments. On one device, a loop."""

    def one(index, *xs):
        given = (x[index] if own else x for x, own in zip(xs, is_own, strict=True))
        return fn(*given)[None]

    def mapped(*xs):
        if jax.sharding.get_abstract_mesh().empty:
            return jnp.concatenate([one(index, *xs) for index in range(2)])
        specs = tuple(P("x") if own else P() for own in is_own)
        options = dict(in_specs=specs, out_specs=P("x"), axis_names={"x"}, check_vma=check_vma)
        return jax.shard_map(partial(one, 0), **options)(*xs)

    return mapped


def gradient(fn, argnums):
    return jax.grad(lambda *xs: jnp.sin(fn(*xs)).sum(), argnums)


class ShardMapTest(ContextTest):
    @parameterized.product(
        layer=[
            product,
            shardable("m k, k n -> m n")(lambda x, w: (x[:, :, None] * w).sum(1)),
            lambda x, w: jax.vmap(product, (0, None))(x[:, None], w)[:, 0],
        ],
        check_vma=[True, False],
    )
    def test_a_shardables_gradients_are_summed_over_the_replicas(self, layer, check_vma):
        fn = gradient(on_replicas(layer, True, False, check_vma=check_vma), (0, 1))
        self.assertSame(fn, [floats(2, 16, 8), floats(8, 8)], [P("x", "y"), P()])

    @parameterized.product(
        layer=[product, lambda x, w: jax.vmap(product, (0, None))(x[:, None], w)[:, 0]],
        wrap=[lambda fn: fn, jax.jit, partial(jax.checkpoint, policy=lambda *_, **__: True)],
    )
    def test_what_each_replica_saves_is_not_typed_as_replicated(self, layer, wrap):
        fn = on_replicas(wrap(lambda x, w: layer(jnp.sin(x), w)), True, False)
        x, w = floats(2, 16, 8), floats(8, 8)
        with jax.set_mesh(None):
            y, pull = jax.vjp(fn, x, w)
            expected = pull(y)

        y, pull = jax.jit(partial(jax.vjp, fn))(self.put(x, "x", "y"), self.put(w))
        # The host reads one copy of what is replicated, as a schedule may.
        pull = jax.tree.map(lambda saved: jax.device_put(np.array(saved), saved.sharding), pull)
        assert_same_values(jax.jit(lambda pull, y: pull(y))(pull, y), expected)

    def test_the_gradient_of_what_a_shardable_closes_over_is_summed(self):
        def loss(scale, x):
            layer = shardable("m n -> m n")(lambda x: x * scale)
            return jnp.sin(on_replicas(layer, True)(x)).sum()

        x = floats(2, 16, 8)
        placed = self.put(x, "x", "y")
        with jax.set_mesh(None):
            expected, scale = jax.grad(loss)(0.5, x), jnp.float32(0.5)
        assert_same_values(jax.jit(jax.grad(loss))(scale, placed), expected)

    def test_so_it_is_where_a_vmap_has_the_other_axes(self):
        def layer(x, w):
            return jax.vmap(shardable("k -> k", whole="k")(lambda row: jnp.tanh(row @ w)))(x)

        fn = gradient(on_replicas(layer, True, False), (0, 1))
        self.assertSame(fn, [floats(2, 16, 8), floats(8, 8) / 3], [P("x", "y"), P()])

    def test_the_gradient_of_a_conv_with_batch_groups(self):
        def conv(x, w):
            numbers = lax.ConvDimensionNumbers((0, 1, 2), (1, 2, 0), (1, 0, 2))
            return lax.conv_general_dilated(x, w, (1,), [(3, 0)], None, None, numbers, 1, 8)

        fn = gradient(on_replicas(conv, True, False), (0, 1))
        self.assertSame(fn, [floats(2, 8, 12, 1), floats(3, 32, 12) / 9], [P("x", "y"), P()])

    def test_an_operand_keeps_the_place_of_an_axis_of_size_one(self):
        def fn(x):
            return on_replicas(jnp.sin, True)(x)[:, 1:] + jnp.cumsum(x, 1)[:, 1:]

        with jax.set_mesh(jax.make_mesh((2, 1, 4), ("x", "z", "y"))):
            self.assertSame(fn, [floats(2, 16, 8)], [P(("z", "x"), "y")])

    def test_a_shardable_with_a_collective_among_the_replicas(self):
        total = shardable("m n -> m n")(lambda x: lax.psum(x, "x"))
        fn = jax.shard_map(total, in_specs=P("x"), out_specs=P(), axis_names={"x"})
        x = floats(16, 8)
        assert_same_values(jax.jit(fn)(self.put(x, "x", "y")), x[:8] + x[8:])

    def test_a_weight_of_a_mapped_kernel(self):
        def layer(x, w):
            like = jax.ShapeDtypeStruct(w.shape, w.dtype, manual_axis_type=jax.typeof(x).mat)
            multiply = lambda x, w, out: out.set(x[...] * w[...])  # noqa: E731
            return jax.vmap(pl.pallas_call(multiply, like, interpret=True), (0, None))(x, w)

        fn = on_replicas(layer, True, False, check_vma=False)
        self.assertSame(fn, [floats(2, 8, 16), floats(16)], [P("x", "y"), P()])

    def test_replicas_whose_experts_take_other_turns(self):
        sizes = np.int32([[32] * 8, [32, 72, 0, 24, 32, 32, 32, 32]])
        args = floats(2, 256, 64), floats(8, 64, 256), sizes
        fn, specs = on_replicas(lax.ragged_dot, True, False, True), [P("x", "y"), P("y"), P("x")]
        with mode("resolve", machine=DEAR_LINKS):
            self.assertSame(fn, args, specs)
            self.assertIn("collective-permute", collectives(fn, *jax.device_put(args, (*specs,))))

    @parameterized.product(how=["cond", "while"], check_vma=[True, False])
    def test_a_halo_that_only_some_replicas_fetch(self, how, check_vma):
        def rolled(x, times):
            x = jnp.roll(x, 1)
            if how == "cond":
                return lax.cond(times > 1, lambda: jnp.roll(x, 1), lambda: x)
            return lax.fori_loop(0, times, lambda _, x: jnp.roll(x, 1), x)

        fn = on_replicas(rolled, True, True, check_vma=check_vma)
        self.assertSame(fn, [floats(2, 64), np.int32([1, 3])], [P("x", "y"), P("x")])

    def test_a_mapped_loop_keeps_its_schedule(self):
        def grown(row):
            step = lambda carry: (carry[0] + 1, carry[1] + 1)  # noqa: E731
            return lax.while_loop(lambda carry: carry[1].sum() < 40, step, (0, row))[1]

        self.assertSame(on_replicas(jax.vmap(grown), True), [floats(2, 32, 8)], [P("x", "y")])

    def test_a_sum_waits_for_the_end_of_a_loop(self):
        def total(xs):
            start = lax.pcast(jnp.zeros(64), "x", to="varying")
            return lax.scan(lambda t, x: (t + x.sum(0), None), start, xs)[0]

        found = collectives(on_replicas(total, True), self.f32((2, 16, 512, 64), "x", None, "y"))
        self.assertEqual(sum(found.values()), 2 * 3 / 4 * 64 * 4)

    def test_a_gradient_over_one_replica(self):
        def fn(x, w):
            specs = dict(in_specs=(P("x"), P()), out_specs=P("x"), axis_names={"x"})
            is_plain = jax.sharding.get_abstract_mesh().empty
            return x @ w if is_plain else jax.shard_map(jnp.matmul, **specs)(x, w)

        with jax.set_mesh(make_mesh((1, 4))):
            self.assertSame(gradient(fn, 1), [floats(8, 8), floats(8, 8)], [P(XY), P()])


def smoothed(x, decay):
    def join(first, second):
        return first[0] * second[0], second[0] * first[1] + second[1]

    return lax.associative_scan(join, (jnp.full(len(x), decay), x))[1]


def window(x, scale):
    q = x.reshape(1, -1, 1, 1)
    return jax.nn.dot_product_attention(q * scale, q, q, local_window_size=1)


class VmapTest(ContextTest):
    def test_jaxs_own_checks_allow_a_call_on_an_array_that_it_closes_over(self):
        def fn(flags, x):
            with jax.enable_checks(True):
                return jax.vmap(lambda flag: jnp.where(flag, x, jnp.flip(x)))(flags)

        args = np.arange(4) % 3 == 1, floats(8, 4)
        self.assertConforms(fn, args, [P("x"), P("x")], transforms=())

    @parameterized.product(
        fn=[
            smoothed,
            window,
            lambda x, query: jnp.searchsorted(jnp.sort(x), query),
            lambda x, scale: shardable("n -> n")(jnp.sin)(x * scale),
            jax.grad(lambda x, scale: jnp.sin(x * scale).sum()),
        ],
        specs=[(P(XY), P(XY)), (P("y"), P("x")), (P(XY), P("y"))],
    )
    def test_it_closes_over_a_sharded_array(self, fn, specs):
        def mapped(x, scales):
            return jax.vmap(lambda scale: fn(x, scale))(scales)

        self.assertSame(mapped, [floats(48), floats(8) / 3], specs)

    def test_a_shard_map_takes_an_array_with_the_mapped_axes(self):
        def mapped(x, w, scales):
            return jax.vmap(lambda s: on_replicas(jnp.matmul, True, False)(x * s, w))(scales)

        args = floats(2, 4, 8), floats(8, 8), floats(4)
        self.assertSame(mapped, args, [P("x"), P("y"), P("y")])

    @parameterized.parameters((None, XY), ("x", "y"), (XY, None))
    def test_the_gradient_of_a_device_put_moves_nothing(self, *spec):
        fn = gradient(jax.vmap(jax.device_put), 0)
        x = floats(8 if spec[0] else 3, 8)
        self.assertSame(fn, [x], [P(*spec)])
        self.assertEmpty(collectives(fn, self.put(x, *spec)))

    def test_an_argument_that_is_no_array(self):
        stages = jax.vmap(lambda x, name: x * len(name), (0, None))
        self.assertSame(lambda x: stages(x, "train"), [floats(8, 8)], [P(XY)])


@jax.custom_batching.custom_vmap
def centred(x):
    return x


centred.def_vmap(lambda size, is_mapped, x: (x - x.mean(0), True))


class OurOwnVmapTest(ContextTest):
    """`lax.map`, `scan` and `associative_scan` put the user's function under a `vmap` of ours."""

    @parameterized.named_parameters(
        ("bits", lambda row: lax.rng_bit_generator(row, (4,))[1], np.uint32),
        ("custom_vmap", centred, np.float32),
    )
    def test_a_function_that_sees_its_batch(self, fn, dtype):
        rows = np.arange(256, dtype=dtype).reshape(64, 4)
        self.assertSame(lambda x: lax.map(fn, x, batch_size=16), [rows], [P(XY)])
        self.assertSame(lambda x: lax.map(fn, x), [rows], [P(XY)])

    def test_a_custom_vmap_in_an_associative_scan(self):
        fn = partial(lax.associative_scan, lambda a, b: centred(a) + b)
        self.assertSame(fn, [floats(64, 3)], [P(XY)])

    @parameterized.named_parameters(
        ("dear", lambda row: jnp.tanh(jnp.outer(row, row)).sum(), True),
        ("cheap", jnp.max, False),
    )
    def test_a_branch_stays_one_if_it_is_dear(self, branch, stays):
        def fn(x):
            return lax.map(lambda row: lax.cond(row[0] > 3, branch, jnp.sum, jnp.sin(row)), x)

        x = floats(256, 63)
        self.assertSame(fn, [x], [P(XY)])
        self.assertEqual("stablehlo.case" in jax.jit(fn).lower(self.put(x, XY)).as_text(), stays)


def in_x64(fn):
    def scoped(x):
        with jax.enable_x64(True):
            return fn(x.astype(np.float64) + 1e8)

    return scoped


class ScopeTest(ContextTest):
    def test_the_cotangent_of_a_shardable_function_keeps_its_64_bits(self):
        def loss(x):
            with jax.enable_x64(True):
                x = x.astype(np.float64)
                y = shardable("m n -> m")(lambda x: (x @ jnp.eye(4)).sum(1))(x)
                return (((y * (1 + 2.0**-40)).sum() - x.sum()) * 2.0**40).astype(np.float32)

        found = jax.jit(jax.grad(loss))(self.put(floats(8, 4), "x"))
        np.testing.assert_allclose(found, 1, rtol=1e-3)

    @parameterized.named_parameters(
        ("fft2", jnp.fft.fft2),
        ("sum_by_a_scan", lambda x: lax.scan(lambda c, a: (c + a, None), x[0], x)[0]),
        ("long_loop", lambda x: lax.fori_loop(0, 300, lambda _, c: c + x.sum(0), x[0])),
        (
            "carry_that_settles",
            lambda x: lax.fori_loop(0, 2, lambda _, c: c + x, np.ones((32, 32))),
        ),
        ("mapped_loop", jax.vmap(lambda r: lax.while_loop(lambda c: c[0] > 9, jnp.sqrt, r))),
        ("median", lambda x: jnp.median(x, 0)),
        ("shardable", shardable("m n -> m n")(lambda x: x / 3 + np.float64(1e-9))),
        ("constant_of_a_call", jax.jit(lambda x: jnp.sort(x, 0) * np.linspace(0, 1, 32))),
    )
    def test_x64_inside_the_jit(self, fn):
        for seed in (0, 1):
            with schedules.at_random(seed):
                self.assertSame(in_x64(fn), [floats(32, 32)], [P(XY)])

    def test_a_window_without_rank_promotion(self):
        with jax.numpy_rank_promotion("raise"):
            self.assertSame(partial(window, scale=1), [floats(64)], [P(XY)])

    @parameterized.parameters(P(), P(XY))
    def test_a_ragged_dot_of_dtypes_that_do_not_promote(self, *spec):
        rows, weights = np.ones((512, 8), jnp.bfloat16), np.ones((8, 8, 4), jnp.float8_e4m3fn)
        args = rows, weights, np.full(8, 64, np.int32)
        self.assertSame(lax.ragged_dot, args, [P(XY), P(*spec), P()])

    def test_a_named_sharding_with_an_unconstrained_dim(self):
        sharding = jax.NamedSharding(self.mesh, P("x", P.UNCONSTRAINED))
        x = self.put(floats(8, 8), None, "y")
        self.assertSpec(jax.jit(lambda x: lax.with_sharding_constraint(x, sharding))(x), P(*XY))
        with self.assertRaisesRegex(ValueError, "not found in mesh"):
            jax.NamedSharding(self.mesh, P("z", P.UNCONSTRAINED))


def accumulated(batches):
    return lax.scan(lambda total, x: (total + x.T @ x, None), jnp.zeros((64, 64)), batches)[0]


def labelled(fn):
    def scoped(*args):
        with set_xla_metadata(label="kept"):
            return fn(*args)

    return scoped


class MetadataTest(ContextTest):
    @parameterized.parameters(lambda fn: fn, jax.jit, jax.checkpoint)
    def test_a_loop_under_it_is_scheduled_and_keeps_it(self, wrap):
        batches, fn = self.f32((16, 512, 64), None, XY), labelled(wrap(accumulated))
        self.assertEqual(sum(collectives(fn, batches).values()), 2 * 7 / 8 * 64 * 64 * 4)
        text = jax.jit(fn).lower(batches).as_text()
        self.assertRegex(text, r'dot_general.*label = "kept"')

    def test_a_shardable_keeps_it_on_other_blocks(self):
        def fn(x):
            return jnp.sort(labelled(shardable("m n -> m n")(jnp.sin))(jnp.sort(x)))

        x = self.f32((64, 64), *XY)
        with mode("resolve", machine=DEAR_LINKS):
            (line,) = re.findall(r"stablehlo.sine.*", jax.jit(fn).lower(x).as_text())
        self.assertRegex(line, r'label = "kept".*8x64xf32')


class ModeTest(MeshTest):
    @parameterized.parameters({"machine": "h100"}, {"schedule": False})
    def test_a_setting_of_the_whole_program_cannot_change_inside_it(self, **setting):
        fn, x = mode("resolve", **setting)(lambda x: jnp.sin(x)), self.put(floats(8), XY)
        with self.assertRaisesRegex(ValueError, rf"mode\({next(iter(setting))}=...\) has no eff"):
            jax.jit(fn)(x)
        assert_same_values(jax.vmap(fn)(x), np.sin(floats(8)))
        with mode("resolve", **setting):
            assert_same_values(jax.jit(fn)(x), np.sin(floats(8)))


class SharedTangentTest(ContextTest):
    def test_its_gradient_is_summed_over_the_replicas(self):
        def slope(x, w, tangent):
            product = shardable("m k, k n -> m n")(jnp.matmul)
            return jax.jvp(lambda x: product(x, w), [x], [tangent])[1]

        def loss(tangent, x, w):
            specs = P("x"), P(), P()
            each = jax.shard_map(slope, in_specs=specs, out_specs=P("x"), axis_names={"x"})
            return (each(x, w, tangent) * x).sum()

        tangent, x, w = floats(4, 8), floats(8, 8), floats(8, 8, seed=1)
        found = jax.jit(jax.grad(loss))(self.put(tangent), self.put(x, "x"), self.put(w))
        np.testing.assert_allclose(found, (x[:4] + x[4:]) @ w.T, atol=1e-4)


class AutoAxisTest(ContextTest):
    def test_a_vmap_keeps_its_axis_on_the_result_of_a_shardable(self):
        kinds = AxisType.Explicit, AxisType.Explicit, AxisType.Auto
        mesh = jax.make_mesh((2, 2, 2), ("x", "y", "z"), kinds)
        scaled = shardable("m n, n -> m n")(lambda x, w: x * w[None])
        fn = jax.vmap(scaled, in_axes=(0, None))
        x, w = floats(6, 24, 12), floats(12)
        with jax.set_mesh(mesh):
            found = jax.jit(fn)(jax.device_put(x, P("y", "x")), jax.device_put(w, P("z")))
            self.assertEqual(jax.typeof(found).sharding.spec, P("y", "x", None))
        np.testing.assert_array_equal(found, x * w)
