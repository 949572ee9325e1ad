"""Marks the values whose sharding the user has stated, so that the schedule leaves them there.

JAX's own functions and our hooks state shardings too, and those bind nothing. The mark is a
reshard that moves nothing, in a named scope. Every transform knows it, and its transpose marks the
cotangent. A sharding that no type can state is the parameter of a primitive of ours.
"""

import functools
import inspect
import os
import types

import jax
from jax.interpreters import ad, batching, mlir

from sharding_rules import avals, private, registry
from sharding_rules.ir.mesh import Axes, Spec, without
from sharding_rules.private import Value, core
from sharding_rules.tracing import reshards
from sharding_rules.tracing.reshards import Why

_PACKAGE = os.path.dirname(os.path.dirname(__file__)) + os.sep
_OUR_OWN_BINDERS = ("bind_with_trace", "reshard", "_constrain_leaf", "lower_op", "lower")
"""Under these functions of ours, an op comes from a transform's rule, a hook or a lowering."""


def mark(x: Value) -> Value:
    """`x`, pinned to the sharding in its type, if the schedule could place it otherwise."""
    if not isinstance(x, core.Tracer) or (aval := avals.type_of(x)) is None or not aval.ndim:
        return x
    mesh = aval.sharding.mesh
    if avals.is_tagged(aval.sharding) or avals.grid_of(mesh).count(mesh.explicit_axes) == 1:
        return x
    return reshards.reshard(x, mesh, aval.sharding.spec, Why.PIN)


uneven_pin_p = registry.OwnPrimitive("uneven_pin")
uneven_pin_p.definition = lambda x, *, spec: x
uneven_pin_p.def_impl(uneven_pin_p.definition)
uneven_pin_p.def_abstract_eval(lambda x, *, spec: x)


def mark_uneven(x: Value, spec: Spec) -> Value:
    """`x`, pinned to axes that do not divide its dims, if it is being traced on Explicit axes."""
    return uneven_pin_p.bind(x, spec=spec) if isinstance(x, core.Tracer) and avals.type_of(x) else x


def _batched(operands: list[Value], dims: list[int], *, spec: Spec) -> tuple[Value, int]:
    (x,) = operands
    (dim,) = dims
    mapped: Axes = avals.spec_of(core.typeof(x))[dim]
    spec = without(spec, mapped)
    return uneven_pin_p.bind(x, spec=(*spec[:dim], mapped, *spec[dim:])), dim


@functools.cache
def define_uneven_pin() -> None:
    """Enters `uneven_pin_p` in JAX's rule tables, where it is inert unless it is bound."""
    ad.deflinear2(uneven_pin_p, lambda ct, _, *, spec: [uneven_pin_p.bind(ct, spec=spec)])
    batching.primitive_batchers[uneven_pin_p] = _batched
    mlir.register_lowering(uneven_pin_p, lambda _, x, *, spec: [x])


def is_pin(eqn: core.JaxprEqn) -> bool:
    is_reshard = registry.facts_of(eqn.primitive).only_moves
    return is_reshard and Why.within(str(eqn.source_info.name_stack)) is Why.PIN


def is_stated_by_user(frame: types.FrameType | None) -> bool:
    """Whether the op that `frame` binds is sharded by the user's `reshard` or `out_sharding=`.

    That is so if the outermost of the JAX functions that lead to it was given one. The op itself
    cannot tell, since JAX's functions fill in the same parameter, and there are too many to hook.
    """
    outermost = None
    while frame and (file := frame.f_code.co_filename).startswith((private.JAX_FOLDER, _PACKAGE)):
        if file.startswith(_PACKAGE):
            if frame.f_code.co_name in _OUR_OWN_BINDERS:
                return False
        elif not _passes_call_on(frame.f_code):
            outermost = frame
        frame = frame.f_back
    if outermost is None:
        return False
    # Before Python 3.13, a frame whose locals are read keeps a copy of them, and so leaks tracers.
    names = {"out_sharding", "out_shardings"}.intersection(outermost.f_code.co_varnames)
    return any(outermost.f_locals.get(name) is not None for name in names)


def _passes_call_on(code: types.CodeType) -> bool:
    """Whether a function of JAX's only stands between the user and the one that they call."""
    if code is inspect.unwrap(jax.reshard).__code__:
        return False
    if "_diversion" in code.co_varnames:  # a hook's trampoline, which bears its target's name
        return True
    return code is private.METHOD_OF_TRACER or code.co_filename.endswith(private.PLUMBING)
