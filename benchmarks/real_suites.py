"""The measurements on whole programs at real sizes. Each yields `(name, figures)`."""

import sys
import time
import tracemalloc
from functools import partial

import jax
import numpy as np
from jax.sharding import AbstractMesh, AxisType, NamedSharding

import sharding_rules
from benchmarks import cudnn_stand_in, measure, optimum, random_models, real_jobs, topologies
from benchmarks.real_jobs import XY
from sharding_rules import pipeline, private
from sharding_rules.ir import sharding
from sharding_rules.reports.explain import scheduled
from sharding_rules.solve import search


def prepared(job, variant, mesh):
    """The jitted step of one variant, and its arguments as types."""

    def pin(x, *spec):
        return jax.lax.with_sharding_constraint(x, jax.P(*spec)) if variant == "expert" else x

    args = jax.tree.map(
        lambda x: jax.ShapeDtypeStruct(x.shape, x.dtype, sharding=NamedSharding(mesh, x.spec)),
        (job.state, *job.inputs),
        is_leaf=lambda x: isinstance(x, real_jobs.Given),
    )
    step = job.by_hand if variant == "expert" and job.by_hand else partial(job.step, pin)
    return jax.jit(step, out_shardings=(jax.tree.map(lambda x: x.sharding, args[0]), None)), args


def real(wanted, seconds, machine="v5p", devices=None):
    """Compiled only, for 16 devices. By default those are CPUs, scheduled as for a TPU v5p."""
    jobs = real_jobs.JOBS | ({} if devices else real_jobs.FUSED)
    for name in filter(wanted, jobs):
        job, figures = jobs[name](), {}
        for variant in ("plugin", "auto", "expert"):
            mesh = measure.mesh_for(variant, job.mesh, devices)
            with sharding_rules.mode("resolve", machine=machine), cudnn_stand_in.installed():
                figures[variant] = measure.compile_variant(
                    variant, *prepared(job, variant, mesh), mesh
                )[1]
        yield name, figures


def estimates(wanted, seconds, machine="v5p", devices=None):
    """What `explain` predicts of the real-size jobs, and what the compiler makes of them."""
    for name in filter(wanted, real_jobs.JOBS):
        job = real_jobs.JOBS[name]()
        with sharding_rules.mode("resolve", machine=machine):
            jitted, args = prepared(job, "plugin", measure.mesh_for("plugin", job.mesh, devices))
            report = sharding_rules.explain(jitted, *args, compiled=True)
        predicted = {"bytes": report.total_bytes, "peak": report.peak_bytes}
        compiled = {"bytes": report.compiled.bytes, "peak": report.compiled.peak_memory}
        yield name, {"plugin": predicted, "compiled": compiled}


def bound(wanted, seconds):
    """The time of the search's schedule at no price on memory, and a bound below any even one's."""
    for name in filter(wanted, real_jobs.JOBS):
        job = real_jobs.JOBS[name]()
        mesh = AbstractMesh(job.mesh, XY, (AxisType.Explicit,) * 2)
        with sharding_rules.enable(), jax.sharding.use_abstract_mesh(mesh):
            jitted, args = prepared(job, "plugin", mesh)
            with sharding_rules.mode("resolve", machine="v5p"):
                schedule = scheduled(jitted.trace(*args)).schedule
            graph = schedule.graph
            found = search.Search(
                graph, schedule.lifetimes, schedule.model, search.axis_sets(graph)
            )
            ours = found.solved(0).seconds
            least, _ = optimum.least_cost(found.objective, found.state, is_exact=False)
        yield name, {"plugin": {"estimate": ours}, "bound": {"estimate": least}}


def real_h100(wanted, seconds):
    """As `real`, under the GPU compiler, for two hosts of eight H100s."""
    return _for_h100s(real, wanted, seconds)


def estimates_h100(wanted, seconds):
    return _for_h100s(estimates, wanted, seconds)


def peaks_h100(wanted, seconds):
    """The peak that `explain` predicts of random models, and the GPU compiler's."""
    return _for_h100s(_peaks, wanted, seconds)


def _peaks(wanted, seconds, machine, devices):
    mesh = measure.mesh_for("plugin", (2, 8), devices)
    for name, step, arrays in map(random_models.drawn, range(random_models.COUNT)):
        if wanted(name):
            args = [
                jax.ShapeDtypeStruct(x, d, sharding=NamedSharding(mesh, p)) for x, d, p in arrays
            ]
            with sharding_rules.mode("resolve", machine=machine, memory_limit=2**40):
                report = sharding_rules.explain(step, *args, compiled=True)
            compiled = {"peak": report.compiled.peak_memory}
            yield name, {"plugin": {"peak": report.peak_bytes}, "compiled": compiled}


