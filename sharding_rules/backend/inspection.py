"""What can be told of a user's function from its jaxpr."""

from collections.abc import Hashable, Iterator

import jax
import numpy as np

from sharding_rules import avals, keys, private, registry
from sharding_rules.inference import op_types
from sharding_rules.private import ClosedJaxpr, core


def _equations(jaxpr: ClosedJaxpr) -> Iterator[core.JaxprEqn]:
    for eqn in private.opened(jaxpr).eqns:
        yield eqn
        for body in private.bodies(eqn):
            yield from _equations(body)


def is_opaque(jaxpr: ClosedJaxpr) -> bool:
    """Whether it has an op that XLA may refuse to partition, as it does a TPU kernel."""
    return any(registry.lookup(eqn.primitive) is None for eqn in _equations(jaxpr))


def fingerprint(jaxpr: ClosedJaxpr) -> Hashable:
    """Returns a key that two jaxprs share if they print alike, and their constants are the same."""
    bodies = [jaxpr, *(body for eqn in _equations(jaxpr) for body in private.bodies(eqn))]
    atoms = [atom for eqn in _equations(jaxpr) for atom in eqn.invars]
    atoms += [atom for body in bodies for atom in private.opened(body).outvars]
    values = [atom.val for atom in atoms if isinstance(atom, core.Literal)]
    values += [constant for body in bodies for constant in getattr(body, "consts", ())]
    # An array on a device never changes, and may be too large to read.
    exact = (id(x) if isinstance(x, jax.Array) else keys.exact(np.asarray(x)) for x in values)
    return str(jaxpr), *exact


def flops(jaxpr: ClosedJaxpr) -> float:
    """Returns its arithmetic, with at least one operation for each element that an op gives."""
    total = 0.0
    for eqn in private.opened(jaxpr).eqns:
        operands, results = avals.of_equation(eqn)
        if registry.facts_of(eqn.primitive).control:
            total += eqn.params.get("length", 1) * sum(map(flops, private.bodies(eqn)))
        else:
            work = op_types.work_of(eqn.primitive, operands, results, eqn.params)
            total += max([work.flops, *(getattr(result, "size", 0) for result in results)])
    return total


def has_whole_tiles(jaxpr: ClosedJaxpr) -> bool:
    """Whether its Pallas kernels' tiles divide their arrays. A grid may leave out the rest."""
    grids = filter(None, (eqn.params.get("grid_mapping") for eqn in _equations(jaxpr)))
    return not any(
        size % getattr(tile, "block_size", 1)
        for grid in grids
        for mapping in grid.block_mappings
        for size, tile in zip(mapping.array_aval.shape, mapping.block_shape, strict=True)
    )
