import pytest
from absl.testing import parameterized

from tests.helpers import python


@pytest.mark.slow
class FuzzTest(parameterized.TestCase):
    @parameterized.named_parameters(
        ("chains", "chains", 60, r"\d\d"),
        ("graphs", "graphs", 12, r"([6-9]|1\d)"),
        ("contexts", "contexts", 30, r"\d\d"),
        ("rewrites", "rewrites", 30, r"\d\d"),
    )
    def test_seeded(self, kind, count, refused):
        run = python("-m", "tests.fuzz", "--kind", kind, "--programs", count, "--seed", 1000)
        self.assertEqual(run.returncode, 0, run.stdout + run.stderr)
        self.assertRegex(run.stdout, rf"{count} programs: .*and stock refuses it': {refused}")
