"""Ops that the scheduler may read as simpler ones, between which it is free to move a value.

Each function takes the operands' types, what is known of those that are indices, and the op's
parameters. It gives the op as a function of its operands, or None to keep it whole.
"""

import itertools
from collections.abc import Callable, Sequence
from typing import NamedTuple

import jax.numpy as jnp
import numpy as np
from jax import Array, lax
from jax.core import ShapedArray
from jax.extend.core import Jaxpr, Primitive

from sharding_rules import avals
from sharding_rules.kernels.indexing import Numbers
from sharding_rules.private import Fn, Param


class Ramps(tuple[int | None, ...]):
    """For each column of some indices, the dim along which it is 0, 1, 2 and so on, or None."""


Types = Sequence[ShapedArray]
Constants = Sequence[np.ndarray | Ramps | None]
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
    """The read of one block at a constant place, as a slice. A ramp of indices is a batch dim."""
    numbers = params["dimension_numbers"]
    if batched := _batched(types, constants[1], Numbers.of(numbers), slice_sizes):
        dims, sizes = lax.GatherDimensionNumbers(*batched.numbers), (*slice_sizes, 1)

        def read(x: Array, indices: Array) -> Array:
            x, indices = batched.operands(x, indices)
            options = {name: params[name] for name in ("mode", "fill_value")}
            return lax.expand_dims(
                lax.gather(x, indices, dims, sizes[: x.ndim], **options), batched.units
            )

        return read
    starts = _corner(types[0], slice_sizes, constants[1], numbers.start_index_map)
    if starts is None or numbers.operand_batching_dims:
        return None
    limits = [start + size for start, size in zip(starts, slice_sizes, strict=True)]
    return lambda x, _: lax.squeeze(lax.slice(x, starts, limits), numbers.collapsed_slice_dims)


def scatter(
    primitive: Primitive, join: Callable[[Array, Array], Array], types: Types, constants: Constants,
    **params: Param,
) -> Parts:  # fmt: skip
    """The write of one large block at a constant place, as `.at[a:b]` makes, as a masked pad.

    A ramp of indices is a batch dim.
    """
    numbers, (operand, _, update) = params["dimension_numbers"], types
    sizes = Numbers.of(numbers).window_sizes(operand.ndim, update.shape)
    if batched := _batched(types, constants[1], Numbers.of(numbers), sizes):
        dims = lax.ScatterDimensionNumbers(*batched.numbers)
        changes = {"dimension_numbers": dims, "indices_are_sorted": False}

        def update_each(x: Array, indices: Array, new: Array) -> Array:
            operands = *batched.operands(x, indices), lax.squeeze(new, batched.units)
            return primitive.bind(*operands, **{**params, **changes}).reshape(x.shape)

        return update_each
    is_apply = join is replace and not _gives_update(params["update_jaxpr"])
    if is_apply or update.ndim != operand.ndim or numbers.operand_batching_dims:
        return None
    starts = _corner(operand, update.shape, constants[1], numbers.scatter_dims_to_operand_dims)
    write = _block_write(join, operand, update, starts)
    return write and (lambda x, _, update: write(x, update))


class _Batched(NamedTuple):
    """A gather or a scatter with batch dims in place of some columns of its indices.

    Attributes:
        numbers: Its dimension numbers.
        columns: Those that are left. If none is, the operand gets a last dim of size 1 to index.
        units: The dims of size 1 that its slices no longer have.
    """

    numbers: Numbers
    columns: list[int]
    units: list[int]

    def operands(self, x: Array, indices: Array) -> tuple[Array, Array]:
        if not self.columns:
            return x[..., None], jnp.zeros_like(indices[..., :1])
        return x, jnp.concatenate([indices[..., c : c + 1] for c in self.columns], -1)


def _batched(
    types: Types, ramps: object, numbers: Numbers, sizes: Sequence[int]
) -> _Batched | None:
    """Finds the columns that run through a sharded dim in step with a dim of the indices."""
    (operand, indices, *_), pairs = types, dict[int, int]()
    for dim, ramp in zip(
        numbers.index_map, ramps if isinstance(ramps, Ramps) else (), strict=False
    ):
        if ramp is None or ramp in (*numbers.index_batch, *pairs.values()) or sizes[dim] != 1:
            continue
        is_sharded = avals.shard_count(operand, dim) * avals.shard_count(indices, ramp) > 1
        if is_sharded and operand.shape[dim] == indices.shape[ramp]:
            pairs[dim] = ramp
    if not pairs:
        return None
    windows = numbers.windows(operand.ndim)
    units = sorted(windows[dim] for dim in pairs if dim in windows)
    columns = [c for c, dim in enumerate(numbers.index_map) if dim not in pairs]
    extra = (operand.ndim,) * (not columns)
    batch = sorted([*zip(numbers.operand_batch, numbers.index_batch, strict=True), *pairs.items()])
    changed = Numbers(
        tuple(d - sum(unit < d for unit in units) for d in numbers.window_dims if d not in units),
        (*(dim for dim in numbers.collapsed if dim not in pairs), *extra),
        (*(numbers.index_map[c] for c in columns), *extra),
        *zip(*batch, strict=True),
    )
    return _Batched(changed, columns, units)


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
    operand: ShapedArray, sizes: Sequence[int], index: object, dims: Sequence[int]
) -> list[int] | None:
    """Where a block of these sizes starts, if its one index is constant and in bounds."""
    if not isinstance(index, np.ndarray) or index.ndim != 1:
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
