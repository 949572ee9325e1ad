"""What a function or a kernel computes, as far as its jaxpr tells."""

from collections.abc import Callable, Iterable, Sequence

import jax.numpy as jnp
from jax import lax

from sharding_rules import avals, private, registry
from sharding_rules.private import Aval, ClosedJaxpr, Param, core

Reduce = Callable[[Iterable[float]], float]


def of_jaxpr(jaxpr: ClosedJaxpr, of_branches: Reduce = max) -> float:
    """Returns its arithmetic, with at least one operation for each element that an op gives.

    `of_branches` gives a `cond`'s from those of its branches.
    """
    return sum(_of_equation(eqn, of_branches) for eqn in private.opened(jaxpr).eqns)


def rate(operands: Sequence[Aval], precision: Param, is_product: bool) -> str | None:
    """Returns which of a machine's rates an op runs at. Only a product uses the matrix units.

    A product goes by the dtypes of its two largest operands, and by its `precision`.
    """
    largest = sorted(operands, key=lambda x: -x.size)[:2] if len(operands) > 2 else operands
    dtypes = [x.dtype for x in largest if jnp.issubdtype(x.dtype, jnp.number)]
    if isinstance(precision, lax.DotAlgorithmPreset) and precision.name != "DEFAULT":
        return next((r for part, r in _ALGORITHMS.items() if part in precision.name), None)
    if any(dtype in ("float64", "complex128") for dtype in dtypes):
        return "float64"
    size = max((dtype.itemsize for dtype in dtypes), default=2)
    if not is_product or (size > 2 and all(jnp.issubdtype(d, jnp.integer) for d in dtypes)):
        return "highest"
    if size == 1:
        kinds = {"int8" if jnp.issubdtype(dtype, jnp.integer) else "fp8" for dtype in dtypes}
        return kinds.pop() if len(kinds) == 1 else None  # a mixed pair is widened
    if size == 2:
        return None
    stated = (
        {each.name.lower() for each in precision}
        if isinstance(precision, tuple) and not isinstance(precision, lax.DotAlgorithm)
        else set()
    )
    return next((name for name in ("highest", "high") if name in stated), "float32")


_ALGORITHMS = {
    "F64": "float64", "F8": "fp8", "_X3": "high", "_X": "highest", "TF32": "float32",
    "F32_F32_F32": "highest",
}  # fmt: skip
"""The rate of a `DotAlgorithmPreset`, by the first of these parts that its name has."""


def unknowns(eqn: core.JaxprEqn) -> list[str]:
    """Returns the names of the ops, of one and those within it, whose cost nothing tells."""
    entry = registry.lookup(eqn.primitive)
    params = eqn.params
    if params.get("cost_estimate"):
        return []
    if entry is None or entry.facts.is_foreign or entry.facts.control == "while":
        return [eqn.primitive.name]
    if "grid_mapping" in params:  # the ops of a kernel need no entries
        has_loop = any(op.primitive.name == "while" for op in private.equations(params["jaxpr"]))
        return [entry.name] * bool(has_loop or params["grid_mapping"].num_dynamic_grid_bounds)
    return [
        name
        for body in private.bodies(eqn)
        for op in private.opened(body).eqns
        for name in unknowns(op)
    ]


def _of_equation(eqn: core.JaxprEqn, of_branches: Reduce) -> float:
    operands, results = avals.of_equation(eqn)
    facts = registry.facts_of(eqn.primitive)
    if facts.flops:
        return facts.flops(*operands, results=results, **eqn.params)
    if not registry.rule_of(eqn.primitive) and (bodies := private.bodies(eqn)):
        trips = length if isinstance(length := eqn.params.get("length"), int) else 1
        each = [of_jaxpr(body, of_branches) for body in bodies]
        return trips * (of_branches(each) if facts.control == "cond" else sum(each))
    return max((getattr(result, "size", 0) for result in results), default=0)
