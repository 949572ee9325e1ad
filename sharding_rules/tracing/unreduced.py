"""Refused ops on `unreduced` values, where JAX rewrites those before they are lowered.

From 0.12.2 on, JAX turns an `unreduced` array into a stack of its terms, by rules that assume the
types it accepts. So such an op's reshards are written out as it is bound.
"""

from collections.abc import Sequence
from typing import Any

import jax
from jax.sharding import AbstractMesh

from sharding_rules import avals
from sharding_rules.inference import op_types
from sharding_rules.ir.mesh import Axes, without
from sharding_rules.ir.rule import Kind
from sharding_rules.ir.strategy import Strategy
from sharding_rules.private import Aval, Param, Params, Tree, Value, core
from sharding_rules.tracing import replicas, reshards, strict
from sharding_rules.tracing.reshards import Why


def is_involved(types: Sequence[Aval], params: Params) -> bool:
    """Whether an op takes such a stack, or asks for one. Every op is asked, so this is quick."""
    for aval in types:
        if aval.is_high:
            return type(aval) is core.ShapedArray
    request = params.get("out_sharding") or params.get("sharding")
    return type(request) is jax.NamedSharding and bool(request.spec.unreduced)


def bind(primitive: core.Primitive, args: Sequence[Value], params: dict[str, Param]) -> Tree:
    """Binds a refused op in steps that stock JAX accepts, and gives it the types that we chose."""
    types = list(map(core.typeof, args))
    results, _, strategy = op_types.typed(primitive, types, params)
    mesh = op_types.mesh_of(types, params)
    assert strategy and mesh
    strict.check(primitive, types, params)
    for tag_others in (False, True):
        specs = _inner_specs(strategy, types, tag_others)
        moved = [avals.with_spec(aval, mesh, spec) for aval, spec in zip(types, specs, strict=True)]
        if not op_types.is_refused(primitive, moved, params):
            break
    else:  # stock has no way to leave the sum partial
        specs = [avals.tagged(avals.spec_of(aval), aval.sharding.spec.reduced) for aval in types]
        params = avals.unrequested(params)
        if axes := _own_partial_axes(strategy):
            return _summed_later(primitive, args, params, strategy, axes, results[0])
    values = primitive.bind(*map(_moved, args, specs, [mesh] * len(args)), **params)
    return reshards.match_tree(values, results, Why.RESULT)


def _own_partial_axes(strategy: Strategy) -> Axes:
    """The axes along which the op's result is left partial, if each device's term is just the op
    on that device's blocks.
    """
    variant = strategy.op
    if len(variant.results) > 1 or any(inner.partial for inner in strategy.inner_operands):
        return ()
    dims = [dim for tensor in variant.operands for dim in tensor.dims]
    wanted = variant.results[0].sharding.partial
    plain = (
        axes
        for factor, axes in strategy.assignment.items()
        if factor.kind is Kind.REDUCTION and not factor.kernel and set(axes) <= set(wanted)
        if all(len(dim) == 1 for dim in dims if factor in dim)
    )
    return sum(plain, ()) if variant.rule.combine == "sum" else ()


def _summed_later(
    primitive: core.Primitive,
    args: Sequence[Value],
    params: dict[str, Param],
    strategy: Strategy,
    axes: Axes,
    result: core.ShapedArray,
) -> Any:
    """Stacks each device's term along `axes`, since stock can leave the sum of a stack partial."""
    mesh = result.sharding.mesh
    others = set(strategy.op.axes) - set(axes)
    specs = [inner.spec for inner in strategy.inner_operands]
    moved = [_moved(x, avals.tagged(s), mesh) for x, s in zip(args, specs, strict=True)]
    (terms,) = replicas.shard_map(
        lambda *blocks: [primitive.bind(*blocks, **params)[None]],
        moved,
        mesh=mesh,
        in_specs=tuple(avals.tagged(without(spec, others)) for spec in specs),
        out_specs=jax.P(axes),
        axis_names=set(axes),
    )
    spec = avals.tagged(avals.spec_of(core.typeof(terms))[1:], unreduced=axes)
    total = jax.lax.reduce_sum(terms, (0,), out_sharding=jax.NamedSharding(mesh, spec))
    return reshards.match(total, result, Why.RESULT)


def _inner_specs(strategy: Strategy, types: Sequence[Aval], tag_others: bool) -> list[jax.P]:
    """The operands as the strategy computes on them. Stock may want the others marked `reduced`."""
    reduced = sum((inner.partial for inner in strategy.inner_operands), ()) if tag_others else ()
    return [
        avals.tagged(inner.spec, reduced if aval.ndim else (), inner.partial)
        for aval, inner in zip(types, strategy.inner_operands, strict=True)
    ]


def _moved(x: Value, spec: jax.P, mesh: AbstractMesh) -> Value:
    if core.typeof(x).sharding.spec == spec:
        return x
    return reshards.move(reshards.onto_mesh(x, mesh), spec, Why.OPERAND)
