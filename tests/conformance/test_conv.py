from functools import partial

import jax
import jax.numpy as jnp
from absl.testing import parameterized
from jax import P, lax

from sharding_rules.testing import ConformanceTest
from tests.helpers import XY, YX, floats

SIGNAL, SPACE = floats(8, 32, 8), P("x", "y")
NHWC = ("NHWC", "HWIO", "NHWC")


def conv(x, w, stride=1, padding="SAME", dims=("NWC", "WIO", "NWC"), **params):
    return lax.conv_general_dilated(
        x, w, (stride,) * (x.ndim - 2), padding, dimension_numbers=dims, **params
    )


class ConvTest(ConformanceTest):
    @parameterized.named_parameters(
        ("length_divides", {}, SPACE),
        ("length_shrinks_and_divides", dict(padding="VALID"), SPACE),
        ("length_no_longer_divides", dict(padding=[(1, 1)]), P(XY)),
        ("strided", dict(stride=2), SPACE),
        ("stride_does_not_divide", dict(stride=3), P(XY)),
        ("causal", dict(padding=[(8, 0)], rhs_dilation=(2,)), SPACE),
        ("halo_wider_than_a_shard", dict(rhs_dilation=(6,)), SPACE),
        ("negative_padding", dict(padding=[(-3, -1)]), SPACE),
        ("transposed", dict(padding=[(2, 3)], lhs_dilation=(2,)), SPACE),
        ("shards_start_out_of_phase", dict(padding=[(1, 1)], lhs_dilation=(3,)), SPACE),
        ("batch_groups", dict(batch_group_count=2), SPACE),
        ("stock_types_by_position", dict(dims=("NWC", "WIO", "NCW")), SPACE),
    )
    def test_sharded_length(self, params, out_spec):
        self.assertConforms(
            partial(conv, **params), (SIGNAL, floats(5, 8, 16)), [SPACE, P()], out_spec
        )

    @parameterized.named_parameters(
        ("numpy_kernel", [SPACE, None], SPACE),
        ("two_axes_on_the_length", [P(None, YX), P()], P(None, YX)),
        ("output_features", [P("x"), P(None, None, "y")], P("x", None, "y")),
        ("output_features_alone", [P(), P(None, None, XY)], P(None, None, XY)),
        ("input_features_of_both", [P("x", None, "y"), P(None, "y")], P("x")),
        ("input_features_of_the_image", [P("x", None, "y"), P()], P("x")),
        ("input_features_of_the_kernel", [P("x"), P(None, "y")], P("x")),
        ("fsdp_kernel_is_gathered", [P(XY), P(None, None, "y")], P(XY)),
        ("length_wins_over_features", [SPACE, P(None, None, "y")], SPACE),
    )
    def test_layouts(self, in_specs, out_spec):
        self.assertConforms(conv, (SIGNAL, floats(5, 8, 16)), in_specs, out_spec)

    @parameterized.named_parameters(
        ("depthwise_by_channel", 8, [P("x", None, "y"), P()], P("x", None, "y")),
        ("depthwise_kernel_too", 8, [P("x", None, "y"), P(None, None, "y")], P("x", None, "y")),
        ("by_batch", 2, [P(XY), P()], P(XY)),
        ("by_length", 2, [SPACE, P()], SPACE),
        ("fewer_groups_than_shards", 2, [P("x"), P(None, None, "y")], P(XY)),
    )
    def test_feature_groups(self, groups, in_specs, out_spec):
        fn = partial(conv, feature_group_count=groups)
        self.assertConforms(fn, (SIGNAL, floats(3, 8 // groups, 16)), in_specs, out_spec)

    @parameterized.named_parameters(
        ("rows_and_columns", {}, (3, 3), [P(None, "x", "y"), P()], P(None, "x", "y")),
        ("patches", dict(stride=4, padding="VALID"), (4, 4), [SPACE, P()], SPACE),
        (
            "sharded_taps",
            dict(stride=4, padding="VALID"),
            (4, 4),
            [P("x"), P(None, "y")],
            P("x", None, None, "y"),
        ),
    )
    def test_two_dims(self, params, taps, in_specs, out_spec):
        fn = partial(conv, dims=NHWC, **params)
        self.assertConforms(fn, (floats(8, 16, 16, 3), floats(*taps, 3, 8)), in_specs, out_spec)

    def test_groups_with_negative_padding_which_xla_gets_wrong_on_one_device(self):
        def fn(x, w):
            params = dict(stride=2, dims=("CNW", "OWI", "WNC"), feature_group_count=4)
            if jax.sharding.get_abstract_mesh().empty:
                return conv(
                    jnp.pad(x[..., 1:], ((0, 0), (0, 0), (0, 1))), w, padding="VALID", **params
                )
            return conv(x, w, padding=[(-1, 1)], **params)

        args = floats(4, 8, 24), floats(16, 16, 1)
        self.assertConforms(fn, args, [P(None, "y"), P()], transforms=())

    def test_three_dims(self):
        fn, spec = partial(conv, dims=None), P(None, None, "x", None, "y")
        self.assertConforms(fn, (floats(1, 2, 4, 3, 8), floats(2, 2, 3, 2, 3)), [spec, P()], spec)

    def test_follows_dimension_numbers_where_stock_refuses(self):
        fn = partial(conv, dims=("NWC", "WIO", "NCW"))
        self.assertConforms(fn, (SIGNAL, floats(5, 8, 11)), [SPACE, P()], P("x", None, "y"))

    def test_out_sharding_stands(self):
        def fn(x, w):
            return conv(
                x, w, out_sharding=None if jax.sharding.get_abstract_mesh().empty else P("y", "x")
            )

        self.assertConforms(fn, (SIGNAL, floats(5, 8, 16)), [SPACE, P(None, "y")], P("y", "x"))

    def test_local_conv_that_xla_would_take_for_groups(self):
        def fn(x, w):
            return conv(x, w, padding=[(2, 2)] * 2, lhs_dilation=(2, 2), dims=NHWC)

        self.assertConforms(fn, (floats(2, 4, 4, 8), floats(4, 4, 8, 8)), [SPACE, P()], SPACE)

    @parameterized.parameters((P("x", None, "y"),), (P("x", "y"),), (P(None, XY),))
    def test_per_example_gradients(self, spec):
        def fn(xs, w):
            return jax.vmap(jax.grad(lambda w, x: jnp.sin(conv(x, w)).sum()), (None, 0))(w, xs)

        self.assertConforms(
            fn, (floats(2, 8, 16, 2), floats(3, 2, 4)), [spec, P()], P(spec[0]), transforms=()
        )
