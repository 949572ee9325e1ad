"""Lowers one op as its plan says, now that its types are final."""

import contextlib
import functools
from collections.abc import Callable, Iterator, Mapping, Sequence
from typing import Any

import jax
from jax.sharding import AbstractMesh, NamedSharding

from sharding_rules import registry
from sharding_rules.compiler import avals, inference
from sharding_rules.kernels import executor, platform
from sharding_rules.planning.plan import Plan
from sharding_rules.shim import private
from sharding_rules.shim.private import core, mlir

Program = Callable[..., Sequence[jax.Array]]


def lower(
    primitive: core.Primitive, ctx: mlir.LoweringRuleContext, args: Any, params: Mapping[str, Any]
) -> Sequence[Any] | None:
    """The op's lowered results; None if XLA's partitioner does as well with the op as it is."""
    mesh = avals.explicit_mesh([*ctx.avals_in, *ctx.avals_out])
    plan = mesh and inference.planned(primitive, ctx.avals_in, ctx.avals_out, params)
    if not mesh or not plan:
        return None
    refused = inference.is_refused(primitive, ctx.avals_in, params)
    if (program := _program(primitive, plan, mesh, ctx, params, refused)) is None:
        return None
    is_wide = executor.index_type(plan) == jax.numpy.int64
    return lower_program(program, ctx, args, mesh, is_wide, registry.facts_of(primitive).only_moves)


def lower_program(
    program: Program,
    ctx: mlir.LoweringRuleContext,
    args: Any,
    mesh: AbstractMesh,
    is_wide: bool,
    keeps_annotations: bool,
) -> Sequence[Any]:
    """Lowers `program` in an op's place, on plain types and under settings of its own.

    Args:
        program: A function of the op's operands.
        ctx: The op's context.
        args: Its lowered operands.
        mesh: Its mesh.
        is_wide: Whether the program computes offsets in int64.
        keeps_annotations: Whether the op's metadata and `compute_on` apply to all of the program.
    """
    before, after = ([_plain(x) for x in side] for side in (ctx.avals_in, ctx.avals_out))
    with contextlib.ExitStack() as stack:
        stack.enter_context(_kernel_settings(mesh, private.platforms(ctx)))
        if is_wide or any(x.dtype.name in _NEEDS_X64 for x in before + after):
            stack.enter_context(jax.enable_x64(True))
        if not keeps_annotations:
            stack.enter_context(private.annotated((None, None)))
        inner = ctx.replace(avals_in=before, avals_out=after)
        results = mlir.lower_fun(program)(inner, *args)
    ctx.set_tokens_out(inner.tokens_out)
    return [private.state_layout(ctx, *pair) for pair in zip(results, ctx.avals_out, strict=True)]


_NEEDS_X64 = ("float64", "complex128", "int64", "uint64")


@contextlib.contextmanager
def _kernel_settings(mesh: AbstractMesh, platforms: Sequence[str]) -> Iterator[None]:
    """The user's flags say what their own code may do. A kernel is traced under the defaults."""
    with (
        jax.sharding.use_abstract_mesh(mesh),
        jax.numpy_dtype_promotion("standard"),
        jax.numpy_rank_promotion("allow"),
        private.stock_modes_off(),
        platform.lowering_for(platforms),
    ):
        yield


def _plain(aval: Any) -> core.ShapedArray:
    """A type without what changes nothing in a kernel: its memory space, layout and `reduced`."""
    spec = aval.sharding.spec.update(reduced=frozenset())
    return private.plain_storage(aval).update(sharding=aval.sharding.update(spec=spec))


