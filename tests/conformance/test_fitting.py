"""A program that needs more than the limit is tiled and recomputed, and keeps its values."""

from functools import partial

import jax
import jax.numpy as jnp
import numpy as np
import pytest
from absl.testing import parameterized
from jax import P, lax

from sharding_rules import explain, mode
from sharding_rules.rewrites import on_tile
from sharding_rules.testing import assert_same_values, poisoned_padding
from tests.conformance.test_contexts import on_replicas
from tests.fuzz import remedies
from tests.helpers import XY, floats, ints, make_mesh
from tests.rewrites.harness import RewriteTest


def layer(x, w, key=None):
    y = jnp.tanh(jnp.sin(x @ w) @ w.T)
    return x + (y if key is None else jnp.where(jax.random.bernoulli(key, 0.8, x.shape), y, 0))


def scanned(w, x, wrap=lambda f: f):
    keys = jax.random.split(jax.random.key(1), len(w))
    return jnp.square(lax.scan(wrap(lambda x, row: (layer(x, *row), None)), x, (w, keys))[0]).mean()


def unrolled(w, x):
    for each in w:
        x = layer(x, each)
    return jnp.square(x).mean()


def simulated(w, x):
    mask = jnp.broadcast_to(x[0] < 0.5, x.shape)

    def advance(x, force):
        pushed = lax.select(mask, jnp.tanh(x @ w[0]), 0 * x)
        return x + pushed * force / 50, x.mean()

    last, means = lax.scan(advance, x, jnp.linspace(0, w[1, 0, 0], 47))
    return jnp.square(last).mean() + means.sum()


def language(w, x):
    """A lookup, logits, and a loss that is divided by the count of the tokens that it keeps."""
    tokens = (abs(x) * 40).astype(int) % w[0].size
    table = w.reshape(len(w), -1).T
    logits = table[tokens] @ table.T
    losses = (
        jax.nn.logsumexp(logits, -1) - jnp.take_along_axis(logits, tokens[..., None], -1)[..., 0]
    )
    return jnp.where(x > 0, losses, 0).sum() / (x > 0).sum()


def contrastive(w, x):
    y = x @ w[0]
    return jnp.where(jnp.eye(len(x), dtype=bool), 1, jax.nn.softplus(y @ jnp.sin(y).T)).mean()


def normalised(w, x):
    def block(x, w):
        y = x @ w
        return jnp.tanh((y - y.mean(0)) / y.std(0)), None

    return (lax.scan(block, x, w)[0] ** 3).mean()


def branching(w, x):
    y = lax.cond(w[0, 0, 0] > 0, lambda: layer(x, w[0]), lambda: layer(x, w[1]) * 2)
    scale = lax.while_loop(lambda s: s[1] < 3, lambda s: (jnp.sin(s[0]), s[1] + 1), (x, 0))[0]
    return (y * scale).sum() + lax.stop_gradient(y).max(0).sum() + y.argmax(1).sum()


def clipped(w, x):
    def loss(kernel, image):
        return jnp.sin(lax.conv(image[None, None], kernel[:, None], (1,), "SAME")).sum()

    grads = jax.vmap(jax.grad(loss), (None, 0))(w[0, :, :3], x)
    return (grads / jnp.maximum(jnp.linalg.norm(grads, axis=(1, 2), keepdims=True), 1)).sum(0)


def trained(loss):
    return jax.value_and_grad(loss)


STEPS = {
    "scanned": trained(scanned),
    "checkpointed": trained(partial(scanned, wrap=jax.checkpoint)),
    "unrolled": trained(unrolled),
    "simulated": trained(simulated),
    "language": trained(language),
    "contrastive": trained(contrastive),
    "normalised": trained(normalised),
    "branching": trained(branching),
    "clipped": clipped,
}
W = floats(6, 8, 8) / 3


class FittingTest(RewriteTest):
    def assertSame(self, fn, args, specs):
        with jax.set_mesh(None):
            expected = jax.jit(fn)(*args)
        with poisoned_padding():
            found = jax.jit(lambda *xs: fn(*xs))(*map(jax.device_put, args, specs))
        for x, y in zip(*map(jax.tree.leaves, (found, expected)), strict=True):
            np.testing.assert_allclose(x, y, rtol=0, atol=2e-5 * np.abs(y).max())

    def share(self, fn, share, *args):
        """A limit of so much of what a function needs as it is written."""
        return mode("resolve", memory_limit=share * explain(fn, *args).peak_bytes)


