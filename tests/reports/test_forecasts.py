"""What a report expects of real hardware: rates, links, overlap, pools of memory and unknowns."""

import dataclasses
import json
import os
from functools import partial
from unittest import mock

import jax
import jax.numpy as jnp
from absl.testing import parameterized
from jax import P, lax
from jax.ad_checkpoint import checkpoint_name
from jax.experimental import io_callback, sparse
from jax.experimental import pallas as pl
from jax.sharding import AbstractMesh, AxisType, NamedSharding

import sharding_rules
from sharding_rules import Link, Machine, explain, mode
from tests.helpers import abstract, needs_flax

MIB = 2**20


def mesh_of(**sizes):
    return AbstractMesh(tuple(sizes.values()), tuple(sizes), (AxisType.Explicit,) * len(sizes))


EIGHT = mesh_of(x=8)
f32, bf16 = partial(abstract, EIGHT), partial(abstract, EIGHT, dtype=jnp.bfloat16)


def on(machine, fn, *args):
    with mode("resolve", machine=machine):
        return explain(fn, *args)


def gather_seconds(machine, axes=None, **sizes):
    x = abstract(mesh_of(**sizes), (2**14, 2**14), axes or tuple(sizes))
    return on(machine, lambda x: jax.reshard(x, P()), x).communication_seconds


class ArithmeticTest(parameterized.TestCase):
    @parameterized.parameters(
        (jnp.float8_e4m3fn, None, 1979), (jnp.float32, None, 495), (jnp.float32, "highest", 67)
    )
    def test_a_dot_runs_at_the_rate_of_its_dtype_and_precision(self, dtype, precision, tflops):
        machine = dataclasses.replace(Machine.named("h100"), memory_bandwidth=1e30)
        args = f32((8192, 4096), "x", dtype=dtype), f32((4096, 4096), dtype=dtype)
        report = on(machine, partial(jnp.dot, precision=precision), *args)
        self.assertAlmostEqual(report.flops / report.seconds / 1e12, machine.efficiency * tflops)
        self.assertAlmostEqual(report.mfu, machine.efficiency * tflops / 990)

    @parameterized.named_parameters(
        ("cholesky", partial(lax.linalg.cholesky, symmetrize_input=False), 1024**3 / 3),
        ("fft", lambda x: lax.fft(x, lax.FftType.RFFT, (1024,)), 5 * 1024 * 513 * 10),
        ("sort", lambda x: lax.sort(x, is_stable=False), 1024**2 * 55),
    )
    def test_an_op_states_its_arithmetic(self, fn, flops):
        self.assertBetween(on("h100", fn, f32((8, 1024, 1024), "x")).flops / flops, 0.99, 1.02)

    def test_each_row_meets_one_expert_in_the_weights_gradient(self):
        def gradient(x, w, sizes, g):
            return jax.vjp(lambda w: lax.ragged_dot(x, w, sizes), w)[1](g)

        sizes = f32((64,), dtype=jnp.int32)
        args = bf16((2**16, 512), "x"), bf16((64, 512, 256)), sizes, bf16((2**16, 256), "x")
        self.assertBetween(on("h100", gradient, *args).flops / (2 * 8192 * 512 * 256), 1, 1.1)

    @parameterized.parameters((1, 2**20), (8, 2**17))
    def test_each_trip_of_a_loop_takes_time(self, unroll, trips):
        def recurrence(xs):
            return lax.scan(lambda c, x: (jnp.tanh(c + x), None), xs[0], xs, unroll=unroll)[0]

        report = on("h100", recurrence, f32((2**20, 1024), None, "x"))
        self.assertAlmostEqual(report.seconds / trips, Machine.named("h100").trip_seconds, 7)

    def test_a_loop_in_a_shard_map_does_too(self):
        body = lambda x: lax.fori_loop(0, 1000, lambda _, x: jnp.tanh(x), x)  # noqa: E731
        report = on("v5p", jax.shard_map(body, out_specs=P("x")), f32((64,), "x"))
        self.assertAlmostEqual(report.seconds, 1000 * Machine.named("v5p").trip_seconds, 5)

    def test_only_the_slowest_branch_counts(self):
        def branched(i, x, w):
            return lax.switch(i, [lambda: x @ w, lambda: x @ w @ w, lambda: x @ w.T])

        args = f32((), dtype=jnp.int32), f32((8192, 512), "x"), f32((512, 512))
        self.assertAlmostEqual(on("h100", branched, *args).flops / (4 * 1024 * 512**2), 1, 2)

    def test_a_kernel_states_its_cost_and_is_slower_than_a_dot(self):
        cost = pl.CostEstimate(flops=8 * 10**12, transcendentals=0, bytes_accessed=0)

        def kernel(x):
            spec = pl.BlockSpec((8, 128), lambda i: (i, 0))
            call = partial(pl.pallas_call, grid=(8,), in_specs=[spec], out_specs=spec)
            out = jax.ShapeDtypeStruct(x.shape, x.dtype)
            return call(lambda x, y: y.set(x[...]), out, cost_estimate=cost)(x)

        report = on("h100", kernel, bf16((64, 128), "x"))
        self.assertEqual(report.flops, 10**12)
        self.assertBetween(report.mfu / Machine.named("h100").efficiency, 0.5, 0.9)


