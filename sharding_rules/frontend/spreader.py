"""Finds the ops that have a form in which a dim stays sharded, and reads them so if asked."""

import dataclasses
import functools
from collections.abc import Hashable, Mapping, Sequence

import jax
from jax.sharding import AbstractMesh

from sharding_rules import avals, private, staging
from sharding_rules.frontend import interleaving, provenance
from sharding_rules.frontend.builder import Ref, Scope
from sharding_rules.frontend.equations import EquationReader
from sharding_rules.frontend.interleaving import Swap, Swaps
from sharding_rules.private import Aval, ClosedJaxpr, Fn, Tree, Value, core
from sharding_rules.registry import Facts


class SpreadingReader(EquationReader):
    """It takes the arguments of `reader.read`."""

    def __init__(
        self,
        mesh: AbstractMesh,
        jaxpr: ClosedJaxpr,
        may_move: bool,
        decompose: bool,
        spread: bool,
        blocks: Mapping[int, int],
        is_final: bool,
    ) -> None:
        super().__init__(mesh, jaxpr, may_move, decompose, blocks, is_final)
        self._spreads = spread
        self._shard_counts: dict[Hashable, int] = {}  # a derivative's op is spread as the op is
        self._swaps: dict[int, Swap] = {}

    def _outputs(self, jaxpr: core.Jaxpr, inputs: Sequence[Ref], scope: Scope) -> list[Ref]:
        outputs = self._equations(jaxpr, inputs, scope)
        if self._swaps and jaxpr.eqns:
            return list(map(self._swapping(jaxpr.eqns[-1], scope).restored, outputs))
        return outputs

    def _equation(self, eqn: core.JaxprEqn, operands: list[Ref], scope: Scope) -> Sequence[Ref]:
        entry = self._lookup(eqn.primitive)
        facts = entry.facts if entry else Facts()
        if self._swaps and any(isinstance(ref, int) and ref in self._swaps for ref in operands):
            return self._on_swapped(eqn, facts, operands, scope)
        if not self._decompose or scope.is_spread:
            return super()._equation(eqn, operands, scope)
        if facts.reshapes and (swap := interleaving.of_reshape(eqn)):
            self.out.may_spread |= (is_free := self._may_place(eqn, operands))
            if self._spreads and is_free:
                return [self._swapping(eqn, scope).made(operands[0], swap, eqn.params["new_sizes"])]
        if facts.spread and (fn := self._spread(eqn, facts, operands)):
            self.out.may_spread = True
            if self._spreads and (parts := self._mapped(eqn, fn)):
                return self._opened(
                    eqn, parts, operands, dataclasses.replace(scope, is_spread=True)
                )
        return super()._equation(eqn, operands, scope)

    def _spread(self, eqn: core.JaxprEqn, facts: Facts, operands: list[Ref]) -> Fn | None:
        assert facts.spread
        if not (spread := facts.spread(avals.of_equation(eqn)[0], **eqn.params)):
            return None
        key = eqn.primitive, spread.length
        counts = (provenance.shard_count(self, operands[i], dim) for i, dim in spread.places)
        count = self._shard_counts[key] = max([self._shard_counts.get(key, 1), *counts])
        is_free = count > 1 and self._may_place(eqn, operands) and self._may_open(eqn)
        return spread.parts(count) if is_free else None

    def _on_swapped(
        self, eqn: core.JaxprEqn, facts: Facts, operands: list[Ref], scope: Scope
    ) -> Sequence[Ref]:
        """Reads an equation some of whose operands are in another order than it thinks."""
        swaps = self._swapping(eqn, scope)
        if facts.is_identity:
            return operands
        if facts.control == "call" and not facts.is_described and self._may_open(eqn):
            body = eqn.params["jaxpr" if "jaxpr" in eqn.params else "call_jaxpr"]
            return self._opened(eqn, body, operands, scope)
        if facts.reshapes and eqn.params["dimensions"] is None:
            return [swaps.restored(operands[0], eqn.params["new_sizes"])]
        operands, made = swaps.passing(eqn, operands)
        if not any(map(swaps.of, operands)):
            return self._equation(eqn, operands, scope)
        results = self._op(eqn, facts, True, operands, scope)
        self._swaps |= {value: swap for value, swap in zip(results, made, strict=True) if swap}
        return results

    def _swapping(self, eqn: core.JaxprEqn, scope: Scope) -> Swaps:
        return Swaps(functools.partial(self._reordered, eqn, scope), self._swaps)

    def _reordered(self, eqn: core.JaxprEqn, scope: Scope, fn: Fn, ref: Ref) -> Ref:
        """Reads a function that takes a value as it lies, and whose result no other op shares."""
        aval = self.out.types[ref] if isinstance(ref, int) else ref.aval
        swaps, self._swaps = self._swaps, {}
        own = dataclasses.replace(scope, known={}, is_spread=True)
        (result,) = self._opened(eqn, self._traced(eqn, fn, [aval]), [ref], own)
        self._swaps = swaps
        return result

    def _mapped(self, eqn: core.JaxprEqn, fn: Fn) -> ClosedJaxpr | None:
        """The jaxpr of an op's spread form; None if `vmap` cannot take some op that it runs."""
        try:
            return self._traced(eqn, fn, avals.of_equation(eqn)[0])
        except NotImplementedError:
            return None

    def _traced(self, eqn: core.JaxprEqn, fn: Fn, types: Sequence[Aval]) -> ClosedJaxpr:
        """The jaxpr of a function that stands in the place of `eqn`."""

        def on_mesh(*operands: Value) -> Tree:
            with jax.sharding.use_abstract_mesh(self.mesh):
                return fn(*operands)

        return private.pruned(staging.jaxpr_of(on_mesh, *types, instead_of=eqn))
