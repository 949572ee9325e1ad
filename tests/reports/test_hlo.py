"""The reader of compiled modules, on forms that only accelerators' compilers print."""

from absl.testing import parameterized

from sharding_rules.reports import hlo

GROUPS = "replica_groups={{0,1,2,3}}"
PERMUTE = "collective-permute(%p), source_target_pairs={{0,1}}"


def module(*entry, **computations):
    """Each computation is some instructions, of which the last is its root."""

    def text(header, lines):
        return "\n  ".join([f"{header} () -> () {{", *lines[:-1], f"ROOT {lines[-1]}"]) + "\n}\n"

    called = (text(f"%{name.replace('_', '-')}", lines) for name, lines in computations.items())
    return hlo.Module("".join(called) + text("ENTRY %main", ("%p = f32[8] parameter(0)", *entry)))


def traffic(*entry, **computations):
    return [(kind, size) for _, kind, size in module(*entry, **computations).collectives()]


class CollectiveTest(parameterized.TestCase):
    @parameterized.parameters(
        ("collective-permute", "(f32[8]{0:T(128)}, f32[8]{0:T(128)S(1)}, u32[], u32[])", 32),
        ("all-gather", "(f32[8], f32[32])", 96),
        ("all-gather", "((f32[8], f32[2,4]{1,0}), (f32[32], f32[8,4]{1,0}))", 192),
        ("all-reduce", "(f32[8], f32[8])", 96),
        ("all-reduce", "((f32[8]), f32[8])", 48),
        ("reduce-scatter", "((f32[8]), f32[2])", 24),
    )
    def test_an_asynchronous_pair_counts_its_result_once(self, kind, result, size):
        lines = f"%s = {result} {kind}-start(%p), {GROUPS}", f"%d = f32[8] {kind}-done(%s)"
        self.assertEqual(traffic(*lines), [(kind, size)])

    def test_each_part_of_an_asynchronous_call_names_the_one_collective(self):
        parts = [
            f"%{part} = f32[8] async-{part}(%p), calls=%sent"
            for part in ("start", "update", "done")
        ]
        self.assertEqual(
            traffic(*parts, sent=[f"%c = f32[8] {PERMUTE}"]), [("collective-permute", 32)]
        )

    def test_an_all_reduce_that_is_fused_with_a_slice(self):
        fused = [f"%r = f32[8] all-reduce(%p), {GROUPS}", "%s = f32[2] dynamic-slice(%r, %p)"]
        found = traffic(
            "%f = f32[2] fusion(%p), calls=%all-reduce-scatter", all_reduce_scatter=fused
        )
        self.assertEqual(found, [("reduce-scatter", 24)])

    def test_a_ragged_all_to_all_counts_as_its_whole_result(self):
        self.assertEqual(
            traffic(f"%r = f32[8] ragged-all-to-all(%p), {GROUPS}"), [("all-to-all", 32)]
        )

    @parameterized.parameters(
        ("s4[64]{0:T(128)(8,1)E(4)}", 32), ("s4[64]{0}", 64), ("(pred[3], token[], f8e4m3fn[5])", 8)
    )
    def test_sizes(self, result, size):
        self.assertEqual(hlo.size_of(result), size)

    @parameterized.named_parameters(
        ("by_one", "constant(0)", "add(%i, %one)", 10),
        ("by_two_from_one", "constant(1)", "add(%half, %one)", 5),
        ("unknown_start", "parameter(1)", "add(%i, %one)", 1),
        ("unknown_step", "constant(0)", "multiply(%i, %i)", 1),
    )
    def test_a_trip_count_that_is_only_in_the_condition(self, start, step, trips):
        test = [
            "%t = (f32[8], s32[]) parameter(0)",
            "%n = s32[] get-tuple-element(%t), index=1",
            "%limit = s32[] constant(10)",
            "%less = pred[] compare(%n, %limit), direction=LT",
        ]
        body = [
            "%b = (f32[8], s32[]) parameter(0)",
            "%i = s32[] get-tuple-element(%b), index=1",
            "%one = s32[] constant(1)",
            "%half = s32[] add(%one, %i)",
            f"%next = s32[] {step}",
            f"%c = f32[8] {PERMUTE}",
            "%after = (f32[8], s32[]) tuple(%c, %next)",
        ]
        entry = (
            f"%start = s32[] {start}",
            "%first = (f32[8], s32[]) tuple(%p, %start)",
            "%w = (f32[8], s32[]) while(%first), condition=%test, body=%body",
        )
        self.assertEqual(
            traffic(*entry, test=test, body=body), [("collective-permute", 32 * trips)]
        )


class FusionTest(parameterized.TestCase):
    @parameterized.parameters((["%dot = bf16[] dot(%nested, %nested)"], True), ([], False))
    def test_a_nested_fusions_result_is_written_only_if_it_is_the_outer_ones(self, rest, is_fused):
        found = module(
            "%f = bf16[8] fusion(%p), calls=%outer",
            inner=["%narrow = bf16[8] convert(%p)"],
            outer=["%nested = bf16[8] fusion(%p), calls=%inner", *rest],
        )
        self.assertEqual(found.is_fused(found.ops["%narrow"]), is_fused)