class LinkTest(parameterized.TestCase):
    def test_an_axis_may_span_hosts(self):
        one, two = gather_seconds("h100", x=64), gather_seconds("h100", x=8, y=8)
        self.assertAlmostEqual(one / two, 1)
        self.assertAlmostEqual(one / (2**30 * (7 / 64 / 50e9 + 7 / 8 / 450e9)), 1, 1)

    def test_a_gb200_has_no_network_within_its_rack(self):
        self.assertAlmostEqual(gather_seconds("gb200", x=64) / (2**30 * 63 / 64 / 900e9), 1, 1)

    def test_a_gather_uses_each_ring_of_a_torus(self):
        ring, cube = (gather_seconds("v5p", axes, x=8, y=8, z=8) for axes in ("x", None))
        self.assertBetween(ring / cube, 2.4, 3)

    def test_a_small_slice_has_no_wraparound(self):
        small, large = (gather_seconds("v5e", "x", x=n, y=n) * n / (n - 1) for n in (4, 16))
        self.assertAlmostEqual(small / large, 2, 1)

    def test_a_misspelt_axis_warns(self):
        machine = dataclasses.replace(Machine.named("h100"), axes={"X": Link(1e9, 0)})
        with self.assertWarnsRegex(UserWarning, r"axis 'X', but the mesh's axes are \('x',\)"):
            on(machine, jnp.sum, f32((64,), "x"))

    def test_a_weights_gather_hides_and_an_activations_does_not(self):
        def layers(ws, x, pin):
            return lax.scan(lambda x, w: (pin(pin(x @ w, None) @ w, "x"), None), x, ws)[0]

        args = bf16((8, 4096, 4096), None, "x"), bf16((2**17, 4096), "x")
        fsdp = on("h100", partial(layers, pin=lambda x, _: x), *args)
        self.assertAlmostEqual(fsdp.hidden_seconds / fsdp.communication_seconds, 9)
        self.assertEqual(fsdp.seconds, fsdp.arithmetic_seconds + fsdp.communication_seconds)
        self.assertIn("Arithmetic hides", fsdp.to_text(200))
        self.assertEqual(json.loads(json.dumps(fsdp.to_dict()))["mfu"], fsdp.mfu)
        pinned = on("h100", partial(layers, pin=lambda x, axis: jax.reshard(x, P(axis))), *args)
        self.assertLess(pinned.hidden_seconds, 0.1 * pinned.communication_seconds)


class MemoryTest(parameterized.TestCase):
    def test_offloaded_values_take_host_memory_and_time(self):
        def gradient(policy):
            def layer(x, w):
                return x + jnp.sin(checkpoint_name(x @ w, "h")), None

            def loss(ws, x):
                return lax.scan(jax.checkpoint(layer, policy=policy), x, ws)[0].var()

            return on("h100", jax.grad(loss), f32((16, 256, 256)), f32((2**17, 256), "x"))

        policies = jax.checkpoint_policies
        kept = gradient(policies.save_only_these_names("h"))
        offloaded = gradient(
            policies.save_and_offload_only_these_names(
                names_which_can_be_saved=[], names_which_can_be_offloaded=["h"],
                offload_src="device", offload_dst="pinned_host",
            )
        )  # fmt: skip
        self.assertEqual(kept.host_bytes, 0)
        self.assertBetween(offloaded.host_bytes / MIB, 256, 288)
        self.assertBetween((kept.peak_bytes - offloaded.peak_bytes) / MIB, 240, 288)
        self.assertGreater(offloaded.seconds, 2 * 256 * MIB / 64e9)

    @parameterized.named_parameters(
        ("elementwise", lambda u: jnp.sin(u) + u, 1),
        ("in_place", lambda u: u.at[:, 3].set(1), 1),
        ("stencil", lambda u: u.at[:, 1:].add(u[:, :-1]), 2),
        ("dot", lambda u: u @ jnp.ones((128, 128)), 2),
    )
    def test_copies_of_a_carry(self, advance, copies):
        loop = jax.jit(lambda u: lax.fori_loop(0, 9, lambda _, u: advance(u), u), donate_argnums=0)
        peak = on("h100", loop, f32((2**17, 128), "x")).peak_bytes
        self.assertBetween(peak / (8 * MIB), copies, copies + 0.1)

    def test_an_update_through_a_ref_is_planned(self):
        def step(w, x):
            ref = jax.new_ref(w)
            ref[...] -= jax.grad(lambda w: jnp.tanh(x @ w).sum())(ref[...])
            return jax.freeze(ref)

        report = on("h100", step, f32((512, 512)), f32((8192, 512), "x"))
        self.assertAlmostEqual(report.flops / (4 * 1024 * 512**2), 1, 1)

    @needs_flax()
    def test_an_update_in_place_is_planned(self):
        from flax import nnx

        def step(model, x):
            loss, grads = nnx.value_and_grad(lambda model: model(x).var())(model)
            nnx.update(model, jax.tree.map(jnp.subtract, nnx.state(model), grads))
            return loss

        model = nnx.eval_shape(lambda: nnx.Linear(512, 512, rngs=nnx.Rngs(0)))
        with mode("resolve", machine="h100"):
            found = sharding_rules.suggest(nnx.jit(step), model, f32((8192, 512), "x"), mesh=EIGHT)
        self.assertAlmostEqual(found.report.flops / (4 * 1024 * 512**2), 1, 1)


