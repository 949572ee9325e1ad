"""JAX's private names, and what differs between its versions. No other file imports `jax._src`."""

import contextlib
import dataclasses
import functools
import importlib
import inspect
import operator
import os
import sys
from collections.abc import Callable, Iterator, Mapping, Sequence
from typing import Any, TypeAlias

import jax
from jax._src import (
    ad_util,
    api_util,
    config,
    core,
    dispatch,
    distributed,
    linear_util,
    sharding_impls,
    source_info_util,
    traceback_util,
    util,
)
from jax._src import layout as memory_layout
from jax._src.ad_checkpoint import remat_p
from jax._src.interpreters import ad, batching, mlir, pxla
from jax._src.interpreters import partial_eval as pe
from jax._src.lax.convolution import conv_general_dilated_p
from jax._src.lax.lax import _sort_lt_comparator, ragged_dot_general_p
from jax._src.lax.windowed_reductions import _select_and_scatter as select_and_scatter
from jax._src.lax.windowed_reductions import reduce_window_sum_p
from jax._src.mesh import get_concrete_mesh
from jax._src.named_sharding import DuplicateSpecError
from jax._src.numpy.lax_numpy import _repeat as repeat
from jax._src.state.discharge import transform_array
from jax._src.state.types import AccumEffect, RefEffect, WriteEffect

__all__ = [
    "ad", "ad_util", "api_util", "batching", "config", "conv_general_dilated_p", "core",
    "dispatch", "get_concrete_mesh", "linear_util", "mlir", "pe", "ragged_dot_general_p",
    "reduce_window_sum_p", "repeat", "select_and_scatter", "sharding_impls", "source_info_util",
    "traceback_util", "transform_array", "util",
]  # fmt: skip

ClosedJaxpr: TypeAlias = Any
"""A jaxpr with its constants' values: a class of its own in jax 0.10, and a `Jaxpr` later."""

Param: TypeAlias = Any
"""A parameter of a primitive or of one of JAX's functions, whose type goes by its name."""

Params: TypeAlias = Mapping[str, Param]
"""The parameters of a primitive, as a jaxpr shows them."""

Aval: TypeAlias = Any
"""The type of a value: nearly always a `ShapedArray`, but it may be a ref's or a token's."""

Value: TypeAlias = Any
"""What JAX binds an op on: an array, a tracer, a NumPy array or a Python scalar."""

Device: TypeAlias = Any
"""A `jax.Device`, or one of a topology that can only be compiled for."""

Tree: TypeAlias = Any
"""A pytree, such as a function's arguments or results. A primitive gives a value or a list."""

Fn: TypeAlias = Callable[..., Tree]
"""A function of a user's or of JAX's."""

Lowered: TypeAlias = Sequence[Any]
"""The operands or the results of an op, as MLIR values."""

REFUSALS: tuple[type[Exception], ...] = (
    core.ShardingTypeError,
    DuplicateSpecError,
    TypeError,
    ValueError,
    NotImplementedError,
    AssertionError,
)
"""What JAX's own functions raise for shardings that they do not expect."""

COLLECTIVE_ERRORS: tuple[type[Exception], ...] = tuple(
    filter(None, [getattr(core, "ForbiddenCollectiveError", None)])
)
"""What `no_collectives` raises. jax 0.10 has neither."""


JAX_FOLDER = os.path.dirname(jax.__file__) + os.sep

PLUMBING = tuple(
    f"_src{os.sep}{name}.py".replace("/", os.sep)
    for name in """
        api api_util core flattree interpreters/partial_eval linear_util numpy/ufunc_api pjit
        profiler traceback_util tree tree_util util
    """.split()
)
"""The files whose frames only pass a call on, between the user and a function of JAX's API."""
METHOD_OF_TRACER = core.Tracer.reshape.__code__  # type: ignore[attr-defined]
"""The one function by which a tracer passes on a call of any of its array methods."""


