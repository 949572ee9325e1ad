"""Sets what XLA made of a program beside what the plans predict."""

import collections
import ctypes
import re
from collections.abc import Iterator, Sequence
from typing import Any

import jax

from sharding_rules import private
from sharding_rules.diagnostics.source import SourceLine, blame
from sharding_rules.reports import hlo
from sharding_rules.reports.rows import Compiled, Instruction, Row

_SLACK = 1.1
"""How many times the predicted bytes a line may receive, before the rest is XLA's doing."""

_ASKED_BY = {"convert": ("convert_element_type",), "copy": ("copy", "transpose", "device_put")}

_NEEDS_CUDNN = (
    "compiled=True on cuDNN's attention needs a mesh of GPUs. With none at hand, use the devices "
    "of a GPU topology, and put cuDNN and libcuda.so.1 on LD_LIBRARY_PATH, as docs/benchmarks.md "
    'shows under "Compiling for GPUs without one". Or leave compiled=False, which needs neither.'
)


def of(traced: jax.stages.Traced) -> jax.stages.Compiled:
    """Compiles a program for the present mesh. cuDNN's attention needs no GPU, but its library."""
    names = (eqn.primitive.name for eqn in private.equations(traced.lojax.jaxpr))
    uses_cudnn = any(name.startswith("dot_product_attention") for name in names)
    if not uses_cudnn or jax.default_backend() == "gpu":
        return traced.lower().compile()
    try:
        lowered = traced.lower()
    except NotImplementedError as error:
        if "dot_product_attention" not in str(error):
            raise
        raise ValueError(_NEEDS_CUDNN) from None
    if "__cudnn" not in lowered.as_text():  # the backend has a lowering of its own
        return lowered.compile()
    if not has_cudnn():
        raise ValueError(_NEEDS_CUDNN)
    mode = "CUDNN_DEVICELESS_COMPILATION_ALWAYS"
    return lowered.compile({"xla_gpu_cudnn_deviceless_compilation_mode": mode})


def has_cudnn() -> bool:
    """Returns whether the libraries load that XLA needs to compile a call of cuDNN."""
    try:
        ctypes.CDLL("libcuda.so.1")
        ctypes.CDLL("libcudnn.so.9")
    except OSError:
        return False
    return True


def read(program: jax.stages.Compiled, rows: Sequence[Row], large_bytes: int) -> Compiled:
    module = hlo.Module(program.as_text() or "")
    collectives = list(_collectives(module, rows))
    copies = []
    for op in module.ops.values():
        if op.opcode in _ASKED_BY and (size := hlo.size_of(op.result)) >= large_bytes:
            types = [module.ops[op.operands[0]].result, op.result]
            description = " -> ".join(types if op.opcode == "copy" else map(_plain, types))
            fused = ", inside a fusion" if module.is_fused(op) else ""
            asked = op.jax_op in _ASKED_BY[op.opcode]
            copies.append(
                Instruction(op.opcode, _source(module, op), description + fused, round(size), asked)
            )
    memory = program.memory_analysis()
    assert memory is not None
    held = memory.argument_size_in_bytes + memory.output_size_in_bytes - memory.alias_size_in_bytes
    return Compiled(
        collectives=sorted(collectives, key=lambda entry: -entry.bytes),
        copies=sorted(copies, key=lambda entry: -entry.bytes),
        peak_memory=held + memory.temp_size_in_bytes,
        scratch_memory=memory.temp_size_in_bytes,
    )


def _collectives(module: hlo.Module, rows: Sequence[Row]) -> Iterator[Instruction]:
    """One is expected if its line predicts its kind, and its bytes are accounted for.

    XLA merges the collectives of several lines, so the total of a kind can account for them too.
    """
    found = [(_source(module, op), kind, op, size) for op, kind, size in module.collectives()]
    spare: dict[Any, float] = collections.defaultdict(float)
    for row in rows:
        for transfer in row.transfers:
            for key in (transfer.collective, (row.source, transfer.collective)):
                spare[key] += _SLACK * row.count * transfer.bytes
    predicted = set(spare)
    for _, kind, _, size in found:
        spare[kind] -= size
    for source, kind, op, size in sorted(found, key=lambda entry: entry[-1]):
        spare[source, kind] -= size
        expected = (source, kind) in predicted and max(spare[kind], spare[source, kind]) >= 0
        yield Instruction(kind, source, _plain(op.result), round(size), expected)


def _plain(result: str) -> str:
    """An HLO type without its layout."""
    return re.sub(r"\{[^}]*\}|/\*.*?\*/", "", result)


def _source(module: hlo.Module, op: hlo.HloOp) -> SourceLine:
    """An op that the compiler made up takes the line of the nearest op that it serves."""
    ring = [op]
    seen = {op.name}
    for _ in range(6):
        if located := next((near for near in ring if near.stack), None):
            return blame(located.stack)
        wider = [
            n
            for near in ring
            for n in (*module.users(near), near.caller)
            if n and n.opcode != "tuple"
        ]
        wider += [module.ops[name] for near in ring if not near.caller for name in near.operands]
        ring = [near for near in wider if near.name not in seen]
        seen.update(near.name for near in ring)
    return blame([])
