"""The padding of uneven shards, and the offsets of their tilings."""

from functools import partial
from unittest import mock

import jax
import jax.numpy as jnp
import numpy as np
from jax import P, lax

import sharding_rules
from sharding_rules import avals
from sharding_rules.backend import padding, steps
from sharding_rules.cost.schedule import Schedule
from sharding_rules.ir import spans, strategy
from sharding_rules.ir.sharding import Sharding
from sharding_rules.solve import changes
from sharding_rules.testing import ConformanceTest, assert_same_values, poisoned_padding
from tests.conformance.test_uneven import CASES
from tests.fuzz import schedules
from tests.helpers import FAST_LINKS, XY, floats


class PaddingTest(ConformanceTest):
    def setUp(self):
        super().setUp()
        self.enter_context(poisoned_padding())
        self.enter_context(sharding_rules.mode("resolve", machine=FAST_LINKS))

    def test_a_few_rows_join_billions_in_no_time(self):
        with jax.set_mesh(self.mesh):
            x = jax.ShapeDtypeStruct((3 * 2**29,), np.uint8, sharding=P(XY))
            report = sharding_rules.explain(lambda x: jnp.pad(x, (0, 4), "reflect").max(), x)
        self.assertLess(report.total_bytes, 1024)
        span = spans.Span(size=4, shards=4, start=-(2**40), step=1, length=2**41)
        self.assertLen(spans.pieces(span), 9)

    def test_a_few_rows_move_to_an_offset_beyond_int32(self):
        """As they do to be joined to the end of a huge array."""
        near, far = (
            Sharding((("y",),), tilings=tilings)
            for tilings in ((), (spans.Tiling(-3 * 2**30, 2**30, 2**30),))
        )
        task = steps.Run(strategy.reshard(avals.grid_of(self.mesh), (4,), near, far))
        steps.define()
        with jax.set_mesh(self.mesh):
            mesh = self.mesh.abstract_mesh
            stored = jax.core.ShapedArray(
                (2**32,), np.float32, sharding=jax.NamedSharding(mesh, P("y"))
            )
            move = partial(steps.step_p.bind, task=task, mesh=mesh, types=(stored,), holder=None)
            text = jax.jit(move).lower(jax.device_put(floats(4), P("y"))).as_text()
        self.assertIn("<3221225472> : tensor<i64>", text)

    def test_the_padding_of_one_group_reaches_no_other(self):
        """On a CPU, XLA mixes the groups of this conv in float64."""

        def fn(x, w):
            numbers = lax.ConvDimensionNumbers((1, 2, 0), (0, 1, 2), (1, 0, 2))
            return lax.conv_general_dilated(x, w, (1,), [(0, 0)], (3,), (3,), numbers, 7) + 1

        def by_groups(graph, typed, frugal):
            chosen = [
                changes.Changes(typed.model, o, o.start).put(
                    changes.Target(o.sizes.index(7), None), ("y",)
                )
                if 7 in o.sizes
                else o.start
                for o in (op.options for op in graph.ops)
            ]
            return Schedule(graph, typed.lifetimes, typed.model, chosen)

        self.enter_context(jax.enable_x64(True))
        args = floats(24, 1, 7).astype(np.float64), floats(21, 1, 1).astype(np.float64)
        expected = jax.jit(fn)(*args)
        with jax.set_mesh(self.mesh), schedules.made_by(by_groups):
            assert_same_values(jax.jit(fn)(*jax.device_put(args, P())), expected)

    def test_the_poison_is_there(self):
        """A reduction that forgets its mask gives NaN, so the tests above can fail."""
        fn, shape, spec = CASES["shifted"]
        with mock.patch.object(padding, "masked", lambda strategy, shards, index, x: x):
            with jax.set_mesh(self.mesh):
                actual = jax.jit(lambda x: fn(x))(jax.device_put(floats(*shape), spec))
        self.assertTrue(np.isnan(actual).all())