def module(name: str) -> Any:
    return importlib.import_module(f"jax._src.{name}")


# Primitives.


def jax_primitives() -> frozenset[core.Primitive]:
    """Those of JAX's modules that are loaded. Another library's may have the same name."""
    return _jax_primitives(len(sys.modules))


@functools.lru_cache(maxsize=1)
def _jax_primitives(modules_loaded: int) -> frozenset[core.Primitive]:
    modules = [m for name, m in list(sys.modules.items()) if name.startswith("jax._src.") and m]
    return frozenset(p for m in modules for p in vars(m).values() if type(p) in _primitive_types())


@functools.cache
def _primitive_types() -> frozenset[type]:
    found: list[type] = [core.Primitive]
    for kind in found:
        found += kind.__subclasses__()
    return frozenset(found)


def stock_abstract_eval(primitive: core.Primitive) -> Fn:
    """The primitive's own typing rule, whether or not ours stands in front of it."""
    if rule := vars(primitive).get("abstract_eval"):
        return rule
    return type(primitive).abstract_eval.__get__(primitive)  # type: ignore[attr-defined]


def required_parameters(primitive: core.Primitive) -> set[str]:
    """The parameters without a default that the primitive's typing rules name."""
    names: set[str] = set()
    pending: list[Any] = [stock_abstract_eval(primitive)]
    for fn in pending:
        if isinstance(fn, functools.partial):
            pending += [fn.func, *fn.args]
        elif inspect.isfunction(fn):
            listed = inspect.signature(fn).parameters.values()
            names |= {p.name for p in listed if p.default is p.empty}
            pending += map(inspect.getclosurevars(fn).nonlocals.get, ("abstract_eval", "base_ae"))
    return names


def lowered_function(primitive: core.Primitive, platforms: Sequence[str] | None) -> Fn | None:
    """The `f` of a primitive that is lowered by `mlir.lower_fun(f)` on some platforms, or all."""
    entry = mlir._lowerings.get(primitive)
    tables = mlir._platform_specific_lowerings
    others = tables if platforms is None else platforms
    if entry is None or any(primitive in tables.get(platform, ()) for platform in others):
        return None
    if getattr(entry.rule, "__code__", None) is not mlir.lower_fun(id).__code__:
        return None
    return inspect.getclosurevars(entry.rule).nonlocals["fun"]


# Types.


STACKS_PARTIAL_SUMS = hasattr(module("array"), "UnreducedArray")
"""Whether JAX rewrites an `unreduced` array as a stack of its terms before lowering (0.12.2)."""


def sorts_before(first: Sequence[Value], second: Sequence[Value], keys: int) -> Value:
    """Whether `lax.sort` puts each element of some arrays before that of others."""
    operands = (x for pair in zip(first, second, strict=True) for x in pair)
    return _sort_lt_comparator(*operands, num_keys=keys)


def dot_dtype(lhs: Value, rhs: Value, precision: Param, preferred: Param) -> Any:
    """The dtype of a dot's result."""
    vectors = [jax.ShapeDtypeStruct((1,), x.dtype) for x in (lhs, rhs)]
    numbers = ((0,), (0,)), ((), ())
    dot = functools.partial(
        jax.lax.dot_general,
        dimension_numbers=numbers,
        precision=precision,
        preferred_element_type=preferred,
    )
    return jax.eval_shape(dot, *vectors).dtype


def is_sum(spec: jax.P) -> bool:
    """Whether the reduction that `spec` leaves pending is a sum, as it always is in jax 0.10."""
    kind = getattr(spec, "unreduced_kind", None)
    return kind is None or kind.name == "sum"


def has_layout(aval: core.ShapedArray) -> bool:
    """Whether a type states its order in memory, as under jax 0.12's `explicit_layout`."""
    return isinstance(getattr(aval, "layout", None), memory_layout.Layout)


