"""Gives the ops of one program their `Options`, and alike ops the same object."""

import functools
from collections.abc import Hashable

from jax.sharding import AbstractMesh

from sharding_rules import avals, keys, registry, staging
from sharding_rules.frontend import op_options
from sharding_rules.frontend.op_options import Known
from sharding_rules.ir.options import Options
from sharding_rules.private import core


class OptionsCache:
    """The options of a program's ops, in all the forms in which it is read.

    Repeated layers are recognised by the identity of their options. So the cache lives as long as
    the program: one that outlived it could differ from one process to the next.

    Args:
        mesh: The mesh whose Explicit axes are scheduled.
        may_move: Whether the solver may shard values otherwise than their types say.
        is_final: False if the program will be traced again with other shardings.
    """

    def __init__(self, mesh: AbstractMesh, may_move: bool = True, is_final: bool = True) -> None:
        self.mesh = mesh
        self.may_move = may_move
        self.is_final = is_final
        self.fixed = functools.cache(functools.partial(op_options.fixed, mesh))
        self.of_boundary = functools.cache(functools.partial(op_options.of_boundary, mesh))
        self._is_placeable = functools.cache(lambda aval: op_options.is_placeable(aval, mesh))
        self._is_unconstrained = functools.cache(lambda ctx: op_options.is_unconstrained(ctx, mesh))
        self._of_ops: dict[Hashable, Options] = {}
        self._of_calls: dict[Hashable, Options | None] = {}

    def may_place(self, eqn: core.JaxprEqn) -> bool:
        """Whether an op's values may be sharded otherwise than their types say."""
        types = [atom.aval for atom in (*eqn.invars, *eqn.outvars)]
        unplaceable = [aval for aval in types if not self._is_placeable(aval)]
        if unplaceable:
            # A library's call takes empty arrays for the operands that it is not given, and a
            # derivative saves those too.
            facts = registry.facts_of(eqn.primitive)
            are_empty = all(0 in getattr(aval, "shape", ()) for aval in unplaceable)
            if not are_empty or not (facts.is_kernel or facts.control):
                return False
        return self._is_unconstrained(eqn.ctx)

    def of_op(self, eqn: core.JaxprEqn, known: tuple[Known, ...], is_free: bool) -> Options:
        """Returns the options of an op that has a rule. It runs as typed unless it `is_free`."""
        operands, results = avals.of_equation(eqn)
        op = eqn.primitive, tuple(operands), tuple(results), keys.Params(eqn.params), known
        key = *op, is_free, eqn.ctx
        options = self._of_ops.get(key)
        if options is None:
            is_free = is_free and self._is_unconstrained(eqn.ctx)
            with staging.context_of(eqn):
                options = op_options.with_rule(self.mesh, *op, is_free, self.is_final, eqn.ctx)
            self._of_ops[key] = options
        return options

    def of_described(self, eqn: core.JaxprEqn) -> Options | None:
        """Returns the options of a `shardable` call; None unless it can be taken as one op."""
        if not registry.facts_of(eqn.primitive).is_described or not self.may_move:
            return None
        if not self.may_place(eqn):
            return None
        key = eqn.params["described"].key(eqn.params["jaxpr"]), eqn.ctx
        if key not in self._of_calls:
            with staging.context_of(eqn):
                self._of_calls[key] = op_options.of_described(self.mesh, eqn)
        return self._of_calls[key]
