"""Reads a traced program as the list of its planned ops and collectives."""

import contextlib
import dataclasses
import itertools
from collections.abc import Iterator, Sequence
from typing import Any, NamedTuple

import numpy as np

from sharding_rules import registry
from sharding_rules.compiler import avals, inference, libraries, programs
from sharding_rules.compiler.moves import Why
from sharding_rules.compiler.passes import rewriting, spreading
from sharding_rules.diagnostics import policy
from sharding_rules.diagnostics.policy import short
from sharding_rules.diagnostics.source import SourceLine, blame, call_stack, frames
from sharding_rules.planning import routes
from sharding_rules.planning.layout import Grid
from sharding_rules.planning.plan import Plan, Transfer
from sharding_rules.shim import private
from sharding_rules.shim.private import core, pe


class Site(NamedTuple):
    """One op of a program that communicates, or that stock JAX would refuse.

    Attributes:
        plan: None for a collective inside a `shard_map`.
        transfers: Those of one run, less what an earlier op has already fetched.
        why: The reason for a reshard that a hook added.
        stock_fix: What says the same in stock JAX, if stock would refuse.
        retyped: The types of the operands and results that it runs with, if they are others.
        is_used: False if nothing needs its results, so that it never runs.
    """

    op: str
    source: SourceLine
    backward: bool
    runs: int
    operands: list[str]
    results: list[str]
    plan: Plan | None
    transfers: list[Transfer]
    refused: bool
    why: str | None
    stock_fix: str | None
    retyped: tuple[list[str], list[str]] | None
    only_moves: bool
    is_used: bool = True


@dataclasses.dataclass(frozen=True)
class _Scope:
    """What an op inherits from those around it.

    XLA computes a repeated op once. So values are numbered, and `known` holds the ops and
    transfers that are at hand; the body of a loop or a remat starts with none.
    """

    stack: Sequence[SourceLine]
    names: str = ""
    count: int = 1
    known: dict[Any, Any] = dataclasses.field(default_factory=dict)
    numbers: Iterator[int] = dataclasses.field(default_factory=itertools.count)


def sites(traced: Any) -> list[Site]:
    """The sites of what `jax.jit(fn).trace(...)` returns."""
    jaxpr = private.opened(traced.lojax.jaxpr)
    live, everything = _sites(jaxpr), list[Site]()
    _walk(jaxpr, jaxpr, (), _Scope(call_stack()), everything)
    # Stock JAX refuses an op when it is traced, even one that is dropped afterwards.
    refusals = {(s.op, s.source, s.backward, *s.operands): s for s in everything if s.refused}
    for site in live:
        refusals.pop((site.op, site.source, site.backward, *site.operands), None)
    return live + [s._replace(transfers=[], retyped=None, is_used=False) for s in refusals.values()]


def _sites(jaxpr: Any) -> list[Site]:
    jaxpr = private.opened(jaxpr)
    live, _ = pe.dce_jaxpr(jaxpr, [True] * len(jaxpr.outvars), instantiate=True)
    found: list[Site] = []
    _walk(live, spreading.spread(live), (), _Scope(call_stack()), found)
    return found


@contextlib.contextmanager
def recording() -> Iterator[list[Site]]:
    """Collects the sites of every program that is compiled meanwhile."""
    found: list[Site] = []
    with programs.listening(lambda jaxpr: found.extend(_sites(jaxpr))):
        yield found


def _walk(
    jaxpr: core.Jaxpr, lowered: core.Jaxpr, inputs: Sequence[int], outer: _Scope, found: list[Site]
) -> list[int]:
    """Appends the sites of `jaxpr` to `found`, and gives the numbers of its results.

    Types are read from `jaxpr`, and plans from `lowered`, in which values have been retyped.
    """
    lowered, written = programs.as_lowered(lowered), iter(jaxpr.eqns)
    values: dict[Any, Any] = dict(zip(lowered.invars, inputs, strict=False))

    def number(var: Any) -> Any:
        if isinstance(var, core.Literal):
            return (var.aval, repr(var.val)) if not np.ndim(var.val) else next(outer.numbers)
        return values[var] if var in values else values.setdefault(var, next(outer.numbers))

    for finer in lowered.eqns:
        is_added = Why.within(str(finer.source_info.name_stack)) is Why.SPREAD
        eqn = finer if is_added else next(written)
        stack = frames(eqn.source_info.traceback)
        scope = dataclasses.replace(
            outer, stack=[*stack, *outer.stack], names=f"{outer.names}/{eqn.source_info.name_stack}"
        )
        with eqn.ctx.manager:
            results = _visit(eqn, finer, tuple(map(number, finer.invars)), scope, found)
        values.update(zip(finer.outvars, results, strict=False))
    return list(map(number, lowered.outvars))


