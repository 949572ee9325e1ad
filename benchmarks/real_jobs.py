"""Programs at the sizes that make people shard. They are compiled, and never run.

Each is written for one device, but for its calls of `pin(x, *spec)`. Those do nothing, except in
the expert's version, where they constrain an activation on Auto axes as production code does.
"""

import math
from collections.abc import Callable
from functools import partial, reduce
from typing import Any, NamedTuple

import jax
import jax.numpy as jnp
import numpy as np
from jax import P, lax

XY = ("x", "y")
Pin = Callable[..., jax.Array]


class Given(NamedTuple):
    """An argument, and how it is placed."""

    shape: tuple[int, ...]
    spec: P = P()
    dtype: Any = np.float32


class Job(NamedTuple):
    """`step(pin, state, *inputs)` gives the next state, in the same shardings, and a summary."""

    mesh: tuple[int, int]
    step: Callable[..., tuple[Any, jax.Array]]
    state: Any
    inputs: tuple[Any, ...] = ()
    by_hand: Callable[..., tuple[Any, jax.Array]] | None = None


def descent(loss: Callable[..., jax.Array]) -> Callable[..., tuple[Any, jax.Array]]:
    def step(pin: Pin, weights: Any, *batch: jax.Array) -> tuple[Any, jax.Array]:
        value, gradients = jax.value_and_grad(partial(loss, pin))(weights, *batch)
        return jax.tree.map(lambda w, g: w - 1e-3 * g, weights, gradients), value

    return step


def normed(x: jax.Array) -> jax.Array:
    return x * lax.rsqrt(jnp.mean(x * x, -1, keepdims=True) + 1e-6)


def plain_attention(pin: Pin, rows: Any, tensor: Any, *qkv: jax.Array) -> jax.Array:
    """The expert gathers the keys."""
    k, v = (pin(t, rows[0], None, tensor) for t in qkv[1:])
    return jax.nn.dot_product_attention(qkv[0], k, v, is_causal=True)


def fused_attention(pin: Pin, rows: Any, tensor: Any, *qkv: jax.Array) -> jax.Array:
    """cuDNN's, in bf16. The expert moves the axes of the sequence to the heads."""
    spec = rows[0], None, tensor or rows[1]
    q, k, v = (pin(t.astype(jnp.bfloat16), *spec) for t in qkv)
    mixed = jax.nn.dot_product_attention(q, k, v, is_causal=True, implementation="cudnn")
    return pin(pin(mixed, *spec), *rows, tensor).astype(qkv[0].dtype)


def layer(
    pin: Pin,
    rows: tuple[Any, Any],
    tensor: Any,
    x: jax.Array,
    w: Any,
    attend: Pin = plain_attention,
) -> jax.Array:
    """`rows` are the expert's axes for the batch and the sequence, and `tensor` for the heads."""
    h = normed(x)
    q, k, v = (pin((h @ w[n]).reshape(*h.shape[:2], -1, 128), *rows, tensor) for n in "qkv")
    mixed = pin(attend(pin, rows, tensor, q, k, v), *rows, tensor)
    x = pin(x + mixed.reshape(h.shape) @ w["o"], *rows)
    return pin(x + jax.nn.gelu(pin(normed(x) @ w["up"], *rows, tensor)) @ w["down"], *rows)


def layer_weights(lead: tuple[int, ...], width: int, fsdp: Any, tensor: Any) -> dict[str, Given]:
    stacked = (None,) * len(lead)
    sizes = {"q": width, "k": width, "v": width, "up": 4 * width}
    weights = {
        n: Given((*lead, width, size), P(*stacked, fsdp, tensor)) for n, size in sizes.items()
    }
    for name, size in (("o", width), ("down", 4 * width)):
        weights[name] = Given((*lead, size, width), P(*stacked, tensor, fsdp))
    return weights


