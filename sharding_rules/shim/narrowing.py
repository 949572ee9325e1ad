"""A value whose users all want the same part of it is computed only in part.

A dropout mask is typed as replicated, but each device uses only its own shard. Just before
a jaxpr is lowered, this pass gives such values the sharding that their users slice them to,
and so on backwards, wherever that moves no more bytes. It also turns an all-reduce that is
sliced afterwards into a reduce-scatter. The types that users see do not change.
"""

import itertools
from collections.abc import Callable, Mapping, Sequence
from typing import Any

from jax._src import config, core, sharding_impls, util

from sharding_rules.planning import routes
from sharding_rules.planning.layout import Spec, is_prefix
from sharding_rules.planning.plan import Plan
from sharding_rules.shim import avals, inference, primitives

Wishes = tuple[Spec | None, ...]
"""For each of some values, the finer sharding that would do; None if it must stay as it is."""


_MARK = "narrowed_to"
"""JAX caches an op's lowering by its operands' types and its parameters, not its results'."""


def unmarked(params: Mapping[str, Any]) -> dict[str, Any]:
    """The parameters of an op that this pass may have narrowed, as its primitive knows them."""
    return {name: value for name, value in params.items() if name != _MARK}


def lower_jaxpr(
    stock: Callable[..., Any], ctx: Any, jaxpr: core.Jaxpr, /, *args: Any, **kwargs: Any
) -> Any:
    return stock(ctx, narrowed(jaxpr), *args, **kwargs)


def narrowed(jaxpr: core.Jaxpr) -> core.Jaxpr:
    """`jaxpr` with the same ops in the same order, and the same inputs and outputs."""
    return _narrowed(jaxpr, (None,) * len(jaxpr.outvars), False) or jaxpr


@util.weakref_lru_cache
def _narrowed(jaxpr: core.Jaxpr, wishes: Wishes, inputs_too: bool) -> core.Jaxpr | None:
    """None if nothing changes, since a cached result must not keep its key alive."""
    wanted: dict[core.Var, Spec | None] = {}

    def want(atoms: Sequence[Any], specs: Wishes) -> None:
        for atom, spec in zip(atoms, specs, strict=True):
            if isinstance(atom, core.Var):
                wanted[atom] = _shared(atom.aval, wanted.get(atom, spec), spec)

    want(jaxpr.outvars, wishes)
    fresh: dict[core.Var, core.Var] = {}
    params = []
    for eqn in reversed(jaxpr.eqns):
        results, operands, changed = _narrowed_op(eqn, tuple(map(wanted.get, eqn.outvars)))
        want(eqn.invars, operands)
        fresh |= _retyped(eqn.outvars, results)
        if any(results) and eqn.primitive.name != "jit":
            changed = {**(changed or {}), _MARK: results}
        params.append(changed)
    if inputs_too:
        fresh |= _retyped(jaxpr.invars, tuple(map(wanted.get, jaxpr.invars)))
    if not fresh and not any(params):
        return None

    def renamed(atoms: Sequence[Any]) -> list[Any]:
        return [fresh.get(atom, atom) if isinstance(atom, core.Var) else atom for atom in atoms]

    eqns = [
        eqn.replace(renamed(eqn.invars), renamed(eqn.outvars), params=changed)
        for eqn, changed in zip(jaxpr.eqns, reversed(params), strict=True)
    ]
    return jaxpr.replace(
        invars=renamed(jaxpr.invars),
        outvars=renamed(jaxpr.outvars),
        eqns=eqns,
        debug_info=jaxpr.debug_info,
    )


def _narrowed_op(
    eqn: core.JaxprEqn, wishes: Wishes
) -> tuple[Wishes, Wishes, dict[str, Any] | None]:
    """The wishes that an op grants, its own wishes, and its parameters if they change."""
    as_is = (None,) * len(eqn.outvars), (None,) * len(eqn.invars), None
    if eqn.effects:
        return as_is
    if eqn.primitive.name == "jit":
        return _narrowed_call(eqn, wishes) or as_is
    if eqn.primitive.name == "iota" and any(wishes):
        return wishes, (), avals.unrequested(eqn.params)
    operands, results = avals.of_equation(eqn)
    if not primitives.rule_for(eqn.primitive) or not (
        mesh := avals.explicit_mesh(operands + results)
    ):
        return as_is
    if not any(operand.shape for operand in operands) and eqn.primitive.name == "broadcast_in_dim":
        return as_is  # XLA never writes out a constant in order to slice it
    params = unmarked(eqn.params)
    with eqn.ctx.manager:
        if (plan := inference.planned(eqn.primitive, operands, results, params)) is None:
            return as_is
        if plan.problem.rule.combine == "compiler":
            drawn = eqn.primitive.name == "random_bits" and config.threefry_partitionable.value
            return (
                (wishes, as_is[1], avals.unrequested(eqn.params))
                if drawn and any(wishes)
                else as_is
            )
        if any(wishes):
            finer = [
                r if w is None else avals.with_spec(r, mesh, w)
                for r, w in zip(results, wishes, strict=True)
            ]
            params = params if eqn.primitive.name == "reshard" else avals.unrequested(params)
            partial = inference.planned(eqn.primitive, operands, finer, params)
            if partial and partial.traffic <= plan.traffic:
                return wishes, _sliced(partial), params
    return as_is[0], _sliced(plan), None


def _narrowed_call(
    eqn: core.JaxprEqn, wishes: Wishes
) -> tuple[Wishes, Wishes, dict[str, Any]] | None:
    shardings = (*eqn.params["in_shardings"], *eqn.params["out_shardings"])
    if not all(isinstance(s, sharding_impls.UnspecifiedValue) for s in shardings):
        return None
    closed = eqn.params["jaxpr"]
    body = closed if isinstance(closed, core.Jaxpr) else closed.jaxpr
    if (finer := _narrowed(body, wishes, True)) is None:
        return None

    def changes(old: Sequence[Any], new: Sequence[Any]) -> Wishes:
        return tuple(
            None if a is b else avals.spec_of(b.aval) for a, b in zip(old, new, strict=True)
        )

    params = {**eqn.params, "jaxpr": finer if closed is body else closed.replace(jaxpr=finer)}
    return changes(body.outvars, finer.outvars), changes(body.invars, finer.invars), params


def _sliced(plan: Plan) -> Wishes:
    """Each operand's sharding after the slices that start its route."""
    wishes: list[Spec | None] = []
    for route in plan.operand_routes:
        slices = list(itertools.takewhile(lambda step: step.kind == routes.SLICE, route))
        wishes.append(slices[-1].after if slices else None)
    return tuple(wishes)


def _shared(aval: Any, first: Spec | None, second: Spec | None) -> Spec | None:
    """The finest sharding from which both can be sliced, if it is finer than that of `aval`."""
    if first is None or second is None or aval.sharding.mesh.empty:
        return None
    shared = tuple(
        max((a[:count] for count in range(len(a) + 1) if is_prefix(a[:count], b)), key=len)
        for a, b in zip(first, second, strict=True)
    )
    own = tuple(map(avals.grid_of(aval.sharding.mesh).splitting, avals.spec_of(aval)))
    return shared if shared != own and all(map(is_prefix, own, shared)) else None


def _retyped(variables: Sequence[Any], specs: Wishes) -> dict[Any, core.Var]:
    return {
        var: core.Var(avals.with_spec(var.aval, var.aval.sharding.mesh, spec))
        for var, spec in zip(variables, specs, strict=True)
        if spec is not None and not isinstance(var, core.DropVar)
    }
