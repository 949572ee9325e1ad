"""The schedules of real-size programs, on an abstract mesh."""

import math
import os

import jax
import pytest
from absl.testing import parameterized
from jax.sharding import AbstractMesh, AxisType

import sharding_rules
from benchmarks import real_jobs
from benchmarks.real_suites import prepared
from tests.helpers import XY, python

MIB = 2**20

DIGEST = """
import hashlib, jax, sharding_rules.install
from tests.solve.test_real_sizes import AbstractMesh, AxisType, XY, prepared, real_jobs
mesh = AbstractMesh((4, 4), XY, (AxisType.Explicit,) * 2)
with jax.sharding.use_abstract_mesh(mesh):
    jitted, args = prepared(real_jobs.unrolled(2), "plugin", mesh)
    text = jitted.trace(*args).lower(lowering_platforms=("tpu",)).as_text()
print("reduce_scatter" in text, hashlib.sha256(text.encode()).hexdigest())
"""


def report(name, machine="v5p", **mode):
    job = real_jobs.JOBS[name]()
    mesh = AbstractMesh(job.mesh, XY, (AxisType.Explicit,) * 2)
    jitted, args = prepared(job, "plugin", mesh)
    with sharding_rules.mode("resolve", machine=machine, **mode):
        return sharding_rules.explain(jitted, *args)


class RealSizeTest(parameterized.TestCase):
    def test_fsdp_moves_no_more_than_its_weights_thrice(self):
        weights = jax.tree.leaves(
            real_jobs.JOBS["transformer, FSDP"]().state, lambda x: isinstance(x, real_jobs.Given)
        )
        limit = 3 * sum(4 * math.prod(w.shape) for w in weights)
        self.assertLess(report("transformer, FSDP").total_bytes, limit)
        self.assertGreater(report("transformer, FSDP", schedule=False).total_bytes, limit / 2)

    @pytest.mark.slow
    def test_context_parallelism_never_moves_the_scores(self):
        moves = [move for row in report("transformer, context").rows for move in row.moves]
        self.assertNotEmpty(moves)
        self.assertEmpty([move for move in moves if move.shape.count(8192) > 1])

    def test_experts_are_reached_by_all_to_alls(self):
        found = report("mixture of experts").by_collective
        self.assertGreater(found["all-to-all"], 0.95 * sum(found.values()))
        self.assertLessEqual(found["all-to-all"], 3 * 32 * MIB)

    @parameterized.parameters(("decoding", 1), ("VALID conv net", 1), ("heat equation", 0.51))
    def test_large_arrays_stay_in_place(self, name, mebibytes):
        self.assertLess(report(name).total_bytes, mebibytes * MIB)

    @parameterized.parameters("v5e", "v5p", "a100", "h100", "b200")
    def test_a_softmax_over_a_sharded_cache_sends_only_its_statistics(self, machine):
        """Where a collective is dear to start, no step on the way there is a gain by itself."""
        found = report("decoding", machine)
        self.assertNotIn("all-to-all", found.by_collective)
        self.assertLess(found.total_bytes, MIB / 4)

    def test_valid_convs_keep_the_blocks_of_their_input(self):
        """No later size is as round, and blocks of an odd length could not be pooled by two."""
        mesh = AbstractMesh((2, 4), XY, (AxisType.Explicit,) * 2)
        jitted, args = prepared(real_jobs.audio_net(2**14), "plugin", mesh)
        with sharding_rules.mode("resolve", machine="cpu"):
            found = sharding_rules.explain(jitted, *args).by_collective
        # Each conv borrows 8 rows, and each way. The backward pools borrow one each.
        halos = 4 * (8 * (1 + 4 * 64) + 2 * 64)
        self.assertNotIn("all-to-all", found)
        self.assertLessEqual(found["collective-permute"], halos)

    @pytest.mark.slow
    def test_a_schedule_does_not_depend_on_the_hash_seed(self):
        runs = [python("-c", DIGEST, env={**os.environ, "PYTHONHASHSEED": s}) for s in "12"]
        self.assertStartsWith(runs[0].stdout, "True ", runs[0].stderr)
        self.assertEqual(runs[0].stdout, runs[1].stdout)
