"""Planning on request: for one primitive without running it, and for a user's function."""

import functools
import re
from collections.abc import Callable, Iterable
from typing import Any, TypeVar, cast

import jax
from jax._src import core
from jax.sharding import AbstractMesh

from sharding_rules import registry, settings
from sharding_rules.kernels import executor
from sharding_rules.planning import notation, routes
from sharding_rules.planning.plan import Plan
from sharding_rules.rules.table import RuleFn
from sharding_rules.shim import avals, inference, moves, policy
from sharding_rules.shim.moves import Why

Fn = TypeVar("Fn", bound=Callable[..., Any])

_NONE_BY_DEFAULT = {
    *avals.OUT_SHARDING_PARAMS,
    *("accuracy", "dimensions", "out_dtype", "precision", "preferred_element_type", "strides"),
}


def infer(primitive: core.Primitive, *operand_types: Any, **params: Any) -> Plan:
    """The plan for one op. It needs no devices, and the plugin need not be enabled.

    Args:
        primitive: Such as `jax.lax.conv_general_dilated_p`.
        *operand_types: Arrays, or `jax.ShapeDtypeStruct`s sharded on a mesh of any size.
        **params: The primitive's parameters, as a jaxpr shows them. Those that are None by
            default, such as `precision` and `out_sharding`, can be left out.
    """
    if not isinstance(primitive, core.Primitive):
        raise TypeError(
            f"infer takes a JAX primitive, such as jax.lax.sort_p, but got {primitive!r}."
        )
    operands = [core.shaped_abstractify(x) for x in operand_types]
    params = {name: _hashable(value) for name, value in params.items()}
    if (mesh := avals.explicit_mesh(operands) or inference.mesh_of(operands, params)) is None:
        raise ValueError(
            "infer needs operands of static shape on one mesh with Explicit axes, but got "
            f"{', '.join(map(avals.short, operands)) or 'none'}."
        )
    with jax.sharding.use_abstract_mesh(AbstractMesh((), ())), jax.sharding.use_abstract_mesh(mesh):
        results = _typed(primitive, operands, params).results
        plan = inference.planned(primitive, operands, results, params)
    if plan is None:
        raise ValueError(
            f"{primitive.name} has no plan: it has no rule, or stock JAX alone handles these types."
        )
    return plan


def _hashable(value: Any) -> Any:
    return tuple(map(_hashable, value)) if type(value) in (list, tuple) else value


def _typed(
    primitive: core.Primitive, operands: list[Any], params: dict[str, Any]
) -> inference.Typed:
    """Adds to `params` what JAX says is missing, which differs between versions."""
    while True:
        try:
            return inference.typed(primitive, operands, params)
        except TypeError as error:
            named = re.findall(r"'(\w+)'", str(error)) if "missing" in str(error) else []
            if not (missing := _NONE_BY_DEFAULT.intersection(named) - params.keys()):
                raise
            params.update(dict.fromkeys(sorted(missing)))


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
            policy.hide_frames()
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
        policy.review(name, plan, types)
        # Resharding outside the shard_map lets reports show whole arrays, and gives the reason.
        operands = [
            moves.to(x, spec, Why.RULE) for x, spec in zip(operands, plan.operands, strict=True)
        ]
        kept = [
            plan.computed[i] if _is_a_move(route) else plan.results[i]
            for i, route in enumerate(plan.result_routes)
        ]
        results = [avals.with_spec(r, mesh, spec) for r, spec in zip(results, kept, strict=True)]
        inner = inference.plan_with(
            rule, name, list(map(core.typeof, operands)), results, {}, mesh, fixed=True
        )
        values = executor.execute(inner, call, operands)
        moved = (moves.to(x, spec, Why.RULE) for x, spec in zip(values, plan.results, strict=True))
        return jax.tree.unflatten(jax.tree.structure(shapes), moved)


def _is_a_move(route: routes.Route) -> bool:
    return all(step.kind not in (routes.ALL_REDUCE, routes.REDUCE_SCATTER) for step in route)
