"""Graphs on real-valued data with large offsets, judged against float64.

Whole numbers hide a sum that loses its digits. Here the yardstick is one device's own error.
"""

import math
from functools import partial

import jax
import jax.numpy as jnp
import numpy as np

import sharding_rules
from tests.fuzz import graphs, programs, real_ops

TOLERANCE = 32
"""How many times one device's error is still rounding. A sum over 8 shards can differ by a few."""
BF16_TOLERANCE = 4
"""The same in bf16 for the typed program's error, which a schedule must not much exceed."""


def values(d, shape, dtype):
    rng = np.random.default_rng(d.int(0, 999))
    offset = d.one(0, 0, 1, 30) if np.dtype(dtype).itemsize < 4 else d.one(0, 0, 1000, -1000)
    signs = d.one(1, 1, rng.choice([-1, 1], shape))
    return np.asarray(signs * offset + rng.standard_normal(shape)).astype(dtype)


def graph(seed):
    d = graphs.RandomDraw(seed)
    dtype = jnp.dtype(d.one(*["float32"] * 5, "float64", "float64", *["bfloat16"] * 3, "float16"))
    flags = ("x64",) * (dtype == np.float64) + ("short printing",) * (d.int(0, 3) == 0)
    mesh, shape = programs.draw_mesh(d), (0,)
    while not 8 < math.prod(shape) <= graphs.LARGEST:
        shape = tuple(d.one(8, 16, 24, *graphs.ODD_SIZES) for _ in range(d.one(2, 2, 2, 3)))
    args, shapes, steps, count = [values(d, shape, dtype)], [shape], [], d.int(2, 6)
    with programs.under(flags):
        while len(steps) < count:
            first = d.one(len(shapes) - 1, d.dim(shapes))
            op = real_ops.op(d, shapes[first])
            extras = [e if isinstance(e, np.ndarray) else values(d, e, dtype) for e in op.extras]
            result = programs.shape_of(op.fn, np.zeros(shapes[first], dtype), *extras)
            if (
                result is not None
                and result.dtype == dtype
                and result.ndim
                and 0 < result.size < 2e3
            ):
                steps.append((op, first, slice(len(args), len(args) + len(extras))))
                args += extras
                shapes.append(result.shape)

        def fn(*given):
            found = [given[0]]
            for op, first, extras in steps:
                found.append(op.fn(found[first], *given[extras]))
            used = {first for _, first, _ in steps}
            return [y for index, y in enumerate(found) if index not in used]

        names = [op.name for op, _, _ in steps]
        gradient = programs.grad(d, fn, args)[0]
        if d.int(0, 3) == 0 and programs.shape_of(gradient, *args) is not None:
            names.append("grad")
    specs = [programs.layout(d, x.shape, mesh) for x in args]
    text = (
        f"reals {seed}: {' | '.join(names)} on {dtype}{list(shape)} {specs[0]}, "
        f"mesh {mesh.axis_sizes} auto {mesh.auto_axes} {flags}"
    )
    return programs.Program(
        text, gradient if names[-1] == "grad" else fn, args, specs, mesh, False, flags
    )


def check(program):
    """The sharded results are about as near to float64's as one device's are."""
    with programs.under(program.flags):
        try:
            with sharding_rules.mode("off"):
                exact, errors = _reference(program)
        except Exception:
            return "skip: fails on one device"
        print("sharded", flush=True)
        with jax.set_mesh(program.mesh):
            placed = programs.place(program.args, program.specs, program.mesh)
            actual = _doubles(jax.jit(program.fn)(*placed))
            typed = _typed_errors(program, placed, exact)
    for index, (got, want, error) in enumerate(zip(actual, exact, errors, strict=True)):
        off = _distance(got, want)
        limit = BF16_TOLERANCE * typed[index]
        assert off <= limit, f"off by {off:.3g}, and as it is typed by {typed[index]:.3g}"
        if off > TOLERANCE * error and math.isinf(off) and _overflows_op_by_op(program, index):
            return "skip: overflows on one device"
        assert off <= TOLERANCE * error, f"off by {off:.3g}, and one device by {error:.3g}"
    if not any(map(math.isfinite, errors)):
        return "skip: overflows on one device"
    return "right, against float64"


def _typed_errors(program, placed, exact):
    """In bf16, how far each result is from `exact` with no schedule; else infinity.

    XLA may keep more digits than bf16 has within a fusion, and a schedule changes the fusions.
    """
    if program.args[0].dtype != jnp.bfloat16:
        return [math.inf] * len(exact)
    found = []
    with sharding_rules.mode("resolve", schedule=False):
        for is_allowed in (True, False):
            options = {"xla_allow_excess_precision": is_allowed}
            found.append(_doubles(jax.jit(program.fn, compiler_options=options)(*placed)))
    eps = float(jnp.finfo(jnp.bfloat16).eps)
    return [
        max(eps * _distance(want, 0), *(_distance(got, want) for got in each))
        for want, *each in zip(exact, *found, strict=True)
    ]


def _overflows_op_by_op(program, index):
    """Under `jit`, XLA may cancel a large factor against its inverse before either is applied."""
    with programs.under(program.flags), sharding_rules.mode("off"):
        return not np.isfinite(_doubles(program.fn(*map(jnp.asarray, program.args)))[index]).all()


def _reference(program):
    """The results in float64, and for each how far one device is from it.

    One run may be lucky, so the arguments are also moved by a unit in their last place. And XLA may
    keep more digits than a narrow dtype has, on one device more often than on several.
    """
    rng, eps = np.random.default_rng(0), float(jnp.finfo(program.args[0].dtype).eps)

    def run(fn, change):
        args = (change(x) if jnp.issubdtype(x.dtype, jnp.floating) else x for x in program.args)
        return _doubles(fn(*args))

    def moved(x, size):
        return (x * (1 + size * rng.choice([-1, 0, 1], x.shape))).astype(x.dtype)

    jitted = jax.jit(program.fn)
    with jax.enable_x64(True):
        exact = run(jitted, lambda x: x.astype(np.float64))
    others = [run(jitted, partial(moved, size=size)) for size in (0, eps, eps, eps)]
    if eps > 1e-6:
        rounding = jax.jit(program.fn, compiler_options={"xla_allow_excess_precision": False})
        others += [run(rounding, partial(moved, size=size)) for size in (0, eps)]
    # Float64 has nothing finer to go by. Of two runs on either side, the mean differs by rounding.
    for size in (2.0**-36, 2.0**-37) if eps < 1e-10 else ():
        sides = (run(jitted, partial(np.multiply, 1 + step)) for step in (size, -size))
        others.append([(above + below) / 2 for above, below in zip(*sides, strict=True)])
    return exact, [
        max(eps * _distance(want, 0), *(_distance(got, want) for got in found))
        for want, *found in zip(exact, *others, strict=True)
    ]


def _doubles(tree):
    return [np.asarray(x).astype(np.float64) for x in jax.tree.leaves(tree)]


def _distance(got, want):
    """The largest difference; infinite if there is a NaN."""
    return np.nan_to_num(np.abs(got - want), nan=np.inf, posinf=np.inf).max(initial=0)
