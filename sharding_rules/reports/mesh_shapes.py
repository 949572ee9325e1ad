"""The meshes that `suggest` compares. Their first axis crosses hosts, and their last does not."""

import math
import numbers
from collections.abc import Sequence

import jax
import numpy as np
from jax.sharding import AbstractMesh, AxisType, Mesh

from sharding_rules import settings
from sharding_rules.cost.machine import Machine
from sharding_rules.cost.schedule import Schedule
from sharding_rules.hosts import meshes
from sharding_rules.ir.mesh import Grid, Shape
from sharding_rules.private import Device
from sharding_rules.solve import subaxes

NAMES = "x", "y", "z"

LARGEST_MINOR_AXIS = 16
"""Few models have more heads or experts to spread along it."""

Hardware = Mesh | AbstractMesh | int | Sequence[Device] | np.ndarray
"""What `suggest` takes as its `mesh`."""


class MeshShapes:
    """The meshes over some hardware.

    Attributes:
        first: Those to start with: the one that was given, or some of one and of two axes.
    """

    def __init__(self, hardware: Hardware) -> None:
        self._devices: list[Device] | None = None
        self._is_given = isinstance(hardware, Mesh | AbstractMesh)
        if isinstance(hardware, Mesh | AbstractMesh):
            if hardware.empty or hardware.explicit_axes != hardware.axis_names:
                raise ValueError(
                    f"suggest needs a mesh whose axes are all Explicit, but got {hardware}."
                )
            self.first = [hardware]
            return
        if isinstance(hardware, numbers.Integral) and not isinstance(hardware, bool):
            count = int(hardware)
        else:
            self._devices = _as_devices(hardware)
            count = len(self._devices)
        if count < 1:
            raise ValueError(f"mesh must be a number of devices above zero, but is {count}.")
        most = min(LARGEST_MINOR_AXIS, math.isqrt(count))
        minors = [n for n in range(2, most + 1) if count % n == 0][-3:]
        near = self._host_size(count)
        if 1 < near < count:
            minors = [*(n for n in minors if near % n == 0 and n < near), near]
        self.first = [self._mesh((count,)), *(self._mesh((count // n, n)) for n in minors)]

    def finer(self, schedules: Sequence[Schedule]) -> tuple[Mesh | AbstractMesh, Schedule] | None:
        """Returns a mesh of three axes that cuts one of `first` further, with that one's schedule.

        `schedules` has the solver's for each of those, the best first. A mesh is cut where the
        scheduler would take sub-axes: at a host's edge, or where the dims of a product end.
        """
        for schedule in () if self._is_given else schedules:
            sizes = schedule.graph.grid.mesh_sizes
            cuts = subaxes.finer_cuts(schedule, tuple(sizes), len(NAMES))
            shape = tuple(Grid(sizes, cuts).sizes.values())
            if len(shape) == len(NAMES):
                return self._mesh(shape), schedule
        return None

    def _host_size(self, count: int) -> int:
        """How many of the devices have fast links to each other."""
        kind = self._devices[0].device_kind if self._devices else None
        machine = settings.current().machine or Machine.of_device(kind)
        stated = meshes.host_size(self._devices) if self._devices else count
        if machine.host_size and stated > machine.host_size:
            return math.gcd(stated, machine.host_size)
        return stated

    def _mesh(self, shape: Shape) -> Mesh | AbstractMesh:
        names = NAMES[: len(shape)]
        if self._devices:
            return meshes.make_mesh(shape, names, devices=self._devices)
        return AbstractMesh(shape, names, (AxisType.Explicit,) * len(shape))


def _as_devices(hardware: object) -> list[Device]:
    if isinstance(hardware, Sequence | np.ndarray):
        devices = meshes.listed(hardware)
        if all(isinstance(device, jax.Device) for device in devices):
            return devices
    raise TypeError(
        "mesh must be a Mesh, an AbstractMesh, a number of devices or a list of devices, but is "
        f"{hardware!r}."
    )
