"""Lowering, where strategies are carried out."""

from typing import Any

import jax
from jax.sharding import AbstractMesh, Mesh

from sharding_rules import agreement, avals, garbage, optimiser, pipeline, private, registry
from sharding_rules.backend import auto_arguments, lowering
from sharding_rules.cost.devices import machine_of
from sharding_rules.errors import ScheduleError
from sharding_rules.inference import op_types
from sharding_rules.ir import resharding
from sharding_rules.ir.rule import RuleError
from sharding_rules.kernels import platform
from sharding_rules.private import ClosedJaxpr, Fn, Param, Params, Tree, Value, core, mlir
from sharding_rules.reports import program_warnings


def lower_module(stock: Fn, name: str, jaxpr: ClosedJaxpr, /, **options: Param) -> Any:
    """Hooks `lower_jaxpr_to_module`, to first schedule a program that has Explicit axes."""
    results = options.get("result_shardings") or ()
    if (mesh := pipeline.mesh_of(jaxpr, results)) is None:
        return stock(name, jaxpr, **options)
    with garbage.collection_paused():
        return stock(name, _scheduled(name, jaxpr, mesh, options), **options)


def _scheduled(name: str, jaxpr: ClosedJaxpr, mesh: AbstractMesh, options: Params) -> ClosedJaxpr:
    """The jaxpr to lower in a program's place."""
    results = options.get("result_shardings") or ()
    given = options.get("arg_shardings") or ()
    constants = options["num_const_args"]
    meshes = [getattr(s, "mesh", None) for s in (*given, *results)]
    devices = next((m for m in meshes if isinstance(m, Mesh)), private.get_concrete_mesh())
    donated = options["donated_args"][constants:]
    if not devices.empty:
        agreement.check(name, jaxpr, devices, machine_of(mesh, devices))
    try:
        program = pipeline.scheduled(jaxpr, results, donated, devices)
        emitted = auto_arguments.prepared(program.emitted, given[constants:], options["platforms"])
    except (Warning, RuleError, ScheduleError):
        raise
    except Exception as error:  # what stock runs must still run, and each op has its own strategy
        optimiser.report_failure("reading or writing it", error)
        return jaxpr
    pipeline.announce(name, program)
    program_warnings.program(program)
    return emitted


def lower_op(
    stock: Fn,
    primitive: core.Primitive,
    eqn_ctx: core.JaxprEqnContext,
    effects: Any,
    platform_rules: Any,
    default_rule: Any,
    ctx: mlir.LoweringRuleContext,
    /,
    *args: Tree,
    **params: Param,
) -> Any:
    """Hooks `_uncached_lowering`, where stock leaves every op to XLA's partitioner.

    An op that XLA would refuse, get wrong or gather for is lowered as its strategy's `shard_map`.
    """
    if (results := lowering.lower_typed(primitive, ctx, args, params)) is not None:
        return tuple(results)
    if _is_among_one_device(primitive, params):
        return args
    rest = eqn_ctx, effects, platform_rules, default_rule
    if not (axes := _diverging_axes(primitive, ctx, params)):
        return stock(primitive, *rest, ctx, *args, **params)
    # The ops inside are lowered otherwise than the same ops outside, so they share no cache.
    with platform.diverging_along(axes), private.own_lowering_caches(ctx):
        return stock(primitive, *rest, ctx, *args, **params)


def _is_among_one_device(primitive: core.Primitive, params: Params) -> bool:
    """Whether an op reduces over manual axes of size 1, which XLA refuses beside Explicit ones."""
    if registry.facts_of(primitive).collective != resharding.ALL_REDUCE:
        return False
    mesh = jax.sharding.get_abstract_mesh()
    return bool(mesh.explicit_axes) and all(mesh.shape.get(axis) == 1 for axis in params["axes"])


def _diverging_axes(
    primitive: core.Primitive, ctx: mlir.LoweringRuleContext, params: Params
) -> frozenset[str]:
    """The axes of a user's `shard_map` along which the predicate of a loop or a cond may differ."""
    control = registry.facts_of(primitive).control
    mesh = jax.sharding.get_abstract_mesh()
    if control not in ("while", "cond") or not (mesh.explicit_axes and mesh.manual_axes):
        return frozenset()
    if not private.config._check_vma.value:
        return frozenset(mesh.manual_axes)
    predicate = ctx.avals_in[0] if control == "cond" else params["cond_jaxpr"].out_avals[0]
    return predicate.mat.varying  # type: ignore[union-attr]


def partition(
    stock: Fn,
    cache: Any,
    primitive: core.Primitive,
    mesh: AbstractMesh,
    eqn: core.JaxprEqn,
    args: Value,
) -> Any:
    """Hooks the partitioner behind `jax_partitioning`, which assumes the types that stock accepts.

    An op of ours, or one that stock would refuse, passes through it to be lowered as usual.
    """
    is_ours = type(primitive) is registry.OwnPrimitive
    if not is_ours and not op_types.is_refused(primitive, avals.of_equation(eqn)[0], eqn.params):
        return stock(cache, primitive, mesh, eqn, args)
    return primitive.bind(*args, **primitive.get_bind_params(eqn.params))
