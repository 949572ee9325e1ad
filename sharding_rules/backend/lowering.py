"""Lowers one op by a strategy: its typed one, or the one that a schedule has chosen."""

import contextlib
import dataclasses
import functools
from collections.abc import Callable, Sequence

import jax
import jax.numpy as jnp
from jax import Array
from jax.core import ShapedArray
from jax.sharding import AbstractMesh, NamedSharding

from sharding_rules import avals, private, registry, staging
from sharding_rules.backend import auto_axes, executor
from sharding_rules.frontend.op_options import is_on_host
from sharding_rules.inference import op_types
from sharding_rules.ir import resharding
from sharding_rules.ir.rule import Kind
from sharding_rules.ir.strategy import Strategy
from sharding_rules.kernels import bits, platform
from sharding_rules.private import Lowered, Params, core, mlir


def lower_typed(
    primitive: core.Primitive, ctx: mlir.LoweringRuleContext, args: Lowered, params: Params
) -> Lowered | None:
    """Returns an op's lowered results; None if XLA's partitioner does as well with it as it is."""
    operands, results = _types(ctx)
    mesh = avals.explicit_mesh([*operands, *results])
    if not mesh or not (strategy := op_types.strategy_of(primitive, operands, results, params)):
        return None
    if not any(result.size for result in results) and not ctx.tokens_in.effects():
        if not any(any(avals.spec_of(operand)) for operand in operands):
            return None
    else:
        with platform.lowering_for(private.platforms(ctx)):
            # JAX's own lowering may assume the types that it accepts.
            may_fail = op_types.is_refused(primitive, operands, params) or _leaves_host(
                strategy, ctx
            )
            may_fail = may_fail or _is_mishandled(strategy, primitive, mesh, [*operands, *results])
            may_fail = may_fail or _may_lose_clamp(primitive, operands)
            if auto_axes.are_present(mesh):
                # XLA drops a write whose start needs clamping. Our kernel clamps first.
                may_fail = may_fail or primitive is jax.lax.dynamic_update_slice_p
                may_fail = may_fail or auto_axes.is_at_risk(strategy, [x.dtype for x in results])
        if registry.facts_of(primitive).is_kernel:
            if _partitions_itself(strategy, mesh) and not may_fail:
                return None
        elif _is_left_to_xla(strategy, mesh, may_fail):
            return None
    return lower(strategy, primitive, params, ctx, args, mesh)


def lower(
    strategy: Strategy,
    primitive: core.Primitive,
    params: Params,
    ctx: mlir.LoweringRuleContext,
    args: Lowered,
    mesh: AbstractMesh,
) -> Lowered:
    """Lowers a strategy's program in an op's place, on plain types and in the default modes."""
    before, after = ([_plain(x) for x in side] for side in _types(ctx))
    annotations = private.annotations()

    def bind(*operands: Array, **changed: object) -> Array | list[Array]:
        with private.annotated(annotations):  # the op's metadata and `compute_on`
            return primitive.bind(*operands, **changed)

    def local_params(is_wide: bool) -> Params:
        return _local_params(params, is_wide, has_reducers=not is_kernel)

    is_kernel = registry.facts_of(primitive).is_kernel
    is_users = registry.overrides_stock(primitive)
    dtypes = [x.dtype for x in after]
    op = executor.BoundOp(primitive.name, bind, local_params, dtypes, is_kernel, is_users)
    with contextlib.ExitStack() as stack:
        stack.enter_context(jax.sharding.use_abstract_mesh(mesh))
        stack.enter_context(private.default_modes())
        stack.enter_context(private.checking_vma(False))
        stack.enter_context(private.on_own_axes(mesh))
        stack.enter_context(platform.lowering_for(private.platforms(ctx)))
        if executor.index_type(strategy) == jnp.int64:
            stack.enter_context(jax.enable_x64(True))
        # A reshard's annotations are for its collectives. Any other op's are not.
        if strategy.choice or not registry.facts_of(primitive).only_moves:
            stack.enter_context(private.annotated((None, None)))
        program = _program(strategy, op, primitive, params, ctx)
        inner = ctx.replace(avals_in=before, avals_out=after)
        results = staging.lowering_rule(program)(inner, *args)
    ctx.set_tokens_out(inner.tokens_out)
    return [private.state_layout(ctx, *pair) for pair in zip(results, ctx.avals_out, strict=True)]


