"""Chooses the shardings of a function's arguments."""

import math
import numbers
import warnings
from collections.abc import Callable, Sequence
from typing import NamedTuple

import jax
from jax.sharding import AbstractMesh, AxisType, Mesh, NamedSharding

from sharding_rules import garbage, private, settings
from sharding_rules.avals import to_partition_spec
from sharding_rules.cost import devices
from sharding_rules.cost.forecast import Forecast
from sharding_rules.cost.model import AIM
from sharding_rules.cost.schedule import Schedule
from sharding_rules.diagnostics import policy
from sharding_rules.errors import DoesNotFitError, MemoryWarning, format_bytes
from sharding_rules.frontend import free_shardings, normal_form, reader
from sharding_rules.frontend.options_cache import OptionsCache
from sharding_rules.frontend.structure import Reading, Solution
from sharding_rules.pipeline import Program
from sharding_rules.private import Aval, ClosedJaxpr, Fn, Tree
from sharding_rules.reports import calls, caveats, explain, fitted, largest
from sharding_rules.reports.suggestion import Leaf, Suggestion
from sharding_rules.rewrites import driver, table
from sharding_rules.rewrites.driver import Candidate, Form
from sharding_rules.solve import alternatives, search

CHEAPER = (1 / 64, 1 / 4)
DEARER = (4, 16, 256)
"""Factors on the price of memory: those tried if the usual price fits, and if it does not."""

LARGEST_MINOR_AXIS = 16
"""Of the meshes that are compared. Few models have more heads or experts to spread along it."""

Shardings = tuple[NamedSharding, ...]


def suggest(
    fn: Fn,
    /,
    *args: Tree,
    mesh: Mesh | AbstractMesh | int,
    donate_argnums: int | Sequence[int] = (),
    memory_limit: float | None = None,
) -> Suggestion:
    """Finds the shardings of `args` under which `fn(*args)` is fastest, within a limit on memory.

    It runs nothing, and plans for the mode's `machine`.

    Args:
        fn: Any function that `jax.jit` takes.
        *args: Trees of arrays or `jax.ShapeDtypeStruct`s. A leaf that is on a mesh keeps its
            sharding, and the others are free.
        mesh: A mesh of Explicit axes, which may be abstract. Given a number of devices, it
            compares some meshes of one and of two axes.
        donate_argnums: The arguments that are state. Their leaves pair with the results in order,
            by shape and dtype, and each such result gets its argument's sharding. By default they
            are those that a jitted `fn` donates.
        memory_limit: The bytes that a device may hold, arguments included. By default it is 85% of
            the mode's limit, or with a warning all of that if no less will do.

    Raises:
        DoesNotFitError: If no shardings were found that keep within the limit.
    """
    if not callable(fn):
        raise TypeError(f"suggest takes a function and then its arguments, but got {fn!r}.")
    call = calls.Call(fn, args, {})
    meshes = _meshes(mesh)
    owners = _donated(donate_argnums, len(args))
    _check(call, mesh, memory_limit)
    donated = [
        index for index, owner in enumerate(call.owners) if owner in owners or index in call.refs
    ]
    limited = settings.Override(memory_limit=memory_limit or settings.current().memory_limit)
    with explain.resolving(), limited, jax.set_mesh(None):
        if not owners:
            with calls.entering(meshes[0]):
                donated = call.donated(
                    _typed(call, [NamedSharding(meshes[0], jax.P())] * len(call.arrays))
                )
        searches = [_MeshTrials(each, call, donated, memory_limit) for each in meshes]
        # A trial is seldom better than the solver hopes, so most meshes need none.
        while not (first := min(searches, key=lambda each: each.rank)).trials:
            first.fit()
        best = first.refined()
        if best.excess and memory_limit is None:
            best = _at_a_risk(best)
        if best.excess:
            raise _does_not_fit(best, call)
        with calls.entering(best.mesh):
            report = explain.report_on(best.traced, best.program, call.names)
    if sentence := caveats.unpaired([call.names[i] for i in best.program.reading.unpaired]):
        warnings.warn(sentence, stacklevel=2)
    leaves = [
        Leaf(name, x.shape, x.dtype, sharding.spec, calls.mesh_of(x) is not None)
        for name, x, sharding in zip(call.names, call.arrays, best.shardings, strict=True)
    ]
    compared = {
        each.mesh.axis_sizes: each.figures for each in sorted(searches, key=lambda each: each.rank)
    }
    specs = call.like_args([leaf.spec for leaf in leaves])
    return Suggestion(best.mesh, call.like_args(best.shardings), specs, report, leaves, compared)


class _Trial(NamedTuple):
    """The program, traced and scheduled with some shardings of its arguments."""

    mesh: Mesh | AbstractMesh
    shardings: Shardings
    traced: jax.stages.Traced
    program: Program
    limit: float

    @property
    def excess(self) -> float:
        return max(self.program.memory.peak - self.limit, 0)

    @property
    def seconds(self) -> float:
        """The time that its report gives."""
        return self.program.forecast.totals.time.total

    @property
    def rank(self) -> tuple[float, float]:
        return self.excess, self.seconds


