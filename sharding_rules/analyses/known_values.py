"""Bounds each element of an array that depends on no argument, by computing it on the host.

Integers are exact. A device may round floats otherwise, so those are intervals, and an integer that
is rounded from one may have two values.
"""

import functools
import itertools
from collections.abc import Callable, Sequence
from typing import NamedTuple

import jax
import jax.numpy as jnp
import numpy as np
from jax import lax

from sharding_rules import avals
from sharding_rules.analyses import known_indices
from sharding_rules.analyses.view import Atom, Passed, View
from sharding_rules.private import Aval, Param, Value, core

LARGEST = 2**22
"""The most elements in an array that is computed."""

ULPS = 4
"""By how much a device's result of one op may be off. XLA divides by a constant's reciprocal."""


class Bounds(NamedTuple):
    """The least and the greatest value of each element, as int64 or float64."""

    low: np.ndarray
    high: np.ndarray

    @property
    def is_exact(self) -> bool:
        return self.low is self.high or np.array_equal(self.low, self.high)


def of(view: View, atom: Atom, depth: int = 0) -> Bounds | None:
    """Returns the bounds of an array of bools, integers or floats; None if they are unknown."""
    atom = view.origin(atom)
    if not _is_computable(atom.aval) or depth > known_indices.DEEPEST:
        return None
    if isinstance(atom, core.Literal):
        return _of_constant(atom.val, atom.aval)
    key = Bounds, atom
    if key not in view.memo:
        with np.errstate(all="ignore"):
            view.memo[key] = _fitted(_of_variable(view, atom, depth + 1), atom.aval)
    return view.memo[key]


def _is_computable(aval: Aval) -> bool:
    if type(aval) is not core.ShapedArray or not core.is_constant_shape(aval.shape):
        return False
    is_plain = isinstance(aval.dtype, np.dtype) and aval.dtype.kind in "biuf"
    is_narrow = is_plain and aval.dtype.kind == "f" and aval.dtype.itemsize < 4
    return is_plain and not is_narrow and 0 < aval.size <= LARGEST


def _of_constant(value: Value, aval: Aval) -> Bounds | None:
    if isinstance(value, jax.Array):
        # Other processes may hold parts of it.
        if isinstance(value, core.Tracer) or not value.is_fully_addressable:
            return None
    array = np.asarray(value, aval.dtype)
    if array.dtype.kind != "f" and int(array.max()) >= 2**31:
        return None
    wide = array.astype(np.float64 if array.dtype.kind == "f" else np.int64)
    return _fitted(Bounds(wide, wide), aval)


def _fitted(found: Bounds | None, aval: Aval) -> Bounds | None:
    """`found`, unless an integer would wrap round, or a product of two would in int64."""
    if found is None:
        return None
    least, most = -(2**31), 2**31 - 1
    if aval.dtype.kind in "iu":
        least = max(least, np.iinfo(aval.dtype).min)
        most = min(most, np.iinfo(aval.dtype).max)
    if not (least <= found.low.min() and found.high.max() <= most):  # or is a NaN
        return None
    wide = np.float64 if aval.dtype.kind == "f" else np.int64
    return Bounds(*(np.broadcast_to(end.astype(wide, copy=False), aval.shape) for end in found))


def _of_variable(view: View, var: core.Var, depth: int) -> Bounds | None:
    constant = view.constant(var)
    if constant is not None:
        return _of_constant(constant, var.aval)
    if argument := view.argument(var):
        assert view.outer
        if argument.passed is Passed.ROW:  # what a forward loop has saved on each trip
            saved = known_indices.stacked(view.outer, argument.operand)
            return of(*saved, depth) if saved else None
        return of(view.outer, argument.operand, depth) if argument.passed is Passed.WHOLE else None
    eqn = view.maker(var)
    if eqn is None or not view.may_rewrite(eqn):
        return None
    name = eqn.primitive.name
    if not (name in _MOVES or name in _MONOTONIC or name in _ON_INTEGERS or name == "select_n"):
        return None
    operands = []
    for atom in eqn.invars:
        if (known := of(view, atom, depth)) is None:
            return None
        operands.append(known)
    return _of_op(eqn, eqn.outvars.index(var), operands)


def _of_op(eqn: core.JaxprEqn, index: int, operands: Sequence[Bounds]) -> Bounds | None:
    name = eqn.primitive.name
    types, results = avals.of_equation(eqn)
    params = {**eqn.params, "result": results[index], "index": index}
    if name in _MOVES:
        sides = zip(*operands, strict=True) if operands else [(), ()]
        moved = Bounds(*(_MOVES[name](*side, **params) for side in sides))
        return _rounded(moved, results[index], 0) if name == "iota" else moved
    if name == "select_n":
        which, *cases = operands
        if not which.is_exact or which.low.min() < 0 or which.high.max() >= len(cases):
            return None
        return Bounds(*(np.choose(which.low, side) for side in zip(*cases, strict=True)))
    are_integers = all(aval.dtype.kind != "f" for aval in types)
    if name in _ON_INTEGERS and are_integers:
        if not all(each.is_exact for each in operands):
            return None
        value = _ON_INTEGERS[name](*(each.low for each in operands), **params)
        return None if value is None else Bounds(value, value)
    if name not in _MONOTONIC or (
        name == "div" and (operands[1].low * operands[1].high <= 0).any()
    ):
        return None
    if name == "convert_element_type" and results[0].dtype == bool:
        return None
    # Such an op takes its extremes where each operand does.
    ends = ([each.low] if each.is_exact else each for each in operands)
    corners = [_MONOTONIC[name](*corner, **params) for corner in itertools.product(*ends)]
    found = Bounds(functools.reduce(np.minimum, corners), functools.reduce(np.maximum, corners))
    if name not in _ROUNDING:
        return found
    # XLA may regroup a sum, so its error goes by its terms.
    terms = sum(abs(end) for each in operands for end in each) if name in ("add", "sub") else 0
    return _rounded(found, results[0], terms)


