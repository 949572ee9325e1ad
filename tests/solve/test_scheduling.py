"""The schedule from outside: what it finds at real sizes, and how the user stays in charge."""

import functools
import os
import warnings
from unittest import mock

import jax
import jax.numpy as jnp
import numpy as np
from absl.testing import parameterized
from jax import P, lax

import sharding_rules
from sharding_rules import Link, Machine, explain, mode, optimiser, pipeline
from sharding_rules.frontend import reader
from sharding_rules.reports import hlo
from sharding_rules.solve import search
from sharding_rules.testing import assert_same_values
from tests.helpers import XY, MeshTest, floats, python


def two_layers(weights, x):
    return jnp.sum((jnp.tanh(x @ weights[0]) @ weights[1]) ** 2)


def accumulated(weights, batches):
    def add(total, batch):
        return jax.tree.map(jnp.add, total, jax.grad(two_layers)(weights, batch)), None

    return lax.scan(add, jax.tree.map(jnp.zeros_like, weights), batches)[0]


def recurrent(w, xs):
    return lax.scan(lambda h, x: (jnp.tanh(h @ w + x), None), xs[0], xs)[0]


def sorted_twice(x, between=lambda x: x):
    return jnp.sort(between(jnp.sort(x) * 2) % 3)


class FindingTest(MeshTest):
    def check(self, fn, values, specs):
        """The bytes by collective, once the values and the prediction are known to be right."""
        with jax.set_mesh(None):
            expected = jax.jit(fn)(*values)
        args = jax.device_put(values, specs)
        assert_same_values(jax.jit(fn)(*args), expected)
        report = explain(fn, *args, compiled=True)
        self.assertEqual(report.total_bytes, report.compiled.bytes)
        return report.by_collective

    def test_gradients_are_summed_once_after_a_loop(self):
        weights = floats(16, 32) / 4, floats(32, 16) / 4
        found = self.check(accumulated, (weights, floats(8, 512, 16)), (P(), P(None, XY)))
        self.assertEqual(sum(found.values()), 2 * 7 / 8 * 2 * 16 * 32 * 4)

    def test_a_weight_is_gathered_once_before_a_loop(self):
        found = self.check(
            recurrent, (floats(16, 16) / 4, floats(12, 256, 16)), (P(XY), P(None, XY))
        )
        self.assertEqual(found, {"all-gather": 7 / 8 * 16 * 16 * 4})

    def test_a_weight_is_gathered_once_before_a_while_loop(self):
        def fn(w, x):
            return lax.while_loop(
                lambda c: c[0] < 5, lambda c: (c[0] + 1, jnp.tanh(c[1] @ w)), (0, x)
            )[1]

        found = self.check(fn, (floats(16, 16) / 4, floats(256, 16)), (P(XY), P(XY)))
        self.assertEqual(found, {"all-gather": 7 / 8 * 16 * 16 * 4})

    @parameterized.named_parameters(
        ("vdot", jnp.vdot),
        ("sum", lambda a, b: a.ravel().sum() * b.reshape(-1).max()),
    )
    def test_arrays_that_are_flattened_to_be_reduced_stay_in_place(self, fn):
        arrays = floats(3, 16, 32), floats(3, 16, 32, seed=1)
        found = self.check(fn, arrays, (P(None, "x", "y"),) * 2)
        self.assertLessEqual(sum(found.values()), 2 * 7)

    def test_a_flat_array_that_is_also_used_otherwise_is_still_made(self):
        def fn(a, b):
            flat = a.ravel()
            return flat @ b.ravel(), flat @ flat, jnp.cumsum(flat)

        self.check(fn, (floats(16, 32), floats(32, 16)), (P("x", "y"),) * 2)

    def test_a_layout_carries_through_a_conditional(self):
        def fn(x):
            return sorted_twice(x, lambda y: lax.cond(y[0, 0] < 0, jnp.sin, jnp.cos, y))

        found = self.check(fn, (floats(64, 64),), (P("x", "y"),))
        self.assertEqual(found["all-to-all"], 2 * 1536)

    def test_a_draw_from_a_sharded_vocabulary_merges_candidates(self):
        def fn(logits):
            key = jax.random.key(0)
            return (
                jax.random.categorical(key, logits),
                lax.approx_max_k(logits, 4),
                logits.argmin(1),
            )

        self.assertLess(sum(self.check(fn, (floats(4, 4096),), (P("x", "y"),)).values()), 512)

    def test_sharded_experts_stay_in_place_in_a_ragged_dot_and_its_gradients(self):
        sizes = np.array([3, 0, 1, 4, 2, 0, 2, 3], np.int32)
        fn = jax.value_and_grad(lambda x, w: jnp.sin(lax.ragged_dot(x, w, sizes)).sum(), (0, 1))
        x, w = floats(16, 64), floats(8, 64, 64) / 8
        self.assertLess(sum(self.check(fn, (x, w), (P(), P(XY))).values()), 4 * x.nbytes)

    def test_an_initialiser_in_a_scan_draws_only_its_shards(self):
        def init(key):
            return lax.map(lambda key: jax.random.normal(key, (256, 256)), jax.random.split(key, 4))

        key = jax.random.key(0)
        compiled = jax.jit(init, out_shardings=P(None, XY)).lower(key).compile()
        assert_same_values(compiled(key), init(key))
        self.assertLess(compiled.memory_analysis().temp_size_in_bytes, 2 * 256 * 256 * 4)
        self.assertEqual(hlo.bytes_received(compiled.as_text()), 0)

    @parameterized.parameters("out_shardings", "device_put")
    def test_a_stated_placement_takes_our_routes(self, how):
        x, target = (
            self.f32((64, 64, 64), "y", None, "x"),
            jax.NamedSharding(self.mesh, P(None, XY)),
        )
        put = jax.jit(lambda x: jax.device_put(-x, target))
        fn = jax.jit(jnp.negative, out_shardings=target) if how == "out_shardings" else put
        report = explain(fn, x, compiled=True)
        self.assertEqual(report.by_collective, {"all-to-all": report.compiled.bytes})

    def test_no_gather_is_shared_across_a_remat(self):
        fn = jax.grad(lambda w, x: jnp.sin(jax.checkpoint(lambda: jnp.tanh(x @ w) @ w.T)()).sum())
        rows = explain(fn, self.f32((64, 64), XY), self.f32((8192, 64), XY)).rows
        gathers = [row for row in rows if "all-gather" in row.method]
        self.assertEqual({row.backward for row in gathers}, {False, True})


