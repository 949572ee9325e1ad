"""`shard_map` moves its arguments to its `in_specs` on Explicit axes, as it does on Auto axes."""

import contextvars
from collections.abc import Sequence, Set
from typing import Any

import jax
from jax.sharding import AbstractMesh, NamedSharding

from sharding_rules import avals, private, settings, staging
from sharding_rules.avals import to_spec
from sharding_rules.ir.mesh import Spec, without
from sharding_rules.private import Aval, Fn, Param, Tree, Value, core, mlir
from sharding_rules.tracing import replicas, reshards
from sharding_rules.tracing.reshards import Why

_manual_axes: contextvars.ContextVar[Set[str]] = contextvars.ContextVar("manual_axes")


def note_manual_axes(stock: Fn, *args: Tree) -> Any:
    """Hooks `_shmap_checks`, which works out the axes that a call makes manual, to note them."""
    mesh, axes = stock(*args)
    _manual_axes.set(frozenset(axes) - set(mesh.manual_axes))
    return mesh, axes


def move_arguments(stock: Fn, f: Fn, mesh: AbstractMesh, *args: Tree) -> None:
    """Hooks `_check_specs_vs_args`, after which stock refuses an argument sharded otherwise.

    The caller goes on to use the list of arguments that it passes, so we edit that.
    """
    stock(f, mesh, *args)
    if not mesh.explicit_axes:
        return
    *_, specs, arguments = args
    manual = _manual_axes.get(frozenset())
    if settings.current().mode != "resolve" or not manual <= set(mesh.explicit_axes):
        return
    for index, (x, wanted) in enumerate(zip(arguments, specs, strict=True)):
        aval = core.shaped_abstractify(x)
        is_placed = avals.explicit_mesh([aval]) == mesh.abstract_mesh
        is_loose = type(aval) is core.ShapedArray and aval.sharding.mesh.empty
        if isinstance(wanted, jax.P) and (is_placed or is_loose):
            spec = _argument_spec(aval, wanted, manual, mesh)
            if spec != avals.respecified(aval, avals.spec_of(aval)):
                x = x if is_placed else jax.reshard(x, NamedSharding(mesh, jax.P()))
                arguments[index] = reshards.move(x, spec, Why.SHARD_MAP)


def _argument_spec(
    aval: core.ShapedArray, wanted: jax.P, manual: Set[str], mesh: AbstractMesh
) -> jax.P:
    """`wanted`, with the axes that stay Explicit kept on their dims as far as they divide them."""
    grid = avals.grid_of(mesh.abstract_mesh)
    own = aval.sharding.spec
    named = to_spec(wanted.partitions, aval.ndim)
    kept = without(avals.spec_of(aval), {*manual, *avals.hidden_axes()})
    if jax.config.jax_remove_size_one_mesh_axis_from_type:
        named = tuple(map(grid.splitting, named))
    spec = []
    for size, first, rest in zip(aval.shape, named, kept, strict=True):
        while size % grid.count(first + rest):
            rest = rest[:-1]
        spec.append(first + rest)
    reduced = own.reduced - manual
    unreduced = own.unreduced - manual
    return avals.tagged(tuple(spec), reduced | wanted.reduced, unreduced | wanted.unreduced)


def block_type(
    stock: Fn, mesh: AbstractMesh, manual: Set[str], check_vma: Param, spec: jax.P, aval: Aval
) -> Aval:
    """Hooks `_shard_shaped_array`. In a `shard_map` of ours, nothing varies along a user's axes."""
    block = stock(mesh, manual, check_vma, spec, aval)
    if isinstance(check_vma, replicas.Unchecked):
        return private.varying(block, frozenset())
    return block


def result_type(stock: Fn, mesh: AbstractMesh, check_vma: Param, spec: jax.P, aval: Aval) -> Aval:
    """Hooks `_unshard_shaped_array`. All that leaves a `shard_map` of ours varies along them."""
    result = stock(mesh, check_vma, spec, aval)
    if isinstance(check_vma, replicas.Unchecked):
        return private.varying(result, result.mat.varying | check_vma.axes)
    return result


def transpose(stock: Fn, cotangents: Sequence[Value], *args: Tree, **params: Param) -> Tree:
    """Hooks the transpose of `shard_map`, which divides cotangents as `jax.numpy` does.

    Outside the scope of x64 that the call was in, stock so rounds them to 32 bits. We enter it.
    """
    with staging.x64_for(filter(None, map(avals.type_of, cotangents))):
        return stock(cotangents, *args, **params)


def lowered_sharding(
    stock: Fn,
    ctx: mlir.LoweringRuleContext,
    mesh: AbstractMesh,
    manual: Set[str],
    spec: Any,
    aval: Aval,
) -> Any:
    """Hooks `_shardy_shard_map_sharding`, where jax 0.10 gathers the axes that stay Explicit.

    That happens under a sharded `vmap`. We name them, as later versions do.
    """
    if (own := avals.explicit_mesh([aval])) and not own.auto_axes:
        if _starts_with(avals.spec_of(aval), to_spec(spec.partitions, aval.ndim), manual):
            spec = aval.sharding.spec
    return stock(ctx, mesh, manual, spec, aval)


def _starts_with(spec: Spec, named: Sequence[Sequence[str]], manual: Set[str]) -> bool:
    """Whether each dim of `spec` has its `named` axes first, and no other manual one."""
    return all(
        axes[: len(first)] == first and set(manual).isdisjoint(axes[len(first) :])
        for axes, first in zip(spec, named, strict=True)
    )
