"""The axes of a mesh, and lists of them on the dims of an array."""

import functools
import math
import operator
from collections.abc import Iterable, Mapping

Axes = tuple[str, ...]
"""The mesh axes on one dim, major first."""

Spec = tuple[Axes, ...]
Shape = tuple[int, ...]


class SubAxis(str):
    """The major or the minor part of a mesh axis, as an axis of its own.

    It is named as in Shardy: "y:(2)4" has size 4, and follows a part of y of size 2.

    Attributes:
        axis: The mesh axis.
        before: The size of the part that it follows, or 1.
        size: Its own size.
        stride: How many places along the mesh axis one step along it is.
    """

    axis: str
    before: int
    size: int
    stride: int

    def __new__(cls, axis: str, before: int, size: int, stride: int) -> "SubAxis":
        part = super().__new__(cls, f"{axis}:({before}){size}")
        part.axis = axis
        part.before = before
        part.size = size
        part.stride = stride
        return part

    def __reduce__(self) -> tuple[type, tuple[str, int, int, int]]:
        return SubAxis, (self.axis, self.before, self.size, self.stride)


def mesh_axis(axis: str) -> str:
    """The axis of the mesh that `axis` is, or is a part of."""
    return axis.axis if isinstance(axis, SubAxis) else axis


def joined(axes: Axes) -> Axes:
    """`axes` with a whole axis wherever its two parts follow each other in order."""
    found: list[str] = []
    for axis in axes:
        is_minor = isinstance(axis, SubAxis) and axis.stride == 1
        if is_minor and found and mesh_axis(found[-1]) == mesh_axis(axis):
            found[-1] = mesh_axis(axis)
        else:
            found.append(axis)
    return tuple(found)


def has_subaxes(axes: Axes) -> bool:
    """Whether `axes` hold a part of an axis that no type could state."""
    return any(isinstance(axis, SubAxis) for axis in joined(axes))


class Grid:
    """The sizes of a mesh's Explicit axes, in mesh order.

    Args:
        sizes: The size of each axis.
        cuts: For each axis that a schedule has in two parts, the size of the major one.

    Attributes:
        sizes: The size of each axis, or of each of its parts.
        devices: The product of those.
        count: The number of shards that some axes make.
        splitting: Some axes as their parts, and without those of size 1, which split nothing.
        shards: The number of shards that a spec makes.
    """

    def __init__(self, sizes: Mapping[str, int], cuts: Mapping[str, int] | None = None) -> None:
        self._given = dict(sizes), dict(cuts or {})
        parts: dict[str, Axes] = {}
        known = dict(sizes)
        for axis, major in self._given[1].items():
            minor = sizes[axis] // major
            pair = parts[axis] = SubAxis(axis, 1, major, minor), SubAxis(axis, major, minor, 1)
            known |= {part: part.size for part in pair}
        self.sizes = {part: known[part] for axis in sizes for part in parts.get(axis, (axis,))}
        self.devices = math.prod(sizes.values())
        self._key = tuple(self.sizes.items())
        self._hash = hash(self._key)
        # A strategy asks these hundreds of times, and a hit in such a cache runs no Python.
        self.count = count = functools.cache(lambda axes: math.prod(known[a] for a in axes))
        self.splitting = functools.cache(
            lambda axes: tuple(part for a in axes for part in parts.get(a, (a,)) if known[a] > 1)
        )
        self.shards = functools.lru_cache(4096)(lambda spec: count(sum(spec, ())))

    def __reduce__(self) -> tuple[type, tuple[dict[str, int], ...]]:
        return Grid, self._given

    def __hash__(self) -> int:
        return self._hash

    def __eq__(self, other: object) -> bool:
        return isinstance(other, Grid) and self._key == other._key

    def block(self, shape: Shape, spec: Spec) -> Shape:
        """The shape that one device holds."""
        return tuple(map(operator.floordiv, shape, map(self.count, spec)))


def placed(spec: Spec) -> list[tuple[str, int]]:
    """Each axis of `spec` with its dim."""
    return [(axis, dim) for dim, axes in enumerate(spec) for axis in axes]


def is_prefix(short: Axes, long: Axes) -> bool:
    return long[: len(short)] == short


def agree(first: Axes, second: Axes) -> bool:
    """Whether one is a prefix of the other."""
    return first[: len(second)] == second[: len(first)]


def with_dim(spec: Spec, dim: int, axes: Axes) -> Spec:
    return (*spec[:dim], axes, *spec[dim + 1 :])


def without(spec: Spec, unwanted: Iterable[str]) -> Spec:
    unwanted = set(unwanted)
    return tuple(tuple(axis for axis in axes if axis not in unwanted) for axes in spec)


def rehomed(grid: Grid, shape: Shape, spec: Spec, axis: str, avoid: Iterable[int] = ()) -> Spec:
    """`spec` with `axis` added to the outermost dim that it divides, if there is one."""
    for dim, size in enumerate(shape):
        if dim not in avoid and size % grid.count((*spec[dim], axis)) == 0:
            return with_dim(spec, dim, (*spec[dim], axis))
    return spec
