"""The solver on plain data, with no devices and no jaxprs, against the optimum."""

import itertools
import math
from unittest import mock

import numpy as np
import pytest
from absl.testing import absltest, parameterized

from benchmarks import optimum
from sharding_rules import Link, Machine
from sharding_rules.cost.memory import Lifetimes
from sharding_rules.cost.model import CostModel
from sharding_rules.cost.schedule import Schedule
from sharding_rules.ir import notation, sharding
from sharding_rules.ir.graph import Graph
from sharding_rules.ir.mesh import Grid
from sharding_rules.ir.options import Limits, Options, Role
from sharding_rules.ir.rule import Rule
from sharding_rules.ir.sharding import Sharding
from sharding_rules.ir.spans import Tiling
from sharding_rules.ir.variant import Tensor, Work
from sharding_rules.solve import classes, cuts, elimination, search
from sharding_rules.solve.objective import Objective
from sharding_rules.solve.problem import Problem
from sharding_rules.solve.propagation import Propagation
from sharding_rules.solve.solver import Solver

MACHINE = Machine(flops=1e12, memory=2**40, memory_bandwidth=1e12, link=Link(1e10, 1e-7))
OPS = {"dot": "m k, k n -> m n", "add": "m n, m n -> m n", "transpose": "m n -> n m"}


class Builder:
    def __init__(self, **sizes):
        self.graph = Graph(Grid(sizes))
        self.model = CostModel(MACHINE, MACHINE.network_of(sizes, None))

    def shape(self, value):
        return self.graph.values[value].shape

    def argument(self, shape, *spec):
        options = Options(self.graph.grid, [], [Tensor(shape, 4, Sharding(spec))], Role.BOUNDARY)
        return self.graph.add(options, [], self.graph.top).results[0]

    def result(self, value, *spec):
        options = Options(
            self.graph.grid, [Tensor(self.shape(value), 4, Sharding(spec))], [], Role.BOUNDARY
        )
        self.graph.add(options, [value], self.graph.top)

    def op(self, name, *operands):
        shapes = list(map(self.shape, operands))
        shape = {"dot": (shapes[0][0], shapes[-1][1]), "transpose": shapes[0][::-1]}.get(
            name, shapes[0]
        )
        dims = notation.parse(OPS[name]).rule(name, shapes, [shape])
        flops = 2 * math.prod(shape) * shapes[0][1] * (name == "dot")
        rule = Rule(dims.operands, dims.results)
        before, after = (
            [Tensor(s, 4, Sharding(((), ()))) for s in side] for side in (shapes, [shape])
        )
        options = Options(
            self.graph.grid, before, after, Role.HEAVY, None, [rule], Limits(False), Work(flops)
        )
        return self.graph.add(options, operands, self.graph.top).results[0]

    def solved(self):
        return search.best(self.graph, search.typed(self.graph, self.model))


def random_graph(seed, ops=4):
    rng, built = np.random.default_rng(seed), Builder(x=2, y=4)
    specs = [((), ()), (("x",), ("y",)), (("x", "y"), ()), ((), ("y",)), (("y",), ("x",))]

    def spec():
        return specs[rng.integers(len(specs))]

    values = [built.argument(tuple(rng.choice([64, 512], 2).tolist()), *specs[1])]
    for name in rng.choice(list(OPS), ops):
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


def objective_of(built):
    return Objective(Problem(built.graph), Lifetimes(built.graph), built.model)


def gaps(seeds, ops):
    """For each random graph, the cost of the search's schedule over the least that any has."""
    found = []
    for seed in range(seeds):
        built = random_graph(seed, ops)
        objective = objective_of(built)
        start = objective.state([op.options.start for op in built.graph.ops])
        state = Solver(objective, search.axis_sets(built.graph)).solved(start)
        found.append(objective.total(state) / optimum.least_cost(objective, state)[0])
    return np.array(found)


