"""Users' rules whose shards cooperate."""

import jax
import jax.numpy as jnp
import numpy as np
import pytest
from absl.testing import parameterized
from jax import P, lax

import sharding_rules
from sharding_rules import Factor, Kernel, Kind, Rule, RuleError, parallel_dims, shardable
from sharding_rules.testing import ConformanceTest, check_rule
from tests.helpers import FAST_LINKS, XY, abstract, collectives, floats

X = floats(8, 16)


def reaching(rows=lambda shards: [2]):
    return Factor(Kind.KERNEL, kernel=Kernel("halo", rows))


def stencil_rule(x, *, axis, width, wrap):
    dims = parallel_dims(x)
    dims[axis] = reaching(lambda shards: [width + 1])

    def local(shards, block):
        wide = shards.halo(dims[axis], block, axis, width, 1, fill=7, wrap=wrap)
        return lax.slice_in_dim(shards.bind(wide), width, -1, axis=axis)

    return Rule([dims], [dims], local)


@shardable(stencil_rule)
def stencil(x, *, axis, width, wrap):
    ends = [(width, 1) if dim == axis % x.ndim else (0, 0) for dim in range(x.ndim)]
    wide = jnp.pad(x, ends, "wrap") if wrap else jnp.pad(x, ends, constant_values=7)
    return x + lax.slice_in_dim(wide, 0, -width - 1, axis=axis) * lax.slice_in_dim(
        wide, width + 1, None, axis=axis
    )


def ring_rule(q, k, v):
    length = reaching(lambda shards: [0, *[k.shape[0] * (1 - 1 / shards)] * 2])
    dims = [length, Factor(Kind.WHOLE)]

    def local(shards, q, k, v):
        mixed = total = 0
        for step in range(shards.count(length)):
            k, v = (shards.rotate(length, x) if step else x for x in (k, v))
            weights = jnp.exp(q @ k.T)
            mixed, total = mixed + weights @ v, total + weights.sum(1, keepdims=True)
        return mixed / total

    return Rule([dims] * 3, [dims], local)


@shardable(ring_rule)
def ring_attention(q, k, v):
    return jax.nn.softmax(q @ k.T) @ v


def summing(x, axis, name, rows, ran):
    """A rule for `cumsum`, whose kernel claims to receive so many rows, and notes that it ran."""
    dims = parallel_dims(x)
    dims[axis] = Factor(Kind.KERNEL, kernel=Kernel(name, lambda shards: [rows], "all-gather"))

    def local(shards, block):
        ran.append(name)
        if not (axes := shards.axes(dims[axis])):
            return shards.bind(block)
        totals = lax.all_gather(block.sum(axis), axes, axis=axis)
        earlier = lax.broadcasted_iota(np.int32, totals.shape, axis) < shards.index(dims[axis])
        return shards.bind(block) + jnp.where(earlier, totals, 0).sum(axis, keepdims=True)

    return Rule([dims], [dims], local)


