"""A Llama-style language model, its training step and its sampler, all written for one device."""

from functools import partial
from typing import NamedTuple

import jax
import jax.numpy as jnp
import optax
from jax import lax


class Config(NamedTuple):
    vocabulary: int
    width: int
    hidden: int
    layers: int
    heads: int
    key_heads: int
    rope_base: float = 1e5
    is_tied: bool = True
    dtype: type = jnp.float32
    attention: str = "xla"  # or "cudnn", the fused kernel, for training on GPUs


TINY = Config(256, 64, 256, 2, 4, 2)
SMOLLM2_135M = Config(49152, 576, 1536, 30, 9, 3)
LLAMA3_8B = Config(128256, 4096, 14336, 32, 32, 8, 5e5, is_tied=False, dtype=jnp.bfloat16)

OPTIMISER = optax.adamw(2e-4)


def shapes(config, dtype=jnp.float32):
    """The parameters, with those of the layers stacked."""
    width, hidden = config.width, config.hidden
    keys = width // config.heads * config.key_heads
    layer = {
        **dict.fromkeys(("q", "o"), (width, width)),
        **dict.fromkeys(("k", "v"), (width, keys)),
        **dict.fromkeys(("gate", "up"), (width, hidden)),
        **dict.fromkeys(("attention_norm", "mlp_norm"), (width,)),
        "down": (hidden, width),
    }
    tables = ("embed",) if config.is_tied else ("embed", "head")
    like = partial(jax.ShapeDtypeStruct, dtype=dtype)
    return {
        **dict.fromkeys(tables, like((config.vocabulary, width))),
        "norm": like((width,)),
        "layers": {name: like((config.layers, *shape)) for name, shape in layer.items()},
    }


def normed(x, scale):
    wide = x.astype(jnp.float32)
    return (wide * lax.rsqrt(jnp.mean(wide * wide, -1, keepdims=True) + 1e-5)).astype(
        x.dtype
    ) * scale


def rotated(config, x, positions):
    half = x.shape[-1] // 2
    angle = positions[:, None, None] * config.rope_base ** (-jnp.arange(half) / half)
    a, b, cos, sin = x[..., :half], x[..., half:], jnp.cos(angle), jnp.sin(angle)
    return jnp.concatenate([a * cos - b * sin, b * cos + a * sin], -1).astype(x.dtype)


def layer(config, start, x, weights_and_cache):
    w, cache = jax.tree.map(lambda t: t.astype(config.dtype), weights_and_cache)
    positions, h = start + jnp.arange(x.shape[1]), normed(x, w["attention_norm"])
    q, k, v = ((h @ w[n]).reshape(*h.shape[:2], -1, config.width // config.heads) for n in "qkv")
    q, k = rotated(config, q, positions), rotated(config, k, positions)
    options = {"is_causal": True, "implementation": config.attention}
    if cache is not None:
        k, v = cache = [
            lax.dynamic_update_slice_in_dim(old, new, start, 1)
            for old, new in zip(cache, (k, v), strict=True)
        ]
        options = {"mask": positions[:, None] >= jnp.arange(k.shape[1])}
    x += jax.nn.dot_product_attention(q, k, v, **options).reshape(x.shape) @ w["o"]
    h = normed(x, w["mlp_norm"])
    return x + (jax.nn.silu(h @ w["gate"]) * (h @ w["up"])) @ w["down"], cache


def forward(config, params, tokens, cache=None, start=0):
    """The logits of the tokens that follow, and the cache with these tokens' keys and values."""
    x = params["embed"][tokens].astype(config.dtype)
    block = jax.checkpoint(partial(layer, config, start))
    x, cache = lax.scan(block, x, (params["layers"], cache))
    head = params.get("head", params["embed"]).astype(config.dtype)
    return normed(x, params["norm"].astype(config.dtype)) @ head.T, cache


def loss(config, params, tokens):
    logits = forward(config, params, tokens[:, :-1])[0].astype(jnp.float32)
    return optax.softmax_cross_entropy_with_integer_labels(logits, tokens[:, 1:]).mean()


def train_step(config, params, moments, microbatches):
    """One update from the mean gradient of `microbatches`, of shape [count, batch, length]."""

    def add(total, tokens):
        value, gradient = jax.value_and_grad(partial(loss, config))(params, tokens)
        return jax.tree.map(lambda t, g: t + g / len(microbatches), total, gradient), value

    gradient, values = lax.scan(add, jax.tree.map(jnp.zeros_like, params), microbatches)
    updates, moments = OPTIMISER.update(gradient, moments, params)
    return optax.apply_updates(params, updates), moments, values.mean()


def generate(config, count, params, prompts):
    """The `count` likeliest tokens after each prompt, one at a time."""
    batch, length = prompts.shape
    shape = config.layers, batch, length + count, config.key_heads, config.width // config.heads
    logits, cache = forward(config, params, prompts, [jnp.zeros(shape, config.dtype)] * 2)

    def advance(state, position):
        logits, cache = state
        token = logits.argmax(-1)
        return forward(config, params, token, cache, position), token[:, 0]

    return lax.scan(advance, (logits[:, -1:], cache), length + jnp.arange(count))[1].T
