"""Devices that XLA can compile for, though the machine has none of them."""

import functools
import importlib.util
import pkgutil

from jax.experimental import topologies

GPUS_PER_HOST = 8

_H100 = """
platform_name: "CUDA"
device_description_str: "NVIDIA H100 80GB HBM3"
gpu_device_info {
  name: "NVIDIA H100 80GB HBM3"
  cuda_compute_capability { major: 9 feature_extension: ACCELERATED_FEATURES }
  core_count: 132 fpus_per_core: 128 clock_rate_ghz: 1.98
  device_memory_size: 84942979072 memory_bandwidth: 3352320000000 l2_cache_size: 52428800
  threads_per_warp: 32 threads_per_block_limit: 1024 threads_per_core_limit: 2048
  thread_dim_limit_x: 1024 thread_dim_limit_y: 1024 thread_dim_limit_z: 64
  block_dim_limit_x: 2147483647 block_dim_limit_y: 65535 block_dim_limit_z: 65535
  shared_memory_per_block: 49152 shared_memory_per_block_optin: 232448
  shared_memory_per_core: 233472 max_blocks_per_multiprocessor: 32
  registers_per_block_limit: 65536 registers_per_core_limit: 65536
  driver_version: "13.0.0" runtime_version: "13.2.0" dnn_version: "9.23.0" cub_version: "3.1.2"
  device_interconnect_info { active_links: 18 }
}
"""
"""The published figures of an H100 SXM, as XLA's `GpuTargetConfigProto`."""


def has_gpu_compiler():
    """Whether one of JAX's CUDA plugins is installed. It needs no GPU and no driver."""
    found = importlib.util.find_spec("jax_plugins")
    plugins = pkgutil.iter_modules(found.submodule_search_locations) if found else ()
    return any(plugin.name.startswith("xla_cuda") for plugin in plugins)


@functools.cache
def h100s(count):
    """Devices that can only be compiled for, in hosts of eight."""
    hosts, each = max(count // GPUS_PER_HOST, 1), min(count, GPUS_PER_HOST)
    shape = f"{hosts}x1x{each}"
    return topologies.get_topology_desc("", "cuda", target_config=_H100, topology=shape).devices
