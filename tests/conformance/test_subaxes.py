"""A mesh axis may lie across two factors, as over key heads and the queries that share each."""

import pickle
from functools import partial

import jax
import jax.numpy as jnp
import pytest
from absl.testing import parameterized
from jax import P
from jax.sharding import AbstractMesh, AxisType

import sharding_rules
from sharding_rules.testing import ConformanceTest
from tests.fuzz import schedules
from tests.helpers import abstract, collectives, floats, make_mesh

attention = partial(jax.nn.dot_product_attention, is_causal=True)


def projected(x, wq, wk, size=8):
    q, k = ((x @ w).reshape(*x.shape[:2], -1, size) for w in (wq, wk))
    return attention(q, k, jnp.tanh(k))


def across_groups(x):
    groups = x.reshape(2, 6, -1)
    mixed = jnp.cumsum(groups, 1) + groups.max(1, keepdims=True) + groups[::-1].sum(0)
    return jnp.pad(mixed, ((0, 0), (1, 0), (0, 0)))[:, :-1].reshape(x.shape), groups.argmax(1)


class SubAxesTest(ConformanceTest):
    def test_query_heads_read_fewer_key_heads_and_nothing_moves(self):
        args = floats(2, 32, 8, 8), floats(2, 32, 2, 8), floats(2, 32, 2, 8, seed=1)
        specs = [P("x", None, "y"), P("x"), P("x")]
        self.assertConforms(attention, args, specs, specs[0])
        with jax.set_mesh(self.mesh):
            self.assertEmpty(collectives(attention, *jax.device_put(list(args), specs)))

    def test_shards_that_share_a_key_head_gather_no_more_than_that(self):
        mesh, args = make_mesh((1, 8)), (floats(1, 64, 16), floats(16, 64), floats(16, 16))
        specs = [P(), P(None, "y"), P(None, "y")]
        self.assertConforms(projected, args, specs, mesh=mesh, transforms=("grad",))
        llama = AbstractMesh((16,), ("y",), (AxisType.Explicit,))
        x, weights = (1, 4096, 4096), [abstract(llama, (4096, n), None, "y") for n in (4096, 1024)]
        with sharding_rules.mode("resolve", machine="v5p"):
            fn = partial(projected, size=128)
            report = sharding_rules.explain(fn, abstract(llama, x), *weights)
        self.assertEqual(list(report.by_collective), ["all-gather"])
        self.assertLessEqual(report.total_bytes, 4096 * 128 * 4)  # one key head
        self.assertEqual(list(report.by_axis), ["y"])
        self.assertEqual(pickle.loads(pickle.dumps(report)).to_dict(), report.to_dict())

    @parameterized.parameters(range(6))
    @pytest.mark.slow
    def test_random_schedules(self, seed):
        with schedules.at_random(seed):
            self.assertConforms(across_groups, (floats(12, 8),), [P("y", "x")], transforms=())
