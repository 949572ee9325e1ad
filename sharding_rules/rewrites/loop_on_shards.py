"""Has each device scan its own rows of a sharded dim.

If every carry is a fold, as a sum is, all the shards run at once. Any other carry is handed from
shard to shard, which saves memory and traffic but no time.
"""

import functools
from collections.abc import Sequence

import jax
import jax.numpy as jnp
from jax import Array, lax

from sharding_rules import avals, private, registry
from sharding_rules.analyses import folds
from sharding_rules.analyses.folds import Fold
from sharding_rules.analyses.view import View
from sharding_rules.frontend import normal_form
from sharding_rules.private import ClosedJaxpr, core
from sharding_rules.rewrites.edit import Edit
from sharding_rules.rewrites.plain_scan import Carry, PlainScan
from sharding_rules.rewrites.rewrite import Match, Obstacle, Rewrite, Site
from sharding_rules.rules import mapping

_JOINS = {
    Fold.SUM: lambda x: x.sum(0, x.dtype),
    Fold.PRODUCT: lambda x: x.prod(0, x.dtype),
    Fold.MAX: lambda x: x.max(0),
    Fold.MIN: lambda x: x.min(0),
    Fold.ANY: lambda x: x.any(0),
    Fold.ALL: lambda x: x.all(0),
}

_IDENTITIES = {Fold.SUM: 0, Fold.PRODUCT: 1}


def match(view: View, eqn: core.JaxprEqn) -> Match:
    if not view.bodies(eqn):
        return None
    length = eqn.params["length"]
    scan = PlainScan(view, eqn)
    folded = folds.of(scan.view, *private.scan_counts(eqn.params))
    handed = [index for index in scan.carried if index not in folded]
    count = scan.shard_count
    devices = avals.grid_of(view.options.mesh).devices
    if count == 1 and not view.options.is_final and not handed and length % devices == 0:
        count = devices  # `suggest` may yet shard the dim
    if count == 1:
        return None
    if length % count:
        return Obstacle(f"{count} shards do not divide its {length} trips")
    if reason := _against_mapping(scan.body):
        return Obstacle(reason)

    def build(edit: Edit) -> None:
        if handed:
            edit.drawback = "a carry depends on the trip before, so the shards would take turns"
        edit.replace(eqn, functools.partial(_on_shards, scan, eqn, count, folded))

    return Site(build)


def _against_mapping(body: ClosedJaxpr) -> str | None:
    """Why `vmap` might change a body's values, or it might not end on a stand-in for a carry."""
    if not mapping.keeps_examples_apart(body):
        return "its body has a side effect, or an op that may act otherwise under vmap"
    if mapping.wastes_work(body):
        return "its body has a cond with a costly branch, which every row would then run"
    for eqn in private.equations(body):
        facts = registry.facts_of(eqn.primitive)
        is_plain = facts.is_identity or eqn.primitive is normal_form.constant_p
        is_opened = facts.control in ("call", "remat", "scan", "cond")
        if facts.is_kernel or not (registry.rule_of(eqn.primitive) or is_plain or is_opened):
            return f"its body has a {eqn.primitive.name}"
    return None


def _on_shards(
    scan: PlainScan, eqn: core.JaxprEqn, count: int, folded: dict[int, Fold], *operands: Array
) -> list[Array]:
    rows = eqn.params["length"] // count
    reverse = eqn.params["reverse"]
    first_shard = count - 1 if reverse else 0
    init = scan.init(operands)
    xs = [x.reshape(count, rows, *x.shape[1:]) for x in scan.xs(operands)]

    @functools.partial(jax.vmap, axis_size=count)
    def scan_each(carry: Carry, xs: Sequence[Array]) -> tuple[Carry, list[Array]]:
        step = functools.partial(scan.step, operands)
        return lax.scan(step, carry, xs, rows, reverse, eqn.params["unroll"])

    def with_init_first(index: int, others: Array) -> Array:
        is_first = lax.broadcasted_iota(int, others.shape, 0) == first_shard
        return lax.select(is_first, lax.broadcast(init[index], (count,)), others)

    # Every shard may start a maximum from its first value, but a sum must count that only once.
    starts = {index: lax.broadcast(x, (count,)) for index, x in init.items()}
    for index in starts:
        if folded.get(index) in _IDENTITIES:
            neutral = jnp.full_like(starts[index], _IDENTITIES[folded[index]])
            starts[index] = with_init_first(index, neutral)

    def turn(_: Array, handed: Carry) -> Carry:
        """After n turns, the first n + 1 shards have their true first carry."""
        last, _ = scan_each(starts | handed, xs)  # type: ignore[assignment]
        shift = -1 if reverse else 1
        return {index: with_init_first(index, jnp.roll(last[index], shift, 0)) for index in handed}

    handed = {index: x for index, x in starts.items() if index not in folded}
    if handed:
        handed = lax.fori_loop(1, count, turn, handed)
    last, ys = scan_each(starts | handed, xs)
    for index, x in last.items():
        if index in folded:
            last[index] = _JOINS[folded[index]](x)
        else:
            last[index] = lax.index_in_dim(x, count - 1 - first_shard, 0, keepdims=False)
    return scan.results(operands, last, [lax.collapse(y, 0, 2) for y in ys])


REWRITE = Rewrite("loop on shards", [lax.scan_p], match)
