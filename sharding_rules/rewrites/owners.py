"""Gives each matrix an owner, where alike chains of ops work on separate ones, as Muon's do.

The chains become one, on the stacked arrays, and the solver may shard the new dim.
"""

import functools
from collections.abc import Hashable, Sequence

import jax
import jax.numpy as jnp
from jax import Array

from sharding_rules import avals, private
from sharding_rules.analyses import alike_chains
from sharding_rules.analyses.alike_chains import Chains, Column, name
from sharding_rules.analyses.view import View
from sharding_rules.frontend.structure import Solution
from sharding_rules.ir import resharding
from sharding_rules.ir.strategy import Transfer
from sharding_rules.private import core
from sharding_rules.rewrites.edit import Edit
from sharding_rules.rewrites.rewrite import Match, Rewrite, Site
from sharding_rules.tracing import replicas


def match(view: View, eqn: core.JaxprEqn) -> Match:
    """A site is the first heavy op of the first chain."""
    for chains in alike_chains.of(view):
        if next(filter(alike_chains.is_heavy, chains.links))[0] is eqn:
            outputs = _outputs(view, chains)
            if view.solutions and not _may_pay(view.solutions[-1], chains, outputs):
                return None
            return Site(functools.partial(_build, chains, outputs, eqn))
    return None


def _outputs(view: View, chains: Chains) -> list[Column]:
    """The values of the chains that some other op reads."""
    inside = {id(eqn) for link in chains.links for eqn in link}
    found = []
    for column in (column for link in chains.links for column in alike_chains.results(link)):
        if any(id(reader) not in inside for var in column for reader, _ in view.readers(var)):
            found.append(column)
    return found


def _may_pay(solution: Solution, chains: Chains, outputs: Sequence[Column]) -> bool:
    """Whether the chains lose more time, to collectives and repeated work, than owners would."""
    reading, schedule = solution
    grid = schedule.graph.grid
    names = {eqn.outvars[0] for link in chains.links for eqn in link}
    own: dict[int, float] = {}  # for each of their ops, how often the program runs it
    for number, origin in enumerate(reading.origins):
        around = (eqn for eqn in (origin.eqn, *origin.outer) if eqn and eqn.outvars)
        if any(eqn.outvars[0] in names for eqn in around):
            own[number] = schedule.graph.ops[number].region.runs
    runs = min(own.values(), default=1)
    lost = 0.0
    for row in (row for row in schedule.table.rows if row.op in own):
        strategy = schedule.chosen[row.op]
        repeated = 1 - (strategy.shards if strategy.variant else 1) / grid.devices
        time = row.seconds.time
        lost += (time.communication + repeated * time.arithmetic) * row.region.runs / runs
    size = sum(avals.tensor_of(x.aval).nbytes for c in (*chains.inputs, *outputs) for x in c)
    moved = Transfer(resharding.ALL_TO_ALL, grid.splitting(tuple(grid.sizes)), size / grid.devices)
    return lost > schedule.model.communication([moved])


def _build(chains: Chains, outputs: Sequence[Column], at: core.JaxprEqn, edit: Edit) -> None:
    view = edit.view
    count = len(chains.links[0])

    def one_chain(common: Sequence[Array], inputs: Sequence[Array]) -> list[Array]:
        shared = dict(zip(map(id, chains.common), common, strict=True))
        values: dict[Hashable, Array] = dict(zip(map(name, chains.inputs), inputs, strict=True))
        for link in chains.links:
            columns = alike_chains.operands(view, link)
            given = [values[name(c)] if name(c) in values else shared[id(c[0])] for c in columns]
            params = avals.unrequested(link[0].params)
            found = private.bind(link[0].primitive, given, params)
            values.update(zip(map(name, alike_chains.results(link)), found, strict=True))
        return [values[name(column)] for column in outputs]

    def all_chains(*operands: Array) -> list[Array]:
        common = operands[: len(chains.common)]
        starts = range(len(common), len(operands), count)
        stacks = [jnp.stack(replicas.alike(*operands[start : start + count])) for start in starts]
        found = jax.vmap(one_chain, (None, 0))(common, stacks)
        return [x for stack in found for x in jnp.unstack(stack)]

    operands = [*chains.common, *(atom for column in chains.inputs for atom in column)]
    results = edit.traced(at, all_chains, operands)
    for var, atom in zip((var for column in outputs for var in column), results, strict=True):
        edit.define(var, atom, at)
    for eqn in (eqn for link in chains.links for eqn in link):
        edit.drop(eqn)
    edit.is_out_of_order = True


REWRITE = Rewrite("an owner for each matrix", alike_chains.HEAVY, match)
