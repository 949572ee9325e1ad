"""The collectives of compiled programs, against what is needed and what is predicted."""

import itertools

import jax
import jax.numpy as jnp
import numpy as np
import pytest
from absl.testing import parameterized
from jax import P

import sharding_rules
from benchmarks.workloads import workloads
from sharding_rules.testing import layouts
from tests.helpers import XY, MeshTest, collectives, floats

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

    def test_the_way_round_a_padded_stencils_gathered_type(self):
        workload = workloads()["stencil by pad"]
        (grid,) = self.arguments(workload)
        jitted = jax.jit(workload.fn, out_shardings=grid.sharding)
        found = sharding_rules.explain(jitted, grid, compiled=True).compiled.collectives
        self.assertEqual({entry.kind for entry in found}, {"collective-permute"})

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
    @pytest.mark.slow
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
