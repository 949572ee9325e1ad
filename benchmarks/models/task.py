"""What a model must supply to be trained in any layout."""

import itertools
import math
from collections.abc import Callable
from dataclasses import dataclass
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np
import optax
from flax import linen as nn
from flax import nnx
from jax import Array

PyTree = Any
Batch = dict[str, Any]
Criterion = Callable[[Array, Array], Array]

BATCH = 16
CLASSES = 10


@dataclass(frozen=True)
class Task:
    """A model, one batch for it and its loss.

    Attributes:
        loss: Maps `(params, state, batch)` to `(scalar, new_state)`.
        params: The arrays that are differentiated and updated.
        batch: Inputs and targets, each with a leading batch dimension.
        state: Everything else that a step carries, such as statistics and keys.
        spatial_axis: The first spatial or sequence dimension of the inputs.
        batched_params: Whether `params` holds one entry per example.
        forward_only: Whether to evaluate `loss` without differentiating it.
    """

    loss: Callable[[PyTree, PyTree, Batch], tuple[Array, PyTree]]
    params: PyTree
    batch: Batch
    state: PyTree = None
    spatial_axis: int = 1
    batched_params: bool = False
    forward_only: bool = False


def normal(*shape: int, seed: int = 0) -> np.ndarray:
    return np.random.default_rng(seed).standard_normal(shape, dtype=np.float32)


def integers(high: int, *shape: int, seed: int = 1) -> np.ndarray:
    return np.random.default_rng(seed).integers(high, size=shape, dtype=np.int32)


def cross_entropy(logits: Array, labels: Array) -> Array:
    return optax.softmax_cross_entropy_with_integer_labels(logits, labels).mean()


def mean_squared_error(predictions: Array, targets: Array) -> Array:
    return jnp.mean((predictions - targets) ** 2)


def initialise(init: Callable[[], tuple[PyTree, PyTree]]) -> tuple[PyTree, PyTree]:
    """The `(params, state)` that `init` returns, with the parameters drawn by NumPy.

    Stock initialisers are slow to compile, and their zero biases and unit scales
    would hide an error in how those parameters are split across devices.
    """
    seeds = itertools.count(100)

    def draw(leaf: jax.ShapeDtypeStruct) -> np.ndarray:
        fan_in = max(math.prod(leaf.shape[:-1]), 4)
        return normal(*leaf.shape, seed=next(seeds)) / math.sqrt(fan_in)

    return jax.tree.map(draw, jax.eval_shape(init)[0]), jax.jit(lambda: init()[1])()


def nnx_task(make: Callable[..., nnx.Module], criterion: Criterion, x: PyTree, y: PyTree) -> Task:
    """The task of minimising `criterion(model(x), y)` for `model = make(rngs=...)`."""

    def split() -> tuple[nnx.GraphDef, PyTree, PyTree]:
        return nnx.split(make(rngs=nnx.Rngs(0)), nnx.Param, ...)

    graph = jax.eval_shape(split)[0]
    params, state = initialise(lambda: split()[1:])

    def loss(params: PyTree, state: PyTree, batch: Batch) -> tuple[Array, PyTree]:
        model = nnx.merge(graph, params, state, copy=True)
        value = criterion(model(batch["x"]), batch["y"])
        return value, nnx.state(model, nnx.Not(nnx.Param))

    return Task(loss, params, {"x": x, "y": y}, state)


def linen_task(model: nn.Module, criterion: Criterion, x: PyTree, y: PyTree) -> Task:
    """The task of minimising `criterion(model(x), y)`."""

    def init() -> tuple[PyTree, PyTree]:
        variables = model.init(jax.random.key(0), x)
        return variables.pop("params"), variables

    def loss(params: PyTree, state: PyTree, batch: Batch) -> tuple[Array, PyTree]:
        variables = {"params": params, **state}
        outputs, state = model.apply(variables, batch["x"], mutable="batch_stats")
        return criterion(outputs, batch["y"]), state

    params, state = initialise(init)
    return Task(loss, params, {"x": x, "y": y}, state)
