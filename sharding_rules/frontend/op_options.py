"""From an equation to the `Options` that the solver has for it."""

import dataclasses
import enum
import functools
import math
from collections.abc import Iterable, Sequence

import jax
import jax.numpy as jnp
from jax.sharding import AbstractMesh

from sharding_rules import avals, keys, private, registry, staging
from sharding_rules.inference import op_types
from sharding_rules.ir import resharding
from sharding_rules.ir.mesh import Grid, Spec
from sharding_rules.ir.options import Limits, Options, Role
from sharding_rules.ir.rule import Factor, Kind, Rule, factors_of, parallel_dims, whole_dims
from sharding_rules.ir.sharding import Sharding
from sharding_rules.ir.strategy import Strategy, Transfer
from sharding_rules.ir.variant import Tensor, Work
from sharding_rules.kernels import bits, blocks
from sharding_rules.private import Aval, core, util
from sharding_rules.rules import arithmetic

Avals = tuple[Aval, ...]

_SUMMABLE = ("bfloat16", "float32", "float64", "complex64", "complex128")
"""The dtypes whose range is wide enough for a sum to be left partial."""


def is_placeable(aval: Aval, mesh: AbstractMesh) -> bool:
    """Whether the schedule may shard a value of this type as it likes."""
    if not _is_static_array(aval):
        return False
    if not aval.sharding.mesh.empty and avals.explicit_mesh([aval]) != mesh:
        return False
    is_plain = aval.memory_space is jax.memory.Space.Device and not private.has_layout(aval)
    has_bytes = aval.size and hasattr(aval.dtype, "itemsize") and aval.dtype != jax.dtypes.float0
    return bool(is_plain and has_bytes and not avals.is_tagged(aval.sharding))


def is_unconstrained(context: core.JaxprEqnContext, mesh: AbstractMesh) -> bool:
    """Whether nothing in an op's context ties it to its types, as `no_collectives` does."""
    with context.manager:
        present = jax.sharding.get_abstract_mesh()
        on_mesh = present.empty or present == mesh
        return on_mesh and not private.forbidden_axes() and private.annotations()[1] is None


def has_no_mesh(aval: Aval) -> bool:
    """Whether the type of an array does not say how it is sharded."""
    return type(aval) is core.ShapedArray and bool(aval.ndim) and aval.sharding.mesh.empty


class Known(enum.IntEnum):
    """What is known of an operand's value, as far as partial sums care."""

    NOTHING = enum.auto()
    ZERO = enum.auto()
    """It is +0 throughout."""
    SHRINKS = enum.auto()
    """It is a literal, by which the op cannot scale anything up."""


def known_of(literal: core.Literal, facts: registry.Facts) -> Known:
    """Returns what a literal does to the operand that an op with these facts scales by it."""
    if not jnp.issubdtype(getattr(literal.aval, "dtype", bool), jnp.inexact):
        return Known.NOTHING
    number = complex(literal.val)
    if facts.divides:
        number = 1 / number if number else math.inf
    return Known.SHRINKS if abs(number.real) + abs(number.imag) <= 1 else Known.NOTHING


def tensor_on(mesh: AbstractMesh, aval: Aval) -> Tensor:
    """Returns a type as a tensor. What is not an array on `mesh` counts as replicated."""
    if not _is_static_array(aval):
        return Tensor((), 0, Sharding(()))
    spec = avals.spec_of(aval) if aval.sharding.mesh == mesh else ((),) * aval.ndim
    return Tensor(tuple(map(int, aval.shape)), getattr(aval.dtype, "itemsize", 0), Sharding(spec))


def _is_static_array(aval: Aval) -> bool:
    return type(aval) is core.ShapedArray and core.is_constant_shape(aval.shape)


def _sides(
    mesh: AbstractMesh, operands: Sequence[Aval], results: Sequence[Aval]
) -> tuple[Grid, list[Tensor], list[Tensor]]:
    before, after = ([tensor_on(mesh, aval) for aval in side] for side in (operands, results))
    return avals.grid_of(mesh), before, after


def fixed(mesh: AbstractMesh, operands: Avals, results: Avals) -> Options:
    """Returns the options of a boundary whose values are sharded as their types say."""
    sides = _sides(mesh, operands, results)
    crossing = 0.0
    if len(operands) == len(results):
        for source, target, tensor in zip(operands, results, sides[2], strict=True):
            if is_on_host(source) != is_on_host(target):
                crossing += tensor.nbytes / sides[0].shards(tensor.sharding.spec)
    return Options(*sides, Role.BOUNDARY, work=Work(offloaded=crossing))


def is_on_host(aval: Aval) -> bool:
    """Whether a value is in host memory."""
    return getattr(aval, "memory_space", None) is jax.memory.Space.Host


