"""Gives a traced function other shardings, without running its Python again.

A loop's carry takes the most sharded type that its body gives it, and a conditional's result the
most sharded type of any branch. The user's function may be impure, and may nest others, so it is
traced once. Its jaxpr is then bound again, op by op, on the new types.
"""

import contextvars
import functools
from collections.abc import Callable, Sequence
from typing import Any

import jax

from sharding_rules import avals, private, registry, staging
from sharding_rules.inference import op_types
from sharding_rules.ir.mesh import Axes, Spec, with_dim, without
from sharding_rules.private import (
    Aval,
    ClosedJaxpr,
    Params,
    Tree,
    Value,
    core,
    linear_util,
    util,
)
from sharding_rules.tracing import pins, reshards
from sharding_rules.tracing.reshards import Why

Types = Sequence[core.AbstractValue]

primal_types: contextvars.ContextVar[Types | None] = contextvars.ContextVar("primals", default=None)
"""While the backward rule of a retyped `custom_vjp` is called, the new types of its arguments."""

_STATED = (None, Why.PIN, Why.CONSTRAINT, Why.SHARD_MAP, Why.RULE, Why.REF, Why.SCAN)
"""The reasons for a reshard that hold whatever its operand's type is."""


def wider(first: Aval, second: Aval) -> Aval:
    """Returns the type with more shards, or else with more tags; on a tie, the first."""
    if not avals.differ_in_sharding(first, second):
        return first
    grid = avals.grid_of(first.sharding.mesh)

    def rank(aval: core.ShapedArray) -> tuple[int, int]:
        spec = aval.sharding.spec
        return grid.shards(avals.spec_of(aval)), len(spec.reduced | spec.unreduced)

    return max(first, second, key=rank)


def is_unsettled(primitive: core.Primitive, params: Params) -> bool:
    """Whether a loop's carry changes its sharding, or a conditional's branches differ in theirs."""
    match registry.facts_of(primitive).control:
        case "scan":
            body = params["jaxpr"]
            consts, carries = private.scan_counts(params)
            sides = [body.in_avals[consts : consts + carries], body.out_avals[:carries]]
        case "while":
            body = params["body_jaxpr"]
            sides = [body.in_avals[params["body_nconsts"] :], body.out_avals]
        case _:
            sides = [branch.out_avals for branch in params["branches"]]
    return any(any(map(avals.differ_in_sharding, sides[0], side)) for side in sides[1:])


def scan(primitive: core.Primitive, args: Sequence[Value], params: Params) -> list[Value]:
    """Binds a scan on `args`, with its body retyped for them and its carry settled."""
    consts, carries = private.scan_counts(params)
    fixed, init, xs = util.split_list(args, [consts, carries])

    def run(xs: list[Tree]) -> tuple[list[Value], list[Value]]:
        rows = [core.mapped_leading_aval(params["length"], core.typeof(x)) for x in xs]
        body, carry = _settled(params["jaxpr"], _types(fixed), init, rows)
        results = primitive.bind(*fixed, *carry, *xs, **{**params, "jaxpr": body})
        return results[:carries], results[carries:]

    last, ys = with_leading_dims_whole(run, xs)
    return [*last, *ys]


def while_loop(primitive: core.Primitive, args: Sequence[Value], params: Params) -> list[Value]:
    """Binds a while loop on `args`, with its bodies retyped for them and its carry settled."""
    tested, fixed, init = util.split_list(args, [params["cond_nconsts"], params["body_nconsts"]])
    body, carry = _settled(params["body_jaxpr"], _types(fixed), init)
    bodies = {
        "cond_jaxpr": _taking(params["cond_jaxpr"], _types(tested + carry)),
        "body_jaxpr": body,
    }
    return primitive.bind(*tested, *fixed, *carry, **{**params, **bodies})


def cond(
    primitive: core.Primitive, args: Sequence[Value], params: Params, is_switch: bool = False
) -> list[Value]:
    """Binds a conditional on `args`, with its branches retyped for them and giving one type.

    On a tie that is the type of a switch's first branch, or of a cond's true one, which is last.
    """
    branches = [_taking(branch, _types(args[1:])) for branch in params["branches"]]
    given = [branch.out_avals for branch in (branches if is_switch else branches[::-1])]
    widest = [functools.reduce(wider, types) for types in zip(*given, strict=True)]
    fitted = tuple(_giving(branch, widest, Why.BRANCH) for branch in branches)
    return primitive.bind(*args, **{**params, "branches": fitted})


