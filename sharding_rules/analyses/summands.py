"""Follows the parts of a product's sum through the ops that could take them one by one.

A part passes moves of data and widening casts. It may be multiplied by another array if a later op
contracts a dim along which that varies, since all of it is then one sum of products. Where each row
has one owner, as after a device's own experts, nothing is summed yet, and any op on rows will do.
"""

import heapq
from collections.abc import Mapping, Sequence
from typing import NamedTuple

import jax.numpy as jnp
import numpy as np
from jax import lax

from sharding_rules import avals, registry
from sharding_rules.analyses import blocks, parallel_dims
from sharding_rules.analyses.view import Atom, View
from sharding_rules.ir.mesh import Axes
from sharding_rules.ir.rule import Kind, factors_of
from sharding_rules.kernels import bits
from sharding_rules.kernels.indexing import Numbers
from sharding_rules.private import Aval, core
from sharding_rules.tracing import pins

SUMMABLE = jnp.bfloat16, jnp.float32, jnp.float64
"""The dtypes whose range is wide enough for a part of a sum."""

_MOVES = "broadcast_in_dim gather mark_varying pvary reshape rev slice squeeze transpose".split()
_CONTRACTIONS = lax.dot_general_p, lax.reduce_sum_p, lax.scatter_add_p


class Parts(NamedTuple):
    """Says how a value could be held, as a part on each device.

    Attributes:
        of_groups: The axes on the groups of the ragged dot that it comes from.
        of_terms: The axes on that product's contracted dim.
        dtype: The product's. Its parts were rounded to that in any case.
        rows: A dim whose places each have one owner, and are padding on the other devices. If it
            is None, the value is the sum of the parts.
        scaled: The dims along which a factor varies that no op has yet contracted.
        may_add: Whether a term may be added, as experts' biases are before their gates. It must not
            join any device's part, where it would no longer cancel, so it is held beside them.
    """

    of_groups: Axes
    of_terms: Axes
    dtype: np.dtype
    rows: int | None = None
    scaled: frozenset[int] = frozenset()
    may_add: bool = False


class Step(NamedTuple):
    """An op that works on parts.

    Attributes:
        operands: How it takes each; None for one that it takes as it is.
        results: How it gives each.
        may_sum: Whether its result is a place to add up the parts.
    """

    eqn: core.JaxprEqn
    operands: list[Parts | None]
    results: list[Parts]
    may_sum: bool


def steps(view: View, products: Mapping[int, tuple[core.JaxprEqn, Parts]]) -> list[Step]:
    """Returns, in order, some products and the ops that their parts can pass to a smaller sum.

    `products` has each, with its parts, by its id. Ragged dots must all have the same groups.
    """
    held: dict[Atom, Parts] = {}
    found: list[Step] = []
    pending = sorted({view.position(eqn) for eqn, _ in products.values()})
    seen = set(pending)
    while pending:
        eqn = view.body.eqns[heapq.heappop(pending)]
        origins = map(view.origin, eqn.invars)
        given = [held.get(x) if isinstance(x, core.Var) else None for x in origins]
        if id(eqn) in products:
            step: Step | None = _of_product(eqn, products[id(eqn)][1], given)
        elif view.may_rewrite(eqn) and not pins.is_pin(eqn) and not view.bodies(eqn):
            step = _on_rows(eqn, given) or _on_sum(view, eqn, given)
        else:
            step = None
        if step is None:
            continue
        found.append(step)
        held.update(zip(eqn.outvars, step.results, strict=True))
        readers = (reader for var in eqn.outvars for reader, _ in view.readers(var) if reader)
        for position in set(map(view.position, readers)) - seen:
            seen.add(position)
            heapq.heappush(pending, position)
    return _up_to_sums(view, found)


def _up_to_sums(view: View, found: Sequence[Step]) -> list[Step]:
    """Drops the ops after the last place at which the parts may be added up."""
    needed: set[Atom] = set()
    kept = []
    for step in reversed(found):
        if step.may_sum or not needed.isdisjoint(step.eqn.outvars):
            kept.append(step)
            pairs = zip(step.eqn.invars, step.operands, strict=True)
            needed.update(view.origin(atom) for atom, parts in pairs if parts)
    return kept[::-1]


def _of_product(eqn: core.JaxprEqn, parts: Parts, given: Sequence[Parts | None]) -> Step:
    """A device's own groups read only its own rows of the lhs."""
    lhs = given[0]
    has_own_rows = lhs and lhs.rows == 0 and lhs.of_groups == parts.of_groups
    return Step(eqn, [lhs if has_own_rows else None, *[None] * (len(given) - 1)], [parts], True)


