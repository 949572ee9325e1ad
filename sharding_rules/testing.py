"""Checks of sharded programs against one device, for the built-in rules and for yours.

They need several devices. On a CPU, call `jax.config.update("jax_num_cpu_devices", 8)` first.
"""

import contextlib
import functools
import itertools
from collections.abc import Iterator, Sequence
from unittest import mock

import jax
import jax.numpy as jnp
import numpy as np
from absl.testing import parameterized
from jax.sharding import AxisType, Mesh, NamedSharding, PartitionSpec

import sharding_rules
from sharding_rules import avals, registry, settings, staging
from sharding_rules.avals import to_partition_spec, to_spec
from sharding_rules.errors import format_bytes
from sharding_rules.ir.mesh import Shape
from sharding_rules.ir.rule import Rule
from sharding_rules.private import Fn, Param, Tree, Value
from sharding_rules.reports.report import Report

__all__ = [
    "ConformanceTest",
    "assert_conforms",
    "assert_same_values",
    "assert_traffic",
    "check_rule",
    "default_mesh",
    "layouts",
    "poisoned_padding",
]

Specs = Sequence[PartitionSpec | None]

TRANSFORMS = ("eager", "grad", "vmap")


def default_mesh() -> Mesh:
    """Eight devices as a (2, 4) mesh with the Explicit axes x and y."""
    if jax.device_count() < 8:
        raise RuntimeError(
            f"The default mesh needs 8 devices, but JAX has {jax.device_count()}. Pass a mesh, or "
            'call jax.config.update("jax_num_cpu_devices", 8) before JAX is first used.'
        )
    return jax.make_mesh((2, 4), ("x", "y"), (AxisType.Explicit,) * 2, devices=jax.devices()[:8])


def assert_same_values(actual: Tree, expected: Tree, context: str = "") -> None:
    """Two trees of arrays have the same shapes and dtypes, and values equal up to rounding."""
    for got, want in zip(jax.tree.leaves(actual), jax.tree.leaves(expected), strict=True):
        if (got.shape, got.dtype) != (want.shape, want.dtype):
            raise AssertionError(
                f"{context}: {got.dtype}{got.shape} where one device has {want.dtype}{want.shape}"
            )
        if jnp.issubdtype(want.dtype, jax.dtypes.prng_key):
            got = jax.random.key_data(got)
            want = jax.random.key_data(want)
        if not jnp.issubdtype(want.dtype, jnp.inexact):
            np.testing.assert_array_equal(got, want, err_msg=context)
            continue
        tolerance = float(jnp.finfo(want.dtype).eps) ** 0.6
        wide = np.promote_types(want.dtype, np.float32) if want.dtype.itemsize > 1 else np.float32
        got = np.asarray(got).astype(wide)
        want = np.asarray(want).astype(wide)
        scale = np.abs(want[np.isfinite(want)]).max(initial=0)
        np.testing.assert_allclose(got, want, tolerance, tolerance * scale, err_msg=context)


def assert_conforms(
    fn: Fn,
    args: Sequence[Tree],
    in_specs: Specs,
    out_specs: Tree = None,
    *,
    mesh: Mesh | None = None,
    transforms: Sequence[str] = TRANSFORMS,
) -> None:
    """`fn` gives one device's values on sharded arguments, and the same types however it is run.

    Args:
        fn: A function of arrays.
        args: Its arguments.
        in_specs: The sharding of each; None passes it as it is, with no mesh.
        out_specs: The sharding that every result must have, or a list with one for each.
        mesh: By default `default_mesh()`.
        transforms: What to try besides `jit`. "grad" also checks that each
            cotangent has its primal's sharding.
    """
    with sharding_rules.enable():
        _Check(fn, args, mesh, transforms).run(in_specs, out_specs)


def check_rule(
    fn: Fn, *args: Tree, mesh: Mesh | None = None, transforms: Sequence[str] = ("grad",)
) -> int:
    """Tries `fn` under every layout of its arguments against one device, simplest first.

    Each variant of a user's rule is tried in turn, whether or not a schedule would take it.

    Args:
        fn: A function of arrays. It should apply the op whose rule is in question.
        *args: Its arguments. A dim can only be tried sharded if the mesh axes divide it.
        mesh: By default `default_mesh()`.
        transforms: What to try besides `jit`, of "eager", "grad" and "vmap". A transform that
            `fn` does not support on one device is skipped.

    Returns:
        The number of layouts tried.

    Raises:
        AssertionError: Naming the smallest layout that fails.
    """
    with sharding_rules.enable():
        check = _Check(fn, args, mesh, transforms, lenient=True)
        options = [list(layouts(np.shape(x), check.mesh)) for x in args]
        every = sorted(itertools.product(*options), key=functools.partial(_complexity, check.mesh))
        counts, variant = {1}, 0  # how many variants the rules turn out to have
        while variant < max(counts):
            with _only_variant(variant, counts):
                for specs in every:
                    _run_naming_layout(check, specs, f", under variant {variant}" * bool(variant))
            variant += 1
    return len(every)


