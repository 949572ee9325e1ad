"""Carries out plans, when an op is lowered and its types are final."""

import functools
from collections.abc import Mapping
from typing import Any

import jax
from jax._src import core
from jax._src.interpreters import mlir
from jax.sharding import AbstractMesh, NamedSharding

from sharding_rules.kernels import executor
from sharding_rules.planning.plan import Plan
from sharding_rules.shim import avals, inference, primitives
from sharding_rules.shim.passes import narrowing, rewriting, spreading, widening
from sharding_rules.shim.patching import Fn


def lower_module(stock: Fn, name: str, jaxpr: Any, /, **options: Any) -> Any:
    body = rewriting.opened(jaxpr)
    finer = spreading.spread(body)
    return stock(name, jaxpr if finer is body else rewriting.closed_like(jaxpr, finer), **options)


def lower_jaxpr(stock: Fn, ctx: Any, jaxpr: core.Jaxpr, /, *args: Any, **kwargs: Any) -> Any:
    return stock(ctx, as_lowered(jaxpr), *args, **kwargs)


def as_lowered(jaxpr: core.Jaxpr) -> core.Jaxpr:
    """A program or the body of an op, with the types that its plans are made for."""
    return widening.moved_first(narrowing.narrowed(jaxpr))


def lower(
    stock: Fn,
    primitive: core.Primitive,
    eqn_ctx: Any,
    effects: Any,
    platform_rules: Any,
    default_rule: Any,
    ctx: Any,
    /,
    *args: Any,
    **params: Any,
) -> Any:
    """Lowers an op as its plan's `shard_map`, unless XLA's partitioner does as well."""
    params, mesh = rewriting.unmarked(params), avals.explicit_mesh([*ctx.avals_in, *ctx.avals_out])
    plan = mesh and inference.planned(primitive, ctx.avals_in, ctx.avals_out, params)
    if mesh and plan and (run := _program(primitive, plan, mesh, ctx, params)):
        with jax.sharding.use_abstract_mesh(mesh):
            return tuple(mlir.lower_fun(run)(ctx, *args))
    return stock(primitive, eqn_ctx, effects, platform_rules, default_rule, ctx, *args, **params)


def _program(
    primitive: core.Primitive, plan: Plan, mesh: AbstractMesh, ctx: Any, params: Mapping[str, Any]
) -> Fn | None:
    """What to lower in the op's place, if anything."""
    operands, results = ctx.avals_in, ctx.avals_out
    if not any(result.size for result in results) and not ctx.tokens_in.effects():
        if not any(any(avals.spec_of(operand)) for operand in operands):
            return None
        # XLA can abort on a collective of empty arrays, and here nothing needs to be read.
        return lambda *_: [jax.lax.full(r.shape, 0, r.dtype, sharding=r.sharding) for r in results]
    if primitives.draws_by_counter(primitive) and not avals.requested(params):
        if plan.problem.grid.shards(plan.results[0]) == plan.problem.grid.shards(plan.operands[0]):
            return None
        # `narrowing` wants a part of the bits. On Auto axes, XLA draws only that part.
        return jax.sharding.auto_axes(
            lambda keys: jax.tree.leaves(primitive.bind(keys, **params)),
            axes=tuple(plan.problem.grid.sizes),
            out_sharding=list(plan.result_specs),
        )
    if executor.is_left_to_compiler(plan, mesh, inference.is_refused(primitive, operands, params)):
        return None

    def run(*args: jax.Array) -> list[jax.Array]:
        results = executor.execute(
            plan, primitive.bind, args, functools.partial(_local_params, params)
        )
        return jax.reshard(results, list(plan.result_specs))  # every op's lowering states its type

    return run


def shard_map_sharding(
    stock: Fn, ctx: Any, mesh: Any, manual_axes: Any, spec: Any, aval: Any
) -> Any:
    """Where only some axes are manual, as under a sharded `vmap`, jax 0.10 gathers the rest."""
    if (own := avals.explicit_mesh([aval])) and not own.auto_axes:
        spec = aval.sharding.spec
    return stock(ctx, mesh, manual_axes, spec, aval)


def _local_params(params: Mapping[str, Any]) -> dict[str, Any]:
    """An op's parameters for the inside of a `shard_map`, where its mesh is another."""
    return {name: _moved_inside(value) for name, value in avals.unrequested(params).items()}


def _moved_inside(value: Any) -> Any:
    """Retypes the reducer of a window, a scatter or a `reduce` for the present mesh."""
    if type(value) is tuple:
        return tuple(map(_moved_inside, value))
    if not rewriting.is_jaxpr(value):
        return value
    jaxpr, no_mesh = rewriting.opened(value), NamedSharding(AbstractMesh((), ()), jax.P())
    fresh = functools.cache(lambda var: core.Var(var.aval.update(sharding=no_mesh)))

    def retyped(atoms: Any) -> list[Any]:
        return [
            core.Literal(x.val, x.aval.update(sharding=no_mesh))
            if isinstance(x, core.Literal)
            else fresh(x)
            for x in atoms
        ]

    context = core.current_jaxpr_eqn_context()
    eqns = [
        eqn.replace(
            retyped(eqn.invars), retyped(eqn.outvars), params=_local_params(eqn.params), ctx=context
        )
        for eqn in jaxpr.eqns
    ]
    variables = {name: retyped(getattr(jaxpr, name)) for name in ("constvars", "invars", "outvars")}
    return rewriting.closed_like(value, jaxpr.replace(eqns=eqns, **variables))
