"""Collectives along sub-axes."""

import jax
import jax.numpy as jnp
import numpy as np
from jax import P, lax

from sharding_rules.ir.mesh import Grid
from sharding_rules.kernels import positions
from sharding_rules.testing import ConformanceTest


class PositionsTest(ConformanceTest):
    def test_a_collective_runs_along_subaxes_in_any_order(self):
        _, major, minor = Grid({"x": 2, "y": 4}, {"y": (2,)}).sizes

        @jax.shard_map(mesh=self.mesh, in_specs=(), out_specs=P(("x", "y")), check_vma=False)
        def peers():
            axes = (minor, "x")
            assert positions.count((major,)) == 2
            own = jnp.stack([lax.axis_index(("x", "y")), positions.index(axes)])
            return positions.over(lax.all_gather, axes)(own).T[None]

        found = np.asarray(jax.jit(peers)())
        np.testing.assert_array_equal(found[0], [[0, 4, 1, 5], [0, 1, 2, 3]])
        np.testing.assert_array_equal(found[7], [[2, 6, 3, 7], [0, 1, 2, 3]])
