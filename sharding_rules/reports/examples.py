"""One small op for each built-in rule, on which the catalogue shows the rule in notation."""

from collections.abc import Callable
from functools import partial
from typing import Any, NamedTuple

import jax
import jax.numpy as jnp
import numpy as np
from jax import lax
from jax.experimental import pallas as pl
from jax.typing import DTypeLike

from sharding_rules import avals, private, registry, staging
from sharding_rules.avals import short
from sharding_rules.private import ClosedJaxpr, Value, core
from sharding_rules.registry import RuleFn
from sharding_rules.tracing import band, order_statistic, ragged_parts, take_rows
from sharding_rules.tracing.roll import roll_p


class Example(NamedTuple):
    """A rule applied to one op, as in `sort f32[4,8] -> f32[4,8]` and `a b -> a b; whole b`."""

    op: str
    rule: str


def examples() -> dict[RuleFn, Example]:
    """An example for each function that rules are written as, as far as this JAX has its op."""
    found: dict[RuleFn, Example] = {}
    mesh = jax.sharding.AbstractMesh((1,), ("x",), (jax.sharding.AxisType.Explicit,))
    with jax.sharding.use_abstract_mesh(jax.sharding.AbstractMesh((), ())):
        for fn in _PROGRAMS:
            _collect(staging.jaxpr_of(fn, _MATRIX), found)
    with jax.sharding.use_abstract_mesh(mesh):
        _collect(staging.jaxpr_of(lambda x: jax.reshard(x, jax.P("x")), _MATRIX), found)
    return found


def _collect(jaxpr: ClosedJaxpr, found: dict[RuleFn, Example]) -> None:
    for eqn in private.opened(jaxpr).eqns:
        if registry.facts_of(eqn.primitive).control == "call":
            _collect(next(core.jaxprs_in_params(eqn.params)), found)
        if fn := registry.rule_of(eqn.primitive):
            operands, results = avals.of_equation(eqn)
            rule = next(registry.variants(fn, eqn.primitive.name, operands, results, eqn.params))
            types = " -> ".join(", ".join(map(short, side)) for side in (operands, results))
            example = Example(f"{eqn.primitive.name} {types}", str(rule))
            found.setdefault(registry.definition(fn), example)


_MATRIX = jax.ShapeDtypeStruct((4, 8), np.float32)
_WINDOW = {"window_dimensions": (1, 3), "window_strides": (1, 1), "padding": ((0, 0), (1, 1))}
_DILATIONS = {"base_dilation": (1, 1), "window_dilation": (1, 1)}


def _ones(*shape: int, dtype: DTypeLike = np.float32) -> Value:
    return np.ones(shape, dtype)


def _select_and_scatter(x: jax.Array) -> jax.Array:
    window: list[Any] = [*_WINDOW.values(), x, np.float32(0), lax.add]
    return private.select_and_scatter(x, lax.ge, *window)


def _by_rows(x: jax.Array) -> jax.Array:
    rows = pl.BlockSpec((2, 8), lambda i: (i, 0))
    like = jax.ShapeDtypeStruct(x.shape, x.dtype)
    call = pl.pallas_call(
        lambda x, y: y.set(x[...]), like, grid=(2,), in_specs=[rows], out_specs=rows
    )
    return call(x)


def _ragged_parts(x: jax.Array) -> jax.Array:
    others = _ones(4, 8, 2), _ones(4, dtype=np.int32)
    (whole,) = private.opened(staging.jaxpr_of(lax.ragged_dot, x, *others)).eqns
    params = {**whole.params, "terms": 2, "metadata": ()}
    return ragged_parts.ragged_parts_p.bind(_ones(2, 4, 8), *others, **params)


