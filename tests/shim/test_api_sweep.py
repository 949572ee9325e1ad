"""Every public array function that traces on one device also traces sharded.

This finds the refusals that JAX raises above the primitives. Values are left to the
conformance suite and the random programs.
"""

import inspect
import warnings

import jax
import jax.numpy as jnp
import jax.scipy as jsp
import numpy as np
import pytest
from absl.testing import parameterized
from jax import P

from sharding_rules.testing import ConformanceTest
from tests.helpers import XY, abstract

# With the least number of its functions that the sweep must find a way to call.
MODULES = {
    jnp: 250,
    jnp.linalg: 25,
    jnp.fft: 14,
    jax.nn: 28,
    jax.lax: 85,
    jax.lax.linalg: 12,
    jax.random: 20,
    jax.ops: 4,
    jsp.fft: 4,
    jsp.linalg: 20,
    jsp.signal: 8,
    jsp.special: 45,
    jsp.integrate: 1,
    jsp.stats: 3,
    jsp.stats.norm: 8,
    jsp.stats.multivariate_normal: 2,
}

LAYOUTS = {1: [P(XY), P("y")], 2: [P("x", "y"), P("y")], 3: [P(None, "y", "x"), P("x")]}

F, I = np.float32, np.int32  # noqa: E741
SIGNATURES = (
    [((8, 8), F)],
    [((8,), F)],
    [((8, 8), I)],
    [((8, 8), F)] * 2,
    [((8,), F)] * 2,
    [((8, 8), I)] * 2,
    [((8, 8), F), ((8,), F)],
    [((8, 8), F), ((8,), I)],
    [((8, 8), F)] * 3,
    [((8,), F)] * 3,
    [((8, 8), F), ((8,), I), ((8,), F)],
    [((8, 8, 8), F)] * 3,
)

# What the manual's limits list, or functions that take no arrays to compute on.
LEFT_OUT = {"with_sharding_constraint", "load", "save", "savez", "set_printoptions", "printoptions"}


def traces(fn, args):
    try:
        jax.make_jaxpr(fn)(*args)
    except Exception as error:
        return f"{type(error).__name__}: {' '.join(str(error).split())[:120]}"
    return True


def calls(module, fn):
    """Ways to call `fn` on arrays alone."""
    try:
        names = inspect.signature(fn).parameters
    except (TypeError, ValueError):
        names = {}
    options = [{}] + [
        {name: value}
        for name, value in (("axis", 0), ("size", 8), ("num_segments", 8))
        if name in names
    ]
    lead = (lambda: [jax.random.key(0)]) if module is jax.random else list
    return [lambda *xs, extra=extra: fn(*lead(), *xs, **extra) for extra in options]


@pytest.mark.slow
class SweepTest(ConformanceTest):
    @parameterized.named_parameters((module.__name__, module) for module in MODULES)
    def test_nothing_is_refused(self, module):
        self.enter_context(warnings.catch_warnings(action="ignore"))
        refused, tried = [], set()
        for name, fn in vars(module).items():
            if name.startswith("_") or name in LEFT_OUT or inspect.isclass(fn) or not callable(fn):
                continue
            for call in calls(module, fn):
                valid = (
                    s
                    for s in SIGNATURES
                    if traces(call, [jax.ShapeDtypeStruct(*a) for a in s]) is True
                )
                for signature in list(valid)[:3]:
                    args = [
                        abstract(self.mesh, shape, *LAYOUTS[len(shape)][index % 2], dtype=dtype)
                        for index, (shape, dtype) in enumerate(signature)
                    ]
                    tried.add(name)
                    with jax.set_mesh(self.mesh):
                        if (outcome := traces(call, args)) is not True:
                            refused.append(f"{name}{[a.shape for a in args]}: {outcome}")
        self.assertGreaterEqual(len(tried), MODULES[module])
        self.assertFalse(refused, "\n".join(refused))
