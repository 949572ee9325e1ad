"""Keeps a dim sharded where a reshape merges it under another, as tokens are under their pages.

The merged dim is stored with its shards first, and stays so until some op can tell the order.
"""

import functools
import math
from typing import NamedTuple

from jax import Array, lax

from sharding_rules import private, registry
from sharding_rules.analyses import order as orders
from sharding_rules.analyses.order import Order
from sharding_rules.analyses.view import Atom, View
from sharding_rules.private import core
from sharding_rules.rewrites.edit import Edit
from sharding_rules.rewrites.rewrite import Match, Rewrite, Site


class _Stored(NamedTuple):
    """Stands for a value: `atom` has its type, and its elements in `order`."""

    atom: Atom
    order: Order


def match(view: View, eqn: core.JaxprEqn) -> Match:
    """A body's merges of the same dims are one site, since their results often meet in one op."""
    order = orders.of_merge(eqn)
    if order is None:
        return None
    merges = _merges(view)[order.sizes, order.shards]
    if merges[0] is not eqn:
        return None
    return Site(lambda edit: _Reordering(edit).run({id(merge) for merge in merges}))


def _merges(view: View) -> dict[object, list[core.JaxprEqn]]:
    if Order not in view.memo:
        found: dict[object, list[core.JaxprEqn]] = {}
        for eqn in view.ops([lax.reshape_p]):
            order = orders.of_merge(eqn) if view.may_rewrite(eqn) else None
            if order:
                found.setdefault((order.sizes, order.shards), []).append(eqn)
        view.memo[Order] = found
    return view.memo[Order]


