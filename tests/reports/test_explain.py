import html.parser
import json
import linecache

import equinox as eqx
import jax
import jax.numpy as jnp
from absl.testing import parameterized
from jax import P, lax
from jax.sharding import AbstractMesh, AxisType

import sharding_rules
from sharding_rules import explain
from tests.helpers import XY, MeshTest, abstract


def model(x, w):
    y = jnp.sort(x)
    return jnp.cumsum(y, 1) @ w


class ExplainTest(MeshTest):
    def setUp(self):
        super().setUp()
        self.x, self.w = self.f32((64, 64), "x", "y"), self.f32((64, 8), "y")

    def typed(self):
        return sharding_rules.mode("resolve", schedule=False)

    def test_rows(self):
        with self.typed():
            report = explain(model, self.x, self.w)
        summary = [(row.op, row.method, row.bytes, row.source.text) for row in report.rows]
        self.assertEqual(
            summary,
            [
                ("sort", "all-to-all", 3072, "y = jnp.sort(x)"),
                ("dot_general", "all-reduce", 1536, "return jnp.cumsum(y, 1) @ w"),
                ("cumsum", "prefix", 384, "return jnp.cumsum(y, 1) @ w"),
            ],
        )
        self.assertEqual(
            [row.stock_fix for row in report.rows],
            [
                "jax.reshard(x, P(('x', 'y'), None)); jax.reshard(result, P('x', 'y'))",
                "out_sharding=P('x', None)",
                None,
            ],
        )
        self.assertEqual(report.by_axis, {"y": 4992})
        self.assertEqual(
            report.by_collective, {"all-to-all": 3072, "all-reduce": 1536, "all-gather": 384}
        )
        self.assertEqual(
            json.loads(json.dumps(report.to_dict()))["rows"][0]["operands"], ["f32[64@x,64@y]"]
        )

    def test_a_cached_trace_is_blamed_on_each_caller(self):
        def fn(a, b):
            first = jnp.sort(a)
            return first, jnp.sort(b)

        jax.eval_shape(fn, self.x, self.x)
        lines = [row.source.text for row in explain(fn, self.x, self.x).rows]
        self.assertEqual(lines, ["first = jnp.sort(a)", "return first, jnp.sort(b)"])

    def test_scan_remat_and_the_backward_pass(self):
        def loss(x):
            body = jax.checkpoint(lambda c: jnp.sin(jnp.cumsum(c, 1)))
            return lax.scan(lambda c, _: (body(c), None), x, length=5)[0].sum()

        scheduled = explain(jax.grad(loss), self.x, compiled=True)
        self.assertEqual(scheduled.total_bytes, scheduled.compiled.bytes)
        with self.typed():
            report = explain(jax.grad(loss), self.x, compiled=True)
        rows = sorted((row.op, row.backward, row.count) for row in report.rows)
        self.assertEqual(rows, [("cumsum", False, 5), ("cumsum", True, 5), ("cumsum", True, 5)])
        self.assertEqual(report.total_bytes, report.compiled.bytes)

    def test_an_op_that_stock_refuses_is_listed_though_nothing_moves(self):
        (row,) = explain(lambda x: lax.select(jnp.eye(64, dtype=bool), x, x), self.x).rows
        self.assertEqual((row.bytes, row.stock_fix), (0, "jax.reshard(operand0, P('x', 'y'))"))

    def test_an_op_that_stock_refuses_is_listed_though_it_is_not_used(self):
        (row,) = explain(lambda x: (jnp.sort(x), x + 1)[1], self.x).rows
        self.assertEqual((row.op, row.bytes, row.refused_by_stock), ("sort", 0, True))
        self.assertEqual(row.reason, "Its result is not used, so it does not run.")

    def test_an_op_that_runs_with_other_types_says_so(self):
        rows = {row.op: row for row in explain(jnp.fft.fft, self.x).rows}
        self.assertIn(
            "it runs as f32[64@(x,y),64] -> c64[64@(x,y),64]", rows["convert_element_type"].reason
        )

    def test_more_bytes_than_a_line_predicts_are_marked(self):
        gathered = jax.sharding.auto_axes(lambda x: jnp.cumsum(x, 1), out_sharding=P("x", "y"))
        compiled = explain(lambda x: gathered(jnp.cumsum(x, 1)), self.x, compiled=True).compiled
        self.assertEqual([entry.expected for entry in compiled.collectives], [False, True])

    def test_a_hooks_reshard_gives_its_reason(self):
        rows = explain(lambda x: lax.map(jnp.sin, x), self.x).rows
        self.assertEqual(
            {row.reason for row in rows}, {"A scan steps through dim 0, which must be whole."}
        )

    def test_collectives_in_a_shard_map(self):
        report = explain(
            jax.shard_map(lambda block: lax.psum(block, "y"), out_specs=P("x")),
            self.x,
            compiled=True,
        )
        self.assertEqual((report.total_bytes, report.compiled.bytes), (3072, 3072))

    def test_it_runs_nothing_and_takes_static_leaves(self):
        ran, mlp = [], eqx.nn.MLP(64, 8, 8, 1, key=jax.random.key(0))

        def fn(mlp, x, *, name):
            jax.debug.callback(lambda: ran.append(name))
            return jax.vmap(mlp)(jnp.sort(x))

        with sharding_rules.mode("strict"):
            self.assertGreater(explain(fn, mlp, self.x, name="text").total_bytes, 0)
        self.assertEmpty(ran)

    def test_copies_and_conversions_are_told_apart_by_origin(self):
        def fn(x, w):
            x = x.astype(jnp.bfloat16)
            return x, lax.cumsum(w, 0)

        args = self.f32((64, 64), "x"), abstract(self.mesh, (8, 64), None, "y", dtype=jnp.bfloat16)
        copies = explain(fn, *args, compiled=True, large_bytes=256).compiled.copies
        origins = {
            (entry.source.text, entry.expected) for entry in copies if entry.kind == "convert"
        }
        self.assertEqual(
            origins, {("x = x.astype(jnp.bfloat16)", True), ("return x, lax.cumsum(w, 0)", False)}
        )

    def test_a_collective_that_was_not_predicted_is_marked(self):
        fn = jax.sharding.auto_axes(lambda x: jnp.sort(x), out_sharding=P("x", "y"))
        self.assertIn("NOT PREDICTED", explain(fn, self.x, compiled=True).to_text())

    @parameterized.parameters(40, 80, 200)
    def test_the_table_fits_the_terminal(self, width):
        with self.typed():
            text = explain(model, self.x, self.w, compiled=True).to_text(width, limit=2)
        self.assertLessEqual(max(map(len, text.splitlines())), width)
        self.assertIn("and 1 more", text)

    def test_file_names_and_code_stay_text_in_the_page(self):
        name, code = (
            '<img src="a">.py',
            "lambda x: jnp.sort(x)  # </code><script>alert(1)</script>\n",
        )
        linecache.cache[name] = len(code), None, [code], name
        self.addCleanup(linecache.cache.pop, name)
        page = explain(eval(compile(code, name, "eval")), self.x, compiled=True)._repr_html_()
        tags, text, parser = set(), [], html.parser.HTMLParser()
        parser.handle_starttag, parser.handle_data = lambda tag, _: tags.add(tag), text.append
        parser.feed(page)
        self.assertIn("svg", tags)
        self.assertNoCommonElements(tags, {"script", "img", "link"})
        self.assertContainsSubset([f"{name}:1", code.strip()], text)


class WithoutDevicesTest(parameterized.TestCase):
    MESH = AbstractMesh((16, 16), XY, (AxisType.Explicit,) * 2)

    def test_it_plans_for_256_chips_and_leaves_the_plugin_off(self):
        report = explain(jnp.sort, abstract(self.MESH, (4096, 4096), "x", "y"))
        self.assertEqual(report.total_bytes, 2 * 15 / 16 * 256 * 256 * 4)
        self.assertFalse(sharding_rules.is_enabled())

    def test_compiling_needs_devices(self):
        with self.assertRaisesRegex(ValueError, "compiled=True needs real devices"):
            explain(jnp.sort, abstract(self.MESH, (4096, 4096), "x", "y"), compiled=True)
