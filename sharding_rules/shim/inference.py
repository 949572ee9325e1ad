"""The types and the plan of one op.

Where stock JAX types an op, that type stands. Where it refuses for the sake of sharding, the
planner chooses. Either way the op stays in the jaxpr as it was bound, and `lowering` carries
out the plan that leads from its operands' types to its results'.
"""

import functools
from collections.abc import Callable, Mapping, Sequence
from typing import Any, NamedTuple

import jax
from jax._src import config, core, util
from jax.sharding import AbstractMesh, AxisType

from sharding_rules import registry, settings
from sharding_rules.planning import planner
from sharding_rules.planning.factors import Rule, whole_dims
from sharding_rules.planning.plan import Plan
from sharding_rules.rules.table import RuleFn
from sharding_rules.shim import avals, primitives

Avals = tuple[core.ShapedArray, ...]
Params = Mapping[str, Any]
Items = tuple[tuple[str, Any], ...]
"""Parameters as the key of a cache. Those of a primitive without a rule may not hash."""


class Typed(NamedTuple):
    """An op's result types. `chosen` is the plan behind them, or None if they are stock's."""

    results: Avals
    effects: Any
    chosen: Plan | None


class AbstractEval:
    """Stands in for `Primitive.abstract_eval` on the class, and so for every primitive."""

    def __init__(self, original: Any) -> None:
        self._original = original

    def __get__(self, primitive: Any, owner: type) -> Any:
        if primitive is None:
            return self._original
        stock = _stock_rule(primitive)
        return (
            stock
            if settings.current().mode == "off"
            else functools.partial(_evaluate, primitive, stock)
        )

    def __set__(self, primitive: Any, rule: Any) -> None:
        vars(primitive)["abstract_eval"] = rule


def _stock_rule(primitive: core.Primitive) -> Callable[..., Any]:
    if rule := vars(primitive).get("abstract_eval"):
        return rule
    return type(primitive).abstract_eval.__get__(primitive)  # type: ignore[attr-defined]


def _evaluate(
    primitive: core.Primitive, stock: Callable[..., Any], /, *operands: Any, **params: Any
) -> Any:
    if not registry.user_rule(primitive):
        try:
            return stock(*operands, **params)
        except Exception:
            if primitives.is_exempt(primitive) or not mesh_of(operands, params):
                raise
    elif not mesh_of(operands, params):
        return stock(*operands, **params)
    results, effects, _ = typed(primitive, operands, params)
    return (results if primitive.multiple_results else results[0]), effects


def mesh_of(types: Sequence[Any], params: Params) -> AbstractMesh | None:
    """The mesh on which an op with these types is planned; None leaves it to stock."""
    mesh, context = avals.explicit_mesh(types), jax.sharding.get_abstract_mesh()
    if mesh is None and context.explicit_axes and types:
        plain = all(type(t) is core.ShapedArray and t.sharding.mesh.empty for t in types)
        mesh = context if plain and all(core.is_constant_shape(t.shape) for t in types) else None
    if params.get("reduction_order") is not None or not (context.empty or context == mesh):
        return None
    return mesh


def typed(primitive: core.Primitive, operands: Sequence[Any], params: Params) -> Typed:
    """The types of an op that has a `mesh_of`. A mistake raises what stock JAX does."""
    compute = _typed_once if primitives.rule_for(primitive) else _typed
    return compute(primitive, tuple(operands), tuple(params.items()))


def _typed(primitive: core.Primitive, operands: Avals, items: Items) -> Typed:
    params, rule = dict(items), primitives.rule_for(primitive)
    mesh = mesh_of(operands, params)
    assert mesh is not None
    if avals.requested(params) or not registry.user_rule(primitive):
        try:
            return Typed(*_stock_types(primitive, operands, params), None)
        except Exception as error:
            if avals.requested(params) or not _is_refusal(error, rule):
                raise
            try:
                results, effects = unsharded_types(primitive, operands, params, mesh)
            except Exception as mistake:
                raise (mistake if isinstance(error, core.ShardingTypeError) else error) from None
    else:
        results, effects = unsharded_types(primitive, operands, params, mesh)
    if not all(type(r) is core.ShapedArray and core.is_constant_shape(r.shape) for r in results):
        return Typed(*_stock_types(primitive, operands, params), None)
    chosen = plan_with(rule or on_whole_operands, primitive.name, operands, results, params, mesh)
    _honour_no_collectives(primitive, chosen)
    specs = zip(results, chosen.results, strict=True)
    return Typed(
        tuple(avals.with_spec(result, mesh, spec) for result, spec in specs), effects, chosen
    )


