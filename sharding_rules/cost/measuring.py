"""Times products, copies and collectives on a mesh's own devices."""

import contextlib
import functools
import math
import sys
import time
from collections.abc import Callable
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np
from jax import lax
from jax.experimental import multihost_utils
from jax.sharding import AxisType, Mesh

from sharding_rules.cost import pool
from sharding_rules.cost.links import Link
from sharding_rules.hosts import meshes

LONG_ENOUGH = 0.03
"""The seconds that a timed run should take, to outlast the jitter of its launch."""

TRIPS = 8
"""How many ops follow each other in one run, which hides the time of the launch itself."""

_LARGEST = 2**26
"""The most elements that a device holds of one array."""

Op = Callable[[jax.Array], jax.Array]


def figures(mesh: Mesh, progress: bool) -> dict[str, Any]:
    """Returns some of a `Machine`'s fields, the same in every process."""
    if not isinstance(mesh, Mesh) or mesh.empty:
        raise TypeError(f"Machine.measure needs a Mesh of real devices, but got {mesh!r}.")
    timer = _Timer(mesh)
    axes = [axis for axis, size in mesh.shape.items() if size > 1]
    products = {"half": (jnp.bfloat16, None), "float32": ("f4", None), "highest": ("f4", "highest")}
    tasks: dict[str, Callable[[], Any]] = {
        **{f"{k} products": functools.partial(timer.product, *v) for k, v in products.items()},
        "copies": timer.copy,
        "loops": timer.trip,
        **{f"axis {axis}": functools.partial(timer.link, axis) for axis in axes},
    }
    found = {}
    for done, (name, task) in enumerate(tasks.items()):
        _draw(progress, done, len(tasks), name)
        found[name] = task()
    _draw(progress, len(tasks), len(tasks), "done".ljust(20) + "\n")
    memory = -timer.agreed(-stated_memory(mesh, may_differ=True))
    flops = found["half products"]
    links = {axis: found[f"axis {axis}"] for axis in axes}
    return {
        "flops": flops,
        "rates": {kind: _rounded(found[f"{kind} products"] / flops) for kind in list(products)[1:]},
        "memory_bandwidth": found["copies"],
        "trip_seconds": found["loops"],
        **(_by_hosts(mesh, links) if links else {}),
        **({"memory": memory} if memory else {}),
    }


def _by_hosts(mesh: Mesh, links: dict[str, Link]) -> dict[str, Any]:
    """The links of a mesh's axes, and the slowest of those within a host and of those between."""
    hosts = np.vectorize(meshes.host_of)(mesh.devices)
    near = []
    far = []
    for axis, link in links.items():
        crosses = np.diff(hosts, axis=mesh.axis_names.index(axis)) != 0
        if not crosses.any():
            near.append(link)
        elif crosses.all():  # an axis that has both kinds of link shows neither
            far.append(link)
    found: dict[str, Any] = {"axes": links}
    if near:
        found["link"] = min(near)
    if far:
        found["network"] = min(far)
    if (count := len(np.unique(hosts))) > 1:
        found["host_size"] = mesh.size // count
    return found


def stated_memory(mesh: Mesh, may_differ: bool = False) -> float:
    """Returns the least memory that a mesh's devices say they have, or 0 if they do not say.

    A process sees the limits of its own devices alone, so among several those count only if the
    result `may_differ` between them.
    """
    limits = [getattr(device, "device_memory_bytes_limit", 0) for device in mesh.devices.flat]
    if not all(limits) and (may_differ or jax.process_count() == 1):
        with contextlib.suppress(jax.errors.JaxRuntimeError):  # a topology without real devices
            limits = [(d.memory_stats() or {}).get("bytes_limit", 0) for d in mesh.local_devices]
            if mesh.devices.flat[0].platform == "gpu":  # there it is the size of the pool
                limits = [limit / pool.fraction() for limit in limits]
    return float(max(min(limits, default=0), 0))


