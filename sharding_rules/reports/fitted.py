"""Says what was done to make a program fit, and what the user could do about its memory."""

import collections
import math
from collections.abc import Iterator, Sequence

from jax import lax

from sharding_rules import avals
from sharding_rules.cost.forecast import Forecast
from sharding_rules.cost.memory import Buffer
from sharding_rules.cost.model import AIM, block_bytes
from sharding_rules.diagnostics import folding, source
from sharding_rules.errors import format_bytes, format_seconds
from sharding_rules.frontend import free_shardings
from sharding_rules.pipeline import Program
from sharding_rules.private import core
from sharding_rules.reports import memory_uses, rewritten
from sharding_rules.reports.costed_ops import CostedOp
from sharding_rules.rewrites.fitting import LEAST_GAIN

LEAST_SHARE = 0.05
"""The part of the peak, or of the time, that some advice must be about."""


def what_was_done(program: Program) -> Iterator[str]:
    """Gives a sentence or two for each remedy that the program got."""
    for note in rewritten.notes(program):
        if note.schedules:
            peaks = [format_bytes(each.memory.peak) for each in note.schedules]
            before, after = (Forecast(each).totals.time.total for each in note.schedules)
            cost = f"for {format_seconds(after - before)} more" if after > before else "in no more"
            effect = f"the peak falls from {peaks[0]} to {peaks[1]}"
            if note.schedules[1].memory.peak >= (1 - LEAST_GAIN) * note.schedules[0].memory.peak:
                effect = f"one of several peaks of {peaks[0]} is lowered"
            line = rewritten.line_of(note)
            yield f"{line}: by {note.rewrite}, {effect}, {cost} time. {note.summary}"


def advice(program: Program, names: Sequence[str]) -> list[str]:
    """Returns what would help a program that does not fit. `names` are its arguments'."""
    if program.memory.peak <= program.schedule.model.limit:
        return []
    ideas = _donation, _replicas, _fused_attention, _offloading
    found = [sentence for idea in ideas for sentence in idea(program, names)]
    return [*found, _devices(program)]


def spare_room(program: Program, ops: Sequence[CostedOp]) -> Iterator[str]:
    """Says what a lighter policy would save, if the user's own remat leaves much memory unused."""
    room = AIM * program.schedule.model.limit - program.memory.peak
    if room < program.memory.peak or any(note.schedules for note in rewritten.notes(program)):
        return
    redone = []
    for costed in ops:
        graph = costed.program.schedule.graph
        op = graph.ops[costed.number]
        if (
            costed.is_timed
            and op.options.work.is_product
            and "rematted_computation" in costed.names
        ):
            values = (graph.values[value] for value in op.results)
            pairs = zip(values, costed.strategy.results, strict=True)
            size = sum(block_bytes(graph.grid, v.shape, v.itemsize, each) for v, each in pairs)
            redone.append((costed.time.arithmetic, size * costed.runs))
    seconds = size = 0.0
    count = 0
    for own_seconds, own_size in sorted(redone, key=lambda pair: pair[1] / (pair[0] or 1)):
        if size + own_size <= room:
            seconds += own_seconds
            size += own_size
            count += 1
    if seconds > LEAST_SHARE * program.forecast.totals.time.total:
        which = "all" if count == len(redone) else f"{count} of the {len(redone)}"
        yield (
            f"Your jax.checkpoint leaves {format_bytes(room)} unused. Saving {which} products that "
            f"it runs again would take {format_bytes(size)}, and spare {format_seconds(seconds)}. "
            "Give it a policy, or remove it: what does not fit is then recomputed for you."
        )


def _arguments(program: Program) -> dict[int, Buffer]:
    """By its index, the buffer of each argument that is in device memory."""
    indices = {value: index for index, value in enumerate(program.reading.top.inputs)}
    own = (buffer for buffer in program.memory.buffers if buffer.kind == "value")
    return {indices[buffer.value]: buffer for buffer in own if buffer.value in indices}


def _is_much(program: Program, size: float) -> bool:
    return size > LEAST_SHARE * program.memory.peak


def _largest(buffers: dict[int, Buffer], names: Sequence[str]) -> str:
    """Such as "w[*] and 3 more"."""
    groups = folding.grouped(buffers, lambda index: folding.stem(names[index]))
    first, *rest = sorted(groups, key=lambda same: -sum(buffers[index].bytes for index in same))
    return folding.common_name([names[i] for i in first]) + f" and {len(rest)} more" * bool(rest)


