"""Lets a `shard_map` of ours stand inside a user's, whose replicas hold different data.

Ours has `check_vma` off, since the code in it knows nothing of our axes. JAX then also forgets that
values vary along the user's axes, and so would not sum a weight's gradient over those.
"""

import functools
from collections.abc import Sequence

import jax
from jax import lax
from jax.interpreters import ad, batching, mlir

from sharding_rules import private, registry
from sharding_rules.private import Aval, Fn, Value, core

mark_varying_p = registry.OwnPrimitive("mark_varying")
"""Says along which manual axes a value varies. Unlike `pcast`, its transpose sums nothing."""
mark_varying_p.definition = lambda x, *, axes: x
mark_varying_p.def_impl(mark_varying_p.definition)


@mark_varying_p.def_abstract_eval
def _type(x: Aval, *, axes: frozenset[str]) -> Aval:
    return private.varying(x, axes)


def on_each_replica(fn: Fn, operands: Sequence[Value]) -> list[Value]:
    """Returns `fn(*operands)`, for a function that has no collective along the user's axes.

    As those of a primitive do, its results vary along every axis that some operand does.
    """
    axes = frozenset[str]().union(*map(_varying, operands))
    if not axes:
        return list(fn(*operands))
    unmarked = []
    for x in operands:
        # The transpose of this cast is what sums a shared operand's gradient over the replicas.
        own = lax.pcast(x, tuple(sorted(axes - _varying(x), key=str)), to="varying")
        unmarked.append(marked(own, frozenset()))
    return [marked(y, axes) for y in fn(*unmarked)]


def marked(x: Value, axes: frozenset[str]) -> Value:
    """Returns `x`, with a type that varies along just `axes`, whether or not its values do."""
    _define()
    return x if _varying(x) == axes else mark_varying_p.bind(x, axes=axes)


def alike(*values: Value) -> list[Value]:
    """Returns the values with types that vary along the same axes, as a primitive needs them."""
    axes = frozenset[str]().union(*map(_varying, values))
    return [marked(x, axes) for x in values]


def zeros(aval: Aval) -> Value:
    """Returns zeros of exactly that type."""
    if jax.dtypes.issubdtype(aval.dtype, jax.dtypes.prng_key):
        found = lax.full(aval.shape, 0, aval.dtype, sharding=aval.sharding)
    else:
        found = private.ad_util.zeros_like_aval(aval)
    return marked(found, aval.mat.varying)


def _varying(x: Value) -> frozenset[str]:
    aval = core.typeof(x)
    return aval.mat.varying if type(aval) is core.ShapedArray else frozenset()


def _jvp(
    primals: list[Value], tangents: list[Value], *, axes: frozenset[str]
) -> tuple[Value, Value]:
    """`jax.jvp` lets the replicas share a tangent whose primal varies. Its gradient is a sum."""
    (x,) = primals
    (tangent,) = tangents
    result = mark_varying_p.bind(x, axes=axes)
    if type(tangent) is ad.Zero:
        return result, ad.Zero(core.typeof(result).to_tangent_aval())
    shared = _varying(x) - _varying(tangent)
    if shared:
        tangent = lax.pcast(tangent, tuple(sorted(shared, key=str)), to="varying")
    return result, mark_varying_p.bind(tangent, axes=axes)


def _transpose(cotangent: Value, x: Value, *, axes: frozenset[str]) -> list[Value]:
    return [mark_varying_p.bind(cotangent, axes=x.aval.mat.varying)]


@functools.cache
def _define() -> None:
    """Enters `mark_varying_p` in JAX's rule tables, where it is inert unless it is bound."""
    ad.deflinear2(mark_varying_p, _transpose)
    ad.primitive_jvps[mark_varying_p] = _jvp
    batching.defvectorized(mark_varying_p)
    mlir.register_lowering(mark_varying_p, lambda _, x, *, axes: [x])
