"""Ops that the scheduler may read as simpler ones, between which it is free to move a value.

Each function takes the operands' types, the values of those that are constant indices, and the
op's parameters. It gives the op as a function of its operands, or None to keep it whole.
"""

import itertools
from collections.abc import Callable, Sequence

import jax.numpy as jnp
import numpy as np
from jax import Array, lax
from jax.core import ShapedArray
from jax.extend.core import Jaxpr

from sharding_rules.private import Fn, Param

Types = Sequence[ShapedArray]
Constants = Sequence[np.ndarray | None]
Parts = Fn | None


def fft(types: Types, _: Constants, *, fft_type: lax.FftType, fft_lengths: Sequence[int]) -> Parts:
    """One dim at a time, so that a spectrum can stay sharded the other way."""
    if len(fft_lengths) < 2:
        return None
    is_inverse = fft_type in (lax.FftType.IFFT, lax.FftType.IRFFT)
    first, complex_type = -len(fft_lengths), lax.FftType.IFFT if is_inverse else lax.FftType.FFT

    def leading(x: Array) -> Array:
        return jnp.moveaxis(
            lax.fft(jnp.moveaxis(x, first, -1), complex_type, fft_lengths[:1]), -1, first
        )

    def others(x: Array) -> Array:
        return lax.fft(x, fft_type, fft_lengths[1:])

    return (lambda x: others(leading(x))) if is_inverse else (lambda x: leading(others(x)))


def split(types: Types, _: Constants, *, sizes: Sequence[int], axis: int) -> Parts:
    """As slices, if the pieces differ in size: each can then have a tiling of its own."""
    if len(set(sizes)) == 1:
        return None
    ends = list(itertools.pairwise(itertools.accumulate(map(int, sizes), initial=0)))
    return lambda x: [lax.slice_in_dim(x, start, stop, axis=axis) for start, stop in ends]


def gather(
    types: Types, constants: Constants, *, slice_sizes: Sequence[int], **params: Param
) -> Parts:
    """The read of one block at a constant place, as a slice."""
    numbers = params["dimension_numbers"]
    starts = _corner(types[0], slice_sizes, constants[1], numbers.start_index_map)
    if starts is None or numbers.operand_batching_dims:
        return None
    limits = [start + size for start, size in zip(starts, slice_sizes, strict=True)]
    return lambda x, _: lax.squeeze(lax.slice(x, starts, limits), numbers.collapsed_slice_dims)


def scatter(
    join: Callable[[Array, Array], Array], types: Types, constants: Constants, **params: Param
) -> Parts:
    """The write of one large block at a constant place, as `.at[a:b]` makes, as a masked pad."""
    numbers, (operand, _, update) = params["dimension_numbers"], types
    is_apply = join is replace and not _gives_update(params["update_jaxpr"])
    if is_apply or update.ndim != operand.ndim or numbers.operand_batching_dims:
        return None
    starts = _corner(operand, update.shape, constants[1], numbers.scatter_dims_to_operand_dims)
    write = _block_write(join, operand, update, starts)
    return write and (lambda x, _, update: write(x, update))


def _gives_update(combiner: Jaxpr | None) -> bool:
    """Whether a plain scatter's combiner returns the update, which `.at[].apply`'s does not."""
    return combiner is None or combiner.outvars[0] is combiner.invars[-1]


def dynamic_update_slice(types: Types, constants: Constants) -> Parts:
    """As `scatter`."""
    if any(start is None for start in constants[2:]):
        return None
    starts = _corner(types[0], types[1].shape, np.array(constants[2:]), range(types[0].ndim))
    write = _block_write(replace, types[0], types[1], starts)
    return write and (lambda x, update, *_: write(x, update))


def replace(old: Array, new: Array) -> Array:
    return new


def _corner(
    operand: ShapedArray, sizes: Sequence[int], index: np.ndarray | None, dims: Sequence[int]
) -> list[int] | None:
    """Where a block of these sizes starts, if its one index is constant and in bounds."""
    if index is None or index.ndim != 1:
        return None
    given = dict(zip(dims, index.tolist(), strict=True))
    starts = [given.get(dim, 0) for dim in range(operand.ndim)]
    fits = all(0 <= s <= n - size for s, n, size in zip(starts, operand.shape, sizes, strict=True))
    return starts if fits else None


def _block_write(
    join: Callable[[Array, Array], Array],
    operand: ShapedArray,
    update: ShapedArray,
    starts: list[int] | None,
) -> Parts:
    """A smaller block is left to the op itself, which writes it in place."""
    if (
        starts is None
        or 2 * update.size < operand.size
        or not jnp.issubdtype(operand.dtype, jnp.number)
    ):
        return None
    ends = [
        (s, n - s - size, 0) for s, n, size in zip(starts, operand.shape, update.shape, strict=True)
    ]

    def write(x: Array, block: Array) -> Array:
        inside = lax.full((1,) * x.ndim, True)
        for dim, (low, high, _) in enumerate(ends):
            if low or high:
                shape = [size if d == dim else 1 for d, size in enumerate(x.shape)]
                rows = lax.broadcasted_iota(np.int32, shape, dim)
                inside &= (rows >= low) & (rows < x.shape[dim] - high)
        inside = jnp.broadcast_to(inside, x.shape)
        return lax.select(inside, join(x, lax.pad(block, lax.full((), 0, block.dtype), ends)), x)

    return write
