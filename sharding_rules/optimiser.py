"""Finds the form and the schedule of one jaxpr, apart from the bodies that it leaves closed."""

import collections
import dataclasses
import functools
import warnings
from collections.abc import Callable, Hashable, Iterator

import jax

from sharding_rules.cost.model import CostModel
from sharding_rules.cost.schedule import Schedule
from sharding_rules.errors import ScheduleError, ScheduleWarning
from sharding_rules.frontend.options_cache import OptionsCache
from sharding_rules.frontend.structure import Reading, Solution
from sharding_rules.ir.mesh import Cuts
from sharding_rules.ir.strategy import Strategy
from sharding_rules.private import ClosedJaxpr
from sharding_rules.rewrites import driver, fitting, loops_apart, table
from sharding_rules.rewrites.driver import Candidate, Form
from sharding_rules.rewrites.rewrite import Rewrite, When
from sharding_rules.solve import fitted_forms, search

MOST_OPS = 500_000
"""A larger graph is not scheduled."""


class Optimiser:
    """Rewrites and schedules one program.

    Args:
        jaxpr: The program, in normal form.
        read: Gives the graph of any form of it.
        options: Those of its ops.
        model: The cost model.

    Attributes:
        typed: The program with each op between the shardings in its types.
    """

    def __init__(
        self,
        jaxpr: ClosedJaxpr,
        read: Callable[[ClosedJaxpr], Reading],
        options: OptionsCache,
        model: CostModel,
    ) -> None:
        self._read = read
        self._options = options
        self._model = model
        self._is_frugal = not options.may_move
        form = Form(jaxpr)
        if options.may_move:
            form = driver.simplified(form, options, [When.ALWAYS])
        reading = read(form.jaxpr)
        self.typed = Candidate(form, Solution(reading, search.typed(reading.graph, model)))

    def best(self) -> Candidate:
        """Returns the best form and schedule that are found; the typed ones if anything fails."""
        count = len(self.typed.solution.reading.graph.ops)
        if count > MOST_OPS:
            _warn_unscheduled(f"it has {count} ops, and the most is {MOST_OPS}")
            return self.typed
        try:
            best = self._searched()
            return loops_apart.taken(best) if self._options.may_move else best
        except ScheduleWarning:
            raise
        except Exception as error:  # the typed schedule is right whatever went wrong here
            report_failure("the solver", error)
            return self.typed

    def _searched(self) -> Candidate:
        typed = self.typed
        form = typed.form
        if self._options.may_move:
            form = driver.simplified(form, self._options, [When.SOLVING])
        is_same = form.jaxpr is typed.form.jaxpr
        first = self._first_solution(typed.solution.reading if is_same else self._read(form.jaxpr))
        best = Candidate(form, first)
        if self._options.may_move:
            best = self._improved(self._within_limit(best), table.LAST)
        if best.solution is not first:
            return best
        # The estimates are rough, and the types are what the user can read.
        if search.is_clearly_better(first.schedule, typed.solution.schedule, self._is_frugal):
            return best
        passed_over = [note for note in best.form.notes if not note.is_taken]
        form = typed.form._replace(notes=(*typed.form.notes, *passed_over))
        return Candidate(form, typed.solution)

    def _improved(self, start: Candidate, rewrites: list[Rewrite]) -> Candidate:
        typed = self.typed.solution
        return driver.improved(start, rewrites, self._options, self._solved_again, typed)

    def _within_limit(self, start: Candidate) -> Candidate:
        """Takes the rewrites that pay, and the remedies that the program needs to fit."""
        best = self._improved(start, table.REWRITES)
        if not fitting.is_needed(best.solution):
            return best
        solve = functools.partial(self._solved_for_fitting, best.solution.schedule.graph.grid.cuts)
        forms = [solve(best.form)]
        if best.solution is not start.solution:
            # Rewrites that do little for the peak may hold more than a fitted form has room for.
            plain = solve(start.form)
            peaks = [each.solution.schedule.memory.peak for each in (forms[0], plain)]
            forms.insert(peaks[0] < (1 - search.MARGIN) * peaks[1], plain)
        rewritten = best.form
        for first in forms:
            fitted = fitting.fitted(best, first, self._options, solve)
            if fitted is not best:
                best = fitted if first.form is rewritten else self._improved(fitted, table.REWRITES)
            if best.solution.schedule.fits:
                break
        return best

    def _solved_for_fitting(self, cuts: Cuts, form: Form) -> Candidate:
        reading = self._read(form.jaxpr)
        schedule = fitted_forms.solved(reading.graph, self._model, cuts)
        return Candidate(form, _solution(reading, schedule))

    def _first_solution(self, reading: Reading) -> Solution:
        """The solver's schedule for `reading`, or the typed one if there is nothing to solve."""
        baseline = self.typed.solution
        ops = self.typed.solution.reading.graph.ops
        own = (ops[number].options for number, _ in self.typed.solution.reading.equations())
        free = [options for options in own if options.is_free]
        if not free:
            return baseline
        # A lone op has the strategy that typing chose for it. Only another variant can improve it,
        # or sub-axes, which no type has.
        is_alone = _is_alone(len(free), self.typed.solution.schedule)
        if is_alone and not (len(free[0].variants) > 1 and free[0].typed.transfers):
            return baseline
        found = search.best(reading.graph, baseline.schedule, self._is_frugal)
        if found is baseline.schedule or (is_alone and _could_be_typed(found)):
            return baseline
        return _solution(reading, found)

    def _solved_again(self, jaxpr: ClosedJaxpr, present: Solution) -> Solution:
        """Solves a new form, from the strategies that its unchanged ops have so far."""
        reading = self._read(jaxpr)
        known = dict(zip(_op_names(present.reading), present.schedule.chosen, strict=True))
        start: list[Strategy | None] = list(map(known.get, _op_names(reading)))
        found = search.best(reading.graph, present.schedule, self._is_frugal, start)
        if found is present.schedule:  # the solver has nothing to choose in the new form
            found = search.typed(reading.graph, self._model)
        return _solution(reading, found)


def _solution(reading: Reading, schedule: Schedule) -> Solution:
    """The schedule's graph may have some axes as sub-axes."""
    return Solution(dataclasses.replace(reading, graph=schedule.graph), schedule)


def _op_names(reading: Reading) -> Iterator[Hashable]:
    """For each op, a name that it has in every form of the program that leaves it alone."""
    counts: collections.Counter[Hashable] = collections.Counter()
    for origin in reading.origins:
        first_result = origin.eqn.outvars[0] if origin.eqn and origin.eqn.outvars else None
        counts[first_result] += 1  # a loop has several boundary ops
        yield first_result, counts[first_result]


def _is_alone(free_ops: int, typed: Schedule) -> bool:
    return free_ops == 1 and not typed.reshards


def _could_be_typed(schedule: Schedule) -> bool:
    if schedule.graph.grid.cuts:
        return False
    pairs = zip(schedule.graph.ops, schedule.chosen, strict=True)
    return not any(strategy.variant in op.options.variants[1:] for op, strategy in pairs)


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