class _Reordering:
    """Goes through one body, and repeats its ops on values that are stored in another order.

    Attributes:
        stored: What stands for each variable whose own op has been dropped.
    """

    def __init__(self, edit: Edit) -> None:
        self._edit = edit
        self._view = edit.view
        self.stored: dict[core.Var, _Stored] = {}
        self._restored: set[core.Var] = set()

    def run(self, merges: set[int]) -> None:
        """Starts from the reshapes with these ids, and gives the body's results in true order."""
        self._follow(merges)
        for atom in self._view.body.outvars:
            if self._of(atom):
                maker = self._view.direct_maker(atom)  # type: ignore[arg-type]
                assert maker
                self._restore(atom, maker)

    def _follow(self, merges: set[int]) -> None:
        for eqn in self._view.body.eqns:
            if any(map(self._of, eqn.invars)):
                self._take(eqn)
            elif id(eqn) in merges:
                order = orders.of_merge(eqn)
                assert order
                (result,) = eqn.outvars
                self._store(eqn, [self._reordered(eqn.invars[0], order, eqn, result.aval)])

    def _take(self, eqn: core.JaxprEqn) -> None:
        """Handles an op that reads some value which is stored in another order."""
        index, stored = next((i, own) for i, x in enumerate(eqn.invars) if (own := self._of(x)))
        if self._view.may_rewrite(eqn):
            if wanted := orders.through(eqn, index, stored.order):
                return self._repeat(eqn, wanted)
            if rows := orders.major_rows(eqn, stored.order):
                return self._slice(eqn, stored, rows)
            if eqn.primitive is lax.reshape_p and eqn.params["dimensions"] is None:
                # It may split the dim again, so the true order is never held as one dim.
                restored = functools.partial(stored.order.restored, shape=eqn.params["new_sizes"])
                return self._edit.replace(eqn, restored, [stored.atom])
            is_call = registry.facts_of(eqn.primitive).control in ("call", "remat")
            if is_call and self._view.bodies(eqn) and self._enter(eqn):
                return None
        self._edit.drawback = self._edit.drawback or f"{eqn.primitive.name} needs the dim in order"
        for atom in eqn.invars:
            self._restore(atom, eqn)

    def _repeat(self, eqn: core.JaxprEqn, wanted: list[Order | None]) -> None:
        count = len(eqn.invars)
        operands = [self._in_order(x, o, eqn) for x, o in zip(eqn.invars, wanted, strict=False)]
        results = zip(self._edit.repeat(eqn, operands), wanted[count:], strict=True)
        self._store(eqn, [_Stored(x, order) if order else x for x, order in results])

    def _slice(self, eqn: core.JaxprEqn, stored: _Stored, rows: range) -> None:
        """Takes the rows from each shard."""
        order = stored.order
        dim = order.dim
        params = eqn.params
        (result,) = eqn.outvars

        def sliced(x: Array) -> Array:
            strides = params["strides"] or [None] * x.ndim
            spans = list(map(slice, params["start_indices"], params["limit_indices"], strides))
            spans[dim : dim + 1] = slice(None), slice(rows.start, rows.stop), slice(None)
            parts = math.prod(order.shards), order.sizes[0], -1
            x = x.reshape(*x.shape[:dim], *parts, *x.shape[dim + 1 :])
            return x[tuple(spans)].reshape(result.aval.shape)  # type: ignore[attr-defined]

        atom = self._edit.compute(eqn, sliced, [stored.atom], result.aval)
        self._store(eqn, [_Stored(atom, order._replace(sizes=(len(rows), *order.sizes[1:])))])

    def _enter(self, call: core.JaxprEqn) -> bool:
        """Follows the order into a call that must stay one, and out again. Says if it could."""
        (body,) = self._view.bodies(call)
        view = self._view.inner(call, body)
        if view.is_shared:
            return False
        inner = _Reordering(Edit(view))
        for var, atom in zip(view.body.invars, call.invars, strict=True):
            if stored := self._of(atom):
                inner.stored[var] = _Stored(core.Var(var.aval), stored.order)
        inner._follow(set())
        self._edit.drawback = self._edit.drawback or inner._edit.drawback
        ends = (list(map(inner._as_stored, side)) for side in (view.body.invars, view.body.outvars))
        params = private.with_bodies(call.params, {id(body): inner._edit.applied(*ends)})
        results = self._edit.repeat(call, list(map(self._as_stored, call.invars)), params)
        given = zip(results, map(inner._of, view.body.outvars), strict=True)
        self._store(call, [_Stored(x, own.order) if own else x for x, own in given])
        return True

    def _store(self, eqn: core.JaxprEqn, results: list[_Stored | core.Var]) -> None:
        """Drops an op, and notes what stands for its results."""
        for var, result in zip(eqn.outvars, results, strict=True):
            if isinstance(result, _Stored):
                self.stored[var] = result
            else:
                self._edit.define(var, result, eqn)
        self._edit.drop(eqn)

    def _in_order(self, atom: Atom, order: Order | None, at: core.JaxprEqn) -> Atom:
        stored = self._of(atom)
        if stored and stored.order == order:
            return stored.atom
        self._restore(atom, at)
        return self._reordered(atom, order, at, atom.aval).atom if order else atom

    def _reordered(
        self, atom: Atom, order: Order, at: core.JaxprEqn, like: private.Aval
    ) -> _Stored:
        fn = functools.partial(order.stored, shape=like.shape)
        return _Stored(self._edit.compute(at, fn, [atom], like), order)

    def _restore(self, atom: Atom, at: core.JaxprEqn) -> None:
        """Defines a variable again before the op `at`, if it is so far only stored."""
        stored = self._of(atom)
        if stored and atom not in self._restored:
            fn = functools.partial(stored.order.restored, shape=atom.aval.shape)
            self._edit.define(atom, self._edit.compute(at, fn, [stored.atom], atom.aval), at)
            self._restored.add(atom)

    def _of(self, atom: Atom) -> _Stored | None:
        return self.stored.get(atom) if isinstance(atom, core.Var) else None

    def _as_stored(self, atom: Atom) -> Atom:
        stored = self._of(atom)
        return stored.atom if stored else atom


REWRITE = Rewrite("merged dim with its shards first", [lax.reshape_p], match)
