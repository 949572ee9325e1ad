"""Other libraries' primitives that are lowered as a JAX function.

Such a primitive often types its results by shape and dtype alone, which reads as replicated and
has every result gathered. The function that it is lowered as knows better.
"""

import functools
from collections.abc import Sequence

from sharding_rules import avals, private, registry, staging
from sharding_rules.inference import op_types
from sharding_rules.private import Aval, ClosedJaxpr, Fn, Params, core


def body(eqn: core.JaxprEqn, platforms: Sequence[str] | None) -> ClosedJaxpr | None:
    """Returns the closed jaxpr that another library's op on Explicit axes is lowered as, if any.

    None of `platforms` may have a lowering of its own. None stands for every platform.
    """
    operands = avals.of_equation(eqn)[0]
    fn = _lowered_as(eqn.primitive, operands, eqn.params, platforms)
    return staging.jaxpr_of(fn, *operands, instead_of=eqn) if fn else None


def _lowered_as(
    primitive: core.Primitive,
    operands: Sequence[Aval],
    params: Params,
    platforms: Sequence[str] | None,
) -> Fn | None:
    if registry.lookup(primitive) or not avals.explicit_mesh(operands):
        return None
    if primitive in private.jax_primitives():
        return None
    fn = private.lowered_function(primitive, platforms)
    return functools.partial(fn, **params) if fn else None


def retyped(
    primitive: core.Primitive,
    operands: Sequence[Aval],
    results: Sequence[Aval],
    params: Params,
) -> Sequence[Aval]:
    """`results`, as the op's own rule typed them, with its body's shardings if they state none."""
    if not op_types.mesh_of(operands, params) or not any(map(avals.is_sharded, operands)):
        return results
    if not all(type(r) is core.ShapedArray and not avals.is_sharded(r) for r in results):
        return results
    fn = _lowered_as(primitive, operands, params, None)
    if fn is None or not any(r.ndim for r in results):
        return results
    traced = staging.jaxpr_of(fn, *operands)
    if [r.shape for r in results] != [r.shape for r in traced.out_avals]:
        return results
    return [
        result.update(sharding=found.sharding) if avals.is_sharded(found) else result
        for result, found in zip(results, traced.out_avals, strict=True)
    ]
