"""The reshards that the hooks add to a program, each marked with its reason."""

import enum
from collections.abc import Callable, Iterable

import jax
from jax.sharding import AbstractMesh, NamedSharding

from sharding_rules import avals, settings
from sharding_rules.avals import to_partition_spec
from sharding_rules.diagnostics import policy
from sharding_rules.inference import op_types
from sharding_rules.ir.mesh import Spec, rehomed, without
from sharding_rules.private import Aval, Tree, Value, core
from sharding_rules.rules import elementwise


class Why(enum.Enum):
    """The reason for a reshard. Its `scope` names it in jaxprs and compiled programs."""

    COTANGENT = "A cotangent takes its primal's sharding."
    TANGENT = "A tangent takes its primal's sharding."
    RESULT = "An op has the same type under a transform as without it."
    OPERAND = "The mapped op needs its operand sharded this way."
    VMAP = "The mapped dims of a vmap share one sharding, whose axes no other dim can carry."
    CARRY = "A carry leaves a loop's body as it entered."
    SCAN = "A scan steps through dim 0, which must be whole."
    BRANCH = "The branches of a conditional share one type."
    WHOLE = "The function needs a dim whole."
    RULE = "The rule of a shardable function needs it."
    BROADCAST = "Arrays that are broadcast together share one sharding."
    CONSTRAINT = "with_sharding_constraint asks for it."
    DERIVATIVE = "A scan of maxima in shards of odd length needs its dim whole, in case of ties."
    SHARD_MAP = "A shard_map takes its argument as its in_specs say."
    REF = "A ref keeps its sharding."
    TRACED = "The op was traced with this sharding, before a loop's carry had settled."
    PIN = "The program asks for it."

    @property
    def scope(self) -> str:
        return f"reshard_for_{self.name.lower()}"

    @classmethod
    def within(cls, names: str) -> "Why | None":
        """The reason that the innermost of these named scopes gives, if any does."""
        why = max(cls, key=lambda why: names.rfind(why.scope))
        return why if why.scope in names else None


_UNREVIEWED = {
    *(Why.COTANGENT, Why.TANGENT, Why.DERIVATIVE, Why.RESULT),
    *(Why.CONSTRAINT, Why.OPERAND, Why.RULE),
}
"""Nobody could write these by hand, or the op that they serve has been reviewed already."""


def move(x: Value, spec: Spec | jax.P, why: Why) -> Value:
    """`x`, an array on Explicit axes, with the sharding `spec`. A `Spec` keeps its tags."""
    aval = core.typeof(x)
    spec = spec if isinstance(spec, jax.P) else avals.respecified(aval, spec)
    mesh = aval.sharding.mesh
    if why not in _UNREVIEWED and settings.current().mode == "strict":
        result = avals.with_spec(aval, mesh, spec)
        strategy = op_types.strategy_under(
            elementwise.reshard, "reshard", [aval], [result], {}, mesh, fixed=True
        )
        policy.forbid_reshard(why.value, strategy, aval)
    if mesh.auto_axes and not aval.size and not isinstance(x, core.Tracer):
        # Beside an Auto axis, an eager op's type comes from XLA, which shards nothing empty.
        return jax.device_put(x, x.sharding.update(spec=spec))
    return reshard(x, mesh, spec, why)


def reshard(x: Value, mesh: AbstractMesh, spec: jax.P, why: Why) -> Value:
    """As `move`, whatever the mode."""
    with jax.named_scope(why.scope):
        return jax.reshard(x, NamedSharding(mesh, spec))


def match(x: Value, like: Aval, why: Why) -> Value:
    """`x` with the sharding of the type `like`, if that is all that they differ in."""
    if isinstance(x, jax.Array) and avals.differ_in_sharding(core.typeof(x), like):
        return move(x, like.sharding.spec, why)
    return x


def match_tree(tree: Tree, like: Iterable[Aval], why: Why) -> Tree:
    """`match` for each leaf. A tree of another size is left for stock JAX to report."""
    leaves, structure = jax.tree.flatten(tree)
    like = list(like)
    if len(leaves) != len(like):
        return tree
    matched = [match(x, aval, why) for x, aval in zip(leaves, like, strict=True)]
    return (
        tree
        if all(a is b for a, b in zip(matched, leaves, strict=True))
        else jax.tree.unflatten(structure, matched)
    )


def to(x: Value, spec: Spec, why: Why) -> Value:
    """`x` with the sharding `spec`, if it is on Explicit axes. Other values pass through."""
    aval = avals.type_of(x)
    return x if aval is None or spec == avals.spec_of(aval) else move(x, spec, why)


def respec(x: Value, change: Callable[[core.ShapedArray, Spec], Spec], why: Why) -> Value:
    """As `to`, with the sharding that `change` makes of the type of `x` and its spec."""
    aval = avals.type_of(x)
    return x if aval is None else to(x, change(aval, avals.spec_of(aval)), why)


def drop_axes(x: Value, axes: Iterable[str], why: Why) -> Value:
    return respec(x, lambda _, spec: without(spec, axes), why)


def drop_hidden_axes(x: Value) -> Value:
    """`x` without the axes that enclosing `vmap`s have on their mapped dims."""
    return drop_axes(x, avals.hidden_axes(), Why.VMAP)


def clear_dims(x: Value, dims: Iterable[int], why: Why = Why.WHOLE) -> Value:
    """`x` with `dims` whole. Their axes move to the outermost other dims that they divide."""

    def cleared(aval: core.ShapedArray, spec: Spec) -> Spec:
        avoid = {dim % aval.ndim for dim in dims if -aval.ndim <= dim < aval.ndim}
        axes = [axis for dim in sorted(avoid) for axis in spec[dim]]
        spec = without(spec, axes)
        for axis in axes:
            spec = rehomed(avals.grid_of(aval.sharding.mesh), aval.shape, spec, axis, avoid)
        return spec

    return respec(x, cleared, why)


def onto_mesh(x: Value, mesh: AbstractMesh) -> Value:
    """`x` replicated on `mesh`, if it is an array or a scalar that has no mesh yet."""
    if (
        core.valid_jaxtype(x)
        and type(aval := core.typeof(x)) is core.ShapedArray
        and aval.sharding.mesh.empty
    ):
        return jax.reshard(x, NamedSharding(mesh, to_partition_spec(())))
    return x