class ControlTest(MeshTest):
    def setUp(self):
        super().setUp()
        self.x = self.f32((64, 64), "x", "y")

    def moved(self, fn):
        return explain(fn, self.x, compiled=True).compiled.bytes // 1536

    @parameterized.named_parameters(
        ("reshard", lambda x: jax.reshard(x, P("x", "y"))),
        ("constraint", lambda x: lax.with_sharding_constraint(x, P("x", "y"))),
        ("out_sharding", lambda x: jnp.reshape(x, (64, 64, 1), out_sharding=P("x", "y"))[..., 0]),
        ("method_reshape", lambda x: x.reshape(64, 64, 1, out_sharding=P("x", "y"))[..., 0]),
        ("method_repeat", lambda x: x[..., None].repeat(2, 2, out_sharding=P("x", "y"))[..., 0]),
        ("in_a_jit", jax.jit(lambda x: jax.reshard(x, P("x", "y")))),
        ("nested_jit_with_shardings", jax.jit(jnp.abs, out_shardings=P("x", "y"))),
        ("shard_map", jax.shard_map(jnp.abs, out_specs=P("x", "y"))),
    )
    def test_a_pin_holds(self, pin):
        self.assertEqual(self.moved(sorted_twice), 2)
        self.assertEqual(self.moved(functools.partial(sorted_twice, between=pin)), 4)

    @parameterized.parameters("ravel", "flatten")
    def test_a_flattening_method_pins_as_the_function_does(self, method):
        def gathered(flatten):
            return self.moved(lambda x: jnp.sin(flatten(x)(out_sharding=P())).sum())

        by_function = gathered(lambda x: functools.partial(jnp.ravel, x))
        self.assertGreater(by_function, 0)
        self.assertEqual(gathered(lambda x: getattr(x, method)), by_function)

    def test_a_pin_binds_its_cotangent(self):
        def gradient(between):
            def loss(x):
                return jnp.sum(jnp.fft.fft(between(jnp.fft.fft(x).real)).real ** 2)

            return explain(jax.grad(loss), self.x).rows

        pinned = gradient(lambda x: jax.reshard(x, P("x", "y")))
        self.assertEqual(
            sum(row.backward for row in pinned),
            2 + sum(row.backward for row in gradient(lambda x: x)),
        )

    def test_a_sharding_that_jax_states_for_itself_is_no_pin(self):
        def fn(x):
            return sorted_twice(x, lambda y: jnp.where(y > 0, y, jnp.zeros_like(y)) + y.mean(0))

        self.assertNotIn("reshard", str(jax.make_jaxpr(fn)(self.x)))

    def test_large_constants_of_inner_calls_reach_their_own_ops(self):
        """JAX passes them as arguments, in an order that it has found before the schedule."""
        a, b, c, x = (floats(64, 64, seed=seed) for seed in range(4))

        def fn(x):
            x = jax.jit(lambda x: jnp.sort(x) * a)(x)
            x = lax.fori_loop(0, 2, lambda _, x: jax.jit(lambda x: jnp.sort(x + c))(x), x)
            x = jax.jit(lambda x: x * b - a, out_shardings=P("x"))(x)
            return jnp.sort(jax.checkpoint(jax.jit(lambda x: x + c))(x))

        expected = np.sort(np.sort(np.sort(np.sort(x) * a + c) + c) * b - a + c)
        assert_same_values(jax.jit(fn)(self.put(x, "x", "y")), expected)

    def test_each_callback_sees_the_value_of_its_own_step(self):
        seen = []

        def fn(x):
            for step in range(3):
                x = jax.jit(jnp.sort)(x) + 1
                jax.debug.callback(lambda top, step=step: seen.append((step, float(top))), x.max())
            return x

        jax.block_until_ready(jax.jit(fn)(self.put(np.zeros((64, 64), np.float32), "x", "y")))
        jax.effects_barrier()
        self.assertCountEqual(seen, [(0, 1), (1, 2), (2, 3)])

    def test_the_schedule_and_the_machine_are_in_the_key_of_the_lowering(self):
        traced = jax.jit(sorted_twice).trace(self.x)

        def moved(**changes):
            with mode("resolve", **changes):
                return hlo.bytes_received(traced.lower().compile().as_text())

        self.assertEqual([moved(), moved(schedule=False), moved()], [3072, 6144, 3072])
        small = Machine(flops=1e12, memory=64, memory_bandwidth=1e12, link=Link(1e12, 0))
        with self.assertWarns(sharding_rules.MemoryWarning):
            moved(machine=small)

    @parameterized.named_parameters(
        ("failure", lambda: mock.patch.object(search, "best", side_effect=KeyError(7)), "KeyError"),
        ("reader", lambda: mock.patch.object(reader, "read", side_effect=KeyError(7)), "reading"),
        ("size", lambda: mock.patch.object(optimiser, "MOST_OPS", 3), "the most is 3"),
    )
    def test_the_typed_plans_run_with_one_warning_after_a(self, trouble, message):
        x = floats(64, 64)
        with trouble(), warnings.catch_warnings(record=True, action="always") as caught:
            actual = jax.jit(lambda x: sorted_twice(x))(self.put(x, "x", "y"))
        assert_same_values(actual, np.sort(np.sort(x) * 2 % 3))
        self.assertEqual([warning.category for warning in caught], [sharding_rules.ScheduleWarning])
        self.assertIn(message, str(caught[0].message))

    @parameterized.parameters((search, "best"), (reader, "read"))
    def test_a_failure_raises_where_other_processes_would_hang(self, module, name):
        with (
            mock.patch.object(module, name, side_effect=MemoryError),
            mock.patch.object(jax, "process_count", return_value=2),
            self.assertRaisesRegex(RuntimeError, "(?s)^[^(]*MemoryError.*hang.*schedule=False"),
        ):
            jax.jit(lambda x: sorted_twice(x)).lower(self.x)

    @parameterized.named_parameters(
        ("result", lambda y: y),
        ("further_op", jnp.negative),
    )
    def test_a_function_exported_for_one_device_keeps_a_sharded_batch(self, then):
        w, x = floats(64, 64) / 8, floats(256, 64)
        with jax.set_mesh(None):
            exported = jax.export.export(jax.jit(lambda w, x: jnp.tanh(x @ w)))(w, x)
        args = self.put(w), self.put(x, XY)
        fn = jax.jit(lambda *xs: then(exported.call(*xs)), out_shardings=P(XY))
        assert_same_values(fn(*args), then(np.tanh(x @ w)))
        with mode("off"):
            stock = hlo.bytes_received(fn.lower(*args).compile().as_text())
        self.assertLessEqual(hlo.bytes_received(fn.lower(*args).compile().as_text()), stock)

    def test_a_program_without_explicit_axes_is_not_read(self):
        with mock.patch.object(pipeline, "scheduled") as scheduled, jax.set_mesh(None):
            jax.jit(lambda x: sorted_twice(x)).lower(floats(8, 8))
        scheduled.assert_not_called()


