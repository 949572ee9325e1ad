"""The arithmetic of the ops that do more than read their operands, but for products and kernels.

Each function takes what the op's rule takes. The counts for matrices are the leading terms of
the textbook methods.
"""

import math
from collections.abc import Callable, Sequence

import jax.numpy as jnp
from jax.core import ShapedArray

from sharding_rules.private import Param
from sharding_rules.registry import Results

THREEFRY = 60
"""For each word of random bits: twenty rounds of three operations and some more, on two words."""

OF_MATRIX: dict[str, Callable[[int, int], float]] = {
    "cholesky": lambda m, n: n**3 / 3,
    "cholesky_update": lambda m, n: 3 * n**2,
    "eig schur": lambda m, n: 25 * n**3,
    "eigh": lambda m, n: 9 * n**3,
    "geqp3 geqrf householder_product": lambda m, n: 2 * m * n**2 - 2 * n**3 / 3,
    "qr ormqr": lambda m, n: 4 * m * n**2 - 4 * n**3 / 3,
    "hessenberg": lambda m, n: 10 * n**3 / 3,
    "lu": lambda m, n: m * n**2 - n**3 / 3,
    "svd": lambda m, n: 6 * m * n**2 + 20 * n**3,
    "symmetric_product": lambda m, n: m**2 * n,
    "tridiagonal": lambda m, n: 4 * n**3 / 3,
}
"""By the names of primitives, their count for a matrix whose longer side is m and shorter n."""


def complexity(x: ShapedArray) -> int:
    """Returns how many real operations one product of such elements takes."""
    return 4 if jnp.issubdtype(x.dtype, jnp.complexfloating) else 1


def of_matrices(
    count: Callable[[int, int], float], x: ShapedArray, *_: Param, **params: Param
) -> float:
    return math.prod(x.shape[:-2]) * count(max(x.shape[-2:]), min(x.shape[-2:])) * complexity(x)


def of_triangular_solve(a: ShapedArray, b: ShapedArray, **_: Param) -> float:
    return a.shape[-1] * b.size * complexity(b)


def of_tridiagonal_solve(*operands: ShapedArray, **_: Param) -> float:
    return 8 * operands[3].size * complexity(operands[3])


def of_fft(x: ShapedArray, *, results: Results, fft_lengths: Sequence[int], **_: Param) -> float:
    """5 n log n, and half of that for a real signal, whose spectrum is half as long."""
    return 5 * min(x.size, results[0].size) * math.log2(math.prod(fft_lengths) or 1)


def of_sort(*operands: ShapedArray, dimension: int, **_: Param) -> float:
    """A sorting network, as XLA uses on accelerators."""
    levels = math.log2(operands[0].shape[dimension] or 1)
    return len(operands) * operands[0].size * levels * (levels + 1) / 2


def of_order_statistic(x: ShapedArray, *_: ShapedArray, **params: Param) -> float:
    return of_sort(x, dimension=params["dimension_numbers"].start_index_map[0])


def of_top_k(x: ShapedArray, *, k: int, **_: Param) -> float:
    return x.size * math.log2(k + 1)


def of_windows(*operands: ShapedArray, results: Results, **params: Param) -> float:
    """Each window reads all its places. A scatter's windows are its smallest array's elements."""
    windows = min(x.size for x in (*operands, *results) if x.ndim == results[0].ndim)
    return windows * math.prod(params["window_dimensions"])


def of_random_bits(*_: ShapedArray, results: Results, **params: Param) -> float:
    return THREEFRY * results[0].size