class UserKernelTest(ConformanceTest):
    @parameterized.product(axis=(0, -1), wrap=(False, True))
    def test_a_halo_wider_than_a_shard(self, axis, wrap):
        def fn(x):
            return stencil(x, axis=axis, width=3, wrap=wrap)

        self.assertConforms(fn, (X,), [P("y", "x")], P("y", "x"))

    @pytest.mark.slow
    def test_a_halo_under_every_layout(self):
        self.assertEqual(check_rule(lambda x: stencil(x, axis=0, width=1, wrap=False), X), 11)

    def test_only_the_halo_moves(self):
        with jax.set_mesh(self.mesh):
            x = abstract(self.mesh, (4096, 64), XY)
            found = collectives(lambda x: stencil(x, axis=0, width=2, wrap=False), x)
        self.assertEqual(found, {"collective-permute": 3 * 64 * 4})

    def test_ring_attention(self):
        args = [floats(16, 3, seed=seed) for seed in range(3)]
        self.assertConforms(ring_attention, args, [P(XY)] * 3, P(XY), transforms=("grad",))
        with jax.set_mesh(self.mesh):
            found = collectives(ring_attention, *jax.device_put(args, P(XY)))
        self.assertEqual(found, {"collective-permute": 2 * 14 * 3 * 4})

    @parameterized.parameters("max", "min")
    def test_partial_results_join_as_the_rule_says(self, combine):
        rows = Factor()
        rule = Rule([[rows, Factor(Kind.REDUCTION)]], [[rows]], combine=combine)
        fn = shardable(rule)(lambda x: getattr(x, combine)(1))
        self.assertConforms(fn, (X,), [P("x", "y")], P("x"))

    def test_a_primitive_with_a_halo_keeps_its_rule_in_a_schedule(self):
        def rule(x, *, axis, **_):
            dims = parallel_dims(x)
            dims[axis] = reaching(lambda shards: [x.shape[axis]])

            def local(shards, block):
                before = x.shape[axis] - block.shape[axis]
                wide = shards.bind(shards.halo(dims[axis], block, axis, before, 0))
                return lax.slice_in_dim(wide, before, None, axis=axis)

            return Rule([dims], [dims], local)

        with sharding_rules.register(lax.cumsum_p, rule):
            fn = lambda x: jnp.sin(jnp.cumsum(x * 2))  # noqa: E731
            self.assertConforms(fn, (floats(32),), [P(XY)], P(XY), transforms=("eager",))

    @parameterized.named_parameters(
        ("name", lambda: Kernel(3), "Kernel's name must be a string"),
        ("rows", lambda: Kernel("halo", [2]), "Kernel's rows must be a function"),
        ("collective", lambda: Kernel("halo", collective="send"), "must be one of .*all-gather"),
    )
    def test_a_bad_kernel(self, make, message):
        self.assertRaisesRegex(RuleError, message, make)

    @parameterized.named_parameters(
        ("rows", dict(rows=lambda shards: 2), "rows of the Kernel 'halo' gives must be"),
        ("width", dict(halo=(0, -1, 1)), "widths of zero or more"),
        ("dim", dict(halo=(1, 1, 1)), r"dim 1 of shape \(2,\)"),
        ("fraction", dict(halo=(0, 0.5, 1)), "are integers"),
        ("untrimmed", dict(halo=(0, 1, 1)), r"blocks of shapes \[\(2,\)\], but it gave \[\(4,\)\]"),
        ("combine", dict(combine="owner"), "combines by 'owner'"),
    )
    def test_a_bad_rule(self, changes, message):
        factor = reaching(changes.get("rows", lambda shards: [0]))

        def local(shards, block):
            return shards.halo(factor, block, *changes.get("halo", (0, 0, 0)))

        fn = shardable(Rule([[factor]], [[factor]], local, changes.get("combine", "sum")))(jnp.sin)
        with jax.set_mesh(self.mesh), self.assertRaisesRegex(RuleError, message):
            fn(jax.device_put(np.ones(16, np.float32), P(XY)))

    def test_the_fastest_variant_is_reported_and_runs(self):
        self.enter_context(sharding_rules.mode("resolve", machine=FAST_LINKS))
        ran = []

        def rule(x, *, axis, **_):
            return tuple(
                summing(x, axis, name, rows, ran) for name, rows in (("slow", 20), ("fast", 3))
            )

        fn, x = lambda x: lax.cumsum(x, 1), floats(64, 256)
        with sharding_rules.register(lax.cumsum_p, rule):
            self.assertConforms(fn, (x,), [P("x", "y")], P("x", "y"), transforms=())
            with jax.set_mesh(self.mesh):
                (row,) = sharding_rules.explain(fn, jax.device_put(x, P("x", "y"))).rows
        self.assertEqual((row.method, set(ran)), ("fast", {"fast"}))
        self.assertStartsWith(row.reason, "By a faster variant")

    def test_check_rule_tries_a_variant_that_no_schedule_takes(self):
        def rule(x, *, axis, **_):
            yield summing(x, axis, "right", 1, [])
            wrong = summing(x, axis, "wrong", 2, [])
            yield Rule(wrong.operands, wrong.results, lambda shards, block: shards.bind(block))

        with sharding_rules.register(lax.cumsum_p, rule):
            with self.assertRaisesRegex(AssertionError, r"f32\[8,16@x\].*under variant 1"):
                check_rule(lambda x: lax.cumsum(x, 1), X)

    def test_an_array_on_the_mesh_that_the_rule_does_not_name(self):
        def scaled(x, scale):
            return shardable("m n -> m n")(lambda x: x * scale)(x)

        with jax.set_mesh(self.mesh):
            args = jax.device_put((X, np.float32(2)), (P("x", "y"), P()))
            for fn in (scaled, jax.jit(scaled), shardable("m n -> m n")(jnp.multiply)):
                self.assertRaisesRegex(RuleError, "that its rule does not name", fn, *args)

    def test_something_that_is_no_rule(self):
        self.assertRaisesRegex(TypeError, "A rule is a string .* but got 3", shardable, 3)
