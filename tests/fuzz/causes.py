"""Second experiments, which tell whether a mismatch has another cause than the plugin."""

from unittest import mock

import jax
import numpy as np

import sharding_rules
from sharding_rules.avals import to_partition_spec, to_spec
from sharding_rules.ir.mesh import without
from sharding_rules.kernels.bits import has_two_bits
from sharding_rules.testing import assert_same_values
from tests.fuzz.programs import compile_on, is_narrow, place


def other_cause(program, actual, expected):
    """Why the results differ, if that can be shown not to be the plugin's doing."""
    if actual is None:
        return None
    if "conv_general_dilated" in program.text and "with NaN" in program.text:
        masked = [where_both_are_numbers(*pair) for pair in leaves(actual, expected)]
        if agree(lambda: [got for got, _ in masked], [want for _, want in masked]):
            return "apart: a NaN meets a conv's padding"
    if "fft" in program.text and "with NaN" in program.text:
        sharded, whole = both_ways(program, without_ties)
        if agree(lambda: sharded, whole):
            return "apart: an fft of infinities, and gone without them"
    if "window" in program.text and "x64" in program.text and are_close(actual, expected, 1e-4):
        return "apart: in float64 too, JAX takes attention's softmax in float32"
    if are_close(actual, expected, 1e-3):
        with jax.enable_x64(True):
            if are_close(*both_ways(program, lambda x: x.astype(widened(x.dtype))), 1e-11):
                return "apart: rounding where terms cancel, and gone in float64"
    if is_narrow(program.args[0].dtype):
        finer = [x.astype(np.float32) if is_narrow(x.dtype) else x for x in program.args]
        exact = jax.jit(program.fn)(*finer)
        if error(actual, exact) <= error(expected, exact):
            return "apart: rounding in a narrow float, which is worse on one device"
    traced = str(jax.make_jaxpr(program.fn)(*program.args))
    if " sort[" in traced and has_two_bits(program.args[0].dtype):
        if agree(lambda: actual, with_sorts_of_bytes(program)):
            return "apart: on one device, XLA does not sort 2-bit integers"
    with jax.disable_jit(), sharding_rules.mode("off"):
        if agree(lambda: actual, program.fn(*program.args)):
            return "apart: XLA is wrong on one device, and agrees when run op by op"
    if "'general'" in program.text:
        options = {"xla_disable_hlo_passes": "reduce-window-rewriter"}
        if agree(lambda: actual, jax.jit(program.fn, compiler_options=options)(*program.args)):
            return "apart: on one device, XLA rewrites a window so that its initial value repeats"
    if "select_and_gather_add" in traced:
        sharded, whole = both_ways(program, without_ties)
        if agree(lambda: sharded, whole):
            return "apart: the forward derivative of a pooling, only at ties or NaNs"
    return None


def fails_in_stock_too(run, error):
    """Whether JAX or XLA raises the same error without the plugin."""
    try:
        with sharding_rules.mode("off"):
            jax.block_until_ready(run())
    except Exception as other:
        return type(other) is type(error) and str(other) == str(error)
    return False


def is_refused_on_auto_axes_too(program, error):
    """Whether stock JAX cannot lower a program either, and its error starts with the same words."""
    auto = jax.sharding.Mesh(program.mesh.devices, program.mesh.axis_names)
    try:
        with jax.set_mesh(auto), sharding_rules.mode("off"):
            jax.jit(program.fn).lower(*program.args)
    except Exception as other:
        return type(other) is type(error) and str(other).split()[:3] == str(error).split()[:3]
    return False


def with_sorts_of_bytes(program):
    """The program on one device, with each sort done in int8."""
    bind = jax.lax.sort_p.bind

    def sort(first, *others, **params):
        result, *rest = bind(first.astype(np.int8), *others, **params)
        return [result.astype(first.dtype), *rest]

    jax.clear_caches()
    try:
        with mock.patch.object(jax.lax.sort_p, "bind", sort):
            return jax.jit(program.fn)(*program.args)
    finally:
        jax.clear_caches()


def widened(dtype):
    """The dtype in a run in double precision."""
    return {"float32": np.float64, "complex64": np.complex128}.get(dtype.name, dtype)


def error(actual, exact):
    return max(np.abs(a.astype(np.float32) - b).max(initial=0) for a, b in leaves(actual, exact))


def without_ties(x):
    """`x` in a strict order, and so without NaNs."""
    if x.dtype != np.float32:
        return x
    noise = np.random.default_rng(x.size).random(x.shape, np.float32) / 2
    return np.where(np.isfinite(x), x, 0) + noise


def leaves(*trees):
    return zip(*(map(np.asarray, jax.tree.leaves(tree)) for tree in trees), strict=True)


def where_both_are_numbers(got, want):
    lost = np.isnan(got) | np.isnan(want)
    return np.where(lost, 0, got), np.where(lost, 0, want)


def are_close(actual, expected, tolerance):
    pairs = (pair for pair in leaves(actual, expected) if pair[0].dtype != jax.dtypes.float0)
    return all(np.allclose(*pair, tolerance, tolerance, equal_nan=True) for pair in pairs)


def both_ways(program, change):
    """The results for changed arguments, on the mesh and on one device."""
    args = list(map(change, program.args))
    expected = jax.jit(program.fn)(*args)
    with jax.set_mesh(program.mesh):
        return jax.jit(program.fn)(*place(args, program.specs, program.mesh)), expected


def agree(run, expected):
    try:
        assert_same_values(run(), expected)
    except (AssertionError, jax.errors.JaxRuntimeError):
        return False
    return True


def auto_axes_alone(program, mesh):
    """A mesh of Auto axes, and the specs with only those that were Auto already."""
    specs = (without(to_spec(spec, 0), mesh.explicit_axes) for spec in program.specs)
    return jax.sharding.Mesh(mesh.devices, mesh.axis_names), list(map(to_partition_spec, specs))


def on_auto_axes_alone(program):
    """The program in stock JAX, with only its Auto axes sharding anything."""
    mesh, specs = auto_axes_alone(program, program.mesh)
    with sharding_rules.mode("off"), jax.set_mesh(mesh):
        return jax.jit(program.fn)(*place(program.args, specs, mesh))


def compiles_on_auto_axes_alone(program, mesh):
    mesh, specs = auto_axes_alone(program, mesh)
    try:
        with sharding_rules.mode("off"):
            compile_on(mesh, program, specs)
    except jax.errors.JaxRuntimeError:
        return False
    return True
