from functools import partial

import jax
import numpy as np
from absl.testing import parameterized
from jax import P, lax

from sharding_rules.testing import ConformanceTest
from tests.helpers import XY, YX, floats, ints

X, BOTH = floats(8, 32), P("x", "y")
write = partial(lax.dynamic_update_slice_in_dim, axis=1)


class SliceTest(ConformanceTest):
    @parameterized.named_parameters(
        ("one_row", 1, 21, P("x")),
        ("across_two_shards", 3, 7, P("x")),
        ("divides", 8, 5, BOTH),
        ("large_and_does_not_divide", 19, 5, P(XY)),
        ("negative_start", 3, -5, P("x")),
        ("start_before_the_array", 4, -99, BOTH),
        ("start_past_the_end", 12, 99, BOTH),
        ("whole_dim_with_a_start", 32, 9, BOTH),
        ("empty", 0, 3, BOTH),
    )
    def test_read(self, size, start, out_spec):
        fn = partial(lax.dynamic_slice_in_dim, slice_size=size, axis=1)
        self.assertConforms(fn, (X, np.int32(start)), [BOTH, P()], out_spec)

    @parameterized.named_parameters(
        ("one_row", 1, 13, [BOTH, P("x")], BOTH),
        ("past_the_end_which_xla_drops", 1, 32, [BOTH, P("x")], BOTH),
        ("block_past_the_end", 4, 30, [BOTH, BOTH], BOTH),
        ("wider_than_a_shard", 20, 7, [P(None, YX), None], P(None, YX)),
        ("update_sharded_otherwise", 8, 5, [BOTH, P("y", "x")], BOTH),
        ("into_a_replicated_array", 8, -9, [P(), BOTH], BOTH),
        ("empty", 0, 3, [BOTH, P()], BOTH),
    )
    def test_write(self, size, start, in_specs, out_spec):
        self.assertConforms(
            write, (X, floats(8, size), np.int32(start)), [*in_specs, P()], out_spec
        )

    @parameterized.parameters(False, True)
    def test_a_replicated_window_is_clamped_before_it_is_sharded(self, is_gather):
        def read(x, start):
            numbers = lax.GatherDimensionNumbers((0, 1), (), (1,))
            if is_gather:
                return lax.gather(x, start[None], numbers, (8, 8), mode="clip")
            return lax.dynamic_slice_in_dim(x, start, 8, axis=1)

        with jax.set_mesh(self.mesh):
            fn = jax.jit(lambda *args: jax.reshard(read(*args), P(None, "y")))
            np.testing.assert_array_equal(fn(jax.device_put(X, P()), np.int32(30)), X[:, -8:])

    def test_window_on_two_sharded_dims(self):
        def fn(x, i, j):
            return lax.dynamic_update_slice(x, 2 * lax.dynamic_slice(x, (i, j), (3, 5)), (j, i))

        self.assertConforms(fn, (X, np.uint8(3), np.uint8(250)), [BOTH, P(), P()], BOTH)

    def test_a_gradient_whose_padding_xla_would_split_wrongly(self):
        self.assertConforms(lambda x: x[::4], (floats(4),), [P("y")], P())

    def test_a_window_for_each_row(self):
        def fn(x, starts):
            def swap(row, start):
                return lax.dynamic_update_slice(
                    row, lax.dynamic_slice(row, (start,), (5,)), (start + 6,)
                )

            return jax.vmap(swap)(x, starts)

        self.assertConforms(fn, (X, ints(40, 8, low=-4)), [BOTH, P("x")], BOTH)

    @parameterized.named_parameters(
        ("shifted", np.s_[:, 3:-1], BOTH),
        ("first_half", np.s_[:, :16], BOTH),
        ("strided_whose_gradient_xla_gets_wrong", np.s_[:, 1::2], BOTH),
        ("no_longer_divides", np.s_[:, 1:], P(XY)),
        ("one_column", np.s_[:, -1], P("x")),
        ("one_row", np.s_[3], P("y")),
        ("one_element", np.s_[3, 20], P()),
        ("both_dims", np.s_[1:7, 2:-2], BOTH),
    )
    def test_static(self, index, out_spec):
        self.assertConforms(lambda x: x[index], (X,), [BOTH], out_spec)
