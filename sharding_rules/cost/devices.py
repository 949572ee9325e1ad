"""Finds the machine that a program on a mesh is scheduled for."""

import dataclasses
import warnings

import numpy as np
from jax.sharding import AbstractMesh, Mesh

from sharding_rules import settings
from sharding_rules.cost import measuring
from sharding_rules.cost.machine import Machine
from sharding_rules.cost.model import CostModel


def cost_model(mesh: AbstractMesh, devices: Mesh | None) -> CostModel:
    """Returns the cost model of the mode's machine, or else of that of the mesh's devices."""
    if devices is None or devices.empty or devices.axis_sizes != mesh.axis_sizes:
        devices = None
    if (machine := settings.current().machine) is None:
        machine = Machine.of_device(mesh.abstract_device and mesh.abstract_device.device_kind)
        if devices and (memory := measuring.stated_memory(devices)):
            machine = dataclasses.replace(machine, memory=memory)
    if not mesh.empty and (unknown := sorted(set(machine.axes) - set(mesh.axis_names))):
        warnings.warn(
            f"The machine {machine.name!r} has a link for the axis {unknown[0]!r}, but the mesh's "
            f"axes are {mesh.axis_names}. That link is not used.",
            stacklevel=2,
        )
    return CostModel(machine, machine.network_of(mesh.shape, _slices(devices) if devices else None))


def _slices(mesh: Mesh) -> dict[str, int] | None:
    """The most slices or hosts on a line along each axis; None if the devices do not say."""
    slices = [getattr(device, "slice_index", None) for device in mesh.devices.flat]
    if None in slices or mesh.devices.flat[0].platform == "cpu":
        return None
    grid = np.array(slices).reshape(mesh.axis_sizes)
    return {
        axis: 1 + int(np.count_nonzero(np.diff(np.sort(grid, dim), axis=dim), dim).max())
        for dim, axis in enumerate(mesh.axis_names)
    }
