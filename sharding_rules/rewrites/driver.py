"""Chooses the rewrites of a program, site by site. Lowering, `explain` and `suggest` all use it."""

import collections
import warnings
from collections.abc import Callable, Container, Hashable, Sequence
from typing import NamedTuple

from sharding_rules import keys, private
from sharding_rules.analyses.view import View
from sharding_rules.cost.model import AIM
from sharding_rules.cost.schedule import Schedule
from sharding_rules.errors import ScheduleWarning
from sharding_rules.frontend.options_cache import OptionsCache
from sharding_rules.frontend.structure import Solution
from sharding_rules.private import ClosedJaxpr, core
from sharding_rules.rewrites import sweep, table
from sharding_rules.rewrites.rewrite import Obstacle, Rewrite, When
from sharding_rules.rewrites.sweep import Found, Note
from sharding_rules.solve import search

LEAST_GAIN = 1e-3
"""The part of a program's cost that a rewrite must save. It is small, so that what is done with one
part of a program does not depend on the size of the rest."""

MOST_GROUPS = 8
"""How many groups of sites one rewrite is tried at. The smallest are tried as one."""

Solve = Callable[[ClosedJaxpr, Solution], Solution]
"""From a new form of a program and the solution so far to a solution for that form."""

Group = list[Found]
"""Sites that are taken or left together, as those of repeated layers are."""


class Form(NamedTuple):
    """A program in normal form, with what became of each rewrite that matched it."""

    jaxpr: ClosedJaxpr
    notes: tuple[Note, ...] = ()


class Candidate(NamedTuple):
    """A form of a program, and a solution for it."""

    form: Form
    solution: Solution


def simplified(
    form: Form, options: OptionsCache, kinds: Container[When] = (When.ALWAYS, When.SOLVING)
) -> Form:
    """Returns a program with some of the rewrites that need no trial, at all their sites."""
    view = View(form.jaxpr, options)
    notes = list(form.notes)
    for rewrite in table.REWRITES:
        if rewrite.when in kinds:
            jaxpr, taken = sweep.apply(rewrite, view)
            notes += taken
            view = view.of(jaxpr) if taken else view
    return Form(view.jaxpr, tuple(notes))


def improved(
    start: Candidate,
    rewrites: Sequence[Rewrite],
    options: OptionsCache,
    solve: Solve,
    typed: Solution | None,
) -> Candidate:
    """Tries the rewrites that need a trial at each site, and keeps those that lower the cost.

    Args:
        start: The program and its solution so far.
        rewrites: Those to try, in order.
        options: Those of its ops.
        solve: Solves a new form of it.
        typed: Its typed solution, if it has one. That shows what the solver has had to avoid.
    """
    best = start
    view = View(best.form.jaxpr, options, tuple(filter(None, (typed, best.solution))))
    for rewrite in rewrites:
        if rewrite.when is not When.CHEAPER:
            continue
        best = _Trials(rewrite, view, best, solve).chosen()
        if best.form.jaxpr is not view.jaxpr:
            view = View(best.form.jaxpr, options, tuple(filter(None, (typed, best.solution))))
    return best


def is_cheaper(new: Schedule, old: Schedule) -> bool:
    """Whether a rewritten program's schedule is worth taking."""
    if new.fits != old.fits:
        return new.fits
    is_risky = new.memory.peak > max(AIM * new.model.limit, old.memory.peak)
    if is_risky and not (new.fits and search.saves_much(new, old)):
        return False
    return search.relative_cost(new, old) < 1 - LEAST_GAIN


def attempted(
    rewrite: Rewrite, view: View, names: Container[core.Var]
) -> tuple[ClosedJaxpr, list[Note]] | str:
    """As `sweep.apply`. If JAX cannot trace the new form, returns that as a reason."""
    try:
        return sweep.apply(rewrite, view, names)
    except private.REFUSALS as error:
        # It is no fault that an op has no rule for `vmap`, but any other error is ours.
        if not isinstance(error, NotImplementedError):
            message = f"sharding_rules left out the rewrite {rewrite.name!r}"
            warnings.warn(f"{message}, which failed with {error!r}.", ScheduleWarning, 2)
        return f"JAX raised {type(error).__name__} for the new form"


