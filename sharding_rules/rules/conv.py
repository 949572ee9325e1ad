"""Convolutions."""

from collections.abc import Iterator, Sequence
from functools import partial

from jax import lax
from jax.core import ShapedArray

from sharding_rules.ir.rule import Dim, Factor, Kind, Rule, whole
from sharding_rules.ir.spans import Geometry
from sharding_rules.kernels import halo
from sharding_rules.kernels.conv import convolve
from sharding_rules.private import Param
from sharding_rules.registry import Results, built_in, register
from sharding_rules.rules.shard_counts import ShardCount, shard_counts


def _flops(lhs: ShapedArray, rhs: ShapedArray, *, results: Results, **params: Param) -> float:
    features = rhs.shape[params["dimension_numbers"].rhs_spec[0]]
    return 2 * results[0].size * rhs.size / (features or 1)


@register(built_in("conv_general_dilated", flops=_flops, contracts=True, sums_in_f32=True))
def conv(
    lhs: ShapedArray, rhs: ShapedArray, *, results: Results, **params: Param
) -> Iterator[Rule]:
    """Batch, groups and output features are parallel, input features a reduction, space a halo."""
    return (_conv(lhs, rhs, results[0], count, **params) for count in shard_counts(lhs, rhs))


def _conv(
    lhs: ShapedArray,
    rhs: ShapedArray,
    result: ShapedArray,
    shard_count: ShardCount,
    *,
    window_strides: Sequence[int],
    padding: Sequence[tuple[int, int]],
    lhs_dilation: Sequence[int],
    rhs_dilation: Sequence[int],
    dimension_numbers: lax.ConvDimensionNumbers,
    feature_group_count: int,
    batch_group_count: int,
    **_: object,
) -> Rule:
    lhs_order, rhs_order, out_order = dimension_numbers
    groups = Factor(size=feature_group_count * batch_group_count)
    features = rhs.shape[rhs_order[0]] // (feature_group_count * batch_group_count)
    batch = Factor(size=result.shape[out_order[0]])
    outputs = Factor(size=features)
    inputs = Factor(Kind.REDUCTION, size=rhs.shape[rhs_order[1]])

    def grouped(factor: Factor, count: int) -> Dim:
        return (groups, factor) if count > 1 else factor

    space = []
    taps = []
    geometries = {}
    for i, (a, b, c) in enumerate(zip(lhs_order[2:], rhs_order[2:], out_order[2:], strict=True)):
        # The gradient of a kernel is a conv whose "kernel" is as long as the image. There the
        # taps are split, not the few outputs.
        by_taps = rhs.shape[b] > result.shape[c] and rhs.shape[b] % shard_count(lhs, a) == 0
        windows = (result.shape[c], window_strides[i])
        rest = (rhs.shape[b], rhs_dilation[i])
        (count, stride), (places, spacing) = (rest, windows) if by_taps else (windows, rest)
        extent = (places - 1) * spacing + 1
        geometries[i] = Geometry(
            lhs.shape[a], count, padding[i][0], lhs_dilation[i], stride, extent
        )
        space.append(halo.factor(geometries[i], kind=Kind.REDUCTION if by_taps else Kind.KERNEL))
        taps.append(space[i] if by_taps else whole())

    out_features = grouped(outputs, feature_group_count * batch_group_count)
    image = [grouped(batch, batch_group_count), grouped(inputs, feature_group_count), *space]
    return Rule(
        operands=[_arranged(image, lhs_order), _arranged([out_features, inputs, *taps], rhs_order)],
        results=[_arranged([batch, out_features, *space], out_order)],
        local=partial(convolve, space, geometries, groups),
        leader=0,
        native=groups.size == 1,  # XLA gathers the batch of a grouped conv
        no_auto=[groups] if groups.size != 1 else [],  # and can put its results in the wrong places
    )


def _arranged(dims: Sequence[Dim], order: Sequence[int]) -> list[Dim]:
    """`dims`, given as batch, feature and space, in the order of an array's own dims."""
    return [dims[list(order).index(d)] for d in range(len(order))]
