"""Models whose data decides what they read and write."""

from functools import partial

import jax
import jax.numpy as jnp
from flax import linen as nn
from flax import nnx
from jax import Array

from benchmarks.models.task import (
    BATCH,
    CLASSES,
    Batch,
    PyTree,
    Task,
    cross_entropy,
    integers,
    linen_task,
    nnx_task,
    normal,
)

# A mixture of experts that sorts its tokens by expert (Flax NNX)


class Experts(nnx.Module):
    def __init__(self, width: int, experts: int, rngs: nnx.Rngs):
        init = nnx.initializers.lecun_normal()
        self.embed = nnx.Embed(32, width, rngs=rngs)
        self.router = nnx.Linear(width, experts, rngs=rngs)
        self.up = nnx.Param(init(rngs.params(), (experts, width, 2 * width)))
        self.down = nnx.Param(init(rngs.params(), (experts, 2 * width, width)))

    def __call__(self, tokens: Array) -> Array:
        x = self.embed(tokens).reshape(tokens.size, -1)
        weights, chosen = jax.lax.top_k(nnx.softmax(self.router(x)), 2)
        order = jnp.argsort(chosen.ravel())
        sizes = jnp.bincount(chosen.ravel(), length=self.up.shape[0])
        y = jax.lax.ragged_dot(jnp.repeat(x, 2, axis=0)[order], self.up[...], sizes)
        y = jax.lax.ragged_dot(nnx.gelu(y), self.down[...], sizes)
        y = jnp.zeros_like(y).at[order].set(y).reshape(*weights.shape, -1)
        return self.embed.attend(x + jnp.einsum("tk,tkd->td", weights, y)).reshape(
            *tokens.shape, -1
        )


def moe() -> Task:
    text = integers(32, BATCH, 9)
    return nnx_task(partial(Experts, 8, 4), cross_entropy, text[:, :-1], text[:, 1:])


# Graph attention over a batch of edge lists (Flax linen)


class GraphAttention(nn.Module):
    @nn.compact
    def __call__(self, graphs: tuple[Array, Array]) -> Array:
        def attend(nodes: Array, edges: Array) -> Array:
            senders, receivers = edges.T
            scores = (nodes[senders] * nodes[receivers]).sum(-1)
            scores = jnp.exp(scores - jax.ops.segment_max(scores, receivers, len(nodes))[receivers])
            shares = scores / jax.ops.segment_sum(scores, receivers, len(nodes))[receivers]
            return jax.ops.segment_sum(shares[:, None] * nodes[senders], receivers, len(nodes))

        x, edges = graphs
        for _ in range(2):
            x = nn.Dense(8)(x)
            x = nn.tanh(x + jax.vmap(attend)(x, edges))
        return nn.Dense(CLASSES)(x.max(axis=1))


def gnn() -> Task:
    graphs = normal(BATCH, 12, 4), integers(12, BATCH, 24, 2)
    return linen_task(GraphAttention(), cross_entropy, graphs, integers(CLASSES, BATCH))


# Sampling from one attention layer with a key-value cache (jax.numpy)


def decoder() -> Task:
    def loss(params: PyTree, key: Array, batch: Batch) -> tuple[Array, PyTree]:
        def sample(carry: PyTree, position: Array) -> tuple[PyTree, Array]:
            cache, token = carry
            query, entry = jnp.split(params["embed"][token] @ params["attend"], 2, axis=-1)
            cache = jax.lax.dynamic_update_slice_in_dim(cache, entry[:, None], position, 1)
            seen = jnp.arange(cache.shape[1]) <= position
            shares = jax.nn.softmax(jnp.einsum("bd,btd->bt", query, cache), where=seen)
            logits = jnp.einsum("bt,btd,vd->bv", shares, cache, params["embed"])
            token = jax.random.categorical(jax.random.fold_in(key, position), 9 * logits)
            return (cache, token), jnp.take_along_axis(logits, token[:, None], 1)

        start = batch["cache"], jnp.zeros(BATCH, int)
        (cache, _), scores = jax.lax.scan(sample, start, jnp.arange(5, 11))
        return scores.mean() + cache.mean(), key

    params = {"embed": normal(32, 8), "attend": normal(8, 16) / 3}
    return Task(loss, params, {"cache": normal(BATCH, 16, 8)}, jax.random.key(0), forward_only=True)
