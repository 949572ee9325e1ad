"""Checks one batch of programs, and says what it is about to try in case XLA aborts."""

import collections
import contextlib
import faulthandler
import os
import sys
import traceback
import warnings
from functools import partial

import jax
import numpy as np
from hypothesis import HealthCheck, Phase, given, seed, settings

import sharding_rules
from benchmarks import topologies
from sharding_rules.testing import assert_same_values, poisoned_padding
from tests.fuzz import contexts, graphs, reals, rewrite_ops, schedules
from tests.fuzz.causes import (
    compiles_on_auto_axes_alone,
    fails_in_stock_too,
    is_refused_on_auto_axes_too,
    on_auto_axes_alone,
    other_cause,
)
from tests.fuzz.programs import compile_on, place, programs, struct, under
from tests.helpers import FAST_LINKS

LONGEST = 300
"""The seconds after which a program counts as a hang."""

AXIS_IS_TAKEN = "to be a subset of mesh.axis_names", "vmapped away explicit mesh axis"
"""How JAX refuses a `shard_map` over an axis that a `vmap` round it has."""


def specs(tree):
    """Beside an Auto axis, JAX takes jit's result types from XLA, which shards nothing empty."""
    types = [
        x if isinstance(x, jax.core.ShapedArray) else jax.typeof(x) for x in jax.tree.leaves(tree)
    ]
    types = [t for t in types if t.dtype != jax.dtypes.float0]  # these live on the host
    return [t.sharding.spec if t.size or not t.sharding.mesh.auto_axes else None for t in types]


def traced_specs(jitted, args):
    """The types behind `eval_shape`, whose own results show none if some axes are Auto."""
    return specs(jitted.trace(*args).jaxpr.out_avals)


def check(program):
    with under(program.flags):
        return (check_lowering if program.is_huge else check_values)(program)


def check_in_contexts(program):
    """As `check`, but the contexts themselves may be mistaken, or beyond JAX."""
    try:
        return check(program)
    except (AssertionError, TypeError, ValueError) as error:
        if any(words in str(error) for words in AXIS_IS_TAKEN):
            return "skip: its shard_map wants an axis that its vmap has"
        if is_refused_on_auto_axes_too(program, error):
            return "skip: stock JAX raises the same error on Auto axes"
        raise


def check_lowering(program):
    """A program that is too large to run lowers sharded if it does on one device."""
    jitted = jax.jit(program.fn)
    try:
        jitted.lower(*map(struct, program.args))
    except Exception:
        return "skip: fails on one device"
    print("sharded", flush=True)
    with jax.set_mesh(program.mesh):
        pairs = zip(program.args, program.specs, strict=True)
        jitted.lower(*(struct(x).update(sharding=spec) for x, spec in pairs))
    return "lowered, with a huge dim"


def check_on_h100s(program):
    """A program compiles for several GPUs if it does for one. Nothing is run."""
    devices = np.reshape(topologies.h100s(program.mesh.size), program.mesh.axis_sizes)
    mesh = jax.sharding.Mesh(devices, program.mesh.axis_names, axis_types=program.mesh.axis_types)
    jitted, one = jax.jit(program.fn), jax.sharding.SingleDeviceSharding(devices.flat[0])
    if program.is_huge:
        return "skip: too large for a GPU"
    with under(program.flags):
        try:
            jitted.lower(*(struct(x).update(sharding=one) for x in program.args)).compile()
        except Exception:
            return "skip: fails on one device"
        print("sharded", flush=True)
        try:
            compile_on(mesh, program, program.specs)
        except jax.errors.JaxRuntimeError as error:
            if "Can't lower one or more integer convolutions" in str(error):
                return "apart: cuDNN has no such conv of integers"
            if mesh.auto_axes and not compiles_on_auto_axes_alone(program, mesh):
                return "apart: XLA cannot compile it on the Auto axis, also in stock"
            raise
    return "compiled for H100s"


