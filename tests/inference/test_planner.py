"""Plans and routes. Nothing here needs a device."""

import itertools
import os

import jax
import numpy as np
import pytest
from absl.testing import parameterized
from jax import P, lax
from jax.sharding import AbstractMesh, AxisType

from sharding_rules import infer
from sharding_rules.avals import to_spec
from sharding_rules.ir import resharding, spans
from sharding_rules.ir.mesh import Grid
from sharding_rules.testing import layouts
from tests.helpers import XY, abstract, python

MESH = AbstractMesh((16, 64), XY, (AxisType.Explicit,) * 2)
MATMUL = dict(dimension_numbers=(((1,), (0,)), ((), ())))


def f32(shape, *spec):
    return abstract(MESH, shape, *spec)


def conv(length, padding):
    return infer(
        lax.conv_general_dilated_p,
        f32((1024, length, 8), "x", "y"),
        f32((3, 8, 8)),
        window_strides=(1,),
        padding=[padding],
        lhs_dilation=(1,),
        rhs_dilation=(1,),
        dimension_numbers=lax.ConvDimensionNumbers((0, 2, 1), (2, 1, 0), (0, 2, 1)),
        feature_group_count=1,
        batch_group_count=1,
    )


class InferTest(parameterized.TestCase):
    @parameterized.parameters(1024, 2**20)
    def test_a_halo_does_not_grow_with_the_length(self, length):
        plan = conv(length, (1, 1))
        self.assertEqual((plan.method, plan.bytes), ("halo", 2 * 64 * 8 * 4))
        self.assertEqual(plan.result_specs, (P("x", "y", None),))

    @parameterized.parameters(1024, 2**20)
    def test_a_read_does_not_grow_with_the_length(self, length):
        start = jax.ShapeDtypeStruct((), np.int32)
        plan = infer(
            lax.dynamic_slice_p, f32((1024, length), "x", "y"), start, start, slice_sizes=(1024, 1)
        )
        self.assertEqual((plan.method, plan.bytes), ("masked read + all-reduce", 2 * 63 * 4))
        self.assertEqual(plan.result_specs, (P("x", None),))

    def test_an_axis_that_no_longer_divides_moves_outwards(self):
        plan = conv(1024, (0, 0))
        self.assertEqual((plan.method, plan.result_specs), ("all-to-all", (P(XY, None, None),)))
        self.assertEqual(
            plan.reason, "The shards of y on dim 1 of operand 0 do not fit the result."
        )

    def test_a_dot_gathers_the_weight_even_if_the_batch_is_smaller(self):
        plan = infer(lax.dot_general_p, f32((1024, 64), XY), f32((64, 65536), None, "y"), **MATMUL)
        self.assertEqual(plan.operand_specs, (P(XY, None), P(None, None)))

    def test_out_sharding_turns_a_reduction_into_a_reduce_scatter(self):
        wanted = jax.NamedSharding(MESH, P("y", None))
        plan = infer(
            lax.dot_general_p,
            f32((64, 64), None, "y"),
            f32((64, 64), "y"),
            **MATMUL,
            out_sharding=wanted,
        )
        self.assertEqual((plan.method, plan.bytes), ("reduce-scatter", 63 * 64 * 4))

    def test_a_sorted_dim_is_whole_only_during_the_op(self):
        plan = infer(
            lax.sort_p, f32((1024, 1024), "x", "y"), dimension=1, is_stable=True, num_keys=1
        )
        self.assertEqual((plan.operand_specs, plan.result_specs), ((P(XY, None),), (P("x", "y"),)))

    def test_a_shape_mistake_gets_stocks_error(self):
        with self.assertRaisesRegex(TypeError, "contracting dimensions to have the same shape"):
            infer(lax.dot_general_p, f32((64, 64), "x", "y"), f32((128, 64), "y"), **MATMUL)

    def test_operands_without_a_mesh(self):
        with self.assertRaisesRegex(ValueError, "one mesh with Explicit axes, but got f32"):
            infer(lax.sin_p, np.ones(3, np.float32))

    @pytest.mark.slow
    def test_plans_do_not_depend_on_the_hash_seed(self):
        code = "from tests.inference.test_planner import every_sum; print(every_sum())"
        runs = [python("-c", code, env={**os.environ, "PYTHONHASHSEED": seed}) for seed in "12"]
        self.assertEqual({run.stdout for run in runs}, {f"{every_sum()}\n"})


def every_sum():
    mesh = AbstractMesh((2, 2, 4), tuple("abc"), (AxisType.Explicit,) * 3)
    pairs = itertools.product(list(layouts((16, 4), mesh))[::3], repeat=2)
    return [
        infer(lax.add_p, abstract(mesh, (16, 4), *a), abstract(mesh, (16, 4), *b)) for a, b in pairs
    ]


class RouteTest(parameterized.TestCase):
    @parameterized.parameters(((2, 4),), ((2, 2, 2),), ((2, 3, 4),), ((1, 4, 2),))
    def test_no_route_holds_more_than_its_ends(self, sizes):
        mesh = AbstractMesh(sizes, tuple("abc")[: len(sizes)], (AxisType.Explicit,) * len(sizes))
        grid, shape = Grid(mesh.shape), (48, 48)
        for source, target in itertools.product(
            [to_spec(s, 2) for s in layouts(shape, mesh)], repeat=2
        ):
            passed = [
                tuple(map(grid.splitting, source)),
                *(s.after for s in resharding.between(grid, shape, source, target)),
            ]
            self.assertEqual(passed[-1], tuple(map(grid.splitting, target)))
            self.assertGreaterEqual(
                min(map(grid.shards, passed)), min(grid.shards(source), grid.shards(target))
            )

    def test_dims_too_small_to_pass_through_still_have_a_route(self):
        steps = resharding.between(
            Grid({"x": 2, "y": 4}), (4, 4), (("x",), ("y",)), (("y",), ("x",))
        )
        self.assertEqual([step.kind for step in steps], ["all-gather", "all-to-all", "slice"])


class SpanTest(parameterized.TestCase):
    @parameterized.named_parameters(
        ("one_row_from_each_side", spans.Span(32, 4, -1, 8, 10), 2),
        ("wider_than_a_shard", spans.Span(32, 4, 0, 8, 19), 11),
        ("beyond_every_neighbour", spans.Span(16, 2, -20, 8, 28), 8),
        ("round_the_ring", spans.Span(32, 4, 31, 8, 8, wrap=True), 1),
        ("drifting", spans.Span(32, 4, 0, 7, 7), 3),
    )
    def test_rows(self, span, rows):
        self.assertEqual(spans.rows(span), rows)
