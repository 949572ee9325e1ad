"""Traces ops again, on one tile of a dim."""

import functools
import math
from collections.abc import Sequence
from typing import NamedTuple

import jax
import jax.numpy as jnp
import numpy as np
from jax import Array, lax
from jax.extend.random import threefry2x32_p

from sharding_rules import avals, private, registry
from sharding_rules.analyses import tiled_dims
from sharding_rules.analyses.tiled_dims import Grain, TiledBody, TiledOp
from sharding_rules.analyses.view import Atom
from sharding_rules.frontend import normal_form
from sharding_rules.ir.rule import Kind, factors_of
from sharding_rules.private import Aval, Param, Value, core, util
from sharding_rules.rewrites import loops
from sharding_rules.tracing import replicas, reshards
from sharding_rules.tracing.reshards import Why

_SHAPES = {
    "broadcast_in_dim": ("shape", -1),
    "dynamic_slice": ("slice_sizes", 0),
    "gather": ("slice_sizes", 0),
    "order_statistic": ("slice_sizes", 0),
    "reshape": ("new_sizes", -1),
    "slice": ("limit_indices", 0),
}
"""By primitive, the parameter that has a size for each dim of one array, and that array's slot."""

_SCATTERS = {lax.scatter_add_p: lax.scatter_add, lax.scatter_sub_p: lax.scatter_sub}
_SCATTER_OPTIONS = "dimension_numbers", "indices_are_sorted", "unique_indices", "mode"


