"""Says, from an op's rule, along which dims it treats every place alike."""

from jax import lax

from sharding_rules import avals, registry
from sharding_rules.frontend import normal_form
from sharding_rules.ir.rule import Factor, Kind, Rule, factors_of
from sharding_rules.private import core
from sharding_rules.rules import elementwise
from sharding_rules.tracing import pins

_POINTWISE_RULES = elementwise.pointwise, elementwise.linear, elementwise.select_n


def places(eqn: core.JaxprEqn, slot: int, dim: int) -> list[int | None] | None:
    """Follows one dim through an op. `slot` counts among its operands and then its results.

    Returns:
        For each operand and then each result, its dim that goes with that one, or None if it has
        none. None in place of the list if the op relates two places along the dim in any other way
        than by reducing over it, or can tell one place from another.
    """
    if eqn.primitive is normal_form.alias_p:
        return [dim, dim]
    entry = registry.lookup(eqn.primitive)
    if not entry or not entry.rule or entry.origin == "user":
        return None
    if eqn.effects or eqn.params.get("reduction_order") is not None or pins.is_pin(eqn):
        return None
    operands, results = avals.of_equation(eqn)
    rule = next(registry.variants(entry.rule, entry.name, operands, results, eqn.params))
    factor = factors_of((*rule.operands, *rule.results)[slot][dim])[0]
    if factor.kernel or factor.kind not in (Kind.PARALLEL, Kind.REDUCTION):
        return None
    if _may_ask_its_place(eqn, entry.facts, rule, factor):
        return None
    size = (operands + results)[slot].shape[dim]
    found: list[int | None] = []
    for dims, aval in zip((*rule.operands, *rule.results), operands + results, strict=True):
        holders = [d for d, held in enumerate(dims) if factor in factors_of(held)]
        # The dim must be the factor alone, and not be split or merged with another.
        is_whole_dim = all(len(factors_of(dims[d])) == 1 and aval.shape[d] == size for d in holders)
        if len(holders) > 1 or not is_whole_dim:
            return None
        found.append(holders[0] if holders else None)
    return found


def _may_ask_its_place(
    eqn: core.JaxprEqn, facts: registry.Facts, rule: Rule, factor: Factor
) -> bool:
    """Whether an op can tell the places along a factor apart, though it can be sharded there."""
    if eqn.primitive is lax.iota_p or rule.combine == "compiler":  # which random bits have
        return True
    if eqn.params.get("indices_are_sorted"):
        return True
    if facts.is_kernel:  # a Pallas kernel knows its block's index
        return facts.names_axes or not rule.native
    is_plain_sum = rule.native or eqn.primitive is lax.scatter_add_p
    return factor.kind is Kind.REDUCTION and not is_plain_sum


def is_pointwise(eqn: core.JaxprEqn) -> bool:
    """Whether an op has one result, and could be bound on arrays of any other shape."""
    entry = registry.lookup(eqn.primitive)
    if not entry or not entry.rule or entry.origin == "user" or len(eqn.outvars) != 1:
        return False
    return registry.definition(entry.rule) in map(registry.definition, _POINTWISE_RULES)
