"""Makes a batch dim of one that a gather or a scatter indexes by 0, 1, 2 and so on.

In `x[arange(n), labels]`, row `i` of the result then reads row `i` of `x`, and nothing moves.
"""

from typing import NamedTuple

import jax.numpy as jnp
from jax import Array, lax

from sharding_rules import avals
from sharding_rules.analyses import known_indices
from sharding_rules.analyses.view import View
from sharding_rules.kernels import blocks
from sharding_rules.kernels.indexing import Numbers
from sharding_rules.private import core
from sharding_rules.rewrites.constant_blocks import SCATTERS
from sharding_rules.rewrites.rewrite import Match, Rewrite, Site, When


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


def match(view: View, eqn: core.JaxprEqn) -> Match:
    operands, results = avals.of_equation(eqn)
    if blocks.index_type(*(size for aval in operands for size in aval.shape)) != jnp.int32:
        return None  # the new op counts rows in int32, and the old one's kernel does not
    params = eqn.params
    is_gather = eqn.primitive is lax.gather_p
    numbers = Numbers.of(params["dimension_numbers"])
    slices = results[0] if is_gather else operands[2]
    sizes = numbers.window_sizes(operands[0].ndim, slices.shape)
    pairs = _ramps(view, eqn, numbers, sizes)
    if not pairs:
        return None
    batched = _batched(numbers, operands[0].ndim, pairs)

    def gather(x: Array, indices: Array) -> Array:
        x, indices = batched.operands(x, indices)
        dims = lax.GatherDimensionNumbers(*batched.numbers)
        options = {name: params[name] for name in ("mode", "fill_value")}
        found = lax.gather(x, indices, dims, (*sizes, 1)[: x.ndim], **options)
        return lax.expand_dims(found, batched.units)

    def scatter(x: Array, indices: Array, new: Array) -> Array:
        dims = lax.ScatterDimensionNumbers(*batched.numbers)
        changed = {**params, "dimension_numbers": dims, "indices_are_sorted": False}
        new = lax.squeeze(new, batched.units)
        return eqn.primitive.bind(*batched.operands(x, indices), new, **changed).reshape(x.shape)

    return Site(lambda edit: edit.replace(eqn, gather if is_gather else scatter))


def _ramps(
    view: View, eqn: core.JaxprEqn, numbers: Numbers, sizes: tuple[int, ...]
) -> dict[int, int]:
    """For each sharded dim that is read in step with a dim of the indices, that dim."""
    operand, indices, *_ = avals.of_equation(eqn)[0]
    pairs: dict[int, int] = {}
    columns = known_indices.columns(view, eqn.invars[1])
    for dim, column in zip(numbers.index_map, columns, strict=True):
        ramp = column.ramp if column else None
        if ramp is None or ramp in (*numbers.index_batch, *pairs.values()):
            continue
        is_sharded = avals.shard_count(operand, dim) * avals.shard_count(indices, ramp) > 1
        is_in_step = sizes[dim] == 1 and operand.shape[dim] == indices.shape[ramp]
        if is_in_step and (is_sharded or not view.options.is_final):
            pairs[dim] = ramp
    return pairs


def _batched(numbers: Numbers, rank: int, pairs: dict[int, int]) -> _Batched:
    windows = numbers.windows(rank)
    units = sorted(windows[dim] for dim in pairs if dim in windows)
    columns = [c for c, dim in enumerate(numbers.index_map) if dim not in pairs]
    extra = () if columns else (rank,)
    batch = sorted([*zip(numbers.operand_batch, numbers.index_batch, strict=True), *pairs.items()])
    kept = [dim for dim in numbers.window_dims if dim not in units]
    changed = Numbers(
        window_dims=tuple(dim - sum(unit < dim for unit in units) for dim in kept),
        collapsed=(*(dim for dim in numbers.collapsed if dim not in pairs), *extra),
        index_map=(*(numbers.index_map[c] for c in columns), *extra),
        operand_batch=tuple(dim for dim, _ in batch),
        index_batch=tuple(ramp for _, ramp in batch),
    )
    return _Batched(changed, columns, units)


REWRITE = Rewrite("arange as a batch dim", [lax.gather_p, *SCATTERS], match, When.SOLVING)
