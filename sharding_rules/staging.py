"""The one place where the package traces a function.

An op is written inside things: a `shard_map`, a scope of x64, XLA metadata, config flags. JAX has
left all of them by the time that the op is scheduled or lowered, so whatever is then traced in the
op's place must enter them again.
"""

import contextlib
from collections.abc import Callable, Iterable, Iterator

import jax

from sharding_rules import private, settings
from sharding_rules.private import Aval, ClosedJaxpr, Fn, Lowered, Param, Tree, core, mlir

_NEEDS_X64 = ("float64", "complex128", "int64", "uint64")


def trace(fn: Fn, *args: Tree, instead_of: core.JaxprEqn | None = None) -> tuple[ClosedJaxpr, Tree]:
    """Returns the jaxpr of `fn(*args)`, and a tree of its results' shapes.

    Args:
        fn: The function. It is traced anew, whatever JAX has cached of it.
        *args: Trees of arrays or types.
        instead_of: The equation that the jaxpr will replace, in whose context it is traced. Leave
            it out while the user's own code is being traced, when that context is still in force.
    """
    with contextlib.ExitStack() as stack:
        if instead_of:
            stack.enter_context(context_of(instead_of))
            # The user's modes say what their own code may do, and this is ours.
            stack.enter_context(private.default_modes())
            stack.enter_context(settings.mode("resolve"))
        return jax.make_jaxpr(lambda *given: fn(*given), return_shape=True)(*args)


def jaxpr_of(fn: Fn, *args: Tree, instead_of: core.JaxprEqn | None = None) -> ClosedJaxpr:
    """As `trace`, for the jaxpr alone."""
    return trace(fn, *args, instead_of=instead_of)[0]


def lowering_rule(fn: Fn, multiple_results: bool = True) -> Callable[..., Lowered]:
    """As `mlir.lower_fun`, but it keeps the 64-bit types of an op from a scope of x64."""

    def rule(ctx: mlir.LoweringRuleContext, *args: object, **params: Param) -> Lowered:
        bodies = filter(private.is_jaxpr, params.values())
        with x64_for([*ctx.avals_in, *ctx.avals_out, *_types_within(bodies)]):
            return mlir.lower_fun(fn, multiple_results)(ctx, *args, **params)

    return rule


def x64_for(types: Iterable[Aval]) -> contextlib.AbstractContextManager[object]:
    """Enables x64 if any of `types` needs it. An equation does not record whether it was on."""
    dtypes = {getattr(aval, "dtype", None) for aval in types}
    is_needed = any(getattr(dtype, "name", None) in _NEEDS_X64 for dtype in dtypes)
    return jax.enable_x64(True) if is_needed else contextlib.nullcontext()


def types_in(jaxpr: ClosedJaxpr) -> Iterator[Aval]:
    """Gives the types of all the values in a jaxpr, and in the jaxprs within it."""
    yield from (var.aval for var in private.opened(jaxpr).invars)
    for eqn in private.equations(jaxpr):
        yield from (atom.aval for atom in (*eqn.invars, *eqn.outvars))


def types_of(eqn: core.JaxprEqn) -> list[Aval]:
    """Returns the types of an op's operands and results, and of all the values in its bodies."""
    own = [atom.aval for atom in (*eqn.invars, *eqn.outvars)]
    return own + _types_within(private.bodies(eqn))


def _types_within(bodies: Iterable[ClosedJaxpr]) -> list[Aval]:
    return [aval for body in bodies for aval in types_in(body)]


@contextlib.contextmanager
def context_of(eqn: core.JaxprEqn) -> Iterator[None]:
    """Enters what an equation was written in.

    The equation does not record a `shard_map`'s `check_vma`, so whoever opens that must set it.
    """
    with eqn.ctx.manager, private.binding_manual_axes(), x64_for(types_of(eqn)):
        yield
