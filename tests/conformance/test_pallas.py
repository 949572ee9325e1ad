"""Pallas kernels with no annotation, and functions with custom partitioning."""

import importlib
import re
import unittest
from functools import partial

import jax
import jax.numpy as jnp
import numpy as np
import pytest
from absl.testing import parameterized
from jax import P, lax
from jax.experimental import pallas as pl
from jax.experimental.custom_partitioning import custom_partitioning
from jax.experimental.pallas import tpu as pltpu
from jax.experimental.pallas.ops.tpu import splash_attention as splash
from jax.sharding import AbstractDevice, AbstractMesh, AxisType, NamedSharding

import sharding_rules
from sharding_rules.testing import ConformanceTest, check_rule, layouts
from tests.helpers import XY, abstract, collectives, floats, ints, make_mesh

X = floats(64, 16)
ROWS = pl.BlockSpec((4, 16), lambda i: (i, 0))
SCRATCH = [pltpu.VMEM((4, 16), np.float32)]


def call(kernel, grid=(16,), specs=(ROWS, ROWS), **options):
    """`specs` has those of the operands, and then that of a result like the first operand."""

    def fn(*args):
        like = jax.ShapeDtypeStruct(args[0].shape, args[0].dtype)
        return pl.pallas_call(
            kernel, like, grid=grid, in_specs=specs[:-1], out_specs=specs[-1],
            **{"interpret": True, **options},
        )(*args)  # fmt: skip

    return fn


def sine(x, out):
    out[...] = jnp.sin(x[...])


def scaled(x, gain, out):
    out[...] = x[...] * gain[...]


def placed(x, out):
    out[...] = x[...] + (pl.program_id(0) / pl.num_programs(0))


def running(x, out, total):
    total[...] = jnp.where(pl.program_id(0) == 0, 0, total[...]) + x[...]
    out[...] = total[...]


def accumulating(start, x, out, total):
    pl.when(start(pl.program_id(0), pl.program_id(1)))(lambda: total.set(jnp.zeros_like(total)))
    total[...] += x[...]
    out[...] = total[...]


def accumulated(start):
    rows = pl.BlockSpec((4, 16), lambda i, k: (i, 0))
    return call(partial(accumulating, start), (16, 3), (rows, rows), scratch_shapes=SCRATCH)


def half_reset(x, out, total):
    pl.when(pl.program_id(0) == 0)(lambda: total.set(jnp.zeros_like(total)))
    total[:2] = x[:2]
    total[2:] += x[2:]
    out[...] = total[...]


def counting(x, count, out):
    count[...] += 1
    out[...] = x[...] + count[...]


def prefetched(x, order):
    """Each block of rows is scaled by a row of the table that `order` picks for it."""
    specs = [
        pl.BlockSpec((4, 16), lambda i, o: (i, 0)),
        pl.BlockSpec((1, 16), lambda i, o: (o[i], 0)),
    ]
    grid = pltpu.PrefetchScalarGridSpec(1, (16,), specs, specs[0])

    def kernel(order, x, gain, out):
        out[...] = x[...] * gain[...] + order[pl.program_id(0)]

    like = jax.ShapeDtypeStruct(x.shape, x.dtype)
    return pl.pallas_call(kernel, like, grid_spec=grid, interpret=True)(order, x, floats(5, 16))


def with_sums(x):
    def kernel(x, out, sums):
        out[...], sums[...] = -x[...], x[...].sum(keepdims=True)

    likes = [jax.ShapeDtypeStruct(shape, x.dtype) for shape in (x.shape, (len(x), 1))]
    specs = [pl.BlockSpec((None, n), lambda i: (i, 0)) for n in (16, 1)]
    return pl.pallas_call(
        kernel, likes, grid=(64,), in_specs=specs[:1], out_specs=specs, interpret=True
    )(x)


