"""The collectives of compiled programs, against what is needed and what is predicted."""

import itertools

import jax
import jax.numpy as jnp
import numpy as np
from absl.testing import absltest, parameterized
from jax import P

import sharding_rules
from benchmarks import training
from benchmarks.models import MODELS
from benchmarks.workloads import workloads
from sharding_rules.testing import assert_same_values, layouts
from tests.helpers import XY, MeshTest, abstract, collectives, floats, ints

KIB = 1024
PINNED = {
    "conv 3x3": {"collective-permute": 256 * KIB},
    "conv 3x3 grad": {"collective-permute": 512 * KIB, "all-reduce": 63 * KIB},
    "conv valid": {"all-to-all": 6144 * KIB},
    "conv fsdp": {"all-gather": 27 * KIB},
    "conv grouped": {},
    "max pool 3/2 grad": {"collective-permute": 256 * KIB},
    "read a token": {"all-reduce": 12 * KIB},
    "read 16 tokens": {"reduce-scatter": 96 * KIB},
    "write a token": {},
    "embedding": {"all-reduce": 1536 * KIB},
    "stencil by roll": {"collective-permute": 12 * KIB},
    "cumsum": {"all-gather": 12 * KIB},
    "top_k": {"all-gather": 192 * KIB},
    "sort": {"all-to-all": 3072 * KIB},
    "fft": {"all-to-all": 4608 * KIB},
    "solve by batch": {},
}


class WorkloadTest(MeshTest):
    def arguments(self, workload):
        return [array.abstract(self.mesh) for array in workload.args]

    @parameterized.parameters(*workloads())
    def test_bytes(self, name):
        workload = workloads()[name]
        report = sharding_rules.explain(workload.fn, *self.arguments(workload), compiled=True)
        self.assertAlmostEqual(
            report.total_bytes / (report.compiled.bytes + 1), bool(workload.needed), delta=0.01
        )
        self.assertTrue(all(entry.expected for entry in report.compiled.collectives))
        if name != "stencil by pad":  # see the manual's limits
            self.assertLessEqual(report.compiled.bytes, 4 * workload.needed)

    @parameterized.parameters(*PINNED)
    def test_collectives(self, name):
        workload = workloads()[name]
        self.assertEqual(collectives(workload.fn, *self.arguments(workload)), PINNED[name])

    @parameterized.parameters(
        "conv 3x3 grad", "max pool 3/2 grad", "read 16 tokens grad", "write 16 tokens"
    )
    def test_traffic_does_not_grow_with_the_sharded_dim(self, name):
        short, long = (workloads(scale)[name] for scale in (1, 10))
        self.assertEqual(
            collectives(short.fn, *self.arguments(short)),
            collectives(long.fn, *self.arguments(long)),
        )

    @parameterized.parameters(jnp.fft.fft2, jnp.fft.rfft2)
    def test_an_fft_over_every_dim_gathers_nothing(self, fn):
        report = sharding_rules.explain(fn, self.f32((256, 256), "x", "y"), compiled=True)
        self.assertEqual(report.by_collective, {"all-to-all": report.compiled.bytes})


class ContractionTest(MeshTest):
    def test_a_query_goes_to_its_cache_and_the_result_keeps_the_querys_axes(self):
        def fn(query, cache):
            return jnp.einsum("bd,btd->bt", query, cache)

        args = self.f32((16, 64), "y"), self.f32((16, 32, 64), XY)
        self.assertSpec(jax.eval_shape(fn, *args), P("y"))
        self.assertLess(sum(collectives(fn, *args).values()), 2 * KIB)


