"""The primitive that `jnp.roll` becomes along a sharded dim."""

import functools

from jax import Array, lax
from jax.interpreters import ad, batching, mlir

from sharding_rules import staging
from sharding_rules.private import Param, Value, dispatch
from sharding_rules.registry import OwnPrimitive

# jnp.roll joins two slices whose sizes the mesh rarely divides. As one op it keeps its type.
roll_p = OwnPrimitive("sharded_roll")
roll_p.def_impl(functools.partial(dispatch.apply_primitive, roll_p))
roll_p.def_abstract_eval(lambda x, *, shift, axis: x)


def _roll(x: Array, *, shift: int, axis: int) -> Array:
    cut = -shift % x.shape[axis]
    return lax.concatenate(lax.split(x, (cut, x.shape[axis] - cut), axis)[::-1], axis)


roll_p.definition = _roll


def _roll_batched(operands: Value, dims: Param, *, shift: int, axis: int) -> tuple[Array, int]:
    return roll_p.bind(operands[0], shift=shift, axis=axis + (dims[0] <= axis)), dims[0]


@functools.cache
def define_roll() -> None:
    """Enters `roll_p` in JAX's rule tables, where it is inert unless it is bound."""
    ad.deflinear2(roll_p, lambda ct, _, *, shift, axis: [roll_p.bind(ct, shift=-shift, axis=axis)])
    batching.primitive_batchers[roll_p] = _roll_batched
    mlir.register_lowering(roll_p, staging.lowering_rule(_roll, multiple_results=False))
