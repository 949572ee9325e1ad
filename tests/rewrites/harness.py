"""Gives a rewrite a program, and takes one back."""

import collections

import jax
import jax.numpy as jnp
from jax.sharding import AbstractMesh, AxisType

from sharding_rules import enable, explain, private
from sharding_rules.analyses.view import View
from sharding_rules.frontend import normal_form
from sharding_rules.frontend.options_cache import OptionsCache
from sharding_rules.rewrites import sweep
from sharding_rules.rewrites.rewrite import Obstacle
from sharding_rules.testing import assert_same_values, poisoned_padding
from tests.fuzz import schedules
from tests.helpers import XY, MeshTest, abstract

MESH = AbstractMesh((2, 4), XY, (AxisType.Explicit,) * 2)


def like(shape, *spec, dtype=jnp.float32):
    return abstract(MESH, shape, *spec, dtype=dtype)


def view_of(fn, *args, mesh=MESH):
    """The view of a function in normal form. It needs no device, and compiles nothing."""
    options = OptionsCache(mesh)
    with enable(), jax.sharding.use_abstract_mesh(mesh):
        jaxpr = private.pruned(jax.make_jaxpr(fn)(*args))
        return View(normal_form.normalised(jaxpr, options), options)


def body_of(view):
    """The view of the body of a program's last loop."""
    loop = next(eqn for eqn in reversed(view.body.eqns) if view.bodies(eqn))
    body = view.inner(loop, loop.params.get("jaxpr") or loop.params["body_jaxpr"])
    body.outer = view  # which keeps that alive
    return body


def primitives(jaxpr):
    return collections.Counter(eqn.primitive.name for eqn in private.equations(jaxpr))


def rewritten(rewrite, fn, *args):
    """The primitives of a function after a rewrite at all its sites; None if it has no site."""
    with enable():
        jaxpr, notes = sweep.apply(rewrite, view_of(fn, *args))
    return primitives(jaxpr) if notes else None


def obstacles(rewrite, fn, *args):
    with enable():
        found = sweep.find(rewrite, view_of(fn, *args))
        return [each.match.reason for each in found if isinstance(each.match, Obstacle)]


class RewriteTest(MeshTest):
    def setUp(self):
        super().setUp()
        self.context_mesh = self.mesh

    def assertSameWhenTaken(self, rewrite, fn, args, specs):
        """Forces every rewrite, requires that this one is among them, and compares the values.

        Returns the report.
        """
        with jax.set_mesh(None):
            expected = jax.jit(fn)(*args)
        placed = list(map(jax.device_put, args, specs))
        jitted = jax.jit(lambda *xs: fn(*xs))
        with (
            jax.set_mesh(self.context_mesh),
            schedules.taking_rewrites(lambda: True),
            poisoned_padding(),
        ):
            report = explain(jitted, *placed)
            assert_same_values(jitted(*placed), expected)
        self.assertIn(rewrite.name, [each.name for each in report.rewrites if not each.obstacle])
        return report
