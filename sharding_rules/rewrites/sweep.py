"""Walks a program to find the sites of a rewrite, and to apply it. No schedule is involved."""

from collections.abc import Container, Iterator
from typing import NamedTuple

from sharding_rules import private
from sharding_rules.analyses.view import View
from sharding_rules.cost.schedule import Schedule
from sharding_rules.private import ClosedJaxpr, core
from sharding_rules.rewrites.edit import Edit
from sharding_rules.rewrites.rewrite import Match, Obstacle, Rewrite, Site


class Found(NamedTuple):
    """An op that a rewrite matches."""

    view: View
    eqn: core.JaxprEqn
    match: Site | Obstacle

    @property
    def name(self) -> core.Var:
        """The op's first result, which stays the same object while other ops are rewritten."""
        return self.eqn.outvars[0]


class Note(NamedTuple):
    """What became of a rewrite at one op.

    Attributes:
        equations: The op, and those round it, innermost first.
        reason: If it was not taken, why not. If it was, its edit's `drawback`.
        summary: Its site's.
        schedules: For the first site of a remedy, the program's before and after it.
    """

    rewrite: str
    equations: tuple[core.JaxprEqn, ...]
    is_taken: bool
    reason: str | None = None
    summary: str = ""
    schedules: tuple[Schedule, Schedule] | None = None


def find(rewrite: Rewrite, program: View) -> Iterator[Found]:
    """Gives the ops that a rewrite matches, with those in a loop's body before the loop."""
    seen: set[int] = set()  # a shared body is searched once

    def within(view: View) -> Iterator[Found]:
        for eqn in view.inner_regions:
            for body in view.bodies(eqn):
                if id(body) not in seen:
                    seen.add(id(body))
                    yield from within(view.inner(eqn, body))
        for eqn in view.ops(rewrite.primitives):
            if match := _match(rewrite, view, eqn):
                yield Found(view, eqn, match)

    return within(program)


def apply(
    rewrite: Rewrite, program: View, names: Container[core.Var] | None = None
) -> tuple[ClosedJaxpr, list[Note]]:
    """Returns a program with a rewrite applied, and a note for each site.

    Args:
        rewrite: The rewrite.
        program: The view of the whole program.
        names: The `Found.name` of each site to take; None takes them all.
    """
    sweep = _Sweep(rewrite, names)
    return sweep.rewritten(program), sweep.notes


class _Sweep:
    def __init__(self, rewrite: Rewrite, names: Container[core.Var] | None) -> None:
        self.notes: list[Note] = []
        self._rewrite = rewrite
        self._names = names
        self._shared: dict[int, ClosedJaxpr] = {}  # the calls of one body must get one new body

    def rewritten(self, view: View) -> ClosedJaxpr:
        """Returns the new form of a body; the same object if it has no site."""
        if id(view.jaxpr) in self._shared:
            return self._shared[id(view.jaxpr)]
        edited = self._with_inner_bodies_rewritten(view)
        names = self._names
        while True:
            edited, names = self._with_own_sites(edited, names)
            if not names:
                break
        if view.is_shared:
            self._shared[id(view.jaxpr)] = edited.jaxpr
        return edited.jaxpr

    def _with_inner_bodies_rewritten(self, view: View) -> View:
        changed = {}
        for eqn in view.inner_regions:
            new = {id(body): self.rewritten(view.inner(eqn, body)) for body in view.bodies(eqn)}
            if any(id(body) != key for key, body in new.items()):
                changed[id(eqn)] = eqn.replace(params=private.with_bodies(eqn.params, new))
        if not changed:
            return view
        eqns = [changed.get(id(eqn), eqn) for eqn in view.body.eqns]
        return view.of(private.rebuilt(view.jaxpr, eqns))

    def _with_own_sites(
        self, view: View, names: Container[core.Var] | None
    ) -> tuple[View, set[core.Var]]:
        """Applies the sites that do not overlap. Returns also the others, to be matched again."""
        edit = Edit(view)
        before = len(self.notes)
        overlapping = set()
        for eqn in view.ops(self._rewrite.primitives):
            is_wanted = eqn.outvars and (names is None or eqn.outvars[0] in names)
            site = _match(self._rewrite, view, eqn) if is_wanted else None
            if not isinstance(site, Site):
                continue
            own = Edit(view)
            site.build(own)
            if edit.absorb(own):
                place = eqn, *view.regions
                self.notes.append(Note(self._rewrite.name, place, True, own.drawback, site.summary))
            else:
                overlapping.add(eqn.outvars[0])
        return (view.of(edit.applied()) if len(self.notes) > before else view), overlapping


def _match(rewrite: Rewrite, view: View, eqn: core.JaxprEqn) -> Match:
    if not eqn.outvars or not view.may_rewrite(eqn):
        return None
    return rewrite.match(view, eqn)
