"""A user's function, run shard by shard under a rule."""

import dataclasses
import functools
from collections.abc import Callable, Iterable, Sequence
from typing import Any, TypeVar, cast

import jax
import jax.numpy as jnp
from jax import lax

from sharding_rules import avals, private, registry, settings, staging
from sharding_rules.avals import to_partition_spec
from sharding_rules.backend import derivatives, executor, inspection
from sharding_rules.diagnostics import policy, source
from sharding_rules.inference import op_types
from sharding_rules.inference.plan import Plan
from sharding_rules.ir.mesh import Spec
from sharding_rules.ir.notation import Notation
from sharding_rules.ir.rule import Kind, Rule, RuleError
from sharding_rules.ir.strategy import Strategy
from sharding_rules.kernels import bits
from sharding_rules.kernels.shards import Bind, Shards
from sharding_rules.private import Aval, Params, Tree, Value, core
from sharding_rules.registry import RuleFn
from sharding_rules.rules import arithmetic
from sharding_rules.tracing import replicas, reshards, shardable_call
from sharding_rules.tracing.reshards import Why
from sharding_rules.tracing.shardable_call import Description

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

        @functools.wraps(fn)
        def sharded(*args: Tree, **kwargs: Tree) -> Tree:
            if count and len(args) < count:
                raise TypeError(
                    f"The rule {rule!r} for {name} needs {count} positional "
                    f"arguments, but got {len(args)}."
                )
            operands = args[:count]
            is_off = settings.current().mode == "off"
            if is_off or not op_types.mesh_of(list(map(core.typeof, operands)), {}):
                return fn(*args, **kwargs)
            source.hide_frames()
            flags = private.present_flags()

            def call(*blocks: Value, **keywords: Tree) -> Tree:
                # A schedule calls this at lowering, outside any scope that it was written in.
                with flags():
                    return fn(*blocks, *args[len(operands) :], **keywords)

            return _run(call, name, parsed, operands, kwargs)

        return cast(Fn, sharded)

    return decorate


def _run(
    call: Bind,
    name: str,
    rule: Notation | Rule | RuleFn,
    operands: Sequence[Value],
    params: Params,
) -> Tree:
    """Traces one call on sharded operands. Nothing is cached, so it sees what Python holds now."""
    types = list(map(core.typeof, operands))
    mesh = op_types.mesh_of(types, {})
    assert mesh is not None
    traced, shapes = shardable_call.on_whole_arrays(functools.partial(call, **params), types)
    if inspection.names_axes(traced):  # it is no op of one replica, so its own ops are typed
        return call(*operands, **params)
    results = [core.ShapedArray(leaf.shape, leaf.dtype) for leaf in jax.tree.leaves(shapes)]
    with jax.sharding.use_abstract_mesh(mesh):
        operands = list(map(reshards.drop_hidden_axes, operands))
        types = list(map(core.typeof, operands))
        read = params if callable(rule) else {}
        given = [*registry.variants(registry.as_function(rule, name), name, types, results, read)]
        rules = [_completed(each, name, call, params) for each in given]
        strategy = op_types.strategy_under(lambda *_: rules[0], name, types, results, {}, mesh)
        policy.forbid_moves(name, strategy, types)
        manual = set(mesh.explicit_axes) - strategy.op.hidden
        manual |= set(mesh.auto_axes if inspection.is_opaque(traced) else ())
        has_programs = any(each.local for each in given)
        description = Description(
            name,
            rules,
            flops=arithmetic.of_jaxpr(traced),
            is_light=inspection.is_light(traced) and all(map(_is_plain, given)),
            accepts=functools.partial(_accepts, name),
            recorded=(
                shardable_call.record(rules, types, results)
                if has_programs
                else [traced] * len(rules)
            ),
        )
        derivatives.define()
        tracers = [x for x in traced.consts if isinstance(x, core.Tracer)]
        typed = functools.partial(_as_typed, strategy, manual, tracers)
        # This is outside the call, as its rules know nothing of a sum over a user's replicas.
        operands = replicas.on_each_replica(operands)
        try:
            values = shardable_call.call(typed, description, operands)
        except NotImplementedError as error:
            if not any(map(avals.type_of, traced.consts)):
                raise
            raise RuleError(
                f"{name} uses an array on the mesh that its rule does not name. Make it one of the "
                "leading positional arguments, and add it to the rule."
            ) from error
        return jax.tree.unflatten(jax.tree.structure(shapes), values)


def _is_plain(rule: Rule) -> bool:
    """Whether each device only calls the function, and any partial results are summed."""
    return rule.local is None and rule.combine == "sum"


