"""cuDNN's fused attention."""

from collections.abc import Iterator, Sequence
from functools import partial

from jax.core import ShapedArray

from sharding_rules import avals
from sharding_rules.ir import spans
from sharding_rules.ir.rule import Dim, Factor, Kernel, Kind, Rule, whole, whole_dims
from sharding_rules.kernels import attention as kernels
from sharding_rules.kernels.attention import Attention
from sharding_rules.private import Param, Params
from sharding_rules.registry import Results, built_in, register

BACKWARD = 2.5
"""The backward call's arithmetic over the forward one's: five products, of which one is redone."""
LEAST_KEYS = 2
"""The fewest keys in a call that we make. cuDNN has no kernel for one query and one key."""


def _flops(passes: float, *operands: ShapedArray, results: Results, **params: Param) -> float:
    """Two products, over the pairs of a query and a key that the mask lets through."""
    query, key, value = operands[:3]
    dim = _length_dim(params)
    queries = query.shape[dim]
    keys = key.shape[dim]
    window = params.get("sliding_window_length")
    if "mask_type" in params and operands[8].ndim == 4:  # the keys are in pages
        keys *= operands[8].shape[2]
    pairs = queries * keys
    if _is_causal(params):
        reach = min(window or keys, keys, queries)
        pairs = queries * reach - reach * (reach - 1) // 2
    rows = query.shape[0] * query.shape[3 - dim]
    return passes * 2 * rows * pairs * (query.shape[3] + value.shape[3])


def _length_dim(params: Params) -> int:
    return 1 + params["layout"]  # BTNH is 0, and BNTH 1


def _is_causal(params: Params) -> bool:
    return (
        params["use_causal_mask"]
        if "use_causal_mask" in params
        else "CAUSAL" in params["mask_type"].name
    )


def described(params: Params) -> Attention:
    """Returns what the kernels need to know of a call that is not in fp8."""
    return Attention(
        dim=_length_dim(params),
        is_backward="is_training" not in params,
        is_causal=_is_causal(params),
        is_padded="PADDING" in params["mask_type"].name,
        has_bias=params["variadic_args"][0],
        window=params["sliding_window_length"],
    )


def may_divide_length(op: Attention, operands: Sequence[ShapedArray], params: Params) -> bool:
    """Returns whether some kernel takes a call's queries in shards, if their sizes suit it."""
    is_square = operands[0].shape[op.dim] == operands[1].shape[op.dim]
    # cuDNN does not say how it aligns any other mask.
    is_aligned = is_square if op.is_causal else not op.window
    return is_aligned and not _mixes_rows(operands, params)


