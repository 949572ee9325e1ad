import jax
import jax.numpy as jnp
import numpy as np
from absl.testing import parameterized
from jax import lax

from sharding_rules.analyses import folds
from sharding_rules.analyses.folds import Fold
from tests.rewrites.harness import like, view_of


class FoldTest(parameterized.TestCase):
    @parameterized.named_parameters(
        ("add", lambda c, x: x + c, Fold.SUM),
        ("subtract", lambda c, x: c - x + x * x, Fold.SUM),
        ("scatter", lambda c, x: c.at[1].add(x[0]), Fold.SUM),
        ("through_calls", jax.checkpoint(jax.jit(jnp.add)), Fold.SUM),
        ("in_a_branch", lambda c, x: lax.cond(x[0] > 0, lambda: c + x, lambda: c), Fold.SUM),
        ("in_a_loop", lambda c, x: lax.fori_loop(0, 3, lambda _, t: t + x, c), Fold.SUM),
        ("maximum", lambda c, x: jnp.maximum(x, c), Fold.MAX),
        ("minimum_at_an_index", lambda c, x: c.at[2].min(x[0]), Fold.MIN),
        ("two_ops", lambda c, x: jnp.maximum(c + x, x), None),
        ("two_branches", lambda c, x: lax.cond(x[0] > 0, jnp.add, jnp.maximum, c, x), None),
        ("negated", lambda c, x: x - c, None),
        ("doubled", lambda c, x: c + c, None),
        ("also_read", lambda c, x: c + x * c[0], None),
        ("overwritten", lambda c, x: x, None),
        ("reset_in_a_branch", lambda c, x: lax.cond(x[0] > 0, lambda: c + x, lambda: x), None),
        ("rounded", lambda c, x: (c + x).astype(jnp.bfloat16).astype(c.dtype), None),
        ("scattered_itself", lambda c, x: x.at[np.arange(4)].add(c), None),
    )
    def test_a_carry(self, step, fold):
        self.assertEqual(folds.of(view_of(step, like((4,)), like((4,))), 0, 1).get(0), fold)

    @parameterized.parameters(
        (jnp.add, jnp.bfloat16, None),
        (jnp.maximum, jnp.bfloat16, Fold.MAX),
        (jnp.maximum, np.complex64, None),
        (jnp.bitwise_or, bool, Fold.ANY),
        (jnp.bitwise_or, np.int32, None),
    )
    def test_a_dtype(self, step, dtype, fold):
        view = view_of(step, *[like((4,), dtype=dtype)] * 2)
        self.assertEqual(folds.of(view, 0, 1).get(0), fold)
