"""`suggest` finds the usual layouts with no devices, and its shardings run."""

import dataclasses
import functools
import math

import equinox as eqx
import jax
import jax.numpy as jnp
import numpy as np
import optax
from absl.testing import parameterized
from jax import P
from jax.sharding import AbstractMesh, AxisType

import sharding_rules
from examples import experts
from sharding_rules import DoesNotFitError, explain, suggest
from sharding_rules.testing import ConformanceTest, assert_same_values
from tests.helpers import FAST_LINKS, XY, abstract, floats, make_mesh, needs_flax

LINE = AbstractMesh((8,), ("x",), (AxisType.Explicit,))


def like(*shape):
    return jax.ShapeDtypeStruct(shape, jnp.bfloat16)


def pairs(width, count):
    return [{"up": like(width, 4 * width), "down": like(4 * width, width)}] * count


def forward(layers, x):
    for w in layers:
        x += jax.nn.relu(x @ w["up"]) @ w["down"]
    return x


def step(layers, x):
    loss, gradient = jax.value_and_grad(lambda w: (forward(w, x) ** 2).mean())(layers)
    return jax.tree.map(lambda w, g: w - 0.1 * g, layers, gradient), loss


def placed(args, shardings):
    return jax.tree.map(lambda x, sharding: x.update(sharding=sharding), args, shardings)


