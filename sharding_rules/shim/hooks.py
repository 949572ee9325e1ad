"""Every place where the package hooks into JAX. For a new JAX release, read this table."""

import contextlib
import threading
import warnings
from collections.abc import Callable
from typing import Any, NamedTuple

import jax

from sharding_rules import settings
from sharding_rules.errors import UnsupportedJaxError, UntestedJaxWarning
from sharding_rules.shim import (
    autodiff,
    batching,
    binding,
    constraints,
    control_flow,
    inference,
    lowering,
    numpy_api,
    patching,
    policy,
    primitives,
    sampling,
)

OLDEST, NEWEST = (0, 10, 2), (0, 12, 1)
"""The range of JAX versions that the package is tested with."""


class Hook(NamedTuple):
    """One patch of `jax._src`.

    Attributes:
        target: "module:attribute".
        replacement: What `how` installs.
        how: `patching.divert` or `patching.replace`.
        optional: Whether some supported versions lack the target, and the refusal in it.
    """

    target: str
    replacement: Callable[..., Any]
    how: Callable[..., patching.Undo] = patching.divert
    optional: bool = False


HOOKS = (
    # One op: its type, its review and closure under transforms, and its lowering.
    Hook("core:Primitive.abstract_eval", inference.AbstractEval, patching.replace),
    Hook("core:Primitive.bind_with_trace", binding.around, patching.replace),
    Hook("interpreters.mlir:_uncached_lowering", lowering.lower),
    Hook("interpreters.mlir:jaxpr_subcomp", lowering.lower_jaxpr),
    Hook("interpreters.mlir:lower_jaxpr_to_module", lowering.lower_module),
    Hook("shard_map:_shardy_shard_map_sharding", lowering.shard_map_sharding),
    # Derivatives.
    Hook("interpreters.ad:ValAccum.accum", autodiff.accumulate),
    Hook("interpreters.ad:RefAccum.accum", autodiff.accumulate),
    Hook("interpreters.ad:backward_pass3", autodiff.backward_pass),
    Hook("api:_jvp", autodiff.jvp),
    Hook("api:_lift_linearized", autodiff.linearized),
    Hook("api:_vjp_check_ct_avals", autodiff.check_seeds),
    Hook("api:linear_transpose", autodiff.linear_transpose),
    Hook("api:_linear_transpose", autodiff.linear_transpose, optional=True),
    Hook("custom_derivatives:_flatten_jvp", autodiff.custom_jvp),
    Hook("custom_derivatives:_flatten_fwd", autodiff.custom_vjp_forward),
    Hook("custom_derivatives:_flatten_bwd", autodiff.custom_vjp_backward),
    Hook("lax.control_flow.loops:_cumulative_jvp_rule", autodiff.cumulative_jvp),
    Hook("lax.convolution:_conv_general_dilated_transpose_lhs", autodiff.transpose_conv),
    Hook(
        "lax.windowed_reductions:_reduce_window_sum_transpose_rule", autodiff.transpose_window_sum
    ),
    Hook("lax.lax:_broadcast_in_dim_transpose_rule", autodiff.transpose_broadcast),
    # vmap.
    Hook("api:_mapped_axis_spec", batching.mapped_axes),
    Hook("api:_check_ema_unmapped_args", batching.check_unmapped),
    Hook("interpreters.batching:broadcast", batching.broadcast),
    Hook("core:_unmap_shaped_array", batching.unmapped_type),
    Hook("lax.convolution:_conv_general_dilated_batch_rule", batching.conv),
    # Control flow.
    Hook("lax.control_flow.loops:_check_carry_type", control_flow.check_types),
    Hook("lax.control_flow.loops:scan", control_flow.scan),
    Hook("lax.control_flow.loops:while_loop", control_flow.while_loop),
    Hook("lax.control_flow.loops:map", control_flow.map_),
    Hook("lax.control_flow.conditionals:_check_branch_outputs", control_flow.check_types),
    Hook("lax.control_flow.conditionals:cond", control_flow.cond),
    Hook("lax.control_flow.conditionals:_switch_internal", control_flow.switch),
    # Refusals above the primitives.
    Hook("pjit:with_sharding_constraint", constraints.constrain),
    Hook("lax.lax:broadcast_shardings", numpy_api.broadcast_shardings),
    Hook("lax.lax:broadcast_to", numpy_api.broadcast_to),
    Hook("numpy.indexing:NDIndexer.is_sharded", numpy_api.is_sharded),
    Hook("numpy.indexing:_index_to_gather", numpy_api.index_to_gather),
    Hook("ops.scatter:_scatter_impl", numpy_api.indexed_update),
    Hook("numpy.lax_numpy:roll", numpy_api.roll),
    Hook("numpy.lax_numpy:repeat", numpy_api.repeat),
    Hook("numpy.lax_numpy:bincount", numpy_api.bincount),
    Hook("numpy.reductions:_cumulative_reduction", numpy_api.cumulative),
    Hook("numpy.hijax:searchsorted", numpy_api.searchsorted),
    Hook("numpy.hijax:searchsorted_via_expand", numpy_api.searchsorted, optional=True),
    Hook("numpy.hijax:nonzero", numpy_api.nonzero),
    Hook("array:ArrayImpl._value", numpy_api.host_value),
    Hook("nn.functions:_one_hot", numpy_api.one_hot),
    Hook("random.core:canonicalize_sharding_for_samplers", sampling.sampler_sharding),
    Hook("random.core:_sample_sharding", sampling.sample_sharding, optional=True),
    Hook("random.core:_check_param_sharding", sampling.check_params, optional=True),
    Hook("random.core:_dirichlet", sampling.dirichlet),
    Hook("random.core:_multivariate_normal", sampling.multivariate_normal),
    Hook("random.prng:random_wrap", sampling.wrap_keys),
    Hook("random.core:_categorical", sampling.categorical),
    Hook("random.core:_permutation", sampling.permutation),
)