class Tile(NamedTuple):
    """So many `rows` of each shard, from the row `start`, which may be traced."""

    grain: Grain
    start: Value
    rows: int

    def size(self, whole: int) -> int:
        """Returns the size of a tile of a dim that has the size `whole`."""
        return whole // self.grain.rows * self.rows

    def type(self, aval: Aval, dim: int | None) -> Aval:
        """Returns the type of a tile of an array."""
        shape = [self.size(size) if d == dim else size for d, size in enumerate(aval.shape)]
        return aval.update(shape=tuple(shape))

    def of(self, blocks: Array, dim: int) -> Array:
        """Returns this tile of an array that is split `by_shard`."""
        run = blocks.shape[dim + 1] // self.grain.rows
        rows = lax.dynamic_slice_in_dim(
            blocks, self.start * run, self.rows * run, dim + 1, allow_negative_indices=False
        )
        return lax.collapse(rows, dim, dim + 2)

    def written(self, blocks: Array, tile: Array, dim: int) -> Array:
        """Returns an array that is split `by_shard`, with this tile of it replaced."""
        run = blocks.shape[dim + 1] // self.grain.rows
        return lax.dynamic_update_slice_in_dim(
            blocks,
            self.by_shard(tile, dim),
            self.start * run,
            dim + 1,
            allow_negative_indices=False,
        )

    def by_shard(self, x: Value, dim: int) -> Array:
        """Returns an array with a dim split into its shards and their rows."""
        shards = self.grain.shards
        return lax.reshape(x, (*x.shape[:dim], shards, x.shape[dim] // shards, *x.shape[dim + 1 :]))

    def places(self, whole: int, dtype: Param) -> Array:
        """Returns the index that each element of this tile has in a dim of the size `whole`."""
        shape = self.grain.shards, self.size(whole) // self.grain.shards
        shard, row = (lax.broadcasted_iota(dtype, shape, dim) for dim in (0, 1))
        first = lax.convert_element_type(self.start, dtype) * dtype(whole // self.grain.size)
        return (shard * dtype(whole // self.grain.shards % 2**32) + first + row).reshape(-1)


def widened(dtype: Param) -> Param:
    """Returns the dtype in which the tiles' parts of a sum are kept."""
    is_narrow = jnp.issubdtype(dtype, jnp.floating) and np.dtype(dtype).itemsize < 4
    return np.dtype(np.float32) if is_narrow else dtype


class OnTile:
    """Binds ops on a tile.

    Args:
        tile: The tile.
        parts: The values that are its part of a sum. They are given in f32 or wider.
        split: By variable and dim, some whole values that have been split `by_shard` already.
    """

    def __init__(
        self, tile: Tile, parts: set[core.Var], split: dict[tuple[core.Var, int], Array]
    ) -> None:
        self._split = split
        self._tile = tile
        self._parts = parts

    def run(
        self, body: TiledBody, eqns: Sequence[core.JaxprEqn], values: dict[core.Var, Value]
    ) -> None:
        """Adds the results of some ops to `values`, which has what they read."""
        for eqn in eqns:
            op = body.ops.get(id(eqn))
            dims = op.dims if op else [None] * len(eqn.invars)
            with private.as_bound(eqn):
                pairs = zip(eqn.invars, dims, strict=False)
                operands = [self._read(body, values, atom, dim) for atom, dim in pairs]
                results = self._results(eqn, op, operands)
                for var, x in zip(eqn.outvars, results, strict=True):
                    values[var] = self._typed(x, var, body.dim_of(var))

    def _read(
        self, body: TiledBody, values: dict[core.Var, Value], atom: Atom, dim: int | None
    ) -> Value:
        x = values[atom] if isinstance(atom, core.Var) else atom.val
        if dim is None or body.dim_of(atom) is not None:
            return x
        is_split = isinstance(atom, core.Var) and (atom, dim) in self._split
        blocks = self._split[atom, dim] if is_split else self._tile.by_shard(x, dim)
        return reshards.match(
            self._tile.of(blocks, dim), self._tile.type(atom.aval, dim), Why.RESULT
        )

    def _typed(self, x: Value, var: core.Var, dim: int | None) -> Value:
        """A result with the sharding and the manual axes that it has when it is whole."""
        if type(var.aval) is not core.ShapedArray:
            return x
        wanted = self._tile.type(var.aval, dim)
        if np.shape(x) != wanted.shape:
            raise TypeError(f"A tile of {avals.short(var.aval)} has the shape {np.shape(x)}.")
        return normal_form.retyped(_wide(x) if var in self._parts else x, wanted)

    def _results(
        self, eqn: core.JaxprEqn, op: TiledOp | None, operands: list[Value]
    ) -> list[Value]:
        if op and op.bodies:
            return self._of_bodies(eqn, op, operands)
        is_part = any(var in self._parts for var in eqn.outvars)
        if eqn.primitive is normal_form.alias_p and (op or is_part):
            return operands
        params = dict(eqn.params)
        if registry.rule_of(eqn.primitive):  # a tangent that replicas share may meet their primal
            operands = replicas.alike(*operands)
        if is_part:
            operands = _widen(eqn, op, operands, params)
            if eqn.primitive in _SCATTERS:  # its parameters have a function for the narrow dtype
                options = {name: params[name] for name in _SCATTER_OPTIONS}
                return [_SCATTERS[eqn.primitive](*operands, **options)]
        if op is None:
            return private.bind(eqn.primitive, operands, params)
        if eqn.primitive is lax.iota_p:
            return [self._iota(eqn, op.dims[0] or 0)]
        if tiled_dims.is_drawn_by_place(eqn) and op.dims[0] is None:
            return [self._bits(eqn, op.dims[1], operands[0])]
        self._resize(eqn, op, params)
        return private.bind(eqn.primitive, operands, params)

    def _resize(self, eqn: core.JaxprEqn, op: TiledOp, params: dict[str, Param]) -> None:
        """Changes the parameters that have the tiled dim's size."""
        if eqn.primitive.name in _SHAPES:
            name, slot = _SHAPES[eqn.primitive.name]
            dim = op.dims[slot]
            sizes = list(params[name])
            # A gather's slices have the size 1 along a dim of its batch.
            if dim is not None and sizes[dim] > 1:
                sizes[dim] = self._tile.size(sizes[dim])
            params[name] = tuple(sizes)
        is_in_all = None not in op.dims
        if eqn.primitive is private.conv_general_dilated_p and is_in_all:  # those are its groups
            for name in ("feature_group_count", "batch_group_count"):
                params[name] = self._tile.size(params[name]) if params[name] > 1 else 1

    def _iota(self, eqn: core.JaxprEqn, dim: int) -> Array:
        whole: Aval = eqn.outvars[0].aval
        shape = self._tile.type(whole, dim).shape
        if dim != eqn.params["dimension"]:
            return lax.iota_p.bind(**{**eqn.params, "shape": shape})
        places = self._tile.places(whole.shape[dim], np.uint32).astype(whole.dtype)
        return lax.broadcast_in_dim(places, shape, [dim])

    def _bits(self, eqn: core.JaxprEqn, dim: int | None, keys: Array) -> Array:
        """The bits that threefry gives at these places of the array: it hashes their index."""
        whole: Aval = eqn.outvars[0].aval
        shape = self._tile.type(whole, dim).shape
        high = low = jnp.zeros(shape, np.uint32)
        for axis in range(keys.ndim, whole.ndim):
            size = whole.shape[axis]
            places = (
                self._tile.places(size, np.uint32) if axis == dim else lax.iota(np.uint32, size)
            )
            terms = _product(places, math.prod(whole.shape[axis + 1 :]))
            more_high, more_low = (lax.broadcast_in_dim(x, shape, [axis]) for x in terms)
            low += more_low
            high += more_high + (low < more_low).astype(np.uint32)
        words = jnp.unstack(jax.random.key_data(keys), axis=-1)
        words = tuple(lax.broadcast_in_dim(x, shape, range(keys.ndim)) for x in words)
        first, second = threefry2x32_p.bind(*replicas.alike(*words, high, low))
        if eqn.params["bit_width"] == 64:
            return first.astype(whole.dtype) << 32 | second.astype(whole.dtype)
        return (first ^ second).astype(whole.dtype)

    def _of_bodies(self, eqn: core.JaxprEqn, op: TiledOp, operands: list[Value]) -> list[Value]:
        params = eqn.params
        bodies = [functools.partial(self._of_body, eqn, op, body) for body in op.bodies]
        for first, last in tiled_dims.carries(eqn):
            if eqn.outvars[last - len(operands)] in self._parts:
                operands[first] = _wide(operands[first])
        match registry.facts_of(eqn.primitive).control:
            case "scan":
                fixed, init, xs = util.split_list(operands, private.scan_counts(params))
                return loops.scan(
                    eqn, lambda carry, rows: bodies[0](*fixed, *carry, *rows), init, xs
                )
            case "while":
                counts = params["cond_nconsts"], params["body_nconsts"]
                tested, fixed, init = util.split_list(operands, counts)
                test, body = bodies if op.bodies[0].view.is_test else bodies[::-1]
                return lax.while_loop(
                    lambda carry: test(*tested, *carry)[0], lambda carry: body(*fixed, *carry), init
                )
            case "cond":
                return lax.switch(operands[0], bodies, *operands[1:])
            case "remat":
                return private.rematted(bodies[0], operands, params)
        return jax.jit(bodies[0])(*operands)

    def _of_body(
        self, eqn: core.JaxprEqn, op: TiledOp, body: TiledBody, *args: Value
    ) -> list[Value]:
        jaxpr = body.view.body
        values = private.constants(body.view.jaxpr)
        for var, x in zip(jaxpr.invars, args, strict=True):
            values[var] = self._typed(x, var, body.dim_of(var))
        self.run(body, jaxpr.eqns, values)
        if body.view.is_test:
            return [self._read(body, values, jaxpr.outvars[0], None)]
        results = []
        for link, var in zip(tiled_dims.links(body.view, eqn)[1], eqn.outvars, strict=True):
            dim = op.dims[link.slot]
            x = self._read(body, values, link.atom, None if dim is None else dim - link.offset)
            results.append(_wide(x) if var in self._parts else x)
        return results


def _wide(x: Value) -> Value:
    dtype = core.typeof(x).dtype  # type: ignore[attr-defined]
    return x if widened(dtype) == dtype else lax.convert_element_type(x, widened(dtype))


def _widen(
    eqn: core.JaxprEqn, op: TiledOp | None, operands: list[Value], params: dict[str, Param]
) -> list[Value]:
    """Has an op that gives a part of a sum round it no more than the whole sum would be rounded."""
    dtype = eqn.outvars[0].aval.dtype  # type: ignore[attr-defined]
    if eqn.primitive is lax.convert_element_type_p:
        params["new_dtype"] = widened(dtype)
        return operands
    if not registry.facts_of(eqn.primitive).contracts:
        return list(map(_wide, operands))
    if op and widened(dtype) != dtype and not _is_split_by_types(eqn):
        params["preferred_element_type"] = widened(dtype)
    return operands


def _is_split_by_types(eqn: core.JaxprEqn) -> bool:
    """Whether devices round their parts of a product anyway, so that f32 would only add bytes."""
    rule = tiled_dims.rule_of(eqn)
    assert rule
    counts: list[int] = []
    for dims, aval in zip(rule.operands, avals.of_equation(eqn)[0], strict=True):
        summed = (d for d, held in enumerate(dims) if factors_of(held)[0].kind is Kind.REDUCTION)
        counts.append(math.prod(avals.shard_count(aval, dim) for dim in summed))
    return min(counts) > 1


def _product(x: Array, factor: int) -> tuple[Array, Array]:
    """The high and the low 32 bits of `x * factor`."""
    high, low = map(np.uint32, divmod(factor, 2**32))
    x0, x1 = x & 0xFFFF, x >> 16
    y0, y1 = low & np.uint32(0xFFFF), low >> np.uint32(16)
    middle = x1 * y0 + (x0 * y0 >> 16)
    carried = (middle >> 16) + ((middle & 0xFFFF) + x0 * y1 >> 16)
    return x * high + x1 * y1 + carried, x * low