def plain_storage(aval: core.ShapedArray) -> core.ShapedArray:
    """`aval` in device memory, with no stated layout."""
    return core.ShapedArray(
        aval.shape, aval.dtype, aval.weak_type, sharding=aval.sharding, manual_axis_type=aval.mat
    )


def varying(aval: core.ShapedArray, axes: frozenset[str]) -> core.ShapedArray:
    """`aval`, said to vary along just these manual axes."""
    return aval.update(manual_axis_type=aval.mat.update(varying=axes))


def state_layout(ctx: mlir.LoweringRuleContext, value: Any, aval: core.ShapedArray) -> Any:
    """A lowered value with the layout that its type states, if it states one."""
    if not has_layout(aval):
        return value
    return mlir.lower_with_layout_in_types(ctx, value, aval)  # type: ignore[attr-defined,unused-ignore]


# The context of an op.


def forbidden_axes() -> frozenset[Any]:
    """The axes of the enclosing `no_collectives`."""
    return config.no_collectives.value if hasattr(config, "no_collectives") else frozenset()


@contextlib.contextmanager
def _swapped(settings: Sequence[tuple[Any, Any]]) -> Iterator[None]:
    before = [(setting, setting.swap_local(value)) for setting, value in settings]
    try:
        yield
    finally:
        for setting, value in before:
            setting.set_local(value)


def on_own_axes(mesh: jax.sharding.AbstractMesh) -> contextlib.AbstractContextManager[None]:
    """Unsets devices whose mesh has other axes, as before 0.12.2 a `shard_map` lowers on those."""
    is_other = get_concrete_mesh().axis_names not in ((), mesh.axis_names)
    devices = getattr(config, "device_context", None) or module("mesh").device_context
    return _swapped([(devices, module("mesh").empty_concrete_mesh)] * is_other)


@contextlib.contextmanager
def default_modes() -> Iterator[None]:
    """Sets how our own programs are traced. A user's flags say only what their code may do.

    Ranks and dtypes are promoted as usual, and types have no layouts and no partitioner of JAX's.
    """
    settings: list[tuple[Any, Any]] = []
    if hasattr(memory_layout, "layout_tracing_mode"):
        settings.append((memory_layout.layout_tracing_mode, memory_layout.LayoutMode.AUTO))
    if hasattr(config, "jax_partitioning"):
        settings.append((config.jax_partitioning, False))
    with _swapped(settings), usual_promotion():
        yield


@contextlib.contextmanager
def usual_promotion() -> Iterator[None]:
    """Promotes ranks and dtypes as JAX does by default."""
    with jax.numpy_dtype_promotion("standard"), jax.numpy_rank_promotion("allow"):
        yield


def binding_manual_axes() -> contextlib.AbstractContextManager[None]:
    """Binds the names of the present mesh's manual axes, as the `shard_map`s round it did."""
    mesh = jax.sharding.get_abstract_mesh()
    bound = core.get_axis_env().axis_sizes
    missing = [(axis, mesh.shape[axis]) for axis in mesh.manual_axes if axis not in bound]
    return core.extend_axis_env_nd(missing) if missing else contextlib.nullcontext()


def checking_vma(is_on: bool | None) -> contextlib.AbstractContextManager[None]:
    """Sets whether types say along which manual axes they vary. None leaves that as it is."""
    return contextlib.nullcontext() if is_on is None else config._check_vma(is_on)


def present_flags() -> Callable[[], contextlib.AbstractContextManager[None]]:
    """Returns a function that enters the config flags and the annotations that hold now."""
    names = set(config.trace_context_names()) - {"check_vma", "jax_partitioning"}
    flags = [flag for name, flag in config.config._value_holders.items() if name in names]
    values = [(flag, flag.value) for flag in (*flags, *_ANNOTATIONS)]
    return lambda: _swapped([(flag, value) for flag, value in values if flag.value != value])


