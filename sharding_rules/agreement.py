"""Checks that the processes of a job schedule a program alike, since otherwise they would hang.

The first process to lower a program leaves its settings in the coordinator's store, and each later
one compares its own with those. None waits for another, so one may still lower a program alone.
"""

import collections
import functools
import hashlib
import json
import pathlib

import jax
import jaxlib
from jax.sharding import Mesh

from sharding_rules import private, settings
from sharding_rules.cost.machine import Machine
from sharding_rules.errors import ScheduleError
from sharding_rules.private import ClosedJaxpr

_lowered_under: dict[str, list[str]] = collections.defaultdict(list)
"""For each program, the different settings under which this process has lowered it, in order."""


def check(name: str, jaxpr: ClosedJaxpr, mesh: Mesh, machine: Machine) -> None:
    """Raises `ScheduleError` if another process has lowered this program under other settings."""
    client = private.distributed_client()
    processes = sorted({device.process_index for device in mesh.devices.flat})
    if client is None or len(processes) < 2 or settings.current().only_plans:
        return
    program = _program_key(name, jaxpr, processes)
    own = _settings_of_process(machine)
    text = json.dumps(own)
    # All may lower it for several machines in turn. Each turn is compared with the same turn.
    if text not in _lowered_under[program]:
        _lowered_under[program].append(text)
    key = f"sharding_rules/{program}/{_lowered_under[program].index(text)}"
    try:
        client.key_value_set(key, json.dumps([jax.process_index(), own]))
    except jax.errors.JaxRuntimeError as error:
        if "ALREADY_EXISTS" not in str(error):
            raise
        process, first = json.loads(client.key_value_try_get(key))
        if first != own:
            # A process that mends its settings and tries again is still on the same turn.
            _lowered_under[program].remove(text)
            raise _disagreement(name, own, process, first) from None


def _program_key(name: str, jaxpr: ClosedJaxpr, processes: list[int]) -> str:
    """What tells a program from others, and does not depend on the settings."""
    body = private.opened(jaxpr)
    types = [str(atom.aval) for atom in (*body.invars, *body.outvars)]
    return hashlib.sha256(json.dumps([name, types, processes]).encode()).hexdigest()


def _settings_of_process(machine: Machine) -> dict[str, str]:
    """All that a schedule depends on besides the program, by the names that an error uses."""
    current = settings.current()
    return {
        "mode": current.mode,
        "schedule": str(current.schedule),
        "memory_limit": str(current.memory_limit),
        "machine.usable_memory": str(machine.usable_memory),
        **{f"machine.{field}": _text(value) for field, value in vars(machine).items()},
        "sharding_rules": source_digest(),
        "jax": jax.__version__,
        "jaxlib": jaxlib.__version__,
    }


@functools.cache
def source_digest() -> str:
    """Tells apart two versions of the package, even clones that state the same number."""
    digest = hashlib.sha256()
    for path in sorted(pathlib.Path(__file__).parent.rglob("*.py")):
        digest.update(path.read_bytes())
    return digest.hexdigest()[:12]


def _text(value: object) -> str:
    return repr(sorted(value.items()) if isinstance(value, dict) else value)


def _disagreement(
    name: str, own: dict[str, str], process: int, first: dict[str, str]
) -> ScheduleError:
    differing = [field for field in own if own[field] != first.get(field)]
    if "machine.name" in differing:  # then its figures need not be listed
        differing = [f for f in differing if f == "machine.name" or not f.startswith("machine.")]
    lines = [f"  {f} is {own[f]} here, and {first.get(f)} there\n" for f in differing]
    return ScheduleError(
        f"Process {jax.process_index()} would schedule {name} otherwise than process {process}, "
        f"and the job would hang:\n{''.join(lines)}"
        "Give every process the same versions, the same SHARDING_RULES_MODE, "
        "SHARDING_RULES_MACHINE and XLA_CLIENT_MEM_FRACTION, and the same "
        "sharding_rules.mode(...) round the call."
    )
