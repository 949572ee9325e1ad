"""Follows a dim through ops, loops and branches, for as long as they could work on tiles of it.

A tile takes the same few rows from each shard. An op can work on one if the dim is a parallel
factor of its rule, or one that it reduces over.
"""

import dataclasses
import heapq
import itertools
import math
from collections.abc import Callable, Iterable, Iterator
from typing import NamedTuple

from jax import lax

from sharding_rules import avals, private, registry
from sharding_rules.analyses import view as views
from sharding_rules.analyses.view import Atom, Passed, View
from sharding_rules.frontend import normal_form, op_options
from sharding_rules.ir.rule import Combine, Factor, Kind, Rule, factors_of
from sharding_rules.kernels import bits
from sharding_rules.private import Aval, core

_OWN = "mark_varying", "order_statistic", "sharded_roll", "take_rows"
"""Our primitives that can be bound on a tile."""


class Grain(NamedTuple):
    """What some related dims have in common: each is `size` runs of elements, in `shards` shards.

    A batch of 32 has the size 32, and so has a dim that merges it with a length.
    """

    size: int
    shards: int

    @property
    def rows(self) -> int:
        """The runs in one shard."""
        return self.size // self.shards

    def shared(self, other: "Grain") -> "Grain | None":
        """Returns the grain of both; None if a shard could then not be cut."""
        grain = Grain(math.gcd(self.size, other.size), math.lcm(self.shards, other.shards))
        return grain if grain.size % grain.shards == 0 and grain.rows > 1 else None


class TiledOp(NamedTuple):
    """How one op works on a tile.

    Attributes:
        dims: For each operand and then each result, the dim that is tiled, or None.
        combine: How the tiles' results are joined, if the op reduces over the dim.
        bodies: For a loop, a branch or a call, how each of its bodies works on the tile.
    """

    dims: list[int | None]
    grain: Grain
    combine: Combine | None = None
    bodies: tuple["TiledBody", ...] = ()


@dataclasses.dataclass(eq=False)
class TiledBody:
    """The ops of a body that a dim has been followed through.

    Attributes:
        ops: By the id of each equation.
        wanted: For each variable that has been reached, the first dim by which it was.
    """

    view: View
    grain: Grain
    ops: dict[int, TiledOp] = dataclasses.field(default_factory=dict)
    wanted: dict[core.Var, int] = dataclasses.field(default_factory=dict)

    def dim_of(self, atom: Atom) -> int | None:
        """Returns the dim along which a value is made in tiles; None if it is made whole."""
        if not isinstance(atom, core.Var):
            return None
        maker = self.view.direct_maker(atom)
        if maker is None:
            return None if atom in self.view.body.constvars else self.wanted.get(atom)
        op = self.ops.get(id(maker))
        return op.dims[len(maker.invars) + maker.outvars.index(atom)] if op else None

    def follow(
        self,
        starts: Iterable[tuple[Atom, int]],
        passes: Callable[[core.Var], bool] = lambda var: True,
        accepts: Callable[[core.JaxprEqn, TiledOp], bool] = lambda eqn, op: True,
    ) -> None:
        """Adds the ops that some dims lead to, forwards and backwards.

        It goes on only from a variable that `passes`, and through an op that it `accepts`.
        """
        # The largest go first. An op may be reached along two dims, as `scores @ x` is.
        pending: list[tuple[int, int, core.Var, int]] = []
        order = itertools.count()

        def add(pairs: Iterable[tuple[Atom, int | None]]) -> None:
            for atom, dim in pairs:
                if dim is not None and type(atom) is not core.Literal:
                    heapq.heappush(pending, (-atom.aval.size, next(order), atom, dim))

        add(starts)
        while pending:
            _, _, var, dim = heapq.heappop(pending)
            if var in self.wanted or not passes(var):
                continue
            self.wanted[var] = dim
            for eqn, slot in self._neighbours(var):
                op = self._through(eqn, slot, dim)
                if op and accepts(eqn, op):
                    self.ops[id(eqn)] = op
                    self.grain = op.grain
                    add(zip((*eqn.invars, *eqn.outvars), op.dims, strict=True))

    def is_consistent(self) -> bool:
        """Whether every value that is made in tiles is read in those. A whole one can be cut."""
        for eqn in self.view.body.eqns:
            op = self.ops.get(id(eqn))
            for slot, atom in enumerate(eqn.invars):
                if self.dim_of(atom) not in (None, op.dims[slot] if op else None):
                    return False
        return True

    def _neighbours(self, var: core.Var) -> Iterator[tuple[core.JaxprEqn, int]]:
        if maker := self.view.direct_maker(var):
            yield maker, len(maker.invars) + maker.outvars.index(var)
        yield from ((eqn, slot) for eqn, slot in self.view.direct_readers(var) if eqn)

    def _through(self, eqn: core.JaxprEqn, slot: int, dim: int) -> TiledOp | None:
        """How an op works on tiles of one of its arrays; None if it cannot, or is known already."""
        known = self.ops.get(id(eqn))
        has_parts = bool(self.view.bodies(eqn)) or registry.facts_of(eqn.primitive).passes_each
        if known and (known.dims[slot] is not None or not has_parts):
            return None
        if eqn.effects or not self.view.may_rewrite(eqn) or not _are_plain(eqn):
            return None
        # The arrays of a loop or a barrier may be unrelated, so it can be reached more than once.
        slots = dict(enumerate(known.dims if known else ())) | {slot: dim}
        slots_found = {index: each for index, each in slots.items() if each is not None}
        if self.view.bodies(eqn):
            return _through_bodies(self.view, eqn, slots_found, self.grain)
        if has_parts or registry.facts_of(eqn.primitive).is_identity:
            return _through_identity(eqn, slots_found, self.grain)
        return _through_rule(eqn, slot, dim, self.grain)