Annotations = tuple[Any, Any]
"""The values of `set_xla_metadata` and of `compute_on`."""

_ANNOTATIONS = config.xla_metadata_context_manager, config.compute_on_context_manager


def annotations() -> Annotations:
    return _ANNOTATIONS[0].value, _ANNOTATIONS[1].value


def annotated(values: Annotations) -> contextlib.AbstractContextManager[None]:
    return _swapped(list(zip(_ANNOTATIONS, values, strict=True)))


@contextlib.contextmanager
def own_lowering_caches(ctx: mlir.LoweringRuleContext) -> Iterator[None]:
    """What is lowered meanwhile reuses no function from before, and leaves none for later."""
    caches = [ctx.module_context.lowering_cache, ctx.module_context.cached_primitive_lowerings]
    before = [dict(cache) for cache in caches]
    for cache in caches:
        cache.clear()
    try:
        yield
    finally:
        for cache, entries in zip(caches, before, strict=True):
            cache.clear()
            cache.update(entries)


def is_staging() -> bool:
    """Whether ops are being added to a jaxpr, as inside a `jit` or a loop's body, and not run."""
    trace = core.trace_ctx.trace
    while trace is not None and not isinstance(trace, pe.DynamicJaxprTrace):
        trace = getattr(trace, "parent_trace", None)
    return trace is not None


def distributed_client() -> Any:
    """The connection to a job's coordinator; None without `jax.distributed`."""
    return distributed.global_state.client


def platforms(ctx: mlir.LoweringRuleContext) -> tuple[str, ...]:
    """What an op is being lowered for, such as ("cpu",). An export may name several."""
    return tuple(ctx.platforms or ctx.module_context.platforms)


@dataclasses.dataclass(frozen=True)
class CheckedContext:
    """An equation's context that calls `check` whenever JAX enters it, as it does to lower."""

    context: core.JaxprEqnContext
    check: Callable[[], None]

    @property
    def manager(self) -> Any:
        self.check()
        return self.context.manager

    def __getattr__(self, name: str) -> Any:
        return getattr(object.__getattribute__(self, "context"), name)


def check_on_entry(tracer: Value, primitive: core.Primitive, check: Callable[[], None]) -> None:
    """Gives a `CheckedContext` to the equation of `primitive` that has just made `tracer`."""
    if isinstance(tracer, pe.DynamicJaxprTracer):
        if (eqn := tracer.parent) and eqn.primitive is primitive:
            eqn.ctx = CheckedContext(eqn.ctx, check)  # type: ignore[assignment]
    elif isinstance(tracer, pe.JaxprTracer) and isinstance(tracer.recipe, pe.JaxprEqnRecipe):
        recipe = tracer.recipe._replace(ctx=CheckedContext(tracer.recipe.ctx, check))  # type: ignore[arg-type]
        for sibling in (ref() for ref in recipe.out_tracer_refs):
            if sibling is not None:
                sibling.recipe = recipe


# Jaxprs.


def is_jaxpr(value: Any) -> bool:
    return isinstance(value, core.Jaxpr | getattr(core, "ClosedJaxpr", core.Jaxpr))


def opened(jaxpr: ClosedJaxpr) -> core.Jaxpr:
    """`jaxpr` without its constants' values, which jax 0.10 keeps in a class around it."""
    return jaxpr if isinstance(jaxpr, core.Jaxpr) else jaxpr.jaxpr


def bodies(eqn: core.JaxprEqn) -> list[ClosedJaxpr]:
    """Returns the jaxprs among an op's parameters, with their constants where they have any."""
    values = (v for each in eqn.params.values() for v in (each if type(each) is tuple else [each]))
    return list(filter(is_jaxpr, values))


def body_name(call: core.JaxprEqn) -> str:
    """Returns the name of the parameter that holds the body of a call."""
    return "jaxpr" if "jaxpr" in call.params else "call_jaxpr"


