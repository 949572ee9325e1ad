"""The types and the strategy of one op.

Where stock JAX types an op, that type stands. Where it refuses for the sake of sharding, the
planner chooses. Either way the op stays in the jaxpr as it was bound, and `lowering` carries
out the strategy that leads from its operands' types to its results'.
"""

from collections.abc import Sequence
from typing import Any, NamedTuple

import jax
import jax.numpy as jnp
from jax.sharding import AbstractMesh, AxisType

from sharding_rules import avals, keys, private, registry
from sharding_rules.inference import planner, reasons
from sharding_rules.ir.rule import Rule, whole_dims
from sharding_rules.ir.strategy import Strategy
from sharding_rules.ir.variant import Variant, Work, linear_operands
from sharding_rules.kernels import bits
from sharding_rules.private import Aval, Params, core, util
from sharding_rules.registry import RuleFn
from sharding_rules.rules import arithmetic

Avals = tuple[core.ShapedArray, ...]


class Typed(NamedTuple):
    """An op's result types. `chosen` is the strategy behind them, or None if they are stock's."""

    results: Avals
    effects: Any
    chosen: Strategy | None


def mesh_of(types: Sequence[Aval], params: Params) -> AbstractMesh | None:
    """The mesh on which an op with these types is planned; None leaves it to stock."""
    mesh = avals.explicit_mesh(types)
    context = jax.sharding.get_abstract_mesh()
    if mesh is None and context.explicit_axes and types:
        plain = all(type(t) is core.ShapedArray and t.sharding.mesh.empty for t in types)
        mesh = context if plain and all(core.is_constant_shape(t.shape) for t in types) else None
    # A stated order of summing, and a custom partitioning without a rule, are XLA's affair.
    if params.get("reduction_order") is not None or params.get("sharding_rule", True) is None:
        return None
    return mesh if context.empty or context == mesh else None


def is_unstated(
    primitive: core.Primitive, operands: Sequence[Aval], results: Sequence[Aval]
) -> bool:
    """Whether stock JAX has typed a kernel's results by their shapes and dtypes alone."""
    if not registry.facts_of(primitive).is_kernel or not avals.explicit_mesh([*operands, *results]):
        return False
    return any(map(avals.is_sharded, operands)) and not any(map(avals.is_sharded, results))


def needs_no_rule(primitive: core.Primitive) -> bool:
    entry = registry.lookup(primitive)
    return entry is not None and entry.rule is None


def typed(primitive: core.Primitive, operands: Sequence[Aval], params: Params) -> Typed:
    """The types of an op that has a `mesh_of`. A mistake raises what stock JAX does."""
    compute = _typed_once if registry.rule_of(primitive) else _typed
    return compute(primitive, tuple(operands), keys.Params(params))


def _typed(primitive: core.Primitive, operands: Avals, key: keys.Params) -> Typed:
    params = dict(key)
    rule = registry.rule_of(primitive)
    mesh = mesh_of(operands, params)
    request = params.get(avals.requested(params) or "")
    assert mesh is not None
    has_tags = any(map(avals.is_tagged, (request, *(x.sharding for x in operands))))
    if request or not registry.overrides_stock(primitive):
        try:
            results, effects = _stock_types(primitive, operands, params)
            if not is_unstated(primitive, operands, results):
                return Typed(results, effects, None)
        except Exception as error:  # JAX refuses with many classes of error
            may_lift = not request or (has_tags and not registry.facts_of(primitive).only_moves)
            if not may_lift or not _is_refusal(error, rule):
                raise
            try:
                results, effects = unsharded_types(primitive, operands, params, mesh)
            except Exception as mistake:
                raise (mistake if isinstance(error, core.ShardingTypeError) else error) from None
    else:
        results, effects = unsharded_types(primitive, operands, params, mesh)
    if not all(type(r) is core.ShapedArray and core.is_constant_shape(r.shape) for r in results):
        return Typed(*_stock_types(primitive, operands, params), None)
    if request:
        results = tuple(result.update(sharding=request) for result in results)
    elif has_tags:
        results = _with_tags(primitive, operands, params, mesh)
    chosen = _plan(primitive, operands, results, params, mesh, fixed=has_tags)
    _honour_no_collectives(primitive, chosen)
    if not has_tags:
        specs = zip(results, chosen.results, strict=True)
        results = tuple(avals.with_spec(result, mesh, given.spec) for result, given in specs)
    return Typed(results, effects, chosen)


