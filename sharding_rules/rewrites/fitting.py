"""Brings a program that needs too much memory within the limit, by one remedy after another."""

from collections.abc import Callable, Iterable, Iterator

import numpy as np

from sharding_rules.analyses.footprint import Footprint
from sharding_rules.analyses.view import View
from sharding_rules.cost.forecast import Forecast
from sharding_rules.cost.model import AIM
from sharding_rules.cost.schedule import Schedule
from sharding_rules.frontend.options_cache import OptionsCache
from sharding_rules.frontend.structure import Solution
from sharding_rules.rewrites import driver, sweep, table
from sharding_rules.rewrites.driver import Candidate, Form
from sharding_rules.rewrites.rewrite import Dose, Remedy, Rewrite
from sharding_rules.solve import fitted_forms

MOST_STEPS = 7
"""How many remedies a program may get."""

MOST_DOSES = 3
"""How often one remedy is tried, each time corrected by what the last trial missed."""

WEAKEST = 0.25
"""A remedy is tried if it promises this part of what the strongest does."""

NEAR_MISS = 2
"""Up to this multiple of the aim, the solver is asked to give up time for the rest."""

LEAST_LEAD = 0.03
"""By what part of the time a form that does not fit must lead one that does, to be pursued."""

LEAST_GAIN = 0.02
"""The part of the peak that a remedy must free to count."""

Solve = Callable[[Form], Candidate]
"""It solves a form, whether or not that then fits."""


def is_needed(solution: Solution) -> bool:
    """Whether a program does not fit at its best speed, and its arguments leave any room."""
    schedule = solution.schedule
    if schedule.fits and not schedule.is_squeezed:
        return False
    arguments = schedule.memory.timeline[0]
    return bool(arguments < schedule.model.limit)


def fitted(present: Candidate, start: Candidate, options: OptionsCache, solve: Solve) -> Candidate:
    """Returns the fastest form found within `AIM` of the limit, or else the leanest.

    Args:
        present: The program and its solution so far, which stays if nothing is better.
        start: The form that the first remedy is for, as `solve` gives it.
        options: Those of its ops.
        solve: Solves a form of it.
    """
    aim = AIM * start.solution.schedule.model.limit
    search = _Search(options, solve, aim)
    best = search.best([present, start])
    unfinished = [start]
    for _ in range(MOST_STEPS):
        had_enough = not search.excess(best)
        trials = [trial for each in unfinished for trial in search.next_forms(each)]
        best = search.best([best, *trials])
        for strongest in search.near_misses() if search.excess(best) else ():
            squeezed = _with_schedule(strongest, lambda each: fitted_forms.squeezed(each, aim))
            # Unless it then fits, a schedule that gives up time for memory serves nothing.
            best = search.best([best, squeezed]) if squeezed.solution.schedule.fits else best
        if had_enough:  # one more step may find a faster form, and a second seldom does
            break
        # Another remedy only adds time, so a form must be well ahead to be worth one.
        seconds = np.inf if search.excess(best) else (1 - LEAST_LEAD) * _seconds(best)
        hopeful = (each for each in trials if search.excess(each) and _seconds(each) < seconds)
        unfinished = search.best_of_each_kind(hopeful)
    return best if best is present else _with_schedule(best, fitted_forms.with_less_traffic)


