"""Reads the equations of a program in normal form as ops of a graph.

An op that repeats another is read once, as XLA computes it once.
"""

import functools
from collections.abc import Hashable, Sequence

from sharding_rules import avals, keys, private, registry
from sharding_rules.frontend import normal_form, op_options, other_mesh, sharing
from sharding_rules.frontend.builder import Builder, Ref, Scope
from sharding_rules.frontend.op_options import Known
from sharding_rules.frontend.options_cache import OptionsCache
from sharding_rules.frontend.regions import RegionReader, SharedCall, compiled_trips
from sharding_rules.ir.options import Options
from sharding_rules.private import Aval, ClosedJaxpr, core
from sharding_rules.registry import Facts
from sharding_rules.tracing import pins


class EquationReader(Builder):
    """Adds the ops of a program's bodies to its graph, one body at a time."""

    def __init__(self, jaxpr: ClosedJaxpr, options: OptionsCache) -> None:
        super().__init__(jaxpr, options)
        self._shared_bodies = sharing.shared(jaxpr)
        self._calls: dict[Hashable, SharedCall] = {}
        self._lookup = functools.cache(registry.lookup)

    def body(self, scope: Scope, inputs: list[int]) -> list[Ref]:
        """Reads the body of `scope` on `inputs`, and returns its outputs."""
        jaxpr = private.opened(scope.body.jaxpr)
        scope.body.inputs = inputs
        scope.region.start = self.graph.now
        refs: dict[core.Var, Ref] = dict(zip(jaxpr.invars, inputs, strict=True))
        constants = private.constants(scope.body.jaxpr)
        for var in jaxpr.constvars:
            refs[var] = self.source(var.aval, scope, var, constants.get(var))

        def ref(atom: core.Atom) -> Ref:
            if not isinstance(atom, core.Literal):
                return refs[atom]
            is_scalar = not atom.aval.ndim  # type: ignore[attr-defined]
            return atom if is_scalar else self.source(atom.aval, scope, atom, atom.val)

        for eqn in jaxpr.eqns:
            results = self._equation(eqn, list(map(ref, eqn.invars)), scope)
            refs.update(zip(eqn.outvars, results, strict=True))
        outputs = list(map(ref, jaxpr.outvars))
        scope.region.end = self.graph.now
        return outputs

    def to_other_mesh(
        self, ref: Ref, target: object, eqn: core.JaxprEqn | None, scope: Scope
    ) -> int | None:
        """Adds the reshard of a value to a sharding, if that is on another mesh within reach."""
        if not isinstance(ref, int) or self.any_unplaced([ref]):
            return None
        route = other_mesh.route(self.mesh, self.out.types[ref], target)
        if route is None:
            return None
        self.out.routes[self.graph.now] = route
        return self._step(route.options, [ref], route.types[1:], eqn, scope)[0]

    def _equation(self, eqn: core.JaxprEqn, operands: list[Ref], scope: Scope) -> Sequence[Ref]:
        entry = self._lookup(eqn.primitive)
        facts = entry.facts if entry else Facts()
        if entry and entry.rule:
            return self._with_rule(eqn, facts, operands, scope)
        results = avals.of_equation(eqn)[1]
        if eqn.primitive is normal_form.constant_p:
            constant = eqn.params["constant"]
            return [self.source(results[0], scope, constant, constant.value)]
        if facts.pins and self.options.may_move and self._may_place(eqn, operands):
            pinned = op_options.of_uneven_pin(self.mesh, results[0], eqn.params["spec"])
            return self._step(pinned, operands, results, eqn, scope)
        if facts.is_identity:
            return operands
        as_one_op = self.options.of_described(eqn)
        if as_one_op and not self.any_unplaced(operands):
            return self._step(as_one_op, operands, results, eqn, scope)
        if facts.passes_each and operands and self._may_place(eqn, operands):
            return RegionReader(self, self.body, eqn, scope).marker(operands)
        if normal_form.is_region(eqn, self.mesh):
            return self._region(eqn, facts, operands, scope)
        return self._without_rule(eqn, facts, operands, scope)

    def _region(
        self, eqn: core.JaxprEqn, facts: Facts, operands: list[Ref], scope: Scope
    ) -> Sequence[Ref]:
        regions = RegionReader(self, self.body, eqn, scope)
        match facts.control:
            case "scan":
                return regions.scan(operands)
            case "cond":
                return regions.cond(operands)
            case "while":
                return regions.while_loop(operands)
        name = private.body_name(eqn)
        body = private.opened(eqn.params[name])
        if id(body) not in self._shared_bodies or self.any_unplaced(operands):
            return regions.call(operands, name, is_shared=False)[0]
        key = id(body), eqn.ctx, *(atom.aval for atom in (*eqn.invars, *eqn.outvars))
        if key in self._calls:
            return regions.call_again(operands, name, self._calls[key])
        values, self._calls[key] = regions.call(operands, name, is_shared=True)
        return values

    def _with_rule(
        self, eqn: core.JaxprEqn, facts: Facts, operands: list[Ref], scope: Scope
    ) -> list[int]:
        is_unplaced = self.any_unplaced(operands)
        is_pin = facts.only_moves and pins.is_pin(eqn)
        is_free = not (is_unplaced or eqn.effects or is_pin)
        known = tuple([self._known(ref, facts) for ref in operands])
        options = self.options.of_op(eqn, known, is_free)

        # A constant is made again for each use, since each may want another sharding.
        may_repeat = not eqn.effects and any(isinstance(ref, int) for ref in operands)
        key = options, *(ref if isinstance(ref, int) else keys.exact(ref.val) for ref in operands)
        if may_repeat and key in scope.computed:
            return scope.computed[key]
        values = self._step(options, operands, avals.of_equation(eqn)[1], eqn, scope)
        scope.computed[key] = values
        if is_unplaced:
            self._note_unplaced(values)
        if facts.copies:
            self.graph.values[values[0]].is_zero = all(map(self.is_zero, operands))
        return values

    def _without_rule(
        self, eqn: core.JaxprEqn, facts: Facts, operands: list[Ref], scope: Scope
    ) -> list[int]:
        types, results = avals.of_equation(eqn)
        is_unplaced = self.any_unplaced(operands)
        if facts.places:  # the operands take our steps, and leave the op nothing to move
            for index, target in enumerate(eqn.params["devices"]):
                value = self.to_other_mesh(operands[index], target, eqn, scope)
                if value is not None:
                    operands[index] = value
                    types[index] = self.out.types[value]
            ends = zip(operands, types, results, strict=True)
            taken = [new if self._is_a_reshard(ref, old, new) else old for ref, old, new in ends]
            options = self.options.fixed(tuple(taken), tuple(results))
        else:
            options = op_options.without_rule(self.mesh, eqn)
        values = self._step(options, operands, results, eqn, scope)
        if facts.control in ("scan", "while"):
            self.graph.ops[-1].starts_trips = compiled_trips(eqn)
        if is_unplaced or avals.explicit_mesh(types):
            self._note_unplaced(values)
        return values

    def _step(
        self,
        options: Options,
        operands: Sequence[Ref],
        results: Sequence[Aval],
        eqn: core.JaxprEqn | None,
        scope: Scope,
    ) -> list[int]:
        """Adds an op that the emitter is to write, and returns its results."""
        scope.body.steps.append(self.graph.now)
        return self.add(options, operands, results, eqn, scope).results

    def _note_unplaced(self, values: Sequence[int]) -> None:
        self.unplaced.update(v for v in values if op_options.has_no_mesh(self.out.types[v]))

    def _may_place(self, eqn: core.JaxprEqn, operands: list[Ref]) -> bool:
        return self.options.may_place(eqn) and not self.any_unplaced(operands)

    def _known(self, ref: Ref, facts: Facts) -> Known:
        if not isinstance(ref, int):
            return op_options.known_of(ref, facts)
        return Known.ZERO if self.graph.values[ref].is_zero else Known.NOTHING

    def _is_a_reshard(self, ref: Ref, operand: Aval, result: Aval) -> bool:
        are_placeable = all(op_options.is_placeable(aval, self.mesh) for aval in (operand, result))
        return are_placeable and not self.any_unplaced([ref])
