"""Nests a loop in another, so that a sum across devices is reduced once in many trips.

A partial sum may be added to only so often, and must start from zero: see `solve/partial_sums.py`.
So the inner loop adds up a block of trips from zero, and the outer one adds that to the carry.
"""

from collections.abc import Callable, Sequence

import jax
import jax.numpy as jnp
from jax import lax

from sharding_rules import avals, private
from sharding_rules.analyses import folds
from sharding_rules.analyses.folds import Fold
from sharding_rules.analyses.view import View
from sharding_rules.frontend import regions
from sharding_rules.frontend.structure import Solution
from sharding_rules.private import Fn, Tree, Value, core, util
from sharding_rules.rewrites.rewrite import Match, Obstacle, Rewrite, Site
from sharding_rules.solve import partial_sums
from sharding_rules.tracing import replicas, reshards
from sharding_rules.tracing.reshards import Why

Carry = list[Value]


def match(view: View, eqn: core.JaxprEqn) -> Match:
    """It matches the loops whose sums some solution so far reduces on every trip."""
    blocks = [_blocks(view, solution).get(eqn.outvars[0]) for solution in view.solutions]
    return in_blocks(view, eqn, min(filter(None, blocks))) if any(blocks) else None


def in_blocks(view: View, eqn: core.JaxprEqn, block: int) -> Match:
    """As `match`, for blocks of at most so many trips."""
    loop = (_nested_scan if eqn.primitive is lax.scan_p else _nested_while)(view, eqn, block)
    if isinstance(loop, Obstacle) or loop is None:
        return loop
    return Site(lambda edit: edit.replace(eqn, loop))


def _blocks(view: View, solution: Solution) -> dict[core.Var, int]:
    """By its first result, the most trips in a block of each loop that sums too often."""
    if view.outer:
        return _blocks(view.outer, solution)
    if solution.schedule not in view.memo:
        found: dict[core.Var, int] = {}
        for number, block in partial_sums.blocks_worth_trying(solution.schedule).items():
            loop = solution.reading.origins[number].eqn
            assert loop
            found[loop.outvars[0]] = min(block, found.get(loop.outvars[0], block))
        view.memo[solution.schedule] = found
    return view.memo[solution.schedule]


def _nested_scan(view: View, eqn: core.JaxprEqn, most: int) -> Fn | None:
    params = eqn.params
    length = params["length"]
    body = params["jaxpr"]
    consts, carries = private.scan_counts(params)
    sums = _float_sums(view.inner(eqn, body), consts, carries)
    if not sums or length >= 2**31:
        return None
    result_types = avals.of_equation(eqn)[1]
    block = _block_length(length, most)

    def loop(*operands: Value) -> list[Value]:
        fixed, init, xs = util.split_list(operands, [consts, carries])

        if block == length:  # it only needs its sums to start from zero
            return _from_zero(
                lambda start: lax.scan_p.bind(*fixed, *start, *xs, **params), init, sums
            )

        # Each trip reads and writes its own row, as a scan does. Blocks of rows would be copies.
        def step(state: Carry, _: None) -> tuple[Carry, None]:
            carry, ys, (done,) = util.split_list(state, [carries, len(result_types) - carries])
            row = length - 1 - done if params["reverse"] else done
            given = reshards.match_tree(
                [*fixed, *carry, *(_row(x, row) for x in xs)], body.in_avals, Why.CARRY
            )
            carry, rows = util.split_list(core.jaxpr_as_fun(body)(*given), [carries])
            ys = [_with_row(y, new, row) for y, new in zip(ys, rows, strict=True)]
            return _typed_like([*carry, *ys, done + 1], state), None

        def trips(state: Carry, count: int) -> Carry:
            def run(start: Carry) -> Carry:
                return lax.scan(step, start, length=count, unroll=params["unroll"])[0]

            return _from_zero(run, state, sums)

        state = [*init, *map(replicas.zeros, result_types[carries:]), jnp.int32(0)]
        blocks, rest = divmod(length, block)
        if blocks > 1:
            state = lax.scan(lambda each, _: (trips(each, block), None), state, length=blocks)[0]
        else:
            state = trips(state, block)
        state = trips(state, rest) if rest else state
        return reshards.match_tree(state[:-1], result_types, Why.CARRY)

    return loop


