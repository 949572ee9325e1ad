"""Ops that draw many values from each key."""

from jax.core import ShapedArray

from sharding_rules.ir.rule import Rule, parallel_dims, whole
from sharding_rules.registry import Results, built_in, register
from sharding_rules.rules import flops


@register(built_in("random_split raw_bits random_gamma random_poisson"))
def draw(keys: ShapedArray, *parameters: ShapedArray, results: Results, **_: object) -> Rule:
    """Keys are parallel. So are the dims drawn from one key, which XLA splits by counter."""
    shape = results[0].shape
    dims = parallel_dims(results[0])
    operands = [
        [dims[d] if size == shape[d] else whole() for d, size in enumerate(x.shape)]
        for x in (keys, *parameters)
    ]
    return Rule(operands, [dims] * len(results), combine="compiler")


register(built_in("random_bits", by_position=True, flops=flops.of_random_bits), draw)
