"""Ops for real-valued data. Each is continuous, so that rounding cannot rightly change much."""

import jax
import jax.numpy as jnp
import jax.scipy as jsp
import numpy as np
from jax import lax

from tests.fuzz import ops
from tests.fuzz.ops import Op, bound

TRIPS = (3, 8, 1500, 4000)


def centred(d, shape):
    """Sums that a schedule may leave partial, with something done to them before they are read."""

    def budget(x, other, axis):
        return x.sum(axis, keepdims=True) - 1000.0 * x.shape[axis]

    def difference(x, other, axis):
        return (x.sum(axis) - other.sum(axis)) / 4

    def scaled(x, other, axis):
        gain = 2.0 ** (jnp.finfo(x.dtype).maxexp - 11)
        signs = lax.broadcasted_iota(np.int32, x.shape, axis) % 2 * 2 - 1
        large = (jnp.tanh(y) + 4000 * signs.astype(x.dtype) for y in (x, other))
        return jnp.arcsinh(sum(y.sum(axis) * gain for y in large) / gain)

    return bound(d.one(budget, difference, scaled), shape, axis=d.dim(shape))


def offset_product(d, shape):
    """A product whose terms cancel, so that a part of its sum is far larger than the whole."""

    def product(x, w):
        return (jnp.sin(x) + 50) @ w.astype(x.dtype)

    w = np.random.default_rng(d.int(0, 99)).integers(-64, 65, (shape[-1], d.one(8, 24))) / 16
    w[-1] -= w.sum(0)
    return bound(product, w.astype(jnp.bfloat16))


def near_constants(d, shape):
    """Two ops that differ only in a constant's last digits, or in the sign of its zero."""

    def slope(x, gap):
        gap = max(gap, 2.0**-10 if x.dtype.itemsize < 8 else 0)
        return (jnp.sin(x * (1 + gap)) - jnp.sin(x * (1 - gap))) / (2 * gap)

    def zeros(x, gap):
        return jnp.copysign(x, jnp.where(x > x, x, 0.0)) - jnp.copysign(
            x, jnp.where(x > x, x, -0.0)
        )

    return bound(d.one(slope, slope, slope, zeros), gap=d.one(2.0**-30, 2.0**-34, 2.0**-10))


def long_loop(d, shape):
    def loop(x, how, axis, trips, is_counted):
        count = x.shape[axis]
        signs = (lax.broadcasted_iota(np.int32, x.shape, axis) * 2 < count) * 2 - 1

        def step(i, total):
            terms = jnp.sin(x + (i % 7).astype(x.dtype) / 8)
            if how == "budget":
                return total + ((terms + 1000).sum(axis) - 1000.0 * count)
            if how == "cancelling":
                return total + (terms + 1000 * signs.astype(x.dtype)).sum(axis)
            if how == "average":
                return 0.5 * total + terms.sum(axis)
            # The total stays where it starts, at a fixed point that repels.
            return total + total - (terms * 0 + 1).sum(axis)

        start = jnp.full(np.delete(x.shape, axis), count * (how == "gain"), x.dtype)
        end = trips if is_counted else trips + (x.sum() != x.sum())
        return lax.fori_loop(0, end, step, start)

    how = d.one("budget", "cancelling", "average", "gain")
    return bound(loop, how=how, axis=d.dim(shape), trips=d.one(*TRIPS), is_counted=d.int(0, 2) > 0)


UNARY = {
    "identity": lambda v: v,
    "conj": jnp.conj,
    "constant": lambda v: np.array(3, v.dtype),
    "sin": jnp.sin,
}


