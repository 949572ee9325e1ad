"""Has loops make the large broadcasts that they read, which are then fused and never held.

A derivative moves whatever a `scan` does alike on every trip out of it, such as attention's mask
broadcast to the shape of the scores.
"""

import functools
from collections.abc import Iterator

from jax import lax

from sharding_rules import avals, private
from sharding_rules.analyses.footprint import Footprint
from sharding_rules.analyses.view import View
from sharding_rules.errors import format_bytes
from sharding_rules.private import Value, core, util
from sharding_rules.rewrites import loops
from sharding_rules.rewrites.rewrite import Dose, Match, Remedy, Site

NAME = "broadcasts inside a loop"

LEAST_GROWTH = 4
"""By what factor a broadcast must enlarge its operand."""


def remedies(footprint: Footprint, wanted: float) -> Iterator[Remedy]:
    """Gives one for each body round the peak whose loops read such a broadcast."""
    for view, _ in footprint.peak_ops():
        sites = []
        values = set[int]()
        for scan in view.ops([lax.scan_p]):
            if makers := _broadcasts(view, scan):
                sites.append((scan.primitive, scan.outvars[0]))
                values.update(id(maker.outvars[0]) for maker in makers.values())
        freed = sum(x.bytes for x in footprint.at_peak() if id(view.origin(x.var)) in values)
        if freed:
            dose = Dose(NAME, functools.partial(match, freed), sites, freed, is_free=True)
            yield lambda _, dose=dose: dose  # type: ignore[misc]


def _broadcasts(view: View, scan: core.JaxprEqn) -> dict[int, core.JaxprEqn]:
    """By the slot of each of a scan's constants that is one, the broadcast that makes it."""
    found = {}
    count = private.scan_counts(scan.params)[0] if view.bodies(scan) and scan.outvars else 0
    for slot, atom in enumerate(scan.invars[:count]):
        maker = view.maker(atom)
        if maker and maker.primitive is lax.broadcast_in_dim_p and view.may_rewrite(maker):
            (operand,), (result,) = avals.of_equation(maker)
            if result.size >= LEAST_GROWTH * operand.size:
                found[slot] = maker
    return found


def match(freed: float, view: View, eqn: core.JaxprEqn) -> Match:
    makers = _broadcasts(view, eqn)
    operands = [
        makers[slot].invars[0] if slot in makers else x for slot, x in enumerate(eqn.invars)
    ]

    def loop(*given: Value) -> list[Value]:
        small, init, xs = util.split_list(given, private.scan_counts(eqn.params))

        def step(carry: list[Value], rows: list[Value]) -> list[Value]:
            fixed = list(small)
            for slot, maker in makers.items():
                fixed[slot] = lax.broadcast_in_dim_p.bind(small[slot], **maker.params)
            return loops.evaluated(eqn.params["jaxpr"], [*fixed, *carry, *rows])

        return loops.scan(eqn, step, init, xs)

    summary = (
        f"Broadcasts of {format_bytes(freed)}, which were held for a whole loop, are made on each "
        "trip. By hand, that is jax.checkpoint round the ops that broadcast, as jnp.where does."
    )
    return Site(lambda edit: edit.replace(eqn, loop, operands), summary) if makers else None