class _Search:
    def __init__(self, options: OptionsCache, solve: Solve, aim: float) -> None:
        self._options = options
        self._solve = solve
        self._aim = aim
        self._strongest: list[Candidate] = []

    def near_misses(self) -> list[Candidate]:
        """Returns, once, the leanest last dose of a remedy, if dearer memory could make it fit."""
        found = [each for each in self._strongest if _peak(each) < NEAR_MISS * self._aim]
        self._strongest = []
        return sorted(found, key=_peak)[:1]

    def excess(self, candidate: Candidate) -> float:
        return max(_peak(candidate) - self._aim, 0)

    def best(self, candidates: list[Candidate]) -> Candidate:
        """Returns the fastest of those within the aim, or else of about the leanest."""
        least = min(map(_peak, candidates))
        enough = self._aim if least <= self._aim else (1 + LEAST_GAIN) * least
        if least <= (limit := self._aim / AIM):
            enough = min(enough, limit)
        lean = (each for each in candidates if _peak(each) <= enough)
        return min(lean, key=_seconds)

    def best_of_each_kind(self, candidates: Iterable[Candidate]) -> list[Candidate]:
        """Returns the best after each remedy, the leanest first."""
        kinds: dict[str, list[Candidate]] = {}
        for each in candidates:
            kinds.setdefault(each.form.notes[-1].rewrite, []).append(each)
        return sorted(map(self.best, kinds.values()), key=_peak)

    def next_forms(self, present: Candidate) -> Iterator[Candidate]:
        """Gives the program after each remedy that helps it."""
        if not self.excess(present):
            return
        footprint = Footprint(View(present.form.jaxpr, self._options), present.solution)
        wanted = self.excess(present)
        offers = [each for remedies in table.REMEDIES for each in remedies(footprint, wanted)]
        doses = [remedy(wanted) for remedy in offers]
        free = [dose for dose in doses if dose.is_free and dose.freed > LEAST_GAIN * self._aim]
        for dose in free:
            trial = self._trial(present, dose)
            if trial and _peak(trial) < _peak(present):
                yield trial
                return
        promises = [0 if dose.is_free else min(dose.freed, wanted) for dose in doses]
        least = WEAKEST * max(promises, default=0)
        for promise, remedy in sorted(zip(promises, offers, strict=True), key=lambda p: -p[0]):
            trials = list(self._trials(present, remedy)) if promise and promise >= least else []
            if trials:
                self._strongest.append(trials[-1])
                yield self.best(trials)
            # Once a remedy is enough, those that would need a second one are not worth a solve.
            if not all(map(self.excess, trials)):
                least = wanted - (1 - AIM) * self._aim

    def _trials(self, present: Candidate, remedy: Remedy) -> Iterator[Candidate]:
        wanted = self.excess(present)
        tried = set()
        for _ in range(MOST_DOSES):
            dose = remedy(wanted)
            if dose.freed in tried or dose.freed < LEAST_GAIN * self.excess(present):
                return
            tried.add(dose.freed)
            trial = self._trial(present, dose)
            if trial is None:
                return
            if self._helps(trial.solution.schedule, present.solution.schedule):
                yield trial
            wanted = dose.freed + _peak(trial) - (1 - LEAST_GAIN) * self._aim

    def _trial(self, present: Candidate, dose: Dose) -> Candidate | None:
        """The program after one dose, solved; None if that has no site."""
        view = View(present.form.jaxpr, self._options)
        notes: list[sweep.Note] = []
        for primitive, name in dose.sites:
            rewrite = Rewrite(dose.name, [primitive], dose.match)
            applied = driver.attempted(rewrite, view, {name})
            if isinstance(applied, str):
                return None
            view = view.of(applied[0])
            notes += applied[1]
        if not notes:
            return None
        form = driver.simplified(Form(view.jaxpr, present.form.notes), self._options)
        solution = self._solve(form).solution
        before = present.solution.schedule
        after = solution.schedule
        notes[0] = notes[0]._replace(schedules=(before, after))
        return Candidate(form._replace(notes=(*form.notes, *notes)), solution)

    def _helps(self, new: Schedule, old: Schedule) -> bool:
        if new.memory.peak <= max((1 - LEAST_GAIN) * old.memory.peak, self._aim):
            return True
        # It may have removed one of several peaks that are as high.
        areas = [np.maximum(each.memory.timeline - self._aim, 0).sum() for each in (new, old)]
        return new.memory.peak <= (1 + LEAST_GAIN) * old.memory.peak and areas[0] < 0.9 * areas[1]


def _peak(candidate: Candidate) -> float:
    return candidate.solution.schedule.memory.peak


def _seconds(candidate: Candidate) -> float:
    """The time that its report would give."""
    return Forecast(candidate.solution.schedule).totals.time.total


def _with_schedule(candidate: Candidate, change: Callable[[Schedule], Schedule]) -> Candidate:
    reading, schedule = candidate.solution
    return Candidate(candidate.form, Solution(reading, change(schedule)))
