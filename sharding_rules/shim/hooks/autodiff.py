"""Tangents and cotangents take their primal's sharding, where stock JAX would raise."""

import contextlib
from collections.abc import Sequence
from typing import Any

import jax
from jax.sharding import NamedSharding, PartitionSpec

from sharding_rules import avals, private, settings
from sharding_rules.ir.mesh import without
from sharding_rules.private import (
    Aval,
    ClosedJaxpr,
    Fn,
    Param,
    Tree,
    Value,
    ad,
    ad_util,
    core,
    linear_util,
)
from sharding_rules.shim.hooks import rows, transforms
from sharding_rules.tracing import reshards, retyping
from sharding_rules.tracing.reshards import Why


def _match(x: Value, like: Aval, why: Why) -> Value:
    if type(x) in (ad_util.Zero, ad_util.SymbolicZero) and avals.differ_in_sharding(x.aval, like):
        return type(x)(x.aval.update(sharding=like.sharding))
    return reshards.match(x, like, why)


def _types(tree: Tree) -> list[Aval]:
    return [avals.type_of(leaf) for leaf in jax.tree.leaves(tree)]


def _cotangent_type(aval: Aval) -> Aval:
    """A cotangent is `unreduced` where its primal is `reduced`, and the other way round."""
    return aval.to_ct_aval() if type(aval) is core.ShapedArray else aval


def accumulate(stock: Fn, accumulator: Any, cotangent: Value) -> None:
    """Hooks an accumulator's `accum`, where stock refuses a cotangent that is sharded otherwise."""
    if _has_hidden_axes(accumulator.aval) and hasattr(accumulator, "val"):
        # Under a `vmap` that closes over the primal, each example has a cotangent of its own. That
        # cannot be sharded on the axes that the examples are.
        aval = accumulator.aval
        spec = without(avals.spec_of(aval), avals.hidden_axes())
        accumulator.aval = avals.with_spec(aval, aval.sharding.mesh, spec)
        accumulator.val = _match(accumulator.val, accumulator.aval, Why.VMAP)
    stock(accumulator, _match(cotangent, accumulator.aval, Why.COTANGENT))


def _has_hidden_axes(aval: Aval) -> bool:
    hidden = avals.hidden_axes()
    if not hidden or not avals.explicit_mesh([aval]):
        return False
    return not hidden.isdisjoint(sum(avals.spec_of(aval), ()))


def check_tangent(stock: Fn, primal: Value, tangent: Value) -> None:
    """Hooks a check of `jax_enable_checks`, which sees a rule's tangent before it is moved.

    Only the sharding is waived, and only of a tangent that is about to be moved.
    """
    if transforms.will_move_tangents.get() and type(tangent) is not ad_util.Zero:
        like = core.typeof(primal)
        aval = core.typeof(tangent)
        if avals.differ_in_sharding(aval, like):
            tangent = jax.ShapeDtypeStruct(aval.shape, aval.dtype, sharding=like.sharding)
    stock(primal, tangent)


def never_strict() -> contextlib.AbstractContextManager[Any]:
    """Nobody can reshard inside a transposed op, so strict mode judges the forward one only."""
    is_strict = settings.current().mode == "strict"
    return settings.mode("resolve") if is_strict else contextlib.nullcontext()


def linearized(stock: Fn, jaxpr: ClosedJaxpr, in_avals: Aval, *args: Tree) -> Tree:
    """Hooks `_lift_linearized`, where stock refuses tangents sharded unlike the primals.

    The tangents come last, after a number of arguments that varies by version.
    """
    if not any(avals.explicit_mesh([aval]) for aval in in_avals):
        return stock(jaxpr, in_avals, *args)
    cut = len(args) - len(in_avals.tree.children())
    return stock(
        jaxpr, in_avals, *args[:cut], *reshards.match_tree(args[cut:], in_avals, Why.TANGENT)
    )


def check_seeds(stock: Fn, seeds: list[Value], primals: Sequence[Value]) -> None:
    """Hooks `_vjp_check_ct_avals`, which refuses seeds sharded unlike the results.

    The caller goes on to use the list that it passes, so we edit that.
    """
    likes = map(_cotangent_type, primals)
    seeds[:] = [_match(seed, like, Why.COTANGENT) for seed, like in zip(seeds, likes, strict=True)]
    stock(seeds, primals)


def linear_transpose(stock: Fn, fun: Fn, *primals: Value, **kwargs: Param) -> Any:
    """Hooks `linear_transpose`, whose result refuses seeds sharded unlike those of `fun`."""
    if not callable(fun):  # stock reports it
        return stock(fun, *primals, **kwargs)
    results: list[Tree] = []

    def recorded(*args: Tree) -> Tree:
        out = fun(*args)
        results[:] = map(_cotangent_type, _types(out))
        return out

    transposed = stock(recorded, *primals, **kwargs)
    if not any(results):
        return transposed
    return jax.tree_util.Partial(
        lambda inner, seeds: inner(reshards.match_tree(seeds, results, Why.COTANGENT)), transposed
    )


def _as_primal_function_typed(out: Tree, primal_type: Fn) -> Tree:
    with contextlib.suppress(linear_util.StoreException):  # it has not been traced
        if known := primal_type():
            return reshards.match_tree(out, known[1], Why.RESULT)
    return out


def _is_pair(value: Any) -> bool:
    return isinstance(value, tuple | list) and len(value) == 2


