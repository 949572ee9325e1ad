"""What the mode makes of a strategy: strict mode's errors, and the warnings."""

import math
import warnings
from collections.abc import Sequence

from jax.sharding import PartitionSpec

from sharding_rules import settings
from sharding_rules.avals import short, to_partition_spec
from sharding_rules.cost.machine import Machine
from sharding_rules.cost.model import CostModel
from sharding_rules.diagnostics.source import SourceLine, blame, call_stack
from sharding_rules.errors import GatherWarning, MemoryWarning, MissingRuleWarning, format_bytes
from sharding_rules.inference import reasons
from sharding_rules.inference.traffic import TypedStrategies
from sharding_rules.ir.mesh import Axes, Spec, is_prefix, joined
from sharding_rules.ir.sharding import Sharding
from sharding_rules.ir.strategy import Strategy
from sharding_rules.private import core

ShardingTypeError = core.ShardingTypeError

_warned: set[tuple[type, SourceLine]] = set()


def forbid_moves(name: str, strategy: Strategy, operands: Sequence[core.ShapedArray]) -> None:
    """In strict mode, raises if an op's strategy reshards an operand."""
    if settings.current().mode != "strict" or not strategy.moved_operands:
        return
    strategy = _keeping_batch(strategy)
    for index in strategy.moved_operands:
        shown = short(operands[index])
        need = reasons.need(strategy, index, shown)
        need = (
            f"needs {need}" if need else f"must reshard, as {reasons.cause(strategy, index, shown)}"
        )
        share = sum(step.share for step in strategy.operand_steps[index])
        fix = reshard_call(operand_name(index, len(operands)), strategy.inner_operands[index].spec)
        raise _forbidden(
            f"{name} at {blame(call_stack())} {need}",
            share * strategy.op.operands[index].nbytes,
            fix,
        )


def _keeping_batch(strategy: Strategy) -> Strategy:
    """The strategy to advise: if it can be, one that leaves the first dim of the data sharded.

    To gather a small batch may be cheapest for one op, but the user's reshard would outlast it.
    """
    variant = strategy.op
    leader = variant.rule.leader or 0
    spec = variant.operands[leader].sharding.spec
    if not spec or is_prefix(spec[0], strategy.inner_operands[leader].spec[0]):
        return strategy
    if variant.constraints.allows(preference := variant.preferences[leader]):
        other = TypedStrategies(variant).under(
            variant.constraints.merged(preference, variant.preferences), math.inf
        )
        if other and other.moved_operands and leader not in other.moved_operands:
            return other
    return strategy


def forbid_reshard(reason: str, strategy: Strategy, aval: core.ShapedArray) -> None:
    """Raises if a reshard that a hook is about to add in strict mode would move anything."""
    if round(strategy.traffic):
        need = f"{reason} So {short(aval)} must be resharded at {blame(call_stack())}"
        raise _forbidden(need, round(strategy.traffic), reshard_call("x", strategy.results[0].spec))


def _forbidden(need: str, size: float, fix: str) -> Exception:
    return ShardingTypeError(
        f"{need}, and strict mode forbids moving it ({format_bytes(size)} per "
        f"device).\nReshard first: {fix}"
    )


def warn_of_gather(subject: str, size: float, times: int, advice: str, line: SourceLine) -> None:
    in_all = f", in all over {times} runs of this line" if times > 1 else ""
    message = f"{subject} gathers {format_bytes(size)} onto each device{in_all}. {advice}"
    _warn_once(GatherWarning, message, line)


def warn_of_traffic(size: float, share: float, line: SourceLine) -> None:
    message = (
        f"Each device receives {format_bytes(size)} of intermediate values in a run of this "
        f"program, which is expected to take {share:.0%} of its time. This line receives most. "
        "sharding_rules.explain lists the rest, and any argument or pin that could save some."
    )
    _warn_once(GatherWarning, message, line)


def held(description: str, copies: int, size: int) -> str:
    """Such as "8 GiB: 32 of f32[8@x,16], the argument w[*]"."""
    return f"{format_bytes(size)}: {f'{copies} of ' * (copies > 1)}{description}"


def terms(limit: float, machine: Machine) -> str:
    """What follows a limit on memory in a sentence, to say where it comes from."""
    if limit != machine.usable_memory:
        return ", the memory_limit"
    if not machine.has_pool:
        return ""
    share = f"{limit / machine.memory:.0%} of {format_bytes(machine.memory)}"
    return f", JAX's pool of {share} (XLA_CLIENT_MEM_FRACTION sets that)"


def warn_of_memory(
    peak: float, model: CostModel, largest: Sequence[tuple[str, int, int]], advice: Sequence[str]
) -> None:
    values = "".join(f"\n  {held(*entry)}" for entry in largest)
    message = (
        f"This program is expected to need {format_bytes(peak)} on each device, but on the machine "
        f"{model.machine.name!r} it has {format_bytes(model.limit)}"
        f"{terms(model.limit, model.machine)}. The largest values at its peak:{values}"
    )
    warnings.warn_explicit("\n".join([message, *advice]), MemoryWarning, *blame(call_stack()))


def report_missing_rule(primitive: core.Primitive) -> None:
    _warn_once(
        MissingRuleWarning,
        f"{primitive.name} has no sharding rule, so every device computes it on whole operands. "
        'Give it one: sharding_rules.register(primitive, "... n -> ... n", whole="n").',
        blame(call_stack()),
    )


def with_sharding(aval: core.ShapedArray, sharding: Sharding) -> str:
    """A type with a sharding's axes: "f32[7~y,8@x]{sum:z}" is uneven on y and partial on z."""

    def names(axes: Axes) -> str:
        axes = joined(axes)
        return axes[0] if len(axes) == 1 else f"({','.join(axes)})"

    dims = (
        f"{size}{'~' if tiling else '@'}{names(axes)}" if axes else str(size)
        for size, (axes, tiling) in zip(aval.shape, sharding.dims(), strict=True)
    )
    combine = "sum" if sharding.combine == "owner" else sharding.combine
    partial = f"{{{combine}:{names(sharding.partial)}}}" if sharding.partial else ""
    return f"{short(aval).partition('[')[0]}[{','.join(dims)}]{partial}"


def operand_name(index: int, count: int) -> str:
    return "x" if count == 1 else f"operand{index}"


def spec_text(spec: Spec) -> str:
    return pasteable(to_partition_spec(spec))


def pasteable(spec: PartitionSpec) -> str:
    """As it is written in a program, whichever way this JAX prints it."""
    return f"P({', '.join(map(repr, spec.partitions))})"


def reshard_call(name: str, spec: Spec) -> str:
    return f"jax.reshard({name}, {spec_text(spec)})"


def _warn_once(category: type[Warning], message: str, source: SourceLine) -> None:
    if (category, source) not in _warned:
        warnings.warn_explicit(message, category, *source)
        _warned.add((category, source))
