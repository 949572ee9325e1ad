"""`pl.kernel` and `plgpu.kernel`, which bind `mpmd_map`. Stock refuses them any sharded operand.

Such a kernel has no block specs, so nothing says which part of an array a core reads. It runs on
whole operands. Only a dim that `vmap` adds is divided, as the kernel cannot see it.
"""

import functools
from collections.abc import Sequence

import jax

from sharding_rules import avals
from sharding_rules.backend.shardable import shardable
from sharding_rules.inference import op_types
from sharding_rules.ir.rule import Factor, Rule, whole_dims
from sharding_rules.private import Aval, Fn, Param, Tree, Value, core
from sharding_rules.registry import Results

_GPU_KERNELS = "jax._src.pallas.mosaic_gpu.core"


def mpmd_map(stock: Fn, meshes_and_fns: Param, /, out_types: Tree = (), **options: Param) -> Fn:
    """Hooks `_mpmd_map`, which makes the function that `pl.kernel` returns."""
    plain = stock(meshes_and_fns, out_types, **options)

    def on_one_device(*args: Tree) -> Tree:
        return stock(meshes_and_fns, jax.tree.map(_unsharded, out_types), **options)(*args)

    def call(*args: Tree) -> Tree:
        if _are_on_mesh(args):
            return _on_whole_operands(on_one_device, args)
        is_stated = any(_unsharded(x) is not x for x in jax.tree.leaves(out_types))
        return (on_one_device if is_stated else plain)(*args)

    return call


def custom_vmap(stock: Fn, self: Param, /, *args: Tree, **kwargs: Tree) -> Tree:
    """Hooks `custom_vmap.__call__`, for the one that `plgpu.kernel` returns.

    Its rule makes the mapped dim an axis of the grid, so each device must apply that to its own
    examples. We hook this, and not `plgpu.kernel`, so as not to import Mosaic GPU.
    """
    if getattr(self.fun, "__module__", None) == _GPU_KERNELS and _are_on_mesh(args):
        return _on_whole_operands(functools.partial(stock, self, **kwargs), args)
    return stock(self, *args, **kwargs)


def _are_on_mesh(args: Tree) -> bool:
    """Whether they are arrays, and not refs, with Explicit axes in play."""
    leaves = jax.tree.leaves(args)
    if not all(map(core.valid_jaxtype, leaves)):
        return False
    return op_types.mesh_of(list(map(core.typeof, leaves)), {}) is not None


def _unsharded(out_type: Param) -> Param:
    """A result's type without its Explicit axes, which it may have from an operand."""
    typed = core.typeof(out_type) if isinstance(out_type, jax.Array) else out_type
    mesh = getattr(getattr(typed, "sharding", None), "mesh", None)
    if mesh is None or not mesh.explicit_axes:
        return out_type
    return jax.ShapeDtypeStruct(out_type.shape, out_type.dtype)


def _on_whole_operands(fn: Fn, args: Tree) -> Tree:
    leaves, structure = jax.tree.flatten(args)

    def kernel(*operands: Value) -> Tree:
        return fn(*jax.tree.unflatten(structure, operands))

    return _mappable(kernel, [])(*leaves)


def _mappable(fn: Fn, mapped: Sequence[Sequence[bool]]) -> Fn:
    """`fn`, run shard by shard. Each of `mapped` says which operands have one more dim in front."""

    def rule(*operands: Aval, results: Results) -> Rule:
        batch = [Factor() for _ in mapped]
        described = []
        for index, aval in enumerate(operands):
            own = [factor for factor, has in zip(batch, mapped, strict=True) if has[index]]
            described.append(own + whole_dims(aval.ndim - len(own)))
        return Rule(described, [batch + whole_dims(x.ndim - len(batch)) for x in results])

    call = jax.custom_batching.custom_vmap(shardable(rule)(fn))

    @call.def_vmap
    def on_own_examples(size: int, has_dim: Sequence[bool], *operands: Value) -> Tree:
        types = (avals.type_of(x) for x, has in zip(operands, has_dim, strict=True) if has)
        axes = {axis for aval in types if aval for axis in avals.spec_of(aval)[0]}
        kernel = functools.wraps(fn)(jax.vmap(fn, tuple(0 if has else None for has in has_dim)))
        with core.remove_explicit_mesh_axis_names(tuple(axes & avals.hidden_axes())):
            results = _mappable(kernel, [has_dim, *mapped])(*operands)
        return results, jax.tree.map(lambda _: True, results)

    return call
