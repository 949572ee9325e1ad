"""Reads the text of a compiled XLA module: its instructions, their sizes and source lines."""

import collections
import dataclasses
import math
import re
from collections.abc import Iterator

from sharding_rules.diagnostics.source import SourceLine
from sharding_rules.ir import resharding
from sharding_rules.ir.mesh import Grid

_HEADER = re.compile(r"(?:ENTRY )?(%[\w.-]+) \(.*\{$")
_INSTRUCTION = re.compile(r"\s+(?:ROOT )?(%[\w.-]+) = (.+?) ([a-z][\w-]*)\((.*)")
_NAME = re.compile(r"%[\w.-]+")
_ARRAY = re.compile(r"\b([a-z]+)(\d*)\w*\[([\d,]*)\](\{[^}]*\})?")
_CALLEES = re.compile(r"\b(?:calls|to_apply|body|condition|\w+_computations?)=(%[\w.-]+|\{[^}]*\})")

_AT_MOST = {"ragged-all-to-all": resharding.ALL_TO_ALL, "collective-broadcast": resharding.PERMUTE}
"""Collectives whose traffic depends on the data or the device. Their whole result is counted."""


@dataclasses.dataclass
class HloOp:
    """One instruction.

    Attributes:
        result: Its result's type, with the layout.
        rest: Its operands and attributes.
        stack: Its source lines, innermost first; empty if the compiler made it up.
        runs: How often it runs. A loop of unknown length counts once.
        computation: The name of the computation that it is in.
        is_root: Whether it is that computation's result.
        caller: The instruction that calls its computation, such as a fusion.
    """

    name: str
    result: str
    opcode: str
    rest: str
    stack: list[SourceLine]
    computation: str
    is_root: bool
    runs: int = 0
    caller: "HloOp | None" = None

    @property
    def operands(self) -> list[str]:
        return _NAME.findall(self.rest.partition(")")[0])

    def attribute(self, name: str) -> str:
        found = re.search(rf"\b{name}=([%\w.-]+)", self.rest)
        return found[1] if found else ""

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
        computation = ""
        self._computations: dict[str, list[HloOp]] = collections.defaultdict(list)
        for line in text.splitlines():
            if header := _HEADER.match(line):
                computation = header[1]
            elif match := _INSTRUCTION.match(line):
                frame = re.search(r"stack_frame_id=(\d+)", line)
                name, result, opcode, rest = match.groups()
                stack = stacks.get(int(frame[1]), []) if frame else []
                is_root = "ROOT" in match[0][: match.start(1)]
                op = HloOp(name, result, opcode, rest, stack, computation, is_root)
                self._computations[computation].append(op)
        self.ops = {op.name: op for ops in self._computations.values() for op in ops}
        self._users: dict[str, list[HloOp]] = collections.defaultdict(list)
        for op in self.ops.values():
            for operand in op.operands:
                self._users[operand].append(op)
        for op in self._computations[computation]:  # the entry is last, and callees come first
            op.runs = 1
        for op in reversed(self.ops.values()):
            # Each part of an asynchronous call names its computation, which runs once.
            if not op.opcode.endswith(("-update", "-done")):
                self._call(op)

    def _call(self, op: HloOp) -> None:
        trips = self._trips(op) if op.opcode == "while" else 1
        for callee in _NAME.findall(" ".join(_CALLEES.findall(op.rest))):
            for inner in self._computations[callee]:
                inner.runs += op.runs * trips
                inner.caller = op

    def _trips(self, loop: HloOp) -> int:
        """As XLA states it, or else as a counter's start, step and limit say; 1 if unknown."""
        if known := re.search(r'"known_trip_count":\{"n":"(\d+)"', loop.rest):
            return int(known[1])
        test, after = (
            next(op for op in self._computations[loop.attribute(part)] if op.is_root)
            for part in ("condition", "body")
        )
        first = self.ops[loop.operands[0]]
        if test.attribute("direction") != "LT" or (first.opcode, after.opcode) != ("tuple",) * 2:
            return 1
        counter, limit = (self._integer(name) for name in test.operands)
        if not counter or counter[0] is None or counter[1] or not limit or limit[0] is not None:
            return 1
        start, step = (self._integer(op.operands[counter[0]]) for op in (first, after))
        if not start or start[0] is not None or not step or step[0] != counter[0] or step[1] < 1:
            return 1
        return max(math.ceil((limit[1] - start[1]) / step[1]), 0)

    def _integer(self, name: str) -> tuple[int | None, int] | None:
        """A scalar as an element of a loop's state, if any, plus a constant; None if it is more."""
        op = self.ops[name]
        if op.opcode == "constant" and (number := re.match(r"-?\d+(?=\))", op.rest)):
            return None, int(number[0])
        if op.opcode == "get-tuple-element" and self.ops[op.operands[0]].opcode == "parameter":
            return int(op.attribute("index")), 0
        if op.opcode == "copy":
            return self._integer(op.operands[0])
        if op.opcode == "add":
            left, right = map(self._integer, op.operands)
            if left and right and None in (left[0], right[0]):
                return right[0] if left[0] is None else left[0], left[1] + right[1]
        return None

    def collectives(self) -> Iterator[tuple[HloOp, str, float]]:
        """Each collective, its kind, and the bytes that a device receives over all its runs."""
        for op in self.ops.values():
            kind = op.opcode.removesuffix("-start")
            if kind not in resharding.COLLECTIVES and kind not in _AT_MOST:
                continue
            # A start gives its operands, its results and some flags. An all-reduce's may give
            # only its results, which are never a tuple within a tuple.
            is_paired = kind != op.opcode and (
                kind != resharding.ALL_REDUCE or op.result[:2] == "(("
            )
            size: float = op.runs * size_of(_elements(op.result)[1] if is_paired else op.result)
            if kind in _AT_MOST:
                yield op, _AT_MOST[kind], size
                continue
            count = self._group_size(op)
            # The TPU compiler writes a reduce-scatter as an all-reduce and a slice in one fusion.
            if kind == resharding.ALL_REDUCE and op.computation.startswith("%all-reduce-scatter"):
                kind = resharding.REDUCE_SCATTER
                size = size / count
            yield (
                op,
                kind,
                size * resharding.step(Grid({"group": count}), kind, ("group",), (), ()).share,
            )

    def users(self, op: HloOp) -> list[HloOp]:
        return self._users[op.name]

    def is_fused(self, op: HloOp) -> bool:
        """Whether its result is used up inside a fusion, and so never written to memory."""
        if op.caller is None or op.caller.opcode != "fusion":
            return False
        is_result = op.is_root or any(u.is_root and u.opcode == "tuple" for u in self.users(op))
        return not is_result or self.is_fused(op.caller)

    def _group_size(self, op: HloOp) -> int:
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
    """The bytes in an HLO type, which may be a tuple. `E(4)` in a layout packs 4-bit elements."""
    total = 0
    for name, bits, dims, layout in _ARRAY.findall(result):
        packed = re.search(r"E\((\d+)\)", layout)
        width = int(packed[1]) if packed else max(int(bits or 8), 8) * (name != "token")
        total += math.ceil(math.prod(map(int, filter(None, dims.split(",")))) * width / 8)
    return total


def _elements(result: str) -> list[str]:
    """The types in a tuple type."""
    found = [""]
    depth = 0
    for character in result[1:-1]:
        depth += (character in "([{") - (character in ")]}")
        if character == "," and not depth:
            found.append("")
        else:
            found[-1] += character
    return found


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
