"""Saves a long loop's carry once in a block of trips, which the backward loop runs again.

The memory then grows with the root of the length, at the price of one more forward pass.
"""

import functools
import math
from collections.abc import Callable, Iterator

import jax.numpy as jnp
from jax import lax

from sharding_rules import avals, private, staging
from sharding_rules.analyses import residuals
from sharding_rules.analyses.footprint import Footprint
from sharding_rules.analyses.residuals import LoopPair
from sharding_rules.analyses.view import View
from sharding_rules.private import Tree, Value, core, util
from sharding_rules.rewrites import loops
from sharding_rules.rewrites.edit import Edit
from sharding_rules.rewrites.rewrite import Dose, Remedy, Site
from sharding_rules.tracing import replicas, reshards
from sharding_rules.tracing.reshards import Why

NAME = "checkpoints in a loop"

Block = Callable[[Tree, Value, int, Tree], tuple[Tree, Tree]]
"""From a state, and a block's first row, length and input, to the next state and an output."""


def remedies(footprint: Footprint, wanted: float) -> Iterator[Remedy]:
    """Gives one for each pair of loops round the peak. Every length of a block takes as long."""
    for view, peak in footprint.peak_ops():
        for pair in residuals.loop_pairs(view, peak):
            is_countable = pair.forward.params["length"] < 2**31
            if is_countable and residuals.may_redo(view, pair.forward):
                yield functools.partial(_dose, footprint, view, pair)


