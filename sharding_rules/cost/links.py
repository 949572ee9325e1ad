"""What joins the devices of a mesh, and the seconds that a collective takes over it."""

import math
from collections.abc import Mapping, Sequence
from typing import NamedTuple

from sharding_rules.ir import resharding
from sharding_rules.ir.mesh import Axes, SubAxis, mesh_axis


class Link(NamedTuple):
    """What joins the devices along a mesh axis.

    Attributes:
        bandwidth: The bytes a second that one device can receive over it.
        latency: The seconds that any collective takes to start.
        hop: The further seconds for each device that a message passes on a ring.
    """

    bandwidth: float
    latency: float
    hop: float = 0


class Torus(NamedTuple):
    """A TPU slice, in which a link is one ring of devices.

    Attributes:
        dims: How many rings pass through each device.
        wraps_from: The fewest devices in a slice whose rings close. Open ones are half as fast.
    """

    dims: int
    wraps_from: int


Levels = Sequence[tuple[Link, int]]
"""The links along an axis, minor first, each with the number of devices that it joins."""


class Network:
    """The links of one mesh.

    Args:
        levels: Those along each axis.
        torus: If the link `near` is a torus, its shape.
        near: The link within a host or a slice.
    """

    def __init__(self, levels: Mapping[str, Levels], torus: Torus | None, near: Link) -> None:
        self._levels = levels
        self._torus = torus
        self._near = near
        self._slice = math.prod(n for each in levels.values() for link, n in each if link is near)

    def hosts_along(self, axis: str) -> int:
        """Returns how many hosts or slices a line of devices along a mesh axis crosses."""
        return math.prod(size for _, size in self._levels.get(axis, ())[1:])

    def seconds(self, kind: str, axes: Axes, received: float) -> float:
        """Returns the time of a collective in which a device receives so many bytes.

        A gather or a reduction crosses the slowest link first, while the data is least. Every
        device of a host does so at once, on a link of its own.
        """
        if not received or not (levels := sorted(self._on_torus(kind, self._spanned(axes)))):
            return 0
        start = max(link.latency for link, _ in levels)
        if kind == resharding.PERMUTE:
            return start + max(link.hop for link, _ in levels) + received / levels[0][0].bandwidth
        seconds = start
        done = 1
        count = math.prod(size for _, size in levels)
        for link, size in levels:
            if kind == resharding.ALL_TO_ALL:
                part = (1 - 1 / size) / done / (1 - 1 / count)
            else:
                part = done * (size - 1) / (count - 1)
            seconds += link.hop * size / 2 + received * part / link.bandwidth
            done *= size
        return seconds

    def _spanned(self, axes: Axes) -> Levels:
        """The links that some axes cross, each with the number of devices that it joins there."""
        found = []
        for axis in axes:
            low, high = (
                (axis.stride, axis.stride * axis.size)
                if isinstance(axis, SubAxis)
                else (1, math.inf)
            )
            below = 1
            for link, size in self._levels.get(mesh_axis(axis), ()):
                if (count := min(below * size, high) / max(below, low)) > 1:
                    found.append((link, math.ceil(count)))
                below *= size
        return found

    def _on_torus(self, kind: str, levels: Levels) -> Levels:
        """`levels` with those on the torus as one, at the speed that a collective has there.

        The slice is taken to be a cube, and the devices to fill as few of its dims as they can.
        The formulas are those of "How to Scale Your Model", chapter 3.
        """
        near = self._near
        count = math.prod(size for link, size in levels if link is self._near)
        if not self._torus or count == 1:
            return levels
        side = max(self._slice ** (1 / self._torus.dims), 2)
        rings = max(math.log(count, side), 1)
        is_closed = self._slice >= self._torus.wraps_from and count >= round(side)
        length = count ** (1 / rings)
        speed = 1 if is_closed else 1 / 2
        if kind == resharding.PERMUTE:
            return [(near._replace(bandwidth=near.bandwidth / 2), count), *_others(levels, near)]
        speed *= min(4 / length, rings) if kind == resharding.ALL_TO_ALL else rings
        link = Link(near.bandwidth * speed, near.latency, near.hop * rings * length / count)
        return [(link, count), *_others(levels, near)]


def _others(levels: Levels, near: Link) -> Levels:
    return [level for level in levels if level[0] is not near]