def _run_naming_layout(check: "_Check", specs: Specs, remark: str) -> None:
    try:
        check.run(specs, None)
    except Exception as error:
        placed = check.place(check.args, specs)
        types = ", ".join(jax.typeof(x).str_short(short_dtypes=True) for x in placed)
        raise AssertionError(
            f"The smallest failing layout is {types}, on the mesh {dict(check.mesh.shape)}{remark}."
            f"\n{type(error).__name__}: {str(error).strip()}"
        ) from error


@contextlib.contextmanager
def _only_variant(index: int, counts: set[int]) -> Iterator[None]:
    """Leaves each of a user's rules one variant, and adds to `counts` how many it has."""
    variants = registry.variants

    def one(fn: registry.RuleFn, *op: Param) -> Iterator[Rule]:
        rules = list(variants(fn, *op))
        if registry.definition(fn).__module__.startswith("sharding_rules.rules."):
            return iter(rules)
        counts.add(len(rules))
        return iter([rules[min(index, len(rules) - 1)]])

    try:
        with mock.patch.object(registry, "variants", one):
            settings.invalidate_traces()
            yield
    finally:
        settings.invalidate_traces()


def layouts(shape: Shape, mesh: Mesh) -> Iterator[PartitionSpec]:
    """Every way to shard an array of this shape on the Explicit axes of `mesh`."""
    grid = avals.grid_of(mesh)
    specs = dict.fromkeys(
        tuple(
            tuple(a for a, home in zip(order, homes, strict=True) if home == d)
            for d in range(len(shape))
        )
        for order in itertools.permutations(grid.sizes)
        for homes in itertools.product(range(-1, len(shape)), repeat=len(order))
    )
    for spec in specs:
        if all(size % grid.count(axes) == 0 for size, axes in zip(shape, spec, strict=True)):
            yield to_partition_spec(spec)


def poisoned_padding() -> contextlib.AbstractContextManager[None]:
    """Within it, the padding of every uneven shard is filled with NaN or the largest integer.

    No result may change, so it shows a kernel that lets padding reach one.
    """
    return settings.Override(poison=True)


def assert_traffic(
    fn: Fn, /, *args: Tree, at_most: float, compiled: bool = False, **kwargs: Tree
) -> Report:
    """`fn(*args, **kwargs)` makes a device receive at most so many bytes. Returns the report.

    The arguments are as for `explain`, so an `AbstractMesh` will do. With `compiled`, the
    compiled program is held to the budget instead of the plans.
    """
    report = sharding_rules.explain(fn, *args, compiled=compiled, **kwargs)
    total = report.compiled.bytes if report.compiled else report.total_bytes
    if total > at_most:
        raise AssertionError(
            f"Each device receives {format_bytes(total)}, over the budget of "
            f"{format_bytes(at_most)}.\n\n{report}"
        )
    return report


class ConformanceTest(parameterized.TestCase):
    """A base class for tests of sharded programs. The plugin is on during each test."""

    def setUp(self) -> None:
        super().setUp()
        self.enter_context(sharding_rules.enable())

    @property
    def mesh(self) -> Mesh:
        """Override it to test on another mesh."""
        return default_mesh()

    def assertConforms(
        self,
        fn: Fn,
        args: Sequence[Tree],
        in_specs: Specs,
        out_specs: Tree = None,
        **options: Param,
    ) -> None:
        """`assert_conforms`, on this class's mesh unless `mesh` is given."""
        assert_conforms(
            fn, args, in_specs, out_specs, **{**options, "mesh": options.get("mesh") or self.mesh}
        )

    def assertSpec(self, array: Value, spec: PartitionSpec) -> None:
        _assert_specs(array, [spec], "The array")


