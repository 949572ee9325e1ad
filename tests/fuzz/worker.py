"""Checks one batch of programs, and says what it is about to try in case XLA aborts."""

import os
import sys
import traceback

import jax
import numpy as np
from hypothesis import HealthCheck, Phase, given, seed, settings
from jax.sharding import NamedSharding

import sharding_rules
from sharding_rules.testing import assert_same_values
from tests.fuzz.programs import programs


def specs(tree):
    return [jax.typeof(x).sharding.spec or jax.P(*[None] * x.ndim) for x in jax.tree.leaves(tree)]


def traced_specs(fn, args):
    """Read inside `eval_shape`, whose own results show no sharding if some axes are Auto."""
    found = []
    jax.eval_shape(lambda *xs: found.extend(specs(fn(*xs))), *args)
    return found


def check(program):
    """One device's values; stock's type if it has one; eager, jit and eval_shape agree."""
    fn, mesh = program.fn, program.mesh
    with sharding_rules.mode("off"):
        reference = jax.jit(fn).lower(*program.args)
        try:
            expected = reference.compile()(*program.args)
        except jax.errors.JaxRuntimeError:
            print("skip: XLA fails on one device", flush=True)
            return
    args = [
        jax.device_put(x, NamedSharding(mesh, s))
        for x, s in zip(program.args, program.specs, strict=True)
    ]
    print("sharded", flush=True)
    with jax.set_mesh(mesh):
        try:
            with sharding_rules.mode("off"):
                stock = traced_specs(fn, args)
        except Exception:
            stock = None
        typed = traced_specs(fn, args)
        runs = {"jit": jax.jit(fn)(*args)} | ({"eager": fn(*args)} if program.eager else {})
    # A tangent takes its primal's sharding even where stock would let it differ.
    compared = slice(1 if "jvp" in program.text else None)
    assert not stock or stock[compared] == typed[compared], f"typed {typed} where stock gives {stock}"
    for name, actual in runs.items():
        assert specs(actual) == typed, f"{name} gives {specs(actual)} but eval_shape {typed}"
        assert_same_values(actual, expected, name)
    print("stock accepts" if stock else "stock refuses", flush=True)


def main(batch, first, last):
    jax.config.update("jax_num_cpu_devices", 8)
    sharding_rules.enable()
    np.seterr(all="ignore")
    seen = set()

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
        if (kind := program.text.partition(" on ")[0]) in seen:
            return
        seen.add(kind)
        if len(seen) > last:
            os._exit(0)  # Hypothesis would take SystemExit for a failure, and replay it
        if len(seen) > first:
            print(f"try {program.text}", flush=True)
            try:
                check(program)
            except Exception as error:
                traceback.print_exc()
                print(
                    f"fail {type(error).__name__}: {' '.join(str(error).split())[:300]}", flush=True
                )

    each()


if __name__ == "__main__":
    main(*map(int, sys.argv[1:]))
