"""The way of a whole program, through the frontend, the solver and the backend."""

import contextlib
import dataclasses
import functools
from collections.abc import Callable, Iterator, Sequence

import jax
import numpy as np
from jax.sharding import AbstractMesh, Mesh, NamedSharding

from sharding_rules import avals, private, registry, settings
from sharding_rules.backend import emitter
from sharding_rules.cost.devices import cost_model
from sharding_rules.cost.forecast import Forecast
from sharding_rules.cost.memory import Buffer, Usage
from sharding_rules.cost.model import CostModel, Seconds
from sharding_rules.cost.schedule import Schedule
from sharding_rules.cost.table import Totals
from sharding_rules.frontend import normal_form, op_options, reader
from sharding_rules.frontend.options_cache import OptionsCache
from sharding_rules.frontend.structure import Reading
from sharding_rules.inference import foreign_primitives
from sharding_rules.optimiser import Optimiser
from sharding_rules.private import Aval, ClosedJaxpr, core
from sharding_rules.rewrites.driver import Candidate
from sharding_rules.rewrites.sweep import Note

_NO_MESH = AbstractMesh((), ())


@dataclasses.dataclass(frozen=True)
class Program:
    """A program with its schedule.

    Attributes:
        jaxpr: The program as it was given.
        reading: The form of it that runs.
        rewrites: What became of each rewrite that matched it.
        may_move: Whether the solver may move axes in it, which strict mode and Auto axes rule out.
        inner: The bodies of the ops left closed, such as a `shard_map`, by the op's number.
        scratch: The bytes that such an op, or a `shardable` function, holds while it runs.
    """

    jaxpr: ClosedJaxpr
    reading: Reading
    schedule: Schedule
    rewrites: Sequence[Note]
    may_move: bool
    inner: dict[int, list["Program"]]
    scratch: dict[int, float]

    def trips(self, number: int) -> int:
        """Returns how often one run of a closed op runs its bodies."""
        eqn = self.reading.origins[number].eqn
        length = eqn.params.get("length") if eqn else None
        return length if isinstance(length, int) else 1

    def taken(self, number: int) -> list["Program"]:
        """Returns the bodies of a closed op that count: all, or the slowest branch of a cond."""
        eqn = self.reading.origins[number].eqn
        bodies = self.inner[number]
        if eqn and registry.facts_of(eqn.primitive).control == "cond":
            return [max(bodies, key=lambda body: body.forecast.totals.time.total)]
        return bodies

    @functools.cached_property
    def forecast(self) -> Forecast:
        """What a report expects of it, with what its closed ops do inside."""
        return Forecast(self.schedule, self.inside)

    @functools.cached_property
    def inside(self) -> dict[int, Totals]:
        """The figures of one run of each closed op's bodies."""
        found = {}
        for number in self.inner:
            bodies = [body.forecast.totals for body in self.taken(number)]
            trips = self.trips(number)
            seconds = trips * np.sum([totals.seconds for totals in bodies], 0)
            size = trips * sum(totals.bytes for totals in bodies)
            found[number] = Totals(Seconds(*seconds.tolist()), size)
        return found

    @functools.cached_property
    def memory(self) -> Usage:
        """The bytes in use at each op, with what the ops hold inside."""
        schedule = self.schedule
        ops = self.reading.graph.ops
        inside = [
            Buffer(ops[n].results[0], schedule.chosen[n].results[0], size, n, n, "scratch")
            for n, size in self.scratch.items()
            if size and ops[n].results
        ]
        if not inside:
            return schedule.memory
        buffers = schedule.memory.buffers + inside
        return Usage(schedule.graph, buffers, schedule.model.machine.fragmentation)

    @property
    def own_scratch(self) -> float:
        """The most that it holds beyond its arguments and results."""
        end = len(self.reading.graph.ops) - 1
        return max(self.memory.peak - self.memory.timeline[end], 0)

    @functools.cached_property
    def emitted(self) -> ClosedJaxpr:
        """The jaxpr to lower, which is the program's own if the schedule changes nothing in it."""
        params = {}
        for number, bodies in self.inner.items():
            eqn = self.reading.origins[number].eqn
            assert eqn
            if not registry.facts_of(eqn.primitive).control:
                continue  # another library lowers the op, and we only looked at what that gives
            new = {id(body.jaxpr): body.emitted for body in bodies}
            if any(id(jaxpr) != key for key, jaxpr in new.items()):
                params[number] = private.with_bodies(eqn.params, new)
        is_rewritten = any(note.is_taken for note in self.rewrites)
        moves = self.schedule.reshards or self.reading.routes
        if self.schedule.is_typed and not (moves or params or is_rewritten):
            return self.jaxpr
        return emitter.emit(self.jaxpr, self.reading, self.schedule, params)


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
    model = cost_model(mesh_of(jaxpr, out_shardings) or _NO_MESH, devices)
    is_free = is_free and settings.current().schedule
    return _Scheduler(model).program(jaxpr, is_free, out_shardings, donated)


