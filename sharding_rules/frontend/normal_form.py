"""Puts a program in the one form that analyses, rewrites and the reader see.

It has no calls but those that must stay, and no op that does nothing. So what follows cannot tell
whether the user wrote a nested `jit`, a `checkpoint`, a custom derivative or a `stop_gradient`.
"""

from collections.abc import Sequence

from jax.sharding import AbstractMesh

from sharding_rules import private, registry
from sharding_rules.frontend import mapped_loops, op_options, sharing
from sharding_rules.frontend.options_cache import OptionsCache
from sharding_rules.frontend.structure import Constant
from sharding_rules.inference import foreign_primitives
from sharding_rules.private import Aval, ClosedJaxpr, Param, Value, core, source_info_util
from sharding_rules.tracing import replicas, reshards
from sharding_rules.tracing.reshards import Why

alias_p = registry.OwnPrimitive("alias")
"""Gives a value another type. The ops that read it then keep the types that they were bound on."""

constant_p = registry.OwnPrimitive("inlined_constant")
"""Gives a constant of a call that has been inlined."""

# The reader turns both into plain values. To a rewrite that traces them again they are functions.
alias_p.bind = lambda x, *, aval: retyped(x, aval)  # type: ignore[method-assign,misc]
constant_p.bind = lambda *, constant, aval: constant.value  # type: ignore[method-assign,misc]
alias_p.def_abstract_eval(lambda x, *, aval: aval)
constant_p.def_abstract_eval(lambda *, constant, aval: aval)


def retyped(x: Value, aval: Aval) -> Value:
    """Returns `x` with the sharding of a type, and varying along the same manual axes."""
    if type(aval) is core.ShapedArray:
        x = replicas.marked(x, aval.mat.varying)
    return reshards.match(x, aval, Why.RESULT)


def normalised(jaxpr: ClosedJaxpr, options: OptionsCache) -> ClosedJaxpr:
    """Returns a program in normal form, with the same arguments and constants."""
    return _Normaliser(jaxpr, options).body(jaxpr)


def inlined(
    jaxpr: ClosedJaxpr, operands: Sequence[core.Atom], at: core.JaxprEqn, options: OptionsCache
) -> tuple[list[core.JaxprEqn], list[core.Atom]]:
    """Returns the ops of a jaxpr on some operands, in normal form, and its results.

    The ops get the source line and the named scopes of `at`.
    """
    eqns: list[core.JaxprEqn] = []
    results = _Normaliser(jaxpr, options).inline(jaxpr, operands, at, eqns)
    return eqns, results


def alias(atom: core.Atom, var: core.Var, at: core.JaxprEqn) -> core.JaxprEqn:
    """Returns the equation that defines `var` as `atom`."""
    return _marker(alias_p, [atom], var, at)


def is_region(eqn: core.JaxprEqn, mesh: AbstractMesh) -> bool:
    """Whether an op of a normal form runs bodies that are scheduled with the rest."""
    facts = registry.facts_of(eqn.primitive)
    runs_bodies = facts.control in ("scan", "while", "cond", "call", "remat")
    return runs_bodies and not facts.is_described and _may_open(eqn, mesh)


def _may_open(eqn: core.JaxprEqn, mesh: AbstractMesh) -> bool:
    """An op stays closed if it has refs, or its own shardings, layouts or `compute_on`."""
    if private.states_placement(eqn.params):
        return False
    length = eqn.params.get("length", 1)
    if not isinstance(length, int) or length == 0:
        return False
    on_arrays = all(type(atom.aval) is core.ShapedArray for atom in (*eqn.invars, *eqn.outvars))
    return on_arrays and op_options.is_unconstrained(eqn.ctx, mesh)


def _marker(
    primitive: core.Primitive,
    operands: list[core.Atom],
    var: core.Var,
    at: core.JaxprEqn,
    **params: Param,
) -> core.JaxprEqn:
    params = {**params, "aval": var.aval}
    return at.replace(operands, [var], primitive, params, core.no_effects)


