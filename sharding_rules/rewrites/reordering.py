"""Repeats a program's ops on values whose dims are stored with their shards first.

It starts from some merges and joins, and follows each order through ops, loops and calls until an
op can tell it. A stored value has the type of the true one, so no op or body needs other types.
"""

import dataclasses
import functools
import itertools
import math
from collections.abc import Container, Hashable, Sequence
from typing import NamedTuple

from jax import Array, lax

from sharding_rules import avals, private, registry
from sharding_rules.analyses import order as orders
from sharding_rules.analyses import view as views
from sharding_rules.analyses.order import Order, Orders, Piece
from sharding_rules.analyses.view import Atom, Passed
from sharding_rules.private import ClosedJaxpr, core
from sharding_rules.rewrites import made_in_order, ties
from sharding_rules.rewrites.edit import Edit

JOINS = lax.concatenate_p, lax.pad_p, lax.tile_p

MOST_COPIES = 64
"""How often a `tile` may repeat its operand. Each copy is an op."""


class _Stored(NamedTuple):
    """Stands for a value: `atom` has its type, and its elements in `orders`."""

    atom: Atom
    orders: Orders


class _Entered(NamedTuple):
    """A body whose ops have been repeated, before its results are put in any order."""

    reordering: "_Reordering"
    invars: list[Atom]

    @property
    def results(self) -> list[Orders]:
        return list(map(self.reordering.orders_of, self.reordering.view.body.outvars))


@dataclasses.dataclass
class _Job:
    """What the bodies of one site share.

    Attributes:
        starts: The ids of the merges and joins that it starts from.
        joins: By their dim's size, the orders of the joins so far. A later join takes one that
            fits it, as the cotangent of a split must.
        calls: The new body and the results' orders of each call, since many may share a body.
    """

    starts: Container[int]
    joins: dict[int, list[Order]] = dataclasses.field(default_factory=dict)
    calls: dict[Hashable, tuple[ClosedJaxpr, list[Orders]]] = dataclasses.field(
        default_factory=dict
    )


def run(edit: Edit, starts: Container[int]) -> None:
    """Starts from the reshapes and concatenates with these ids. Results keep their true order."""
    reordering = _Reordering(edit, _Job(starts))
    reordering.follow()
    for atom in edit.view.body.outvars:
        if reordering.orders_of(atom):
            maker = edit.view.direct_maker(atom)  # type: ignore[arg-type]
            assert maker
            reordering.in_orders(atom, {}, maker)


