"""Models that step through time."""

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
    Task,
    cross_entropy,
    integers,
    linen_task,
    mean_squared_error,
    nnx_task,
    normal,
)

# LSTM (Flax linen)


class LSTM(nn.Module):
    @nn.compact
    def __call__(self, series: Array) -> Array:
        x = nn.RNN(nn.OptimizedLSTMCell(8))(series)
        return nn.Dense(CLASSES)(x[:, -1])


def lstm() -> Task:
    series, labels = normal(BATCH, 12, 6), integers(CLASSES, BATCH)
    return linen_task(LSTM(), cross_entropy, series, labels)


# Viscous Burgers equation, differentiated with respect to the initial state (jax.numpy)


def burgers_step(u: Array, dt: float = 0.05, viscosity: float = 0.5) -> Array:
    """One Euler step on a grid that is periodic in axis 1 and has walls in axis 2."""
    north, south = jnp.roll(u, 1, axis=1), jnp.roll(u, -1, axis=1)
    padded = jnp.pad(u, ((0, 0), (0, 0), (1, 1)), mode="edge")
    laplacian = north + south + padded[:, :, :-2] + padded[:, :, 2:] - 4 * u
    u = u + dt * (viscosity * laplacian - u * (south - north) / 2)
    return u.at[:, :, 0].set(0.0).at[:, :, -1].set(0.0)


def low_pass(u: Array) -> Array:
    """Damps the short waves along the periodic axis."""
    n = u.shape[1]
    gain = jnp.exp(-4 * jnp.fft.rfftfreq(n) ** 2)[:, None]
    return jnp.fft.irfft(jnp.fft.rfft(u, axis=1) * gain, n, axis=1)


def pde() -> Task:
    def loss(initial: Array, state: None, batch: Batch) -> tuple[Array, None]:
        final, _ = jax.lax.scan(lambda u, _: (burgers_step(u), None), initial, length=4)
        return mean_squared_error(low_pass(final), batch["y"]), state

    initial, observed = normal(BATCH, 32, 12), normal(BATCH, 32, 12, seed=1)
    return Task(loss, initial, {"y": observed}, batched_params=True)


# A selective state-space layer, by an associative scan (Flax NNX)


class StateSpace(nnx.Module):
    def __init__(self, width: int, rngs: nnx.Rngs):
        self.embed = nnx.Linear(4, 2 * width, rngs=rngs)
        self.conv = nnx.Conv(
            width, width, (4,), padding="CAUSAL", feature_group_count=width, rngs=rngs
        )
        self.step = nnx.Linear(width, width, rngs=rngs)
        self.norm = nnx.RMSNorm(width, rngs=rngs)
        self.head = nnx.Linear(width, 4, rngs=rngs)

    def __call__(self, series: Array) -> Array:
        x, gate = jnp.split(self.embed(series), 2, axis=-1)
        x = nnx.silu(self.conv(x))
        decay = jnp.exp(-nnx.softplus(self.step(x)))
        _, states = jax.lax.associative_scan(
            lambda a, b: (a[0] * b[0], b[0] * a[1] + b[1]), (decay, (1 - decay) * x), axis=1
        )
        return self.head(self.norm(states * nnx.silu(gate)))


def ssm() -> Task:
    series = normal(BATCH, 17, 4)
    return nnx_task(partial(StateSpace, 8), mean_squared_error, series[:, :-1], series[:, 1:])