def _program(
    strategy: Strategy,
    op: executor.BoundOp,
    primitive: core.Primitive,
    params: Params,
    ctx: mlir.LoweringRuleContext,
) -> Callable[..., Sequence[Array]]:
    """The function of an op's operands that is lowered in its place."""
    results = list(map(_plain, _types(ctx)[1]))
    if not strategy.choice and not any(r.size for r in results) and not ctx.tokens_in.effects():
        # XLA can abort on a collective of empty arrays, and here nothing needs to be read.
        return lambda *_: [jax.lax.full(r.shape, 0, r.dtype, sharding=r.sharding) for r in results]
    if strategy.op.rule.combine == "compiler":
        # On Auto axes, XLA draws only the random bits that the result's sharding asks for.
        return jax.sharding.auto_axes(
            lambda *operands: jax.tree.leaves(op.bind(*operands, **avals.unrequested(params))),
            axes=jax.sharding.get_abstract_mesh().explicit_axes,
            out_sharding=[result.sharding for result in results],
        )
    if strategy.choice:
        return lambda *operands: executor.execute(strategy, op, operands)
    # A type with no mesh does not say how its array is sharded. It may be a library call's result.
    unplaced = [
        x.sharding.mesh.empty and any(inner.spec) and not registry.facts_of(primitive).only_moves
        for x, inner in zip(_types(ctx)[0], strategy.inner_operands, strict=True)
    ]
    leaves_host = _leaves_host(strategy, ctx)

    def run(*args: Array) -> list[Array]:
        operands = list(jax.device_put(args, jax.memory.Space.Device) if leaves_host else args)
        taken = list(strategy.operands)
        steps = list(strategy.operand_steps)
        for index in (index for index, is_unplaced in enumerate(unplaced) if is_unplaced):
            taken[index] = taken[index]._replace(spec=strategy.inner_operands[index].spec)
            steps[index] = tuple(step for step in steps[index] if step.kind != resharding.SLICE)
            operands[index] = jax.reshard(
                operands[index], avals.to_partition_spec(taken[index].spec)
            )
        rest = dataclasses.replace(strategy, operands=tuple(taken), operand_steps=steps)
        values = []
        for x, aval in zip(executor.execute(rest, op, operands), ctx.avals_out, strict=True):
            spec = _plain(aval).sharding.spec
            x = x if spec.unreduced else jax.reshard(x, spec)  # every op's lowering states its type
            is_stored = leaves_host and is_on_host(aval)
            values.append(jax.device_put(x, jax.memory.Space.Host) if is_stored else x)
        return values

    return run


def _partitions_itself(strategy: Strategy, mesh: AbstractMesh) -> bool:
    """Whether to leave a kernel to its own partitioning, which alone can divide it on Auto axes."""
    steps = (*strategy.operand_steps, *strategy.result_steps)
    return strategy.op.rule.native and bool(mesh.auto_axes) and not (strategy.kernels or any(steps))


def _is_left_to_xla(strategy: Strategy, mesh: AbstractMesh, may_fail: bool) -> bool:
    """Whether to hand XLA's partitioner a typed op as it is.

    One that `may_fail` there is handed over only if nothing else can run it.
    """
    variant = strategy.op
    rule = strategy.op.rule
    if rule.combine == "compiler":
        return True
    if may_fail or strategy.kernels:
        return False
    before, after = (
        {step.kind for steps in side for step in steps}
        for side in (strategy.operand_steps, strategy.result_steps)
    )
    if any(tensor.sharding.partial for tensor in variant.tensors):
        # XLA may make a partial sum by leaving the whole value on every device (jax 0.10).
        return rule.native and (before | after).isdisjoint({resharding.KEEP_ONE, resharding.EMBED})
    if not variant.grid.splitting(variant.axes):
        return True
    # XLA can abort on a collective of empty arrays.
    if not rule.native or strategy.is_widened or not all(x.size for x in variant.operands):
        return False
    # Where some axes are Auto, only XLA knows how the operands of a contraction are sharded. It
    # must have no cause to try a halo of its own.
    if mesh.auto_axes and variant.work.is_contraction:
        sharded = (factor for x in variant.tensors for factor in x.assignment(variant.grid))
        return not any(factor.kernel or factor.kind is Kind.WHOLE for factor in sharded)
    # XLA's maximum across devices drops NaNs. Where one operand of a contraction is to be
    # sliced, it may gather the other instead. And to slice a result, it would split the op
    # along a dim that the rule could not. It sums over two sharded dims one after the other.
    summed = [f for f, axes in strategy.assignment.items() if f.kind is Kind.REDUCTION and axes]
    is_one_sum = rule.combine == "sum" and (len(summed) == 1 or bool(mesh.auto_axes))
    reductions = {resharding.ALL_REDUCE} if is_one_sum else set()
    slices = set() if variant.work.is_contraction else {resharding.SLICE}
    return before <= slices and after <= reductions


