"""Warns of a program's gathers, traffic and memory, as it is lowered."""

import math

from sharding_rules import avals, registry, settings
from sharding_rules.diagnostics import folding, policy, source
from sharding_rules.inference import reasons
from sharding_rules.ir import resharding
from sharding_rules.ir.mesh import has_subaxes
from sharding_rules.ir.options import Role
from sharding_rules.pipeline import Program
from sharding_rules.reports import costed_ops, fitted, largest
from sharding_rules.reports.costed_ops import CostedOp
from sharding_rules.tracing.reshards import Why

LEAST_SHARE = 0.05
"""The part of a program's time that a line's gathers must take, to be worth a warning."""


def program(scheduled: Program) -> None:
    """Warns of traffic that nobody asked for, and of a peak that the machine cannot hold."""
    schedule = scheduled.schedule
    limit = settings.current().warn_bytes
    waits = schedule.totals.time.communication > LEAST_SHARE * schedule.seconds
    if limit < math.inf and ((waits and schedule.totals.bytes > limit) or scheduled.inner):
        moving = list(costed_ops.of(scheduled, only_moving=True))
        if not _warn_of_gathers(scheduled, moving, limit):
            _warn_of_traffic(scheduled, moving, limit)
    if scheduled.memory.peak > schedule.model.limit:
        names = largest.argument_names(scheduled)
        values = largest.largest_values(scheduled, names)
        advice = fitted.advice(scheduled, names)
        policy.warn_of_memory(scheduled.memory.peak, schedule.model, values, advice)


def _warn_of_gathers(scheduled: Program, moving: list[CostedOp], limit: float) -> bool:
    """Warns of each line whose gathers add up to much, in bytes and in time. Says if any did."""
    callers = source.call_stack()
    has_warned = False
    unasked = (costed.only(resharding.ALL_GATHER) for costed in moving if not _is_meant(costed))
    gathers = [costed for costed in unasked if costed.transfers and costed.is_counted]
    for same in folding.grouped(gathers, lambda costed: costed.line(callers)):
        seconds = sum(costed.time.communication for costed in same)
        size = sum(costed.bytes for costed in same)
        if size > limit and seconds > LEAST_SHARE * scheduled.forecast.totals.time.total:
            costed = max(same, key=lambda costed: costed.bytes)
            times = sum(each.runs for each in same)
            line = costed.line(callers)
            policy.warn_of_gather(_subject(costed), size, times, _advice(costed), line)
            has_warned = True
    return has_warned


def _subject(costed: CostedOp) -> str:
    """The user has not written the reshards that hooks add, so those go by their operand."""
    eqn = costed.equations[0]
    types = ", ".join(map(avals.short, avals.of_equation(eqn)[0]))
    if registry.facts_of(eqn.primitive).only_moves:
        return f"A use of {types}"
    return f"{eqn.primitive.name} of {types}"


def _advice(costed: CostedOp) -> str:
    """Why an op gathers, and what the user can do."""
    strategy = costed.strategy
    sentences = []
    if costed.why:
        sentences.append(costed.why.value)
    elif strategy.transfers and not strategy.choice:
        sentences.append(reasons.reason(strategy))
    if "grid_mapping" in costed.equations[0].params:
        sentences.append(
            "Its grid does not show that the kernel's steps are independent there. If they are, "
            "say so with sharding_rules.shardable."
        )
    # A reshard's transfer has the shardings before and after it, and a kernel's has none.
    specs = [each.part[-1] for each in costed.transfers if isinstance(each.part, tuple)]
    if specs and not any(map(has_subaxes, specs[-1])):
        call = policy.reshard_call("x", specs[-1])
        sentences.append(f"If this is meant, gather the operand first with {call}.")
    sentences.append("To silence it, raise `warn_bytes` in sharding_rules.mode.")
    return " ".join(sentences)


def _warn_of_traffic(scheduled: Program, moving: list[CostedOp], limit: float) -> None:
    """Warns if moving intermediate values takes most of the time, whatever each move's size.

    Values that have an argument's shape are left out: those are FSDP's weights and gradients.
    """
    graph = scheduled.reading.graph
    arguments = [graph.values[value] for value in scheduled.reading.top.inputs]
    shapes = {tuple(sorted(x.shape[start:])) for x in arguments for start in (0, 1)}

    def is_state(costed: CostedOp) -> bool:
        moves = costed.operand_reshards + costed.result_reshards
        moved = [costed.program.reading.graph.values[move.value].shape for move in moves]
        if (strategy := costed.strategy).variant and not moves:
            moved = [strategy.op.operands[i].shape for i in strategy.moved_operands]
            moved = moved or [tensor.shape for tensor in strategy.op.results]
        return all(tuple(sorted(shape)) in shapes for shape in moved)

    others = [costed for costed in moving if not is_state(costed)]
    size = sum(costed.bytes for costed in others if costed.is_counted)
    # These are the figures that `explain` gives.
    seconds = sum(costed.exposed_time.communication for costed in others if costed.is_timed)
    total = scheduled.forecast.totals.time.total
    is_large = size > max(limit, sum(math.prod(x.shape) * x.itemsize for x in arguments))
    if is_large and seconds > total / 2:
        line = max(others, key=lambda costed: costed.bytes).line(source.call_stack())
        policy.warn_of_traffic(size, seconds / total, line)


def _is_meant(costed: CostedOp) -> bool:
    """Whether the user asked for an op's gathers, or the solver chose them, as FSDP's weights."""
    eqn = costed.origin.eqn
    strategy = costed.strategy
    if (
        eqn is None
        or costed.origin.is_boundary
        or costed.why in (Why.PIN, Why.CONSTRAINT, Why.COTANGENT)
    ):
        return True
    # A transform may add a reshard within the user's own, which is then still theirs.
    is_within_users = any(why.scope in costed.names for why in (Why.PIN, Why.CONSTRAINT))
    if is_within_users and registry.facts_of(eqn.primitive).only_moves:
        return True
    if strategy.variant is None:
        return (
            costed.program.reading.graph.ops[costed.number].options.role is Role.BOUNDARY
            or not costed.operand_reshards
        )
    if costed.program.may_move and strategy.op.work.is_contraction:
        return True
    return not costed.why and bool(avals.requested(eqn.params))
