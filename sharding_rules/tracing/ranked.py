"""The primitive that a gather from a sorted array is read as, so that the sort need not be made."""

import functools

from jax import Array, lax
from jax.interpreters import mlir

from sharding_rules import staging
from sharding_rules.private import Aval, Param
from sharding_rules.registry import OwnPrimitive

ranked_p = OwnPrimitive("order_statistic")


def _ranked(x: Array, indices: Array, **params: Param) -> Array:
    (dim,) = params["dimension_numbers"].start_index_map
    return lax.gather_p.bind(lax.sort(x, dim), indices, **params)


@ranked_p.def_abstract_eval
def _type(*operands: Aval, **params: Param) -> Aval:
    return lax.gather_p.abstract_eval(*operands, **params)[0]


ranked_p.definition = _ranked


@functools.cache
def define() -> None:
    """Enters `ranked_p` in JAX's table of lowerings, where it is inert unless it is emitted."""
    mlir.register_lowering(ranked_p, staging.lowering_rule(_ranked, multiple_results=False))