class ReshardTest(MeshTest):
    def test_every_pair_of_layouts_moves_what_is_predicted_and_keeps_the_values(self):
        x, specs = floats(16, 16), list(layouts((16, 16), self.mesh))
        for source in specs:
            fn = jax.jit(lambda copies: jax.reshard(copies, specs))
            placed = [self.put(x, *source) for _ in specs]
            report = sharding_rules.explain(fn, placed, compiled=True)
            self.assertEqual(report.compiled.bytes, report.total_bytes)
            for spec, moved in zip(specs, fn(placed), strict=True):
                self.assertSpec(moved, spec)
                np.testing.assert_array_equal(moved, x)

    def test_swapping_two_axes_gathers_nothing(self):
        found = collectives(lambda v: jax.reshard(v, P("y", "x")), self.f32((64, 64), "x", "y"))
        self.assertNotIn("all-gather", found)

    def test_three_axes(self):
        mesh, x = jax.make_mesh((2, 2, 2), tuple("abc")), floats(8, 4)
        specs = list(layouts(x.shape, mesh))
        with jax.set_mesh(mesh):
            for source, offset in zip(specs[::7], itertools.count()):
                targets = specs[offset::7]
                for moved in jax.jit(lambda v, to=targets: [jax.reshard(v, s) for s in to])(
                    jax.device_put(x, source)
                ):
                    np.testing.assert_array_equal(moved, x)


class NarrowingTest(MeshTest):
    def flops(self, fn, *args):
        return jax.jit(fn).lower(*args).compile().cost_analysis()["flops"]

    def test_each_device_draws_only_its_part_of_a_mask(self):
        def dropout(x):
            return jnp.where(jax.random.bernoulli(jax.random.key(0), 0.5, x.shape), x, 0)

        sharded, whole = self.f32((256, 256), "x", "y"), self.f32((256, 256))
        self.assertLess(self.flops(dropout, sharded), self.flops(dropout, whole) / 7)

    def test_a_value_that_is_also_needed_whole_is_not_gathered(self):
        def fn(x, v):
            narrow, wide = jnp.sin(v), jnp.sin(v + 1)
            return x * narrow + x * wide, wide

        self.assertEmpty(collectives(fn, self.f32((64, 64), "x", "y"), self.f32((64, 64))))

    def test_a_reduction_that_is_sliced_is_scattered(self):
        args = self.f32((64, 64), "x", "y"), self.f32((64, 64), "y")
        self.assertEqual(list(collectives(lambda x, w: x + x @ w, *args)), ["reduce-scatter"])

    def test_an_update_is_not_gathered_to_match_a_replicated_array(self):
        fn = lambda x: jnp.zeros((3, 64)).at[np.arange(64) % 3].add(x)  # noqa: E731
        self.assertEmpty(collectives(fn, self.f32((64, 64), None, "y")))


