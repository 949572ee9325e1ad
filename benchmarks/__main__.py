"""Measures the plugin beside stock Explicit axes, Auto axes and hand-written shard_map.

The devices are simulated on the CPU, so times say little about accelerators; bytes are exact.
"""

import argparse
import json
import pathlib
import platform
import sys

import jax

from benchmarks import output
from benchmarks.models import MODELS
from benchmarks.suites import SUITES
from benchmarks.training import LAYOUTS


def main():
    parser = argparse.ArgumentParser("python -m benchmarks", description=__doc__)
    parser.add_argument("--suite", nargs="+", choices=SUITES, default=list(SUITES))
    parser.add_argument(
        "--match", nargs="+", default=[""], help="only names that hold one of these"
    )
    parser.add_argument("--seconds", type=float, default=1, help="how long to time each comparison")
    parser.add_argument("--layout", nargs="+", choices=LAYOUTS, default=LAYOUTS, help="of models")
    parser.add_argument("--out", type=pathlib.Path, default=pathlib.Path("build/benchmarks"))
    options = parser.parse_args()
    jax.config.update("jax_num_cpu_devices", 64 if "scaling" in options.suite else 8)
    options.out.mkdir(parents=True, exist_ok=True)
    machine = (
        f"jax {jax.__version__}, Python {platform.python_version()}, and CPU devices on "
        f"{platform.machine()}"
    )
    results, tables = (
        {},
        [f"# Benchmark results\n\n`python -m benchmarks` with {machine}. Sizes are per device."],
    )

    def wanted(name):
        left_out = tuple(f" {layout}" for layout in LAYOUTS if layout not in options.layout)
        is_model = name.split()[0] in MODELS
        return any(text in name for text in options.match) and not (
            is_model and name.endswith(left_out)
        )

    for suite in options.suite:
        for name, figures in SUITES[suite](wanted, options.seconds):
            results.setdefault(suite, {})[name] = figures
            print(f"{suite}: {name}", file=sys.stderr, flush=True)
        if suite in results:
            tables.append(output.table(suite, results[suite]))
    if not results:
        sys.exit(f"Nothing matches {options.match}.")
    print(text := "\n\n".join(tables))
    (options.out / "results.md").write_text(text + "\n")
    (options.out / "results.json").write_text(
        json.dumps({"machine": machine, **results}, indent=1) + "\n"
    )
    if "ops" in results:
        output.plot(results["ops"], options.out / "ops.png")


if __name__ == "__main__":
    main()
