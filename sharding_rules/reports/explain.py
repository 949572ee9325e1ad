"""From a function and its arguments to a report."""

import contextlib
import dataclasses
import functools
import math
from collections.abc import Callable, Iterable
from typing import Any

import jax
import numpy as np

from sharding_rules import settings
from sharding_rules.compiler import programs
from sharding_rules.reports import compiled as compiled_programs
from sharding_rules.reports import sites
from sharding_rules.reports.report import Report
from sharding_rules.reports.rows import Row
from sharding_rules.shim import private, switch


def explain(
    fn: Callable[..., Any],
    /,
    *args: Any,
    compiled: bool = False,
    large_bytes: int = 2**18,
    **kwargs: Any,
) -> Report:
    """Reports each op of `fn(*args, **kwargs)` that communicates or that stock JAX would refuse.

    It runs nothing, and traces in the mode "resolve" whatever the present one is. It keeps the
    mode's `machine` and `schedule`, and a jitted function's `out_shardings` and donation.

    Args:
        fn: Any function that `jax.jit` takes, or a jitted one.
        *args: Arrays or `jax.ShapeDtypeStruct`s, in any tree. Their mesh may be abstract.
        compiled: Whether to compile too, which needs real devices, and add what XLA made.
        large_bytes: With `compiled`, the least size on a device of a copy or conversion to list.
        **kwargs: Further arguments of `fn`.
    """
    if not callable(fn):
        raise TypeError(f"explain takes a function and then its arguments, but got {fn!r}.")
    machine = settings.current().machine or settings.from_environment().machine
    with (
        switch.in_this_thread(),
        settings.mode("resolve", warn_bytes=math.inf, machine=machine),
        _mesh_context((args, kwargs)),
    ):
        traced = _trace(fn, args, kwargs)
        report = _report(traced)
        if not compiled:
            return report
        if jax.sharding.get_mesh().empty and not jax.sharding.get_abstract_mesh().empty:
            raise ValueError(
                "compiled=True needs real devices, but the mesh is abstract. Shard the arguments "
                "on a mesh from jax.make_mesh, or leave compiled=False."
            )
        program = compiled_programs.read(traced.lower().compile(), report.rows, large_bytes)
        return Report(report.rows, program)


def _mesh_context(arguments: Any) -> contextlib.AbstractContextManager[Any]:
    """Enters the mesh of the arguments, if the caller has set none."""
    meshes = [
        getattr(getattr(x, "sharding", None), "mesh", None) for x in jax.tree.leaves(arguments)
    ]
    mesh = next((mesh for mesh in meshes if mesh is not None and not mesh.empty), None)
    if mesh is None or not jax.sharding.get_abstract_mesh().empty:
        return contextlib.nullcontext()
    return (
        jax.set_mesh(mesh)
        if isinstance(mesh, jax.sharding.Mesh)
        else jax.sharding.use_abstract_mesh(mesh)
    )


def _trace(fn: Any, args: Any, kwargs: Any) -> Any:
    """Arrays are traced. Other leaves, such as an Equinox module's functions, stay as they are."""
    if isinstance(fn, jax.stages.Wrapped):
        return fn.trace(*args, **kwargs)
    leaves, structure = jax.tree.flatten((args, kwargs))
    kinds = jax.Array | np.ndarray | np.generic | jax.ShapeDtypeStruct
    arrays = {index: leaf for index, leaf in enumerate(leaves) if isinstance(leaf, kinds)}

    @functools.wraps(fn, ["__name__"], [])
    def on_arrays(traced: dict[int, Any]) -> Any:
        args, kwargs = jax.tree.unflatten(
            structure, [traced.get(i, leaf) for i, leaf in enumerate(leaves)]
        )
        return [
            leaf for leaf in jax.tree.leaves(fn(*args, **kwargs)) if isinstance(leaf, jax.Array)
        ]

    return jax.jit(on_arrays).trace(arrays)


def from_rows(rows: Iterable[Row]) -> Report:
    return Report(sorted(rows, key=lambda row: -row.bytes))


def _report(traced: Any) -> Report:
    """The report on what `jax.jit(fn).trace(...)` returns."""
    jaxpr, params = traced.lojax.jaxpr, traced.lojax._params
    live = private.discharged(jaxpr)
    devices = private.get_concrete_mesh()
    program = programs.scheduled(live, params["out_shardings"], params["donated_invars"], devices)
    # Stock JAX refuses an op when it is traced, even one that is dropped afterwards.
    dropped = _refusals(jaxpr)
    for key in _refusals(live):
        dropped.pop(key, None)
    why = "Its result is not used, so it does not run."
    unused = (
        dataclasses.replace(row, method="none", reason=why, transfers=[], moves=[])
        for row in dropped.values()
    )
    return from_rows([*sites.rows(program), *unused])


def _refusals(jaxpr: Any) -> dict[Any, Row]:
    rows = sites.rows(programs.scheduled(jaxpr, is_free=False))
    return {(r.op, r.source, r.backward, *r.operands): r for r in rows if r.refused_by_stock}
