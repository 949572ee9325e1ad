"""What a rule may ask of how its operands arrive."""

import math

from jax.core import ShapedArray

from sharding_rules.planning.layout import to_spec


def shard_count(array: ShapedArray, dim: int) -> int:
    """How many shards a dim arrives in, for an op that has two ways to be split along it."""
    axes = to_spec(array.sharding.spec.partitions, array.ndim)[dim]
    return math.prod(array.sharding.mesh.shape[axis] for axis in axes) if array.shape[dim] else 1