def _program(
    primitive: core.Primitive,
    plan: Plan,
    mesh: AbstractMesh,
    ctx: mlir.LoweringRuleContext,
    params: Mapping[str, Any],
    refused: bool,
) -> Program | None:
    """What to lower in the op's place, if anything."""
    operands: Sequence[Any] = ctx.avals_in
    results = list(map(_plain, ctx.avals_out))
    if not any(result.size for result in results) and not ctx.tokens_in.effects():
        if not any(any(avals.spec_of(operand)) for operand in operands):
            return None
        # XLA can abort on a collective of empty arrays, and here nothing needs to be read.
        return lambda *_: [jax.lax.full(r.shape, 0, r.dtype, sharding=r.sharding) for r in results]
    bind = bound_as_written(primitive)
    only_moves = registry.facts_of(primitive).only_moves
    with platform.lowering_for(private.platforms(ctx)):
        cooperates = bool(plan.traffic or plan.kernels)
        leaves_host = cooperates and not platform.is_cpu() and any(map(_is_on_host, operands))
        dtypes = [x.dtype for x in (*operands, *results)]
        # JAX's own lowering may assume the types that it accepts.
        may_fail = refused or leaves_host or _is_mishandled(plan, mesh, dtypes, only_moves)
    if executor.is_left_to_compiler(plan, mesh, may_fail):
        return None
    # A type with no mesh does not say how its array lies. It may be a library call's result.
    unplaced = {
        index
        for index, x in enumerate(operands)
        if x.sharding.mesh.empty and any(plan.operands[index]) and not only_moves
    }

    def run(*args: jax.Array) -> list[jax.Array]:
        placed = [
            jax.reshard(x, plan.operand_specs[index]) if index in unplaced else x
            for index, x in enumerate(args)
        ]
        values = executor.execute(
            plan.arriving(unplaced),
            primitive.name,
            bind,
            functools.partial(local_params, params),
            [result.dtype for result in results],
            placed,
        )
        # Every op's lowering states its type.
        return [
            x if spec.unreduced else jax.reshard(x, spec)
            for x, spec in zip(values, (r.sharding.spec for r in results), strict=True)
        ]

    def by_way_of_device(*args: jax.Array) -> list[jax.Array]:
        values = run(*jax.device_put(args, jax.memory.Space.Device))
        return [
            jax.device_put(x, jax.memory.Space.Host) if _is_on_host(aval) else x
            for x, aval in zip(values, ctx.avals_out, strict=True)
        ]

    return by_way_of_device if leaves_host else run


def _is_mishandled(plan: Plan, mesh: AbstractMesh, dtypes: Sequence[Any], only_moves: bool) -> bool:
    """Whether XLA would fail on one of an op's dtypes: in a collective, or on a CPU in a sort."""
    is_at_risk = plan.traffic or (not only_moves and (mesh.auto_axes or platform.is_cpu()))
    return bool(is_at_risk) and any(map(platform.mishandles, dtypes))


def _is_on_host(aval: Any) -> bool:
    """On an accelerator, neither a collective nor a kernel can read such an array."""
    return aval.memory_space is jax.memory.Space.Host


def bound_as_written(primitive: core.Primitive) -> Callable[..., Any]:
    """`primitive.bind`, under the present metadata and `compute_on` wherever it is called."""
    annotations = private.annotations()

    def bind(*args: Any, **params: Any) -> Any:
        with private.annotated(annotations):
            return primitive.bind(*args, **params)

    return bind


def local_params(params: Mapping[str, Any]) -> dict[str, Any]:
    """An op's parameters for the inside of a `shard_map`, where its mesh is another."""
    return {name: _moved_inside(value) for name, value in avals.unrequested(params).items()}


def _moved_inside(value: Any) -> Any:
    """Retypes the reducer of a window, a scatter or a `reduce` for the present mesh."""
    if type(value) is tuple:
        return tuple(map(_moved_inside, value))
    if not private.is_jaxpr(value):
        return value
    jaxpr, no_mesh = private.opened(value), NamedSharding(AbstractMesh((), ()), jax.P())
    fresh = functools.cache(lambda var: core.Var(var.aval.update(sharding=no_mesh)))

    def retyped(atoms: Any) -> list[Any]:
        return [
            core.Literal(x.val, x.aval.update(sharding=no_mesh))
            if isinstance(x, core.Literal)
            else fresh(x)
            for x in atoms
        ]

    context = core.current_jaxpr_eqn_context()
    eqns = [
        eqn.replace(
            retyped(eqn.invars), retyped(eqn.outvars), params=local_params(eqn.params), ctx=context
        )
        for eqn in jaxpr.eqns
    ]
    variables = {name: retyped(getattr(jaxpr, name)) for name in ("constvars", "invars", "outvars")}
    return private.closed_like(value, jaxpr.replace(eqns=eqns, **variables))
