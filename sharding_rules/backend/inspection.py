"""What can be told of a user's function from its jaxpr."""

import dataclasses
from collections.abc import Callable, Hashable, Iterable, Iterator, Sequence

import jax
import jax.numpy as jnp
import numpy as np
from jax.sharding import AbstractMesh

from sharding_rules import keys, private, registry
from sharding_rules.ir.mesh import Grid, Shape
from sharding_rules.ir.rule import Rule
from sharding_rules.kernels.shards import Shards
from sharding_rules.private import Aval, ClosedJaxpr, Param, Tree, core
from sharding_rules.tracing.described import described_p


def unsharded(fn: Callable[..., Tree], types: Sequence[Aval]) -> tuple[ClosedJaxpr, Tree]:
    """Returns the jaxpr of a function on whole arrays, and the shapes of its results."""
    with jax.sharding.use_abstract_mesh(AbstractMesh((), ())):
        whole = (jax.ShapeDtypeStruct(t.shape, t.dtype, weak_type=t.weak_type) for t in types)
        return jax.make_jaxpr(lambda *xs: fn(*xs), return_shape=True)(*whole)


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


def watching(rules: list[Rule], types: Sequence[Aval], shapes: list[Shape]) -> Callable[[], bool]:
    """Returns a test of whether the rules' programs still compute what they do now."""
    whole = Shards(Grid({}), {}, shapes, described_p.bind, {}, jnp.int32, {})

    def now() -> Hashable:
        try:
            jaxpr, _ = unsharded(lambda *xs: [r.local(whole, *xs) for r in rules if r.local], types)
        except Exception:  # a user's program that cannot run unsharded is left as it is typed
            return object()
        return Fingerprint(jaxpr)

    before = now()
    return lambda: now() == before


class Fingerprint:
    """A key that two jaxprs share only if they compute the same.

    A parameter that cannot be looked into, such as a callback, must be the same object in both.
    """

    def __init__(self, jaxpr: ClosedJaxpr) -> None:
        self._length, self._parts = len(private.opened(jaxpr).eqns), _parts(jaxpr)

    def __hash__(self) -> int:
        return self._length

    def __eq__(self, other: object) -> bool:
        return isinstance(other, Fingerprint) and self._parts == other._parts


def _parts(value: Param) -> object:
    if private.is_jaxpr(value):
        return _parts(getattr(value, "consts", ())), *_jaxpr_parts(private.opened(value))
    if isinstance(value, jax.Array):  # it never changes, and may be too large to read
        return id(value), value
    if isinstance(value, tuple | list):
        return tuple(map(_parts, value))
    if dataclasses.is_dataclass(value) and not isinstance(value, type):  # as a Pallas grid is
        return type(value), *(_parts(getattr(value, f.name)) for f in dataclasses.fields(value))
    return keys.exact(
        np.asarray(value) if hasattr(value, "__array__") and not isinstance(value, type) else value
    )


def _jaxpr_parts(jaxpr: core.Jaxpr) -> Iterator[object]:
    numbers: dict[core.Var, int] = {}

    def atoms(found: Iterable[core.Atom]) -> list[object]:
        return [
            (
                x.aval,
                _parts(x.val)
                if isinstance(x, core.Literal)
                else numbers.setdefault(x, len(numbers)),
            )
            for x in found
        ]

    yield atoms([*jaxpr.constvars, *jaxpr.invars])
    for eqn in jaxpr.eqns:
        # The rest of a call's parameters are its name and its derivatives, made anew in each trace.
        is_call = registry.facts_of(eqn.primitive).control in ("call", "remat")
        params = private.bodies(eqn) if is_call else list(eqn.params.items())
        yield eqn.primitive, _parts(params), atoms([*eqn.invars, *eqn.outvars])
    yield atoms(jaxpr.outvars)


def has_whole_tiles(jaxpr: ClosedJaxpr) -> bool:
    """Whether its Pallas kernels' tiles divide their arrays. A grid may leave out the rest."""
    grids = filter(None, (eqn.params.get("grid_mapping") for eqn in private.equations(jaxpr)))
    return not any(
        size % getattr(tile, "block_size", 1)
        for grid in grids
        for mapping in grid.block_mappings
        for size, tile in zip(mapping.array_aval.shape, mapping.block_shape, strict=True)
    )
