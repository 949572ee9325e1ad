"""Functions of JAX's that work along one dim, written again for a dim that is sharded.

Each cuts the dim in two, the shards and the rows of each, calls the stock function on the rows, and
joins the shards' results. That takes only JAX's own ops, so every transform and interpreter works.
"""

import abc
import functools
from collections.abc import Sequence

import jax
import jax.numpy as jnp
from jax import lax

from sharding_rules import avals
from sharding_rules.ir.mesh import Axes, with_dim, without
from sharding_rules.private import Fn, Param, Params, Tree, Value, core
from sharding_rules.shim.hooks import rows
from sharding_rules.tracing import reshards
from sharding_rules.tracing.reshards import Why


class ByShards(abc.ABC):
    """A hook for such a function.

    Args:
        arrays: The name of its argument that holds the arrays.
        dim: That of the one that says which dim it works along.
        otherwise: The hook for a call that is not worth cutting.
    """

    def __init__(
        self, arrays: str, dim: str, otherwise: Fn = lambda f, *a, **k: f(*a, **k)
    ) -> None:
        self._arrays, self._dim, self._otherwise = arrays, dim, otherwise

    def __call__(self, stock: Fn, /, *args: Tree, **kwargs: Param) -> Tree:
        if not any(map(avals.type_of, jax.tree.leaves((args, kwargs)))):
            return stock(*args, **kwargs)
        call = dict(rows.bound(stock, args, kwargs).arguments)
        (leaves, tree), dim = jax.tree.flatten(call[self._arrays]), call[self._dim]
        if not (aval := _sharded_along(leaves, dim)) or not self.is_worth(aval, call):
            return self._otherwise(stock, *args, **kwargs)
        dim %= aval.ndim
        axes, count = avals.spec_of(aval)[dim], avals.shard_count(aval, dim)

        def cut(x: Value) -> Value:
            x = _on(reshards.onto_mesh(jnp.asarray(x), aval.sharding.mesh), dim, axes)
            x = x.reshape(*x.shape[:dim], count, x.shape[dim] // count, *x.shape[dim + 1 :])
            # An axis of size 1 may have gone to the rows.
            return reshards.respec(x, lambda _, spec: with_dim(spec, dim + 1, ()), Why.RESULT)

        try:
            return self.run(stock, call, jax.tree.unflatten(tree, map(cut, leaves)), dim, axes)
        except NotImplementedError:  # a user's function that cannot be mapped
            return self._otherwise(stock, *args, **kwargs)

    @abc.abstractmethod
    def is_worth(self, aval: core.ShapedArray, call: Params) -> bool:
        """Whether to cut a call in which an array of this type is sharded along the dim."""

    @abc.abstractmethod
    def run(self, stock: Fn, call: Params, arrays: Tree, dim: int, axes: Axes) -> Tree:
        """Returns the result, from `arrays` whose dim `dim` is the shards, which are on `axes`."""


def _sharded_along(leaves: Sequence[Value], dim: Param) -> core.ShapedArray | None:
    """The type of the first leaf that is sharded along `dim`. Bad calls are left to stock JAX."""
    types = [aval for x in leaves if (aval := avals.type_of(x))]
    if not types or not isinstance(dim, int) or not -types[0].ndim <= dim < types[0].ndim:
        return None
    if any(jnp.ndim(x) != types[0].ndim for x in leaves) and dim < 0:
        return None
    if len({jnp.shape(x)[dim:][:1] for x in leaves}) > 1 or any(map(_is_odd, types)):
        return None
    return next((aval for aval in types if avals.shard_count(aval, dim) > 1), None)


def _is_odd(aval: core.ShapedArray) -> bool:
    if aval.memory_space is not jax.memory.Space.Device:
        return True
    return avals.is_tagged(aval.sharding) or not core.is_constant_shape(aval.shape) or not aval.size


def _on(x: Value, dim: int, axes: Axes) -> Value:
    return reshards.respec(x, lambda _, s: with_dim(without(s, axes), dim, axes), Why.RESULT)


class AssociativeScan(ByShards):
    """Scans each shard and then the shards' totals, which it folds into the shards after them."""

    def is_worth(self, aval: core.ShapedArray, call: Params) -> bool:
        return callable(call["fn"])

    def run(self, stock: Fn, call: Params, arrays: Tree, dim: int, axes: Axes) -> Tree:
        fn, reverse, each = call["fn"], call["reverse"], jax.tree.map
        count, length = jax.tree.leaves(arrays)[0].shape[dim : dim + 2]
        scan = functools.partial(stock, fn, reverse=reverse, axis=dim)

        def row(tree: Tree, index: int, keeps: bool = True) -> Tree:
            index = length - 1 - index if reverse else index
            return each(lambda x: lax.index_in_dim(x, index, dim + 1, keeps), tree)

        def shifted(x: Value) -> Value:
            return lax.expand_dims(
                _on(jnp.roll(x, -1 if reverse else 1, dim), dim, axes), [dim + 1]
            )

        def first(chosen: Value, other: Value) -> Value:
            shape = [count if d == dim else 1 for d in range(other.ndim)]
            is_first = lax.broadcasted_iota(int, shape, dim) == (count - 1) * reverse
            return jnp.where(is_first, chosen, other)

        scanned = jax.vmap(scan, dim, dim)(arrays)
        totals = each(
            lambda x: reshards.drop_axes(x, axes, Why.RESULT), row(scanned, length - 1, False)
        )
        if length == 1:
            results = scan(totals)
        else:
            # Nothing precedes the first shard. It repeats a step of its own, lest an overflow in
            # what is dropped should reach a gradient.
            before = each(first, row(arrays, 0), each(shifted, scan(totals)))
            before = each(lambda x, y: jnp.broadcast_to(x, y.shape), before, scanned)
            folded = jax.vmap(fn, dim, dim)(before, each(first, row(arrays, 1), scanned))
            folded = jax.tree.unflatten(jax.tree.structure(scanned), jax.tree.leaves(folded))
            results = each(lambda *xs: lax.collapse(first(*xs), dim, dim + 2), scanned, folded)
        return each(lambda x, given: _like(x, given, dim), results, call["elems"])


def _like(x: Value, given: Value, dim: int) -> Value:
    aval = avals.type_of(given)
    is_sharded = aval and aval.shape == x.shape and avals.spec_of(aval)[dim]
    return reshards.to(x, avals.spec_of(aval), Why.RESULT) if aval and is_sharded else x


class SearchSorted(ByShards):
    """Searches each shard, and adds up the numbers of elements that come before each query."""

    def is_worth(self, aval: core.ShapedArray, call: Params) -> bool:
        """With more queries, the table is less to send."""
        return not call["batch_dims"] and 0 < 2 * jnp.size(call["query"]) < aval.size

    def run(self, stock: Fn, call: Params, arrays: Tree, dim: int, axes: Axes) -> Tree:
        options = {k: v for k, v in call.items() if k not in ("sorted_arr", "query")}
        query, aval = call["query"], avals.type_of(call["query"])
        whole = reshards.respec(query, lambda _, spec: ((),) * len(spec), Why.WHOLE)
        found = stock(arrays, whole, **{**options, "dimension": dim + 1})
        found = found.sum(dim, found.dtype)
        is_alike = aval and aval.shape == found.shape
        return reshards.to(found, avals.spec_of(aval), Why.RESULT) if aval and is_alike else found
