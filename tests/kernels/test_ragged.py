"""The rounds of a ragged dot whose rows and groups visit each other."""

from unittest import mock

import jax
import numpy as np
import pytest
from absl.testing import parameterized
from jax import P, lax

from benchmarks.algorithms import visiting_bytes
from sharding_rules import mode
from sharding_rules.kernels import collectives, platform
from sharding_rules.testing import assert_same_values
from tests.helpers import DEAR_LINKS, XY, MeshTest, floats


class VisitTest(MeshTest):
    @parameterized.product(
        sizes=[
            [31, 33] * 7 + [40, 24],
            [31, 40] * 7 + [0, 15],
            [0] * 15 + [512],
            [200, 0, 0, 312] + [0] * 12,
        ],
        is_tpu=[False, True],
        widths=[(64, 256), (32, 16)],
    )
    @pytest.mark.slow
    def test_the_benchmark_counts_every_round(self, sizes, is_tpu, widths):
        sent, permute = [], collectives.permute

        def counted(x, *route):
            jax.debug.callback(lambda: sent.append(x.size * 4))
            return permute(x, *route)

        args = floats(512, widths[0]), floats(16, *widths), np.int32(sizes)
        with jax.set_mesh(None):
            expected = jax.jit(lax.ragged_dot)(*args)
        self.enter_context(mock.patch.object(collectives, "permute", counted))
        self.enter_context(mock.patch.object(platform, "expands_ragged_dot", lambda: not is_tpu))
        self.enter_context(mode("resolve", machine=DEAR_LINKS))
        jax.clear_caches()
        found = jax.jit(lax.ragged_dot, out_shardings=P(XY))(
            self.put(args[0], XY), self.put(args[1], XY), args[2]
        )
        assert_same_values(found, expected, "")
        jax.effects_barrier()
        self.assertEqual(sum(sent) / 8, visiting_bytes(args[2], 8, widths, 4))
