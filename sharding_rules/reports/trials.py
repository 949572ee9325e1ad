"""Tries shardings of a function's arguments on one mesh, and picks among such trials."""

from collections.abc import Callable, Iterable, Sequence
from typing import NamedTuple

import jax
from jax.sharding import AbstractMesh, Mesh, NamedSharding

from sharding_rules import garbage, private
from sharding_rules.avals import to_partition_spec
from sharding_rules.cost import devices
from sharding_rules.cost.forecast import Forecast
from sharding_rules.cost.model import AIM
from sharding_rules.cost.schedule import Schedule
from sharding_rules.frontend import free_shardings, normal_form, reader
from sharding_rules.frontend.options_cache import OptionsCache
from sharding_rules.frontend.structure import Reading, Solution
from sharding_rules.pipeline import Program
from sharding_rules.private import Aval, ClosedJaxpr
from sharding_rules.reports import calls, explain
from sharding_rules.rewrites import driver, table
from sharding_rules.rewrites.driver import Candidate, Form
from sharding_rules.solve import alternatives, search

CHEAPER = (1 / 64, 1 / 4)
DEARER = (4, 16, 256)
"""Factors on the price of memory: those that may give a faster plan, and a leaner one."""

AS_FAST = 1.02
"""Plans whose times are within this factor count as equally fast, so the leaner one wins."""

LEANER = 0.99
"""The most that a plan's peak may be of another's, to be worth a trial or a change for that."""

Shardings = tuple[NamedSharding, ...]


class Figures(NamedTuple):
    """The time that a report gives a plan, and its peak."""

    seconds: float
    peak: int

    def is_leaner_than(self, other: "Figures") -> bool:
        """Whether it is about as fast, and needs less memory."""
        return self.seconds <= AS_FAST * other.seconds and self.peak < LEANER * other.peak


class Trial(NamedTuple):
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
    def figures(self) -> Figures:
        return Figures(self.program.forecast.totals.time.total, self.program.memory.peak)

    @property
    def rank(self) -> tuple[float, float]:
        return self.excess, self.figures.seconds


def best_of(trials: Iterable[Trial]) -> Trial:
    """Returns the leanest of those that fit and are about as fast as any; or else the leanest."""
    ranked = sorted(trials, key=lambda trial: trial.rank)
    fastest = ranked[0]
    leaner = (each for each in ranked if each.figures.is_leaner_than(fastest.figures))
    return min(leaner, key=lambda trial: trial.figures.peak, default=fastest)


class MeshTrials:
    """Tries the solver's shardings of a call's arrays on one mesh, at several prices on memory.

    Each is judged by the schedule that the program will get when it is lowered with them.

    Attributes:
        trials: Those so far.
        usual: The solver's schedule at the usual price.
    """

    def __init__(
        self,
        mesh: Mesh | AbstractMesh,
        call: calls.Call,
        donated: list[int],
        limit: float | None,
        coarser: Schedule | None = None,
    ) -> None:
        """`coarser` is the solver's schedule on a mesh that this one cuts further, if any."""
        self._coarser = coarser
        self.mesh = mesh
        self._call = call
        self._donated = donated
        real = mesh if isinstance(mesh, Mesh) else None
        self._model = devices.cost_model(mesh.abstract_mesh, real)
        self._limit = limit or AIM * self._model.limit
        with calls.entering(mesh):
            self._start = typed(call, [NamedSharding(mesh, jax.P())] * len(call.arrays))
            jitted = jax.jit(call.on_arrays())
            self._solve(private.discharged(jitted.trace(*self._start).lojax.jaxpr))
        self.trials: dict[Shardings, Trial] = {}
        self.usual = self._schedule_at(1)
        self._hoped = _expected(self.usual)

    @property
    def figures(self) -> Figures:
        """Those of the best trial, or else what the solver expects."""
        return best_of(self.trials.values()).figures if self.trials else self._hoped

    @property
    def rank(self) -> tuple[float, float]:
        """That of the fastest trial, or else what the solver expects."""
        return self._fastest.rank if self.trials else (0, self._hoped.seconds)

    def fit(self) -> None:
        """Tries one price after another, from the usual up, until the program fits."""
        for factor in (1, *DEARER):
            if not self._at(factor).excess:
                break

    def refine(self) -> None:
        """Tries the other prices at which the solver expects a faster or a leaner plan."""
        usual = self._at(1)
        for factor in () if usual.excess else CHEAPER:
            expected = _expected(self._schedule_at(factor))
            if AS_FAST * expected.seconds >= usual.figures.seconds:
                break
            if expected.peak <= self._limit and not self._at(factor).excess:
                break
        # The solver shards a result as it likes, but in a trial that follows from the arguments.
        # Where the trial is slower for it, dearer memory leads to arguments that are sharded too.
        for factor in DEARER:
            if self._fastest.program.schedule.seconds > (1 + search.MARGIN) * self.usual.seconds:
                self._at(factor)
        if _expected(self._schedule_at(DEARER[0])).is_leaner_than(self._fastest.figures):
            self._at(DEARER[0])

    @property
    def _fastest(self) -> Trial:
        return min(self.trials.values(), key=lambda trial: trial.rank)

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
        return reading, alternatives.trade_off(graph, self._model, free, self._coarser)

    @garbage.collection_paused()
    def _at(self, factor: float) -> Trial:
        """The trial at a factor on the price of memory."""
        schedule = self._schedule_at(factor)
        shardings = tuple(
            NamedSharding(self.mesh, to_partition_spec(schedule.sharding(self._free[index]).spec))
            if index in self._free
            else x.sharding
            for index, x in enumerate(self._start)
        )
        if shardings not in self.trials:
            self.trials[shardings] = self._tried(shardings)
        return self.trials[shardings]

    def _tried(self, shardings: Shardings) -> Trial:
        kept: list[NamedSharding | None] = [None] * len(self._results)
        for index, result in self._pairs.items():
            kept[result] = shardings[index]
        jitted = jax.jit(self._call.on_arrays(), out_shardings=kept, donate_argnums=self._donated)
        with calls.entering(self.mesh):
            traced = jitted.trace(*typed(self._call, shardings))
            return Trial(self.mesh, shardings, traced, explain.scheduled(traced), self._limit)


def _expected(schedule: Schedule) -> Figures:
    return Figures(Forecast(schedule).totals.time.total, schedule.memory.peak)


def typed(call: calls.Call, shardings: Sequence[NamedSharding]) -> list[jax.ShapeDtypeStruct]:
    """Returns the call's arrays as types with these shardings. A leaf on a mesh keeps its own."""
    return [
        jax.ShapeDtypeStruct(
            x.shape,
            jax.dtypes.canonicalize_dtype(x.dtype, allow_extended_dtype=True),
            sharding=x.sharding if calls.mesh_of(x) else sharding,
            weak_type=getattr(x, "weak_type", False),
        )
        for x, sharding in zip(call.arrays, shardings, strict=True)
    ]
