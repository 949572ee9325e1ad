"""Runs a Pallas kernel sharded with no annotation, and checks it under every layout."""

import jax
import jax.numpy as jnp
import numpy as np
from jax import P
from jax.experimental import pallas as pl

import sharding_rules
import sharding_rules.install
from sharding_rules.testing import check_rule

jax.config.update("jax_num_cpu_devices", 8)


def rms_norm_kernel(x_ref, scale_ref, out_ref):
    x = x_ref[...]
    out_ref[...] = x * scale_ref[...] / jnp.sqrt(jnp.mean(x * x, -1, keepdims=True) + 1e-6)


def rms_norm(x, scale):
    """Each step of the grid takes two whole rows, so the rows may be sharded."""
    rows = pl.BlockSpec((2, x.shape[1]), lambda step: (step, 0))
    return pl.pallas_call(
        rms_norm_kernel,
        jax.ShapeDtypeStruct(x.shape, x.dtype),
        grid=len(x) // 2,
        in_specs=[rows, pl.BlockSpec(scale.shape, lambda step: (0,))],
        out_specs=rows,
        interpret=True,
    )(x, scale)


if __name__ == "__main__":
    rng = np.random.default_rng(0)
    x, scale = rng.random((16, 32), np.float32), rng.random(32, np.float32)
    print(f"The rule holds under all {check_rule(rms_norm, x, scale)} layouts.\n")
    with jax.set_mesh(jax.make_mesh((2, 4), ("x", "y"))):
        print(sharding_rules.explain(rms_norm, jax.device_put(x, P("x", "y")), scale))