class _Reordering:
    """Goes through one body."""

    def __init__(self, edit: Edit, job: _Job) -> None:
        self.edit = edit
        self.view = edit.view
        self._job = job
        self._stored: dict[core.Var, _Stored] = {}  # for each variable whose op has been dropped
        self._copies: dict[Hashable, Atom] = {}
        self._wanted: dict[int, Orders] = {}  # by a value's id, the first that it was put in

    def orders_of(self, atom: Atom) -> Orders:
        """Returns the orders in which a value has been made."""
        return self._held(atom).orders

    def follow(self) -> None:
        for eqn in self.view.body.eqns:
            is_touched = any(map(self.orders_of, eqn.invars))
            may_start = eqn.primitive in (lax.reshape_p, *JOINS)
            if not (is_touched or may_start or self.view.bodies(eqn)):
                continue
            if self.view.may_rewrite(eqn) and self._take(eqn):
                continue
            if is_touched:
                self._note_drawback(eqn)
                for atom in eqn.invars:
                    self.in_orders(atom, {}, eqn)

    def in_orders(self, atom: Atom, wanted: Orders, at: core.JaxprEqn) -> Atom:
        """Returns a value in some orders, which it is put in before the op `at` if need be."""
        held = self._held(atom)
        if held.orders == wanted:
            return held.atom
        key = id(atom), _frozen(wanted)
        if key not in self._copies:
            self._copies[key] = self._copy(atom, wanted, at)
            self._wanted.setdefault(id(atom), wanted)
        return self._copies[key]

    def _copy(self, atom: Atom, wanted: Orders, at: core.JaxprEqn) -> Atom:
        held = self._held(atom)
        if not held.orders:
            made = made_in_order.made(self.edit, atom, wanted, at, self.in_orders)
            if made is not None:
                return made

        def convert(x: Array) -> Array:
            for dim, order in held.orders.items():
                x = x if wanted.get(dim) == order else order.restored(x, dim)
            for dim, order in wanted.items():
                x = x if held.orders.get(dim) == order else order.stored(x, dim)
            return x

        copy = self.edit.compute(at, convert, [held.atom], atom.aval)
        if wanted:
            return copy
        self.edit.define(atom, copy, at)  # the ops that are left as they are read it by this name
        return atom

    def _take(self, eqn: core.JaxprEqn) -> bool:
        """Replaces an op by one on stored values. Says whether it has."""
        if self.view.bodies(eqn):
            return self._region(eqn)
        given = list(map(self.orders_of, eqn.invars))
        wanted = orders.through(eqn, given)
        if eqn.primitive in JOINS and self._join(eqn, wanted[-1]):
            return True
        if eqn.primitive in (lax.slice_p, lax.split_p) and self._part(eqn, wanted[0]):
            return True
        if eqn.primitive is lax.reshape_p and self._reshape(eqn, wanted):
            return True
        if given and ties.can_break(eqn, given[0]):
            dim = ties.searched_dim(eqn)
            order = given[0][dim]
            operand = self.in_orders(eqn.invars[0], {dim: order}, eqn)
            self.edit.replace(eqn, functools.partial(ties.best_of_shards, eqn, order), [operand])
            return True
        if not any(wanted):
            return False
        if any(own.keys() - kept.keys() for own, kept in zip(given, wanted, strict=False)):
            self._note_drawback(eqn)
        operands = [self.in_orders(x, o, eqn) for x, o in zip(eqn.invars, wanted, strict=False)]
        self._store(eqn, self.edit.repeat(eqn, operands), wanted[len(operands) :])
        return True

    def _reshape(self, eqn: core.JaxprEqn, wanted: list[Orders]) -> bool:
        """Starts an order at a merge, or ends one where its dim is split again."""
        (operand,) = eqn.invars
        (result,) = avals.of_equation(eqn)[1]
        given = self.orders_of(operand)
        told = [dim for dim in given if dim not in wanted[0]]
        if eqn.params["dimensions"] is not None:
            return False
        if len(told) == 1 and (piece := given[told[0]].as_merge):
            # So the true order is never held as one dim.
            fn = functools.partial(piece.restored, shape=result.shape, dim=told[0])
            atom = self.in_orders(operand, given, eqn)
            self._store(eqn, [self.edit.compute(eqn, fn, [atom], result)], wanted[1:])
            return True
        merge = orders.of_merge(eqn) if id(eqn) in self._job.starts else None
        if merge is None:
            return False
        dim, order = merge
        fn = functools.partial(order.pieces[0].stored, shape=result.shape, dim=dim)
        merged = self.edit.compute(eqn, fn, [self.in_orders(operand, wanted[0], eqn)], result)
        self._store(eqn, [merged], [{**wanted[1], dim: order}])
        return True

    def _join(self, eqn: core.JaxprEqn, others: Orders) -> bool:
        """Has each shard join its own rows. A pad joins its operand to runs of one value."""
        found = runs_of(eqn)
        order = self._order_of_join(eqn, *found) if found else None
        if found is None or order is None:
            return False
        dim, sizes = found
        (result,) = avals.of_equation(eqn)[1]
        ends = itertools.pairwise(itertools.accumulate(sizes, initial=0))
        runs = [order.of(order.between(*pair)) for pair in ends]  # type: ignore[arg-type]
        is_pad = eqn.primitive is lax.pad_p
        pairs = zip(_joined(eqn), runs[1:2] if is_pad else runs, strict=True)
        operands = [self.in_orders(x, _with(others, dim, run), eqn) for x, run in pairs]

        def concatenated(*arrays: Array) -> Array:
            parts = (run.parted(x, dim) for run, x in zip(runs, arrays, strict=True))
            return order.joined([part for each in parts for part in each], dim)

        def padded(x: Array, value: Array) -> Array:
            def filled(piece: Piece) -> Array:
                return lax.broadcast(value, (*x.shape[:dim], piece.size, *x.shape[dim + 1 :]))

            before, own, after = runs
            parts = [*map(filled, before.pieces), *own.parted(x, dim), *map(filled, after.pieces)]
            return order.joined(parts, dim)

        if is_pad:
            joined = self.edit.compute(eqn, padded, [*operands, eqn.invars[1]], result)
        else:
            joined = self.edit.compute(eqn, concatenated, operands, result)
        self._store(eqn, [joined], [{**others, dim: order}])
        return True

    def _order_of_join(self, eqn: core.JaxprEqn, dim: int, sizes: list[int]) -> Order | None:
        ends = list(itertools.pairwise(itertools.accumulate(sizes, initial=0)))
        given = [self.orders_of(atom).get(dim) for atom in _joined(eqn)]
        counts = [avals.shard_count(atom.aval, dim) for atom in _joined(eqn)]
        if max(counts) == 1 and not any(given):
            return None
        known = self._job.joins.setdefault(sum(sizes), [])
        for order in known:
            if all(order.between(*pair) for pair in ends):
                return order
        if eqn.primitive is lax.pad_p:
            return None
        if id(eqn) not in self._job.starts and not any(given):
            return None
        pieces: list[Piece] = []
        for size, own in zip(sizes, given, strict=True):
            pieces += own.pieces if own else [Piece.plain(size)]
            counts.append(own.shards if own else 1)
        order = Order(tuple(pieces), max(counts))
        if order.is_true:
            return None
        known.append(order)
        return order

    def _part(self, eqn: core.JaxprEqn, others: Orders) -> bool:
        """Has each shard cut its own rows, where a slice or a split does not cut a piece."""
        (operand,) = eqn.invars
        given = self.orders_of(operand)
        told = [dim for dim in given if dim not in others]
        spans = _spans(eqn, told[0]) if len(told) == 1 else None
        if spans is None:
            return False
        (dim,) = told
        cuts = [_cutting(given[dim], dim, *span) for span in spans]
        if not all(cuts):
            return False
        atom = self.in_orders(operand, given, eqn)
        results = []
        kept = []
        for cut, aval in zip(filter(None, cuts), avals.of_equation(eqn)[1], strict=True):
            fn = functools.partial(_sliced, eqn, dim, cut[0])
            results.append(self.edit.compute(eqn, fn, [atom], aval))
            kept.append(_with(others, dim, cut[1]))
        self._store(eqn, results, kept)
        return True

    def _region(self, eqn: core.JaxprEqn) -> bool:
        """Follows the orders into the bodies of a loop, a cond or a call, and out again."""
        given = list(map(self.orders_of, eqn.invars))
        control = registry.facts_of(eqn.primitive).control
        if control == "scan":
            new, results = self._scan(eqn, given)
        elif control == "while":
            new, results = self._while_loop(eqn, given)
        else:
            new, results = self._branches(eqn, given)
        if all(id(body) == key for key, body in new.items()) and not any(given):
            return False
        operands = [self.in_orders(x, o, eqn) for x, o in zip(eqn.invars, given, strict=True)]
        params = private.with_bodies(eqn.params, new)
        self._store(eqn, self.edit.repeat(eqn, operands, params), results)
        return True

    # Each of the next three may change `given` to the orders that the region needs. It returns the
    # new bodies by the ids of the old, and the orders of the results.

    def _scan(
        self, eqn: core.JaxprEqn, given: list[Orders]
    ) -> tuple[dict[int, ClosedJaxpr], list[Orders]]:
        consts, carries = private.scan_counts(eqn.params)
        for index in range(consts + carries, len(given)):
            given[index] = {dim: order for dim, order in given[index].items() if dim}
        body = eqn.params["jaxpr"]
        entered = self._settled(eqn, body, given, consts)
        carry = given[consts : consts + carries]
        # A backward loop will want what this one saves, such as a mask, as this one has used it.
        inner = entered.reordering
        saved = inner.view.body.outvars[carries:]
        rows = [inner.orders_of(atom) or inner._wanted.get(id(atom), {}) for atom in saved]
        new = self._closed(eqn, entered, [*carry, *rows])
        return {id(body): new}, [*carry, *(_shifted(row, 1) for row in rows)]

    def _while_loop(
        self, eqn: core.JaxprEqn, given: list[Orders]
    ) -> tuple[dict[int, ClosedJaxpr], list[Orders]]:
        consts = eqn.params["cond_nconsts"] + eqn.params["body_nconsts"]
        body = eqn.params["body_jaxpr"]
        test = eqn.params["cond_jaxpr"]
        entered = self._settled(eqn, body, given, consts)
        new = {id(body): self._closed(eqn, entered, given[consts:])}
        new[id(test)] = self._closed(eqn, self._entered(eqn, test, given), [{}])
        return new, given[consts:]

    def _branches(
        self, eqn: core.JaxprEqn, given: list[Orders]
    ) -> tuple[dict[int, ClosedJaxpr], list[Orders]]:
        """A call is a cond with one branch. A result has the first order that any branch gives."""
        bodies = self.view.bodies(eqn)
        key = id(bodies[0]), *map(_frozen, given)
        if len(bodies) == 1 and key in self._job.calls:
            body, results = self._job.calls[key]
            return {id(bodies[0]): body}, results
        entered = [self._entered(eqn, body, given) for body in bodies]
        by_result = zip(*(each.results for each in entered), strict=True)
        results = [next(filter(None, found), {}) for found in by_result]
        new = [self._closed(eqn, each, results) for each in entered]
        if len(bodies) == 1:
            self._job.calls[key] = new[0], results
        return dict(zip(map(id, bodies), new, strict=True)), results

    def _settled(
        self, eqn: core.JaxprEqn, body: ClosedJaxpr, given: list[Orders], first_carry: int
    ) -> _Entered:
        """Enters a loop's body until each carry comes in with every order that it leaves in."""
        carries = sum(passed is Passed.CARRY for passed, _ in views.passed(eqn, is_test=False))
        while True:
            before = list(given)
            entered = self._entered(eqn, body, given)
            for index, left in enumerate(entered.results[:carries], first_carry):
                given[index] = left | given[index]
            self._make_outside(eqn, entered, given)
            if given == before:
                return entered

    def _make_outside(self, eqn: core.JaxprEqn, entered: _Entered, given: list[Orders]) -> None:
        """Has a mask that is made before a loop made in the order in which the body wants it."""
        inner = entered.reordering
        for var, (how, index) in zip(inner.view.body.invars, views.passed(eqn, False), strict=True):
            wanted = _shifted(inner._wanted.get(id(var), {}), 1 if how is Passed.ROW else 0)
            if not given[index] and made_in_order.is_generated(
                self.view, eqn.invars[index], wanted
            ):
                given[index] = wanted

    def _entered(self, eqn: core.JaxprEqn, body: ClosedJaxpr, given: Sequence[Orders]) -> _Entered:
        view = self.view.inner(eqn, body)
        inner = _Reordering(Edit(view), self._job)
        passed = views.passed(eqn, view.is_test)
        for var, (how, index) in zip(view.body.invars, passed, strict=True):
            if own := _shifted(given[index], -1 if how is Passed.ROW else 0):
                inner._stored[var] = _Stored(core.Var(var.aval), own)
        inner.follow()
        return _Entered(inner, [inner._held(var).atom for var in view.body.invars])

    def _closed(self, eqn: core.JaxprEqn, entered: _Entered, wanted: list[Orders]) -> ClosedJaxpr:
        """The new body, with its results in some orders; the old one if nothing has changed."""
        inner = entered.reordering
        body = inner.view.body
        end = inner.edit.end(eqn)
        outvars = [inner.in_orders(x, o, end) for x, o in zip(body.outvars, wanted, strict=True)]
        self.edit.drawback = self.edit.drawback or inner.edit.drawback
        if inner.edit.is_empty and not inner._stored:
            return inner.view.jaxpr
        return inner.edit.applied(entered.invars, outvars)

    def _store(self, eqn: core.JaxprEqn, results: Sequence[Atom], given: Sequence[Orders]) -> None:
        """Drops an op, and notes what stands for its results."""
        for var, result, own in zip(eqn.outvars, results, given, strict=True):
            if own:
                self._stored[var] = _Stored(result, own)
            else:
                self.edit.define(var, result, eqn)
        self.edit.drop(eqn)

    def _held(self, atom: Atom) -> _Stored:
        stored = self._stored.get(atom) if isinstance(atom, core.Var) else None
        return stored or _Stored(atom, {})

    def _note_drawback(self, eqn: core.JaxprEqn) -> None:
        self.edit.drawback = self.edit.drawback or f"{eqn.primitive.name} needs the dim in order"


