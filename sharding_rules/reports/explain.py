"""From a function and its arguments to a report."""

import contextlib
import functools
import math
from collections.abc import Callable, Iterable
from typing import Any

import jax
import numpy as np

from sharding_rules import settings
from sharding_rules.planning import routes
from sharding_rules.reports import compiled as compiled_programs
from sharding_rules.reports import sites as program_sites
from sharding_rules.reports.report import Report
from sharding_rules.reports.rows import Move, Row, signature
from sharding_rules.shim import switch


def explain(
    fn: Callable[..., Any],
    /,
    *args: Any,
    compiled: bool = False,
    large_bytes: int = 2**18,
    **kwargs: Any,
) -> Report:
    """Reports each op of `fn(*args, **kwargs)` that communicates or that stock JAX would refuse.

    It runs nothing, and traces in the mode "resolve" whatever the present one is.

    Args:
        fn: Any function that `jax.jit` takes, or a jitted one.
        *args: Arrays or `jax.ShapeDtypeStruct`s, in any tree. Their mesh may be abstract.
        compiled: Whether to compile too, which needs real devices, and add what XLA made.
        large_bytes: With `compiled`, the least size on a device of a copy or conversion to list.
        **kwargs: Further arguments of `fn`.
    """
    if not callable(fn):
        raise TypeError(f"explain takes a function and then its arguments, but got {fn!r}.")
    with (
        switch.in_this_thread(),
        settings.mode("resolve", warn_bytes=math.inf),
        _mesh_context((args, kwargs)),
    ):
        traced = _trace(fn, args, kwargs)
        report = from_sites(program_sites.sites(traced))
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


def from_sites(sites: Iterable[program_sites.Site]) -> Report:
    return Report(sorted(map(_row, sites), key=lambda row: -row.bytes))


def _row(site: program_sites.Site) -> Row:
    plan, moves = site.plan, []
    if plan is None:
        method, reason = site.transfers[0].collective, "It is written in a shard_map."
    elif not site.is_used:
        method, reason = "none", "Its result is not used, so it does not run."
    else:
        method, reason = plan.method, site.why or plan.reason
        if site.only_moves and not site.why:
            reason = "The program asks for it."
        if len(site.transfers) < len(plan.transfers):
            reason += " An earlier op has fetched some of it."
        if site.retyped:
            types = signature(*site.retyped)
            reason = f"For the sake of the ops around it, it runs as {types}. {reason}"
        problem = plan.problem
        for role, tensors, taken in (
            ("operand", problem.operands, plan.operand_routes),
            ("result", problem.results, plan.result_routes),
        ):
            moves += [
                Move(
                    f"{role} {index}",
                    tensor.layout.shape,
                    route[0].before,
                    route[-1].after,
                    problem.grid.sizes,
                )
                for index, (tensor, route) in enumerate(zip(tensors, taken, strict=True))
                if any(step.kind != routes.ALL_REDUCE for step in route)
            ]
    return Row(
        op=site.op,
        source=site.source,
        backward=site.backward,
        count=site.runs,
        operands=site.operands,
        results=site.results,
        method=method,
        reason=reason,
        refused_by_stock=site.refused,
        stock_fix=site.stock_fix,
        transfers=site.transfers,
        moves=moves,
    )
