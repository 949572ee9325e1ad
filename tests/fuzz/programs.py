"""A strategy for whole programs: a chain of ops under a stack of transforms, on a mesh."""

import math
from collections.abc import Callable
from typing import NamedTuple

import jax
import jax.numpy as jnp
import numpy as np
from hypothesis import assume
from hypothesis import strategies as st
from jax import lax
from jax.sharding import AxisType, Mesh, NamedSharding
from jax.sharding import PartitionSpec as P

from tests.fuzz import ops

MESHES = ((2, 4), (4, 2), (2, 2, 2), (4,), (3,), (2, 3), (2,), (1, 4), (3, 1, 2), (2, 2))
DTYPES = ("float32",) * 6 + ("int32", "bfloat16", "complex64", "bool")
LARGEST = 6000


class Program(NamedTuple):
    text: str
    fn: Callable
    args: list
    specs: list
    mesh: Mesh
    eager: bool


def place(args, specs, mesh):
    return [jax.device_put(x, NamedSharding(mesh, s)) for x, s in zip(args, specs, strict=True)]


def values(d, shape, dtype, special=False):
    """Small whole numbers: sums of them are exact in any order, and full of ties."""
    rng = np.random.default_rng(d.int(0, 99))
    x = rng.integers(-3, 4, shape).astype(np.float32)
    if special:
        x = np.where(rng.random(shape) < 0.05, rng.choice([np.nan, np.inf, -np.inf], shape), x)
    return np.asarray(x + 1j * rng.integers(-1, 2, shape) if dtype == "complex64" else x).astype(
        dtype
    )


def shape_of(fn, *args):
    """The result's type on one device, or None if JAX rejects the program there."""
    try:
        return jax.eval_shape(fn, *args)
    except Exception:
        return None


def then(fn, count, op):
    return lambda *args: op.fn(fn(*args[:count]), *args[count:])


def inexact(args):
    return [i for i, x in enumerate(args) if jnp.issubdtype(x.dtype, jnp.inexact)]


def grad(d, fn, args):
    def loss(*xs):
        leaves = [y for y in jax.tree.leaves(fn(*xs)) if inexact([y])]
        weights = [(np.arange(y.size) % 3 - 1).reshape(y.shape).astype(y.dtype) for y in leaves]
        terms = ((y * (y + w)).real for y, w in zip(leaves, weights, strict=True))
        return sum(term.astype(jnp.promote_types(term.dtype, np.float32)).sum() for term in terms)

    return jax.grad(loss, inexact(args)), args


def jvp(d, fn, args):
    def pushed(*xs):
        return jax.jvp(lambda x: fn(x, *xs[1:-1]), xs[:1], xs[-1:])

    return pushed, [*args, values(d, args[0].shape, args[0].dtype.name)]


def stacked(x, size, axis):
    return np.stack([np.roll(x, i, range(x.ndim)) if x.ndim else x for i in range(size)], axis)


def vmap(d, fn, args):
    size = d.one(2, 4, 3)
    dims = [d.one(0, x.ndim) if i == 0 else d.one(None, 0) for i, x in enumerate(args)]
    args = [x if dim is None else stacked(x, size, dim) for x, dim in zip(args, dims, strict=True)]
    return jax.vmap(fn, tuple(dims)), args


def scan(d, fn, args):
    def scanned(xs, *rest):
        def step(total, x):
            y = fn(x, *rest)
            return jax.tree.map(jnp.add, total, y), y

        start = jax.tree.map(lambda y: jnp.zeros(y.shape, y.dtype), like(xs, rest))
        return lax.scan(step, start, xs)

    def like(xs, rest):
        """The result's type on one device, for arguments of these dtypes."""
        with jax.sharding.use_abstract_mesh(jax.sharding.AbstractMesh((), ())):
            types = (
                jax.ShapeDtypeStruct(x.shape, y.dtype)
                for x, y in zip(args, (xs, *rest), strict=True)
            )
            return jax.eval_shape(fn, *types)

    return scanned, [stacked(args[0], d.one(2, 4), 0), *args[1:]]


def jit(d, fn, args):
    return jax.jit(fn), args


def remat(d, fn, args):
    return jax.checkpoint(fn), args


def layout(d, shape, mesh):
    dims = [[] for _ in shape]
    for axis in d.draw(st.permutations(mesh.axis_names)):
        fits = [
            i
            for i, n in enumerate(shape)
            if n % math.prod(mesh.shape[a] for a in (*dims[i], axis)) == 0
        ]
        if (dim := d.one(*fits, None)) is not None:
            dims[dim].append(axis)
    return P(*(tuple(axes) or None for axes in dims))


@st.composite
def programs(draw):
    d = ops.Draw(draw)
    sizes, dtype = d.one(*MESHES), d.one(*DTYPES)
    kinds = [AxisType.Explicit] * len(sizes)
    # Beside an Auto axis, JAX drops an Explicit one of size 1 from the types of jit's results.
    if len(sizes) > 1 and 1 not in sizes and d.int(0, 4) == 4:
        kinds[d.dim(sizes)] = AxisType.Auto
    mesh = jax.make_mesh(
        sizes, tuple("xyz"[: len(sizes)]), tuple(kinds), devices=jax.devices()[: math.prod(sizes)]
    )
    shape = tuple(d.one(*ops.SIZES) for _ in range(d.one(2, 3, 3, 1, 4)))
    assume(math.prod(shape) <= LARGEST)
    special = dtype in ("float32", "bfloat16") and d.int(0, 4) == 4
    fn, args, names = (lambda x: x), [values(d, shape, dtype, special)], []
    out = args[0]
    for _ in range(1 if dtype == "bfloat16" else d.one(1, 1, 2, 3)):
        op = ops.op(d, out.shape)
        if op.rounds and dtype == "bfloat16":
            continue
        extras = [
            e if isinstance(e, np.ndarray) else values(d, e, out.dtype.name) for e in op.extras
        ]
        longer = then(fn, len(args), op)
        if (result := shape_of(longer, *args, *extras)) is None or result.size > LARGEST:
            continue
        fn, args, out = longer, [*args, *extras], result
        names.append(op.name)
        if op.rounds or not out.ndim or not out.size:
            break
    assume(names)
    for _ in range(d.one(1, 0, 1, 2, 2, 3)):
        transform = d.one(grad, vmap, grad, jvp, vmap, scan, remat, jit)
        wrapped, inputs = transform(d, fn, args)
        if jax.tree.leaves(shape_of(wrapped, *inputs)):
            fn, args = wrapped, inputs
            names.append(transform.__name__)
    specs = [layout(d, x.shape, mesh) for x in args]
    assume(any(any(spec) for spec in specs))
    operands = [f"{x.dtype}{list(x.shape)} {spec}" for x, spec in zip(args, specs, strict=True)]
    text = (
        f"{' | '.join(names)} on {operands}{' with NaN' * special}, mesh {sizes} auto "
        f"{mesh.auto_axes}"
    )
    return Program(text, fn, args, specs, mesh, eager=d.int(0, 15) == 7)
