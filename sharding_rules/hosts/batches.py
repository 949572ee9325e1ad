"""Puts a batch on the devices, from the whole of it or from each process's own rows."""

import numbers
import zlib
from collections.abc import Sequence
from typing import NamedTuple

import jax
import numpy as np
from jax.experimental import multihost_utils
from jax.sharding import Mesh, NamedSharding

from sharding_rules import settings
from sharding_rules.private import Tree


class _Leaf(NamedTuple):
    """One array of a batch, as this process has it. `rows` is None if it has no batch dim."""

    name: str
    data: np.ndarray
    sharding: NamedSharding
    rows: int | None


def place_batch(batch: Tree, shardings: Tree, *, size: int, dim: int = 0) -> Tree:
    """Returns a batch as arrays with these shardings, whichever of its dims those shard.

    Every process must call it. All pass the same whole batch, or else each passes its own equal
    share of the rows, and those are joined in the order of the processes. The processes compare
    what they were given, so a mistake in one raises in all.

    Args:
        batch: A tree of NumPy arrays. A leaf that lacks `dim` must be the same in every process.
        shardings: A `NamedSharding` for each leaf, or one for a whole subtree.
        size: The number of rows in the whole batch.
        dim: The dim of the rows.

    Raises:
        ValueError: If an array has another number of rows, or the processes' whole batches differ.
    """
    for name, number, least in (("size", size, 1), ("dim", dim, 0)):
        if not isinstance(number, numbers.Integral) or number < least:
            raise ValueError(f"{name} must be an integer from {least} up, but is {number!r}.")
    leaves = _leaves(batch, shardings, dim)
    if all(leaf.rows is None for leaf in leaves):
        raise ValueError(f"No array of the batch has a dim {dim}.")
    processes = _process_count(leaves)
    with jax.set_mesh(None), settings.Override(mode="off"):
        _check(leaves, size, dim, processes)
        placed = [
            _whole(leaf) if leaf.rows in (None, size) else _joined(leaf, size, dim)
            for leaf in leaves
        ]
    return jax.tree.unflatten(jax.tree.structure(batch), placed)


def _leaves(batch: Tree, shardings: Tree, dim: int) -> list[_Leaf]:
    found = []
    for_each = jax.tree.leaves(jax.tree.broadcast(shardings, batch))
    for (path, x), sharding in zip(jax.tree.leaves_with_path(batch), for_each, strict=True):
        name = f"batch{jax.tree_util.keystr(path)}"
        if not isinstance(sharding, NamedSharding) or not isinstance(sharding.mesh, Mesh):
            raise TypeError(
                f"{name} needs a NamedSharding on real devices, as a plan's on_devices() gives, "
                f"but has {sharding!r}."
            )
        data = np.asarray(x)
        data = data.astype(jax.dtypes.canonicalize_dtype(data.dtype), copy=False)
        found.append(_Leaf(name, data, sharding, data.shape[dim] if dim < data.ndim else None))
    return found


def _process_count(leaves: Sequence[_Leaf]) -> int:
    """How many processes share the batch: all of them, or only this one."""
    if all(leaf.sharding.is_fully_addressable for leaf in leaves):
        return 1
    for leaf in leaves:
        owners = {device.process_index for device in leaf.sharding.mesh.devices.flat}
        if len(owners) < jax.process_count():
            raise ValueError(
                f"The mesh of {leaf.name} has devices of {len(owners)} of the "
                f"{jax.process_count()} processes. It must have some of each, or only this one's."
            )
    return jax.process_count()


def _check(leaves: Sequence[_Leaf], size: int, dim: int, processes: int) -> None:
    """Raises in every process if any has the wrong rows, or another batch than the first."""
    rows = [size if leaf.rows is None else leaf.rows for leaf in leaves]
    told = np.array([[(count, 0, 0) for count in rows]], np.uint32)
    if processes > 1:
        own = [(n, *_digests(leaf, size, dim)) for n, leaf in zip(rows, leaves, strict=True)]
        told = multihost_utils.process_allgather(np.array(own, np.uint32))
    for index, leaf in enumerate(leaves):
        counts, types, contents = told[:, index].T.tolist()
        is_valid = len(set(counts)) == 1 and size in (counts[0], counts[0] * processes)
        if not is_valid:
            raise _wrong_rows(leaf.name, counts, size, dim)
        if len(set(types)) > 1:
            raise ValueError(
                f"The processes differ in the shape, dtype or sharding of {leaf.name}, or in size=."
            )
        if len(set(contents)) > 1:
            raise ValueError(
                f"{leaf.name} is whole in every process, but its values differ between them. If "
                f"those are each process's own rows, pass size={size * processes}."
            )


def _digests(leaf: _Leaf, size: int, dim: int) -> tuple[int, int]:
    """Checksums that the processes must agree on: of a leaf's type, and of a whole one's values."""
    other_dims = leaf.data.shape[:dim] + leaf.data.shape[dim + 1 :]
    type_ = f"{size} {other_dims} {leaf.data.dtype} {leaf.sharding.spec}"
    contents = leaf.data.tobytes() if leaf.rows in (None, size) else b""
    return zlib.crc32(type_.encode()), zlib.crc32(contents)


def _wrong_rows(name: str, counts: list[int], size: int, dim: int) -> ValueError:
    found = f"{counts[0]} rows"
    expected = f"It needs {size}"
    if len(counts) > 1:
        odd = next((process for process, n in enumerate(counts) if n != counts[0]), 1)
        found = f"{counts[0]} rows in process 0 and {counts[odd]} in process {odd}"
        expected = f"Every process needs all {size}"
        if size % len(counts) == 0:
            expected += f", or its own {size // len(counts)}"
    return ValueError(
        f"{name} has {found}, along dim {dim}. {expected}. Pad a short batch, and mask the padding."
    )


def _whole(leaf: _Leaf) -> jax.Array:
    return jax.make_array_from_callback(leaf.data.shape, leaf.sharding, leaf.data.__getitem__)


def _joined(leaf: _Leaf, size: int, dim: int) -> jax.Array:
    """Each process's rows go to its own devices, and from there to those that need them."""
    devices = sorted(leaf.sharding.mesh.devices.flat, key=lambda device: device.process_index)
    by_process = Mesh(np.reshape(devices, (jax.process_count(), -1)), ("process", "local"))
    axes = by_process.axis_names if size % by_process.size == 0 else "process"
    staging = NamedSharding(by_process, jax.P(*[None] * dim, axes))
    shape = (*leaf.data.shape[:dim], size, *leaf.data.shape[dim + 1 :])
    staged = jax.make_array_from_process_local_data(staging, leaf.data, shape)
    return jax.device_put(staged, leaf.sharding)
