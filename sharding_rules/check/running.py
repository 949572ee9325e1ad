"""Runs each family's program on all the devices, and on one, and says whether they agree."""

import collections
import enum
import functools
import math
import sys
import time
import traceback
from collections.abc import Sequence

import jax
import jaxlib
import numpy as np
from jax.experimental import multihost_utils
from jax.sharding import Mesh, NamedSharding

from sharding_rules import agreement, settings, testing
from sharding_rules.check.programs import AXES, Family
from sharding_rules.cost.links import Link
from sharding_rules.cost.machine import Machine
from sharding_rules.hosts import meshes
from sharding_rules.private import Tree
from sharding_rules.reports.explain import explain
from sharding_rules.shim import switch

MACHINE = Machine(flops=1e9, memory=2**40, memory_bandwidth=1e11, link=Link(1e8, 0))
"""On a real machine, programs this small would not be divided. On this one they take the kernels
and rewrites that large ones do."""


class Outcome(enum.IntEnum):
    """What became of a family. Among processes, the last of these counts."""

    OK = enum.auto()
    SKIPPED = enum.auto()
    ERROR = enum.auto()
    WRONG = enum.auto()


def mesh_of_all() -> Mesh:
    """Returns a mesh of every device, with two axes of as near one size as can be."""
    count = jax.device_count()
    major = max(n for n in range(1, math.isqrt(count) + 1) if count % n == 0)
    return meshes.make_mesh((major, count // major), AXES)


def check(families: Sequence[Family], mesh: Mesh) -> bool:
    """Prints a line for each family and then one for all. Returns whether none failed.

    Every process must call it, and only the first prints those lines.
    """
    outcomes = {}
    start = time.monotonic()
    for number, family in enumerate(families, 1):
        # The name comes first, so that it shows which program hangs or aborts.
        _say(f"[{number:2}/{len(families)}] {family.name:22}", end="")
        outcomes[family.name] = _outcome(family, mesh)
        _say(outcomes[family.name].name.lower())
    _say(f"\n{_summary(outcomes, mesh, time.monotonic() - start)}")
    return max(outcomes.values()) <= Outcome.SKIPPED


def settings_for(family: Family, args: Sequence[jax.Array]) -> settings.Override:
    """Returns the mode under which a family's program runs on some sharded arguments."""
    usual = functools.partial(settings.mode, "resolve", machine=MACHINE, warn_bytes=math.inf)
    if not family.is_squeezed:
        return usual()
    with usual():
        return usual(memory_limit=explain(family.fn, *args).peak_bytes / 2)


def placed(family: Family, mesh: Mesh) -> list[jax.Array]:
    """Returns a family's arguments on a mesh."""
    return [
        jax.make_array_from_callback(x.shape, NamedSharding(mesh, spec), x.__getitem__)
        for x, spec in family.args
    ]


def _outcome(family: Family, mesh: Mesh) -> Outcome:
    """The worst in any process. All start on the mesh or none, since some alone would hang."""
    with jax.default_matmul_precision("highest"):
        outcome = Outcome.OK
        try:
            expected = jax.device_get(jax.jit(family.fn)(*(x for x, _ in family.args)))
        except Exception:
            outcome = Outcome.SKIPPED if family.is_optional else _failed(family, Outcome.ERROR)
        if (outcome := _worst(outcome)) is not Outcome.OK:
            return outcome
        try:
            actual = _on_mesh(family, mesh)
        except Exception:
            return _worst(_failed(family, Outcome.ERROR))
        try:
            jax.tree.map(_compare, actual, expected)
        except AssertionError:
            outcome = _failed(family, Outcome.WRONG)
        return _worst(outcome)


def _on_mesh(family: Family, mesh: Mesh) -> Tree:
    with switch.enable(), jax.set_mesh(mesh):
        args = placed(family, mesh)
        with settings_for(family, args):
            return jax.block_until_ready(jax.jit(family.fn)(*args))


def _compare(actual: jax.Array, expected: np.ndarray) -> None:
    """Checks each of this process's shards, and so each replica too."""
    for shard in actual.addressable_shards:
        patched = np.array(expected)  # the tolerance goes by the whole array's largest value
        patched[shard.index] = shard.data
        testing.assert_same_values(patched, expected, f"on {shard.device}")


def _failed(family: Family, outcome: Outcome) -> Outcome:
    print(f"\n{family.name}, in process {jax.process_index()}:", file=sys.stderr)
    traceback.print_exc(limit=-3)
    return outcome


def _worst(outcome: Outcome) -> Outcome:
    return Outcome(multihost_utils.process_allgather(np.int32(outcome)).max())


def _say(text: str, end: str = "\n") -> None:
    if jax.process_index() == 0:
        print(text, end=end, flush=True)


def _summary(outcomes: dict[str, Outcome], mesh: Mesh, seconds: float) -> str:
    """One line for a bug report."""
    names = collections.defaultdict(list)
    for name, outcome in outcomes.items():
        names[outcome].append(name)
    parts = [f"{len(names.pop(Outcome.OK, ()))} of {len(outcomes)} ok in {seconds:.0f} s"]
    parts += [f"{each.name.lower()}: {', '.join(names[each])}" for each in sorted(names)[::-1]]
    device = jax.local_devices()[0]
    backend = " ".join(device.client.platform_version.split())
    parts += [
        f"{mesh.size} x {device.device_kind} ({backend})",
        f"processes {jax.process_count()}",
        f"sharding_rules {agreement.source_digest()}",
        f"jax {jax.__version__}, jaxlib {jaxlib.__version__}, Python {sys.version.split()[0]}",
    ]
    return "; ".join(parts)
