"""Inputs and measurements that the tests share."""

import collections
import concurrent.futures
import functools
import importlib
import os
import pathlib
import socket
import subprocess
import sys
import unittest

import jax
import numpy as np
import pytest
from jax.sharding import AxisType, NamedSharding

from sharding_rules import Link, Machine, mode
from sharding_rules.reports import hlo
from sharding_rules.testing import ConformanceTest

ROOT = pathlib.Path(__file__).parent.parent
XY = ("x", "y")
YX = ("y", "x")

FAST_LINKS = Machine(flops=16e9, memory=2**40, memory_bandwidth=256e9, link=Link(1e9, 1e-7))
"""Arithmetic is dear and a collective starts at once, so small programs stand for large ones."""

DEAR_LINKS = Machine(flops=1e15, memory=2**40, memory_bandwidth=1e15, link=Link(1e6, 0))
"""Only bytes count."""

JOIN = object()
JOINING = """
import os, sys, jax
sys.stdout = os.fdopen(os.dup(1), "w")
os.dup2(2, 1)  # Gloo logs to stdout
jax.distributed.initialize(
    sys.argv[1], int(sys.argv[2]), int(sys.argv[3]), cluster_detection_method="deactivate"
)
"""
"""The start of a script that `in_two_processes` runs, with `JOIN` as its first argument."""


@functools.cache
def needs_flax():
    """A decorator that marks a test `flax`, or skips it with the reason if Flax does not import."""
    try:
        importlib.import_module("flax.nnx")
    except (ImportError, AttributeError, TypeError) as error:
        return unittest.skip(f"Flax does not import with jax {jax.__version__}: {error}")
    return pytest.mark.flax


def floats(*shape, seed=0):
    return np.random.default_rng([seed, *shape]).standard_normal(shape).astype(np.float32)


def ints(high, *shape, low=0):
    return np.random.default_rng([high, *shape]).integers(low, high, shape).astype(np.int32)


def make_mesh(shape=(2, 4), auto=()):
    kinds = tuple(AxisType.Auto if axis in auto else AxisType.Explicit for axis in XY)
    return jax.make_mesh(shape, XY, kinds, devices=jax.devices()[: np.prod(shape)])


def abstract(mesh, shape, *spec, dtype=np.float32):
    return jax.ShapeDtypeStruct(shape, dtype, sharding=NamedSharding(mesh, jax.P(*spec)))


def collectives(fn, *args):
    """The bytes that a device receives in the compiled program, by kind of collective."""
    found = collections.Counter()
    for _, kind, size in hlo.Module(jax.jit(fn).lower(*args).compile().as_text()).collectives():
        found[kind] += round(size)
    return dict(found)


def python(*args, cwd=ROOT, **options):
    command = [sys.executable, *map(str, args)]
    return subprocess.run(command, capture_output=True, text=True, cwd=cwd, timeout=900, **options)


def in_two_processes(*args, devices=4, cwd=ROOT, environments=({}, {})):
    """Runs Python twice at once, on loopback. `JOIN` stands for what each needs to find the other.

    Those are three arguments: the coordinator's address, the number of processes, and its index.
    """
    with socket.create_server(("127.0.0.1", 0)) as probe:
        address = f"127.0.0.1:{probe.getsockname()[1]}"
    shared = {
        "JAX_NUM_CPU_DEVICES": str(devices),
        "JAX_COORDINATOR_BIND_ADDRESS": address,
        "PYTHONPATH": str(ROOT),
    }

    def run(index):
        words = [w for arg in args for w in ((address, 2, index) if arg is JOIN else (arg,))]
        return python(*words, cwd=cwd, env=os.environ | shared | environments[index])

    with concurrent.futures.ThreadPoolExecutor(2) as pool:
        return list(pool.map(run, range(2)))


class MeshTest(ConformanceTest):
    """The plugin is on, the default mesh is set, and programs are scheduled for fast links."""

    def setUp(self):
        super().setUp()
        self.enter_context(mode("resolve", machine=FAST_LINKS))
        self.enter_context(jax.set_mesh(self.mesh))

    def put(self, x, *spec):
        return jax.device_put(x, NamedSharding(self.mesh, jax.P(*spec)))

    def f32(self, shape, *spec):
        return abstract(self.mesh, shape, *spec)
