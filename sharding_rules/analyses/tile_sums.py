"""Finds the values that are one tile's part of a sum over all the tiles.

Inside a loop such a part may pass through linear ops, as a weight's gradient does on its way out.
Any other op would need the sum itself, as one on a batch's statistics does.
"""

from collections.abc import Container

import numpy as np

from sharding_rules import registry
from sharding_rules.analyses import tiled_dims
from sharding_rules.analyses.tiled_dims import TiledBody, TiledOp
from sharding_rules.analyses.view import Atom, Passed, View
from sharding_rules.frontend import normal_form
from sharding_rules.private import core


class Coupled(Exception):
    """Some op needs a sum over all the tiles, where it would get one tile's part."""


def of_op(view: View, eqn: core.JaxprEqn, op: TiledOp) -> set[core.Var]:
    """Returns the parts among the results of an op whose operands are none, and in its bodies.

    Raises:
        Coupled: If the op cannot work on a tile for that reason.
    """
    parts: set[core.Var] = set()
    if op.combine not in ("max", "min"):
        _add_results(view, eqn, op, parts)
    return parts


def _add_results(view: View, eqn: core.JaxprEqn, op: TiledOp | None, parts: set[core.Var]) -> None:
    given = {slot for slot, atom in enumerate(eqn.invars) if _is_in(atom, parts)}
    if op and op.bodies:
        _add_through_bodies(view, eqn, op, given, parts)
        return
    if not given and not (op and op.combine):
        return
    if op and op.combine != "sum":
        raise Coupled
    if eqn.primitive is not normal_form.alias_p and not _is_linear(view, eqn, op, given):
        raise Coupled
    parts.update(eqn.outvars)


def _is_linear(view: View, eqn: core.JaxprEqn, op: TiledOp | None, given: set[int]) -> bool:
    """Whether an op's results on the tiles add up to its own. The operands `given` are parts."""
    rule = tiled_dims.rule_of(eqn)
    if rule is None or eqn.effects:
        return False
    facts = registry.facts_of(eqn.primitive)
    tiled = {slot for slot in range(len(eqn.invars)) if op and op.dims[slot] is not None}
    if given & tiled:
        return False
    if facts.contracts:
        return not given and bool(tiled)
    for group in rule.linear:
        others = (eqn.invars[slot] for slot in group if slot not in given | tiled)
        if given <= set(group) and all(is_zero(view, atom) for atom in others):
            return True
    return False


def _add_through_bodies(
    view: View, eqn: core.JaxprEqn, op: TiledOp, slots: set[int], parts: set[core.Var]
) -> None:
    """`slots` are the op's operands that are parts. Its results and carries are added to them."""
    given = set(slots)
    if 0 in given and registry.facts_of(eqn.primitive).control == "cond":
        raise Coupled
    # A carry that starts at zero, and gets something from the tile, can only be a sum of parts.
    carries = tiled_dims.carries(eqn)
    assumed = {
        first
        for first, _ in carries
        if op.dims[first] is None
        and is_zero(view, eqn.invars[first])
        and _is_tainted(op, eqn, first)
    }
    slots |= assumed
    slots |= {last for first, last in carries if first in slots}
    ends = []
    for body in op.bodies:
        arguments, results = tiled_dims.links(body.view, eqn)
        parts.update(link.atom for link in arguments if link.slot in slots)
        for inner in body.view.body.eqns:
            _add_results(body.view, inner, body.ops.get(id(inner)), parts)
        if body.view.is_test and _is_in(body.view.body.outvars[0], parts):
            raise Coupled
        slots |= {link.slot for link in results if _is_in(link.atom, parts)}
        ends += [(body.view, link) for link in results]
    if any(op.dims[slot] is not None for slot in slots):
        raise Coupled
    if any(last in slots and first not in given | assumed for first, last in carries):
        raise Coupled
    # Any other value would be counted once for each tile.
    for inner_view, link in ends:
        if link.slot in slots and not (_is_in(link.atom, parts) or is_zero(inner_view, link.atom)):
            raise Coupled
    count = len(eqn.invars)
    parts.update(eqn.outvars[slot - count] for slot in slots if slot >= count)


def _is_tainted(op: TiledOp, eqn: core.JaxprEqn, slot: int) -> bool:
    """Whether the next value of a carry depends on an op that works on the tile."""
    body: TiledBody = next(each for each in op.bodies if not each.view.is_test)
    index = [first for first, _ in tiled_dims.carries(eqn)].index(slot)
    pending = [body.view.body.outvars[index]]
    seen = set()
    for atom in pending:
        maker = body.view.direct_maker(atom) if isinstance(atom, core.Var) else None
        if maker and id(maker) not in seen:
            if id(maker) in body.ops:
                return True
            seen.add(id(maker))
            pending += maker.invars
    return False


def is_zero(view: View, atom: Atom) -> bool:
    """Whether a value is known to be zero throughout."""
    constant = view.constant(atom)
    if constant is not None:
        return isinstance(constant, np.ndarray | int | float | complex | np.generic) and not np.any(
            constant
        )
    if argument := view.argument(atom):
        assert view.outer
        return argument.passed is not Passed.CARRY and is_zero(view.outer, argument.operand)
    maker = view.maker(atom)
    if maker is None or not registry.facts_of(maker.primitive).copies:
        return False
    return all(is_zero(view, operand) for operand in maker.invars)


def _is_in(atom: Atom, variables: Container[core.Var]) -> bool:
    return isinstance(atom, core.Var) and atom in variables
