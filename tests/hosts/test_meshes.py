"""A mesh's first axes cross hosts or slices, and its last stay within one."""

import dataclasses
import itertools
from unittest import mock

import jax
import numpy as np
from absl.testing import parameterized

from sharding_rules import make_mesh
from sharding_rules.hosts import meshes


@dataclasses.dataclass(frozen=True)
class Chip:
    id: int
    slice_index: int
    process_index: int
    platform: str = "gpu"
    device_kind: str = "NVIDIA H100 80GB HBM3"
    coords: tuple = ()
    core_on_chip: int = 0


def gpus(hosts):
    """One process for each, and in no order."""
    chips = [Chip(n, n // 8, n) for n in range(8 * hosts)]
    return list(np.random.default_rng(0).permutation(np.array(chips, object)))


def tpus(slices):
    places = itertools.product(range(slices), itertools.product(range(2), range(2), range(4)))
    return [Chip(n, s, n // 4, "tpu", "TPU v5", xyz) for n, (s, xyz) in enumerate(places)]


class MeshTest(parameterized.TestCase):
    @parameterized.parameters(
        (gpus(2), (16,), [2]),
        (gpus(2), (2, 8), [2, 1]),
        (gpus(4), (2, 4, 4), [2, 2, 1]),
        (gpus(6), (2, 24), [2, 3]),
        (gpus(1), (2, 4), [1, 1]),
        (tpus(1), (2, 8), [1, 1]),
        (tpus(2), (32,), [2]),
        (tpus(2), (4, 4, 2), [2, 1, 1]),
    )
    def test_the_hosts_along_each_axis(self, devices, shape, expected):
        with mock.patch.object(meshes, "Mesh", lambda grid, *_, **__: grid):
            grid = make_mesh(shape, tuple("xyz"[: len(shape)]), devices=devices)
        self.assertCountEqual(grid.flat, devices)
        hosts = np.vectorize(lambda chip: chip.slice_index)(grid)
        changes = [np.count_nonzero(np.diff(hosts, axis=d), d).max() for d in range(len(shape))]
        self.assertEqual([1 + n for n in changes], expected)

    def test_on_one_host_it_is_jaxs(self):
        self.assertEqual(make_mesh((2, 4), ("x", "y")), jax.make_mesh((2, 4), ("x", "y")))

    @parameterized.parameters(
        ((4,), ("x",), None, "needs 4 devices, but there are 8"),
        ((12,), ("x",), sorted(gpus(2), key=lambda chip: chip.id)[:12], "these have 8, 4"),
        ((2, 4), "xy", None, "axis_names must be a tuple"),
        ((2, 4), ("x", "x"), None, "a name of its own"),
        ((16,), ("x",), None, "call jax.distributed.initialize"),
        ((2,), ("x",), gpus(1)[:1] * 2, "each device only once"),
        ((-1, 4), ("x", "y"), None, "integers above zero"),
    )
    def test_bad_input(self, shape, names, devices, message):
        with self.assertRaisesRegex(ValueError, message):
            make_mesh(shape, names, devices=devices)
