"""Convolutional networks, from the stock layers of Flax and Equinox."""

from functools import partial

import equinox as eqx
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
    initialise,
    integers,
    linen_task,
    mean_squared_error,
    nnx_task,
    normal,
)

# ResNet (Flax linen)


class ResidualBlock(nn.Module):
    features: int
    stride: int

    @nn.compact
    def __call__(self, x: Array) -> Array:
        conv = partial(nn.Conv, self.features, use_bias=False)
        norm = partial(nn.BatchNorm, use_running_average=False, momentum=0.9)
        y = nn.relu(norm()(conv((3, 3), self.stride)(x)))
        y = norm()(conv((3, 3))(y))
        if x.shape != y.shape:
            x = norm()(conv((1, 1), self.stride)(x))
        return nn.relu(x + y)


class ResNet(nn.Module):
    @nn.compact
    def __call__(self, images: Array) -> Array:
        x = nn.Conv(8, (7, 7), 2, padding=3, use_bias=False)(images)
        x = nn.relu(nn.BatchNorm(use_running_average=False, momentum=0.9)(x))
        x = nn.max_pool(x, (3, 3), strides=(2, 2), padding="SAME")
        x = ResidualBlock(8, stride=1)(x)
        x = ResidualBlock(16, stride=2)(x)
        return nn.Dense(CLASSES)(x.mean(axis=(1, 2)))


def resnet() -> Task:
    images, labels = normal(BATCH, 32, 32, 3), integers(CLASSES, BATCH)
    return linen_task(ResNet(), cross_entropy, images, labels)


# U-Net (Flax NNX)


class ConvNormAct(nnx.Module):
    def __init__(self, inputs: int, outputs: int, rngs: nnx.Rngs):
        self.conv = nnx.Conv(inputs, outputs, (3, 3), rngs=rngs)
        self.norm = nnx.GroupNorm(outputs, num_groups=2, rngs=rngs)

    def __call__(self, x: Array) -> Array:
        return nnx.silu(self.norm(self.conv(x)))


class UNet(nnx.Module):
    def __init__(self, rngs: nnx.Rngs):
        self.down1 = ConvNormAct(3, 8, rngs)
        self.down2 = ConvNormAct(8, 8, rngs)
        self.upsample = nnx.ConvTranspose(8, 8, (4, 4), strides=(2, 2), rngs=rngs)
        self.up = ConvNormAct(16, 8, rngs)
        self.head = nnx.Conv(16, 3, (1, 1), rngs=rngs)

    def __call__(self, images: Array) -> Array:
        full = self.down1(images)
        half = self.down2(nnx.avg_pool(full, (2, 2), strides=(2, 2)))
        quarter = nnx.avg_pool(half, (2, 2), strides=(2, 2))
        x = self.up(jnp.concatenate([self.upsample(quarter), half], axis=-1))
        x = jax.image.resize(x, full.shape, "bilinear")
        return self.head(jnp.concatenate([x, full], axis=-1))


def unet() -> Task:
    images, targets = normal(BATCH, 16, 16, 3), normal(BATCH, 16, 16, 3, seed=1)
    return nnx_task(UNet, mean_squared_error, images, targets)


# ConvNeXt block with a MobileNet squeeze-and-excite gate (Flax NNX)


class ConvNeXt(nnx.Module):
    def __init__(self, width: int, rngs: nnx.Rngs):
        self.stem = nnx.Conv(3, width, (2, 2), strides=2, rngs=rngs)
        self.depthwise = nnx.Conv(width, width, (7, 7), feature_group_count=width, rngs=rngs)
        self.norm = nnx.LayerNorm(width, rngs=rngs)
        self.up = nnx.Linear(width, 4 * width, rngs=rngs)
        self.down = nnx.Linear(4 * width, width, rngs=rngs)
        self.gate = nnx.Conv(width, width, (1, 1), rngs=rngs)
        self.drop_path = nnx.Dropout(0.25, broadcast_dims=(1, 2, 3), rngs=rngs)
        self.head = nnx.Linear(width, CLASSES, rngs=rngs)

    def __call__(self, images: Array) -> Array:
        x = self.stem(images)
        y = self.down(nnx.gelu(self.up(self.norm(self.depthwise(x)))))
        y = y * nnx.sigmoid(self.gate(y.mean(axis=(1, 2), keepdims=True)))
        return self.head((x + self.drop_path(y)).mean(axis=(1, 2)))


def convnext() -> Task:
    images, labels = normal(BATCH, 32, 16, 3), integers(CLASSES, BATCH)
    return nnx_task(partial(ConvNeXt, 8), cross_entropy, images, labels)


# Audio classifier, written for one example and mapped over the batch (Equinox)


class AudioNet(eqx.Module):
    stem: eqx.nn.Conv1d
    pool: eqx.nn.MaxPool1d
    dilated: list[eqx.nn.Conv1d]
    dropout: eqx.nn.Dropout
    head: eqx.nn.Linear

    def __init__(self, width: int, key: Array):
        keys = jax.random.split(key, 4)
        self.stem = eqx.nn.Conv1d(2, width, 9, stride=2, padding=4, key=keys[0])
        self.pool = eqx.nn.MaxPool1d(2, stride=2)
        self.dilated = [
            eqx.nn.Conv1d(width, width, 3, dilation=rate, padding=rate, key=key)
            for rate, key in zip((2, 4), keys[1:3], strict=True)
        ]
        self.dropout = eqx.nn.Dropout(0.2)
        self.head = eqx.nn.Linear(width, CLASSES, key=keys[3])

    def __call__(self, waveform: Array, key: Array) -> Array:
        x = self.pool(jax.nn.gelu(self.stem(waveform)))
        for conv in self.dilated:
            x = x + jnp.tanh(conv(x))
        return self.head(self.dropout(x, key=key).mean(axis=-1))


def audio() -> Task:
    def split() -> tuple[PyTree, PyTree]:
        return eqx.partition(AudioNet(8, jax.random.key(0)), eqx.is_array)

    static = eqx.filter_eval_shape(split)[1]
    params, key = initialise(lambda: (split()[0], jax.random.key(1)))
    batch = {"x": normal(BATCH, 2, 128), "y": integers(CLASSES, BATCH)}

    def loss(params: PyTree, key: Array, batch: Batch) -> tuple[Array, Array]:
        key, dropout_key = jax.random.split(key)
        keys = jax.random.split(dropout_key, len(batch["x"]))
        logits = jax.vmap(eqx.combine(params, static))(batch["x"], keys)
        return cross_entropy(logits, batch["y"]), key

    return Task(loss, params, batch, key, spatial_axis=2)
