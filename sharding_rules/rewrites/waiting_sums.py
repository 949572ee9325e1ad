"""Adds up a product's parts after the contraction that follows it, where the result is smaller.

Experts' rows are then summed once for each token, after they have met their gates. Until then each
value has two more dims in front: for the shards of the groups, and for those of the contracted dim.
"""

import collections
import functools
from collections.abc import Container, Sequence
from typing import NamedTuple

import jax
import jax.numpy as jnp
from jax import Array, lax

from sharding_rules import avals, private
from sharding_rules.analyses import summands
from sharding_rules.analyses.summands import Parts, Step
from sharding_rules.analyses.view import Atom, View
from sharding_rules.frontend.op_options import Known
from sharding_rules.frontend.structure import Solution
from sharding_rules.ir.mesh import Axes, Grid, Spec, with_dim, without
from sharding_rules.kernels import blocks
from sharding_rules.private import core
from sharding_rules.rewrites.edit import Edit
from sharding_rules.rewrites.rewrite import Match, Rewrite, Site
from sharding_rules.tracing import ragged_parts, replicas, reshards
from sharding_rules.tracing.reshards import Why


class _Held(NamedTuple):
    """Stands for a value: `atom` has its `parts`, and any `term` is added to their sum."""

    atom: Atom
    parts: Parts
    term: Atom | None


def match(view: View, eqn: core.JaxprEqn) -> Match:
    """The ragged dots with the same groups are one site, since one feeds the next."""
    if _parts(view, eqn) is None:
        return None
    alike = [eqn]
    if eqn.primitive is private.ragged_dot_general_p:
        readers = view.readers(view.origin(eqn.invars[2]))
        alike = [op for op, _ in readers if op and op.primitive is eqn.primitive]
    products = {id(op): (op, parts) for op in alike if (parts := _parts(view, op))}
    if view.position(eqn) > min(view.position(op) for op, _ in products.values()):
        return None
    steps = summands.steps(view, products)
    if not any(any(step.operands) for step in steps):
        return None
    is_dense = eqn.primitive is lax.dot_general_p
    if is_dense and view.solutions and not _may_pay(view, steps):
        return None
    return Site(functools.partial(_build, steps, products.keys()))


def _may_pay(view: View, steps: Sequence[Step]) -> bool:
    """Whether the sums that remain are well below what a device now receives for the product.

    Nearly every product of a sharded model is a site, and each trial costs a solve.
    """
    inside = {id(step.eqn) for step in steps}
    grid = avals.grid_of(view.options.mesh)
    summed = 0.0
    for var in (var for step in steps for var in step.eqn.outvars):
        if any(id(reader) not in inside for reader, _ in view.readers(var)):
            tensor = avals.tensor_of(var.aval)  # type: ignore[arg-type]
            summed += tensor.nbytes / grid.shards(tensor.sharding.spec)
    received = _received(view, view.solutions[-1])
    return 2 * summed < sum(received.get(step.eqn.outvars[0], 0) for step in steps)


def _received(view: View, solution: Solution) -> dict[core.Var, float]:
    """By its first result, the bytes of each op's collectives, with the reshards on both sides."""
    if view.outer:
        return _received(view.outer, solution)
    reading, schedule = solution
    if (_received, schedule) not in view.memo:
        found = collections.defaultdict[core.Var, float](float)
        for row in (row for row in schedule.table.rows if row.bytes):
            makers = [schedule.graph.values[row.reshard.value].producer] if row.reshard else []
            for eqn in (reading.origins[number].eqn for number in (row.op, *makers)):
                if eqn and eqn.outvars:
                    found[eqn.outvars[0]] += row.bytes
        view.memo[_received, schedule] = found
    return view.memo[_received, schedule]