def with_bodies(params: Params, new: Mapping[int, ClosedJaxpr]) -> dict[str, Param]:
    """Returns an op's parameters with some jaxprs replaced. `new` goes by the old ones' ids."""

    def replaced(value: Param) -> Param:
        return tuple(map(replaced, value)) if type(value) is tuple else new.get(id(value), value)

    return {name: replaced(value) for name, value in params.items()}


def constants(jaxpr: ClosedJaxpr) -> dict[core.Var, Value]:
    """Returns the value of each constant of a jaxpr that is closed."""
    return dict(zip(opened(jaxpr).constvars, getattr(jaxpr, "consts", ()), strict=False))


def rebuilt(
    jaxpr: ClosedJaxpr,
    eqns: Sequence[core.JaxprEqn],
    invars: Sequence[core.Var] | None = None,
    outvars: Sequence[core.Atom] | None = None,
) -> ClosedJaxpr:
    """Returns a jaxpr with other ops, and perhaps other arguments and results."""
    body = opened(jaxpr)
    invars = body.invars if invars is None else invars
    outvars = body.outvars if outvars is None else outvars
    info = body.debug_info
    if (len(invars), len(outvars)) != (len(body.invars), len(body.outvars)):
        info = info.with_unknown_names()
    new = body.replace(invars=list(invars), outvars=list(outvars), eqns=list(eqns), debug_info=info)
    return closed_like(jaxpr, new)


def has_side_effects(eqn: core.JaxprEqn) -> bool:
    """Whether an op does more than give its results. JAX counts a named axis as an effect too."""
    return any(not isinstance(effect, core.NamedAxisEffect) for effect in eqn.effects)


def equations(jaxpr: ClosedJaxpr) -> Iterator[core.JaxprEqn]:
    """Gives the ops of a jaxpr, and of all the jaxprs within it."""
    for eqn in opened(jaxpr).eqns:
        yield eqn
        for body in bodies(eqn):
            yield from equations(body)


def retraced(fn: Fn, types: Sequence[Aval], like: ClosedJaxpr) -> ClosedJaxpr:
    """Returns the jaxpr of `fn`, which gives a list and may take refs, to stand in for `like`."""
    info = opened(like).debug_info.with_unknown_names()
    jaxpr, _, consts = pe.trace_to_jaxpr_dynamic(linear_util.wrap_init(fn, debug_info=info), types)
    assert not consts
    return closed_like(like, jaxpr)


def bind(primitive: core.Primitive, args: Sequence[Value], params: Params) -> list[Value]:
    """Binds an op with the parameters that its equation has. Returns a list of its results."""
    results = primitive.bind(*args, **primitive.get_bind_params(params))
    return results if primitive.multiple_results else [results]


@contextlib.contextmanager
def as_bound(eqn: core.JaxprEqn) -> Iterator[None]:
    """Enters an equation's source line, names and context, to bind it again."""
    names = source_info_util.current_name_stack() + eqn.source_info.name_stack
    with (
        source_info_util.user_context(eqn.source_info.traceback, name_stack=names),
        eqn.ctx.manager,
    ):
        yield


def interpreted(
    jaxpr: core.Jaxpr,
    inputs: Sequence[Value],
    apply: Callable[[core.JaxprEqn, list[Value]], Sequence[Value]],
) -> list[Value]:
    """As `eval_jaxpr` on the constants and then the arguments, but `apply` runs each equation."""
    values = dict(zip([*jaxpr.constvars, *jaxpr.invars], inputs, strict=True))

    def read(atom: core.Atom) -> Value:
        return atom.val if isinstance(atom, core.Literal) else values[atom]

    for eqn in jaxpr.eqns:
        with as_bound(eqn):
            values.update(zip(eqn.outvars, apply(eqn, list(map(read, eqn.invars))), strict=True))
    return list(map(read, jaxpr.outvars))


