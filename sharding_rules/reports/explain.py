"""From a function and its arguments to a report."""

import contextlib
import dataclasses
import math
from collections.abc import Hashable, Iterable, Iterator
from typing import Any

import jax

from sharding_rules import garbage, pipeline, private, settings
from sharding_rules.pipeline import Program
from sharding_rules.private import ClosedJaxpr, Fn, Tree, core
from sharding_rules.reports import calls, causes, estimate, largest, tabulate
from sharding_rules.reports import compiled as compiled_programs
from sharding_rules.reports.report import Report
from sharding_rules.reports.rows import Row
from sharding_rules.shim import switch

_JITTED = type(jax.jit(id))
"""What `jax.jit` gives. A library's wrapper of that is called as any function is."""


def explain(
    fn: Fn,
    /,
    *args: Tree,
    compiled: bool = False,
    large_bytes: int = 2**18,
    **kwargs: Tree,
) -> Report:
    """Reports the time, memory and traffic of `fn(*args, **kwargs)`, and what causes them.

    There is a row for each op that communicates, or that stock JAX would refuse.
    It runs nothing, and traces in the mode "resolve" whatever the present one is. It keeps the
    mode's `machine` and `schedule`, and a jitted function's `out_shardings` and donation.

    Args:
        fn: Any function that `jax.jit` takes, or a jitted one.
        *args: Arrays or `jax.ShapeDtypeStruct`s, in any tree. Their mesh may be abstract.
        compiled: Whether to compile too, which needs real devices, and add what XLA made.
        large_bytes: With `compiled`, the least size on a device of a copy or conversion to list.
        **kwargs: Further arguments of `fn`.
    """
    if not callable(fn):
        raise TypeError(f"explain takes a function and then its arguments, but got {fn!r}.")
    with resolving(), _mesh_context((args, kwargs)):
        traced: jax.stages.Traced
        if isinstance(fn, _JITTED):
            traced = fn.trace(*args, **kwargs)
            names = None
        else:
            call = calls.Call(fn, args, kwargs)
            jitted = jax.jit(call.on_arrays(), donate_argnums=call.donated(call.arrays))
            traced = jitted.trace(*call.arrays)
            names = call.names
        report = report_on(traced, scheduled(traced), names)
        if not compiled:
            return report
        if jax.sharding.get_mesh().empty and not jax.sharding.get_abstract_mesh().empty:
            raise ValueError(
                "compiled=True needs real devices, but the mesh is abstract. Shard the arguments "
                "on a mesh from jax.make_mesh, or leave compiled=False."
            )
        program = compiled_programs.read(compiled_programs.of(traced), report.rows, large_bytes)
        return dataclasses.replace(report, compiled=program)


@contextlib.contextmanager
def resolving() -> Iterator[None]:
    """The plugin is on in this thread, in the mode "resolve" and without warnings of traffic."""
    machine = settings.current().machine or settings.from_environment().machine
    planning = settings.Override(
        mode="resolve", warn_bytes=math.inf, machine=machine, only_plans=True
    )
    with switch.in_this_thread(), planning:
        yield


def _mesh_context(arguments: Tree) -> contextlib.AbstractContextManager[Any]:
    """Enters the mesh of the arguments, if the caller has set none."""
    mesh = next(filter(None, map(calls.mesh_of, jax.tree.leaves(arguments))), None)
    if mesh is None or not jax.sharding.get_abstract_mesh().empty:
        return contextlib.nullcontext()
    return calls.entering(mesh)


@garbage.collection_paused()
def scheduled(traced: jax.stages.Traced) -> Program:
    """What `jax.jit(fn).trace(...)` returns, with the schedule that lowering would give it."""
    live = private.discharged(traced.lojax.jaxpr)
    params = traced.lojax._params
    devices = private.get_concrete_mesh()
    # A ref is written in place. Those that the function closes over come last.
    types = traced.lojax.jaxpr.in_avals
    count = len(private.opened(live).invars)
    donated = [
        d or type(x) is not core.ShapedArray
        for d, x in zip(params["donated_invars"], types, strict=False)
    ]
    return pipeline.scheduled(
        live, params["out_shardings"], donated + [True] * (count - len(types)), devices
    )


def of_program(
    program: Program, names: list[str] | None = None, unused: Iterable[Row] = ()
) -> Report:
    """`names` has the name of each argument, and `unused` the rows of ops that were dropped."""
    if names is None or not len(set(names)) == len(names) == len(program.reading.top.inputs):
        names = largest.argument_names(program)
    rows = sorted([*tabulate.rows(program), *unused], key=lambda row: -row.bytes)
    return Report(rows, None, estimate.estimate(program, names), causes.causes(program, names))


@garbage.collection_paused()
def report_on(traced: jax.stages.Traced, program: Program, names: list[str] | None) -> Report:
    """The report on a traced function, given its `scheduled` program."""
    # Stock JAX refuses an op when it is traced, even one that is dropped afterwards.
    dropped = {}
    if _may_have_dropped_refusals(traced.lojax.jaxpr, program.jaxpr):
        dropped = _refusals(traced.lojax.jaxpr)
        for key in _refusals(program.jaxpr):
            dropped.pop(key, None)
    why = "Its result is not used, so it does not run."
    unused = (
        dataclasses.replace(row, method="none", reason=why, transfers=[], moves=[])
        for row in dropped.values()
    )
    return of_program(program, names, unused)


def _may_have_dropped_refusals(traced: ClosedJaxpr, live: ClosedJaxpr) -> bool:
    """A quick test, which spares most reports two more readings of the whole program."""

    def key(eqn: core.JaxprEqn) -> Hashable:
        return id(eqn.source_info.traceback), eqn.primitive, *(atom.aval for atom in eqn.invars)

    kept = set(map(key, private.equations(live)))
    dropped = {key(eqn): eqn for eqn in private.equations(traced) if key(eqn) not in kept}
    return any(map(tabulate.may_be_refused, dropped.values()))


def _refusals(jaxpr: ClosedJaxpr) -> dict[Any, Row]:
    rows = tabulate.rows(pipeline.scheduled(jaxpr, is_free=False))
    return {(r.op, r.source, r.backward, *r.operands): r for r in rows if r.refused_by_stock}
