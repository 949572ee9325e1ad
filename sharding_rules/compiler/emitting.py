"""Writes a schedule as a jaxpr with the program's own inputs and outputs.

Every value in it is an evenly sharded array that stores the blocks of its placement. An op that
runs as it was typed keeps its equation.
"""

from collections.abc import Mapping, Sequence
from typing import Any

import jax

from sharding_rules.compiler import avals, keys, options, steps
from sharding_rules.compiler.structure import Body, Control, Reading, Slot
from sharding_rules.planning.placements import Placement
from sharding_rules.scheduling.candidates import Role
from sharding_rules.scheduling.schedule import Schedule
from sharding_rules.shim import private
from sharding_rules.shim.private import core


def emit(reading: Reading, schedule: Schedule, params: Mapping[int, dict[str, Any]]) -> Any:
    """The scheduled program. `params` has new parameters for the calls that were left closed."""
    steps.define()
    return _Emitter(reading, schedule, params).program()


class _Emitter:
    def __init__(
        self, reading: Reading, schedule: Schedule, params: Mapping[int, dict[str, Any]]
    ) -> None:
        self._reading, self._schedule, self._params = reading, schedule, params
        self._graph, self._mesh = reading.graph, reading.mesh
        self._atoms: dict[int, Any] = dict(reading.constants)
        self._copies: dict[tuple[int, Placement], core.Var] = {}
        self._hoisted = private.hoisted(reading.top.jaxpr)
        self._eqns: list[core.JaxprEqn] = []
        with jax.sharding.use_abstract_mesh(self._mesh), private.annotated((None, None)):
            self._context = core.current_jaxpr_eqn_context()

    def program(self) -> Any:
        """JAX has already listed the constants that it will pass, so their order must hold."""
        jaxpr = self.body(self._reading.top, is_top=True)
        if list(private.hoisted(jaxpr)) != list(self._hoisted):
            for value, aval in self._hoisted.values():
                self._step(steps.Constant(value), [], [core.Var(aval)], None)
            body = private.opened(jaxpr)
            jaxpr = private.closed_like(jaxpr, body.replace(eqns=[*self._eqns, *body.eqns]))
        if list(private.hoisted(jaxpr)) != list(self._hoisted):
            raise RuntimeError("The scheduled program does not have the program's constants.")
        return jaxpr

    def body(self, body: Body, is_top: bool = False) -> Any:
        outer, self._eqns = self._eqns, []
        inputs = list(map(self._define, body.inputs))
        for step in body.steps:
            self._control(step) if isinstance(step, Control) else self._op(step)
        original = private.opened(body.jaxpr)
        outputs = [
            self._operand(slot, atom.aval, is_exact=not is_top)
            for slot, atom in zip(body.outputs, original.outvars, strict=True)
        ]
        jaxpr = original.replace(
            invars=inputs, outvars=outputs, eqns=self._eqns, debug_info=original.debug_info
        )
        self._eqns = outer
        return private.closed_like(body.jaxpr, jaxpr)

    def _control(self, control: Control) -> None:
        eqn = control.eqn
        operands = [
            self._operand(slot, atom.aval, is_exact=True)
            for slot, atom in zip(control.operands, eqn.invars, strict=True)
        ]
        bodies = {
            name: tuple(map(self.body, held)) if isinstance(held, tuple) else self.body(held)
            for name, held in control.bodies.items()
        }
        results = list(map(self._define, control.results))
        self._eqns.append(eqn.replace(operands, results, params={**eqn.params, **bodies}))

    def _op(self, number: int) -> None:
        op, candidate, eqn = (
            self._graph.ops[number],
            self._schedule.chosen[number],
            self._reading.origins[number].eqn,
        )
        if eqn is None:
            (value,) = op.results
            constant = self._reading.constants[value]
            assert isinstance(constant, steps.Constant)
            self._step(constant, [], [self._define(value)], None)
            return
        operands = [
            self._operand((number, slot), atom.aval) for slot, atom in enumerate(eqn.invars)
        ]
        if op.options.role is Role.PORT and candidate.choice:  # a reshard that is not a pin
            self._atoms[op.results[0]] = operands[0]
            return
        results, typed = list(map(self._define, op.results)), op.options.typed
        is_as_typed = (candidate.operands, candidate.results) == (typed.operands, typed.results)
        has_routes = typed.plan and any((*typed.plan.operand_routes, *typed.plan.result_routes))
        if candidate is typed or (is_as_typed and not has_routes):
            self._eqns.append(
                eqn.replace(operands, results, params=self._params.get(number, eqn.params))
            )
        else:
            task = steps.Compute(eqn.primitive, keys.Params(eqn.params), candidate)
            self._step(task, operands, results, eqn.source_info, eqn.ctx)

    def _define(self, value: int) -> core.Var:
        aval = self._stored(self._reading.types[value], self._schedule.placement(value))
        self._atoms[value] = var = core.Var(aval)
        return var

    def _stored(self, aval: Any, placement: Placement) -> Any:
        """The type of the array that stores a value in a placement."""
        layout, grid = options.layout_of(aval, self._mesh), self._graph.grid
        if placement == Placement.of(grid, layout.spec):
            return aval
        shape, spec = placement.stored(grid, layout.shape)
        return aval.update(shape=shape, sharding=jax.NamedSharding(self._mesh, avals.tagged(spec)))

    def _operand(self, slot: Slot, aval: Any, is_exact: bool = False) -> Any:
        """An op's operand of type `aval`, moved to where the op needs it.

        Types that differ only in their mesh or in axes of size 1 lie alike, but not `is_exact`ly.
        """
        number, index = slot
        use, target = (
            self._graph.ops[number].operands[index],
            self._schedule.chosen[number].operands[index],
        )
        wanted = self._stored(aval, target)
        atom: Any
        if use is None:
            atom, source = self._reading.literals[slot], Placement(())
        else:
            atom, source = self._atoms[use.value], self._schedule.placement(use.value)
        if source != target:
            if use is None or (use.value, target) not in self._copies:
                moved = core.Var(wanted)
                task = steps.Transport(self._graph.grid, tuple(aval.shape), source, target)
                self._step(
                    task, [atom], [moved], self._source_of(number, use and use.value, source)
                )
                self._copies[use.value if use else -1, target] = moved
            atom = self._copies[use.value if use else -1, target]
        if is_exact and atom.aval != wanted:
            self._step(None, [atom], [atom := core.Var(wanted)], None)
        return atom

    def _source_of(self, consumer: int, value: int | None, placement: Placement) -> Any:
        """A move takes its consumer's source line; a reduction or a result takes its producer's."""
        origins = self._reading.origins
        eqns = [origins[consumer].eqn]
        if value is not None:
            eqns.insert(
                0 if placement.partial else 1, origins[self._graph.values[value].producer].eqn
            )
        return next((eqn.source_info for eqn in eqns if eqn), None)

    def _step(
        self,
        task: steps.Task,
        operands: Sequence[Any],
        results: Sequence[core.Var],
        source: Any,
        context: Any = None,
    ) -> None:
        hoisted = isinstance(task, steps.Constant) and self._hoisted.get(id(task.value))
        params = {
            "task": task,
            "mesh": self._mesh,
            "types": tuple(var.aval for var in results),
            "holder": private.holder(*hoisted) if hoisted else None,
        }
        self._eqns.append(
            core.new_jaxpr_eqn(
                list(operands),
                list(results),
                steps.step_p,
                params,
                core.no_effects,
                source,
                context or self._context,
            )
        )