class UnknownTest(parameterized.TestCase):
    def assertNotes(self, report, pattern):
        self.assertLen(report.caveats, 1)
        self.assertRegex(report.caveats[0], pattern)
        self.assertStartsWith(report.to_text(), "Note: ")

    def test_a_plain_program_has_no_note(self):
        self.assertEmpty(on("h100", jnp.cumsum, f32((64,), "x")).caveats)

    def test_a_callback(self):
        report = on("h100", lambda x: jax.pure_callback(abs, x, x), f32((64,)))
        self.assertNotes(report, "What pure_callback at test_forecasts.py.* is unknown")

    def test_a_while_loop(self):
        report = on("h100", partial(lax.while_loop, jnp.any, jnp.sin), f32((64,), "x"))
        self.assertNotes(report, "trips of the while loop")

    def test_a_device(self):
        report = on(Machine.of_device("Radeon"), jnp.sum, f32((64,), "x"))
        self.assertNotes(report, "'Radeon' is unknown, and h100 stands in")

    def test_a_donated_argument_that_pairs_with_nothing(self):
        report = on("h100", jax.jit(lambda state: state.sum(), donate_argnums=0), f32((64,), "x"))
        self.assertNotes(report, "No result pairs with the donated state")

    def test_a_sparse_product_moves_data(self):
        def product(data, edges, x):
            return sparse.BCOO((data, edges), shape=(1024, 1024)) @ x

        args = f32((4096,), "x"), f32((4096, 2), "x", dtype=jnp.int32), f32((1024,), "x")
        with jax.sharding.use_abstract_mesh(EIGHT):
            self.assertGreater(on("h100", product, *args).total_bytes, 0)

    def test_a_move_to_another_mesh(self):
        target = NamedSharding(mesh_of(data=2, model=4), P(None, "model"))
        report = on("h100", jax.jit(jnp.sin, out_shardings=target), f32((1024, 1024), "x"))
        self.assertBetween(report.total_bytes / MIB, 7 / 8, 1.25)


class CallbackTest(parameterized.TestCase):
    @parameterized.named_parameters(
        ("print", partial(jax.debug.print, "{}"), 7),
        ("callback", partial(jax.debug.callback, print), 7),
        ("io_callback", partial(io_callback, print, None), 7),
        ("partitioned", partial(jax.debug.print, "{}", partitioned=True), 0),
        ("in_a_shard_map", jax.shard_map(partial(jax.debug.print, "{}"), out_specs=None), 0),
    )
    def test_its_array_is_gathered(self, show, shards):
        report = on("h100", lambda x: show(x), f32((8, MIB // 4), "x"))
        self.assertEqual(report.total_bytes, shards * MIB)
        self.assertEqual(report.peak_bytes > 8 * MIB, bool(shards))


class GpuTest(parameterized.TestCase):
    def layers(self, machine):
        def fn(weights, x):
            return jnp.tanh(x @ weights[0]) @ weights[1]

        with mode("resolve", machine=machine):
            return explain(fn, [bf16((8192, 8192), "x")] * 2, bf16((2**17, 8192), "x"))

    @parameterized.parameters(("a100", True), ("l4", True), ("mi300x", True), ("h100", False))
    def test_the_flags_for_overlap_are_named(self, machine, are_needed):
        named = "--xla_gpu_enable_latency_hiding_scheduler=true" in "".join(
            self.layers(machine).caveats
        )
        self.assertEqual(named, are_needed)

    def test_flags_that_are_set_are_not_named(self):
        with mock.patch.dict(os.environ, XLA_FLAGS=Machine.named("a100").overlap_flags):
            self.assertEmpty(self.layers("a100").caveats)

    def test_the_next_weight_is_gathered_while_one_is_in_use(self):
        gpu = dataclasses.replace(Machine.named("h100"), fragmentation=0)
        args = bf16((8192, 8192), "x"), *[bf16((8192, 8192), "x")] * 2

        def peak(machine):
            with mode("resolve", machine=machine, schedule=False):
                return explain(lambda x, a, b: x @ a @ b, *args).peak_bytes

        # The peak moves to the first product, which has one result less beside it.
        self.assertEqual(peak(gpu) - peak(dataclasses.replace(gpu, overlap=0)), (128 - 16) * MIB)

    def test_a_sum_in_bf16_that_the_schedule_splits_holds_its_parts_in_f32(self):
        def fn(x, up, down):
            return jnp.tanh(x @ up) @ down

        args = bf16((8192, 4096), "x"), bf16((4096, 2**15), None, "x"), bf16((2**15, 4096), "x")
        held = on("h100", fn, *args).estimate.largest
        self.assertIn(4 * 8192 * 4096, [x.bytes for x in held if "scratch" in x.description])
