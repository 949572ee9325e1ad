"""Puts ops to the mode's policy: each as it is traced, and a whole program as it is lowered."""

from collections.abc import Sequence
from typing import Any

from sharding_rules import registry, settings
from sharding_rules.compiler import avals, inference, ledger
from sharding_rules.compiler.moves import Why
from sharding_rules.compiler.programs import Program
from sharding_rules.diagnostics import policy, source
from sharding_rules.planning import routes
from sharding_rules.scheduling.candidates import Role
from sharding_rules.shim.private import core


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
    """Warns of large gathers that nobody asked for, and of a peak that the machine cannot hold."""
    schedule, limit = scheduled.schedule, settings.current().warn_bytes
    for site in ledger.sites(scheduled) if schedule.bytes > limit or scheduled.inner else ():
        gathered = sum(t.bytes for t in site.transfers if t.collective == routes.ALL_GATHER)
        if gathered > limit and not _is_meant(site):
            eqn, plan = site.equations[0], site.candidate.plan
            types = ", ".join(map(policy.short, avals.of_equation(eqn)[0]))
            reason = site.why.value if site.why else plan.reason if plan and plan.traffic else ""
            line = site.line(source.call_stack())
            policy.warn_of_gather(f"{eqn.primitive.name} of {types}", gathered, reason, line)
    if schedule.memory.peak > schedule.clock.machine.memory:
        policy.warn_of_memory(
            schedule.memory.peak, schedule.clock.machine, largest_values(scheduled)
        )


def _is_meant(site: ledger.Site) -> bool:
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


def largest_values(scheduled: Program, count: int = 5) -> list[tuple[str, float]]:
    """The largest values at the program's peak, each described and with its bytes on a device."""
    reading, found = scheduled.reading, []
    for buffer in scheduled.schedule.memory.largest(count):
        origin = reading.origins[reading.graph.values[buffer.value].producer]
        if origin.eqn is None:
            maker = "an argument or a constant"
        else:
            line = source.blame(source.frames(origin.eqn.source_info.traceback))
            maker = f"from {origin.eqn.primitive.name} at {line}"
        found.append((f"{policy.short(reading.types[buffer.value])}, {maker}", buffer.bytes))
    return found
