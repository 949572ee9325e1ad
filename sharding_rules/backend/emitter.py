"""Writes a schedule as a jaxpr with the program's own inputs and outputs.

Every value in it is an evenly sharded array that stores the blocks of its sharding. An op that
runs as it was typed keeps its equation, and so does a pointwise one that only has other types.
"""

import functools
from collections.abc import Mapping, Sequence

import jax
from jax.sharding import AbstractMesh

from sharding_rules import avals, garbage, keys, private, registry
from sharding_rules.analyses import parallel_dims
from sharding_rules.backend import steps
from sharding_rules.cost.model import block_bytes
from sharding_rules.cost.overlap import Slack
from sharding_rules.cost.schedule import Schedule
from sharding_rules.frontend import op_options
from sharding_rules.frontend.other_mesh import Route
from sharding_rules.frontend.structure import Body, Constant, Control, Reading, Slot
from sharding_rules.ir import strategy as strategies
from sharding_rules.ir.mesh import has_subaxes
from sharding_rules.ir.options import Role
from sharding_rules.ir.sharding import Sharding
from sharding_rules.ir.strategy import Strategy
from sharding_rules.private import Aval, ClosedJaxpr, Params, core, source_info_util

LARGE_COPY = 2**20
"""The bytes from which a gathered copy is worth holding back until it is needed."""

Source = source_info_util.SourceInfo | None


def emit(
    original: ClosedJaxpr, reading: Reading, schedule: Schedule, params: Mapping[int, Params]
) -> ClosedJaxpr:
    """Returns the scheduled form of `original`. `params` has those of the calls left closed."""
    steps.define()
    return _Emitter(original, reading, schedule, params).program()


def _is_plain(strategy: Strategy) -> bool:
    """Whether an op moves nothing, and a type can state each of its shardings."""
    if any((*strategy.operand_steps, *strategy.result_steps)) or not strategy.op.rule.native:
        return False
    ends = strategy.operands + strategy.results
    return not any(end.partial or end.tilings or any(map(has_subaxes, end.spec)) for end in ends)


