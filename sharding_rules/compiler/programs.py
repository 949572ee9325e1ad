"""The way of a whole program: read, schedule, emit."""

import contextlib
import dataclasses
import functools
import warnings
from collections.abc import Callable, Iterator, Sequence
from typing import Any, NamedTuple

import jax
from jax.sharding import AbstractMesh, Mesh, NamedSharding

from sharding_rules import registry, settings
from sharding_rules.compiler import avals, emitting, machines, options, reading
from sharding_rules.compiler.structure import Reading
from sharding_rules.errors import ScheduleWarning
from sharding_rules.scheduling import search
from sharding_rules.scheduling.schedule import Schedule
from sharding_rules.shim import private
from sharding_rules.shim.private import core

MOST_OPS = 500_000
"""A larger graph is not scheduled."""

_NO_MESH = AbstractMesh((), ())


class Program(NamedTuple):
    """A program with its schedule.

    Attributes:
        was_solved: Whether the solver was free to replace the typed schedule, if it did or not.
        inner: The bodies of the ops left closed, such as a `shard_map`, by the op's number.
    """

    reading: Reading
    schedule: Schedule
    was_solved: bool
    inner: dict[int, list["Program"]]

    def emitted(self) -> Any:
        """The jaxpr to lower: the program's own, if the schedule changes nothing in it."""
        params = {}
        for number, bodies in self.inner.items():
            new = {id(body.reading.top.jaxpr): body.emitted() for body in bodies}
            if any(id(jaxpr) != key for key, jaxpr in new.items()):
                eqn = self.reading.origins[number].eqn
                assert eqn
                params[number] = {name: _replaced(value, new) for name, value in eqn.params.items()}
        if self.schedule.is_typed and not self.schedule.moves and not params:
            return self.reading.top.jaxpr
        return emitting.emit(self.reading, self.schedule, params)


def _replaced(value: Any, new: dict[int, Any]) -> Any:
    return (
        tuple(_replaced(v, new) for v in value)
        if type(value) is tuple
        else new.get(id(value), value)
    )


def mesh_of(jaxpr: Any, out_shardings: Sequence[Any] = ()) -> AbstractMesh | None:
    """The mesh with Explicit axes that a program takes, gives or is lowered under, if any."""
    body = private.opened(jaxpr)
    stated = [getattr(atom.aval, "sharding", None) for atom in (*body.invars, *body.outvars)]
    meshes = [
        s.mesh.abstract_mesh for s in (*stated, *out_shardings) if isinstance(s, NamedSharding)
    ]
    return next((m for m in (*meshes, jax.sharding.get_abstract_mesh()) if m.explicit_axes), None)


def scheduled(
    jaxpr: Any,
    out_shardings: Sequence[Any] = (),
    donated: Sequence[bool] = (),
    devices: Mesh | None = None,
    is_free: bool = True,
) -> Program:
    """A program with the schedule that the mode asks for.

    Args:
        jaxpr: The program, with or without its constants.
        out_shardings: For each result, the sharding that jit was given for it, if any.
        donated: For each argument, whether a result may reuse its memory.
        devices: The mesh's devices, if they are known.
        is_free: False keeps the typed schedule.
    """
    mesh, now = mesh_of(jaxpr, out_shardings) or _NO_MESH, settings.current()
    results = _result_types(jaxpr, out_shardings, mesh)
    is_free = is_free and now.schedule
    # Beside an Auto axis, only XLA knows how the arrays really lie.
    frugal = now.mode == "strict" or bool(mesh.auto_axes)
    reader = functools.partial(reading.read, jaxpr, mesh, results, donated, is_free and not frugal)
    finer = reader(spell_out=is_free and not frugal)
    read = reader() if finer.is_spelled_out else finer
    schedule = search.typed(read.graph, machines.clock_for(mesh, devices))
    if is_free and _is_worth_solving(read, schedule):
        if (solved := _solved(finer, schedule, frugal)) is not schedule:
            read, schedule = dataclasses.replace(finer, graph=solved.graph), solved
    inner = {
        number: [
            scheduled(body, devices=devices, is_free=is_free and control != "opaque")
            for body in bodies
        ]
        for number, eqn in read.equations()
        if (control := registry.facts_of(eqn.primitive).control) and (bodies := _bodies(eqn))
    }
    return Program(read, schedule, is_free and not frugal, inner)


def _is_worth_solving(read: Reading, typed: Schedule) -> bool:
    """The planner has already done what can be done for a single op that has a single rule."""
    free = [eqn for number, eqn in read.equations() if read.graph.ops[number].options.is_free]
    has_choice = any(registry.facts_of(eqn.primitive).other_way for eqn in free)
    return len(free) + bool(typed.moves) + has_choice > 1


def _solved(read: Reading, typed: Schedule, frugal: bool) -> Schedule:
    if len(read.graph.ops) > MOST_OPS:
        _warn_unscheduled(f"it has {len(read.graph.ops)} ops, and the most is {MOST_OPS}")
        return typed
    try:
        return search.best(read.graph, typed, frugal)
    except Exception as error:  # the typed plans are right whatever went wrong here
        report_failure("the solver", error)
        return typed


class ScheduleError(RuntimeError):
    """Scheduling failed in one of several processes, which must all run the same collectives."""


def report_failure(stage: str, error: Exception) -> None:
    """Warns that a program will run as it is typed, or raises if other processes might not."""
    problem = f"{stage} failed with {error!r}"
    if jax.process_count() > 1:
        raise ScheduleError(
            f"sharding_rules could not schedule a program, as {problem}. If the other processes "
            "could, their collectives would not match this one's, and the job would hang.\n"
            'In every process, lower it under sharding_rules.mode("resolve", schedule=False).'
        ) from error
    _warn_unscheduled(problem)


def _warn_unscheduled(problem: str) -> None:
    message = f"sharding_rules did not schedule a program, as {problem}."
    warnings.warn(f"{message} Each op runs as it is typed.", ScheduleWarning, stacklevel=2)


def _result_types(jaxpr: Any, out_shardings: Sequence[Any], mesh: AbstractMesh) -> list[Any]:
    """The types of a program's results, with any `out_shardings` that our routes can reach."""
    types: list[Any] = [atom.aval for atom in private.opened(jaxpr).outvars]
    for index, (aval, sharding) in enumerate(zip(types, out_shardings, strict=False)):
        if not isinstance(sharding, NamedSharding) or not options.is_placeable(aval, mesh):
            continue
        is_plain = jax.P.UNCONSTRAINED not in sharding.spec.partitions and not avals.is_tagged(
            sharding
        )
        if is_plain and sharding.mesh.abstract_mesh == mesh and not mesh.auto_axes:
            types[index] = avals.with_spec(
                aval, mesh, jax.P(*sharding.spec.partitions[: aval.ndim])
            )
    return types


def _bodies(eqn: core.JaxprEqn) -> list[Any]:
    values = (
        v for value in eqn.params.values() for v in (value if type(value) is tuple else [value])
    )
    return list(filter(private.is_jaxpr, values))


_listeners: list[Callable[[str, Program], None]] = []


@contextlib.contextmanager
def listening(listener: Callable[[str, Program], None]) -> Iterator[None]:
    """Calls `listener` with each program on Explicit axes that is lowered, after its name."""
    _listeners.append(listener)
    try:
        yield
    finally:
        _listeners.remove(listener)


def announce(name: str, program: Program) -> None:
    for listener in _listeners:
        listener(name, program)
