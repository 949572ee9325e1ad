"""Finds the machine that a program on a mesh is scheduled for."""

import numpy as np
from jax.sharding import AbstractMesh, Mesh

from sharding_rules import settings
from sharding_rules.planning.machine import Clock, Machine


def clock_for(mesh: AbstractMesh, devices: Mesh | None) -> Clock:
    """The mode's machine, or else that of the mesh's devices, with a link for each axis."""
    machine, crossing = settings.current().machine, None
    if machine is None:
        machine = Machine.of_device(mesh.abstract_device and mesh.abstract_device.device_kind)
        if devices is not None and devices.axis_sizes == mesh.axis_sizes and not devices.empty:
            crossing = _crossing_axes(devices)
    return Clock(machine, dict(mesh.shape), machine.links(mesh.shape, crossing))


def _crossing_axes(mesh: Mesh) -> list[str] | None:
    """The axes along which devices are in different slices; None if the devices do not say."""
    slices = [getattr(device, "slice_index", None) for device in mesh.devices.flat]
    if None in slices:
        return None
    grid = np.array(slices).reshape(mesh.axis_sizes)
    return [axis for dim, axis in enumerate(mesh.axis_names) if np.diff(grid, axis=dim).any()]
