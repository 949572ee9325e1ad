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
from benchmarks.suites import SUITES
from benchmarks.training import LAYOUTS

DEVICES = {"scaling": 64, "real": 16, "estimates": 16, "scheduler": 16}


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
    jax.config.update("jax_num_cpu_devices", max(DEVICES.get(suite, 8) for suite in options.suite))
    options.out.mkdir(parents=True, exist_ok=True)
    versions = f"jax {jax.__version__}, Python {platform.python_version()}"
    stored = options.out / "results.json"
    results, measured = json.loads(stored.read_text()) if stored.exists() else {}, {}

    def wanted(name):
        left_out = tuple(f" {layout}" for layout in LAYOUTS if layout not in options.layout)
        return any(text in name for text in options.match) and not name.endswith(left_out)

    for suite in options.suite:
        for name, figures in SUITES[suite](wanted, options.seconds):
            measured.setdefault(suite, {})[name] = figures
            print(f"{suite}: {name}", file=sys.stderr, flush=True)
    if not measured:
        sys.exit(f"Nothing matches {options.match}.")
    results |= measured
    machines = results.setdefault("machines", {})
    for suite in measured:
        devices = "the compiler for H100s" if "h100" in suite else "CPU devices"
        machines[suite] = f"{versions}, and {devices} on {platform.machine()}"
    tables = {s: output.table(s, results[s], machines[s]) for s in SUITES if s in results}
    print("\n\n".join(tables[suite] for suite in measured))
    title = "# Benchmark results\n\nFrom `python -m benchmarks`. Sizes are per device."
    (options.out / "results.md").write_text("\n\n".join([title, *tables.values()]) + "\n")
    stored.write_text(json.dumps(results, indent=1) + "\n")
    if "ops" in measured:
        output.plot(results["ops"], options.out / "ops.png")


if __name__ == "__main__":
    main()
