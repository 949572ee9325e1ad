"""A vision transformer and a GPT, from Flax's stock layers."""

from functools import partial

import jax.numpy as jnp
from flax import nnx
from jax import Array

from benchmarks.models.task import BATCH, CLASSES, Task, cross_entropy, integers, nnx_task, normal

# Vision transformer (Flax NNX)


class TransformerBlock(nnx.Module):
    def __init__(self, width: int, dropout: float, rngs: nnx.Rngs):
        self.norm1 = nnx.LayerNorm(width, rngs=rngs)
        self.attention = nnx.MultiHeadAttention(4, width, decode=False, rngs=rngs)
        self.norm2 = nnx.LayerNorm(width, rngs=rngs)
        self.up = nnx.Linear(width, 2 * width, rngs=rngs)
        self.down = nnx.Linear(2 * width, width, rngs=rngs)
        self.dropout = nnx.Dropout(dropout, rngs=rngs)

    def __call__(self, x: Array, mask: Array | None = None) -> Array:
        x = x + self.attention(self.norm1(x), mask=mask)
        return x + self.dropout(self.down(nnx.gelu(self.up(self.norm2(x)))))


class ViT(nnx.Module):
    def __init__(self, width: int, rngs: nnx.Rngs):
        init = nnx.initializers.normal(0.02)
        self.patches = nnx.Conv(3, width, (4, 4), strides=4, padding="VALID", rngs=rngs)
        self.class_token = nnx.Param(init(rngs.params(), (1, 1, width)))
        self.positions = nnx.Param(init(rngs.params(), (1, 8 * 8 + 1, width)))
        self.block = TransformerBlock(width, 0.1, rngs)
        self.norm = nnx.LayerNorm(width, rngs=rngs)
        self.head = nnx.Linear(width, CLASSES, rngs=rngs)

    def __call__(self, images: Array) -> Array:
        x = self.patches(images)
        n, h, w, c = x.shape
        x = x.reshape(n, h * w, c)
        x = jnp.concatenate([jnp.tile(self.class_token[...], (n, 1, 1)), x], axis=1)
        x = self.block(x + self.positions[...])
        return self.head(self.norm(x)[:, 0])


def vit() -> Task:
    images, labels = normal(BATCH, 32, 32, 3), integers(CLASSES, BATCH)
    return nnx_task(partial(ViT, 16), cross_entropy, images, labels)


# GPT with scanned, rematerialised layers and tied logits (Flax NNX)


class GPT(nnx.Module):
    def __init__(self, vocab: int, length: int, width: int, depth: int, rngs: nnx.Rngs):
        @nnx.split_rngs(splits=depth)
        @nnx.vmap
        def make_blocks(rngs: nnx.Rngs) -> TransformerBlock:
            return TransformerBlock(width, 0.1, rngs)

        self.tokens = nnx.Embed(vocab, width, rngs=rngs)
        self.positions = nnx.Embed(length, width, rngs=rngs)
        self.blocks = make_blocks(rngs)
        self.norm = nnx.LayerNorm(width, rngs=rngs)

    def __call__(self, tokens: Array) -> Array:
        mask = nnx.make_causal_mask(tokens)

        @nnx.scan(in_axes=(nnx.Carry, 0), out_axes=nnx.Carry)
        @nnx.remat
        def apply_blocks(x: Array, block: TransformerBlock) -> Array:
            return block(x, mask)

        x = self.tokens(tokens) + self.positions(jnp.arange(tokens.shape[1]))
        return self.tokens.attend(self.norm(apply_blocks(x, self.blocks)))


def gpt() -> Task:
    text = integers(64, BATCH, 13)
    model = partial(GPT, vocab=64, length=12, width=16, depth=2)
    return nnx_task(model, cross_entropy, text[:, :-1], text[:, 1:])
