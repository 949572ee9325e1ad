"""Reads the equations of a jaxpr as ops of a graph.

Calls are opened, unless a large program shares their body. An op that repeats another is read
once, as XLA computes it once.
"""

import dataclasses
import functools
from collections.abc import Hashable, Mapping, Sequence

import jax.numpy as jnp
from jax.sharding import AbstractMesh

from sharding_rules import avals, keys, private, registry, staging
from sharding_rules.frontend import (
    flattening,
    mapped_loops,
    nesting,
    op_options,
    other_mesh,
    provenance,
    sharing,
    statistics,
)
from sharding_rules.frontend.builder import Builder, Ref, Scope, may_be_index
from sharding_rules.frontend.op_options import Known
from sharding_rules.frontend.regions import RegionReader, SharedCall
from sharding_rules.frontend.structure import Constant
from sharding_rules.inference import libraries
from sharding_rules.ir.options import Options
from sharding_rules.kernels import blocks
from sharding_rules.private import Aval, ClosedJaxpr, core
from sharding_rules.registry import Facts
from sharding_rules.tracing import pins


class EquationReader(Builder):
    """Reads bodies. It takes the arguments of `reader.read`."""

    def __init__(
        self,
        mesh: AbstractMesh,
        jaxpr: ClosedJaxpr,
        may_move: bool,
        decompose: bool,
        blocks: Mapping[int, int],
        is_final: bool,
    ) -> None:
        super().__init__(mesh, jaxpr)
        self._may_move, self._decompose = may_move, decompose
        self._blocks, self._is_final = blocks, is_final
        self._nested_loops: list[nesting.Nested] = []  # while their bodies' ids are in use
        self._shared_bodies = sharing.shared_bodies(jaxpr)
        self._calls: dict[Hashable, SharedCall] = {}
        self._options: dict[Hashable, Options] = {}
        self._calls_options: dict[Hashable, Options | None] = {}
        self._lookup = functools.cache(registry.lookup)

    def body(self, scope: Scope, inputs: list[int]) -> list[Ref]:
        """Reads the body of `scope` on `inputs`, and returns its outputs."""
        jaxpr, scope.body.inputs = private.opened(scope.body.jaxpr), inputs
        scope.region.start = self.graph.now
        values = dict(zip(jaxpr.constvars, getattr(scope.body.jaxpr, "consts", ()), strict=False))
        consts = [self.source(var.aval, scope, var, values.get(var)) for var in jaxpr.constvars]
        outputs = self._outputs(jaxpr, [*consts, *inputs], scope)
        scope.region.end = self.graph.now
        return outputs

    def to_other_mesh(
        self, ref: Ref, target: object, eqn: core.JaxprEqn | None, scope: Scope
    ) -> int | None:
        """Adds the reshard of a value to a sharding, if that is on another mesh within reach."""
        if not isinstance(ref, int) or self.any_unplaced([ref]):
            return None
        if (route := other_mesh.route(self.mesh, self.out.types[ref], target)) is None:
            return None
        self.out.routes[self.graph.now] = route
        scope.body.steps.append(self.graph.now)
        return self.add(route.options, [ref], route.types[1:], eqn, scope).results[0]

    def _outputs(self, jaxpr: core.Jaxpr, inputs: Sequence[Ref], scope: Scope) -> list[Ref]:
        return self._equations(jaxpr, inputs, scope)

    def _equations(self, jaxpr: core.Jaxpr, inputs: Sequence[Ref], scope: Scope) -> list[Ref]:
        refs = dict(zip([*jaxpr.constvars, *jaxpr.invars], inputs, strict=True))

        def ref(atom: core.Atom) -> Ref:
            if not isinstance(atom, core.Literal):
                return refs[atom]
            return self.source(atom.aval, scope, atom, atom.val) if atom.aval.ndim else atom  # type: ignore[attr-defined]

        eqns = jaxpr.eqns
        if self._may_move:
            eqns = statistics.without_sorts(jaxpr, flattening.unflattened(jaxpr))
        self.out.is_rewritten |= eqns is not jaxpr.eqns
        for eqn in eqns:
            if scope.call:
                eqn = eqn.replace(source_info=private.nested_source(scope.call, eqn.source_info))
            results = self._equation(eqn, list(map(ref, eqn.invars)), scope)
            refs.update(zip(eqn.outvars, results, strict=True))
        return list(map(ref, jaxpr.outvars))

    def _equation(self, eqn: core.JaxprEqn, operands: list[Ref], scope: Scope) -> Sequence[Ref]:
        entry = self._lookup(eqn.primitive)
        facts = entry.facts if entry else Facts()
        if facts.pins and self._may_move and self._may_place(eqn, operands):
            types = avals.of_equation(eqn)[1]
            scope.body.steps.append(self.graph.now)
            pinned = op_options.of_uneven_pin(self.mesh, types[0], eqn.params["spec"])
            return self.add(pinned, operands, types, eqn, scope).results
        if facts.is_identity:
            return operands
        if facts.is_described and (options := self._described(eqn, operands)):
            scope.body.steps.append(self.graph.now)
            return self.add(options, operands, avals.of_equation(eqn)[1], eqn, scope).results
        if facts.passes_each and operands and self._may_place(eqn, operands):
            return RegionReader(self, self.body, eqn, scope).marker(operands)
        if (entry is None or facts.control) and self._may_open(eqn):
            if (results := self._control(eqn, facts, operands, scope)) is not None:
                return results
        if self._decompose and facts.decomposed and (parts := self._parts(eqn, facts, operands)):
            self.out.is_decomposed = True
            return self._opened(eqn, parts, operands, scope)
        return self._op(eqn, facts, bool(entry and entry.rule), operands, scope)

    def _described(self, eqn: core.JaxprEqn, operands: list[Ref]) -> Options | None:
        if not (self._may_move and self._may_place(eqn, operands) and self._may_open(eqn)):
            return None
        key = eqn.params["described"].key(eqn.params["jaxpr"]), eqn.ctx
        if key not in self._calls_options:
            with staging.context_of(eqn):
                self._calls_options[key] = op_options.of_described(self.mesh, eqn)
        return self._calls_options[key]

    def _may_open(self, eqn: core.JaxprEqn) -> bool:
        """A call stays closed if it has refs, or its own shardings, layouts or `compute_on`."""
        if private.states_placement(eqn.params):
            return False
        is_static = isinstance(eqn.params.get("length", 1), int) and eqn.params.get("length", 1) > 0
        on_arrays = all(type(atom.aval) is core.ShapedArray for atom in (*eqn.invars, *eqn.outvars))
        return is_static and on_arrays and op_options.is_unconstrained(eqn.ctx, self.mesh)

    def _control(
        self, eqn: core.JaxprEqn, facts: Facts, operands: list[Ref], scope: Scope
    ) -> Sequence[Ref] | None:
        """Reads the programs that an op runs. Returns None if they cannot be seen."""
        regions = RegionReader(self, self.body, eqn, scope)
        if not scope.is_nested and (inner := self._nested(eqn, operands)):
            return self._opened(eqn, inner, operands, dataclasses.replace(scope, is_nested=True))
        match facts.control:
            case "scan":
                return regions.scan(operands)
            case "cond":
                return regions.cond(operands)
            case "while":
                loop = mapped_loops.decomposed(eqn)
                return (
                    self._opened(eqn, loop, operands, scope)
                    if loop
                    else regions.while_loop(operands)
                )
            case "solve":
                return self._opened(eqn, *private.linear_solver(eqn.params, operands), scope)
            case "call" | "remat":
                return self._call(eqn, regions, operands, scope)
        kind = self.mesh.abstract_device.device_kind.lower() if self.mesh.abstract_device else ""
        platforms = [name for name in ("cpu", "tpu") if kind.startswith(name)] or None
        body = libraries.body(eqn, platforms)
        return self._opened(eqn, body, operands, scope) if body and not body.effects else None

    def _nested(self, eqn: core.JaxprEqn, operands: list[Ref]) -> ClosedJaxpr | None:
        """The jaxpr of a loop as two, if it is one of those to nest."""
        block = self._blocks.get(id(nesting.body_of(eqn)))
        if not block or not self._may_place(eqn, operands):
            return None
        if not (nested := nesting.nested(eqn, block)):
            return None
        self.while_lengths |= nested.lengths
        self._nested_loops.append(nested)
        self.out.is_nested = True
        return nested.jaxpr

    def _call(
        self, eqn: core.JaxprEqn, regions: RegionReader, operands: list[Ref], scope: Scope
    ) -> Sequence[Ref]:
        name = "jaxpr" if "jaxpr" in eqn.params else "call_jaxpr"
        body, (types, results) = private.opened(eqn.params[name]), avals.of_equation(eqn)
        if id(body) in self._shared_bodies and results and not self.any_unplaced(operands):
            if first := self._calls.get(key := (id(body), eqn.ctx, *types, *results)):
                return regions.call_again(operands, name, first)
            values, self._calls[key] = regions.call(operands, name, is_shared=True)
            return values
        # XLA reads some metadata from the call itself, so one that has any stays a call.
        if private.is_barrier(eqn) or eqn.ctx.xla_metadata:
            return regions.call(operands, name, is_shared=False)[0]
        return self._opened(eqn, eqn.params[name], operands, scope)

    def _may_place(self, eqn: core.JaxprEqn, operands: list[Ref]) -> bool:
        """Whether an op's values may be sharded otherwise than their types say."""
        types, results = avals.of_equation(eqn)
        if not all(op_options.is_placeable(aval, self.mesh) for aval in types + results):
            return False
        return op_options.is_unconstrained(eqn.ctx, self.mesh) and not self.any_unplaced(operands)

    def _parts(self, eqn: core.JaxprEqn, facts: Facts, operands: list[Ref]) -> ClosedJaxpr | None:
        """The jaxpr of the simpler ops that an op is made of, if its entry gives one."""
        assert facts.decomposed
        if not self._may_place(eqn, operands):
            return None
        types = avals.of_equation(eqn)[0]
        if blocks.index_type(*(size for aval in types for size in aval.shape)) != jnp.int32:
            return None  # the parts count rows in int32, and the op's own kernel does not
        known: list[object] = list(map(self.index, operands))
        if facts.indexes and types[1].ndim > 1:
            known[1] = provenance.ramps(self, operands[1])
        if not (fn := facts.decomposed(types, known, **eqn.params)):
            return None
        return staging.jaxpr_of(fn, *types, instead_of=eqn)

    def _opened(
        self, eqn: core.JaxprEqn, jaxpr: ClosedJaxpr, operands: list[Ref], scope: Scope
    ) -> list[Ref]:
        body = private.opened(jaxpr := private.expanded(jaxpr))
        consts = [
            self.source(var.aval, scope, Constant(value), value)
            for var, value in zip(body.constvars, getattr(jaxpr, "consts", ()), strict=True)
        ]
        inner = dataclasses.replace(scope, call=private.call_source(eqn))
        return self._equations(body, [*consts, *operands], inner)

    def _op(
        self, eqn: core.JaxprEqn, facts: Facts, has_rule: bool, operands: list[Ref], scope: Scope
    ) -> list[int]:
        (types, results), key = avals.of_equation(eqn), None
        is_unplaced = self.any_unplaced(operands)
        if has_rule:
            options = self._with_rule(eqn, facts, operands, is_unplaced)
            # A constant is made again for each use, since each may want another sharding.
            if not eqn.effects and any(isinstance(ref, int) for ref in operands):
                key = (options, *(r if isinstance(r, int) else keys.exact(r.val) for r in operands))
                if (known := scope.known.get(key)) is not None:
                    return known
        elif facts.places:  # the operands take our steps, and leave the op nothing to move
            for index, target in enumerate(eqn.params["devices"]):
                if (value := self.to_other_mesh(operands[index], target, eqn, scope)) is not None:
                    operands[index], types[index] = value, self.out.types[value]
            ends = zip(operands, types, results, strict=True)
            moved = (r if self._is_a_reshard(ref, x, r) else x for ref, x, r in ends)
            options = self.fixed(tuple(moved), tuple(results))
        else:
            options = op_options.without_rule(self.mesh, eqn)
        scope.body.steps.append(self.graph.now)
        values = self.add(options, operands, results, eqn, scope).results
        if key:
            scope.known[key] = values
        if is_unplaced or (not has_rule and avals.explicit_mesh(types)):
            self.unplaced.update(v for v, x in zip(values, results, strict=True) if _has_no_mesh(x))
        if facts.folded or facts.reshapes:
            self.graph.values[values[0]].is_zero = all(map(self.is_zero, operands))
        if facts.folded and may_be_index(results[0]):
            indices = list(map(self.index, operands))
            if all(x is not None for x in indices):
                self.indices[values[0]] = facts.folded(indices, results[0].shape)
        return values

    def _with_rule(
        self, eqn: core.JaxprEqn, facts: Facts, operands: list[Ref], is_unplaced: bool
    ) -> Options:
        """The options of an op. Ops have the same object only if they compute alike."""
        types, results = avals.of_equation(eqn)
        known = tuple([self._known(ref, facts) for ref in operands])
        is_free = not (is_unplaced or eqn.effects or (facts.only_moves and pins.is_pin(eqn)))
        op = eqn.primitive, tuple(types), tuple(results), keys.Params(eqn.params), known
        if (options := self._options.get(key := (*op, is_free, eqn.ctx))) is None:
            is_free = is_free and op_options.is_unconstrained(eqn.ctx, self.mesh)
            with staging.context_of(eqn):
                options = self._options[key] = op_options.with_rule(
                    self.mesh, *op, is_free, self._is_final, eqn.ctx
                )
        return options

    def _known(self, ref: Ref, facts: Facts) -> Known:
        if not isinstance(ref, int):
            return op_options.known_of(ref, facts)
        return Known.ZERO if self.graph.values[ref].is_zero else Known.NOTHING

    def _is_a_reshard(self, ref: Ref, operand: Aval, result: Aval) -> bool:
        are_placeable = all(op_options.is_placeable(aval, self.mesh) for aval in (operand, result))
        return are_placeable and not self.any_unplaced([ref])


def _has_no_mesh(aval: Aval) -> bool:
    return type(aval) is core.ShapedArray and bool(aval.ndim) and aval.sharding.mesh.empty
