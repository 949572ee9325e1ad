"""A user's function, run shard by shard under a rule."""

import functools
from collections.abc import Callable, Hashable, Iterable
from typing import Any, TypeVar, cast

import jax
import jax.numpy as jnp
from jax import lax
from jax.sharding import AbstractMesh

from sharding_rules import avals, keys, private, registry, settings
from sharding_rules.avals import to_partition_spec
from sharding_rules.backend import executor
from sharding_rules.diagnostics import policy, source
from sharding_rules.inference import op_types
from sharding_rules.inference.plan import Plan
from sharding_rules.ir.mesh import Spec
from sharding_rules.ir.notation import Notation
from sharding_rules.ir.rule import Kind, Rule, RuleError
from sharding_rules.ir.strategy import Strategy
from sharding_rules.kernels.shards import Shards
from sharding_rules.private import core
from sharding_rules.registry import RuleFn
from sharding_rules.tracing import reshards
from sharding_rules.tracing.reshards import Why

Fn = TypeVar("Fn", bound=Callable[..., Any])


def shardable(
    rule: str | Rule | RuleFn, *, whole: str | Iterable[str] = (), **sizes: int
) -> Callable[[Fn], Fn]:
    """A decorator that runs a function shard by shard, such as an `ffi_call` or a Pallas kernel.

    The function is called on one device's blocks, so it must take its sizes from its
    arguments. It stays differentiable and mappable if it was.

    Args:
        rule: Notation such as `"... n, n -> ... n"`, or a `Rule`, for the leading positional
            arguments and the leaves of the result. Further arguments are passed on as they are.
            Or a function that gives a `Rule`, from the types of all the positional arguments and
            the keywords. In a `Rule`'s `local` program, `shards.bind` calls the function.
        whole: With notation, the factors that cannot be sharded. Any other factor that the
            results lack is summed over.
        **sizes: With notation, the sizes of factors that the shapes do not determine.
    """
    parsed = registry.parsed(rule, whole, sizes)
    count = None if callable(parsed) else len(parsed.operands)

    def decorate(fn: Fn) -> Fn:
        name = getattr(fn, "__name__", type(fn).__name__)
        run = functools.partial(_run, fn, name, parsed)

        # An eager shard_map is slow. The key tells apart arguments that are equal, as 2 and 2.0.
        @functools.partial(jax.jit, static_argnums=(1, 2))
        def jitted(operands: Any, rest: Any, key: Hashable) -> Any:
            return run(operands, *rest)

        @functools.wraps(fn)
        def sharded(*args: Any, **kwargs: Any) -> Any:
            if count and len(args) < count:
                raise TypeError(
                    f"The rule {rule!r} for {name} needs {count} positional "
                    f"arguments, but got {len(args)}."
                )
            operands, rest = args[:count], (args[count:] if count else (), tuple(kwargs.items()))
            if settings.current().mode == "off" or not op_types.mesh_of(
                list(map(core.typeof, operands)), {}
            ):
                return fn(*args, **kwargs)
            source.hide_frames()
            leaves = jax.tree.leaves(rest)
            if all(isinstance(x, str | int | float) for x in leaves) and _can_hash(rest):
                return jitted(operands, rest, keys.exact(leaves))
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
    fn: Callable[..., Any],
    name: str,
    rule: Notation | Rule | RuleFn,
    operands: Any,
    args: Any,
    kwargs: Any,
) -> Any:
    def call(*blocks: Any, **keywords: Any) -> Any:
        return fn(*blocks, *args, **keywords)

    types, params = list(map(core.typeof, operands)), dict(kwargs)
    mesh = op_types.mesh_of(types, {})
    assert mesh is not None
    with jax.sharding.use_abstract_mesh(AbstractMesh((), ())):
        traced, shapes = jax.make_jaxpr(functools.partial(call, **params), return_shape=True)(
            *(jax.ShapeDtypeStruct(t.shape, t.dtype) for t in types)
        )
    results = [core.ShapedArray(leaf.shape, leaf.dtype) for leaf in jax.tree.leaves(shapes)]
    with jax.sharding.use_abstract_mesh(mesh):
        operands = [reshards.drop_axes(x, avals.hidden_axes(), Why.VMAP) for x in operands]
        types = list(map(core.typeof, operands))
        read = params if callable(rule) else {}
        plan = op_types.plan_with(
            registry.as_function(rule, name), name, types, results, read, mesh
        )
        if (combine := plan.op.rule.combine) not in _REDUCTIONS:
            raise RuleError(
                f"The rule for {name} combines by {combine!r}, but a function's can only by "
                f"{', '.join(_REDUCTIONS)}."
            )
        policy.forbid_moves(name, plan, types)
        # Resharding outside the shard_map lets reports show whole arrays, and gives the reason.
        operands = [
            reshards.match(x, avals.with_spec(aval, mesh, spec), Why.RULE)
            for x, aval, spec in zip(operands, types, Plan(plan).operand_specs, strict=True)
        ]
        operands = [
            x if avals.type_of(x) or not any(spec) else jax.reshard(x, spec)
            for x, spec in zip(operands, Plan(plan).operand_specs, strict=True)
        ]
        manual = set(mesh.explicit_axes) - plan.op.hidden
        if _is_opaque(private.opened(traced)):
            manual |= set(mesh.auto_axes)
        shards = executor.shards_of(plan, call, params)
        values = _on_blocks(shards, name, plan, operands, manual)
        return jax.tree.unflatten(jax.tree.structure(shapes), values)