class MachineTest(MeshTest):
    FAST = Link(1e11, 0)

    def machine(self, **changes):
        fields = dict(flops=1e14, memory=2**40, memory_bandwidth=1e12, link=self.FAST)
        return Machine(**fields | changes)

    def test_a_slow_axis_is_spared(self):
        args = (
            self.f32((4096, 4096), "x"),
            (self.f32((4096, 4096), None, "y"), self.f32((4096, 4096), "y")),
        )

        def over(axis, machine):
            with mode("resolve", machine=machine):
                report = explain(lambda x, weights: jax.grad(two_layers)(weights, x), *args)
            return sum(size for axes, size in report.by_axis.items() if axis in axes)

        slow = self.machine(axes={"x": Link(1e7, 0)})
        self.assertLess(over("x", slow), over("x", self.machine(axes={"y": Link(1e7, 0)})))

    def test_hoisting_gives_way_where_memory_is_short(self):
        def fn(weights, batches):
            def through(x):
                return functools.reduce(lambda h, w: jnp.tanh(h @ w), weights, x)

            return lax.map(through, batches)

        args = [self.f32((256, 256), XY)] * 8, self.f32((4, 2048, 256), None, XY)

        def moved(memory):
            with mode("resolve", machine=self.machine(memory=memory)):
                return explain(fn, *args).total_bytes

        self.assertEqual(moved(2**40), 8 * 7 / 8 * 256 * 256 * 4)
        self.assertGreater(moved(4 * 2**20), moved(2**40))

    def test_a_program_that_cannot_fit_warns_and_names_its_largest_values(self):
        with mode("resolve", machine=self.machine(memory=2**20, name="tiny")):
            with self.assertWarnsRegex(
                sharding_rules.MemoryWarning,
                r"(?s)'tiny' it has 1 MiB.*8 MiB: f32\[4096@x,4096@y\], the argument x",
            ):
                jax.jit(lambda x: jnp.sin(x).sum(0)).lower(self.f32((4096, 4096), "x", "y"))

    def test_a_small_loop_on_cpus_has_no_collective(self):
        def fn(b, w, h):
            return lax.fori_loop(0, 1000, lambda _, c: jnp.tanh(w @ c + 1), h) + b.sum()

        args = self.f32((8,), XY), self.f32((64, 64)), self.f32((64,))
        with mode("resolve", machine="cpu"):
            self.assertEqual(explain(fn, *args, compiled=True).compiled.bytes, 7)

    def test_bad_input(self):
        names = (
            "v4, v5e, v5p, v6e, tpu7x, l4, a100-40gb, a100, h100, h200, b200, gb200, mi300x, cpu"
        )
        with self.assertRaisesRegex(ValueError, f"Unknown machine 'v9'.*{names}"):
            mode("resolve", machine="v9")
        self.assertRaisesRegex(TypeError, "must be a Machine", mode, "resolve", machine=3)
        self.assertRaisesRegex(TypeError, "takes a name.*got 3", Machine.named, 3)
        self.assertRaisesRegex(TypeError, "True or False", mode, "resolve", schedule="no")
        self.assertRaisesRegex(ValueError, "flops must be above zero", self.machine, flops=0)
        self.assertRaisesRegex(ValueError, "link must be a Link", self.machine, link=1e9)
        run = python(
            "-c",
            "import sharding_rules.install",
            env={**os.environ, "SHARDING_RULES_MACHINE": "v9"},
        )
        self.assertIn("SHARDING_RULES_MACHINE: Unknown machine 'v9'", run.stderr)
