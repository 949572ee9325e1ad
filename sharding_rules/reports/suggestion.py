"""What `suggest` returns."""

import collections
import dataclasses
import functools
import math
from collections.abc import Iterable, Mapping, Sequence
from typing import NamedTuple

import jax
import numpy as np
from jax.sharding import AbstractMesh, Mesh, NamedSharding, PartitionSpec

from sharding_rules.diagnostics import folding
from sharding_rules.errors import format_bytes, format_seconds
from sharding_rules.hosts import meshes, sharding_plan
from sharding_rules.hosts.sharding_plan import ShardingPlan
from sharding_rules.ir.mesh import Shape
from sharding_rules.private import Device, Param, Tree
from sharding_rules.reports import text
from sharding_rules.reports.report import Report
from sharding_rules.shim import switch


class Leaf(NamedTuple):
    """One array among the arguments, by its dotted name. It `is_kept` if it came sharded."""

    name: str
    shape: Shape
    dtype: np.dtype
    spec: PartitionSpec
    is_kept: bool


@dataclasses.dataclass(frozen=True, repr=False)
class Suggestion:
    """Shardings for a function's arguments. It prints as its `plan`, with its figures in comments.

    Attributes:
        mesh: The mesh that was given, or the best of those that were compared.
        shardings: For each argument, a tree like it of `NamedSharding`s, with None for any leaf
            that is not an array.
        specs: The same as `PartitionSpec`s, which serve on any mesh with these axes.
        report: What `explain` says of the function on arguments that are sharded so.
        leaves: The arrays, in order.
        compared: For each mesh shape that was tried, the best first, its seconds and peak bytes.
        arguments: The names of the function's arguments.
        memory_limit: The one that it was given, if any.
    """

    mesh: Mesh | AbstractMesh
    shardings: tuple[Param, ...]
    specs: tuple[Tree, ...]
    report: Report
    leaves: Sequence[Leaf]
    compared: Mapping[Shape, tuple[float, int]]
    arguments: Sequence[str]
    memory_limit: float | None

    @property
    def plan(self) -> ShardingPlan:
        """The mesh's shape and the specs, to paste into a job."""
        specs = {pattern: same[0].spec for pattern, same in self._by_pattern.items()}
        return ShardingPlan(
            mesh=dict(self.mesh.shape), arguments=tuple(self.arguments), specs=specs
        )

    def on_devices(
        self, *args: Tree, devices: Iterable[Device] | None = None
    ) -> tuple[Mesh, tuple[Tree, ...]]:
        """Returns `mesh` and `shardings` on real devices, which are as for `make_mesh`.

        A mesh that has devices keeps them, unless others are given. Given the function's
        arguments, it is the method of its `plan`, so that either can stand for the other.
        """
        if args:
            own = self.mesh.devices.flat if isinstance(self.mesh, Mesh) else None
            return self.plan.on_devices(*args, devices=own if devices is None else devices)
        if isinstance(self.mesh, Mesh) and devices is None:
            return self.mesh, self.shardings
        mesh = meshes.make_mesh(self.mesh.axis_sizes, self.mesh.axis_names, devices=devices)

        def moved(old: NamedSharding) -> NamedSharding:
            return NamedSharding(mesh, old.spec, memory_kind=old.memory_kind)

        return mesh, jax.tree.map(moved, self.shardings)

    @functools.cached_property
    def _by_pattern(self) -> dict[str, list[Leaf]]:
        """The leaves that are no scalars, by the pattern that gives their spec; largest first."""
        leaves = [leaf for leaf in self.leaves if leaf.shape]
        specs = _folded(leaves)
        found = collections.defaultdict(list)
        for leaf in leaves:
            pattern = sharding_plan.best_match(leaf.name, specs)
            # Where layers alternate, two patterns may be the same. A full name beats both.
            found[pattern if pattern and specs[pattern] == leaf.spec else leaf.name].append(leaf)
        return dict(sorted(found.items(), key=lambda item: -_size(item[1])))

    def __repr__(self) -> str:
        assert self.report.estimate
        notes = text.forecast(self.report.estimate)
        if len(self.compared) > 1:
            notes.append("Meshes compared:")
            for shape, (seconds, peak) in self.compared.items():
                notes.append(f"  {shape}: {format_seconds(seconds)}, {format_bytes(peak)}")
        if self.memory_limit:
            limit = f'mode("resolve", memory_limit={self.memory_limit:.0f})'
            notes.append(f"To keep within the limit, call the function under {limit}.")
        if not switch.is_enabled():
            notes.append("To run with these shardings, first `import sharding_rules.install`.")
        remarks = {pattern: _remark(same) for pattern, same in self._by_pattern.items()}
        comments = [f"# {line}" for note in notes for line in note.splitlines()]
        return "\n".join([*comments, self.plan.to_python(remarks)])


def _folded(leaves: Sequence[Leaf]) -> dict[str, PartitionSpec]:
    """One pattern for the same weight of all layers, with an optimiser's state for it."""
    layers = folding.grouped(leaves, lambda leaf: (folding.stem(leaf.name), leaf.shape, leaf.spec))
    paths = [tuple(folding.common_name([x.name for x in same]).split(".")) for same in layers]
    kinds = collections.defaultdict(set)
    for path, same in zip(paths, layers, strict=True):
        for start in range(len(path)):
            kinds[path[start:]].add((same[0].shape, same[0].spec))
    # Paths are folded together by their shortest ending that no array of another kind has.
    alike = collections.defaultdict(list)
    for path, same in zip(paths, layers, strict=True):
        endings = (path[start:] for start in reversed(range(len(path))))
        ending = next((each for each in endings if len(kinds[each]) == 1), path)
        alike[ending, same[0].spec].append(path)
    return {_common_ending(same): spec for (_, spec), same in alike.items()}


def _common_ending(paths: Sequence[tuple[str, ...]]) -> str:
    keys = []
    for column in zip(*map(reversed, paths), strict=False):
        if len(set(column)) > 1:
            break
        keys.append(column[0])
    return ".".join(reversed(keys))


def _size(leaves: Sequence[Leaf]) -> int:
    return sum(math.prod(leaf.shape) for leaf in leaves)


def _remark(same: Sequence[Leaf]) -> str:
    """Such as "float32[64,256] x12, in params and moments"."""
    types = dict.fromkeys(f"{leaf.dtype}[{','.join(map(str, leaf.shape))}]" for leaf in same)
    owners = dict.fromkeys(leaf.name.partition(".")[0] for leaf in same)
    remark = " and ".join(types)
    if len(same) > 1:
        remark += f" x{len(same)}"
    if len(owners) > 1:
        remark += f", in {' and '.join(owners)}"
    if any(leaf.is_kept for leaf in same):
        remark += ", as given"
    return remark
