"""Dot products."""

import enum
import math
from collections.abc import Iterator, Sequence
from functools import partial

from jax import lax
from jax.core import ShapedArray

from sharding_rules.ir.rule import Dim, Factor, Kernel, Kind, Rule, parallel_dims, whole, whole_dims
from sharding_rules.kernels import bits, blocks, experts
from sharding_rules.kernels import ragged as ragged_kernel
from sharding_rules.private import Param
from sharding_rules.registry import Results, built_in, register
from sharding_rules.rules import flops

Numbers = tuple[tuple[Sequence[int], Sequence[int]], tuple[Sequence[int], Sequence[int]]]


def _flops(lhs: ShapedArray, rhs: ShapedArray, *others: ShapedArray, **params: Param) -> float:
    """Each element of the lhs meets each column of the rhs, of one group if it has several."""
    ragged = params.get("ragged_dot_dimension_numbers")
    (_, contracted), (_, batch) = (
        ragged.dot_dimension_numbers if ragged else params["dimension_numbers"]
    )
    bound = (*contracted, *batch, *(ragged.rhs_group_dimensions if ragged else ()))
    columns = math.prod(size for dim, size in enumerate(rhs.shape) if dim not in bound)
    return 2 * lhs.size * columns * flops.complexity(lhs)


def _dense_bytes(lhs: ShapedArray, rhs: ShapedArray, sizes: ShapedArray, **params: Param) -> float:
    """XLA masks the ragged operands once for each group."""
    has_groups = params["ragged_dot_dimension_numbers"].rhs_group_dimensions
    return sizes.shape[-1] * sum(
        x.size * x.dtype.itemsize for x in [lhs, rhs][: 2 - len(has_groups)]
    )


_DOT = {"flops": _flops, "contracts": True, "sums_in_f32": True}


@register(built_in("dot_general", **_DOT))
def dot_general(
    lhs: ShapedArray, rhs: ShapedArray, *, dimension_numbers: Numbers, **_: object
) -> Rule:
    """Batch and free dims are parallel; contracted dims are a reduction."""
    left, right, result = _relate(parallel_dims(lhs), parallel_dims(rhs), dimension_numbers)
    return Rule([left, right], [result], leader=0, native=True, linear=[(0,), (1,)])


@register(built_in("dot_general_ext", flops=_flops))
def extended_dot(
    lhs: ShapedArray, rhs: ShapedArray, *extras: ShapedArray, results: Results, **params: Param
) -> Rule:
    """As a dot. XLA partitions it, with the scales or sparsity indices of its operands."""
    numbers = params["dimension_numbers"]
    left, right, result = _relate(parallel_dims(lhs), parallel_dims(rhs), numbers)
    for a, b in zip(*numbers[0], strict=True):
        if lhs.shape[a] != rhs.shape[b]:  # one is compressed
            left[a] = right[b] = whole()
    others = [whole_dims(x.ndim) for x in extras]
    return Rule([left, right, *others], [result], combine="compiler", leader=0)


_MATMUL = ((2,), (2,)), ((0,), (0,))


def _scaled_flops(*operands: ShapedArray, **params: Param) -> float:
    return _flops(*operands, **{"dimension_numbers": _MATMUL, **params})


_SCALED = {**_DOT, "flops": _scaled_flops, "is_kernel": True}


