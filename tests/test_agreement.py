"""Two processes that would schedule a program differently raise, and do not hang."""

import pytest
from absl.testing import absltest

from tests.helpers import JOIN, JOINING, in_two_processes

WORKER = """
import os, numpy as np
import sharding_rules, sharding_rules.install
from jax.experimental.multihost_utils import sync_global_devices

index = jax.process_index()
mesh = jax.make_mesh((2,), ("x",))
x = jax.device_put(np.ones(8, np.float32), jax.NamedSharding(mesh, jax.P("x")))


def total(x):
    return x.sum()


def in_turn(name, action):
    for turn in range(2):
        if turn == index:
            try:
                action()
                print(name, "passes")
            except sharding_rules.ScheduleError as error:
                print(name, " ".join(str(error).split()))
        with sharding_rules.mode("off"):
            sync_global_devices(f"{name} {turn}")


def lower(fn, **settings):
    with sharding_rules.mode("resolve", **settings):
        jax.jit(fn).lower(x)


if index == 0:
    with sharding_rules.mode("resolve", machine="l4"):
        sharding_rules.explain(total, x, compiled=True)
    lower(jax.numpy.max)
in_turn("stray:", lambda: lower(total))
in_turn("mended:", lambda: lower(total, machine="cpu"))
in_turn("another:", lambda: lower(total, machine="v5p"))
in_turn("typed:", lambda: lower(jax.numpy.min, machine="cpu", schedule=bool(index)))
in_turn("limit:", lambda: lower(jax.numpy.sin, machine="cpu", memory_limit=2**30 + index))
os.environ["XLA_CLIENT_MEM_FRACTION"] = ["0.5", "0.25"][index]
in_turn("pool:", lambda: lower(jax.numpy.cos, machine="h100"))
with sharding_rules.mode("resolve", machine="cpu"):
    print("total:", jax.jit(total)(x))
"""


class AgreementTest(absltest.TestCase):
    @pytest.mark.slow
    def test_the_later_process_names_what_differs(self):
        machines = [{"SHARDING_RULES_MACHINE": name} for name in ("cpu", "h100")]
        runs = in_two_processes("-c", JOINING + WORKER, JOIN, devices=1, environments=machines)
        first, second = (run.stdout for run in runs)
        self.assertEqual(first.count("passes"), 6)
        self.assertIn(
            "stray: Process 1 would schedule jit(total) otherwise than process 0, and the job "
            "would hang: machine.name is 'h100' here, and 'cpu' there Give",
            second,
        )
        self.assertIn("mended: passes", second)
        self.assertIn("another: passes", second)
        self.assertRegex(second, "typed: .* schedule is True here, and False there")
        self.assertRegex(second, "limit: .* memory_limit is 1073741825.0 here")
        self.assertRegex(second, f"pool: .* machine.usable_memory is {20 * 2**30}.0 here")
        for output in (first, second):
            self.assertIn("total: 8.0", output)