class _Timer:
    """Runs an op on all the devices at once, as a program does."""

    def __init__(self, mesh: Mesh) -> None:
        self._mesh = Mesh(mesh.devices, mesh.axis_names, (AxisType.Auto,) * len(mesh.axis_names))

    def agreed(self, value: float) -> float:
        """Returns the largest of the processes' values."""
        if len({device.process_index for device in self._mesh.devices.flat}) == 1:
            return value
        with jax.set_mesh(None):
            return float(np.max(multihost_utils.process_allgather(np.float32(value))))

    def product(self, dtype: Any, precision: str | None) -> float:
        """Returns the operations a second of a square product."""
        size, seconds = self._grown(lambda x: jnp.dot(x, x, precision=precision), dtype, 128)
        return _rounded(2 * size**3 / seconds)

    def copy(self) -> float:
        """Returns the bytes a second that a device reads and writes."""
        size, seconds = self._grown(lambda x: -x, jnp.float32, 512)
        return _rounded(8 * size**2 / seconds)

    def trip(self) -> float:
        """Returns the seconds of a loop's trip that computes next to nothing."""
        trips = 128

        def over_rows(x: jax.Array) -> jax.Array:
            return lax.scan(lambda last, row: (last + row, last), x[0], x)[1]

        return _rounded(self._seconds(over_rows, jnp.float32, trips) / trips)

    def link(self, axis: str) -> Link:
        """Returns the link along an axis, from all-reduces of two sizes."""
        count = self._mesh.shape[axis]

        def mean(x: jax.Array) -> jax.Array:
            return lax.pmean(x, axis)

        latency = self._seconds(mean, jnp.float32, 8)
        size, seconds = self._grown(mean, jnp.float32, 512)
        received = 2 * (1 - 1 / count) * 4 * size**2
        return Link(_rounded(received / max(seconds - latency, seconds / 2)), _rounded(latency))

    def _grown(self, op: Op, dtype: Any, size: int) -> tuple[int, float]:
        """The side of a square block on which a run is long enough, and the seconds of one op."""
        while (
            seconds := self._seconds(op, dtype, size)
        ) * TRIPS < LONG_ENOUGH and size**2 < _LARGEST:
            size *= 2
        return size, seconds

    def _seconds(self, op: Op, dtype: Any, size: int) -> float:
        spec = jax.P(self._mesh.axis_names)

        def values() -> jax.Array:
            """A chip is faster on zeros than on real data."""
            return (jax.random.normal(jax.random.key(0), (size, size)) / math.sqrt(size)).astype(
                dtype
            )

        def run(x: jax.Array) -> jax.Array:
            return lax.fori_loop(0, TRIPS, lambda _, pair: _again(op, *pair), (x, x))[1]

        with jax.set_mesh(self._mesh):
            x = jax.jit(jax.shard_map(values, in_specs=(), out_specs=spec, check_vma=False))()
            timed = jax.jit(jax.shard_map(run, in_specs=spec, out_specs=spec, check_vma=False))
            times = []
            for _ in range(4):  # the first one compiles
                start = time.perf_counter()
                timed(x).block_until_ready()
                times.append(time.perf_counter() - start)
        return self.agreed(min(times[1:]) / TRIPS)


def _again(op: Op, x: jax.Array, last: jax.Array) -> tuple[jax.Array, jax.Array]:
    """Writes one element of the last result into `x`, so that no trip can be skipped."""
    x = x.at[0, 0].set(last[-1, -1])
    return x, lax.optimization_barrier(op(x))


def _rounded(value: float) -> float:
    return float(f"{value:.3g}")


def _draw(is_wanted: bool, done: int, total: int, label: str) -> None:
    if is_wanted and jax.process_index() == 0:
        print(
            f"\r[{'#' * (20 * done // total):20}] {label:20}", end="", file=sys.stderr, flush=True
        )