def written_inputs(jaxpr: core.Jaxpr) -> set[int]:
    """Returns the indices of the refs among a jaxpr's arguments that it writes to."""
    inputs = (e.input for e in jaxpr.effects if isinstance(e, WriteEffect | AccumEffect))
    return {jaxpr.invars.index(x) if x in jaxpr.invars else x for x in inputs}


def closed_like(original: ClosedJaxpr, jaxpr: core.Jaxpr) -> ClosedJaxpr:
    """The inverse of `opened`."""
    return jaxpr if isinstance(original, core.Jaxpr) else original.replace(jaxpr=jaxpr)


def pruned(jaxpr: ClosedJaxpr) -> ClosedJaxpr:
    """A closed jaxpr without the ops that its results do not need."""
    body = opened(jaxpr)
    return closed_like(jaxpr, pe.dce_jaxpr(body, [True] * len(body.outvars), instantiate=True)[0])


def hoisted(jaxpr: ClosedJaxpr) -> dict[int, tuple[Any, Any]]:
    """By its id, each large constant of a program or its bodies, with its type.

    JAX passes these to the compiled program as arguments, in this order.
    """
    return {id(value): (value, aval) for value, aval in core.jaxpr_const_args(opened(jaxpr))}


def holder(value: Any, aval: Aval) -> core.Jaxpr:
    """A jaxpr that only gives a constant. As an op's parameter, it lets the op have it hoisted."""
    var = core.Var(aval)
    info = core.DebugInfo("constant", "holder", (), ("",))
    return core.Jaxpr([var], [], [var], [], debug_info=info, consts=[value])


def discharged(jaxpr: ClosedJaxpr) -> ClosedJaxpr:
    """A traced program as it reaches lowering: with arrays for its refs, and no unused op."""
    if any(isinstance(e, RefEffect | core.InternalMutableArrayEffect) for e in jaxpr.effects):
        has_own = any(isinstance(e, RefEffect) for e in jaxpr.effects)
        jaxpr = pxla._discharge_refs(jaxpr)[0] if has_own else pxla._discharge_internal_refs(jaxpr)
    body = opened(jaxpr)
    return closed_like(jaxpr, pe.dce_jaxpr(body, [True] * len(body.outvars), instantiate=True)[0])


def expanded(jaxpr: ClosedJaxpr) -> ClosedJaxpr:
    """A jaxpr without hijax's ops. JAX leaves them in a body that it lowers by tracing it again."""
    return pe.lower_jaxpr2(jaxpr) if opened(jaxpr).is_high else jaxpr


def states_placement(params: Params) -> bool:
    """Whether a call has shardings or layouts of its own, as a nested jit may."""
    shardings = (*params.get("in_shardings", ()), *params.get("out_shardings", ()))
    layouts = (*params.get("in_layouts", ()), *params.get("out_layouts", ()))
    is_stated = any(not isinstance(s, sharding_impls.UnspecifiedValue) for s in shardings)
    return is_stated or any(layout is not None for layout in layouts)


def has_custom_derivative(eqn: core.JaxprEqn) -> bool:
    """Whether an op calls a `custom_jvp` or a `custom_vjp` function."""
    return "jvp_jaxpr_fun" in eqn.params or "fwd_jaxpr_thunk" in eqn.params


def is_barrier(eqn: core.JaxprEqn) -> bool:
    """Whether an op is a remat whose recomputation XLA must not share with the forward pass."""
    stops = eqn.params.get("prevent_cse")
    return bool(eqn.params.get("differentiated")) and (
        any(stops) if type(stops) is tuple else bool(stops)
    )


