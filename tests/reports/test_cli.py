import pathlib
import tempfile

from absl.testing import absltest

from tests.helpers import python

SCRIPT = """
import sys
import jax
import jax.numpy as jnp
import neighbour

jax.config.update("jax_num_cpu_devices", 8)
jax.set_mesh(jax.make_mesh((8,), ("x",)))
x = jnp.ones((8, 8), out_sharding=jax.P("x"))
print(jnp.cumsum(x, 0).sum(), __name__, sys.argv[1:])
sys.exit(neighbour.STATUS)
"""


class CommandLineTest(absltest.TestCase):
    def script(self, text):
        folder = pathlib.Path(self.enter_context(tempfile.TemporaryDirectory()))
        (folder / "neighbour.py").write_text("STATUS = 3")
        (folder / "train.py").write_text(text)
        return folder / "train.py"

    def test_run_passes_on_arguments_and_status_and_reports(self):
        run = python(
            "-m", "sharding_rules", "run", "--report", self.script(SCRIPT), "--report", "a b"
        )
        self.assertEqual(run.returncode, 3, run.stderr)
        self.assertStartsWith(
            run.stdout, "288.0 __main__ ['--report', 'a b']\nEach device receives"
        )
        self.assertRegex(run.stdout, r"(?s)== jit.cumsum. ==\nTime.*== jit._reduce_sum. ==\nTime")
        self.assertRegex(run.stdout, r"56 B +train.py:10 +cumsum +all-to-all")

    def test_a_scripts_error_shows_its_own_frames(self):
        run = python("-m", "sharding_rules", "run", self.script("raise KeyError('lost')"))
        self.assertEqual(run.returncode, 1)
        self.assertRegex(
            run.stderr, r"(?s)^Traceback[^\n]*\n  File [^\n]*train.py.*KeyError: 'lost'"
        )

    def test_a_missing_script_gets_one_line(self):
        run = python("-m", "sharding_rules", "run", "absent.py")
        self.assertEqual(
            (run.returncode, run.stderr), (1, "sharding_rules: no such script: absent.py\n")
        )

    def test_rules(self):
        self.assertRegex(
            python("-m", "sharding_rules", "rules").stdout, r"\nsort +Rows are independent"
        )
