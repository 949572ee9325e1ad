"""A mesh's shape and the arguments' specs, as a value that can be pasted into a job."""

import dataclasses
import functools
import math
import operator
import re
import warnings
from collections.abc import Iterable, Mapping, Sequence

import jax
from jax.sharding import Mesh, NamedSharding, PartitionSpec

from sharding_rules.avals import ARRAYS, to_spec
from sharding_rules.diagnostics import policy
from sharding_rules.hosts import meshes
from sharding_rules.private import Device, Tree, Value


@dataclasses.dataclass(frozen=True, kw_only=True, repr=False)
class ShardingPlan:
    """How to shard a function's arguments, with no devices in it. It prints as its own Python.

    A leaf's name is its argument's and then its keys, as in "params.layers.0.up". A pattern
    matches the names that end with it, and has `*` for any index. So "layers.*.up" also covers
    an optimiser's state for those weights. The longest pattern wins, and then the one with the
    fewest `*`. A scalar needs none.

    Attributes:
        mesh: The size of each axis, in order.
        arguments: The names of the function's positional arguments.
        specs: The spec for each pattern.
    """

    mesh: Mapping[str, int]
    arguments: Sequence[str]
    specs: Mapping[str, PartitionSpec]

    def __post_init__(self) -> None:
        if not isinstance(self.mesh, Mapping):
            raise TypeError(f"A plan's mesh must be a dict of sizes by axis, but is {self.mesh!r}.")
        for pattern, spec in self.specs.items():
            if not isinstance(spec, PartitionSpec):
                raise TypeError(f"The spec for {pattern!r} must be a jax.P, but is {spec!r}.")
            if unknown := sorted(set(sum(to_spec(spec, 0), ())) - set(self.mesh)):
                raise ValueError(
                    f"The spec for {pattern!r} has the axis {unknown[0]!r}, but the plan's mesh "
                    f"has {tuple(self.mesh)}."
                )

    def on_devices(
        self, *args: Tree, devices: Iterable[Device] | None = None
    ) -> tuple[Mesh, tuple[Tree, ...]]:
        """Returns the mesh on real devices, and for each argument a tree like it of shardings.

        Args:
            *args: The function's arguments, as arrays or `jax.ShapeDtypeStruct`s. A leaf that is
                neither gets None, and one that is in host memory stays there.
            devices: As for `make_mesh`.
        """
        if len(args) != len(self.arguments):
            raise TypeError(
                f"The plan is for the arguments ({', '.join(self.arguments)}), but on_devices got "
                f"{len(args)}."
            )
        mesh = meshes.make_mesh(tuple(self.mesh.values()), tuple(self.mesh), devices=devices)
        names: list[str] = []

        def sharding(argument: str, path: jax.tree_util.KeyPath, x: Value) -> NamedSharding | None:
            if not isinstance(x, ARRAYS):
                return None
            names.append(dotted(argument, path))
            spec = self._spec_for(names[-1], x.shape)
            given = getattr(x, "sharding", None)
            is_on_host = getattr(given, "memory_kind", None) == "pinned_host"
            return NamedSharding(mesh, spec, memory_kind="pinned_host" if is_on_host else None)

        shardings = tuple(
            jax.tree.map_with_path(functools.partial(sharding, name), arg)
            for name, arg in zip(self.arguments, args, strict=True)
        )
        for pattern in self.specs:
            if not any(best_match(name, {pattern: None}) for name in names):
                warnings.warn(f"The plan's pattern {pattern!r} matches no leaf.", stacklevel=2)
        return mesh, shardings

    def _spec_for(self, name: str, shape: Sequence[int]) -> PartitionSpec:
        if not shape:
            return PartitionSpec()
        pattern = best_match(name, self.specs)
        if pattern is None:
            raise ValueError(
                f"No pattern of the plan matches {name}. Add one that the name ends with, in which "
                "* stands only for digits; or plan again."
            )
        spec = self.specs[pattern]
        if not divides(spec, shape, self.mesh):
            raise ValueError(
                f"{name} has the shape {tuple(shape)}, which the plan's {policy.pasteable(spec)} "
                f"for {pattern!r} does not divide on {dict(self.mesh)}. Plan again for it."
            )
        return spec

    def to_python(self, remarks: Mapping[str, str] = {}) -> str:
        """Returns the call that makes it, with a comment beside each pattern in `remarks`."""
        keys = {pattern: f"{pattern!r}:" for pattern in self.specs}
        values = {pattern: f"{policy.pasteable(spec)}," for pattern, spec in self.specs.items()}
        left, right = (max(map(len, column.values()), default=0) for column in (keys, values))
        lines = ["ShardingPlan("]
        lines.append(f"    mesh={dict(self.mesh)!r},")
        lines.append(f"    arguments={tuple(self.arguments)!r},")
        lines.append("    specs={")
        for pattern in self.specs:
            remark = f"  # {remarks[pattern]}" if pattern in remarks else ""
            lines.append(
                f"        {keys[pattern]:{left}} {values[pattern]:{right}}{remark}".rstrip()
            )
        return "\n".join([*lines, "    },", ")"])

    def __repr__(self) -> str:
        return self.to_python()


def divides(spec: PartitionSpec, shape: Sequence[int], sizes: Mapping[str, int]) -> bool:
    """Returns whether an array can be sharded so, on a mesh whose axes have these sizes."""
    counts = [math.prod(sizes[axis] for axis in axes) for axes in to_spec(spec, len(shape))]
    return len(counts) == len(shape) and not any(map(operator.mod, shape, counts))


def dotted(argument: str, path: jax.tree_util.KeyPath) -> str:
    """Returns the name of an argument's leaf, such as "params.layers.0.up"."""
    return ".".join([argument, *(jax.tree_util.keystr((key,), simple=True) for key in path)])


def best_match(name: str, patterns: Mapping[str, object]) -> str | None:
    """Returns the pattern that decides a leaf's spec, if any matches its dotted name."""
    if name in patterns:
        return name
    matching = (pattern for pattern in patterns if _expression(pattern).search(name))
    return max(matching, key=lambda each: (each.count("."), -each.count("*")), default=None)


@functools.lru_cache(maxsize=4096)
def _expression(pattern: str) -> re.Pattern[str]:
    return re.compile(r"(^|\.)" + re.escape(pattern).replace(r"\*", r"\d+") + r"\Z")
