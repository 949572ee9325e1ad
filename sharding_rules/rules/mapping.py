"""Whether a function may be put under a `vmap` of ours, which its author did not write."""

from sharding_rules import private, registry
from sharding_rules.kernels import bits
from sharding_rules.private import ClosedJaxpr, core
from sharding_rules.rules import arithmetic

MOST_WASTE = 2
"""By what factor the branches that a function would have skipped may raise its arithmetic."""


def keeps_examples_apart(jaxpr: ClosedJaxpr) -> bool:
    """Whether each example gets the same values under `vmap`, whichever others are in its batch."""
    return all(map(is_mappable, private.opened(jaxpr).eqns))


def wastes_work(jaxpr: ClosedJaxpr) -> bool:
    """Whether it could do much more under `vmap`, where a `cond` runs all of its branches."""
    least = arithmetic.of_jaxpr(jaxpr, of_branches=min)
    return arithmetic.of_jaxpr(jaxpr, of_branches=sum) > MOST_WASTE * least


def is_mappable(eqn: core.JaxprEqn) -> bool:
    """As `keeps_examples_apart`, for one op."""
    entry = registry.lookup(eqn.primitive)
    # Another library's batching rule may do anything.
    if entry is None or entry.origin == "user":
        return False
    if private.has_side_effects(eqn):
        return False
    # cuDNN's dropout goes by an example's place in the batch.
    if entry.facts.sees_batch or entry.facts.is_foreign or eqn.params.get("dropout_rate"):
        return False
    if any(bits.mixes_keys(atom.aval) for atom in (*eqn.invars, *eqn.outvars)):
        return False
    # A Pallas kernel's own ops are not batched: its grid gets another axis.
    return entry.facts.is_kernel or all(map(keeps_examples_apart, private.bodies(eqn)))
