"""The algorithms across shards, beside the gather that each replaces."""

import math
from collections.abc import Callable
from functools import partial
from typing import NamedTuple

import jax
import jax.numpy as jnp
import numpy as np
from jax import P, lax
from jax.scipy import linalg
from jax.sharding import AbstractMesh, AxisType, NamedSharding

import sharding_rules
from benchmarks import measure
from benchmarks.real_jobs import XY
from examples import experts as layer
from sharding_rules import Link, Machine
from sharding_rules.kernels import experts as kernel

MACHINE = Machine(flops=16e9, memory=2**40, memory_bandwidth=256e9, link=Link(1e9, 1e-7))
"""A collective starts at once on it, so these sizes get the schedules that large ones would."""


class Case(NamedTuple):
    """`fn` takes arrays that are sharded on dim 0. `arrays(n)` makes them, of about n elements."""

    fn: Callable[..., jax.Array]
    arrays: Callable[[int], list[np.ndarray]]


def _random(*shape):
    return np.random.default_rng(0).standard_normal(shape, np.float32)


def _square(size):
    side = round(size**0.5 / 64) * 64
    return [_random(side, side) / side + np.eye(side, dtype=np.float32), _random(side)]


def _recurrence(state, x):
    return (state := jnp.tanh(state + x)), state


def _attend(cache):
    keys = cache.swapaxes(0, 1)[jnp.arange(cache.shape[1]) * 7 % cache.shape[1]].reshape(-1, 64)
    return jax.nn.softmax(keys @ jnp.ones(64)) @ keys


CASES = {
    "sort": Case(jnp.sort, lambda n: [_random(n)]),
    "argsort": Case(jnp.argsort, lambda n: [_random(n)]),
    "median": Case(jnp.median, lambda n: [_random(n)]),
    "searchsorted": Case(
        lambda x: jnp.searchsorted(x, jnp.linspace(-1, 1, 64)), lambda n: [np.sort(_random(n))]
    ),
    "fft": Case(jnp.fft.fft, lambda n: [_random(n) + 0j]),
    "rfft and irfft": Case(lambda x: jnp.fft.irfft(jnp.fft.rfft(x) ** 2), lambda n: [_random(n)]),
    "qr": Case(lambda a: jnp.linalg.qr(a)[0], lambda n: [_random(n // 20, 20)]),
    "svd": Case(lambda a: jnp.linalg.svd(a, False)[0], lambda n: [_random(n // 20, 20)]),
    "cholesky": Case(lambda a, _: jnp.linalg.cholesky(a), _square),
    "triangular_solve": Case(linalg.solve_triangular, _square),
    "associative_scan": Case(partial(lax.associative_scan, lax.max), lambda n: [_random(n)]),
    "scan": Case(lambda x: lax.scan(_recurrence, x[0], x)[1], lambda n: [_random(n // 20, 20)]),
    "map": Case(partial(lax.map, jnp.cumsum), lambda n: [_random(n // 20, 20)]),
    "arange": Case(lambda x: x[jnp.arange(len(x)), x.argmax(1)], lambda n: [_random(n // 20, 20)]),
    "paged attention": Case(_attend, lambda n: [_random(16, n // 1024, 64)]),
}


def across(wanted, seconds):
    """Run, on 8 devices. The other version gathers the arguments, and slices the result."""
    mesh = measure.mesh_for("plugin")
    rows, whole = NamedSharding(mesh, P(XY)), NamedSharding(mesh, P())
    for name in filter(wanted, CASES):
        for size in (102_400, 1_024_000):
            fn, arrays = CASES[name].fn, CASES[name].arrays(size)
            result = rows if jax.eval_shape(fn, *arrays).ndim else whole

            def gathered(*blocks, fn=fn):
                return fn(*(lax.all_gather(x, XY, tiled=True) for x in blocks))

            versions = {
                "plugin": fn,
                "gathered": jax.shard_map(gathered, out_specs=P(), check_vma=False),
            }
            args = jax.device_put(arrays, rows)
            programs = {
                v: (jax.jit(f, out_shardings=result), args, mesh) for v, f in versions.items()
            }
            with sharding_rules.mode("resolve", machine=MACHINE):
                figures = measure.compare(programs, seconds)
            for own in figures.values():  # XLA counts neither a loop's trips nor LAPACK's work
                del own["flops"]
            yield f"{name}, {size:,} elements", figures


def visiting_bytes(sizes, count, widths, itemsize):
    """What a device receives in all the rounds of one ragged dot, from one width to another."""
    length = int(sum(sizes)) // count
    hops = kernel.distances(jnp.cumulative_sum(sizes, include_initial=True), length, count)
    tile = tuple(kernel.tile_of(length, count) * width * itemsize for width in widths)
    costs = kernel.traffic(hops, tile, math.prod(widths) * itemsize)
    shard = length * widths[0], len(sizes) // count * math.prod(widths), length * widths[1]
    return int(min(costs) if kernel.may_send_groups(shard, (0, None, 0)) else costs[0])


def experts(wanted, seconds):
    """Planned only: the forward pass of a layer of 256 experts on 256 H100s, under some routings.

    The schedule's other collectives do not depend on the routing.
    """
    count, tokens, each, width, hidden = 256, 256 * 4096, 8, 7168, 2048
    mesh, rng = AbstractMesh((count,), ("x",), (AxisType.Explicit,)), np.random.default_rng(0)

    def like(*shape, spec=P("x")):  # noqa: B008
        return jax.ShapeDtypeStruct(shape, jnp.bfloat16, sharding=NamedSharding(mesh, spec))

    weights = {"up": like(count, width, hidden), "down": like(count, hidden, width)}
    weights["router"], x = like(width, count, spec=P()), like(tokens, width)
    with sharding_rules.mode("resolve", machine="h100"), jax.sharding.use_abstract_mesh(mesh):
        forward = jax.jit(partial(layer.experts, each), out_shardings=x.sharding)
        report = sharding_rules.explain(forward, weights, x)
    fixed = report.total_bytes - report.by_collective["collective-permute"]
    routings = {
        "even, at random": np.ones(count),
        "loads that vary by 10%": rng.lognormal(0, 0.1, count),
        "loads that vary by 50%": rng.lognormal(0, 0.5, count),
        "all to the first eight": np.arange(count) < each,
    }
    for name in filter(wanted, routings):
        sizes = rng.multinomial(tokens * each, routings[name] / routings[name].sum())
        visits = sum(visiting_bytes(sizes, count, (width, hidden)[::way], 2) for way in (1, -1))
        sent = 2 * tokens // count * each * 2 * width
        yield name, {"plugin": {"bytes": fixed + visits}, "tokens": {"bytes": sent}}