class LayoutTest(parameterized.TestCase):
    def test_a_small_model_is_data_parallel(self):
        found = suggest(step, pairs(128, 2), like(2**16, 128), mesh=LINE, donate_argnums=0)
        self.assertEqual(set(jax.tree.leaves(found.specs[0])), {P(None, None)})
        self.assertEqual(found.specs[1], P("x", None))
        self.assertEqual(list(found.report.by_collective), ["all-reduce"])
        self.assertFalse(sharding_rules.is_enabled())

    def test_weights_that_do_not_fit_are_gathered_for_a_sharded_batch(self):
        layers, x = pairs(4096, 8), like(2**17, 4096)
        weights = sum(2 * math.prod(w.shape) for w in jax.tree.leaves(layers))

        def with_remat(layers, x):
            def loss(layers):
                block = jax.checkpoint(lambda x, w: forward([w], x))
                return (functools.reduce(block, layers, x) ** 2).mean()

            return jax.tree.map(lambda w, g: w - 0.1 * g, layers, jax.grad(loss)(layers))

        limit = 1.5 * weights
        found = suggest(with_remat, layers, x, mesh=LINE, donate_argnums=0, memory_limit=limit)
        self.assertTrue(all("x" in spec for spec in jax.tree.leaves(found.specs[0])))
        self.assertEqual(found.specs[1], P("x", None))
        self.assertLessEqual(found.report.peak_bytes, limit)
        self.assertLess(found.report.total_bytes, 3 * weights)

    def test_decoding_is_tensor_parallel(self):
        found = suggest(forward, pairs(8192, 3), like(4, 8192), mesh=LINE)
        self.assertEqual(found.specs[0], [{"up": P(None, "x"), "down": P("x", None)}] * 3)
        self.assertLess(found.report.total_bytes, 2**20)

    def test_an_argument_gives_up_an_axis_that_serves_better_elsewhere(self):
        def descend(w, x):
            return w - jax.grad(lambda w: (jnp.tanh(x @ w) ** 2).mean())(w)

        found = suggest(descend, like(512, 512), like(4096, 512), mesh=LINE)
        self.assertEqual(
            (found.specs, found.report.total_bytes), ((P(None, "x"), P(None, None)), 0)
        )

    def test_a_jitted_functions_donation_counts(self):
        args = pairs(4096, 2), like(64, 4096)
        peaks = [
            suggest(fn, *args, mesh=LINE, donate_argnums=donated).report.peak_bytes
            for fn, donated in ((jax.jit(step, donate_argnums=0), ()), (step, 0), (step, ()))
        ]
        self.assertEqual(peaks[0], peaks[1])
        self.assertLess(peaks[0], peaks[2])

    def test_it_warns_if_no_leaf_is_free(self):
        with self.assertWarnsRegex(UserWarning, "nothing to choose"):
            found = suggest(jnp.sin, abstract(LINE, (64,)), mesh=LINE)
        self.assertRegex(str(found), r"(?s)import sharding_rules.install.*P\(\), +# .*, as given")

    def test_a_leaf_that_has_a_sharding_keeps_it(self):
        x = abstract(LINE, (2**16, 128), None, "x", dtype=jnp.bfloat16)
        self.assertEqual(suggest(step, pairs(128, 2), x, mesh=LINE).shardings[1], x.sharding)

    def test_the_report_is_that_of_the_program_with_those_shardings(self):
        args = pairs(4096, 2), like(4096, 4096)
        found = suggest(step, *args, mesh=LINE, donate_argnums=(0,))
        jitted = jax.jit(step, out_shardings=(found.shardings[0], None), donate_argnums=0)
        again = explain(jitted, *placed(args, found.shardings))
        for name in ("total_bytes", "peak_bytes", "flops"):
            self.assertEqual(getattr(found.report, name), getattr(again, name))

    def test_a_number_of_devices_compares_meshes(self):
        with sharding_rules.mode("resolve", machine="h100"):
            found = suggest(forward, pairs(8192, 2), like(8192, 8192), mesh=32)
        self.assertCountEqual(found.compared, [(32,), (16, 2), (8, 4), (4, 8), (4, 2, 4)])
        self.assertEqual(next(iter(found.compared)), found.mesh.axis_sizes)
        self.assertLessEqual(found.report.seconds, 1.02 * min(found.compared.values())[0])
        self.assertEqual(found.shardings[1].mesh, found.mesh)

    def test_given_devices_it_makes_a_mesh_of_them(self):
        found = suggest(forward, pairs(1024, 1), like(4096, 1024), mesh=jax.devices()[2:6])
        self.assertCountEqual(found.mesh.devices.flat, jax.devices()[2:6])
        self.assertEqual(found.on_devices(), (found.mesh, found.shardings))

    def test_of_two_plans_that_are_as_fast_it_takes_the_leaner(self):
        """Arithmetic hides the gathers, so to shard the weights costs next to nothing."""
        layers = pairs(4096, 8)
        found = suggest(forward, layers, like(2**19, 4096), mesh=LINE)
        whole = jax.tree.map(lambda w: abstract(LINE, w.shape, dtype=w.dtype), layers)
        fastest = explain(forward, whole, abstract(LINE, (2**19, 4096), "x", dtype=jnp.bfloat16))
        self.assertBetween(found.report.seconds / fastest.seconds, 1.0001, 1.02)
        self.assertLess(found.report.peak_bytes, 0.9 * fastest.peak_bytes)

    def test_if_nothing_fits_it_gives_the_least_and_the_largest_values(self):
        message = r"(?s)fit in 64 MiB.*least is 38\d[.\d]* MiB.*192 MiB: 3 of .*layers\[\*\]"
        with self.assertRaisesRegex(DoesNotFitError, message):
            suggest(forward, pairs(8192, 3), like(4, 8192), mesh=LINE, memory_limit=2**26)

    def test_the_default_limit_leaves_room_for_the_estimates_error(self):
        def on(memory, *args):
            machine = dataclasses.replace(sharding_rules.Machine.named("v5p"), memory=memory)
            with sharding_rules.mode("resolve", machine=machine):
                return suggest(forward, pairs(8192, 3), *args, mesh=LINE).report.peak_bytes

        roomy = on(2**40, x := like(2**16, 8192))
        self.assertLess(on(1.1 * roomy, x), 0.85 * 1.1 * roomy)
        with self.assertWarnsRegex(sharding_rules.MemoryWarning, r"38\d.* of a device's 400 MiB"):
            on(400 * 2**20, like(4, 8192))
        self.assertRaisesRegex(DoesNotFitError, "fit in 340 MiB", on, 340 * 2**20, like(4, 8192))

    @parameterized.named_parameters(
        ("mesh_of_another_kind", dict(mesh=(2, 4)), TypeError, "mesh must be a Mesh"),
        ("no_devices", dict(mesh=0), ValueError, "above zero"),
        (
            "auto_axes",
            dict(mesh=AbstractMesh((8,), ("x",), (AxisType.Auto,))),
            ValueError,
            "all Explicit",
        ),
        ("limit_as_text", dict(memory_limit="1GB"), ValueError, "memory_limit must be a number"),
        ("limit_of_nothing", dict(memory_limit=0), ValueError, "memory_limit must be a number"),
        ("donation", dict(donate_argnums=(2,)), ValueError, "positions among 2 arguments"),
    )
    def test_bad_options(self, options, error, message):
        with self.assertRaisesRegex(error, message):
            suggest(forward, pairs(8, 1), like(8, 8), **{"mesh": LINE} | options)

    def test_bad_arguments(self):
        other = abstract(AbstractMesh((2, 4), XY, (AxisType.Explicit,) * 2), (8, 8), "y")
        with self.assertRaisesRegex(ValueError, "x is sharded on .* but the mesh is"):
            suggest(forward, pairs(8, 1), other, mesh=LINE)
        with self.assertRaisesRegex(ValueError, "x is already sharded"):
            suggest(forward, pairs(8, 1), other, mesh=8)
        self.assertRaisesRegex(TypeError, "no array", suggest, jnp.zeros, (8, 8), mesh=LINE)
        self.assertRaisesRegex(TypeError, "takes a function", suggest, like(8), mesh=LINE)


