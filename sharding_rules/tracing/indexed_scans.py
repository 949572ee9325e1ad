"""Finds the axes on the dim that a scan steps through by index, as in `lax.map(lambda i: x[i])`.

Its stacked results take those axes, as they would if `x` were among its `xs`.
"""

import math

from jax import lax

from sharding_rules import avals, private, registry
from sharding_rules.inference import op_types
from sharding_rules.ir.mesh import Axes
from sharding_rules.private import Params, core


def stepped_axes(params: Params) -> Axes:
    """Returns the axes on a dim of a scan's constant, of which each trip reads an equal part."""
    body = private.opened(params["jaxpr"])
    consts = body.invars[: private.scan_counts(params)[0]]
    arrays = {var for var in consts if avals.explicit_mesh([var.aval])}
    length = params["length"]
    return _within(body, arrays, length) if arrays and isinstance(length, int) else ()


def _within(body: core.Jaxpr, arrays: set[core.Var], length: int) -> Axes:
    for eqn in body.eqns:
        given = [isinstance(atom, core.Var) and atom in arrays for atom in eqn.invars]
        axes: Axes = ()
        if eqn.primitive in (lax.dynamic_slice_p, lax.gather_p) and given[0]:
            axes = _of_read(eqn, length)
        elif any(given) and registry.facts_of(eqn.primitive).control in ("call", "remat"):
            inner = private.opened(eqn.params[private.body_name(eqn)])
            passed = {var for var, is_given in zip(inner.invars, given, strict=True) if is_given}
            axes = _within(inner, passed, length)
        if axes:
            return axes
    return ()


def _of_read(eqn: core.JaxprEqn, length: int) -> Axes:
    operands = avals.of_equation(eqn)[0]
    if not op_types.is_refused(eqn.primitive, operands, eqn.params):
        return ()  # stock JAX runs the loop, so its types stand
    x = operands[0]
    places = math.prod(operands[1].shape[:-1]) if eqn.primitive is lax.gather_p else 1
    for dim, size in enumerate(eqn.params["slice_sizes"]):
        count = avals.shard_count(x, dim)
        is_stepped = size < x.shape[dim] == size * places * length
        if is_stepped and count > 1 and length % count == 0:
            return avals.spec_of(x)[dim]
    return ()