def language_model(
    mesh: tuple[int, int],
    tokens: tuple[int, int],
    rows: tuple[Any, Any],
    fsdp: Any,
    tensor: Any = None,
    attend: Pin = plain_attention,
) -> Job:
    """Eight layers of width 3,072 under remat, and a vocabulary of 64,000."""

    def loss(pin: Pin, w: Any, ids: jax.Array) -> jax.Array:
        block = jax.checkpoint(
            lambda x, weights: (layer(pin, rows, tensor, x, weights, attend), None)
        )
        x = lax.scan(block, pin(w["table"][ids], *rows), w["layers"])[0]
        scores = jax.nn.log_softmax(pin(normed(x) @ w["head"], *rows, tensor)[:, :-1])
        return -jnp.take_along_axis(scores, ids[:, 1:, None], -1).mean()

    weights = {
        "table": Given((64000, 3072), P(tensor, fsdp)),
        "head": Given((3072, 64000), P(fsdp, tensor)),
        "layers": layer_weights((8,), 3072, fsdp, tensor),
    }
    return Job(mesh, descent(loss), weights, (Given(tokens, P(*rows), np.int32),))


def mixture_of_experts() -> Job:
    """Thirty-two experts, two to a device, each with room for 128 tokens of every sequence."""

    def loss(pin: Pin, w: Any, x: jax.Array) -> jax.Array:
        gates = jax.nn.softmax(x @ w["router"])
        best = jax.nn.one_hot(gates.argmax(-1), 32)
        seats = jax.nn.one_hot(best.cumsum(1).astype(int) - 1, 128) * best[..., None]
        sent = pin(pin(jnp.einsum("btes,btd->ebsd", seats, x), None, XY), XY)
        hidden = pin(jax.nn.relu(jnp.einsum("ebsd,edh->ebsh", sent, w["up"])), XY)
        back = pin(pin(jnp.einsum("ebsh,ehd->ebsd", hidden, w["down"]), XY), None, XY)
        return jnp.mean(
            (x + pin(jnp.einsum("btes,ebsd->btd", seats * gates[..., None], back), XY)) ** 2
        )

    weights = {
        "router": Given((2048, 32)),
        "up": Given((32, 2048, 8192), P(XY)),
        "down": Given((32, 8192, 2048), P(XY)),
    }
    return Job((4, 4), descent(loss), weights, (Given((16, 2048, 2048), P(XY)),))


