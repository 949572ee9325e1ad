"""The measurements. Each yields `(name, figures)`."""

import math
import statistics
import time

import jax
import jax.numpy as jnp
import numpy as np
from jax import P, lax

import sharding_rules
from benchmarks import algorithms, fitting, measure, real_suites, training
from benchmarks.workloads import Array, workloads
from sharding_rules.inference.planner import plan
from sharding_rules.ir import resharding
from sharding_rules.ir.variant import Variant


def _values(array, rng):
    if array.dtype is not np.float32:
        return np.asarray(
            rng.integers(0, 2 if array.dtype is bool else 4096, array.shape), array.dtype
        )
    x = rng.random(array.shape, np.float32)
    square = x.ndim == 3 and x.shape[1] == x.shape[2]
    return x + x.shape[1] * np.eye(x.shape[1], dtype=np.float32) if square else x


def ops(wanted, seconds):
    for name, workload in workloads().items():
        if not wanted(name):
            continue
        values, programs = [_values(array, np.random.default_rng(0)) for array in workload.args], {}
        for variant in measure.VARIANTS[: 4 if workload.by_hand else 3]:
            fn, mesh = workload.fn, measure.mesh_for(variant)
            if variant == "by hand":
                fn = jax.shard_map(
                    workload.by_hand[0], out_specs=workload.by_hand[1], check_vma=False
                )
            args = [
                jax.device_put(x, a.abstract(mesh).sharding)
                for x, a in zip(values, workload.args, strict=True)
            ]
            programs[variant] = jax.jit(fn), args, mesh
        yield name, measure.compare(programs, seconds)


def models(wanted, seconds):
    """Every variant must hand back the parameters and their moments as they were placed."""
    from benchmarks.models import MODELS  # only this suite needs Flax

    for model, build in MODELS.items():
        layouts = [
            name
            for name in training.LAYOUTS
            if wanted(f"{model} {name}") and (model, name) not in training.BEYOND_REACH
        ]
        task = layouts and build()
        for layout in layouts:
            programs = {}
            for variant in measure.VARIANTS[:3]:
                step, args = training.prepare(task, layout, mesh := measure.mesh_for(variant))
                params, moments = jax.tree.map(lambda x: x.sharding, args[:2])
                programs[variant] = (
                    jax.jit(step, out_shardings=(params, moments, None, None, params)),
                    args,
                    mesh,
                )
            yield f"{model} {layout}", measure.compare(programs, seconds / 4)


def scaling(wanted, seconds):
    """Compiled only: the sharded dim over more devices, and at ten times its length."""
    for name in filter(
        wanted, ("conv 3x3 grad", "read a token", "stencil by roll", "cumsum", "fft")
    ):
        for count, scale in (*((2**power, 1) for power in range(1, 7)), (8, 10), (64, 10)):
            workload, figures = workloads(scale)[name], {}
            for variant in ("plugin", "auto"):
                mesh = measure.mesh_for(variant, (1, count))
                args = [array.abstract(mesh) for array in workload.args]
                figures[variant] = measure.compile_variant(
                    variant, jax.jit(workload.fn), args, mesh
                )[1]
            yield f"{name}, {count} devices, size x{scale}", figures


