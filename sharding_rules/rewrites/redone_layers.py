"""Runs some ops of each unrolled layer again, just before the backward ops that read their values.

Each layer's part of the backward pass becomes a remat, as under `jax.checkpoint`. Its barrier keeps
XLA from merging the copies with the first ops, or running them early, and from keeping a weight
gathered in between.
"""

from collections.abc import Sequence

from sharding_rules import private
from sharding_rules.analyses.residuals import Segment
from sharding_rules.analyses.view import Atom, View
from sharding_rules.private import core, source_info_util
from sharding_rules.rewrites.edit import Edit

_SCOPE = source_info_util.NameStack().extend("rematted_computation")
"""What JAX names such ops, and reports know them by."""


def build(
    peak: core.JaxprEqn,
    segments: Sequence[Segment],
    redone: Sequence[list[core.JaxprEqn]],
    edit: Edit,
) -> None:
    """`redone` has the ops of each segment that run again, after the op `peak`."""
    view = edit.view
    reads: list[tuple[list[int], list[core.JaxprEqn], set[core.Var]]] = []
    for segment, eqns in zip(segments, redone, strict=True):
        remade = {var for eqn in eqns for var in eqn.outvars}.intersection(segment.needed)
        places = [
            view.position(eqn) for var in remade for eqn, _ in view.direct_readers(var) if eqn
        ]
        if late := sorted(place for place in places if place >= view.position(peak)):
            reads.append((late, eqns, remade))
    reads.sort(key=lambda entry: entry[0][0])
    calls: dict[int, list[core.JaxprEqn]] = {}  # by the place of its first op, what a remat redoes
    copies: dict[core.Var, core.Var] = {}
    for late, eqns, remade in reads:
        copied, renamed = _copied(eqns, {})
        calls.setdefault(late[0], []).extend(map(_as_recomputed, copied))
        copies |= {var: renamed[var] for var in remade}
    end = max((late[-1] + 1 for late, _, _ in reads), default=0)
    _Backward(edit, copies, view.position(peak)).rewrite(calls, end)


class _Backward:
    """The ops from the peak on, which read the copies of some values."""

    def __init__(self, edit: Edit, copies: dict[core.Var, core.Var], start: int) -> None:
        self._edit = edit
        self._view: View = edit.view
        self._copies = copies
        self._last_reads: dict[core.Var, int] = {}
        for place, eqn in enumerate([*self._view.body.eqns[start:], None], start):
            atoms = self._operands(eqn) if eqn else self._view.body.outvars
            self._last_reads.update((x, place) for x in atoms if isinstance(x, core.Var))

    def rewrite(self, calls: dict[int, list[core.JaxprEqn]], end: int) -> None:
        eqns = self._view.body.eqns
        for start, stop in zip(calls, [*calls, end][1:], strict=False):
            # An op with an effect or a ref stays outside, and so do those after it.
            places = range(start, stop)
            middle = next((p for p in places if not self._may_enter(eqns[p])), stop)
            inside = [eqn.replace(self._operands(eqn)) for eqn in eqns[start:middle]]
            self._edit.insert(eqns[start], self._remat([*calls[start], *inside], middle))
            for eqn in eqns[start:middle]:
                self._edit.drop(eqn)
            for eqn in eqns[middle:stop]:
                self._edit.rebind(eqn, self._operands(eqn))

    def _operands(self, eqn: core.JaxprEqn) -> list[Atom]:
        return _renamed(eqn.invars, self._copies)

    def _may_enter(self, eqn: core.JaxprEqn) -> bool:
        is_empty = all(0 in getattr(var.aval, "shape", ()) for var in eqn.outvars)
        return not eqn.effects and (is_empty or self._view.may_rewrite(eqn))

    def _remat(self, eqns: list[core.JaxprEqn], end: int) -> core.JaxprEqn:
        """One op that runs `eqns`, and gives what is read from the place `end` on."""
        made = dict.fromkeys(var for eqn in eqns for var in eqn.outvars)
        read = (atom for eqn in eqns for atom in eqn.invars if isinstance(atom, core.Var))
        operands = list(dict.fromkeys(var for var in read if var not in made))
        results = [var for var in made if self._last_reads.get(var, -1) >= end]
        copied, renamed = _copied(eqns, {var: core.Var(var.aval) for var in operands})
        ends = _renamed(operands, renamed), _renamed(results, renamed)
        return private.remat_of(copied, *ends, operands, results, eqns[-1])


def _copied(
    eqns: Sequence[core.JaxprEqn], renamed: dict[core.Var, core.Var]
) -> tuple[list[core.JaxprEqn], dict[core.Var, core.Var]]:
    """Copies of some ops, with new results; and `renamed`, to which those have been added."""
    copies = []
    for eqn in eqns:
        operands = _renamed(eqn.invars, renamed)
        renamed.update((var, core.Var(var.aval)) for var in eqn.outvars)
        copies.append(eqn.replace(operands, _renamed(eqn.outvars, renamed)))
    return copies, renamed


def _renamed(atoms: Sequence[Atom], renamed: dict[core.Var, core.Var]) -> list[Atom]:
    return [renamed.get(atom, atom) if isinstance(atom, core.Var) else atom for atom in atoms]


def _as_recomputed(eqn: core.JaxprEqn) -> core.JaxprEqn:
    source = eqn.source_info
    return eqn.replace(source_info=source.replace(name_stack=_SCOPE + source.name_stack))
