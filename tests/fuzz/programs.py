"""A strategy for whole programs: a chain of ops under a stack of transforms, on a mesh."""

import contextlib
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
COMMON = ("float32",) * 6 + ("int32", "bfloat16", "complex64", "bool")
WIDE = ("float64", "complex128", "int64", "uint64")
RARE = (
    *WIDE,
    *("key", "float16", "int2", "int4", "int8", "int16", "uint2", "uint4", "uint8", "uint16"),
    *("uint32", "float4_e2m1fn", "float8_e3m4", "float8_e4m3", "float8_e4m3fn", "float8_e4m3fnuz"),
    *("float8_e4m3b11fnuz", "float8_e5m2", "float8_e5m2fnuz", "float8_e8m0fnu"),
)
FLAGS = {
    "x64": lambda: jax.enable_x64(True),
    "strict promotion": lambda: jax.numpy_dtype_promotion("strict"),
    "no rank promotion": lambda: jax.numpy_rank_promotion("raise"),
    "checks": lambda: jax.enable_checks(True),
    "short printing": lambda: np.printoptions(precision=2),
    "highest precision": lambda: jax.default_matmul_precision("highest"),
}
HUGE = (2**31, 3 * 2**30, 2**32, 3 * 2**33)
LARGEST = 6000


class Program(NamedTuple):
    text: str
    fn: Callable
    args: list
    specs: list
    mesh: Mesh
    eager: bool
    flags: tuple = ()
    is_huge: bool = False


@contextlib.contextmanager
def under(flags):
    with contextlib.ExitStack() as stack:
        for name in flags:
            stack.enter_context(FLAGS[name]())
        yield


def is_narrow(dtype):
    """Whether it is a float in which sums of small whole numbers round."""
    return jnp.issubdtype(dtype, jnp.floating) and jnp.dtype(dtype).itemsize < 4


def place(args, specs, mesh):
    return [jax.device_put(x, NamedSharding(mesh, s)) for x, s in zip(args, specs, strict=True)]


def compile_on(mesh, program, specs):
    with jax.set_mesh(mesh):
        types = (struct(x).update(sharding=s) for x, s in zip(program.args, specs, strict=True))
        jax.jit(program.fn).lower(*types).compile()


def values(d, shape, dtype, special=False):
    """Small whole numbers: sums of them are exact in any order, and full of ties."""
    dtype = jnp.dtype(dtype)
    if math.prod(shape) > 2**20:  # such a program is only lowered
        return np.broadcast_to(np.ones((), dtype), shape)
    rng = np.random.default_rng(d.int(0, 99))
    x = rng.integers(-3, 4, shape)
    if special:
        x = np.where(rng.random(shape) < 0.05, rng.choice([np.nan, np.inf, -np.inf], shape), x)
    if jnp.issubdtype(dtype, jnp.complexfloating):
        x = x + 1j * rng.integers(-1, 2, shape)
    return np.asarray(2.0**x if dtype == jnp.float8_e8m0fnu else x).astype(dtype)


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


def on_host(d, fn, args):
    def offloaded(*xs):
        result = fn(*jax.device_put(xs, jax.memory.Space.Host))
        return jax.device_put(result, jax.memory.Space.Device)

    return offloaded, args


def on_keys(fn):
    """`fn` on PRNG keys, each made from one of its uint32 arguments."""

    def key(x):
        return jax.random.wrap_key_data(jnp.stack([x, ~x], -1)) if x.dtype == np.uint32 else x

    def keyed(*xs):
        y = fn(*map(key, xs))
        return jax.random.key_data(y).sum(-1) if jnp.issubdtype(y.dtype, jax.dtypes.prng_key) else y

    return keyed