def with_leading_dims_whole(loop: Callable[[Any], tuple[Any, Any]], xs: Tree) -> tuple[Any, Any]:
    """Returns `loop(xs)`, a carry and stacked results, for a loop that steps through dim 0.

    The axes on that dim move off it for the loop, and come back on dim 0 of the stacked results.
    """
    specs = map(avals.spec_of, filter(None, map(avals.type_of, jax.tree.leaves(xs))))
    axes: Axes = next((spec[0] for spec in specs if spec and spec[0]), ())
    if not axes:
        return loop(xs)
    carry, ys = loop(jax.tree.map(lambda x: reshards.clear_dims(x, [0], Why.SCAN), xs))
    return carry, with_leading_axes(ys, axes)


def with_leading_axes(ys: Tree, axes: Axes) -> Tree:
    """Returns a scan's stacked results with `axes` on dim 0."""

    def moved(_: core.ShapedArray, spec: Spec) -> Spec:
        return with_dim(without(spec, axes), 0, axes)

    return jax.tree.map(lambda y: reshards.respec(y, moved, Why.SCAN), ys)


def _types(values: Sequence[Value]) -> list[Aval]:
    return list(map(core.typeof, values))


def _settled(
    body: ClosedJaxpr, consts: Types, carry: list[Value], rows: Types = ()
) -> tuple[ClosedJaxpr, list[Any]]:
    """A loop's body and its first carry, once the body no longer makes the carry more sharded."""
    while True:
        types = _types(carry)
        body = _taking(body, [*consts, *types, *rows])
        widest = list(map(wider, types, body.out_avals))
        if not any(map(avals.differ_in_sharding, types, widest)):
            return _giving(body, [*types, *body.out_avals[len(types) :]], Why.CARRY), carry
        carry = [reshards.match(x, aval, Why.CARRY) for x, aval in zip(carry, widest, strict=True)]


def sharded_like(own: Types, given: Types) -> tuple[Aval, ...]:
    """Returns the types `own`, with the shardings of those `given`."""
    return tuple(
        a.update(sharding=b.sharding) if avals.differ_in_sharding(a, b) else a  # type: ignore[attr-defined]
        for a, b in zip(own, given, strict=True)
    )


def _inputs(jaxpr: ClosedJaxpr) -> tuple[Aval, ...]:
    return tuple(var.aval for var in private.opened(jaxpr).invars)


def _taking(jaxpr: ClosedJaxpr, types: Types) -> ClosedJaxpr:
    """`jaxpr` for arguments that are sharded as `types` are."""
    wanted = sharded_like(_inputs(jaxpr), types)
    return jaxpr if wanted == _inputs(jaxpr) else _retraced(jaxpr, wanted)


def _giving(jaxpr: ClosedJaxpr, types: Types, why: Why) -> ClosedJaxpr:
    """`jaxpr` with its results resharded as `types` are."""
    if not any(map(avals.differ_in_sharding, jaxpr.out_avals, types)):
        return jaxpr
    return _retraced(jaxpr, _inputs(jaxpr), tuple(types), why)


@util.weakref_lru_cache
def _retraced(
    jaxpr: ClosedJaxpr, inputs: Types, results: Types = (), why: Why = Why.RESULT
) -> ClosedJaxpr:
    """It is cached, so that an eager loop is compiled once and a shared call stays shared."""
    traced = _traced(private.opened(jaxpr), getattr(jaxpr, "consts", ()), inputs, results, why)
    return traced if hasattr(jaxpr, "consts") else private.opened(traced)


def _traced(
    jaxpr: core.Jaxpr, consts: Sequence[Value], inputs: Types, results: Types, why: Why
) -> ClosedJaxpr:
    """`jaxpr` traced on `inputs`. If there are `results`, its own are resharded as those are."""

    def run(*args: Tree) -> list[Value]:
        return reshards.match_tree(_evaluate(jaxpr, [*consts, *args]), results, why)

    with staging.x64_for(staging.types_in(jaxpr)):
        traced = staging.jaxpr_of(run, *inputs)
    return private.closed_like(traced, private.opened(traced).replace(debug_info=jaxpr.debug_info))