class _Check:
    """A function with its results on one device, ready to be tried under any layout."""

    def __init__(
        self,
        fn: Fn,
        args: Sequence[Tree],
        mesh: Mesh | None,
        transforms: Sequence[str],
        lenient: bool = False,
    ) -> None:
        if unknown := set(transforms) - set(TRANSFORMS):
            raise ValueError(f"Unknown transforms {sorted(unknown)}. Choose from {TRANSFORMS}.")
        self.fn = fn
        self.mesh = mesh or default_mesh()
        self.eager = "eager" in transforms
        self.floats = [
            i for i, x in enumerate(args) if jnp.issubdtype(jnp.result_type(x), jnp.inexact)
        ]
        self.programs = {"jit": fn}
        self.args = args
        with jax.set_mesh(None):
            for name, program in (("grad", self._gradients), ("vmap", self._mapped)):
                if name in transforms:
                    with contextlib.suppress(*([Exception] if lenient else [])):
                        jax.eval_shape(program, *args)
                        self.programs[name] = program
            self.expected = jax.jit(self._all)(*args)

    def place(self, args: Sequence[Tree], specs: Specs) -> list[Value]:
        return [
            x if spec is None else jax.device_put(x, NamedSharding(self.mesh, spec))
            for x, spec in zip(args, specs, strict=True)
        ]

    def run(self, in_specs: Specs, out_specs: Tree) -> None:
        placed = self.place(self.args, in_specs)
        with jax.set_mesh(self.mesh):
            actual = jax.jit(self._all)(*placed)
            if self.eager:
                actual["eager"] = self.fn(*placed)
            # eval_shape's own results show no sharding where some axes are Auto.
            abstract = staging.jaxpr_of(self.fn, *placed).out_avals
        for name, values in actual.items():
            assert_same_values(
                values, self.expected.get(name, self.expected["jit"]), f"under {name}"
            )
        typed = [_spec(x) for x in jax.tree.leaves(actual["jit"])]
        if out_specs is not None:
            wanted = out_specs if isinstance(out_specs, list) else [out_specs] * len(typed)
            _assert_specs(actual["jit"], wanted, "The result")
        _assert_specs(abstract, typed, "When traced, the result")
        if "eager" in actual:
            _assert_specs(actual["eager"], typed, "Eagerly, the result")
        for index, cotangent in zip(self.floats, actual.get("grad", ()), strict=False):
            if in_specs[index] is not None:
                _assert_specs(
                    cotangent, [_spec(placed[index])], f"The cotangent of argument {index}"
                )

    def _all(self, *args: Tree) -> dict[str, Param]:
        return {name: program(*args) for name, program in self.programs.items()}

    def _gradients(self, *args: Tree) -> Tree:
        def loss(*inputs: Value) -> Tree:
            leaves = [
                y for y in jax.tree.leaves(self.fn(*inputs)) if jnp.issubdtype(y.dtype, jnp.inexact)
            ]
            # Uneven weights, so that a cotangent in the wrong place shows.
            weights = (np.cos(np.arange(y.size, dtype=np.float32)).reshape(y.shape) for y in leaves)
            return (
                sum(((y.real + y.imag) * w).sum() for y, w in zip(leaves, weights, strict=True))
                + 0.0
            )

        return jax.grad(loss, self.floats)(*args) if self.floats else ()

    def _mapped(self, *args: Tree) -> Tree:
        """Maps over one argument and its reverse."""
        index = self.floats[0] if self.floats else 0
        first = jnp.asarray(args[index])
        stacked = jnp.stack([first, first[::-1] if first.ndim else first])
        return jax.vmap(lambda x: self.fn(*args[:index], x, *args[index + 1 :]))(stacked)


def _complexity(mesh: Mesh, specs: Sequence[PartitionSpec]) -> tuple[int, int]:
    """The number of axes in a layout, then their sizes."""
    sizes = [mesh.shape[axis] for spec in specs for axes in to_spec(spec, 0) for axis in axes]
    return len(sizes), sum(sizes)


def _spec(array: Value) -> PartitionSpec:
    return (jax.typeof(array) if isinstance(array, jax.Array) else array).sharding.spec


def _assert_specs(tree: Tree, specs: Sequence[PartitionSpec], subject: str) -> None:
    for array, spec in zip(jax.tree.leaves(tree), specs, strict=True):
        if to_spec(_spec(array), array.ndim) != to_spec(spec, array.ndim):
            raise AssertionError(f"{subject} is sharded as {_spec(array)}, not as {spec}.")
