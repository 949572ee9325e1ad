import jax
import jax.numpy as jnp
import numpy as np
from absl.testing import parameterized
from jax import P, lax

from sharding_rules.testing import ConformanceTest
from tests.helpers import XY, floats, ints

A, B, C = (floats(8, 16, seed=seed) for seed in range(3))
BOTH = P("x", "y")


class SelectTest(ConformanceTest):
    @parameterized.product(
        [
            dict(in_specs=[P(), BOTH, BOTH], out_spec=BOTH),
            dict(in_specs=[BOTH, P(), None], out_spec=BOTH),
            dict(in_specs=[P("x"), P(None, "y"), P()], out_spec=BOTH),
            dict(in_specs=[P("x"), P(XY), P("x")], out_spec=P(XY)),
            dict(in_specs=[P("y", "x"), BOTH, BOTH], out_spec=BOTH),
        ],
        fn=[lax.select, jnp.where],
    )
    def test_two_cases(self, fn, in_specs, out_spec):
        self.assertConforms(fn, (C > 0, A, B), in_specs, out_spec)

    def test_three_cases(self):
        self.assertConforms(lax.select_n, (ints(3, 8, 16), A, B, C), [P(), BOTH, P(), P("x")], BOTH)

    def test_scalar_predicate(self):
        self.assertConforms(lax.select_n, (np.int32(1), A, B), [P(), BOTH, P()], BOTH)


class ElementwiseTest(ConformanceTest):
    @parameterized.named_parameters(
        ("bias_gives_way", jnp.add, (A, floats(16)), [P(XY), P("y")], P(XY)),
        ("both_axes_stay", jnp.multiply, (A, B), [P("x"), P("y")], P(XY)),
        ("first_wins_a_tie", jnp.maximum, (A, B), [P("y"), P(None, "y")], P("y")),
        ("outer_product", jnp.outer, (floats(8), floats(16)), [P("y"), P("y")], P(None, "y")),
        ("clamp", lax.clamp, (A - 1, B, A + 1), [BOTH, P("y"), P()], P("y")),
        ("iterated", jax.scipy.special.gammainc, (abs(A) + 1, abs(B)), [BOTH, P()], BOTH),
    )
    def test_disagreeing_operands(self, fn, args, in_specs, out_spec):
        self.assertConforms(fn, args, in_specs, out_spec)
