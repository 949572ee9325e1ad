"""Switching on and off, and leaving alone what is not ours."""

import ast
import gc
import inspect
import pathlib
import shutil
import tempfile
import warnings
import weakref
from unittest import mock

import jax
import jax.numpy as jnp
import numpy as np
import pytest
from absl.testing import absltest, parameterized
from jax import P, lax
from jax._src import api
from jax.experimental.compilation_cache import compilation_cache

import sharding_rules
from sharding_rules import ShardingTypeError, mode, registry
from sharding_rules.shim import patching, switch, table
from sharding_rules.testing import assert_same_values
from tests.helpers import ROOT, XY, MeshTest, abstract, floats, make_mesh, python

X = floats(8, 16)


def refused(x):
    return jnp.cumsum(x, 1)[:, 1:]


def state_of_jax():
    """Each hook's target, and the parts of it that a hook can edit."""
    state = []
    for _, (owner, name) in switch.places():
        fn = patching.function_behind(target := vars(owner)[name])
        state.append(
            (
                target,
                *(getattr(fn, a, None) for a in ("__code__", "__kwdefaults__", "__signature__")),
            )
        )
    return state


class SwitchTest(absltest.TestCase):
    def test_every_attribute_is_restored_and_no_trace_outlives_a_switch(self):
        before, fn = state_of_jax(), jax.jit(refused)
        with jax.set_mesh(make_mesh()):
            x = jax.device_put(X, P("x", "y"))
            for _ in range(3):
                self.assertRaises(ShardingTypeError, fn, x)
                sharding_rules.enable()
                sharding_rules.enable()
                assert_same_values(fn(x), np.cumsum(X, 1)[:, 1:])
                sharding_rules.disable()
                self.assertEqual(state_of_jax(), before)

    def test_signatures_are_kept(self):
        before = inspect.signature(lax.scan), inspect.signature(jnp.roll)
        with sharding_rules.enable():
            self.assertEqual((inspect.signature(lax.scan), inspect.signature(jnp.roll)), before)

    def test_a_jax_that_lacks_a_hook_point_is_left_untouched(self):
        before = state_of_jax()
        for stand_in in (
            mock.patch.dict(vars(api)),
            mock.patch.object(api, "_mapped_axis_spec", 3),
        ):
            with stand_in:
                if callable(api._mapped_axis_spec):
                    del api._mapped_axis_spec
                with self.assertRaisesRegex(
                    sharding_rules.UnsupportedJaxError, "_mapped_axis_spec.*supports jax 0.10.2 to"
                ):
                    sharding_rules.enable()
            self.assertFalse(sharding_rules.is_enabled())
            self.assertEqual(state_of_jax(), before)

    def test_a_jax_whose_target_takes_other_parameters_is_left_untouched(self):
        before = state_of_jax()
        with mock.patch.object(api, "_mapped_axis_spec", lambda mesh, args_flat, in_axes_flat: 0):
            with self.assertRaisesRegex(
                sharding_rules.UnsupportedJaxError,
                r"_mapped_axis_spec the parameters \(mesh, args_flat, in_axes_flat\) in place of",
            ):
                sharding_rules.enable()
        self.assertEqual(state_of_jax(), before)

    def test_no_version_needs_two_hooks_on_one_target(self):
        for version in (table.OLDEST, (0, 11, 0), (0, 12, 0), (0, 12, 1), table.NEWEST):
            targets = [hook.target for hook in table.HOOKS if hook.is_needed_by(version)]
            self.assertCountEqual(targets, set(targets))

    @pytest.mark.slow
    def test_the_comparison_of_two_installs_shows_a_changed_target(self):
        old = pathlib.Path(jax.__file__).parent
        new = pathlib.Path(self.enter_context(tempfile.TemporaryDirectory()), "jax")
        shutil.copytree(old / "_src", new / "_src", ignore=shutil.ignore_patterns("*.pyc"))
        source = (old / "_src/api.py").read_text()
        (new / "_src/api.py").write_text(source.replace("def _jvp(fun", "def _jvp(mesh, fun"))
        out = python("-m", "sharding_rules.shim.compare", old, new).stdout
        self.assertRegex(out, r"(?s)new api:_jvp\n.*\+def _jvp\(mesh, fun.*\n1 of \d+ targets")

    def test_explain_keeps_the_traces_of_a_process_that_has_the_plugin_off(self):
        traces = []
        fn = jax.jit(lambda x: traces.append(x.shape) or x)
        fn(X)
        before = state_of_jax()
        report = sharding_rules.explain(refused, abstract(make_mesh(), (8, 16), "x", "y"))
        self.assertGreater(report.total_bytes, 0)
        fn(X)
        self.assertLen(traces, 1)
        self.assertEqual(state_of_jax(), before)

    def test_a_newer_jax_gets_one_warning(self):
        self.enter_context(mock.patch.object(jax, "__version_info__", (9, 0, 0)))
        self.enter_context(mock.patch.object(switch, "_warned", False))
        with warnings.catch_warnings(record=True, action="always") as caught:
            for _ in range(2):
                with sharding_rules.enable():
                    pass
        self.assertEqual([w.category for w in caught], [sharding_rules.UntestedJaxWarning])

    def test_only_install_installs(self):
        code = (
            "import sharding_rules as s; a = s.is_enabled(); import "
            "sharding_rules.install; print(a, s.is_enabled())"
        )
        self.assertEqual(python("-c", code).stdout, "False True\n")


