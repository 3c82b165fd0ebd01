import itertools

import pytest
from hypothesis import given
from hypothesis import strategies as st

from torchforge.common.errors import UsageError
from torchforge.workflows.testing.expression import parse_expression

IDENTIFIERS = ("a", "b", "c")


def extend_expressions(expressions):
    """Return a strategy for compound expressions. Operands get no parentheses by default, so precedence matters."""
    return st.one_of(
        st.builds("{} and {}".format, expressions, expressions),
        st.builds("{} or {}".format, expressions, expressions),
        st.builds("not {}".format, expressions),
        st.builds("({})".format, expressions),
    )


WELL_FORMED_EXPRESSIONS = st.recursive(st.sampled_from(IDENTIFIERS), extend_expressions, max_leaves=8)
# Each template makes any well-formed expression malformed.
MALFORMED_TEMPLATES = ["{} a", "{} and", "or {}", "{} not", "{} and or a", "({}", "{})", "{} and ()"]


@given(WELL_FORMED_EXPRESSIONS)
def test_expression_evaluates_as_in_python(text):
    expression = parse_expression(text)
    for values in itertools.product([False, True], repeat=len(IDENTIFIERS)):
        test_name = "_".join(itertools.compress(IDENTIFIERS, values))
        assert expression.matches_name(test_name) == eval(text, dict(zip(IDENTIFIERS, values, strict=True)))


@given(WELL_FORMED_EXPRESSIONS, st.sampled_from(MALFORMED_TEMPLATES))
def test_malformed_expression_is_usage_error(text, template):
    with pytest.raises(UsageError):
        parse_expression(template.format(text))


@pytest.mark.parametrize(
    ("text", "expected_message"),
    [
        ("", "is missing an operand"),
        ("a and", "is missing an operand"),
        ("a b", "has 'b' where"),
        ("a)", r"has '\)' where"),
        ("(a", "is missing a closing parenthesis"),
        pytest.param("(" * 100 + "a" + ")" * 100, "levels deep", id="too-deep"),
        pytest.param("a" + " or a" * 200, "more than 400 tokens", id="too-long"),
    ],
)
def test_error_describes_syntax_problem(text, expected_message):
    with pytest.raises(UsageError, match=expected_message):
        parse_expression(text)