def _is_mishandled(
    strategy: Strategy, primitive: core.Primitive, mesh: AbstractMesh, types: Sequence[ShapedArray]
) -> bool:
    """Whether XLA would fail on one of an op's dtypes: in a collective, or on a CPU in a sort."""
    computes = not registry.facts_of(primitive).only_moves
    is_at_risk = strategy.transfers or (computes and (mesh.auto_axes or platform.is_cpu()))
    return bool(is_at_risk) and any(platform.mishandles(x.dtype) for x in types)


def _may_lose_clamp(primitive: core.Primitive, operands: Sequence[ShapedArray]) -> bool:
    """Whether an op reads one window, whose start XLA would not clamp if a reshard then sliced it.

    That is so even where the op itself is replicated. Its kernel clamps first.
    """
    is_lone = primitive is jax.lax.gather_p and all(n == 1 for n in operands[1].shape[:-1])
    return jax.__version_info__ < (0, 12, 1) and (is_lone or primitive is jax.lax.dynamic_slice_p)


def _types(ctx: mlir.LoweringRuleContext) -> tuple[Sequence[private.Aval], Sequence[private.Aval]]:
    return ctx.avals_in, ctx.avals_out


def _leaves_host(strategy: Strategy, ctx: mlir.LoweringRuleContext) -> bool:
    """Whether an op's operands must first go to an accelerator, for a collective or a kernel."""
    cooperates = bool(strategy.transfers or strategy.kernels)
    return cooperates and not platform.is_cpu() and any(map(is_on_host, _types(ctx)[0]))


def _plain(aval: ShapedArray) -> ShapedArray:
    """A type without what changes nothing in a kernel.

    That is its memory space, its layout, `reduced`, and the manual axes along which it varies.
    """
    spec = aval.sharding.spec.update(reduced=frozenset())
    aval = private.varying(aval, frozenset())
    return private.plain_storage(aval).update(sharding=aval.sharding.update(spec=spec))


def _local_params(params: Params, is_wide: bool, has_reducers: bool = True) -> Params:
    """An op's parameters for the inside of a `shard_map`, and for f32 results if it `is_wide`."""
    local = avals.unrequested(params)
    if has_reducers:
        local = {name: _inside(value, is_wide) for name, value in local.items()}
    if is_wide and "preferred_element_type" in local:
        local["preferred_element_type"] = jnp.dtype(jnp.float32)
    return local


def _inside(value: object, is_wide: bool) -> object:
    """Retypes the reducer of a window, a scatter or a `reduce` for the present mesh."""
    if type(value) is tuple:
        return tuple(_inside(item, is_wide) for item in value)
    if not private.is_jaxpr(value):
        return value
    jaxpr = private.opened(value)
    no_mesh = NamedSharding(AbstractMesh((), ()), jax.P())

    def retyped(aval: ShapedArray) -> ShapedArray:
        dtype = jnp.dtype(jnp.float32) if is_wide and bits.is_float(aval) else aval.dtype
        return aval.update(dtype=dtype, sharding=no_mesh)

    fresh = functools.cache(lambda var: core.Var(retyped(var.aval)))

    def atoms(old: Sequence[core.Atom]) -> list[core.Atom]:
        return [
            core.Literal(x.val, retyped(x.aval)) if isinstance(x, core.Literal) else fresh(x)  # type: ignore[arg-type]
            for x in old
        ]

    context = core.current_jaxpr_eqn_context()
    eqns = [
        eqn.replace(
            atoms(eqn.invars),
            atoms(eqn.outvars),  # type: ignore[arg-type]
            params=dict(_local_params(eqn.params, is_wide)),
            ctx=context,
        )
        for eqn in jaxpr.eqns
    ]
    variables = {name: atoms(getattr(jaxpr, name)) for name in ("constvars", "invars", "outvars")}
    return private.closed_like(value, jaxpr.replace(eqns=eqns, **variables))
