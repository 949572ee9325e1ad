"""The command line: `python -m sharding_rules`, with `run`, `rules`, `measure` and `check`."""

import argparse
import contextlib
import dataclasses
import functools
import math
import os
import runpy
import sys
import traceback
from collections.abc import Sequence

import jax

from sharding_rules import Machine, UnsupportedJaxError, enable, pipeline
from sharding_rules.hosts import meshes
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
        "axes", nargs="*", type=_axis, help="the mesh, as in data=8 model=4; by default by hosts"
    )
    check = commands.add_parser("check", help="compare these devices' results with one device's")
    check.add_argument("names", nargs="*", help="only the families whose names hold one of these")
    for command in (measure, check):
        command.add_argument(
            "--distributed",
            nargs="*",
            metavar="ARG",
            help="first join the job's other processes: as JAX finds them in a cluster, or by the "
            "coordinator's HOST:PORT, the number of processes and this one's index",
        )
    options = parser.parse_args(argv)
    if options.command == "run":
        _run(options.script, options.args, options.report)
    elif options.command == "measure":
        _join(options.distributed)
        _measure(dict(options.axes))
    elif options.command == "check":
        _join(options.distributed)
        _check(options.names)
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


def _join(job: Sequence[str] | None) -> None:
    """Starts `jax.distributed`, given the words after `--distributed`."""
    match job:
        case None:
            pass
        case []:
            jax.distributed.initialize()
        case [address, count, index] if count.isdecimal() and index.isdecimal():
            jax.distributed.initialize(
                address, int(count), int(index), cluster_detection_method="deactivate"
            )
        case _:
            sys.exit(
                "sharding_rules: --distributed takes nothing, or HOST:PORT, the number of "
                f"processes and this one's index, but got {' '.join(job)}. Put it last."
            )


def _measure(sizes: dict[str, int]) -> None:
    count = math.prod(sizes.values()) if sizes else jax.device_count()
    if count > jax.device_count():
        sys.exit(f"sharding_rules: the mesh has {count} devices, but JAX has {jax.device_count()}")
    devices = jax.devices()[:count]
    near = meshes.host_size(devices)
    shape = sizes or {"hosts": count // near, "local": near}
    machine = Machine.measure(
        meshes.make_mesh(tuple(shape.values()), tuple(shape), devices=devices)
    )
    if jax.process_index() == 0:
        # With no axes named, it is for any mesh.
        print(machine if sizes else dataclasses.replace(machine, axes={}))


def _check(names: Sequence[str]) -> None:
    # This imports absltest, whose flags must not reach a script that `run` runs.
    from sharding_rules.check import programs, running

    # Where JAX has no accelerator, it checks simulated devices.
    is_stated = jax.config.values["jax_num_cpu_devices"] > 0
    is_stated |= "xla_force_host_platform_device_count" in os.environ.get("XLA_FLAGS", "")
    if not is_stated and not jax.distributed.is_initialized():
        jax.config.update("jax_num_cpu_devices", 8)
    if jax.device_count() == 1:
        sys.exit(
            "sharding_rules: check needs two devices or more, but JAX has one. On several hosts, "
            "pass --distributed."
        )
    families = programs.families(jax.device_count())
    chosen = [each for each in families if not names or any(name in each.name for name in names)]
    if not chosen:
        known = ", ".join(each.name for each in families)
        sys.exit(
            f"sharding_rules: no family has {' or '.join(names)} in its name. There are {known}."
        )
    if not running.check(chosen, running.mesh_of_all()):
        sys.exit(1)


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
