"""A batch arrives whole and in order under any sharding, or every process raises."""

import jax
import numpy as np
import pytest
from absl.testing import parameterized
from jax import P

from sharding_rules import place_batch
from tests.helpers import JOIN, JOINING, floats, in_two_processes, make_mesh

WORKER = """
import itertools, numpy as np
import sharding_rules, sharding_rules.install
from jax import P
from sharding_rules import place_batch, testing

index = jax.process_index()
usual = sharding_rules.make_mesh((2, 4), ("x", "y"))
shuffled = np.array(jax.devices())[[5, 0, 1, 7, 2, 6, 4, 3]].reshape(2, 4)
meshes = usual, jax.sharding.Mesh(shuffled, usual.axis_names, axis_types=usual.axis_types)
count = 0
for mesh, (shape, dim) in itertools.product(meshes, [((8, 8), 0), ((6, 8), 0), ((4, 16), 1)]):
    whole = np.arange(np.prod(shape)).reshape(shape)
    for spec, given in itertools.product(
        testing.layouts(shape, mesh), (whole, np.split(whole, 2, dim)[index])
    ):
        sharding = jax.NamedSharding(mesh, spec)
        with jax.set_mesh(mesh):
            x = place_batch(given, sharding, size=shape[dim], dim=dim)
        assert x.sharding == sharding and x.dtype == np.int32, (x.sharding, sharding)
        for shard in x.addressable_shards:
            np.testing.assert_array_equal(shard.data, whole[shard.index])
        count += 1
print("placed", count)


def attempt(name, batch, size=8):
    try:
        place_batch(batch, jax.NamedSharding(usual, P()), size=size)
    except ValueError as error:
        print(name, error)


attempt("short:", {"tokens": np.zeros((4 - index, 2))})
attempt("mixed:", np.zeros((4 + 4 * index, 2)))
attempt("both:", np.zeros((3, 2)))
attempt("own as whole:", np.full((8, 2), index))
attempt("scalar:", (np.zeros(4), np.int32(index)))
attempt("tree:", {"x": np.zeros(4), "mask": np.zeros(4) if index else None})
attempt("bad:", [np.zeros(4) if index else 0])
attempt("dtype:", np.zeros(4, ["f4", "i4"][index]))


def loss(w, x):
    return jax.numpy.cumsum(jax.numpy.tanh(x @ w), 0).var()


rng = np.random.default_rng(0)
w, x = rng.random((64, 512), "f4") / 64, rng.random((2048, 64), "f4")
found = sharding_rules.suggest(jax.grad(loss), w, x, mesh=jax.devices())
print("compared", sorted(found.compared))
plan = eval(str(found), {"P": P, **vars(sharding_rules)})
mesh, shardings = plan.on_devices(w, x)
assert (mesh, shardings) == found.on_devices()
rows = place_batch(np.split(x, 2)[index], shardings[1], size=len(x))
gradient = jax.jit(jax.grad(loss))(jax.device_put(w, shardings[0]), rows)
expected = np.asarray(jax.grad(loss)(w, x))
for shard in gradient.addressable_shards:
    np.testing.assert_allclose(shard.data, expected[shard.index], rtol=1e-3)
"""


class BatchTest(parameterized.TestCase):
    def setUp(self):
        super().setUp()
        self.rows = jax.NamedSharding(make_mesh(), P("x"))

    def test_a_tree_with_one_sharding_for_a_subtree(self):
        batch = {"pair": (floats(8, 3), np.arange(8)), "step": 7}
        placed = place_batch(batch, {"pair": self.rows, "step": self.rows}, size=8)
        jax.tree.map(np.testing.assert_array_equal, placed, batch)
        self.assertEqual([x.sharding for x in placed["pair"]], [self.rows] * 2)

    @parameterized.parameters(
        (dict(size=16), r"batch\['x'\] has 8 rows, along dim 0. It needs 16. Pad"),
        (dict(size=8, dim=1), "has 3 rows, along dim 1"),
        (dict(size=0), "size must be an integer from 1 up"),
        (dict(size=8, dim=-1), "dim must be an integer from 0 up"),
        (dict(size=8, dim=2), "No array of the batch has a dim 2"),
    )
    def test_bad_rows(self, options, message):
        with self.assertRaisesRegex(ValueError, message):
            place_batch({"x": floats(8, 3)}, self.rows, **options)

    @parameterized.parameters(
        ({"x": floats(8), "key": jax.random.key(0)}, r"batch\['key'\] must be an array of numbers"),
        ({"x": np.array(["a"] * 8)}, r"batch\['x'\] must be an array of numbers, but is of <U1"),
    )
    def test_a_leaf_that_is_no_array_of_numbers(self, batch, message):
        self.assertRaisesRegex(TypeError, message, place_batch, batch, self.rows, size=8)

    def test_shardings_that_do_not_suit(self):
        with self.assertRaisesRegex(ValueError, r"shape \(7,\), which P\('x'\) does not divide"):
            place_batch(floats(7), self.rows, size=7)
        for shardings in ({"y": self.rows}, {"x": None}):
            with self.assertRaisesRegex(ValueError, "Give one for each leaf"):
                place_batch({"x": floats(8)}, shardings, size=8)

    def test_a_sharding_needs_devices(self):
        abstract = jax.NamedSharding(self.rows.mesh.abstract_mesh, P())
        for sharding in (abstract, P("x")):
            with self.assertRaisesRegex(TypeError, "needs a NamedSharding on real devices"):
                place_batch(floats(8), sharding, size=8)

    @pytest.mark.slow
    def test_in_two_processes(self):
        for run in in_two_processes("-c", JOINING + WORKER, JOIN):
            self.assertEqual(run.returncode, 0, run.stderr[-3000:])
            for line in (
                "placed 108",
                "short: batch['tokens'] has 4 rows in process 0 and 3 in process 1, along dim 0. "
                "Every process needs all 8, or its own 4.",
                "mixed: batch has 4 rows in process 0 and 8 in process 1",
                "both: batch has 3 rows in process 0 and 3 in process 1",
                "own as whole: batch is whole in every process, but its values differ",
                "scalar: batch[1] is whole in every process, but its values differ",
                "tree: The processes' batches have different leaves. This one has batch[",
                "dtype: The processes differ in the shape, dtype or sharding of batch",
                "compared [(2, 4), (4, 2), (8,)]",
            ):
                self.assertIn(line, run.stdout)
            self.assertRegex(run.stdout, "bad: (No array of the batch|Process 0 has a bad batch)")
