"""Lets each device leave a mapped `while_loop` once its own examples are done, as under `pmap`.

It drops the all-reduce of the predicate. A device that has left would miss any other collective in
the loop, and only the schedule says whether there is one. So this comes after the solver.
"""

import dataclasses
from collections.abc import Sequence

from sharding_rules import private, registry
from sharding_rules.cost.schedule import Schedule
from sharding_rules.frontend.mapped_loops import any_example_p
from sharding_rules.frontend.structure import Solution
from sharding_rules.ir.mesh import has_subaxes
from sharding_rules.ir.options import Role
from sharding_rules.ir.sharding import Sharding
from sharding_rules.private import core
from sharding_rules.rewrites.driver import Candidate
from sharding_rules.rewrites.sweep import Note
from sharding_rules.rules import mapping

NAME = "each device loops by itself"

_UNEVEN = "the devices do not have equal parts of its examples"


def taken(candidate: Candidate) -> Candidate:
    """Returns a solved program in which every mapped loop that may run apart does."""
    form, solution = candidate
    reading = solution.reading
    notes = list(form.notes)
    for number, eqn in reading.equations():
        if eqn.primitive is not any_example_p:
            continue
        flags = solution.schedule.chosen[number].operands[0]
        if not any(flags.spec):
            continue
        outer = reading.origins[number].outer
        if not _is_predicate(eqn, outer):
            continue
        apart = _with_own_flags(solution.schedule, number)
        reason = _against(Solution(reading, apart), outer[-1], flags) if apart else _UNEVEN
        notes.append(Note(NAME, outer[::-1], reason is None, reason))
        if apart and reason is None:
            solution = Solution(reading, apart)
    return Candidate(form._replace(notes=tuple(notes)), solution)


def _is_predicate(eqn: core.JaxprEqn, outer: Sequence[core.JaxprEqn]) -> bool:
    """Whether an op alone decides if the loop round it goes on. A rewrite may nest that."""
    test = outer[-1].params.get("cond_jaxpr") if outer else None
    if test is None:
        return False
    ops = private.opened(test).eqns
    return any(op is eqn for op in ops) and private.opened(test).outvars[0] is eqn.outvars[0]


def _with_own_flags(schedule: Schedule, number: int) -> Schedule | None:
    """The schedule in which each device reduces only its own examples' flags."""
    flags = schedule.chosen[number].operands[0]
    options = schedule.graph.ops[number].options
    is_even = not (flags.tilings or any(map(has_subaxes, flags.spec)))
    found = options.strategies(flags) if is_even and options.is_free else []
    if not found:
        return None
    chosen = list(schedule.chosen)
    chosen[number] = dataclasses.replace(found[0], results=(Sharding(()),), result_steps=[()])
    return Schedule(schedule.graph, schedule.lifetimes, schedule.model, chosen)


def _against(solution: Solution, loop: core.JaxprEqn, flags: Sharding) -> str | None:
    """Why a device may not leave a loop before the others."""
    reading, schedule = solution
    if not all(map(mapping.keeps_examples_apart, private.bodies(loop))):
        return "its body has a side effect, or an op that relates the examples"
    regions = set()
    for number, (op, origin) in enumerate(zip(reading.graph.ops, reading.origins, strict=True)):
        if origin.is_boundary and origin.eqn is loop and op.trips:
            # `vmap` has put the examples first in every carry.
            carry = schedule.chosen[number].results[0]
            if carry.dims()[: len(flags.spec)] != flags.dims() or carry.partial:
                return "a carry is not sharded as the examples are"
        if any(eqn is loop for eqn in origin.outer):
            regions.add(op.region)
            if origin.eqn and not _is_known(origin.eqn, op.options.role):
                return f"XLA may give {origin.eqn.primitive.name} a collective"
    if any(row.transfers for row in schedule.table.rows if row.region in regions):
        return "its body has a collective"
    return None


def _is_known(eqn: core.JaxprEqn, role: Role) -> bool:
    """Whether the schedule knows all of an op's collectives."""
    if role is Role.BOUNDARY:
        return True
    return bool(registry.rule_of(eqn.primitive)) and not registry.facts_of(eqn.primitive).names_axes
