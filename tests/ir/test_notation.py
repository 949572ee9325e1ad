import pytest
from absl.testing import parameterized
from hypothesis import given, settings
from hypothesis import strategies as st

from sharding_rules import Kind, RuleError
from sharding_rules.ir.notation import NotationError, Term, parse

names = st.lists(st.from_regex(r"[a-z]\d?", fullmatch=True), unique=True, max_size=5)


@st.composite
def terms(draw):
    left, dims = draw(names), []
    while left:
        cut = draw(st.integers(1, len(left)))
        dims, left = [*dims, tuple(left[:cut])], left[cut:]
    return Term(draw(st.booleans()), tuple(dims))


def written(term):
    return " ".join(
        ["..."] * term.batched + [f"({' '.join(d)})" if len(d) > 1 else d[0] for d in term.dims]
    )


class NotationTest(parameterized.TestCase):
    def test_kinds(self):
        rule = parse("... m k, k n -> ... m n z", whole="n").rule(
            "op", [(2, 3, 4), (4, 5)], [(2, 3, 5, 6)]
        )
        kinds = [[factor.kind for (factor,) in dims] for dims in (*rule.operands, *rule.results)]
        parallel, reduction, whole = Kind.PARALLEL, Kind.REDUCTION, Kind.WHOLE
        self.assertEqual(
            kinds,
            [
                [parallel, parallel, reduction],
                [reduction, whole],
                [parallel, parallel, whole, whole],
            ],
        )

    @parameterized.parameters(
        ("m k", 3, "Expected a factor, ',' or '->'"),
        ("m $ -> m", 2, "Expected a factor, ',' or '->'"),
        ("m - > m", 2, "Expected a factor, ',' or '->'"),
        ("m -> m -> m", 7, "or the end of the rule"),
        ("m ... -> m", 2, "can only start an array"),
        ("(a b -> a", 5, "Expected a factor or '\\)'"),
        ("() -> a", 1, "Expected a factor"),
        ("a b a -> a", 4, "a appears twice"),
    )
    def test_an_error_points_at_the_character(self, text, position, message):
        with self.assertRaisesRegex(NotationError, message) as caught:
            parse(text)
        self.assertEqual(
            str(caught.exception).splitlines()[1:], [f"    {text}", f"    {' ' * position}^"]
        )

    def test_an_unknown_whole_factor(self):
        with self.assertRaisesRegex(RuleError, r"has no factor 'k'. Its factors are \['m', 'n'\]"):
            parse("m n -> m n", whole="k")

    @settings(derandomize=True, max_examples=500, deadline=None)
    @given(st.text("ab1 ,.()->\n_é", max_size=16) | st.text(max_size=8))
    @pytest.mark.slow
    def test_any_text_parses_or_is_pointed_at(self, text):
        try:
            self.assertNotEmpty(parse(text).results)
        except NotationError as error:
            self.assertBetween(error.position, 0, len(text))

    @settings(derandomize=True, deadline=None)
    @given(st.lists(terms(), min_size=1, max_size=3), st.lists(terms(), min_size=1, max_size=2))
    def test_round_trip(self, operands, results):
        parsed = parse(" -> ".join(", ".join(map(written, side)) for side in (operands, results)))
        self.assertEqual((parsed.operands, parsed.results), (operands, results))
