"""Memory and time against the limit on memory, beside a version that was made to fit by hand."""

from functools import partial

import jax
import jax.numpy as jnp
import numpy as np
from jax import P, lax
from jax.sharding import AbstractMesh, AxisType, NamedSharding

import sharding_rules
from benchmarks import measure
from benchmarks.algorithms import MACHINE
from benchmarks.real_jobs import XY

SHARES = 1, 0.5, 0.25, 0.1
"""The limits, as parts of what the plain step needs."""

LAYERS = 8
SHARDS = 8


def loss(wrap, w, x):
    def layer(x, w):
        up, down = (each.astype(x.dtype) for each in w)
        return x + jax.nn.gelu(x @ up) @ down, None

    x = lax.scan(wrap(layer), x, w["layers"])[0]
    return jax.nn.logsumexp((x @ w["head"].astype(x.dtype)).astype(jnp.float32), 1).sum()


def plain(w, x):
    return jax.grad(partial(loss, lambda layer: layer))(w, x)


def by_hand(count, w, x):
    """Microbatches, each with rows from every device. Alone they are the fastest way here."""

    def add(total, part):
        return jax.tree.map(jnp.add, total, plain(w, part.reshape(-1, x.shape[1]))), None

    parts = x.reshape(SHARDS, count, -1, x.shape[1]).swapaxes(0, 1)
    return lax.scan(add, jax.tree.map(jnp.zeros_like, w), parts)[0]


def arguments(mesh, tokens, width, dtype):
    def like(*shape, spec=(), dtype=np.float32):
        return jax.ShapeDtypeStruct(shape, dtype, sharding=NamedSharding(mesh, P(*spec)))

    layers = like(LAYERS, width, 4 * width), like(LAYERS, 4 * width, width)
    return {"layers": layers, "head": like(width, 32 * width)}, like(
        tokens, width, spec=[XY], dtype=dtype
    )


def versions(args, share):
    """The limit, and for each version its function. By hand, the fewest microbatches that fit."""
    with sharding_rules.mode("resolve", memory_limit=2**50):
        limit = share * sharding_rules.explain(plain, *args).peak_bytes
        tried = (partial(by_hand, 2**power) for power in range(1, 7))
        fitting = (
            fn for fn in tried if sharding_rules.explain(fn, *args).peak_bytes <= 0.85 * limit
        )
        return limit, {"plugin": partial(plain), "by hand": plain if share == 1 else next(fitting)}


def fitting(wanted, seconds):
    """Planned for 8 H100s, and then run on 8 CPU devices at two sizes."""
    mesh = AbstractMesh((2, 4), XY, (AxisType.Explicit,) * 2)
    for share in SHARES:
        if wanted(name := f"planned for H100s, limit {share:.0%}"):
            with sharding_rules.mode("resolve", machine="h100"):
                yield name, _planned(arguments(mesh, 2**19, 2048, jnp.bfloat16), share)
    for tokens in (4096, 40960):
        for share in SHARES:
            if wanted(name := f"{tokens:,} tokens on CPUs, limit {share:.0%}"):
                with sharding_rules.mode("resolve", machine=MACHINE):
                    yield name, _run(tokens, share, seconds)


def _planned(args, share):
    limit, functions = versions(args, share)
    with sharding_rules.mode("resolve", memory_limit=limit):
        reports = {name: sharding_rules.explain(fn, *args) for name, fn in functions.items()}
    return {
        name: {"bytes": report.total_bytes, "peak": report.peak_bytes, "estimate": report.seconds}
        for name, report in reports.items()
    }


def _run(tokens, share, seconds):
    mesh = measure.mesh_for("plugin")
    types = arguments(mesh, tokens, 16, np.float32)
    rng = np.random.default_rng(0)
    args = jax.tree.map(
        lambda x: jax.device_put(rng.normal(0, 0.1, x.shape).astype("f4"), x.sharding), types
    )
    limit, functions = versions(types, share)
    programs = {name: (jax.jit(fn), args, mesh) for name, fn in functions.items()}
    with sharding_rules.enable(), sharding_rules.mode("resolve", memory_limit=limit):
        figures = measure.compare(programs, seconds)
    return {
        name: {key: own[key] for key in ("bytes", "scratch", "seconds")}
        for name, own in figures.items()
    }