def _donation(program: Program, names: Sequence[str]) -> Iterator[str]:
    reading = program.reading
    graph = reading.graph
    arguments = _arguments(program)
    kinds = [(value.shape, value.itemsize) for value in graph.values]
    spare = {i: kinds[b.value] for i, b in arguments.items() if i not in reading.donated}
    returned = {use.value for use in graph.ops[-1].operands if use} - set(reading.top.inputs)
    held = [b for b in program.memory.at_peak() if b.value in returned and b.kind == "value"]
    pairs = free_shardings.paired(spare, [kinds[buffer.value] for buffer in held])
    donatable = {index: arguments[index] for index in pairs}
    size = sum(buffer.bytes for buffer in donatable.values())
    if _is_much(program, size):
        yield (
            f"Donate {_largest(donatable, names)}, with jit's donate_argnums: results could then "
            f"reuse {format_bytes(size)}."
        )


def _replicas(program: Program, names: Sequence[str]) -> Iterator[str]:
    grid = program.schedule.graph.grid
    arguments = _arguments(program)
    shares = {i: grid.shards(b.sharding.spec) / grid.devices for i, b in arguments.items()}
    repeated = {index: buffer for index, buffer in arguments.items() if shares[index] < 1}
    size = sum(buffer.bytes * (1 - shares[index]) for index, buffer in repeated.items())
    if _is_much(program, size):
        yield f"Shard {_largest(repeated, names)} on every axis, which frees {format_bytes(size)}."


def _fused_attention(program: Program, names: Sequence[str]) -> Iterator[str]:
    """Scores are what a batched product gives, far larger than its operands, and an exp reads."""
    reading = program.reading
    scores: dict[int, core.JaxprEqn] = {}
    exponentials = set()
    for _, eqn in reading.equations():
        if eqn.primitive is lax.exp_p:
            exponentials.add(avals.of_equation(eqn)[1][0].size)
        elif eqn.primitive is lax.dot_general_p and eqn.params["dimension_numbers"][1][0]:
            operands, (result,) = avals.of_equation(eqn)
            if result.size > sum(aval.size for aval in operands):
                scores.setdefault(result.size, eqn)
    sizes = collections.defaultdict[int, float](float)
    for buffer in program.memory.at_peak():
        value = reading.graph.values[buffer.value]
        count = math.prod(value.shape[reading.stacks_rows(value.producer) :])
        if count in scores and count in exponentials:
            sizes[count] += buffer.bytes
    if _is_much(program, sum(sizes.values())):
        eqn = scores[max(sizes, key=sizes.__getitem__)]
        yield (
            f"The scores of attention at {source.blame(source.frames(eqn.source_info.traceback))} "
            f"take {format_bytes(sum(sizes.values()))}. A fused kernel does not hold them: "
            'on GPUs, pass implementation="cudnn" to jax.nn.dot_product_attention.'
        )


def _offloading(program: Program, names: Sequence[str]) -> Iterator[str]:
    machine = program.schedule.model.machine
    if machine.host_link is None:
        return
    by_use = memory_uses.by_use(program)
    donated = {i: b for i, b in _arguments(program).items() if i in program.reading.donated}
    state = {index: buffer for index, buffer in donated.items() if buffer in by_use["state"]}
    at_peak = set(program.memory.at_peak())
    saved = [buffer for buffer in by_use["saved values"] if buffer in at_peak]
    for buffers in (list(state.values()), saved):
        size = sum(buffer.bytes for buffer in buffers)
        if not _is_much(program, size):
            continue
        if buffers is saved:
            how = "Offload the saved values, with a policy of jax.checkpoint_policies"
        else:
            how = f'Keep {_largest(state, names)} on the host, with memory_kind="pinned_host"'
        seconds = format_seconds(2 * size / machine.host_link.bandwidth)
        yield f"{how}: that frees {format_bytes(size)}, for {seconds} of transfers."


def _devices(program: Program) -> str:
    """It takes the whole peak to shrink as the devices grow, which is the best that can happen."""
    count = program.schedule.graph.grid.devices
    factor = 2 ** math.ceil(math.log2(program.memory.peak / (AIM * program.schedule.model.limit)))
    return (
        f"As it is, it needs at least {count * factor} devices in place of {count}, where it would "
        f"hold {format_bytes(program.memory.peak / factor)} if all of it were sharded."
    )