def _on_rows(eqn: core.JaxprEqn, given: list[Parts | None]) -> Step | None:
    """The step of an op that keeps rows apart, if all its parts have the same owners."""
    slot, first = next((slot, parts) for slot, parts in enumerate(given) if parts)
    places = None if first.rows is None else parallel_dims.places(eqn, slot, first.rows)
    if places is None or None in places[len(given) :] or registry.facts_of(eqn.primitive).is_kernel:
        return None
    for parts, place in zip(given, places, strict=False):
        if parts and (place is None or parts.rows != place or parts.of_groups != first.of_groups):
            return None
    if any(bits.is_key(aval) for side in avals.of_equation(eqn) for aval in side):
        return None
    return Step(eqn, given, [first._replace(rows=place) for place in places[len(given) :]], False)


def _on_sum(view: View, eqn: core.JaxprEqn, given: list[Parts | None]) -> Step | None:
    """The step of an op that is linear in its one operand that is in parts."""
    slots = [slot for slot, parts in enumerate(given) if parts]
    operands, results = avals.of_equation(eqn)
    if len(slots) != 1 or len(results) != 1:
        return None
    (slot,) = slots
    parts = given[slot]._replace(rows=None)  # type: ignore[union-attr]
    if not all(_has_room(aval, parts) for aval in (operands[slot], results[0])):
        return None
    taken = [parts if index == slot else None for index in range(len(given))]
    if eqn.primitive is lax.add_p:
        may_add = parts.may_add and not parts.scaled and operands[slot].shape == results[0].shape
        return Step(eqn, taken, [parts], False) if may_add else None
    if not _is_linear(view, eqn, slot):
        return None
    scaled, is_contracted = _followed(eqn, slot, parts.scaled)
    if parts.scaled and not (scaled or is_contracted):
        return None
    if eqn.primitive is lax.mul_p:
        varying = _varying_dims(view, eqn.invars[0]) & _varying_dims(view, eqn.invars[1])
        if scaled or not varying:
            return None
        return Step(eqn, taken, [parts._replace(scaled=varying)], False)
    is_narrower = results[0].dtype.itemsize < operands[slot].dtype.itemsize
    is_smaller = eqn.primitive in _CONTRACTIONS and results[0].size < operands[slot].size
    if eqn.primitive is lax.dot_general_p and not is_smaller:
        return None
    left = frozenset() if is_contracted else scaled
    result = parts._replace(scaled=left, may_add=parts.may_add and not is_smaller)
    return Step(eqn, taken, [result], (is_smaller or is_narrower) and not left)


def _has_room(aval: Aval, parts: Parts) -> bool:
    return aval.dtype in SUMMABLE and aval.dtype.itemsize >= parts.dtype.itemsize


def _is_linear(view: View, eqn: core.JaxprEqn, slot: int) -> bool:
    """Whether an op gives the sum of what it gives for each part of one operand."""
    primitive = eqn.primitive
    if eqn.params.get("reduction_order") is not None:
        return False
    if primitive is lax.gather_p:  # what fills an index out of bounds would count on every device
        fill = eqn.params["fill_value"]
        return slot == 0 and (fill is None or fill == 0 or np.isnan(fill))
    if primitive is lax.select_n_p:
        others = (atom for index, atom in enumerate(eqn.invars) if index not in (0, slot))
        return all(blocks.is_zero(view, atom) for atom in others)
    if primitive is lax.scatter_add_p:
        return slot == 2 and blocks.is_zero(view, eqn.invars[0])
    if primitive is lax.dot_general_p:
        return bool(eqn.params["dimension_numbers"][0][0])
    is_arithmetic = primitive in (lax.convert_element_type_p, lax.mul_p, lax.reduce_sum_p)
    return is_arithmetic or primitive.name in _MOVES


def _followed(eqn: core.JaxprEqn, slot: int, dims: frozenset[int]) -> tuple[frozenset[int], bool]:
    """The dims of an op's result that come from some of an operand's, and if it sums over one."""
    if not dims:
        return dims, False
    operands, results = avals.of_equation(eqn)
    entry = registry.lookup(eqn.primitive)
    assert entry and entry.rule
    rule = next(registry.variants(entry.rule, entry.name, operands, results, eqn.params))
    factors = {factor for dim in dims for factor in factors_of(rule.operands[slot][dim])}
    found = {
        d for d, held in enumerate(rule.results[0]) if not factors.isdisjoint(factors_of(held))
    }
    if eqn.primitive is not lax.gather_p:
        return frozenset(found), any(factor.kind is Kind.REDUCTION for factor in factors)
    numbers = Numbers.of(eqn.params["dimension_numbers"])
    if not dims.isdisjoint(numbers.index_map):
        found.update(numbers.query_dims(results[0].ndim))
    return frozenset(found), False


def _varying_dims(view: View, atom: Atom) -> frozenset[int]:
    """The dims of a value that it has not been broadcast along."""
    maker = view.maker(atom)
    if maker and maker.primitive is lax.convert_element_type_p:
        return _varying_dims(view, maker.invars[0])
    if maker and maker.primitive is lax.broadcast_in_dim_p:
        placed = maker.params["broadcast_dimensions"]
        return frozenset(placed[dim] for dim in _varying_dims(view, maker.invars[0]))
    return frozenset(dim for dim, size in enumerate(atom.aval.shape) if size > 1)
