"""Makes values again in the backward pass, where saving them would take too much memory."""

import functools
from collections.abc import Callable, Iterator, Sequence

from sharding_rules import registry
from sharding_rules.analyses import residuals
from sharding_rules.analyses.footprint import Footprint
from sharding_rules.analyses.residuals import Segment
from sharding_rules.analyses.view import View
from sharding_rules.errors import format_bytes
from sharding_rules.private import core
from sharding_rules.rewrites import redone_layers, redone_rows
from sharding_rules.rewrites.edit import Edit
from sharding_rules.rewrites.rewrite import Dose, Remedy, Site
from sharding_rules.solve import saved_values

NAME = "recomputation"

Redone = list[list[core.JaxprEqn]]
"""For each segment, the ops that are run again."""


def remedies(footprint: Footprint, wanted: float) -> Iterator[Remedy]:
    """In each body that holds the peak, gives one for its loops and one for its unrolled layers."""
    for view, peak in footprint.peak_ops():
        if pairs := residuals.loop_pairs(view, peak):
            loops = [residuals.of_loop(footprint, view, pair) for pair in pairs]
            build = functools.partial(redone_rows.build, pairs)
            yield functools.partial(_dose, view, loops, build, "the loop's body")
        if layers := residuals.of_layers(footprint, view, peak):
            build = functools.partial(redone_layers.build, peak, layers)
            yield functools.partial(_dose, view, layers, build, "each layer")


def _dose(
    view: View,
    segments: Sequence[Segment],
    build: Callable[[Redone, Edit], None],
    unit: str,
    wanted: float,
) -> Dose:
    choices, freed = saved_values.chosen([segment.forward for segment in segments], wanted)
    redone = [segment.redone(choice) for segment, choice in zip(segments, choices, strict=True)]
    kept = sum(choice.bytes for choice in choices)
    products = [
        id(eqn) in set(map(id, ops))
        for segment, ops in zip(segments, redone, strict=True)
        for eqn in segment.eqns
        if _is_product(eqn)
    ]
    summary = (
        f"Of {format_bytes(kept + freed)} of saved values, {format_bytes(freed)} are made again in "
        f"the backward pass, with {sum(products)} of {len(products)} products. By hand, that is "
        f"jax.checkpoint on {unit}{_policy(products)}."
    )
    # The edit is of the whole body, so any op of it can be the site. This one names a good line.
    ops = [op for each in redone for op in each if view.direct_maker(op.outvars[0]) is op]
    at = next(
        filter(view.may_rewrite, [*filter(_is_product, ops), *ops, *view.inner_regions]), None
    )
    sites = [(at.primitive, at.outvars[0])] if at and freed else []
    site = Site(functools.partial(build, redone), summary)
    return Dose(NAME, lambda *_: site, sites, freed)


def _is_product(eqn: core.JaxprEqn) -> bool:
    facts = registry.facts_of(eqn.primitive)
    return facts.contracts or facts.is_kernel


def _policy(are_redone: Sequence[bool]) -> str:
    if all(are_redone):
        return ""
    if not any(are_redone):
        return ", with the policy jax.checkpoint_policies.dots_saveable"
    return ", with a policy that saves the other products by name"
