"""What the mode makes of a plan: strict mode's errors, and the warnings."""

import functools
import warnings
from collections.abc import Sequence
from typing import Any

from sharding_rules import settings
from sharding_rules.diagnostics.source import SourceLine, blame, call_stack
from sharding_rules.errors import GatherWarning, MissingRuleWarning, format_bytes
from sharding_rules.planning import routes
from sharding_rules.planning.layout import Spec, to_partition_spec
from sharding_rules.planning.plan import Plan
from sharding_rules.shim.private import core

ShardingTypeError = core.ShardingTypeError

_warned: set[tuple[type, SourceLine]] = set()


def needs_review(operands: Sequence[Any]) -> bool:
    """A quick test that spares most ops the planning."""
    now = settings.current()
    for aval in operands:
        if type(aval) is core.ShapedArray and _bytes(aval) > now.warn_bytes:
            return True
    return now.mode == "strict"


@functools.lru_cache(maxsize=4096)
def _bytes(aval: Any) -> int:
    return aval.size * getattr(aval.dtype, "itemsize", 0) if isinstance(aval.size, int) else 0


def review(name: str, plan: Plan, operands: Sequence[core.ShapedArray]) -> None:
    """Raises or warns about an op's plan, as the mode asks."""
    for index in plan.moved_operands if settings.current().mode == "strict" else ():
        shown = short(operands[index])
        need = plan.need(index, shown)
        need = f"needs {need}" if need else f"must reshard, as {plan.cause(index, shown)}"
        share = sum(step.share for step in plan.operand_routes[index])
        fix = reshard_call(operand_name(index, len(operands)), plan.operands[index])
        raise _forbidden(
            f"{name} at {blame(call_stack())} {need}",
            share * plan.problem.operands[index].layout.nbytes,
            fix,
        )
    _warn_of_gathers(f"{name} of {', '.join(map(short, operands))}", plan, plan.reason)


def review_move(reason: str, plan: Plan, aval: core.ShapedArray) -> None:
    """As `review`, for a reshard that a hook is about to add."""
    if plan.bytes and settings.current().mode == "strict":
        need = f"{reason} So {short(aval)} must be resharded at {blame(call_stack())}"
        raise _forbidden(need, plan.bytes, reshard_call("x", plan.results[0]))
    _warn_of_gathers(f"A reshard of {short(aval)}", plan, reason)


def _forbidden(need: str, size: float, fix: str) -> Exception:
    return ShardingTypeError(
        f"{need}, and strict mode forbids moving it ({format_bytes(size)} per "
        f"device).\nReshard first: {fix}"
    )


def _warn_of_gathers(subject: str, plan: Plan, reason: str) -> None:
    gathered = sum(t.bytes for t in plan.transfers if t.collective == routes.ALL_GATHER)
    if gathered > settings.current().warn_bytes:
        _warn_once(
            GatherWarning,
            f"{subject} gathers {format_bytes(gathered)} onto each device. {reason} Reshard it "
            "yourself to say that this is meant, or raise `warn_bytes` in sharding_rules.mode.",
        )


def report_missing_rule(primitive: core.Primitive) -> None:
    _warn_once(
        MissingRuleWarning,
        f"{primitive.name} has no sharding rule, so every device computes it on whole operands. "
        'Give it one: sharding_rules.register(primitive, "... n -> ... n", whole="n").',
    )


def short(aval: Any) -> str:
    """Such as "f32[8@x,16]"."""
    return aval.str_short(short_dtypes=True)


def operand_name(index: int, count: int) -> str:
    return "x" if count == 1 else f"operand{index}"


def spec_text(spec: Spec) -> str:
    return f"P({', '.join(map(repr, to_partition_spec(spec)))})"


def reshard_call(name: str, spec: Spec) -> str:
    return f"jax.reshard({name}, {spec_text(spec)})"


def _warn_once(category: type[Warning], message: str) -> None:
    source = blame(call_stack())
    if (category, source) not in _warned:
        warnings.warn_explicit(message, category, *source)
        _warned.add((category, source))