def _dose(footprint: Footprint, view: View, pair: LoopPair, wanted: float) -> Dose:
    forward = pair.forward
    length = forward.params["length"]
    carries = forward.outvars[: private.scan_counts(forward.params)[1]]
    carry = sum(footprint.bytes(view, var) for var in carries)
    row = sum(footprint.bytes(view, forward.outvars[i]) for i in {*pair.rows.values()}) / length

    def held(block: int) -> float:
        # Trips that are left over take a second copy of both loops.
        return (math.ceil(length / block) * carry + block * row) * (1.25 if length % block else 1)

    block = min(range(2, min(length // 2, 2**12) + 1), key=held, default=length)
    freed = length * row - held(block)
    summary = (
        f"The loop's carry is saved once in {block} of its {length} trips, and the backward pass "
        "runs each block again. By hand, that is a lax.scan over blocks, whose body is a "
        f"jax.checkpoint of a scan of {block} trips."
    )
    site = Site(functools.partial(build, pair, block), summary)
    sites = [(forward.primitive, forward.outvars[0])] if freed > 0 else []
    return Dose(NAME, lambda *_: site, sites, freed)


def build(pair: LoopPair, block: int, edit: Edit) -> None:
    """Nests both loops of a pair, in blocks of so many trips."""
    forward, backward, rows = pair
    carries = private.scan_counts(forward.params)[1]
    kept = [index for index in range(len(forward.outvars)) if index not in rows.values()]
    first_pass = functools.partial(_forward, forward, kept[carries:], block)
    results = edit.traced(forward, first_pass, forward.invars)
    for index, atom in zip(kept, results, strict=False):
        edit.define(forward.outvars[index], atom, forward)
    edit.drop(forward)
    checkpoints = results[len(kept) :]
    own = [atom for slot, atom in enumerate(backward.invars) if slot not in rows]

    def second_pass(*operands: Value) -> list[Value]:
        return _backward(pair, block, *util.split_list(operands, [len(forward.invars), len(own)]))

    with staging.x64_for(staging.types_of(forward)):
        edit.replace(backward, second_pass, [*forward.invars, *own, *checkpoints])


def _forward(eqn: core.JaxprEqn, kept: list[int], block: int, *operands: Value) -> list[Value]:
    """Returns the last carry, the stacks `kept`, and the carry at the start of each block."""
    fixed, init, xs = util.split_list(operands, private.scan_counts(eqn.params))

    def run(state: Tree, start: Value, size: int, _: Tree) -> tuple[Tree, Tree]:
        carry, stacks = state
        results = _trips(eqn, [*fixed, *carry, *_rows(xs, start, size)], size)
        stacks = _with_rows(stacks, [results[index] for index in kept], start)
        return (results[: len(init)], stacks), carry

    stacks = [replicas.zeros(eqn.outvars[index].aval) for index in kept]
    (last, stacks), (of_blocks, of_rest) = _over_blocks(
        eqn, block, run, (init, stacks), (None, None)
    )
    return [*last, *stacks, *of_blocks, *(of_rest or [])]


def _backward(
    pair: LoopPair, block: int, given: list[Value], own: list[Value], checkpoints: list[Value]
) -> list[Value]:
    """`given` has the forward loop's operands, and `own` the backward one's that are not saved."""
    forward, backward, rows = pair
    first_fixed, first_init, first_xs = util.split_list(given, private.scan_counts(forward.params))
    fixed, init, xs = util.split_list(own, private.scan_counts(backward.params))

    def run(state: Tree, start: Value, size: int, saved: Tree) -> tuple[Tree, Tree]:
        carry, stacks = state
        # The last block is in no loop, where XLA would merge it with its first run.
        if size < block:
            carry, saved = loops.barrier((carry, saved))
        again = _trips(forward, [*first_fixed, *saved, *_rows(first_xs, start, size)], size)
        others = iter([*fixed, *carry, *_rows(xs, start, size)])
        slots = range(len(backward.invars))
        results = _trips(
            backward, [again[rows[s]] if s in rows else next(others) for s in slots], size
        )
        return (results[: len(init)], _with_rows(stacks, results[len(init) :], start)), None

    stacks = [replicas.zeros(aval) for aval in avals.of_equation(backward)[1][len(init) :]]
    inputs = util.split_list(checkpoints, [len(first_init)])
    (last, stacks), _ = _over_blocks(backward, block, run, (init, stacks), inputs)
    return [*last, *stacks]


def _over_blocks(eqn: core.JaxprEqn, block: int, run: Block, state: Tree, inputs: Tree) -> Tree:
    """Runs the blocks in a scan's direction. Returns the last state and the outputs.

    Inputs and outputs are pairs: those of the full blocks, stacked, and those of the trips after.
    """
    count, rest = divmod(eqn.params["length"], block)
    reverse = eqn.params["reverse"]
    of_rest = None
    if rest and reverse:
        state, of_rest = run(state, count * block, rest, inputs[1])
    starts = lax.iota(jnp.int32, count) * block
    state, of_blocks = lax.scan(
        lambda each, row: run(each, row[0], block, row[1]),
        state,
        (starts, inputs[0]),
        reverse=reverse,
    )
    if rest and not reverse:
        state, of_rest = run(state, count * block, rest, inputs[1])
    return state, (of_blocks, of_rest)


def _trips(eqn: core.JaxprEqn, operands: list[Value], length: int) -> list[Value]:
    """A scan, on so many of its rows."""
    whole = sum(private.scan_counts(eqn.params))
    types = avals.of_equation(eqn)[0]
    types[whole:] = [aval.update(shape=(length, *aval.shape[1:])) for aval in types[whole:]]
    matched = reshards.match_tree(operands, types, Why.CARRY)
    return lax.scan_p.bind(*matched, **{**eqn.params, "length": length})


def _rows(xs: list[Value], start: Value, size: int) -> list[Value]:
    return [lax.dynamic_slice_in_dim(x, start, size, allow_negative_indices=False) for x in xs]


def _with_rows(stacks: list[Value], rows: list[Value], start: Value) -> list[Value]:
    write = functools.partial(lax.dynamic_update_slice_in_dim, allow_negative_indices=False)
    return [write(x, new, start, 0) for x, new in zip(stacks, rows, strict=True)]
