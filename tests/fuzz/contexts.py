"""A few ops inside a random stack of the things that users write them in.

Each context takes a function and its arguments, with the names of what is inside so far. It gives
another pair and its name. That function runs on the mesh if one is set, and else on one device.
"""

import math

import jax
import jax.numpy as jnp
import numpy as np
from jax import P, lax
from jax.experimental.xla_metadata import set_xla_metadata

from tests.fuzz import context_ops, graphs, ops, programs

FLAGS = {
    "strict promotion": lambda: jax.numpy_dtype_promotion("strict"),
    "no rank promotion": lambda: jax.numpy_rank_promotion("raise"),
    "highest precision": lambda: jax.default_matmul_precision("highest"),
    "checks": lambda: jax.enable_checks(True),
    "no jit": jax.disable_jit,
    "old threefry": lambda: jax.threefry_partitionable(False),
    "custom softmax": lambda: jax.softmax_custom_jvp(True),
    "no x64": lambda: jax.enable_x64(False),
    "x64": lambda: jax.enable_x64(True),
}


def replicas(d, fn, args, mesh, names):
    """A `shard_map` over one axis, whose replicas share some arguments and differ in the others."""
    axis, check_vma = d.one(*mesh.explicit_axes), d.int(0, 3) > 0
    count, is_own = (
        mesh.shape[axis],
        [index == 0 or d.one(False, True) for index in range(len(args))],
    )

    # JAX would sum a shared argument's gradient: for a `grad` inside over the replicas, and for
    # one outside in a branch that only some of them take.
    casts_first = "grad" in names or "sometimes" in names

    def one(index, xs):
        results = fn(*(x[index] if own else x for x, own in zip(xs, is_own, strict=True)))
        return jax.tree.map(lambda y: y[None], results)

    def on_replica(*xs):
        if check_vma and casts_first:
            xs = [
                x if own else lax.pcast(x, axis, to="varying")
                for x, own in zip(xs, is_own, strict=True)
            ]
        return one(0, xs)

    def mapped(*xs):
        present = jax.sharding.get_abstract_mesh()
        if present.empty or axis in present.manual_axes:
            return jax.tree.map(
                lambda *ys: jnp.concatenate(ys), *(one(i, xs) for i in range(count))
            )
        specs = tuple(P(axis) if own else P() for own in is_own)
        return jax.shard_map(
            on_replica, in_specs=specs, out_specs=P(axis), axis_names={axis},
            check_vma=check_vma,
        )(*xs)  # fmt: skip

    given = [
        programs.stacked(x, count, 0) if own else x for x, own in zip(args, is_own, strict=True)
    ]
    return mapped, given, f"replicas({axis}, {check_vma=})"


def closing_vmap(d, fn, args, mesh, names):
    """A `vmap` over flags, which may be sharded as the arrays that it closes over are."""

    def mapped(flags, x, *rest):
        return jax.vmap(lambda flag: fn(jnp.where(flag, x, jnp.flip(x)), *rest))(flags)

    def unmapped(flags, *xs):
        def each(flag):
            return jax.tree.map(lambda y: jnp.where(flag, y, jnp.flip(y)), fn(*xs))

        return jax.vmap(each)(flags)

    chosen = d.one(mapped, mapped, unmapped)
    flags = np.arange(d.one(2, 4, 6)) % 3 == 1
    return lambda *xs: chosen(xs[-1], *xs[:-1]), [*args, flags], f"closing_vmap({chosen.__name__})"


def local_x64(d, fn, args, mesh, names):
    def wide(*xs):
        with jax.enable_x64(True):
            return fn(*(x.astype(np.float64) if x.dtype == np.float32 else x for x in xs))

    return wide, args, "local_x64"


def metadata(d, fn, args, mesh, names):
    def labelled(*xs):
        with set_xla_metadata(label="fuzz"):
            return fn(*xs)

    return labelled, args, "metadata"


def flag(d, fn, args, mesh, names):
    name = d.one(*FLAGS)

    def flagged(*xs):
        with FLAGS[name]():
            return fn(*xs)

    return flagged, args, f"flag({name})"


def sometimes(d, fn, args, mesh, names):
    """A branch that the data decide on, so that replicas may not all take it."""

    def branched(x, *rest):
        is_taken = lax.stop_gradient(x).ravel()[0].real > 0
        zeros = jax.tree.map(jnp.zeros_like, lax.stop_gradient(fn(x, *rest)))
        return lax.cond(is_taken, lambda: fn(x, *rest), lambda: zeros)

    return branched, args, "sometimes"


def transform(d, fn, args, mesh, names):
    chosen = d.one(*[programs.grad] * 3, programs.vmap, programs.jvp, programs.remat, programs.jit)
    return *chosen(d, fn, args), chosen.__name__


CONTEXTS = (*[replicas] * 3, closing_vmap, closing_vmap, local_x64, metadata, flag, sometimes)


def program(seed, op=context_ops.op, may_be_bare=False):
    d = graphs.RandomDraw(seed)
    mesh, dtype = programs.draw_mesh(d), d.one(*["float32"] * 7, "int32", "complex64")
    names = []
    while not names:
        shape = tuple(d.one(*ops.SIZES) for _ in range(d.one(2, 2, 3)))
        if 1 < math.prod(shape) <= graphs.LARGEST:
            fn, args, names = programs.chain(d, shape, dtype, False, op)
    stack = [d.one(*CONTEXTS), *(d.one(*CONTEXTS, *[transform] * 6) for _ in range(d.int(0, 2)))]
    stack = [stack[index] for index in d.order(len(stack))]
    if may_be_bare and d.one(False, True):
        stack = []
    for context in stack + [transform] * d.one(0, 1):
        wrapped, inputs, name = context(d, fn, args, mesh, names)
        if jax.tree.leaves(programs.shape_of(wrapped, *inputs)):
            fn, args = wrapped, inputs
            names.append(name)
    specs = [programs.layout(d, x.shape, mesh) for x in args]
    operands = [f"{x.dtype}{list(x.shape)} {spec}" for x, spec in zip(args, specs, strict=True)]
    text = (
        f"contexts {seed}: {' | '.join(names)} on {operands}, "
        f"mesh {mesh.axis_sizes} auto {mesh.auto_axes}"
    )
    return programs.Program(text, fn, args, specs, mesh, False)
