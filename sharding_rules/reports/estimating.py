"""Adds up the time, arithmetic and memory of a scheduled program."""

import collections
import math

import numpy as np

from sharding_rules import registry
from sharding_rules.compiler import avals, ledger
from sharding_rules.compiler.ledger import Site
from sharding_rules.compiler.programs import Program
from sharding_rules.diagnostics import source
from sharding_rules.reports.estimates import Estimate, Held, Time

_SPANS = 240


def estimate(program: Program, names: list[str]) -> Estimate:
    """Ops count as often as in a report's rows. `names` has the name of each argument."""
    clock, callers = program.schedule.clock, source.call_stack()
    times = collections.defaultdict[source.SourceLine, np.ndarray](lambda: np.zeros(2))
    flops = repeated = 0.0
    for site in ledger.sites(program):
        own, touched = site.program.schedule.work(site.number)
        own = own or _flops_by_hand(site)
        seconds = clock.work(own, touched), site.waiting(clock)
        if any(seconds):
            times[site.line(callers)] += np.multiply(seconds, site.origin.runs)
        flops += own * site.origin.runs
        if plan := site.candidate.plan:
            grid = plan.problem.grid
            shares = grid.count(sum(plan.assignment.values(), ()))
            repeated += own * site.origin.runs * (1 - shares / grid.devices)
    timeline = program.schedule.memory.timeline
    spans = np.array_split(timeline, min(_SPANS, len(timeline)))
    dearest = sorted(times, key=lambda line: -times[line].sum())
    return Estimate(
        machine=clock.machine,
        by_line={line: Time(*times[line].tolist()) for line in dearest},
        flops=flops,
        repeated=repeated / (flops or 1),
        memory=[math.ceil(span.max()) for span in spans],
        largest=[Held(*entry) for entry in ledger.largest_values(program, names)],
    )


def _flops_by_hand(site: Site) -> float:
    """Those of a dot or a conv that has no plan, as inside a `shard_map`."""
    eqn = site.origin.eqn
    if site.candidate.plan or eqn is None or not registry.facts_of(eqn.primitive).accumulates:
        return 0
    operands, results = avals.of_equation(eqn)
    rule = registry.rule_of(eqn.primitive)
    if rule is None or not all(isinstance(n, int) for x in operands for n in x.shape):
        return 0
    return registry.apply(rule, eqn.primitive.name, operands, results, eqn.params).flops