def divisible_length(op: Attention, length: int, count: int) -> int:
    """Returns the least length, from `length` up, that the kernels take in `count` shards."""
    if op.is_causal:  # each shard is two chunks
        count *= 2
    rows = max(-(-length // count), LEAST_KEYS)
    if op.has_bias and not op.is_causal:  # cuDNN takes a bias only for even lengths
        rows += rows % 2
    return rows * count


def _goes_by_place(params: Params) -> bool:
    """Dropout, ALiBi and a `score_mod` go by an element's place in the whole array."""
    has_mod = params.get("score_mod") or params.get("score_mod_jaxpr")
    return bool(params["dropout_rate"] or params["mask_type"].name == "ALIBI" or has_mod)


def _is_packed(operands: Sequence[ShapedArray]) -> bool:
    return operands[6].ndim == 2


def _mixes_rows(operands: Sequence[ShapedArray], params: Params) -> bool:
    """A packed call's logsumexp goes by the whole batch's segments. Any page may be any row's."""
    is_paged = operands[8].ndim == 4
    return _goes_by_place(params) or _is_packed(operands) or is_paged


class _Dims:
    """The factors of an attention's arrays. Query heads are key heads, and then a group of each."""

    def __init__(
        self, query: ShapedArray, key: ShapedArray, dim: int, kinds: Sequence[Kind]
    ) -> None:
        heads = query.shape[3 - dim]
        shared = key.shape[3 - dim]
        self._dim = dim
        self.batch = Factor(kinds[0])
        self.key_heads = Factor(kinds[1], shared)
        group = Factor(kinds[1], heads // shared)
        self.heads: Dim = (self.key_heads, group) if heads > shared else self.key_heads

    def queries(self, length: Factor) -> list[Dim]:
        return self._ordered(length, self.heads)

    def keys(self, length: Factor) -> list[Dim]:
        return self._ordered(length, self.key_heads)

    def _ordered(self, length: Dim, heads: Dim) -> list[Dim]:
        return [self.batch, *((length, heads) if self._dim == 1 else (heads, length)), whole()]


def attention(*operands: ShapedArray, results: Results, **params: Param) -> Iterator[Rule]:
    """Batch and heads are parallel. The length takes a ring, gathered keys, or a window's halo."""
    query, key, _, bias = operands[:4]
    op = described(params)
    dim = op.dim
    is_backward = op.is_backward
    is_packed = _is_packed(operands)
    is_mixed = _mixes_rows(operands, params)
    splits_heads = not _goes_by_place(params) and not (is_packed and params.get("inner"))
    kinds = [Kind.PARALLEL if splits else Kind.WHOLE for splits in (not is_mixed, splits_heads)]
    dims = _Dims(query, key, dim, kinds)

    def rule(length: Factor, shares_keys: bool, local: Param) -> Rule:
        queries = dims.queries(length)
        keys = dims.keys(length if shares_keys else whole())
        totals = [whole() if is_packed else dims.batch, dims.heads, length]
        taken: list[Sequence[Dim]] = [whole_dims(x.ndim) for x in operands]
        taken[:3] = queries, keys, keys
        if op.has_bias:
            batch = dims.batch if bias.shape[0] == query.shape[0] else whole()
            heads = dims.heads if bias.shape[1] == query.shape[3 - dim] else whole()
            taken[3] = [batch, heads, length, whole()]
        if op.is_padded and not is_mixed:
            taken[4:6] = [dims.batch], [dims.batch]
        if is_backward:
            taken[10:13] = totals, queries, queries
        gives = taken[: len(results)] if is_backward else [queries, totals][: len(results)]
        like = {i: i for i in range(len(results))} if is_backward else {0: 0}
        return Rule(
            taken, gives, local and partial(local, op, length), leader=0, native=True,
            partial=list(range(1, len(results))) * is_backward,
            like={i: j for i, j in like.items() if results[i].shape == operands[j].shape},
        )  # fmt: skip

    if may_divide_length(op, operands, params):
        yield from (rule(*way) for way in _ways(op, operands, results))
    else:
        yield rule(whole(), False, None)


def _ways(
    op: Attention, operands: Sequence[ShapedArray], results: Results
) -> Iterator[tuple[Factor, bool, Param]]:
    """For each way to divide the queries: its factor, whether keys have it too, and its program."""
    key = operands[1]
    queries = operands[0].shape[op.dim]
    keys = key.shape[op.dim]
    heads = key.shape[3 - op.dim]

    def factor(name: str, moved: Param) -> Factor:
        def rows(count: int) -> list[float] | None:
            """`moved` gives the rows of the arrays by query and by key, and of their gradients."""
            if (found := moved(count)) is None:
                return None
            by_query, by_key, of_query, of_key = found
            taken = [by_query, by_key, by_key] + [0] * (len(operands) - 3)
            if not op.is_backward:
                return taken + [of_query] * len(results)
            taken[10:13] = [by_query] * 3
            return [*taken, of_query, of_key, of_key]

        return Factor(Kind.KERNEL, kernel=Kernel(name, rows, overlaps=name == "ring"))

    def half(count: int) -> int | None:
        """What a causal chunk swaps, for balance; None if it cannot be halved."""
        rows = queries // count
        if not op.is_causal:
            return 0
        return None if rows % 2 or rows // 2 < LEAST_KEYS else rows // 2

    def ring(count: int) -> Param:
        passed = keys - keys // count
        swapped = half(count)
        if swapped is None or keys // count < LEAST_KEYS:
            return None
        return swapped, passed + swapped, swapped, 2 * passed + swapped

    def halo(count: int) -> Param:
        span = op.halo(keys, count)
        if span.length < LEAST_KEYS:
            return None
        rows = spans.rows(span)
        return 0, rows, 0, 2 * rows  # gradients are summed in f32

    def gathered(count: int) -> Param:
        # Where the shards outnumber the heads, the length is sharded since the keys do not fit.
        is_too_many = count > heads and keys >= queries and avals.shard_count(key, op.dim) > 1
        if op.has_bias:  # which is larger than the keys anyway
            return None if queries // count % 2 else (0, 0, 0, 0)
        return None if is_too_many or (swapped := half(count)) is None else (swapped, 0, swapped, 0)

    ways = [(factor("gathered keys", gathered), False, kernels.on_all_keys)]
    if op.window and not op.has_bias:
        ways = [(factor("halo", halo), True, kernels.with_halo)]
    elif not op.has_bias:
        is_first = avals.shard_count(key, op.dim) > 1 or avals.shard_count(operands[0], op.dim) == 1
        ways.insert(not is_first, (factor("ring", ring), True, kernels.ring))
    yield from ways


def fp8_attention(*operands: ShapedArray, results: Results, **params: Param) -> Rule:
    """Batch and heads are parallel, and the largest magnitudes are taken over all of them."""
    dims = _Dims(operands[0], operands[1], _length_dim(params), [Kind.PARALLEL] * 2)
    if dims.heads is not dims.key_heads:  # a key's gradient cannot be summed in fp8
        dims.heads = (dims.key_heads, whole(dims.heads[1].size))  # type: ignore[index]
    queries = dims.queries(whole())
    keys = dims.keys(whole())
    totals: list[Dim] = [dims.batch, dims.heads, whole()]
    gives: list[Sequence[Dim]] = [queries, whole_dims(4), whole_dims(4), totals]
    if "is_training" in params:
        taken = [queries, keys, keys]
        maxima = [1, 2]
    else:
        taken = [queries, keys, keys, queries, queries, totals]
        maxima = [3, 4, 5, 6]
        gives = [queries, keys, keys, *(whole_dims(4) for _ in maxima)]
    scales = [whole_dims(x.ndim) for x in operands[len(taken) :]]
    like = {i: i for i in range(maxima[0])}
    return Rule([*taken, *scales], gives[: len(results)], None, "max", 0, partial=maxima, like=like)


for _stage, _passes in (("fwd", 1), ("bwd", BACKWARD)):
    _facts = {"is_kernel": True, "flops": partial(_flops, _passes)}
    _name = f"dot_product_attention_{_stage}"
    _fp8 = f"dot_product_attention_fp8_{_stage}"
    # An eager call binds the inner primitive, whose packed offsets count elements.
    register(built_in(_name, **_facts), partial(attention, inner=True))
    register(built_in(f"{_name}_wrapper", **_facts), attention)
    register(built_in(f"{_fp8} {_fp8}_wrapper", **_facts), fp8_attention)
