"""A suggestion prints as a plan, which gives the same shardings on real devices."""

import dataclasses

import jax
import jax.numpy as jnp
import numpy as np
import optax
from absl.testing import parameterized
from hypothesis import given, settings
from hypothesis import strategies as st
from jax import P

import sharding_rules
from sharding_rules import ShardingPlan, suggest
from sharding_rules.reports.suggestion import Leaf
from tests.reports.test_suggest import LINE, forward, like, pairs

PLAN = ShardingPlan(mesh={"x": 2, "y": 4}, arguments=("w",), specs={"up": P("y")})


def pasted(found):
    return eval(str(found), {"P": P, "ShardingPlan": ShardingPlan})


def with_adam(params, moments, x):
    gradient = jax.grad(lambda w: (forward(w["layers"], x) ** 2).mean())(params)
    updates, moments = optax.adam(0.1).update(gradient, moments)
    return optax.apply_updates(params, updates), moments


class PlanTest(parameterized.TestCase):
    @classmethod
    def setUpClass(cls):
        super().setUpClass()
        params = {"layers": pairs(8192, 3)}
        cls.args = params, jax.eval_shape(optax.adam(0.1).init, params), like(4, 8192)
        cls.found = suggest(with_adam, *cls.args, mesh=LINE, donate_argnums=(0, 1))

    def test_it_folds_layers_and_the_optimisers_state_and_has_no_scalar(self):
        self.assertCountEqual(self.found.plan.specs, ["layers.*.up", "layers.*.down", "x"])
        self.assertRegex(
            str(self.found),
            r"'layers.\*.up': +P\(None, 'x'\), +# bfloat16\[8192,32768\] x9, in params and moments",
        )

    def test_what_it_prints_gives_its_shardings_on_real_devices(self):
        self.assertEqual(pasted(self.found), self.found.plan)
        self.assertEqual(pasted(self.found.plan), self.found.plan)
        mesh, shardings = pasted(self.found).on_devices(*self.args)
        self.assertEqual(mesh, jax.make_mesh((8,), ("x",)))
        self.assertEqual((mesh, shardings), self.found.on_devices())
        self.assertEqual((mesh, shardings), self.found.on_devices(*self.args))
        self.assertEqual(jax.tree.map(lambda each: each.spec, shardings), self.found.specs)

    @given(
        st.dictionaries(
            st.lists(st.sampled_from(["a", "b1", "b2", "0", "1", "2"]), max_size=3).map(tuple),
            st.sampled_from([P("x", None), P(None, "x"), P(None, None)]),
            min_size=1,
        )
    )
    @settings(max_examples=200, deadline=None, database=None, derandomize=True)
    def test_folding_never_changes_a_leafs_spec(self, specs):
        tree = {".".join(("w", *path)): spec for path, spec in specs.items()}
        leaves = [Leaf(f"w.{name}", (8, 8), np.dtype("f4"), s, False) for name, s in tree.items()]
        found = dataclasses.replace(self.found, leaves=leaves, arguments=["w"])
        _, (shardings,) = found.plan.on_devices(dict.fromkeys(tree, like(8, 8)))
        self.assertEqual({name: each.spec for name, each in shardings.items()}, tree)

    def test_a_users_key_stays_text(self):
        found = suggest(lambda w: jax.tree.map(jnp.sin, w), {"a'\n#(": like(4096)}, mesh=LINE)
        _, (shardings,) = pasted(found).on_devices({"a'\n#(": like(4096)})
        self.assertEqual(shardings["a'\n#("].spec, P("x"))

    def test_a_leaf_in_host_memory_stays_there(self):
        host = jax.NamedSharding(jax.make_mesh((8,), ("x",)), P(), memory_kind="pinned_host")
        _, (shardings,) = PLAN.on_devices({"up": like(8).update(sharding=host), "act": jnp.sin})
        self.assertEqual((shardings["up"].memory_kind, shardings["act"]), ("pinned_host", None))

    def test_a_pattern_that_matches_nothing_is_named(self):
        with self.assertWarnsRegex(UserWarning, "'dwon' matches no leaf"):
            dataclasses.replace(PLAN, specs={"up": P(), "dwon": P()}).on_devices({"up": like(8)})

    @parameterized.parameters(
        (({"down": like(8)},), ValueError, "No pattern of the plan matches w.down"),
        (({"setup": like(8)},), ValueError, "No pattern of the plan matches w.setup"),
        (({"up": like(6)},), ValueError, r"w.up has the shape \(6,\), which the plan's P\('y'\)"),
        ((), TypeError, r"for the arguments \(w\), but on_devices got 0"),
    )
    def test_other_arguments(self, args, error, message):
        self.assertRaisesRegex(error, message, PLAN.on_devices, *args)

    def test_other_devices(self):
        with self.assertRaisesRegex(ValueError, "needs 8 devices, but there are 4"):
            PLAN.on_devices({}, devices=jax.devices()[:4])

    @parameterized.parameters(
        (dict(specs={"up": P("z")}), ValueError, "has the axis 'z'"),
        (dict(specs={"up": "x"}), TypeError, "must be a jax.P"),
        (dict(mesh=8), TypeError, "dict of sizes"),
    )
    def test_a_bad_field(self, fields, error, message):
        self.assertRaisesRegex(error, message, dataclasses.replace, PLAN, **fields)

    def test_a_limit_is_named_for_the_job(self):
        with sharding_rules.enable():
            found = suggest(jnp.sin, like(4096), mesh=LINE, memory_limit=2**20)
        self.assertIn('under mode("resolve", memory_limit=1048576)', str(found))