def rematted(fn: Fn, args: Sequence[Value], params: Params) -> list[Value]:
    """Binds a remat with these parameters, but with `fn`, which gives a list, as its body."""
    info = opened(params["jaxpr"]).debug_info.with_unknown_names()
    wrapped = linear_util.wrap_init(fn, debug_info=info)
    jaxpr, _, consts = pe.trace_to_jaxpr_dynamic(wrapped, list(map(core.typeof, args)))
    stops = params["prevent_cse"]
    stops = (False,) * len(consts) + stops if type(stops) is tuple else stops
    changed = {"jaxpr": pe.convert_constvars_jaxpr(jaxpr), "prevent_cse": stops}
    return remat_p.bind(*consts, *args, **{**params, **changed})


def remat_of(
    eqns: list[core.JaxprEqn],
    arguments: list[core.Var],
    results: list[core.Var],
    operands: list[core.Var],
    outvars: list[core.Var],
    at: core.JaxprEqn,
) -> core.JaxprEqn:
    """Returns the equation of a backward pass's remat, in the context of `at`.

    Its body runs `eqns`, from `arguments` to `results`.
    """
    info = core.DebugInfo("checkpoint", "recomputation", None, None)
    effects = core.join_effects(*(eqn.effects for eqn in eqns))
    body = core.Jaxpr([], arguments, results, eqns, effects, info)
    params = dict(jaxpr=body, prevent_cse=True, differentiated=True, policy=None)
    source = source_info_util.SourceInfo(at.source_info.traceback, source_info_util.NameStack())
    return at.replace([*operands], outvars, remat_p, params, effects, source)


def linear_solver(params: Params, operands: Sequence[Value]) -> tuple[Any, list[Any]]:
    """The jaxpr that `custom_linear_solve` runs, and those of its operands that that takes."""
    counts = params["const_lengths"]
    start = counts.matvec + counts.vecmat
    end = start + counts.solve
    return params["jaxprs"].solve, [*operands[start:end], *operands[end + counts.transpose_solve :]]


def call_source(eqn: core.JaxprEqn) -> source_info_util.SourceInfo:
    """The source of a call, with the name that lowering gives to the ops inside it."""
    source = eqn.source_info
    name = eqn.params.get("name")
    return source.replace(name_stack=source.name_stack.extend(f"jit({name})")) if name else source


def nested_source(
    call: source_info_util.SourceInfo, inner: source_info_util.SourceInfo
) -> source_info_util.SourceInfo:
    """The source of an op inside a call, as seen from outside it."""
    stacks = [stack for stack in (inner.traceback, call.traceback) if stack is not None]
    traceback = functools.reduce(operator.add, stacks) if stacks else None
    return source_info_util.SourceInfo(traceback, call.name_stack + inner.name_stack)


def block_ref(mapping: Param) -> Aval:
    """Returns the type of the ref by which a Pallas kernel sees a block."""
    return getattr(mapping, "transformed_block_aval", None) or mapping.block_aval


def stated_rule(
    params: Params, mesh: Any, operands: Sequence[Aval], results: Sequence[Aval]
) -> Any:
    """Returns the `SdyShardingRule` of a `custom_partitioning`, which may give it by a function."""
    if not callable(rule := params["sharding_rule"]):
        return rule
    with mlir.make_ir_context(), mlir.ir.Location.unknown():
        types = (
            [mlir.ir.RankedTensorType.get(x.shape, mlir.dtype_to_ir_type(x.dtype)) for x in side]
            for side in map(functools.partial(map, core.physical_aval), (operands, results))
        )
        rule = rule(*params["static_args"], mesh, *types)
    rule, options = rule if isinstance(rule, list | tuple) else (rule, {})
    parse = module("custom_partitioning_sharding_rule").str_to_sdy_sharding_rule
    return parse(rule, **options) if isinstance(rule, str) else rule


def scan_counts(params: Params) -> tuple[int, int]:
    """How many of a scan's operands are constants, and how many are its carry."""
    if "ft_in" not in params:
        return params["num_consts"], params["num_carry"]
    consts, carries, _ = map(len, params["ft_in"].unpack())
    return consts, carries