def _frozen(given: Orders) -> Hashable:
    return frozenset(given.items())


def _shifted(given: Orders, by: int) -> Orders:
    return {dim + by: order for dim, order in given.items()}


def _with(others: Orders, dim: int, order: Order) -> Orders:
    return others if order.is_true else {**others, dim: order}


def _joined(eqn: core.JaxprEqn) -> list[Atom]:
    """The arrays that a join puts in a row, without a pad's runs of one value."""
    if eqn.primitive is lax.tile_p:
        return eqn.invars[:1] * math.prod(eqn.params["reps"])
    return eqn.invars[:1] if eqn.primitive is lax.pad_p else list(eqn.invars)


def runs_of(eqn: core.JaxprEqn) -> tuple[int, list[int]] | None:
    """Returns the dim that one of `JOINS` joins along, and the sizes; None if there are several."""
    operands = avals.of_equation(eqn)[0]
    if eqn.primitive is lax.tile_p:
        repeated = [dim for dim, count in enumerate(eqn.params["reps"]) if count != 1]
        if len(repeated) != 1 or eqn.params["reps"][repeated[0]] > MOST_COPIES:
            return None
        return repeated[0], [operands[0].shape[repeated[0]]] * eqn.params["reps"][repeated[0]]
    if eqn.primitive is lax.concatenate_p:
        dim = eqn.params["dimension"]
        return dim, [aval.shape[dim] for aval in operands]
    padded = [dim for dim, config in enumerate(eqn.params["padding_config"]) if any(config)]
    if len(padded) != 1:
        return None
    (dim,) = padded
    low, high, gap = map(int, eqn.params["padding_config"][dim])
    return None if gap or min(low, high) < 0 else (dim, [low, operands[0].shape[dim], high])