def _nested_while(view: View, eqn: core.JaxprEqn, block: int) -> Fn | Obstacle | None:
    params = eqn.params
    test = params["cond_jaxpr"]
    body = params["body_jaxpr"]
    counts = [params["cond_nconsts"], params["body_nconsts"]]
    result_types = avals.of_equation(eqn)[1]
    sums = _float_sums(view.inner(eqn, body), counts[1], len(result_types))
    if not sums:
        return None
    predicate = view.inner(eqn, test)
    tested = predicate.body.invars[counts[0] :]
    sums = [index for index in sums if not next(predicate.readers(tested[index]), None)]
    if not sums:
        return Obstacle("its predicate reads the sum")
    if any(map(private.has_side_effects, predicate.body.eqns)):  # it runs once more in each block
        return Obstacle("its predicate has a side effect")

    def loop(*operands: Value) -> list[Value]:
        tested, fixed, init = util.split_list(operands, counts)

        def goes_on(carry: Carry) -> Value:
            return core.jaxpr_as_fun(test)(*tested, *carry)[0]

        def step(state: Tree) -> Tree:
            carry, done = state
            return _typed_like(core.jaxpr_as_fun(body)(*fixed, *carry), carry), done + 1

        def goes_on_in_block(state: Tree) -> Value:
            carry, done = state
            return goes_on(carry) & (done < block)

        def run(start: Carry) -> Carry:
            with jax.named_scope(f"{regions.ONE_BLOCK}{block}"):
                return lax.while_loop(goes_on_in_block, step, (start, jnp.int32(0)))[0]

        with jax.named_scope(regions.OVER_BLOCKS):
            last = lax.while_loop(goes_on, lambda carry: _from_zero(run, carry, sums), init)
        return reshards.match_tree(last, result_types, Why.CARRY)

    return loop


def _float_sums(body: View, consts: int, carries: int) -> list[int]:
    types = body.jaxpr.in_avals[consts:]
    found = [index for index, fold in folds.of(body, consts, carries).items() if fold is Fold.SUM]
    return [index for index in found if jnp.issubdtype(types[index].dtype, jnp.inexact)]


def _block_length(length: int, most: int) -> int:
    """One that divides the length, if any is nearly the `most`, since a rest repeats the body."""
    if length <= most:
        return length
    divisors = (size for size in range(most, 3 * most // 4, -1) if length % size == 0)
    return next(divisors, most)


def _from_zero(run: Callable[[Carry], Carry], carry: Carry, sums: Sequence[int]) -> Carry:
    """`run(carry)`, in which the carries `sums` start from zero and get their start added after."""
    start = [
        replicas.zeros(core.typeof(x)) if index in sums else x for index, x in enumerate(carry)
    ]
    last = run(start)
    totals = [carry[index] + x if index in sums else x for index, x in enumerate(last)]
    return reshards.match_tree(totals, map(core.typeof, last), Why.CARRY)


def _row(x: Value, index: Value) -> Value:
    return lax.dynamic_index_in_dim(x, index, keepdims=False, allow_negative_indices=False)


def _with_row(x: Value, row: Value, index: Value) -> Value:
    return lax.dynamic_update_index_in_dim(x, row, index, 0, allow_negative_indices=False)


def _typed_like(values: Carry, like: Carry) -> Carry:
    return reshards.match_tree(list(values), map(core.typeof, like), Why.CARRY)


REWRITE = Rewrite("loop in blocks of trips", [lax.scan_p, lax.while_p], match)