_typed_once = util.cache(max_size=4096)(_typed)


def _with_tags(
    primitive: core.Primitive, operands: Avals, params: Params, mesh: AbstractMesh
) -> Avals:
    """The types that an op has without its operands' tags, and then the tags that carry over.

    A result is `unreduced` as the operands in which the op is linear are. It is `reduced` as any
    operand is, since its cotangent can then stay a partial sum.
    """
    plain = [avals.with_spec(x, mesh, avals.tagged(avals.spec_of(x))) for x in operands]
    results = typed(primitive, plain, params).results
    fn = registry.rule_of(primitive) or _replicated
    rule = next(registry.variants(fn, primitive.name, operands, results, params))
    tensors = list(map(avals.tensor_of, operands))
    unreduced = {
        axis for i in linear_operands(rule, tensors) for axis in tensors[i].sharding.partial
    }
    reduced = {axis for x in operands for axis in x.sharding.spec.reduced}
    reduced -= {axis for tensor in tensors for axis in sum(tensor.sharding.spec, ())}

    def tagged(result: core.ShapedArray) -> core.ShapedArray:
        if not jnp.issubdtype(result.dtype, jnp.number):
            return result
        marked = reduced if jnp.issubdtype(result.dtype, jnp.inexact) else ()
        return avals.with_spec(result, mesh, avals.tagged(avals.spec_of(result), marked, unreduced))

    return tuple(map(tagged, results))


def _is_refusal(error: Exception, rule: RuleFn | None) -> bool:
    """Whether to see if the op works unsharded."""
    if isinstance(error, private.COLLECTIVE_ERRORS):
        return False
    return rule is not None or isinstance(error, core.ShardingTypeError)


def _stock_types(primitive: core.Primitive, operands: Avals, params: Params) -> tuple[Avals, Any]:
    results, effects = private.stock_abstract_eval(primitive)(*operands, **params)
    return tuple(results if primitive.multiple_results else [results]), effects


def unsharded_types(
    primitive: core.Primitive, operands: Sequence[Aval], params: Params, mesh: AbstractMesh
) -> tuple[Avals, Any]:
    """The op's shapes, dtypes and effects: stock's answer if the Explicit axes were Auto."""
    auto = mesh.update_axis_types(dict.fromkeys(mesh.explicit_axes, AxisType.Auto))
    if any(map(private.has_layout, operands)):
        auto = mesh  # layouts in types go with Explicit axes alone
    with jax.sharding.use_abstract_mesh(auto):
        plain = tuple(avals.with_spec(x, auto, jax.P()) for x in operands)
        params = avals.unrequested(params)
        if "out_avals" in params:  # a Pallas call's, which may have been copied from an operand
            params["out_avals"] = tuple(
                avals.with_spec(x, auto, jax.P()) for x in params["out_avals"]
            )
        return _stock_types(primitive, plain, params)


def _replicated(*operands: core.ShapedArray, results: Avals, **_: object) -> Rule:
    """The rule for a primitive that has none: every device computes all of it."""
    return Rule([whole_dims(x.ndim) for x in operands], [whole_dims(x.ndim) for x in results])


def work_of(
    primitive: core.Primitive, operands: Sequence[Aval], results: Sequence[Aval], params: Params
) -> Work:
    """Returns what an op computes. Its partial sums in f16 and f8 are held in f32."""
    facts = registry.facts_of(primitive)
    flops, accessed, expanded = (
        count(*operands, results=results, **params) if count else 0
        for count in (facts.flops, facts.accessed, facts.expands)
    )
    is_narrow = facts.sums_in_f32 and bits.may_overflow(results[0])
    widening = bits.widening(results[0]) if is_narrow else 1
    is_product = facts.contracts or facts.is_kernel
    rate = arithmetic.rate(operands, params.get("precision"), is_product) if flops else None
    is_contraction = facts.contracts and flops > 0
    is_view = primitive is jax.lax.reshape_p and params["dimensions"] is None
    return Work(
        flops, is_contraction, widening, accessed, is_product, rate, expanded, is_view=is_view
    )


