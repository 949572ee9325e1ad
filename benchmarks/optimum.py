"""The least cost of a graph, from an integer program, by which the solver's search is judged."""

import collections
import itertools

import numpy as np
import scipy

from sharding_rules.solve.elimination import even_strategies


def every_strategy(options):
    """An op's strategies with each axis on any factor or on none, evenly and in mesh order."""
    axes = tuple(axis for axis, size in options.grid.sizes.items() if size > 1)
    return list(dict.fromkeys([options.start, *even_strategies(options, axes)]))


def least_cost(objective, also=None, is_exact=True):
    """Returns the objective's least value at no price on memory, and a state that has it.

    One variable says whether an op has a strategy. For each use, one says whether it takes the
    value from a source's sharding to a target's, and one of each such copy whether it is made.

    Args:
        objective: The program and its costs.
        also: A state whose strategies are allowed beside `every_strategy`, such as the search's.
        is_exact: False solves the linear relaxation, whose value is a lower bound.
    """
    problem = objective.problem
    numbers = [[objective.number(o, s) for s in every_strategy(o)] for o in problem.options]
    if also is not None:
        numbers = [list({*each, own}) for each, own in zip(numbers, also.tolist(), strict=True)]
    costs = np.concatenate(objective.own_costs(numbers)).tolist()
    starts = np.cumsum([0, *map(len, numbers)])
    rows = [(dict.fromkeys(range(a, b), 1), 1, 1) for a, b in itertools.pairwise(starts)]

    def variable(cost):
        costs.append(cost)
        return len(costs) - 1

    def by_sharding(op, side, index):
        found = collections.defaultdict(dict)
        for k, number in enumerate(numbers[op]):
            found[getattr(objective.strategies[number][1], side)[index]][starts[op] + k] = -1
        return found

    for edge_number, edge in enumerate(problem.edges):
        sources, copies = by_sharding(edge.producer, "results", edge.result), {}
        for user, index in edge.users:
            targets = by_sharding(user, "operands", index)
            flows = {}
            for pair in itertools.product(sources, targets):
                cost = objective.reshard_cost(edge_number, *pair)
                flows[pair] = variable(cost if len(edge.users) == 1 else 0)
                if cost and len(edge.users) > 1:
                    copies[pair] = copies.get(pair) or variable(cost)
                    rows.append(({copies[pair]: 1, flows[pair]: -1}, 0, np.inf))
            rows += [(sources[a] | {flows[a, b]: 1 for b in targets}, 0, 0) for a in sources]
            rows += [(targets[b] | {flows[a, b]: 1 for a in sources}, 0, 0) for b in targets]

    terms, lows, highs = zip(*rows, strict=True)
    entries = [(i, j, value) for i, row in enumerate(terms) for j, value in row.items()]
    i, j, values = np.array(entries, np.int32).T
    matrix = scipy.sparse.csr_array((values, (i, j)), (len(rows), len(costs)))
    # HiGHS's tolerances are absolute, so costs are in thousandths of a schedule that is known.
    known = np.array([each[0] for each in numbers]) if also is None else also
    scaled = np.array(costs) / (unit := objective.total(known) / 1000)
    found = scipy.optimize.milp(
        np.minimum(scaled, 2000),
        constraints=(matrix, lows, highs),
        integrality=is_exact * (np.arange(len(costs)) < starts[-1]),
        bounds=(0, 1),
        options={"mip_rel_gap": 1e-9},
    )
    ends = zip(numbers, starts, starts[1:], strict=False)
    return found.fun * unit, np.array([each[found.x[a:b].argmax()] for each, a, b in ends])
