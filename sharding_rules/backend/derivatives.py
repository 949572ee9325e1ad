"""The derivatives of a `shardable` call, as calls with rules of their own.

No rule describes what a function keeps for its backward pass. So the derivative takes the operands
and computes that again, which is worth it only for a function that `is_light`.
"""

import dataclasses
import functools
from collections.abc import Callable, Sequence

import jax
from jax.interpreters import ad

from sharding_rules import private
from sharding_rules.ir.rule import Dim, Factor, Kind, Rule, factors_of
from sharding_rules.kernels.shards import Shards
from sharding_rules.private import Aval, ClosedJaxpr, Fn, Value, core
from sharding_rules.tracing import shardable_call as calls
from sharding_rules.tracing.shardable_call import Description, described_p


@functools.cache
def define() -> None:
    """Enters them in JAX's rule tables."""
    ad.primitive_jvps[described_p] = _jvp
    ad.primitive_transposes[described_p] = _transpose


def _jvp(
    primals: Sequence[Value], tangents: Sequence[Value], jaxpr: ClosedJaxpr, described: Description
) -> tuple[list[Value], list[Value]]:
    """The tangents come from a second call, of the operands and their tangents."""
    moving = [index for index, tangent in enumerate(tangents) if type(tangent) is not ad.Zero]

    def primal(fn: Fn, *operands: Value) -> list[Value]:
        of_moving = _of_some(fn, operands, moving)
        return jax.linearize(of_moving, *(operands[index] for index in moving))[0]

    def pushed(fn: Fn, *given: Value) -> list[Value]:
        operands = given[: len(primals)]
        of_moving = _of_some(fn, operands, moving)
        return jax.jvp(of_moving, [operands[i] for i in moving], list(given[len(primals) :]))[1]

    def call(transform: Fn, extras: Sequence[int]) -> list[Value]:
        """Binds `transform` of the function, which also takes the tangents `extras`."""

        def derived(rule: Rule) -> Rule:
            def local(shards: Shards, *blocks: Value) -> list[Value]:
                return transform(functools.partial(calls.local_of(rule), shards), *blocks)

            operands = [*rule.operands, *(rule.operands[index] for index in extras)]
            return dataclasses.replace(rule, operands=operands, local=local, linear=())

        typed = functools.partial(transform, core.jaxpr_as_fun(jaxpr))
        operands = [*primals, *(tangents[index] for index in extras)]
        return _call(typed, described, derived, operands, jaxpr.out_avals)

    # A custom derivative gives the results too, and a higher derivative goes by how it does.
    if any(map(private.has_custom_derivative, private.equations(jaxpr))):
        results = call(primal, [])
    else:
        results = described_p.bind(*primals, jaxpr=jaxpr, described=described)
    return results, call(pushed, moving)


def _transpose(
    cotangents: Sequence[Value], *operands: Value, jaxpr: ClosedJaxpr, described: Description
) -> list[Value]:
    """A call of the operands that are known, and of the cotangents."""
    linear = [index for index, x in enumerate(operands) if ad.is_undefined_primal(x)]
    known = [index for index in range(len(operands)) if index not in linear]

    def pulled(fn: Fn, types: Sequence[Value], *given: Value) -> list[Value]:
        fixed = dict(zip(known, given, strict=False))
        of_linear = _of_some(fn, [fixed.get(index) for index in range(len(operands))], linear)
        return list(jax.linear_transpose(of_linear, *types)(list(given[len(known) :])))

    def derived(rule: Rule) -> Rule:
        def local(shards: Shards, *blocks: Value) -> list[Value]:
            pairs = zip(shards.shapes, types, strict=True)
            like = [jax.ShapeDtypeStruct(shape, x.dtype) for shape, x in pairs]
            forward = dataclasses.replace(shards, shapes=[x.shape for x in blocks[len(known) :]])
            return pulled(functools.partial(calls.local_of(rule), forward), like, *blocks)

        taken = [*(rule.operands[index] for index in known), *rule.results]
        taken, gives = _parallel(taken, [rule.operands[index] for index in linear])
        return Rule(taken, gives, local, partial=list(range(len(gives))))

    types = [operands[index].aval for index in linear]
    given = [*(operands[index] for index in known), *map(ad.instantiate_zeros, cotangents)]
    typed = functools.partial(pulled, core.jaxpr_as_fun(jaxpr), types)
    found = _call(typed, described, derived, given, types) if described.is_light else typed(*given)
    return list(map(dict(zip(linear, found, strict=True)).get, range(len(operands))))


def _call(
    typed: Fn,
    original: Description,
    derived: Callable[[Rule], Rule],
    operands: Sequence[Value],
    results: Sequence[Aval],
) -> list[Value]:
    types = list(map(core.typeof, operands))
    description = original.transformed(derived, types, results, 2 * original.flops)
    return calls.call(typed, description, operands)


def _of_some(fn: Fn, operands: Sequence[Value], indices: Sequence[int]) -> Fn:
    """`fn` as a function of the operands at some indices, with the others fixed."""

    def of_some(*values: Value) -> list[Value]:
        given = dict(zip(indices, values, strict=True))
        return list(fn(*(given.get(index, x) for index, x in enumerate(operands))))

    return of_some


def _parallel(*sides: Sequence[Sequence[Dim]]) -> list[list[Sequence[Dim]]]:
    """Some arrays' dims, in which what was summed over is parallel, as it is in a transpose."""

    @functools.cache
    def turned(factor: Factor) -> Factor:
        return Factor(size=factor.size) if factor.kind is Kind.REDUCTION else factor

    def of_dim(dim: Dim) -> Dim:
        return turned(dim) if isinstance(dim, Factor) else tuple(map(turned, factors_of(dim)))

    return [[list(map(of_dim, dims)) for dims in side] for side in sides]
