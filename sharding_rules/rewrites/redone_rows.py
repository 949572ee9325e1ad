"""Has a backward loop make again, on each trip, some rows that its forward loop would save."""

from collections.abc import Hashable, Sequence
from typing import NamedTuple

from sharding_rules import private, staging
from sharding_rules.analyses.residuals import LoopPair
from sharding_rules.analyses.view import Atom
from sharding_rules.private import Value, core, util
from sharding_rules.rewrites import loops
from sharding_rules.rewrites.edit import Edit


class _Operand(NamedTuple):
    """What a loop is given: a constant, or an array of which each trip gets a row."""

    atom: Atom
    has_rows: bool


def build(pairs: Sequence[LoopPair], redone: Sequence[list[core.JaxprEqn]], edit: Edit) -> None:
    """`redone` has, for each pair, the ops of the forward body that the backward one runs too."""
    for pair, eqns in zip(pairs, redone, strict=True):
        if eqns:
            _Rewriter(edit, pair, eqns).rewrite()


class _Rewriter:
    """Replaces both loops of one pair."""

    def __init__(self, edit: Edit, pair: LoopPair, eqns: list[core.JaxprEqn]) -> None:
        self._edit = edit
        self._forward = pair.forward
        self._backward = pair.backward
        self._eqns = eqns
        self._jaxpr = pair.forward.params["jaxpr"]
        self._body = private.opened(self._jaxpr)
        made = {var for eqn in eqns for var in eqn.outvars}
        # By the backward loop's slot, the values that are made again.
        self._remade: dict[int, Atom] = {}
        for slot, index in pair.rows.items():
            result = self._body.outvars[index]
            if isinstance(result, core.Var) and result in made:
                self._remade[slot] = result
        # The values of the forward body from which they are made.
        read = (atom for eqn in eqns for atom in eqn.invars if isinstance(atom, core.Var))
        at_hand = made.union(self._body.constvars)
        self._sources = list(dict.fromkeys(var for var in read if var not in at_hand))

    def rewrite(self) -> None:
        operands = self._available()
        missing = [var for var in self._sources if var not in operands]
        for var, stack in zip(missing, self._replace_forward(missing), strict=True):
            operands[var] = _Operand(stack, True)
        self._replace_backward([operands[var] for var in self._sources])

    def _available(self) -> dict[core.Var, _Operand]:
        """The values of the forward body that its loop is given, or stacks anyway."""
        consts, carries = private.scan_counts(self._forward.params)
        found = {}
        rows = self._body.outvars[carries:]
        for atom, stack in zip(rows, self._forward.outvars[carries:], strict=True):
            if isinstance(atom, core.Var):
                found[atom] = _Operand(stack, True)
        for slot, var in enumerate(self._body.invars):
            if not consts <= slot < consts + carries:
                found[var] = _Operand(self._forward.invars[slot], slot >= consts)
        return found

    def _replace_forward(self, saved: list[core.Var]) -> list[Atom]:
        """Has the forward loop stack `saved` in place of what is made again. Returns the stacks."""
        forward = self._forward
        body = private.rebuilt(self._jaxpr, self._body.eqns, outvars=[*self._body.outvars, *saved])
        dropped = {self._edit.view.origin(self._backward.invars[slot]) for slot in self._remade}
        kept = [index for index, var in enumerate(forward.outvars) if var not in dropped]

        def loop(*operands: Value) -> list[Value]:
            fixed, init, xs = util.split_list(operands, private.scan_counts(forward.params))

            def step(carry: list[Value], rows: list[Value]) -> list[Value]:
                return loops.evaluated(body, [*fixed, *carry, *rows])

            old, new = util.split_list(loops.scan(forward, step, init, xs), [len(forward.outvars)])
            return [*(old[index] for index in kept), *new]

        results = self._edit.traced(forward, loop, forward.invars)
        for index, atom in zip(kept, results, strict=False):
            self._edit.define(forward.outvars[index], atom, forward)
        self._edit.drop(forward)
        return results[len(kept) :]

    def _replace_backward(self, sources: list[_Operand]) -> None:
        """Has the backward loop take `sources`, and redo the ops at the start of each trip."""
        backward = self._backward
        consts, carries = private.scan_counts(backward.params)
        redo = private.rebuilt(self._jaxpr, self._eqns, self._sources, [*self._remade.values()])
        own = {}
        for slot, atom in enumerate(backward.invars):
            if slot not in self._remade and not consts <= slot < consts + carries:
                own[slot] = _Operand(atom, slot >= consts)
        # Both passes read a layer's weights, and must share the gathered copy.
        distinct = {self._key(operand): operand for operand in (*sources, *own.values())}
        stepped = [key for key, operand in distinct.items() if operand.has_rows]

        def loop(*operands: Value) -> list[Value]:
            init, arrays = util.split_list(operands, [carries])
            given = dict(zip(distinct, arrays, strict=True))

            def step(carry: list[Value], rows: list[Value]) -> list[Value]:
                values = given | dict(zip(stepped, rows, strict=True))
                again = loops.evaluated(redo, [values[self._key(each)] for each in sources])
                by_slot = dict(zip(self._remade, again, strict=True))
                by_slot.update((slot, values[self._key(each)]) for slot, each in own.items())
                by_slot.update(enumerate(carry, consts))
                args = [by_slot[slot] for slot in range(len(backward.invars))]
                return loops.evaluated(backward.params["jaxpr"], args)

            return loops.scan(backward, step, init, [given[key] for key in stepped])

        init = backward.invars[consts : consts + carries]
        with staging.x64_for(staging.types_in(redo)):
            self._edit.replace(backward, loop, [*init, *(each.atom for each in distinct.values())])

    def _key(self, operand: _Operand) -> Hashable:
        return id(self._edit.view.origin(operand.atom)), operand.has_rows
