"""Follows the scalar arithmetic that a Pallas kernel or an index map does on its grid position."""

from collections.abc import Callable, Sequence
from typing import NamedTuple

import numpy as np

from sharding_rules import private, registry
from sharding_rules.private import ClosedJaxpr, core


class Scalar(NamedTuple):
    """What is known of a value.

    Attributes:
        axes: The grid axes that it may depend on.
        steps: Its value at each step of that axis, if it depends on one at most and on no data.
    """

    axes: frozenset[int] = frozenset()
    steps: np.ndarray | None = None


_OPS: dict[str, Callable[..., np.ndarray]] = {
    "add": np.add, "sub": np.subtract, "mul": np.multiply, "rem": np.fmod, "neg": np.negative,
    "div": lambda a, b: (a - np.fmod(a, b)) // b, "sign": np.sign,
    "max": np.maximum, "min": np.minimum,
    "and": np.bitwise_and, "or": np.bitwise_or, "not": np.invert,
    "eq": np.equal, "ne": np.not_equal, "lt": np.less, "le": np.less_equal,
    "gt": np.greater, "ge": np.greater_equal,
    "convert_element_type": np.asarray,
    "select_n": lambda which, *cases: np.choose(which.astype(int), cases),
}  # fmt: skip


class Values:
    """The values of one jaxpr so far.

    Args:
        jaxpr: The jaxpr.
        inputs: What is known of its arguments.
        program_ids: What is known of `program_id(0)`, `program_id(1)` and so on.
    """

    def __init__(
        self, jaxpr: core.Jaxpr, inputs: Sequence[Scalar], program_ids: Sequence[Scalar]
    ) -> None:
        self._known = dict(zip(jaxpr.invars, inputs, strict=True))
        self._program_ids = program_ids

    def __getitem__(self, atom: core.Atom) -> Scalar:
        if isinstance(atom, core.Literal):
            return Scalar(steps=np.asarray(atom.val) if _is_index(atom) else None)
        return self._known.get(atom, Scalar())

    def run(self, eqn: core.JaxprEqn) -> None:
        """Notes what is known of an op's results."""
        name = eqn.primitive.name
        operands = [self[atom] for atom in eqn.invars]
        axes = frozenset().union(*(x.axes for x in operands))
        steps = [x.steps for x in operands]
        results = [Scalar(axes)] * len(eqn.outvars)
        if name == "program_id":
            results = [self._program_ids[eqn.params["axis"]]]
        elif registry.facts_of(eqn.primitive).control == "call":
            results = evaluate(private.bodies(eqn)[0], operands, self._program_ids)
        elif name in _OPS and len(axes) < 2 and all(x is not None for x in steps):
            if _is_index(result := eqn.outvars[0]):
                with np.errstate(all="ignore"):
                    results = [Scalar(axes, np.asarray(_OPS[name](*steps), result.aval.dtype))]  # type: ignore[attr-defined]
        self._known.update(zip(eqn.outvars, results, strict=True))


def evaluate(
    jaxpr: ClosedJaxpr, inputs: Sequence[Scalar], program_ids: Sequence[Scalar]
) -> list[Scalar]:
    """Returns what is known of a jaxpr's results. The arguments are those of `Values`."""
    values = Values(body := private.opened(jaxpr), inputs, program_ids)
    for eqn in body.eqns:
        values.run(eqn)
    return [values[atom] for atom in body.outvars]


def overwrites_first(
    jaxpr: core.Jaxpr, inputs: Sequence[Scalar], program_ids: Sequence[Scalar], index: int
) -> bool | None:
    """Whether the first thing that a kernel does with the ref `index` is surely to fill it.

    Returns None if it surely does not touch the ref.
    """
    values = Values(jaxpr, inputs, program_ids)
    ref = jaxpr.invars[index]
    for eqn in jaxpr.eqns:
        places = [place for place, atom in enumerate(eqn.invars) if atom is ref]
        operands = [values[x] for x in eqn.invars]
        control = registry.facts_of(eqn.primitive).control
        if len(places) == 1 and control in ("call", "cond"):
            taken = operands[0].steps if (skip := control == "cond") else np.zeros((), int)
            if taken is None or taken.min() != taken.max():
                return False
            body = private.opened(private.bodies(eqn)[int(taken.max())])
            found = overwrites_first(body, operands[skip:], program_ids, places[0] - skip)
            if found is not None:
                return found
        elif places:
            return _fills(eqn, jaxpr)
        values.run(eqn)
    return None


def _fills(eqn: core.JaxprEqn, jaxpr: core.Jaxpr) -> bool:
    """Whether an op writes all of a ref, and what was there before goes unused."""
    if eqn.primitive.name != "swap":
        return False
    ref, value, *indices = (atom.aval for atom in eqn.invars)
    if any(index.ndim for index in indices):  # type: ignore[attr-defined]
        return False  # an array of indices may name one place twice
    used = (*jaxpr.outvars, *(atom for each in jaxpr.eqns for atom in each.invars))
    is_all = (ref.size, ref.dtype) == (value.size, value.dtype)  # type: ignore[attr-defined]
    return is_all and not any(atom is eqn.outvars[0] for atom in used)


def _is_index(atom: core.Atom) -> bool:
    aval = atom.aval
    return type(aval) is core.ShapedArray and not aval.ndim and aval.dtype in ("bool", "i4", "i8")
