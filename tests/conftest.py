import gc
import os

# Optimising machine code takes most of the time and has no bearing on partitioning.
os.environ["XLA_FLAGS"] = f"--xla_backend_optimization_level=0 {os.environ.get('XLA_FLAGS', '')}"
# JAX's caches grow to millions of objects, and walking them takes a tenth of a long run.
gc.set_threshold(50_000, 20, 100)

import jax  # noqa: E402

jax.config.update("jax_num_cpu_devices", 8)
