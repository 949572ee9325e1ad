"""Refusals that `jax.random` raises before any primitive is bound."""

from collections.abc import Sequence
from typing import Any

from jax.sharding import NamedSharding

from sharding_rules import avals
from sharding_rules.private import Fn, Param, core
from sharding_rules.shim.hooks import numpy_api


def sampler_sharding(stock: Fn, out_sharding: Param, name: str, shape: Sequence[int] | None) -> Any:
    """Hooks `canonicalize_sharding_for_samplers`, to leave dims of size 1 whole."""
    sharding = stock(out_sharding, name, shape)
    return (
        avals.fit_unit_dims(sharding, shape)
        if isinstance(sharding, NamedSharding) and shape
        else sharding
    )


def sample_sharding(
    stock: Fn, name: str, shape: Sequence[int], out_sharding: Param, *params: Param
) -> Any:
    """Hooks `_sample_sharding`, which refuses parameters that disagree. We give their sum's."""
    if out_sharding is not None:
        return stock(name, shape, avals.fit_unit_dims(out_sharding, shape), *params)
    try:
        return stock(name, shape, None, *params)
    except core.ShardingTypeError:
        types = [p if isinstance(p, core.ShapedArray) else core.typeof(p) for p in params]
        if not (mesh := avals.explicit_mesh(types)):
            raise
    return numpy_api.joint_sharding([core.ShapedArray(tuple(shape), bool), *types], mesh)


def check_params(
    stock: Fn, name: str, shape: Sequence[int], out_sharding: Param, *params: Param
) -> None:
    """Hooks `_check_param_sharding`, to let through parameters that their consumers will move."""
    stock(name, shape, out_sharding, *(p for p in params if avals.type_of(p) is None))
