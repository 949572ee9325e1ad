from functools import partial

import jax
import jax.numpy as jnp
import numpy as np
from absl.testing import absltest, parameterized
from jax import P, lax

from sharding_rules.testing import ConformanceTest
from tests.helpers import XY, floats, ints

TABLE, BOTH = floats(64, 8), P("x", "y")


class GatherTest(ConformanceTest):
    @parameterized.named_parameters(
        ("sharded_ids", [P(), P("x")], P("x")),
        ("numpy_table", [None, P("x")], P("x")),
        ("by_features", [P(None, "y"), P("x")], P("x", None, "y")),
        ("by_vocabulary", [P("y"), P("x")], P("x")),
        ("vocabulary_and_ids_share_an_axis", [P("y"), P(XY)], P(XY)),
    )
    def test_embedding(self, in_specs, out_spec):
        self.assertConforms(
            lambda table, ids: jnp.asarray(table)[ids], (TABLE, ints(64, 8, 2)), in_specs, out_spec
        )

    @parameterized.product(mode=["fill", "clip", "wrap"], dtype=[np.int32, np.uint8])
    def test_indices_out_of_range(self, mode, dtype):
        ids = np.array([-1, 3, 64, 63, 200, -70]).astype(dtype)
        self.assertConforms(
            partial(jnp.take, axis=0, mode=mode), (TABLE, ids), [P("y", "x"), P()], P(None, "x")
        )

    @parameterized.named_parameters(
        ("permuted_columns", lambda x: x[:, np.arange(8)[::-1]], BOTH),
        (
            "along_an_axis",
            lambda x: jnp.take_along_axis(x, jnp.argmax(x, 1, keepdims=True), 1),
            P("x"),
        ),
        ("diagonal", jnp.diagonal, None),
        ("searchsorted", lambda x: jnp.searchsorted(jnp.sort(x[:, 0]), x), BOTH),
        ("nonzero", lambda x: jnp.nonzero(x > 1, size=16), None),
    )
    def test_numpy(self, fn, out_spec):
        self.assertConforms(fn, (TABLE,), [BOTH], out_spec)

    @parameterized.parameters("clip", "fill")
    def test_windows_that_straddle_shards(self, mode):
        numbers = lax.GatherDimensionNumbers((0, 2), (), (1, 0))
        fn = partial(lax.gather, dimension_numbers=numbers, slice_sizes=(5, 3), mode=mode)
        starts = np.array([[1, 30], [6, 2], [-1, 0], [3, 59]], np.int32)
        self.assertConforms(fn, (TABLE, starts), [BOTH, P()], P())

    @absltest.skipIf(jax.__version_info__ < (0, 12), "one_hot has no out_sharding")
    def test_one_hot_with_an_out_sharding_that_the_indices_lack(self):
        def fn(ids):
            spec = None if jax.sharding.get_abstract_mesh().empty else BOTH
            return jax.nn.one_hot(ids, 8, out_sharding=spec)

        self.assertConforms(fn, (ints(8, 8),), [P("y")], BOTH)


class ScatterTest(ConformanceTest):
    @parameterized.product(
        how=["set", "add", "subtract", "multiply", "min", "max"],
        in_specs=[[P("y"), P("x"), P("x")], [P(None, "y"), P(XY), P()]],
    )
    def test_rows(self, how, in_specs):
        def fn(table, ids, rows):
            return getattr(table.at[ids], how)(rows, mode="drop", unique_indices=True)

        ids = np.array([5, 63, 17, 99, 0, -2, 31, 32], np.int32)
        self.assertConforms(fn, (TABLE, ids, floats(8, 8)), in_specs, None, transforms=("grad",))

    @parameterized.named_parameters(
        ("column", lambda x: x.at[:, 0].set(0.0), BOTH),
        (
            "column_of_a_sliced_constant",
            lambda x: (0 * x + 1) * (jnp.ones_like(x) * TABLE).at[:, 0].set(0.0),
            BOTH,
        ),
        ("interior", lambda x: x.at[1:-1, 1:-1].set(x[2:, 2:]), BOTH),
        ("strided", lambda x: x.at[::2, ::3].add(1.0), BOTH),
        ("repeated_indices", lambda x: x.at[np.array([1, 40, 1])].add(x[:3]), BOTH),
        ("segment_sum", lambda x: jax.ops.segment_sum(x, jnp.arange(64) % 3, 3), P(None, "y")),
        ("bincount", lambda x: jnp.bincount((x > 0).sum(1), jnp.ones(64), length=9), P()),
    )
    def test_numpy(self, fn, out_spec):
        self.assertConforms(fn, (TABLE,), [BOTH], out_spec)
