"""From the ops of a scheduled program to the rows of its report."""

import dataclasses
from collections.abc import Iterator, Sequence

from sharding_rules import avals, registry, staging
from sharding_rules.avals import short
from sharding_rules.diagnostics import policy, source
from sharding_rules.inference import op_types, reasons
from sharding_rules.ir.mesh import mesh_axis
from sharding_rules.ir.resharding import Steps
from sharding_rules.ir.sharding import Sharding
from sharding_rules.ir.strategy import Strategy
from sharding_rules.pipeline import Program
from sharding_rules.private import Aval, core
from sharding_rules.reports import costed_ops, helper_calls, scopes
from sharding_rules.reports.costed_ops import CostedOp
from sharding_rules.reports.rows import Move, Row, signature
from sharding_rules.tracing.reshards import Why


def rows(program: Program) -> Iterator[Row]:
    """A row for each op that communicates, or that stock JAX would refuse."""
    callers = source.call_stack()
    ops = list(costed_ops.of(program))
    for costed, caller in zip(ops, helper_calls.callers([op.stack for op in ops]), strict=True):
        refused = _is_refused(costed)
        if costed.transfers or refused:
            yield dataclasses.replace(_row(costed, refused, callers), caller=caller)


def _is_refused(costed: CostedOp) -> bool:
    if (
        (eqn := costed.origin.eqn) is None
        or costed.origin.is_boundary
        or not costed.strategy.variant
    ):
        return False
    if costed.number in costed.program.reading.routes:
        return False
    if costed.why:
        return costed.why is not Why.PIN
    return _stock_refuses(eqn)


def may_be_refused(eqn: core.JaxprEqn) -> bool:
    """Returns whether stock JAX refuses an op, or a hook may have added it for one."""
    return registry.facts_of(eqn.primitive).only_moves or _stock_refuses(eqn)


def _stock_refuses(eqn: core.JaxprEqn) -> bool:
    with staging.context_of(eqn):
        return op_types.is_refused(eqn.primitive, avals.of_equation(eqn)[0], eqn.params)


def _row(costed: CostedOp, refused: bool, callers: Sequence[source.SourceLine]) -> Row:
    eqn = costed.origin.eqn
    types = costed.program.reading.types
    if costed.number in costed.program.reading.routes:
        operands = results = [
            types[use.value]
            for use in costed.program.reading.graph.ops[costed.number].operands
            if use
        ]
    elif eqn is None or costed.origin.is_boundary:
        operands = results = [
            types[move.value] for move in costed.operand_reshards + costed.result_reshards
        ]
    else:
        operands, results = avals.of_equation(eqn)
    before = list(map(short, operands))
    after = list(map(short, results))
    moved = _moved(costed)
    arrivals = []
    if moved and (eqn is None or costed.origin.is_boundary or _only_moves(costed, eqn)):
        # It does nothing but move, and its types may be the same on both sides.
        before = [start for _, start, _ in moved]
        after = [end for _, _, end in moved]
    else:
        for index, start, end in moved:
            if index is not None:
                arrivals.append(f"operand {index} goes from {start} to {end}")
    return Row(
        op=eqn.primitive.name if eqn else "result",
        source=costed.line(callers),
        backward="transpose(" in costed.names,
        count=costed.runs,
        operands=before,
        results=after,
        method=_method(costed),
        reason=_reason(costed, operands, results),
        refused_by_stock=refused,
        stock_fix=_stock_fix(eqn) if eqn and refused else None,
        transfers=[
            t._replace(axes=tuple(dict.fromkeys(map(mesh_axis, t.axes)))) for t in costed.transfers
        ],
        moves=list(_moves(costed)),
        recomputed="rematted_computation" in costed.names,
        in_total=costed.is_counted,
        scope=scopes.path(costed.equations),
        arrivals=arrivals,
    )


def _only_moves(costed: CostedOp, eqn: core.JaxprEqn) -> bool:
    """Whether an op's row is all reshards, which the schedule has put before it."""
    facts = registry.facts_of(eqn.primitive)
    return (facts.only_moves or facts.places or facts.pins) and not costed.strategy.transfers


def _moved(costed: CostedOp) -> list[tuple[int | None, str, str]]:
    """The two ends of each reshard round an op, after the index of its operand.

    That is None unless the operand comes in another sharding than its type says.
    """
    grid = costed.program.reading.graph.grid
    found = []
    for move in costed.operand_reshards + costed.result_reshards:
        aval = costed.program.reading.types[move.value]
        if move.cost.transfers and type(aval) is core.ShapedArray:
            is_as_typed = move.source == Sharding.of(grid, avals.spec_of(aval))
            index = move.operand if move in costed.operand_reshards and not is_as_typed else None
            ends = (policy.with_sharding(aval, end) for end in (move.source, move.target))
            found.append((index, next(ends), next(ends)))
    return found


