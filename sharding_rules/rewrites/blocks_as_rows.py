"""Moves a sharded table once, where a loop reads or writes one block of it on each trip.

A block lies on a few devices, which would send it to all the others on its trip. As rows of the
loop's `xs` or `ys`, all the blocks can be dealt out by one all-to-all.
"""

import functools

from jax import Array, lax

from sharding_rules.analyses.view import View
from sharding_rules.private import core
from sharding_rules.rewrites.plain_scan import PlainScan
from sharding_rules.rewrites.rewrite import Match, Rewrite, Site


def match(view: View, eqn: core.JaxprEqn) -> Match:
    if not view.bodies(eqn):
        return None
    scan = PlainScan(view, eqn)
    if scan.shards_of_blocks == 1:
        return None

    def loop(*operands: Array) -> list[Array]:
        step = functools.partial(scan.step, operands)
        options = (eqn.params[name] for name in ("length", "reverse", "unroll"))
        last, ys = lax.scan(step, scan.init(operands), scan.xs(operands), *options)
        return scan.results(operands, last, ys)

    return Site(lambda edit: edit.replace(eqn, loop))


REWRITE = Rewrite("blocks as rows of a loop", [lax.scan_p], match)
