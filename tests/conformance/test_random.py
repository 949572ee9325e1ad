import jax
import jax.numpy as jnp
import numpy as np
from absl.testing import parameterized
from jax import P, random

from sharding_rules.testing import ConformanceTest
from tests.helpers import XY, floats

BOTH = P("x", "y")


def key():
    return random.key(7)


class RandomTest(ConformanceTest):
    @parameterized.named_parameters(
        (
            "dropout",
            lambda x: jax.lax.select(random.bernoulli(key(), 0.5, x.shape), x, 0 * x),
            BOTH,
        ),
        ("noise", lambda x: x + random.normal(key(), x.shape), BOTH),
        (
            "a_key_for_each_row",
            lambda x: jax.vmap(random.bernoulli)(random.split(key(), 8), x),
            BOTH,
        ),
        (
            "bounds_that_disagree",
            lambda x: random.uniform(key(), (8, 8), minval=x[:, :8], maxval=x[:, 8:].T + 9),
            None,
        ),
        ("categorical", lambda x: random.categorical(key(), x), P("x")),
        (
            "categorical_without_replacement",
            lambda x: random.categorical(key(), x, shape=(2, 8), replace=False),
            None,
        ),
        ("permutation", lambda x: random.permutation(key(), x), BOTH),
        (
            "independent_permutations",
            lambda x: random.permutation(key(), x, 1, independent=True),
            BOTH,
        ),
        ("choice", lambda x: random.choice(key(), x, (4,), p=jax.nn.softmax(x[:, 0])), None),
        (
            "choice_without_replacement",
            lambda x: random.choice(key(), x, (4,), replace=False),
            None,
        ),
        ("gamma", lambda x: random.gamma(key(), x + 1), None),
        ("poisson", lambda x: random.poisson(key(), x), None),
        ("dirichlet", lambda x: random.dirichlet(key(), x + 1), None),
        (
            "multivariate_normal",
            lambda x: random.multivariate_normal(key(), x, x.T @ x + jnp.eye(16)),
            None,
        ),
        ("fold_in", lambda x: jax.vmap(random.fold_in, (None, 0))(key(), jnp.argmax(x, 1)), P("x")),
    )
    def test_same_numbers_as_one_device(self, fn, out_spec):
        self.assertConforms(fn, (abs(floats(8, 16)),), [BOTH], out_spec, transforms=("eager",))

    def test_out_sharding_that_names_an_axis_for_a_unit_dim(self):
        def fn(x):
            spec = None if jax.sharding.get_abstract_mesh().empty else BOTH
            return random.bernoulli(key(), 0.5, (len(x), 1), out_sharding=spec)

        self.assertConforms(fn, (floats(8),), [P("x")], P("x"))

    def test_keys_sharded_on_their_data(self):
        data = np.arange(16, dtype=np.uint32).reshape(8, 2)
        self.assertConforms(
            lambda d: jax.vmap(random.bits)(random.wrap_key_data(d)), (data,), [P("y", "x")]
        )

    def test_sharded_keys(self):
        self.assertConforms(
            jax.vmap(random.split), (random.split(key(), 8),), [P(XY)], P(XY), transforms=("eager",)
        )
