"""A program costs the same however it is spelled. Each seed draws another spelling."""

import random

import jax
import jax.numpy as jnp
import numpy as np
import pytest
from absl.testing import parameterized
from jax import lax

import sharding_rules
from tests.helpers import XY
from tests.rewrites.harness import like


class Speller:
    """Writes an op in one of several ways that mean the same. With no seed, in the first."""

    def __init__(self, seed):
        self._random = random.Random(seed)
        self._is_plain = seed is None

    def one(self, *ways):
        return ways[0] if self._is_plain else self._random.choice(ways)

    def call(self, fn, *args):
        return self.one(fn, jax.jit(fn), jax.checkpoint(fn), jax.jit(jax.checkpoint(fn)))(*args)

    def value(self, x):
        return self.one(lambda x: x, lax.stop_gradient, jax.jit(lambda x: x))(x)

    def scalar(self, number):
        return self.one(np.float32, float, jnp.float32)(number)

    def either_way(self, op, a, b):
        return op(*self.one((a, b), (b, a)))

    def arange(self, size):
        return self.one(jnp.arange, np.arange, lambda n: lax.iota(np.int32, n))(size)

    def fold(self, join, start, term, xs):
        def step(total, x):
            return self.either_way(join, self.value(total), self.call(term, x))

        return self.one(
            lambda: lax.scan(lambda total, x: (step(total, x), None), start, xs)[0],
            lambda: lax.fori_loop(0, len(xs), lambda i, total: step(total, xs[i]), start),
            lambda: lax.scan(lambda t, i: (step(t, xs[i]), None), start, self.arange(len(xs)))[0],
        )()

    def map(self, fn, xs):
        def write(i, out):
            return out.at[i].set(self.call(fn, xs[i]))

        return self.one(
            lambda: lax.map(lambda x: self.call(fn, x), xs),
            lambda: lax.map(lambda i: self.call(fn, xs[i]), self.arange(len(xs))),
            lambda: lax.fori_loop(0, len(xs), write, jnp.zeros_like(xs)),
        )()


def summed(s, xs, w):
    return s.fold(jnp.add, s.scalar(0), lambda x: jnp.tanh(x @ w).sum(), s.value(xs))


def greatest(s, xs, w):
    return s.fold(jnp.maximum, s.scalar(-np.inf), lambda x: jnp.tanh(x @ w).sum(), xs)


def mapped(s, xs, w):
    return s.call(lambda xs: s.map(lambda x: jnp.tanh(x @ w), xs), xs)


def middle(s, x):
    ordered = s.value(s.call(jnp.sort, s.either_way(jnp.multiply, x, s.scalar(2))))
    return s.call(lambda y: y[len(y) // 2], ordered)


def norm(s, g):
    flat = s.value(s.call(s.one(jnp.ravel, lambda g: g.reshape(-1)), g))
    return s.call(lambda v: s.either_way(jnp.multiply, v, jnp.sin(v)).sum(), flat)


def labelled(s, x, labels):
    return s.call(lambda x, rows: x[s.value(rows), labels], x, s.arange(len(x))).sum()


def paged(s, q, cache, pages):
    def attend(keys):
        scores = s.either_way(jnp.multiply, jnp.einsum("bd,btd->bt", q, keys), s.scalar(0.1))
        return jnp.einsum("bt,btd->bd", s.call(jax.nn.softmax, scores), s.value(keys))

    return s.call(attend, s.call(lambda c: c[pages].reshape(len(q), -1, 512), cache))


ROWS = like((8192, 63, 63), XY), like((63, 63))
CACHE = like((4, 512)), like((4096, 128, 512), None, XY), like((4, 512), dtype=np.int32)


class RespellingTest(parameterized.TestCase):
    @parameterized.named_parameters(
        ("sum", summed, ROWS),
        ("maximum", greatest, ROWS),
        ("map", mapped, ROWS),
        ("rank", middle, [like((2**27,), XY)]),
        ("norm", norm, [like((32, 128, 32768), None, None, XY)]),
        ("labels", labelled, [like((2**16, 4099), XY), like((2**16,), XY, dtype=np.int32)]),
        ("pages", paged, CACHE),
    )
    @pytest.mark.slow
    def test_the_cost_is_the_same(self, program, args):
        def report(seed):
            with sharding_rules.mode("resolve", machine="h100"):
                return sharding_rules.explain(lambda *xs: program(Speller(seed), *xs), *args)

        plain = report(None)
        self.assertLess(plain.total_bytes, 2**20)
        for seed in range(8):
            respelled = report(seed)
            self.assertEqual(respelled.total_bytes, plain.total_bytes, seed)
            self.assertBetween(respelled.seconds / plain.seconds, 0.95, 1.05, seed)
