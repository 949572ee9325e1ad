"""From an equation to the scheduler's `Options` for it."""

import dataclasses
import enum
import math
from collections.abc import Sequence
from typing import Any

import jax
import jax.numpy as jnp
from jax.sharding import AbstractMesh

from sharding_rules import registry
from sharding_rules.compiler import avals, inference, keys
from sharding_rules.kernels import blocks
from sharding_rules.planning.factors import Factor, Kind, Rule, parallel_dims, whole_dims
from sharding_rules.planning.layout import Grid, Layout, Spec
from sharding_rules.scheduling.candidates import Limits, Options, Role
from sharding_rules.shim import private
from sharding_rules.shim.private import core, util

_SUMMABLE = ("bfloat16", "float32", "float64", "complex64", "complex128")
"""The dtypes whose range is wide enough for a sum to be left pending."""


def is_placeable(aval: Any, mesh: AbstractMesh) -> bool:
    """Whether the schedule may lay out a value of this type as it likes."""
    if type(aval) is not core.ShapedArray or not core.is_constant_shape(aval.shape):
        return False
    if not aval.sharding.mesh.empty and avals.explicit_mesh([aval]) != mesh:
        return False
    is_plain = aval.memory_space is jax.memory.Space.Device and not private.has_layout(aval)
    has_bytes = aval.size and hasattr(aval.dtype, "itemsize") and aval.dtype != jax.dtypes.float0
    return bool(is_plain and has_bytes and not avals.is_tagged(aval.sharding))


def is_unconstrained(eqn: core.JaxprEqn, mesh: AbstractMesh) -> bool:
    """Whether nothing in an op's context ties it to its types, as `no_collectives` does."""
    with eqn.ctx.manager:
        context = jax.sharding.get_abstract_mesh()
        on_mesh = context.empty or context == mesh
        return on_mesh and not private.forbidden_axes() and private.annotations()[1] is None


class Known(enum.Enum):
    """What is known of an operand's value, as far as partial sums care."""

    NOTHING = enum.auto()
    ZERO = enum.auto()
    """It is +0 throughout."""
    SHRINKS = enum.auto()
    """It is a literal, by which the op cannot scale anything up."""


def known_of(literal: core.Literal, primitive: core.Primitive) -> Known:
    """Returns what a literal does to the operand of `primitive` that it scales."""
    if not jnp.issubdtype(getattr(literal.aval, "dtype", bool), jnp.inexact):
        return Known.NOTHING
    number = complex(literal.val)
    if registry.facts_of(primitive).divides:
        number = 1 / number if number else math.inf
    return Known.SHRINKS if abs(number.real) + abs(number.imag) <= 1 else Known.NOTHING


def layout_of(aval: Any, mesh: AbstractMesh) -> Layout:
    """As `avals.layout_of`. What is not an array on `mesh` is whole, and never moves."""
    if type(aval) is not core.ShapedArray or not core.is_constant_shape(aval.shape):
        return Layout((), 0, ())
    spec = avals.spec_of(aval) if aval.sharding.mesh == mesh else ((),) * aval.ndim
    return Layout(tuple(map(int, aval.shape)), getattr(aval.dtype, "itemsize", 0), spec)


def fixed(
    operands: Sequence[Any], results: Sequence[Any], mesh: AbstractMesh, role: Role
) -> Options:
    """For an op with no plan, whose values lie as their types say."""
    before, after = ([layout_of(x, mesh) for x in side] for side in (operands, results))
    return Options(avals.grid_of(mesh), before, after, role)


@util.cache(max_size=4096)
def of_port(
    operands: tuple[Any, ...], results: tuple[Any, ...], mesh: AbstractMesh, is_free: bool
) -> Options:
    """For a value that crosses a region's boundary. A scan's stacked arrays have one more dim."""
    if not is_free or not all(is_placeable(aval, mesh) for aval in operands + results):
        return fixed(operands, results, mesh, Role.PORT)
    shared = [Factor() for _ in range(min(aval.ndim for aval in operands + results))]
    dims = [
        [whole_dims(x.ndim - len(shared)) + shared for x in side] for side in (operands, results)
    ]
    rule = Rule(*dims, linear=[tuple(range(len(operands)))])  # type: ignore[misc,arg-type]
    before, after = ([layout_of(x, mesh) for x in side] for side in (operands, results))
    limits = Limits(deferring=operands[0].dtype.name in _SUMMABLE)
    return Options(avals.grid_of(mesh), before, after, Role.PORT, None, [rule], limits)


@util.cache(max_size=4096)
def of_uneven_pin(aval: core.ShapedArray, spec: Spec, mesh: AbstractMesh) -> Options:
    """For a value that must lie on the axes of `spec`, in whichever frames suit its neighbours."""
    dims, layouts = parallel_dims(aval), [layout_of(aval, mesh)]
    limits, rule = Limits(pinned=spec), Rule([dims], [dims])
    return Options(avals.grid_of(mesh), layouts, layouts, Role.PORT, None, [rule], limits)


@util.cache(max_size=4096)
def of_statement(
    aval: core.ShapedArray, has_operand: bool, mesh: AbstractMesh, grid: Grid
) -> Options:
    """For an argument, a result or a pin that may have any sharding that a type can state."""
    dims, layouts = [parallel_dims(aval)], [layout_of(aval, mesh)]
    limits, rule = Limits(uneven=False, is_statement=True), Rule(dims * has_operand, dims)
    return Options(grid, layouts * has_operand, layouts, Role.PORT, None, [rule], limits)


