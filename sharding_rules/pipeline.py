"""The way of a whole program, through the frontend, the solver and the backend."""

import contextlib
import dataclasses
import functools
import warnings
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
from sharding_rules.errors import ScheduleError, ScheduleWarning
from sharding_rules.frontend import nesting, op_options, reader
from sharding_rules.frontend.structure import Reading
from sharding_rules.inference import libraries
from sharding_rules.ir.options import Options
from sharding_rules.private import Aval, ClosedJaxpr, core
from sharding_rules.solve import partial_sums, search

MOST_OPS = 500_000
"""A larger graph is not scheduled."""

_NO_MESH = AbstractMesh((), ())


@dataclasses.dataclass(frozen=True)
class Program:
    """A program with its schedule.

    Attributes:
        may_move: Whether the solver may move axes in it, which strict mode and Auto axes rule out.
        inner: The bodies of the ops left closed, such as a `shard_map`, by the op's number.
        scratch: The bytes that such an op, or a `shardable` function, holds while it runs.
    """

    reading: Reading
    schedule: Schedule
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
        eqn, bodies = self.reading.origins[number].eqn, self.inner[number]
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
        schedule, ops = self.schedule, self.reading.graph.ops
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
            own = (body for body in bodies if registry.facts_of(eqn.primitive).control)
            new = {id(body.reading.top.jaxpr): body.emitted for body in own}
            if any(id(jaxpr) != key for key, jaxpr in new.items()):
                params[number] = {name: _replaced(value, new) for name, value in eqn.params.items()}
        is_changed = (
            self.schedule.reshards or params or self.reading.is_rewritten or self.reading.routes
        )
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
    model = cost_model(mesh_of(jaxpr, out_shardings) or _NO_MESH, devices)

    def program(jaxpr: ClosedJaxpr, is_free: bool, *stated: Sequence[Aval]) -> Program:
        reading, schedule, may_move = _own_schedule(jaxpr, model, is_free, *stated)
        inner, scratch = {}, {}
        for number, eqn in reading.equations():
            options, facts = reading.graph.ops[number].options, registry.facts_of(eqn.primitive)
            if options.is_free and facts.is_described:
                held = closed(eqn.params["jaxpr"], False).scratch.values()
                scratch[number] = (
                    max(held, default=0) * options.typed.shards / schedule.chosen[number].shards
                )
            elif not options.variants and (bodies := _bodies(eqn, facts)):
                is_own = facts.control not in ("opaque", None)
                with private.checking_vma(eqn.params.get("check_vma")):
                    inner[number] = [closed(body, is_free and is_own) for body in bodies]
                scratch[number] = max(body.own_scratch for body in inner[number])
        return Program(reading, schedule, may_move, inner, scratch)

    def closed(body: ClosedJaxpr, is_free: bool) -> Program:
        if (key := (id(body), is_free)) not in known:
            known[key] = program(body, is_free)
        return known[key]

    return program(jaxpr, is_free and settings.current().schedule, out_shardings, donated)


def _bodies(eqn: core.JaxprEqn, facts: registry.Facts) -> list[ClosedJaxpr]:
    """The programs that a closed op runs. Another library's op may be lowered as one."""
    if facts.control or registry.lookup(eqn.primitive):
        return private.bodies(eqn) if facts.control else []
    with contextlib.suppress(*private.REFUSALS):
        body = libraries.body(eqn, platforms=())
        return [private.expanded(body)] if body else []
    return []


def _own_schedule(
    jaxpr: ClosedJaxpr,
    model: CostModel,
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
    read = functools.partial(
        reader.read, jaxpr, mesh, results, donated, may_move, out_shardings=out_shardings
    )
    finer = read(decompose=may_move)
    reading = read() if finer.is_decomposed else finer
    typed = search.typed(reading.graph, model)
    best = typed
    blocks = _loops_to_nest(reading, typed) if may_move else {}
    free = [each for n, _ in reading.equations() if (each := reading.graph.ops[n].options).is_free]
    is_single = _is_single(free, typed)
    if is_free and free and (not is_single or (free[0].variants[1:] and free[0].typed.transfers)):
        solved = _solved(lambda: finer, best, frugal)
        if solved and not (is_single and _has_first_variants(solved[1])):
            reading, best = solved
    if may_move and best is not typed:  # it may have sums of its own, or avoid the types' at a cost
        blocks |= _loops_to_nest(reading, best)
    if blocks:
        nested = functools.partial(read, decompose=True, blocks=blocks)
        if solved := _solved(nested, best, frugal):
            reading, best = solved
            read = nested
    if finer.may_spread:
        spread = functools.partial(read, decompose=True, spread=True)
        reading, best = _solved(spread, best, frugal) or (reading, best)
    return reading, best, may_move


def _loops_to_nest(reading: Reading, schedule: Schedule) -> dict[int, int]:
    """By the id of its body, the most trips in a block of each loop that sums too often."""
    blocks: dict[int, int] = {}
    for number, block in partial_sums.blocks_worth_trying(schedule).items():
        eqn = reading.origins[number].eqn
        if eqn and (body := nesting.body_of(eqn)):
            blocks[id(body)] = min(block, blocks.get(id(body), block))
    return blocks


def _is_single(free: Sequence[Options], typed: Schedule) -> bool:
    """Whether it is one op with no reshard round it. Only another variant can then improve it."""
    return len(free) == 1 and not typed.reshards


def _has_first_variants(schedule: Schedule) -> bool:
    pairs = zip(schedule.graph.ops, schedule.chosen, strict=True)
    return not any(strategy.variant in op.options.variants[1:] for op, strategy in pairs)


def _solved(
    read: Callable[[], Reading], baseline: Schedule, frugal: bool
) -> tuple[Reading, Schedule] | None:
    """A program as `read` gives it, with the solver's schedule; None unless that is better."""
    try:
        if len((reading := read()).graph.ops) > MOST_OPS:
            _warn_unscheduled(f"it has {len(reading.graph.ops)} ops, and the most is {MOST_OPS}")
            return None
        found = search.best(reading.graph, baseline, frugal)
    except ScheduleWarning:
        raise
    except Exception as error:  # the baseline is right whatever went wrong here
        report_failure("the solver", error)
        return None
    return None if found is baseline else (dataclasses.replace(reading, graph=found.graph), found)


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
