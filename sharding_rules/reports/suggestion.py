"""What `suggest` returns."""

import dataclasses
import math
from collections.abc import Mapping, Sequence
from typing import NamedTuple

import numpy as np
from jax.sharding import AbstractMesh, Mesh, PartitionSpec

from sharding_rules.diagnostics import folding, policy
from sharding_rules.errors import format_bytes, format_seconds
from sharding_rules.ir.mesh import Shape
from sharding_rules.private import Param, Tree
from sharding_rules.reports import text
from sharding_rules.reports.report import Report
from sharding_rules.shim import switch


class Leaf(NamedTuple):
    """One array among the arguments. It `is_kept` if it came with its sharding."""

    name: str
    shape: Shape
    dtype: np.dtype
    spec: PartitionSpec
    is_kept: bool


@dataclasses.dataclass(frozen=True, repr=False)
class Suggestion:
    """Shardings for a function's arguments. It prints as a table, with repeated layers folded.

    Attributes:
        mesh: The mesh that was given, or the best of those that were compared.
        shardings: For each argument, a tree like it of `NamedSharding`s, with None for any leaf
            that is not an array.
        specs: The same as `PartitionSpec`s, which serve on any mesh with these axes.
        report: What `explain` says of the function on arguments that are sharded so.
        leaves: The arrays, in order.
        compared: For each mesh shape that was tried, the best first, its seconds and peak bytes.
    """

    mesh: Mesh | AbstractMesh
    shardings: tuple[Param, ...]
    specs: tuple[Tree, ...]
    report: Report
    leaves: Sequence[Leaf]
    compared: Mapping[Shape, tuple[float, int]]

    def __repr__(self) -> str:
        assert self.report.estimate
        axes = ", ".join(f"{axis}={size}" for axis, size in self.mesh.shape.items())
        lines = [f"Mesh: {axes}.", *text.forecast(self.report.estimate), ""]
        groups = folding.grouped(self.leaves, lambda leaf: (folding.stem(leaf.name), *leaf[1:]))
        groups.sort(key=lambda same: -len(same) * math.prod(same[0].shape))
        cells = [
            (
                folding.common_name([leaf.name for leaf in same]),
                f"{same[0].dtype}[{','.join(map(str, same[0].shape))}]"
                + f" x{len(same)}" * (len(same) > 1),
                policy.pasteable(same[0].spec) + "  # as given" * same[0].is_kept,
            )
            for same in groups
        ]
        names, types = (max(len(row[column]) for row in cells) for column in (0, 1))
        lines += [f"{name:{names}}  {type_:{types}}  {spec}" for name, type_, spec in cells]
        if len(self.compared) > 1:
            lines += ["", "Meshes compared:"]
            lines += [
                f"  {shape}: {format_seconds(seconds)}, {format_bytes(peak)}"
                for shape, (seconds, peak) in self.compared.items()
            ]
        if not switch.is_enabled():
            lines += ["", "To run with these shardings, first `import sharding_rules.install`."]
        return "\n".join(lines)
