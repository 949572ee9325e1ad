"""Which rule a primitive has, and the one primitive that the package adds."""

import functools
import sys
from typing import Any

from jax import Array, lax
from jax._src import core, dispatch
from jax.interpreters import ad, batching, mlir

from sharding_rules import registry, rules
from sharding_rules.rules.table import RuleFn

# jnp.roll joins two slices whose sizes the mesh rarely divides. As one op it keeps its type.
roll_p = core.Primitive("sharded_roll")
roll_p.def_impl(functools.partial(dispatch.apply_primitive, roll_p))
roll_p.def_abstract_eval(lambda x, *, shift, axis: x)


def _roll(x: Array, *, shift: int, axis: int) -> Array:
    cut = -shift % x.shape[axis]
    return lax.concatenate(lax.split(x, (cut, x.shape[axis] - cut), axis)[::-1], axis)


def _roll_batched(operands: Any, dims: Any, *, shift: int, axis: int) -> tuple[Array, int]:
    return roll_p.bind(operands[0], shift=shift, axis=axis + (dims[0] <= axis)), dims[0]


@functools.cache
def define_roll() -> None:
    """Enters `roll_p` in JAX's rule tables, where it is inert unless it is bound."""
    ad.deflinear2(roll_p, lambda ct, _, *, shift, axis: [roll_p.bind(ct, shift=-shift, axis=axis)])
    batching.primitive_batchers[roll_p] = _roll_batched
    mlir.register_lowering(roll_p, mlir.lower_fun(_roll, multiple_results=False))


@functools.cache
def of_jax() -> frozenset[core.Primitive]:
    """JAX's own primitives: another of the same name must not get their rule."""
    modules = [m for name, m in list(sys.modules.items()) if name.startswith("jax._src.") and m]
    return frozenset(p for m in modules for p in vars(m).values() if isinstance(p, core.Primitive))


@functools.cache
def _built_in() -> dict[core.Primitive, RuleFn]:
    return {p: rules.RULES[p.name] for p in (*of_jax(), roll_p) if p.name in rules.RULES}


@functools.cache
def known() -> frozenset[core.Primitive]:
    """The primitives that have a built-in rule, or need none."""
    return frozenset([*_built_in(), *filter(is_exempt, of_jax())])


def rule_for(primitive: core.Primitive) -> RuleFn | None:
    return registry.user_rule(primitive) or _built_in().get(primitive)


def draws_by_counter(primitive: core.Primitive) -> bool:
    """Whether XLA can draw a part of the op's random numbers without the rest."""
    return primitive.name == "random_bits"


def is_exempt(primitive: core.Primitive) -> bool:
    return primitive.name in rules.EXEMPT and primitive in of_jax()
