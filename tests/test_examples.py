"""The examples, the benchmarks' command, and the code in the docs."""

import doctest
import json
import os
import pathlib
import re
import tempfile

import pytest
from absl.testing import parameterized

import sharding_rules
from sharding_rules.reports import catalogue
from tests.helpers import JOIN, JOINING, ROOT, in_two_processes, needs_flax, python

PAGES = [ROOT / "README.md", ROOT / "CONTRIBUTING.md", *sorted((ROOT / "docs").glob("*.md"))]
GUIDE = ROOT / "docs/many-hosts.md"


@pytest.mark.slow
class ExampleTest(parameterized.TestCase):
    def output(self, *args):
        run = python(*args)
        self.assertEqual(run.returncode, 0, run.stderr[-3000:])
        return run.stdout

    def test_digits(self):
        printed = self.output("examples/digits.py", "--steps", 200)
        self.assertRegex(printed, r"(?s)Stock JAX refuses.*conv, VALID +f32\[360@\(x,y\),6,6,32\]")
        self.assertGreater(float(re.search(r"accuracy: ([\d.]+)%", printed)[1]), 95)

    def test_two_processes(self):
        printed = self.output("examples/two_processes.py")
        first, second = re.findall(r"matches one device with program (\w+)", printed)
        self.assertEqual(first, second)

    def test_finetune(self):
        printed = self.output("-m", "examples.finetune", "--tiny", "--memory", 1.5)
        self.assertRegex(printed, r"layers.up': +P\(.*'[xy]'.*# float32\[2,64,256\]")
        self.assertEndsWith(printed, "The losses and the text match one device's.\n")

    def test_experts(self):
        self.assertRegex(self.output("examples/experts.py"), "losses match one device's")

    def test_pallas_kernel(self):
        self.assertIn("holds under all 55 layouts", self.output("examples/pallas_kernel.py"))

    @needs_flax()
    def test_vit_report(self):
        self.assertRegex(
            self.output("-m", "examples.vit_report"), r"costliest line is transformers.py:\d+"
        )

    def test_benchmarks(self):
        out = pathlib.Path(self.enter_context(tempfile.TemporaryDirectory()))
        self.output(
            "-m",
            "benchmarks",
            "--suite",
            "ops",
            "overhead",
            "--match",
            "read a token",
            "eager",
            "--seconds",
            0,
            "--out",
            out,
        )
        read = json.loads((out / "results.json").read_text())["ops"]["read a token"]
        self.assertEqual(read["plugin"]["bytes"], read["by hand"]["bytes"])
        self.assertGreater((out / "ops.png").stat().st_size, 0)


@pytest.mark.slow
class DocsTest(parameterized.TestCase):
    def script(self, page, start=""):
        """A `text` block right after a `python` one is its output, with `...` for any text."""
        blocks = re.findall(r"```python\n(.*?)```(?:\s*```text\n(.*?)```)?", page.read_text(), re.S)
        script = pathlib.Path(self.enter_context(tempfile.TemporaryDirectory())) / "model.py"
        script.write_text(start + "".join(f"{code}print('\\0')\n" for code, _ in blocks))
        return script, [shown for _, shown in blocks]

    def assertPrints(self, run, outputs):
        self.assertEqual(run.returncode, 0, run.stderr[-3000:])
        flags = doctest.ELLIPSIS | doctest.NORMALIZE_WHITESPACE
        for shown, printed in zip(outputs, run.stdout.split("\0\n"), strict=False):
            self.assertTrue(
                not shown or doctest.OutputChecker().check_output(shown, printed, flags), printed
            )

    @parameterized.named_parameters(
        (page.name, page) for page in PAGES if "```python" in page.read_text() and page != GUIDE
    )
    def test_the_code_runs_and_prints_what_is_shown(self, page):
        script, outputs = self.script(page)
        self.assertPrints(python(script, env={**os.environ, "PYTHONPATH": str(ROOT)}), outputs)

    @needs_flax()
    def test_the_guide_to_many_hosts_runs_in_two_processes(self):
        script, outputs = self.script(GUIDE, JOINING)
        for run in in_two_processes(script, JOIN, cwd=script.parent):
            self.assertPrints(run, outputs)

    def test_the_page_of_rules_is_current(self):
        self.assertEqual((ROOT / "docs/rules.md").read_text(), catalogue.markdown())

    def test_links_lead_somewhere(self):
        for page in PAGES:
            for target in re.findall(r"\]\((?!http)([^)#]+)", page.read_text()):
                self.assertTrue((page.parent / target).exists(), f"{page.name}: {target}")

    def test_the_public_api_is_documented(self):
        text = "".join(page.read_text() for page in PAGES)
        self.assertEmpty([name for name in sharding_rules.__all__ if name not in text])