def _rounded(found: Bounds, aval: Aval, terms: np.ndarray | int) -> Bounds:
    """`found`, widened by what a device may lose in a float of this type."""
    if aval.dtype.kind != "f":
        return found
    error = ULPS * jnp.finfo(aval.dtype).eps * np.maximum(abs(found.low), terms)
    return Bounds(found.low - error, found.high + error)


def _broadcast(x: np.ndarray, *, result: Aval, broadcast_dimensions: Param, **_: Param) -> Value:
    shape = [1] * result.ndim
    for size, dim in zip(x.shape, broadcast_dimensions, strict=True):
        shape[dim] = size
    return x.transpose(np.argsort(broadcast_dimensions)).reshape(shape)


def _iota(*, result: Aval, dimension: int, **_: Param) -> np.ndarray:
    return np.indices(result.shape, sparse=True)[dimension]


def _reshape(x: np.ndarray, *, result: Aval, dimensions: Param, **_: Param) -> np.ndarray:
    return x.transpose(dimensions or range(x.ndim)).reshape(result.shape)


def _slice(x: np.ndarray, **params: Param) -> np.ndarray:
    strides = params["strides"] or [1] * x.ndim
    return x[tuple(map(slice, params["start_indices"], params["limit_indices"], strides))]


def _split(x: np.ndarray, *, sizes: Param, axis: int, index: int, **_: Param) -> np.ndarray:
    return np.split(x, np.cumsum(sizes)[:-1], axis)[index]


def _convert(x: np.ndarray, *, result: Aval, **_: Param) -> np.ndarray:
    return x if result.dtype.kind == "f" else np.trunc(x)


def _round(x: np.ndarray, *, rounding_method: Param, **_: Param) -> np.ndarray:
    if rounding_method == lax.RoundingMethod.TO_NEAREST_EVEN:
        return np.rint(x)
    return np.trunc(x + np.copysign(0.5, x))


def _sort(*arrays: np.ndarray, index: int, **params: Param) -> np.ndarray | None:
    if not params["is_stable"] and len(arrays) > params["num_keys"]:
        return None
    order = np.lexsort(arrays[: params["num_keys"]][::-1], params["dimension"])
    return np.take_along_axis(arrays[index], order, params["dimension"])


def _quotient(x: np.ndarray, y: np.ndarray, **_: Param) -> np.ndarray | None:
    return (x - np.fmod(x, y)) // y if y.all() else None


def _plain(fn: Callable[..., Value]) -> Callable[..., Value]:
    """`fn` as an op that needs none of its parameters."""
    return lambda *operands, **_: fn(*operands)


_MOVES: dict[str, Callable[..., np.ndarray]] = {
    "broadcast_in_dim": _broadcast,
    "concatenate": lambda *arrays, dimension, **_: np.concatenate(arrays, dimension),
    "iota": _iota,
    "reshape": _reshape,
    "rev": lambda x, *, dimensions, **_: np.flip(x, dimensions),
    "slice": _slice,
    "split": _split,
    "squeeze": lambda x, *, result, **_: x.reshape(result.shape),
    "stack": lambda *arrays, axis, **_: np.stack(arrays, axis),
    "transpose": lambda x, *, permutation, **_: x.transpose(permutation),
    **dict.fromkeys(["copy", "mark_varying", "pvary", "reshard"], _plain(lambda x: x)),
}
"""The ops that only move elements, by name."""

_MONOTONIC: dict[str, Callable[..., np.ndarray]] = {
    "add": _plain(np.add),
    "ceil": _plain(np.ceil),
    "clamp": _plain(lambda low, x, high: np.minimum(np.maximum(x, low), high)),
    "convert_element_type": _convert,
    "div": _plain(np.divide),
    "floor": _plain(np.floor),
    "ge": _plain(np.greater_equal),
    "gt": _plain(np.greater),
    "le": _plain(np.less_equal),
    "lt": _plain(np.less),
    "max": _plain(np.maximum),
    "min": _plain(np.minimum),
    "mul": _plain(np.multiply),
    "neg": _plain(np.negative),
    "round": _round,
    "sub": _plain(np.subtract),
}
"""Those that are monotonic in each operand."""

_ROUNDING = "add", "convert_element_type", "div", "mul", "sub"

_ON_INTEGERS: dict[str, Callable[..., np.ndarray | None]] = {
    "abs": _plain(np.abs),
    "and": _plain(np.bitwise_and),
    "div": _quotient,
    "eq": _plain(np.equal),
    "ne": _plain(np.not_equal),
    "or": _plain(np.bitwise_or),
    "rem": _plain(lambda x, y: np.fmod(x, y) if y.all() else None),
    "sign": _plain(np.sign),
    "sort": _sort,
    "xor": _plain(np.bitwise_xor),
}
"""Those that are computed only on integers that are known exactly."""
