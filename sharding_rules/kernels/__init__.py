"""Per-device programs for whatever crosses a shard's edge.

They run inside a `shard_map` when an op is lowered, after every `grad` and `vmap`, so they
need no derivative and no batching rule.
"""
