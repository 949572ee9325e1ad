"""Reads the text of a compiled XLA module: its instructions, their sizes and source lines."""

import dataclasses
import math
import re
from collections.abc import Iterator

from sharding_rules.diagnostics.source import SourceLine
from sharding_rules.planning import routes
from sharding_rules.planning.layout import Grid

_HEADER = re.compile(r"(?:ENTRY )?(%[\w.-]+) \(.*\{$")
_INSTRUCTION = re.compile(r"\s+(?:ROOT )?(%[\w.-]+) = (.+?) ([a-z][\w-]*)\((.*)")
_NAME = re.compile(r"%[\w.-]+")
_ARRAY = re.compile(r"\b([a-z]+)(\d*)(\w*)\[([\d,]*)\]")


@dataclasses.dataclass
class Op:
    """One instruction.

    Attributes:
        result: Its result's type, with the layout.
        rest: Its operands and attributes.
        stack: Its source lines, innermost first; empty if the compiler made it up.
        runs: How often it runs. A loop of unknown length counts once.
        caller: The instruction that calls its computation, such as a fusion.
    """

    name: str
    result: str
    opcode: str
    rest: str
    stack: list[SourceLine]
    runs: int = 0
    caller: "Op | None" = None

    @property
    def operands(self) -> list[str]:
        return _NAME.findall(self.rest.partition(")")[0])

    @property
    def jax_op(self) -> str:
        """The primitive that it was lowered from, if known."""
        found = re.search(r'op_name="(?:[^"]*/)?([^"/]*)"', self.rest)
        return found[1] if found else ""


class Module:
    def __init__(self, text: str) -> None:
        found = re.search(r"num_partitions=(\d+)", text)
        self._devices = int(found[1]) if found else 1
        stacks = _stacks(text)
        computations: dict[str, list[Op]] = {}
        body: list[Op] = []
        for line in text.splitlines():
            if header := _HEADER.match(line):
                body = computations[header[1]] = []
            elif match := _INSTRUCTION.match(line):
                frame = re.search(r"stack_frame_id=(\d+)", line)
                name, result, opcode, rest = match.groups()
                body.append(
                    Op(name, result, opcode, rest, stacks.get(int(frame[1]), []) if frame else [])
                )
        self.ops = {op.name: op for ops in computations.values() for op in ops}
        for op in body:  # the entry comes last, and every computation before its callers
            op.runs = 1
        for op in reversed(self.ops.values()):
            trips = re.search(r'"known_trip_count":\{"n":"(\d+)"', op.rest)
            for callee in _NAME.findall(op.rest):
                for inner in computations.get(callee, ()):
                    inner.runs += op.runs * (int(trips[1]) if trips else 1)
                    inner.caller = op

    def collectives(self) -> Iterator[tuple[Op, str, float]]:
        """Each collective, its kind, and the bytes that a device receives over all its runs."""
        for op in self.ops.values():
            if (kind := op.opcode.removesuffix("-start")) not in routes.COLLECTIVES:
                continue
            result = op.result
            if kind != op.opcode:  # its result is a tuple of buffers; the "-done" has the real one
                result = next(
                    (o.result for o in self.users(op) if o.opcode.endswith("-done")), result
                )
            share = routes.step(
                Grid({"group": self._group_size(op)}), kind, ("group",), (), ()
            ).share
            yield op, kind, op.runs * share * size_of(result)

    def users(self, op: Op) -> Iterator[Op]:
        return (
            other
            for other in self.ops.values()
            if op.name in other.rest and op.name in other.operands
        )

    def _group_size(self, op: Op) -> int:
        groups = op.rest.partition("replica_groups=")[2]
        if listed := re.match(r"\{\{([^}]+)\}", groups):
            return len(listed[1].split(","))
        if iota := re.match(r"\[\d+,(\d+)\]", groups):
            return int(iota[1])
        if mesh := re.match(r"mesh\[([^]]*)\][^{]*\{([^}]*)\}", groups):
            sizes = dict(re.findall(r"'([^']+)'=(\d+)", mesh[1]))
            parts = re.findall(r"'([^']+)'(?::\(\d+\)(\d+))?", mesh[2])
            return math.prod(int(part or sizes[axis]) for axis, part in parts)
        return self._devices


def size_of(result: str) -> int:
    """The bytes in an HLO type, which may be a tuple."""
    return sum(
        math.prod(map(int, filter(None, dims.split(",")))) * max(int(bits or 8), 8) // 8
        for name, bits, _, dims in _ARRAY.findall(result)
        if name != "token"
    )


def bytes_received(text: str) -> int:
    """What one device receives in a run of the module, with collectives costed as rings."""
    return round(sum(size for _, _, size in Module(text).collectives()))


def _stacks(text: str) -> dict[int, list[SourceLine]]:
    """The call stack of each frame id, from the tables at the head of the module."""
    section = text.partition("FileNames\n")[2].partition("\n\n")[0]
    files = dict(re.findall(r'^(\d+) "(.*)"$', section, re.M))
    places = {
        place: SourceLine(files[file], int(line))
        for place, file, line in re.findall(
            r"^(\d+) \{file_name_id=(\d+) .*?\bline=(\d+)", text, re.M
        )
    }
    stacks: dict[int, list[SourceLine]] = {}
    for frame, place, parent in re.findall(
        r"^(\d+) \{file_location_id=(\d+) parent_frame_id=(\d+)", text, re.M
    ):
        # XLA prints a parent's id one too high.
        stacks[int(frame)] = [places[place], *stacks.get(int(parent) - 1, [])]
    return stacks