def dropless(tokens: int = 2**16, width: int = 2048, count: int = 32) -> Job:
    """Each token goes to two of 32 experts, by a sort. The expert gathers the tokens of a host."""

    def routed(x: jax.Array, w: Any, first: Any = 0) -> jax.Array:
        gates, chosen = lax.top_k(jax.nn.softmax(x @ w["router"]), 2)
        chosen = (chosen.ravel() - first) % count
        order, sizes = jnp.argsort(chosen), jnp.bincount(chosen, length=count)[: len(w["up"])]
        hidden = jax.nn.relu(lax.ragged_dot(x[order // 2], w["up"], sizes))
        rows = lax.ragged_dot(hidden, w["down"], sizes)[jnp.argsort(order)]
        return jnp.einsum("tkd,tk->td", rows.reshape(len(x), 2, -1), gates)

    specs = {"router": P(), "up": P("y"), "down": P("y")}

    @partial(jax.shard_map, in_specs=(P(XY), specs), out_specs=P(XY), check_vma=False)
    def by_hand(x: jax.Array, w: Any) -> jax.Array:
        own = routed(lax.all_gather(x, "y", tiled=True), w, lax.axis_index("y") * len(w["up"]))
        return lax.psum_scatter(own, "y", tiled=True)

    def loss(experts: Pin, pin: Pin, w: Any, x: jax.Array) -> jax.Array:
        return jnp.mean((x + experts(x, w)) ** 2)

    shapes = {"router": (width, count), "up": (count, width, width), "down": (count, width, width)}
    weights = {name: Given(shape, specs[name]) for name, shape in shapes.items()}
    steps = descent(partial(loss, routed)), partial(descent(partial(loss, by_hand)), None)
    return Job((2, 8), steps[0], weights, (Given((tokens, width), P(XY)),), steps[1])


def decoding() -> Job:
    """One token against a cache of 65,536, whose length is sharded."""

    def step(pin: Pin, cache: Any, w: Any, x: jax.Array, at: jax.Array) -> tuple[Any, jax.Array]:
        q, *new = (pin((x @ w[name]).reshape(8, 1, -1, 128), "x") for name in "qkv")
        cache = [
            pin(lax.dynamic_update_slice_in_dim(c, n, at, 1), *XY)
            for c, n in zip(cache, new, strict=True)
        ]
        mixed = jax.nn.dot_product_attention(
            q, *cache, mask=jnp.arange(65536)[None, None, None] <= at
        )
        return cache, (mixed.reshape(8, -1) @ w["o"]).argmax(-1)

    weights = {
        name: given for name, given in layer_weights((), 2048, None, "y").items() if name in "qkvo"
    }
    inputs = weights, Given((8, 2048), P("x")), Given((), dtype=np.int32)
    return Job((2, 8), step, [Given((8, 65536, 16, 128), P(*XY))] * 2, inputs)


def audio_net(length: int = 2**21) -> Job:
    """VALID convs and pooling over a long, sharded signal, in a batch of two."""

    def stage(pin: Pin, x: jax.Array, w: jax.Array) -> jax.Array:
        x = lax.conv_general_dilated(x, w, (1,), "VALID", dimension_numbers=("NWC", "WIO", "NWC"))
        x = pin(jax.nn.relu(x), *XY)
        return lax.reduce_window(x, 0.0, lax.add, (1, 2, 1), (1, 2, 1), "VALID")

    def loss(pin: Pin, taps: Any, x: jax.Array) -> jax.Array:
        return jnp.mean(reduce(partial(stage, pin), taps, x) ** 2)

    @partial(jax.shard_map, in_specs=(P(), P(*XY)), out_specs=P())
    def loss_by_hand(taps: Any, x: jax.Array) -> jax.Array:
        """Each block borrows 8 samples from the next, and the end of the last is masked."""
        valid, pairs = length, [(i + 1, i) for i in range(lax.axis_size("y") - 1)]
        for w in taps:
            wide = jnp.concatenate([x, lax.ppermute(x[:, :8], "y", pairs)], 1)
            x, valid = stage(lambda x, *_: x, wide, w), (valid - 8) // 2
        inside = lax.axis_index("y") * x.shape[1] + jnp.arange(x.shape[1]) < valid
        return lax.psum(jnp.where(inside[:, None], x * x, 0).sum(), XY) / (2 * valid * 64)

    taps = [Given((9, channels, 64)) for channels in (1, 64, 64)]
    by_hand = partial(descent(lambda _, *args: loss_by_hand(*args)), None)
    return Job((2, 8), descent(loss), taps, (Given((2, length, 1), P(*XY)),), by_hand)


def heat(size: int = 16384) -> Job:
    """Eight steps of the five-point stencil, written with slices."""

    def step(pin: Pin, u: jax.Array) -> tuple[jax.Array, jax.Array]:
        def advance(_: int, u: jax.Array) -> jax.Array:
            around = u[:-2, 1:-1] + u[2:, 1:-1] + u[1:-1, :-2] + u[1:-1, 2:]
            return u.at[1:-1, 1:-1].add(0.2 * (around - 4 * u[1:-1, 1:-1]))

        u = lax.fori_loop(0, 8, advance, u)
        return u, u.sum()

    @partial(jax.shard_map, in_specs=P(*XY), out_specs=(P(*XY), P()))
    def by_hand(u: jax.Array) -> tuple[jax.Array, jax.Array]:
        places = [lax.axis_index(a) * n + jnp.arange(n) for a, n in zip(XY, u.shape, strict=True)]
        rows, columns = ((p > 0) & (p < size - 1) for p in places)

        def advance(_: int, u: jax.Array) -> jax.Array:
            around = sum(_shifted(u, dim, by) for dim in (0, 1) for by in (1, -1))
            return jnp.where(rows[:, None] & columns, u + 0.2 * (around - 4 * u), u)

        u = lax.fori_loop(0, 8, advance, u)
        return u, lax.psum(u.sum(), XY)

    return Job((4, 4), step, Given((size, size), P(*XY)), by_hand=by_hand)


def _shifted(block: jax.Array, dim: int, by: int) -> jax.Array:
    """One device's block of the array rolled by one place."""
    count, cut = lax.axis_size(XY[dim]), -by % block.shape[dim]
    first, last = jnp.split(block, [cut], dim)
    send = partial(
        lax.ppermute, axis_name=XY[dim], perm=[(i, (i + by) % count) for i in range(count)]
    )
    return jnp.concatenate([send(last), first] if by == 1 else [last, send(first)], dim)


def spectral(size: int = 8192) -> Job:
    """One step of a reaction and diffusion. The real transform has an odd number of columns."""

    def advance(forward: Any, back: Any, u: jax.Array) -> tuple[jax.Array, jax.Array]:
        spectrum = forward(u + 0.1 * u * (1 - u))
        waves = jnp.fft.fftfreq(size)[:, None] ** 2 + (jnp.arange(spectrum.shape[1]) / size) ** 2
        u = back(spectrum * jnp.exp(-math.tau * waves))
        return u, u.sum()

    @partial(jax.shard_map, in_specs=P(XY), out_specs=P(None, XY))
    def forward(rows: jax.Array) -> jax.Array:
        half = jnp.fft.rfft(rows)
        half = jnp.pad(half, ((0, 0), (0, -half.shape[1] % lax.axis_size(XY))))
        return jnp.fft.fft(lax.all_to_all(half, XY, 1, 0, tiled=True).T).T

    @partial(jax.shard_map, in_specs=P(None, XY), out_specs=P(XY))
    def back(columns: jax.Array) -> jax.Array:
        rows = lax.all_to_all(jnp.fft.ifft(columns.T).T, XY, 0, 1, tiled=True)
        return jnp.fft.irfft(rows[:, : size // 2 + 1])

    def step(pin: Pin, u: jax.Array) -> tuple[jax.Array, jax.Array]:
        return advance(jnp.fft.rfft2, jnp.fft.irfft2, u)

    return Job((4, 4), step, Given((size, size), P(XY)), by_hand=partial(advance, forward, back))


def unrolled(depth: int, mesh_axes: tuple[Any, Any] = XY) -> Job:
    """A transformer with no loop and no remat, for timing the scheduler."""
    rows, fsdp, tensor = (mesh_axes[0], None), mesh_axes[0], mesh_axes[1]

    def loss(pin: Pin, layers: Any, x: jax.Array) -> jax.Array:
        for w in layers:
            x = layer(pin, rows, tensor, x, w)
        return jnp.mean(x * x)

    weights = [layer_weights((), 4096, fsdp, tensor)] * depth
    return Job((4, 4), descent(loss), weights, (Given((512, 128, 4096), P(*rows)),))


JOBS: dict[str, Callable[[], Job]] = {
    "transformer, FSDP": partial(language_model, (4, 4), (16, 2048), (XY, None), XY),
    "transformer, FSDP and tensor": partial(
        language_model, (4, 4), (8, 2048), ("x", None), "x", "y"
    ),
    "transformer, context": partial(language_model, (2, 8), (2, 8192), ("x", "y"), "y"),
    "mixture of experts": mixture_of_experts,
    "dropless experts": dropless,
    "decoding": decoding,
    "VALID conv net": audio_net,
    "heat equation": heat,
    "spectral step": spectral,
}

FUSED: dict[str, Callable[[], Job]] = {
    f"fused {name}": partial(job, attend=fused_attention)
    for name, job in JOBS.items()
    if name.startswith("transformer")
}
"""They need `cudnn_stand_in`, which only the CPU's compiler takes."""
