"""Finds the costliest line of a Flax vision transformer whose image rows are sharded.

Run it from the root of the repository: python -m examples.vit_report [report.html]
"""

import pathlib
import sys

import jax

import sharding_rules
from benchmarks import training
from benchmarks.models import MODELS

jax.config.update("jax_num_cpu_devices", 8)

if __name__ == "__main__":
    mesh = jax.make_mesh((2, 4), ("x", "y"))
    step, args = training.prepare(MODELS["vit"](), "spatial", mesh)
    report = sharding_rules.explain(step, *args)
    print(report.to_text(limit=5))
    line, size = next(iter(report.by_line.items()))
    print(
        f"\nThe costliest line is {line}, with {size} of {report.total_bytes} "
        f"bytes:\n    {line.text}"
    )
    for path in sys.argv[1:]:
        pathlib.Path(path).write_text(report.to_html(), encoding="utf-8")
