"""Spells out a `while_loop` whose predicate `vmap` has given a value for each example.

JAX lowers it as a loop that runs while any example goes on, and keeps the old carry of the others.
Those two steps relate the predicate to the carry, so the schedule has to see them.
"""

import functools

import jax
from jax import lax
from jax.extend.core import jaxpr_as_fun
from jax.interpreters import mlir

from sharding_rules import avals, staging
from sharding_rules.private import Aval, ClosedJaxpr, Value, core, util
from sharding_rules.registry import OwnPrimitive
from sharding_rules.tracing import replicas, reshards
from sharding_rules.tracing.reshards import Why

any_example_p = OwnPrimitive("any_example")
"""A `reduce_or` of the examples' predicates. A trip changes nothing for an example that is done."""
any_example_p.definition = lambda flags, *, axes: lax.reduce_or(flags, axes)


@any_example_p.def_abstract_eval
def _type(flags: Aval, *, axes: tuple[int, ...]) -> Aval:
    return flags.update(shape=(), sharding=flags.sharding.update(spec=jax.P()))


def decomposed(eqn: core.JaxprEqn) -> ClosedJaxpr | None:
    """Returns the loop `eqn` as a program with a scalar predicate; None if it has one already."""
    params = eqn.params
    if not params["cond_jaxpr"].out_avals[0].shape:
        return None

    def loop(*operands: Value) -> list[Value]:
        counts = [params["cond_nconsts"], params["body_nconsts"]]
        tested, fixed, init = util.split_list(operands, counts)

        def goes_on(carry: list[Value]) -> Value:
            return _call(params["cond_jaxpr"], [*tested, *carry])[0]

        def body(carry: list[Value]) -> list[Value]:
            going = goes_on(carry)
            chosen = []
            for new, old in zip(_call(params["body_jaxpr"], [*fixed, *carry]), carry, strict=True):
                # Within a shard_map, a carry keeps its type even if the predicate varies more.
                own, new = (_varying_as(core.typeof(old), x) for x in (going, new))
                mask = lax.broadcast_in_dim(own, old.shape, range(going.ndim))
                chosen.append(lax.select(mask, new, old))
            return reshards.match_tree(chosen, map(core.typeof, carry), Why.CARRY)

        last = lax.while_loop(lambda carry: _any(goes_on(carry)), body, init)
        return reshards.match_tree(last, avals.of_equation(eqn)[1], Why.CARRY)

    return staging.jaxpr_of(loop, *avals.of_equation(eqn)[0], instead_of=eqn)


def _any(flags: Value) -> Value:
    _define()
    return any_example_p.bind(flags, axes=tuple(range(flags.ndim)))


@functools.cache
def _define() -> None:
    """Enters the primitive in JAX's table of lowerings, where it is inert unless it is emitted."""
    rule = staging.lowering_rule(any_example_p.definition, multiple_results=False)
    mlir.register_lowering(any_example_p, rule)


def _call(jaxpr: ClosedJaxpr, args: list[Value]) -> list[Value]:
    """Calls a body. A loop's operands may vary along other manual axes than that says they do."""
    return jaxpr_as_fun(jaxpr)(*map(_varying_as, jaxpr.in_avals, args))


def _varying_as(aval: Aval, x: Value) -> Value:
    return replicas.marked(x, aval.mat.varying)
