"""Finds the ops round a value that could run as one loop over tiles of one of its dims.

A region ends where a value depends on all the tiles. So the ops that the dim leads to fall into
stages, each of which needs the ones before it to be complete. A region is one stage.
"""

import itertools
from collections.abc import Callable, Iterator
from typing import NamedTuple

from sharding_rules.analyses import tile_sums
from sharding_rules.analyses.tiled_dims import Grain, TiledBody, TiledOp
from sharding_rules.analyses.view import Atom, View
from sharding_rules.private import core


class TileRegion(NamedTuple):
    """Some ops of a body, and how they work on a tile.

    Attributes:
        eqns: The ops, in order.
        fills: The ids of those that read no tile, as a broadcast does. Other ops may read them too.
        parts: The values in it, and in its ops' bodies, that are one tile's part of a sum.
    """

    body: TiledBody
    eqns: list[core.JaxprEqn]
    fills: set[int]
    parts: set[core.Var]

    @property
    def inputs(self) -> list[core.Var]:
        """The values that it reads from outside."""
        made = {var for eqn in self.eqns for var in eqn.outvars}
        read = (atom for eqn in self.eqns for atom in eqn.invars if isinstance(atom, core.Var))
        return list(dict.fromkeys(var for var in read if var not in made))

    @property
    def outputs(self) -> list[core.Var]:
        """The values that other ops read."""
        view = self.body.view
        inside = set(map(id, self.eqns))
        made = (var for eqn in self.eqns if id(eqn) not in self.fills for var in eqn.outvars)
        return [v for v in made if any(id(eqn) not in inside for eqn, _ in view.direct_readers(v))]

    def operands(self) -> Iterator[tuple[Atom, int | None]]:
        """Gives what each of its ops reads, with the dim that it reads in tiles, if any."""
        for eqn in self.eqns:
            op = self.body.ops.get(id(eqn))
            yield from zip(eqn.invars, op.dims if op else itertools.repeat(None), strict=False)

    def tiled_values(self) -> set[core.Var]:
        """Returns the values that are never held whole."""

        def within(body: TiledBody, eqns: list[core.JaxprEqn]) -> Iterator[core.Var]:
            for eqn in eqns:
                yield from (var for var in eqn.outvars if body.dim_of(var) is not None)
                for inner in body.ops[id(eqn)].bodies if id(eqn) in body.ops else ():
                    yield from (v for v in inner.view.body.invars if inner.dim_of(v) is not None)
                    yield from within(inner, inner.view.body.eqns)

        return set(within(self.body, self.eqns)) - set(self.outputs)


def around(
    view: View, var: core.Var, dim: int, shards: int, passes: Callable[[core.Var], bool]
) -> TileRegion | None:
    """Returns the region in which `var` is made and read in tiles; None if there is none.

    Args:
        view: The body that makes it.
        var: The value.
        dim: The dim to tile.
        shards: How many shards that dim is in.
        passes: Says from which other values the region may grow.
    """
    size = var.aval.shape[dim]  # type: ignore[attr-defined]
    grain = Grain(size, 1).shared(Grain(size, shards))
    maker = view.direct_maker(var)
    if grain is None or maker is None:
        return None
    body = TiledBody(view, grain)
    parts: dict[int, set[core.Var]] = {}

    def keeps_tiles_apart(eqn: core.JaxprEqn, op: TiledOp) -> bool:
        try:
            parts[id(eqn)] = tile_sums.of_op(view, eqn, op)
        except tile_sums.Coupled:
            return False
        return True

    body.follow([(var, dim)], passes, keeps_tiles_apart)
    if body.dim_of(var) != dim:
        return None
    all_fills = {id(eqn) for eqn in view.body.eqns if _is_fill(eqn, body.ops.get(id(eqn)))}
    members = _Stages(body, all_fills, parts).with_value(var)
    tiled = members & body.ops.keys() - all_fills
    if not tiled:
        return None
    own = [eqn for eqn in view.body.eqns if id(eqn) in members]
    fills = _fills_for(body, own, tiled, all_fills - members)
    eqns = [eqn for eqn in view.body.eqns if id(eqn) in members or id(eqn) in fills]
    body.ops = {id(eqn): body.ops[id(eqn)] for eqn in eqns if id(eqn) in tiled or id(eqn) in fills}
    body.wanted = {}  # the body's own arguments are whole
    return TileRegion(body, eqns, fills, set().union(*(parts[op] for op in body.ops)))


def _is_fill(eqn: core.JaxprEqn, op: TiledOp | None) -> bool:
    return bool(op and not op.bodies and all(dim is None for dim in op.dims[: len(eqn.invars)]))


