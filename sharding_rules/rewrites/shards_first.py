"""Keeps a dim sharded where a reshape merges it under another, as tokens are under their pages.

The merged dim is stored with its shards first, and stays so until some op can tell the order.
"""

from jax import lax

from sharding_rules.analyses import order as orders
from sharding_rules.analyses.order import Order
from sharding_rules.analyses.view import View
from sharding_rules.private import core
from sharding_rules.rewrites import reordering
from sharding_rules.rewrites.rewrite import Match, Rewrite, Site


def match(view: View, eqn: core.JaxprEqn) -> Match:
    """A body's merges of the same dims are one site, since their results often meet in one op."""
    merge = orders.of_merge(eqn)
    if merge is None:
        return None
    merges = _merges(view)[merge[1]]
    if merges[0] is not eqn:
        return None
    return Site(lambda edit: reordering.run(edit, set(map(id, merges))))


def _merges(view: View) -> dict[Order, list[core.JaxprEqn]]:
    if _merges not in view.memo:
        found: dict[Order, list[core.JaxprEqn]] = {}
        for eqn in view.ops([lax.reshape_p]):
            if view.may_rewrite(eqn) and (merge := orders.of_merge(eqn)):
                found.setdefault(merge[1], []).append(eqn)
        view.memo[_merges] = found
    return view.memo[_merges]


REWRITE = Rewrite("merged dim with its shards first", [lax.reshape_p], match)
