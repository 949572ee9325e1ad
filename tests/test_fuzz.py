from absl.testing import absltest

from tests.helpers import python


class FuzzTest(absltest.TestCase):
    def test_a_seeded_batch_of_random_programs(self):
        run = python("-m", "tests.fuzz", "--programs", 60, "--seed", 1000)
        self.assertEqual(run.returncode, 0, run.stdout + run.stderr)
        self.assertRegex(run.stdout, r"60 programs: .*'right, and stock refuses it': \d\d")
