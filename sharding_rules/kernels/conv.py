"""A convolution of blocks with halos."""

from collections.abc import Mapping, Sequence

from jax import Array, lax

from sharding_rules.ir.rule import Factor
from sharding_rules.ir.spans import Geometry
from sharding_rules.kernels import blocks, halo
from sharding_rules.kernels.shards import Shards


def convolve(
    space: Sequence[Factor],
    geometries: Mapping[int, Geometry],
    groups: Factor,
    shards: Shards,
    image: Array,
    kernel: Array,
) -> Array:
    """`space` and `geometries` go by the order of the spatial dims."""
    params = shards.params
    found = halo.windows(shards, space, geometries)
    image_dims, kernel_dims, _ = (order[2:] for order in params["dimension_numbers"])
    ends = list(halo.padding(params["padding"], found))
    for i, (dim, dilation, stride) in enumerate(
        zip(image_dims, params["lhs_dilation"], params["window_strides"], strict=True)
    ):
        if i in found:
            image = halo.fetch(shards, space[i], image, dim, found[i].span, blocks.zero(image))
        image, ends[i] = _cropped(image, dim, dilation, ends[i])
        # XLA takes an unpadded dim with this dilation and stride for one of its own rewrites
        # of groups, and aborts. An extra output, cut off again, tells them apart.
        if ends[i] == (0, 0) and dilation == kernel.shape[kernel_dims[i]] == stride + 1:
            ends[i] = (0, stride)
    tiling = shards.tiling(groups)
    counts = {
        name: tiling.length
        if tiling and params[name] > 1
        else params[name] // shards.count(groups) or 1
        for name in ("feature_group_count", "batch_group_count")
    }
    out = shards.bind(image, kernel, padding=tuple(ends), **counts)
    return lax.slice(out, (0,) * out.ndim, shards.shapes[0])


def _cropped(
    image: Array, dim: int, dilation: int, ends: tuple[int, int]
) -> tuple[Array, tuple[int, int]]:
    """Does negative padding by a slice, since XLA gets it wrong in a grouped conv (jax 0.10)."""
    low, high = (max(-(end // dilation), 0) for end in ends)
    if low + high >= image.shape[dim]:
        return image, ends
    rest = ends[0] + low * dilation, ends[1] + high * dilation
    return lax.slice_in_dim(image, low, image.shape[dim] - high, axis=dim), rest
