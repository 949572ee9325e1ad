"""Finds the machine that a program on a mesh is scheduled for."""

import collections
import dataclasses
import warnings

import numpy as np
from jax.sharding import AbstractMesh, Mesh

from sharding_rules import settings
from sharding_rules.cost import measuring
from sharding_rules.cost.machine import Machine
from sharding_rules.cost.model import CostModel


def machine_of(mesh: AbstractMesh, devices: Mesh | None) -> Machine:
    """Returns the mode's machine, or else that of the mesh's devices."""
    if (machine := settings.current().machine) is not None:
        return machine
    machine = Machine.of_device(mesh.abstract_device and mesh.abstract_device.device_kind)
    if devices and _belong_to(mesh, devices) and (memory := measuring.stated_memory(devices)):
        return dataclasses.replace(machine, memory=memory)
    return machine


def cost_model(mesh: AbstractMesh, devices: Mesh | None) -> CostModel:
    """Returns the cost model of a program on `mesh`, whose devices may be known."""
    machine = machine_of(mesh, devices)
    if not mesh.empty and (unknown := sorted(set(machine.axes) - set(mesh.axis_names))):
        warnings.warn(
            f"The machine {machine.name!r} has a link for the axis {unknown[0]!r}, but the mesh's "
            f"axes are {mesh.axis_names}. That link is not used.",
            stacklevel=2,
        )
    hosts = (
        _hosts_crossed(devices, machine.host_size)
        if devices and _belong_to(mesh, devices)
        else None
    )
    return CostModel(
        machine, machine.network_of(mesh.shape, hosts), settings.current().memory_limit
    )


def _belong_to(mesh: AbstractMesh, devices: Mesh) -> bool:
    return not devices.empty and devices.axis_sizes == mesh.axis_sizes


def _hosts_crossed(mesh: Mesh, host_size: int | None) -> dict[str, int] | None:
    """The most slices or hosts on a line along each axis; None if the devices do not say."""
    devices = list(mesh.devices.flat)
    if devices[0].platform == "cpu" or any(
        getattr(d, "slice_index", None) is None for d in devices
    ):
        return None
    # Devices for compiling all say slice 0, so a slice is cut into hosts of the machine's size.
    # `process_index` cannot say where a host ends, since a process may have just one of its GPUs.
    hosts = np.zeros(len(devices), int)
    filled: collections.Counter[int] = collections.Counter()
    for place, device in sorted(enumerate(devices), key=lambda pair: pair[1].id):
        within_slice = filled[device.slice_index] // (host_size or len(devices))
        hosts[place] = device.slice_index * len(devices) + within_slice
        filled[device.slice_index] += 1
    grid = hosts.reshape(mesh.axis_sizes)
    return {
        axis: 1 + int(np.count_nonzero(np.diff(np.sort(grid, dim), axis=dim), dim).max())
        for dim, axis in enumerate(mesh.axis_names)
    }
