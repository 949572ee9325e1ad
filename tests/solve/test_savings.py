"""What the schedule finds in small programs, by their compiled collectives and arithmetic."""

import jax
import jax.numpy as jnp
import numpy as np
from absl.testing import absltest, parameterized
from jax import P

import sharding_rules
from sharding_rules import mode
from sharding_rules.testing import assert_same_values
from tests.helpers import XY, MeshTest, abstract, collectives, floats, ints


class PartialWorkTest(MeshTest):
    def flops(self, fn, *args):
        return jax.jit(fn).lower(*args).compile().cost_analysis()["flops"]

    def test_each_device_draws_only_its_part_of_a_mask(self):
        def dropout(x):
            return jnp.where(jax.random.bernoulli(jax.random.key(0), 0.5, x.shape), x, 0)

        sharded, whole = self.f32((256, 256), "x", "y"), self.f32((256, 256))
        self.assertLess(self.flops(dropout, sharded), self.flops(dropout, whole) / 7)

    def test_a_value_that_is_also_needed_whole_is_not_gathered(self):
        def fn(x, v):
            narrow, wide = jnp.sin(v), jnp.sin(v + 1)
            return x * narrow + x * wide, wide

        self.assertEmpty(collectives(fn, self.f32((64, 64), "x", "y"), self.f32((64, 64))))

    def test_a_reduction_that_is_sliced_is_scattered(self):
        args = self.f32((64, 64), "x", "y"), self.f32((64, 64), "y")
        self.assertEqual(list(collectives(lambda x, w: x + x @ w, *args)), ["reduce-scatter"])

    def test_an_update_is_not_gathered_to_match_a_replicated_array(self):
        fn = lambda x: jnp.zeros((3, 64)).at[np.arange(64) % 3].add(x)  # noqa: E731
        self.assertEmpty(collectives(fn, self.f32((64, 64), None, "y")))


class WideningTest(MeshTest):
    def test_a_narrow_weight_is_gathered_before_it_is_converted(self):
        def fn(x, w):
            return x @ w.astype(np.float32)

        x, w = floats(8, 16), ints(9, 16, 32).astype(np.int8)
        args = self.put(x, XY), self.put(w, None, "y")
        self.assertLessEqual(sum(collectives(fn, *args).values()), w.size * 3 // 4)
        assert_same_values(jax.jit(fn)(*args), x @ w.astype(np.float32))

    @parameterized.parameters(jnp.bfloat16, jnp.float8_e4m3fn)
    def test_narrow_floats_travel_as_they_are(self, dtype):
        def fn(x):
            return jnp.roll(x, 1, 1), jax.reshard(x, P(XY)), jax.reshard(x, P(None, "y"))

        narrow, wide = (abstract(self.mesh, (64, 64), "x", "y", dtype=d) for d in (dtype, "f4"))
        ratio = 4 // np.dtype(dtype).itemsize
        scaled = {kind: ratio * size for kind, size in collectives(fn, narrow).items()}
        self.assertEqual(scaled, collectives(fn, wide))

    def test_an_op_keeps_its_result_beside_one_that_now_has_the_same_operands(self):
        real, by_rows = self.f32((64, 64), "x", "y"), abstract(self.mesh, (64, 64), XY, dtype="c8")
        both = collectives(lambda a, b: (jnp.fft.fft(a), jnp.fft.fft(b)), real, by_rows)
        self.assertEqual(both, collectives(jnp.fft.fft, real))

    def test_a_value_that_is_also_used_in_place_costs_no_more(self):
        def fn(x):
            wide = x.astype(np.float32)
            return jnp.sort(wide), wide + 1

        x = abstract(self.mesh, (64, 64), "x", "y", dtype=np.int8)
        typed = collectives(jnp.sort, self.f32((64, 64), "x", "y"))
        self.assertLessEqual(sum(collectives(fn, x).values()), sum(typed.values()))


def trunk_and_head(trunk, head, x):
    """Only the head's weight is to carry y. Stock JAX refuses the select."""
    x = jax.lax.select(np.arange(x.size).reshape(x.shape) % 7 > 0, x, jnp.zeros(x.shape))
    for w in trunk:
        x = jax.nn.relu(jax.checkpoint(jnp.matmul)(x, w))
    return jnp.sin(x.mean(1) @ head).sum()


def looped_trunk_and_head(trunk, head, x):
    x, seen = jax.lax.scan(lambda x, w: (jnp.tanh(x @ w), x.max(1)), x, jnp.stack(trunk))
    return jnp.sin((x.mean(1) + seen[-1]) @ head).sum() + x[jnp.argmax(x[:, 0, 0]), 0, 0]


class RepeatedWorkTest(MeshTest):
    def setUp(self):
        super().setUp()
        self.values = [floats(8, 8, seed=i) / 3 for i in range(3)], floats(8, 4), floats(16, 64, 8)
        self.args = jax.device_put(self.values, (P(), P("y"), P("x")))

    def flops(self, fn, args):
        return jax.jit(lambda *xs: fn(*xs)).lower(*args).compile().cost_analysis()["flops"]

    def test_layers_before_a_sharded_head_are_divided_as_if_the_batch_were(self):
        step = jax.value_and_grad(trunk_and_head, (0, 1))
        by_batch = jax.device_put(self.values, (P(), P(), P(("x", "y"))))
        self.assertLess(self.flops(step, self.args), 1.1 * self.flops(step, by_batch))
        report = sharding_rules.explain(step, *self.args, compiled=True)
        self.assertAlmostEqual(report.total_bytes / report.compiled.bytes, 1, delta=0.02)
        with jax.set_mesh(None):
            expected = step(*self.values)
        assert_same_values(jax.jit(step)(*self.args), expected)

    def test_a_loop_is_divided_and_keeps_its_values_and_types(self):
        step = jax.value_and_grad(looped_trunk_and_head, (0, 1))
        with jax.set_mesh(None):
            expected = step(*self.values)
        args = jax.device_put(self.values, (P(), P("y"), P("x")))
        actual = jax.jit(step)(*args)
        assert_same_values(actual, expected)
        self.assertSpec(actual[1][1], P("y"))
        with mode("resolve", schedule=False):
            typed = self.flops(step, args)
        self.assertLess(self.flops(step, args), typed / 2)

    def test_strict_mode_adds_no_traffic(self):
        step = jax.grad(trunk_and_head, (0, 1))
        with sharding_rules.mode("strict"):
            strict = self.flops(step, self.args)
        self.assertGreater(strict, 3 * self.flops(step, self.args))

    def test_without_a_schedule_each_op_runs_as_typed(self):
        def fn(trunk, head, x):
            hidden = (x @ trunk[0] @ trunk[1]).mean(1)
            return jnp.matmul(hidden, head, out_sharding=P("x")), hidden[:, 0]

        with mode("off"):
            stock = self.flops(fn, self.args)
        with mode("resolve", schedule=False):
            self.assertAlmostEqual(self.flops(fn, self.args) / stock, 1, delta=0.01)
        self.assertLess(self.flops(fn, self.args), stock / 3)

    @absltest.skipUnless(hasattr(jax._src.config, "no_collectives"), "needs jax 0.12")
    def test_no_collectives_is_honoured(self):
        def fn(trunk, head, x):
            with jax._src.config.no_collectives({"y"}):
                for w in trunk:
                    x = jnp.tanh(x @ w)
            return trunk_and_head([], head, x)

        spread = self.flops(jax.grad(trunk_and_head), self.args)
        self.assertGreater(self.flops(jax.grad(fn), self.args), 3 * spread)
