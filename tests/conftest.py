import gc
import os

# Optimising machine code, and splitting it among threads, take most of the time and have no
# bearing on partitioning.
FLAGS = "--xla_backend_optimization_level=0 --xla_cpu_parallel_codegen_split_count=1"
os.environ["XLA_FLAGS"] = f"{FLAGS} {os.environ.get('XLA_FLAGS', '')}"
# JAX's caches grow to millions of objects, and walking them takes a tenth of a long run.
gc.set_threshold(50_000, 20, 100)

import jax  # noqa: E402

jax.config.update("jax_num_cpu_devices", 8)
