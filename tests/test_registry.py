"""The table of entries, and the checks on what goes into it."""

import re

import jax
import jax.numpy as jnp
from absl.testing import absltest, parameterized
from jax import lax
from jax.extend.core import Primitive

import sharding_rules
from sharding_rules import Factor, Kind, Rule, RuleError, lookup, parallel_dims, register, registry
from sharding_rules.reports.examples import examples
from tests.helpers import MeshTest, floats

DIM = Factor()
MATRIX = jax.ShapeDtypeStruct((4, 8), "float32")


class LookupTest(absltest.TestCase):
    def test_an_entry_has_a_rule_or_a_reason(self):
        entry = lookup(lax.sort_p)
        self.assertEqual((entry.name, entry.origin, entry.reason), ("sort", "built-in", None))
        self.assertEqual(str(entry.rule(MATRIX, dimension=1)), "a b -> a b; whole b")
        self.assertIsNone(lookup(lax.scan_p).rule)
        self.assertStartsWith(lookup(lax.scan_p).reason, "It calls a program")

    def test_a_namesake_has_no_entry(self):
        self.assertIsNone(lookup(Primitive("sort")))
        self.assertRaisesRegex(TypeError, "lookup takes a JAX primitive", lookup, "sort")

    def test_a_users_entry_is_in_force_until_it_is_undone(self):
        before = lookup(lax.sort_p)
        with register(lax.sort_p, "m n -> m n", whole="m n"):
            self.assertEqual(repr(lookup(lax.sort_p)), "<sort, user: m n -> m n>")
        self.assertIs(lookup(lax.sort_p), before)

    def test_one_built_in_entry_cannot_replace_another(self):
        before = registry.entries()
        with self.assertRaisesRegex(RuleError, "already a built-in entry for sort"):
            register(registry.built_in("unheard_of sort"), registry.NoRule("It is new."))
        self.assertEqual(registry.entries(), before)

    def test_every_rule_has_an_example(self):
        shown, entries = examples(), registry.entries()
        lacking = [e.name for e in entries if e.rule and registry.definition(e.rule) not in shown]
        # These need a newer JAX, a GPU, a shard_map, or a rule of their caller's.
        pattern = "dot_general_ext|dot_product_attention_.*|custom_partitioning|mark_varying|pvary"
        self.assertEmpty([name for name in lacking if not re.fullmatch(pattern, name)])


class FieldTest(parameterized.TestCase):
    @parameterized.named_parameters(
        ("kind_as_text", lambda: Factor("whole"), "kind must be one of Kind.PARALLEL"),
        ("size", lambda: Factor(size=-2), "size must be"),
        ("kernel", lambda: Factor(kernel="halo"), "kernel must be"),
        ("no_kernel", lambda: Rule(*[[[Factor(Kind.KERNEL)]]] * 2), "needs a `local` program"),
        ("flat_dims", lambda: Rule([DIM], [DIM]), "`operands` must be a list of each array's dims"),
        ("dim_as_text", lambda: Rule([[DIM]], [["n"]]), "`results` must be"),
        ("combine", lambda: Rule([[DIM]], [[DIM]], combine="maximum"), "`combine` must be one of"),
        ("local", lambda: Rule([[DIM]], [[DIM]], local=3), "`local` must be"),
        ("leader", lambda: Rule([[DIM]], [[DIM]], leader=1), "`leader` must be None or the index"),
        (
            "successors",
            lambda: Rule([[DIM]], [[DIM]], successors={DIM: Factor()}),
            "`successors` must be",
        ),
        ("native", lambda: Rule([[DIM]], [[DIM]], native="no"), "`native` must be"),
        ("linear", lambda: Rule([[DIM]], [[DIM]], linear=[0]), "`linear` must be"),
        ("whole_out_of_range", lambda: parallel_dims(MATRIX, whole={2}), "of rank 2"),
        ("whole_as_a_number", lambda: parallel_dims(MATRIX, whole=1), "a set of dims"),
        ("whole_in_notation", lambda: register(lax.sort_p, "n -> n", whole=1), "must name factors"),
    )
    def test_a_bad_field(self, make, message):
        self.assertRaisesRegex(RuleError, message, make)

    def test_a_negative_dim_counts_from_the_end(self):
        self.assertIs(parallel_dims(MATRIX, whole={-1})[1].kind, Kind.WHOLE)


class UseTest(MeshTest):
    @parameterized.named_parameters(
        ("shape", lambda shards, x: x[:1], r"f32\[1\]"),
        ("dtype", lambda shards, x: x > 0, r"bool\[4\]"),
        ("count", lambda shards, x: [x, x], r"f32\[4\], f32\[4\]"),
        ("nothing", lambda shards, x: None, "nothing"),
    )
    def test_a_local_program_that_gives_other_blocks(self, local, given):
        with register(lax.cumsum_p, Rule([[DIM]], [[DIM]], local)):
            with self.assertRaisesRegex(
                RuleError, rf"must compute f32\[4\], but it computed {given}"
            ):
                jnp.cumsum(self.put(floats(16), "y"))

    def test_a_shardable_function_with_sizes_of_its_own(self):
        fn = sharding_rules.shardable("n -> n")(lambda x: jnp.zeros(16) + x[0])
        with self.assertRaisesRegex(RuleError, "take its sizes from its arguments"):
            fn(self.put(floats(16), "y"))

    @parameterized.named_parameters(
        ("reshape", lax.reshape_p, dict(new_sizes=(3, 5)), "numbers of elements differ"),
        ("negative", lax.reshape_p, dict(new_sizes=(-4, -8)), "must all be positive|negative"),
        ("slice", lax.slice_p, dict(start_indices=(0, 0), limit_indices=(4, 9)), "limit_indices"),
    )
    def test_infer_with_impossible_sizes(self, primitive, params, message):
        with self.assertRaisesRegex((TypeError, ValueError), message):
            sharding_rules.infer(primitive, self.f32((4, 8), "x", "y"), **params)
