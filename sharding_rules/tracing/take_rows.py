"""The primitive that gathers rows whose places are known when the program is lowered."""

import dataclasses
import functools

import jax.numpy as jnp
import numpy as np
from jax import Array
from jax.interpreters import mlir

from sharding_rules import avals, staging
from sharding_rules.ir.mesh import with_dim
from sharding_rules.private import Aval
from sharding_rules.registry import OwnPrimitive

take_rows_p = OwnPrimitive("take_rows")

ANY = -1
"""In place of a row, for an element of the result that nothing will use."""


@dataclasses.dataclass(frozen=True, repr=False)
class Rows:
    """A vector of rows, which can be an op's parameter."""

    data: bytes

    @property
    def array(self) -> np.ndarray:
        return np.frombuffer(self.data, np.int32)

    def __repr__(self) -> str:
        return f"<{len(self.array)} rows>"


def take_rows(x: Array, rows: np.ndarray, dim: int) -> Array:
    """Returns `jnp.take(x, rows, dim)`, for rows that are in bounds or are `ANY`."""
    _define()
    taken = take_rows_p.bind(x, rows=Rows(rows.astype(np.int32).tobytes()), dim=dim)
    return taken.reshape((*x.shape[:dim], *rows.shape, *x.shape[dim + 1 :]))


def _by_gather(x: Array, *, rows: Rows, dim: int) -> Array:
    return jnp.take(x, rows.array, dim, mode="clip")


@take_rows_p.def_abstract_eval
def _type(x: Aval, *, rows: Rows, dim: int) -> Aval:
    count = len(rows.array)
    if count % avals.shard_count(x, dim):
        x = avals.with_spec(x, x.sharding.mesh, with_dim(avals.spec_of(x), dim, ()))
    return x.update(shape=(*x.shape[:dim], count, *x.shape[dim + 1 :]))


take_rows_p.definition = _by_gather


@functools.cache
def _define() -> None:
    """Enters the primitive in JAX's table of lowerings, where it is inert unless it is emitted."""
    mlir.register_lowering(take_rows_p, staging.lowering_rule(_by_gather, multiple_results=False))
