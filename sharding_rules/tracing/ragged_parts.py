"""The primitive that gives the parts of a ragged dot, and does not add them up."""

import functools

import jax
import jax.numpy as jnp
from jax import Array, lax
from jax.experimental.xla_metadata import set_xla_metadata
from jax.interpreters import mlir

from sharding_rules import avals, private, staging
from sharding_rules.ir.mesh import Spec
from sharding_rules.private import Aval, Param, Params
from sharding_rules.registry import OwnPrimitive
from sharding_rules.tracing import replicas

ragged_parts_p = OwnPrimitive("ragged_dot_parts")


def parts(
    lhs: Array, rhs: Array, sizes: Array, spec: Spec, params: Params, metadata: Param
) -> Array:
    """Returns [g, t, m, n], from a `lhs` of [g, m, k] and the other operands of a ragged dot.

    Part (i, j) has the i-th run of the groups, on `lhs[i]`, and the j-th run of k. It is zero in
    the rows of other groups. The result has the sharding `spec`, with one part on each shard.
    """
    _define()
    mesh = jax.sharding.get_abstract_mesh()
    own = {
        "terms": avals.grid_of(mesh).count(spec[1]),
        "out_sharding": jax.NamedSharding(mesh, avals.to_partition_spec(spec)),
        "metadata": tuple((metadata or {}).items()),
    }
    return ragged_parts_p.bind(*replicas.alike(lhs, rhs, sizes), **{**params, **own})


def _product(*operands: Array, terms: int, metadata: Param, **params: Param) -> Array:
    with set_xla_metadata(**dict(metadata)):
        return private.ragged_dot_general_p.bind(*operands, **avals.unrequested(params))


def _contracted_dim(params: Params) -> int:
    """That of the rhs."""
    return params["ragged_dot_dimension_numbers"].dot_dimension_numbers[0][1][0]


def owners(sizes: Array, rows: int, count: int) -> Array:
    """Returns, for each row, which of `count` runs of groups has it. The last has any left over."""
    ends = jnp.cumsum(sizes.astype(jnp.int32).reshape(count, -1).sum(1, jnp.int32))
    return (lax.iota(jnp.int32, rows)[:, None] >= ends[None, :-1]).sum(1, jnp.int32)


def _by_products(lhs: Array, rhs: Array, sizes: Array, **params: Param) -> Array:
    owner = owners(sizes, lhs.shape[1], len(lhs))
    own_rows = jnp.take_along_axis(lhs, owner[None, :, None], 0)[0]
    runs = (
        jnp.split(own_rows, params["terms"], 1),
        jnp.split(rhs, params["terms"], _contracted_dim(params)),
    )
    found = jnp.stack([_product(a, b, sizes, **params) for a, b in zip(*runs, strict=True)])
    is_own = owner == lax.iota(jnp.int32, len(lhs))[:, None]
    return jnp.where(is_own[:, None, :, None], found[None], jnp.zeros((), found.dtype))


@ragged_parts_p.def_abstract_eval
def _type(lhs: Aval, rhs: Aval, sizes: Aval, **params: Param) -> Aval:
    groups, rows, _ = lhs.shape
    shape = groups, params["terms"], rows, rhs.shape[3 - _contracted_dim(params)]
    dtype = private.dot_dtype(lhs, rhs, params["precision"], params["preferred_element_type"])
    sharding = params["out_sharding"] or rhs.sharding.update(spec=jax.P())
    return rhs.update(shape=shape, dtype=jnp.dtype(dtype), weak_type=False, sharding=sharding)


ragged_parts_p.definition = _by_products


@functools.cache
def _define() -> None:
    """Enters the primitive in JAX's table of lowerings, where it is inert unless it is emitted."""
    rule = staging.lowering_rule(_by_products, multiple_results=False)
    mlir.register_lowering(ragged_parts_p, rule)
