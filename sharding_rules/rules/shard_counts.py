"""For the rules whose best variant depends on how many shards a dim arrives in."""

import math
from collections.abc import Callable, Iterator

import jax
from jax.core import ShapedArray

from sharding_rules import avals

ShardCount = Callable[[ShapedArray, int], int]
"""From an operand and one of its dims to the number of shards that it arrives in."""


def shard_counts(*operands: ShapedArray) -> Iterator[ShardCount]:
    """Gives the counts that the operands' types state, then all the devices, and then one."""
    yield avals.shard_count
    mesh = avals.explicit_mesh(operands) or jax.sharding.get_abstract_mesh()
    devices = math.prod(mesh.shape[axis] for axis in mesh.explicit_axes)
    yield lambda x, dim: devices if x.shape[dim] > 1 else 1
    yield lambda x, dim: 1
