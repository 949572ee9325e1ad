"""Carries a schedule's strategies over to another form or grid, for a search to start from."""

from collections.abc import Mapping

from sharding_rules.cost.schedule import Schedule
from sharding_rules.ir.graph import Graph, Op
from sharding_rules.ir.mesh import Axes
from sharding_rules.ir.options import Options
from sharding_rules.ir.strategy import Strategy


def carried_over(coarser: Schedule, graph: Graph) -> list[Strategy]:
    """Returns the strategies of a schedule for the same program on a grid with further cuts.

    If the schedule is of another form of the program, it returns none.
    """
    if len(coarser.chosen) != len(graph.ops):
        return []
    parts = graph.grid.within(coarser.graph.grid)
    known: dict[tuple[Options, Strategy], Strategy] = {}  # layers repeat their ops
    for op, old in zip(graph.ops, coarser.chosen, strict=True):
        if (op.options, old) not in known:
            known[op.options, old] = resumed(op, old, parts)
    return [known[op.options, old] for op, old in zip(graph.ops, coarser.chosen, strict=True)]


def resumed(op: Op, old: Strategy | None, parts: Mapping[str, Axes] = {}) -> Strategy:
    """Returns an op's strategy that shards as `old` does, with `parts` for any axis now cut.

    No sum waits, as the ops round it may be new.
    """
    options = op.options
    if not old or not old.choice or not options.is_free:
        return options.start
    shapes = [tensor.shape for tensor in (*old.op.operands, *old.op.results)]
    is_same_op = shapes == [tensor.shape for tensor in (*options.operands, *options.results)]
    if not is_same_op or len(old.choice.spec) != len(options.factors):
        return options.start
    spec = tuple(sum((parts.get(axis, (axis,)) for axis in axes), ()) for axes in old.choice.spec)
    found = options.strategies(old.choice._replace(spec=spec, partial=()))
    return old if old in found else next(iter(found), options.start)