def of_op(
    eqn: core.JaxprEqn, known: tuple[Known, ...], mesh: AbstractMesh, is_free: bool
) -> Options:
    """For an op that runs no body. `known` says what is known of each operand's value."""
    operands, results = avals.of_equation(eqn)
    if not registry.rule_of(eqn.primitive):
        with eqn.ctx.manager:
            plan = inference.planned(eqn.primitive, operands, results, eqn.params)
        before, after = ([layout_of(x, mesh) for x in side] for side in (operands, results))
        return Options(avals.grid_of(mesh), before, after, Role.HEAVY, plan)
    is_free = is_free and not eqn.effects and is_unconstrained(eqn, mesh)
    with eqn.ctx.manager:
        types = tuple(operands), tuple(results)
        return _of_op(eqn.primitive, *types, keys.Params(eqn.params), known, mesh, is_free)


@util.cache(max_size=4096)
def _of_op(
    primitive: core.Primitive,
    operands: inference.Avals,
    results: inference.Avals,
    key: keys.Params,
    known: tuple[Known, ...],
    mesh: AbstractMesh,
    is_free: bool,
) -> Options:
    params, grid, entry = dict(key), avals.grid_of(mesh), registry.lookup(primitive)
    assert entry
    before, after = ([layout_of(x, mesh) for x in side] for side in (operands, results))
    plan = inference.planned(primitive, operands, results, params)
    if not all(is_placeable(aval, mesh) for aval in operands + results):
        return Options(grid, before, after, Role.HEAVY, plan)
    rules = _rules(entry, operands, results, params, grid)
    role = Role.PORT if entry.facts.only_moves else _role(rules[0])
    is_drawn = entry.facts.by_position and private.config.threefry_partitionable.value
    is_known = rules[0].combine != "compiler" or is_drawn
    if not is_free or not is_known or params.get("reduction_order") is not None:
        return Options(grid, before, after, role, plan)
    linear = _deferrable(rules[0], operands, results, known)
    rules = [dataclasses.replace(rule, linear=[linear]) if linear else rule for rule in rules]
    # What a user's kernel makes of garbage is unknown, and random bits go by their place.
    # Garbage is masked with zeros, which one dtype lacks.
    has_zero = all(blocks.has_zero(x.dtype) for x in operands)
    uneven = entry.origin == "built-in" and not is_drawn and has_zero
    limits = Limits(
        uneven,
        bool(linear),
        inference.widening(primitive, results),
        adds=entry.facts.adds,
        starts_at_zero=entry.facts.adds and known[0] is Known.ZERO,
    )
    return Options(grid, before, after, role, plan, rules, limits)


def _rules(
    entry: registry.Entry,
    operands: inference.Avals,
    results: inference.Avals,
    params: Any,
    grid: Grid,
) -> list[Rule]:
    """The op's rule. One that has two ways gives it for operands in many shards, and in one."""
    fn, devices = entry.rule, grid.devices
    assert fn
    counts: list[registry.ShardCount] = [registry.shard_count]
    if registry.has_two_ways(fn):
        counts += [lambda x, dim: devices if x.shape[dim] > 1 else 1, lambda x, dim: 1]
    ways = [(fn, count) for count in counts]
    if entry.facts.other_way:
        ways.append((entry.facts.other_way, registry.shard_count))
    rules = [
        registry.apply(way, entry.name, operands, results, params, count) for way, count in ways
    ]
    if len(rules) == 1:
        return rules
    return sorted({str(rule): rule for rule in rules}.values(), key=_severed)


def _severed(rule: Rule) -> tuple[int, int, int]:
    """How many factors lead nowhere. The rule with the fewest defines the classes."""
    kinds = [factor.kind for factor in rule.factors]
    return kinds.count(Kind.WHOLE), kinds.count(Kind.REDUCTION), -len(kinds)


def _role(rule: Rule) -> Role:
    if not rule.native or rule.flops:
        return Role.HEAVY
    dims = [dim for result in rule.results for dim in result]
    held = {factor for dim in dims for factor in ([dim] if isinstance(dim, Factor) else dim)}
    reduces = any(f.kind is not Kind.WHOLE and f not in held for f in rule.factors)
    return Role.REDUCING if reduces else Role.LIGHT


def _deferrable(
    rule: Rule, operands: inference.Avals, results: inference.Avals, known: Sequence[Known]
) -> Sequence[int]:
    """The operands through which partial sums can pass with the same result, up to rounding.

    That rules out a narrower dtype, and a factor that may be above 1: a device's term can
    overflow where the sum does not.
    """
    for group in rule.linear:
        dtypes = [operands[index].dtype for index in group]
        others = [
            (x, value is Known.SHRINKS)
            for i, (x, value) in enumerate(zip(operands, known, strict=True))
            if i not in group
        ]
        if not all(dtype.name in _SUMMABLE for dtype in [*dtypes, *(x.dtype for x in results)]):
            continue
        if jnp.finfo(results[0].dtype).bits < max(jnp.finfo(dtype).bits for dtype in dtypes):
            continue
        if all(shrinks or not jnp.issubdtype(x.dtype, jnp.inexact) for x, shrinks in others):
            return group
    return ()
