"""The command line: `python -m sharding_rules run script.py`, `... rules` and `... measure`."""

import argparse
import contextlib
import functools
import math
import os
import runpy
import sys
import traceback
from collections.abc import Sequence

import jax

from sharding_rules import Machine, UnsupportedJaxError, enable, pipeline
from sharding_rules.reports import catalogue, explain, tabulate, text
from sharding_rules.reports.report import Report


def main(argv: Sequence[str] | None = None) -> None:
    parser = argparse.ArgumentParser("python -m sharding_rules")
    commands = parser.add_subparsers(dest="command", required=True)
    run = commands.add_parser("run", help="run an unedited script with the plugin on")
    run.add_argument(
        "--report",
        action="store_true",
        help="print a report on each compiled program that moves anything",
    )
    run.add_argument("script")
    run.add_argument("args", nargs=argparse.REMAINDER, help="the script's own arguments")
    rules = commands.add_parser("rules", help="list each primitive with its rule")
    rules.add_argument("--markdown", action="store_true", help="as the manual's page")
    measure = commands.add_parser("measure", help="time these devices, and print their Machine")
    measure.add_argument(
        "axes", nargs="*", type=_axis, help="the mesh, as in data=8 model=4; by default one axis x"
    )
    measure.add_argument(
        "--distributed", action="store_true", help="first call jax.distributed.initialize()"
    )
    options = parser.parse_args(argv)
    if options.command == "run":
        _run(options.script, options.args, options.report)
    elif options.command == "measure":
        _measure(dict(options.axes), options.distributed)
    elif options.markdown:
        print(catalogue.markdown(), end="")
    else:
        with contextlib.suppress(BrokenPipeError):
            print(catalogue.text(), flush=True)


def _axis(text: str) -> tuple[str, int]:
    name, _, size = text.partition("=")
    if not (name and size.isdecimal() and int(size)):
        raise argparse.ArgumentTypeError(
            f"an axis is a name and a size, as in data=8, not {text!r}"
        )
    return name, int(size)


def _measure(sizes: dict[str, int], distributed: bool) -> None:
    if distributed:
        jax.distributed.initialize()
    sizes = sizes or {"x": jax.device_count()}
    if (count := math.prod(sizes.values())) > jax.device_count():
        sys.exit(f"sharding_rules: the mesh has {count} devices, but JAX has {jax.device_count()}")
    machine = Machine.measure(jax.make_mesh(tuple(sizes.values()), tuple(sizes)))
    if jax.process_index() == 0:
        print(machine)


def _run(script: str, args: Sequence[str], report: bool) -> None:
    if not os.path.isfile(script):
        sys.exit(f"sharding_rules: no such script: {script}")
    try:
        enable()
    except (UnsupportedJaxError, ValueError) as error:
        sys.exit(f"sharding_rules: {error}")
    sys.argv = [script, *args]
    sys.path[0] = os.path.dirname(os.path.realpath(script))
    with contextlib.ExitStack() as stack:
        found: list[tuple[str, Report]] = []
        if report:
            stack.enter_context(pipeline.listening(functools.partial(_collect, found)))
        try:
            runpy.run_path(script, run_name="__main__")
        except Exception as error:
            frames = error.__traceback__
            while frames and frames.tb_frame.f_code.co_filename != script:
                frames = frames.tb_next
            traceback.print_exception(type(error), error, frames)
            sys.exit(1)
        finally:
            if report:
                _print(found)


def _collect(found: list[tuple[str, Report]], name: str, program: pipeline.Program) -> None:
    if any(tabulate.rows(program)):
        found.append((name, explain.of_program(program)))


def _print(found: list[tuple[str, Report]]) -> None:
    """The total, and then each program by itself, the one that receives most first."""
    print(text.headline(Report([row for _, report in found for row in report.rows])))
    for name, report in sorted(found, key=lambda entry: -entry[1].total_bytes):
        print(f"\n== {name} ==\n{report}")


if __name__ == "__main__":
    main()
