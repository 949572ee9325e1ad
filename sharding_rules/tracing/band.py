"""The primitive that marks the weights of a `resize` as a band matrix."""

import functools
from typing import NamedTuple

import numpy as np
from jax import Array
from jax.interpreters import mlir

from sharding_rules.registry import OwnPrimitive


class Band(NamedTuple):
    """Says that element (i, j) is zero unless `i` is within `reach` of `slope * j + offset`."""

    slope: float
    offset: float
    reach: float

    def transposed(self) -> "Band":
        return Band(1 / self.slope, -self.offset / self.slope, self.reach / self.slope)

    def rows(self, first: np.ndarray, last: np.ndarray) -> tuple[np.ndarray, np.ndarray]:
        """Returns the first and last row that may be nonzero, in each of some runs of columns."""
        low = np.ceil(self.slope * first + self.offset - self.reach)
        high = np.floor(self.slope * last + self.offset + self.reach)
        return low.astype(np.int64), high.astype(np.int64)


band_p = OwnPrimitive("band_matrix")
band_p.definition = lambda x, *, band: x
band_p.def_impl(band_p.definition)
band_p.def_abstract_eval(band_p.definition)


def marked(matrix: Array, band: Band) -> Array:
    """Returns a matrix that depends on no argument, and so is never differentiated or mapped."""
    _define()
    return band_p.bind(matrix, band=band)


@functools.cache
def _define() -> None:
    """Enters the primitive in JAX's table of lowerings, where it is inert unless it is bound."""
    mlir.register_lowering(band_p, lambda _, x, *, band: [x])
