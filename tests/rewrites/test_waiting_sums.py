"""Experts' rows are summed once, after they have met their gates."""

import jax
import jax.numpy as jnp
import numpy as np
from absl.testing import parameterized
from jax import P, lax

from sharding_rules import explain, mode
from sharding_rules.rewrites import waiting_sums
from tests.fuzz import schedules
from tests.helpers import abstract, floats, ints
from tests.rewrites.harness import RewriteTest, like, rewritten

SPECS = P(), P("x", None, "y"), P("x", "y"), P(), P()


def by_sum(y, gates, order):
    gated = y[jnp.argsort(order)] * gates.reshape(-1, 1)
    return gated.reshape(*gates.shape, -1).sum(1)


def by_einsum(y, gates, order):
    return jnp.einsum("tkd,tk->td", y[jnp.argsort(order)].reshape(*gates.shape, -1), gates)


def by_scatter(y, gates, order):
    tokens = order // gates.shape[1]
    return jnp.zeros_like(y[: len(gates)]).at[tokens].add(y * gates.ravel()[order, None])


COMBINES = by_sum, by_einsum, by_scatter


def experts(combine=by_sum, bias=None):
    def fn(x, up, down, gates, chosen):
        order = jnp.argsort(chosen.ravel())
        sizes = jnp.bincount(chosen.ravel(), length=len(up))  # it drops an expert that is not there
        hidden = jnp.exp(lax.ragged_dot(x[order // chosen.shape[1]], up, sizes) / 8)
        y = lax.ragged_dot(hidden, down, sizes)
        return combine(y if bias is None else y + bias, gates, order)

    return fn


def arguments(dtype=np.float32):
    arrays = floats(16, 12), floats(8, 12, 32), floats(8, 32, 12), floats(16, 4)
    return *(x.astype(dtype) for x in arrays), ints(9, 16, 4)


class WaitingSumsTest(RewriteTest):
    @parameterized.product(combine=COMBINES, bias=[None, 3.0])
    def test_the_values_are_one_devices(self, combine, bias):
        self.assertSameWhenTaken(waiting_sums.REWRITE, experts(combine, bias), arguments(), SPECS)

    @parameterized.parameters(*COMBINES)
    def test_a_decoder_all_reduces_its_tokens_once_in_bf16(self, combine):
        shapes = (64, 2048), (32, 2048, 768), (32, 768, 2048), (64, 8)
        pairs = zip(shapes, SPECS, strict=False)
        args = [abstract(self.mesh, shape, *spec, dtype=jnp.bfloat16) for shape, spec in pairs]
        with mode("resolve", machine="h100"):
            report = explain(experts(combine), *args, abstract(self.mesh, (64, 8), dtype=np.int32))
        self.assertEqual(report.by_collective, {"all-reduce": 2 * 64 * 2048 * 2 * 7 // 8})

    def test_bf16_is_as_exact_as_the_typed_program(self):
        args = arguments(jnp.bfloat16)
        with jax.set_mesh(None):
            exact = experts()(*(x.astype(np.float32) for x in args[:4]), args[4])
        placed = list(map(jax.device_put, args, SPECS))

        def error():
            return np.abs(np.float32(jax.jit(experts())(*placed)) - exact).max()

        with mode("resolve", schedule=False):
            typed = error()
        with schedules.taking_rewrites(lambda: True):
            self.assertLess(error(), 2 * typed)

    def test_a_dense_product_waits_for_a_second(self):
        args = floats(8, 32), floats(32, 64), floats(64, 2)
        specs = P(None, "y"), P("y"), P()
        report = self.assertSameWhenTaken(
            waiting_sums.REWRITE, lambda x, a, b: x @ a @ b, args, specs
        )
        self.assertLessEqual(report.total_bytes, 2 * 8 * 2 * 4)

    @parameterized.named_parameters(
        ("large_scalar", lambda y, g: (y * 1e30).sum(0)),
        ("factor_that_is_not_contracted", lambda y, g: (y * g[:, :1]).sum(1)),
        ("added_term", lambda y, g: (y + g).sum(0)),
        ("activation", lambda y, g: jnp.tanh(y).sum(0)),
        ("narrower", lambda y, g: y.astype(jnp.bfloat16).T @ g[:, :2].astype(jnp.bfloat16)),
        ("filled_with_one", lambda y, g: jnp.take(y, np.int32([0, 99]), 0, fill_value=1).sum(0)),
    )
    def test_the_sum_does_not_wait_for(self, then):
        args = like((8, 32), None, "y"), like((32, 64), "y"), like((8, 64))
        self.assertIsNone(rewritten(waiting_sums.REWRITE, lambda x, w, g: then(x @ w, g), *args))
        gated = rewritten(waiting_sums.REWRITE, lambda x, w, g: (x @ w * g).sum(0), *args)
        self.assertIsNotNone(gated)