def _is_opaque(jaxpr: core.Jaxpr) -> bool:
    """Whether a function has an op that XLA may refuse to partition, as it does a TPU kernel."""
    is_unknown = any(registry.lookup(eqn.primitive) is None for eqn in jaxpr.eqns)
    return is_unknown or any(map(_is_opaque, core.subjaxprs(jaxpr)))


def _on_blocks(
    shards: Shards, name: str, plan: Strategy, operands: list[Any], manual: set[str]
) -> list[Any]:
    """The results of the function on each device's blocks. A separate op joins partial ones."""
    rule = plan.op.rule
    pending = sum((axes for f, axes in plan.assignment.items() if f.kind is Kind.REDUCTION), ())
    lead: Spec = (pending,) if pending else ()

    def on_device(*blocks: Any) -> list[Any]:
        values = jax.tree.leaves((rule.local or Shards.bind)(shards, *blocks))
        if (given := list(map(jnp.shape, values))) != shards.shapes:
            raise RuleError(
                f"Under its rule, {name} must give blocks of shapes {shards.shapes}, but it gave "
                f"{given}. It should take its sizes from its arguments."
            )
        return [x[None] if pending else x for x in values]

    values = jax.shard_map(
        on_device,
        in_specs=Plan(plan).operand_specs,
        out_specs=[to_partition_spec(lead + inner.spec) for inner in plan.inner_results],
        axis_names=manual,
        check_vma=False,
    )(*operands)
    if not pending:
        return [reshards.to(x, s.spec, Why.RULE) for x, s in zip(values, plan.results, strict=True)]
    with jax.named_scope(Why.RULE.scope):
        return [
            _REDUCTIONS[rule.combine](x, spec)
            for x, spec in zip(values, Plan(plan).result_specs, strict=True)
        ]


def _sum(stack: jax.Array, spec: jax.P) -> jax.Array:
    if stack.dtype == bool:
        return jax.reshard(stack.any(0), spec)
    return lax.reduce_sum(stack, (0,), out_sharding=spec)


_REDUCTIONS: dict[str, Callable[[jax.Array, jax.P], jax.Array]] = {
    "sum": _sum,
    "max": lambda stack, spec: jax.reshard(stack.max(0), spec),
    "min": lambda stack, spec: jax.reshard(stack.min(0), spec),
}
