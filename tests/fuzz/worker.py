"""Checks one batch of programs, and says what it is about to try in case XLA aborts."""

import collections
import contextlib
import os
import sys
import traceback
from unittest import mock

import jax
import jax.numpy as jnp
import numpy as np
from hypothesis import HealthCheck, Phase, given, seed, settings
from jax.sharding import NamedSharding

import sharding_rules
from sharding_rules.planning.layout import to_partition_spec, to_spec, without
from sharding_rules.shim.passes import spreading
from sharding_rules.testing import assert_same_values
from tests.fuzz.programs import programs


def specs(tree):
    """Beside an Auto axis, JAX takes jit's result types from XLA, which shards nothing empty."""
    types = [
        x if isinstance(x, jax.core.ShapedArray) else jax.typeof(x) for x in jax.tree.leaves(tree)
    ]
    types = [t for t in types if t.dtype != jax.dtypes.float0]  # these live on the host
    return [t.sharding.spec if t.size or not t.sharding.mesh.auto_axes else None for t in types]


def traced_specs(jitted, args):
    """The types behind `eval_shape`, whose own results show none if some axes are Auto."""
    return specs(jitted.trace(*args).jaxpr.out_avals)


def on_auto_axes_alone(program):
    """The program in stock JAX, with only its Auto axes sharding anything."""
    mesh = jax.sharding.Mesh(program.mesh.devices, program.mesh.axis_names)
    specs = [without(to_spec(spec, 0), program.mesh.explicit_axes) for spec in program.specs]
    args = place(program.args, map(to_partition_spec, specs), mesh)
    with sharding_rules.mode("off"), jax.set_mesh(mesh):
        return jax.jit(program.fn)(*args)


def place(args, specs, mesh):
    return [jax.device_put(x, NamedSharding(mesh, s)) for x, s in zip(args, specs, strict=True)]


def check(program):
    """One device's values; stock's type if it has one; eager, jit and eval_shape agree."""
    fn, jitted = program.fn, jax.jit(program.fn)
    try:
        with sharding_rules.mode("off"):
            expected = jax.block_until_ready(jitted(*program.args))
    except Exception:
        return "skip: fails on one device"
    args = place(program.args, program.specs, program.mesh)
    print("sharded", flush=True)
    with jax.set_mesh(program.mesh):
        try:
            with sharding_rules.mode("off"):
                stock = traced_specs(jitted, args)
        except Exception:
            stock = None
        typed = traced_specs(jitted, args)
    # A tangent takes its primal's sharding even where stock would let it differ.
    compared = slice(1 if "jvp" in program.text else None)
    assert not stock or stock[compared] == typed[compared], f"{typed}, but stock gives {stock}"
    for name, run in [("jit", jitted), ("eager", fn)][: 1 + program.eager]:
        actual = None
        try:
            with jax.set_mesh(program.mesh):
                actual = run(*args)
            assert_same_values(actual, expected, name)
        except (AssertionError, jax.errors.JaxRuntimeError):
            if cause := other_cause(program, actual, expected):
                return cause
            raise
        assert specs(actual) == typed, f"{name} gives {specs(actual)} but eval_shape {typed}"
    return "right, and stock accepts it" if stock else "right, and stock refuses it"


def other_cause(program, actual, expected):
    """Why the results differ, if that can be shown not to be the plugin's doing."""
    if program.mesh.auto_axes and not agree(lambda: on_auto_axes_alone(program), expected):
        return "apart: XLA is wrong on the Auto axis, also in stock"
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
    if are_close(actual, expected, 1e-3):
        with jax.enable_x64(True):
            if are_close(*both_ways(program, lambda x: x.astype(widened(x.dtype))), 1e-11):
                return "apart: rounding where terms cancel, and gone in float64"
    if program.args[0].dtype == jnp.bfloat16:
        finer = [x.astype(np.float32) if x.dtype == jnp.bfloat16 else x for x in program.args]
        exact = jax.jit(program.fn)(*finer)
        if error(actual, exact) <= error(expected, exact):
            return "apart: rounding in bf16, which is worse on one device"
    with jax.disable_jit(), sharding_rules.mode("off"):
        if agree(lambda: actual, program.fn(*program.args)):
            return "apart: XLA is wrong on one device, and agrees when run op by op"
    if "select_and_gather_add" in str(jax.make_jaxpr(program.fn)(*program.args)):
        sharded, whole = both_ways(program, without_ties)
        if agree(lambda: sharded, whole):
            return "apart: the forward derivative of a pooling, only at ties or NaNs"
    return None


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


@contextlib.contextmanager
def spreading_at_any_cost():
    """Few programs this small are worth spreading, but every one must survive it."""
    with (
        mock.patch.multiple(spreading, LEAST_SAVING=0, _may_move=lambda *_: True),
        mock.patch.object(spreading._Cost, "is_worth", lambda *_: True),
    ):
        yield


def control(program):
    """Runs without the plugin what may have made a program abort."""
    if program.mesh.auto_axes:
        jax.block_until_ready(on_auto_axes_alone(program))


def main(batch, first, last, check):
    jax.config.update("jax_num_cpu_devices", 8)
    sharding_rules.enable()
    np.seterr(all="ignore")
    seen, kinds = set(), collections.Counter()

    @seed(batch)
    @settings(
        max_examples=10**6,
        database=None,
        deadline=None,
        phases=[Phase.generate],
        suppress_health_check=list(HealthCheck),
    )
    @given(programs())
    def each(program):
        # Hypothesis likes to vary one detail of an example. New ops find more.
        kinds[kind := program.text.partition(" on ")[0]] += 1
        if program.text in seen or kinds[kind] > 2:
            return
        seen.add(program.text)
        if len(seen) > last:
            os._exit(0)  # Hypothesis would take SystemExit for a failure, and replay it
        if len(seen) > first:
            print(f"try {program.text}", flush=True)
            try:
                with spreading_at_any_cost() if len(seen) % 3 == 0 else contextlib.nullcontext():
                    print(check(program), flush=True)
            except Exception as error:
                traceback.print_exc()
                print(
                    f"fail {type(error).__name__}: {' '.join(str(error).split())[:300]}", flush=True
                )

    each()


if __name__ == "__main__":
    main(*map(int, sys.argv[1:4]), control if "auto" in sys.argv else check)