def custom_jvp(
    stock: Fn,
    rule: Fn,
    store: Any,
    name: str,
    rule_name: str,
    tree: Tree,
    primal_type: Fn,
    *args: Tree,
) -> Any:
    """Hooks `_flatten_jvp`, which refuses a rule whose results are typed unlike the function's."""

    def matched(*arguments: Tree) -> Tree:
        pair = rule(*arguments)
        # Rebuilding a user's pytree runs their code, so it is left alone where it can be.
        if not _is_pair(pair) or not any(_types(pair)):
            return pair
        primals = _as_primal_function_typed(pair[0], primal_type)
        tangents, structure = jax.tree.flatten(pair[1])
        likes = _types(primals)
        if len(tangents) != len(likes):
            return pair
        return primals, jax.tree.unflatten(
            structure, [_match(t, a, Why.TANGENT) for t, a in zip(tangents, likes, strict=True)]
        )

    return stock(matched, store, name, rule_name, tree, primal_type, *args)


def custom_vjp_forward(stock: Fn, rule: Fn, *args: Tree) -> Any:
    """Hooks `_flatten_fwd`, which refuses a rule whose result is typed unlike the function's."""
    primal_type = rows.bound(stock, (rule, *args), {}).arguments["maybe_out_type"]

    def matched(*arguments: Tree) -> Tree:
        pair = rule(*arguments)
        return (
            (_as_primal_function_typed(pair[0], primal_type), pair[1]) if _is_pair(pair) else pair
        )

    return stock(matched, *args)


def custom_vjp_backward(
    stock: Fn, rule: Fn, tree: Tree, primals: Sequence[Value], *args: Tree
) -> Any:
    """Hooks `_flatten_bwd`, which refuses cotangents that are sharded unlike their primals."""
    primals = retyping.primal_types.get() or primals
    retyping.primal_types.set(None)  # they are not those of any rule that this one calls
    if not any(avals.explicit_mesh([aval]) for aval in primals):
        return stock(rule, tree, primals, *args)
    has_logs = rows.bound(stock, (rule, tree, primals, *args), {}).arguments.get("with_logs")
    likes = tree.unflatten(map(_cotangent_type, primals))

    def match_all(cotangents: Tree) -> Tree:
        if not isinstance(cotangents, tuple | list):
            return cotangents
        try:
            return jax.tree.map(
                lambda cotangent, like: _match(cotangent, like, Why.COTANGENT),
                tuple(cotangents),
                likes,
                is_leaf=lambda x: x is None,
            )
        except ValueError:  # stock JAX reports the structure
            return cotangents

    def matched(*arguments: Tree) -> Tree:
        returned = rule(*arguments)
        if not has_logs:
            return match_all(returned)
        return (match_all(returned[0]), returned[1]) if _is_pair(returned) else returned

    return stock(matched, tree, primals, *args)


def transpose_conv(stock: Fn, cotangent: Value, lhs: Value, rhs: Value, **params: Param) -> Tree:
    """Hooks a conv's transpose. With batch groups, stock asks for the lhs's sharding on an array
    of another shape. If that fails, we ask for none.
    """
    if params["batch_group_count"] > 1 and avals.explicit_mesh([lhs.aval]):
        with settings.mode("off"), contextlib.suppress(*private.REFUSALS):
            jax.eval_shape(lambda: stock(cotangent, lhs, rhs, **params))
            return stock(cotangent, lhs, rhs, **params)
        no_mesh = NamedSharding(jax.sharding.AbstractMesh((), ()), PartitionSpec())
        # Only its shape is read, and a type with no mesh cannot vary along a manual axis.
        lhs = ad.UndefinedPrimal(private.varying(lhs.aval, frozenset()).update(sharding=no_mesh))
    return stock(cotangent, lhs, rhs, **params)


def transpose_broadcast(stock: Fn, cotangent: Value, operand: Value, **params: Param) -> Tree:
    """Hooks a broadcast's transpose, where stock forgets to sum over a stretched dim that carries
    an axis of size 1. We take that axis off the operand's type.
    """
    if ad.is_undefined_primal(operand) and (mesh := avals.explicit_mesh([operand.aval])):
        spec = avals.spec_of(operand.aval)
        dims = zip(spec, operand.aval.shape, params["broadcast_dimensions"], strict=True)
        kept = tuple(axes if size == params["shape"][dim] else () for axes, size, dim in dims)
        if kept != spec:
            operand = ad.UndefinedPrimal(avals.with_spec(operand.aval, mesh, kept))
    return stock(cotangent, operand, **params)


def transpose_window_sum(stock: Fn, cotangent: Value, operand: Value, **params: Param) -> Tree:
    """Hooks a window sum's transpose, where stock pads to a size that the axes do not divide and
    then sums. We bind one op, which needs only a halo.
    """
    aval = avals.type_of(cotangent)
    sizes = params["window_dimensions"]
    strides = params["window_strides"]
    if aval is None or not any(
        a and (w, s) != (1, 1) for a, w, s in zip(avals.spec_of(aval), sizes, strides, strict=True)
    ):
        return stock(cotangent, operand, **params)
    padding = []
    for dim, size in enumerate(operand.aval.shape):
        extent = (sizes[dim] - 1) * params["window_dilation"][dim] + 1
        low = extent - 1 - params["padding"][dim][0]
        dilated = core.dilate_dim(size, params["base_dilation"][dim])
        padding.append(
            (low, dilated + extent - 1 - low - core.dilate_dim(aval.shape[dim], strides[dim]))
        )
    swapped = {
        "window_strides": params["base_dilation"],
        "base_dilation": strides,
        "padding": tuple(padding),
    }
    return [private.reduce_window_sum_p.bind(cotangent, **{**params, **swapped})]
