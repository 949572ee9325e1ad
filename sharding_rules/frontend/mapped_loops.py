"""Spells out a `while_loop` whose predicate `vmap` has given a value for each example.

JAX lowers it as a loop that runs while any example goes on, and keeps the old carry of the others.
Those two steps relate the predicate to the carry, so the schedule has to see them.
"""

from jax import lax
from jax.extend.core import jaxpr_as_fun

from sharding_rules import avals, staging
from sharding_rules.private import ClosedJaxpr, Value, core, util
from sharding_rules.tracing import replicas, reshards
from sharding_rules.tracing.reshards import Why


def decomposed(eqn: core.JaxprEqn) -> ClosedJaxpr | None:
    """Returns the loop `eqn` as a program with a scalar predicate; None if it has one already."""
    params = eqn.params
    test, step = (jaxpr_as_fun(params[name]) for name in ("cond_jaxpr", "body_jaxpr"))
    if not params["cond_jaxpr"].out_avals[0].shape:
        return None

    def loop(*operands: Value) -> list[Value]:
        counts = [params["cond_nconsts"], params["body_nconsts"]]
        tested, fixed, init = util.split_list(operands, counts)

        def body(carry: list[Value]) -> list[Value]:
            stepped = step(*fixed, *carry)
            (going,) = test(*tested, *carry)
            chosen = []
            for new, old in zip(stepped, carry, strict=True):
                # Within a shard_map, a carry keeps its type even if the predicate varies more.
                own = replicas.marked(going, core.typeof(old).mat.varying)
                mask = lax.broadcast_in_dim(own, old.shape, range(going.ndim))
                chosen.append(lax.select(mask, new, old))
            return reshards.match_tree(chosen, map(core.typeof, carry), Why.CARRY)

        last = lax.while_loop(lambda carry: test(*tested, *carry)[0].any(), body, init)
        return reshards.match_tree(last, avals.of_equation(eqn)[1], Why.CARRY)

    return staging.jaxpr_of(loop, *avals.of_equation(eqn)[0], instead_of=eqn)
