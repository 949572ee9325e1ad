"""Finds the ops by which each trip of a scan reads or writes its own block of a larger array.

Such an array could be one of the scan's `xs` or `ys`, whichever op the user wrote: `x[i]`, a
`dynamic_slice`, `.at[i].set` or a `dynamic_update_slice`.
"""

from collections.abc import Sequence
from typing import NamedTuple

import jax.numpy as jnp
import numpy as np
from jax import Array, lax

from sharding_rules import avals, private, registry
from sharding_rules.analyses import known_indices
from sharding_rules.analyses.known_indices import Affine
from sharding_rules.analyses.view import Atom, Passed, View
from sharding_rules.kernels.indexing import Numbers
from sharding_rules.private import Aval, core


class Block(NamedTuple):
    """Says that the trip at row `r` has the rows from `r * size` of `dim`, and all other dims.

    The trips together have the whole dim.

    Attributes:
        index_dim: If the op takes a vector of indices, the dim along which its window has them.
    """

    dim: int
    size: int
    index_dim: int | None = None

    def stacked(self, x: Array) -> Array:
        """Returns the blocks of an array along a new dim 0. A block of one row lacks `dim`."""
        if self.size > 1:
            x = x.reshape(*x.shape[: self.dim], -1, self.size, *x.shape[self.dim + 1 :])
        return jnp.moveaxis(x, self.dim, 0)

    def as_window(self, block: Array, shape: Sequence[int]) -> Array:
        """Returns a block as the op reads it, which is in `shape`."""
        if self.index_dim is None:
            return block.reshape(shape)
        rest = [size for dim, size in enumerate(shape) if dim != self.index_dim]
        rows = jnp.moveaxis(block, self.dim, 0).reshape(self.size, *rest)
        return jnp.moveaxis(rows, 0, self.index_dim)

    def joined(self, windows: Array, shape: Sequence[int]) -> Array:
        """Returns the array of `shape` that the windows of all the trips, stacked, make up."""
        before = shape[: self.dim]
        after = shape[self.dim + 1 :]
        if self.index_dim is not None:
            windows = jnp.moveaxis(windows, 1 + self.index_dim, 1)
        elif self.size > 1:
            blocks = windows.reshape(len(windows), *before, self.size, *after)
            return jnp.moveaxis(blocks, 0, self.dim).reshape(shape)
        return jnp.moveaxis(windows.reshape(-1, *before, *after), 0, self.dim)


class Write(NamedTuple):
    """Says that each trip writes `window` to its block of a carry, or `adds` it there.

    Attributes:
        eqn: The op that takes the carry, and gives the next one.
    """

    eqn: core.JaxprEqn
    block: Block
    window: Atom
    adds: bool


def read_by(view: View, eqn: core.JaxprEqn) -> Block | None:
    """Returns the block of its first operand that an op in a scan's body reads, if it reads one."""
    if eqn.primitive is lax.dynamic_slice_p:
        return _at_starts(view, eqn, eqn.invars[1:], eqn.params["slice_sizes"])
    if eqn.primitive is lax.gather_p:
        return _at_indices(view, eqn, eqn.outvars[0].aval)
    return None


def last_of_read(view: View, eqn: core.JaxprEqn, block: Block) -> core.JaxprEqn:
    """Returns the op that gives a block as the body uses it: `x[i]` is a slice and a squeeze."""
    readers = [reader.eqn for reader in view.readers(eqn.outvars[0])]
    if block.index_dim is None and len(readers) == 1 and readers[0]:
        return readers[0] if readers[0].primitive is lax.squeeze_p else eqn
    return eqn


def written_to(view: View, carry: int) -> Write | None:
    """Returns how a scan's body makes its next carry, if it changes only its own block of it."""
    assert view.region
    var = view.body.invars[private.scan_counts(view.region.params)[0] + carry]
    eqn = view.maker(view.body.outvars[carry])
    # What else read the new carry would see the blocks of the trips before.
    if eqn is None or len(list(view.readers(eqn.outvars[0]))) != 1:
        return None
    operands = list(map(view.origin, eqn.invars))
    if eqn.primitive not in (lax.add_p, private.ad_util.add_any_p):
        return _write(view, eqn) if operands and operands[0] is var else None
    # The transpose of a read writes to zeros, and adds those to the carry.
    terms = [atom for atom in operands if atom is not var]
    padded = view.maker(terms[0]) if len(terms) == 1 else None
    write = _write(view, padded) if padded else None
    if not padded or not write or not is_zero(view, padded.invars[0]):
        return None
    is_carrys_shape = terms[0].aval.shape == var.aval.shape  # type: ignore[attr-defined]
    return write._replace(eqn=eqn, adds=True) if is_carrys_shape else None


