"""Every place where the package hooks into JAX. For a new JAX release, start here."""

from collections.abc import Callable
from typing import NamedTuple

from sharding_rules.private import Fn
from sharding_rules.shim import patching
from sharding_rules.shim.hooks import (
    attention,
    autodiff,
    batching,
    binding,
    by_shards,
    constraints,
    control_flow,
    core_kernels,
    kernels,
    lowering,
    numpy_api,
    refs,
    resize,
    sampling,
    shard_map,
    structs,
)
from sharding_rules.shim.hooks.rows import Matching, Whole, Within
from sharding_rules.tracing.reshards import Why

Version = tuple[int, ...]

OLDEST = (0, 10, 2)
NEWEST = (0, 12, 2)
"""The range of JAX versions that the package is tested with."""


class Hook(NamedTuple):
    """One patch of JAX.

    Attributes:
        target: "module:attribute", under `jax._src`.
        parameters: The target's parameters. With "..." at the end, the hook relies on these alone
            and passes on any others.
        replacement: What `how` installs.
        since: The first version that needs the hook.
        before: The first version that no longer does.
        how: `patching.divert` or `patching.replace`.
    """

    target: str
    parameters: str
    replacement: Fn
    since: Version = (0,)
    before: Version | None = None
    how: Callable[..., patching.Undo] = patching.divert

    def is_needed_by(self, version: Version) -> bool:
        return self.since <= version and (self.before is None or version < self.before)

    def accepts(self, parameters: list[str]) -> bool:
        """Whether a target with these parameters is the one that the hook was written for."""
        expected = self.parameters.split()
        if expected[-1] != "...":
            return parameters == expected
        return parameters[: len(expected) - 1] == expected[:-1]


_CONV = "window_strides padding lhs_dilation rhs_dilation dimension_numbers feature_group_count"
_WINDOW = "window_dimensions window_strides padding base_dilation window_dilation"
_FORWARD = "symbolic_zeros debug_primal debug_fwd in_tree maybe_out_type *args"
_SEARCH = by_shards.SearchSorted(
    "sorted_arr", "dimension", Whole(sorted_arr=lambda call: [call["dimension"]], always=True)
)