def _for_h100s(suite, wanted, seconds):
    if topologies.has_gpu_compiler():
        return suite(wanted, seconds, "h100", topologies.h100s(16))
    print("Left out: the H100 suites need the extra `gpu-compiler`.", file=sys.stderr)
    return ()


def suggesting(wanted, seconds):
    """The time that `suggest` takes for a training step on 256 chips, tracing included."""
    from examples import llama  # it needs Optax, which the other suites here do not

    mesh, weights = (
        AbstractMesh((16, 16), XY, (AxisType.Explicit,) * 2),
        llama.shapes(llama.LLAMA3_8B),
    )
    state = weights, jax.eval_shape(llama.OPTIMISER.init, weights)
    flat = real_jobs.unrolled(32)
    free = jax.tree.map(
        lambda x: jax.ShapeDtypeStruct(x.shape, x.dtype),
        (flat.state, *flat.inputs),
        is_leaf=lambda x: isinstance(x, real_jobs.Given),
    )
    cases = {
        "Llama 3 8B with Adam": (
            partial(llama.train_step, llama.LLAMA3_8B),
            (*state, jax.ShapeDtypeStruct((1, 256, 4097), np.int32)),
        ),
        "32 layers, unrolled": (partial(flat.step, lambda x, *_: x), free),
    }
    for name in filter(wanted, cases):
        (step, args), start = cases[name], time.perf_counter()
        sharding_rules.suggest(step, *args, mesh=mesh, donate_argnums=range(len(args) - 1))
        yield name, {"plugin": {"schedule_seconds": time.perf_counter() - start}}


def uneven(wanted, seconds):
    """Run, on 8 devices: the jobs whose sizes no axis divides, shrunk."""
    jobs = {
        "heat equation": real_jobs.heat(2048),
        "VALID conv net": real_jobs.audio_net(2**14),
        "spectral step": real_jobs.spectral(2048),
    }
    for name in filter(wanted, jobs):
        variants = {}
        for variant in ("plugin", "auto", "expert"):
            jitted, types = prepared(jobs[name], variant, mesh := measure.mesh_for(variant))
            args = jax.tree.map(at_random, types)
            variants[variant] = jitted, args, mesh
        # Auto's heat takes a second a call, and the least of a few runs can be off by twice.
        yield name, measure.compare(variants, seconds, rounds=30)


def at_random(x):
    return jax.device_put(np.random.default_rng(0).random(x.shape, x.dtype), x.sharding)


def scheduler(wanted, seconds):
    """The time and memory that scheduling takes, for the gradient of an unrolled transformer."""
    square = AbstractMesh((4, 4), XY, (AxisType.Explicit,) * 2)
    large = AbstractMesh((16, 8, 8, 4), tuple("abcd"), (AxisType.Explicit,) * 4)
    cases = {
        "32 layers": (real_jobs.unrolled(32), square),
        "320 layers": (real_jobs.unrolled(320), square),
        "32 layers, 4,096 devices on four axes": (
            real_jobs.unrolled(32, (("a", "b", "d"), "c")),
            large,
        ),
    }
    for name in filter(wanted, cases):
        job, mesh = cases[name]
        with sharding_rules.enable(), sharding_rules.mode("resolve", machine="v5p"):
            with jax.sharding.use_abstract_mesh(mesh):
                jitted, args = prepared(job, "plugin", mesh)
                jaxpr = private.discharged(jitted.trace(*args).jaxpr)
                figures = _scheduling(jaxpr, weighs=name == "32 layers")
            if name == "32 layers":
                with jax.set_mesh(devices := measure.mesh_for("plugin", (4, 4))):
                    jitted, args = prepared(job, "plugin", devices)
                    lowered, start = jitted.lower(*args), time.perf_counter()
                    lowered.compile()
                    figures["xla_seconds"] = time.perf_counter() - start
        yield name, {"plugin": figures}


def _scheduling(jaxpr, weighs):
    """Reading, solving and emitting, uncached. It runs twice, as tracing allocations is slow."""
    figures = {}
    for traces in (False, True)[: 1 + weighs]:
        jax.clear_caches()
        sharding.steps_between.cache_clear()
        if traces:
            tracemalloc.start()
        start = time.perf_counter()
        program = pipeline.scheduled(jaxpr)
        _ = program.emitted
        if traces:
            figures["schedule_memory"] = tracemalloc.get_traced_memory()[1]
            tracemalloc.stop()
        else:
            figures.update(
                schedule_seconds=time.perf_counter() - start, ops=len(program.schedule.chosen)
            )
    return figures
