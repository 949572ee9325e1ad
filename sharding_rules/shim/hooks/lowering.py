"""Lowering, where plans are carried out."""

from typing import Any

from sharding_rules.compiler import avals, inference, lowering, programs
from sharding_rules.compiler.passes import rewriting, spreading
from sharding_rules.shim import private
from sharding_rules.shim.patching import Fn
from sharding_rules.shim.private import core


def lower_module(stock: Fn, name: str, jaxpr: Any, /, **options: Any) -> Any:
    """Hooks `lower_jaxpr_to_module`, to retype the whole program first."""
    programs.announce(jaxpr)
    body = private.opened(jaxpr)
    finer = spreading.spread(body)
    return stock(name, jaxpr if finer is body else private.closed_like(jaxpr, finer), **options)


def lower_jaxpr(stock: Fn, ctx: Any, jaxpr: core.Jaxpr, /, *args: Any, **kwargs: Any) -> Any:
    """Hooks `jaxpr_subcomp`, to retype each body first."""
    return stock(ctx, programs.as_lowered(jaxpr), *args, **kwargs)


def lower_op(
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
    """Hooks `_uncached_lowering`, where stock leaves every op to XLA's partitioner.

    An op that XLA would refuse, get wrong or gather for is lowered as its plan's `shard_map`.
    """
    params = rewriting.unmarked(params)
    if (results := lowering.lower(primitive, ctx, args, params)) is not None:
        return tuple(results)
    return stock(primitive, eqn_ctx, effects, platform_rules, default_rule, ctx, *args, **params)


def partition(
    stock: Fn, cache: Any, primitive: core.Primitive, mesh: Any, eqn: Any, args: Any
) -> Any:
    """Hooks the partitioner behind `jax_partitioning`, which assumes the types that stock accepts.

    An op that stock would refuse passes through it, to be lowered by its plan.
    """
    if not inference.is_refused(primitive, avals.of_equation(eqn)[0], eqn.params):
        return stock(cache, primitive, mesh, eqn, args)
    return primitive.bind(*args, **primitive.get_bind_params(eqn.params))