class BatchTest(parameterized.TestCase):
    @parameterized.parameters("cpu", "h100")
    def test_tokens_are_sharded_as_the_work_on_them_is(self, machine):
        def loss(table, tokens):
            logits = jax.nn.log_softmax(table[tokens[:, :-1]] @ table.T)
            return jnp.take_along_axis(logits, tokens[:, 1:, None], -1).mean()

        scale = 1 if machine == "cpu" else 16
        table = jax.ShapeDtypeStruct((2048 * scale, 256 * scale), np.float32)
        tokens = jax.ShapeDtypeStruct((16 * scale, 129), np.int32)
        with sharding_rules.mode("resolve", machine=machine):
            found = suggest(jax.value_and_grad(loss), table, tokens, mesh=make_mesh())
        self.assertIsNotNone(found.specs[1][0])


class RunningTest(ConformanceTest):
    def assertRuns(self, fn, state, x):
        """With the suggested shardings, `fn` divides its work and gives one device's new state."""
        self.enter_context(sharding_rules.mode("resolve", machine=FAST_LINKS))
        found = suggest(fn, state, x, mesh=self.mesh, donate_argnums=0)
        self.assertLess(found.report.repeated_share, 0.2)
        expected = jax.jit(fn)(state, x)
        with jax.set_mesh(self.mesh):
            jitted = jax.jit(fn, out_shardings=found.shardings[0])
            assert_same_values(jitted(*jax.device_put((state, x), found.shardings)), expected)

    def test_equinox_and_optax(self):
        arrays, rest = eqx.partition(eqx.nn.MLP(32, 8, 64, 2, key=jax.random.key(0)), eqx.is_array)
        optimiser = optax.sgd(0.1, momentum=0.9)

        def update(state, x):
            gradient = jax.grad(lambda w: (jax.vmap(eqx.combine(w, rest))(x) ** 2).mean())(state[0])
            updates, moments = optimiser.update(gradient, state[1])
            return optax.apply_updates(state[0], updates), moments

        self.assertRuns(update, (arrays, optimiser.init(arrays)), floats(256, 32))

    def test_leaves_that_are_not_arrays_get_none(self):
        mlp = eqx.nn.MLP(32, 8, 64, 1, key=jax.random.key(0))
        found = suggest(lambda m, x, n: jax.vmap(m)(x) * n, mlp, floats(256, 32), 3, mesh=self.mesh)
        self.assertEqual((found.shardings[0].activation, found.shardings[2]), (None, None))
        self.assertEqual(found.shardings[0].layers[0].weight.mesh, self.mesh)

    def test_keys_and_scalars(self):
        def update(state, x):
            key, own = jax.random.split(state[0])
            return key, state[1] + 1, state[2] + jax.random.normal(own, x.shape) @ x.T

        self.assertRuns(update, (jax.random.key(0), np.int32(0), floats(64, 64)), floats(64, 128))

    def test_another_mesh_may_be_set(self):
        with jax.set_mesh(make_mesh((1, 2))):
            self.assertEqual(suggest(jnp.sin, like(4096), mesh=LINE).specs, (P("x"),))

    @needs_flax()
    def test_flax(self):
        from flax import linen, nnx

        def descent(apply):
            def update(w, x):
                gradient = jax.grad(lambda w: (apply(w, x) ** 2).mean())(w)
                return jax.tree.map(lambda a, g: a - 0.1 * g, w, gradient)

            return update

        x, dense = floats(256, 32), linen.Dense(64)
        self.assertRuns(descent(dense.apply), dense.init(jax.random.key(0), x), x)
        graph, state = nnx.split(nnx.Linear(32, 64, rngs=nnx.Rngs(0)))
        self.assertRuns(descent(lambda w, x: nnx.merge(graph, w)(x)), state, x)


class ExpertsTest(parameterized.TestCase):
    def test_each_device_gets_its_own_experts(self):
        found = experts.plan()
        self.assertEqual(
            [found.shardings[0][n].spec for n in ("up", "down")], [P("x", None, None)] * 2
        )
        self.assertLess(found.report.by_collective["all-gather"], 2 * 4096 * 2048)  # one matrix