def _parts(view: View, eqn: core.JaxprEqn) -> Parts | None:
    """The parts that a product is in, by its types; None if it is in one."""
    (lhs, rhs, *others), (result,) = avals.of_equation(eqn)
    grid = avals.grid_of(view.options.mesh)
    of_groups: Axes = ()
    if eqn.primitive is lax.dot_general_p:
        left, right = eqn.params["dimension_numbers"][0]
    elif _is_plain_ragged_dot(eqn):
        left, right = eqn.params["ragged_dot_dimension_numbers"].dot_dimension_numbers[0]
        of_groups = grid.splitting(avals.spec_of(rhs)[0])
    else:
        return None
    if not left or result.dtype not in summands.SUMMABLE:
        return None
    dim = _dim_to_split(eqn)
    typed = (avals.spec_of(x)[dims[dim]] for x, dims in ((rhs, right), (lhs, left)))
    of_terms = next(
        filter(None, (grid.splitting(axes) for axes in without(tuple(typed), of_groups))), ()
    )
    if not (of_groups or of_terms) or not view.may_rewrite(eqn):
        return None
    if of_terms and result.dtype == jnp.bfloat16:
        # Its parts may be rounded only if the typed program does so too.
        options = view.options.of_op(eqn, (Known.NOTHING,) * (2 + len(others)), True)
        of_terms = of_terms if options.typed.splits_sum else ()
    if not (of_groups or of_terms):
        return None
    return Parts(of_groups, of_terms, result.dtype, None if of_terms else 0, may_add=bool(others))


def _is_plain_ragged_dot(eqn: core.JaxprEqn) -> bool:
    """Whether it is [m, k] by [g, k, n] or [g, n, k], with ragged rows."""
    numbers = eqn.params["ragged_dot_dimension_numbers"]
    lhs, rhs, sizes, *_ = avals.of_equation(eqn)[0]
    (contracted, _), (batch, _) = numbers.dot_dimension_numbers
    dims = contracted, batch, numbers.lhs_ragged_dimensions, numbers.rhs_group_dimensions
    is_plain = (
        list(map(list, dims)) == [[1], [], [0], [0]] and eqn.params.get("group_offset") is None
    )
    return is_plain and (lhs.ndim, rhs.ndim, sizes.ndim) == (2, 3, 1) and lhs.shape[0] < 2**31


def _dim_to_split(eqn: core.JaxprEqn) -> int:
    """Which of a product's pairs of contracted dims is in most shards."""
    if eqn.primitive is not lax.dot_general_p:
        return 0
    lhs, rhs = avals.of_equation(eqn)[0]
    pairs = zip(*eqn.params["dimension_numbers"][0], strict=True)
    counts = [max(avals.shard_count(lhs, a), avals.shard_count(rhs, b)) for a, b in pairs]
    return counts.index(max(counts))


def _build(steps: Sequence[Step], products: Container[int], edit: Edit) -> None:
    """The old ops stay for whatever else reads them, and then work on the sums."""
    view = edit.view
    grid = avals.grid_of(view.options.mesh)
    held: dict[Atom, _Held] = {}
    sizes = steps[0].eqn.invars[2:]  # those of the groups, if there are any
    for step in steps:
        eqn = step.eqn
        operands = list(eqn.invars)
        term = None
        for slot, wanted in enumerate(step.operands):
            if wanted:
                operands[slot], given, term = held[view.origin(eqn.invars[slot])]
                if given.rows is not None and wanted.rows is None:
                    zeroed = functools.partial(_own_rows_only, given.rows)
                    (operands[slot],) = edit.traced(eqn, zeroed, [operands[slot], *sizes])
        if id(eqn) in products:
            results = edit.traced(eqn, functools.partial(_product, grid, step), operands)
        elif eqn.primitive is lax.add_p and step.results[0].rows is None:
            results = [x for x, own in zip(operands, step.operands, strict=True) if own]
            term = _with_term(edit, step, term)
        else:
            results = edit.traced(eqn, functools.partial(_on_each_part, step), operands)
            term = term and _on_term(edit, step, term)
        for var, atom, parts in zip(eqn.outvars, results, step.results, strict=True):
            held[var] = _Held(atom, parts, term)
        if step.may_sum:
            summed = functools.partial(_summed, step.results[0])
            edit.replace(eqn, summed, [*results, term] if term else results)


