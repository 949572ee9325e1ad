"""The primitive that a `shardable` function is bound as: a call that comes with its rules.

Its body runs the function as it is typed. The solver may instead follow a rule, and then the
function is traced again on other blocks. `backend/derivatives.py` has its derivatives.
"""

import dataclasses
import functools
from collections.abc import Callable, Hashable, Sequence

import jax
import jax.numpy as jnp
from jax.interpreters import batching, mlir

from sharding_rules import private, staging
from sharding_rules.ir.mesh import Grid
from sharding_rules.ir.rule import Factor, Rule
from sharding_rules.ir.strategy import Strategy
from sharding_rules.kernels.shards import Shards
from sharding_rules.private import Aval, ClosedJaxpr, Fn, Tree, Value, core, util
from sharding_rules.registry import OwnPrimitive
from sharding_rules.tracing.comparison import Computation

_NO_MESH = jax.sharding.AbstractMesh((), ())


@dataclasses.dataclass(frozen=True, eq=False, repr=False)
class Description:
    """What is known of one call of a function.

    Attributes:
        name: The function's.
        rules: Its variants, each with a `local` program that needs nothing but the blocks.
        flops: Its arithmetic on all devices together.
        is_light: Whether its derivatives may be calls too, which compute it again.
        accepts: Whether it can run by a strategy, on operands of some types.
        recorded: For each rule, the jaxpr that its program gave for whole arrays at the time of the
            call. It is None if some program cannot run on those.
    """

    name: str
    rules: Sequence[Rule]
    flops: float
    is_light: bool
    accepts: Callable[[Sequence[Aval], Sequence[Aval], Strategy], bool]
    recorded: Sequence[ClosedJaxpr] | None

    def __repr__(self) -> str:
        return f"<{self.name}: {self.rules[0]}>"

    def key(self, jaxpr: ClosedJaxpr) -> Hashable:
        """Returns what calls have in common if one can run in another's place, as layers' do."""
        programs = map(Computation, [jaxpr, *(self.recorded or ())])
        return self.name, *map(str, self.rules), *programs

    def is_unchanged(self) -> bool:
        """Whether the rules' programs, which are Python, still give what they gave at the call.

        The variables that they close over may have been set anew since.
        """
        if self.recorded is None:
            return False
        first = self.recorded[0]
        present = record(self.rules, first.in_avals, first.out_avals)
        if present is None:
            return False
        return list(map(Computation, present)) == list(map(Computation, self.recorded))

    def transformed(
        self,
        change: Callable[[Rule], Rule],
        operands: Sequence[Aval],
        results: Sequence[Aval],
        flops: float,
    ) -> "Description":
        """Returns that of a derivative or a `vmap` of the call, which has these types.

        Its record is made from the call's own, since the Python may have changed already.
        """
        recorded = None
        if self.recorded is not None:
            pairs = zip(self.rules, self.recorded, strict=True)
            replayed = [change(_replaying(rule, jaxpr)) for rule, jaxpr in pairs]
            recorded = record(replayed, operands, results)
        rules = list(map(change, self.rules))
        return dataclasses.replace(self, rules=rules, flops=flops, recorded=recorded)


def on_whole_arrays(fn: Fn, types: Sequence[Aval]) -> tuple[ClosedJaxpr, Tree]:
    """Returns the jaxpr of a function on unsharded arrays, and the shapes of its results."""
    nowhere = jax.NamedSharding(_NO_MESH, jax.P())
    whole = [core.ShapedArray(x.shape, x.dtype, x.weak_type, sharding=nowhere) for x in types]
    # As on a device's blocks, nothing says along which manual axes the arrays vary.
    with jax.sharding.use_abstract_mesh(_NO_MESH), private.checking_vma(False):
        with staging.x64_for(types):
            return staging.trace(fn, *whole)


