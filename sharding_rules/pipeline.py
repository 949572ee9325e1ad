"""The way of a whole program, through the frontend, the solver and the backend."""

import contextlib
import dataclasses
import functools
import warnings
from collections.abc import Callable, Iterator, Sequence

import jax
from jax.sharding import AbstractMesh, Mesh, NamedSharding

from sharding_rules import avals, private, registry, settings
from sharding_rules.backend import emitter
from sharding_rules.cost.devices import cost_model
from sharding_rules.cost.schedule import Schedule
from sharding_rules.errors import ScheduleWarning
from sharding_rules.frontend import op_options, reader
from sharding_rules.frontend.structure import Reading
from sharding_rules.private import Aval, ClosedJaxpr
from sharding_rules.solve import search

MOST_OPS = 500_000
"""A larger graph is not scheduled."""

_NO_MESH = AbstractMesh((), ())


@dataclasses.dataclass(frozen=True)
class Program:
    """A program with its schedule.

    Attributes:
        may_move: Whether the solver may move axes in it, which strict mode and Auto axes rule out.
        inner: The bodies of the ops left closed, such as a `shard_map`, by the op's number.
    """

    reading: Reading
    schedule: Schedule
    may_move: bool
    inner: dict[int, list["Program"]]

    @functools.cached_property
    def emitted(self) -> ClosedJaxpr:
        """The jaxpr to lower, which is the program's own if the schedule changes nothing in it."""
        params = {}
        for number, bodies in self.inner.items():
            new = {id(body.reading.top.jaxpr): body.emitted for body in bodies}
            if any(id(jaxpr) != key for key, jaxpr in new.items()):
                eqn = self.reading.origins[number].eqn
                assert eqn
                params[number] = {name: _replaced(value, new) for name, value in eqn.params.items()}
        is_changed = self.schedule.reshards or params or self.reading.is_rewritten
        if self.schedule.is_typed and not is_changed:
            return self.reading.top.jaxpr
        return emitter.emit(self.reading, self.schedule, params)


def _replaced(value: object, new: dict[int, ClosedJaxpr]) -> object:
    return (
        tuple(_replaced(v, new) for v in value)
        if type(value) is tuple
        else new.get(id(value), value)
    )


def mesh_of(jaxpr: ClosedJaxpr, out_shardings: Sequence[object] = ()) -> AbstractMesh | None:
    """Returns any mesh with Explicit axes that a program takes, gives or is lowered under."""
    body = private.opened(jaxpr)
    stated = [getattr(atom.aval, "sharding", None) for atom in (*body.invars, *body.outvars)]
    meshes = [
        s.mesh.abstract_mesh for s in (*stated, *out_shardings) if isinstance(s, NamedSharding)
    ]
    return next((m for m in (*meshes, jax.sharding.get_abstract_mesh()) if m.explicit_axes), None)


def scheduled(
    jaxpr: ClosedJaxpr,
    out_shardings: Sequence[object] = (),
    donated: Sequence[bool] = (),
    devices: Mesh | None = None,
    is_free: bool = True,
) -> Program:
    """Returns a program with the schedule that the mode asks for.

    Args:
        jaxpr: The program, with or without its constants.
        out_shardings: For each result, the sharding that jit was given for it, if any.
        donated: For each argument, whether a result may reuse its memory.
        devices: The mesh's devices, if they are known.
        is_free: False keeps the typed schedule.
    """
    known: dict[tuple[int, bool], Program] = {}  # a closed body may have many calls

    def program(jaxpr: ClosedJaxpr, is_free: bool, *stated: Sequence[Aval]) -> Program:
        reading, schedule, may_move = _own_schedule(jaxpr, devices, is_free, *stated)
        inner = {
            number: [closed(body, is_free and control != "opaque") for body in bodies]
            for number, eqn in reading.equations()
            if not reading.graph.ops[number].options.is_free
            if (control := registry.facts_of(eqn.primitive).control)
            if (bodies := private.bodies(eqn))
        }
        return Program(reading, schedule, may_move, inner)

    def closed(body: ClosedJaxpr, is_free: bool) -> Program:
        if (key := (id(body), is_free)) not in known:
            known[key] = program(body, is_free)
        return known[key]

    return program(jaxpr, is_free and settings.current().schedule, out_shardings, donated)


def _own_schedule(
    jaxpr: ClosedJaxpr,
    devices: Mesh | None,
    is_free: bool,
    out_shardings: Sequence[object] = (),
    donated: Sequence[bool] = (),
) -> tuple[Reading, Schedule, bool]:
    """A program as read, its schedule, and whether the solver could move any axis in it."""
    mesh = mesh_of(jaxpr, out_shardings) or _NO_MESH
    results = _result_types(jaxpr, out_shardings, mesh)
    # Beside an Auto axis, only XLA knows how the arrays are really sharded.
    frugal = settings.current().mode == "strict" or bool(mesh.auto_axes)
    may_move = is_free and not frugal
    read = functools.partial(reader.read, jaxpr, mesh, results, donated, may_move)
    finer = read(decompose=may_move)
    reading = read() if finer.is_decomposed else finer
    typed = search.typed(reading.graph, cost_model(mesh, devices))
    if is_free and _is_worth_solving(reading, typed):
        if (solved := _solved(finer, typed, frugal)) is not typed:
            return dataclasses.replace(finer, graph=solved.graph), solved, may_move
    return reading, typed, may_move


def _is_worth_solving(reading: Reading, typed: Schedule) -> bool:
    """Type inference has done what can be done for a single op, unless it has other variants or
    the program reshards round it.
    """
    options = (reading.graph.ops[number].options for number, _ in reading.equations())
    free = [each for each in options if each.is_free]
    if len(free) != 1:
        return bool(free)
    return bool(typed.reshards or (len(free[0].variants) > 1 and free[0].typed.transfers))


def _solved(read: Reading, typed: Schedule, frugal: bool) -> Schedule:
    if len(read.graph.ops) > MOST_OPS:
        _warn_unscheduled(f"it has {len(read.graph.ops)} ops, and the most is {MOST_OPS}")
        return typed
    try:
        return search.best(read.graph, typed, frugal)
    except Exception as error:  # the typed schedule is right whatever went wrong here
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


def _result_types(
    jaxpr: ClosedJaxpr, out_shardings: Sequence[object], mesh: AbstractMesh
) -> list[Aval]:
    """The types of a program's results, with any `out_shardings` that our reshards can reach."""
    types: list[Aval] = [atom.aval for atom in private.opened(jaxpr).outvars]
    for index, (aval, sharding) in enumerate(zip(types, out_shardings, strict=False)):
        if not isinstance(sharding, NamedSharding) or not op_options.is_placeable(aval, mesh):
            continue
        is_plain = jax.P.UNCONSTRAINED not in sharding.spec.partitions and not avals.is_tagged(
            sharding
        )
        if is_plain and sharding.mesh.abstract_mesh == mesh and not mesh.auto_axes:
            types[index] = avals.with_spec(
                aval, mesh, jax.P(*sharding.spec.partitions[: aval.ndim])
            )
    return types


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