def _evaluate(jaxpr: core.Jaxpr, inputs: Sequence[Value]) -> list[Value]:
    """As `eval_jaxpr`, on constants and arguments that may be sharded otherwise than it says."""
    pinned = {id(eqn.invars[0]) for eqn in jaxpr.eqns if pins.is_pin(eqn)}

    def apply(eqn: core.JaxprEqn, args: list[Value]) -> list[Value]:
        if any(map(avals.differ_in_sharding, _types(args), avals.of_equation(eqn)[0])):
            return _on_new_types(eqn, args, any(id(v) in pinned for v in eqn.outvars))
        return private.bind(eqn.primitive, args, eqn.params)

    return private.interpreted(jaxpr, inputs, apply)


def _on_new_types(eqn: core.JaxprEqn, args: list[Value], is_pinned: bool) -> list[Value]:
    """The results of an equation, some of whose operands are now sharded otherwise."""
    primitive = eqn.primitive
    params = eqn.params
    facts = registry.facts_of(eqn.primitive)
    if facts.control in LOOPS_AND_CONDS:
        return LOOPS_AND_CONDS[facts.control](primitive, args, params)
    if facts.control in ("call", "remat") and not private.states_placement(params):
        return private.bind(primitive, args, _call_params(params, _types(args)))
    if registry.rule_of(primitive):
        if is_pinned or not _is_outgrown(eqn, _types(args)):
            return private.bind(primitive, args, params)
        return (
            args if facts.only_moves else private.bind(primitive, args, avals.unrequested(params))
        )
    types, results = avals.of_equation(eqn)
    holds_types = facts.control or any(core.jaxprs_in_params(params))
    if holds_types or not all(type(result) is core.ShapedArray for result in results):
        args = [reshards.match(x, aval, Why.TRACED) for x, aval in zip(args, types, strict=True)]
    return private.bind(primitive, args, params)


def _is_outgrown(eqn: core.JaxprEqn, types: Types) -> bool:
    """Whether an op states a sharding that JAX or a hook took from the old types of its operands,
    and would now be more sharded without that.
    """
    stated: Aval = eqn.outvars[0].aval
    if not avals.requested(eqn.params) or avals.is_tagged(stated.sharding):
        return False
    if registry.facts_of(eqn.primitive).only_moves:
        is_derived = Why.within(str(eqn.source_info.name_stack)) not in _STATED
        return is_derived and wider(stated, types[0]) is not stated
    if not op_types.mesh_of(types, eqn.params):
        return False
    (own, *_), _, _ = op_types.typed(eqn.primitive, types, avals.unrequested(eqn.params))
    return wider(stated, own) is not stated


def _call_params(params: Params, types: Types) -> Params:
    """The parameters of a call, and of its custom derivative if any, for operands of `types`."""
    name = "jaxpr" if "jaxpr" in params else "call_jaxpr"
    body = _taking(params[name], types)
    primals = types[params.get("num_consts", 0) :]
    results = [var.aval for var in private.opened(body).outvars]

    def rule(jaxpr: core.Jaxpr, consts: Value, inputs: Types, outputs: Types) -> tuple[Any, Any]:
        traced = _traced(jaxpr, consts, sharded_like(_inputs(jaxpr), inputs), outputs, Why.RESULT)
        return private.opened(traced), traced.consts

    def jvp(*zeros: bool) -> tuple[Any, ...]:
        jaxpr, consts, zero_results = params["jvp_jaxpr_fun"].call_wrapped(*zeros)
        inputs, outputs = (
            [*side, *(x.to_tangent_aval() for x, zero in zip(side, flags, strict=True) if not zero)]
            for side, flags in ((primals, zeros), (results, zero_results))
        )
        return *rule(jaxpr, consts, inputs, outputs), zero_results

    def forward(*nonzeros: bool) -> tuple[Any, Any]:
        jaxpr, consts = params["fwd_jaxpr_thunk"].call_wrapped(*nonzeros)
        residuals = [None] * (len(jaxpr.outvars) - len(results))
        return rule(jaxpr, consts, primals, [*residuals, *results])  # type: ignore[list-item]

    def backward(*args: Tree) -> Tree:
        token = primal_types.set(primal_types.get() or primals)  # the last retyping is outermost
        try:
            return params["bwd"].call_wrapped(*args)
        finally:
            primal_types.reset(token)

    rules: Params = {"jvp_jaxpr_fun": jvp, "fwd_jaxpr_thunk": forward, "bwd": backward}
    wrapped = {
        key: linear_util.wrap_init(fn, debug_info=params[key].debug_info)
        for key, fn in rules.items()
        if key in params
    }
    return {**params, name: body, **wrapped}


LOOPS_AND_CONDS: dict[Any, Callable[..., list[Any]]] = {
    "scan": scan,
    "while": while_loop,
    "cond": cond,
}
