"""Trains in two processes of four CPU devices each, and compares with one device.

The image rows are sharded over all eight devices, so the halo between the fourth and the
fifth crosses from one process to the other.
"""

import argparse
import hashlib
import socket
import subprocess
import sys

import jax
import jax.numpy as jnp
import numpy as np
from jax import P, lax

import sharding_rules.install  # noqa: F401


@jax.jit
def step(kernel, images, targets):
    def loss(kernel):
        x = jnp.tanh(lax.conv(images, kernel, (1, 1), "SAME"))
        x = lax.reduce_window(x, -np.inf, lax.max, (1, 1, 3, 3), (1, 1, 1, 1), "SAME")
        return jnp.mean((x - targets) ** 2)

    value, grad = jax.value_and_grad(loss)(kernel)
    return kernel - 0.5 * grad, value


def train(kernel, images, targets):
    losses = []
    for _ in range(5):
        kernel, loss = step(kernel, images, targets)
        losses.append(float(loss))
    return losses


def work(process, port):
    jax.config.update("jax_num_cpu_devices", 4)
    address = f"127.0.0.1:{port}"
    jax.distributed.initialize(
        address, 2, process, cluster_detection_method="deactivate", coordinator_bind_address=address
    )
    rng = np.random.default_rng(0)
    arrays = [
        np.float32(rng.normal(0, 0.5, shape))
        for shape in ((8, 3, 3, 3), (2, 3, 32, 16), (2, 8, 32, 16))
    ]
    expected = train(*arrays)

    mesh = jax.make_mesh((8,), ("rows",))
    specs = P("rows"), P(None, None, "rows"), P(None, None, "rows")
    placed = [
        jax.make_array_from_callback(x.shape, jax.NamedSharding(mesh, spec), x.__getitem__)
        for x, spec in zip(arrays, specs, strict=True)
    ]
    with jax.set_mesh(mesh):
        losses, program = train(*placed), step.lower(*placed).as_text()
    np.testing.assert_allclose(losses, expected, rtol=1e-5)
    # Each process schedules the program by itself, so they must come to the same one.
    digest = hashlib.sha256(program.encode()).hexdigest()[:12]
    figures = " ".join(f"{loss:.5f}" for loss in losses)
    print(f"Process {process} matches one device with program {digest}: {figures}", flush=True)


def launch():
    with socket.create_server(("127.0.0.1", 0)) as probe:
        port = probe.getsockname()[1]
    workers = [
        subprocess.Popen([sys.executable, __file__, "--worker", str(i), str(port)])
        for i in range(2)
    ]
    try:
        sys.exit(any(worker.wait(timeout=300) for worker in workers))
    finally:
        for worker in workers:
            worker.kill()


if __name__ == "__main__":
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--worker", nargs=2, type=int, help=argparse.SUPPRESS)
    worker = parser.parse_args().worker
    work(*worker) if worker else launch()
