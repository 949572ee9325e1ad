"""Steers round the faults of XLA's partitioner on the Auto axes of a mixed mesh.

No type says where those axes are. So an op that XLA could get wrong on them always runs in the
executor's `shard_map`, in a form that is right wherever they are.
"""

from collections.abc import Sequence

import jax
import jax.numpy as jnp
from jax import Array
from jax.sharding import AbstractMesh

from sharding_rules.ir.rule import Kind
from sharding_rules.ir.strategy import Strategy
from sharding_rules.ir.variant import Tensor, Variant
from sharding_rules.kernels import bits, blocks
from sharding_rules.private import Fn


def are_present(mesh: AbstractMesh | None = None) -> bool:
    """Whether an Auto axis may split arrays on a mesh, by default the present one."""
    mesh = mesh or jax.sharding.get_abstract_mesh()
    return any(mesh.shape[axis] > 1 for axis in mesh.auto_axes)


def is_at_risk(strategy: Strategy, dtypes: Sequence[jnp.dtype]) -> bool:
    """Whether XLA may be wrong if an Auto axis splits an op whose results have these dtypes."""
    variant = strategy.op
    return bool(variant.rule.no_auto) or may_overflow(variant) or _drops_nans(variant, dtypes)


def computed(variant: Variant, local: Fn, operands: Sequence[Array], is_users: bool) -> list[Array]:
    """Returns `local(*operands)`, which is an op on one device's blocks.

    If its rule `is_users`, nothing is known of what it does with NaNs.
    """
    operands = _kept_off(variant, variant.operands, operands)
    results = jax.tree.leaves(local(*operands))
    if not is_users and _drops_nans(variant, [x.dtype for x in results]):
        # The same op on floats that mark the NaNs, by the value that wins, finds where they reach.
        mark = 1 if variant.rule.combine == "max" else -1
        marks = [
            jnp.where(jnp.isnan(x), mark, 0).astype(x.dtype) if bits.is_float(x) else x
            for x in operands
        ]
        (reached,) = jax.tree.leaves(local(*marks))
        results = [jnp.where(reached == mark, jnp.nan, results[0])]
    return _kept_off(variant, variant.results, results)


def may_overflow(variant: Variant) -> bool:
    """Whether XLA would add up an op's partial sums in f16 or f8."""
    return variant.work.widening > 1 and _reduces(variant)


def _drops_nans(variant: Variant, dtypes: Sequence[jnp.dtype]) -> bool:
    """Whether an op takes maxima or minima of floats. XLA's across devices drop NaNs."""
    has_nan = jnp.issubdtype(dtypes[0], jnp.floating) and dtypes[0] != jnp.float8_e8m0fnu
    return variant.rule.combine in ("max", "min") and _reduces(variant) and has_nan


def _kept_off(variant: Variant, tensors: Sequence[Tensor], given: Sequence[Array]) -> list[Array]:
    """The blocks of some of an op's arrays, with no Auto axis where its rule wants none."""
    found = []
    for tensor, block in zip(tensors, given, strict=True):
        dims = [
            dim
            for dim, factors in enumerate(tensor.dims)
            if any(factor in variant.rule.no_auto for factor in factors)
        ]
        found.append(blocks.unsplit(block, dims) if dims else block)
    return found


def _reduces(variant: Variant) -> bool:
    return any(factor.kind is Kind.REDUCTION for factor in variant.rule.factors)
