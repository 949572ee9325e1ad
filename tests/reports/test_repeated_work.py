"""Work that devices repeat has a cause."""

import json

import jax
import jax.numpy as jnp
from absl.testing import parameterized
from jax import P
from jax._src.cudnn import fused_attention_stablehlo as cudnn
from jax.sharding import AbstractMesh, AxisType

from sharding_rules import explain, mode
from tests.helpers import DEAR_LINKS, XY, abstract

MESH = AbstractMesh((2, 4), XY, (AxisType.Explicit,) * 2)
MIXED = AbstractMesh((2, 4), XY, (AxisType.Explicit, AxisType.Auto))


def beside(fn):
    """Another array is sharded on every axis, so the schedule may use them all."""
    return lambda x, other: (fn(x), -other)


def square(x):
    return x @ x


def dropped(x):
    return cudnn.dot_product_attention(x, x, x, dropout_rate=0.1)


class RepeatedWorkTest(parameterized.TestCase):
    @parameterized.named_parameters(
        ("idle_axis", square, (MESH, "x"), {}, "No array is sharded on the axis y"),
        ("whole", jnp.linalg.eigvalsh, (MESH, XY), {}, "It needs every dim whole"),
        ("dear", square, (MESH, XY), dict(machine=DEAR_LINKS), "over the axes x, y that is worth"),
        ("unscheduled", square, (MESH, XY), dict(schedule=False), "these ops are not scheduled"),
        ("auto", square, (MIXED, "x"), {}, "moves no axis beside an Auto one"),
    )
    def test_the_reason(self, fn, other, settings, reason):
        mesh, axes = other
        with mode("resolve", **settings):
            report = explain(beside(fn), abstract(mesh, (8192, 8192)), abstract(mesh, (8,), axes))
        self.assertIn(reason, report.repeats[0].reason)
        self.assertAlmostEqual(sum(r.share for r in report.repeats), report.repeated_share, 2)
        self.assertRegex(
            report.to_text(400), r"Causes:\n  \d+% of the work is repeated, most of it"
        )
        self.assertIn("of the work is repeated", report.to_html())
        self.assertEqual(
            json.loads(json.dumps(report.to_dict()))["repeats"][0]["op"], report.repeats[0].op
        )

    def test_sizes_that_leave_no_room(self):
        matrices = abstract(MESH, (2, 4096, 4096), "x")
        report = explain(beside(jnp.linalg.eigvalsh), matrices, abstract(MESH, (8,), XY))
        repeat = report.repeats[0]
        self.assertEqual((repeat.op, repeat.source.file), ("eigh", __file__))
        self.assertIn("dims of sizes (2), and those have no room for the axis y", repeat.reason)

    def test_attention_with_dropout(self):
        x = abstract(MESH, (8, 4096, 8, 64), XY, dtype=jnp.bfloat16)
        self.assertEqual(explain(dropped, x).repeats[0].reason, "It needs every dim whole.")

    def test_with_nothing_sharded_a_cause_saves_what_it_says(self):
        def seconds(spec):
            return explain(jnp.dot, abstract(MESH, (2**16, 4096), *spec), w).seconds

        w = abstract(MESH, (4096, 4096))
        cause = explain(jnp.dot, abstract(MESH, (2**16, 4096)), w).causes[0]
        self.assertEqual(cause.name, "the argument a")
        self.assertAlmostEqual(cause.seconds / (seconds(()) - seconds(cause.spec)), 1, delta=0.5)

    def test_divided_work_has_none(self):
        report = explain(lambda x: jax.reshard(square(x), P(XY)), abstract(MESH, (8192, 8192), XY))
        self.assertEmpty(report.repeats)
