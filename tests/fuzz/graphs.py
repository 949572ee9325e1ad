"""Programs of 10 to 50 ops that share values, with loops, conditionals, remats and pins."""

import math
import random

import jax
import jax.numpy as jnp
import numpy as np
from jax import lax

from tests.fuzz import ops, programs

ODD_SIZES = (*ops.SIZES, 7, 11, 13, 9, 17)
LARGEST = 1500


class RandomDraw(ops.Draw):
    """Draws from a seed, since such a program needs more choices than Hypothesis allows."""

    def __init__(self, seed):
        self.random = random.Random(seed)

    def one(self, *options):
        return self.random.choice(options)

    def int(self, low, high):
        return self.random.randint(low, high)

    def order(self, count):
        return tuple(self.random.sample(range(count), count))


def small(x):
    """Whole numbers stay small, so that every sum is exact in any order."""
    return lax.rem(x, np.float32(5))


def nested(d, shape, mesh):
    """An op that runs other ops in a body, or pins its value."""
    inner = next(op for op in iter(lambda: ops.op(d, shape), None) if not op.rounds)
    spec = programs.layout(d, shape, mesh)
    spec = jax.P(
        *(tuple(a for a in axes or () if a in mesh.explicit_axes) for axes in map(as_axes, spec))
    )

    def mixed(x, other, *extras):
        """Of the shape of x, by way of the inner op."""
        y = inner.fn(x, *extras).astype(np.float32)
        return small(other + (y if y.shape == x.shape else x * small(y.sum())))

    def scanned(x, other, *extras):
        def step(carry, scale):
            state, total = carry
            return (mixed(state, other * scale, *extras), total + 2 * state.sum(0)), state

        (last, total), seen = lax.scan(step, (x, jnp.zeros(shape[1:])), np.float32([1, -1, 2]))
        return last + total + seen[1]

    def looped(x, other, *extras):
        def step(carry):
            return carry[0] + 1, mixed(
                carry[1], lax.stop_gradient(other), *map(lax.stop_gradient, extras)
            )

        return x + lax.while_loop(lambda carry: carry[0] < 2, step, (0, lax.stop_gradient(x)))[1]

    def branched(x, other, *extras):
        return lax.cond(x.sum() > 0, lambda: mixed(x, other, *extras), lambda: other - x)

    def recomputed(*args):
        return jax.checkpoint(mixed)(*args)

    def called(*args):
        return jax.jit(mixed)(*args)

    def pinned(x, other, *extras):
        y = mixed(x, other, *extras)
        return y if jax.sharding.get_abstract_mesh().explicit_axes == () else jax.reshard(y, spec)

    wrapper = d.one(scanned, looped, branched, recomputed, called, pinned)
    return ops.Op(f"{wrapper.__name__}({inner.name})", wrapper, (shape, *inner.extras))


def as_axes(entry):
    return (entry,) if isinstance(entry, str) else entry


def graph(seed):
    d = RandomDraw(seed)
    mesh, shape = programs.draw_mesh(d), (0,) * 4
    while not 0 < math.prod(shape) <= LARGEST:
        shape = tuple(d.one(*ODD_SIZES) for _ in range(d.one(2, 2, 3, 3, 4)))
    args, shapes, steps = [programs.values(d, shape, "float32")], [shape], []
    count = d.one(10, 10, 10, d.int(10, 20), d.int(10, 50))
    while len(steps) < count:
        first = d.one(len(shapes) - 1, d.dim(shapes))
        op = nested(d, shapes[first], mesh) if d.int(0, 7) == 0 else ops.op(d, shapes[first])
        extras = [
            e if isinstance(e, np.ndarray) else programs.values(d, e, "float32") for e in op.extras
        ]
        result = (
            None if op.rounds else programs.shape_of(op.fn, np.zeros(shapes[first], "f4"), *extras)
        )
        if result is None or not result.ndim or not 0 < result.size <= LARGEST:
            continue
        sources = [("value", first)]
        for extra in extras:
            alike = [i for i, s in enumerate(shapes) if s == extra.shape and extra.dtype == "f4"]
            sources.append(("value", d.one(*alike)) if alike else ("argument", len(args)))
            args += [] if alike else [extra]
        steps.append((op, sources, d.int(0, 2) > 0 or "dot" in op.name or "conv" in op.name))
        shapes.append(result.shape)

    def fn(*given):
        found = {"argument": given, "value": [given[0]]}
        for op, sources, is_bounded in steps:
            y = op.fn(*(found[kind][index] for kind, index in sources)).astype(np.float32)
            found["value"].append(small(y) if is_bounded else y)
        used = {index for _, sources, _ in steps for kind, index in sources if kind == "value"}
        return [y for index, y in enumerate(found["value"]) if index not in used]

    names = [op.name for op, _, _ in steps]
    if d.int(0, 3) == 0 and programs.shape_of(programs.grad(d, fn, args)[0], *args):
        fn, names = programs.grad(d, fn, args)[0], [*names, "grad"]
    specs = [programs.layout(d, x.shape, mesh) for x in args]
    listed = " | ".join(name.partition("({")[0] for name in names)
    text = f"graph {seed}: {listed}, mesh {mesh.axis_sizes}"
    return programs.Program(f"{text} auto {mesh.auto_axes}", fn, args, specs, mesh, False)
