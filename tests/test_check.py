"""`python -m sharding_rules check` reaches every kernel and rewrite, and can fail."""

import contextlib
import io
import os
from unittest import mock

import jax
import pytest
from absl.testing import parameterized

import sharding_rules
from benchmarks import cudnn_stand_in
from sharding_rules.check import programs, running
from sharding_rules.kernels import collectives
from sharding_rules.rewrites import loops_apart, table
from tests.helpers import JOIN, in_two_processes, python

CHECK = "-m", "sharding_rules", "check"
KERNELS = (
    "halo", "edge exchange", "masked read", "masked write", "prefix", "merge", "counting",
    "four steps", "triangles", "panels", "turns", "known rows", "split groups", "ring",
    "all-gather", "all-reduce", "all-to-all", "reduce-scatter",
)  # fmt: skip


def checked(*names):
    families = [each for each in programs.families(8) if any(n in each.name for n in names)]
    with contextlib.redirect_stdout(io.StringIO()) as printed:
        is_passed = running.check(families, running.mesh_of_all())
    return is_passed, printed.getvalue()


class CheckTest(parameterized.TestCase):
    @pytest.mark.slow
    def test_the_programs_take_every_rewrite_and_kernel(self):
        mesh = running.mesh_of_all()
        rewrites, methods = set(), set()
        with sharding_rules.enable(), jax.set_mesh(mesh), cudnn_stand_in.installed():
            for family in programs.families(8):
                args = running.placed(family, mesh)
                with running.settings_for(family, args):
                    report = sharding_rules.explain(family.fn, *args)
                rewrites.update(each.name for each in report.rewrites if not each.obstacle)
                methods.update(part for row in report.rows for part in row.method.split(" + "))
        names = [each.name for each in (*table.REWRITES, *table.LAST)]
        self.assertContainsSubset([*names, loops_apart.NAME, "tiles", "recomputation"], rewrites)
        self.assertContainsSubset(KERNELS, methods)

    @pytest.mark.slow
    def test_the_programs_of_cudnn_pass_with_its_stand_in(self):
        with cudnn_stand_in.installed():
            self.assertIn("3 of 3 ok", checked("cudnn")[1])

    @parameterized.parameters(
        (lambda x, *_: x, "wrong: pooling"), (mock.Mock(side_effect=OSError), "error: pooling")
    )
    def test_a_broken_collective_is_named(self, permute, expected):
        with mock.patch.object(collectives, "permute", permute):
            is_passed, printed = checked("pooling", "random")
        jax.clear_caches()
        self.assertFalse(is_passed)
        self.assertRegex(printed.splitlines()[-1], f"^1 of 2 ok in .* s; {expected}; 8 x cpu")
        self.assertFalse(sharding_rules.is_enabled())

    @pytest.mark.slow
    def test_in_two_processes_of_three_devices(self):
        first, second = in_two_processes(*CHECK, "--distributed", JOIN, devices=3)
        self.assertEqual((first.returncode, second.returncode), (0, 0), first.stderr[-3000:])
        self.assertRegex(first.stdout, r"\[ 1/34\] reshards +")
        self.assertRegex(
            first.stdout, "31 of 34 ok .* skipped: cudnn ring.* 6 x cpu .* processes 2"
        )
        self.assertNotIn("reshards", second.stdout)

    @parameterized.parameters(
        (["absent"], "2", "no family has absent in its name"),
        ([], "1", "needs two devices or more"),
        (["--distributed", "sorts"], "2", "--distributed takes nothing, or HOST:PORT"),
    )
    @pytest.mark.slow
    def test_bad_use_gets_one_line(self, words, devices, message):
        run = python(*CHECK, *words, env=os.environ | {"JAX_NUM_CPU_DEVICES": devices})
        self.assertEqual(run.returncode, 1)
        self.assertIn(message, run.stderr.splitlines()[-1])