class _Trials:
    """One rewrite on one program. Each trial applies it to that program, at some of its sites."""

    def __init__(self, rewrite: Rewrite, view: View, start: Candidate, solve: Solve) -> None:
        self._rewrite = rewrite
        self._view = view
        self._start = start
        self._solve = solve
        self._drawbacks: dict[core.Var, str] = {}

    def chosen(self) -> Candidate:
        """Returns the best form that is found, with a note for every site that it leaves."""
        found = list(sweep.find(self._rewrite, self._view))
        sites = [each for each in found if not isinstance(each.match, Obstacle)]
        best = self._start
        taken: list[Group] = []
        left: list[Group] = []
        for group in _groups(sites):
            trial = self._trial([*taken, group], best)
            if trial and self._is_cheaper(trial, best):
                best = trial
                taken.append(group)
            else:
                left.append(group)
        # Some sites pay only together, as a forward loop and its backward one do.
        if len(left) > 1:
            trial, groups = self._best_part(taken, left, best)
            if trial and self._is_cheaper(trial, best):
                best = trial
                taken += groups
        names = {site.name for group in taken for site in group}
        notes = [self._passed_over(each) for each in found if each.name not in names]
        return Candidate(best.form._replace(notes=(*best.form.notes, *notes)), best.solution)

    def _best_part(
        self, taken: list[Group], groups: list[Group], present: Candidate
    ) -> tuple[Candidate | None, list[Group]]:
        """Takes all of `groups`, and then drops each that costs more than it saves."""
        best = self._trial([*taken, *groups], present)
        for group in list(groups):
            if len(groups) == 2:  # each has been tried alone
                break
            rest = [other for other in groups if other is not group]
            trial = self._trial([*taken, *rest], present)
            if trial and not (best and self._is_cheaper(best, trial)):
                best = trial
                groups = rest
        return best, groups

    def _trial(self, groups: Sequence[Group], present: Candidate) -> Candidate | None:
        """The program with the rewrite at these sites, solved; None if JAX cannot trace that."""
        names = {site.name for group in groups for site in group}
        applied = attempted(self._rewrite, self._view, names)
        if isinstance(applied, str):
            self._drawbacks = dict.fromkeys(names, applied) | self._drawbacks
            return None
        jaxpr, notes = applied
        for note in notes:
            self._drawbacks[note.equations[0].outvars[0]] = note.reason or ""
        form = simplified(Form(jaxpr, (*self._start.form.notes, *notes)), self._view.options)
        return Candidate(form, self._solve(form.jaxpr, present.solution))

    def _is_cheaper(self, new: Candidate, old: Candidate) -> bool:
        return is_cheaper(new.solution.schedule, old.solution.schedule)

    def _passed_over(self, found: Found) -> Note:
        if isinstance(found.match, Obstacle):
            reason = found.match.reason
        else:
            reason = self._drawbacks.get(found.name) or "it would cost no less"
        return Note(self._rewrite.name, (found.eqn, *found.view.regions), False, reason)


def _groups(sites: Sequence[Found]) -> list[Group]:
    """Ties the sites that are alike. The groups on the largest arrays come first."""
    alike: dict[Hashable, Group] = collections.defaultdict(list)
    for site in sites:
        alike[_signature(site)].append(site)
    groups = sorted(alike.values(), key=_size, reverse=True)
    if len(groups) <= MOST_GROUPS:
        return groups
    rest = [site for group in groups[MOST_GROUPS - 1 :] for site in group]
    return [*groups[: MOST_GROUPS - 1], rest]


def _signature(site: Found) -> Hashable:
    """An op with its types, and the primitives in its bodies and of its readers.

    It has no source line, since those depend on what each process happened to trace first.
    """
    eqn = site.eqn
    types = tuple(atom.aval for atom in (*eqn.invars, *eqn.outvars))
    bodies = site.view.bodies(eqn)
    inside = tuple(op.primitive for body in bodies for op in private.opened(body).eqns)
    readers = (reader.eqn for var in eqn.outvars for reader in site.view.readers(var))
    after = tuple(reader.primitive if reader else None for reader in readers)
    return eqn.primitive, types, None if bodies else keys.Params(eqn.params), inside, after


def _size(group: Group) -> int:
    atoms = (atom for site in group for atom in (*site.eqn.invars, *site.eqn.outvars))
    return sum(atom.aval.size for atom in atoms)  # type: ignore[attr-defined]
