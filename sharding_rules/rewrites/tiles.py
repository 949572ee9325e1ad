"""Runs a region of ops as a loop over tiles of a dim, so that its values are never held whole.

That gives microbatches, a loss in chunks, attention by blocks and per-example gradients.
"""

import functools
import math
from collections.abc import Callable, Hashable, Iterator
from typing import NamedTuple

import jax.numpy as jnp
from jax import lax

from sharding_rules import avals, staging
from sharding_rules.analyses import tile_regions
from sharding_rules.analyses.footprint import Footprint, Live
from sharding_rules.analyses.tile_regions import TileRegion
from sharding_rules.analyses.view import View
from sharding_rules.kernels import windows
from sharding_rules.private import Aval, Value, core
from sharding_rules.rewrites import loops, on_tile
from sharding_rules.rewrites.edit import Edit
from sharding_rules.rewrites.on_tile import OnTile, Tile
from sharding_rules.rewrites.rewrite import Dose, Match, Remedy, Site
from sharding_rules.tracing import replicas, reshards
from sharding_rules.tracing.reshards import Why

NAME = "tiles"

MOST_SEEDS = 3
"""From how many kinds of value at the peak a region is looked for."""

MOST_TRIED = 4
"""How many of those regions are worth a solve."""

NEAR = 1 / 4
"""A narrow region grows only through values that are this large beside its seed. It leaves out the
layers before a loss, whose weights would be gathered again for each tile."""

SMALLEST = 1 / 16
"""The part of the limit on memory below which a tile is not shrunk, as that frees little."""

_FOLDS = {"sum": lax.add, "max": lax.max, "min": lax.min}


class _Seed(NamedTuple):
    """What a region grows from: a dim in so many shards, through values of at least some size."""

    dim: int
    shards: int
    least: float

    def region(self, view: View, var: core.Var) -> TileRegion | None:
        def passes(other: core.Var) -> bool:
            return other.aval.size >= self.least  # type: ignore[attr-defined]

        return tile_regions.around(view, var, self.dim, self.shards, passes)