def layout(d, shape, mesh):
    dims = [[] for _ in shape]
    for axis in (mesh.axis_names[i] for i in d.order(len(mesh.axis_names))):
        fits = [
            i
            for i, n in enumerate(shape)
            if n % math.prod(mesh.shape[a] for a in (*dims[i], axis)) == 0
        ]
        if (dim := d.one(*fits, None)) is not None:
            dims[dim].append(axis)
    return P(*(tuple(axes) or None for axes in dims))


def draw_mesh(d):
    sizes = d.one(*MESHES)
    kinds = [AxisType.Explicit] * len(sizes)
    # Beside an Auto axis, JAX drops an Explicit one of size 1 from the types of jit's results.
    if len(sizes) > 1 and 1 not in sizes and d.int(0, 4) == 4:
        kinds[d.dim(sizes)] = AxisType.Auto
    devices = jax.devices()[: math.prod(sizes)]
    return jax.make_mesh(sizes, tuple("xyz"[: len(sizes)]), tuple(kinds), devices=devices)


def chain(d, shape, dtype, special, draw_op=ops.op):
    """A few ops, each on the result of the last: the function, its arguments and their names."""
    is_huge, lifted = max(shape) > LARGEST, on_keys if dtype == "key" else lambda fn: fn
    out = values(d, shape, "uint32" if dtype == "key" else dtype, special)
    fn, args, names, rounds = (lambda x: x), [out], [], is_narrow(out.dtype)
    for _ in range(1 if rounds else d.one(1, 1, 2, 3)):
        op = draw_op(d, out.shape)
        if op.rounds and rounds:
            continue
        extras = [e if isinstance(e, np.ndarray) else values(d, e, out.dtype) for e in op.extras]
        longer = then(fn, len(args), op)
        result = shape_of(lifted(longer), *map(struct, (*args, *extras)))
        if result is None or result.size > (2**50 if is_huge else LARGEST):
            continue
        fn, args, out = longer, [*args, *extras], result
        names.append(op.name)
        if op.rounds or not out.ndim or not out.size:
            break
    return lifted(fn), args, names


def struct(x):
    return jax.ShapeDtypeStruct(x.shape, x.dtype)


def finished(d, fn, args, description, mesh, flags=(), is_huge=False):
    """The program, with a layout drawn for each argument."""
    specs = [layout(d, x.shape, mesh) for x in args]
    assume(any(any(spec) for spec in specs))
    operands = [f"{x.dtype}{list(x.shape)} {spec}" for x, spec in zip(args, specs, strict=True)]
    text = f"{description} on {operands}, mesh {mesh.axis_sizes} auto {mesh.auto_axes} {flags}"
    return Program(text, fn, args, specs, mesh, d.int(0, 15) == 7, flags, is_huge)


@st.composite
def programs(draw):
    d = ops.Draw(draw)
    mesh, dtype = draw_mesh(d), d.one(*d.one(COMMON, COMMON, RARE))
    flags = tuple(name for name in FLAGS if d.int(0, 7) == 3 or (name == "x64" and dtype in WIDE))
    shape = [d.one(*ops.SIZES, 7, 13) for _ in range(d.one(2, 3, 3, 1, 4))]
    assume(math.prod(shape) <= LARGEST)
    if is_huge := d.int(0, 11) == 5:
        shape[d.dim(shape)] = d.one(*HUGE)
    special = dtype in ("float32", "bfloat16", "float16") and d.int(0, 4) == 4
    with under(flags):
        fn, args, names = chain(d, tuple(shape), dtype, special)
        assume(names)
        for _ in range(0 if is_huge else d.one(1, 0, 1, 2, 2, 3)):
            transform = d.one(grad, vmap, grad, jvp, vmap, scan, remat, jit, on_host)
            wrapped, inputs = transform(d, fn, args)
            if jax.tree.leaves(shape_of(wrapped, *inputs)):
                fn, args = wrapped, inputs
                names.append(transform.__name__)
    description = " | ".join(names) + " with NaN" * special + " as keys" * (dtype == "key")
    return finished(d, fn, args, description, mesh, flags, is_huge)
