"""Ops that need a dim whole, as other ops that work on the shards of that dim.

Each function takes the operands' types and the op's parameters, and gives a `Spread` or None. Those
other ops do more work unless the dim is sharded, so a program is solved with them and without.
They come after every derivative, which therefore never sees the values that they drop.
"""

from collections.abc import Callable, Sequence
from typing import NamedTuple

import jax
import jax.numpy as jnp
from jax import Array, lax
from jax.core import ShapedArray

from sharding_rules import private, registry
from sharding_rules.private import ClosedJaxpr, Fn, Param, Tree, core, util
from sharding_rules.rules import folds, mapping


class Spread(NamedTuple):
    """How to spread one op.

    Attributes:
        length: The size of the dim.
        places: Each operand that has the dim, with its index there.
        parts: From a number of shards to the op as a function of its operands, or to None.
    """

    length: int
    places: Sequence[tuple[int, int]]
    parts: Callable[[int], Fn | None]


def fft(
    types: Sequence[ShapedArray], *, fft_type: lax.FftType, fft_lengths: Sequence[int]
) -> Spread | None:
    """A real transform as a complex one, which has a kernel."""
    if len(fft_lengths) != 1 or fft_type not in (lax.FftType.RFFT, lax.FftType.IRFFT):
        return None
    (size,), dim = fft_lengths, types[0].ndim - 1

    def forward(x: Array) -> Array:
        spectrum = lax.fft(lax.complex(x, jnp.zeros_like(x)), lax.FftType.FFT, (size,))
        return lax.slice_in_dim(spectrum, 0, size // 2 + 1, axis=dim)

    def inverse(x: Array) -> Array:
        """The mirrored half adds the conjugate of what the inner terms give."""
        places = lax.broadcasted_iota(int, (1,) * dim + (size,), dim)
        x = lax.pad(x, x.dtype.type(0), [(0, 0, 0)] * dim + [(0, size - x.shape[dim], 0)])
        x = jnp.where((places == 0) | (2 * places == size), x.real, 2 * x)
        return lax.fft(x, lax.FftType.IFFT, (size,)).real

    def parts(count: int) -> Fn | None:
        if size % count**2 or types[0].size // types[0].shape[dim] % count == 0:
            return None  # the kernel cannot take it, or the batch can take the axes
        return forward if fft_type == lax.FftType.RFFT else inverse

    return Spread(size, [(0, dim)], parts)


def scan(types: Sequence[ShapedArray], **params: Param) -> Spread:
    """Each shard scans its own rows. A carry is handed on after each turn, unless it is a sum."""
    consts, carries = private.scan_counts(params)
    length, reverse, body = params["length"], params["reverse"], params["jaxpr"]

    def run(count: int, *operands: Array) -> list[Array]:
        fixed, init, xs = util.split_list(operands, [consts, carries])
        xs = [x.reshape(count, length // count, *x.shape[1:]) for x in xs]
        first = (count - 1) * reverse
        sums = folds.accumulators(body, consts, carries)

        def step(carry: Tree, x: Tree) -> Tree:
            return tuple(util.split_list(core.jaxpr_as_fun(body)(*fixed, *carry, *x), [carries]))

        def in_first(own: Array, others: Array) -> Array:
            is_first = lax.broadcasted_iota(int, (count, *own.shape), 0) == first
            return lax.select(is_first, lax.broadcast(own, (count,)), others)

        @jax.vmap
        def on_shards(carry: Tree, xs: Tree) -> Tree:
            return lax.scan(step, carry, xs, length // count, reverse, params["unroll"])

        starts = [lax.broadcast(x, (count,)) for x in init]
        starts = [
            in_first(init[i], jnp.zeros_like(x)) if i in sums else x for i, x in enumerate(starts)
        ]

        def turn(_: Array, handed: dict[int, Array]) -> dict[int, Array]:
            """After n turns, the first n + 1 shards have their true first carry."""
            last = on_shards([handed.get(i, x) for i, x in enumerate(starts)], xs)[0]
            return {
                i: in_first(init[i], jnp.roll(last[i], -1 if reverse else 1, 0)) for i in handed
            }

        handed = {i: x for i, x in enumerate(starts) if i not in sums}
        handed = lax.fori_loop(1, count, turn, handed) if handed else {}
        last, ys = on_shards([handed.get(i, x) for i, x in enumerate(starts)], xs)
        last = [
            x.sum(0, x.dtype) if i in sums else lax.index_in_dim(x, count - 1 - first, 0, False)
            for i, x in enumerate(last)
        ]
        return [*last, *(lax.collapse(y, 0, 2) for y in ys)]

    def parts(count: int) -> Fn | None:
        if not isinstance(length, int) or length % count or not _may_map(body):
            return None
        return lambda *operands: run(count, *operands)

    return Spread(length, [(index, 0) for index in range(consts + carries, len(types))], parts)


def _may_map(body: ClosedJaxpr) -> bool:
    """Whether `vmap` changes none of a body's values, and it ends whatever it is given."""
    if not mapping.keeps_examples_apart(body) or mapping.wastes_work(body):
        return False
    for eqn in private.equations(body):
        facts = registry.facts_of(eqn.primitive)
        is_opened = facts.is_identity or facts.control in ("call", "remat", "scan", "cond")
        if facts.is_kernel or not (registry.rule_of(eqn.primitive) or is_opened):
            return False
    return True
