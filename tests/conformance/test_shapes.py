from functools import partial

import jax
import jax.numpy as jnp
import numpy as np
from absl.testing import parameterized
from jax import P, lax

from sharding_rules.testing import ConformanceTest
from tests.helpers import XY, floats, make_mesh

BOTH = P("x", "y")


class ReshapeTest(ConformanceTest):
    @parameterized.named_parameters(
        ("unit_dims", (8, 16), BOTH, (1, 8, 1, 16), P(None, "x", None, "y")),
        ("two_splits", (8, 16), BOTH, (2, 4, 4, 4), P("x", None, "y")),
        ("two_merges", (8, 4, 4, 8), P("x", None, "y"), (32, 32), BOTH),
        ("split_and_merge", (8, 4), P("x"), (2, 16), P("x")),
        ("two_axes_part", (8, 16), P(XY), (2, 4, 16), BOTH),
        ("major_dim_fully_sharded", (2, 16), BOTH, (32,), P(XY)),
        ("minor_dim_merges", (8, 16), BOTH, (128,), P(XY)),
        ("minor_dim_alone", (8, 16), P(None, "y"), (128,), P("y")),
        ("axis_straddles_a_split", (8, 16), P("y"), (2, 4, 16), P(None, None, "y")),
        ("shapes_share_little", (12, 8), P(None, "y"), (8, 12), P("y")),
        (
            "trailing_dim_after_a_shuffle",
            (3, 2, 8),
            P(None, None, "y"),
            (2, 3, 8),
            P(None, None, "y"),
        ),
        ("nothing_divides", (4, 3), P("y"), (2, 6), P()),
        ("empty", (8, 0), P("x"), (0, 3, 4), P()),
    )
    def test_reshape(self, old, in_spec, new, out_spec):
        self.assertConforms(
            partial(lax.reshape, new_sizes=new), (floats(*old),), [in_spec], out_spec
        )

    def test_dimensions(self):
        fn = partial(lax.reshape, new_sizes=(16, 8), dimensions=(2, 0, 1))
        self.assertConforms(fn, (floats(4, 2, 16),), [P("x", None, "y")], P("y", "x"))


class BroadcastTest(ConformanceTest):
    @parameterized.named_parameters(
        ("new_dim", lambda x: lax.broadcast_in_dim(x, (8, 3, 16), (0, 2)), BOTH, P("x", None, "y")),
        ("broadcast_to", lambda x: jnp.broadcast_to(x[:, :1], (2, 8, 16)), P(XY), P(None, XY)),
        ("transpose", jnp.transpose, BOTH, P("y", "x")),
        (
            "stack_with_a_constant",
            lambda x: jnp.stack([x, jnp.ones((8, 16))], 1),
            BOTH,
            P("x", None, "y"),
        ),
        ("unstack", lambda x: jnp.unstack(x)[3], BOTH, P("y")),
        ("tile", lambda x: jnp.tile(x, (2, 1)), BOTH, BOTH),
        ("repeat", lambda x: jnp.repeat(x, 3, 1), BOTH, BOTH),
        ("view_as_bytes", lambda x: x.view(np.uint8), BOTH, BOTH),
        ("view_as_complex", lambda x: x.view(np.complex64), P("x"), P("x")),
    )
    def test_unary(self, fn, in_spec, out_spec):
        self.assertConforms(fn, (floats(8, 16),), [in_spec], out_spec)

    @parameterized.named_parameters(
        ("stands", (8, 4, 16), P("y", None, "x"), P("y", None, "x")),
        ("names_an_axis_for_a_unit_dim", (8, 1, 16), BOTH, P("x")),
    )
    def test_out_sharding(self, shape, requested, out_spec):
        def fn(x):
            spec = None if jax.sharding.get_abstract_mesh().empty else requested
            return lax.broadcast_in_dim(x, shape, (0, 2), out_sharding=spec)

        self.assertConforms(fn, (floats(8, 16),), [BOTH], out_spec)


class EdgesTest(ConformanceTest):
    @parameterized.named_parameters(
        ("pad_divides", lambda x: jnp.pad(x, ((0, 0), (1, 3))), BOTH),
        ("pad_no_longer_divides", lambda x: jnp.pad(x, ((0, 0), (1, 2))), P(XY)),
        ("pad_interior", lambda x: lax.pad(x, 7.0, [(0, 0, 0), (1, 0, 1)]), BOTH),
        ("pad_negative", lambda x: lax.pad(x, 0.0, [(-1, 1, 0), (-5, 1, 0)]), BOTH),
        ("pad_by_reflection", lambda x: jnp.pad(x, ((0, 0), (2, 2)), "reflect"), None),
        ("concatenate_with_itself", lambda x: jnp.concatenate([x, 2 * x], 1), BOTH),
        ("concatenate_with_a_constant", lambda x: jnp.concatenate([jnp.ones((8, 4)), x], 1), BOTH),
        (
            "concatenate_no_longer_divides",
            lambda x: jnp.concatenate([jnp.ones((8, 1)), x], 1),
            P(XY),
        ),
        ("split", lambda x: jnp.split(x, [4, 4], 1), BOTH),
        ("flip", lambda x: x[::-1, ::-1], BOTH),
        ("roll", lambda x: jnp.roll(x, (1, -6), (0, 1)), BOTH),
        ("two_rolls", lambda x: jnp.roll(x, 1, 1) + jnp.roll(x, -1, 1), BOTH),
        ("roll_flattened", lambda x: jnp.roll(x, 3), BOTH),
        ("roll_by_a_traced_shift", lambda x: jnp.roll(x, jnp.argmax(x[0]), 1), BOTH),
    )
    def test_edges(self, fn, out_spec):
        self.assertConforms(fn, (floats(8, 16),), [BOTH], out_spec)

    def test_a_flattened_roll_has_stocks_type_where_that_has_one(self):
        args, mesh = (floats(1, 13),), make_mesh((1, 4))
        self.assertConforms(lambda x: jnp.roll(x, 2), args, [P("x")], P(), mesh=mesh)
