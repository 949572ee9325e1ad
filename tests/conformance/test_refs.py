"""Reads and writes of a sharded ref, against those of an array."""

import jax
import jax.numpy as jnp
import numpy as np
from absl.testing import parameterized
from jax import P, lax

from sharding_rules.testing import ConformanceTest, assert_same_values
from tests.helpers import XY, MeshTest, collectives, floats

X, IDS, BOTH = floats(8, 16), np.array([5, 0, 7, 2], np.int32), P("x", "y")

INDICES = {
    "everything": lambda ids: ...,
    "row": lambda ids: 3,
    "traced_row": lambda ids: ids[0],
    "half": lambda ids: (slice(None), slice(8, None)),
    "uneven": lambda ids: (slice(1, 4), slice(2, 9)),
    "strided": lambda ids: (slice(None), slice(None, None, 2)),
    "rows": lambda ids: ids,
    "points": lambda ids: (ids, ids),
}


class RefTest(ConformanceTest):
    @parameterized.product(name=list(INDICES), specs=([BOTH, P()], [P(None, "y"), P("x")]))
    def test_reads_and_writes(self, name, specs):
        def fn(x, ids):
            ref, at = jax.new_ref(x), INDICES[name](ids)
            part = ref[at]
            old = jax.ref.swap(ref, at, jnp.ones(part.shape) * ids.max())
            jax.ref.addupdate(ref, at, jnp.flip(part) * old)
            self.assertEqual(jax.typeof(ref[...]), jax.typeof(x))
            return part, ref[...]

        # Even on one device, jax 0.10 cannot transpose the write of a constant.
        transforms = ["eager"] + ["grad"] * (jax.__version_info__ >= (0, 11))
        self.assertConforms(fn, (X, IDS), specs, transforms=transforms)

    @parameterized.parameters("everything", "row", "half", "uneven", "rows")
    def test_a_read_has_the_type_of_an_arrays(self, name):
        def fn(x, ids):
            return jax.new_ref(x)[INDICES[name](ids)], x[INDICES[name](ids)]

        with jax.set_mesh(self.mesh):
            from_ref, from_array = jax.eval_shape(fn, *jax.device_put((X, IDS), (BOTH, P("x"))))
        self.assertEqual(from_ref.sharding, from_array.sharding)

    def test_a_view_of_a_view(self):
        def fn(x, ids):
            ref = jax.new_ref(x)
            ref.at[2:6][:, ids] = ref.at[:, 4:8][ids]
            return ref[...], ref.at[1:, :][2:, ::2]

        # jax 0.10 has no eager `Ref.at`, even on one device.
        self.assertConforms(jax.jit(fn), (X, IDS), [BOTH, P("x")], transforms=("eager",))

    def test_in_a_loop_and_under_vmap(self):
        def fn(x):
            ref = jax.new_ref(x)

            def step(i, _):
                ref[i] = ref[i - 1] + ref[i]

            lax.fori_loop(1, 8, step, None)
            return ref[...]

        self.assertConforms(fn, (X,), [BOTH], BOTH, transforms=("eager", "vmap"))


class InPlaceTest(MeshTest):
    def test_a_write_to_a_cache_moves_nothing_and_copies_nothing(self):
        def write(cache, token, position):
            cache[:, position] = token

        x = floats(8, 4096)
        cache, token = jax.new_ref(self.put(x, "x", "y")), self.put(np.ones(8, np.float32), "x")
        self.assertEmpty(collectives(write, cache, token, 5))
        memory = jax.jit(write).lower(cache, token, 5).compile().memory_analysis()
        self.assertLess(memory.temp_size_in_bytes, x.nbytes / 80)
        jax.jit(write)(cache, token, 2000)
        assert_same_values(cache[...], np.where(np.arange(4096) == 2000, 1, x))

    def test_a_ref_keeps_its_sharding_whatever_is_written(self):
        ref = jax.new_ref(self.put(X, "x", "y"))
        ref[...] = self.put(X + 1, XY)
        ref[...] += self.put(X, None, "x")
        self.assertSpec(ref[...], BOTH)
        assert_same_values(ref[...], 2 * X + 1)
