"""One training step of a model, with only its arguments placed on a mesh."""

import jax
import optax
from jax.sharding import NamedSharding

LAYOUTS = ("data", "spatial", "fsdp", "tensor")

# Flax's own scan raises on a sharded time axis before JAX sees it.
BEYOND_REACH = {("lstm", "spatial")}

# A large eps keeps Adam from scaling rounding noise up to a full step.
OPTIMIZER = optax.adamw(1e-3, eps=1e-3)


def batch_spec(task, layout, shape):
    spec = [("x", "y") if layout in ("data", "fsdp") else "x", *[None] * (len(shape) - 1)]
    if layout == "spatial" and task.spatial_axis < len(shape):
        spec[task.spatial_axis] = "y"
    return jax.P(*spec)


def param_spec(task, layout, shape, ways):
    """FSDP shards the longest dim that divides, and tensor parallelism the last."""
    if shape and task.batched_params and layout in ("data", "spatial"):
        return batch_spec(task, layout, shape)
    dims = [dim for dim, size in enumerate(shape) if size % ways == 0]
    chosen = {"fsdp": max(dims, key=shape.__getitem__, default=None), "tensor": len(shape) - 1}.get(
        layout
    )
    return jax.P(*("y" if dim == chosen and dim in dims else None for dim in range(len(shape))))


def step_of(task):
    """The step, which gives the new parameters, moments and state, the loss and the gradients."""

    def step(params, moments, state, batch):
        if task.forward_only:
            loss, state = task.loss(params, state, batch)
            return params, moments, state, loss, params
        (loss, state), grads = jax.value_and_grad(task.loss, has_aux=True)(params, state, batch)
        updates, moments = OPTIMIZER.update(grads, moments, params)
        return optax.apply_updates(params, updates), moments, state, loss, grads

    return step


def arguments(task):
    return task.params, jax.jit(OPTIMIZER.init)(task.params), task.state, task.batch


def prepare(task, layout, mesh):
    """The step, and its arguments placed on `mesh`."""

    def place(tree, spec):
        return jax.tree.map(lambda x: jax.device_put(x, NamedSharding(mesh, spec(x.shape))), tree)

    params, moments, state, batch = arguments(task)
    return step_of(task), (
        *place((params, moments), lambda shape: param_spec(task, layout, shape, mesh.shape["y"])),
        place(state, lambda shape: jax.P()),
        place(batch, lambda shape: batch_spec(task, layout, shape)),
    )
