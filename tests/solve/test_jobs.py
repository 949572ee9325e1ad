"""The kinds of real-size job, shrunk: values and gradients against one device."""

from functools import partial

import jax
import jax.numpy as jnp
import numpy as np
import pytest
from absl.testing import parameterized
from jax import P, lax

from benchmarks import real_jobs
from benchmarks.real_suites import at_random, prepared
from examples import llama
from sharding_rules.testing import ConformanceTest, assert_same_values, poisoned_padding
from tests.helpers import XY, floats, ints

EVEN = llama.Config(64, 32, 64, 2, 8, 2)
ODD = llama.Config(61, 40, 64, 2, 5, 5)


def weights(config, fsdp, tensor):
    """Random parameters, and their specs as FSDP and Megatron have them."""
    params = jax.tree.map(lambda x: floats(*x.shape) / 4, llama.shapes(config))
    layers = {name: P(None, fsdp, tensor) for name in ("q", "k", "v", "gate", "up")}
    layers |= {name: P(None, tensor, fsdp) for name in ("o", "down")}
    layers |= {name: P() for name in ("attention_norm", "mlp_norm")}
    embed = P(tensor, fsdp) if config is EVEN else P(None, tensor)
    return params, {"embed": embed, "norm": P(), "layers": layers}


def blockwise(q, k):
    """Attention with a running softmax over blocks of keys."""

    def add(state, keys):
        scores = jnp.einsum("bqd,bkd->bqk", q, keys)
        top = jnp.maximum(state[0], scores.max(-1, keepdims=True))
        weights, decay = jnp.exp(scores - top), jnp.exp(state[0] - top)
        total = state[1] * decay + weights.sum(-1, keepdims=True)
        return (top, total, state[2] * decay + weights @ keys), None

    start = jnp.full((*q.shape[:2], 1), -1e30), jnp.zeros((*q.shape[:2], 1)), jnp.zeros(q.shape)
    _, total, mixed = lax.scan(jax.checkpoint(add), start, k.reshape(2, 4, -1, 8).swapaxes(0, 1))[0]
    return mixed / total


def conv(x, w, stride=1, padding="VALID"):
    numbers = ("NHWC", "HWIO", "NHWC")
    return lax.conv_general_dilated(x, w, (stride,) * 2, padding, dimension_numbers=numbers)


def unet(padding, images, w):
    skip = jnp.tanh(conv(images, w, padding=padding))
    x = lax.reduce_window(skip, -np.inf, lax.max, (1, 2, 2, 1), (1, 2, 2, 1), "VALID")
    x = jnp.tanh(conv(x, w, padding=padding)).repeat(2, 1).repeat(2, 2)
    edge = (skip.shape[1] - x.shape[1]) // 2
    return conv(x + skip[:, edge : edge + x.shape[1], edge : edge + x.shape[2]], w).mean((1, 2))


def vit(images, w):
    x = conv(images, w, 3).reshape(2, -1, 1, 4)
    x = jnp.concatenate([jnp.ones((2, 1, 1, 4)), x], 1)
    return jax.nn.dot_product_attention(x, x, x)[:, 0]


def experts(x, router, w):
    gates = jax.nn.softmax(x @ router)
    best = jax.nn.one_hot(gates.argmax(-1), 8)
    seats = jax.nn.one_hot(best.cumsum(1).astype(int) - 1, 4) * best[..., None]
    out = jnp.tanh(jnp.einsum("ebsd,edh->ebsh", jnp.einsum("btes,btd->ebsd", seats, x), w))
    return jnp.einsum("btes,ebsd->btd", seats * gates[..., None], out)


@pytest.mark.slow
class JobTest(ConformanceTest):
    def setUp(self):
        super().setUp()
        self.enter_context(poisoned_padding())

    def assertMatches(self, fn, args, specs):
        expected = jax.jit(fn)(*args)
        with jax.set_mesh(self.mesh):
            assert_same_values(jax.jit(fn)(*jax.device_put(args, specs)), expected)

    @parameterized.named_parameters(
        ("fsdp", EVEN, (8, 17), P(XY), XY, None),
        ("fsdp_and_tensor", EVEN, (4, 17), P("x"), "x", "y"),
        ("tensor_on_more_shards_than_key_heads", EVEN, (1, 33), P(), None, XY),
        ("shifted_context", EVEN, (2, 128), P("x", "y"), "y", None),
        ("odd_heads_and_vocabulary", ODD, (2, 32), P("x"), "x", "y"),
    )
    def test_a_language_models_gradient(self, config, shape, rows, fsdp, tensor):
        params, specs = weights(config, fsdp, tensor)
        fn = jax.value_and_grad(partial(llama.loss, config))
        self.assertMatches(fn, (params, ints(config.vocabulary, *shape)), (specs, rows))

    def test_microbatches(self):
        def fn(params, tokens):
            step = llama.train_step(
                EVEN, params, llama.OPTIMISER.init(params), tokens.reshape(2, 8, -1)
            )
            return step[1][0].mu, step[2]  # Adam's update would magnify rounding

        params, specs = weights(EVEN, XY, None)
        self.assertMatches(fn, (params, ints(64, 16, 9)), (specs, P(XY)))

    def test_generating_with_a_cache(self):
        params, specs = weights(EVEN, None, "y")
        self.assertMatches(
            partial(llama.generate, EVEN, 4), (params, ints(64, 2, 12)), (specs, P(*XY))
        )

    @parameterized.named_parameters(
        ("blockwise", blockwise, [(2, 64, 8), (2, 64, 8)], [P(*XY)] * 2),
        ("unet_same", partial(unet, "SAME"), [(2, 64, 14, 2), (3, 3, 2, 2)], [P(*XY), P()]),
        ("unet_valid", partial(unet, "VALID"), [(2, 64, 14, 2), (3, 3, 2, 2)], [P(*XY), P()]),
        ("class_token", vit, [(2, 48, 12, 2), (3, 3, 2, 4)], [P(*XY), P()]),
        ("experts", experts, [(8, 16, 16), (16, 8), (8, 16, 16)], [P(XY), P(), P(XY)]),
    )
    def test_gradients(self, fn, shapes, specs):
        args = [floats(*shape, seed=index) / 2 for index, shape in enumerate(shapes)]
        self.assertConforms(fn, args, specs, transforms=("grad",))

    @parameterized.parameters(("heat", 64), ("spectral", 64), ("audio_net", 512))
    def test_a_benchmark_and_its_hand_written_version_compute_the_same(self, name, size):
        job = getattr(real_jobs, name)(size)
        args = jax.tree.map(at_random, prepared(job, "plugin", self.mesh)[1])
        expected = jax.jit(partial(job.step, lambda x, *_: x))(*jax.device_get(args))
        with jax.set_mesh(self.mesh):
            for variant in ("plugin", "expert"):
                assert_same_values(prepared(job, variant, self.mesh)[0](*args), expected, variant)
