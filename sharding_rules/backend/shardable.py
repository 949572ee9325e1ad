"""A user's function, run shard by shard under a rule."""

import dataclasses
import functools
from collections.abc import Callable, Hashable, Iterable, Sequence
from typing import Any, TypeVar, cast

import jax
import jax.numpy as jnp
from jax import lax

from sharding_rules import avals, keys, registry, settings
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
from sharding_rules.tracing import described, reshards
from sharding_rules.tracing.described import Description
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

        # An eager shard_map is slow. The key tells apart arguments that are equal, as 2 and 2.0,
        # and what the function makes of the variables that it closes over, which may change.
        @functools.partial(jax.jit, static_argnums=(1, 2))
        def jitted(operands: Value, rest: Any, key: Hashable) -> Tree:
            return run(operands, *rest)

        @functools.wraps(fn)
        def sharded(*args: Tree, **kwargs: Tree) -> Tree:
            if count and len(args) < count:
                raise TypeError(
                    f"The rule {rule!r} for {name} needs {count} positional "
                    f"arguments, but got {len(args)}."
                )
            operands, rest = args[:count], (args[count:] if count else (), tuple(kwargs.items()))
            types = [] if settings.current().mode == "off" else list(map(core.typeof, operands))
            if not op_types.mesh_of(types, {}):
                return fn(*args, **kwargs)
            source.hide_frames()
            leaves = jax.tree.leaves(rest)
            if all(isinstance(x, str | int | float) for x in leaves) and _can_hash(rest):
                whole, _ = inspection.unsharded(lambda *xs: fn(*xs, *rest[0], **kwargs), types)
                return jitted(operands, rest, (keys.exact(leaves), inspection.Fingerprint(whole)))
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
    fn: Callable[..., Tree],
    name: str,
    rule: Notation | Rule | RuleFn,
    operands: Sequence[Value],
    args: Sequence[Tree],
    kwargs: Iterable[tuple[str, Tree]],
) -> Tree:
    def call(*blocks: Value, **keywords: Tree) -> Tree:
        return fn(*blocks, *args, **keywords)

    types, params = list(map(core.typeof, operands)), dict(kwargs)
    mesh = op_types.mesh_of(types, {})
    assert mesh is not None
    traced, shapes = inspection.unsharded(functools.partial(call, **params), types)
    results = [core.ShapedArray(leaf.shape, leaf.dtype) for leaf in jax.tree.leaves(shapes)]
    with jax.sharding.use_abstract_mesh(mesh):
        operands = [reshards.drop_axes(x, avals.hidden_axes(), Why.VMAP) for x in operands]
        types = list(map(core.typeof, operands))
        read = params if callable(rule) else {}
        given = [*registry.variants(registry.as_function(rule, name), name, types, results, read)]
        rules = [_completed(each, name, call, params) for each in given]
        strategy = op_types.strategy_under(lambda *_: rules[0], name, types, results, {}, mesh)
        policy.forbid_moves(name, strategy, types)
        manual = set(mesh.explicit_axes) - strategy.op.hidden
        manual |= set(mesh.auto_axes if inspection.is_opaque(traced) else ())
        is_unchanged = inspection.watching(rules, types, [result.shape for result in results])
        accepts = functools.partial(_accepts, name)
        is_light = inspection.is_light(traced) and all(map(_is_plain, given))
        flops = arithmetic.of_jaxpr(traced)
        description = Description(name, rules, flops, is_light, is_unchanged, accepts)
        derivatives.define()
        typed = functools.partial(_as_typed, strategy, manual)
        try:
            values = described.call(typed, description, operands)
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
    mesh, grid = avals.explicit_mesh([*operands, *results]), strategy.op.grid
    assert mesh
    op = executor.Op(name, described.described_p.bind, lambda _: {}, [x.dtype for x in results])
    stored = (s.stored(grid, x.shape) for x, s in zip(operands, strategy.operands, strict=True))
    types = [
        x.update(shape=shape, sharding=jax.NamedSharding(mesh, to_partition_spec(spec)))
        for x, (shape, spec) in zip(operands, stored, strict=True)
    ]
    try:
        with jax.sharding.use_abstract_mesh(mesh):
            jaxpr = jax.make_jaxpr(lambda *xs: executor.execute(strategy, op, xs))(*types)
    except Exception:  # whatever a user's function raises for blocks that it was not written for
        return False
    return inspection.has_whole_tiles(jaxpr)


def _as_typed(strategy: Strategy, manual: set[str], *given: Value) -> list[Value]:
    """Runs a typed strategy in ops that JAX can differentiate, which the executor's are not."""
    rule, mesh, specs = (
        strategy.op.rule,
        jax.sharding.get_abstract_mesh(),
        Plan(strategy).operand_specs,
    )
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
        values = rule.local(executor.shards_of(strategy, described.described_p.bind, {}), *blocks)
        return [x[None] if summed else x for x in values]

    values = jax.shard_map(
        on_device,
        in_specs=specs,
        out_specs=[to_partition_spec(lead + inner.spec) for inner in strategy.inner_results],
        axis_names=manual,
        check_vma=False,
    )(*operands)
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
