"""The primitive that a `shardable` function is bound as: a call that comes with its rules.

Its body runs the function as it is typed. The solver may instead follow a rule, and then the
function is traced again on other blocks. `backend/derivatives.py` has its derivatives.
"""

import dataclasses
import functools
from collections.abc import Callable, Sequence

import jax
from jax.interpreters import batching, mlir

from sharding_rules import private
from sharding_rules.ir.rule import Factor, Rule
from sharding_rules.ir.strategy import Strategy
from sharding_rules.kernels.shards import Shards
from sharding_rules.private import Aval, ClosedJaxpr, Fn, Value, core
from sharding_rules.registry import OwnPrimitive


@dataclasses.dataclass(frozen=True, eq=False, repr=False)
class Description:
    """What is known of one call of a function.

    Attributes:
        name: The function's.
        rules: Its variants, each with a `local` program that needs nothing but the blocks.
        flops: Its arithmetic on all devices together.
        is_light: Whether its derivatives may be calls too, which compute it again.
        is_unchanged: Whether it still computes what it did when it was called. The variables
            that it closes over may have been set anew since.
        accepts: Whether it can run by a strategy, on operands of some types.
    """

    name: str
    rules: Sequence[Rule]
    flops: float
    is_light: bool
    is_unchanged: Callable[[], bool]
    accepts: Callable[[Sequence[Aval], Sequence[Aval], Strategy], bool]

    def __repr__(self) -> str:
        return f"<{self.name}: {self.rules[0]}>"


def _evaluate(*operands: Value, jaxpr: ClosedJaxpr, **_: object) -> list[Value]:
    return core.jaxpr_as_fun(jaxpr)(*operands)


described_p = OwnPrimitive("shardable")
described_p.multiple_results = True
described_p.definition = _evaluate
described_p.def_impl(_evaluate)
described_p.def_abstract_eval(lambda *_, jaxpr, described: jaxpr.out_avals)


def call(typed: Fn, described: Description, operands: Sequence[Value]) -> list[Value]:
    """Returns `typed(*operands)`, as one op if it has no effects and closes over no tracer."""
    define()
    jaxpr = jax.make_jaxpr(typed)(*operands)
    is_closed = not any(isinstance(constant, core.Tracer) for constant in jaxpr.consts)
    if jaxpr.effects or not is_closed or private.opened(jaxpr).is_high:
        return _evaluate(*operands, jaxpr=jaxpr)
    return described_p.bind(*operands, jaxpr=jaxpr, described=described)


def _batched(
    operands: Sequence[Value],
    dims: Sequence[int | None],
    jaxpr: ClosedJaxpr,
    described: Description,
) -> tuple[list[Value], list[int]]:
    """The same call with one more parallel factor, which leads in the results."""
    size = next(x.shape[dim] for x, dim in zip(operands, dims, strict=True) if dim is not None)
    rules = [_mapped(rule, dims) for rule in described.rules]
    mapped = dataclasses.replace(described, rules=rules, flops=size * described.flops)
    results = call(jax.vmap(core.jaxpr_as_fun(jaxpr), tuple(dims)), mapped, operands)
    return results, [0] * len(results)


def _mapped(rule: Rule, dims: Sequence[int | None]) -> Rule:
    batch, one = Factor(), rule.local
    assert one

    def local(shards: Shards, *blocks: Value) -> list[Value]:
        each = dataclasses.replace(shards, shapes=[shape[1:] for shape in shards.shapes])
        return jax.vmap(functools.partial(one, each), tuple(dims))(*blocks)

    operands = [
        own if dim is None else [*own[:dim], batch, *own[dim:]]
        for own, dim in zip(rule.operands, dims, strict=True)
    ]
    results = [[batch, *own] for own in rule.results]
    return dataclasses.replace(rule, operands=operands, results=results, local=local)


@functools.cache
def define() -> None:
    """Enters `described_p` in JAX's rule tables, where it is inert unless it is bound."""
    batching.primitive_batchers[described_p] = _batched
    mlir.register_lowering(described_p, mlir.lower_fun(_evaluate))
