"""Whole training steps of unmodified models."""

import functools

import jax
import numpy as np
from absl.testing import parameterized

import sharding_rules
from benchmarks import training
from sharding_rules.testing import ConformanceTest
from tests.helpers import FAST_LINKS, XY, MeshTest, collectives, needs_flax

PAIRS = [
    *((model, layout) for model in ("moe", "gnn", "decoder") for layout in training.LAYOUTS[1:]),
    *((model, "spatial") for model in ("ssm", "vit", "unet", "audio", "pde")),
    ("gpt", "tensor"),
    ("convnext", "fsdp"),
]


@functools.cache
def task_of(model):
    from benchmarks.models import MODELS  # they import Flax

    with jax.set_mesh(None):
        return MODELS[model]()


@functools.cache
def on_one_device(model):
    return jax.jit(training.step_of(task_of(model)))(*training.arguments(task_of(model)))


def numbers(tree):
    return [
        np.asarray(x)
        for x in jax.tree.leaves(tree)
        if not jax.dtypes.issubdtype(x.dtype, jax.dtypes.prng_key)
    ]


@needs_flax()
class ModelTest(ConformanceTest):
    @parameterized.named_parameters((f"{model}_{layout}", model, layout) for model, layout in PAIRS)
    def test_a_step_matches_one_device_and_keeps_its_types(self, model, layout):
        expected = on_one_device(model)
        step, args = training.prepare(task_of(model), layout, self.mesh)
        with jax.set_mesh(self.mesh):
            actual = jax.jit(step)(*args)
        for got, want in zip(map(numbers, actual), map(numbers, expected), strict=True):
            # Some gradients are zero but for rounding, so the largest of the tree sets the scale.
            scale = max((np.abs(x).max() for x in want), default=0)
            for a, b in zip(got, want, strict=True):
                np.testing.assert_allclose(a, b, rtol=1e-4, atol=1e-5 * scale)
        self.assertEqual(jax.tree.map(jax.typeof, actual[:2]), jax.tree.map(jax.typeof, args[:2]))

    def test_a_training_loop_stops_recompiling(self):
        step, (*state, batch) = training.prepare(task_of("gnn"), "fsdp", self.mesh)
        jitted, sizes = jax.jit(step), []
        with jax.set_mesh(self.mesh):
            for _ in range(4):
                state = jax.block_until_ready(jitted(*state, batch))[:3]
                sizes.append(jitted._cache_size())
        self.assertEqual(sizes[1], sizes[3])

    @parameterized.parameters("data", "fsdp")
    def test_the_batch_is_never_gathered(self, layout):
        step, args = training.prepare(task_of("resnet"), layout, self.mesh)
        with sharding_rules.mode("resolve", machine=FAST_LINKS):
            report = sharding_rules.explain(step, *args)
        images = [
            move
            for row in report.rows
            for move in row.moves
            if move.shape[:1] == (16,) and len(move.shape) == 4
        ]
        self.assertEmpty([move for move in images if move.before[0] == XY and not move.after[0]])
        self.assertLess(report.total_bytes, 3 * sum(x.nbytes for x in jax.tree.leaves(args[0])))


class LayerTest(MeshTest):
    def test_a_column_then_a_row_parallel_layer_cost_one_reduction(self):
        args = self.f32((64, 32), "x"), self.f32((32, 128), None, "y"), self.f32((128, 32), "y")
        found = collectives(lambda x, up, down: jax.nn.relu(x @ up) @ down, *args)
        self.assertEqual(found, {"all-reduce": 1.5 * 32 * 32 * 4})

    @needs_flax()
    def test_nnx_eval_shape_gives_the_types_of_a_real_run(self):
        from flax import nnx

        def build():
            init = nnx.with_partitioning(nnx.initializers.lecun_normal(), (None, None, "y"))
            return nnx.Conv(8, 16, (3,), padding="VALID", kernel_init=init, rngs=nnx.Rngs(0))

        x = self.put(np.ones((8, 16, 8), np.float32), "x", "y")
        graph, state = nnx.split(nnx.eval_shape(build))
        abstract = jax.eval_shape(lambda state: nnx.merge(graph, state)(x), state)
        self.assertSpec(build()(x), abstract.sharding.spec)