# fmt: off
HOOKS = (
    # One op: its type, its review, its closure under transforms, and its lowering.
    Hook("core:Primitive.abstract_eval", "self *args **params",
         binding.AbstractEval, how=patching.replace),
    Hook("hijax:HiPrimitive.abstract_eval", "self *arg_avals **params",  # pallas_call's class
         binding.AbstractEval, before=(0, 11, 2), how=patching.replace),
    Hook("core:Primitive.bind_with_trace", "self trace args avals params",
         binding.around, how=patching.replace),
    Hook("interpreters.mlir:_uncached_lowering",
         "primitive eqn_ctx effects platform_rules default_rule ctx *args **params",
         lowering.lower_op),
    Hook("interpreters.mlir:lower_jaxpr_to_module", "module_name jaxpr * num_const_args ...",
         lowering.lower_module),
    Hook("interpreters.pxla:_partition_with_shard_map", "cache prim mesh eqn invals",
         lowering.partition, since=(0, 12, 2)),

    # Derivatives.
    Hook("interpreters.ad:ValAccum.accum", "self x", autodiff.accumulate),
    Hook("interpreters.ad:RefAccum.accum", "self x", autodiff.accumulate),
    Hook("interpreters.ad:backward_pass3", "jaxpr ...", Within(autodiff.never_strict)),
    Hook("interpreters.ad:_primal_tangent_shapes_match", "primal tangent", autodiff.check_tangent),
    Hook("api:_jvp", "fun primals tangents ...", Matching("tangents", "primals", Why.TANGENT)),
    Hook("api:_lift_linearized", "jaxpr in_avals ...", autodiff.linearized),
    Hook("api:_vjp_check_ct_avals", "cts primal_avals", autodiff.check_seeds),
    Hook("api:linear_transpose", "fun *primals ...", autodiff.linear_transpose),
    Hook("api:_linear_transpose", "fun *primals ...", autodiff.linear_transpose, since=(0, 12, 1)),
    Hook("custom_derivatives:_flatten_jvp",
         "f store primal_name jvp_name in_tree maybe_out_type *args", autodiff.custom_jvp),
    Hook("custom_derivatives:_flatten_fwd",
         f"f store nondiff_argnums {_FORWARD}",
         autodiff.custom_vjp_forward, before=(0, 12)),
    Hook("custom_derivatives:_flatten_fwd",
         f"f store {_FORWARD}",
         autodiff.custom_vjp_forward, since=(0, 12)),
    Hook("custom_derivatives:_flatten_bwd", "f in_tree in_avals ...", autodiff.custom_vjp_backward),
    Hook("lax.convolution:_conv_general_dilated_transpose_lhs",
         f"g lhs rhs * {_CONV} batch_group_count ...", autodiff.transpose_conv),
    Hook("lax.windowed_reductions:_reduce_window_sum_transpose_rule",
         f"cotangent operand * {_WINDOW}", autodiff.transpose_window_sum),
    Hook("lax.lax:_broadcast_in_dim_transpose_rule", "ct operand shape broadcast_dimensions ...",
         autodiff.transpose_broadcast),

    # vmap.
    Hook("api:_mapped_axis_spec", "args_flat in_axes_flat", batching.mapped_axes),
    Hook("api:_check_ema_unmapped_args", "ema args_flat in_axes_flat", batching.check_unmapped),
    Hook("interpreters.batching:broadcast", "x sz axis mesh_axis", batching.broadcast),
    Hook("core:_unmap_shaped_array", "size axis explicit_mesh_axis aval", batching.unmapped_type),
    Hook("dispatch:_device_put_batcher", "batched_args batch_dims **params", batching.device_put),
    Hook("lax.convolution:_conv_general_dilated_batch_rule",
         f"axis_data batched_args batch_dims * {_CONV} batch_group_count ...", batching.conv),

    # Control flow.
    Hook("lax.control_flow.loops:_check_carry_type", "name body_fun in_carry out_carry",
         control_flow.check_types),
    Hook("lax.control_flow.loops:scan", "f init xs ...", control_flow.scan),
    Hook("lax.control_flow.loops:map", "f xs * batch_size", control_flow.map_),
    Hook("lax.control_flow.loops:associative_scan", "fn elems reverse axis",
         by_shards.AssociativeScan("elems", "axis")),
    Hook("lax.control_flow.conditionals:_check_branch_outputs",
         "api_name name1 name2 f1 f2 out_avals1 out_avals2", control_flow.check_types),

    # shard_map, constraints and ShapeDtypeStruct.
    Hook("shard_map:_shmap_checks", "mesh axis_names ...", shard_map.note_manual_axes),
    Hook("shard_map:_check_specs_vs_args", "f mesh in_tree in_specs dyn_argnums in_specs_flat xs",
         shard_map.move_arguments),
    Hook("shard_map:_shard_shaped_array", "mesh manual_axes check_vma spec aval",
         shard_map.block_type),
    Hook("shard_map:_unshard_shaped_array", "mesh check_vma spec aval", shard_map.result_type),
    Hook("shard_map:_shard_map_transpose", "out_cts ...", shard_map.transpose, before=(0, 12)),
    Hook("shard_map:_shard_map_transpose_fancy", "out_cts ...", shard_map.transpose,
         since=(0, 12)),
    Hook("shard_map:_shardy_shard_map_sharding", "ctx mesh manual_axes spec aval_in",
         shard_map.lowered_sharding, before=(0, 12)),
    Hook("pjit:with_sharding_constraint", "x shardings", constraints.constrain),
    Hook("named_sharding:_check_mesh_resource_axis", "mesh pspec", constraints.allow_unconstrained),
    Hook("core:ShapeDtypeStruct.__eq__", "self other", structs.equal),

    # Pallas, and cuDNN where there is none.
    Hook("pallas.core:get_grid_mapping", "grid_spec in_avals in_tree in_origins out_avals ...",
         kernels.grid_mapping),
    Hook("pallas.pallas_call:_trace_kernel_to_jaxpr", "fun debug_info grid_mapping ...",
         kernels.trace_kernel),
    Hook("pallas.pallas_call:_pallas_call_batching_rule", "axis_data args dims ...", kernels.batch),
    Hook("pallas.mpmd:_mpmd_map", "meshes_and_fns out_types * ...", core_kernels.mpmd_map),
    Hook("custom_batching:custom_vmap.__call__", "self *args **kwargs", core_kernels.custom_vmap),
    Hook("cudnn.fused_attention_stablehlo:check_cudnn_version", "...", kernels.cudnn_version),
    Hook("cudnn.fused_attention_stablehlo:check_compute_capability", "...", kernels.capability),

    # Refs.
    Hook("state.indexing:NDIndexer.transform_type", "self x", refs.view_type),
    Hook("state.types:ReshapeTransform.transform_type", "self x", refs.view_type),
    Hook("state.types:TransposeTransform.transform_type", "self x", refs.view_type),
    Hook("state.types:BitcastTransform.transform_type", "self x", refs.view_type),
    Hook("state.primitives:_addupdate_abstract_eval", "ref_aval val_aval *args tree",
         refs.add_any_sharding),
    Hook("state.discharge:_swap_discharge", "x val idx tree", refs.write),
    Hook("state.discharge:_addupdate_discharge", "x val idx tree", refs.write),

    # Refusals in jax.numpy and jax.nn.
    Hook("lax.lax:broadcast_shardings", "*avals", numpy_api.broadcast_shardings),
    Hook("lax.lax:broadcast_to", "arr shape sharding", numpy_api.broadcast_to),
    Hook("numpy.indexing:NDIndexer.is_sharded", "arr", numpy_api.is_sharded),
    Hook("numpy.indexing:_index_to_gather", "indexer * x_sharding ...", numpy_api.index_to_gather),
    Hook("ops.scatter:_scatter_impl", "x y ...", Within(numpy_api.guessing)),
    Hook("ops.scatter:_scatter_update",
         "x idx y scatter_op indices_are_sorted unique_indices mode normalize_indices out_sharding",
         numpy_api.indexed_update, before=(0, 12, 1)),
    Hook("numpy.indexing:rewriting_take", "arr idx * ...", numpy_api.indexed_read,
         before=(0, 12, 1)),
    Hook("numpy.lax_numpy:roll", "a shift axis", numpy_api.roll),
    Hook("numpy.lax_numpy:repeat", "a repeats axis * total_repeat_length out_sharding",
         numpy_api.repeat, before=(0, 12, 1)),
    Hook("numpy.lax_numpy:bincount", "x weights ...", Matching("weights", "x", Why.BROADCAST)),
    Hook("numpy.reductions:_cumulative_reduction", "name reduction a axis ...",
         numpy_api.cumulative),
    # Each query may look anywhere in the table.
    Hook("numpy.hijax:searchsorted", "sorted_arr query * side dimension ...", _SEARCH),
    Hook("numpy.hijax:searchsorted_via_expand", "sorted_arr query * side dimension ...", _SEARCH,
         before=(0, 12)),
    # Where an element lands depends on all those before it.
    Hook("numpy.hijax:nonzero", "a * size ...",
         Whole(a=lambda call: call["axes"] or range(call["a"].ndim))),
    Hook("array:ArrayImpl._value", "self", numpy_api.host_value),
    Hook("nn.functions:dot_product_attention", "query key ...", attention.typed_as_query),
    Hook("nn.functions:_dot_product_attention_xla",
         "query key value bias mask is_causal scale q_seqlen kv_seqlen local_window_size "
         "return_residual", attention.windowed),
    Hook("nn.functions:_one_hot", "x num_classes * dtype axis out_sharding", numpy_api.one_hot,
         since=(0, 11)),

    # The band of a linear resize.
    Hook("image.scale:_scale_and_translate", "x output_shape ...", resize.resize),
    Hook("image.scale:compute_weight_mat",
         "input_size output_size scale translation kernel antialias edge_padding radius",
         resize.weights),

    # Refusals in jax.random.
    Hook("random.core:canonicalize_sharding_for_samplers", "out_sharding name shape",
         sampling.sampler_sharding),
    Hook("random.core:_sample_sharding", "name shape out_sharding *params",
         sampling.sample_sharding, since=(0, 12, 1)),
    Hook("random.core:_check_param_sharding", "name shape out_sharding *params",
         sampling.check_params, since=(0, 12, 1)),
    Hook("random.core:_dirichlet", "key alpha ...", Whole(alpha=lambda call: [-1])),
    Hook("random.core:_multivariate_normal", "key mean cov ...",
         Whole(mean=lambda call: [-1], cov=lambda call: [-2, -1])),
    # The words of one key are on one device.
    Hook("random.prng:random_wrap", "base_arr * impl",
         Whole(base_arr=lambda call: range(-len(call["impl"].key_shape), 0), always=True)),
    Hook("random.core:_categorical", "key logits_arr shape batch_shape axis ...",
         Whole(logits_arr=lambda call: [call["axis"]], then="drop")),
    Hook("random.core:_permutation", "key x axis ...",
         Whole(x=lambda call: [call["axis"]], then="restore")),
)
# fmt: on
