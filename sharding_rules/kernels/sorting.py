"""A sort along a sharded dim, and the values at some ranks of one."""

import functools
from collections.abc import Sequence

import jax.numpy as jnp
import numpy as np
from jax import Array, lax

from sharding_rules import private
from sharding_rules.ir.rule import Factor
from sharding_rules.kernels import bits, blocks, collectives
from sharding_rules.kernels.indexing import Numbers
from sharding_rules.kernels.shards import Shards
from sharding_rules.private import Aval, Params

DIGIT = 2
"""The bits of a value that one round of counting settles. One more would double the comparisons."""


@functools.cache
def network(count: int) -> list[list[tuple[int, int]]]:
    """Returns the stages of Batcher's odd-even merge sort, as pairs of a low and a high shard."""
    stages = []
    for run in (2**n for n in range((count - 1).bit_length())):
        for gap in (run >> n for n in range(run.bit_length())):
            lows = (i for j in range(gap % run, count - gap, 2 * gap) for i in range(j, j + gap))
            pairs = ((i, i + gap) for i in lows if i + gap < count)
            stages.append([(i, j) for i, j in pairs if i // (2 * run) == j // (2 * run)])
    return list(filter(None, stages))


def needs_places(operands: Sequence[Aval], params: Params, size: int) -> bool:
    """Whether each element must travel with its place in a dim of `size`, to settle ties."""
    is_exact = not any(jnp.issubdtype(x.dtype, jnp.inexact) for x in operands)
    is_lone = len(operands) == 1 and bits.is_float(operands[0]) and size < 2**30
    return params["is_stable"] and not (
        is_lone or (is_exact and params["num_keys"] == len(operands))
    )


def sort(factor: Factor, shards: Shards, *operands: Array) -> list[Array]:
    """Sorts each shard. Then pairs of shards meet, and each keeps the low or the high half."""
    if not shards.axes(factor):
        return shards.bind(*operands)
    dim = shards.params["dimension"]
    count = shards.params["num_keys"]
    first = operands[0]
    places = lax.broadcasted_iota(shards.index_type, first.shape, dim)
    places += shards.index(factor) * first.shape[dim]
    if needs_places(operands, shards.params, shards.size(factor, first.shape[dim])):
        found = _merged(factor, shards, [*operands[:count], places, *operands[count:]], count + 1)
        return found[:count] + found[count + 1 :]
    if shards.params["is_stable"] and bits.is_float(first):
        stably = functools.partial(_with_zeros_in_order, factor, shards, places)
        return [bits.on_ranks(stably, first, nan_is_high=True)]
    return _merged(factor, shards, operands, count)


def _merged(factor: Factor, shards: Shards, operands: Sequence[Array], keys: int) -> list[Array]:
    dim = shards.params["dimension"]
    axes = shards.axes(factor)
    own = lax.sort(operands, dim, False, keys)
    for stage in network(shards.count(factor)):
        sides = np.zeros(shards.count(factor), np.int8)
        sides[np.array(stage)] = -1, 1
        side = jnp.asarray(sides)[shards.index(factor)]
        pairs = stage + [p[::-1] for p in stage]
        other = [lax.rev(collectives.permute(x, axes, pairs), (dim,)) for x in own]
        takes = (side < 0) & private.sorts_before(other, own, keys)
        takes |= (side > 0) & private.sorts_before(own, other, keys)
        halves = [lax.select(takes, a, b) for a, b in zip(other, own, strict=True)]
        own = lax.sort(halves, dim, False, keys)
    return list(own)


def _with_zeros_in_order(factor: Factor, shards: Shards, places: Array, ranks: Array) -> Array:
    """Sorts floats as their `ranks`, among which -0.0 is -1, though it ties with 0.0.

    If there is a -0.0, a second pass sorts the zeros by their places, with the sign as a last bit.
    """
    wide = ranks.astype(jnp.promote_types(ranks.dtype, jnp.int32))
    has_sign = collectives.agreed(jnp.any(wide == -1))

    def one_pass(number: Array, found: Array) -> Array:
        placed = jnp.where(
            wide > 0, jnp.iinfo(wide.dtype).max, 2 * places.astype(wide.dtype) - wide
        )
        keys = jnp.where((number == 0) | (wide < -1), wide, placed)
        (keys,) = _merged(factor, shards, [keys], 1)
        zeros = jnp.where((found == 0) | (found == -1), -(keys & 1), found)
        return jnp.where(number == 0, keys, zeros)

    return lax.fori_loop(0, 1 + has_sign.astype(int), one_pass, wide).astype(ranks.dtype)


def select(
    dims: Sequence[Factor], result: Sequence[Factor], numbers: Numbers, shards: Shards,
    block: Array, indices: Array,
) -> Array:  # fmt: skip
    """Reads a sorted array at `indices` without sorting it, by counting the values below a guess.

    `dims` and `result` have the factors of the array's dims and of the result's.
    """
    (dim,) = numbers.index_map
    (shape,) = shards.shapes
    if not (axes := shards.axes(dims[dim])):
        return shards.bind(block, indices, slice_sizes=numbers.window_sizes(block.ndim, shape))
    size = shards.size(dims[dim], block.shape[dim])
    # Padding ranks last, so it is below no guess that matters.
    last = np.nan if bits.is_float(block) else jnp.iinfo(block.dtype).max
    block = shards.owned(dims[dim], block, dim, jnp.asarray(last, block.dtype))
    wanted = blocks.clamp(indices[..., 0], size - 1, shards.index_type)
    wanted = lax.broadcast_in_dim(wanted, shape, numbers.query_dims(len(shape)))
    kept = [factor for factor in result if factor in dims and factor is not dims[dim]]
    block = block.transpose(*map(dims.index, kept), dim)
    block = lax.expand_dims(block, [d for d, factor in enumerate(result) if factor not in kept])

    def search(values: Array) -> Array:
        width = 8 * values.dtype.itemsize
        unsigned = np.dtype(f"uint{width}").type
        sign = unsigned(2 ** (width - 1) * (values.dtype.kind == "i"))
        digits = jnp.arange(1, 2**DIGIT, dtype=unsigned)

        def settle(number: Array, found: Array) -> Array:
            shift = (width - DIGIT * (number + 1)).astype(unsigned)
            guesses = found[..., None] | digits << shift
            keys = lax.bitcast_convert_type(values, unsigned) ^ sign
            below = jnp.sum(keys[..., None, :] < guesses[..., None], -1, shards.index_type)
            below = collectives.all_reduce(below, axes, "sum")
            return found | jnp.sum(below <= wanted[..., None], -1, unsigned) << shift

        found = lax.fori_loop(0, width // DIGIT, settle, jnp.zeros(shape, unsigned))
        return lax.bitcast_convert_type(found ^ sign, values.dtype)

    return bits.on_ranks(search, block, nan_is_high=True) if bits.is_float(block) else search(block)