class _Normaliser:
    """Copies the equations of one program. Each method appends them to a list, `eqns`."""

    def __init__(self, jaxpr: ClosedJaxpr, options: OptionsCache) -> None:
        self._options = options
        self._shared = sharing.worth_sharing(jaxpr)
        self._shared_copies: dict[int, ClosedJaxpr] = {}

    def body(self, jaxpr: ClosedJaxpr) -> ClosedJaxpr:
        """Returns a new jaxpr for one that stays a jaxpr."""
        eqns: list[core.JaxprEqn] = []
        results = self._copy(private.opened(jaxpr), {}, None, eqns)
        return private.rebuilt(jaxpr, eqns, outvars=results)

    def inline(
        self,
        jaxpr: ClosedJaxpr,
        operands: Sequence[core.Atom],
        call: core.JaxprEqn,
        eqns: list[core.JaxprEqn],
    ) -> list[core.Atom]:
        """Copies the ops of a jaxpr in the place of a call, and returns its results."""
        jaxpr = private.expanded(jaxpr)
        body = private.opened(jaxpr)
        atoms: dict[core.Var, core.Atom] = {}
        for var, value in zip(body.constvars, getattr(jaxpr, "consts", ()), strict=True):
            atoms[var] = own = core.Var(var.aval)
            eqns.append(_marker(constant_p, [], own, call, constant=Constant(value)))
        for var, atom in zip(body.invars, operands, strict=True):
            atoms[var] = _typed(atom, var.aval, call, eqns)
        return self._copy(body, atoms, private.call_source(call), eqns)

    def _copy(
        self,
        body: core.Jaxpr,
        atoms: dict[core.Var, core.Atom],
        call: source_info_util.SourceInfo | None,
        eqns: list[core.JaxprEqn],
    ) -> list[core.Atom]:
        """`atoms` has what stands for some of the body's variables, and `call` its caller."""

        def renamed(atom: core.Atom) -> core.Atom:
            return atom if type(atom) is core.Literal else atoms.get(atom, atom)  # type: ignore[arg-type]

        for original in body.eqns:
            eqn = original.replace(list(map(renamed, original.invars)))
            if call:  # the same body may be inlined again, so each copy has its own variables
                eqn.outvars = [core.Var(var.aval) for var in original.outvars]
                eqn.source_info = private.nested_source(call, original.source_info)
            results = self._replacement(eqn, eqns)
            if results is None:
                eqns.append(eqn)
                results = eqn.outvars
            else:
                pairs = zip(results, eqn.outvars, strict=True)
                results = [_typed(atom, var.aval, eqn, eqns) for atom, var in pairs]
            atoms.update(zip(original.outvars, results, strict=True))
        return list(map(renamed, body.outvars))

    def _replacement(
        self, eqn: core.JaxprEqn, eqns: list[core.JaxprEqn]
    ) -> Sequence[core.Atom] | None:
        """Returns the results of an op that is dropped or inlined; None for one that stays.

        `eqn` is a copy. If it stays, this puts its bodies in normal form.
        """
        entry = registry.lookup(eqn.primitive)
        facts = entry.facts if entry else registry.Facts()
        if facts.is_identity and not facts.pins:
            return eqn.invars
        # JAX's own solvers call `device_put` with no target, which does nothing inside a `jit`.
        if facts.places and all(x is None for x in (*eqn.params["devices"], *eqn.params["srcs"])):
            return eqn.invars
        if (entry and not facts.control) or not _may_open(eqn, self._options.mesh):
            return None
        if entry is None:
            body = foreign_primitives.body(eqn, _platforms(self._options.mesh))
            return self.inline(body, eqn.invars, eqn, eqns) if body and not body.effects else None
        match facts.control:
            case "solve":
                return self.inline(*private.linear_solver(eqn.params, eqn.invars), eqn, eqns)
            case "while" if loop := mapped_loops.decomposed(eqn):
                return self.inline(loop, eqn.invars, eqn, eqns)
            case "scan" | "while" | "cond":
                new = {id(body): self.body(body) for body in private.bodies(eqn)}
                eqn.params = private.with_bodies(eqn.params, new)
            case "call" | "remat":
                return self._call(eqn, facts, eqns)
        return None

    def _call(
        self, eqn: core.JaxprEqn, facts: registry.Facts, eqns: list[core.JaxprEqn]
    ) -> Sequence[core.Atom] | None:
        name = private.body_name(eqn)
        body = eqn.params[name]
        key = id(private.opened(body))
        if facts.is_described:
            is_one_op = self._options.of_described(eqn)
            return None if is_one_op else self.inline(body, eqn.invars, eqn, eqns)
        if key in self._shared and eqn.outvars:
            if key not in self._shared_copies:
                self._shared_copies[key] = self.body(private.expanded(body))
            eqn.params = {**eqn.params, name: self._shared_copies[key]}
            return None
        # XLA reads some metadata from the call itself, so one that has any stays a call.
        if private.is_barrier(eqn) or eqn.ctx.xla_metadata:
            eqn.params = {**eqn.params, name: self.body(private.expanded(body))}
            return None
        return self.inline(body, eqn.invars, eqn, eqns)


def _typed(atom: core.Atom, aval: Aval, at: core.JaxprEqn, eqns: list[core.JaxprEqn]) -> core.Atom:
    """An atom of exactly that type. An array literal is named too, so that its uses share it."""
    is_array_literal = type(atom) is core.Literal and aval.ndim
    if not is_array_literal and (atom.aval is aval or atom.aval == aval):
        return atom
    var = core.Var(aval)
    eqns.append(alias(atom, var, at))
    return var


def _platforms(mesh: AbstractMesh) -> list[str] | None:
    """The platform that a mesh's devices are of; None if it may be any."""
    kind = mesh.abstract_device.device_kind.lower() if mesh.abstract_device else ""
    return [name for name in ("cpu", "tpu") if kind.startswith(name)] or None
