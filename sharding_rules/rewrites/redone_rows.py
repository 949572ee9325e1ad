"""Has a backward loop make again, on each trip, some rows that its forward loop would save."""

from collections.abc import Sequence

from sharding_rules import private, staging
from sharding_rules.analyses.residuals import LoopPair
from sharding_rules.analyses.view import Atom, View
from sharding_rules.private import Value, core, util
from sharding_rules.rewrites import loops
from sharding_rules.rewrites.edit import Edit


def build(pairs: Sequence[LoopPair], redone: Sequence[list[core.JaxprEqn]], edit: Edit) -> None:
    """`redone` has, for each pair, the ops of the forward body that the backward one runs too."""
    for pair, eqns in zip(pairs, redone, strict=True):
        if eqns:
            _Rewriter(edit, pair, eqns).rewrite()


class _Rewriter:
    def __init__(self, edit: Edit, pair: LoopPair, eqns: list[core.JaxprEqn]) -> None:
        self._edit = edit
        self._pair = pair
        self._eqns = eqns
        self._body: View = edit.view.inner(pair.forward, pair.forward.params["jaxpr"])
        made = {var for eqn in eqns for var in eqn.outvars}
        results = self._body.body.outvars
        # By the backward loop's slot, the values that are made again.
        self._remade = {
            slot: results[index]
            for slot, index in pair.rows.items()
            if isinstance(results[index], core.Var) and results[index] in made
        }
        read = (atom for eqn in eqns for atom in eqn.invars if isinstance(atom, core.Var))
        outside = made.union(self._body.body.constvars)
        self._sources = list(dict.fromkeys(var for var in read if var not in outside))

    def rewrite(self) -> None:
        forward = self._pair.forward
        consts, carries = private.scan_counts(forward.params)
        given = dict(zip(self._body.body.invars, forward.invars, strict=True))
        state = self._body.body.invars[consts : consts + carries]
        stacked = dict(
            zip(map(id, self._body.body.outvars[carries:]), forward.outvars[carries:], strict=True)
        )
        # What the forward loop is given, or has stacked anyway, need not be saved again.
        known = {var: given[var] for var in given if var not in state}
        known |= {
            var: stacked[id(var)]
            for var in self._sources
            if id(var) in stacked and var not in known
        }
        new = [var for var in self._sources if var not in known]
        known |= zip(new, self._forward_saving(new), strict=True)
        fixed = set(self._body.body.invars[:consts])
        self._backward_reading([(known[var], var not in fixed) for var in self._sources])

    def _forward_saving(self, variables: list[core.Var]) -> list[Atom]:
        """Replaces the forward loop by one that also stacks some values. Returns the stacks."""
        forward = self._pair.forward
        results = [*self._body.body.outvars, *variables]
        body = private.rebuilt(self._body.jaxpr, self._body.body.eqns, outvars=results)
        stacks = {self._edit.view.origin(self._pair.backward.invars[slot]) for slot in self._remade}
        kept = [index for index, var in enumerate(forward.outvars) if var not in stacks]
        kept += range(len(forward.outvars), len(results))

        def loop(*operands: Value) -> list[Value]:
            fixed, init, xs = util.split_list(operands, private.scan_counts(forward.params))
            found = loops.scan(
                forward,
                lambda carry, rows: loops.evaluated(body, [*fixed, *carry, *rows]),
                init,
                xs,
            )
            return [found[index] for index in kept]

        atoms = dict(zip(kept, self._edit.traced(forward, loop, forward.invars), strict=True))
        for index, var in enumerate(forward.outvars):
            if index in atoms:
                self._edit.define(var, atoms[index], forward)
        self._edit.drop(forward)
        return [atoms[index] for index in range(len(forward.outvars), len(results))]

    def _backward_reading(self, sources: list[tuple[Atom, bool]]) -> None:
        """Replaces the backward loop. Each source is an operand, and whether it has rows."""
        backward = self._pair.backward
        view = self._edit.view
        consts, carries = private.scan_counts(backward.params)
        redo = private.rebuilt(
            self._body.jaxpr, self._eqns, self._sources, [*self._remade.values()]
        )
        slots = [s for s in range(len(backward.invars)) if s not in self._remade]
        own = {
            s: (backward.invars[s], s >= consts)
            for s in slots
            if not consts <= s < consts + carries
        }
        # Both passes read a layer's weights, and must share the gathered copy.
        shared = {
            (id(view.origin(atom)), has_rows): atom for atom, has_rows in (*sources, *own.values())
        }

        def loop(*operands: Value) -> list[Value]:
            init, arrays = util.split_list(operands, [carries])
            whole = dict(zip(shared, arrays, strict=True))
            stepped = [key for key in shared if key[1]]

            def step(carry: list[Value], rows: list[Value]) -> list[Value]:
                values = whole | dict(zip(stepped, rows, strict=True))

                def read(atom: Atom, has_rows: bool) -> Value:
                    return values[id(view.origin(atom)), has_rows]

                again = loops.evaluated(redo, [read(*source) for source in sources])
                args = dict(zip(self._remade, again, strict=True))
                args |= {slot: read(*source) for slot, source in own.items()}
                args |= dict(enumerate(carry, consts))
                return loops.evaluated(backward.params["jaxpr"], [args[s] for s in sorted(args)])

            return loops.scan(backward, step, init, [whole[key] for key in stepped])

        init = backward.invars[consts : consts + carries]
        with staging.x64_for(staging.types_in(redo)):
            self._edit.replace(backward, loop, [*init, *shared.values()])
