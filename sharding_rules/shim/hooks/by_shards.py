"""Functions of JAX's that work along one dim, written again for a dim that is sharded.

Each cuts the dim in two, the shards and the rows of each, calls the stock function on the rows, and
joins the shards' results. That takes only JAX's own ops, so every transform and interpreter works.
"""

import abc
import dataclasses
import functools
from collections.abc import Sequence

import jax
import jax.numpy as jnp
from jax import lax
from jax.tree import map as each

from sharding_rules import avals, private, registry, staging
from sharding_rules.ir.mesh import Axes, with_dim, without
from sharding_rules.private import ClosedJaxpr, Fn, Param, Params, Tree, Value, core
from sharding_rules.rules import mapping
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
        self._arrays = arrays
        self._dim = dim
        self._otherwise = otherwise

    def __call__(self, stock: Fn, /, *args: Tree, **kwargs: Param) -> Tree:
        if not any(map(avals.type_of, jax.tree.leaves((args, kwargs)))):
            return stock(*args, **kwargs)
        bound = rows.bound(stock, args, kwargs)
        call = bound.arguments
        # An array that a `vmap` closes over may have the axes that its mapped dim needs.
        call[self._arrays] = jax.tree.map(reshards.drop_hidden_axes, call[self._arrays])
        leaves, tree = jax.tree.flatten(call[self._arrays])
        dim = call[self._dim]
        aval = _sharded_along(leaves, dim)
        if not aval or not self.is_worth(aval, call):
            return self._otherwise(stock, *bound.args, **bound.kwargs)
        dim %= aval.ndim
        axes = avals.spec_of(aval)[dim]
        count = avals.shard_count(aval, dim)

        def cut(x: Value) -> Value:
            x = _on(reshards.onto_mesh(jnp.asarray(x), aval.sharding.mesh), dim, axes)
            x = x.reshape(*x.shape[:dim], count, x.shape[dim] // count, *x.shape[dim + 1 :])
            # An axis of size 1 may have gone to the rows.
            return reshards.respec(x, lambda _, spec: with_dim(spec, dim + 1, ()), Why.RESULT)

        try:
            return self.run(stock, call, jax.tree.unflatten(tree, map(cut, leaves)), dim, axes)
        except NotImplementedError:  # a user's function that cannot be mapped
            return self._otherwise(stock, *bound.args, **bound.kwargs)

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
    """Combines pairs within each shard, level by level, and then scans what is left across them."""

    def is_worth(self, aval: core.ShapedArray, call: Params) -> bool:
        """The function is put under a `vmap` over the shards, which must not change it."""
        if not callable(call["fn"]):
            return False
        elements = each(jnp.asarray, call["elems"])
        return mapping.keeps_examples_apart(staging.jaxpr_of(call["fn"], elements, elements))

    def run(self, stock: Fn, call: Params, arrays: Tree, dim: int, axes: Axes) -> Tree:
        scanned, _ = _Scan(stock, call["fn"], call["reverse"], dim, axes).scanned(arrays)
        return each(
            lambda x, given: _like(lax.collapse(x, dim, dim + 2), given, dim),
            scanned,
            call["elems"],
        )


@dataclasses.dataclass(frozen=True)
class _Scan:
    """One `associative_scan`, of arrays whose dim `dim` is the shards and whose next is the rows.

    It combines elements in stock JAX's order, since that decides how tied maxima share a gradient.
    """

    stock: Fn
    fn: Fn
    reverse: bool
    dim: int
    axes: Axes

    def scanned(self, arrays: Tree) -> tuple[Tree, Tree]:
        """Returns the scan, and for each shard the one row that it has at the end of the last."""
        dim = self.dim + 1
        length = jax.tree.leaves(arrays)[0].shape[self.dim + 1]
        if length % 2:
            return self._across(arrays, length)
        early, late = (
            each(functools.partial(_alternate, dim, start), arrays) for start in self._ordered(0, 1)
        )
        odd, before = self.scanned(self._combined(early, late))
        # Nothing precedes the first element. It repeats a step of the scan, lest an overflow in
        # what is dropped should reach a gradient.
        previous = each(
            lambda *xs: lax.concatenate(self._ordered(*xs), dim),
            self._at_first(self._rows(early, 0, 1), before, 1),
            self._rows(odd, 0, length // 2 - 1),
        )
        even = self._at_first(early, self._combined(previous, self._at_first(late, early, 1)), 1)
        pairs = each(lambda *xs: jnp.stack(self._ordered(*xs), dim + 1), even, odd)
        return each(lambda x: lax.collapse(x, dim, dim + 2), pairs), before

    def _across(self, arrays: Tree, length: int) -> tuple[Tree, Tree]:
        """As `scanned`, for shards of an odd length, where a pair would lie across two."""
        scan = functools.partial(self.stock, self.fn, reverse=self.reverse, axis=self.dim)

        def whole(tree: Tree, freed: Fn) -> Tree:
            found = scan(each(lambda x: freed(lax.collapse(x, self.dim, self.dim + 2)), tree))
            return each(lambda x, y: _on(x, self.dim, self.axes).reshape(y.shape), found, tree)

        def preceding(tree: Tree) -> Tree:
            rolled = each(lambda x: jnp.roll(x, -1 if self.reverse else 1, self.dim), tree)
            return each(lambda x: _on(x, self.dim, self.axes), rolled)

        gathered = functools.partial(reshards.drop_axes, axes=self.axes, why=Why.RESULT)
        moved = functools.partial(reshards.clear_dims, dims=[self.dim], why=Why.DERIVATIVE)
        if length == 1 or _shares_ties(staging.jaxpr_of(self._combined, arrays, arrays)):
            scanned = whole(arrays, gathered if length == 1 else moved)
            return scanned, preceding(self._rows(scanned, length - 1, length))
        # In any other order the values and gradients are the same, so only totals need to move.
        scanned = jax.vmap(scan, self.dim, self.dim)(arrays)
        before = preceding(whole(self._rows(scanned, length - 1, length), gathered))
        first = self._at_first(self._rows(arrays, 0, 1), before)
        folded = self._combined(
            each(lambda x, y: jnp.broadcast_to(x, y.shape), first, scanned),
            self._at_first(self._rows(arrays, 1, 2), scanned),
        )
        return self._at_first(scanned, folded), before

    def _combined(self, first: Tree, second: Tree) -> Tree:
        found = jax.vmap(self.fn, self.dim, self.dim)(first, second)
        return jax.tree.unflatten(jax.tree.structure(first), jax.tree.leaves(found))

    def _ordered(self, first: Tree, second: Tree) -> list[Tree]:
        return [second, first] if self.reverse else [first, second]

    def _rows(self, tree: Tree, start: int, end: int) -> Tree:
        """Some rows of each shard, counted in the direction of the scan."""
        length = jax.tree.leaves(tree)[0].shape[self.dim + 1]
        start, end = (length - end, length - start) if self.reverse else (start, end)
        return each(lambda x: lax.slice_in_dim(x, start, end, axis=self.dim + 1), tree)

    def _at_first(self, chosen: Tree, other: Tree, depth: int = 0) -> Tree:
        """`chosen` in the first shard, or at a `depth` of 1 in its first row; else `other`."""

        def select(x: Value, y: Value) -> Value:
            shape = [size if d == self.dim else 1 for d, size in enumerate(y.shape)]
            first = (shape[self.dim] - 1) * self.reverse
            is_first = lax.broadcasted_iota(int, shape, self.dim) == first
            if depth:  # by padding, since an int32 may not count a shard's rows
                low, high = self._ordered(0, y.shape[self.dim + 1] - 1)
                edges = [(low, high, 0) if d == self.dim + 1 else (0, 0, 0) for d in range(y.ndim)]
                is_first = lax.pad(is_first, False, edges)
            return jnp.where(is_first, x, y)

        return each(select, chosen, other)


def _alternate(dim: int, start: int, x: Value) -> Value:
    return lax.slice_in_dim(x, start, None, 2, dim)


def _shares_ties(jaxpr: ClosedJaxpr) -> bool:
    """Whether the derivative of a function shares a tangent among floats that are tied."""
    for eqn in private.opened(jaxpr).eqns:
        if registry.facts_of(eqn.primitive).shares_ties:
            if jnp.issubdtype(avals.of_equation(eqn)[1][0].dtype, jnp.inexact):
                return True
        # A custom derivative, such as that of `logaddexp`, is not that of its body.
        elif "jvp_jaxpr_fun" not in eqn.params and any(map(_shares_ties, private.bodies(eqn))):
            return True
    return False


def _like(x: Value, given: Value, dim: int) -> Value:
    aval = avals.type_of(given)
    is_sharded = aval and aval.shape == x.shape and avals.spec_of(aval)[dim]
    return reshards.to(x, avals.spec_of(aval), Why.RESULT) if aval and is_sharded else x


class SearchSorted(ByShards):
    """Searches each shard, and adds up the numbers of elements that come before each query."""

    def is_worth(self, aval: core.ShapedArray, call: Params) -> bool:
        """With more queries, the table is less to send.

        A sharded `vmap` may have any number of them, and stock refuses those with a sharded table.
        """
        if call["batch_dims"] or avals.hidden_axes():
            return False
        return 0 < 2 * jnp.size(call["query"]) < aval.size

    def run(self, stock: Fn, call: Params, arrays: Tree, dim: int, axes: Axes) -> Tree:
        options = {k: v for k, v in call.items() if k not in ("sorted_arr", "query")}
        query, aval = call["query"], avals.type_of(call["query"])
        whole = reshards.respec(query, lambda _, spec: ((),) * len(spec), Why.WHOLE)
        found = stock(arrays, whole, **{**options, "dimension": dim + 1})
        found = found.sum(dim, found.dtype)
        is_alike = aval and aval.shape == found.shape
        return reshards.to(found, avals.spec_of(aval), Why.RESULT) if aval and is_alike else found
