"""JAX's primitives that have no rule, and why they need none."""

_BY_REASON = {
    "It calls a program, whose own ops are planned.": """
        call closed_call composite core_map cond custom_jvp_call custom_jvp_call_jaxpr custom_lin
        custom_linear_solve custom_vjp_call custom_vmap_call eval_jaxpr jit linear_call remat2
        program_order remat_opt run_state scan while call_hi_primitive call_hi_primitive_linearized
        broadcast_to
    """,
    "It returns its operands with their types unchanged.": """
        create_linear dce_sink layout_constraint name optimization_barrier pin relayout stage
        stop_gradient tie unpin with_memory_space_constraint zeros_like
    """,
    "Its caller states the sharding, and it has no sharded operand to relate.": """
        device_put empty empty2 iota iota_2x32_shape rng_bit_generator rng_uniform
        sharding_constraint
    """,
    "It works on no array.": """
        after_all check create_token dim_as_value dimension_size platform_index shape_assertion
        unreachable
    """,
    "It belongs to shard_map, where the program does its own communication.": """
        all_gather all_gather_done all_gather_invariant all_gather_reduced all_gather_reduced_start
        all_gather_start all_to_all all_to_all_done all_to_all_start axis_index pbroadcast
        pbroadcast_done pbroadcast_dynamic pbroadcast_start pmax pmax_scatter pmin pmin_scatter
        ppermute ppermute_done ppermute_start precv preduced psend psum psum_done psum_invariant
        psum_invariant_start psum_start pvary pxor ragged_all_to_all reduce_scatter
        reduce_scatter_done reduce_scatter_start reduced_vary_cast reduced_vary_cast_p shard_map
        unreduced_pmax unreduced_pmin unreduced_psum unreduced_psum_start unreduced_reduce_scatter
        unreduced_reduce_scatter_start vary_unreduced_cast vary_unreduced_cast_p
    """,
    "It works on mutable references, which go to stock JAX untouched.": """
        accum_grad_in_ref addupdate box_get box_set empty_ref free_ref freeze get log_extend
        log_read new_box new_log new_ref swap
    """,
    "It runs code that only its author can describe; `shardable` takes that description.": """
        call_exported custom_partitioning debug_callback debug_print ffi_call inspect_sharding
        io_callback pure_callback
    """,
    "It is a GPU library call with partitioning of its own.": """
        cudnn_fusion dot_product_attention_bwd dot_product_attention_bwd_wrapper
        dot_product_attention_fp8_bwd dot_product_attention_fp8_bwd_wrapper
        dot_product_attention_fp8_fwd dot_product_attention_fp8_fwd_wrapper
        dot_product_attention_fwd dot_product_attention_fwd_wrapper scaled_dot scaled_matmul
        scaled_matmul_wrapper
    """,
}

EXEMPT: dict[str, str] = {
    name: reason for reason, names in _BY_REASON.items() for name in names.split()
}
