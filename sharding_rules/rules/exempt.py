"""JAX's primitives that have no rule, and why they need none."""

from sharding_rules.ir import resharding
from sharding_rules.registry import NoRule, built_in, register

_CALL = NoRule("It calls a program, whose own ops are planned.")
register(
    built_in("closed_call custom_jvp_call custom_vjp_call eval_jaxpr jit", control="call"), _CALL
)
register(
    built_in("shardable", control="call", is_described=True),
    NoRule("It calls a `shardable` function, and holds that function's rule."),
)
register(built_in("remat2", control="remat"), _CALL)
register(built_in("scan", control="scan"), _CALL)
register(built_in("while", control="while"), _CALL)
register(built_in("cond", control="cond"), _CALL)
register(built_in("custom_linear_solve", control="solve"), _CALL)
_OTHER_CALLS = """
    broadcast_to call composite core_map
    custom_jvp_call_jaxpr custom_lin linear_call program_order remat_opt run_state
    xla_metadata_call
"""
register(built_in(_OTHER_CALLS, control="opaque"), _CALL)
_OWN_BATCHING = "call_hi_primitive call_hi_primitive_linearized custom_vmap_call"
register(built_in(_OWN_BATCHING, control="opaque", sees_batch=True), _CALL)

_UNCHANGED = NoRule("It returns its operands with their types unchanged.")
register(built_in("alias name stage stop_gradient", is_identity=True), _UNCHANGED)
register(built_in("uneven_pin", is_identity=True, pins=True), _UNCHANGED)
_MARKERS = """
    create_linear dce_sink layout_constraint pin relayout tie unpin with_memory_space_constraint
    zeros_like
"""
register(built_in(_MARKERS), _UNCHANGED)
register(
    built_in("optimization_barrier xla_metadata_value", passes_each=True),
    NoRule("It returns each operand by itself, sharded however the schedule has it."),
)

_STATED = NoRule("Its caller states the sharding, and it has no sharded operand to relate.")
register(built_in("device_put", places=True), _STATED)
register(built_in("empty empty2 iota_2x32_shape sharding_constraint"), _STATED)
register(built_in("rng_bit_generator rng_uniform", sees_batch=True), _STATED)

register(built_in("inlined_constant"), NoRule("It is a constant of a call that was inlined."))

_TOKENS = """
    after_all check create_token dim_as_value dimension_size platform_index shape_assertion
    unreachable
"""
register(built_in(_TOKENS), NoRule("It works on no array."))

_MANUAL = NoRule("It belongs to shard_map, where the program does its own communication.")
register(built_in("pmax pmin psum psum_invariant", collective=resharding.ALL_REDUCE), _MANUAL)
register(built_in("all_gather all_gather_invariant", collective=resharding.ALL_GATHER), _MANUAL)
register(built_in("all_to_all", collective=resharding.ALL_TO_ALL), _MANUAL)
register(built_in("ppermute", collective=resharding.PERMUTE), _MANUAL)
register(built_in("reduce_scatter", collective=resharding.REDUCE_SCATTER), _MANUAL)
register(built_in("shard_map", control="closed"), _MANUAL)
_OTHER_MANUAL = """
    all_gather_done all_gather_reduced all_gather_reduced_start all_gather_start all_to_all_done
    all_to_all_start axis_index pbroadcast pbroadcast_done pbroadcast_dynamic pbroadcast_start
    pmax_scatter pmin_scatter ppermute_done ppermute_start precv preduced psend psum_done
    psum_invariant_start psum_start pxor ragged_all_to_all reduce_scatter_done
    reduce_scatter_start reduced_vary_cast reduced_vary_cast_p unreduced_pmax
    unreduced_pmin unreduced_psum unreduced_psum_start unreduced_reduce_scatter
    unreduced_reduce_scatter_start vary_unreduced_cast vary_unreduced_cast_p
"""
register(built_in(_OTHER_MANUAL), _MANUAL)

_REFS = """
    accum_grad_in_ref addupdate box_get box_set empty_ref free_ref freeze get log_extend log_read
    new_box new_log new_ref swap
"""
register(built_in(_REFS), NoRule("It works on a ref, and is lowered as ops on the ref's array."))

register(
    built_in("dynamic_update_slice_async_done dynamic_update_slice_async_start"),
    NoRule("It is half of a TPU's asynchronous write, whose future no strategy can hold."),
)

_FOREIGN = NoRule(
    "It runs code that only its author can describe; `shardable` takes that description."
)
register(built_in("call_exported cudnn_fusion ffi_call mpmd_map", is_foreign=True), _FOREIGN)
register(built_in("io_callback pure_callback", is_foreign=True, calls_host=True), _FOREIGN)

_SHOWN = NoRule("It shows its operands to the host, as they are typed.")
register(built_in("debug_callback debug_print", calls_host=True), _SHOWN)
register(built_in("inspect_sharding"), _SHOWN)