def _with_term(edit: Edit, step: Step, term: Atom | None) -> Atom:
    """What is held beside the parts after an addition."""
    if term:
        return _on_term(edit, step, term)
    (added,) = (x for x, own in zip(step.eqn.invars, step.operands, strict=True) if not own)
    (result,) = avals.of_equation(step.eqn)[1]
    return edit.compute(step.eqn, lambda x: jnp.broadcast_to(x, result.shape), [added], result)


def _on_term(edit: Edit, step: Step, term: Atom) -> Atom:
    """Repeats an op on what is held beside the parts."""
    operands = []
    for atom, own in zip(step.eqn.invars, step.operands, strict=True):
        operands.append(edit.compute(step.eqn, lambda x: x, [term], atom.aval) if own else atom)
    return edit.repeat(step.eqn, operands)[0]


def _product(grid: Grid, step: Step, lhs: Array, rhs: Array, *sizes: Array) -> Array:
    """Its type has the parts on their axes, since the solver starts from the types."""
    eqn = step.eqn
    (parts,) = step.results
    terms = grid.count(parts.of_terms)
    params = avals.unrequested(eqn.params)
    if sizes:
        if step.operands[0]:
            lhs = lhs[:, 0]
        else:
            lhs = reshards.drop_axes(lhs, parts.of_groups, Why.VMAP)
            lhs = lax.broadcast(lhs, [grid.count(parts.of_groups)])
            lhs = reshards.respec(lhs, lambda _, s: with_dim(s, 0, parts.of_groups), Why.VMAP)
        spec = _spec(parts, avals.spec_of(avals.of_equation(eqn)[1][0]))
        return ragged_parts.parts(lhs, rhs, sizes[0], spec, params, eqn.ctx.xla_metadata)
    dims = [each[_dim_to_split(eqn)] for each in params["dimension_numbers"][0]]
    runs = []
    for x, dim in zip((lhs, rhs), dims, strict=True):
        x = reshards.onto_mesh(x, jax.sharding.get_abstract_mesh())
        x = reshards.drop_axes(x, parts.of_terms, Why.VMAP)
        x = x.reshape(*x.shape[:dim], terms, -1, *x.shape[dim + 1 :])
        spec = with_dim(avals.spec_of(core.typeof(x)), dim, parts.of_terms)
        runs.append(reshards.to(x, spec, Why.VMAP))
    return jax.vmap(functools.partial(eqn.primitive.bind, **params), tuple(dims))(*runs)[None]


def _on_each_part(step: Step, *operands: Array) -> list[Array]:
    def bind(*args: Array) -> list[Array]:
        params = avals.unrequested(step.eqn.params)
        return private.bind(step.eqn.primitive, replicas.alike(*args), params)

    parts = step.results[0]
    given = []
    for x, own in zip(operands, step.operands, strict=True):
        if own:
            given.append(_placed(parts, x))
        else:
            given.append(reshards.drop_axes(x, parts.of_groups + parts.of_terms, Why.VMAP))
    axes = tuple(0 if own else None for own in step.operands)
    return jax.vmap(jax.vmap(bind, axes), axes)(*given)


def _spec(parts: Parts, spec: Spec) -> Spec:
    """The sharding of the parts of a value that has `spec`."""
    return parts.of_groups, parts.of_terms, *without(spec, parts.of_groups + parts.of_terms)


def _placed(parts: Parts, x: Array) -> Array:
    return reshards.respec(x, lambda _, spec: _spec(parts, spec[2:]), Why.RESULT)


def _own_rows_only(rows: int, x: Array, sizes: Array) -> Array:
    """Zeroes the padding, so that the value is the sum of its parts."""
    owner = ragged_parts.owners(sizes, x.shape[2 + rows], len(x))
    is_own = owner == lax.iota(owner.dtype, len(x))[:, None]
    return blocks.select(lax.broadcast_in_dim(is_own, x.shape, [0, 2 + rows]), x, blocks.zero(x))


def _summed(parts: Parts, x: Array, *terms: Array) -> Array:
    """Its type says that this sum is split, as the product's was, so that it keeps its dtype."""
    return functools.reduce(jnp.add, terms, lax.reduce_sum(_placed(parts, x), (0, 1)))


REWRITE = Rewrite(
    "one sum after the contraction", [lax.dot_general_p, private.ragged_dot_general_p], match
)