_installed: contextlib.ExitStack | None = None
_lock = threading.RLock()
_warned = False


class Switch:
    """What `enable` returns. Leaving it as a context manager restores the state before."""

    def __init__(self, was_enabled: bool) -> None:
        self._was_enabled = was_enabled

    def __enter__(self) -> None:
        pass

    def __exit__(self, *exception: object) -> None:
        if not self._was_enabled:
            disable()


def is_enabled() -> bool:
    """Whether the hooks are in JAX."""
    return _installed is not None


def enable() -> Switch:
    """Installs the hooks, for every thread. It installs all or none, and may be called twice.

    Raises:
        UnsupportedJaxError: If this JAX lacks a hook point.
    """
    global _installed
    with _lock:
        if _installed is not None:
            return Switch(was_enabled=True)
        places, default = _places(), settings.from_environment()
        _warn_if_untested()
        with contextlib.ExitStack() as stack:
            for hook, (owner, name) in places:
                try:
                    stack.callback(hook.how(owner, name, hook.replacement))
                except (AttributeError, KeyError, ValueError) as error:
                    raise _unsupported(f"has changed {hook.target}") from error
            primitives.define_roll()
            policy.hide_frames()
            settings.set_default(default)
            _installed = stack.pop_all()
        settings.invalidate_traces()
        return Switch(was_enabled=False)


def disable() -> None:
    """Removes the hooks, leaving every patched attribute as it was."""
    global _installed
    with _lock:
        if _installed is not None:
            _installed.close()
            _installed = None
            settings.invalidate_traces()


def _places() -> list[tuple[Hook, tuple[Any, str]]]:
    if jax.__version_info__ < OLDEST:
        raise _unsupported("is too old")
    places = []
    for hook in HOOKS:
        try:
            places.append((hook, patching.locate(hook.target)))
        except (ImportError, AttributeError) as error:
            if not hook.optional:
                raise _unsupported(f"lacks jax._src.{hook.target.replace(':', '.')}") from error
    return places


def _supported() -> str:
    return "jax {} to {}".format(*(".".join(map(str, version)) for version in (OLDEST, NEWEST)))


def _unsupported(problem: str) -> Exception:
    return UnsupportedJaxError(
        f"jax {jax.__version__} {problem}, so sharding_rules left it untouched. It "
        f"supports {_supported()}."
    )


def _warn_if_untested() -> None:
    global _warned
    if jax.__version_info__[:3] > NEWEST and not _warned:
        message = (
            f"sharding_rules is tested with {_supported()}, but this is jax {jax.__version__}."
        )
        warnings.warn(message, UntestedJaxWarning, stacklevel=3)
        _warned = True