def record(
    rules: Sequence[Rule], operands: Sequence[Aval], results: Sequence[Aval]
) -> list[ClosedJaxpr] | None:
    """Returns the jaxpr of each rule's program on whole arrays; None if one cannot run on those."""
    shapes = [result.shape for result in results]
    whole = Shards(Grid({}), {}, shapes, described_p.bind, {}, jnp.int32, {})
    try:
        return [on_whole_arrays(functools.partial(local_of(r), whole), operands)[0] for r in rules]
    except Exception:  # whatever a user's program raises; the call then runs as it is typed
        return None


def local_of(rule: Rule) -> Fn:
    """Returns the `local` program that each rule of a description has."""
    assert rule.local
    return rule.local


def _replaying(rule: Rule, jaxpr: ClosedJaxpr) -> Rule:
    return dataclasses.replace(rule, local=lambda _, *blocks: core.jaxpr_as_fun(jaxpr)(*blocks))


def _evaluate(*operands: Value, jaxpr: ClosedJaxpr, **_: object) -> list[Value]:
    return core.jaxpr_as_fun(jaxpr)(*operands)


def _run_eagerly(*operands: Value, jaxpr: ClosedJaxpr, **_: object) -> list[Value]:
    """An eager `shard_map` is slow. Each call is traced anew, so JAX's own cache would miss."""
    return _compiled(Computation(jaxpr))(*operands)


@util.cache(max_size=64)
def _compiled(computation: Computation) -> Fn:
    return jax.jit(core.jaxpr_as_fun(computation.jaxpr))


def _as_jaxs_ops(*operands: Value, jaxpr: ClosedJaxpr, **_: object) -> list[Value]:
    """Binds the body. Outside a jit it gets one, as an eager `shard_map` needs all the axes."""
    body = core.jaxpr_as_fun(jaxpr)
    if private.is_staging():
        return body(*operands)
    # A transform may follow, so only a jaxpr that holds no rule in Python can stand for another.
    has_rules = any(map(private.has_custom_derivative, private.equations(jaxpr)))
    is_closed = not any(isinstance(constant, core.Tracer) for constant in jaxpr.consts)
    jitted = _compiled(Computation(jaxpr)) if is_closed and not has_rules else jax.jit(body)
    return jitted(*operands)


described_p = OwnPrimitive("shardable")
described_p.multiple_results = True
described_p.definition = _as_jaxs_ops
described_p.def_impl(_run_eagerly)
described_p.def_abstract_eval(lambda *_, jaxpr, described: jaxpr.out_avals)


def call(typed: Fn, described: Description, operands: Sequence[Value]) -> list[Value]:
    """Returns `typed(*operands)`, as one op if it has no effects and closes over no tracer."""
    define()
    jaxpr = staging.jaxpr_of(typed, *operands)
    is_closed = not any(isinstance(constant, core.Tracer) for constant in jaxpr.consts)
    if jaxpr.effects or not is_closed or private.opened(jaxpr).is_high:
        return _as_jaxs_ops(*operands, jaxpr=jaxpr)
    return described_p.bind(*operands, jaxpr=jaxpr, described=described)


def _batched(
    operands: Sequence[Value],
    dims: Sequence[int | None],
    jaxpr: ClosedJaxpr,
    described: Description,
) -> tuple[list[Value], list[int]]:
    """The same call with one more parallel factor, which leads in the results."""
    size = next(x.shape[dim] for x, dim in zip(operands, dims, strict=True) if dim is not None)
    mapped = described.transformed(
        functools.partial(_mapped, dims=dims),
        list(map(core.typeof, operands)),
        [core.ShapedArray((size, *x.shape), x.dtype) for x in jaxpr.out_avals],
        size * described.flops,
    )
    results = call(jax.vmap(core.jaxpr_as_fun(jaxpr), tuple(dims)), mapped, operands)
    return results, [0] * len(results)


def _mapped(rule: Rule, dims: Sequence[int | None]) -> Rule:
    batch = Factor()

    def local(shards: Shards, *blocks: Value) -> list[Value]:
        each = dataclasses.replace(shards, shapes=[shape[1:] for shape in shards.shapes])
        return jax.vmap(functools.partial(local_of(rule), each), tuple(dims))(*blocks)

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
    mlir.register_lowering(described_p, staging.lowering_rule(_evaluate))
