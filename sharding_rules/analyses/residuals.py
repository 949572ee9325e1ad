"""Finds the values that a forward pass saves, and the ops that could make them again.

It goes by who reads what, so it does not matter whether a derivative is the cause.
"""

import bisect
import itertools
import math
from collections.abc import Container, Iterator, Sequence
from typing import NamedTuple

import numpy as np

from sharding_rules import private, registry
from sharding_rules.analyses.footprint import Footprint
from sharding_rules.analyses.view import View
from sharding_rules.private import core
from sharding_rules.solve.saved_values import Choice, Forward


class Segment(NamedTuple):
    """Some ops that may be redone, and the values of theirs that are saved.

    Attributes:
        forward: The same as plain data, for the solver.
    """

    eqns: list[core.JaxprEqn]
    needed: list[core.Var]
    forward: Forward

    def redone(self, choice: Choice) -> list[core.JaxprEqn]:
        """Returns the ops of a choice, in order."""
        return [self.eqns[index] for index in sorted(choice.redone)]


class LoopPair(NamedTuple):
    """Two scans, of which the first stacks some results only for the second to step through.

    Attributes:
        rows: For each such operand of the second, the index of the first one's result.
    """

    forward: core.JaxprEqn
    backward: core.JaxprEqn
    rows: dict[int, int]


def may_redo(view: View, eqn: core.JaxprEqn) -> bool:
    """Whether an op would give the same again, and do nothing else."""
    inside = (op for body in private.bodies(eqn) for op in private.equations(body))
    for op in (eqn, *inside):
        # A user may count the calls of a callback, and `rng_uniform` has a state.
        if registry.facts_of(op.primitive).is_foreign or op.primitive.name == "rng_uniform":
            return False
    return not private.has_side_effects(eqn) and view.options.may_place(eqn)


def loop_pairs(view: View, during: core.JaxprEqn) -> list[LoopPair]:
    """Returns the pairs whose saved rows are in memory while an op runs. No loop is in two."""
    found: list[LoopPair] = []
    paired = set()
    scans = [eqn for eqn in view.inner_regions if _is_scan(eqn) and view.may_rewrite(eqn)]
    for forward in scans:
        for backward in scans:
            is_held = view.position(forward) <= view.position(during) <= view.position(backward)
            is_free = id(forward) not in paired and id(backward) not in paired
            if is_held and is_free and (rows := _saved_rows(view, forward, backward)):
                found.append(LoopPair(forward, backward, rows))
                paired |= {id(forward), id(backward)}
    return found


def _is_scan(eqn: core.JaxprEqn) -> bool:
    return registry.facts_of(eqn.primitive).control == "scan"


def _saved_rows(view: View, forward: core.JaxprEqn, backward: core.JaxprEqn) -> dict[int, int]:
    first_row = sum(private.scan_counts(backward.params))
    rows: dict[int, int] = {}
    for index in range(private.scan_counts(forward.params)[1], len(forward.outvars)):
        readers = list(view.readers(forward.outvars[index]))
        if all(eqn is backward and slot >= first_row for eqn, slot in readers):
            rows.update((slot, index) for _, slot in readers)
    return rows


def of_loop(footprint: Footprint, view: View, pair: LoopPair) -> Segment:
    """Returns the body of a forward loop. Its carries must be saved if they are read again."""
    params = pair.forward.params
    body = view.inner(pair.forward, params["jaxpr"])
    consts, carries = private.scan_counts(params)
    saved = (body.body.outvars[index] for index in pair.rows.values())
    needed = [atom for atom in saved if isinstance(atom, core.Var)]
    state = body.body.invars[consts : consts + carries]
    return _segment(footprint, body, body.body.eqns, state, needed, set(), params["length"])


def of_layers(footprint: Footprint, view: View, peak: core.JaxprEqn) -> list[Segment]:
    """Cuts the ops before the peak into runs, where few bytes pass from one to the next.

    What does pass is always saved, so that the backward pass can redo one run at a time.
    """
    end = view.position(peak)
    eqns = view.body.eqns[:end]
    last_reads: dict[core.Var, int] = {}  # for each value, where it is last read before the peak
    needed = set()
    passing = np.zeros(end + 1)
    held = np.zeros(end + 1)
    for place, eqn in enumerate(eqns):
        for var in eqn.outvars:
            readers = [reader for reader, _ in view.direct_readers(var)]
            places = [view.position(reader) for reader in readers if reader]
            last_reads[var] = max((each for each in places if each < end), default=place)
            size = footprint.bytes(view, var)
            passing[place + 1 : last_reads[var] + 1] += size
            is_result = len(places) < len(readers)
            if not is_result and max(places, default=0) >= end:
                needed.add(var)
                held[place + 1] += size
    found = []
    # The last run would be redone at once, which frees nothing.
    for start, stop in itertools.pairwise(_cuts(np.cumsum(held), passing)):
        made = [var for eqn in eqns[start:stop] for var in eqn.outvars]
        kept = {var for var in made if last_reads[var] >= stop}
        own = [var for var in made if var in needed and var not in kept]
        found.append(_segment(footprint, view, eqns[start:stop], [], own, kept, 1))
    return found


def _cuts(held: np.ndarray, passing: np.ndarray) -> Iterator[int]:
    """The places at which runs start.

    `held` has the bytes that are saved before each place, and `passing` those that pass it.
    """
    total = held[-1]
    middle = passing[(total / 4 <= held) & (held <= 3 * total / 4)]
    if not total or not len(middle):
        return
    # With runs of this size, what passes between them takes as much as one of them saves.
    size = math.sqrt(total * max(middle.min(), total / len(held)))
    start = 0
    while start < len(held) - 1:
        yield start
        first = max(bisect.bisect_left(held, held[start] + size / 2), start + 1)  # type: ignore[call-overload,unused-ignore]
        last = max(bisect.bisect_left(held, held[start] + 2 * size), first + 1)  # type: ignore[call-overload,unused-ignore]
        start = first + int(passing[first:last].argmin()) if first < len(held) else first


def _segment(
    footprint: Footprint,
    view: View,
    eqns: Sequence[core.JaxprEqn],
    state: Sequence[core.Var],
    needed: list[core.Var],
    kept: Container[core.Var],
    runs: int,
) -> Segment:
    """The arguments `state` cost memory if they are read, and the results `kept` do not."""
    ops = [eqn for eqn in eqns if may_redo(view, eqn)]
    makers = {var: index for index, eqn in enumerate(ops) for var in eqn.outvars}
    values = [*state, *(var for eqn in eqns for var in eqn.outvars if var not in kept)]
    numbers = {var: index for index, var in enumerate(values)}

    def among(atoms: Sequence[core.Atom]) -> tuple[int, ...]:
        return tuple(numbers[x] for x in atoms if isinstance(x, core.Var) and x in numbers)

    forward = Forward(
        seconds=tuple(runs * footprint.seconds(eqn) for eqn in ops),
        reads=tuple(among(eqn.invars) for eqn in ops),
        makers=tuple(map(makers.get, values)),
        sizes=tuple(runs * footprint.bytes(view, var) for var in values),
        needed=frozenset(among(needed)),
    )
    return Segment(ops, needed, forward)
