"""What the mode makes of a plan: strict mode's errors, and the warnings."""

import functools
import os
import warnings
from collections.abc import Sequence
from traceback import walk_stack
from typing import Any

from jax._src import core, source_info_util, traceback_util

from sharding_rules import settings
from sharding_rules.errors import GatherWarning, MissingRuleWarning, format_bytes
from sharding_rules.planning import routes
from sharding_rules.planning.layout import Spec, to_partition_spec
from sharding_rules.planning.plan import Plan
from sharding_rules.shim import avals
from sharding_rules.source import SourceLine, blame

ShardingTypeError = core.ShardingTypeError

_PACKAGE = os.path.dirname(os.path.dirname(__file__))
_warned: set[tuple[type, SourceLine]] = set()


def hide_frames() -> None:
    """Keeps this package's frames out of JAX's tracebacks and source lines."""
    if _PACKAGE not in traceback_util._exclude_paths:
        traceback_util.register_exclusion(_PACKAGE)
        source_info_util.register_exclusion(_PACKAGE + os.sep)


def needs_review(operands: Sequence[Any], now: settings.Settings | None = None) -> bool:
    """A quick test that spares most ops the planning."""
    mode, limit = now or settings.current()
    for aval in operands:
        if type(aval) is core.ShapedArray and _bytes(aval) > limit:
            return True
    return mode == "strict"


@functools.lru_cache(maxsize=4096)
def _bytes(aval: Any) -> int:
    return aval.size * getattr(aval.dtype, "itemsize", 0) if isinstance(aval.size, int) else 0


def review(name: str, plan: Plan, operands: Sequence[core.ShapedArray]) -> None:
    """Raises or warns about an op's plan, as the mode asks."""
    for index in plan.moved_operands if settings.current().mode == "strict" else ():
        cause = plan.cause(index, avals.short(operands[index]))
        need = (
            cause.removeprefix("the op ")
            if cause.startswith("the op ")
            else f"must reshard, as {cause}"
        )
        share = sum(step.share for step in plan.operand_routes[index])
        fix = reshard_call(operand_name(index, len(operands)), plan.operands[index])
        raise _forbidden(
            f"{name} at {blame(call_stack())} {need}",
            share * plan.problem.operands[index].layout.nbytes,
            fix,
        )
    _warn_of_gathers(f"{name} of {', '.join(map(avals.short, operands))}", plan, plan.reason)


def review_move(reason: str, plan: Plan, aval: core.ShapedArray) -> None:
    """As `review`, for a reshard that a hook is about to add."""
    if plan.bytes and settings.current().mode == "strict":
        need = f"{reason} So {avals.short(aval)} must be resharded at {blame(call_stack())}"
        raise _forbidden(need, plan.bytes, reshard_call("x", plan.results[0]))
    _warn_of_gathers(f"A reshard of {avals.short(aval)}", plan, reason)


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


def operand_name(index: int, count: int) -> str:
    return "x" if count == 1 else f"operand{index}"


def spec_text(spec: Spec) -> str:
    return f"P({', '.join(map(repr, to_partition_spec(spec)))})"


def reshard_call(name: str, spec: Spec) -> str:
    return f"jax.reshard({name}, {spec_text(spec)})"


def frames(traceback: Any) -> list[SourceLine]:
    """The frames of a JAX traceback that are outside JAX and this package. It ends at a jit."""
    return [SourceLine(f.file_name, f.start_line) for f in source_info_util.user_frames(traceback)]


def call_stack() -> list[SourceLine]:
    """The same for the op being bound: where it was first traced, then the whole present stack."""
    present = (SourceLine(frame.f_code.co_filename, line) for frame, line in walk_stack(None))
    own = [line for line in present if source_info_util.is_user_filename(line.file)]
    return frames(source_info_util.current().traceback) + own


def _warn_once(category: type[Warning], message: str) -> None:
    source = blame(call_stack())
    if (category, source) not in _warned:
        warnings.warn_explicit(message, category, *source)
        _warned.add((category, source))