@register(built_in("scaled_dot scaled_matmul scaled_matmul_wrapper", **_SCALED))
def scaled_dot(*operands: ShapedArray, dimension_numbers: Numbers = _MATMUL, **_: object) -> Rule:
    """As a dot. A contracted dim is divided between the blocks that share a scale."""
    lhs, rhs = operands[:2]
    left, right, result = _relate(parallel_dims(lhs), parallel_dims(rhs), dimension_numbers)
    dims: list[list[Dim]] = [[*left], [*right], [*left], [*right]]
    for pair in zip(*dimension_numbers[0], strict=True):
        sizes = [x.shape[dim] for x, dim in zip(operands, pair * 2, strict=True)]
        # One scale may serve the whole dim. JAX wants at least two elements for each.
        count = math.gcd(sizes[0], sizes[0] // 2, *(size for size in sizes if size > 1)) or 1
        scaled = Factor(Kind.REDUCTION, count)
        for own, dim, size in zip(dims, pair * 2, sizes, strict=True):
            own[dim] = (scaled, whole(size // count)) if size > 1 else whole()
    return Rule(dims, [result], leader=0, native=True)


@register(built_in("ragged_dot_general", expands=_dense_bytes, **_DOT))
def ragged_dot_general(*operands: ShapedArray, results: Results, **params: Param) -> Iterator[Rule]:
    """As a dot. A shard of the ragged dim takes its part of each group; experts can stay put."""
    if not all(blocks.has_zero(x.dtype) for x in (*operands, *results)):  # its masks give NaNs
        yield Rule([whole_dims(x.ndim) for x in operands], [whole_dims(results[0].ndim)])
        return
    for way in _Groups:
        if rule := _ragged_dot(way, *operands, results=results, **params):
            yield rule


class _Groups(enum.Enum):
    """How a variant of a ragged dot has its groups."""

    WHOLE = "Every device has them all."
    OWN = "They are sharded, and each shard has all the rows."
    WITH_ROWS = "They are on the axes of the rows, of which a few visit their groups."


def _ragged_dot(
    way: _Groups,
    lhs: ShapedArray,
    rhs: ShapedArray,
    group_sizes: ShapedArray,
    *,
    results: Results,
    ragged_dot_dimension_numbers: lax.RaggedDotDimensionNumbers,
    **params: Param,
) -> Rule | None:
    numbers = ragged_dot_dimension_numbers.dot_dimension_numbers
    contracted = numbers[0][0]
    batch = numbers[1][0]
    (ragged,) = ragged_dot_dimension_numbers.lhs_ragged_dimensions
    held = ragged_dot_dimension_numbers.rhs_group_dimensions
    left, right, result = _relate(parallel_dims(lhs), parallel_dims(rhs, whole=held), numbers)
    result = [factor for factor in result if factor.kind is not Kind.WHOLE]
    is_contracted = ragged in contracted
    if way is not _Groups.WHOLE and (group_sizes.ndim > 1 or ragged in batch):
        return None
    if is_contracted:
        of_rows = Kind.REDUCTION
        of_groups = Kind.KERNEL
    else:
        of_rows = Kind.KERNEL
        of_groups = Kind.REDUCTION
    rows = Factor(of_rows, kernel=Kernel("split groups"))
    groups = whole()
    if way is _Groups.OWN:
        groups = Factor(of_groups, kernel=Kernel("own groups", has_owners=True))
    elif way is _Groups.WITH_ROWS:
        if params.get("group_offset") is not None or not (lhs.size and rhs.size):
            return None
        kernel = _visits([lhs, rhs, *results], lhs.shape[ragged], is_contracted)
        rows = groups = Factor(Kind.KERNEL, kernel=kernel)
    right = [groups if d in held else factor for d, factor in enumerate(right)]
    if is_contracted:
        result = [groups, *result]
        order = [*batch, *contracted]
    else:
        order = [*batch, *(d for d in range(lhs.ndim) if d not in (*batch, *contracted))]
    old = left[ragged]
    places = [dims.index(old) if old in dims else None for dims in (left, right, result)]
    left, right, result = ([rows if f is old else f for f in d] for d in (left, right, result))
    prefix = [left[d] for d in order[: group_sizes.ndim - 1]]
    local = partial(ragged_kernel.dot, places, rows, groups)
    return Rule([left, right, [*prefix, whole()]], [result], local, leader=0)


def _flops_of_parts(lhs: ShapedArray, rhs: ShapedArray, *_: ShapedArray, **params: Param) -> float:
    """Each row is in only one part's groups."""
    return 2 * lhs.shape[1] * rhs.size / rhs.shape[0]


@register(built_in("ragged_dot_parts", flops=_flops_of_parts, contracts=True))
def ragged_dot_parts(lhs: ShapedArray, rhs: ShapedArray, _: ShapedArray, **params: Param) -> Rule:
    """The parts are parallel, each with its run of the groups and of the contracted dim."""
    terms = params["terms"]
    groups = Factor(Kind.KERNEL, lhs.shape[0], Kernel("own groups"))
    rows = Factor(Kind.KERNEL, kernel=Kernel("split groups"))
    run = Factor(size=terms)
    contracted = run, whole(lhs.shape[2] // terms)
    columns = Factor()
    dim = params["ragged_dot_dimension_numbers"].dot_dimension_numbers[0][1][0]
    right: list[Dim] = [(groups, whole(rhs.shape[0] // lhs.shape[0])), columns]
    right.insert(dim, contracted)
    local = partial(ragged_kernel.parts, rows, groups, dim)
    described = [[groups, rows, contracted], right, [whole()]]
    return Rule(described, [[groups, run, rows, columns]], local, leader=1)  # type: ignore[arg-type]


def _visits(arrays: Sequence[ShapedArray], size: int, is_contracted: bool) -> Kernel:
    """The price of one visit each way, by a tile of rows and by a group. Uneven loads take more."""
    width = bits.widening(arrays[2]) if is_contracted else 1
    nbytes = [x.size * x.dtype.itemsize * n for x, n in zip(arrays, (1, 1, width), strict=True)]
    groups = 2 * experts.may_send_groups(nbytes, (0, 0, None) if is_contracted else (0, None, 0))

    def rows(count: int) -> list[float]:
        moved = 2 * experts.tile_of(size // count, count)
        return [moved, moved, 0, groups * width] if is_contracted else [moved, groups, 0, 2 * moved]

    return Kernel(
        "visits", rows, rounds=lambda _: 2, joins=True,
        effort=lambda count: 1 + rows(count)[0] * count / size,
    )  # fmt: skip


def _relate(
    left: list[Factor], right: list[Factor], numbers: Numbers
) -> tuple[list[Factor], list[Factor], list[Factor]]:
    """Joins the operands' contracted and batch dims, and lists the result's."""
    contracted, batch = numbers
    for a, b in zip(*contracted, strict=True):
        left[a] = right[b] = Factor(Kind.REDUCTION)
    for a, b in zip(*batch, strict=True):
        right[b] = left[a]
    free = [f for f in left if f not in right] + [f for f in right if f not in left]
    return left, right, [left[d] for d in batch[0]] + free
