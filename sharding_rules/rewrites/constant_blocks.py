"""Reads a block at a constant place as a slice, and writes a large one as a masked pad.

Those need only halos, where a gather, a scatter or a dynamic update would move the whole block.
"""

from collections.abc import Callable, Mapping, Sequence

import jax.numpy as jnp
import numpy as np
from jax import Array, lax

from sharding_rules import avals
from sharding_rules.analyses import blocks, known_indices
from sharding_rules.analyses.known_indices import Affine
from sharding_rules.analyses.view import View
from sharding_rules.kernels.blocks import index_type
from sharding_rules.kernels.indexing import Numbers
from sharding_rules.private import Aval, core
from sharding_rules.rewrites.rewrite import Match, Rewrite, Site, When

Join = Callable[[Array, Array], Array]


def _replace(old: Array, new: Array) -> Array:
    return new


SCATTERS: dict[core.Primitive, Join] = {
    lax.scatter_p: _replace,
    lax.scatter_mul_p: lax.mul,
    lax.scatter_add_p: lax.add,
    lax.scatter_sub_p: lax.sub,
    lax.scatter_min_p: lax.min,
    lax.scatter_max_p: lax.max,
}
"""How each joins an update to the value that was there."""


def match(view: View, eqn: core.JaxprEqn) -> Match:
    operands = avals.of_equation(eqn)[0]
    if index_type(*(size for aval in operands for size in aval.shape)) != jnp.int32:
        return None  # the new ops count rows in int32, and the old one's kernel does not
    if eqn.primitive is lax.dynamic_update_slice_p:
        starts = [known_indices.of(view, atom) for atom in eqn.invars[2:]]
        return _write(eqn, 1, _replace, dict(enumerate(starts)))
    numbers = Numbers.of(eqn.params["dimension_numbers"])
    if operands[1].ndim != 1 or numbers.operand_batch:
        return None
    index = dict(zip(numbers.index_map, known_indices.columns(view, eqn.invars[1]), strict=True))
    if eqn.primitive is lax.gather_p:
        return _read(eqn, numbers, index)
    is_apply = eqn.primitive is lax.scatter_p and not blocks.replaces(eqn)
    if is_apply or operands[2].ndim != operands[0].ndim:
        return None
    return _write(eqn, 2, SCATTERS[eqn.primitive], index)


def _corner(
    operand: Aval, sizes: Sequence[int], index: Mapping[int, Affine | None]
) -> list[int] | None:
    """Where a block of these sizes starts, if its index is constant and in bounds."""
    starts = []
    for dim, (size, whole) in enumerate(zip(sizes, operand.shape, strict=True)):
        known = index.get(dim, Affine(0))
        start = known.constant if known else None
        if start is None or not 0 <= start <= whole - size:
            return None
        starts.append(start)
    return starts


def _read(eqn: core.JaxprEqn, numbers: Numbers, index: Mapping[int, Affine | None]) -> Match:
    sizes = eqn.params["slice_sizes"]
    starts = _corner(eqn.invars[0].aval, sizes, index)
    if starts is None:
        return None
    limits = [start + size for start, size in zip(starts, sizes, strict=True)]

    def read(x: Array) -> Array:
        return lax.squeeze(lax.slice(x, starts, limits), numbers.collapsed)

    return Site(lambda edit: edit.replace(eqn, read, eqn.invars[:1]))


def _write(eqn: core.JaxprEqn, slot: int, join: Join, index: Mapping[int, Affine | None]) -> Match:
    """`slot` is the index of the update among the op's operands."""
    types = avals.of_equation(eqn)[0]
    operand = types[0]
    update = types[slot]
    starts = _corner(operand, update.shape, index)
    is_small = 2 * update.size < operand.size  # the op itself writes that in place
    if starts is None or is_small or not jnp.issubdtype(operand.dtype, jnp.number):
        return None
    extents = zip(starts, update.shape, operand.shape, strict=True)
    padding = [(start, whole - start - size, 0) for start, size, whole in extents]

    def write(x: Array, block: Array) -> Array:
        inside = lax.full((1,) * x.ndim, True)
        for dim, (low, high, _) in enumerate(padding):
            if low or high:
                shape = [size if d == dim else 1 for d, size in enumerate(x.shape)]
                rows = lax.broadcasted_iota(np.int32, shape, dim)
                inside &= (rows >= low) & (rows < x.shape[dim] - high)
        padded = lax.pad(block, lax.full((), 0, block.dtype), padding)
        return lax.select(jnp.broadcast_to(inside, x.shape), join(x, padded), x)

    return Site(lambda edit: edit.replace(eqn, write, [eqn.invars[0], eqn.invars[slot]]))


REWRITE = Rewrite(
    "block at a constant place",
    [lax.gather_p, lax.dynamic_update_slice_p, *SCATTERS],
    match,
    When.SOLVING,
)