def _plan(
    primitive: core.Primitive,
    operands: Avals,
    results: Avals,
    params: Params,
    mesh: AbstractMesh,
    fixed: bool,
) -> Strategy:
    fn = registry.rule_of(primitive)
    work = work_of(primitive, operands, results, params)
    return strategy_under(
        fn or _replicated, primitive.name, operands, results, params, mesh, fixed, work
    )


def strategy_under(
    fn: RuleFn,
    name: str,
    operands: Sequence[Aval],
    results: Sequence[Aval],
    params: Params,
    mesh: AbstractMesh,
    fixed: bool = False,
    work: Work = Work(),  # noqa: B008
) -> Strategy:
    """Returns an op's typed strategy under `fn`. The results' shardings count only if `fixed`."""
    rule = next(registry.variants(fn, name, operands, results, params))
    before, after = (list(map(avals.tensor_of, side)) for side in (operands, results))
    grid = avals.grid_of(mesh)
    hidden = avals.hidden_axes()
    return planner.plan(Variant(grid, rule, before, after, work, fixed, hidden))


def strategy_of(
    primitive: core.Primitive, operands: Sequence[Aval], results: Sequence[Aval], params: Params
) -> Strategy | None:
    """Returns the typed strategy of an op with these types; None if it is wholly up to stock."""
    if registry.rule_of(primitive):
        # JAX's transforms leave ops whose operands vary along unlike manual axes, and run them.
        with private.checking_vma(False):
            return _strategy_once(primitive, tuple(operands), tuple(results), keys.Params(params))
    if is_refused(primitive, operands, params):
        return _strategy(primitive, tuple(operands), tuple(results), keys.Params(params))
    return None


def _strategy(
    primitive: core.Primitive, operands: Avals, results: Avals, key: keys.Params
) -> Strategy | None:
    params = dict(key)
    mesh = mesh_of(operands + results, params)
    if mesh is None or any(x.dtype == jax.dtypes.float0 for x in operands + results):
        return None
    if not avals.requested(params) and is_refused(primitive, operands, params):
        ours = typed(primitive, operands, params)
        if ours.chosen and [r.sharding for r in ours.results] == [r.sharding for r in results]:
            return ours.chosen
    return _plan(primitive, operands, results, params, mesh, fixed=True)


_strategy_once = util.cache(max_size=4096)(_strategy)


def is_refused(primitive: core.Primitive, operands: Sequence[Aval], params: Params) -> bool:
    """Whether stock JAX would refuse an op that we have typed."""
    if needs_no_rule(primitive) or not mesh_of(operands, params):
        return False
    compute = _is_refused_once if registry.rule_of(primitive) else _is_refused
    return compute(primitive, tuple(operands), keys.Params(params))


def _is_refused(primitive: core.Primitive, operands: Avals, key: keys.Params) -> bool:
    try:
        private.stock_abstract_eval(primitive)(*operands, **dict(key))
    except Exception as error:
        return _is_refusal(error, registry.rule_of(primitive))
    return False


_is_refused_once = util.cache(max_size=4096)(_is_refused)


def _honour_no_collectives(primitive: core.Primitive, strategy: Strategy) -> None:
    forbidden = private.forbidden_axes()
    for transfer in strategy.transfers if forbidden else ():
        if axes := [axis for axis in transfer.axes if axis in forbidden]:
            raise private.COLLECTIVE_ERRORS[0](
                f"Collective across axis '{axes[0]}' is forbidden by `no_collectives`, but "
                f"`{primitive.name}` needs one ({transfer.collective}). {reasons.reason(strategy)}"
            )
