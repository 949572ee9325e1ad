import concurrent.futures
import os
import threading
import traceback
import warnings

import jax
import jax.numpy as jnp
import numpy as np
from absl.testing import parameterized
from jax import P, lax

from sharding_rules import GatherWarning, ShardingTypeError, mode
from tests.helpers import XY, MeshTest, abstract, floats, python


def sort(x):
    return jnp.sort(x)


def pool(x):
    return lax.reduce_window(x, -np.inf, lax.max, (1, 3), (1, 1), "SAME")


class StrictTest(MeshTest):
    def setUp(self):
        super().setUp()
        self.enter_context(mode("strict"))
        self.x = self.f32((2048, 2048), "x", "y")

    def test_the_error_names_the_line_and_the_fix(self):
        with self.assertRaises(ShardingTypeError) as caught:
            jax.eval_shape(sort, self.x)
        self.assertEqual(
            str(caught.exception),
            f"sort at test_modes.py:{sort.__code__.co_firstlineno + 1} needs dim 1 of "
            "f32[2048@x,2048@y] whole, "
            "and strict mode forbids moving it (1.5 MiB per device).\n"
            "Reshard first: jax.reshard(x, P(('x', 'y'), None))",
        )
        self.assertSpec(jax.eval_shape(lambda x: sort(jax.reshard(x, P(XY, None))), self.x), P(XY))

    @parameterized.named_parameters(
        ("local_slice", lambda x: lax.select(jnp.eye(2048, dtype=bool), x, x)),
        ("halo", pool),
        ("reduction", lambda x: x @ jax.reshard(jnp.ones((2048, 8)), P("y"))),
        ("masked_read", lambda x: lax.dynamic_slice_in_dim(x, 5, 16, 1)),
        ("prefix", lambda x: jnp.cumsum(x, 1)),
        ("carry_from_zeros", lambda x: lax.fori_loop(0, 2, lambda _, c: c + x, jnp.zeros(x.shape))),
        ("out_sharding", lambda x: x.reshape(-1, out_sharding=P(XY))),
    )
    def test_allowed(self, fn):
        self.assertSpec(jax.eval_shape(jax.grad(lambda x: fn(x).sum()), self.x), P("x", "y"))

    @parameterized.named_parameters(
        (
            "no_longer_divides",
            lambda x: x[:, 1:],
            "shards of y on dim 1 of f32.* do not fit the result",
        ),
        ("operands_disagree", lambda x: x + x.T, "the operands disagree"),
        ("broadcast", lambda x: jnp.where(x[0] > 0, x.T, 0), "the operands disagree"),
        ("stock_would_gather_silently", jnp.fft.fft, "fft at .* needs dim 1"),
        ("under_vmap", jax.vmap(sort), "sort at .* needs dim 0"),
        ("under_grad", jax.grad(lambda x: x[:, 1:].sum()), "slice at"),
        ("scan", lambda x: lax.map(jnp.sin, x), "A scan steps through dim 0"),
    )
    def test_forbidden(self, fn, message):
        with self.assertRaisesRegex(ShardingTypeError, f"(?s){message}.*per device.*Reshard first"):
            jax.eval_shape(fn, self.x)

    def test_a_constraint_stays_an_assertion(self):
        with self.assertRaisesRegex(AssertionError, "acts as an assert"):
            jax.eval_shape(lambda x: lax.with_sharding_constraint(x, P("y")), self.x)

    def test_the_traceback_ends_at_the_users_line(self):
        try:
            jax.jit(sort)(self.put(floats(8, 8), "x", "y"))
        except ShardingTypeError as error:
            frames = [
                f for f in traceback.extract_tb(error.__traceback__) if "/jax/" not in f.filename
            ]
            self.assertEqual(frames[-1].line, "return jnp.sort(x)")
        else:
            self.fail("Nothing was raised.")


class ModeTest(MeshTest):
    def test_no_cached_trace_crosses_a_mode(self):
        fn, x = jax.jit(sort), self.put(floats(8, 8), "x", "y")
        for _ in range(2):
            fn(x)
            with mode("strict"), self.assertRaisesRegex(ShardingTypeError, "strict mode"):
                fn(x)
            with mode("off"), self.assertRaisesRegex(ShardingTypeError, "must be unsharded"):
                fn(x)

    def test_a_mode_can_be_entered_again(self):
        strict, x = mode("strict"), self.f32((8, 8), "x", "y")
        for _ in range(2):
            with strict:
                with strict:
                    pass
                self.assertRaises(ShardingTypeError, jax.eval_shape, jnp.sort, x)
            jax.eval_shape(jnp.sort, x)

    def test_threads_trace_at_once_in_different_modes(self):
        barrier, mesh = threading.Barrier(3), self.mesh

        def outcome(name):
            def fn(x):
                barrier.wait(60)
                return sort(x)

            with jax.set_mesh(mesh), mode(name):
                try:
                    return jax.eval_shape(fn, self.f32((8, 8), "x", "y")).sharding.spec
                except ShardingTypeError as error:
                    return "strict mode" in str(error)

        with concurrent.futures.ThreadPoolExecutor(3) as pool:
            self.assertEqual(
                list(pool.map(outcome, ["resolve", "strict", "off"])), [P("x", "y"), True, False]
            )

    def signal(self, size):
        """The four shards do not divide it twice, so an fft must gather it."""
        return abstract(self.mesh, (size + 4,), "y", dtype=jnp.complex64)

    def test_a_large_gather_warns_once_for_each_line(self):
        def fn(x, y):
            first = jnp.fft.fft(x)
            return first, jnp.fft.fft(y)

        with warnings.catch_warnings(record=True, action="always") as caught:
            for size in (2**24, 2**25):
                jax.jit(fn).lower(*[self.signal(size)] * 2)
        start = fn.__code__.co_firstlineno
        found = [(w.category, w.filename, w.lineno - start) for w in caught]
        self.assertEqual(found, [(GatherWarning, __file__, 1), (GatherWarning, __file__, 2)])
        self.assertStartsWith(
            str(caught[0].message), "fft of c64[16777220@y] gathers 96 MiB onto each device."
        )

    def test_the_limit_can_be_set(self):
        with warnings.catch_warnings(action="error"):
            jax.jit(lambda x: jnp.fft.fft(x)).lower(self.signal(1024))
            with mode("resolve", warn_bytes=1000), self.assertRaises(GatherWarning):
                jax.jit(lambda x: jnp.fft.fft(x)).lower(self.signal(1024))

    def test_an_unknown_mode_lists_the_valid_ones(self):
        with self.assertRaisesWithLiteralMatch(
            ValueError, "Unknown mode 'lax'. The modes are 'resolve', 'strict' and 'off'."
        ):
            mode("lax")

    def test_the_environment_sets_the_mode_of_the_process(self):
        code = "import sharding_rules.install; print(sharding_rules.settings.current().mode)"
        good, bad = (
            python("-c", code, env={**os.environ, "SHARDING_RULES_MODE": name})
            for name in ("strict", "on")
        )
        self.assertEqual(good.stdout, "strict\n")
        self.assertIn("Unknown mode 'on' in SHARDING_RULES_MODE", bad.stderr)
