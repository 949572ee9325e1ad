"""A device's position and its peers along some mesh axes, which may be parts of axes."""

import contextvars
import math
from collections.abc import Callable, Mapping, Sequence, Set
from functools import partial

import jax
import numpy as np
from jax import Array, lax

from sharding_rules.ir.mesh import Axes, SubAxis, has_subaxes, joined
from sharding_rules.private import Value

_given: contextvars.ContextVar[Mapping[str, Array]] = contextvars.ContextVar("given_positions")
"""The device's position along each manual axis, where it comes as an operand."""


def on_devices(
    fn: Callable[..., list[Array]],
    operands: Sequence[Array],
    in_specs: Sequence[jax.P],
    out_specs: Sequence[jax.P],
    manual: Set[str],
) -> list[Array]:
    """Runs `fn` on each device's blocks of `operands`, in a `shard_map` in which `index` works.

    Beside an Auto axis, JAX lowers `axis_index` as a nested `shard_map`, and Shardy can forget
    the manual axes round that. XLA then refuses its `PartitionId`. So positions are passed in.
    """
    mesh = jax.sharding.get_abstract_mesh()
    is_nested = not set(mesh.auto_axes) <= manual
    places = {
        axis: lax.broadcasted_iota(np.int32, (mesh.shape[axis],), 0, out_sharding=jax.P(axis))
        for axis in mesh.explicit_axes
        if is_nested and axis in manual
    }

    def on_device(own: Mapping[str, Array], *blocks: Array) -> list[Array]:
        token = _given.set({axis: place[0] for axis, place in own.items()})
        try:
            return fn(*blocks)
        finally:
            _given.reset(token)

    return jax.shard_map(
        on_device,
        in_specs=({axis: jax.P(axis) for axis in places}, *in_specs),
        out_specs=list(out_specs),
        axis_names=manual,
        check_vma=False,
    )(places, *operands)


def index(axes: Axes) -> Array:
    """As `lax.axis_index`."""
    given = _given.get({})
    if not given and not has_subaxes(axes):
        return lax.axis_index(joined(axes))
    total: Value = 0
    for part in map(_as_subaxis, axes):
        place = given[part.axis] if given else lax.axis_index(part.axis)
        total = total * part.size + place // part.stride % part.size
    return total


def count(axes: Axes) -> int:
    return math.prod(_as_subaxis(axis).size for axis in axes)


def over(collective: Callable[..., Array], axes: Axes) -> Callable[..., Array]:
    """One of `jax.lax`'s collectives, along `axes`."""
    if not has_subaxes(axes):
        return partial(collective, axis_name=joined(axes))
    names, members = groups(axes)
    return partial(collective, axis_name=names, axis_index_groups=members)


def groups(axes: Axes) -> tuple[Axes, list[list[int]]]:
    """The mesh axes involved, in mesh order, and the groups of devices that differ only in `axes`.

    Devices are numbered along those mesh axes, and a group lists them by their `index`. For the
    major part of an axis of 4, the groups are [0, 2] and [1, 3].
    """
    sizes = jax.sharding.get_abstract_mesh().shape
    parts = list(map(_as_subaxis, axes))
    names = tuple(name for name in sizes if any(part.axis == name for part in parts))
    places = np.indices([sizes[name] for name in names]).reshape(len(names), -1)
    indices = np.zeros(places.shape[1], int)
    for part in parts:
        digit = places[names.index(part.axis)] // part.stride % part.size
        places[names.index(part.axis)] -= digit * part.stride
        indices = indices * part.size + digit
    return names, np.lexsort((indices, *places)).reshape(-1, count(axes)).tolist()


def _as_subaxis(axis: str) -> SubAxis:
    return axis if isinstance(axis, SubAxis) else SubAxis(axis, 1, lax.axis_size(axis), 1)
