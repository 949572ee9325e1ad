"""The solver on plain data, with no devices and no jaxprs, against brute force."""

import itertools
import math

import numpy as np
from absl.testing import absltest, parameterized

from sharding_rules.planning import notation, placements
from sharding_rules.planning.factors import Rule
from sharding_rules.planning.layout import Grid, Layout
from sharding_rules.planning.machine import Clock, Link, Machine
from sharding_rules.planning.placements import Placement
from sharding_rules.planning.spans import Frame
from sharding_rules.scheduling import classes, cuts, search
from sharding_rules.scheduling.candidates import Choice, Limits, Options, Role, Split
from sharding_rules.scheduling.costs import Costs
from sharding_rules.scheduling.graph import Graph
from sharding_rules.scheduling.memory import Lifetimes
from sharding_rules.scheduling.schedule import Schedule
from sharding_rules.scheduling.solver import Solver

MACHINE = Machine(flops=1e12, memory=2**40, memory_bandwidth=1e12, link=Link(1e10, 1e-7))
OPS = {"dot": "m k, k n -> m n", "add": "m n, m n -> m n", "transpose": "m n -> n m"}


class Builder:
    def __init__(self, **sizes):
        self.graph = Graph(Grid(sizes))
        self.clock = Clock(MACHINE, sizes, MACHINE.links(sizes, None))

    def shape(self, value):
        return self.graph.values[value].shape

    def argument(self, shape, *spec):
        options = Options(self.graph.grid, [], [Layout(shape, 4, spec)], Role.PORT)
        return self.graph.add(options, [], self.graph.top).results[0]

    def result(self, value, *spec):
        options = Options(self.graph.grid, [Layout(self.shape(value), 4, spec)], [], Role.PORT)
        self.graph.add(options, [value], self.graph.top)

    def op(self, name, *operands):
        shapes = list(map(self.shape, operands))
        shape = {"dot": (shapes[0][0], shapes[-1][1]), "transpose": shapes[0][::-1]}.get(
            name, shapes[0]
        )
        dims = notation.parse(OPS[name]).rule(name, shapes, [shape])
        flops = 2 * math.prod(shape) * shapes[0][1] * (name == "dot")
        rule = Rule(dims.operands, dims.results, flops=flops)
        before, after = ([Layout(s, 4, ((), ())) for s in side] for side in (shapes, [shape]))
        options = Options(
            self.graph.grid, before, after, Role.HEAVY, None, [rule], Limits(False, False)
        )
        return self.graph.add(options, operands, self.graph.top).results[0]

    def solved(self):
        return search.best(self.graph, search.typed(self.graph, self.clock))


def random_graph(seed):
    rng, built = np.random.default_rng(seed), Builder(x=2, y=4)
    specs = [((), ()), (("x",), ("y",)), (("x", "y"), ()), ((), ("y",)), (("y",), ("x",))]

    def spec():
        return specs[rng.integers(len(specs))]

    values = [built.argument(tuple(rng.choice([64, 512], 2).tolist()), *specs[1])]
    for name in rng.choice(list(OPS), 4):
        first = values[rng.integers(len(values))]
        wanted = (
            (built.shape(first)[1], int(rng.choice([64, 512])))
            if name == "dot"
            else built.shape(first)
        )
        alike = [value for value in values if built.shape(value) == wanted]
        others = (
            [] if name == "transpose" else [alike[0] if alike else built.argument(wanted, *spec())]
        )
        values.append(built.op(name, first, *others))
    for value in values[-2:]:
        built.result(value, *spec())
    return built


def every_candidate(options):
    if not options.is_free:
        return [options.typed]
    homes = itertools.product(range(-1, len(options.factors)), repeat=2)
    choices = (
        Choice(
            tuple(
                Split(tuple(a for a, h in zip("xy", home, strict=True) if h == f))
                for f in range(len(options.factors))
            )
        )
        for home in homes
    )
    return list(filter(None, map(options.candidate, choices)))


