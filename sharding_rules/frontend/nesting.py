"""Nests a loop in another, so that a sum across devices is reduced once in many trips.

A partial sum may be added to only so often, and must start from zero: see `solve/partial_sums.py`.
So the inner loop adds up a block of trips from zero, and the outer one adds that to the carry.
"""

from collections.abc import Callable, Sequence
from typing import NamedTuple

import jax
import jax.numpy as jnp
import numpy as np
from jax import lax

from sharding_rules import avals, private, registry, staging
from sharding_rules.private import Aval, ClosedJaxpr, Tree, Value, core, util
from sharding_rules.rules import folds
from sharding_rules.tracing import replicas, reshards
from sharding_rules.tracing.reshards import Why

Carry = list[Value]


class Nested(NamedTuple):
    """A loop in its nested form.

    Attributes:
        jaxpr: It, as a program of the loop's operands.
        lengths: For each `while_loop` in it, by the id of its body, the length that it is taken to
            have and the most that it can have. Infinity stands for an unknown one.
    """

    jaxpr: ClosedJaxpr
    lengths: dict[int, tuple[float, float]]


def body_of(eqn: core.JaxprEqn) -> ClosedJaxpr | None:
    """Returns the body of a loop; None for any other op, and for a loop with a mapped predicate."""
    match registry.facts_of(eqn.primitive).control:
        case "scan":
            return eqn.params["jaxpr"]
        case "while" if not eqn.params["cond_jaxpr"].out_avals[0].shape:
            return eqn.params["body_jaxpr"]
    return None


def nested(eqn: core.JaxprEqn, block: int) -> Nested | None:
    """Returns a loop in blocks of at most so many trips; None if it has no sum to gain by that."""
    if registry.facts_of(eqn.primitive).control == "scan":
        return _nested_scan(eqn, block)
    return _nested_while(eqn, block)


def _nested_scan(eqn: core.JaxprEqn, most: int) -> Nested | None:
    params = eqn.params
    length, body = params["length"], params["jaxpr"]
    consts, carries = private.scan_counts(params)
    sums = _float_sums(body, consts, carries)
    if not sums or length >= 2**31:
        return None
    operand_types, result_types = avals.of_equation(eqn)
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

        state = [*init, *map(_zeros, result_types[carries:]), jnp.int32(0)]
        blocks, rest = divmod(length, block)
        if blocks > 1:
            state = lax.scan(lambda each, _: (trips(each, block), None), state, length=blocks)[0]
        else:
            state = trips(state, block)
        state = trips(state, rest) if rest else state
        return reshards.match_tree(state[:-1], result_types, Why.CARRY)

    return Nested(staging.jaxpr_of(loop, *operand_types, instead_of=eqn), {})


def _nested_while(eqn: core.JaxprEqn, block: int) -> Nested | None:
    params = eqn.params
    test, body = params["cond_jaxpr"], params["body_jaxpr"]
    counts = [params["cond_nconsts"], params["body_nconsts"]]
    operand_types, result_types = avals.of_equation(eqn)
    sums = _float_sums(body, counts[1], len(result_types))
    sums = [index for index in sums if not folds.reads(test, counts[0] + index)]
    # The test runs once more for each block, which an effect would show.
    if not sums or any(not isinstance(e, core.NamedAxisEffect) for e in test.effects):
        return None

    def loop(*operands: Value) -> list[Value]:
        tested, fixed, init = util.split_list(operands, counts)

        def goes_on(carry: Carry) -> Value:
            return core.jaxpr_as_fun(test)(*tested, *carry)[0]

        def step(state: Tree) -> Tree:
            carry, done = state
            return _typed_like(core.jaxpr_as_fun(body)(*fixed, *carry), carry), done + 1

        def run(start: Carry) -> Carry:
            state = start, jnp.int32(0)
            return lax.while_loop(lambda each: goes_on(each[0]) & (each[1] < block), step, state)[0]

        last = lax.while_loop(goes_on, lambda carry: _from_zero(run, carry, sums), init)
        return reshards.match_tree(last, result_types, Why.CARRY)

    jaxpr = staging.jaxpr_of(loop, *operand_types, instead_of=eqn)
    outer = _only_while(jaxpr)
    # The solver takes a loop of unknown length to be far shorter than a block.
    return Nested(jaxpr, {id(outer): (1, np.inf), id(_only_while(outer)): (np.inf, block)})


def _float_sums(body: ClosedJaxpr, consts: int, carries: int) -> list[int]:
    types = body.in_avals[consts:]
    found = folds.accumulators(body, consts, carries)
    return [index for index in found if jnp.issubdtype(types[index].dtype, jnp.inexact)]


def _block_length(length: int, most: int) -> int:
    """One that divides the length, if any is nearly the `most`, since a rest repeats the body."""
    if length <= most:
        return length
    divisors = (size for size in range(most, 3 * most // 4, -1) if length % size == 0)
    return next(divisors, most)


def _from_zero(run: Callable[[Carry], Carry], carry: Carry, sums: Sequence[int]) -> Carry:
    """`run(carry)`, in which the carries `sums` start from zero and get their start added after."""
    start = [_zeros(core.typeof(x)) if index in sums else x for index, x in enumerate(carry)]
    last = run(start)
    totals = [carry[index] + x if index in sums else x for index, x in enumerate(last)]
    return reshards.match_tree(totals, map(core.typeof, last), Why.CARRY)


def _zeros(aval: Aval) -> Value:
    """Zeros of exactly that type."""
    if jnp.issubdtype(aval.dtype, jax.dtypes.prng_key):
        zeros = lax.full(aval.shape, 0, aval.dtype, sharding=aval.sharding)
    else:
        zeros = private.ad_util.zeros_like_aval(aval)
    return replicas.marked(zeros, aval.mat.varying)


def _row(x: Value, index: Value) -> Value:
    return lax.dynamic_index_in_dim(x, index, keepdims=False, allow_negative_indices=False)


def _with_row(x: Value, row: Value, index: Value) -> Value:
    return lax.dynamic_update_index_in_dim(x, row, index, 0, allow_negative_indices=False)


def _typed_like(values: Carry, like: Carry) -> Carry:
    return reshards.match_tree(list(values), map(core.typeof, like), Why.CARRY)


def _only_while(jaxpr: ClosedJaxpr) -> ClosedJaxpr:
    """The body of the one `while_loop` among a jaxpr's own equations."""
    (eqn,) = (eqn for eqn in private.opened(jaxpr).eqns if eqn.primitive is lax.while_p)
    return eqn.params["body_jaxpr"]
