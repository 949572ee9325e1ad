"""Refusals that `jax.random` raises before any primitive is bound."""

from collections.abc import Sequence
from typing import Any

from jax._src import core
from jax.sharding import NamedSharding

from sharding_rules.shim import avals, binding, moves, numpy_api
from sharding_rules.shim.moves import Why
from sharding_rules.shim.patching import Fn


def sampler_sharding(stock: Fn, out_sharding: Any, name: str, shape: Sequence[int] | None) -> Any:
    sharding = stock(out_sharding, name, shape)
    return (
        binding.fit_unit_dims(sharding, shape)
        if isinstance(sharding, NamedSharding) and shape
        else sharding
    )


def sample_sharding(
    stock: Fn, name: str, shape: Sequence[int], out_sharding: Any, *params: Any
) -> Any:
    """Parameters that disagree give the sample the sharding of their sum."""
    if out_sharding is not None:
        return stock(name, shape, binding.fit_unit_dims(out_sharding, shape), *params)
    try:
        return stock(name, shape, None, *params)
    except core.ShardingTypeError:
        types = [p if isinstance(p, core.ShapedArray) else core.typeof(p) for p in params]
        if not (mesh := avals.explicit_mesh(types)):
            raise
    return numpy_api.joint_sharding([core.ShapedArray(tuple(shape), bool), *types], mesh)


def check_params(
    stock: Fn, name: str, shape: Sequence[int], out_sharding: Any, *params: Any
) -> None:
    """The ops that use the parameters move them."""
    stock(name, shape, out_sharding, *(p for p in params if avals.type_of(p) is None))


def categorical(stock: Fn, key: Any, logits: Any, **params: Any) -> Any:
    """The axes on the categories work on other dims meanwhile, and are reduced away."""
    try:
        return stock(key, logits, **params)
    except core.ShardingTypeError:
        if (aval := avals.type_of(logits)) is None:
            raise
    drawn = stock(key, moves.clear_dims(logits, [params["axis"]]), **params)
    if params.get("out_sharding"):
        return drawn
    return moves.drop_axes(drawn, avals.spec_of(aval)[params["axis"]], Why.RESULT)


def permutation(stock: Fn, key: Any, x: Any, axis: int, *args: Any, **kwargs: Any) -> Any:
    """The result is sharded as `x` is."""
    try:
        return stock(key, x, axis, *args, **kwargs)
    except core.ShardingTypeError:
        result = stock(key, moves.clear_dims(x, [axis]), axis, *args, **kwargs)
    return (
        result if kwargs.get("out_sharding") else moves.match(result, avals.type_of(x), Why.WHOLE)
    )


def dirichlet(stock: Fn, key: Any, alpha: Any, *args: Any, **kwargs: Any) -> Any:
    try:
        return stock(key, alpha, *args, **kwargs)
    except core.ShardingTypeError:
        return stock(key, moves.clear_dims(alpha, [-1]), *args, **kwargs)


def multivariate_normal(stock: Fn, key: Any, mean: Any, cov: Any, *args: Any, **kwargs: Any) -> Any:
    try:
        return stock(key, mean, cov, *args, **kwargs)
    except core.ShardingTypeError:
        return stock(
            key, moves.clear_dims(mean, [-1]), moves.clear_dims(cov, [-2, -1]), *args, **kwargs
        )


def wrap_keys(stock: Fn, data: Any, *, impl: Any) -> Any:
    """The words of one key lie on one device."""
    return stock(moves.clear_dims(data, range(-len(impl.key_shape), 0)), impl=impl)