class WideningTest(MeshTest):
    def test_a_narrow_weight_is_gathered_before_it_is_converted(self):
        def fn(x, w):
            return x @ w.astype(np.float32)

        x, w = floats(8, 16), ints(9, 16, 32).astype(np.int8)
        args = self.put(x, XY), self.put(w, None, "y")
        self.assertEqual(collectives(fn, *args), {"all-gather": w.size * 3 // 4})
        assert_same_values(jax.jit(fn)(*args), x @ w.astype(np.float32))

    @parameterized.parameters(jnp.bfloat16, jnp.float8_e4m3fn)
    def test_narrow_floats_travel_as_they_are(self, dtype):
        def fn(x):
            return jnp.roll(x, 1, 1), jax.reshard(x, P(XY)), jax.reshard(x, P(None, "y"))

        narrow, wide = (abstract(self.mesh, (64, 64), "x", "y", dtype=d) for d in (dtype, "f4"))
        ratio = 4 // np.dtype(dtype).itemsize
        scaled = {kind: ratio * size for kind, size in collectives(fn, narrow).items()}
        self.assertEqual(scaled, collectives(fn, wide))

    def test_an_op_keeps_its_result_beside_one_that_now_has_the_same_operands(self):
        real, by_rows = self.f32((64, 64), "x", "y"), abstract(self.mesh, (64, 64), XY, dtype="c8")
        both = collectives(lambda a, b: (jnp.fft.fft(a), jnp.fft.fft(b)), real, by_rows)
        self.assertEqual(both, collectives(jnp.fft.fft, real))

    def test_a_value_that_is_also_used_in_place_stays(self):
        def fn(x):
            wide = x.astype(np.float32)
            return jnp.sort(wide), wide + 1

        x = abstract(self.mesh, (64, 64), "x", "y", dtype=np.int8)
        self.assertEqual(collectives(fn, x), collectives(jnp.sort, self.f32((64, 64), "x", "y")))


def trunk_and_head(trunk, head, x):
    """Only the head's weight is to carry y. Stock JAX refuses the select."""
    x = jax.lax.select(np.arange(x.size).reshape(x.shape) % 7 > 0, x, jnp.zeros(x.shape))
    for w in trunk:
        x = jax.nn.relu(jax.checkpoint(jnp.matmul)(x, w))
    return jnp.sin(x.mean(1) @ head).sum()


def looped_trunk_and_head(trunk, head, x):
    x, seen = jax.lax.scan(lambda x, w: (jnp.tanh(x @ w), x.max(1)), x, jnp.stack(trunk))
    return jnp.sin((x.mean(1) + seen[-1]) @ head).sum() + x[jnp.argmax(x[:, 0, 0]), 0, 0]


class SpreadingTest(MeshTest):
    def setUp(self):
        super().setUp()
        self.values = [floats(8, 8, seed=i) / 3 for i in range(3)], floats(8, 4), floats(16, 64, 8)
        self.args = jax.device_put(self.values, (P(), P("y"), P("x")))

    def flops(self, fn, args):
        return jax.jit(lambda *xs: fn(*xs)).lower(*args).compile().cost_analysis()["flops"]

    def is_spread(self, fn, args):
        return any(
            "runs as f32[16@(x,y)," in row.reason for row in sharding_rules.explain(fn, *args).rows
        )

    def test_layers_before_a_sharded_head_are_divided_as_if_the_batch_were(self):
        step = jax.value_and_grad(trunk_and_head, (0, 1))
        by_batch = jax.device_put(self.values, (P(), P(), P(("x", "y"))))
        self.assertLess(self.flops(step, self.args), 1.1 * self.flops(step, by_batch))
        report = sharding_rules.explain(step, *self.args, compiled=True)
        self.assertAlmostEqual(report.total_bytes / report.compiled.bytes, 1, delta=0.02)
        with jax.set_mesh(None):
            expected = step(*self.values)
        assert_same_values(jax.jit(step)(*self.args), expected)

    def test_a_loop_is_divided_and_keeps_its_values_and_types(self):
        step = jax.value_and_grad(looped_trunk_and_head, (0, 1))
        with jax.set_mesh(None):
            expected = step(*self.values)
        args = jax.device_put(self.values, (P(), P("y"), P("x")))
        actual = jax.jit(step)(*args)
        assert_same_values(actual, expected)
        self.assertSpec(actual[1][1], P("y"))
        self.assertTrue(self.is_spread(step, args))

    def test_a_solver_whose_target_alone_carries_an_axis(self):
        step, args = training.prepare(MODELS["pde"](), "tensor", self.mesh)
        rows = sharding_rules.explain(step, *args).rows
        self.assertTrue(any("runs as f32[16@x," in row.reason for row in rows if row.count > 1))

    def test_strict_mode_adds_no_traffic(self):
        step = jax.grad(trunk_and_head, (0, 1))
        with sharding_rules.mode("strict"):
            strict = self.flops(step, self.args)
        self.assertGreater(strict, 3 * self.flops(step, self.args))

    def test_a_program_that_stock_accepts_is_left_alone(self):
        def fn(trunk, head, x):
            hidden = (x @ trunk[0] @ trunk[1]).mean(1)
            return jnp.matmul(hidden, head, out_sharding=P("x")), hidden[:, 0]

        with sharding_rules.mode("off"):
            stock = self.flops(fn, self.args)
        self.assertAlmostEqual(self.flops(fn, self.args) / stock, 1, delta=0.01)

    @absltest.skipUnless(hasattr(jax._src.config, "no_collectives"), "needs jax 0.12")
    def test_no_collectives_is_honoured(self):
        def fn(trunk, head, x):
            with jax._src.config.no_collectives({"y"}):
                x = x @ trunk[0]
            return trunk_and_head(trunk[1:], head, x)

        spread = self.flops(jax.grad(trunk_and_head), self.args)
        self.assertGreater(self.flops(jax.grad(fn), self.args), 3 * spread)