def _method(costed: CostedOp) -> str:
    """The kernels and collectives, such as "halo + all-reduce"."""
    strategy = costed.strategy
    own = (
        reasons.method(strategy)
        if strategy.variant
        else " + ".join(t.collective for t in costed.transfers)
    )
    before, after = (
        [
            "halo" if step.rows else step.kind
            for move in side
            for step in move.cost.steps
            if step.share
        ]
        for side in (costed.operand_reshards, costed.result_reshards)
    )
    if not (before or after):
        return own
    is_idle = not (strategy.kernels or strategy.transfers)
    return " + ".join(dict.fromkeys([*before, *([] if is_idle else [own]), *after]))


def _reason(costed: CostedOp, operands: Sequence[Aval], results: Sequence[Aval]) -> str:
    eqn = costed.origin.eqn
    strategy = costed.strategy
    if costed.number in costed.program.reading.routes:
        return "The value goes to another mesh over the same devices."
    if eqn is None:
        return "A result must have the sharding in its type, or in jit's out_shardings."
    if costed.origin.is_boundary:
        return f"The value passes through the {eqn.primitive.name} in another sharding."
    if not strategy.variant:
        facts = registry.facts_of(eqn.primitive)
        if facts.collective:
            return "It is written in a shard_map."
        if facts.calls_host and costed.program.schedule.own_transfers[costed.number]:
            return "A callback gets its arrays whole, on one device."
        return "The op takes its operands as stated."
    only_moves = registry.facts_of(eqn.primitive).only_moves
    if strategy.choice and not only_moves:
        before, after = (
            list(map(policy.with_sharding, *side))
            for side in ((operands, strategy.operands), (results, strategy.results))
        )
        options = costed.program.reading.graph.ops[costed.number].options
        is_first = strategy.variant is options.variants[0]
        why = "For the sake of the ops around it" if is_first else "By a faster variant of its rule"
        return f"{why}, it runs as {signature(before, after)}."
    if costed.why:
        return costed.why.value
    if only_moves:
        return "The program asks for it."
    if costed.operand_reshards and not strategy.transfers:
        return "The op takes its operands as their types say."
    fetched = len(costed.program.schedule.own_transfers[costed.number]) < len(strategy.transfers)
    return reasons.reason(strategy) + " An earlier op has fetched some of it." * fetched


def _moves(costed: CostedOp) -> Iterator[Move]:
    """The arrays whose sharding changes round an op."""
    graph = costed.program.reading.graph
    strategy = costed.strategy
    taken = [
        (f"operand {m.operand}", graph.values[m.value].shape, m.cost.steps)
        for m in costed.operand_reshards
    ]
    if strategy.variant:
        taken += _own_steps(strategy)
    for move in costed.result_reshards:
        value = graph.values[move.value]
        taken.append((f"result {value.index}", value.shape, move.cost.steps))
    sizes = (strategy.variant or graph).grid.sizes
    for name, shape, steps in taken:
        if steps and steps[0].before != steps[-1].after:
            yield Move(name, shape, steps[0].before, steps[-1].after, sizes)


def _own_steps(strategy: Strategy) -> Iterator[tuple[str, tuple[int, ...], Steps]]:
    for role, tensors, taken in (
        ("operand", strategy.op.operands, strategy.operand_steps),
        ("result", strategy.op.results, strategy.result_steps),
    ):
        for index, (tensor, steps) in enumerate(zip(tensors, taken, strict=True)):
            yield f"{role} {index}", tensor.shape, steps


def _stock_fix(eqn: core.JaxprEqn) -> str | None:
    """The `reshard` or `out_sharding=` that gives stock JAX the op's own strategy."""
    with staging.context_of(eqn):
        return _typed_fix(eqn)


def _typed_fix(eqn: core.JaxprEqn) -> str | None:
    operands, results = avals.of_equation(eqn)
    if (strategy := op_types.strategy_of(eqn.primitive, operands, results, eqn.params)) is None:
        return None
    inner, typed = (
        [each.spec for each in side] for side in (strategy.inner_operands, strategy.results)
    )
    if registry.facts_of(eqn.primitive).only_moves:
        return policy.reshard_call("x", typed[0])
    if any(name in eqn.params for name in avals.OUT_SHARDING_PARAMS):
        return f"out_sharding={policy.spec_text(typed[0])}"
    mesh = op_types.mesh_of(operands, eqn.params)
    assert mesh is not None
    moved = [avals.with_spec(x, mesh, spec) for x, spec in zip(operands, inner, strict=True)]
    if op_types.is_refused(eqn.primitive, moved, eqn.params):
        return None
    calls = [
        policy.reshard_call(policy.operand_name(index, len(operands)), spec)
        for index, spec in enumerate(inner)
        if spec != avals.spec_of(operands[index])
    ]
    computed = [avals.spec_of(r) for r in op_types.typed(eqn.primitive, moved, eqn.params).results]
    if computed != typed:
        calls.append(policy.reshard_call("result", typed[0]))
    return "; ".join(calls) or None
