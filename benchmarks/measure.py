"""Compiles one program several ways, and times the versions side by side."""

import contextlib
import time

import jax
import numpy as np
from jax.sharding import AxisType, Mesh

import sharding_rules
from sharding_rules.reports import hlo

VARIANTS = (
    "plugin",
    "stock",
    "auto",
    "by hand",
    "expert",
    "gathered",
    "compiled",
    "bound",
    "tokens",
)
TURN_SECONDS = 0.05
ROUNDS = 3


def mesh_for(variant, shape=(2, 4), devices=None):
    kind = AxisType.Auto if variant in ("auto", "expert") else AxisType.Explicit
    devices = (devices or jax.devices())[: shape[0] * shape[1]]
    return Mesh(np.reshape(devices, shape), ("x", "y"), axis_types=(kind, kind))


def compile_variant(variant, jitted, args, mesh):
    """The compiled program and its figures; no program if this variant refuses it."""
    with (
        sharding_rules.enable() if variant == "plugin" else contextlib.nullcontext(),
        jax.set_mesh(mesh),
    ):
        start = time.perf_counter()
        try:
            program = jitted.lower(*args).compile()
        except Exception as error:
            if variant in ("plugin", "by hand", "expert"):
                raise
            return None, {"refused": type(error).__name__}
    figures = {
        "compile_seconds": time.perf_counter() - start,
        "bytes": hlo.bytes_received(program.as_text()),
        "scratch": program.memory_analysis().temp_size_in_bytes,
    }
    if costs := program.cost_analysis():  # a compiler without its devices gives none
        figures["flops"] = costs.get("flops", 0)
    return program, figures


def race(calls, seconds, rounds=ROUNDS):
    """The least time of each call. They take turns, so that noise falls on all alike.

    A short call runs many times in its turn, since the first pays for freeing the memory of
    the one before.
    """
    times = {name: [] for name in calls}
    for call in calls.values():
        jax.block_until_ready(call())
    end = time.perf_counter() + seconds
    while rounds > 0 or time.perf_counter() < end:
        for name, call in calls.items():
            turn = time.perf_counter()
            while (start := time.perf_counter()) < turn + TURN_SECONDS:
                jax.block_until_ready(call())
                times[name].append(time.perf_counter() - start)
        calls, rounds = dict(reversed(calls.items())), rounds - 1
    return {name: min(found) for name, found in times.items()}


def compare(programs, seconds, rounds=ROUNDS):
    """The figures of each variant, from `{variant: (jitted function, placed arguments, mesh)}`."""
    figures, calls = {}, {}
    for variant, (jitted, args, mesh) in programs.items():
        program, figures[variant] = compile_variant(variant, jitted, args, mesh)
        if program:
            calls[variant] = lambda program=program, args=args: program(*args)
    for variant, least in race(calls, seconds, rounds).items():
        figures[variant]["seconds"] = least
    return figures
