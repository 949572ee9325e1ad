"""Takes pieces of different sizes as slices, so that each can have a tiling of its own."""

import itertools

from jax import Array, lax

from sharding_rules.analyses.view import View
from sharding_rules.private import core
from sharding_rules.rewrites.rewrite import Match, Rewrite, Site, When


def match(view: View, eqn: core.JaxprEqn) -> Match:
    sizes = list(map(int, eqn.params["sizes"]))
    if len(set(sizes)) == 1 or sum(sizes) >= 2**31:  # slices count their rows in int32
        return None

    def slices(x: Array) -> list[Array]:
        ends = itertools.pairwise(itertools.accumulate(sizes, initial=0))
        return [lax.slice_in_dim(x, start, stop, axis=eqn.params["axis"]) for start, stop in ends]

    return Site(lambda edit: edit.replace(eqn, slices))


REWRITE = Rewrite("split as slices", [lax.split_p], match, When.SOLVING)