FIRST = pl.BlockSpec((1, 16), lambda i: (0, 0))
PARALLEL = (
    ("rows", call(sine), []),
    ("a_shared_operand", call(scaled, specs=(ROWS, FIRST, ROWS)), [floats(1, 16)]),
    ("its_position", call(placed), []),
    ("its_position_and_an_alias", call(placed, input_output_aliases={0: 0}), []),
    ("squeezed_with_two_results", with_sums, []),
    ("scratch_that_each_row_resets", accumulated(lambda i, k: k == 0), []),
    ("prefetched_scalars", prefetched, [ints(5, 16)]),
    (
        "steps_share_a_block",
        call(scaled, specs=(ROWS, pl.BlockSpec((1, 16), lambda i: (i // 2, 0)), ROWS)),
        [floats(8, 16)],
    ),
)
SERIAL = (
    ("running_total", call(running, scratch_shapes=SCRATCH), []),
    ("scratch_that_is_reset_once", accumulated(lambda i, k: i + k == 0), []),
    ("scratch_that_is_half_reset", call(half_reset, scratch_shapes=SCRATCH), []),
    ("a_written_input", call(counting, specs=(ROWS, FIRST, ROWS)), [floats(1, 16)]),
    ("another_block", call(sine, specs=(pl.BlockSpec((4, 16), lambda i: (15 - i, 0)), ROWS)), []),
    (
        "a_last_block_that_overhangs",
        call(sine, (13,), [pl.BlockSpec((5, 16), lambda i: (i, 0))] * 2),
        [],
    ),
    (
        "by_element",
        call(sine, specs=(pl.BlockSpec((pl.Element(4), pl.Element(16)), lambda i: (i, 0)), ROWS)),
        [],
    ),
    (
        "an_alias_of_other_blocks",
        call(
            sine, specs=(pl.BlockSpec((4, 16), lambda i: (0, 0)), ROWS), input_output_aliases={0: 0}
        ),
        [],
    ),
    ("rows_it_leaves_out", call(sine, (8,), input_output_aliases={0: 0}), []),
    ("no_grid", lambda x: pl.pallas_call(sine, jax.typeof(x), interpret=True)(x), []),
)


class PallasTest(ConformanceTest):
    def moved(self, fn, *args):
        with jax.set_mesh(self.mesh):
            return collectives(fn, *args)

    @parameterized.named_parameters(*PARALLEL)
    def test_a_parallel_grid_moves_nothing(self, fn, more):
        self.assertConforms(
            fn, [X, *more], [P(XY)] + [P()] * len(more), P(XY), transforms=["eager", "vmap"]
        )
        self.assertEqual(self.moved(fn, abstract(self.mesh, X.shape, XY), *more), {})

    @parameterized.named_parameters(*SERIAL)
    def test_any_other_is_gathered(self, fn, more):
        self.assertConforms(fn, [X, *more], [P(XY)] + [P()] * len(more), P(XY), transforms=[])
        self.assertIn("all-gather", self.moved(fn, abstract(self.mesh, X.shape, XY), *more))

    def test_scratch_that_is_filled_by_index_as_in_flash_attention(self):
        def kernel(x, out, scratch):
            scratch[0] = x[...]
            out[...] = 2 * scratch[0]

        fn = pl.pallas_call(
            kernel, jax.ShapeDtypeStruct(X.shape, X.dtype), grid=(16,), in_specs=[ROWS],
            out_specs=ROWS, scratch_shapes=[pltpu.VMEM((1, 4, 16), X.dtype)], interpret=True,
        )  # fmt: skip
        self.assertConforms(fn, [X], [P(XY)], transforms=[])
        x = jax.device_put(X, jax.NamedSharding(self.mesh, P(XY)))
        self.assertEqual(sharding_rules.explain(fn, x).total_bytes, 0)

    def test_scratch_that_outlives_an_axis_which_is_declared_parallel(self):
        def kernel(x, out, first):
            pl.when(pl.program_id(0) == 0)(lambda: first.set(x[...]))
            out[...] = x[...] * first[...]

        fn = pl.pallas_call(
            kernel, jax.ShapeDtypeStruct(X.shape, X.dtype), grid=(16,), in_specs=[ROWS],
            out_specs=ROWS, scratch_shapes=[pltpu.VMEM((4, 16), X.dtype)], interpret=True,
            compiler_params=pltpu.CompilerParams(dimension_semantics=["parallel"]),
        )  # fmt: skip
        self.assertConforms(fn, [X], [P(XY)], transforms=[])

    def test_a_result_that_serves_as_scratch_is_the_last_steps(self):
        def kernel(x, out, held):
            held[...] = 2 * x[...]
            out[...] = held[...] + 1

        likes = [jax.ShapeDtypeStruct(shape, X.dtype) for shape in (X.shape, (4, 16))]
        specs = [ROWS, pl.BlockSpec((4, 16), lambda i: (0, 0))]
        fn = pl.pallas_call(
            kernel, likes, grid=(16,), in_specs=[ROWS], out_specs=specs, interpret=True
        )
        self.assertConforms(fn, [X], [P(XY)], transforms=[])
        self.assertEqual(self.moved(lambda x: fn(x)[0], abstract(self.mesh, X.shape, XY)), {})

    def test_blocks_that_straddle_shards(self):
        halves = pl.BlockSpec((32, 8), lambda i, j: (i, j))
        self.assertEqual(check_rule(call(placed, (2, 2), [halves] * 2), X, transforms=[]), 11)

    def test_a_gather_is_warned_of(self):
        with jax.set_mesh(self.mesh), sharding_rules.mode("resolve", warn_bytes=0):
            with self.assertWarnsRegex(sharding_rules.GatherWarning, "pallas_call.*shardable"):
                jax.jit(SERIAL[0][1]).lower(abstract(self.mesh, X.shape, XY))

    @parameterized.parameters(range(12))
    @pytest.mark.slow
    def test_random_grids(self, seed):
        rng = np.random.default_rng(seed)
        grid = tuple(int(n) for n in rng.choice([2, 4, 8], 2))
        maps = [
            *[lambda i, j: (i, j)] * 4, lambda i, j: (i, 0), lambda i, j: (i // 2, j),
            lambda i, j: (j % grid[0], i % grid[1]), lambda i, j: ((i + 1) % grid[0], j),
        ]  # fmt: skip
        block = 16 // grid[0], 16 // grid[1]
        specs = [pl.BlockSpec(block, maps[n]) for n in (*rng.integers(len(maps), size=2), 0)]
        axis, reset = int(rng.integers(2)), int(rng.integers(3))

        def kernel(a, b, out, total):
            i, j = pl.program_id(0), pl.program_id(1)
            pl.when([i + j == 0, j == 0, j >= 0][reset])(lambda: total.set(jnp.zeros_like(total)))
            total[...] += a[...]
            out[...] = total[...] * b[...] + (i, j)[axis]

        options = dict(scratch_shapes=[pltpu.VMEM(block, np.float32)])
        if seed % 2:
            options["compiler_params"] = pltpu.CompilerParams()
        every = list(layouts((16, 16), self.mesh))
        for _ in range(2):
            chosen = [every[n] for n in rng.integers(len(every), size=2)]
            args = floats(16, 16), floats(16, 16, seed=1)
            self.assertConforms(call(kernel, grid, specs, **options), args, chosen, transforms=[])

    def test_derivatives(self):
        wave = jax.custom_vjp(call(sine))
        backward = call(scaled, specs=[ROWS] * 3)
        wave.defvjp(lambda x: (wave(x), jnp.cos(x)), lambda slope, ct: (backward(ct, slope),))
        self.assertConforms(wave, [X], [P("x", "y")], P("x", "y"))
        self.assertConforms(
            lambda x: jax.jvp(call(sine), [x], [x])[1], [X], [P(XY)], P(XY), transforms=[]
        )

    @parameterized.named_parameters(
        ("running_total", SERIAL[0][1], [floats(8, 64, 16)]),
        ("scalars_of_its_own", prefetched, [floats(8, 64, 16), ints(5, 8, 16)]),
    )
    def test_a_sharded_vmap_moves_nothing(self, fn, args):
        self.assertConforms(jax.vmap(fn), args, [P(XY)] * len(args), P(XY), transforms=["eager"])
        types = (abstract(self.mesh, x.shape, XY, dtype=x.dtype) for x in args)
        self.assertEqual(self.moved(jax.vmap(fn), *types), {})

    def test_in_a_loop_and_beside_other_kinds_of_axes(self):
        looped = lambda x: lax.fori_loop(0, 2, lambda _, y: call(placed)(y + x), jnp.zeros(X.shape))  # noqa: E731
        self.assertConforms(looped, [X], [P(XY)], P(XY), transforms=[])
        self.assertConforms(call(placed), [X], [P(XY)], mesh=make_mesh(auto="y"), transforms=[])
        inner = call(placed, (8,))
        with jax.set_mesh(self.mesh):
            got = jax.jit(
                jax.shard_map(inner, out_specs=P("x"), axis_names={"x"}, check_vma=False)
            )(jax.device_put(X, P(XY)))
        np.testing.assert_allclose(
            got, np.concatenate([inner(half) for half in np.split(X, 2)]), 1e-6
        )

    def test_the_tpu_interpreter_sees_a_position_within_a_branch(self):
        def kernel(x, out):
            out[...] = x[...]
            pl.when(pl.program_id(0) > 2)(lambda: out.set(x[...] * pl.program_id(0)))

        fn = call(
            kernel,
            (4,),
            [pl.BlockSpec((16, 16), lambda i: (i, 0))] * 2,
            interpret=pltpu.InterpretParams(),
        )
        with jax.set_mesh(make_mesh((1, 2))):
            got = jax.jit(fn)(jax.device_put(X, P("y")))
        np.testing.assert_allclose(got, X * np.repeat([1, 1, 1, 3], 16)[:, None])

    @parameterized.parameters(4, 2)
    @pytest.mark.slow
    def test_splash_attention_keeps_its_heads(self, key_heads):
        masks = [splash.CausalMask((128, 256), offset) for offset in (0, 128, 64, 5)]
        kernel = splash.make_splash_mha_single_device(splash.MultiHeadMask(masks), interpret=True)
        args = [floats(4, 128, 128) / 8, *(floats(key_heads, 256, 128, seed=n) for n in (1, 2))]
        self.assertConforms(kernel, args, [P("x")] * 3, P("x"), transforms=["grad"])
        gradient = jax.grad(lambda *xs: kernel(*xs).sum(), (0, 1, 2))
        self.assertEqual(
            self.moved(gradient, *(abstract(self.mesh, x.shape, "x") for x in args)), {}
        )

    @parameterized.parameters(None, pl.CostEstimate(2**30, 0, 0))
    def test_its_arithmetic_counts(self, cost):
        def product(x, w, out):
            out[...] = x[...] @ w[...]

        fn = call(
            product,
            specs=(ROWS, pl.BlockSpec((16, 16), lambda i: (0, 0)), ROWS),
            cost_estimate=cost,
        )
        report = sharding_rules.explain(fn, abstract(self.mesh, X.shape, XY), floats(16, 16))
        least = (cost.flops if cost else 2 * 64 * 16 * 16) / 8
        self.assertBetween(report.flops, least, 1.25 * least)


class CompilerTest(ConformanceTest):
    def lowered(self, platform, device, **options):
        mesh = AbstractMesh(
            (8,), ("x",), (AxisType.Explicit,), abstract_device=AbstractDevice(device, 1, platform)
        )
        rows = pl.BlockSpec((128, 128), lambda i: (i, 0))
        fn = call(
            lambda x, out: out.set(x[...] + pl.program_id(0).astype(np.float32)),
            (16,),
            [rows] * 2,
            interpret=False,
            **options,
        )
        with jax.sharding.use_abstract_mesh(mesh):
            traced = jax.jit(fn).trace(abstract(mesh, (2048, 128), "x"))
            text = traced.lower(lowering_platforms=(platform,)).as_text()
        self.assertNotIn("all_gather", text)
        return re.search(r"custom_call @(\S+?)\(.*-> \(?tensor<(\w+)>", text).groups()

    def test_tpu(self):
        self.assertEqual(self.lowered("tpu", "TPU v5 lite"), ("tpu_custom_call", "256x128xf32"))

    @unittest.skipIf(jax.__version_info__ >= (0, 11), "pallas_call no longer lowers for GPUs.")
    @parameterized.parameters("triton", "mosaic_gpu")
    def test_gpu(self, name):
        backend = importlib.import_module(f"jax.experimental.pallas.{name}")
        target, shape = self.lowered(
            "cuda", "NVIDIA H100 80GB HBM3", compiler_params=backend.CompilerParams()
        )
        self.assertIn(name, target)
        self.assertEqual(shape, "256x128xf32")


def partitioned(fn, local, specs, rule, **options):
    """`specs` goes from the first operand's spec to those of the result and the operands."""

    def partition(mesh, args, _):
        spec = (*args[0].sharding.spec, None, None)[:2]
        gives, *takes = (NamedSharding(mesh, P(*each)) for each in specs(*spec))
        return mesh, partial(local, spec), gives, tuple(takes)

    wrapped = custom_partitioning(fn)
    wrapped.def_partition(partition, sharding_rule=rule, **options)
    return wrapped


def product(spec, x, w):
    return lax.psum(x @ w, spec[1]) if spec[1] else x @ w


class CustomPartitioningTest(ConformanceTest):
    @parameterized.named_parameters(
        ("stated_whole", "m n -> m n", dict(need_replication_factors=("n",))),
        ("whole_only_by_its_partition", "... n -> ... n", {}),
        ("by_a_function", lambda mesh, operands, results: ("m n -> m n", {}), {}),
    )
    def test_rows(self, rule, options):
        fn = partitioned(
            lambda x: jnp.sort(x),
            lambda _, x: jnp.sort(x),
            lambda m, n: [(m,)] * 2,
            rule,
            **options,
        )
        self.assertConforms(fn, [X], [P("x", "y")], P("x", "y"), transforms=["eager"])
        with jax.set_mesh(self.mesh):
            self.assertEqual(
                set(collectives(fn, abstract(self.mesh, X.shape, *XY))), {"all-to-all"}
            )

    def test_the_authors_sum_is_made_once_and_reported(self):
        specs = lambda m, k: [(m,), (m, k), (k,)]  # noqa: E731
        fn = partitioned(
            lambda x, w: x @ w, product, specs, "m k, k n -> m n", reduction_factors=("k",)
        )
        self.assertConforms(
            fn, [X, floats(16, 4)], [P("x", "y"), P("y")], P("x", None), transforms=[]
        )
        args = abstract(self.mesh, (64, 1024), *XY), abstract(self.mesh, (1024, 4), "y")
        with jax.set_mesh(self.mesh):
            self.assertEqual(
                sharding_rules.explain(fn, *args).by_collective, collectives(fn, *args)
            )

    def test_a_body_that_states_no_sharding(self):
        def opaque(x):
            return jax.pure_callback(np.negative, jax.ShapeDtypeStruct(x.shape, x.dtype), x)

        fn = partitioned(opaque, lambda _, x: -x, lambda *spec: [spec] * 2, "m n -> m n")
        self.assertConforms(fn, [X], [P("x", "y")], P("x", "y"), transforms=[])
