"""Chooses the shardings of a function's arguments."""

import warnings
from collections.abc import Sequence

import jax
from jax.sharding import AbstractMesh, Mesh, NamedSharding

from sharding_rules import settings
from sharding_rules.diagnostics import policy
from sharding_rules.errors import DoesNotFitError, MemoryWarning, format_bytes
from sharding_rules.private import Fn, Tree
from sharding_rules.reports import calls, caveats, explain, fitted, largest, trials
from sharding_rules.reports.mesh_shapes import Hardware, MeshShapes
from sharding_rules.reports.suggestion import Leaf, Suggestion
from sharding_rules.reports.trials import MeshTrials, Trial


def suggest(
    fn: Fn,
    /,
    *args: Tree,
    mesh: Hardware,
    donate_argnums: int | Sequence[int] = (),
    memory_limit: float | None = None,
) -> Suggestion:
    """Finds the shardings of `args` under which `fn(*args)` is fastest, within a limit on memory.

    It runs nothing, and plans for the mode's `machine`.

    Args:
        fn: Any function that `jax.jit` takes.
        *args: Trees of arrays or `jax.ShapeDtypeStruct`s. A leaf that is on a mesh keeps its
            sharding, and the others are free.
        mesh: A mesh of Explicit axes, which may be abstract. Given a number of devices, or a list
            of them, it compares some meshes of up to three axes.
        donate_argnums: The arguments that are state. Their leaves pair with the results in order,
            by shape and dtype, and each such result gets its argument's sharding. By default they
            are those that a jitted `fn` donates.
        memory_limit: The bytes that a device may hold, arguments included. By default it is 85% of
            the mode's limit, or with a warning all of that if no less will do.

    Raises:
        DoesNotFitError: If no shardings were found that keep within the limit.
    """
    if not callable(fn):
        raise TypeError(f"suggest takes a function and then its arguments, but got {fn!r}.")
    call = calls.Call(fn, args, {})
    owners = _donated(donate_argnums, len(args))
    _check(call, mesh, memory_limit)
    donated = [
        index for index, owner in enumerate(call.owners) if owner in owners or index in call.refs
    ]
    limited = settings.Override(memory_limit=memory_limit or settings.current().memory_limit)
    with explain.resolving(), limited, jax.set_mesh(None):
        shapes = MeshShapes(mesh)
        if not owners:
            replicated = NamedSharding(shapes.first[0], jax.P())
            with calls.entering(replicated.mesh):
                donated = call.donated(trials.typed(call, [replicated] * len(call.arrays)))
        searches = [MeshTrials(each, call, donated, memory_limit) for each in shapes.first]
        hopes = [each.usual for each in sorted(searches, key=lambda each: each.rank)]
        if finer := shapes.finer(hopes):
            searches.append(MeshTrials(finer[0], call, donated, memory_limit, coarser=finer[1]))
        best = _best(searches)
        if best.excess and memory_limit is None:
            best = _at_a_risk(best)
        if best.excess:
            raise _does_not_fit(best, call)
        with calls.entering(best.mesh):
            report = explain.report_on(best.traced, best.program, call.names)
    if sentence := caveats.unpaired([call.names[i] for i in best.program.reading.unpaired]):
        warnings.warn(sentence, stacklevel=2)
    leaves = [
        Leaf(name, x.shape, x.dtype, sharding.spec, calls.mesh_of(x) is not None)
        for name, x, sharding in zip(call.dotted_names, call.arrays, best.shardings, strict=True)
    ]
    compared = {best.mesh.axis_sizes: (best.figures.seconds, best.figures.peak)}
    for each in sorted(searches, key=lambda each: each.rank):
        compared.setdefault(each.mesh.axis_sizes, (each.figures.seconds, each.figures.peak))
    return Suggestion(
        mesh=best.mesh,
        shardings=call.like_args(best.shardings),
        specs=call.like_args([leaf.spec for leaf in leaves]),
        report=report,
        leaves=leaves,
        compared=compared,
        arguments=call.titles,
        memory_limit=memory_limit,
    )


def _best(searches: Sequence[MeshTrials]) -> Trial:
    """Tries the meshes that may beat the others, in time or at about that time in memory."""
    # A trial is seldom better than the solver hopes, so most meshes need none.
    while not (first := min(searches, key=lambda each: each.rank)).trials:
        first.fit()
    first.refine()
    leaner = (each for each in searches if each.figures.is_leaner_than(first.figures))
    min(leaner, key=lambda each: each.figures.peak, default=first).fit()
    return trials.best_of(trial for each in searches for trial in each.trials.values())


def _at_a_risk(least: Trial) -> Trial:
    """A trial that is beyond the aim, under the whole limit. Warns if it keeps within that."""
    memory = least.program.schedule.model.limit
    least = least._replace(limit=memory)
    if not least.excess:
        warnings.warn(
            f"The leanest shardings that were found need about "
            f"{format_bytes(least.program.memory.peak)} of a device's {format_bytes(memory)}, and "
            "the compiler may need more. Check with explain(..., compiled=True).",
            MemoryWarning,
            stacklevel=3,
        )
    return least


def _does_not_fit(least: Trial, call: calls.Call) -> DoesNotFitError:
    peak = least.program.memory.peak
    values = largest.largest_values(least.program, call.names)
    kept = [name for name, x in zip(call.names, call.arrays, strict=True) if calls.mesh_of(x)]
    return DoesNotFitError(
        f"No shardings were found that fit in {format_bytes(least.limit)} on each device. The "
        f"least is {format_bytes(peak)}, with these the largest values:\n"
        + "".join(f"  {policy.held(*entry)}\n" for entry in values)
        + " ".join(fitted.advice(least.program, call.names))
        + (f" Leaves that are on a mesh, such as {kept[0]}, keep their shardings." if kept else "")
    )


def _donated(argnums: int | Sequence[int], count: int) -> set[int]:
    found = list(argnums) if isinstance(argnums, Sequence) else [argnums]
    if not all(isinstance(index, int) and -count <= index < count for index in found):
        raise ValueError(
            f"donate_argnums must be positions among {count} arguments, but is {argnums!r}."
        )
    return {index % count for index in found}


def _check(call: calls.Call, mesh: Hardware, limit: object) -> None:
    if limit is not None:
        settings.valid_limit(limit)
    if not call.arrays:
        raise TypeError("suggest found no array or jax.ShapeDtypeStruct among the arguments.")
    for name, x in zip(call.names, call.arrays, strict=True):
        if (own := calls.mesh_of(x)) is None:
            continue
        if not isinstance(mesh, Mesh | AbstractMesh):
            raise ValueError(f"{name} is already sharded on {own}. Pass that as the mesh.")
        if (own.shape, own.axis_types) != (mesh.shape, mesh.axis_types):
            raise ValueError(f"{name} is sharded on {own}, but the mesh is {mesh}.")
    if all(map(calls.mesh_of, call.arrays)):
        warnings.warn(
            "Every array is already on the mesh and keeps its sharding, so suggest has nothing to "
            "choose. Pass jax.ShapeDtypeStruct(x.shape, x.dtype) for each that is to be free.",
            stacklevel=3,
        )
