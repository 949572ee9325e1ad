import jax
import jax.numpy as jnp
import numpy as np
from absl.testing import parameterized
from jax import lax

from sharding_rules.analyses import known_indices
from sharding_rules.analyses.known_indices import Affine
from tests.rewrites.harness import body_of, like, view_of


def wrapped(i):
    return jnp.where(i < 0, i + 8, i)


class KnownIndicesTest(parameterized.TestCase):
    @parameterized.named_parameters(
        ("iota", lambda _: jnp.arange(8), Affine(0, (1,))),
        ("stepped", lambda _: jnp.arange(3, 19, 2), Affine(3, (2,))),
        ("numpy", lambda _: jnp.asarray(np.arange(8, 0, -1)), Affine(8, (-1,))),
        ("outer", lambda _: jnp.arange(3)[:, None] * 4 - jnp.arange(2), Affine(0, (4, -1))),
        ("split", lambda _: jnp.arange(12).reshape(3, 1, 4).T, Affine(0, (1, 0, 4))),
        ("never_negative", lambda _: wrapped(jnp.arange(8)), Affine(0, (1,))),
        ("always_negative", lambda _: wrapped(jnp.arange(8) - 8), Affine(0, (1,))),
        ("sometimes_negative", lambda _: wrapped(jnp.arange(8) - 1), None),
        ("argument", lambda i: jnp.arange(8) + i, None),
        ("squared", lambda _: jnp.arange(8) * jnp.arange(8), None),
        ("uneven", lambda _: jnp.asarray(np.int32([0, 1, 3])), None),
        ("wraps_round", lambda _: jnp.arange(200).astype(np.int8).astype(int), None),
        ("overflows", lambda _: jnp.arange(8) * 2**29, None),
        ("by_way_of_floats", lambda _: jnp.arange(8).astype(jnp.bfloat16).astype(int), None),
        ("merged", lambda _: jnp.broadcast_to(jnp.arange(4), (2, 4)).ravel(), None),
    )
    def test_an_array(self, fn, expected):
        view = view_of(fn, like((), dtype=np.int32))
        self.assertEqual(known_indices.of(view, view.body.outvars[0]), expected)

    @parameterized.product(reverse=[False, True], source=["xs", "carry", "saved"])
    def test_an_index_in_a_loop_has_the_value_that_it_has_when_run(self, reverse, source):
        def fn():
            xs = jnp.arange(1, 13, 2)
            if source == "saved":
                xs = lax.scan(lambda i, _: (i + 3, i), 2, length=6)[1]

            def step(i, x):
                return i - 5, 2 * (i if source == "carry" else x)

            return lax.scan(step, 40, xs, reverse=reverse)[1]

        body = body_of(view_of(fn))
        offset, _, per_row = known_indices.of(body, body.body.outvars[-1])
        np.testing.assert_array_equal(fn(), offset + per_row * np.arange(6))

    def test_the_row_of_an_outer_loop_is_not_taken_for_the_inner_ones(self):
        def fn():
            return lax.map(lambda i: lax.map(lambda j: i + j, jnp.arange(4)), jnp.arange(4))

        inner = body_of(body_of(view_of(fn)))
        self.assertIsNone(known_indices.of(inner, inner.body.outvars[0]))

    def test_each_column_is_known_by_itself(self):
        fn = jax.jit(lambda ids: jnp.stack([jnp.arange(8), ids, jnp.full(8, 5)], 1))
        view = view_of(fn, like((8,), dtype=np.int32))
        columns = known_indices.columns(view, view.body.outvars[0])
        self.assertEqual(columns, [Affine(0, (1,)), None, Affine(5, (0,))])
