"""Has each device join its own shards, where sharded arrays are joined, worked on and parted.

The joined dim is stored with its shards first, and stays so until some op can tell the order.
"""

from collections.abc import Iterator

from jax import lax

from sharding_rules import avals, private
from sharding_rules.analyses import order as orders
from sharding_rules.analyses import parallel_dims
from sharding_rules.analyses.view import Atom, View
from sharding_rules.private import core
from sharding_rules.rewrites import reordering, ties
from sharding_rules.rewrites.rewrite import Match, Rewrite, Site

_STARTS = lax.concatenate_p, lax.tile_p


def match(view: View, eqn: core.JaxprEqn) -> Match:
    """A body's joins to one size are one site, since their results often meet in one op.

    A scan is a site too, if it may save what its body has joined for a backward loop.
    """
    starts: set[int] = set()
    if eqn.primitive is lax.scan_p and len(eqn.outvars) > private.scan_counts(eqn.params)[1]:
        starts.update(_within(view, eqn))
    for alike in _joins(view).values():
        if alike[0] is eqn:
            starts.update(start for join in alike for start in _starts(view, join))
    return Site(lambda edit: reordering.run(edit, starts)) if starts else None


def _within(view: View, region: core.JaxprEqn) -> Iterator[int]:
    """The ids of the ops to start from, in the bodies of a region and in theirs."""
    for body in view.bodies(region):
        inner = view.inner(region, body)
        for alike in _joins(inner).values():
            yield from (start for join in alike for start in _starts(inner, join))
        for nested in inner.inner_regions:
            yield from _within(inner, nested)


def _starts(view: View, join: core.JaxprEqn) -> list[int]:
    """The ids of a join, and of the reshapes that flatten its operands."""
    dim, _ = reordering.runs_of(join) or (0, [])
    merges = (_merge_of(view, atom, dim) for atom in join.invars)
    return [id(join), *(id(merge) for merge in merges if merge)]


def _merge_of(view: View, atom: Atom, dim: int) -> core.JaxprEqn | None:
    maker = view.maker(atom)
    if maker and maker.primitive is lax.convert_element_type_p:  # to the dtype of all the pieces
        maker = view.maker(maker.invars[0])
    merge = orders.of_merge(maker)
    return maker if merge and merge[0] == dim else None


def _joins(view: View) -> dict[int, list[core.JaxprEqn]]:
    """By the size of the joined dim, a body's joins that are worth a trial."""
    if _joins not in view.memo:
        found: dict[int, list[core.JaxprEqn]] = {}
        for eqn in view.ops(_STARTS):
            runs = reordering.runs_of(eqn) if view.may_rewrite(eqn) else None
            if runs and _is_worth_trying(view, eqn, *runs):
                found.setdefault(sum(runs[1]), []).append(eqn)
        view.memo[_joins] = found
    return view.memo[_joins]


def _is_worth_trying(view: View, join: core.JaxprEqn, dim: int, sizes: list[int]) -> bool:
    """Whether a join is along a sharded dim, and some op could take its result in any order."""
    count = max(avals.shard_count(aval, dim) for aval in avals.of_equation(join)[0])
    order = orders.Order(tuple(map(orders.Piece.plain, sizes)), count)
    if count == 1 or order.is_true or sum(sizes) >= 2**30:
        return False
    for reader, slot in view.readers(join.outvars[0]):
        if reader is None:
            continue
        is_special = reader.primitive in (lax.concatenate_p, lax.split_p, *ties.SEARCHES)
        if is_special or view.bodies(reader) or parallel_dims.places(reader, slot, dim):
            return True
    return False


REWRITE = Rewrite("join of each device's own shards", [*_STARTS, lax.scan_p], match)
