"""Trains a conv net on handwritten digits, with image rows and kernels sharded over 8 devices.

The model is written as for one device. Only `main` knows about the mesh.
"""

import argparse
import itertools
import sys

import jax
import jax.numpy as jnp
import numpy as np
from jax import P, lax
from sklearn.datasets import load_digits
from tqdm import tqdm

import sharding_rules

jax.config.update("jax_num_cpu_devices", 8)

BATCH, HELD_OUT, COMPARED = 64, 360, 5
PARAMS = {
    "conv1": ((3, 3, 1, 16), P(None, None, None, "y")),
    "conv2": ((3, 3, 16, 32), P(None, None, None, "y")),
    "dense": ((288, 10), P("y", None)),
}


def conv(x, kernel, padding):
    return lax.conv_general_dilated(
        x, kernel, (1, 1), padding, dimension_numbers=("NHWC", "HWIO", "NHWC")
    )


def layers(params, x):
    """Each layer's name and output."""
    yield "images", x
    yield "conv, SAME", (x := jax.nn.relu(conv(x, params["conv1"], "SAME")))
    yield "conv, VALID", (x := jax.nn.relu(conv(x, params["conv2"], "VALID")))
    yield (
        "max pool 3/2",
        (x := lax.reduce_window(x, -np.inf, lax.max, (1, 3, 3, 1), (1, 2, 2, 1), "SAME")),
    )
    yield "flatten", (x := x.reshape(len(x), -1))
    yield "logits", x @ params["dense"]


@jax.jit
def predict(params, images):
    return dict(layers(params, images))["logits"]


@jax.jit
def step(params, velocity, images, labels):
    def loss(params):
        return -jax.nn.log_softmax(predict(params, images))[jnp.arange(len(labels)), labels].mean()

    value, grads = jax.value_and_grad(loss)(params)
    velocity = jax.tree.map(lambda v, g: 0.9 * v + g, velocity, grads)
    return jax.tree.map(lambda p, v: p - 0.03 * v, params, velocity), velocity, value


def train(params, batches):
    """Yields the parameters and the loss after each step."""
    velocity = jax.tree.map(jnp.zeros_like, params)
    for images, labels in batches:
        params, velocity, loss = step(params, velocity, images, labels)
        yield params, float(loss)


def main():
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--steps", type=int, default=400)
    steps = max(parser.parse_args().steps, COMPARED)

    rng, digits = np.random.default_rng(0), load_digits()
    images, labels = np.float32(digits.images[..., None] / 16), np.int32(digits.target)
    test, pool = np.split(rng.permutation(len(images)), [HELD_OUT])
    batches = [(images[rows], labels[rows]) for rows in rng.choice(pool, (steps, BATCH))]
    params = {
        name: np.float32(rng.normal(0, np.sqrt(2 / np.prod(shape[:-1])), shape))
        for name, (shape, _) in PARAMS.items()
    }
    expected = [loss for _, loss in itertools.islice(train(params, batches), COMPARED)]

    jax.set_mesh(jax.make_mesh((2, 4), ("x", "y")))
    params = {name: jax.device_put(params[name], spec) for name, (_, spec) in PARAMS.items()}
    held_out = jax.device_put(images[test], P("x", "y"))
    try:
        predict(params, held_out)
    except sharding_rules.ShardingTypeError as error:
        print(f"Stock JAX refuses:\n  {str(error).split('. ')[0]}.\n")

    sharding_rules.enable()  # or, at the top of the file: import sharding_rules.install
    print("With sharding_rules, the layers' types are:")
    for name, x in layers(params, held_out):
        print(f"  {name:14}{jax.typeof(x).str_short(short_dtypes=True)}")

    placed = (jax.device_put(batch, (P("x", "y"), P("x"))) for batch in batches)
    history = list(tqdm(train(params, placed), "Training", total=steps))
    losses = [loss for _, loss in history[:COMPARED]]
    accuracy = np.mean(np.argmax(predict(history[-1][0], held_out), 1) == labels[test])
    print("\nFirst losses on one device:", *(f"{loss:.5f}" for loss in expected))
    print("First losses on 8 devices: ", *(f"{loss:.5f}" for loss in losses))
    print(f"Test accuracy: {accuracy:.1%} of {HELD_OUT} images")
    if not np.allclose(losses, expected, rtol=1e-4):
        sys.exit("The losses differ.")


if __name__ == "__main__":
    main()