def with_function(d, shape):
    """Ops that take a function, which may trace to no equation."""
    axis = d.dim(shape)

    def apply(x, name):
        return x.at[(slice(None),) * axis + (slice(1, None),)].apply(UNARY[name])

    def apply_at(x, name):
        return x.at[(slice(None),) * axis + (np.array([0, shape[axis] - 1]),)].apply(UNARY[name])

    def along(x, name):
        return jnp.apply_along_axis(lambda row: row[::-1] + UNARY[name](row), axis, x)

    def branch(x, name):
        return lax.cond(x.sum() == x.sum(), lambda v: v * UNARY[name](v), jnp.zeros_like, x)

    def reduce(x, name):
        return lax.reduce(x, np.array(0, x.dtype), jnp.hypot, (axis,))

    def prefixes(x, name):
        return lax.associative_scan(jnp.add, x, axis=axis)

    return bound(d.one(apply, apply, apply_at, along, branch, reduce, prefixes), name=d.one(*UNARY))


def conjugate_gradients(x):
    return jsp.sparse.linalg.cg(lambda v: (3 + jnp.sin(x)) * v, jnp.cos(x), tol=0, maxiter=40)[0]


LIBRARY = {
    "var": lambda x: jnp.var(x, -1, keepdims=True) + x,
    "norm": lambda x: x / (1 + jnp.linalg.norm(x, axis=0)),
    "diff": lambda x: jnp.diff(x, axis=0, prepend=0),
    "gradient": lambda x: jnp.gradient(x, axis=-1),
    "trapezoid": lambda x: jnp.trapezoid(x, axis=0),
    "median": lambda x: x - jnp.median(x, 0),
    "cumprod": lambda x: jnp.cumprod(1 + jnp.sin(x) / 4, -1),
    "prod": lambda x: jnp.prod(1 + jnp.sin(x) / 4, 0),
    "polyval": lambda x: jnp.polyval(jnp.asarray([1, -2, 3], x.dtype), jnp.sin(x)),
    "convolve": lambda x: jnp.convolve(x.ravel(), jnp.ones(3, x.dtype), "same").reshape(x.shape),
    "roll": lambda x: x - jnp.roll(x, 1, 0),
    "softmax": lambda x: jax.nn.softmax(jnp.sin(x), 0),
    "log_softmax": lambda x: jax.nn.log_softmax(x),
    "standardize": lambda x: jax.nn.standardize(jnp.sin(x), epsilon=0.125),
    "gelu": jax.nn.gelu,
    "softplus": jax.nn.softplus,
    "logsumexp": lambda x: jsp.special.logsumexp(x, 0),
    "exp1": lambda x: jsp.special.exp1(2 + jnp.sin(x)),
    "gammainc": lambda x: jsp.special.gammainc(2 + jnp.cos(x), 2 + jnp.sin(x)),
    "log_ndtr": lambda x: jsp.special.log_ndtr(jnp.sin(x)),
    "dct": lambda x: jsp.fft.dct(x, axis=0),
    "detrend": lambda x: jsp.signal.detrend(x, type="constant"),
    "cg": conjugate_gradients,
}


def library(d, shape):
    name = d.one(*LIBRARY)
    return Op(f"library[{name}]", LIBRARY[name])


def mapped(d, shape):
    """A function under `vmap`, on a slice of the batch that the mesh is unlikely to divide."""
    name = d.one(d.one(*LIBRARY), d.one("trips", "trips", "pmean", "pmax"))
    inner = {
        "trips": lambda x, i: lax.fori_loop(0, i % 3 + 1, lambda _, c: jnp.sin(c) + x, x),
        "pmean": lambda x, i: x - lax.pmean(x, "rows"),
        "pmax": lambda x, i: x - lax.pmax(lax.stop_gradient(x), "rows"),
    }.get(name, lambda x, i: LIBRARY[name](x))
    start = d.one(0, 1, 1)

    def fn(x):
        return jax.vmap(inner, axis_name="rows")(x[start:], jnp.arange(start, len(x)))

    return Op(f"mapped[{name}, from {start}]", fn)


def op(d, shape):
    own = (
        centred,
        offset_product,
        near_constants,
        long_loop,
        with_function,
        library,
        library,
        mapped,
        mapped,
    )
    return d.one(*own, *[ops.op] * 4)(d, shape)
