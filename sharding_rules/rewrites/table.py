"""Every rewrite, in the order in which the driver takes them."""

from sharding_rules.rewrites import (
    band_product,
    blocks_as_rows,
    checkpoints,
    constant_blocks,
    fft_by_dims,
    known_rows,
    loop_on_shards,
    nested_loops,
    own_joins,
    owners,
    padded_attention,
    ramp_indices,
    ranks,
    real_fft,
    recompute,
    shards_first,
    sunk_broadcasts,
    tiles,
    uneven_split,
    unflatten,
    waiting_sums,
)
from sharding_rules.rewrites.rewrite import Rewrite

REWRITES: list[Rewrite] = [
    unflatten.REWRITE,
    fft_by_dims.REWRITE,
    uneven_split.REWRITE,
    ramp_indices.REWRITE,
    constant_blocks.REWRITE,
    # This and the next put ops under `vmap`, for which later rewrites' ops have no rule.
    owners.REWRITE,
    # How a loop is divided decides how the ops in its body are sharded, so it comes before them.
    loop_on_shards.REWRITE,
    blocks_as_rows.REWRITE,
    ranks.REWRITE,
    known_rows.REWRITE,
    band_product.REWRITE,
    real_fft.REWRITE,
    padded_attention.REWRITE,
    own_joins.REWRITE,
    shards_first.REWRITE,
    waiting_sums.REWRITE,
]

REMEDIES = [tiles.remedies, recompute.remedies, checkpoints.remedies, sunk_broadcasts.remedies]
"""Each gives those that it has for a program's footprint, to free so many bytes at its peak."""

LAST: list[Rewrite] = [nested_loops.REWRITE]
"""These follow the remedies: they would hide which loop saves for which, and serve new loops."""
