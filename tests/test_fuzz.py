import pytest
from absl.testing import absltest

from tests.helpers import python


@pytest.mark.slow
class FuzzTest(absltest.TestCase):
    def test_seeded_chains_of_ops(self):
        run = python("-m", "tests.fuzz", "--programs", 60, "--seed", 1000)
        self.assertEqual(run.returncode, 0, run.stdout + run.stderr)
        self.assertRegex(run.stdout, r"60 programs: .*'right, and stock refuses it': \d\d")

    def test_seeded_graphs_under_random_schedules(self):
        run = python("-m", "tests.fuzz", "--kind", "graphs", "--programs", 12, "--seed", 1000)
        self.assertEqual(run.returncode, 0, run.stdout + run.stderr)
        self.assertRegex(run.stdout, r"12 programs: .*'right, and stock refuses it': ([6-9]|1\d)")

    def test_seeded_programs_with_rewrites_forced(self):
        run = python("-m", "tests.fuzz", "--kind", "rewrites", "--programs", 30, "--seed", 1000)
        self.assertEqual(run.returncode, 0, run.stdout + run.stderr)
        self.assertRegex(run.stdout, r"30 programs: .*'right, and stock refuses it': \d\d")

    def test_seeded_programs_in_contexts(self):
        run = python("-m", "tests.fuzz", "--kind", "contexts", "--programs", 30, "--seed", 1000)
        self.assertEqual(run.returncode, 0, run.stdout + run.stderr)
        self.assertRegex(run.stdout, r"30 programs: .*'right, and stock refuses it': \d\d")