class Link(NamedTuple):
    """An argument or a result of a body, with the slot of the op that runs the body.

    Attributes:
        offset: 1 if the slot has the body's values stacked, and otherwise 0.
    """

    atom: Atom
    slot: int
    offset: int


def links(body: View, eqn: core.JaxprEqn) -> tuple[list[Link], list[Link]]:
    """Returns the links of a body's arguments, and those of its results. A predicate has none."""
    given = zip(body.body.invars, views.passed(eqn, body.is_test), strict=True)
    arguments = [Link(var, slot, int(how is Passed.ROW)) for var, (how, slot) in given]
    results = []
    for index, atom in enumerate([] if body.is_test else body.body.outvars):
        offset = eqn.outvars[index].aval.ndim - atom.aval.ndim  # type: ignore[attr-defined]
        results.append(Link(atom, len(eqn.invars) + index, offset))
    return arguments, results


def carries(eqn: core.JaxprEqn) -> list[tuple[int, int]]:
    """Returns the slots of each carry of a loop: that of its first value, and that of its last."""
    firsts = [slot for how, slot in views.passed(eqn, False) if how is Passed.CARRY]
    return [(slot, len(eqn.invars) + index) for index, slot in enumerate(firsts)]


def rule_of(eqn: core.JaxprEqn) -> Rule | None:
    """Returns the built-in rule that gives an op its type."""
    entry = registry.lookup(eqn.primitive)
    if not entry or not entry.rule or entry.origin == "user":
        return None
    return next(registry.variants(entry.rule, entry.name, *avals.of_equation(eqn), eqn.params))


def _are_plain(eqn: core.JaxprEqn) -> bool:
    """Whether an op's arrays are in device memory, and have no tags."""
    return not any(op_options.is_on_host(x) or avals.is_tagged(x.sharding) for x in _types(eqn))


def _types(eqn: core.JaxprEqn) -> list[Aval]:
    """Those of an op's operands, and then those of its results."""
    return [atom.aval for atom in (*eqn.invars, *eqn.outvars)]


def _through_identity(eqn: core.JaxprEqn, slots: dict[int, int], grain: Grain) -> TiledOp | None:
    if (
        eqn.primitive is not normal_form.alias_p
        and not registry.facts_of(eqn.primitive).passes_each
    ):
        return None
    count = len(eqn.invars)
    dims = [slots.get(index, slots.get(count + index)) for index in range(count)]
    return _with_types(eqn, TiledOp(dims * 2, grain))