def _visit(
    eqn: core.JaxprEqn,
    lowered: core.JaxprEqn,
    inputs: tuple[int, ...],
    scope: _Scope,
    found: list[Site],
) -> list[int]:
    name, params = registry.facts_of(eqn.primitive).control, eqn.params
    if inner := libraries.body(eqn.primitive, avals.of_equation(eqn)[0], params):
        return _walk(*[private.opened(inner)] * 2, inputs, scope, found)
    bodies = zip(_bodies(eqn), _bodies(lowered), strict=True)
    if name == "call":
        return _walk(*next(bodies), inputs, scope, found)
    key = (eqn.primitive, tuple(sorted(params.items())), inputs)
    if eqn.effects or key not in scope.known:
        scope.known[key] = [next(scope.numbers) for _ in eqn.outvars]
        if site := _site(eqn, lowered, inputs, scope):
            found.append(site)
        count = scope.count * (params["length"] if name == "scan" else 1)
        for body, finer in bodies:
            _walk(body, finer, (), dataclasses.replace(scope, count=count, known={}), found)
    return scope.known[key]


def _bodies(eqn: core.JaxprEqn) -> Iterator[core.Jaxpr]:
    """The programs that an op runs."""
    if registry.facts_of(eqn.primitive).control == "solve":
        return iter([private.opened(eqn.params["jaxprs"].solve)])
    return map(private.opened, core.jaxprs_in_params(eqn.params))


def _site(
    eqn: core.JaxprEqn, lowered: core.JaxprEqn, inputs: tuple[int, ...], scope: _Scope
) -> Site | None:
    operands, results = avals.of_equation(eqn)
    plan = inference.planned(
        eqn.primitive, *avals.of_equation(lowered), rewriting.unmarked(lowered.params)
    )
    why = Why.within(scope.names)
    refused = (
        why is not Why.SPREAD if why else inference.is_refused(eqn.primitive, operands, eqn.params)
    )
    transfers = []
    for transfer in plan.transfers if plan else _collective(eqn, operands, results):
        key = transfer.operand is not None and (
            inputs[transfer.operand],
            transfer._replace(operand=0),
        )
        if not key or key not in scope.known:
            transfers.append(transfer)
            scope.known[key] = True
    if not transfers and not (refused and plan):
        return None
    written, run = (
        tuple(list(map(short, side)) for side in avals.of_equation(e)) for e in (eqn, lowered)
    )
    return Site(
        op=eqn.primitive.name,
        source=blame(scope.stack),
        backward="transpose(" in scope.names,
        runs=scope.count,
        operands=written[0],
        results=written[1],
        plan=plan,
        transfers=transfers,
        only_moves=registry.facts_of(eqn.primitive).only_moves,
        refused=refused,
        why=why.value if why else None,
        stock_fix=_stock_fix(eqn) if refused else None,
        retyped=None if run == written else (run[0], run[1]),
    )


def _collective(eqn: core.JaxprEqn, operands: list[Any], results: list[Any]) -> list[Transfer]:
    """The transfer of a collective that is written out in a `shard_map`."""
    if (kind := registry.facts_of(eqn.primitive).collective) is None:
        return []
    names, grid = (
        eqn.params.get("axes") or eqn.params.get("axis_name"),
        Grid(operands[0].sharding.mesh.shape),
    )
    axes = grid.splitting(
        tuple(a for a in (names if isinstance(names, tuple) else (names,)) if a in grid.sizes)
    )
    size = routes.step(grid, kind, axes, (), ()).share * sum(
        avals.layout_of(r).nbytes for r in results
    )
    return [Transfer(kind, axes, size, None, ())] if axes else []


def _stock_fix(eqn: core.JaxprEqn) -> str | None:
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