def check_values(program):
    """One device's values; stock's type if it has one; eager, jit and eval_shape agree."""
    fn, jitted = program.fn, jax.jit(program.fn)
    try:
        with sharding_rules.mode("off"):
            expected = jax.block_until_ready(jitted(*program.args))
    except Exception:
        return "skip: fails on one device"
    args = place(program.args, program.specs, program.mesh)
    print("sharded", flush=True)
    with jax.set_mesh(program.mesh):
        try:
            with sharding_rules.mode("off"):
                stock = traced_specs(jitted, args)
        except Exception:
            stock = None
        typed = traced_specs(jitted, args)
    # A tangent takes its primal's sharding even where stock would let it differ.
    compared = slice(1 if "jvp" in program.text else None)
    assert not stock or stock[compared] == typed[compared], f"{typed}, but stock gives {stock}"
    for name, run in [("jit", jitted), ("eager", fn)][: 1 + program.eager]:
        actual = None
        try:
            with jax.set_mesh(program.mesh):
                actual = run(*args)
            assert_same_values(actual, expected, name)
        except (AssertionError, ValueError, jax.errors.JaxRuntimeError) as error:
            with jax.set_mesh(program.mesh):
                if actual is None and fails_in_stock_too(partial(run, *args), error):
                    return "apart: the same error is raised without the plugin"
            if isinstance(error, ValueError):
                raise
            if cause := other_cause(program, actual, expected):
                return cause
            raise
        is_xlas = program.mesh.auto_axes and "replicas(" in program.text
        if is_xlas and specs(actual) != typed and jax.__version_info__ < (0, 12):
            return "right, but beside an Auto axis jax 0.10 lets XLA shard a shard_map's result"
        assert specs(actual) == typed, f"{name} gives {specs(actual)} but eval_shape {typed}"
    return "right, and stock accepts it" if stock else "right, and stock refuses it"


def control(program):
    """Runs without the plugin what may have made a program abort."""
    with under(program.flags), sharding_rules.mode("off"):
        for _ in range(0 if program.is_huge else 200):  # a corrupted heap takes a while to show
            jax.block_until_ready(jax.jit(program.fn)(*program.args))
        if program.mesh.auto_axes:
            jax.block_until_ready(on_auto_axes_alone(program))


def attempt(program, number, check):
    """Two programs in three get a random schedule, and the rest the solver's for fast links.

    All run with their padding poisoned.
    """
    print(f"try {program.text}", flush=True)
    faulthandler.dump_traceback_later(LONGEST, exit=True)
    try:
        with (
            poisoned_padding(),
            sharding_rules.mode("resolve", machine=FAST_LINKS),
            schedules.at_random(number) if number % 3 else contextlib.nullcontext(),
        ):
            print(check(program), flush=True)
    except Exception as error:
        traceback.print_exc()
        print(f"fail {type(error).__name__}: {' '.join(str(error).split())[:300]}", flush=True)


def try_graphs(draw, batch, first, last, check):
    for number in range(1000 * batch + first, 1000 * batch + last):
        attempt(draw(number), number, check)


def with_rewrites(number):
    return contexts.program(number, rewrite_ops.op, may_be_bare=True)


def try_chains(batch, first, last, check):
    seen, kinds = set(), collections.Counter()

    @seed(batch)
    @settings(
        max_examples=10**6,
        database=None,
        deadline=None,
        phases=[Phase.generate],
        suppress_health_check=list(HealthCheck),
    )
    @given(programs())
    def each(program):
        # Hypothesis likes to vary one detail of an example. New ops find more.
        kinds[kind := program.text.partition(" on ")[0]] += 1
        if program.text in seen or kinds[kind] > 2:
            return
        seen.add(program.text)
        if len(seen) > last:
            os._exit(0)  # Hypothesis would take SystemExit for a failure, and replay it
        if len(seen) > first:
            attempt(program, 1000 * batch + len(seen), check)

    each()


if __name__ == "__main__":
    jax.config.update("jax_num_cpu_devices", 8)
    sharding_rules.enable()
    np.seterr(all="ignore")
    warnings.simplefilter("error", sharding_rules.ScheduleWarning)
    run, check_run = {
        "chains": (try_chains, check),
        "graphs": (partial(try_graphs, graphs.graph), check),
        "contexts": (partial(try_graphs, contexts.program), check_in_contexts),
        "rewrites": (partial(try_graphs, with_rewrites), check_in_contexts),
        "reals": (partial(try_graphs, reals.graph), reals.check),
    }[sys.argv[1]]
    checks = {"values": check_run, "h100": check_on_h100s, "control": control}
    run(*map(int, sys.argv[2:5]), checks[sys.argv[5]])
