"""The primitive that gathers from a sorted array, and takes the array unsorted."""

import functools

from jax import Array, lax
from jax.interpreters import mlir

from sharding_rules import staging
from sharding_rules.private import Aval, Param
from sharding_rules.registry import OwnPrimitive
from sharding_rules.tracing import replicas

order_statistic_p = OwnPrimitive("order_statistic")


def gather(x: Array, indices: Array, **params: Param) -> Array:
    """As `gather_p` with these parameters, on `x` sorted along the one dim that it indexes."""
    _define()
    return order_statistic_p.bind(*replicas.alike(x, indices), **params)


def at_ranks(x: Array, ranks: Array, dim: int) -> Array:
    """Returns `jnp.take(jnp.sort(x, dim), ranks, dim)`, for a vector of ranks."""
    others = tuple(d for d in range(x.ndim) if d != dim)
    numbers = lax.GatherDimensionNumbers(others, (dim,), (dim,))
    sizes = tuple(1 if d == dim else size for d, size in enumerate(x.shape))
    indices = ranks[:, None]
    # The parameters of a gather differ between versions of JAX.
    read = functools.partial(lax.gather, dimension_numbers=numbers, slice_sizes=sizes, mode="clip")
    return gather(x, indices, **staging.jaxpr_of(read, x, indices).eqns[-1].params)


def _by_sorting(x: Array, indices: Array, **params: Param) -> Array:
    (dim,) = params["dimension_numbers"].start_index_map
    return lax.gather_p.bind(lax.sort(x, dim), indices, **params)


@order_statistic_p.def_abstract_eval
def _type(*operands: Aval, **params: Param) -> Aval:
    return lax.gather_p.abstract_eval(*operands, **params)[0]


order_statistic_p.definition = _by_sorting


@functools.cache
def _define() -> None:
    """Enters the primitive in JAX's table of lowerings, where it is inert unless it is emitted."""
    rule = staging.lowering_rule(_by_sorting, multiple_results=False)
    mlir.register_lowering(order_statistic_p, rule)