class ValuesTest(FittingTest):
    @parameterized.named_parameters((name, name) for name in STEPS)
    @pytest.mark.slow
    def test_it_fits_and_keeps_its_values(self, name):
        step, x, specs = STEPS[name], floats(8 * 67, 8), (P(None, XY), P(XY))
        placed = list(map(jax.device_put, (W, x), specs))
        with self.share(step, 0.6, *placed):
            report = explain(step, *placed)
            self.assertSame(step, (W, x), specs)
        self.assertTrue(report.fits)
        self.assertRegex(report.fitting[0], "the peak falls from .* By hand")

    @parameterized.product(name=list(STEPS), seed=[0, 1, 2])
    @pytest.mark.slow
    def test_any_remedies_keep_the_values(self, name, seed):
        remedies.TAKEN.clear()
        with remedies.at_random(seed):
            self.assertSame(STEPS[name], (W, floats(40, 8)), (P(None, "y"), P("x")))
        self.assertNotEmpty(remedies.TAKEN)

    @parameterized.product(
        kind=remedies.KINDS,
        context=[
            lambda loss: jax.vmap(trained(loss), (None, 0)),
            lambda loss: on_replicas(lambda w, x: jax.grad(loss, 1)(w, x), False, True),
        ],
    )
    @pytest.mark.slow
    def test_each_remedy_works_in_a_vmap_and_a_shard_map(self, kind, context):
        remedies.TAKEN.clear()
        with remedies.at_random(0, [kind]):
            fn = context(unrolled if kind is remedies.in_layers else simulated)
            self.assertSame(fn, (W, floats(2, 12, 8)), (P(), P("x", "y")))
        self.assertIn(kind.__name__, remedies.TAKEN)

    def test_rows_that_are_left_over_in_a_shard_map(self):
        def fn(x):
            rows = lax.iota(int, len(x))[:, None]
            return jnp.sort(jnp.where(rows < 40, x, 0) + jnp.tile(x, (1, 99)).max(1, keepdims=True))

        with mode("resolve", memory_limit=9000):
            self.assertSame(on_replicas(fn, True), [floats(2, 4 * 67, 2)], [P("x", "y")])

    def test_a_mesh_of_one_device_counts(self):
        with jax.set_mesh(make_mesh((1, 1))):
            args = [jax.device_put(x, P()) for x in (W, floats(512, 8))]
            with self.share(STEPS["language"], 0.2, *args):
                self.assertTrue(explain(STEPS["language"], *args).fits)
                self.assertSame(STEPS["language"], (W, floats(512, 8)), (P(), P()))

    def test_parts_in_bf16_are_rounded_once(self):
        def fn(x, y):
            return jnp.tile(x, (1, 64)).T @ y

        x = np.repeat([[257.0], [-257.0]], 512, 0) + floats(1024, 1)
        args = x.astype(jnp.bfloat16), (1 + floats(1024, 8) / 9).astype(jnp.bfloat16)
        placed = [self.put(x) for x in args]
        with self.share(fn, 0.3, *placed):
            self.assertRegex(
                explain(fn, *placed).fitting[0], r"Dim (0 of bf16\[1024,|1 of bf16\[64,)"
            )
            found = jax.jit(fn)(*placed)
        np.testing.assert_allclose(np.float32(found), fn(*map(np.float32, args)), rtol=2**-7)

    @parameterized.parameters(jnp.uint8, jnp.uint32, jnp.uint64)
    def test_random_bits_are_one_devices(self, dtype):
        def fn(x):
            keys = jax.random.split(jax.random.key(3), 2)
            bits = jax.vmap(lambda key: jax.random.bits(key, (3, *x.shape, 9), dtype))(keys)
            return jnp.sort(bits ^ x[..., None]).max((0, 1, 4))

        with jax.enable_x64(True):
            x = self.put(ints(99, 56, 2).astype(dtype), XY)
            expected = jax.jit(fn)(x)
            with remedies.at_random(1, [remedies.tiled]):
                self.assertIn("threefry", jax.jit(lambda x: fn(x)).lower(x).as_text())
                assert_same_values(jax.jit(lambda x: fn(x))(x), expected)

    def test_a_flat_index_has_64_bits(self):
        places = np.uint32([0, 1, 65535, 65536, 2**31 + 12345, 2**32 - 1])
        for stride in (1, 65537, 2**32 - 1, 3 * 2**32 + 99991):
            high, low = map(np.uint64, on_tile._product(jnp.asarray(places), stride))
            np.testing.assert_array_equal(high << 32 | low, np.uint64(places) * np.uint64(stride))