_typed_once = util.cache(max_size=4096)(_typed)


def _is_refusal(error: Exception, rule: RuleFn | None) -> bool:
    """Whether to see if the op works unsharded. JAX refuses with many classes of error."""
    if isinstance(error, getattr(core, "ForbiddenCollectiveError", ())):
        return False
    return rule is not None or isinstance(error, core.ShardingTypeError)


def _stock_types(primitive: core.Primitive, operands: Avals, params: Params) -> tuple[Avals, Any]:
    results, effects = _stock_rule(primitive)(*operands, **params)
    return tuple(results if primitive.multiple_results else [results]), effects


def unsharded_types(
    primitive: core.Primitive, operands: Sequence[Any], params: Params, mesh: AbstractMesh
) -> tuple[Avals, Any]:
    """The op's shapes, dtypes and effects: stock's answer if the Explicit axes were Auto."""
    auto = mesh.update_axis_types(dict.fromkeys(mesh.explicit_axes, AxisType.Auto))
    with jax.sharding.use_abstract_mesh(auto):
        plain = tuple(avals.with_spec(x, auto, ()) for x in operands)
        return _stock_types(primitive, plain, avals.unrequested(params))


def on_whole_operands(*operands: core.ShapedArray, results: Avals, **_: Any) -> Rule:
    """The rule for a primitive that has none: every device computes all of it."""
    return Rule([whole_dims(x.ndim) for x in operands], [whole_dims(x.ndim) for x in results])


def plan_with(
    fn: RuleFn,
    name: str,
    operands: Sequence[Any],
    results: Sequence[Any],
    params: Params,
    mesh: AbstractMesh,
    fixed: bool = False,
) -> Plan:
    rule = registry.apply(fn, name, operands, results, params)
    before, after = ([avals.layout_of(x) for x in side] for side in (operands, results))
    return planner.plan(avals.grid_of(mesh), rule, before, after, fixed, avals.hidden_axes())


def planned(
    primitive: core.Primitive, operands: Sequence[Any], results: Sequence[Any], params: Params
) -> Plan | None:
    """How an op with these types is carried out; None if that is wholly up to stock."""
    if primitives.rule_for(primitive):
        return _planned_once(primitive, tuple(operands), tuple(results), tuple(params.items()))
    if is_refused(primitive, operands, params):
        return _planned(primitive, tuple(operands), tuple(results), tuple(params.items()))
    return None


def _planned(
    primitive: core.Primitive, operands: Avals, results: Avals, items: Items
) -> Plan | None:
    params, rule = dict(items), primitives.rule_for(primitive) or on_whole_operands
    mesh = mesh_of(operands + results, params)
    if mesh is None or any(x.dtype == jax.dtypes.float0 for x in operands + results):
        return None
    if not avals.requested(params) and is_refused(primitive, operands, params):
        ours = typed(primitive, operands, params)
        if ours.chosen and ours.chosen.results == list(map(avals.spec_of, results)):
            return ours.chosen
    return plan_with(rule, primitive.name, operands, results, params, mesh, fixed=True)


_planned_once = util.cache(max_size=4096)(_planned)


def is_refused(primitive: core.Primitive, operands: Sequence[Any], params: Params) -> bool:
    """Whether stock JAX would refuse an op that we have typed."""
    if primitives.is_exempt(primitive) or not mesh_of(operands, params):
        return False
    compute = _is_refused_once if primitives.rule_for(primitive) else _is_refused
    return compute(primitive, tuple(operands), tuple(params.items()))


def _is_refused(primitive: core.Primitive, operands: Avals, items: Items) -> bool:
    try:
        _stock_rule(primitive)(*operands, **dict(items))
    except Exception as error:
        return _is_refusal(error, primitives.rule_for(primitive))
    return False


_is_refused_once = util.cache(max_size=4096)(_is_refused)


def forbidden_axes() -> frozenset[Any]:
    """The axes of the enclosing `no_collectives`, which jax 0.12 has."""
    return config.no_collectives.value if hasattr(config, "no_collectives") else frozenset()


def _honour_no_collectives(primitive: core.Primitive, plan: Plan) -> None:
    forbidden = forbidden_axes()
    for transfer in plan.transfers if forbidden else ():
        if axes := [axis for axis in transfer.axes if axis in forbidden]:
            raise core.ForbiddenCollectiveError(  # type: ignore[attr-defined,unused-ignore]
                f"Collective across axis '{axes[0]}' is forbidden by `no_collectives`, but "
                f"`{primitive.name}` needs one ({transfer.collective}). {plan.reason}"
            )