@util.cache(max_size=4096)
def of_boundary(
    mesh: AbstractMesh, operands: Avals, results: Avals, is_free: bool, defers: bool
) -> Options:
    """Returns the options of a region's boundary. A scan's stacked arrays have one more dim."""
    if not is_free or not all(is_placeable(aval, mesh) for aval in operands + results):
        return fixed(mesh, operands, results)
    shared = [Factor() for _ in range(min(aval.ndim for aval in operands + results))]
    before, after = (
        [whole_dims(x.ndim - len(shared)) + shared for x in side] for side in (operands, results)
    )
    rule = Rule(before, after, linear=[tuple(range(len(operands)))])
    limits = Limits(deferring=defers and operands[0].dtype.name in _SUMMABLE)
    return Options(*_sides(mesh, operands, results), Role.BOUNDARY, None, [rule], limits)


def of_uneven_pin(mesh: AbstractMesh, aval: core.ShapedArray, spec: Spec) -> Options:
    """Returns the options of a value that must be on the axes of `spec`, in any tiling."""
    dims = [parallel_dims(aval)]
    rules = [Rule(dims, dims)]
    limits = Limits(pinned=spec)
    return Options(*_sides(mesh, [aval], [aval]), Role.BOUNDARY, None, rules, limits)


def of_statement(mesh: AbstractMesh, grid: Grid, aval: Aval, has_operand: bool) -> Options:
    """Returns the options of an argument, a result or a pin that may have any type's sharding."""
    dims = [parallel_dims(aval)]
    tensors = [tensor_on(mesh, aval)]
    limits = Limits(False, False, is_statement=True)
    rule = Rule(dims * has_operand, dims)
    return Options(grid, tensors * has_operand, tensors, Role.BOUNDARY, None, [rule], limits)


def without_rule(mesh: AbstractMesh, eqn: core.JaxprEqn) -> Options:
    """Returns the options of an op that has no rule, and so runs as it is typed."""
    operands, results = avals.of_equation(eqn)
    with staging.context_of(eqn):
        typed = op_types.strategy_of(eqn.primitive, operands, results, eqn.params)
    sides = _sides(mesh, operands, results)
    collectives = _written_collective(eqn) + _gathers_for_host(eqn, *sides[:2])
    return Options(*sides, Role.HEAVY, typed, collectives=collectives)


def _gathers_for_host(eqn: core.JaxprEqn, grid: Grid, operands: list[Tensor]) -> list[Transfer]:
    """What XLA gathers for a callback, which gets its arrays whole."""
    if not registry.facts_of(eqn.primitive).calls_host or eqn.params.get("partitioned"):
        return []
    found = []
    for index, tensor in enumerate(operands):
        axes = grid.splitting(sum(tensor.sharding.spec, ()))
        if size := tensor.nbytes * (1 - 1 / grid.count(axes)):
            found.append(Transfer(resharding.ALL_GATHER, axes, size, index))
    return found


def _written_collective(eqn: core.JaxprEqn) -> list[Transfer]:
    """The transfer of an op that is a collective, in a user's `shard_map`."""
    kind = registry.facts_of(eqn.primitive).collective
    if kind is None or not eqn.invars:
        return []
    operands, results = avals.of_equation(eqn)
    grid = Grid(operands[0].sharding.mesh.shape)
    names = eqn.params.get("axes") or eqn.params.get("axis_name")
    names = names if isinstance(names, tuple) else (names,)
    axes = grid.splitting(tuple(name for name in names if name in grid.sizes))
    if not axes or not all(map(_is_static_array, results)):
        return []
    share = resharding.step(grid, kind, axes, (), ()).share
    size = sum(avals.tensor_of(result).nbytes for result in results)
    return [Transfer(kind, axes, share * size)]