def never_exactly():
    return mock.patch.object(elimination, "MOST_STRATEGIES", 0)


class SolverTest(parameterized.TestCase):
    def test_a_few_ops_are_solved_exactly(self):
        self.assertLess(gaps(40, ops=4).max(), 1.002)

    @parameterized.parameters((300, 4, 1.01, 1.45), (60, 12, 1.04, 1.26))
    @pytest.mark.slow
    def test_the_local_search_alone_is_near_the_optimum(self, seeds, ops, mean, worst):
        with never_exactly():
            found = gaps(seeds, ops)
        self.assertLess(found.mean(), mean)
        self.assertLess(found.max(), worst)

    def test_the_local_search_moves_two_axes_at_once(self):
        with never_exactly():
            self.assertLess(gaps(5, ops=4).max(), 1.02)
            with mock.patch.object(Propagation, "improved", lambda _, state: state):
                self.assertGreater(gaps(5, ops=4).max(), 1.15)

    @parameterized.parameters(range(5))
    def test_the_integer_program_finds_what_brute_force_does(self, seed):
        objective = objective_of(random_graph(seed, 2))
        each = [
            [objective.number(options, s) for s in optimum.every_strategy(options)]
            for options in objective.problem.options
        ]
        least = min(objective.total(np.array(state)) for state in itertools.product(*each))
        value, state = optimum.least_cost(objective)
        np.testing.assert_allclose([value, objective.total(state)], least, rtol=1e-6)

    @parameterized.parameters(range(6))
    def test_a_mixture_is_never_dearer_and_the_arrays_agree_with_the_schedule(self, seed):
        built, rng = random_graph(seed), np.random.default_rng(seed)
        graph, lifetimes = built.graph, Lifetimes(built.graph)
        costs = objective_of(built)
        options = [optimum.every_strategy(op.options) for op in graph.ops]
        for _ in range(20):
            old, new = (costs.state([c[rng.integers(len(c))] for c in options]) for _ in range(2))
            self.assertLessEqual(
                costs.total(costs.mixture(old, new)), costs.total(old) * (1 + 1e-6)
            )
            seconds = Schedule(graph, lifetimes, built.model, costs.chosen(old)).seconds
            self.assertAlmostEqual(costs.total(old) / seconds, 1, places=5)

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
            kinds = [t.collective for edge in schedule.reshards for t in edge.cost.transfers]
            self.assertEqual(kinds, [collective] if collective else [])
            self.assertEqual(
                sum(row.flops for row in schedule.table.rows), 2 * 2 * batch * 512 * 2048 / 4
            )

    def test_the_number_of_proposals_does_not_grow_with_depth(self):
        def count(depth):
            built = Builder(y=4)
            x = built.argument((64, 64), ("y",), ())
            for _ in range(depth):
                x = built.op("add", x, built.op("dot", x, built.argument((64, 64), (), ())))
            return len(classes.groups(Problem(built.graph)))

        self.assertEqual(count(4), count(40))


class ShardingTest(absltest.TestCase):
    GRID = Grid({"x": 2, "y": 4})

    def received(self, shape, source, target):
        steps = sharding.steps_between(self.GRID, shape, source, target)
        return [(step.kind, round(step.share * math.prod(shape))) for step in steps if step.share]

    def test_a_shift_of_the_tiling_moves_only_its_edge(self):
        even = Sharding((("y",), ()))
        shifted = even._replace(tilings=(Tiling(-1, 256, 258), None))
        self.assertEqual(self.received((1024, 10), even, shifted), [("collective-permute", 20)])
        self.assertEmpty(self.received((1024, 10), shifted, even))

    def test_an_uneven_dim_is_gathered_with_its_padding(self):
        uneven = Sharding((("y",),), tilings=(Tiling.compact(7, 4),))
        self.assertEqual(self.received((7,), uneven, Sharding(((),))), [("all-gather", 6)])