class CoverageTest(absltest.TestCase):
    def test_every_primitive_has_a_rule_or_a_reason(self):
        code = (
            "import jax.scipy.signal, jax.image, sharding_rules.private as p; "
            "print(*(x.name for x in p.jax_primitives()))"
        )
        names = set(python("-c", code).stdout.split())
        self.assertContainsSubset({"sort", "random_bits", "scan"}, names)
        self.assertEmpty(names - {entry.name for entry in registry.entries()})

    def test_imports_run_one_way(self):
        order = [
            *("errors", "garbage", "private", "keys", "ir", "avals", "cost.links", "cost.chips"),
            *(
                "hosts.meshes",
                "cost.pool",
                "cost.measuring",
                "cost.machine",
                "settings",
                "staging",
                "agreement",
                "cost",
            ),
            *("solve", "kernels", "registry", "rules", "inference", "diagnostics", "tracing"),
            *("frontend", "analyses", "rewrites", "backend", "optimiser", "pipeline"),
            *("hosts", "reports", "shim", "reports.explain"),
            *("reports.trials", "reports.suggestion", "reports.suggest"),
        ]

        def rank(module):
            parts = [p for p in order if f"{module}.".startswith(f"sharding_rules.{p}.")]
            return order.index(max(parts, key=len)) if parts else len(order)

        for path in (ROOT / "sharding_rules").rglob("*.py"):
            module = ".".join(path.relative_to(ROOT).with_suffix("").parts)
            for name in imports(path):
                if name.startswith("jax._src"):
                    self.assertEqual(module, "sharding_rules.private")
                elif name.startswith("sharding_rules."):
                    self.assertLessEqual(rank(name), rank(module), f"{module} imports {name}")
                    is_plain = module.split(".")[1] in ("ir", "solve")
                    self.assertFalse(is_plain and "private" in name, module)


def imports(path):
    for node in ast.walk(ast.parse(path.read_text())):
        if isinstance(node, ast.Import | ast.ImportFrom):
            prefix = f"{node.module}." if isinstance(node, ast.ImportFrom) else ""
            yield from (prefix + alias.name for alias in node.names)


class DropInTest(MeshTest):
    def same_as_stock(self, make):
        with mode("off"):
            stock = make()
        self.assertEqual(make(), stock)

    def test_an_accepted_program_has_the_same_jaxpr(self):
        def loss(x, w):
            y = lax.conv_general_dilated(
                x, w, (1,), "SAME", dimension_numbers=("NWC", "WIO", "NWC")
            )
            y = lax.reduce_window(jax.nn.relu(y), -np.inf, lax.max, (1, 2, 1), (1, 2, 1), "SAME")
            y = lax.scan(lambda c, _: (jnp.tanh(c @ w[0]), None), y, length=2)[0]
            return jax.vmap(jax.nn.logsumexp)(y).mean()

        args = self.f32((8, 32, 4), "x", "y"), self.f32((3, 4, 4))
        self.same_as_stock(lambda: str(jax.make_jaxpr(jax.grad(loss, (0, 1)))(*args)))

    @parameterized.parameters((None,), (XY,))
    def test_without_explicit_axes_the_lowering_is_the_same(self, auto):
        with jax.set_mesh(auto and make_mesh(auto=auto)):
            x = jax.device_put(X, P("x", "y")) if auto else X
            fn = jax.grad(lambda x: jnp.sort(jnp.roll(refused(x), 1, 1)).max())
            self.same_as_stock(lambda: jax.jit(fn).lower(x).as_text())

    @parameterized.named_parameters(
        (
            "shape",
            lambda x: lax.select(x[:4] > 0, x, x.T),
            TypeError,
            "select cases must have the same shapes",
        ),
        ("dtype", lambda x: lax.add(x[:, :8], x[:, 8:].T.astype(int)), TypeError, "same dtypes"),
        ("size", lambda x: x.reshape(3), TypeError, "cannot reshape"),
        (
            "out_sharding",
            lambda x: x.reshape(2, 64, out_sharding=P("y")),
            ValueError,
            "evenly divide",
        ),
    )
    def test_other_mistakes_get_stocks_error(self, fn, kind, message):
        with self.assertRaisesRegex(kind, message):
            jax.eval_shape(fn, self.f32((8, 16), "x", "y"))

    @absltest.skipUnless(hasattr(jax._src.config, "no_collectives"), "needs jax 0.12")
    def test_no_collectives_is_honoured(self):
        x = self.f32((8, 16), "x", "y")
        with jax._src.config.no_collectives({"x"}):
            self.assertSpec(jax.eval_shape(lambda x: jnp.cumsum(x, 1), x), P("x", "y"))
            with self.assertRaisesRegex(
                Exception, "'x' is forbidden by `no_collectives`, but `cumsum`"
            ):
                jax.eval_shape(lambda x: jnp.cumsum(x, 0), x)


