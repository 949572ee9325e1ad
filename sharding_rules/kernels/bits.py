"""Views of any dtype as integers, so that collectives keep every bit."""

from collections.abc import Callable

import jax
import jax.numpy as jnp
from jax import Array, lax
from jax.typing import DTypeLike

ArrayFn = Callable[[Array], Array]


def is_key(x: Array | jax.core.ShapedArray) -> bool:
    return jnp.issubdtype(x.dtype, jax.dtypes.prng_key)


def mixes_keys(x: jax.core.AbstractValue) -> bool:
    """Whether a type is that of keys other than threefry's, which under `vmap` all draw as one."""
    return isinstance(x, jax.core.ShapedArray) and is_key(x) and str(x.dtype) != "key<fry>"


def is_float(x: Array | jax.core.ShapedArray) -> bool:
    return jnp.issubdtype(x.dtype, jnp.floating)


def widening(x: Array | jax.core.ShapedArray) -> float:
    """Returns how many times wider f32 is than the floats `x`; 1 for any other dtype."""
    return max(4 / x.dtype.itemsize, 1) if is_float(x) else 1


def may_overflow(x: Array | jax.core.ShapedArray) -> bool:
    """Whether `x` is in f16 or f8, which lack the range of f32 for a sum that is not complete."""
    return widening(x) > 1 and x.dtype != jnp.bfloat16


def widened(x: Array) -> Array:
    """Returns narrow floats as f32, in which a shard's partial result has room and digits."""
    return x.astype(jnp.float32) if widening(x) > 1 else x


def has_two_bits(dtype: DTypeLike) -> bool:
    return dtype in (jnp.int2, jnp.uint2)


def is_packed(x: Array | jax.core.ShapedArray) -> bool:
    """Whether several of its elements share a byte."""
    return jnp.issubdtype(x.dtype, jnp.number) and jax.dtypes.itemsize_bits(x.dtype) < 8


def on_key_data(fn: ArrayFn, x: Array) -> Array:
    """`fn(x)` for a function of the leading dims that may not take PRNG keys."""
    if not is_key(x):
        return fn(x)
    return jax.random.wrap_key_data(fn(jax.random.key_data(x)), impl=jax.random.key_impl(x))


def on_parts(fn: ArrayFn, x: Array) -> Array:
    """Applies `fn` to the real and imaginary parts of `x`, along a new trailing dim."""
    parts = fn(jnp.stack([lax.real(x), lax.imag(x)], axis=-1))
    return lax.complex(parts[..., 0], parts[..., 1])


def on_bits(fn: ArrayFn, x: Array) -> Array:
    """Applies `fn` to the bits of `x` as integers, which may add a trailing dim."""
    if is_key(x):
        return on_key_data(fn, x)
    if jnp.issubdtype(x.dtype, jnp.complexfloating):
        return on_parts(lambda parts: on_bits(fn, parts), x)
    if not jnp.issubdtype(x.dtype, jnp.floating):
        return fn(x.astype(jnp.int8) if x.dtype.itemsize == 1 else x).astype(x.dtype)
    if jnp.finfo(x.dtype).bits < 8:
        return on_bits(fn, x.astype(jnp.float8_e4m3fn)).astype(x.dtype)  # which holds them all
    integers = lax.bitcast_convert_type(x, jnp.dtype(f"int{8 * x.dtype.itemsize}"))
    return lax.bitcast_convert_type(fn(integers), x.dtype)


def on_bytes(fn: ArrayFn, x: Array) -> Array:
    """Applies `fn` to the bytes of `x`, along a new trailing dim."""
    return lax.bitcast_convert_type(fn(lax.bitcast_convert_type(x, jnp.int8)), x.dtype)


def on_ranks(fn: ArrayFn, x: Array, nan_is_high: bool) -> Array:
    """Applies `fn` to integers that are ordered as the floats `x` are, NaN at one end."""
    if x.dtype.itemsize == 1:
        return on_ranks(fn, x.astype(jnp.float32), nan_is_high).astype(x.dtype)

    def ranked(bits: Array) -> Array:
        low, high = (bits.dtype.type(getattr(jnp.iinfo(bits.dtype), end)) for end in ("min", "max"))

        def flip(value: Array) -> Array:
            return jnp.where(value < 0, value ^ high, value)

        return flip(fn(jnp.where(jnp.isnan(x), high if nan_is_high else low, flip(bits))))

    return on_bits(ranked, x)