def _at_a_risk(least: _Trial) -> _Trial:
    """A trial that is beyond the aim, under the whole limit. Warns if it keeps within that."""
    memory = least.program.schedule.model.limit
    least = least._replace(limit=memory)
    if not least.excess:
        warnings.warn(
            f"The leanest shardings that were found need about "
            f"{format_bytes(least.program.memory.peak)} of a device's {format_bytes(memory)}, and "
            "the compiler may need more. Check with explain(..., compiled=True).",
            MemoryWarning,
            stacklevel=3,
        )
    return least


def _does_not_fit(least: _Trial, call: calls.Call) -> DoesNotFitError:
    peak = least.program.memory.peak
    values = largest.largest_values(least.program, call.names)
    kept = [name for name, x in zip(call.names, call.arrays, strict=True) if calls.mesh_of(x)]
    return DoesNotFitError(
        f"No shardings were found that fit in {format_bytes(least.limit)} on each device. The "
        f"least is {format_bytes(peak)}, with these the largest values:\n"
        + "".join(f"  {policy.held(*entry)}\n" for entry in values)
        + " ".join(fitted.advice(least.program, call.names))
        + (f" Leaves that are on a mesh, such as {kept[0]}, keep their shardings." if kept else "")
    )


class _MeshTrials:
    """Tries the solver's shardings of a call's arrays on one mesh, at several prices on memory.

    Each is judged by the schedule that the program will get when it is lowered with them.

    Attributes:
        trials: Those so far.
    """

    def __init__(
        self, mesh: Mesh | AbstractMesh, call: calls.Call, donated: list[int], limit: float | None
    ) -> None:
        self.mesh = mesh
        self._call = call
        self._donated = donated
        real = mesh if isinstance(mesh, Mesh) else None
        self._model = devices.cost_model(mesh.abstract_mesh, real)
        self._limit = limit or AIM * self._model.limit
        with calls.entering(mesh):
            self._start = _typed(call, [NamedSharding(mesh, jax.P())] * len(call.arrays))
            jitted = jax.jit(call.on_arrays())
            self._solve(private.discharged(jitted.trace(*self._start).lojax.jaxpr))
        self.trials: dict[Shardings, _Trial] = {}
        usual = self._schedule_at(1)
        self._hoped = Forecast(usual).totals.time.total, usual.memory.peak

    @property
    def figures(self) -> tuple[float, int]:
        """The seconds and peak bytes that a report gives the best trial, or else the solver's."""
        if self.trials:
            return self.best.seconds, self.best.program.memory.peak
        return self._hoped

    @property
    def rank(self) -> tuple[float, float]:
        return self.best.rank if self.trials else (0, self._hoped[0])

    def fit(self) -> None:
        """Tries one price after another, from the usual up, until the program fits."""
        for factor in (1, *DEARER):
            if not self._at(factor)[0].excess:
                break

    @property
    def best(self) -> _Trial:
        return min(self.trials.values(), key=lambda trial: trial.rank)

    def refined(self) -> _Trial:
        """Returns the best trial, after those at the other prices that may help.

        The solver shards a result as it likes, but in a trial that follows from the arguments.
        Where the trial is slower for it, dearer memory leads to arguments that are sharded too.
        """
        usual, hoped = self._at(1)
        for factor in () if usual.excess else CHEAPER:
            if self._schedule_at(factor).memory.peak <= self._limit:
                if not self._at(factor)[0].excess:
                    break
        for factor in DEARER:
            if self.best.program.schedule.seconds > (1 + search.MARGIN) * hoped:
                self._at(factor)
        return self.best

    @garbage.collection_paused()
    def _solve(self, jaxpr: ClosedJaxpr) -> None:
        """Solves the program with its arrays free, but for those that are on a mesh."""
        body = private.opened(jaxpr)
        self._results: list[Aval] = [atom.aval for atom in body.outvars]
        self._pairs = free_shardings.paired(
            {i: (self._start[i].shape, self._start[i].dtype) for i in self._donated},
            [(result.shape, result.dtype) for result in self._results],
        )
        for index, result in self._pairs.items():
            self._results[result] = body.invars[index].aval

        options = OptionsCache(self.mesh.abstract_mesh, is_final=False)
        trade_offs: dict[Schedule, Callable[[float], Schedule]] = {}

        def solve(form: ClosedJaxpr, _: Solution | None = None) -> Solution:
            reading, at_price = self._trade_off(form, options)
            trade_offs[at_price(1)] = at_price
            return Solution(reading, at_price(1))

        form = driver.simplified(Form(normal_form.normalised(jaxpr, options)), options)
        start = Candidate(form, solve(form.jaxpr))
        # Tiles and recomputation depend on the arguments' shardings, so the trials choose those.
        best = driver.improved(start, [*table.REWRITES, *table.LAST], options, solve, None)
        self._schedule_at = trade_offs[best.solution.schedule]

    def _trade_off(
        self, jaxpr: ClosedJaxpr, options: OptionsCache
    ) -> tuple[Reading, Callable[[float], Schedule]]:
        """Reads one form of the program, and gives its schedule at each price on memory."""
        is_donated = [index in self._donated for index in range(len(self._start))]
        reading = reader.read(jaxpr, options, self._results, is_donated)
        # The arguments are the first values of every form.
        self._free = {
            index: value
            for index, value in enumerate(reading.top.inputs)
            if not calls.mesh_of(self._call.arrays[index])
            and free_shardings.may_be_freed(reading, value)
        }
        others = sorted(set(range(len(self._results))) - set(self._pairs.values()))
        graph = free_shardings.freed(reading, self._free, self._pairs, others)
        # A batch is no state, and a host loads only its part of it.
        order = sorted(self._free, key=lambda index: index in self._donated)
        free = [graph.values[self._free[index]].producer for index in order]
        return reading, alternatives.trade_off(graph, self._model, free)

    @garbage.collection_paused()
    def _at(self, factor: float) -> tuple[_Trial, float]:
        """The trial at a factor on the price of memory, and the seconds that the solver expects."""
        schedule = self._schedule_at(factor)
        shardings = tuple(
            NamedSharding(self.mesh, to_partition_spec(schedule.sharding(self._free[index]).spec))
            if index in self._free
            else x.sharding
            for index, x in enumerate(self._start)
        )
        if shardings not in self.trials:
            self.trials[shardings] = self._tried(shardings)
        return self.trials[shardings], schedule.seconds

    def _tried(self, shardings: Shardings) -> _Trial:
        kept: list[NamedSharding | None] = [None] * len(self._results)
        for index, result in self._pairs.items():
            kept[result] = shardings[index]
        jitted = jax.jit(self._call.on_arrays(), out_shardings=kept, donate_argnums=self._donated)
        with calls.entering(self.mesh):
            traced = jitted.trace(*_typed(self._call, shardings))
            return _Trial(self.mesh, shardings, traced, explain.scheduled(traced), self._limit)