def _completed(rule: Rule, name: str, call: Bind, params: Params) -> Rule:
    """`rule` with a `local` program that calls the function, and checks what that gives."""
    if rule.combine not in _REDUCTIONS:
        raise RuleError(
            f"The rule for {name} combines by {rule.combine!r}, but a function's can only by "
            f"{', '.join(_REDUCTIONS)}."
        )

    def local(shards: Shards, *blocks: Value) -> list[Value]:
        shards = dataclasses.replace(shards, op=call, params=params)
        values = jax.tree.leaves((rule.local or Shards.bind)(shards, *blocks))
        if (given := list(map(jnp.shape, values))) != shards.shapes:
            raise RuleError(
                f"Under its rule, {name} must give blocks of shapes {shards.shapes}, but it gave "
                f"{given}. It should take its sizes from its arguments."
            )
        return values

    return dataclasses.replace(rule, local=local, native=False)


def _accepts(
    name: str, operands: Sequence[Aval], results: Sequence[Aval], strategy: Strategy
) -> bool:
    """Whether a function can run on a strategy's blocks. It may need them to be whole tiles."""
    mesh = avals.explicit_mesh([*operands, *results])
    grid = strategy.op.grid
    assert mesh
    op = executor.BoundOp(
        name, shardable_call.described_p.bind, lambda _: {}, [x.dtype for x in results]
    )
    stored = (s.stored(grid, x.shape) for x, s in zip(operands, strategy.operands, strict=True))
    types = [
        x.update(shape=shape, sharding=jax.NamedSharding(mesh, to_partition_spec(spec)))
        for x, (shape, spec) in zip(operands, stored, strict=True)
    ]
    try:
        with jax.sharding.use_abstract_mesh(mesh), staging.x64_for(types):
            jaxpr = staging.jaxpr_of(lambda *xs: executor.execute(strategy, op, xs), *types)
    except Exception:  # whatever a user's function raises for blocks that it was not written for
        return False
    return inspection.has_whole_tiles(jaxpr)


def _as_typed(
    strategy: Strategy, manual: set[str], closed_over: Sequence[Value], *given: Value
) -> list[Value]:
    """Runs a typed strategy in ops that JAX can differentiate, which the executor's are not."""
    rule = strategy.op.rule
    mesh = jax.sharding.get_abstract_mesh()
    specs = Plan(strategy).operand_specs
    summed = sum((axes for f, axes in strategy.assignment.items() if f.kind is Kind.REDUCTION), ())
    lead: Spec = (summed,) if summed else ()
    operands = [
        reshards.match(x, avals.with_spec(core.typeof(x), mesh, spec), Why.RULE)
        for x, spec in zip(given, specs, strict=True)
    ]
    operands = [
        x if avals.type_of(x) or not any(spec) else jax.reshard(x, spec)
        for x, spec in zip(operands, specs, strict=True)
    ]

    def on_device(*blocks: Value) -> list[Value]:
        assert rule.local
        values = rule.local(
            executor.shards_of(strategy, shardable_call.described_p.bind, {}), *blocks
        )
        return [x[None] if summed else x for x in values]

    if manual:
        values = replicas.shard_map(
            on_device,
            operands,
            closed_over,
            in_specs=specs,
            out_specs=[to_partition_spec(lead + inner.spec) for inner in strategy.inner_results],
            axis_names=manual,
        )
        if mesh.auto_axes and strategy.op.hidden:
            # jax 0.10 does not state a `vmap`'s axes on these, and XLA would take them off.
            values = [jax.reshard(x, core.typeof(x).sharding) for x in values]
    else:  # a `vmap` has every axis, so one example is on one device
        values = on_device(*operands)
    if not summed:
        return [
            reshards.to(x, s.spec, Why.RULE) for x, s in zip(values, strategy.results, strict=True)
        ]
    with jax.named_scope(Why.RULE.scope):
        return [
            _REDUCTIONS[rule.combine](x, spec)
            for x, spec in zip(values, Plan(strategy).result_specs, strict=True)
        ]


def _sum(stack: jax.Array, spec: jax.P) -> jax.Array:
    if stack.dtype == bool:
        return jax.reshard(stack.any(0), spec)
    wide = stack.astype(jnp.float32) if bits.may_overflow(stack) else stack
    return lax.reduce_sum(wide, (0,), out_sharding=spec).astype(stack.dtype)


_REDUCTIONS: dict[str, Callable[[jax.Array, jax.P], jax.Array]] = {
    "sum": _sum,
    "max": lambda stack, spec: jax.reshard(stack.max(0), spec),
    "min": lambda stack, spec: jax.reshard(stack.min(0), spec),
}
