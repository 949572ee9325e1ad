"""Runs random programs in subprocesses, so that an abort or a hang counts as one failure.

A failure is printed with `batch:index`; `--only batch:index` runs it again with its traceback.
"""

import argparse
import collections
import os
import subprocess
import sys

BATCH = 100

FLAGS = " ".join([
    "--xla_backend_optimization_level=0",  # It saves time.
    "--xla_cpu_experimental_ynn_fusion_type=",  # That library's `max` drops NaNs on one device.
    "--xla_cpu_collective_call_warn_stuck_timeout_seconds=10",
    "--xla_cpu_collective_call_terminate_timeout_seconds=20",  # A hang ends the worker.
])  # fmt: skip


def work(*args, verbose=False):
    return subprocess.run(
        [sys.executable, "-m", "tests.fuzz.worker", *map(str, args)],
        stdout=subprocess.PIPE,
        stderr=None if verbose else subprocess.PIPE,
        text=True,
        env={**os.environ, "XLA_FLAGS": f"{FLAGS} {os.environ.get('XLA_FLAGS', '')}"},
    )


def run_batch(kind, check, batch, first, last, tally, verbose):
    def count(verdict):
        tally[verdict] += 1
        if verdict.startswith("apart: "):
            print(f"{batch}:{first - 1} {verdict}", flush=True)

    while first < last:
        done = work(kind, batch, first, last, check, verbose=verbose)
        program, line = None, ""
        for line in done.stdout.splitlines():
            if line.startswith("try "):
                program, first = f"{batch}:{first} {line[4:]}", first + 1
            elif line.startswith("fail "):
                tally["failed"] += 1
                print(f"FAILED {program}\n    {line[5:]}", flush=True)
            elif line != "sharded":
                count(line)
        if program is None:
            sys.exit(f"The worker did not start:\n{done.stderr}")
        if done.returncode and line.startswith("try "):
            tally["skip: fails on one device"] += 1
        elif done.returncode and work(kind, batch, first - 1, first, "control").returncode:
            count("apart: XLA aborts without the plugin, on one device or on the Auto axis")
        elif done.returncode:
            tally["aborted"] += 1
            cause = [
                line
                for line in (done.stderr or "").splitlines()
                if line.startswith(("F", "Timeout")) or "Error" in line
            ]
            print(f"ABORTED {program}\n    {' '.join(cause[-1:])[:300]}", flush=True)


def main():
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument(
        "--kind",
        choices=("chains", "graphs", "reals", "contexts", "rewrites"),
        default="chains",
        help="what to draw; docs/testing.md describes each kind",
    )
    parser.add_argument(
        "--check", choices=("values", "h100"), default="values", help="run, or compile for GPUs"
    )
    parser.add_argument("--programs", type=int, default=BATCH)
    parser.add_argument("--seed", type=int, default=0, help="the number of the first batch")
    parser.add_argument("--only", metavar="BATCH:INDEX")
    options = parser.parse_args()
    tally = collections.Counter()
    if options.only:
        batch, index = map(int, options.only.split(":"))
        run_batch(options.kind, options.check, batch, index, index + 1, tally, verbose=True)
    else:
        for start in range(0, options.programs, BATCH):
            run_batch(
                options.kind,
                options.check,
                options.seed + start // BATCH,
                0,
                min(BATCH, options.programs - start),
                tally,
                verbose=False,
            )
    print(f"{tally.total()} programs: {dict(tally)}")
    has_checked = any(verdict.startswith(("right", "lowered", "compiled")) for verdict in tally)
    return bool(tally["failed"] or tally["aborted"] or not (has_checked or options.only))


if __name__ == "__main__":
    sys.exit(main())
