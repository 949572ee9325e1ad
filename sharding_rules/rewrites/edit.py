"""Changes to one body of a program in normal form."""

import graphlib
import heapq
from collections.abc import Iterable, Sequence

import jax

from sharding_rules import avals, private, staging
from sharding_rules.analyses.view import Atom, View
from sharding_rules.frontend import normal_form
from sharding_rules.private import Aval, ClosedJaxpr, Fn, Params, Value, core


class Edit:
    """The ops that a site adds to a body, and those that it drops.

    Every variable that is still read keeps its value and its type. Ops that nothing reads any more
    are dropped without being named.

    Attributes:
        drawback: What may keep the new form from saving anything, as an `Obstacle`'s reason.
        is_out_of_order: Whether some op may come before one that it reads, so that all are sorted.
    """

    def __init__(self, view: View) -> None:
        self.view = view
        self.drawback: str | None = None
        self.is_out_of_order = False
        self._added: dict[int, list[core.JaxprEqn]] = {}  # by the id of the op that they precede
        self._dropped: set[int] = set()
        self._end: core.JaxprEqn | None = None

    @property
    def is_empty(self) -> bool:
        return not (self._added or self._dropped)

    def end(self, region: core.JaxprEqn) -> core.JaxprEqn:
        """Returns what to pass as `at`, to add ops at the end of a body that `region` runs."""
        self._end = self._end or region.replace([], [], normal_form.alias_p, {}, core.no_effects)
        return self._end

    def replace(self, eqn: core.JaxprEqn, fn: Fn, operands: Sequence[Atom] | None = None) -> None:
        """Computes an op's results as `fn(*operands)`. The operands default to the op's own."""
        results = self.traced(eqn, fn, eqn.invars if operands is None else operands)
        for var, atom in zip(eqn.outvars, results, strict=True):
            self.define(var, atom, eqn)
        self.drop(eqn)

    def compute(self, at: core.JaxprEqn, fn: Fn, operands: Sequence[Atom], like: Aval) -> core.Var:
        """Adds `fn(*operands)` before the op `at`, and returns it as a variable of type `like`."""
        with staging.x64_for([like]):
            (result,) = self.traced(at, fn, operands)
        var = core.Var(like)
        self.define(var, result, at)
        return var

    def repeat(
        self,
        eqn: core.JaxprEqn,
        operands: Sequence[Atom],
        params: Params | None = None,
        at: core.JaxprEqn | None = None,
    ) -> list[core.Var]:
        """Adds a copy of an op before it or before `at`, on other operands of its types."""
        results = [core.Var(var.aval) for var in eqn.outvars]
        copy = eqn.replace(list(operands), results, params=dict(params or eqn.params))
        self._add(at or eqn, [copy])
        return results

    def rebind(
        self, eqn: core.JaxprEqn, operands: Sequence[Atom], params: Params | None = None
    ) -> None:
        """Gives an op other operands, and perhaps other parameters, with no tracing."""
        self._add(eqn, [eqn.replace(list(operands), params=dict(params or eqn.params))])
        self.drop(eqn)

    def insert(self, at: core.JaxprEqn, eqn: core.JaxprEqn) -> None:
        """Adds an op before the op `at`, with no tracing."""
        self._add(at, [eqn])

    def define(self, var: core.Var, atom: Atom, at: core.JaxprEqn) -> None:
        """Before the op `at`, makes `atom` the value of `var`, whose own op is dropped."""
        wanted: Aval = var.aval
        if (atom.aval.shape, atom.aval.dtype) != (wanted.shape, wanted.dtype):
            raise TypeError(
                f"A rewrite of {at.primitive.name} gives {avals.short(atom.aval)} in place of "
                f"{avals.short(wanted)}. It must keep each result's shape and dtype."
            )
        self._add(at, [normal_form.alias(atom, var, at)])

    def drop(self, eqn: core.JaxprEqn) -> None:
        """Removes an op. Those of its results that are still read must be defined anew."""
        self._dropped.add(id(eqn))

    def absorb(self, other: "Edit") -> bool:
        """Takes over another edit of the same body, unless both touch one op. Says if it did."""
        touched = other._added.keys() | other._dropped
        if any(key in self._added or key in self._dropped for key in touched):
            return False
        # Each could be sorted alone, and yet the two depend on each other.
        if self.is_out_of_order and other.is_out_of_order:
            return False
        self.is_out_of_order |= other.is_out_of_order
        self._added |= other._added
        self._dropped |= other._dropped
        return True

    def applied(
        self, invars: Sequence[Atom] | None = None, outvars: Sequence[Atom] | None = None
    ) -> ClosedJaxpr:
        """Returns the new body, which may be given other arguments and results."""
        body = self.view.body
        eqns: list[core.JaxprEqn] = []
        for eqn in body.eqns:
            eqns += self._added.get(id(eqn), ())
            if id(eqn) not in self._dropped:
                eqns.append(eqn)
        eqns += self._added.get(id(self._end), ())
        eqns = _sorted(eqns) if self.is_out_of_order else eqns
        results = body.outvars if outvars is None else outvars
        return private.rebuilt(self.view.jaxpr, _needed(eqns, results), invars, results)

    def traced(self, at: core.JaxprEqn, fn: Fn, operands: Sequence[Atom]) -> list[Atom]:
        """Adds `fn(*operands)` before the op `at`, in its context, and returns the results."""

        def on_mesh(*args: Value) -> list[Value]:
            with jax.sharding.use_abstract_mesh(self.view.options.mesh):
                return jax.tree.leaves(fn(*args))

        types = [atom.aval for atom in operands]
        with staging.x64_for(types):
            jaxpr = private.pruned(staging.jaxpr_of(on_mesh, *types, instead_of=at))
        eqns, results = normal_form.inlined(jaxpr, operands, at, self.view.options)
        self._add(at, eqns)
        return results

    def _add(self, at: core.JaxprEqn, eqns: Iterable[core.JaxprEqn]) -> None:
        self._added.setdefault(id(at), []).extend(eqns)


def _sorted(eqns: Sequence[core.JaxprEqn]) -> list[core.JaxprEqn]:
    """Each op after those that it reads, and otherwise in their order, as effects must be."""
    makers = {var: index for index, eqn in enumerate(eqns) for var in eqn.outvars}
    sorter = graphlib.TopologicalSorter[int]()
    last_effect: list[int] = []
    for index, eqn in enumerate(eqns):
        variables = (atom for atom in eqn.invars if isinstance(atom, core.Var))
        sorter.add(index, *(makers[var] for var in variables if var in makers))
        if private.has_side_effects(eqn):
            sorter.add(index, *last_effect)
            last_effect = [index]
    sorter.prepare()
    ready: list[int] = []
    found = []
    while sorter.is_active():
        for index in sorter.get_ready():
            heapq.heappush(ready, index)
        first = heapq.heappop(ready)
        found.append(eqns[first])
        sorter.done(first)
    return found


def _needed(eqns: Sequence[core.JaxprEqn], results: Sequence[Atom]) -> list[core.JaxprEqn]:
    """The ops that some results depend on, and those that have effects."""
    live = {atom for atom in results if isinstance(atom, core.Var)}
    kept = []
    for eqn in reversed(eqns):
        if private.has_side_effects(eqn) or not live.isdisjoint(eqn.outvars):
            kept.append(eqn)
            live.update(atom for atom in eqn.invars if isinstance(atom, core.Var))
    return kept[::-1]