def _fills_for(
    body: TiledBody, eqns: list[core.JaxprEqn], tiled: set[int], fills: set[int]
) -> set[int]:
    """The fills that some ops read, and read only in the tiles in which they would be made."""
    suited: dict[int, core.JaxprEqn] = {}
    unsuited = set()
    for eqn in eqns:
        for slot, atom in enumerate(eqn.invars):
            maker = _maker(body, atom)
            if maker and id(maker) in fills:
                suited[id(maker)] = maker
                if id(eqn) not in tiled or body.dim_of(atom) != body.ops[id(eqn)].dims[slot]:
                    unsuited.add(id(maker))
    # A fill reads its own operands whole.
    unsuited.update(id(_maker(body, atom)) for eqn in suited.values() for atom in eqn.invars)
    return suited.keys() - unsuited


def _maker(body: TiledBody, atom: Atom) -> core.JaxprEqn | None:
    return body.view.direct_maker(atom) if isinstance(atom, core.Var) else None


class _Stages:
    """Numbers a body's ops, so that one that needs all the tiles of another comes later."""

    def __init__(self, body: TiledBody, fills: set[int], parts: dict[int, set[core.Var]]) -> None:
        self._body = body
        self._parts = parts
        self._eqns = body.view.body.eqns
        self._tiled = body.ops.keys() - fills
        # For each op, those that it reads: with 1 if it needs them complete, and otherwise 0.
        self._needs = {id(eqn): list(self._edges(eqn)) for eqn in self._eqns}

    def with_value(self, var: core.Var) -> set[int]:
        """Returns the ids of the ops that share a stage with a value, and are joined to it."""
        view = self._body.view
        maker = id(view.direct_maker(var))
        readers = [id(eqn) for eqn, _ in view.direct_readers(var) if id(eqn) in self._tiled]
        if maker not in self._tiled:
            if not readers:
                return set()
            maker = readers[0]
        earliest = self._numbered(lambda op: 0)
        latest = self._latest(max(earliest[op] for op in self._tiled))
        # As late as its readers are, so that a forward op is with the backward ones that read it.
        wanted = min(max(earliest[op] for op in (maker, *readers)), latest[maker])
        stages = self._numbered(lambda op: min(wanted, latest[op]) if op in self._tiled else 0)
        own = {op for op in self._tiled if stages[op] == stages[maker]}
        return self._joined(maker, own | self._between(own))

    def _edges(self, eqn: core.JaxprEqn) -> Iterator[tuple[int, int]]:
        # Such an op stays outside any loop, so it must not come between the ops of a stage.
        is_fixed = bool(eqn.effects) or not self._body.view.may_rewrite(eqn)
        for slot, atom in enumerate(eqn.invars):
            if maker := _maker(self._body, atom):
                yield id(maker), int(is_fixed or self._needs_all_tiles(eqn, slot, maker))

    def _needs_all_tiles(self, eqn: core.JaxprEqn, slot: int, maker: core.JaxprEqn) -> bool:
        if id(maker) not in self._tiled:
            return False
        atom = eqn.invars[slot]
        dim = self._body.dim_of(atom)
        if dim is None:  # a loop may also give values that are the same for every tile
            return bool(self._body.ops[id(maker)].combine) or atom in self._parts[id(maker)]
        return id(eqn) not in self._tiled or self._body.ops[id(eqn)].dims[slot] != dim

    def _between(self, ops: set[int]) -> set[int]:
        """The ops that depend on one of `ops`, and that one of those depends on."""
        after = set(ops)
        for op in map(id, self._eqns):
            if any(other in after for other, _ in self._needs[op]):
                after.add(op)
        before = set(ops)
        for op in map(id, reversed(self._eqns)):
            if op in before:
                before.update(other for other, _ in self._needs[op])
        return after & before

    def _numbered(self, least: Callable[[int], int]) -> dict[int, int]:
        stages: dict[int, int] = {}
        for op in map(id, self._eqns):
            stages[op] = max([least(op), *(stages[other] + gap for other, gap in self._needs[op])])
        return stages

    def _latest(self, last: int) -> dict[int, int]:
        stages = {op: last if op in self._tiled else len(self._eqns) for op in self._needs}
        for op in map(id, reversed(self._eqns)):
            for other, gap in self._needs[op]:
                stages[other] = min(stages[other], stages[op] - gap)
        return stages

    def _joined(self, start: int, ops: set[int]) -> set[int]:
        neighbours: dict[int, list[int]] = {op: [] for op in ops}
        for op in ops:
            for other in (other for other, _ in self._needs[op] if other in ops):
                neighbours[op].append(other)
                neighbours[other].append(op)
        found = {start}
        pending = [start]
        for op in pending:
            new = [other for other in neighbours[op] if other not in found]
            found.update(new)
            pending += dict.fromkeys(new)
        return found
