"""From the sites of a scheduled program to the rows of its report."""

from collections.abc import Iterator, Sequence
from typing import Any

from sharding_rules import registry
from sharding_rules.compiler import avals, inference, ledger
from sharding_rules.compiler.ledger import Site
from sharding_rules.compiler.moves import Why
from sharding_rules.compiler.programs import Program
from sharding_rules.diagnostics import policy, source
from sharding_rules.diagnostics.policy import short
from sharding_rules.planning import routes
from sharding_rules.planning.layout import mesh_axis
from sharding_rules.planning.plan import Plan
from sharding_rules.reports.rows import Move, Row, signature
from sharding_rules.shim.private import core


def rows(program: Program) -> Iterator[Row]:
    """A row for each op that communicates, or that stock JAX would refuse."""
    callers = source.call_stack()
    for site in ledger.sites(program):
        refused = _is_refused(site)
        if site.transfers or refused:
            yield _row(site, refused, callers)


def _is_refused(site: Site) -> bool:
    if (eqn := site.origin.eqn) is None or site.origin.is_port or site.candidate.plan is None:
        return False
    if site.why:
        return site.why is not Why.PIN
    with eqn.ctx.manager:
        return inference.is_refused(eqn.primitive, avals.of_equation(eqn)[0], eqn.params)


def _row(site: Site, refused: bool, callers: Sequence[source.SourceLine]) -> Row:
    eqn, types = site.origin.eqn, site.program.reading.types
    if eqn is None or site.origin.is_port:
        operands = results = [types[move.value] for move in site.operand_moves + site.result_moves]
    else:
        operands, results = avals.of_equation(eqn)
    return Row(
        op=eqn.primitive.name if eqn else "result",
        source=site.line(callers),
        backward="transpose(" in site.names,
        count=site.origin.runs,
        operands=list(map(short, operands)),
        results=list(map(short, results)),
        method=_method(site),
        reason=_reason(site, operands, results),
        refused_by_stock=refused,
        stock_fix=_stock_fix(eqn) if eqn and refused else None,
        transfers=[
            t._replace(axes=tuple(dict.fromkeys(map(mesh_axis, t.axes)))) for t in site.transfers
        ],
        moves=list(_moves(site)),
        recomputed="rematted_computation" in site.names,
    )


def _method(site: Site) -> str:
    """The kernels and collectives, such as "halo + all-reduce"."""
    plan = site.candidate.plan
    own = plan.method if plan else " + ".join(t.collective for t in site.transfers)
    before, after = (
        ["halo" if step.rows else step.kind for move in side for step in move.route if step.share]
        for side in (site.operand_moves, site.result_moves)
    )
    if not (before or after):
        return own
    is_idle = plan is None or not (plan.kernels or plan.transfers)
    return " + ".join(dict.fromkeys([*before, *([] if is_idle else [own]), *after]))


def _reason(site: Site, operands: Sequence[Any], results: Sequence[Any]) -> str:
    eqn, candidate, plan = site.origin.eqn, site.candidate, site.candidate.plan
    if eqn is None:
        return "A result must have the sharding in its type, or in jit's out_shardings."
    if site.origin.is_port:
        return f"The value passes through the {eqn.primitive.name} in another placement."
    if plan is None:
        is_written = registry.facts_of(eqn.primitive).collective
        return (
            "It is written in a shard_map."
            if is_written
            else "The op takes its operands as stated."
        )
    only_moves = registry.facts_of(eqn.primitive).only_moves
    if candidate.choice and not only_moves:
        before, after = (
            list(map(policy.with_placement, *side))
            for side in ((operands, candidate.operands), (results, candidate.results))
        )
        return f"For the sake of the ops around it, it runs as {signature(before, after)}."
    if site.why:
        return site.why.value
    if only_moves:
        return "The program asks for it."
    if site.operand_moves and not plan.transfers:
        return "The op takes its operands as their types say."
    fetched = len(site.program.schedule.own_transfers[site.number]) < len(plan.transfers)
    return plan.reason + " An earlier op has fetched some of it." * fetched


def _moves(site: Site) -> Iterator[Move]:
    """The arrays whose sharding changes round an op."""
    graph, plan = site.program.reading.graph, site.candidate.plan
    taken = [
        (f"operand {m.operand}", graph.values[m.value].shape, m.route) for m in site.operand_moves
    ]
    if plan:
        taken += _own_routes(plan)
    for move in site.result_moves:
        value = graph.values[move.value]
        taken.append((f"result {value.index}", value.shape, move.route))
    sizes = (plan.problem.grid if plan else graph.grid).sizes
    for name, shape, route in taken:
        if route and route[0].before != route[-1].after:
            yield Move(name, shape, route[0].before, route[-1].after, sizes)


def _own_routes(plan: Plan) -> Iterator[tuple[str, tuple[int, ...], routes.Route]]:
    for role, tensors, taken in (
        ("operand", plan.problem.operands, plan.operand_routes),
        ("result", plan.problem.results, plan.result_routes),
    ):
        for index, (tensor, route) in enumerate(zip(tensors, taken, strict=True)):
            yield f"{role} {index}", tensor.layout.shape, route


def _stock_fix(eqn: core.JaxprEqn) -> str | None:
    """The `reshard` or `out_sharding=` that gives stock JAX the op's own plan."""
    with eqn.ctx.manager:
        return _typed_fix(eqn)


def _typed_fix(eqn: core.JaxprEqn) -> str | None:
    operands, results = avals.of_equation(eqn)
    if (plan := inference.planned(eqn.primitive, operands, results, eqn.params)) is None:
        return None
    if registry.facts_of(eqn.primitive).only_moves:
        return policy.reshard_call("x", plan.results[0])
    if any(name in eqn.params for name in avals.OUT_SHARDING_PARAMS):
        return f"out_sharding={policy.spec_text(plan.results[0])}"
    mesh = inference.mesh_of(operands, eqn.params)
    assert mesh is not None
    moved = [
        avals.with_spec(x, mesh, spec) for x, spec in zip(operands, plan.operands, strict=True)
    ]
    if inference.is_refused(eqn.primitive, moved, eqn.params):
        return None
    calls = [
        policy.reshard_call(policy.operand_name(index, len(operands)), spec)
        for index, spec in enumerate(plan.operands)
        if spec != avals.spec_of(operands[index])
    ]
    computed = [avals.spec_of(r) for r in inference.typed(eqn.primitive, moved, eqn.params).results]
    if computed != plan.results:
        calls.append(policy.reshard_call("result", plan.results[0]))
    return "; ".join(calls) or None
