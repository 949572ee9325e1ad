"""Lays a mesh over the devices of any number of hosts or slices."""

import collections
import math
import numbers
from collections.abc import Iterable, Sequence

import jax
import numpy as np
from jax.experimental import mesh_utils
from jax.sharding import AxisType, Mesh

from sharding_rules.private import Device


def make_mesh(
    axis_sizes: Sequence[int], axis_names: Sequence[str], *, devices: Iterable[Device] | None = None
) -> Mesh:
    """Makes a mesh as `jax.make_mesh` does, also of several hosts' GPUs or several TPU slices.

    The first axes cross hosts or slices, and the last stay within one. All are Explicit.

    Args:
        axis_sizes: The size of each axis.
        axis_names: The name of each.
        devices: Exactly as many as the mesh has. By default, those of all the processes.
    """
    is_list = isinstance(axis_sizes, Sequence)
    if not is_list or not all(isinstance(n, numbers.Integral) and n > 0 for n in axis_sizes):
        raise ValueError(
            f"axis_sizes must be a tuple of integers above zero, but is {axis_sizes!r}."
        )
    if isinstance(axis_names, str) or not len(set(axis_names)) == len(axis_names) == len(
        axis_sizes
    ):
        raise ValueError(
            f"axis_names must be a tuple with a name of its own for each of {axis_sizes}, but is "
            f"{axis_names!r}."
        )
    found = listed(devices)
    if len(found) != math.prod(axis_sizes):
        advice = "To use only some, pass those as devices=."
        if len(found) < math.prod(axis_sizes):
            advice = "On several hosts, call jax.distributed.initialize() first."
        raise ValueError(
            f"A mesh of {tuple(axis_sizes)} needs {math.prod(axis_sizes)} devices, but there are "
            f"{len(found)}. {advice}"
        )
    if len(set(found)) < len(found):
        raise ValueError("A mesh can have each device only once, but devices= repeats some.")
    hosts = len(found) // host_size(found)
    if hosts == 1:
        grid = mesh_utils.create_device_mesh(axis_sizes, found, allow_split_physical_axes=True)
    else:
        across = _across_hosts(axis_sizes, hosts)
        grid = mesh_utils.create_hybrid_device_mesh(
            [size // count for size, count in zip(axis_sizes, across, strict=True)],
            across,
            found,
            process_is_granule=_has_no_slices(found[0]),
            allow_split_physical_axes=True,
        )
    return Mesh(grid, tuple(axis_names), axis_types=(AxisType.Explicit,) * len(axis_sizes))


def listed(devices: Iterable[Device] | None) -> list[Device]:
    """Returns some devices as a flat list; None stands for those of all the processes."""
    if devices is None:
        return jax.devices()
    if not isinstance(devices, Iterable):
        raise TypeError(f"devices must be a list of them, as jax.devices() is, but is {devices!r}.")
    return list(np.array(list(devices), object).flat)


def host_of(device: Device) -> int:
    """Returns the number of the devices that a device has fast links to: its host's or slice's.

    A process does not tell, since it may have just one of a host's GPUs, or part of a slice.
    """
    return device.process_index if _has_no_slices(device) else device.slice_index


def host_size(devices: Sequence[Device]) -> int:
    """Returns how many of some devices each host or slice has."""
    counts = collections.Counter(map(host_of, devices))
    if len(set(counts.values())) > 1:
        raise ValueError(
            "A mesh needs as many devices from each host or slice, but these have "
            f"{', '.join(map(str, counts.values()))}. Pass an equal share of each as devices=."
        )
    return len(devices) // len(counts)


def _has_no_slices(device: Device) -> bool:
    return device.platform == "cpu" or getattr(device, "slice_index", None) is None


def _across_hosts(sizes: Sequence[int], hosts: int) -> list[int]:
    """For each axis, how many hosts it crosses. The first axes take as many as they can."""
    found = []
    for size in sizes:
        found.append(math.gcd(size, hosts))
        hosts //= found[-1]
    return found
