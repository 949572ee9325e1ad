"""Proves that integers are constant, or affine in their own place and in a scan's row."""

import operator
from collections.abc import Callable, Sequence
from typing import NamedTuple

import numpy as np
from jax import lax

from sharding_rules import private, registry
from sharding_rules.analyses.view import Atom, Passed, View
from sharding_rules.private import Aval, core

DEEPEST = 48
"""Through how many ops an integer is followed. Python's stack limits it."""


class Affine(NamedTuple):
    """An array whose element at `place` is `offset + dot(steps, place) + per_row * row`.

    Attributes:
        steps: One for each dim. It is 0 for a dim of size 1.
        per_row: `row` is the one that the innermost scan is at, whichever way that runs.
    """

    offset: int
    steps: tuple[int, ...] = ()
    per_row: int = 0

    @property
    def constant(self) -> int | None:
        """The value of every element, if there is one."""
        return None if any(self.steps) or self.per_row else self.offset

    @property
    def ramp(self) -> int | None:
        """The dim along which it is 0, 1, 2 and so on, if it is nothing else."""
        is_ramp = not self.offset and not self.per_row and sum(map(abs, self.steps)) == 1
        return self.steps.index(1) if is_ramp and 1 in self.steps else None


def of(view: View, atom: Atom, depth: int = 0) -> Affine | None:
    """Returns what is known of an array of integers or bools; None if nothing is."""
    atom = view.origin(atom)
    if not _is_integral(atom.aval) or depth > DEEPEST:
        return None
    if isinstance(atom, core.Literal):
        return _of_array(atom.val)
    key = Affine, atom
    if key not in view.memo:
        found = _of_variable(view, atom, depth + 1)
        view.memo[key] = _fitted(view, found, atom.aval) if found else None
    return view.memo[key]


def columns(view: View, indices: Atom) -> list[Affine | None]:
    """Returns what is known of each column of a gather's or a scatter's indices."""
    indices = view.origin(indices)
    *shape, count = indices.aval.shape
    maker = view.maker(indices)
    constant = view.constant(indices)
    argument = view.argument(indices)
    if isinstance(constant, np.ndarray):
        return [_of_array(constant[..., column]) for column in range(count)]
    if maker and maker.primitive is lax.concatenate_p and maker.params["dimension"] == len(shape):
        return [column for part in maker.invars for column in columns(view, part)]
    if maker and maker.primitive.name == "stack" and maker.params["axis"] == len(shape):
        return [of(view, column) for column in maker.invars]
    if maker and _keeps_integers(maker):
        return [c and _fitted(view, c, indices.aval) for c in columns(view, maker.invars[0])]
    if argument and view.outer and argument.passed is Passed.WHOLE:
        return [_passed_in(view, column) for column in columns(view.outer, argument.operand)]
    if argument and view.outer and argument.passed is Passed.ROW:
        if saved := stacked(view.outer, argument.operand):
            return columns(*saved)
    known = of(view, indices)
    if known is None:
        return [None] * count
    *steps, last = known.steps
    return [Affine(known.offset + last * c, tuple(steps), known.per_row) for c in range(count)]


def stacked(view: View, atom: Atom) -> tuple[View, Atom] | None:
    """For a scan's stacked result, returns the view of its body and the row that that gives."""
    scan = view.maker(atom)
    if scan is None or registry.facts_of(scan.primitive).control != "scan":
        return None
    index = scan.outvars.index(view.origin(atom))
    if index < private.scan_counts(scan.params)[1]:
        return None
    inner = view.inner(scan, scan.params["jaxpr"])
    return inner, inner.body.outvars[index]


def counter_step(view: View, carry: int) -> int | None:
    """Returns the constant that each trip of a scan's body adds to a carry, if it adds one."""
    assert view.region
    var = view.body.invars[private.scan_counts(view.region.params)[0] + carry]
    maker = view.maker(view.body.outvars[carry])
    if not _is_integral(var.aval) or not maker or maker.primitive not in (lax.add_p, lax.sub_p):
        return None
    first, second = map(view.origin, maker.invars)
    if second is var and maker.primitive is lax.add_p:
        first, second = second, first
    step = view.constant(second)
    if first is not var or not isinstance(step, np.ndarray | np.generic | int) or np.ndim(step):
        return None
    return int(step) if maker.primitive is lax.add_p else -int(step)


