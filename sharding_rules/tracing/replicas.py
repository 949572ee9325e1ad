"""Lets a `shard_map` of ours stand inside a user's, whose replicas hold different data.

Ours has `check_vma` off, since the code in it knows nothing of our axes. JAX would then also forget
that values vary along the user's axes. It would not sum a weight's gradient over those, and would
type what each replica keeps for its backward pass as one replicated array.
"""

import dataclasses
import functools
from collections.abc import Sequence
from typing import cast

import jax
from jax import lax
from jax.interpreters import ad, batching, mlir

from sharding_rules import private, registry, staging
from sharding_rules.private import Aval, Fn, Param, Value, core

mark_varying_p = registry.OwnPrimitive("mark_varying")
"""Says along which manual axes a value varies. Unlike `pcast`, its transpose sums nothing."""
mark_varying_p.definition = lambda x, *, axes: x
mark_varying_p.def_impl(mark_varying_p.definition)


@mark_varying_p.def_abstract_eval
def _type(x: Aval, *, axes: frozenset[str]) -> Aval:
    return private.varying(x, axes)


@dataclasses.dataclass(frozen=True)
class Unchecked:
    """A false `check_vma`, for a `shard_map` whose results all vary along the user's `axes`.

    JAX hands it on to every derivative of the call. `shim/hooks/shard_map.py` gives it its effect.
    """

    axes: frozenset[str]

    def __bool__(self) -> bool:
        return False


def shard_map(
    fn: Fn, operands: Sequence[Value], closed_over: Sequence[Value] = (), **options: Param
) -> list[Value]:
    """Runs `fn` in a `shard_map` with these options, in each replica of any that is round it.

    As those of a primitive do, its results vary along every axis that some operand does. The
    tracers that `fn` has `closed_over` count as operands.
    """
    axes = _varying(*operands, *closed_over)
    if not axes:
        return list(jax.shard_map(fn, check_vma=False, **options)(*operands))
    mapped = jax.shard_map(fn, check_vma=cast(bool, Unchecked(axes)), **options)
    operands = [_own(x, axes) for x in operands]
    if not closed_over:
        return list(mapped(*operands))
    jaxpr = staging.jaxpr_of(mapped, *operands)
    constants = [_own(x, axes) for x in jaxpr.consts]
    with jax.enable_checks(False):  # the constants now vary, which the body does not see
        return core.eval_jaxpr(private.opened(jaxpr), constants, *operands)


def on_each_replica(operands: Sequence[Value]) -> list[Value]:
    """Returns the operands of one op, each varying along every axis that some operand does."""
    axes = _varying(*operands)
    return [_own(x, axes) for x in operands] if axes else list(operands)


def _own(x: Value, axes: frozenset[str]) -> Value:
    """A copy of `x` for each replica. Its gradient is summed over those that shared it."""
    _define()
    copy = lax.pcast(x, tuple(sorted(axes - _varying(x), key=str)), to="varying")
    # The mark changes no type here. Its derivative casts a tangent that the replicas share.
    return mark_varying_p.bind(copy, axes=axes)


def marked(x: Value, axes: frozenset[str]) -> Value:
    """Returns `x`, with a type that varies along just `axes`, whether or not its values do."""
    _define()
    return x if _varying(x) == axes else mark_varying_p.bind(x, axes=axes)


def alike(*values: Value) -> list[Value]:
    """Returns the values with types that vary along the same axes, as a primitive needs them."""
    axes = _varying(*values)
    return [marked(x, axes) for x in values]


def zeros(aval: Aval) -> Value:
    """Returns zeros of exactly that type."""
    if jax.dtypes.issubdtype(aval.dtype, jax.dtypes.prng_key):
        found = lax.full(aval.shape, 0, aval.dtype, sharding=aval.sharding)
    else:
        found = private.ad_util.zeros_like_aval(aval)
    return marked(found, aval.mat.varying)


def _varying(*values: Value) -> frozenset[str]:
    """The manual axes along which any of the values varies."""
    arrays = [aval for aval in map(core.typeof, values) if type(aval) is core.ShapedArray]
    return frozenset[str]().union(*(aval.mat.varying for aval in arrays))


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
