"""The figures of the built-in machines. docs/estimates.md has their sources."""

import re
from typing import Any

from sharding_rules.cost.links import Link, Torus

COPY_EFFICIENCY = 0.9
"""The share of its memory's nominal bandwidth that a chip reaches. An H100 copied at 3.0 TB/s."""

OVERLAP = 0.9
"""The share of a collective's time that arithmetic can hide. The two contend for memory."""

OVERLAP_FLAGS = (
    "--xla_gpu_enable_latency_hiding_scheduler=true --xla_gpu_enable_pipelined_all_gather=true "
    "--xla_gpu_enable_pipelined_reduce_scatter=true"
)
"""For the GPUs on which XLA does not schedule for overlap by itself, as it does from Hopper on."""

GPU_TRIP = 5e-6
TPU_TRIP = 1e-6
"""The seconds of a loop's trip that computes nothing. Both are nominal: about one launch of a
kernel, and about the latency of a TPU's memory."""

FRAGMENTATION = 0.05
"""The part that a GPU's heap wastes. In XLA's dumps of real-size programs with no loop, it was
mostly a few percent larger than what was live at its peak."""


def _chip(
    tflops: float, efficiency: float, gib: float, tbps: float, host: float, **more: Any
) -> dict[str, Any]:
    return {
        "flops": tflops * 1e12,
        "efficiency": efficiency,
        "memory": gib * 2**30,
        "memory_bandwidth": tbps * 1e12,
        "memory_efficiency": COPY_EFFICIENCY,
        "host_link": Link(host * 1e9, 1e-5),
        "overlap": OVERLAP,
        **more,
    }


def _gpu(
    tflops: tuple[float, ...], efficiency: float, gib: float, tbps: float,
    links: tuple[float, float, float], host_size: int = 8, overlap_flags: str = "",
) -> dict[str, Any]:  # fmt: skip
    """`tflops` has the peak in bf16, fp8, int8, TF32, f32 and f64.

    `links` has the bandwidths within a host, between hosts, and to host memory.
    """
    kinds = ("fp8", "int8", "float32", "highest", "float64")
    return _chip(
        tflops[0], efficiency, gib, tbps, links[2],
        rates={kind: peak / tflops[0] for kind, peak in zip(kinds, tflops[1:], strict=True)},
        link=Link(links[0] * 1e9, 1e-5), network=Link(links[1] * 1e9, 2e-5), host_size=host_size,
        fragmentation=FRAGMENTATION, has_pool=True, trip_seconds=GPU_TRIP,
        overlap_flags=overlap_flags,
    )  # fmt: skip


def _tpu(
    tflops: tuple[float, float, float], efficiency: float, gib: float, tbps: float,
    links: tuple[float, float, float], torus: Torus, pod: int,
) -> dict[str, Any]:  # fmt: skip
    """`tflops` has the peak in bf16, fp8 and int8. Exact f32 takes six passes in bf16."""
    narrow = {"fp8": tflops[1] / tflops[0], "int8": tflops[2] / tflops[0]}
    return _chip(
        tflops[0], efficiency, gib, tbps, links[2],
        rates={**narrow, "high": 1 / 3, "highest": 1 / 6},
        link=Link(links[0] * 1e9, 1e-6, 1e-6), network=Link(links[1] * 1e9, 2e-5),
        torus=torus, host_size=pod, trip_seconds=TPU_TRIP,
    )  # fmt: skip


# These were set from published runs. Each other chip takes that of its nearest relative.
_A100 = 0.75
_H100 = 0.72
_V5E = 0.9
_V5P = 0.9
_V6E = 0.85

_A100_TFLOPS = 312, 312, 624, 156, 19.5, 19.5
_H100_TFLOPS = 990, 1979, 1979, 495, 67, 67
_MI300X_TFLOPS = 1307, 2615, 2615, 654, 163, 163

# A chip that lacks a dtype of 8 bits widens it, and so has the rate of bf16.
CHIPS = {
    "v4": _tpu((275, 275, 275), _V5P, 32, 1.23, (90, 6.25, 16), Torus(3, 64), 4096),
    "v5e": _tpu((197, 197, 394), _V5E, 16, 0.82, (90, 3.125, 16), Torus(2, 256), 256),
    "v5p": _tpu((459, 459, 918), _V5P, 96, 2.46, (180, 6.25, 16), Torus(3, 64), 8960),
    "v6e": _tpu((920, 920, 1840), _V6E, 32, 1.64, (180, 12.5, 32), Torus(2, 256), 256),
    # JAX shows each of a chip's two cores as a device.
    "tpu7x": _tpu((1155, 2300, 1155), _V6E, 96, 3.7, (90, 6.25, 16), Torus(3, 128), 18432),
    "l4": _gpu((121, 242, 242, 60, 30.3, 0.47), _H100, 22, 0.3, (32, 3.125, 32), 8, OVERLAP_FLAGS),
    "a100-40gb": _gpu(_A100_TFLOPS, _A100, 40, 1.555, (300, 25, 32), 8, OVERLAP_FLAGS),
    "a100": _gpu(_A100_TFLOPS, _A100, 80, 2.039, (300, 25, 32), 8, OVERLAP_FLAGS),
    "h100": _gpu(_H100_TFLOPS, _H100, 80, 3.35, (450, 50, 64)),
    "h200": _gpu(_H100_TFLOPS, _H100, 140, 4.8, (450, 50, 64)),
    "b200": _gpu((2250, 4500, 4500, 1100, 75, 37), _H100, 179, 8, (900, 50, 64)),
    "gb200": _gpu((2500, 5000, 5000, 1250, 80, 40), _H100, 185, 8, (900, 50, 225), 72),
    "mi300x": _gpu(_MI300X_TFLOPS, _H100, 192, 5.3, (448, 50, 64), 8, OVERLAP_FLAGS),
    # Measured on 8 devices that share 2 cores. They meet for a collective, which is slow.
    "cpu": {
        "flops": 12e9,
        "memory": 2**40,
        "memory_bandwidth": 7e9,
        "link": Link(2e9, 1e-4),
        "trip_seconds": 5e-7,
    },
}

_MEMORY = r"( \d+gb( hbm\w+)?)?$"
"""What some drivers put after a GPU's name. A PCIe or NVL card has other figures."""

_KINDS = {
    "cpu": r"cpu$", "v4": r"tpu v4$", "v5e": r"tpu v5(e| lite)$", "v5p": r"tpu v5p?$",
    "v6e": r"tpu v6(e| lite)$", "tpu7x": r"tpu7x?$", "l4": r"\bl4$", "a100-40gb": r"a100-sxm.*40gb",
    "a100": r"a100-sxm", "h100": rf"\bh100{_MEMORY}", "h200": rf"\bh200{_MEMORY}",
    "b200": rf"\bb200{_MEMORY}", "gb200": rf"\bgb200{_MEMORY}", "mi300x": r"mi300x",
}  # fmt: skip

_RELATIVES = {
    r"tpu\d": "tpu7x",
    "tpu": "v5p",
    "a100.*40gb": "a100-40gb",
    "a100": "a100",
    r"\bh200": "h200",
    "gb[23]00": "gb200",
    "b[23]00": "b200",
    r"\bmi3\d\d": "mi300x",
    "": "h100",
}


def of_kind(kind: str) -> tuple[str, bool]:
    """Returns the chip of a JAX `device_kind` and True, or the one that stands in and False."""
    for name, pattern in _KINDS.items():
        if re.search(pattern, kind, re.IGNORECASE):
            return name, True
    return next(name for part, name in _RELATIVES.items() if re.search(part, kind, re.I)), False