@util.cache(max_size=4096)
def with_rule(
    mesh: AbstractMesh,
    primitive: core.Primitive,
    operands: Avals,
    results: Avals,
    key: keys.Params,
    known: tuple[Known, ...],
    is_free: bool,
    is_final: bool,
    context: core.JaxprEqnContext,
) -> Options:
    """Returns the options of an op that has a rule, which are its own for each set of arguments.

    `known` says what is known of each operand's value. The op runs as typed unless it `is_free`.
    Unless it `is_final`, its types will change, and may then split any sum.
    """
    params = dict(key)
    sides = _sides(mesh, operands, results)
    entry = registry.lookup(primitive)
    assert entry and entry.rule
    typed = op_types.strategy_of(primitive, operands, results, params)
    if not all(_is_static_array(x) and hasattr(x.dtype, "itemsize") for x in operands + results):
        return Options(*sides, Role.HEAVY, typed)
    work = op_types.work_of(primitive, operands, results, params)
    rules = _distinct(registry.variants(entry.rule, entry.name, operands, results, params))
    role = Role.BOUNDARY if entry.facts.only_moves else _role(rules[0], work)
    # Where only XLA can combine an op's parts it runs as typed, but random bits need no combining.
    is_drawn = entry.facts.by_position and private.config.threefry_partitionable.value
    is_understood = rules[0].combine != "compiler" or is_drawn
    # A library's call takes empty arrays for the operands that it is not given.
    given = (x for x in operands + results if x.size or not entry.facts.is_kernel)
    are_placeable = all(is_placeable(aval, mesh) for aval in given)
    states_order = params.get("reduction_order") is not None
    if not (is_free and are_placeable and is_understood) or states_order:
        return Options(*sides, role, typed, work=work)

    linear = _deferrable(rules[0], operands, results, known)
    keeps_sums_whole = False
    if is_final and _would_round_parts(rules, typed, results):
        if entry.facts.sums_in_f32:
            work = work._replace(keeps_parts_in_f32=True)
            linear = ()  # it would round each device's part of its operand's sum
        else:
            # cuDNN's attention rounds to 16 bits on its way in any case.
            keeps_sums_whole = entry.origin == "user"
    rules = [dataclasses.replace(rule, linear=[linear]) if linear else rule for rule in rules]
    # What a user's kernel makes of padding is unknown, and random bits go by their place.
    # Padding is masked with zeros, which one dtype lacks.
    has_zero = all(blocks.has_zero(x.dtype) for x in operands)
    is_flexible = entry.origin == "built-in" and not is_drawn and has_zero
    limits = Limits(
        uneven=is_flexible and not entry.facts.is_kernel,
        subaxes=is_flexible and not entry.facts.names_axes,
        deferring=bool(linear),
        adds=entry.facts.adds,
        starts_at_zero=entry.facts.adds and known[0] is Known.ZERO,
        keeps_sums_whole=keeps_sums_whole,
    )
    return Options(*sides, role, typed, rules, limits, work)


def _distinct(rules: Iterable[Rule]) -> list[Rule]:
    """Variants that print alike relate the same dims in the same way, and count as one."""
    found: dict[str, Rule] = {}
    for rule in rules:
        found.setdefault(str(rule), rule)
    return list(found.values())


def of_described(mesh: AbstractMesh, eqn: core.JaxprEqn) -> Options | None:
    """Returns the options of a call that has rules; None if it must be read as its body."""
    operands, results = avals.of_equation(eqn)
    given = eqn.params["described"]
    rate = arithmetic.rate(operands, None, is_product=True)
    work = Work(given.flops, rate=rate, is_product=True)
    rules = given.rules
    # A reshard would add up partial results in their own dtype, which the typed call avoids.
    reduces = any(f.kind is Kind.REDUCTION for rule in rules for f in rule.factors)
    reduces |= any(rule.partial for rule in rules)
    is_narrow = any(x.dtype == bool or bits.may_overflow(x) for x in results)
    if (reduces and is_narrow) or not given.is_unchanged():
        return None
    typed = op_types.strategy_under(
        lambda *_: rules[0], given.name, operands, results, {}, mesh, True, work
    )
    limits = Limits(
        uneven=False,
        subaxes=False,
        accepts=functools.partial(given.accepts, operands, results),
        keeps_sums_whole=_would_round_parts(rules, typed, results),
    )
    options = Options(*_sides(mesh, operands, results), Role.HEAVY, typed, rules, limits, work)
    return options if options.is_free else None


def _would_round_parts(
    rules: Sequence[Rule], typed: Strategy | None, results: Sequence[Aval]
) -> bool:
    """Whether an op adds up to bf16, and as it is typed rounds only the complete sum.

    The parts of a sum may be far larger than it, so rounding each can cost most of its digits.
    """
    if not any(x.dtype == jnp.bfloat16 for x in results) or (typed and typed.splits_sum):
        return False
    return any(rule.adds_over(factor) for rule in rules for factor in rule.factors)


def _role(rule: Rule, work: Work) -> Role:
    if not rule.native or work.is_product:
        return Role.HEAVY
    held = {factor for result in rule.results for dim in result for factor in factors_of(dim)}
    reduces = any(f.kind is not Kind.WHOLE and f not in held for f in rule.factors)
    return Role.REDUCING if reduces else Role.LIGHT


def _deferrable(
    rule: Rule, operands: Avals, results: Avals, known: Sequence[Known]
) -> Sequence[int]:
    """The operands through which partial sums can pass with the same result, up to rounding.

    That rules out a narrower dtype, and a factor that may be above 1: a device's term can
    overflow where the sum does not.
    """
    for group in rule.linear:
        dtypes = [operands[index].dtype for index in group]
        if not all(dtype.name in _SUMMABLE for dtype in [*dtypes, *(x.dtype for x in results)]):
            continue
        if jnp.finfo(results[0].dtype).bits < max(jnp.finfo(dtype).bits for dtype in dtypes):
            continue
        scales = (i for i, x in enumerate(operands) if jnp.issubdtype(x.dtype, jnp.inexact))
        if all(index in group or known[index] is Known.SHRINKS for index in scales):
            return group
    return ()