_BY_ROWS = lax.GatherDimensionNumbers((1,), (0,), (0,))
_IDS = _ones(2, 1, dtype=np.int32)
_PROGRAMS: tuple[Callable[[jax.Array], Any], ...] = (
    lambda x: lax.max(x, _ones(1, 8)),
    lambda x: lax.add(x, x),
    lambda x: lax.select(_ones(4, 8, dtype=bool), x, x),
    lambda x: lax.igamma(x, x),
    lambda x: lax.bitcast_convert_type(x, np.uint8),
    lambda x: lax.dot(x, _ones(8, 2)),
    lambda x: lax.ragged_dot(x, _ones(3, 8, 2), _ones(3, dtype=np.int32)),
    lambda x: lax.conv(_ones(2, 4, 16), _ones(8, 4, 3), (1,), "SAME"),
    lambda x: lax.pad(x, np.float32(0), [(0, 0, 0), (1, 1, 0)]),
    lambda x: lax.concatenate([x, x], 1),
    lambda x: lax.split(x, (2, 6), 1),
    lambda x: lax.rev(x, (1,)),
    partial(roll_p.bind, shift=1, axis=1),
    lambda x: lax.gather(x, _IDS, _BY_ROWS, (1, 8)),
    lambda x: lax.scatter_add(x, _IDS, _ones(2, 8), lax.ScatterDimensionNumbers((1,), (0,), (0,))),
    lambda x: lax.linalg.cholesky(_ones(2, 4, 4), symmetrize_input=False),
    lambda x: lax.linalg.triangular_solve(_ones(4, 4), x, left_side=True),
    lambda x: lax.linalg.tridiagonal_solve(_ones(4), _ones(4), _ones(4), x),
    lambda x: lax.fft(x, lax.FftType.RFFT, (4, 8)),
    lambda x: lax.cumsum(x, 1),
    lax.sort,
    lambda x: lax.top_k(x, 2),
    lambda x: lax.approx_max_k(x, 2),
    lambda x: jax.random.bits(jax.random.wrap_key_data(_ones(2, dtype=np.uint32)), (4, 8)),
    lambda x: lax.reduce_sum(x, (1,)),
    lambda x: lax.argmax(x, 1, np.int32),
    lambda x: lax.reduce_xor(_ones(4, 8, dtype=np.int32), (1,)),
    lambda x: lax.reduce_or(_ones(4, 8, dtype=bool), (1,)),
    lambda x: lax.reduce(x, np.float32(0), jnp.hypot, (1,)),
    lambda x: lax.reshape(x, (4, 2, 4)),
    lambda x: lax.broadcast_in_dim(x, (2, 4, 8), (1, 2)),
    lambda x: lax.iota(np.int32, 8),
    lambda x: lax.transpose(x, (1, 0)),
    lambda x: lax.squeeze(_ones(4, 1), (1,)),
    lambda x: lax.stack([x, x], 0),
    lambda x: lax.unstack(_ones(2, 8), 0),
    lambda x: lax.tile(x, (1, 2)),
    lambda x: lax.slice(x, (0, 2), (4, 6)),
    lambda x: lax.dynamic_slice_p.bind(x, 0, 2, slice_sizes=(4, 2)),
    lambda x: lax.dynamic_update_slice_p.bind(x, _ones(4, 2), 0, 2),
    lambda x: lax.reduce_window_max_p.bind(x, **_WINDOW, **_DILATIONS),
    lambda x: lax.reduce_window(x, np.float32(1), jnp.hypot, (1, 3), (1, 1), "SAME"),
    lambda x: lax.select_and_gather_add_p.bind(x, x, select_prim=lax.ge_p, **_WINDOW, **_DILATIONS),
    lambda x: lax.select_and_scatter_add_p.bind(x, x, select_prim=lax.ge_p, **_WINDOW),
    _select_and_scatter,
    lambda x: lax.linalg.qr(x.T, full_matrices=False),
    lambda x: lax.linalg.lu(_ones(2, 4, 4)),
    lambda x: lax.scaled_dot(x, _ones(8, 2), lhs_scale=_ones(4, 2), rhs_scale=_ones(2, 2)),
    _by_rows,
    lambda x: order_statistic.at_ranks(x, _IDS[:, 0], 0),
    lambda x: take_rows.take_rows(x, np.array([3, 0]), 0),
    lambda x: band.marked(x, band.Band(0.5, 0, 1)),
    _ragged_parts,
)
