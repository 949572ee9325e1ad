"""The axes of a mesh, and lists of them on the dims of an array."""

import functools
import itertools
import math
import operator
from collections.abc import Iterable, Mapping

Axes = tuple[str, ...]
"""The mesh axes on one dim, major first."""

Spec = tuple[Axes, ...]
Shape = tuple[int, ...]

Cuts = Mapping[str, tuple[int, ...]]
"""For each axis that is in parts, the size of all that is before each cut. An axis of 64 with the
cuts (4, 8) has parts of 4, 2 and 8."""


class SubAxis(str):
    """A part of a mesh axis, as an axis of its own.

    It is named as in Shardy: "y:(2)4" has size 4, and follows a part of y of size 2.

    Attributes:
        axis: The mesh axis.
        before: The size of the parts that it follows, or 1.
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
    """`axes` with a whole axis wherever all its parts follow each other in order."""
    found: list[str] = []
    start = 0  # in `found`, of the latest parts that begin an axis
    reached = None  # that axis, and the size of those parts
    for axis in axes:
        found.append(axis)
        if not isinstance(axis, SubAxis):
            reached = None
            continue
        if axis.before == 1:
            start = len(found) - 1
        elif reached != (axis.axis, axis.before):
            reached = None
            continue
        reached = axis.axis, axis.before * axis.size
        if axis.stride == 1:
            found[start:] = [axis.axis]
    return tuple(found)


def has_subaxes(axes: Axes) -> bool:
    """Whether `axes` hold a part of an axis that no type could state."""
    return SubAxis in map(type, axes) and SubAxis in map(type, joined(axes))


class Grid:
    """The sizes of a mesh's Explicit axes, in mesh order.

    Args:
        sizes: The size of each axis.
        cuts: Where a schedule has some of them in parts.

    Attributes:
        mesh_sizes: The size of each axis.
        sizes: The size of each axis, or of each of its parts.
        devices: The product of those.
        count: The number of shards that some axes make.
        splitting: Some axes as their parts, and without those of size 1, which split nothing.
        shards: The number of shards that a spec makes.
    """

    def __init__(self, sizes: Mapping[str, int], cuts: Cuts | None = None) -> None:
        self.mesh_sizes = dict(sizes)
        self.cuts = dict(cuts or {})
        parts: dict[str, Axes] = {}
        known = dict(sizes)
        for axis, places in self.cuts.items():
            ends = itertools.pairwise([1, *places, sizes[axis]])
            own = [SubAxis(axis, start, end // start, sizes[axis] // end) for start, end in ends]
            parts[axis] = tuple(own)
            known |= {part: part.size for part in own}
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

    def __reduce__(self) -> tuple[type, tuple[Mapping[str, int], Cuts]]:
        return Grid, (self.mesh_sizes, self.cuts)

    def __hash__(self) -> int:
        return self._hash

    def __eq__(self, other: object) -> bool:
        return isinstance(other, Grid) and self._key == other._key

    def within(self, coarser: "Grid") -> dict[str, Axes]:
        """Returns, for each axis or part of a grid that this one cuts further, its own there."""
        own = iter(axis for axis, size in self.sizes.items() if size > 1)
        found = {}
        for axis, size in coarser.sizes.items():
            parts: Axes = ()
            while self.count(parts) < size:
                parts += (next(own),)
            found[axis] = parts
        return found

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
