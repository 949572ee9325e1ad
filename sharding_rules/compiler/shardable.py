"""A user's function, run shard by shard under a rule."""

import functools
from collections.abc import Callable, Iterable
from typing import Any, TypeVar, cast

import jax
from jax import lax
from jax.sharding import AbstractMesh

from sharding_rules import registry, settings
from sharding_rules.compiler import avals, inference, moves
from sharding_rules.compiler.moves import Why
from sharding_rules.diagnostics import policy, source
from sharding_rules.planning import notation
from sharding_rules.planning.factors import Kind, RuleError
from sharding_rules.planning.layout import Spec, to_partition_spec
from sharding_rules.planning.plan import Plan
from sharding_rules.registry import RuleFn
from sharding_rules.shim.private import core

Fn = TypeVar("Fn", bound=Callable[..., Any])


def shardable(rule: str, *, whole: str | Iterable[str] = (), **sizes: int) -> Callable[[Fn], Fn]:
    """A decorator that runs a function shard by shard, such as an `ffi_call` or a Pallas kernel.

    The function is called on one device's blocks, so it must take its sizes from its
    arguments. It stays differentiable and mappable if it was.

    Args:
        rule: Notation such as `"... n, n -> ... n"`, for the leading positional arguments and
            the leaves of the result. Further arguments are passed on as they are.
        whole: The factors that cannot be sharded. Any other factor that the results lack is
            summed over.
        **sizes: The sizes of factors that the shapes do not determine.
    """
    parsed = notation.parse(rule, whole, sizes)
    count = len(parsed.operands)

    def decorate(fn: Fn) -> Fn:
        name = getattr(fn, "__name__", type(fn).__name__)
        run = functools.partial(_run, fn, name, registry.from_notation(parsed, name))

        # An eager shard_map is slow. The key tells apart arguments that are equal, as 2 and 2.0.
        @functools.partial(jax.jit, static_argnums=(1, 2))
        def jitted(operands: Any, rest: Any, key: str) -> Any:
            return run(operands, *rest)

        @functools.wraps(fn)
        def sharded(*args: Any, **kwargs: Any) -> Any:
            if len(args) < count:
                raise TypeError(
                    f"The rule {rule!r} for {name} needs {count} positional "
                    f"arguments, but got {len(args)}."
                )
            operands, rest = args[:count], (args[count:], tuple(kwargs.items()))
            if settings.current().mode == "off" or not inference.mesh_of(
                list(map(core.typeof, operands)), {}
            ):
                return fn(*args, **kwargs)
            source.hide_frames()
            static = all(isinstance(x, str | int | float) for x in jax.tree.leaves(rest))
            if static and _can_hash(rest):
                return jitted(operands, rest, repr(rest))
            return run(operands, *rest)

        return cast(Fn, sharded)

    return decorate


def _can_hash(value: Any) -> bool:
    try:
        hash(value)
    except TypeError:
        return False
    return True


def _run(
    fn: Callable[..., Any], name: str, rule: RuleFn, operands: Any, args: Any, kwargs: Any
) -> Any:
    def call(*blocks: Any) -> Any:
        return fn(*blocks, *args, **dict(kwargs))

    types = list(map(core.typeof, operands))
    mesh = inference.mesh_of(types, {})
    assert mesh is not None
    with jax.sharding.use_abstract_mesh(AbstractMesh((), ())):
        shapes = jax.eval_shape(call, *(jax.ShapeDtypeStruct(t.shape, t.dtype) for t in types))
    results = [core.ShapedArray(leaf.shape, leaf.dtype) for leaf in jax.tree.leaves(shapes)]
    with jax.sharding.use_abstract_mesh(mesh):
        operands = [moves.drop_axes(x, avals.hidden_axes(), Why.VMAP) for x in operands]
        types = list(map(core.typeof, operands))
        plan = inference.plan_with(rule, name, types, results, {}, mesh)
        policy.forbid_moves(name, plan, types)
        # Resharding outside the shard_map lets reports show whole arrays, and gives the reason.
        operands = [
            moves.match(x, avals.with_spec(aval, mesh, spec), Why.RULE)
            for x, aval, spec in zip(operands, types, plan.operand_specs, strict=True)
        ]
        operands = [
            x if avals.type_of(x) or not any(spec) else jax.reshard(x, spec)
            for x, spec in zip(operands, plan.operand_specs, strict=True)
        ]
        values = _on_blocks(call, name, plan, operands, results)
        return jax.tree.unflatten(jax.tree.structure(shapes), values)


def _on_blocks(
    call: Callable[..., Any], name: str, plan: Plan, operands: list[Any], results: list[Any]
) -> list[Any]:
    """The results of `call` on each device's blocks. A separate op adds up partial sums."""
    grid = plan.problem.grid
    summed = sum((axes for f, axes in plan.assignment.items() if f.kind is Kind.REDUCTION), ())
    lead: Spec = (summed,) if summed else ()

    def on_device(*blocks: Any) -> list[Any]:
        values = jax.tree.leaves(call(*blocks))
        needed = list(map(grid.block, (result.shape for result in results), plan.computed))
        if (given := [x.shape for x in values]) != needed:
            raise RuleError(
                f"Under its rule, {name} must give blocks of shapes {needed}, but it gave {given}. "
                "It should take its sizes from its arguments."
            )
        return [x[None] if summed else x for x in values]

    values = jax.shard_map(
        on_device,
        in_specs=plan.operand_specs,
        out_specs=[to_partition_spec(lead + spec) for spec in plan.computed],
        axis_names=set(grid.sizes) - plan.problem.hidden,
        check_vma=False,
    )(*operands)
    if not summed:
        return [moves.to(x, spec, Why.RULE) for x, spec in zip(values, plan.results, strict=True)]
    with jax.named_scope(Why.RULE.scope):
        return [
            jax.reshard(x.any(0), spec)
            if x.dtype == bool
            else lax.reduce_sum(x, (0,), out_sharding=spec)
            for x, spec in zip(values, plan.result_specs, strict=True)
        ]