def _spans(eqn: core.JaxprEqn, dim: int) -> list[tuple[int, int]] | None:
    """The range of `dim` that each result of a slice or a split has; None if it skips places."""
    params = eqn.params
    if eqn.primitive is lax.split_p:
        ends = itertools.accumulate(map(int, params["sizes"]), initial=0)
        return list(itertools.pairwise(ends)) if params["axis"] == dim else None
    if params["strides"] and params["strides"][dim] != 1:
        return None
    return [(params["start_indices"][dim], params["limit_indices"][dim])]


def _cutting(order: Order, dim: int, start: int, stop: int) -> tuple[private.Fn, Order] | None:
    """The function that takes a range of true places from each shard, and its result's order."""
    if pieces := order.between(start, stop):
        own = order.of(pieces)
        return lambda x: own.joined(order.parted(x, dim)[pieces], dim), own
    rows = orders.major_rows(order, start, stop)
    if rows is None:
        return None
    (piece,) = order.pieces

    def take_rows(x: Array) -> Array:
        x = x.reshape(*x.shape[:dim], -1, piece.sizes[0], *piece.rows[1:], *x.shape[dim + 1 :])
        x = lax.slice_in_dim(x, rows.start, rows.stop, axis=dim + 1)
        return lax.collapse(x, dim, dim + 1 + len(piece.sizes))

    fewer = piece._replace(sizes=(len(rows), *piece.sizes[1:]))
    return take_rows, order._replace(pieces=(fewer,))


def _sliced(eqn: core.JaxprEqn, dim: int, cut: private.Fn, x: Array) -> Array:
    """Cuts `dim`, and then any other dims that a slice cuts."""
    x = cut(x)
    if eqn.primitive is lax.split_p:
        return x
    starts = list(eqn.params["start_indices"])
    limits = list(eqn.params["limit_indices"])
    starts[dim] = 0
    limits[dim] = x.shape[dim]
    is_all = x.shape == avals.of_equation(eqn)[1][0].shape
    return x if is_all else lax.slice(x, starts, limits, eqn.params["strides"])