class _Emitter:
    def __init__(
        self,
        original: ClosedJaxpr,
        reading: Reading,
        schedule: Schedule,
        params: Mapping[int, Params],
    ) -> None:
        self._reading = reading
        self._schedule = schedule
        self._params = params
        self._graph = reading.graph
        self._mesh = reading.mesh
        self._atoms: dict[int, core.Atom] = dict(reading.constants)  # type: ignore[arg-type]
        self._copies: dict[tuple[int, Sharding], core.Var] = {}
        self._hoisted = private.hoisted(original)
        self._eqns: list[core.JaxprEqn] = []
        self._is_early = Slack(reading.graph).is_early
        self._stored = garbage.cached(self._stored_type)
        self._body = garbage.cached(self._new_body)  # the calls of a shared body get one jaxpr
        with jax.sharding.use_abstract_mesh(self._mesh), private.annotated((None, None)):
            self._context = core.current_jaxpr_eqn_context()

    def program(self) -> ClosedJaxpr:
        """JAX has already listed the constants that it will pass, so their order must hold."""
        jaxpr = self._body(self._reading.top)
        if list(private.hoisted(jaxpr)) != list(self._hoisted):
            for value, aval in self._hoisted.values():
                self._step(Constant(value), [], [core.Var(aval)], None)
            body = private.opened(jaxpr)
            jaxpr = private.closed_like(jaxpr, body.replace(eqns=[*self._eqns, *body.eqns]))
        if list(private.hoisted(jaxpr)) != list(self._hoisted):
            raise RuntimeError("The scheduled program does not have the program's constants.")
        return jaxpr

    def _new_body(self, body: Body) -> ClosedJaxpr:
        outer = self._eqns
        self._eqns = []
        inputs = list(map(self._define, body.inputs))
        for step in body.steps:
            self._control(step) if isinstance(step, Control) else self._op(step)
        original = private.opened(body.jaxpr)
        outputs = [
            self._operand(slot, atom.aval, is_exact=body is not self._reading.top)
            for slot, atom in zip(body.outputs, original.outvars, strict=True)
        ]
        jaxpr = private.rebuilt(body.jaxpr, self._eqns, inputs, outputs)
        self._eqns = outer
        return jaxpr

    def _control(self, control: Control) -> None:
        eqn = control.eqn
        operands = [
            self._operand(slot, atom.aval, is_exact=True)
            for slot, atom in zip(control.operands, eqn.invars, strict=True)
        ]
        bodies = {
            name: tuple(map(self._body, held)) if isinstance(held, tuple) else self._body(held)
            for name, held in control.bodies.items()
        }
        results = list(map(self._define, control.results))
        self._eqns.append(eqn.replace(operands, results, params={**eqn.params, **bodies}))

    def _op(self, number: int) -> None:
        op = self._graph.ops[number]
        strategy = self._schedule.chosen[number]
        if route := self._reading.routes.get(number):
            return self._route(number, route)
        if (eqn := self._reading.origins[number].eqn) is None:
            constant = self._reading.constants[op.results[0]]
            assert isinstance(constant, Constant)
            self._step(constant, [], [self._define(op.results[0])], None)
            return
        operands = self._operands(number, eqn)
        if op.options.role is Role.BOUNDARY and strategy.choice:  # a reshard that is not a pin
            self._atoms[op.results[0]] = operands[0]
            return
        results = list(map(self._define, op.results))
        typed = op.options.typed
        is_as_typed = (strategy.operands, strategy.results) == (typed.operands, typed.results)
        is_as_typed &= not any((*typed.operand_steps, *typed.result_steps))
        if strategy is typed or (is_as_typed and strategy.variant is op.options.variants[0]):
            params = dict(self._params.get(number, eqn.params))
            self._eqns.append(eqn.replace(operands, results, params=params))
        elif _is_plain(strategy) and parallel_dims.is_pointwise(eqn):
            # Its new types say all there is to say, and JAX lowers it faster than a `shard_map`.
            self._eqns.append(eqn.replace(operands, results, params=avals.unrequested(eqn.params)))
        else:
            is_call = registry.facts_of(eqn.primitive).is_described  # its rule holds the function
            task = steps.Run(strategy, eqn.primitive, keys.Params({} if is_call else eqn.params))
            self._step(task, operands, results, eqn.source_info, eqn.ctx)

    def _route(self, number: int, route: Route) -> None:
        """A value is renamed onto the finer mesh, which moves nothing, and resharded there."""
        op = self._graph.ops[number]
        eqn = self._reading.origins[number].eqn
        assert op.operands[0]
        given = self._operand((number, 0), self._reading.types[op.operands[0].value])
        source = eqn.source_info if eqn else None
        renamed = core.Var(route.types[0])
        with jax.sharding.use_abstract_mesh(mesh := route.types[0].sharding.mesh):
            context = core.current_jaxpr_eqn_context()
        self._step(None, [given], [renamed], source, context)
        task = steps.Run(route.strategy)
        result = self._define(op.results[0])
        self._step(task, [renamed], [result], source, context, mesh)

    def _define(self, value: int) -> core.Var:
        aval = self._stored(self._reading.types[value], self._schedule.sharding(value))
        self._atoms[value] = var = core.Var(aval)
        return var

    def _stored_type(self, aval: Aval, sharding: Sharding) -> Aval:
        """The type of the array that stores a value of type `aval` in a sharding."""
        tensor = op_options.tensor_on(self._mesh, aval)
        grid = self._graph.grid
        if sharding == Sharding.of(grid, tensor.sharding.spec):
            return aval
        shape, spec = sharding.stored(grid, tensor.shape)
        return aval.update(shape=shape, sharding=jax.NamedSharding(self._mesh, avals.tagged(spec)))

    def _operands(self, number: int, eqn: core.JaxprEqn) -> list[core.Atom]:
        """An op's operands. A product's weight is gathered only once its data is ready."""
        op = self._graph.ops[number]
        types = avals.of_equation(eqn)[0]
        found: dict[int, core.Atom] = {}
        uses = {i: use.value for i, use in enumerate(op.operands) if use}
        data = [index for index, value in uses.items() if not self._is_early[value]]
        for index, value in uses.items() if op.options.work.is_product and data else ():
            if self._is_early[value] and self._is_gathered(value, (number, index)):
                given = found.get(data[0]) or self._operand((number, data[0]), types[data[0]])
                both = [self._atoms[value], given]
                weight, found[data[0]] = ready = [core.Var(atom.aval) for atom in both]
                self._step(steps.Wait(), both, ready, eqn.source_info)
                self._atoms[value] = weight
                found[index] = self._operand((number, index), types[index])
                self._atoms[value] = both[0]
        # A `shard_map` is lowered with its operands' own types, even their axes of size 1.
        is_exact = registry.facts_of(eqn.primitive).control == "closed"
        slots = enumerate(types)
        return [found.get(i) or self._operand((number, i), aval, is_exact) for i, aval in slots]

    def _is_gathered(self, number: int, slot: Slot) -> bool:
        """Whether an operand needs a new copy of a value, which is much larger than its shard."""
        value = self._graph.values[number]
        target = self._schedule.chosen[slot[0]].operands[slot[1]]
        size = functools.partial(block_bytes, self._graph.grid, value.shape, value.itemsize)
        is_large = size(target) - size(self._schedule.sharding(number)) >= LARGE_COPY
        return is_large and (number, target) not in self._copies

    def _operand(self, slot: Slot, aval: Aval, is_exact: bool = False) -> core.Atom:
        """An op's operand of type `aval`, resharded as the op needs it.

        Types that differ only in their mesh or in axes of size 1 are sharded alike. An operand
        that `is_exact` is given the very type all the same.
        """
        number, index = slot
        use = self._graph.ops[number].operands[index]
        target = self._schedule.chosen[number].operands[index]
        atom = self._atoms[use.value] if use else self._reading.literals[slot]
        source = self._schedule.sharding(use.value) if use else Sharding(())
        if source != target:
            key = use.value if use else -1, target
            if use is None or key not in self._copies:
                self._copies[key] = core.Var(self._stored(aval, target))
                task = steps.Run(strategies.reshard(self._graph.grid, aval.shape, source, target))
                origin = self._source_of(number, use and use.value, source)
                self._step(task, [atom], [self._copies[key]], origin)
            atom = self._copies[key]
        # JAX passes a call values that vary along fewer manual axes than its body says they do.
        is_exact = is_exact or getattr(atom.aval, "mat", None) != getattr(aval, "mat", None)
        if not is_exact or atom.aval == self._stored(aval, target):
            return atom
        retyped = core.Var(self._stored(aval, target))
        self._step(None, [atom], [retyped], None)
        return retyped

    def _source_of(self, consumer: int, value: int | None, sharding: Sharding) -> Source:
        """A reshard takes its consumer's line; a reduction or a result takes its producer's."""
        origins = self._reading.origins
        eqns = [origins[consumer].eqn]
        if value is not None:
            producer = origins[self._graph.values[value].producer].eqn
            eqns.insert(0 if sharding.partial else 1, producer)
        return next((eqn.source_info for eqn in eqns if eqn), None)

    def _step(
        self,
        task: steps.Task,
        operands: Sequence[core.Atom],
        results: list[core.Var],
        source: Source,
        context: core.JaxprEqnContext | None = None,
        mesh: AbstractMesh | None = None,
    ) -> None:
        hoisted = isinstance(task, Constant) and self._hoisted.get(id(task.value))
        params = {
            "task": task,
            "mesh": mesh or self._mesh,
            "types": tuple(var.aval for var in results),
            "holder": private.holder(*hoisted) if hoisted else None,
        }
        effects = core.no_effects
        context = context or self._context
        self._eqns.append(
            core.new_jaxpr_eqn(
                list(operands), results, steps.step_p, params, effects, source, context
            )
        )