def _through_rule(eqn: core.JaxprEqn, slot: int, dim: int, grain: Grain) -> TiledOp | None:
    rule = rule_of(eqn)
    if rule is None:
        return None
    arrays = (*rule.operands, *rule.results)
    factor = factors_of(arrays[slot][dim])[0]
    dims: list[int | None] = []
    for described in arrays:
        holders = [d for d, held in enumerate(described) if factor in factors_of(held)]
        # Only the major factor of a dim has runs of elements.
        if len(holders) > 1 or any(factors_of(described[d])[0] is not factor for d in holders):
            return None
        dims.append(holders[0] if holders else None)
    is_reduced = factor.kind is Kind.REDUCTION
    if any((each is None) != is_reduced for each in dims[len(eqn.invars) :]):
        return None
    if not _may_be_tiled(eqn, rule, factor, dims):
        return None
    size = factor.size or _types(eqn)[slot].shape[dim]
    shared = grain.shared(Grain(size, 1))
    return shared and _with_types(eqn, TiledOp(dims, shared, rule.combine if is_reduced else None))


def _may_be_tiled(eqn: core.JaxprEqn, rule: Rule, factor: Factor, dims: list[int | None]) -> bool:
    """Whether an op gives the same values on any part of a factor, as `on_tile` binds it."""
    facts = registry.facts_of(eqn.primitive)
    if factor.kernel or factor.kind not in (Kind.PARALLEL, Kind.REDUCTION):
        return False
    if eqn.params.get("reduction_order") is not None:
        return False
    if type(eqn.primitive) is registry.OwnPrimitive and eqn.primitive.name not in _OWN:
        return False
    if facts.is_kernel:  # a Pallas kernel has its grid among its parameters
        return rule.native and not facts.names_axes and factor.kind is Kind.PARALLEL
    if rule.combine == "compiler":  # it draws from keys, which may be tiled themselves
        keys = _types(eqn)[0]
        if factor.kind is Kind.REDUCTION or not bits.is_key(keys) or bits.mixes_keys(keys):
            return False
        return dims[0] is not None or is_drawn_by_place(eqn)
    if eqn.primitive is lax.tile_p:
        return dims[0] is not None
    return factor.kind is Kind.PARALLEL or rule.combine in ("sum", "max", "min")


def is_drawn_by_place(eqn: core.JaxprEqn) -> bool:
    """Whether an op gives random bits that depend only on their key and their flat index."""
    if eqn.primitive.name != "random_bits":
        return False
    with eqn.ctx.manager:
        is_by_place = private.config.threefry_partitionable.value
    return bool(is_by_place) and _types(eqn)[0].dtype.name == "key<fry>"


def _with_types(eqn: core.JaxprEqn, op: TiledOp) -> TiledOp | None:
    """An op with a grain under which its types, and so its pins, also hold for a tile."""
    tiled = [(x, dim) for x, dim in zip(_types(eqn), op.dims, strict=True) if dim is not None]
    if any(aval.shape[dim] >= 2**31 for aval, dim in tiled):  # a tile's start is an int32
        return None
    counts = (avals.shard_count(aval, dim) for aval, dim in tiled)
    grain = op.grain.shared(Grain(op.grain.size, math.lcm(*counts)))
    return grain and op._replace(grain=grain)


def _through_bodies(
    view: View, eqn: core.JaxprEqn, slots: dict[int, int], grain: Grain
) -> TiledOp | None:
    """Follows some slots through all of an op's bodies, until no more are reached."""
    if eqn.params.get("branches_platforms") is not None:
        return None
    bodies = [TiledBody(view.inner(eqn, body), grain) for body in view.bodies(eqn)]
    ends = [(body, list(itertools.chain(*links(body.view, eqn)))) for body in bodies]
    count = 0
    while count < len(slots):
        count = len(slots)
        for body, own in ends:
            starts = [
                (link.atom, slots[link.slot] - link.offset) for link in own if link.slot in slots
            ]
            if any(dim < 0 for _, dim in starts):  # that is the dim that a scan steps through
                return None
            body.grain = grain
            body.follow(starts)
            grain = body.grain
            for link in own:
                if (dim := body.dim_of(link.atom)) is not None:
                    if slots.setdefault(link.slot, dim + link.offset) != dim + link.offset:
                        return None
        for pair in carries(eqn):
            found = {slots[slot] for slot in pair if slot in slots}
            if len(found) > 1:
                return None
            slots.update((slot, dim) for slot in pair for dim in found)
    if not all(body.is_consistent() for body in bodies):
        return None
    dims = [slots.get(slot) for slot in range(len(eqn.invars) + len(eqn.outvars))]
    return _with_types(eqn, TiledOp(dims, grain, None, tuple(bodies)))