def replaces(scatter: core.JaxprEqn) -> bool:
    """Whether a plain scatter writes its update, which that of `.at[].apply` does not."""
    combiner = scatter.params["update_jaxpr"]
    return combiner is None or combiner.outvars[0] is combiner.invars[-1]


def _write(view: View, eqn: core.JaxprEqn) -> Write | None:
    adds = eqn.primitive is lax.scatter_add_p
    if eqn.primitive is lax.dynamic_update_slice_p:
        window: Atom = eqn.invars[1]
        block = _at_starts(view, eqn, eqn.invars[2:], window.aval.shape)
    elif adds or (eqn.primitive is lax.scatter_p and replaces(eqn)):
        window = eqn.invars[2]
        block = _at_indices(view, eqn, window.aval)
    else:
        return None
    if block is None:
        return None
    maker = view.maker(window)
    if block.index_dim is None and maker and maker.primitive is lax.broadcast_in_dim_p:
        row: Atom = maker.invars[0]
        dims = list(maker.params["broadcast_dimensions"])
        only_adds_unit_dims = row.aval.size == window.aval.size and dims == sorted(dims)
        window = row if only_adds_unit_dims else window
    return Write(eqn, block, window, adds)


def _at_starts(
    view: View, eqn: core.JaxprEqn, starts: Sequence[Atom], sizes: Sequence[int]
) -> Block | None:
    """The block of a dynamic slice. It clamps the start of a dim that it takes whole to 0."""
    shape = avals.of_equation(eqn)[0][0].shape
    cut = [dim for dim, size in enumerate(sizes) if size != shape[dim]]
    if len(cut) != 1:
        return None
    (dim,) = cut
    is_own = known_indices.of(view, starts[dim]) == Affine(0, (), sizes[dim])
    return Block(dim, sizes[dim]) if is_own and _covers(view, sizes[dim], shape[dim]) else None


def _at_indices(view: View, eqn: core.JaxprEqn, window: Aval) -> Block | None:
    """The block of a gather or a scatter, at one index or at a vector of consecutive ones."""
    operand, indices, *_ = avals.of_equation(eqn)[0]
    numbers = Numbers.of(eqn.params["dimension_numbers"])
    sizes = numbers.window_sizes(operand.ndim, window.shape)
    cut = [dim for dim, size in enumerate(sizes) if size != operand.shape[dim]]
    if len(cut) != 1 or numbers.operand_batch or indices.ndim > 2:
        return None
    (dim,) = cut
    columns = dict(zip(numbers.index_map, known_indices.columns(view, eqn.invars[1]), strict=True))
    start = columns.pop(dim, None)
    if not all(column and column.constant == 0 for column in columns.values()):
        return None
    count = indices.shape[0] if indices.ndim == 2 else 1
    if count == 1:
        block = Block(dim, sizes[dim])
        is_own = start == Affine(0, (0,) * (indices.ndim - 1), block.size)
    else:
        block = Block(dim, count, numbers.query_dims(window.ndim)[0])
        is_own = start == Affine(0, (1,), count) and sizes[dim] == 1
    return block if is_own and _covers(view, block.size, operand.shape[dim]) else None


def _covers(view: View, size: int, whole: int) -> bool:
    assert view.region
    return size * view.region.params["length"] == whole


def is_zero(view: View, atom: Atom) -> bool:
    """Whether a value is known to be zero throughout."""
    maker = view.maker(atom)
    argument = view.argument(atom)
    if maker and registry.facts_of(maker.primitive).copies and len(maker.invars) == 1:
        return is_zero(view, maker.invars[0])
    if argument and view.outer and argument.passed is Passed.WHOLE:
        return is_zero(view.outer, argument.operand)
    constant = view.constant(atom)
    return isinstance(constant, np.ndarray | np.generic | int | float) and not np.any(constant)
