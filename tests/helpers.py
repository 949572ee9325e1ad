"""Inputs and measurements that the tests share."""

import collections
import functools
import importlib
import pathlib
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


def python(*args, **options):
    command = [sys.executable, *map(str, args)]
    return subprocess.run(command, capture_output=True, text=True, cwd=ROOT, timeout=900, **options)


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