class SolverTest(parameterized.TestCase):
    def test_against_brute_force(self):
        ratios = []
        for built in map(random_graph, range(8)):
            graph = built.graph
            costs = Costs(graph, Lifetimes(graph), built.clock)
            start = costs.state([op.options.start for op in graph.ops])
            found = costs.total(Solver(costs, search.axis_sets(graph)).solved(start))
            ratios.append(
                found / least_cost(costs, [every_candidate(op.options) for op in graph.ops])
            )
        self.assertLess(max(ratios), 1.2)
        self.assertLess(np.median(ratios), 1 + 1e-9)

    @parameterized.parameters(range(6))
    def test_a_mixture_is_never_dearer_and_the_arrays_agree_with_the_schedule(self, seed):
        built, rng = random_graph(seed), np.random.default_rng(seed)
        graph, lifetimes = built.graph, Lifetimes(built.graph)
        costs = Costs(graph, lifetimes, built.clock)
        options = [every_candidate(op.options) for op in graph.ops]
        for _ in range(20):
            old, new = (costs.state([c[rng.integers(len(c))] for c in options]) for _ in range(2))
            self.assertLessEqual(
                costs.total(costs.mixture(old, new)), costs.total(old) * (1 + 1e-6)
            )
            seconds = Schedule(graph, lifetimes, built.clock, costs.chosen(old)).seconds
            self.assertBetween(costs.total(old) / seconds, 1, 1.1)  # a copy is also written

    @parameterized.parameters(range(20))
    def test_a_cut_is_exact(self, seed):
        rng = np.random.default_rng(seed)
        gains, (ones, zeros) = rng.normal(size=7), rng.integers(7, size=(2, 12))
        pairs = cuts.Pairs(ones, zeros, np.where(rng.random(12) < 0.2, np.inf, rng.random(12)))

        def cost(x):
            return pairs.costs[x[ones] & ~x[zeros]].sum() - gains[x].sum()

        least = min(cost(np.array(x)) for x in itertools.product([False, True], repeat=7))
        self.assertAlmostEqual(cost(cuts.minimise(gains, pairs)), least, places=6)

    def test_it_finds_data_parallelism_and_megatrons_pair(self):
        for batch, weights, collective in ((8192, ((), ()), None), (8, ((), ("y",)), "all-reduce")):
            built = Builder(y=4)
            rows = ("y",) * (collective is None)
            x = built.argument((batch, 512), rows, ())
            up, down = (
                built.argument((512, 2048), *weights),
                built.argument((2048, 512), *weights[::-1]),
            )
            built.result(built.op("dot", built.op("dot", x, up), down), rows, ())
            schedule = built.solved()
            kinds = [t.collective for move in schedule.moves for t in schedule.transfers_of(move)]
            self.assertEqual(kinds, [collective] if collective else [])
            self.assertEqual(sum(c.flops for c in schedule.chosen), 2 * 2 * batch * 512 * 2048 / 4)

    def test_the_number_of_proposals_does_not_grow_with_depth(self):
        def count(depth):
            built = Builder(y=4)
            x = built.argument((64, 64), ("y",), ())
            for _ in range(depth):
                x = built.op("add", x, built.op("dot", x, built.argument((64, 64), (), ())))
            return len(classes.groups(built.graph))

        self.assertEqual(count(4), count(40))


def least_cost(costs, options):
    """Every combination, but for those whose ops alone already cost more than the best so far."""
    graph, best = costs.graph, math.inf
    numbers = [
        [costs.number(op.options, c) for c in each]
        for op, each in zip(graph.ops, options, strict=True)
    ]
    work = {n: costs.candidates[n][1].flops / MACHINE.flops for each in numbers for n in each}
    for state in sorted(itertools.product(*numbers), key=lambda state: sum(map(work.get, state))):
        if sum(map(work.get, state)) >= best:
            break
        best = min(best, costs.total(np.array(state)))
    return best


class PlacementTest(absltest.TestCase):
    GRID = Grid({"x": 2, "y": 4})

    def received(self, shape, source, target):
        steps = placements.route(self.GRID, shape, source, target)
        return [(step.kind, round(step.share * math.prod(shape))) for step in steps if step.share]

    def test_a_shift_of_the_frame_moves_only_its_edge(self):
        even = Placement((("y",), ()))
        shifted = even._replace(frames=(Frame(-1, 256, 258), None))
        self.assertEqual(self.received((1024, 10), even, shifted), [("collective-permute", 20)])
        self.assertEmpty(self.received((1024, 10), shifted, even))

    def test_an_uneven_dim_is_gathered_with_its_padding(self):
        uneven = Placement((("y",),), frames=(Frame.compact(7, 4),))
        self.assertEqual(self.received((7,), uneven, Placement(((),))), [("all-gather", 6)])
