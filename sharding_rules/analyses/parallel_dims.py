"""Says, from an op's rule, along which dims it treats every place alike."""

from jax import lax

from sharding_rules import avals, registry
from sharding_rules.frontend import normal_form
from sharding_rules.ir.rule import Kind, factors_of
from sharding_rules.private import core
from sharding_rules.rules import elementwise
from sharding_rules.tracing import pins

_POINTWISE_RULES = elementwise.pointwise, elementwise.linear, elementwise.select_n


def places(eqn: core.JaxprEqn, operand: int, dim: int) -> list[int | None] | None:
    """Follows one dim of an operand through an op.

    Returns:
        For each operand and then each result, its dim that goes with that one, or None if it has
        none. None in place of the list if the op relates two places along the dim in any other way
        than by reducing over it, or can tell one place from another.
    """
    if eqn.primitive is normal_form.alias_p:
        return [dim, dim]
    entry = registry.lookup(eqn.primitive)
    if not entry or not entry.rule or entry.origin == "user" or entry.facts.is_kernel:
        return None
    if eqn.effects or eqn.params.get("reduction_order") is not None or pins.is_pin(eqn):
        return None
    operands, results = avals.of_equation(eqn)
    rule = next(registry.variants(entry.rule, entry.name, operands, results, eqn.params))
    factor = factors_of(rule.operands[operand][dim])[0]
    if factor.kernel or factor.kind not in (Kind.PARALLEL, Kind.REDUCTION):
        return None
    # Another op's own program may ask where its block lies, as that of `ragged_dot` does.
    is_indexing = eqn.primitive in (lax.gather_p, lax.scatter_add_p)
    if not (rule.native or is_indexing) or eqn.params.get("indices_are_sorted"):
        return None
    size = operands[operand].shape[dim]
    found: list[int | None] = []
    for dims, aval in zip((*rule.operands, *rule.results), operands + results, strict=True):
        holders = [d for d, held in enumerate(dims) if factor in factors_of(held)]
        # The dim must be the factor alone, and not be split or merged with another.
        is_whole_dim = all(len(factors_of(dims[d])) == 1 and aval.shape[d] == size for d in holders)
        if len(holders) > 1 or not is_whole_dim:
            return None
        found.append(holders[0] if holders else None)
    return found


def is_pointwise(eqn: core.JaxprEqn) -> bool:
    """Whether an op has one result, and could be bound on arrays of any other shape."""
    entry = registry.lookup(eqn.primitive)
    if not entry or not entry.rule or entry.origin == "user" or len(eqn.outvars) != 1:
        return False
    return registry.definition(entry.rule) in map(registry.definition, _POINTWISE_RULES)
