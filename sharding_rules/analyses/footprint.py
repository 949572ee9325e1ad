"""Gives the bytes and the seconds that a schedule has for the variables and ops of its form."""

import collections
from collections.abc import Iterator
from typing import NamedTuple

from sharding_rules import avals, private
from sharding_rules.analyses.view import Atom, View
from sharding_rules.cost.model import block_bytes
from sharding_rules.frontend import op_options
from sharding_rules.frontend.structure import Body, Control, Solution
from sharding_rules.private import core


class Live(NamedTuple):
    """A variable of some body that takes so many bytes at the peak, with its resharded copies."""

    view: View
    var: core.Var
    bytes: float


class Footprint:
    """One device's figures for a form.

    Args:
        program: The view of the whole form.
        solution: A solution for that very form.
    """

    def __init__(self, program: View, solution: Solution) -> None:
        self.program = program
        self._reading, self._schedule = solution
        self.limit = self._schedule.model.limit
        self._values: dict[core.Var, int] = {}
        self._variables: dict[int, tuple[View, core.Var]] = {}
        self._name(program, self._reading.top)
        self._seconds = self._seconds_by_op()

    def bytes(self, view: View, atom: Atom) -> float:
        """Returns the device memory that a value takes, if it is kept."""
        if type(atom.aval) is not core.ShapedArray or op_options.is_on_host(atom.aval):
            return 0
        grid = self._schedule.graph.grid
        value = self._value(view, atom)
        if value is None:  # it repeats another op
            tensor = avals.tensor_of(atom.aval)
            return tensor.nbytes / avals.grid_of(view.options.mesh).shards(tensor.sharding.spec)
        held = self._schedule.graph.values[value]
        return block_bytes(grid, held.shape, held.itemsize, self._schedule.sharding(value))

    def shard_count(self, view: View, atom: Atom, dim: int) -> int:
        """Returns how many shards the schedule has a dim in."""
        value = self._value(view, atom)
        if value is None:
            return avals.shard_count(atom.aval, dim)
        return self._schedule.graph.grid.count(self._schedule.sharding(value).spec[dim])

    def seconds(self, eqn: core.JaxprEqn) -> float:
        """Returns what one run of an op takes, with its bodies and its operands' reshards."""
        return self._seconds.get(id(eqn), 0)

    def at_peak(self) -> list[Live]:
        """Returns what is in memory at the peak, the largest first."""
        sizes = collections.defaultdict[int, float](float)
        for buffer in self._schedule.memory.at_peak():
            sizes[buffer.value] += buffer.bytes
        named = (value for value in sizes if value in self._variables)
        found = [Live(*self._variables[value], sizes[value]) for value in named]
        return sorted(found, key=lambda live: -live.bytes)

    def peak_ops(self) -> Iterator[tuple[View, core.JaxprEqn]]:
        """Gives the op at which the peak is, after each of those round it, with their views."""
        origins = self._reading.origins
        time = min(self._schedule.memory.peak_times[0], len(origins) - 1)
        origin = origins[time]
        # What a loop reads is held until the op after it, and is the loop's to free.
        before = origins[time - 1]
        has_just_ended = len(before.outer) > len(origin.outer) or before.is_boundary
        starts_region = origin.is_boundary or len(before.outer) < len(origin.outer)
        if has_just_ended and not starts_region:
            origin = before
        chain = [*origin.outer, origin.eqn]
        views = [self.program]
        for eqn in filter(None, chain):
            for view in (view for view in views if any(op is eqn for op in view.body.eqns)):
                yield view, eqn
                views = [view.inner(eqn, body) for body in view.bodies(eqn)]

    def _value(self, view: View, atom: Atom) -> int | None:
        names = (each for each in (atom, view.origin(atom)) if isinstance(each, core.Var))
        return next((self._values[var] for var in names if var in self._values), None)

    def _name(self, view: View, body: Body) -> None:
        """Pairs the variables of a body, and of those within it, with the graph's values."""
        pairs = list(zip(view.body.invars, body.inputs, strict=True))
        for step in body.steps:
            if isinstance(step, Control):
                pairs += zip(step.eqn.outvars, step.results, strict=True)
                for each in step.bodies.values():
                    for inner in each if isinstance(each, tuple) else [each]:
                        self._name(view.inner(step.eqn, inner.jaxpr), inner)
            elif (eqn := self._reading.origins[step].eqn) and step not in self._reading.routes:
                pairs += zip(eqn.outvars, self._schedule.graph.ops[step].results, strict=True)
        for var, value in pairs:
            self._values[var] = value
            self._variables.setdefault(value, (view, var))

    def _seconds_by_op(self) -> dict[int, float]:
        """By the id of each equation. A shared body counts for the first call that runs it."""
        found = collections.defaultdict[int, float](float)
        for row in self._schedule.table.rows:
            origin = self._reading.origins[row.op]
            seconds = row.seconds.time.total
            found[id(origin.eqn)] += seconds
            for eqn in reversed(origin.outer):
                seconds *= eqn.params.get("length", 1)
                found[id(eqn)] += seconds
        first_calls: dict[int, float] = {}
        for origin in self._reading.origins:
            if origin.is_boundary and origin.eqn and len(private.bodies(origin.eqn)) == 1:
                body = id(private.bodies(origin.eqn)[0])
                found[id(origin.eqn)] = first_calls.setdefault(body, found[id(origin.eqn)])
        return found
