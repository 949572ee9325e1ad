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
from sharding_rules.diagnostics import policy
from sharding_rules.hosts import sharding_plan
from sharding_rules.private import Tree, Value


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
        batch: A tree of NumPy arrays. Each that has `dim` is taken for rows, and any other must be
            the same in every process.
        shardings: A `NamedSharding` for each leaf, or one for a whole subtree.
        size: The number of rows in the whole batch.
        dim: The dim of the rows.

    Raises:
        ValueError: If an array has another number of rows, or the processes' whole batches differ.
    """
    for name, number, least in (("size", size, 1), ("dim", dim, 0)):
        if not isinstance(number, numbers.Integral) or number < least:
            raise ValueError(f"{name} must be an integer from {least} up, but is {number!r}.")
    processes = _process_count(shardings)
    with jax.set_mesh(None), settings.Override(mode="off"):
        try:
            leaves = _leaves(batch, shardings, size, dim)
        except (TypeError, ValueError):
            _agree_on_tree(None, processes)  # or the others would wait for this one
            raise
        _agree_on_tree(leaves, processes)
        _check(leaves, size, dim, processes)
        placed = [
            _whole(leaf) if leaf.rows in (None, size) else _joined(leaf, size, dim)
            for leaf in leaves
        ]
    return jax.tree.unflatten(jax.tree.structure(batch), placed)


def _process_count(shardings: Tree) -> int:
    """How many processes share the batch: all of them, or only this one."""
    counts = set()
    for sharding in jax.tree.leaves(shardings):
        if not isinstance(sharding, NamedSharding) or not isinstance(sharding.mesh, Mesh):
            raise TypeError(
                "place_batch needs a NamedSharding on real devices, as a plan's on_devices() "
                f"gives, but got {sharding!r}."
            )
        counts.add(len({device.process_index for device in sharding.mesh.devices.flat}))
    if counts - {1} and counts != {jax.process_count()}:
        raise ValueError(
            f"A mesh of the batch has devices of {min(counts)} of the {jax.process_count()} "
            "processes. All must have some of each process, or only this one's."
        )
    return max(counts, default=1)


def _leaves(batch: Tree, shardings: Tree, size: int, dim: int) -> list[_Leaf]:
    try:
        for_each = jax.tree.leaves(jax.tree.broadcast(shardings, batch))
    except ValueError:
        raise ValueError(
            f"The shardings are {jax.tree.structure(shardings)}, but the batch is "
            f"{jax.tree.structure(batch)}. Give one for each leaf, or for a whole subtree."
        ) from None
    pairs = zip(jax.tree.leaves_with_path(batch), for_each, strict=True)
    found = [
        _leaf(f"batch{jax.tree_util.keystr(path)}", x, sharding, size, dim)
        for (path, x), sharding in pairs
    ]
    if all(leaf.rows is None for leaf in found):
        raise ValueError(f"No array of the batch has a dim {dim}. A list counts as a tree.")
    return found


def _leaf(name: str, x: Value, sharding: NamedSharding, size: int, dim: int) -> _Leaf:
    try:
        data = np.asarray(x)
        data = data.astype(jax.typeof(data).dtype, copy=False)
    except TypeError:
        kind = getattr(x, "dtype", type(x).__name__)
        raise TypeError(f"{name} must be an array of numbers, but is of {kind}.") from None
    if not data.ndim:  # the sharding may be its subtree's
        sharding = sharding.update(spec=jax.P())
    shape = tuple(size if index == dim else n for index, n in enumerate(data.shape))
    if not sharding_plan.divides(sharding.spec, shape, sharding.mesh.shape):
        raise ValueError(
            f"{name} is to have the shape {shape}, which {policy.pasteable(sharding.spec)} does "
            f"not divide on {dict(sharding.mesh.shape)}."
        )
    return _Leaf(name, data, sharding, data.shape[dim] if dim < data.ndim else None)


def _agree_on_tree(leaves: Sequence[_Leaf] | None, processes: int) -> None:
    """Raises unless every process has these leaves. None says that this one is raising already."""
    if processes == 1:
        return
    names = " ".join(leaf.name for leaf in leaves or ())
    own = np.array([leaves is None, zlib.crc32(names.encode())], np.uint32)
    failures, trees = multihost_utils.process_allgather(own).T.tolist()
    if leaves is None:
        return
    if any(failures):
        raise ValueError(f"Process {failures.index(1)} has a bad batch. Its own error says why.")
    if len(set(trees)) > 1:
        raise ValueError(f"The processes' batches have different leaves. This one has {names}.")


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
            advice = f" If those are each process's own rows, pass size={size * processes}."
            raise ValueError(
                f"{leaf.name} is whole in every process, but its values differ between them."
                + (advice if leaf.rows else "")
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