def _is_integral(aval: Aval) -> bool:
    if type(aval) is not core.ShapedArray or not core.is_constant_shape(aval.shape):
        return False
    return isinstance(aval.dtype, np.dtype) and aval.dtype.kind in "iub"


def _keeps_integers(eqn: core.JaxprEqn) -> bool:
    """Whether an op gives its operand's integers, if they fit its result's dtype."""
    is_cast = eqn.primitive is lax.convert_element_type_p
    is_mark = eqn.primitive.name in ("pvary", "mark_varying", "reshard")
    return (is_cast or is_mark) and _is_integral(eqn.invars[0].aval)


def _of_array(value: object) -> Affine | None:
    """A constant on a device is left unread, since other processes may hold parts of it."""
    if not isinstance(value, np.ndarray | np.generic | int) or not np.size(value):
        return None
    array = np.asarray(value)
    if array.dtype.kind not in "iub" or int(array.max()) >= 2**31 or int(array.min()) < -(2**31):
        return None
    steps = []
    for dim in range(array.ndim):
        differences = np.diff(array.astype(np.int64), axis=dim)
        step = int(differences.flat[0]) if differences.size else 0
        if (differences != step).any():
            return None
        steps.append(step)
    return Affine(int(array.flat[0]), tuple(steps))


def _of_variable(view: View, var: core.Var, depth: int) -> Affine | None:
    constant = view.constant(var)
    if constant is not None:
        return _of_array(constant)
    if view.argument(var):
        return _of_argument(view, var, depth)
    if saved := stacked(view, var):
        row = of(*saved, depth)
        return row and Affine(row.offset, (row.per_row, *row.steps))
    maker = view.maker(var)
    if maker is None or not (maker.primitive in _OPS or _keeps_integers(maker)):
        return None
    operands = [of(view, atom, depth) for atom in maker.invars]
    return _OPS.get(maker.primitive, _same)(view, maker, *operands)


def _of_argument(view: View, var: core.Var, depth: int) -> Affine | None:
    argument = view.argument(var)
    assert argument and view.outer and view.region
    given = _passed_in(view, of(view.outer, argument.operand, depth))
    if given is None or argument.passed is Passed.WHOLE:
        return given
    if argument.passed is Passed.ROW:
        return Affine(given.offset, given.steps[1:], given.steps[0])
    if registry.facts_of(view.region.primitive).control != "scan":
        return None
    params = view.region.params
    step = counter_step(view, view.body.invars.index(var) - private.scan_counts(params)[0])
    if step is None:
        return None
    if params["reverse"]:  # the first trip has the last row
        return Affine(given.offset + step * (params["length"] - 1), given.steps, -step)
    return Affine(given.offset, given.steps, step)


def _passed_in(view: View, known: Affine | None) -> Affine | None:
    """What is known of an outer value inside a region. In a loop, `row` means another loop's."""
    assert view.region
    is_loop = registry.facts_of(view.region.primitive).control in ("scan", "while")
    return None if known is None or (is_loop and known.per_row) else known


def _rows(view: View) -> int:
    """The length of the innermost scan round a body."""
    scans = (r for r in view.regions if registry.facts_of(r.primitive).control == "scan")
    return next((scan.params["length"] for scan in scans), 1)


def _bounds(view: View, known: Affine, shape: Sequence[int]) -> tuple[int, int]:
    """The least and the greatest value. A column of indices lacks the last dim of `shape`."""
    spans = [step * (size - 1) for step, size in zip(known.steps, shape, strict=False)]
    spans.append(known.per_row * (_rows(view) - 1))
    low = known.offset + sum(min(span, 0) for span in spans)
    return low, low + sum(map(abs, spans))


def _fitted(view: View, known: Affine, aval: Aval) -> Affine | None:
    """`known`, unless the dtype would wrap it."""
    low, high = _bounds(view, known, aval.shape)
    info = None if aval.dtype == bool else np.iinfo(aval.dtype)
    least, most = (info.min, info.max) if info else (0, 1)
    steps = (step if size > 1 else 0 for step, size in zip(known.steps, aval.shape, strict=False))
    return known._replace(steps=tuple(steps)) if least <= low and high <= most else None


# Each of these takes an op and what is known of its operands, and gives the same of its result.