class _Choice(NamedTuple):
    """A region, with the bytes at the peak that it would hold only in tiles, and the limit."""

    live: Live
    seed: _Seed
    region: TileRegion
    tiled: float
    limit: float

    def rows(self, wanted: float) -> int:
        """Returns the most rows of a shard that a tile may have, to free so many bytes."""
        total = self.region.body.grain.rows
        room = max(self.tiled - wanted, SMALLEST * self.limit)
        most = max(min(math.floor(total * room / self.tiled), (total + 1) // 2), 1)
        # Rows that are left over take a second copy of the region.
        divisors = (rows for rows in range(most, 2 * most // 3, -1) if total % rows == 0)
        return next(divisors, most)

    def freed(self, rows: int) -> float:
        return self.tiled * (1 - rows / self.region.body.grain.rows)

    def rank(self, wanted: float) -> tuple[float, float]:
        """What it cannot free, and then the elements that all its trips read or add to whole."""
        rows = self.rows(wanted)
        region = self.region
        whole = [atom for atom, dim in region.operands() if dim is None]
        whole += [var for var in region.outputs if region.body.dim_of(var) is None]
        size = sum(atom.aval.size for atom in whole)  # type: ignore[attr-defined]
        return max(wanted - self.freed(rows), 0), size * region.body.grain.rows / rows


def remedies(footprint: Footprint, wanted: float) -> list[Remedy]:
    """Returns the regions that promise most, to free so many bytes at the peak."""
    choices = sorted(_choices(footprint), key=lambda choice: choice.rank(wanted))
    return [functools.partial(_dose, choice) for choice in choices[:MOST_TRIED]]


def _choices(footprint: Footprint) -> Iterator[_Choice]:
    at_peak = footprint.at_peak()
    seen = set()
    for live in _seeds(footprint, at_peak):
        aval: Aval = live.var.aval
        for dim in range(getattr(aval, "ndim", 0)):
            shards = footprint.shard_count(live.view, live.var, dim)
            # A shard of the schedule's may be uneven, and a type's is not.
            shards = math.lcm(math.gcd(shards, aval.shape[dim]), avals.shard_count(aval, dim))
            for least in (NEAR * aval.size, 0):
                seed = _Seed(dim, shards, least)
                region = seed.region(live.view, live.var)
                if region is None:
                    continue
                key = tuple((op, *tiled.dims) for op, tiled in region.body.ops.items())
                values = region.tiled_values()
                tiled = sum(each.bytes for each in at_peak if each.var in values)
                if tiled and key not in seen:
                    seen.add(key)
                    yield _Choice(live, seed, region, tiled, footprint.limit)


def _seeds(footprint: Footprint, at_peak: list[Live]) -> list[Live]:
    """The largest kinds of value at the peak, and the largest result of each op round it."""
    kinds: dict[Hashable, Live] = {}
    for live in at_peak:
        if live.view.direct_maker(live.var):
            kinds.setdefault((live.var.aval, id(live.view.jaxpr)), live)
    found = list(kinds.values())[:MOST_SEEDS]
    for view, eqn in footprint.peak_ops():
        results = [Live(view, var, footprint.bytes(view, var)) for var in eqn.outvars]
        if view.bodies(eqn) and results and not any(live.view is view for live in found):
            found.append(max(results, key=lambda live: live.bytes))
    return found


def _dose(choice: _Choice, wanted: float) -> Dose:
    """The same tiles serve each value of the body that is like the seed, as in repeated layers."""
    view, var, _ = choice.live
    maker = view.direct_maker(var)
    assert maker
    index = maker.outvars.index(var)
    rows = choice.rows(wanted)
    share = rows / choice.region.body.grain.rows
    alike = [
        eqn
        for eqn in view.ops([maker.primitive])
        if eqn is not maker and index < len(eqn.outvars) and eqn.outvars[index].aval == var.aval
    ]

    def match(view: View, eqn: core.JaxprEqn) -> Match:
        seed = eqn.outvars[index]
        region = choice.seed.region(view, seed)
        if region is None or (eqn.outvars[0] is not maker.outvars[0] and seed in region.outputs):
            return None
        own_rows = max(round(share * region.body.grain.rows), 1)
        summary = _summary(region, seed, choice.seed.dim, own_rows)
        return Site(functools.partial(build, region, own_rows), summary)

    sites = [(maker.primitive, eqn.outvars[0]) for eqn in (maker, *alike)]
    return Dose(NAME, match, sites, choice.freed(rows))


def _summary(region: TileRegion, seed: core.Var, dim: int, rows: int) -> str:
    grain = region.body.grain
    count = math.ceil(grain.rows / rows)
    size = Tile(grain, 0, rows).size(seed.aval.shape[dim])  # type: ignore[attr-defined]
    return (
        f"Dim {dim} of {avals.short(seed.aval)} is taken in {count} tiles of {size}, each with "
        f"rows from every shard. By hand, that is a lax.scan over such slices, which adds up "
        "their sums and gradients in f32."
    )


def build(region: TileRegion, rows: int, edit: Edit) -> None:
    """Replaces a region by a loop over tiles, each with so many rows of every shard."""
    inputs = region.inputs
    outputs = region.outputs
    at = next(eqn for eqn in region.eqns if id(eqn) not in region.fills)
    with staging.x64_for(aval for eqn in region.eqns for aval in staging.types_of(eqn)):
        results = edit.traced(at, functools.partial(_loop, region, rows, inputs, outputs), inputs)
    for var, atom in zip(outputs, results, strict=True):
        edit.define(var, atom, at)
    for eqn in region.eqns:
        if id(eqn) not in region.fills:
            edit.drop(eqn)
    edit.is_out_of_order = True


def _loop(
    region: TileRegion, rows: int, inputs: list[core.Var], outputs: list[core.Var], *operands: Value
) -> list[Value]:
    grain = region.body.grain
    first = Tile(grain, 0, rows)
    gathered = [_Output(region, var, first) for var in outputs]
    given = dict(zip(inputs, operands, strict=True))
    cut = (pair for pair in region.operands() if isinstance(pair[0], core.Var) and pair[0] in given)
    split = {
        (v, dim): first.by_shard(given[v], dim) for v, dim in dict.fromkeys(cut) if dim is not None
    }

    def one(totals: list[Value], tile: Tile) -> list[Value]:
        values = dict(given)
        OnTile(tile, region.parts, split).run(region.body, region.eqns, values)
        pairs = zip(gathered, totals, strict=True)
        new = [output.added(total, values[output.var], tile) for output, total in pairs]
        return reshards.match_tree(new, map(core.typeof, totals), Why.CARRY)

    trips, rest = divmod(grain.rows, rows)
    totals = [output.start() for output in gathered]
    starts = lax.iota(jnp.int32, trips) * rows
    totals, _ = lax.scan(
        lambda each, start: (one(each, Tile(grain, start, rows)), None), totals, starts
    )
    if rest:
        # Without a barrier, XLA could hold the last tile's values while the loop runs.
        totals, start = loops.barrier((totals, jnp.int32(trips * rows)))
        totals = one(totals, Tile(grain, start, rest))
    return [output.end(total) for output, total in zip(gathered, totals, strict=True)]


class _Output:
    """A result of a region, which the tiles fill or are folded into."""

    def __init__(self, region: TileRegion, var: core.Var, tile: Tile) -> None:
        self.var = var
        self._type: Aval = var.aval
        self._tile = tile
        self._dim = region.body.dim_of(var)
        op = region.body.ops.get(id(region.body.view.direct_maker(var)))
        self._combine = "sum" if var in region.parts else op.combine if op else None

    def start(self) -> Value:
        if self._dim is not None:
            return self._tile.by_shard(replicas.zeros(self._type), self._dim)
        if self._combine == "sum":
            return replicas.zeros(self._type.update(dtype=on_tile.widened(self._type.dtype)))
        zeros = replicas.zeros(self._type)
        if self._combine is None:
            return zeros
        return lax.full_like(zeros, windows.identity(self._combine, zeros))

    def added(self, total: Value, x: Value, tile: Tile) -> Value:
        if self._dim is not None:
            return tile.written(total, x, self._dim)
        # A loop's counter, say, is the same for every tile.
        fold: Callable[..., Value] = _FOLDS.get(self._combine or "", lambda _, x: x)
        return fold(total, x)

    def end(self, total: Value) -> Value:
        if self._dim is not None:
            return lax.collapse(total, self._dim, self._dim + 2)
        return total if total.dtype == self._type.dtype else total.astype(self._type.dtype)
