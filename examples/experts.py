"""Trains a dropless mixture of experts that is written for one device, and plans a large one."""

from functools import partial

import jax
import jax.numpy as jnp
import numpy as np
from jax import lax

import sharding_rules


def experts(each, w, x):
    """Each token goes to so many experts. A sort puts the rows of each expert together."""
    gates, chosen = lax.top_k(jax.nn.softmax(x @ w["router"]), each)
    order, sizes = jnp.argsort(chosen.ravel()), jnp.bincount(chosen.ravel(), length=len(w["up"]))
    hidden = jax.nn.gelu(lax.ragged_dot(x[order // each], w["up"], sizes))
    rows = lax.ragged_dot(hidden, w["down"], sizes)[jnp.argsort(order)]
    return jnp.einsum("tkd,tk->td", rows.reshape(len(x), each, -1), gates)


def step(w, x):
    loss, gradient = jax.value_and_grad(lambda w: jnp.mean((experts(2, w, x) - x) ** 2))(w)
    return jax.tree.map(lambda p, g: p - 9 * g, w, gradient), loss


def train(step, w, x):
    losses = []
    for _ in range(3):
        w, loss = step(w, x)
        losses.append(float(loss))
    return losses


def plan():
    """The same step with 64 experts on 64 H100s, which needs no devices."""
    mesh = jax.sharding.AbstractMesh((64,), ("x",), (jax.sharding.AxisType.Explicit,))
    like = partial(jax.ShapeDtypeStruct, dtype=jnp.bfloat16)
    w = {"router": like((4096, 64)), "up": like((64, 4096, 2048)), "down": like((64, 2048, 4096))}
    x = like((64 * 4096, 4096), sharding=jax.NamedSharding(mesh, jax.P("x")))
    with sharding_rules.mode("resolve", machine="h100"):
        return sharding_rules.suggest(step, w, x, mesh=mesh, donate_argnums=0)


if __name__ == "__main__":
    jax.config.update("jax_num_cpu_devices", 8)
    print(found := plan(), found.report.by_collective, sep="\n\n")
    normal = partial(np.random.default_rng(0).standard_normal, dtype=np.float32)
    shapes = {"router": (128, 32), "up": (32, 128, 512), "down": (32, 512, 128)}
    w, x = {name: normal(shape) / 16 for name, shape in shapes.items()}, normal((1024, 128))
    expected = train(jax.jit(step), w, x)

    sharding_rules.enable()
    jax.set_mesh(jax.make_mesh((8,), ("x",)))
    specs = {"router": jax.P(), "up": jax.P("x"), "down": jax.P("x")}
    w, x = jax.device_put((w, x), (specs, jax.P("x")))
    sharded = jax.jit(step, out_shardings=(specs, None))
    np.testing.assert_allclose(train(sharded, w, x), expected, 1e-4)
    print("The losses match one device's:", *(f"{loss:.4f}" for loss in expected))