def _same(view: View, eqn: core.JaxprEqn, x: Affine | None) -> Affine | None:
    return x


def _rank(eqn: core.JaxprEqn) -> int:
    return eqn.outvars[0].aval.ndim  # type: ignore[attr-defined]


def _weighted(eqn: core.JaxprEqn, *terms: tuple[int, Affine]) -> Affine:
    """A sum of arrays times numbers. Scalars are broadcast."""
    steps = [sum(k * x.steps[dim] for k, x in terms if x.steps) for dim in range(_rank(eqn))]
    offset = sum(k * x.offset for k, x in terms)
    return Affine(offset, tuple(steps), sum(k * x.per_row for k, x in terms))


def _iota(view: View, eqn: core.JaxprEqn) -> Affine:
    return Affine(0, tuple(int(dim == eqn.params["dimension"]) for dim in range(_rank(eqn))))


def _add(view: View, eqn: core.JaxprEqn, x: Affine | None, y: Affine | None) -> Affine | None:
    sign = 1 if eqn.primitive is lax.add_p else -1
    return _weighted(eqn, (1, x), (sign, y)) if x and y else None


def _mul(view: View, eqn: core.JaxprEqn, x: Affine | None, y: Affine | None) -> Affine | None:
    if x and y and x.constant is not None:
        return _weighted(eqn, (x.constant, y))
    if x and y and y.constant is not None:
        return _weighted(eqn, (y.constant, x))
    return None


def _compare(view: View, eqn: core.JaxprEqn, x: Affine | None, y: Affine | None) -> Affine | None:
    """A comparison is known if it has one answer for every element, as `index < 0` has."""
    if x is None or y is None:
        return None
    bounds = _bounds(view, _weighted(eqn, (1, x), (-1, y)), eqn.outvars[0].aval.shape)  # type: ignore[attr-defined]
    first, last = (_COMPARISONS[eqn.primitive](difference, 0) for difference in bounds)
    return Affine(int(first), (0,) * _rank(eqn)) if first == last else None


def _select(
    view: View, eqn: core.JaxprEqn, which: Affine | None, *cases: Affine | None
) -> Affine | None:
    if which is None or which.constant not in range(len(cases)):
        return None
    return cases[which.offset]


def _broadcast(view: View, eqn: core.JaxprEqn, x: Affine | None) -> Affine | None:
    if x is None:
        return None
    placed = dict(zip(eqn.params["broadcast_dimensions"], x.steps, strict=True))
    return x._replace(steps=tuple(placed.get(dim, 0) for dim in range(_rank(eqn))))


def _transpose(view: View, eqn: core.JaxprEqn, x: Affine | None) -> Affine | None:
    return x and x._replace(steps=tuple(x.steps[dim] for dim in eqn.params["permutation"]))


def _reshape(view: View, eqn: core.JaxprEqn, x: Affine | None) -> Affine | None:
    """Each dim of the result must lie within one of the operand's."""
    is_transposing = eqn.primitive is lax.reshape_p and eqn.params["dimensions"] is not None
    if x is None or is_transposing:
        return None
    old = zip(eqn.invars[0].aval.shape, x.steps, strict=True)  # type: ignore[attr-defined]
    left = [(size, step) for size, step in old if size > 1]
    steps = []
    for size in reversed(eqn.outvars[0].aval.shape):  # type: ignore[attr-defined]
        if size == 1:
            steps.append(0)
            continue
        if not left or not size or left[-1][0] % size:
            return None
        rest, step = left.pop()
        steps.append(step)
        if rest > size:
            left.append((rest // size, step * size))
    return x._replace(steps=tuple(reversed(steps)))


_COMPARISONS = {
    lax.lt_p: operator.lt,
    lax.le_p: operator.le,
    lax.gt_p: operator.gt,
    lax.ge_p: operator.ge,
}

_OPS: dict[core.Primitive, Callable[..., Affine | None]] = {
    lax.iota_p: _iota,
    lax.add_p: _add,
    lax.sub_p: _add,
    lax.mul_p: _mul,
    lax.select_n_p: _select,
    lax.broadcast_in_dim_p: _broadcast,
    lax.transpose_p: _transpose,
    lax.reshape_p: _reshape,
    lax.squeeze_p: _reshape,
    **dict.fromkeys(_COMPARISONS, _compare),
}
