"""Training steps of random models at real sizes, whose peak memory is held against a compiler's."""

import random
from functools import partial

import jax
import jax.numpy as jnp
from jax import P, lax

from benchmarks.real_jobs import XY

COUNT = 24


def conv(rank, dilation, x, w):
    numbers = ("NWC", "WIO", "NWC") if rank == 1 else ("NHWC", "HWIO", "NHWC")
    return lax.conv_general_dilated(x, w, (1,) * rank, "SAME", None, (dilation,) * rank, numbers)


def normalised(x):
    wide = x.astype(jnp.float32)
    return (wide * lax.rsqrt(jnp.square(wide).mean(-1, keepdims=True) + 1e-6)).astype(x.dtype)


def attended(x, w):
    heads = (x @ w).reshape(*x.shape[:2], -1, 64)
    return jax.nn.dot_product_attention(heads, heads, heads).reshape(x.shape)


def drawn(seed):
    """A name, a step, and the shape, dtype and spec of its weights and its data."""
    rng = random.Random(seed)
    kind = ("conv1d", "conv1d", "conv2d", "dense", "attention", "conv1d")[seed % 6]
    width = rng.choice([32, 64, 256] if "conv" in kind else [1024, 2048])
    depth = rng.choice([4, 8])
    layer, taps, data = {
        "conv1d": (partial(conv, 1, rng.choice([1, 4])), (rng.choice([3, 9]),), (2, 2**22)),
        "conv2d": (partial(conv, 2, 1), (3, 3), (2, 2048, 1024)),
        "dense": (jnp.matmul, (), (64, 8192)),
        "attention": (attended, (), (16, 4096)),
    }[kind]
    activation = rng.choice([jax.nn.relu, jax.nn.gelu, jnp.tanh])
    has_norm, has_skip, is_scanned, is_remat = (rng.random() < 0.4 for _ in range(4))
    dtype = rng.choice([jnp.bfloat16, jnp.float32])

    def block(x, w):
        y = activation(layer(normalised(x) if has_norm else x, w))
        return (x + y if has_skip else y), None

    def loss(weights, x):
        each = jax.checkpoint(block) if is_remat else block
        if is_scanned:
            x = lax.scan(each, x, weights)[0]
        for w in () if is_scanned else weights:
            x = each(x, w)[0]
        return jnp.square(x.astype(jnp.float32)).mean()

    traits = {"norm": has_norm, "skip": has_skip, "scan": is_scanned, "remat": is_remat}
    words = [kind, str(width), dtype.__name__, activation.__name__, *filter(traits.get, traits)]
    weights = (depth, *taps, width, width), dtype, P()
    x = (*data, width), dtype, P(None, XY) if "conv" in kind else P(XY)
    return f"{seed}: {' '.join(words)}", jax.grad(loss), (weights, x)
