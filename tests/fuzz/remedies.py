"""Tiles and recomputes at random, wherever that is allowed and whatever it frees."""

import contextlib
import functools
import random
from unittest import mock

from jax import lax

from sharding_rules.analyses import residuals, tile_regions
from sharding_rules.analyses.footprint import Footprint
from sharding_rules.analyses.view import View
from sharding_rules.rewrites import (
    checkpoints,
    driver,
    fitting,
    redone_layers,
    redone_rows,
    sunk_broadcasts,
    sweep,
    tiles,
)
from sharding_rules.rewrites.rewrite import Rewrite, Site

TAKEN = []
"""The name of each remedy that has been applied."""


def views(view):
    yield view
    for eqn in view.inner_regions:
        for body in view.bodies(eqn):
            yield from views(view.inner(eqn, body))


def some(rng, eqns):
    share = rng.choice([0.5, 0.9, 1])
    return [eqn for eqn in eqns if rng.random() < share]


def tiled(rng, footprint, view, eqn):
    var = rng.choice(eqn.outvars)
    if not getattr(var.aval, "ndim", 0):
        return None
    dim = rng.randrange(var.aval.ndim)
    least = rng.choice([0, 0, var.aval.size])
    region = tile_regions.around(
        view, var, dim, rng.choice([1, 1, 2]), lambda v: v.aval.size >= least
    )
    if region:
        total = region.body.grain.rows
        rows = rng.choice([1, total // 2, rng.randrange(1, total)])
        return functools.partial(tiles.build, region, rows)


def in_loops(rng, footprint, view, eqn):
    if pairs := residuals.loop_pairs(view, eqn):
        redone = [some(rng, residuals.of_loop(footprint, view, pair).eqns) for pair in pairs]
        return functools.partial(redone_rows.build, pairs, redone)


def in_layers(rng, footprint, view, eqn):
    segments = residuals.of_layers(footprint, view, eqn)
    redone = [some(rng, segment.eqns) for segment in segments]
    if any(segment.needed for segment in segments):
        return functools.partial(redone_layers.build, eqn, segments, redone)


def nested(rng, footprint, view, eqn):
    for pair in residuals.loop_pairs(view, eqn):
        if residuals.may_redo(view, pair.forward):
            block = rng.randint(1, pair.forward.params["length"])
            return functools.partial(checkpoints.build, pair, block)


def sunk(rng, footprint, view, eqn):
    site = eqn.primitive is lax.scan_p and sunk_broadcasts.match(0, view, eqn)
    return site and site.build


KINDS = tiled, in_loops, in_layers, nested, sunk


def fitted(rng, kinds, present, start, options, solve):
    best = start
    for _ in range(rng.randint(1, 3)):
        program = View(best.form.jaxpr, options)
        footprint = Footprint(program, best.solution)
        places = [
            (v, e) for v in views(program) for e in v.body.eqns if e.outvars and v.may_rewrite(e)
        ]
        places = rng.sample(places, min(len(places), 40))
        offers = (
            (kind, eqn, kind(rng, footprint, view, eqn))
            for kind in rng.sample(kinds, len(kinds))
            for view, eqn in places
        )
        for kind, eqn, build in offers:
            if build:
                rewrite = Rewrite(
                    kind.__name__, [eqn.primitive], lambda *_, build=build: Site(build)
                )
                jaxpr, notes = sweep.apply(rewrite, program, {eqn.outvars[0]})
                TAKEN.append(kind.__name__)
                best = solve(
                    driver.simplified(driver.Form(jaxpr, (*best.form.notes, *notes)), options)
                )
                break
    return best


@contextlib.contextmanager
def at_random(seed, kinds=KINDS):
    """Every program that is scheduled meanwhile gets up to three remedies of these kinds."""
    with mock.patch.multiple(
        fitting,
        is_needed=lambda _: True,
        fitted=lambda *args: fitted(random.Random(seed), kinds, *args),
    ):
        yield