class _Scheduler:
    """Schedules a program, and by itself each body that that leaves closed."""

    def __init__(self, model: CostModel) -> None:
        self._model = model
        self._closed: dict[tuple[int, bool], Program] = {}  # a body may have many calls

    def program(
        self,
        jaxpr: ClosedJaxpr,
        is_free: bool,
        out_shardings: Sequence[object] = (),
        donated: Sequence[bool] = (),
    ) -> Program:
        (form, solution), may_move = _planned(jaxpr, self._model, is_free, out_shardings, donated)
        inner = {}
        scratch = {}
        for number, eqn in solution.reading.equations():
            options = solution.reading.graph.ops[number].options
            facts = registry.facts_of(eqn.primitive)
            if options.is_free and facts.is_described:
                # Its body is traced for its types, and the scratch of that goes by the blocks.
                held = max(self._body(eqn.params["jaxpr"], False).scratch.values(), default=0)
                scratch[number] = (
                    held * options.typed.shards / solution.schedule.chosen[number].shards
                )
            elif not options.variants and (bodies := _bodies(eqn, facts)):
                is_own = facts.control not in ("opaque", None)
                with private.checking_vma(eqn.params.get("check_vma")):
                    inner[number] = [self._body(body, is_free and is_own) for body in bodies]
                scratch[number] = max(body.own_scratch for body in inner[number])
        return Program(
            jaxpr, solution.reading, solution.schedule, form.notes, may_move, inner, scratch
        )

    def _body(self, jaxpr: ClosedJaxpr, is_free: bool) -> Program:
        key = id(jaxpr), is_free
        if key not in self._closed:
            self._closed[key] = self.program(jaxpr, is_free)
        return self._closed[key]


def _bodies(eqn: core.JaxprEqn, facts: registry.Facts) -> list[ClosedJaxpr]:
    """The programs that a closed op runs. Another library's op may be lowered as one."""
    if facts.control or registry.lookup(eqn.primitive):
        return private.bodies(eqn) if facts.control else []
    with contextlib.suppress(*private.REFUSALS):
        body = foreign_primitives.body(eqn, platforms=())
        return [private.expanded(body)] if body else []
    return []


def _planned(
    jaxpr: ClosedJaxpr,
    model: CostModel,
    is_free: bool,
    out_shardings: Sequence[object],
    donated: Sequence[bool],
) -> tuple[Candidate, bool]:
    """The form and the schedule of one jaxpr, and whether the solver could move any axis in it."""
    mesh = mesh_of(jaxpr, out_shardings) or _NO_MESH
    # Beside an Auto axis, only XLA knows how the arrays are really sharded.
    is_frugal = settings.current().mode == "strict" or bool(mesh.auto_axes)
    options = OptionsCache(mesh, may_move=is_free and not is_frugal)
    results = _result_types(jaxpr, out_shardings, mesh)

    def read(form: ClosedJaxpr) -> Reading:
        return reader.read(form, options, results, donated, out_shardings)

    optimiser = Optimiser(normal_form.normalised(jaxpr, options), read, options, model)
    return (optimiser.best() if is_free else optimiser.typed), options.may_move


def _result_types(
    jaxpr: ClosedJaxpr, out_shardings: Sequence[object], mesh: AbstractMesh
) -> list[Aval]:
    """The types of a program's results, with any `out_shardings` that our reshards can reach."""
    types: list[Aval] = [atom.aval for atom in private.opened(jaxpr).outvars]
    if mesh.auto_axes:
        return types
    for index, (aval, sharding) in enumerate(zip(types, out_shardings, strict=False)):
        if not isinstance(sharding, NamedSharding) or sharding.mesh.abstract_mesh != mesh:
            continue
        partitions = sharding.spec.partitions
        is_plain = jax.P.UNCONSTRAINED not in partitions and not avals.is_tagged(sharding)
        if is_plain and op_options.is_placeable(aval, mesh):
            types[index] = avals.with_spec(aval, mesh, jax.P(*partitions[: aval.ndim]))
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