def _typed(call: calls.Call, shardings: Sequence[NamedSharding]) -> list[jax.ShapeDtypeStruct]:
    """The call's arrays as types with these shardings. A leaf on a mesh keeps its own."""
    return [
        jax.ShapeDtypeStruct(
            x.shape,
            jax.dtypes.canonicalize_dtype(x.dtype, allow_extended_dtype=True),
            sharding=x.sharding if calls.mesh_of(x) else sharding,
            weak_type=getattr(x, "weak_type", False),
        )
        for x, sharding in zip(call.arrays, shardings, strict=True)
    ]


def _meshes(mesh: Mesh | AbstractMesh | int) -> list[Mesh | AbstractMesh]:
    if isinstance(mesh, Mesh | AbstractMesh):
        if mesh.empty or mesh.explicit_axes != mesh.axis_names:
            raise ValueError(f"suggest needs a mesh whose axes are all Explicit, but got {mesh}.")
        return [mesh]
    if not isinstance(mesh, numbers.Integral) or isinstance(mesh, bool):
        raise TypeError(
            f"mesh must be a Mesh, an AbstractMesh or a number of devices, but is {mesh!r}."
        )
    if (count := int(mesh)) < 1:
        raise ValueError(f"mesh must be a number of devices above zero, but is {count}.")
    minors = [n for n in range(2, min(LARGEST_MINOR_AXIS, math.isqrt(count)) + 1) if count % n == 0]
    shapes = [(count,), *((count // n, n) for n in minors[-3:])]
    return [AbstractMesh(s, ("x", "y")[: len(s)], (AxisType.Explicit,) * len(s)) for s in shapes]


def _donated(argnums: int | Sequence[int], count: int) -> set[int]:
    found = list(argnums) if isinstance(argnums, Sequence) else [argnums]
    if not all(isinstance(index, int) and -count <= index < count for index in found):
        raise ValueError(
            f"donate_argnums must be positions among {count} arguments, but is {argnums!r}."
        )
    return {index % count for index in found}


def _check(call: calls.Call, mesh: Mesh | AbstractMesh | int, limit: object) -> None:
    if limit is not None:
        settings.valid_limit(limit)
    if not call.arrays:
        raise TypeError("suggest found no array or jax.ShapeDtypeStruct among the arguments.")
    for name, x in zip(call.names, call.arrays, strict=True):
        if (own := calls.mesh_of(x)) is None:
            continue
        if not isinstance(mesh, Mesh | AbstractMesh):
            raise ValueError(f"{name} is already sharded on {own}. Pass that as the mesh.")
        if (own.shape, own.axis_types) != (mesh.shape, mesh.axis_types):
            raise ValueError(f"{name} is sharded on {own}, but the mesh is {mesh}.")
    if all(map(calls.mesh_of, call.arrays)):
        warnings.warn(
            "Every array is already on the mesh and keeps its sharding, so suggest has nothing to "
            "choose. Pass jax.ShapeDtypeStruct(x.shape, x.dtype) for each that is to be free.",
            stacklevel=3,
        )
