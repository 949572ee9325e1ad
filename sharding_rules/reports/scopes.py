"""Adds up a program's traffic, time and memory by `jax.named_scope`, as Linen's modules open."""

import collections
import re
from collections.abc import Sequence
from typing import NamedTuple

from sharding_rules.diagnostics import folding
from sharding_rules.pipeline import Program
from sharding_rules.private import core, source_info_util
from sharding_rules.reports.costed_ops import CostedOp

_NOT_A_LAYER = re.compile(
    r"(reshard_for_|sharding_rules_).*"  # ours
    r"|jit\(.*\)|checkpoint|rematted_computation|shard_map"  # JAX's, for its transforms
    r"|[\w.]*(,[\w.]*)*->[\w.]*|[a-zA-Z.]+(,[a-zA-Z.]+)+"  # that of an einsum
)


class Scope(NamedTuple):
    """What the ops of one scope cost a device, apart from those of the scopes within it.

    Attributes:
        name: Its path, such as "layers_*/mlp". A `*` stands for the numbers of repeated layers.
        bytes: What the device receives.
        seconds: Its time, less hidden communication.
        memory: The bytes of its values that are in use at the program's peak.
    """

    name: str
    bytes: int
    seconds: float
    memory: int


def path(equations: Sequence[core.JaxprEqn]) -> str:
    """Returns the user's scopes round an op. `equations` are its own, and then those round it."""
    entries = (entry for eqn in equations[::-1] for entry in eqn.source_info.name_stack.stack)
    names = (entry.name for entry in entries if isinstance(entry, source_info_util.Scope))
    return "/".join(name for name in names if not _NOT_A_LAYER.fullmatch(name))


def of(program: Program, ops: Sequence[CostedOp]) -> list[Scope]:
    """Returns the scopes, the slowest first; none if the program has none. `ops` are its own."""
    received = collections.defaultdict[str, float](float)
    seconds = collections.defaultdict[str, float](float)
    memory = collections.defaultdict[str, float](float)
    for costed in ops:
        name = path(costed.equations)
        received[name] += costed.bytes * costed.is_counted
        seconds[name] += costed.exposed_time.total * costed.is_timed
    for buffer in program.memory.at_peak():
        origin = program.reading.origins[program.reading.maker(buffer.value)]
        if origin.eqn:
            memory[path([origin.eqn, *origin.outer[::-1]])] += buffer.bytes
    names = list(dict.fromkeys([*received, *memory]))
    if not any(names):
        return []
    found = []
    for same in folding.grouped(names, folding.stem):
        sums = [sum(column[name] for name in same) for column in (received, seconds, memory)]
        name = folding.common_name(same) or "(no scope)"
        found.append(Scope(name, round(sums[0]), sums[1], round(sums[2])))
    return sorted((scope for scope in found if any(scope[1:])), key=lambda scope: -scope.seconds)
