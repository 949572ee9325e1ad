"""What can be told of a user's function from its jaxpr."""

import jax
import jax.numpy as jnp

from sharding_rules import private, registry
from sharding_rules.private import ClosedJaxpr, core


def is_opaque(jaxpr: ClosedJaxpr) -> bool:
    """Whether it has an op that XLA may refuse to partition, as it does a TPU kernel."""
    entries = (registry.lookup(eqn.primitive) for eqn in private.equations(jaxpr))
    return any(entry is None or entry.facts.is_kernel for entry in entries)


def is_light(jaxpr: ClosedJaxpr) -> bool:
    """Whether it gives only floats, and does little more than read its operands."""
    for eqn in private.equations(jaxpr):
        entry = registry.lookup(eqn.primitive)
        if not entry or entry.facts.control not in (None, "call", "remat"):
            return False
        if entry.facts.flops or entry.facts.is_kernel or entry.facts.is_foreign:
            return False
    return all(jnp.issubdtype(x.dtype, jnp.floating) for x in jaxpr.out_avals)


def names_axes(jaxpr: ClosedJaxpr) -> bool:
    """Whether it has a collective or an `axis_index` along a manual axis of the present mesh."""
    manual = jax.sharding.get_abstract_mesh().manual_axes
    effects = (e for e in jaxpr.effects if isinstance(e, core.NamedAxisEffect))
    return any(effect.name in manual for effect in effects)


def has_whole_tiles(jaxpr: ClosedJaxpr) -> bool:
    """Whether its Pallas kernels' tiles divide their arrays. A grid may leave out the rest."""
    grids = filter(None, (eqn.params.get("grid_mapping") for eqn in private.equations(jaxpr)))
    return not any(
        size % getattr(tile, "block_size", 1)
        for grid in grids
        for mapping in grid.block_mappings
        for size, tile in zip(mapping.array_aval.shape, mapping.block_shape, strict=True)
    )
