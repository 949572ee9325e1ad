"""Puts ops to the mode's policy: each as it is traced, and a whole program as it is lowered."""

import math
from collections.abc import Sequence
from typing import Any

from sharding_rules import registry, settings
from sharding_rules.compiler import avals, inference, ledger
from sharding_rules.compiler.ledger import Site
from sharding_rules.compiler.moves import Why
from sharding_rules.compiler.programs import Program
from sharding_rules.diagnostics import folding, policy, source
from sharding_rules.planning import routes
from sharding_rules.scheduling.candidates import Role
from sharding_rules.scheduling.schedule import Schedule
from sharding_rules.shim.private import core

LEAST_SHARE = 0.05
"""The part of a program's time that a line's gathers must take, to be worth a warning."""


def op(primitive: core.Primitive, types: Sequence[Any], params: dict[str, Any]) -> None:
    """Applies strict mode. An op that was given its `out_sharding` moves what it was asked to."""
    if settings.current().mode != "strict" or inference.needs_no_rule(primitive):
        return
    if avals.requested(params) or not inference.mesh_of(types, params):
        return
    if registry.rule_of(primitive) or inference.is_refused(primitive, types, params):
        results = inference.typed(primitive, types, params).results
        if plan := inference.planned(primitive, types, results, params):
            policy.forbid_moves(primitive.name, plan, types)


def program(scheduled: Program) -> None:
    """Warns of traffic that nobody asked for, and of a peak that the machine cannot hold."""
    schedule, limit = scheduled.schedule, settings.current().warn_bytes
    if limit < math.inf and (schedule.bytes > limit or scheduled.inner):
        sites = [site for site in ledger.sites(scheduled) if site.transfers]
        if not _warn_of_gathers(schedule, sites, limit):
            _warn_of_traffic(scheduled, sites, limit)
    if schedule.memory.peak > schedule.clock.machine.memory:
        largest = ledger.largest_values(scheduled, ledger.argument_names(scheduled))
        policy.warn_of_memory(schedule.memory.peak, schedule.clock.machine, largest)


def _warn_of_gathers(schedule: Schedule, sites: list[Site], limit: float) -> bool:
    """Warns of each line whose gathers add up to much, in bytes and in time. Says if any did."""
    callers, has_warned = source.call_stack(), False
    gathers = [
        site._replace(transfers=own)
        for site in sites
        if (own := [t for t in site.transfers if t.collective == routes.ALL_GATHER])
        and not _is_meant(site)
    ]
    for same in folding.grouped(gathers, lambda site: site.line(callers)):
        seconds = sum(site.origin.runs * site.waiting(schedule.clock) for site in same)
        size = sum(site.bytes for site in same)
        if size > limit and seconds > LEAST_SHARE * schedule.seconds:
            site = max(same, key=lambda site: site.bytes)
            eqn, plan = site.equations[0], site.candidate.plan
            types = ", ".join(map(policy.short, avals.of_equation(eqn)[0]))
            reason = site.why.value if site.why else plan.reason if plan and plan.traffic else ""
            subject, times = f"{eqn.primitive.name} of {types}", sum(s.origin.runs for s in same)
            policy.warn_of_gather(subject, size, times, reason, site.line(callers))
            has_warned = True
    return has_warned


def _warn_of_traffic(scheduled: Program, sites: list[Site], limit: float) -> None:
    """Warns if moving intermediate values takes most of the time, whatever each move's size.

    Values that have an argument's shape are left out: those are FSDP's weights and gradients.
    """
    graph, schedule = scheduled.reading.graph, scheduled.schedule
    arguments = [graph.values[value] for value in scheduled.reading.top.inputs]
    shapes = {tuple(sorted(x.shape[start:])) for x in arguments for start in (0, 1)}

    def is_state(site: Site) -> bool:
        moves = site.operand_moves + site.result_moves
        moved = [site.program.reading.graph.values[move.value].shape for move in moves]
        if (plan := site.candidate.plan) and not moves:
            moved = [plan.problem.operands[i].layout.shape for i in plan.moved_operands]
            moved = moved or [tensor.layout.shape for tensor in plan.problem.results]
        return all(tuple(sorted(shape)) in shapes for shape in moved)

    others = [site for site in sites if not is_state(site)]
    size = sum(site.bytes for site in others)
    seconds = sum(site.origin.runs * site.waiting(schedule.clock) for site in others)
    is_large = size > max(limit, sum(math.prod(x.shape) * x.itemsize for x in arguments))
    if is_large and seconds > schedule.seconds / 2:
        line = max(others, key=lambda site: site.bytes).line(source.call_stack())
        policy.warn_of_traffic(size, seconds / max(schedule.seconds, seconds), line)


def _is_meant(site: Site) -> bool:
    """Whether the user asked for a site's gathers, or the solver chose them, as FSDP's weights."""
    eqn, plan = site.origin.eqn, site.candidate.plan
    if eqn is None or site.origin.is_port or site.why in (Why.PIN, Why.CONSTRAINT, Why.COTANGENT):
        return True
    if plan is None:
        return (
            site.program.reading.graph.ops[site.number].options.role is Role.PORT
            or not site.operand_moves
        )
    if site.program.was_solved and plan.problem.rule.flops:
        return True
    return not site.why and bool(avals.requested(eqn.params))