def planner(wanted, seconds):
    """One plan on 4,096 devices and five axes, with no plan or route cached."""
    mesh = jax.sharding.AbstractMesh(
        (8, 8, 4, 4, 4), tuple("abcde"), (jax.sharding.AxisType.Explicit,) * 5
    )
    image, grid = (
        Array((256, 64, 64, 64), P(("a", "b"), "c", "d", "e")),
        Array((4096, 4096), P(("a", "b"), ("c", "d", "e"))),
    )
    conv = dict(
        window_strides=(1, 1),
        lhs_dilation=(1, 1),
        rhs_dilation=(1, 1),
        feature_group_count=1,
        batch_group_count=1,
        dimension_numbers=lax.conv_dimension_numbers(
            image.shape, image.shape, ("NHWC", "HWIO", "NHWC")
        ),
    )
    kernel = Array((3, 3, 64, 64), P(None, None, "e", "a"))
    matmul = {"dimension_numbers": (((1,), (0,)), ((), ()))}
    cases = {
        "conv with halos": (
            lax.conv_general_dilated_p,
            [image, Array(kernel.shape, P(None, None, "e"))],
            {**conv, "padding": ((1, 1),) * 2},
        ),
        "dot with an FSDP weight": (
            lax.dot_general_p,
            [grid, Array(grid.shape, P(("c", "d", "e"), "a"))],
            matmul,
        ),
        "conv whose kernel disagrees": (
            lax.conv_general_dilated_p,
            [image, kernel],
            {**conv, "padding": ((1, 1),) * 2},
        ),
        "conv that no longer divides": (
            lax.conv_general_dilated_p,
            [image, kernel],
            {**conv, "padding": ((0, 0),) * 2},
        ),
        "dot with four axes in dispute": (
            lax.dot_general_p,
            [grid, Array(grid.shape, P("c", "a"))],
            {"dimension_numbers": (((1,), (0,)), ((), ()))},
        ),
        "reshape": (lax.reshape_p, [image], {"new_sizes": (-1, 4096)}),
        "read a token": (
            lax.dynamic_slice_p,
            [grid, *[Array((), dtype=np.int32)] * 2],
            {"slice_sizes": (-1, 1)},
        ),
        "sort": (lax.sort_p, [grid], {"dimension": 1, "is_stable": True, "num_keys": 1}),
    }
    for name in filter(wanted, cases):
        (primitive, arrays, params), times = cases[name], {}
        for scale in [*range(1, 50, 2)] * 40:
            first = arrays[0]._replace(shape=(arrays[0].shape[0] * scale, *arrays[0].shape[1:]))
            rows = math.prod(first.shape) // 4096
            sized = {k: (rows, v[1]) if k.endswith("_sizes") else v for k, v in params.items()}
            types = [array.abstract(mesh) for array in (first, *arrays[1:])]
            op = sharding_rules.infer(primitive, *types, **sized).strategy.op
            resharding.between.cache_clear()
            resharding.with_reduction.cache_clear()
            start = time.perf_counter()
            plan(Variant(op.grid, op.rule, op.operands, op.results, op.work, op.fixed))
            times[scale] = min(time.perf_counter() - start, times.get(scale, math.inf))
        yield name, {"plugin": {"seconds": statistics.median(times.values())}}


def _accepted(x, w):
    for _ in range(30):
        x = lax.tanh(lax.dot(x, w)) * x + jnp.mean(x, 1, keepdims=True)
    return x.sum()


def overhead(wanted, seconds):
    """What the hooks cost a program that stock JAX accepts."""
    with jax.set_mesh(measure.mesh_for("plugin")):
        x, w = jax.device_put(
            (np.ones((64, 32), np.float32), np.ones((32, 32), np.float32)), (P("x"), P())
        )

        def trace(transform):
            return lambda: jax.make_jaxpr(transform(lambda *args: _accepted(*args)))(x, w)

        cases = {
            "tracing": trace(lambda fn: fn),
            "tracing a gradient": trace(jax.grad),
            "eager dispatch": lambda: [
                jnp.sin(lax.add(x, x)).block_until_ready() for _ in range(50)
            ],
        }
        for name in filter(wanted, cases):
            times, jaxprs = {"plugin": [], "stock": []}, set()
            for _ in range(max(round(20 * seconds), 1)):
                for variant, switch in (
                    ("plugin", sharding_rules.enable),
                    ("stock", sharding_rules.disable),
                ):
                    switch()
                    times[variant].append(measure.race({variant: cases[name]}, 0)[variant])
                    jaxprs.add(
                        str(cases["tracing a gradient"]()) if len(times[variant]) == 1 else None
                    )
            if len(jaxprs - {None}) != 1:
                raise AssertionError(
                    "The plugin changed the jaxpr of a program that stock JAX accepts."
                )
            yield (
                name,
                {
                    variant: {"seconds": statistics.median(found)}
                    for variant, found in times.items()
                },
            )


SUITES = {
    suite.__name__: suite
    for suite in (
        *(real_suites.real, real_suites.real_h100),
        *(real_suites.estimates, real_suites.estimates_h100, real_suites.peaks_h100),
        *(real_suites.bound, fitting.fitting),
        *(real_suites.uneven, real_suites.scheduler, real_suites.suggesting),
        *(algorithms.across, algorithms.experts),
        *(overhead, planner, ops, models, scaling),
    )
}
