"""Finds the machine that a program on a mesh is scheduled for."""

import numpy as np
from jax.sharding import AbstractMesh, Mesh

from sharding_rules import settings
from sharding_rules.cost.machine import Machine
from sharding_rules.cost.model import CostModel


def cost_model(mesh: AbstractMesh, devices: Mesh | None) -> CostModel:
    """Returns the cost model of the mode's machine, or else of that of the mesh's devices."""
    machine, crossing = settings.current().machine, None
    if machine is None:
        machine = Machine.of_device(mesh.abstract_device and mesh.abstract_device.device_kind)
        if devices is not None and devices.axis_sizes == mesh.axis_sizes and not devices.empty:
            crossing = _crossing_axes(devices)
    return CostModel(machine, dict(mesh.shape), machine.links(mesh.shape, crossing))


def _crossing_axes(mesh: Mesh) -> list[str] | None:
    """The axes along which devices are in different slices; None if the devices do not say."""
    slices = [getattr(device, "slice_index", None) for device in mesh.devices.flat]
    if None in slices:
        return None
    grid = np.array(slices).reshape(mesh.axis_sizes)
    return [axis for dim, axis in enumerate(mesh.axis_names) if np.diff(grid, axis=dim).any()]
