import jax
import numpy as np
from jax import P

from sharding_rules.ir import sharding
from sharding_rules.ir.mesh import Grid
from sharding_rules.ir.sharding import Sharding
from sharding_rules.kernels import reshard
from tests.helpers import XY, MeshTest, ints


class SliceTest(MeshTest):
    def test_integers_that_are_scaled_between_two_slices_keep_their_factor(self):
        grid = Grid({"x": 2, "y": 4})

        def sliced(block, before, after):
            steps = sharding.steps_between(grid, (8,), Sharding((before,)), Sharding((after,)))
            return reshard.follow(block, grid, steps)

        def on_device(x):
            return sliced(8 * sliced(x, (), ("x",)), ("x",), XY)

        fn = jax.shard_map(on_device, in_specs=P(), out_specs=P(XY), check_vma=False)
        np.testing.assert_array_equal(jax.jit(fn)(self.put(ints(99, 8))), 8 * ints(99, 8))