class CoexistenceTest(MeshTest):
    def setUp(self):
        super().setUp()
        self.x, self.expected = self.put(X, "x", "y"), np.cumsum(X, 1)[:, 1:]

    def test_inside_a_partly_manual_shard_map(self):
        def rows(x):
            return lax.map(lambda row: jnp.cumsum(row), x, batch_size=3)

        fn = jax.shard_map(rows, out_specs=P("x"), axis_names={"x"})
        assert_same_values(jax.jit(fn)(self.x), np.cumsum(X, 1))

    def test_around_shard_map(self):
        fn = jax.jit(
            lambda x: refused(
                jax.shard_map(jnp.negative, out_specs=P("x", "y"))(jnp.roll(-x, 16, 1))
            )
        )
        assert_same_values(fn(self.x), self.expected)

    @parameterized.parameters((("x",),), (XY,))
    def test_inside_and_around_auto_axes(self, axes):
        inner = jax.sharding.auto_axes(
            lambda x: jnp.cumsum(x, 1), axes=axes, out_sharding=P("x", "y")
        )
        assert_same_values(jax.jit(lambda x: inner(x)[:, 1:])(self.x), self.expected)

    def test_a_donated_cache_is_written_in_place(self):
        write = jax.jit(
            lambda x, i: lax.dynamic_update_slice(x, jnp.ones((8, 1)), (0, i)), donate_argnums=0
        )
        self.assertEqual(
            write.lower(self.x, 3).compile().memory_analysis().alias_size_in_bytes, X.nbytes // 8
        )
        np.testing.assert_array_equal(write(self.x, 3)[:, 3], np.ones(8))
        self.assertTrue(self.x.is_deleted())

    def test_compiled_and_exported_programs_run_without_the_plugin(self):
        compiled, exported = (
            jax.jit(refused).lower(self.x).compile(),
            jax.export.export(jax.jit(refused))(self.x),
        )
        sharding_rules.disable()
        assert_same_values([compiled(self.x), exported.call(self.x)], [self.expected] * 2)

    @parameterized.parameters(False, True)
    def test_a_refused_op_is_not_lowered_with_the_plugin_off(self, differentiated):
        def write(x, i):
            return lax.dynamic_update_slice(x, jnp.ones((8, 1)), (0, i)).sum()

        ours = jax.jit(jax.grad(write) if differentiated else write).trace(self.x, 99)
        stocks = jax.jit(jnp.sin).trace(self.x)
        with mode("off"), self.assertRaisesRegex(RuntimeError, "traced with sharding_rules on"):
            ours.lower()
        sharding_rules.disable()
        self.assertRaisesRegex(RuntimeError, "traced with sharding_rules on", ours.lower)
        assert_same_values(stocks.lower().compile()(self.x), np.sin(X))

    def test_symbolic_shapes_go_to_stock(self):
        x = jax.ShapeDtypeStruct(
            jax.export.symbolic_shape("2 * b, 16"), np.float32, sharding=P("x")
        )

        self.assertSpec(jax.eval_shape(jnp.sort, x), P("x"))
        self.assertRaises(ShardingTypeError, jax.eval_shape, lambda x: jnp.sort(x, 0), x)

    def test_the_persistent_cache_tells_our_program_from_stocks(self):
        def entries(name):
            with mode(name):
                jax.jit(lambda x: x.max(1)).lower(self.x).compile()
            return len(list(ROOT.joinpath(directory).glob("jit__lambda*-cache")))

        directory = self.enter_context(tempfile.TemporaryDirectory())
        self.addCleanup(compilation_cache.reset_cache)
        for name, value in (
            ("jax_compilation_cache_dir", directory),
            ("jax_persistent_cache_min_compile_time_secs", 0),
        ):
            self.addCleanup(jax.config.update, name, getattr(jax.config, name))
            jax.config.update(name, value)
        compilation_cache.reset_cache()
        self.assertEqual([entries(name) for name in ("resolve", "resolve", "off")], [1, 1, 2])

    def test_no_cache_keeps_an_array_or_a_tracer_alive(self):
        refs = []

        def fn(x):
            refs.append(weakref.ref(x))
            return lax.fori_loop(
                0, 2, lambda _, c: c + refused(x).at[:, 0].add(1).sum(1), jnp.zeros(8)
            )

        x = self.put(X + 1, "x", "y")
        with jax.checking_leaks():
            result = jax.jit(jax.grad(lambda x: fn(x).sum()))(x), fn(x)
        del x, result
        gc.collect()
        self.assertEqual([ref() for ref in refs], [None, None])
